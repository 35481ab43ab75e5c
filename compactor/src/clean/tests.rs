use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use tierlog_hot::batch::{self, BatchBuilder, Codec};
use tierlog_hot::testing::{OwnedRecord, accept};
use tierlog_tier::ReadRequest;
use tierlog_tier::testing::{Fault, Rig};

use super::*;

pub(super) const HOUR_MS: i64 = 3_600_000;
pub(super) const FULL: Effort = Effort::Full { end_offset: i64::MAX };
pub(super) const COMPACTION: Compaction = Compaction {
    is_deferred: false,
    min_dirty_ratio: 0.5,
    min_lag_ms: 0,
    max_lag_ms: None,
    delete_retention_ms: HOUR_MS,
    map_bytes: 1 << 16,
};

struct Story {
    rig: Rig,
    policy: Policy,
    stats: CleanStats,
    codec: Codec,
    written: Vec<OwnedRecord>,
}

pub(super) fn table(records: &[OwnedRecord]) -> BTreeMap<&[u8], &OwnedRecord> {
    let mut latest: BTreeMap<_, _> = records.iter().map(|record| (record.key.as_deref().unwrap(), record)).collect();
    latest.retain(|_, record| record.value.is_some());
    latest
}

impl Story {
    fn new(seed: u64, compaction: Option<Compaction>) -> Self {
        let policy = Policy { compaction, segment_bytes: 8000, retention_ms: None, keep_from: i64::MAX };
        Self {
            rig: Rig::with(seed, Rig::TINY, 8000),
            policy,
            stats: CleanStats::default(),
            codec: Codec::None,
            written: Vec::new(),
        }
    }

    /// One batch. A key with `false` is deleted.
    fn write(&mut self, keys: impl IntoIterator<Item = (u32, bool)>) {
        let records = keys.into_iter().zip(self.written.len() as i64..).map(|((key, lives), offset)| OwnedRecord {
            offset,
            timestamp: self.rig.now_ms() - offset % 7,
            key: Some(format!("key-{key}").into()),
            value: lives.then(|| format!("value-{key}-at-{offset}").into()),
        });
        let records: Vec<_> = records.collect();
        self.rig.append(&records, self.codec);
        self.written.extend(records);
    }

    async fn segment_of(&mut self, keys: impl IntoIterator<Item = u32>) {
        self.write(keys.into_iter().map(|key| (key, true)));
        self.rig.flush().await.unwrap();
    }

    async fn step(&self, effort: Effort) -> Result<Option<u64>, TierError> {
        Cleaner { log: &self.rig.log, policy: self.policy, current_policy: &|| Some(self.policy), stats: &self.stats }
            .step(effort, |_| Ok(()))
            .await
    }

    /// Steps until nothing is due; returns the number of removed records.
    async fn settle(&self, effort: Effort) -> u64 {
        let mut removed = 0;
        for _ in 0..2000 {
            let Some(more) = self.step(effort).await.unwrap() else { return removed };
            removed += more;
        }
        panic!("the cleaner never comes to rest");
    }

    /// Checks that a replay holds only originals, in order, and gives the right table.
    async fn check(&self) -> Vec<OwnedRecord> {
        let replayed = self.rig.replay().await.unwrap();
        assert!(replayed.is_sorted_by(|a, b| a.offset < b.offset));
        replayed.iter().for_each(|record| assert_eq!(*record, self.written[record.offset as usize]));
        assert_eq!(table(&replayed), table(&self.written));
        replayed
    }

    async fn segment_names(&self) -> Vec<String> {
        let segments = self.rig.log.segments(&self.rig.log.manifest(), 0..i64::MAX, usize::MAX).await.unwrap();
        segments.into_iter().map(|segment| segment.name).collect()
    }

    async fn act_at_random(&mut self) {
        let rig = &mut self.rig;
        match rig.rng.u8(..20) {
            0..8 => {
                let keys: Vec<_> = (0..rig.rng.u8(1..12)).map(|_| (rig.rng.u32(..60), rig.rng.u8(..6) > 0)).collect();
                self.codec = rig.rng.choice([Codec::None, Codec::None, Codec::None, Codec::Snappy]).unwrap();
                self.write(keys);
            }
            8..11 => drop(rig.flush().await),
            11 => rig.evict(),
            12 => rig.clock.advance(rig.rng.i64(..2 * HOUR_MS).max(0)),
            13 => drop(rig.log.collect(true).await),
            14 => {
                rig.store.die_after(rig.rng.usize(..40));
                self.step(FULL).await.ok();
                self.rig.cut_power();
                self.written.truncate(self.rig.end_offset() as usize);
            }
            15 => {
                rig.store.fail_randomly(rig.rng.u64(..), 0.15, Fault::ERRORS);
                self.step(Effort::Routine).await.ok();
                self.rig.store.heal();
            }
            16 => rig.store.land_late(),
            17 => drop(self.step(FULL).await),
            _ => drop(self.step(Effort::Routine).await),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn any_interleaving_keeps_the_table_and_converges_on_it() {
    for seed in 0..40 {
        let map_bytes = if seed % 2 == 0 { 400 } else { 1 << 16 };
        let mut story = Story::new(seed, Some(Compaction { min_dirty_ratio: 0.1, map_bytes, ..COMPACTION }));
        for step in 0..160 {
            story.act_at_random().await;
            if step % 4 == 0 {
                // A failed download is remembered for a moment.
                tokio::time::sleep(std::time::Duration::from_secs(1)).await;
                story.check().await;
            }
        }
        story.rig.store.land_late();
        story.rig.sync();
        story.rig.kill();
        story.rig.flush().await.unwrap();
        story.settle(FULL).await;
        story.rig.clock.advance(HOUR_MS);
        story.settle(Effort::Routine).await;
        assert_eq!(story.check().await.len(), table(&story.written).len(), "seed {seed}");
        story.rig.collect_all().await.unwrap();
        story.rig.assert_bucket_is_tidy().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_kill_at_any_request_never_revives_a_deleted_key() {
    for requests in 0.. {
        let mut story = Story::new(0, Some(Compaction { delete_retention_ms: 0, min_dirty_ratio: 0., ..COMPACTION }));
        story.segment_of(0..100).await;
        story.rig.evict();
        story.segment_of([5, 6]).await;
        story.write([(5, false), (7, false)]);
        story.rig.flush().await.unwrap();

        story.rig.store.die_after(requests);
        while let Ok(Some(_)) = story.step(Effort::Routine).await {}
        let has_finished = !story.rig.store.is_dead();
        story.rig.kill();
        story.check().await;
        story.settle(Effort::Routine).await;
        assert_eq!(story.check().await.len(), 98, "killed after {requests} requests");
        if has_finished {
            assert!(requests > 15);
            return;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_tombstone_waits_for_its_upload_and_then_for_its_retention() {
    let mut story = Story::new(0, Some(COMPACTION));
    story.segment_of([1, 2]).await;
    story.write([(1, false)]);
    story.rig.sync();
    story.rig.clock.advance(10 * HOUR_MS);
    assert_eq!(story.settle(FULL).await, 0);

    story.rig.flush().await.unwrap();
    assert_eq!(story.settle(FULL).await, 1);
    story.rig.clock.advance(HOUR_MS - 1);
    assert_eq!(story.settle(FULL).await, 0);
    story.rig.clock.advance(1);
    assert_eq!(story.settle(Effort::Routine).await, 1);
    assert_eq!(story.check().await.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_step_that_falls_due_after_the_plan_can_still_be_refused() {
    let mut story = Story::new(0, Some(COMPACTION));
    story.write([(1, true), (1, false)]);
    story.segment_of([2]).await;
    assert_eq!(story.settle(FULL).await, 1);
    story.segment_of([2]).await;
    let (log, policy) = (&story.rig.log, story.policy);
    let cleaner = Cleaner { log, policy, current_policy: &|| Some(policy), stats: &story.stats };
    assert!(matches!(cleaner.plan(FULL).await, Ok(Some(Step::Compact { .. }))));

    story.rig.clock.advance(HOUR_MS);
    let admit = |step: &Step| if matches!(step, Step::DropTombstones(_)) { Err(TierError::Closed) } else { Ok(()) };
    assert!(matches!(cleaner.step(FULL, admit).await, Err(TierError::Closed)));
    assert_eq!(story.check().await[0].value, None);
}

#[tokio::test(start_paused = true)]
async fn little_garbage_stays_until_it_adds_up_or_its_key_is_deleted() {
    let mut story = Story::new(0, Some(Compaction { min_dirty_ratio: 0., ..COMPACTION }));
    story.policy.segment_bytes = 0;
    story.segment_of(0..100).await;
    story.segment_of(100..200).await;
    let before = story.segment_names().await;
    story.segment_of([1, 101]).await;
    assert_eq!(story.settle(Effort::Routine).await, 0);
    assert_eq!(story.segment_names().await[..2], before);

    story.write([(101, false), (101, true)]);
    story.rig.flush().await.unwrap();
    assert_eq!(story.settle(Effort::Routine).await, 3);
    assert_eq!(story.segment_names().await[0], before[0]);

    for start in (2..98).step_by(4) {
        story.segment_of(start..start + 4).await;
        story.settle(Effort::Routine).await;
    }
    assert_ne!(story.segment_names().await[0], before[0]);
    story.settle(FULL).await;
    assert_eq!(story.check().await.len(), 200);
}

#[tokio::test(start_paused = true)]
async fn thresholds_lags_and_holds_decide_when() {
    let lagged = Compaction { min_lag_ms: HOUR_MS, max_lag_ms: Some(5 * HOUR_MS), ..COMPACTION };
    let mut story = Story::new(0, Some(lagged));
    story.segment_of((0..100).chain([0])).await;
    assert_eq!(story.settle(FULL).await, 0, "too young");
    story.rig.clock.advance(HOUR_MS);
    assert_eq!(story.settle(Effort::Routine).await, 1);

    story.segment_of([1]).await;
    story.rig.clock.advance(5 * HOUR_MS - 1);
    assert_eq!(story.settle(Effort::Routine).await, 0, "not dirty enough");
    story.rig.clock.advance(1);
    story.policy.keep_from = 101;
    assert_eq!(story.settle(FULL).await, 0, "not exported");
    story.policy.keep_from = 102;
    assert_eq!(story.settle(Effort::Routine).await, 1);

    story.segment_of([2, 2, 3]).await;
    story.rig.clock.advance(HOUR_MS);
    story.policy.keep_from = 104;
    assert_eq!(story.settle(FULL).await, 0, "a part of the segment is held");
    story.policy.keep_from = 105;
    assert_eq!(story.settle(FULL).await, 3);
}

#[tokio::test(start_paused = true)]
async fn a_round_stops_when_compaction_is_turned_off_or_export_on() {
    let withdrawals: [fn(Policy) -> Policy; 2] =
        [|policy| Policy { compaction: None, ..policy }, |policy| Policy { keep_from: 0, ..policy }];
    for withdraw in withdrawals {
        let mut story = Story::new(0, Some(COMPACTION));
        for _ in 0..6 {
            story.segment_of([1]).await;
        }
        let (log, policy) = (&story.rig.log, story.policy);
        let current_policy = || Some(if log.manifest().cleaning.rewrites < 2 { policy } else { withdraw(policy) });
        let cleaner = Cleaner { log, policy, current_policy: &current_policy, stats: &story.stats };
        assert_eq!(cleaner.step(FULL, |_| Ok(())).await.unwrap(), Some(2));
        assert_eq!((story.check().await.len(), log.manifest().cleaning.clean_offset), (4, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn an_unchanged_topic_costs_no_request_even_after_a_restart() {
    let mut story = Story::new(0, Some(COMPACTION));
    for _ in 0..3 {
        story.segment_of(0..50).await;
    }
    story.settle(Effort::Routine).await;
    story.rig.restart();
    story.rig.clock.advance(100 * HOUR_MS);
    assert_eq!((story.step(Effort::Routine).await.unwrap(), story.step(FULL).await.unwrap()), (None, None));
    assert_eq!(story.rig.store.take_requests().len(), 0);
}

#[tokio::test(start_paused = true)]
async fn ten_times_more_keys_than_fit_converge() {
    let mut story = Story::new(0, Some(Compaction { map_bytes: 1000, ..COMPACTION }));
    for start in (0..1000).step_by(100) {
        story.segment_of((start..start + 100).map(|key| key % 500)).await;
    }
    story.rig.evict();
    assert_eq!(story.settle(FULL).await, 500);
    assert!(story.stats.rounds.load(Relaxed) >= 20);
    story.check().await;
}

#[tokio::test(start_paused = true)]
async fn a_rewritten_batch_keeps_its_headers_codec_offsets_and_producer() {
    let story = Story::new(0, Some(COMPACTION));
    let mut builder = BatchBuilder::new(Codec::Zstd);
    builder.set_producer(9, 2, 40);
    builder.push(10, Some(b"a"), Some(b"old"), &[]);
    builder.push(30, Some(b"a"), Some(b""), &[(b"h", None), (b"h", Some(b"\xff"))]);
    builder.push(20, None, Some(b"keyless"), &[]);
    let original = accept(builder);
    story.rig.append_batch(&original);
    story.rig.flush().await.unwrap();
    assert_eq!(story.settle(FULL).await, 2);
    story.rig.evict();

    let request = ReadRequest { offset: 0, limit_offset: 3, max_bytes: 1, at_least_one: true };
    let bytes = story.rig.log.read_bytes(request).await.unwrap().unwrap();
    let (batch, mut scratch) = (batch::Batch::parse(&bytes).unwrap(), Vec::new());
    let header = batch.header;
    assert_eq!((header.codec(), header.base_offset, header.end_offset()), (Ok(Codec::Zstd), 0, 3));
    assert_eq!((header.producer_id, header.producer_epoch, header.base_sequence), (9, 2, 40));
    let records: Vec<_> = batch.records(&mut scratch).unwrap().map(Result::unwrap).collect();
    assert_eq!(records.iter().map(|r| (r.offset, r.timestamp, r.headers.len())).collect::<Vec<_>>(), [(1, 30, 2)]);
    assert_eq!(story.rig.append_batch(&original), 0..3, "a retry is still recognised");
}

#[tokio::test(start_paused = true)]
async fn a_quiet_topic_stays_at_few_objects_and_keeps_its_local_copy() {
    let mut story = Story::new(0, None);
    story.policy.segment_bytes = 1 << 20;
    for key in 0..400 {
        story.segment_of([key % 3]).await;
        story.settle(Effort::Routine).await;
        assert!(story.rig.log.manifest().segments() < 16);
    }
    let status = story.rig.log.status();
    assert!(story.stats.written_bytes.load(Relaxed) < 8 * status.tiered_bytes);
    assert_eq!((status.local_start_offset, status.local_bytes), (0, status.tiered_bytes));
    story.rig.evict();
    assert_eq!(story.check().await.len(), 400);
}

#[tokio::test(start_paused = true)]
async fn merging_does_not_put_retention_off_by_more_than_a_tenth() {
    let mut story = Story::new(0, None);
    story.policy.retention_ms = Some(100 * HOUR_MS);
    for key in 0..40 {
        story.segment_of([key]).await;
        story.rig.clock.advance(HOUR_MS);
    }
    story.settle(Effort::Routine).await;
    let segments = story.rig.log.segments(&story.rig.log.manifest(), 0..40, 40).await.unwrap();
    assert!(segments.len() < 12);
    assert!(segments.iter().all(|segment| segment.last_append_ms - segment.first_append_ms <= 10 * HOUR_MS));
}

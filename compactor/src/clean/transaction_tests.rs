use std::collections::{BTreeMap, BTreeSet};

use tierlog_hot::Aborted;
use tierlog_hot::batch::{self, Codec, Header, Marker};
use tierlog_hot::testing::{OwnedRecord, accept, builder_of, records_in};
use tierlog_tier::testing::Rig;
use tierlog_tier::{Read, ReadRequest, Records};

use super::markers::KeptAborts;
use super::tests::{COMPACTION, FULL, HOUR_MS, table};
use super::*;

#[derive(Default)]
struct Writer {
    sequence: i32,
    open: Vec<OwnedRecord>,
}

struct Story {
    rig: Rig,
    policy: Policy,
    writers: BTreeMap<i64, Writer>,
    committed: BTreeMap<i64, OwnedRecord>,
}

impl Story {
    fn new(seed: u64, compaction: Option<Compaction>) -> Self {
        let policy = Policy { compaction, segment_bytes: 8000, retention_ms: None, keep_from: i64::MAX };
        Self { rig: Rig::with(seed, Rig::TINY, 600), policy, writers: BTreeMap::new(), committed: BTreeMap::new() }
    }

    /// Producer -1 writes outside of any transaction.
    fn write(&mut self, producer: i64, key: u32, lives: bool) {
        let offset = self.rig.end_offset();
        let (key, value) = (Some(format!("key-{key}").into()), lives.then(|| format!("at-{offset}").into()));
        let record = OwnedRecord { offset, timestamp: self.rig.now_ms(), key, value };
        let mut builder = builder_of(std::slice::from_ref(&record), Codec::None);
        if producer < 0 {
            self.committed.insert(offset, record);
        } else {
            let writer = self.writers.entry(producer).or_default();
            builder.set_producer(producer, 0, writer.sequence);
            builder.set_transactional();
            writer.sequence += 1;
            writer.open.push(record);
        }
        self.rig.append_batch(&accept(builder));
    }

    fn end(&mut self, producer_id: i64, commit: bool) {
        let marker = Marker { producer_id, epoch: 0, commit, coordinator_epoch: 0 };
        self.rig.append_batch(&marker.batch(self.rig.now_ms()));
        let records = std::mem::take(&mut self.writers.entry(producer_id).or_default().open);
        self.committed.extend(records.into_iter().filter(|_| commit).map(|record| (record.offset, record)));
    }

    fn stable_offset(&self) -> i64 {
        let end_offset = self.rig.end_offset();
        self.rig.log.hot().stable_offset(end_offset)
    }

    async fn upload(&self) {
        self.rig.roll();
        while self.rig.log.upload_next(self.stable_offset()).await.unwrap().is_some() {}
        self.rig.log.upload_stable_part(self.stable_offset()).await.unwrap();
        assert_eq!(self.rig.log.upload_offset(), self.stable_offset());
    }

    async fn step(&self, effort: Effort) -> Option<u64> {
        let (log, policy, stats) = (&self.rig.log, self.policy, &CleanStats::default());
        Cleaner { log, policy, current_policy: &|| Some(policy), stats }.step(effort, |_| Ok(())).await.unwrap()
    }

    async fn settle(&self) {
        while self.step(FULL).await.is_some() {}
    }

    /// Every batch that is stored, and the records that a `read_committed` consumer takes from them.
    async fn replay(&self, max_bytes: usize) -> (Vec<Header>, Vec<OwnedRecord>) {
        let (mut headers, mut taken, mut offset, limit_offset) = (Vec::new(), Vec::new(), 0, self.stable_offset());
        while offset < limit_offset {
            let request = ReadRequest { offset, limit_offset, max_bytes, at_least_one: true };
            let (bytes, mut listed) = match self.rig.log.read(request).await.unwrap() {
                Read::Ready { records: Records::Hot(region), aborted, .. } => (region.read().unwrap(), aborted),
                Read::Ready { records: Records::Cold(pieces), aborted, .. } => (pieces.concat(), aborted),
                Read::Loading(arrival) => {
                    arrival.await;
                    continue;
                }
                other => panic!("{other:?} at {offset}"),
            };
            // A client knows only where an aborted transaction starts, and looks for its marker.
            let mut aborting = BTreeSet::new();
            for batch in batch::batches(&bytes).map(Result::unwrap) {
                let header = batch.header;
                let begun = listed.extract_if(.., |abort| abort.first_offset <= header.last_offset());
                aborting.extend(begun.map(|abort| abort.producer_id));
                match Marker::read(&batch).unwrap() {
                    Some(marker) if !marker.commit => drop(aborting.remove(&marker.producer_id)),
                    None if !aborting.contains(&header.producer_id) => taken.extend(records_in(batch.bytes())),
                    _ => {}
                }
                offset = header.end_offset();
                headers.push(header);
            }
        }
        (headers, taken)
    }

    async fn check(&self, max_bytes: usize) -> Vec<Header> {
        let (headers, taken) = self.replay(max_bytes).await;
        let expected: Vec<_> = self.committed.range(..self.stable_offset()).map(|(_, record)| record.clone()).collect();
        taken.iter().for_each(|record| assert_eq!(Some(record), self.committed.get(&record.offset)));
        assert_eq!(table(&taken), table(&expected));
        assert!(self.policy.compaction.is_some() || taken == expected);

        let mut ungoverned = BTreeSet::new();
        for header in headers.iter().filter(|header| header.is_transactional()) {
            _ = if header.is_control() {
                ungoverned.remove(&header.producer_id)
            } else {
                ungoverned.insert(header.producer_id)
            };
        }
        assert!(ungoverned.is_empty() || self.stable_offset() < self.rig.end_offset(), "a marker went before its data");
        headers
    }

    async fn act_at_random(&mut self) {
        let rng = &mut self.rig.rng;
        let (producer, key, is_likely, effort) = (rng.i64(-1..3), rng.u32(..12), rng.u8(..4) > 0, rng.bool());
        match rng.u8(..20) {
            0..7 => self.write(producer, key, is_likely),
            7..13 => self.end(producer.max(0), effort),
            13..15 => self.upload().await,
            15 => self.rig.evict(),
            16 => self.rig.clock.advance(HOUR_MS / 2),
            17 if is_likely => self.rig.kill(),
            17 => self.rig.restart(),
            _ => drop(self.step(if effort { FULL } else { Effort::Routine }).await),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn committed_readers_see_the_committed_table_in_every_tier() {
    for seed in 0..24 {
        let compaction =
            Compaction { min_dirty_ratio: 0.1, map_bytes: if seed % 2 == 0 { 200 } else { 4000 }, ..COMPACTION };
        let mut story = Story::new(seed, (seed % 3 > 0).then_some(compaction));
        for step in 0..240 {
            story.act_at_random().await;
            if step % 12 == 0 {
                story.check([1, 300, 1 << 20][step / 12 % 3]).await;
            }
        }
        (0..3).for_each(|producer| story.end(producer, producer == 0));
        story.upload().await;
        story.settle().await;
        story.rig.evict();
        story.check(1 << 20).await;
        let stored = story.rig.replay().await.unwrap();
        let mut data = stored.iter().filter(|record| record.key.as_ref().unwrap().starts_with(b"key"));
        assert!(story.policy.compaction.is_none() || data.all(|record| story.committed.contains_key(&record.offset)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_marker_outlives_its_data_by_the_delete_retention() {
    let mut story = Story::new(0, Some(COMPACTION));
    let round = async |story: &mut Story, waited_ms| {
        story.rig.clock.advance(waited_ms);
        story.write(-1, 9, true);
        story.upload().await;
        story.settle().await;
        Vec::from_iter(story.check(1 << 20).await.iter().filter(|it| it.is_control()).map(|it| it.base_offset))
    };
    story.write(1, 1, true);
    story.write(2, 1, true);
    story.end(1, true);
    story.end(2, false);
    assert_eq!(round(&mut story, 0).await, [2, 3]);
    assert_eq!(round(&mut story, HOUR_MS - 1).await, [2, 3]);
    assert_eq!(round(&mut story, 1).await, [2]);
    assert_eq!(round(&mut story, 9 * HOUR_MS).await, [2], "its record is still the newest");

    story.write(-1, 1, true);
    assert_eq!(round(&mut story, 0).await, [2]);
    assert_eq!(round(&mut story, HOUR_MS).await, [0i64; 0]);
}

#[test]
fn a_marker_that_was_written_again_elsewhere_ends_its_transaction_there() {
    let at = |offset: i64, mut batch: Vec<u8>| {
        batch[..8].copy_from_slice(&offset.to_be_bytes());
        batch
    };
    let mut data = builder_of(&[OwnedRecord { offset: 0, timestamp: 0, key: None, value: None }], Codec::None);
    data.set_producer(1, 0, 0);
    data.set_transactional();
    let marker = Marker { producer_id: 1, epoch: 0, commit: false, coordinator_epoch: 0 }.builder(0);
    let lost = Aborted { producer_id: 1, first_offset: 0, marker_offset: 50, stable_offset: 51 };

    let mut kept = KeptAborts::default();
    kept.note(&[lost], &at(0, data.clone().finish()));
    kept.note(&[], &[at(1, marker.finish()), at(2, data.finish())].concat());
    assert_eq!(kept.finish(&[], 3), [Aborted { marker_offset: 1, stable_offset: 2, ..lost }]);
}

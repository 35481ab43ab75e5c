use std::time::Duration;

use tierlog_hot::testing::ManualClock;

use super::*;
use crate::testing::{Fault, FaultyStore, Operation};

/// Every value that was ever added, so that a lost or repeated commit shows.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
struct History(Vec<u32>);

impl Document for History {
    const KIND: &'static str = "history";
    const VERSION: u32 = 1;
}

struct Writer {
    store: FaultyStore,
    clock: Arc<ManualClock>,
    journal: Journal<History>,
}

impl Writer {
    fn first() -> Self {
        Self::over(FaultyStore::default(), Arc::new(ManualClock::at(0)), 1)
    }

    fn over(store: FaultyStore, clock: Arc<ManualClock>, start: u64) -> Self {
        let journal = Journal::new(store.bucket(), clock.clone(), "meta".into(), Epoch { start, ..Epoch::default() });
        Self { store, clock, journal }
    }

    fn rival(&self, start: u64) -> Self {
        Self::over(self.store.another(), self.clock.clone(), start)
    }

    async fn claim(&mut self) -> Result<Vec<u32>, TierError> {
        Ok(self.journal.claim(|found| Ok(found.cloned().unwrap_or_default())).await?.0.clone())
    }

    async fn add(&mut self, value: u32) -> Result<(), TierError> {
        let history = [self.claim().await?, vec![value]].concat();
        self.journal.commit(History(history)).await.map(drop)
    }

    async fn collect_all(&mut self) {
        self.clock.advance(COLLECT_AFTER_MS);
        self.journal.collect().await.unwrap();
    }

    async fn stored(&self) -> Vec<u32> {
        self.rival(0).journal.read().await.unwrap().map_or(Vec::new(), |entry| entry.state.0.clone())
    }
}

/// Runs `meanwhile` while `work` is stuck in a paused request of `store`.
async fn during_pause<T>(store: FaultyStore, work: impl Future<Output = T>, meanwhile: impl Future) -> T {
    let interlude = async {
        tokio::time::sleep(Duration::from_secs(1)).await;
        meanwhile.await;
        store.resume();
    };
    tokio::join!(work, interlude).0
}

#[tokio::test]
async fn a_commit_is_one_write_and_one_listing() {
    let mut writer = Writer::first();
    writer.claim().await.unwrap();
    writer.store.take_requests();
    writer.add(1).await.unwrap();
    let operations: Vec<_> = writer.store.take_requests().iter().map(|request| request.operation).collect();
    assert_eq!(operations, [Operation::Put, Operation::List]);
}

#[tokio::test]
async fn a_lost_reply_is_not_mistaken_for_a_rival() {
    let mut writer = Writer::first();
    writer.store.script(|request| (request.operation == Operation::Put).then_some(Fault::LoseReply));
    writer.add(1).await.unwrap();
    writer.add(2).await.unwrap();
    assert_eq!(writer.stored().await, [1, 2]);
}

#[tokio::test]
async fn a_late_write_takes_effect_once_whenever_it_lands() {
    for landing in 0..3 {
        let mut writer = Writer::first();
        writer.claim().await.unwrap();
        writer.store.fail_once(Operation::Put, "", Fault::Late);
        writer.add(1).await.unwrap_err();
        assert!(writer.journal.is_in_doubt());
        for (moment, value) in [2, 3, 4].into_iter().enumerate() {
            if moment == landing {
                writer.store.land_late();
            }
            writer.add(value).await.unwrap();
            if moment == 1 {
                writer.collect_all().await;
            }
        }
        assert_eq!(writer.stored().await, [1, 2, 3, 4]);
    }
}

#[tokio::test]
async fn a_late_write_of_a_dead_process_cannot_follow_its_successors_claim() {
    let mut dead = Writer::first();
    dead.add(1).await.unwrap();
    dead.store.fail_once(Operation::Put, "", Fault::Late);
    dead.add(2).await.unwrap_err();
    assert_eq!(dead.rival(2).claim().await.unwrap(), [1]);
    dead.store.land_late();
    assert_eq!(dead.stored().await, [1]);
}

#[tokio::test]
async fn an_equal_or_higher_epoch_stops_a_writer_for_good() {
    let mut old = Writer::first();
    old.add(1).await.unwrap();
    assert!(matches!(old.rival(1).claim().await, Err(TierError::Fenced(_))));
    assert_eq!(old.rival(2).claim().await.unwrap(), [1]);
    assert!(matches!(old.add(2).await, Err(TierError::Fenced(_))));

    old.store.take_requests();
    assert!(matches!(old.add(3).await, Err(TierError::Fenced(_))));
    old.collect_all().await;
    assert_eq!(old.store.take_requests(), []);
    assert_eq!(old.stored().await, [1]);
}

#[tokio::test(start_paused = true)]
async fn a_claim_that_loses_a_race_to_the_old_writer_adopts_its_commit() {
    let mut old = Writer::first();
    old.add(1).await.unwrap();
    let mut new = old.rival(2);
    new.store.fail_once(Operation::Put, "", Fault::Pause);
    let claimed = during_pause(new.store.clone(), new.claim(), async { old.add(2).await.unwrap() }).await;
    assert_eq!(claimed.unwrap(), [1, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_paused_writer_that_creates_a_collected_number_does_not_carry_on() {
    let mut old = Writer::first();
    old.add(1).await.unwrap();
    let mut new = old.rival(2);
    old.store.fail_once(Operation::Put, "", Fault::Pause);
    let takeover = async {
        new.add(3).await.unwrap();
        new.collect_all().await;
        assert_eq!(new.store.keys().len(), 1);
    };
    let outcome = during_pause(old.store.clone(), old.add(2), takeover).await;
    assert!(matches!(outcome, Err(TierError::Fenced(_))), "{outcome:?}");
    assert_eq!(new.store.keys().len(), 2, "the write itself succeeded");
    new.add(4).await.unwrap();
    assert_eq!(new.stored().await, [1, 3, 4]);
}

#[tokio::test(start_paused = true)]
async fn a_slow_search_for_the_head_is_repeated() {
    // Without collection the listed head is still there but stale; with it, it has vanished.
    for collects in [false, true] {
        let mut writer = Writer::first();
        writer.add(1).await.unwrap();
        let mut reader = writer.rival(0);
        reader.store.fail_once(Operation::List, "", Fault::PauseReply);
        let progress = async {
            writer.add(2).await.unwrap();
            if collects { writer.collect_all().await } else { writer.clock.advance(MAX_SEARCH_MS + 1) }
        };
        let head = during_pause(reader.store.clone(), reader.journal.read(), progress).await;
        assert_eq!(head.unwrap().unwrap().state.0, [1, 2]);
    }
}

#[tokio::test]
async fn entries_are_collected_ten_minutes_after_they_were_superseded() {
    let mut writer = Writer::first();
    writer.add(1).await.unwrap();
    writer.clock.advance(COLLECT_AFTER_MS - 1);
    writer.add(2).await.unwrap();
    writer.journal.collect().await.unwrap();
    assert_eq!((writer.store.keys().len(), writer.journal.collection_due_ms()), (3, Some(COLLECT_AFTER_MS)));
    writer.clock.advance(1);
    writer.journal.collect().await.unwrap();
    assert_eq!(writer.store.keys().len(), 2);

    let mut successor = writer.rival(2);
    successor.claim().await.unwrap();
    successor.collect_all().await;
    assert_eq!((successor.store.keys().len(), successor.journal.collection_due_ms()), (1, None));
    assert_eq!(successor.stored().await, [1, 2]);
}

#[tokio::test]
async fn a_bad_head_is_named_and_not_written_over() {
    let mut writer = Writer::first();
    writer.add(1).await.unwrap();
    let keys = writer.store.keys();
    let [older, head] = [0, 1].map(|index| writer.store.object(&keys[index]).unwrap());
    for bad in [head.slice(..head.len() - 2), older, "tierlog history 2 ?\n".into()] {
        writer.store.set_object(&keys[1], bad);
        let error = writer.rival(2).claim().await.unwrap_err();
        assert!(error.is_damage() && error.to_string().contains(&keys[1]), "{error}");
        assert_eq!(writer.store.keys(), keys);
    }
}

#[tokio::test]
async fn rival_writers_over_a_faulty_store_never_lose_or_repeat_a_commit() {
    for seed in 0..100 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut writers, mut acknowledged, mut stored) = (vec![Writer::first()], Vec::new(), Vec::new());
        for value in 0..80 {
            let newest = writers.len() - 1;
            let writer = &mut writers[newest.saturating_sub(rng.choice([0, 0, 1, 2]).unwrap())];
            writer.store.fail_randomly(rng.u64(..), 0.25, Fault::ERRORS);
            match rng.u8(..10) {
                0 => {
                    let rival = writer.rival(newest as u64 + 2);
                    writers.push(rival);
                }
                1 => writer.store.land_late(),
                2 => writer.clock.advance(COLLECT_AFTER_MS),
                3 | 4 => _ = writer.journal.collect().await,
                _ => acknowledged.extend(writer.add(value).await.map(|()| value)),
            }
            let before = std::mem::replace(&mut stored, writers[0].stored().await);
            assert!(stored.starts_with(&before), "seed {seed}: {before:?} became {stored:?}");
            assert!(acknowledged.iter().all(|value| stored.contains(value)), "seed {seed}");
            assert_eq!(stored.iter().collect::<std::collections::HashSet<_>>().len(), stored.len(), "seed {seed}");
        }
        let newest = writers.last_mut().unwrap();
        newest.store.heal();
        newest.add(u32::MAX).await.unwrap();
    }
}

use fastrand::Rng;
use kafka_protocol::ResponseError;

use super::host::*;
use crate::group::{Commit, OffsetKey};

const SWEEP_MS: i64 = 50_000;

#[test]
fn commits_transactions_and_deletions_always_equal_their_log() {
    for seed in 0..100 {
        let (mut rng, mut host) = (Rng::with_seed(seed), Host::new(|_| {}));
        for offset in 0..100 {
            let (topic, partition, producer) = (rng.choice(["a", "b"]).unwrap(), rng.i32(0..2), rng.i64(0..3));
            let commit = host.commit_of(topic, partition, offset);
            match rng.u32(..20) {
                0..4 => host.commit(commit).unwrap(),
                4..10 => host.commit(Commit { transaction: Some((producer, 0)), ..commit }).unwrap(),
                10..15 => host.end_transaction(producer, rng.bool()),
                15 => _ = host.run(|groups, step| groups.delete_offsets(step, GROUP, &[(topic, partition)])),
                16 => _ = host.run(|groups, step| groups.delete(step, GROUP)),
                17 => {
                    host.set_topic(topic, 0);
                    host.set_topic(topic, 2);
                    assert!(host.offsets().iter().all(|(name, _)| *name != topic));
                }
                18 => host.pass(RETENTION_MS / 2),
                _ => host.restart(),
            }
            host.check_stored();
            let fetched = host.coordinator.fetch(GROUP, None, Some(vec![(topic.into(), vec![partition])]), true);
            let is_pending = host.coordinator.offsets.is_pending(&OffsetKey::new(GROUP, topic, partition));
            assert_eq!(fetched.unwrap()[topic][&partition] == Err(ResponseError::UnstableOffsetCommit), is_pending);
        }
    }
}

#[test]
fn offsets_without_members_expire_one_by_one_and_take_the_group_along() {
    let mut host = Host::new(|_| {});
    host.commit(host.commit_of("a", 0, 1)).unwrap();
    host.pass(RETENTION_MS - 1);
    host.commit(host.commit_of("b", 0, 2)).unwrap();
    assert_eq!(host.offsets(), [("a", 1), ("b", 2)]);
    host.pass(SWEEP_MS);
    assert_eq!(host.offsets(), [("b", 2)]);
    host.pass(RETENTION_MS);
    assert_eq!((host.state(), host.stored().len()), (None, 0));
}

#[test]
fn subscribed_offsets_last_until_a_retention_after_the_group_emptied() {
    for is_classic in [true, false] {
        let mut host = Host::new(|_| {});
        host.commit(host.commit_of("a", 0, 1)).unwrap();
        host.commit(host.commit_of("b", 0, 2)).unwrap();
        let joined = is_classic.then(|| host.settle_alone(&plain_join("")));
        while host.now < 2 * RETENTION_MS {
            match &joined {
                Some(joined) => host.heartbeat(joined).unwrap(),
                None => _ = host.beat(&first_beat("m", &["a"])).unwrap(),
            }
            host.pass(SESSION_MS / 2);
        }
        assert_eq!(host.offsets(), [("a", 1)]);
        host.pass(RETENTION_MS / 2);
        host.restart();
        host.pass(RETENTION_MS / 2);
        assert_eq!(host.offsets(), [("a", 1)]);
        host.pass(2 * SWEEP_MS);
        assert_eq!((host.state(), host.stored().len()), (None, 0));
    }
}

#[test]
fn an_abandoned_change_of_protocol_does_not_shorten_the_retention() {
    let mut host = Host::new(|_| {});
    host.commit(host.commit_of("a", 0, 1)).unwrap();
    host.pass(RETENTION_MS - 1);
    host.beat(&first_beat("m", &["a"])).unwrap();
    host.beat(&bare_beat("m", -1)).unwrap();
    host.send_join(9, &plain_join(""));
    host.pass(2 * SWEEP_MS);
    host.restart();
    host.pass(2 * SWEEP_MS);
    assert_eq!(host.offsets(), [("a", 1)]);
    host.pass(RETENTION_MS);
    assert_eq!((host.state(), host.stored().len()), (None, 0));
}

#[test]
fn an_open_transaction_keeps_its_offset_and_its_group() {
    let mut host = Host::new(|_| {});
    host.commit(host.commit_of("a", 0, 1)).unwrap();
    host.commit(Commit { transaction: Some((7, 0)), ..host.commit_of("a", 0, 2) }).unwrap();
    host.pass(2 * RETENTION_MS);
    host.end_transaction(7, false);
    assert_eq!(host.offsets(), [("a", 1)]);
}

#[test]
fn a_topic_that_was_replaced_while_the_server_was_down_inherits_nothing() {
    let mut host = Host::new(|_| {});
    host.commit(host.commit_of("a", 0, 1)).unwrap();
    host.commit(host.commit_of("b", 0, 2)).unwrap();
    host.topics.get_mut("a").unwrap().0 = uuid::Uuid::max();
    host.restart();
    assert_eq!(host.offsets(), [("b", 2)]);
}

#[test]
fn only_offsets_beyond_the_end_are_clamped() {
    let mut host = Host::new(|_| {});
    (0..3).for_each(|index| host.commit(host.commit_of("a", index, 9 + i64::from(index))).unwrap());
    host.run(|groups, step| groups.clamp(step, |_, _| Some(10)));
    host.restart();
    assert_eq!(host.offsets(), [("a", 9), ("a", 10), ("a", 10)]);
}

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tierlog_cluster::{Command, NodeId};
use tierlog_hot::disk::{self, Disk};
use tierlog_hot::testing::records_in;
use tierlog_hot::wal::Wal;
use tierlog_node::testing::{World, within};
use tierlog_tier::TierError;
use tierlog_wire::ResponseError;
use tokio::time::{Instant, sleep, timeout};

use crate::testing::{TOPIC, TestNode};
use crate::{Acks, Relocations};

const SECOND: Duration = Duration::from_secs(1);

/// The controller is node 1, and so not the first leader.
async fn three_replicas(flags: &[(&str, &str)]) -> (Arc<World>, [TestNode; 3]) {
    let world = World::new(3);
    let nodes = TestNode::start_all(&world, flags).await;
    nodes[1].create_topic(&[2, 3, 1], &[]).await;
    (world, nodes.try_into().ok().unwrap())
}

async fn one_replica(settings: &[(&str, &str)]) -> TestNode {
    let node = TestNode::start_all(&World::new(1), &[]).await.remove(0);
    node.create_topic(&[1], settings).await;
    node
}

fn isr(node: &TestNode) -> Vec<NodeId> {
    node.replicas.metadata().topics[TOPIC].partitions[0].isr.clone()
}

#[tokio::test(start_paused = true)]
async fn a_sole_replica_shows_records_only_once_they_are_synced_unless_it_never_syncs() {
    for (policy, visible) in [("auto", 0), ("never", 1)] {
        let node = one_replica(&[("flush.policy", policy)]).await;
        let produced = node.append("one", Acks::All).unwrap();
        assert_eq!(node.replica().high_watermark(), visible);
        produced.durable().await.unwrap();
        assert_eq!((node.replica().high_watermark(), node.replica().is_synced()), (1, policy == "auto"));
    }
}

#[tokio::test(start_paused = true)]
async fn appends_that_arrive_together_share_a_sync() {
    let node = one_replica(&[]).await;
    let syncs = || node.replica().data_dir().syncs.load(std::sync::atomic::Ordering::SeqCst);
    let (before, produced) = (syncs(), Vec::from_iter((0..100).map(|_| node.append("one", Acks::All).unwrap())));
    produced[99].durable().await.unwrap();
    assert_eq!(syncs() - before, 1);
}

#[tokio::test(start_paused = true)]
async fn a_parked_fetch_answers_as_soon_as_there_are_records() {
    let (node, began) = (one_replica(&[]).await, Instant::now());
    let writing = async {
        sleep(SECOND).await;
        node.write("one").await.unwrap();
    };
    assert_eq!(tokio::join!(node.fetch(0, 60 * SECOND), writing).0.unwrap(), ["one"]);
    assert!(began.elapsed() < 10 * SECOND);
    assert_eq!(node.fetch(2, SECOND).await, Err(ResponseError::OffsetOutOfRange));
}

#[tokio::test(start_paused = true)]
async fn a_write_waits_for_a_silent_follower_until_that_has_left_the_isr() {
    let (world, [_, leader, follower]) = three_replicas(&[]).await;
    world.isolate(3);
    let produced = leader.append("one", Acks::All).unwrap();
    assert!(timeout(SECOND, produced.durable()).await.is_err());
    assert!(leader.fetch(0, Duration::ZERO).await.unwrap().is_empty());
    produced.durable().await.unwrap();
    assert_eq!(isr(&leader), [2, 1]);

    world.heal();
    within(10, "the follower's return", || isr(&leader).len() == 3).await;
    assert_eq!(follower.replica().end_offset(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_leader_that_is_cut_off_fences_itself_and_later_drops_what_only_it_has() {
    let (world, [_, former, successor]) = three_replicas(&[("auto.leader.rebalance.enable", "false")]).await;
    former.write("kept").await.unwrap();
    let old = former.replica();
    world.isolate(2);
    assert!(former.write("lost").await.unwrap_err().is_not_leader() && old.is_fenced());
    within(10, "an election", || successor.replica().is_leader()).await;
    successor.write("new").await.unwrap();

    world.heal();
    within(10, "the former leader to follow", || former.replica().high_watermark() == 2).await;
    assert_eq!(former.fetch(0, SECOND).await.unwrap(), ["kept", "new"]);
    assert!(matches!(old.log().check_usable(), Err(TierError::Closed)));
}

#[tokio::test(start_paused = true)]
async fn too_few_replicas_refuse_writes_that_ask_for_all() {
    let (_world, [first, leader, third]) = three_replicas(&[]).await;
    [first, third].iter().for_each(|follower| follower.replica().fail(TierError::Refused("a bad disk".into())));
    within(10, "the ISR to shrink", || isr(&leader) == [2]).await;
    assert_eq!(leader.write("one").await.unwrap_err().code, ResponseError::NotEnoughReplicas);
    leader.append("two", Acks::Leader).unwrap().durable().await.unwrap();
    assert_eq!(leader.replica().high_watermark(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_deletion_of_records_ends_only_when_every_follower_has_it() {
    let (_world, nodes) = three_replicas(&[]).await;
    for value in ["one", "two"] {
        nodes[1].write(value).await.unwrap();
    }
    assert_eq!(nodes[1].replicas.topic(TOPIC).unwrap().delete_records(0, 1).await.unwrap(), 1);
    assert_eq!(nodes.each_ref().map(|node| node.replica().log().start_offset()), [1; 3]);
}

#[tokio::test(start_paused = true)]
async fn a_follower_goes_on_copying_after_a_move_to_another_directory() {
    let (_world, [follower, leader, _]) = three_replicas(&[("log.dirs", "/a,/b")]).await;
    leader.write("before").await.unwrap();
    Relocations::new(follower.replicas.clone()).move_partition(TOPIC, 0, Path::new("/b")).unwrap();
    within(10, "the move", || follower.disk.list(Path::new("/a/events-0")).is_err()).await;
    for _ in 0..10 {
        timeout(2 * SECOND, leader.write("after")).await.unwrap().unwrap();
        sleep(SECOND).await;
    }
    assert_eq!((follower.replica().end_offset(), isr(&leader).len()), (11, 3));
    assert_eq!(follower.replica().data_dir().path, Path::new("/b"));
}

#[tokio::test(start_paused = true)]
async fn what_is_acknowledged_after_a_rename_outlives_a_power_cut() {
    let node = one_replica(&[]).await;
    node.write("before").await.unwrap();
    let id = node.replicas.topic(TOPIC).unwrap().id;
    let undeletion = Command::UndeleteTopic { id, name: TOPIC.into(), replaces_at_ms: None };
    for command in [Command::SoftDeleteTopic { name: TOPIC.into(), at_ms: 1 }, undeletion] {
        node.control.controller.commit(command).await.unwrap();
    }
    node.write("after").await.unwrap();
    for seed in 0..20 {
        let disk = Arc::new(node.disk.after_power_cut(&mut fastrand::Rng::with_seed(seed)));
        Wal::replay(disk.clone(), Path::new("/data")).unwrap();
        let segment = disk::read(&*disk, Path::new("/data/events-0/00000000000000000000.log"), u64::MAX).unwrap();
        assert_eq!(records_in(&segment).len(), 2);
    }
}

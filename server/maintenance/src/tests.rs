use std::sync::Arc;
use std::time::Duration;

use tierlog_controller::testing::ControlPlane;
use tierlog_coordinator::{Groups, ProducerIds, Transactions};
use tierlog_node::testing::{World, within};
use tierlog_registry::Registry;
use tierlog_replication::testing::TestNode;
use tierlog_tier::testing::{Fault, Operation};
use tokio::time::sleep;

use crate::Maintenance;

const SECOND: Duration = Duration::from_secs(1);

/// Every node has a replica, and the first leads.
async fn start(size: i32, settings: &[(&str, &str)]) -> (Arc<World>, Vec<(TestNode, Maintenance)>) {
    let world = World::new(size);
    let nodes = TestNode::start_all(&world, &[("log.retention.check.interval.ms", "10000")]).await;
    nodes[0].create_topic(&Vec::from_iter(1..=size), settings).await;
    let maintain = |node: TestNode| {
        let (replicas, ControlPlane { controller, ownership, .. }) = (&node.replicas, &node.control);
        let groups = Groups::new(replicas.clone(), controller.clone());
        let producer_ids = ProducerIds::new(replicas.node.clone(), controller.clone());
        let transactions = Transactions::new(replicas.clone(), controller.clone(), groups, producer_ids);
        let registry = Registry::new(replicas.clone(), controller.clone(), ownership.clone()).unwrap();
        let maintenance =
            Maintenance::new(replicas.clone(), controller.clone(), ownership.clone(), transactions, registry);
        maintenance.start();
        (node, maintenance)
    };
    (world, nodes.into_iter().map(maintain).collect())
}

#[tokio::test(start_paused = true)]
async fn a_segment_is_uploaded_when_it_is_old_and_then_leaves_every_disk() {
    let (_world, nodes) = start(3, &[("segment.ms", "20000"), ("local.retention.ms", "0")]).await;
    let leader = &nodes[0].0;
    leader.write("one").await.unwrap();
    sleep(18 * SECOND).await;
    assert_eq!(leader.replica().log().upload_offset(), 0);
    within(20, "the evictions", || nodes.iter().all(|(node, _)| node.replica().local_bytes() == 0)).await;
    assert_eq!(leader.fetch(0, SECOND).await.unwrap(), ["one"]);
}

#[tokio::test(start_paused = true)]
async fn an_outage_keeps_records_on_disk_and_shows_until_it_ends() {
    let (world, nodes) = start(1, &[("segment.ms", "1000"), ("local.retention.ms", "0")]).await;
    let (node, maintenance) = &nodes[0];
    node.control.ownership.publish().await.unwrap();
    world.store.script(|_| Some(Fault::Fail));
    node.write("one").await.unwrap();
    within(30, "the trouble to show", || maintenance.jobs.trouble(&node.replica()).is_some()).await;
    assert!(maintenance.flusher.flush(node.replicas.topics()).await.is_err() && node.replica().local_bytes() > 0);

    world.store.heal();
    within(60, "the eviction", || node.replica().local_bytes() == 0).await;
    within(10, "the trouble to go", || maintenance.jobs.trouble(&node.replica()).is_none()).await;
}

#[tokio::test(start_paused = true)]
async fn a_flush_through_a_follower_uploads_the_active_segment_and_then_nothing_is_written() {
    let (world, nodes) = start(3, &[]).await;
    nodes[0].0.write("one").await.unwrap();
    let (follower, maintenance) = &nodes[2];
    assert_eq!(maintenance.flusher.flush(follower.replicas.topics()).await.unwrap().partitions, 1);
    assert_eq!(nodes[0].0.replica().log().upload_offset(), 1);
    world.store.take_requests();
    sleep(60 * SECOND).await;
    assert_eq!(world.store.count(Operation::Put), 0);
}

#[tokio::test(start_paused = true)]
async fn retention_reaches_an_idle_partition_and_leaves_its_records_recoverable() {
    let (_world, nodes) = start(1, &[("retention.ms", "600000")]).await;
    let (node, log) = (&nodes[0].0, nodes[0].0.replica().log().clone());
    node.write("one").await.unwrap();
    sleep(590 * SECOND).await;
    assert_eq!(log.start_offset(), 0);
    within(60, "the expiry", || log.start_offset() == 1).await;
    assert_eq!(log.retained_offset(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_full_disk_gives_up_only_what_is_in_the_bucket() {
    let (world, nodes) = start(1, &[("local.retention.ms", "-2")]).await;
    let (node, maintenance) = &nodes[0];
    node.write("uploaded").await.unwrap();
    maintenance.flusher.flush(node.replicas.topics()).await.unwrap();
    node.write("local").await.unwrap();
    assert_eq!(node.replica().log().status().local_start_offset, 0);
    world.store.script(|_| Some(Fault::Fail));
    node.disk.set_full(true);
    sleep(30 * SECOND).await;
    assert_eq!(node.replica().log().status().local_start_offset, 1);
    assert_eq!(node.fetch(1, SECOND).await.unwrap(), ["local"]);
}

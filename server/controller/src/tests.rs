use std::sync::Arc;
use std::time::Duration;

use tierlog_cluster::{Command, Metadata, NodeId};
use tierlog_node::testing::{World, within};
use tierlog_node::{Applied, Pool, random_id};
use tierlog_tier::journal::{Epoch, Journal};
use tierlog_tier::testing::{Fault, Operation};
use tierlog_wire::ResponseError;
use tokio::time::sleep;

use crate::testing::ControlPlane;
use crate::{META_PREFIX, Reassignment};

/// Nodes without replicas. Node 1 is the controller.
async fn start(world: &Arc<World>) -> Vec<ControlPlane> {
    let mut planes = Vec::<ControlPlane>::new();
    for id in 1..=world.size {
        let node = world.open(id, Arc::default(), &[]).await.unwrap();
        let plane = ControlPlane::new(node.clone(), planes.first().map(|first| &*first.node)).await;
        plane.node.spawn(Pool::Control, async move {
            loop {
                let version = node.store.state().version;
                node.applied.set(Applied { version, has_replicas: true });
                node.store.until(|state| state.version != version).await;
            }
        });
        plane.enter_service().await;
        planes.push(plane);
    }
    planes[0].await_voters(planes.len()).await;
    planes
}

fn is_live(plane: &ControlPlane, node: NodeId) -> bool {
    plane.node.store.state().nodes[&node].is_live()
}

fn journal(plane: &ControlPlane, epoch: Epoch) -> Journal<Metadata> {
    Journal::new(plane.node.tier.bucket.clone(), plane.node.tier.clock.clone(), META_PREFIX.into(), epoch)
}

#[tokio::test(start_paused = true)]
async fn of_changes_that_race_on_three_nodes_one_wins_and_all_see_it() {
    let planes = start(&World::new(3)).await;
    let outcomes = futures::future::join_all(planes.iter().map(|plane| plane.create_topic("t", &[1], &[]))).await;
    let [(id, _)] = Vec::from_iter(outcomes.into_iter().flatten())[..] else { panic!("not one winner") };
    assert!(planes.iter().all(|plane| plane.node.store.state().topics["t"].id == id));
}

#[tokio::test(start_paused = true)]
async fn a_lease_ends_before_its_node_is_fenced() {
    // The controller, and another node.
    for victim in [1, 2] {
        let world = World::new(3);
        let planes = start(&world).await;
        let (membership, witness) = (&planes[victim as usize - 1].membership, &planes[2]);
        sleep(Duration::from_secs(5)).await;
        assert!(membership.has_lease());
        world.isolate(victim);
        within(10, "the fencing", || !is_live(witness, victim)).await;
        assert!(!membership.has_lease());
        world.heal();
        within(10, "its return", || is_live(witness, victim) && membership.has_lease()).await;
        planes.iter().for_each(|plane| plane.node.stop_tasks());
    }
}

#[tokio::test(start_paused = true)]
async fn a_change_without_a_majority_fails_and_does_not_take_effect_later() {
    let world = World::new(3);
    let planes = start(&world).await;
    world.isolate(1);
    let error = planes[0].create_topic("t", &[1], &[]).await.unwrap_err();
    assert_eq!(error.code, ResponseError::RequestTimedOut);
    assert!(planes[0].controller.confirm().await.is_err() && !planes[0].membership.has_controller());
    world.heal();
    within(10, "a controller", || planes[0].membership.has_controller()).await;
    assert!(planes[0].controller.catch_up().await.unwrap().topics.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_stopping_controller_passes_on_its_office_and_its_leads() {
    let planes = start(&World::new(3)).await;
    planes[0].create_topic("t", &[1, 2, 3], &[]).await.unwrap();
    planes[0].membership.hand_over().await;
    assert_eq!(planes[1].node.store.state().topics["t"].partitions[0].leader, Some(2));
    assert!(planes[1].controller.id().is_some_and(|id| id != 1));
}

#[tokio::test(start_paused = true)]
async fn a_move_to_an_unknown_node_or_to_a_silent_one_alone_is_refused() {
    let world = World::new(3);
    let planes = start(&world).await;
    planes[0].create_topic("t", &[1, 2, 3], &[]).await.unwrap();
    world.isolate(3);
    let to = |replicas: &[NodeId]| Reassignment { topic: "t".into(), partition: 0, replicas: Some(replicas.into()) };
    let outcomes = planes[0].operations.reassign(vec![to(&[1, 9]), to(&[3])], true).await.unwrap();
    let codes = Vec::from_iter(outcomes.into_iter().map(|outcome| outcome.unwrap_err().code));
    assert_eq!(codes, [ResponseError::InvalidReplicaAssignment; 2]);
}

#[tokio::test(start_paused = true)]
async fn metadata_changes_without_the_bucket_and_is_published_once_that_is_back() {
    let world = World::new(1);
    let plane = start(&world).await.remove(0);
    world.store.script(|_| Some(Fault::Fail));
    plane.create_topic("t", &[1], &[]).await.unwrap();
    let version = plane.node.store.state().version;
    assert!(plane.ownership.publish().await.is_err() && !plane.ownership.has_published(version));

    world.store.heal();
    within(60, "the metadata in the bucket", || plane.ownership.has_published(version)).await;
    assert!(journal(&plane, Epoch::default()).read().await.unwrap().unwrap().state.topics.contains_key("t"));
    world.store.take_requests();
    sleep(Duration::from_secs(60)).await;
    assert_eq!(world.store.count(Operation::Put), 0);
}

#[tokio::test(start_paused = true)]
async fn an_idle_owner_notices_a_take_over() {
    let plane = start(&World::new(1)).await.remove(0);
    plane.ownership.publish().await.unwrap();
    let mut restored = Metadata::clone(&plane.node.store.state());
    restored.apply(Command::Restore { id: random_id(), peer_address: None });
    let epoch = Epoch { generation: restored.generation, ..Epoch::default() };
    journal(&plane, epoch).claim(|_| Ok(Arc::new(restored.clone()))).await.unwrap();
    within(10, "the owner to give up", || plane.node.failure().is_some()).await;
    assert!(plane.create_topic("t", &[1], &[]).await.is_err());
}

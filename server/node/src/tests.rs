use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tierlog_hot::disk::Disk;
use tierlog_hot::testing::MemoryDisk;
use tierlog_tier::TierError;
use tierlog_wire::ResponseError;

use crate::testing::World;
use crate::{ApiError, Applied, NodeContext, PeerCall, PeerError, random_id};

const WAIT: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
struct Halve(u32);

impl PeerCall for Halve {
    const NAME: &'static str = "halve";
    type Reply = u32;
}

/// Node 2 serves [`Halve`].
async fn pair(world: &Arc<World>) -> [Arc<NodeContext>; 2] {
    let caller = world.open(1, Arc::default(), &[]).await.unwrap();
    let callee = world.open(2, Arc::default(), &[]).await.unwrap();
    callee.peers.as_ref().unwrap().network.attach(Arc::downgrade(&callee));
    callee.applied.set(Applied { version: 0, has_replicas: true });
    callee.serve(&callee, |_, Halve(number)| async move {
        number.is_multiple_of(2).then_some(number / 2).ok_or_else(|| ApiError::invalid_request("it is odd"))
    });
    [caller, callee]
}

#[tokio::test(start_paused = true)]
async fn a_refusal_a_timeout_and_an_absent_node_are_told_apart() {
    let world = World::new(3);
    let [caller, _callee] = pair(&world).await;
    assert_eq!(caller.ask(2, &Halve(6), WAIT).await.unwrap(), 3);
    let refusal = caller.ask(2, &Halve(7), WAIT).await;
    assert!(matches!(refusal, Err(PeerError::Refused(error)) if error.code == ResponseError::InvalidRequest));
    assert!(matches!(caller.ask(3, &Halve(6), WAIT).await, Err(PeerError::Unreachable(_))));

    world.isolate(2);
    let silence = caller.ask(2, &Halve(6), WAIT).await.unwrap_err();
    assert!(matches!(silence, PeerError::TimedOut(2)));
    assert!(!ApiError::from(silence).is_not_leader());
}

#[tokio::test(start_paused = true)]
async fn a_call_waits_for_the_callee_to_open_its_replicas() {
    let [caller, callee] = pair(&World::new(2)).await;
    callee.applied.set(Applied::default());
    assert!(caller.ask(2, &Halve(6), WAIT).await.unwrap_err().to_string().contains("behind with the metadata"));

    let opening = async {
        tokio::time::sleep(Duration::from_secs(1)).await;
        callee.applied.set(Applied { version: 0, has_replicas: true });
    };
    assert_eq!(tokio::join!(caller.ask(2, &Halve(6), WAIT), opening).0.unwrap(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_fenced_node_answers_nobody_and_says_why() {
    let [caller, callee] = pair(&World::new(2)).await;
    callee.self_fence(&TierError::Fenced("meta".into()));
    assert!(callee.failed().await.0.contains("has taken over meta"));
    assert!(caller.ask(2, &Halve(6), WAIT).await.unwrap_err().may_have_moved());
}

#[tokio::test(start_paused = true)]
async fn a_malformed_request_gets_an_error() {
    let [_, callee] = pair(&World::new(2)).await;
    let requests: [&[u8]; 3] = [b"\xff", br#"{"name":"halve","body":"six"}"#, br#"{"name":"double","body":6}"#];
    for request in requests {
        let head = callee.answer_peer(request).await.head;
        assert!(serde_json::from_slice::<Result<u32, ApiError>>(&head).unwrap().is_err());
    }
}

#[tokio::test(start_paused = true)]
async fn directories_of_two_services_or_of_kafka_are_refused() {
    let (world, disk) = (World::new(1), Arc::<MemoryDisk>::default());
    for dir in ["/a", "/b"] {
        world.open(1, disk.clone(), &[("log.dirs", dir)]).await.unwrap().store.save().unwrap();
    }
    disk.create_dir_all(Path::new("/kafka")).unwrap();
    disk.open_or_create(Path::new("/kafka/meta.properties")).unwrap();
    for (dirs, cause) in [("/a,/b", "different tierlog services"), ("/a,/kafka", "Apache Kafka's data directory")] {
        let refusal = world.open(1, disk.clone(), &[("log.dirs", dirs)]).await.err().unwrap();
        assert!(refusal.0.contains(cause), "{refusal}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_partition_directory_is_reused_only_while_it_holds_no_records() {
    let disk = Arc::<MemoryDisk>::default();
    let dir = World::new(1).open(1, disk.clone(), &[]).await.unwrap().data_dirs[0].clone();
    let (path, [first, second]) = (dir.partition_path("a-b", 0), [(); 2].map(|()| random_id()));
    dir.create_partition(&path, first).unwrap();
    dir.create_partition(&path, second).unwrap();
    assert_eq!((dir.topic_id_of(&path), dir.list_partitions().unwrap()), (Some(second), vec![("a-b".into(), 0)]));

    disk.open_or_create(&path.join("0.log")).unwrap().append(b"records", &[]).unwrap();
    assert!(dir.create_partition(&path, first).is_err() && dir.belongs_to(&path, second));
}

#[tokio::test(start_paused = true)]
async fn a_full_directory_refuses_records_until_it_has_room() {
    let disk = Arc::<MemoryDisk>::default();
    let dir = World::new(1).open(1, disk.clone(), &[]).await.unwrap().data_dirs[0].clone();
    for is_full in [true, false] {
        disk.set_full(is_full);
        dir.measure(Some(1000));
        assert_eq!([dir.is_full(), dir.shortage_bytes() > 0, dir.admit_records(1, None).is_err()], [is_full; 3]);
    }
}

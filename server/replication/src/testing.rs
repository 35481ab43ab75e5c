//! Nodes with replicas in memory, for the tests of this crate and of those above it.

use std::sync::Arc;
use std::time::Duration;

use tierlog_cluster::NodeId;
use tierlog_controller::testing::ControlPlane;
use tierlog_hot::batch::{BatchBuilder, Codec};
use tierlog_hot::testing::{MemoryDisk, records_in};
use tierlog_node::ApiError;
use tierlog_node::testing::{World, bytes_of, within};
use tierlog_wire::ResponseError;

use crate::{Acks, FetchLimits, FetchPart, Produced, Replica, ReplicaManager, Replication};

/// The topic that the methods here are about.
pub const TOPIC: &str = "events";

pub struct TestNode {
    pub control: ControlPlane,
    pub replicas: Arc<ReplicaManager>,
    pub disk: Arc<MemoryDisk>,
    _replication: Replication,
}

impl TestNode {
    /// All of the world's nodes. The first is the controller.
    pub async fn start_all(world: &Arc<World>, flags: &[(&str, &str)]) -> Vec<Self> {
        let mut nodes = Vec::<Self>::new();
        for id in 1..=world.size {
            let disk = Arc::<MemoryDisk>::default();
            let node = world.open(id, disk.clone(), flags).await.expect("a node");
            let control = ControlPlane::new(node.clone(), nodes.first().map(|first| &*first.control.node)).await;
            let ControlPlane { controller, membership, ownership, .. } = &control;
            let replicas =
                ReplicaManager::start(node, controller.clone(), membership.clone(), ownership.clone(), |_| {});
            let replication = Replication::new(replicas.clone());
            control.enter_service().await;
            replicas.hold(replicas.open_replicas(replicas.metadata()).await.expect("a disk")).await;
            replication.start();
            nodes.push(Self { control, replicas, disk, _replication: replication });
        }
        nodes[0].control.await_voters(nodes.len()).await;
        nodes
    }

    /// Returns once the topic can commit.
    pub async fn create_topic(&self, replicas: &[NodeId], settings: &[(&str, &str)]) {
        self.control.create_topic(TOPIC, replicas, settings).await.expect("a topic");
        within(10, "the replicas", || !self.replicas.metadata().topics[TOPIC].partitions[0].is_untouched).await;
    }

    /// Whether it leads or follows.
    pub fn replica(&self) -> Arc<Replica> {
        self.replicas.topic(TOPIC).and_then(|topic| topic.replica(0).cloned()).expect("a replica")
    }

    pub fn append(&self, value: &str, acks: Acks) -> Result<Produced, ApiError> {
        let (topic, mut batch) = (self.replicas.topic(TOPIC)?, BatchBuilder::new(Codec::None));
        batch.push(self.replicas.node.now_ms(), Some(b"key"), Some(value.as_bytes()), &[]);
        topic.partition(0)?.append(&topic.config, &batch.accept(), acks)
    }

    /// With `acks=all`.
    pub async fn write(&self, value: &str) -> Result<(), ApiError> {
        self.append(value, Acks::All)?.durable().await
    }

    /// The values that one fetch from this replica gives.
    pub async fn fetch(&self, offset: i64, max_wait: Duration) -> Result<Vec<String>, ResponseError> {
        let part = FetchPart { partition: Ok(self.replica()), offset, last_fetched_epoch: -1, max_bytes: 1 << 20 };
        let limits = FetchLimits { max_wait, min_bytes: 1, max_bytes: 1 << 20, committed_only: false, filter: None };
        let fetched = self.replicas.fetch(&[part], limits, std::future::pending()).await.remove(0)?;
        let records = records_in(&bytes_of(&fetched.records).expect("readable records"));
        Ok(records
            .into_iter()
            .map(|record| String::from_utf8_lossy(&record.value.unwrap_or_default()).into())
            .collect())
    }
}

//! A node's control plane in memory, for the tests of this crate and of those above it.

use std::sync::Arc;

use tierlog_cluster::{Command, NodeId, TopicIdPartition};
use tierlog_node::testing::within;
use tierlog_node::{ApiError, NodeContext, random_id};
use tierlog_tier::journal::Follower;

use crate::{ActiveController, Contact, Controller, META_PREFIX, Membership, Operations, Ownership};

pub struct ControlPlane {
    pub node: Arc<NodeContext>,
    pub controller: Arc<Controller>,
    pub membership: Arc<Membership>,
    pub ownership: Arc<Ownership>,
    pub operations: Operations,
    active: Arc<ActiveController>,
}

impl ControlPlane {
    /// With a `founder`, the node joins its cluster.
    pub async fn new(node: Arc<NodeContext>, founder: Option<&NodeContext>) -> Self {
        founder.inspect(|founder| node.store.join(node.store.member(), founder.store.state()));
        let controller = Controller::start(node.clone(), true).await.expect("a Raft member");
        let watch = Follower::new(node.tier.bucket.clone(), node.tier.clock.clone(), META_PREFIX.into());
        let (membership, ownership) = (Membership::new(controller.clone()), Ownership::new(controller.clone(), watch));
        let operations = Operations::new(controller.clone(), membership.clone());
        Self { active: ActiveController::new(controller.clone()), node, controller, membership, ownership, operations }
    }

    /// Something must be applying the metadata.
    pub async fn enter_service(&self) {
        self.active.start().await.expect("a controller");
        self.membership.register(Vec::new()).await.expect("a registration");
        self.ownership.claim(Contact::Welcome).await.expect("the bucket");
        self.membership.enter_service(Vec::new(), Vec::new()).await.expect("an admission");
        self.ownership.start();
    }

    pub async fn await_voters(&self, count: usize) {
        within(30, "the voters", || self.controller.quorum.voters().len() == count).await;
    }

    /// Creates a topic of one partition, unless the name is taken.
    pub async fn create_topic(
        &self,
        name: &'static str,
        replicas: &[NodeId],
        settings: &[(&str, &str)],
    ) -> Result<TopicIdPartition, ApiError> {
        let (id, config) = (random_id(), settings.iter().map(|&(name, value)| (name.into(), value.into())).collect());
        let replicas = vec![replicas.to_vec()];
        let command =
            Command::CreateTopic { name: name.into(), id, partitions: 1, config, replicas, wanted_replicas: 0 };
        let plan = move |metadata: &tierlog_cluster::Metadata| match metadata.topics.contains_key(name) {
            true => Err(ApiError::invalid_request("it exists")),
            false => Ok((Some(command.clone()), (id, 0))),
        };
        self.controller.change(plan).await
    }
}

//! Internal to tierlog: the running service without sockets.
//!
//! [`Broker`] wires the parts of a node together, starts and stops them in order, and has the requests that span several.
//! No part holds it. The clock, the disk, the bucket and the network are handed in through an [`Environment`].

pub mod access;
mod admin;
pub mod configs;
pub mod deletion;
pub mod import;
mod lifecycle;
mod produce;
mod read_replica;
mod restore;
#[cfg(test)]
mod simulation;
mod startup;
mod status;

use std::sync::{Arc, OnceLock};

use tierlog_cluster::{Command, Metadata};
use tierlog_controller::{ActiveController, Controller, Membership, Operations, Ownership};
use tierlog_coordinator::{Groups, ProducerIds, Transactions};
use tierlog_maintenance::Maintenance;
use tierlog_node::{ApiError, NodeContext};
use tierlog_registry::Registry;
use tierlog_replication::{Relocations, ReplicaManager, Replication, Topic};
use tierlog_settings::Dynamic;
use uuid::Uuid;

use crate::access::Access;
use crate::produce::Intake;
use crate::read_replica::ReadReplica;

pub use admin::{ConfigEdit, ConfigTarget, CreatedTopic, NewTopic};
pub use lifecycle::Stopped;
pub use startup::{Mode, RestoreCode, StoppedNode, open_bucket};
pub use status::{FailingExport, GroupLag, OldestPending, ServiceStatus};

pub struct Broker {
    pub node: Arc<NodeContext>,
    pub cluster_id: String,
    pub access: Arc<Access>,
    pub controller: Arc<Controller>,
    pub membership: Arc<Membership>,
    pub operations: Operations,
    pub replicas: Arc<ReplicaManager>,
    pub relocations: Arc<Relocations>,
    pub producer_ids: Arc<ProducerIds>,
    pub groups: Arc<Groups>,
    pub transactions: Arc<Transactions>,
    pub registry: Arc<Registry>,
    pub maintenance: Maintenance,
    active_controller: Arc<ActiveController>,
    ownership: Arc<Ownership>,
    replication: Replication,
    intake: Intake,
    read_replica: Option<Arc<ReadReplica>>,
    restored_point: OnceLock<Arc<tierlog_tier::point::RestorePoint>>,
    restore_report: OnceLock<String>,
}

impl Broker {
    pub fn topic(&self, name: &str) -> Result<Arc<Topic>, ApiError> {
        self.replicas.topic(name)
    }

    pub fn topic_by_id(&self, id: Uuid) -> Result<Arc<Topic>, ApiError> {
        self.replicas.topic_by_id(id)
    }

    /// Ordered by name.
    pub fn topics(&self) -> Vec<Arc<Topic>> {
        self.replicas.topics()
    }

    pub fn metadata(&self) -> Arc<Metadata> {
        self.replicas.metadata()
    }

    /// The broker-level overrides made through the Kafka API.
    pub fn dynamic(&self) -> Dynamic {
        self.replicas.dynamic()
    }

    /// As [`Controller::change`], for a plan that looks at this node's topics.
    async fn change<T: Send + 'static>(
        self: &Arc<Self>,
        plan: impl Fn(&Self) -> Result<(Option<Command>, T), ApiError> + Send + Sync + 'static,
    ) -> Result<T, ApiError> {
        let broker = self.clone();
        self.controller.change(move |_| plan(&broker)).await
    }
}

/// The parts' tasks hold the parts, so they must end for those to be freed.
impl Drop for Broker {
    fn drop(&mut self) {
        self.node.stop_tasks();
    }
}

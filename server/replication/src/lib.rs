//! Internal to tierlog: this node's replicas, their roles, and copying between nodes. It knows no coordinator, export
//! or socket.
//!
//! [`ReplicaManager`] applies the metadata to the [`Replica`]s, and publishes them as one immutable [`Topics`]. Records
//! go from a leader's `fetch_server` to a follower's `fetcher`. Leaders ask the controller to change their ISRs (`isr`).
//!
//! Locks are taken in this order: the manager's state, a replica's checkpoint, its verifications, a coordinator's
//! state, the log's own (appending, flushing, files, the local log), the leadership, and then any other.

mod changes;
mod directories;
mod fetch;
mod fetch_server;
mod fetcher;
mod fold;
mod handover;
mod isr;
mod manager;
mod protocol;
mod relocation;
mod repair;
mod replica;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(test)]
mod tests;
mod topic;
mod unclean;
mod watchdog;
mod write_gate;

use std::sync::Arc;

use tierlog_node::Pool;

use crate::fetch_server::FetchServer;
use crate::isr::IsrUpdater;
use crate::repair::Repairs;

pub use changes::{ChangeQueue, Changes};
pub use fetch::{FetchLimits, FetchPart, Fetched};
pub use fold::{Fold, State, Stored};
pub use manager::{Opened, PARALLEL_PARTITIONS, ReplicaManager, offline};
pub use relocation::{Move, Relocations};
pub use replica::{Acks, Counters, Coverage, OffsetQuery, PointDemand, Produced, Replica, Stamp, VerificationGuard};
pub use topic::{PartitionState, Topic, Topics, log_config};
pub use write_gate::PARALLEL_MANIFESTS;

/// The tasks and peer calls that keep the replicas in step with other nodes'.
pub struct Replication {
    replicas: Arc<ReplicaManager>,
    repairs: Arc<Repairs>,
    _fetch_server: Arc<FetchServer>,
}

impl Replication {
    pub fn new(replicas: Arc<ReplicaManager>) -> Self {
        handover::serve(&replicas);
        Self { repairs: Repairs::new(replicas.clone()), _fetch_server: FetchServer::new(replicas.clone()), replicas }
    }

    /// Call it once the replicas are open.
    pub fn start(&self) {
        let (node, replicas) = (&self.replicas.node, &self.replicas);
        node.spawn(Pool::Network, IsrUpdater::new(replicas.clone()).run());
        node.spawn(Pool::Network, unclean::lead_after_unclean_elections(replicas.clone()));
        node.spawn(Pool::Network, fetcher::start_fetchers(replicas.clone(), self.repairs.clone()));
        node.spawn(Pool::Control, watchdog::run(replicas.clone()));
    }
}

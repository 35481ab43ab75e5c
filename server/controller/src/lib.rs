//! Internal to tierlog: the cluster's control plane. It knows no logs.
//!
//! The controller is the node that leads the Raft log; a single node is its own. [`ActiveController`] is its work.
//! Every node reaches it through [`Controller`], stays registered through [`Membership`], and makes sure through
//! [`Ownership`] that the bucket is still the service's. The rules themselves are in `tierlog_cluster`.

mod active;
mod client;
mod elections;
mod lineage;
mod membership;
mod operations;
mod ownership;
mod placement;
mod protocol;
mod replication_factor;
mod status;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(test)]
mod tests;

pub use active::ActiveController;
pub use client::Controller;
pub use elections::Election;
pub use lineage::{
    META_PREFIX, START_TIMEOUT, check_member, check_names, check_owner, check_source, unless_unreachable,
};
pub use membership::{Membership, REMINDER_PAUSE};
pub use operations::{Operations, Reassignment, Relocation, check_assignments};
pub use ownership::{Contact, Ownership};
pub use protocol::{LogEnds, Ping};
pub use replication_factor::{LowReplication, LowReplicationTopic, check_replication_factor};
pub use status::{ClusterStatus, NodeStatus, PartitionTrouble};

//! The calls by which the controller and the leaders take a restore point.

use serde::{Deserialize, Serialize};
use tierlog_cluster::TopicIdPartition;
use tierlog_node::PeerCall;
use tierlog_tier::journal::Epoch;
use tierlog_tier::point::PartitionPoint;

/// Asks the controller for a point. It answers with the end of the next attempt, whoever has caused that.
#[derive(Serialize, Deserialize)]
pub(super) struct TakePoint {
    /// Somebody waits for it.
    pub is_urgent: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) enum Outcome {
    Taken,
    /// No attempt has ended for a while.
    Pending,
    /// Something was changing, which passes by itself.
    Void(String),
    Failed(String),
}

impl PeerCall for TakePoint {
    const NAME: &'static str = "take-point";
    const NEEDS_METADATA: bool = false;
    type Reply = Outcome;
}

/// Every node does one before any does the next.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Step {
    /// Closes the segments that have gained much, so that they can be staged; or all, so that tails can go.
    Prepare {
        closes_all: bool,
    },
    Hold,
    NoteOffsets,
    NoteRecords,
    /// The transactions' state and the schemas. It ends the hold.
    NoteRest,
    /// With the number of the point that now holds.
    Committed(u64),
    Abandoned,
}

#[derive(Serialize, Deserialize)]
pub(super) struct DoStep {
    /// Tells one attempt from another.
    pub attempt: u64,
    pub step: Step,
}

/// Empty but for [`Step::NoteRest`].
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Noted {
    pub partitions: Vec<TopicIdPartition>,
    /// The metadata that must be in the bucket first.
    pub metadata_version: u64,
    pub has_new_schemas: bool,
}

impl PeerCall for DoStep {
    const NAME: &'static str = "point-step";
    type Reply = Noted;
}

/// Has a node upload what it has noted. It is asked again for as long as it answers `None`.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Upload {
    pub attempt: u64,
    pub number: u64,
    pub epoch: Epoch,
    /// The last point's entries of the noted partitions.
    pub earlier: Vec<(TopicIdPartition, PartitionPoint)>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Uploaded {
    pub tails: Vec<String>,
    pub partitions: Vec<(TopicIdPartition, Option<PartitionPoint>)>,
    pub behind: Vec<TopicIdPartition>,
}

impl PeerCall for Upload {
    const NAME: &'static str = "point-upload";
    /// Or the reason why the attempt is void.
    type Reply = Option<Result<Uploaded, String>>;
}

//! What a follower and its leader say to each other.
//!
//! There is one long poll from each data directory of a follower node to each leader node, for all the partitions between
//! them. A follower's position is its acknowledgement. A session remembers the positions, so a request names only those
//! that have changed. A follower that loses an answer begins a new session.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tierlog_cluster::{NodeId, Position, TopicIdPartition};
use tierlog_node::PeerCall;
use tierlog_tier::Base;
use tierlog_tier::manifest::Manifest;
use uuid::Uuid;

use crate::fold::State;

pub(crate) const MAX_WAIT: Duration = Duration::from_millis(400);
pub(crate) const MAX_RESPONSE_BYTES: usize = 8 << 20;
/// At least this often, either side looks at the partitions that have changed in any way.
const REFRESH_MS: u64 = 250;
/// And this often at all of them, in case a change went unnoted.
const FULL_REFRESH_MS: u64 = 30_000;

/// When a session last looked for changes that wake nobody.
#[derive(Default)]
pub(crate) struct Refreshes {
    next_ms: u64,
    next_full_ms: u64,
}

impl Refreshes {
    /// `Some` if one is due, with whether it is a full one.
    pub fn due(&mut self, now_ms: u64) -> Option<bool> {
        let is_due = |next_ms: &mut u64, pause_ms| (now_ms >= *next_ms).then(|| *next_ms = now_ms + pause_ms).is_some();
        is_due(&mut self.next_ms, REFRESH_MS).then(|| is_due(&mut self.next_full_ms, FULL_REFRESH_MS))
    }
}

/// Tells a manifest from the others of its partition, as far as a follower cares.
pub(crate) type ManifestMark = ((i64, u64), i64, u64);

pub(crate) fn mark_of(manifest: &Manifest) -> ManifestMark {
    ((manifest.end_offset, manifest.cleaning.rewrites), manifest.start_offset, manifest.segments())
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct FetchPosition {
    pub partition: TopicIdPartition,
    pub leader_epoch: i32,
    pub position: Position,
    /// That of the last record.
    pub last_epoch: Option<i32>,
    pub manifest: ManifestMark,
    /// The follower needs the room of the deleted records below this offset.
    pub reclaim_offset: i64,
    /// The latest batches that it was sent were damaged.
    pub saw_damage: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct ReplicaFetch {
    /// Tells the follower's fetchers apart.
    pub dir: usize,
    pub session: u64,
    pub is_first: bool,
    /// The response takes no further partition's records once it has this many bytes.
    pub max_bytes: usize,
    pub report: PositionReport,
    /// These leave the session, until their positions are sent again.
    pub forgotten: Vec<TopicIdPartition>,
}

impl PeerCall for ReplicaFetch {
    const NAME: &'static str = "replica-fetch";
    /// Leader epochs settle it for each partition, so a change that waits for one disk holds up no copying.
    const NEEDS_METADATA: bool = false;
    type Reply = Vec<(TopicIdPartition, PartitionResponse)>;
}

/// By itself, it says that a follower has synced, or taken up a start or a manifest.
#[derive(Serialize, Deserialize)]
pub(crate) struct PositionReport {
    pub node: NodeId,
    pub incarnation: Uuid,
    pub positions: Vec<FetchPosition>,
}

impl PeerCall for PositionReport {
    const NAME: &'static str = "positions";
    const NEEDS_METADATA: bool = false;
    type Reply = ();
}

#[derive(Serialize, Deserialize)]
pub(crate) enum PartitionResponse {
    /// The last epoch that the logs may share, and where it ends on the leader.
    Diverged(i32, i64),
    Progress(Progress),
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Progress {
    /// How many of the answer's record bytes are this partition's.
    pub bytes: usize,
    pub high_watermark: i64,
    /// Nothing below this is copied: it is in the bucket, or purged.
    pub upload_offset: i64,
    pub retained_offset: i64,
    pub start_offset: i64,
    /// The follower should sync this far at once, and say so.
    pub wanted_sync: i64,
    pub manifest: Option<Arc<Manifest>>,
}

/// Asks where a replica can begin without copying what is in the bucket. An internal topic's base comes with a
/// checkpoint, so that the replica can coordinate without the bucket.
#[derive(Serialize, Deserialize)]
pub(crate) struct FetchBase {
    pub partition: TopicIdPartition,
    pub leader_epoch: i32,
    /// The follower is about to give up records for the leader's, so those must be sound.
    pub verifies: bool,
}

impl PeerCall for FetchBase {
    const NAME: &'static str = "base";
    type Reply = (Base, Option<State>);
}

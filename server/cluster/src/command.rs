//! The changes that the metadata can undergo.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::access::AccessChange;
use crate::metadata::Overrides;
use crate::{Compacted, Followed, NodeId, Profile, TopicMeta};

/// A partition, by its topic's id and its number.
pub type TopicIdPartition = (Uuid, i32);

/// A change. It carries every id and time that it needs, and one that no longer fits the state does nothing.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Command {
    /// A change that was checked against the metadata after this many such edits, and holds only for that.
    Edit {
        after: u64,
        command: Box<Command>,
    },
    /// Several changes at once.
    Batch(Vec<Command>),
    /// A node has become the controller. `defaults` are its own for the settings that elections depend on.
    #[serde(rename = "take_office")]
    BeginTerm {
        id: Uuid,
        defaults: Overrides,
    },
    /// A process has started. `stopped_after` is the last incarnation on its disk that stopped cleanly.
    Register {
        node: NodeId,
        profile: Profile,
        stopped_after: Option<Uuid>,
        /// The latest version that the process knew of. It cannot displace one that has registered since.
        seen_version: Option<u64>,
        peer_key: Option<String>,
    },
    /// It has opened its logs, except those that it has no directory for and those that it cannot read.
    Admit {
        node: NodeId,
        incarnation: Uuid,
        missing: Vec<TopicIdPartition>,
        damaged: Vec<TopicIdPartition>,
    },
    /// The controller has stopped hearing from it, or hears from it again.
    Fence {
        node: NodeId,
        incarnation: Uuid,
        is_silent: bool,
    },
    /// It is about to stop.
    Drain {
        node: NodeId,
        incarnation: Uuid,
    },
    /// Its disk has failed under these replicas.
    Offline {
        node: NodeId,
        incarnation: Uuid,
        places: Vec<TopicIdPartition>,
    },
    /// These replicas have damaged records. Each leaves an ISR that has another, to be rebuilt.
    Damaged {
        node: NodeId,
        incarnation: Uuid,
        places: Vec<TopicIdPartition>,
    },
    /// The node is to give up its replicas.
    Decommission {
        node: NodeId,
    },
    /// It has done so.
    Remove {
        node: NodeId,
    },
    AlterIsr(Vec<IsrChange>),
    Recover(Vec<Recovery>),
    ElectPreferred(Vec<TopicIdPartition>),
    /// New replica lists; `None` goes back to the one before the move that is under way.
    Reassign(Vec<(TopicIdPartition, Option<Vec<NodeId>>)>),
    /// The same for one topic, which then gains no more replicas by itself.
    SetReplicationFactor {
        name: String,
        targets: Vec<(TopicIdPartition, Option<Vec<NodeId>>)>,
    },
    /// The replicas of a restored service have been spread over its nodes.
    Spread,
    /// The service is taken over by one that has only the bucket. Its first node is at `peer_address`.
    Restore {
        id: Uuid,
        #[serde(default)]
        peer_address: Option<String>,
    },
    /// A topic whose history has been put into the bucket from elsewhere.
    AdoptTopic {
        name: String,
        topic: TopicMeta,
    },
    /// These partitions, by topic, have their history, and the coordinators agree with it.
    Rebuilt {
        partitions: BTreeMap<String, Vec<usize>>,
    },
    /// The service that a replica follows, and its cluster-wide overrides.
    Follow {
        followed: Followed,
        config: Overrides,
    },
    /// The metadata of this start, or else of the latest, is in the bucket.
    Published {
        bucket_url: String,
        #[serde(default)]
        start: Option<u64>,
    },
    CreateTopic {
        name: String,
        id: Uuid,
        partitions: usize,
        config: Overrides,
        /// For each partition.
        #[serde(default)]
        replicas: Vec<Vec<NodeId>>,
        #[serde(default)]
        wanted_replicas: usize,
    },
    GrowTopic {
        name: String,
        partitions: usize,
        /// For each added partition.
        #[serde(default)]
        replicas: Vec<Vec<NodeId>>,
    },
    ConfigureTopic {
        name: String,
        config: Overrides,
    },
    /// Hides the topic from clients, and frees its name.
    SoftDeleteTopic {
        name: String,
        at_ms: i64,
    },
    /// The same, but an undelete is about to use the name, so no new topic gets it meanwhile.
    SetTopicAside {
        name: String,
        at_ms: i64,
    },
    /// Gives a deleted topic the name. With a time, the topic that has it now is deleted in turn.
    UndeleteTopic {
        id: Uuid,
        name: String,
        replaces_at_ms: Option<i64>,
    },
    /// Serves the topic's recoverable records again.
    UndeleteRecords {
        name: String,
    },
    /// Compaction has been turned on or off for these topics, by whichever setting.
    NoteCompaction(BTreeMap<Uuid, Compacted>),
    /// For good.
    DeleteTopic {
        name: String,
        at_ms: i64,
    },
    /// Nothing of a deleted topic remains in the bucket.
    ForgetTopic {
        id: Uuid,
    },
    /// Replaces one node's overrides, or with no node those of the cluster.
    ConfigureBroker {
        node: Option<NodeId>,
        config: Overrides,
    },
    ReserveProducerIds {
        count: i64,
    },
    Access(AccessChange),
}

/// What a leader asks for. It holds only for that version of the partition.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct IsrChange {
    pub place: TopicIdPartition,
    pub version: u32,
    pub isr: Vec<NodeId>,
    /// The incarnation in which an added node was seen to have caught up.
    pub joiners: BTreeMap<NodeId, Uuid>,
    /// See [`PartitionMeta::is_synced`](crate::PartitionMeta::is_synced).
    #[serde(default)]
    pub is_synced: bool,
}

/// A leader for a partition that has no replica which is known to be complete.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recovery {
    pub place: TopicIdPartition,
    pub version: u32,
    pub node: NodeId,
    pub incarnation: Uuid,
    pub is_unclean: bool,
}

/// Says nothing of the contents, which may be secret.
impl fmt::Display for Command {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a command")
    }
}

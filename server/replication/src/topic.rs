//! The snapshot: every topic as of one moment, with this node's replicas of it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use tierlog_cluster::{Metadata, NodeId, TopicMeta};
use tierlog_hot::LogConfig;
use tierlog_node::{ApiError, is_internal};
use tierlog_settings::{FlushPolicy, Overrides, TopicConfig};
use tierlog_tier::{LocalRetention, TierError};
use tierlog_wire::ResponseError;
use uuid::Uuid;

use crate::replica::Replica;

const MIN_LAG_WINDOW_MS: i64 = 100;
/// A restore reads every tail since the oldest open segment began.
const MAX_TAIL_MS: i64 = 3_600_000;

/// A topic as of one moment. Any change replaces it, and keeps the partitions whose role is the same.
#[derive(Clone)]
pub struct Topic {
    /// For a deleted topic, one that no client can have.
    pub name: String,
    pub id: Uuid,
    pub overrides: Overrides,
    pub config: TopicConfig,
    /// For a partition that this node does not lead, or could not open, the reason.
    pub partitions: Vec<Result<Arc<Replica>, ApiError>>,
    /// This node's replicas of the others, in order.
    pub followers: Vec<Arc<Replica>>,
    /// The partitions whose replica on this node is unusable.
    pub broken: Vec<(i32, ApiError)>,
    pub meta: Arc<TopicMeta>,
    /// How long what is deleted of it stays recoverable.
    pub undelete_ms: i64,
    /// The metadata version that must be in the bucket before any of this topic's objects is.
    pub version: u64,
    pub(crate) node: NodeId,
}

/// What clients are told of a partition.
#[derive(Debug, Clone)]
pub struct PartitionState {
    pub leader: Option<NodeId>,
    pub leader_epoch: i32,
    pub replicas: Vec<NodeId>,
    pub isr: Vec<NodeId>,
    pub offline: Vec<NodeId>,
}

impl Topic {
    pub fn is_internal(&self) -> bool {
        is_internal(&self.name)
    }

    /// Whether it is deleted, and kept only so that this can be undone.
    pub fn is_deleted(&self) -> bool {
        self.meta.deleted.is_some()
    }

    /// The name that users know, which a deleted topic has lost.
    pub fn shown_name(&self) -> &str {
        self.meta.deleted.as_ref().map_or(&self.name, |deleted| &deleted.name)
    }

    /// What the log calls it.
    pub fn label(&self) -> String {
        format!("{}{}", if self.is_deleted() { "the deleted topic " } else { "" }, self.shown_name())
    }

    pub fn stored_name(&self) -> &str {
        self.meta.stored_name(&self.name)
    }

    /// This node's replica, if it is the one that serves clients.
    pub fn partition(&self, index: i32) -> Result<&Arc<Replica>, ApiError> {
        self.leading(index).and_then(|replica| replica.check_not_fenced().map(|()| replica))
    }

    /// The same, even while it is fenced.
    pub fn leading(&self, index: i32) -> Result<&Arc<Replica>, ApiError> {
        match usize::try_from(index).ok().and_then(|index| self.partitions.get(index)) {
            Some(partition) => partition.as_ref().map_err(ApiError::clone),
            None => {
                let message = format!("the topic {} has no partition {index}", self.name);
                Err(ApiError::new(ResponseError::UnknownTopicOrPartition, message))
            }
        }
    }

    /// This node's replica, whether it leads or follows.
    pub fn replica(&self, index: i32) -> Result<&Arc<Replica>, ApiError> {
        let follower = self.followers.binary_search_by_key(&index, |it| it.index).map(|at| &self.followers[at]);
        follower.or_else(|_| self.leading(index))
    }

    /// All of this node's replicas.
    pub fn replicas(&self) -> impl Iterator<Item = &Arc<Replica>> {
        self.leaders().chain(&self.followers)
    }

    /// The node that should lead the partition.
    pub fn leader(&self, index: i32) -> Option<NodeId> {
        self.meta.partition(index)?.leader
    }

    /// As this node knows it, which may know of trouble of its own before the controller does.
    pub fn partition_state(&self, index: usize, metadata: &Metadata) -> PartitionState {
        let (placed, node) = (&self.meta.partitions[index], self.node);
        let is_down = |other: &NodeId| match &self.partitions[index] {
            Ok(partition) if *other == node => partition.is_offline(),
            Err(error) if *other == node && !error.is_not_leader() => true,
            _ => placed.offline.contains(other) || !metadata.nodes.get(other).is_some_and(|it| it.is_serving()),
        };
        PartitionState {
            leader: placed
                .leader
                .filter(|leader| !is_down(leader) && !self.partitions[index].as_ref().is_ok_and(|it| it.is_fenced())),
            leader_epoch: placed.leader_epoch,
            replicas: placed.replicas.clone(),
            isr: placed.isr.iter().copied().filter(|other| !is_down(other)).collect(),
            offline: placed.replicas.iter().copied().filter(is_down).collect(),
        }
    }

    /// The partitions that this node leads.
    pub fn leaders(&self) -> impl Iterator<Item = &Arc<Replica>> {
        self.partitions.iter().flatten()
    }

    /// The partitions that neither this node nor another serves.
    pub fn unknown_partitions(&self) -> impl Iterator<Item = i32> {
        let is_unled = |index: &i32| self.leader(*index).is_none_or(|leader| leader == self.node);
        (0..).zip(&self.partitions).filter(|(_, it)| it.is_err()).map(|(index, _)| index).filter(is_unled)
    }

    /// Whether it belongs in the bucket. Deleting a topic that is offline or not tiered ends its claim.
    pub fn is_kept(&self) -> bool {
        let is_sound = || self.broken.is_empty() && !self.replicas().any(|replica| replica.is_offline());
        !self.is_deleted() || (self.config.remote_storage && is_sound() && self.unknown_partitions().next().is_none())
    }

    /// Fails if the bucket shows that this node must not write to `replica`, which is one of this topic's.
    pub async fn pass_write_gate(&self, replica: &Replica) -> Result<(), ApiError> {
        let Some(comparison) = replica.pending_comparison() else { return Ok(()) };
        replica.write_gate().prefetch(comparison, self.leaders().filter_map(|it| it.pending_comparison()));
        // Boxed, so that every other write's future stays small.
        Box::pin(replica.pass_write_gate()).await
    }

    /// Deletes the records below `offset`, or with -1 all of them. Returns the new start.
    pub async fn delete_records(&self, index: i32, offset: i64) -> Result<i64, ApiError> {
        let partition = self.partition(index)?;
        if partition.log().is_bucket_reader() {
            return Err(ApiError::read_only());
        }
        if self.is_internal() {
            return Err(ApiError::new(
                ResponseError::InvalidTopicException,
                "an internal topic's records cannot be deleted",
            ));
        }
        if self.config.compact && !self.config.delete {
            return Err(ApiError::new(ResponseError::PolicyViolation, "the topic's cleanup.policy lacks delete"));
        }
        let high_watermark = partition.high_watermark();
        let offset = if offset == -1 { high_watermark } else { offset };
        if !(0..=high_watermark).contains(&offset) {
            return Err(ApiError::new(
                ResponseError::OffsetOutOfRange,
                format!("the partition ends at {high_watermark}"),
            ));
        }
        partition.check_no_eligible_replicas(ResponseError::NotEnoughReplicas)?;
        self.start_at(partition, offset).await?;
        partition.check_no_eligible_replicas(ResponseError::NotEnoughReplicasAfterAppend)?;
        if self.config.flush_policy == FlushPolicy::Bucket {
            partition.deletion_covered(offset).await?;
        }
        Ok(partition.log().start_offset())
    }

    pub async fn start_at(&self, partition: &Arc<Replica>, offset: i64) -> Result<(), TierError> {
        if self.undelete_ms > 0 { partition.delete_below(offset).await } else { partition.purge_below(offset).await }
    }

    /// Where the records end that no client can read.
    pub fn deleted_below(&self, partition: &Replica) -> i64 {
        if self.is_deleted() { partition.high_watermark() } else { partition.log().start_offset() }
    }

    /// Where the deleted records end whose time is up, or whose room a replica needs, if there are any.
    pub fn purge_offset(&self, partition: &Replica) -> Option<i64> {
        let needed = partition.reclaim_offset().min(self.deleted_below(partition));
        let offset = partition.log().purge_offset(self.undelete_ms).unwrap_or(0).max(needed);
        (offset > partition.log().retained_offset()).then_some(offset)
    }

    pub fn local_retention(&self) -> LocalRetention {
        LocalRetention { ms: self.config.local_retention_ms, bytes: self.config.local_retention_bytes }
    }
}

pub fn log_config(config: &TopicConfig) -> LogConfig {
    // A segment is compacted once it is closed and its last record has waited out the shortest lag, and that must be
    // within the longest lag of its first.
    let lag_window_ms = (config.max_compaction_lag_ms - config.min_compaction_lag_ms).max(MIN_LAG_WINDOW_MS);
    let segment_ms = if config.remote_storage { config.segment_ms.min(MAX_TAIL_MS) } else { config.segment_ms };
    LogConfig {
        segment_bytes: config.segment_bytes,
        segment_ms: if config.compact { segment_ms.min(lag_window_ms) } else { segment_ms },
        index_interval_bytes: config.index_interval_bytes,
    }
}

/// A deleted topic keeps every record, and hurries them to the bucket and its export, and off the disk.
pub(crate) fn winding_down(config: TopicConfig) -> TopicConfig {
    let local_retention_ms = Some(0);
    TopicConfig { delete: false, compact: false, segment_ms: 1, local_retention_ms, export_interval_ms: 0, ..config }
}

#[derive(Clone, Default)]
pub struct Topics {
    pub metadata: Arc<Metadata>,
    /// Of both kinds. It comes first, so that its order never decides in which order topics are dropped.
    pub(crate) by_id: HashMap<Uuid, Arc<Topic>>,
    /// Those that clients see.
    pub by_name: BTreeMap<String, Arc<Topic>>,
    pub deleted: BTreeMap<String, Arc<Topic>>,
    /// Grows whenever a topic comes, goes, is renamed or gains partitions.
    pub catalog_version: u64,
    /// Of all topics together.
    pub partition_count: usize,
}

impl Topics {
    pub fn get(&self, id: Uuid) -> Option<&Arc<Topic>> {
        self.by_id.get(&id)
    }

    /// With the deleted ones.
    pub fn all(&self) -> impl Iterator<Item = &Arc<Topic>> {
        self.by_name.values().chain(self.deleted.values())
    }

    pub(crate) fn put(&mut self, topic: Topic) {
        let (topic, catalog_version) = (Arc::new(topic), self.catalog_version);
        let is_same = |old: Arc<Topic>| old.name == topic.name && old.partitions.len() == topic.partitions.len();
        self.catalog_version = catalog_version + u64::from(!self.remove(topic.id).is_some_and(is_same));
        self.partition_count += topic.partitions.len();
        self.by_id.insert(topic.id, topic.clone());
        self.named(&topic).insert(topic.name.clone(), topic);
    }

    fn named(&mut self, topic: &Topic) -> &mut BTreeMap<String, Arc<Topic>> {
        if topic.is_deleted() { &mut self.deleted } else { &mut self.by_name }
    }

    pub(crate) fn remove(&mut self, id: Uuid) -> Option<Arc<Topic>> {
        let topic = self.by_id.remove(&id)?;
        self.catalog_version += 1;
        self.partition_count -= topic.partitions.len();
        let named = self.named(&topic);
        // Another topic may have taken the name.
        if named.get(&topic.name).is_some_and(|holder| holder.id == id) {
            named.remove(&topic.name);
        }
        Some(topic)
    }
}

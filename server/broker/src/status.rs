//! How much the loss of the disk would cost just now, and how far groups are behind.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;
use tierlog_node::at_least;
use tierlog_replication::Replica;
use tierlog_tier::clock::Skew;

use crate::Broker;

#[derive(Debug, Clone, Serialize)]
pub struct ServiceStatus {
    /// `owner` or `replica`.
    pub role: &'static str,
    /// How often the service has been taken over from its bucket.
    pub restores: u32,
    pub bucket_is_up: bool,
    /// Why it is not, unless that is for want of an answer.
    pub bucket_failure: Option<String>,
    /// Of tiered topics, the internal ones included. See [`at_least`].
    pub pending_upload_bytes: Option<u64>,
    /// The oldest record of those that is not yet in the bucket.
    pub oldest_pending: Option<OldestPending>,
    /// How long ago a restore would have had all that this node has committed; 0 if it would now. See [`at_least`].
    pub restore_point_age_ms: Option<u64>,
    /// Topics that are not uploaded, and so would not be restored.
    pub untiered_topics: Vec<String>,
    /// What those hold that the bucket lacks.
    pub untiered_bytes: u64,
    /// Deleted topics that are not uploaded, and have recoverable records that the bucket lacks.
    pub deleted_disk_only_topics: Vec<String>,
    /// Partitions that no node can report on, and that the figures here therefore leave out.
    pub unknown_partitions: usize,
    /// Of the exports that this node writes.
    pub failing_exports: Vec<FailingExport>,
    /// How long ago all that a replica serves was known to be current.
    pub replica_staleness_ms: Option<i64>,
    /// `None` while nothing contradicts the wall clock.
    pub clock_skew: Option<Skew>,
}

#[derive(Debug, Clone, Serialize)]
pub struct OldestPending {
    pub topic: String,
    pub is_deleted: bool,
    pub partition: i32,
    /// Since its arrival, whatever its timestamp.
    pub age_ms: i64,
}

#[derive(Debug, Clone, Serialize)]
pub struct FailingExport {
    pub topic: String,
    pub is_deleted: bool,
    pub error: String,
}

/// How far a group is behind in one partition.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct GroupLag {
    pub group: String,
    pub topic: String,
    pub partition: i32,
    pub committed_offset: i64,
    /// `None` while the partition's end cannot be seen.
    pub lag: Option<i64>,
}

impl Broker {
    /// For every committed offset that this node coordinates.
    pub async fn group_lags(&self) -> Vec<GroupLag> {
        let (mut offsets, survey) = (self.groups.all_offsets(), &self.maintenance.survey);
        // Some clients commit -1 for "nothing".
        offsets.retain(|(_, offset)| *offset >= 0);
        let names = BTreeSet::from_iter(offsets.iter().map(|(key, _)| key.topic.clone()));
        survey.refresh_ends(&Vec::from_iter(names.iter().filter_map(|name| self.topic(name).ok()))).await;
        let lags = offsets.into_iter().filter_map(|(key, committed_offset)| {
            self.topic(&key.topic).ok()?.meta.partition(key.partition)?;
            let lag = survey.end_of(&key.topic, key.partition).map(|end| (end - committed_offset).max(0));
            Some(GroupLag { group: key.group, topic: key.topic, partition: key.partition, committed_offset, lag })
        });
        lags.collect()
    }

    /// Makes no request.
    pub fn status(&self) -> ServiceStatus {
        let age_ms = |since_ms: i64| self.node.tier.clock_guard.age_ms(since_ms);
        let topics = self
            .replicas
            .topics_to_keep()
            .into_iter()
            .filter(|topic| !(self.node.is_read_replica() && topic.is_internal()));
        let (tiered, untiered): (Vec<_>, Vec<_>) = topics.partition(|topic| topic.config.remote_storage);
        let partitions = || tiered.iter().flat_map(|topic| topic.leaders().map(move |partition| (topic, partition)));
        let pending = partitions()
            .filter_map(|(topic, it)| Some((pending_since_ms(it)?, topic.shown_name(), topic.is_deleted(), it.index)));
        let all = || tiered.iter().chain(&untiered);
        let failing = all().filter_map(|it| {
            Some(FailingExport {
                error: self.maintenance.export_table.of(it).error()?,
                topic: it.shown_name().into(),
                is_deleted: it.is_deleted(),
            })
        });
        let mut deleted = self.replicas.deleted_on_disk();
        deleted.retain(|topic| {
            topic.unknown_partitions().next().is_some()
                || topic.leaders().any(|partition| partition.log().status().pending_upload_bytes > 0)
        });
        let bucket_is_up = self.node.tier.bucket.stats().is_up.load(Relaxed);
        let unknown_partitions = all().map(|topic| topic.unknown_partitions().count()).sum();
        let pending_bytes = partitions().map(|(_, partition)| partition.log().status().pending_upload_bytes).sum();
        ServiceStatus {
            role: if self.node.is_read_replica() { "replica" } else { "owner" },
            restores: self.metadata().generation,
            bucket_is_up,
            bucket_failure: self.node.tier.bucket.stats().failure().filter(|_| !bucket_is_up),
            pending_upload_bytes: at_least(pending_bytes, unknown_partitions == 0),
            oldest_pending: pending.min().map(|(since_ms, topic, is_deleted, partition)| OldestPending {
                topic: topic.into(),
                is_deleted,
                partition,
                age_ms: age_ms(since_ms),
            }),
            restore_point_age_ms: at_least(self.maintenance.points.age().as_millis() as u64, unknown_partitions == 0)
                .filter(|_| !self.node.is_read_replica()),
            untiered_topics: untiered.iter().map(|topic| topic.name.clone()).collect(),
            untiered_bytes: (untiered.iter().flat_map(|topic| topic.leaders()))
                .map(|partition| partition.log().status().pending_upload_bytes)
                .sum(),
            deleted_disk_only_topics: deleted.iter().map(|topic| topic.shown_name().into()).collect(),
            unknown_partitions,
            failing_exports: failing.collect(),
            clock_skew: self.node.tier.clock_guard.skew(),
            replica_staleness_ms: self.read_replica.as_ref().map(|replica| age_ms(replica.current_ms())),
        }
    }
}

/// When the first segment that the bucket lacks got its first batch.
fn pending_since_ms(replica: &Replica) -> Option<i64> {
    let pending = replica.segments_after(replica.log().upload_offset());
    pending.iter().filter(|extent| extent.bytes > 0).map(|extent| extent.first_append_ms).min()
}

//! How much the loss of the disk would cost just now.

use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;

use crate::{Broker, Partition};

#[derive(Debug, Clone, Serialize)]
pub struct ServiceStatus {
    /// `owner` or `replica`.
    pub role: &'static str,
    /// How often the service has been taken over from its bucket.
    pub restores: u32,
    pub bucket_is_up: bool,
    /// Of tiered topics, the internal ones included.
    pub pending_upload_bytes: u64,
    /// The oldest record of those that is not yet in the bucket.
    pub oldest_pending: Option<OldestPending>,
    /// Topics that are not uploaded, and so would not be restored.
    pub untiered_topics: Vec<String>,
    /// How long ago all that a replica serves was known to be current.
    pub replica_staleness_ms: Option<i64>,
}

#[derive(Debug, Clone, Serialize)]
pub struct OldestPending {
    pub topic: String,
    pub partition: i32,
    /// Since its arrival, whatever its timestamp.
    pub age_ms: i64,
}

impl Broker {
    /// Makes no request.
    pub fn status(&self) -> ServiceStatus {
        let age_ms = |since_ms: i64| self.now_ms().saturating_sub(since_ms).max(0);
        let topics = self.topics().into_iter().filter(|topic| !(self.is_replica() && topic.is_internal()));
        let (tiered, untiered): (Vec<_>, Vec<_>) = topics.partition(|topic| topic.config.remote_storage);
        let partitions = || tiered.iter().flat_map(|topic| topic.online().map(move |partition| (topic, partition)));
        let pending = partitions().filter_map(|(topic, it)| Some((it.pending_since_ms()?, &topic.name, it.index)));
        ServiceStatus {
            role: if self.is_replica() { "replica" } else { "owner" },
            restores: self.metadata().generation,
            bucket_is_up: self.tier.bucket.stats().is_up.load(Relaxed),
            pending_upload_bytes: partitions().map(|(_, partition)| partition.log.status().pending_upload_bytes).sum(),
            oldest_pending: pending.min().map(|(since_ms, topic, partition)| OldestPending {
                topic: topic.clone(),
                partition,
                age_ms: age_ms(since_ms),
            }),
            untiered_topics: untiered.iter().map(|topic| topic.name.clone()).collect(),
            replica_staleness_ms: self.replica.as_ref().map(|replica| age_ms(replica.current_ms())),
        }
    }
}

impl Partition {
    /// When the first segment that the bucket lacks got its first batch.
    fn pending_since_ms(&self) -> Option<i64> {
        let (from, hot) = (self.log.upload_offset(), self.log.hot());
        let pending = hot.segments().rev().map(|it| it.extent()).take_while(|extent| extent.end_offset > from);
        pending.filter(|extent| extent.bytes > 0).map(|extent| extent.first_append_ms).min()
    }
}

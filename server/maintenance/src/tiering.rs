//! A visit to one replica: its rolls, uploads, eviction, retention and garbage.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tierlog_hot::has_elapsed;
use tierlog_node::NodeContext;
use tierlog_replication::{Replica, Topic, log_config};
use tierlog_settings::FlushPolicy;
use tierlog_tier::clock::TOLERANCE_MS;
use tierlog_tier::{Retention, TierError, blocking};
use tokio::sync::Semaphore;
use tokio::time::Instant;

use crate::cleaning::Cleaning;
use crate::compression::Recompression;
use crate::export::Exports;
use crate::export_state::Export;
use crate::jobs::{JobTable, ReplicaJobs};
use crate::points::Haste;
use crate::uploads::{Uploads, has_upload};

const CLAIM_TIMEOUT: Duration = Duration::from_secs(5);
/// Partitions that may be collecting garbage at once.
const CONCURRENT_COLLECTIONS: usize = 8;
/// The last run's clock may have been behind, so its producers get this long to send a batch again.
const RETRY_WINDOW_MS: i64 = 3_600_000;

pub(crate) struct Tiering {
    node: Arc<NodeContext>,
    pub jobs: Arc<JobTable>,
    uploads: Arc<Uploads>,
    pub exports: Arc<Exports>,
    pub cleaning: Arc<Cleaning>,
    recompression: Arc<Recompression>,
    collection_permits: Semaphore,
}

/// The slower work that is due in a visit.
#[derive(Clone, Copy)]
pub(crate) struct Periodic {
    pub checkpoint: bool,
    pub release_files: bool,
}

impl Tiering {
    pub fn new(
        jobs: Arc<JobTable>,
        uploads: Arc<Uploads>,
        exports: Arc<Exports>,
        cleaning: Arc<Cleaning>,
    ) -> Arc<Self> {
        let (node, collection_permits) = (uploads.replicas.node.clone(), Semaphore::new(CONCURRENT_COLLECTIONS));
        let recompression = Recompression::new(node.clone(), cleaning.clone());
        Arc::new(Self { node, jobs, uploads, exports, cleaning, recompression, collection_permits })
    }

    /// Begins what is due. Returns how soon it needs another visit, if it knows.
    pub fn visit(self: &Arc<Self>, export: &Export, replica: &Arc<Replica>, periodic: Periodic) -> Option<Duration> {
        let (topic, jobs, began) = (&export.topic, self.jobs.of(replica), Instant::now());
        if jobs.topic_version.swap(topic.version, Relaxed) != topic.version {
            jobs.expiry.hasten();
            jobs.cleaning.hasten();
        }
        let until_roll = self.tend_local_log(topic, replica, &jobs, periodic);
        if topic.is_internal() {
            replica.tend_checkpoint();
        }
        if topic.is_internal() && replica.awaits_checkpoint() {
            return Some(Duration::ZERO);
        }
        self.start_jobs(export, replica, &jobs);
        jobs.all().for_each(|job| job.forget_error_if_idle_since(began));
        jobs.last_error().map(|_| Duration::ZERO).or(until_roll)
    }

    fn start_jobs(self: &Arc<Self>, export: &Export, replica: &Arc<Replica>, jobs: &Arc<ReplicaJobs>) {
        let (topic, config, log) = (&export.topic, &export.topic.config, replica.log());
        let (partition, at_once) = ((topic, replica), Duration::ZERO);
        if log.eviction_offset(topic.local_retention()).is_some() {
            self.jobs.start(&jobs.eviction, "evict", at_once, partition, |topic, replica| {
                self.clone().evict(topic, replica)
            });
        }
        if !replica.is_leader() {
            return;
        }
        if config.delete && (config.retention_ms.is_some() || config.retention_bytes.is_some()) {
            let pause = Duration::from_millis(self.node.config().retention_check_interval_ms);
            self.jobs.start(&jobs.expiry, "apply retention to", pause, partition, |_, replica| {
                expire(export.clone(), replica)
            });
        }
        if topic.purge_offset(replica).is_some() {
            self.jobs.start(&jobs.purge, "purge deleted records of", at_once, partition, purge);
        }
        if !self.uploads.ownership.has_published(topic.version) {
            return;
        }
        if config.remote_storage && has_upload(replica) {
            let uploads = self.uploads.clone();
            // One segment at a time, so that a change of the settings is seen.
            self.jobs.start(&jobs.upload, "upload", at_once, partition, |topic, replica| async move {
                Ok(uploads.upload_next(&topic, &replica, Haste::Routine).await?.is_some())
            });
        } else {
            jobs.upload.clear_error();
        }
        self.cleaning.tend(export, replica, jobs);
        self.recompression.tend(topic, replica, jobs);
        if log.needs_collection(export.hold(replica).may_delete_retired) {
            let (this, export) = (self.clone(), export.clone());
            self.jobs.start(&jobs.collection, "tidy", at_once, partition, |_, replica| async move {
                let _permit = this.collection_permits.acquire().await;
                // Boxed, since every partition may be waiting above.
                Box::pin(async {
                    this.exports.ask_writer(&export).await?;
                    replica.log().collect(export.hold(&replica).may_delete_retired).await.map(|()| false)
                })
                .await
            });
        }
    }

    /// Rolls by time and asks for the flushes that are due. Returns how long the active segment may stay open.
    fn tend_local_log(
        &self,
        topic: &Arc<Topic>,
        replica: &Arc<Replica>,
        jobs: &ReplicaJobs,
        periodic: Periodic,
    ) -> Option<Duration> {
        if periodic.checkpoint {
            replica.forget_producers_idle_since(self.producer_expiry_cutoff_ms());
        }
        if periodic.release_files {
            replica.release_files();
        }
        // The sync for an append is normally under way; asking again covers one that failed for a passing reason.
        replica.flush_if_due(topic.config.flush_policy != FlushPolicy::Never, periodic.checkpoint);
        let active = Some(replica.active_segment()).filter(|active| active.bytes > 0)?;
        let (segment_ms, now_ms) = (log_config(&topic.config).segment_ms, self.node.steady_ms());
        if !has_elapsed(segment_ms, active.first_append_ms, now_ms) {
            return Some(Duration::from_millis((segment_ms - (now_ms - active.first_append_ms)).unsigned_abs()));
        }
        self.jobs.start(&jobs.roll, "roll a segment of", Duration::ZERO, (topic, replica), |_, replica| {
            blocking(move || {
                // An append may have rolled it meanwhile.
                if replica.active_segment().base_offset == active.base_offset {
                    replica.roll()?;
                    replica.request_flush(false);
                }
                Ok(false)
            })
        });
        Some(Duration::ZERO)
    }

    /// Partitions forget the producers that have been idle since this time.
    fn producer_expiry_cutoff_ms(&self) -> i64 {
        let (steady_ms, expiration_ms) = (self.node.steady_ms(), self.node.config().producer_id_expiration_ms);
        match self.node.tier.clock_guard.age_ms(i64::MAX) {
            uptime_ms if uptime_ms >= expiration_ms => steady_ms.saturating_sub(expiration_ms),
            ..RETRY_WINDOW_MS => i64::MIN,
            // This run is too young for any but an earlier one's to be due.
            _ => steady_ms
                .min(self.node.tier.clock.earliest_ms())
                .saturating_sub(expiration_ms)
                .saturating_sub(2 * TOLERANCE_MS),
        }
    }

    /// The bucket may have been put back to an older copy since the disk last saw it. One that is away cannot be asked,
    /// and must not keep the disk from being freed.
    async fn evict(self: Arc<Self>, topic: Arc<Topic>, partition: Arc<Replica>) -> Result<bool, TierError> {
        let log = partition.log();
        if partition.is_leader()
            && !log.has_claimed()
            && log.manifest().end_offset > 0
            && self.uploads.ownership.has_published(1)
        {
            match tokio::time::timeout(CLAIM_TIMEOUT, Box::pin(log.claim())).await {
                Ok(Ok(_) | Err(TierError::Unavailable(_))) | Err(_) => {}
                Ok(Err(error)) => return Err(error),
            }
        }
        crate::uploads::evict(&topic, &partition).await.map(|()| false)
    }
}

async fn expire(export: Export, replica: Arc<Replica>) -> Result<bool, TierError> {
    let (topic, keep_from) = (&export.topic, export.hold(&replica).keep_from.min(replica.last_stable_offset()));
    let retention = Retention { ms: topic.config.retention_ms, bytes: topic.config.retention_bytes, keep_from };
    let Some(start_offset) = replica.log().expiry_offset(retention).await? else { return Ok(false) };
    topic.start_at(&replica, start_offset).await?;
    tracing::info!(topic = topic.name, partition = replica.index, start_offset, "retention deleted records");
    Ok(true)
}

async fn purge(topic: Arc<Topic>, partition: Arc<Replica>) -> Result<bool, TierError> {
    let Some(offset) = topic.purge_offset(&partition) else { return Ok(false) };
    if partition.log().purge_offset(topic.undelete_ms) < Some(offset) {
        tracing::warn!(
            topic = topic.name,
            partition = partition.index,
            offset,
            "deleted records below this offset can no longer be brought back, since a disk needs their room"
        );
    }
    partition.purge_below(offset).await.map(|()| true)
}

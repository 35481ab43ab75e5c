//! When partitions are compacted and their small segments merged.
//!
//! At most `log.cleaner.threads` steps run at a time, which is what makes the key maps' memory a fixed budget. Permits are
//! given in order, so a partition that needs many rounds does not keep the others waiting.
//!
//! Compaction cannot be undone. So where it is turned on for a topic that holds records, it waits as long as a deletion
//! would stay recoverable. A topic's setting, a broker's or a restart can turn it on, so the outcome is what is watched.

use std::collections::BTreeMap;
use std::ops::Add;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use serde::{Deserialize, Serialize};
use tierlog_cluster::{Command, Compacted as CompactedSince, Position, TopicIdPartition};
use tierlog_compactor::clean::{CleanStats, Cleaner, Compaction, Effort, Policy, Step};
use tierlog_controller::Controller;
use tierlog_node::{ApiError, Job, NodeContext, PeerCall, Pool};
use tierlog_replication::{Replica, ReplicaManager, Topic};
use tierlog_tier::TierError;
use tierlog_tier::manifest::Manifest;
use tierlog_wire::ResponseError;
use tokio::sync::Semaphore;

use crate::export::Exports;
use crate::export_state::Export;
use crate::jobs::{JobTable, ReplicaJobs};
use crate::leaders::ask_leaders;
use crate::uploads::evict;

pub struct Cleaning {
    node: Arc<NodeContext>,
    replicas: Arc<ReplicaManager>,
    controller: Arc<Controller>,
    jobs: Arc<JobTable>,
    exports: Arc<Exports>,
    permits: Semaphore,
    policy_job: Job,
    pub stats: CleanStats,
    pub failures: AtomicU64,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Compacted {
    pub partitions: usize,
    pub bytes_before: u64,
    pub bytes_after: u64,
    pub records_removed: u64,
    /// Offsets that `min.compaction.lag.ms` keeps from compaction.
    pub offsets_too_young: u64,
}

impl Add for Compacted {
    type Output = Self;

    fn add(self, more: Self) -> Self {
        Self {
            partitions: self.partitions + more.partitions,
            bytes_before: self.bytes_before + more.bytes_before,
            bytes_after: self.bytes_after + more.bytes_after,
            records_removed: self.records_removed + more.records_removed,
            offsets_too_young: self.offsets_too_young + more.offsets_too_young,
        }
    }
}

/// The partitions are of one topic.
#[derive(Serialize, Deserialize)]
struct Compact(Vec<TopicIdPartition>);

impl PeerCall for Compact {
    const NAME: &'static str = "compact";
    type Reply = Compacted;
}

/// Whether the metadata has yet to learn that compaction was turned on or off.
pub(crate) fn has_changed_policy(topic: &Topic) -> bool {
    !topic.is_internal() && !topic.is_deleted() && topic.config.compact == (topic.meta.compacted == CompactedSince::No)
}

/// How much longer the topic's partitions wait, if they held records when compaction was turned on.
pub fn compaction_wait_ms(node: &NodeContext, topic: &Topic) -> Option<i64> {
    let CompactedSince::SinceMs(since_ms) = topic.meta.compacted else { return None };
    let wait_ms = since_ms.saturating_add(topic.undelete_ms).saturating_sub(node.tier.clock.earliest_ms());
    Some(wait_ms).filter(|&ms| ms > 0 && topic.undelete_ms > 0)
}

impl Cleaning {
    pub(crate) fn new(jobs: Arc<JobTable>, exports: Arc<Exports>) -> Arc<Self> {
        let node = exports.replicas.node.clone();
        let this = Arc::new(Self {
            replicas: exports.replicas.clone(),
            controller: exports.controller.clone(),
            permits: Semaphore::new(node.config().cleaner_threads),
            policy_job: Job::default(),
            stats: CleanStats::default(),
            failures: AtomicU64::new(0),
            node,
            jobs,
            exports,
        });
        this.node.serve(&this, |this, Compact(partitions)| async move {
            this.node.detached(Pool::LowPriority, this.clone().compact_own(partitions)).await
        });
        this
    }

    /// Has the metadata note which of `topics` have had compaction turned on or off.
    pub async fn note_policies(&self, topics: &[Arc<Topic>]) -> Result<(), ApiError> {
        let on = CompactedSince::SinceMs(self.node.tier.clock.latest_ms());
        let changed = topics.iter().filter(|topic| has_changed_policy(topic));
        let changes =
            BTreeMap::from_iter(changed.map(|it| (it.id, if it.config.compact { on } else { CompactedSince::No })));
        match changes.is_empty() {
            true => Ok(()),
            false => self.controller.commit(Command::NoteCompaction(changes)).await.map(drop),
        }
    }

    fn defers_compaction(&self, topic: &Topic, partition: &Replica) -> bool {
        let since_ms = match topic.meta.compacted {
            _ if topic.undelete_ms == 0 => return false,
            CompactedSince::Always => return false,
            CompactedSince::No => return true,
            CompactedSince::SinceMs(ms) => ms,
        };
        let held_records = partition.log().manifest().entries.first().is_some_and(|it| it.first_append_ms <= since_ms);
        held_records && compaction_wait_ms(&self.node, topic).is_some()
    }

    pub(crate) fn tend_policy(self: &Arc<Self>, topic: &Topic) {
        let is_due = has_changed_policy(topic) && !self.node.is_read_replica() && self.controller.is_this_node();
        let Some(run) = is_due.then(|| self.policy_job.begin()).flatten() else { return };
        let this = self.clone();
        self.node.run_job(run, "note which topics are compacted", Duration::ZERO, async move {
            this.note_policies(&this.replicas.topics()).await.map_err(ApiError::into_unavailable)
        });
    }

    pub(crate) fn tend(self: &Arc<Self>, export: &Export, replica: &Arc<Replica>, jobs: &Arc<ReplicaJobs>) {
        let (config, topic) = (self.node.config(), &export.topic);
        let Some(run) = (config.cleaner_enable && !topic.is_deleted()).then(|| jobs.cleaning.begin()).flatten() else {
            return;
        };
        let backoff = Duration::from_millis(config.cleaner_backoff_ms);
        let seen = (replica.log().manifest(), self.policy(export, replica));
        let is_same =
            |(manifest, policy): &(Arc<Manifest>, Policy)| Arc::ptr_eq(manifest, &seen.0) && *policy == seen.1;
        if seen.0.entries.is_empty() || jobs.clean.lock().as_ref().is_some_and(is_same) {
            return run.succeed(backoff);
        }
        let (this, topic, replica, jobs) = (self.clone(), topic.clone(), replica.clone(), jobs.clone());
        self.node.spawn(Pool::LowPriority, async move {
            let outcome = this.clean(&topic, &replica, Effort::Routine).await;
            let has_worked = matches!(outcome, Ok(Some(_)));
            let is_timed = seen.1.compaction.is_some_and(|_| {
                seen.0.cleaning.clean_offset < seen.0.end_offset || !seen.0.cleaning.tombstones.is_empty()
            });
            *jobs.clean.lock() = (matches!(outcome, Ok(None)) && !is_timed).then_some(seen);
            let what = format!("compact {}-{}", topic.name, replica.index);
            this.node.end_job(run, what, if has_worked { Duration::ZERO } else { backoff }, outcome.map(drop));
            if has_worked {
                replica.wake_maintenance();
            }
        });
    }

    /// Flushes the topic, exports it if it exports, and removes all that compaction may.
    /// It carries on if the caller goes away.
    pub async fn compact_now(self: &Arc<Self>, topic: Arc<Topic>) -> Result<Compacted, ApiError> {
        if !topic.config.compact {
            let reason = format!("the topic {} is not compacted; set cleanup.policy=compact first", topic.name);
            return Err(ApiError::new(ResponseError::PolicyViolation, reason));
        }
        let this = self.clone();
        let compaction = async move {
            match topic.config.export_enable {
                true => drop(this.exports.export_now(&topic).await?),
                false => drop(this.exports.flusher.flush_segments(topic.clone()).await?),
            }
            let parts = ask_leaders(&this.replicas, &[topic], Compact).await?;
            Ok(parts.into_iter().fold(Compacted::default(), Add::add))
        };
        self.node.detached(Pool::LowPriority, compaction).await
    }

    async fn compact_own(self: Arc<Self>, partitions: Vec<TopicIdPartition>) -> Result<Compacted, ApiError> {
        let (partitions, mut work) = (self.replicas.resolve(partitions), Vec::new());
        if let Some((topic, _)) = partitions.first() {
            self.exports.ask_writer(&self.exports.table.of(topic)).await?;
        }
        for (topic, index) in &partitions {
            work.push(self.compact_fully(topic, topic.partition(*index)?));
        }
        let (mut total, mut waiting) = (Ok(Compacted::default()), work.into_iter());
        let mut running: FuturesUnordered<_> = waiting.by_ref().take(self.node.config().cleaner_threads).collect();
        // After a failure no further partition starts, but one that has started is never dropped in mid-commit.
        while let Some(outcome) = running.next().await {
            total = total.and_then(|sum: Compacted| Ok(sum + outcome?));
            running.extend(waiting.next().filter(|_| total.is_ok()));
        }
        total
    }

    async fn compact_fully(&self, topic: &Topic, partition: &Arc<Replica>) -> Result<Compacted, TierError> {
        let (before, mut records_removed) = (partition.log().manifest(), 0);
        while let Some(removed) = self.clean(topic, partition, Effort::Full { end_offset: before.end_offset }).await? {
            records_removed += removed;
        }
        let after = partition.log().manifest();
        let compacted_end = after.cleaning.exact_offset.max(partition.log().start_offset());
        Ok(Compacted {
            partitions: 1,
            bytes_before: before.bytes(),
            bytes_after: after.bytes(),
            records_removed,
            offsets_too_young: u64::try_from(before.end_offset - compacted_end).unwrap_or(0),
        })
    }

    /// One step, if any is due; returns how many records it removed.
    async fn clean(&self, topic: &Topic, partition: &Arc<Replica>, effort: Effort) -> Result<Option<u64>, TierError> {
        let current_policy = || self.current_policy(topic, partition);
        let cleaner = || self.cleaner(partition, &current_policy);
        if cleaner()?.plan(effort).await?.is_none() {
            return Ok(None);
        }
        let jobs = self.jobs.of(partition);
        let _step = jobs.cleaning_step.lock().await;
        // This step may drop tombstones whose keys a follower would still serve from its own disk. Only a claim shows
        // what an earlier leader has rewritten.
        let rewritten = partition.log().claim().await.inspect_err(|it| self.count(it))?.cleaning.rewritten_offset;
        partition.await_followers(Position { rewritten, ..Position::default() }).await?;
        // A replica outside the ISR that may come to lead has not been asked.
        let admit = |step: &Step| match step {
            Step::DropTombstones(_) => partition.check_no_eligible_replicas(ResponseError::NotEnoughReplicas),
            _ => Ok(()),
        };
        let _permit = self.permits.acquire().await;
        let outcome = Box::pin(cleaner()?.step(effort, |step| admit(step).map_err(ApiError::into_unavailable))).await;
        match outcome {
            Ok(Some(removed @ 1..)) => {
                tracing::info!(topic = topic.name, partition = partition.index, removed, "compacted")
            }
            Ok(_) => {}
            Err(ref error) => self.count(error),
        }
        partition.note_change();
        evict(topic, partition).await.and(outcome)
    }

    fn count(&self, failure: &TierError) {
        self.failures.fetch_add((!matches!(failure, TierError::Closed)).into(), Relaxed);
    }

    /// `None` once the topic is deleted.
    pub(crate) fn current_policy(&self, topic: &Topic, partition: &Replica) -> Option<Policy> {
        Some(self.policy(&self.exports.table.of(&self.replicas.topic_by_id(topic.id).ok()?), partition))
    }

    pub(crate) fn cleaner<'a>(
        &'a self,
        partition: &'a Replica,
        current_policy: &'a (dyn Fn() -> Option<Policy> + Sync),
    ) -> Result<Cleaner<'a>, TierError> {
        let policy = current_policy().ok_or(TierError::Closed)?;
        Ok(Cleaner { log: partition.log(), policy, current_policy, stats: &self.stats })
    }

    fn policy(&self, export: &Export, partition: &Replica) -> Policy {
        let (topic, broker) = (&export.topic, self.node.config());
        let config = &topic.config;
        let compaction = config.compact.then(|| Compaction {
            min_dirty_ratio: config.min_cleanable_dirty_ratio,
            min_lag_ms: config.min_compaction_lag_ms,
            max_lag_ms: Some(config.max_compaction_lag_ms).filter(|&ms| ms < i64::MAX),
            delete_retention_ms: config.delete_retention_ms,
            is_deferred: self.defers_compaction(topic, partition),
            map_bytes: broker.cleaner_buffer_bytes / broker.cleaner_threads,
        });
        Policy {
            compaction,
            segment_bytes: config.segment_bytes,
            retention_ms: config.retention_ms.filter(|_| config.delete),
            keep_from: export.hold(partition).keep_from,
        }
    }
}

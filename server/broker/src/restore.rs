//! Rebuilds the service, or some of its partitions, from the bucket.
//!
//! 1. A new generation is committed to `meta/`. It marks every partition as awaiting its history, and becomes the
//!    metadata on disk.
//! 2. The restore points are fenced, and then each manifest. A local log begins at the manifest's end, and is filled up
//!    to the last point. The exports are fenced after their sources, so none can be ahead.
//! 3. The coordinators load their state. They complete the transactions that were decided, and abort the others.
//! 4. One command clears the marks. Only then is anything served or uploaded.
//!
//! So the directory of a marked partition never holds anything of value, and every start that finds marks simply does
//! steps 2 to 4 again, with or without `--restore`. A partition whose history is damaged stays marked, and offline.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

use backon::Retryable;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use tierlog_cluster::{Command, TopicIdPartition, TopicMeta};
use tierlog_node::{ApiError, DataDir, StartError, is_internal};
use tierlog_replication::{Opened, PARALLEL_MANIFESTS, Topic};
use tierlog_tier::point::{POINTS_PREFIX, RestorePoint, TAILS_PREFIX};
use tierlog_tier::{Folder, Rebuild, TierError};
use tierlog_wire::ResponseError;

use crate::Broker;
use crate::startup::RESTORE_BACKOFF;

/// The most topics or partitions that the report lists by name.
const MAX_NAMED: usize = 10;

/// A partition that awaits its history.
struct Awaited<'a> {
    name: &'a str,
    topic: &'a TopicMeta,
    dir: Arc<DataDir>,
}

impl Broker {
    /// Rebuilds the partitions that await their history, of one topic or of all.
    pub(crate) async fn rebuild_partitions(self: &Arc<Self>, only: Option<&str>) -> Result<Opened, TierError> {
        let (metadata, mut awaited) = (self.metadata(), BTreeMap::new());
        for (name, topic) in metadata.topics.iter().filter(|(name, _)| only.is_none_or(|only| only == *name)) {
            for (id, _) in
                topic.partitions_by_id().filter(|(_, it)| it.leader == Some(self.node.id()) && it.awaits_history)
            {
                let dir = self.node.data_dirs[awaited.len() % self.node.data_dirs.len()].clone();
                awaited.insert(id, Awaited { name, topic, dir });
            }
        }
        if awaited.is_empty() {
            return Ok(Opened::new());
        }
        let (is_restoring, mut opened) = (metadata.is_restoring, Opened::new());
        let weigh = |id: TopicIdPartition, error| weigh(awaited[&id].name, id.1, is_restoring, error);
        let rebuilds = match self.download(&awaited, is_restoring).await {
            Ok(rebuilds) => rebuilds,
            Err(error) if is_restoring && error.is_damage() => return Err(lost_point(&error)),
            Err(error) => awaited.keys().map(|id| (*id, Err(error.clone()))).collect(),
        };
        let mut work = Vec::new();
        for (id, rebuild) in rebuilds {
            let Awaited { name, topic, dir } = &awaited[&id];
            let epoch = topic.partitions[id.1 as usize].leader_epoch;
            work.push(async move {
                (id, async { self.replicas.finish_rebuild(name, (id, epoch), rebuild?, dir.clone()).await }.await)
            });
        }
        for (id, outcome) in stream::iter(work).buffer_unordered(PARALLEL_MANIFESTS).collect::<Vec<_>>().await {
            opened.insert(id, outcome.map(Ok).or_else(|error| weigh(id, error).map(Err))?);
        }
        Ok(opened)
    }

    /// Begins each log, and fills it up to the last point. Only damage is a partition's own failure in a restore.
    async fn download(
        &self,
        awaited: &BTreeMap<TopicIdPartition, Awaited<'_>>,
        is_restoring: bool,
    ) -> Result<BTreeMap<TopicIdPartition, Result<Rebuild, TierError>>, TierError> {
        if !self.ownership.has_published(1) {
            return Err(TierError::Unavailable("the bucket is away".into()));
        }
        let last_point = || async {
            match is_restoring {
                true => self.maintenance.points.take_over().await,
                false => self.node.tier.read_point().await,
            }
        };
        let point = last_point.retry(RESTORE_BACKOFF).when(TierError::is_retriable).await?;
        let mut work = Vec::new();
        for (&id, Awaited { name, topic, dir }) in awaited {
            let (folder, epoch) = (
                Folder::new(topic.stored_name(name), id.0.as_u128(), id.1),
                topic.partitions[id.1 as usize].leader_epoch,
            );
            let partition = point.partition(id).cloned();
            let begin = async move {
                let history = self.node.tier.take_history(folder, self.node.epoch(epoch)).await?;
                self.replicas.begin_rebuild(name, id, (history, partition), dir.clone()).await
            };
            work.push(begin.map(move |outcome| match outcome {
                Err(error) if is_restoring && !error.is_damage() => Err(error),
                outcome => Ok((id, outcome)),
            }));
        }
        let begun: Vec<_> = stream::iter(work).buffer_unordered(PARALLEL_MANIFESTS).try_collect().await?;
        let (mut outcomes, mut sound) = (BTreeMap::new(), BTreeMap::new());
        for (id, outcome) in begun {
            match outcome {
                Ok(rebuild) => drop(sound.insert(id, rebuild)),
                Err(error) => drop(outcomes.insert(id, Err(error))),
            }
        }
        outcomes.extend(self.node.tier.replay_tails(&point, sound).await?.into_iter().map(|(id, it)| (id, Ok(it))));
        if is_restoring {
            self.restored_point.get_or_init(|| point);
        }
        Ok(outcomes)
    }

    /// Brings the internal topics' state onto the disk, so that the coordinators start without the bucket.
    pub(crate) async fn download_state(&self) -> Result<(), StartError> {
        let mut downloads = Vec::new();
        for topic in self.topics().into_iter().filter(|topic| topic.is_internal()) {
            downloads.extend((0..topic.partitions.len()).map(|shard| download_shard(topic.clone(), shard as i32)));
        }
        futures::future::try_join_all(downloads).await.map(drop)
    }

    /// Steps 3 and 4, once the coordinators have started. Does nothing on an ordinary start.
    pub(crate) async fn finish_rebuilding(self: &Arc<Self>, rebuilt: &Opened) -> Result<(), ApiError> {
        let is_restoring = self.metadata().is_restoring;
        let mut partitions: BTreeMap<String, Vec<usize>> = BTreeMap::new();
        for replica in rebuilt.values().flatten() {
            partitions
                .entry(self.replicas.hosted_topic(replica.id.0)?.name.clone())
                .or_default()
                .push(replica.index as usize);
        }
        if is_restoring {
            self.fence_exports().await?;
            self.transactions.drop_stale_transactions().await?;
        } else if partitions.is_empty() {
            return Ok(());
        }
        self.groups.clamp_offsets().await?;
        self.controller.commit(Command::Rebuilt { partitions }).await?;
        if is_restoring {
            // Should this disk be lost too, the offsets must not come back unclamped behind newer records.
            let whole =
                self.replicas.topics_to_keep().into_iter().filter(|topic| topic.partitions.iter().all(Result::is_ok));
            if let Err(reason) = self.maintenance.flusher.flush(whole.collect()).await {
                tracing::warn!(%reason, "what the restore wrote has yet to reach the bucket");
            }
            let point = self.restored_point.get().cloned().unwrap_or_default();
            let report =
                self.restore_report.get_or_init(|| report(&self.topics(), self.node.tier.bucket.url(), &point));
            report.lines().for_each(|line| tracing::warn!("{line}"));
        }
        Ok(())
    }

    async fn fence_exports(&self) -> Result<(), TierError> {
        let (topics, exports, mut fences) = (self.replicas.snapshot(), &self.maintenance.exports, Vec::new());
        for topic in topics.all().filter(|topic| !topic.is_internal()) {
            fences.push(fence_export(&topic.name, || exports.fence(topic)).boxed());
        }
        for (&id, purged) in &topics.metadata.deleted {
            fences.push(fence_export(&purged.name, move || exports.fence_purged(&purged.name, id)).boxed());
        }
        stream::iter(fences).buffer_unordered(PARALLEL_MANIFESTS).try_collect().await
    }

    /// What this start has restored, and what that means, in a few sentences; `None` on any other start.
    pub fn restore_report(&self) -> Option<&str> {
        self.restore_report.get().map(String::as_str)
    }

    /// Begins to serve a topic that `Command::AdoptTopic` has added, with every partition awaiting its history.
    pub(crate) async fn adopt_history(self: &Arc<Self>, name: &str) -> Result<(), ApiError> {
        self.ownership.publish().await?;
        let metadata = self.metadata();
        let meta = metadata.topics.get(name).filter(|meta| meta.partitions.iter().all(|it| it.awaits_history));
        meta.ok_or_else(|| ApiError::invalid_request(format!("the topic {name} awaits no history")))?;
        let rebuilt = self.rebuild_partitions(Some(name)).await?;
        self.replicas.hold(rebuilt.clone()).await;
        self.finish_rebuilding(&rebuilt).await?;
        rebuilt.into_values().try_for_each(|outcome| outcome.map(drop))
    }
}

async fn download_shard(topic: Arc<Topic>, index: i32) -> Result<(), StartError> {
    let is_lost = |error: &ApiError| error.code == ResponseError::CorruptMessage;
    let load = || async { topic.partition(index)?.load_state().await };
    match load.retry(RESTORE_BACKOFF).when(|error| !is_lost(error)).await {
        Ok(_) => Ok(()),
        Err(reason) if is_lost(&reason) => Err(lost_state(&topic.name, index, &reason).into()),
        Err(reason) => Err(resumable(&reason).into()),
    }
}

async fn fence_export<F: Future<Output = Result<(), TierError>>>(
    topic: &str,
    fence: impl FnMut() -> F,
) -> Result<(), TierError> {
    match fence.retry(RESTORE_BACKOFF).when(TierError::is_retriable).await {
        // That export reports it again when it next runs, and the topic can be served meanwhile.
        Err(error) if error.is_damage() => {
            tracing::error!(topic, %error, "cannot restore an export");
            Ok(())
        }
        outcome => outcome,
    }
}

/// Tells a failure that costs one partition from one that ends the start.
fn weigh(topic: &str, index: i32, is_restoring: bool, error: TierError) -> Result<ApiError, TierError> {
    let is_lost = error.is_damage() && !matches!(error, TierError::Local(_));
    match error {
        TierError::Fenced(_) => Err(error),
        _ if is_restoring && !is_lost => Err(resumable(&error)),
        _ if is_restoring && is_internal(topic) => Err(lost_state(topic, index, &error)),
        reason => {
            tracing::error!(topic, partition = index, %reason, "a partition is offline");
            let message = format!("{topic}-{index} is offline: {reason}; the next start tries again to restore it");
            Ok(ApiError::new(ResponseError::KafkaStorageError, message))
        }
    }
}

fn lost_point(reason: &dyn Display) -> TierError {
    TierError::Refused(format!(
        "cannot read the last restore point: {reason}; put it back, or remove it to go by an earlier one or the segments"
    ))
}

fn resumable(reason: &dyn Display) -> TierError {
    TierError::Unavailable(format!("{reason}; start again to resume the restore"))
}

/// It ends the start, since the coordinators cannot be brought in line later, while they serve.
fn lost_state(topic: &str, index: i32, reason: &dyn Display) -> TierError {
    let reason = reason.to_string();
    let remedy = match [POINTS_PREFIX, TAILS_PREFIX].iter().any(|prefix| reason.contains(&format!("object {prefix}/")))
    {
        true => format!("{POINTS_PREFIX}/ to restore the segments alone"),
        false => format!("that partition's objects and {POINTS_PREFIX}/ to do without it"),
    };
    TierError::Refused(format!("cannot restore {topic}-{index}: {reason}; put it back, or remove {remedy}"))
}

fn report(topics: &[Arc<Topic>], url: &str, point: &RestorePoint) -> String {
    let behind = topics.iter().filter(|topic| topic.config.remote_storage).flat_map(|topic| {
        let behind = point.behind.range((topic.id, 0)..=(topic.id, i32::MAX));
        behind.map(|(_, index)| format!("{}-{index}", topic.name))
    });
    let behind = Vec::from_iter(behind);
    let topics: Vec<_> = topics.iter().filter(|topic| !topic.is_internal()).collect();
    let partitions = topics.iter().flat_map(|topic| topic.leaders()).count();
    let moment = match chrono::DateTime::from_timestamp_millis(point.at_ms).filter(|_| point.number > 0) {
        Some(time) => format!(
            "The last restore point is of {}. All that was acknowledged by then is here, and transactions are \
             whole: those that were open are aborted.",
            time.to_rfc3339_opts(chrono::SecondsFormat::Millis, true)
        ),
        None => "The bucket has no restore point, so each partition ends where its uploads did.".into(),
    };
    let mut report = format!(
        "Restored {} topic(s) with {partitions} partition(s) from {url}.\n{moment}\n\
         If the former server was flushed, or stopped cleanly with no warning in its log, nothing is missing.",
        topics.len()
    );
    let mut mention = |what: &str, names: Vec<String>| {
        if !names.is_empty() {
            let more =
                names.len().checked_sub(MAX_NAMED).filter(|&more| more > 0).map(|more| format!(" and {more} more"));
            let named = names[..names.len().min(MAX_NAMED)].join(", ");
            report.push_str(&format!("\n{what}: {named}{}.", more.unwrap_or_default()));
        }
    };
    mention(
        "These partitions took no part in that point, and may lack records, also of committed transactions",
        behind,
    );
    let untiered = topics.iter().filter(|topic| !topic.config.remote_storage);
    mention(
        "With remote.storage.enable=false, what was written to these topics is not in the bucket and was not restored",
        untiered.map(|topic| topic.name.clone()).collect(),
    );
    let offline = topics.iter().flat_map(|topic| {
        (0..).zip(&topic.partitions).filter(|(_, it)| it.is_err()).map(|(index, _)| format!("{}-{index}", topic.name))
    });
    mention("These partitions are damaged in the bucket, and offline; see tierlog verify", offline.collect());
    report
}

//! Starting and stopping.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use parking_lot::{Mutex, RwLock};
use tierlog_cluster::{Command, TopicMeta};
use tierlog_hot::disk::Disk;
use tierlog_hot::{Clock, LogError};
use tierlog_settings::{Settings, TopicConfig};
use tierlog_tier::bucket::Bucket;
use tierlog_tier::journal::Epoch;
use tierlog_tier::{Folder, Tier, TierConfig, TierError, TieredLog, blocking};
use tierlog_wire::ResponseError;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, watch};
use uuid::Uuid;

use crate::jobs::Jobs;
use crate::topic::log_config;
use crate::{Broker, Counters, DataDir, Partition, Refusal, Topic, data_dirs};

/// Partitions that are recovered, or checkpointed for a stop, at once.
const PARALLEL_PARTITIONS: usize = 8;
const CONCURRENT_DECOMPRESSIONS: usize = 2;

/// All that the broker needs of the outside.
pub struct Environment {
    pub clock: Arc<dyn Clock>,
    pub disk: Arc<dyn Disk>,
    pub bucket: Bucket,
    /// Runs uploads and housekeeping, away from the network threads.
    pub background: Handle,
    /// Runs compaction and export, on threads that give way to all others.
    pub low_priority: Handle,
}

/// Why the service cannot run, in one sentence.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct StartError(pub(crate) String);

impl From<LogError> for StartError {
    fn from(error: LogError) -> Self {
        Self(error.to_string())
    }
}

impl From<TierError> for StartError {
    fn from(error: TierError) -> Self {
        Self(error.to_string())
    }
}

impl From<Refusal> for StartError {
    fn from(refusal: Refusal) -> Self {
        Self(refusal.message)
    }
}

/// The data directories that hold a directory for each topic name and partition number.
type Found = HashMap<(String, i32), Vec<Arc<DataDir>>>;

impl Broker {
    /// Recovers from disk and starts the background jobs. Only a first start needs the bucket.
    pub async fn start(settings: Settings, environment: Environment) -> Result<Arc<Self>, StartError> {
        let broker = blocking(move || Self::open(settings, environment)).await?;
        broker.meet_bucket().await?;
        broker.recover_topics().await?;
        broker.start_groups().await;
        broker.start_transactions().await;
        broker.start_jobs();
        Ok(broker)
    }

    fn open(settings: Settings, environment: Environment) -> Result<Arc<Self>, StartError> {
        let Environment { clock, disk, bucket, background, low_priority } = environment;
        let config = settings.broker();
        let (data_dirs, mut commands) = data_dirs::open_all(&disk, &config.data_dirs)?;
        commands.commit(Command::Start { id: Uuid::new_v4() })?;
        let metadata = commands.state().clone();
        data_dirs.iter().try_for_each(|dir| dir.adopt(&metadata.cluster_id))?;

        let tier_config = TierConfig {
            cache_bytes: config.cache_bytes,
            delete_delay_ms: config.delete_delay_ms,
            ..TierConfig::default()
        };
        let tier = Tier::new(bucket, disk, clock, tier_config);
        Ok(Arc::new(Self {
            jobs: Jobs::new(&tier, &metadata, config, background, low_priority),
            cluster_id: metadata.cluster_id.clone(),
            counters: Counters::default(),
            exports: Default::default(),
            topics: RwLock::default(),
            commands: Mutex::new(commands),
            metadata: RwLock::new(metadata),
            producer_ids: tokio::sync::Mutex::new(0..0),
            decompressions: Semaphore::new(CONCURRENT_DECOMPRESSIONS),
            groups: Default::default(),
            transactions: Default::default(),
            fatal: watch::Sender::new(None),
            settings,
            tier,
            data_dirs,
        }))
    }

    async fn recover_topics(self: &Arc<Self>) -> Result<(), StartError> {
        let broker = self.clone();
        let mut found = blocking(move || broker.find_partition_dirs()).await?;
        let metadata = self.metadata();
        let mut recoveries = Vec::new();
        for (name, meta) in &metadata.topics {
            let config = self.topic_config(name, &meta.config);
            for (index, partition) in (0..).zip(&meta.partitions) {
                let dirs = found.remove(&(name.clone(), index)).unwrap_or_default();
                let (broker, name, id, config) = (self.clone(), name.clone(), meta.id, config.clone());
                let epoch = partition.leader_epoch;
                recoveries.push(blocking(move || broker.recover_partition(&name, id, index, epoch, &config, &dirs)));
            }
        }
        let recovered: Vec<_> = futures::stream::iter(recoveries).buffered(PARALLEL_PARTITIONS).collect().await;

        let mut recovered = recovered.into_iter();
        for (name, TopicMeta { id, partitions, config }) in &metadata.topics {
            let partitions = recovered.by_ref().take(partitions.len()).collect();
            self.topics.write().put(self.assemble_topic(name, *id, config.clone(), partitions));
        }
        Ok(())
    }

    /// Also finishes interrupted creations and deletions. Directories that are nobody's are left alone.
    fn find_partition_dirs(&self) -> Result<Found, LogError> {
        let (metadata, mut found) = (self.metadata(), Found::new());
        for dir in &self.data_dirs {
            for (topic, index) in dir.list_partitions()? {
                let path = dir.partition_path(&topic, index);
                let live = metadata.topics.get(&topic).filter(|meta| (index as usize) < meta.partitions.len());
                let mut deleted = metadata.deleted.iter().filter(|(_, deleted)| deleted.name == topic);
                if live.is_some_and(|meta| dir.belongs_to(&path, meta.id)) {
                    found.entry((topic, index)).or_default().push(dir.clone());
                } else if dir.is_vacant(&path) || deleted.any(|(id, _)| dir.belongs_to(&path, *id)) {
                    dir.remove_partition(&path);
                } else {
                    tracing::warn!(directory = ?path, "ignoring a directory that belongs to no topic of this service");
                }
            }
        }
        Ok(found)
    }

    fn recover_partition(
        &self,
        topic: &str,
        id: Uuid,
        index: i32,
        leader_epoch: i32,
        config: &TopicConfig,
        dirs: &[Arc<DataDir>],
    ) -> Result<Arc<Partition>, Refusal> {
        let recovered = match dirs {
            [] => Err("its directory is in none of the data directories; pass the missing --data-dir".to_owned()),
            [dir] => {
                let (path, folder) = (dir.partition_path(topic, index), Folder::new(topic, id.as_u128(), index));
                TieredLog::open(self.tier.clone(), &path, folder, self.epoch(leader_epoch), &log_config(config))
                    .map(|log| Partition::new(index, leader_epoch, log, dir.clone(), self.jobs.wake_up.clone()))
                    .map_err(|error| error.to_string())
            }
            _ => Err("its directory is in several data directories; remove the stale copy".to_owned()),
        };
        recovered.map_err(|reason| {
            tracing::error!(topic, partition = index, reason, "a partition is offline");
            Refusal::new(ResponseError::KafkaStorageError, format!("{topic}-{index} is offline: {reason}"))
        })
    }

    pub(crate) fn epoch(&self, leader: i32) -> Epoch {
        let metadata = self.metadata();
        Epoch { generation: metadata.generation, leader, start: metadata.start_number() }
    }

    /// Completes, with the reason, if the service must stop at once because the bucket is not its own.
    pub async fn failed(&self) -> StartError {
        let mut fatal = self.fatal.subscribe();
        let reason = fatal.wait_for(Option::is_some).await.ok().and_then(|reason| reason.clone());
        StartError(reason.unwrap_or_default())
    }

    /// Syncs and closes every partition. It first flushes to the bucket for a while; what remains is safe on disk.
    /// Requests must have ended.
    pub async fn stop(self: &Arc<Self>) -> Result<(), StartError> {
        let topics = self.topics();
        self.for_each_log(&topics, |log| log.flush(true, || {})).await.ok();
        let patience = Duration::from_millis(self.settings.broker().shutdown_flush_timeout_ms);
        if !patience.is_zero() && self.fatal.borrow().is_none() {
            let flushed = tokio::time::timeout(patience, self.flush(topics.clone())).await;
            if let Err(reason) = flushed.unwrap_or_else(|_| Err(Refusal::invalid_request("it took too long"))) {
                tracing::warn!(%reason, "not everything reached the bucket; the rest is on disk for the next start");
            }
        }
        self.jobs.stop();
        Ok(self.for_each_log(&topics, |log| log.flush(true, || {}).and_then(|()| log.settle_and_close())).await?)
    }

    /// Runs blocking `work` on every partition, whatever fails, and returns the first error.
    async fn for_each_log(
        &self,
        topics: &[Arc<Topic>],
        work: fn(&TieredLog) -> Result<(), TierError>,
    ) -> Result<(), TierError> {
        let logs: Vec<_> = topics.iter().flat_map(|topic| topic.online()).map(|p| p.log.clone()).collect();
        let outcomes = futures::stream::iter(logs).map(|log| blocking(move || work(&log)));
        outcomes.buffer_unordered(PARALLEL_PARTITIONS).fold(Ok(()), |first, next| async { first.and(next) }).await
    }
}

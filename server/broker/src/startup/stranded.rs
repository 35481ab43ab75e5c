//! What a former owner's disk holds that the restored service never got. `tierlog salvage` copies it.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use tierlog_cluster::quorum::Store;
use tierlog_cluster::{Metadata, NodeId};
use tierlog_controller::META_PREFIX;
use tierlog_hot::LogError;
use tierlog_hot::disk::Disk;
use tierlog_node::{DataDir, NodeContext, StartError, is_internal, open_data_dirs};
use tierlog_replication::PARALLEL_MANIFESTS;
use tierlog_tier::journal::{Epoch, Journal};
use tierlog_tier::{Folder, LocalLog, LocalTopic, Tier, blocking};
use tokio::time::{Instant, sleep, timeout_at};
use uuid::Uuid;

/// For all that a count reads.
const COUNT_TIMEOUT: Duration = Duration::from_secs(20);
const RESTORE_TIMEOUT: Duration = Duration::from_secs(5);
const METADATA_TIMEOUT: Duration = Duration::from_secs(5);

/// The data directories of a server that is not running. They stay locked for as long as this lives.
pub struct StoppedNode {
    data_dirs: Vec<Arc<DataDir>>,
    store: Store,
    disk: Arc<dyn Disk>,
}

impl StoppedNode {
    /// Blocks.
    pub fn open(disk: Arc<dyn Disk>, paths: &[PathBuf]) -> Result<Self, StartError> {
        let no_service = |path: &PathBuf| {
            StartError(format!("{} is no tierlog server's data directory; correct --data-dir", path.display()))
        };
        if let Some(path) = paths.iter().find(|path| !disk.list(path).is_ok_and(|names| !names.is_empty())) {
            return Err(no_service(path));
        }
        let (data_dirs, store) = open_data_dirs(&disk, paths, 1)?;
        match store.state().is_blank() {
            true => Err(no_service(&data_dirs[0].path)),
            false => Ok(Self { data_dirs, store, disk }),
        }
    }

    pub fn id(&self) -> NodeId {
        self.store.member().node
    }

    /// Tells this take-over from others.
    pub fn generation(&self) -> u64 {
        self.store.state().generation.into()
    }

    /// Tells this disk from a copy of it that has run by itself.
    pub fn last_start(&self) -> u128 {
        self.store.state().start_id().unwrap_or_default().as_u128()
    }

    /// Blocks.
    pub fn topics(&self) -> Result<Vec<LocalTopic>, LogError> {
        local_topics(&self.disk, &self.data_dirs, &self.store)
    }
}

/// With every replica on the disk, since a disk cannot know who led last.
fn local_topics(disk: &Arc<dyn Disk>, data_dirs: &[Arc<DataDir>], store: &Store) -> Result<Vec<LocalTopic>, LogError> {
    // The last entries may or may not have been committed, so a topic counts if it exists before or after them.
    let (states, mut seen, mut topics) = ([store.latest_state(), store.state()], HashSet::new(), Vec::new());
    let live = states.iter().flat_map(|state| state.live_topics());
    for (name, topic) in live.filter(|(name, topic)| !is_internal(name) && seen.insert(topic.id)) {
        let mut logs = Vec::new();
        for ((id, index), partition) in topic.partitions_by_id() {
            let mut paths = data_dirs.iter().map(|dir| (dir, dir.partition_path(name, index)));
            if let Some((_, path)) = paths.find(|(dir, path)| dir.belongs_to(path, id)) {
                logs.push(LocalLog::open(disk.clone(), &path, index, partition.leader_epoch)?);
            }
        }
        let stored_name = topic.stored_name(name).into();
        let (name, id, config) = (name.clone(), topic.id.as_u128(), topic.config.clone());
        topics.push(LocalTopic { name, stored_name, id, partitions: topic.partitions.len(), config, logs });
    }
    Ok(topics)
}

/// Adds to the reason for a stop how many records exist only on this disk, if a restore has taken the bucket over.
pub(crate) async fn explain(reason: StartError, node: &NodeContext) -> StartError {
    let NodeContext { tier, data_dirs, store, .. } = node;
    let (ours, began) = (store.state(), Instant::now());
    if ours.is_blank() || ours.followed.is_some() {
        return reason;
    }
    let mut journal =
        Journal::<Metadata>::new(tier.bucket.clone(), tier.clock.clone(), META_PREFIX.into(), Epoch::default());
    let Ok(Ok(Some(found))) = timeout_at(began + METADATA_TIMEOUT, journal.read()).await else { return reason };
    if found.state.cluster_id != ours.cluster_id || found.state.generation <= ours.generation {
        return reason;
    }
    let dirs: String = data_dirs.iter().map(|dir| format!(" --data-dir {}", dir.path.display())).collect();
    let command = format!("`tierlog salvage{dirs} --server RESTORED_SERVER`");
    let (command, others) = match ours.is_cluster() {
        true => (
            format!("{command}, and run that on each other node too"),
            format!(", but other nodes' disks may hold some: run {command} on each"),
        ),
        false => (command, String::new()),
    };
    StartError(match count(tier, data_dirs, store, began + COUNT_TIMEOUT).await {
        Some(0) => format!("{reason}; the restored service lacks no record of this disk{others}"),
        Some(1) => format!(
            "{reason}; 1 acknowledged record is missing from the restored service: copy it from this disk with {command}"
        ),
        Some(records) => format!(
            "{reason}; {records} acknowledged records are missing from the restored service: copy them from this disk with {command}"
        ),
        None => {
            format!("{reason}; this disk may hold records that the restored service lacks: copy them with {command}")
        }
    })
}

/// `None` unless every log and every manifest could be read.
async fn count(tier: &Tier, data_dirs: &[Arc<DataDir>], store: &Store, deadline: Instant) -> Option<u64> {
    let (disk, data_dirs, store) = (tier.disk.clone(), data_dirs.to_vec(), store.clone());
    let topics = blocking(move || local_topics(&disk, &data_dirs, &store)).await.ok()?;
    let (point, mut lookups) = (timeout_at(deadline, tier.read_point()).await.ok()?.ok()?, Vec::new());
    let settled_by = Instant::now() + RESTORE_TIMEOUT;
    for LocalTopic { stored_name, id, logs, .. } in topics {
        for log in logs {
            let folder = Folder::new(&stored_name, id, log.partition);
            let own = point.partition((Uuid::from_u128(id), log.partition));
            let own_end = own.filter(|it| it.last_epoch <= Some(log.leader_epoch) && it.end_offset > it.start_offset);
            lookups.push(async move {
                // A restore ends by moving what it took from the last point into segments.
                while let Some(end_offset) = own_end.map(|it| it.end_offset)
                    && tier.read_uploaded_offset(&folder).await.ok()? < end_offset
                {
                    (Instant::now() < settled_by).then_some(())?;
                    sleep(RESTORE_TIMEOUT / 50).await;
                }
                let tail = tier.stranded(&folder, log).await.ok()?;
                tail.damage.is_none().then_some(tail.records)
            });
        }
    }
    let counts = stream::iter(lookups).buffer_unordered(PARALLEL_MANIFESTS).collect::<Vec<_>>();
    timeout_at(deadline, counts).await.ok()?.into_iter().sum()
}

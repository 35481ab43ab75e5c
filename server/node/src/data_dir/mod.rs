//! The data directories: their locks, whose they are, and the partition directories in them. All that is not `async` blocks.

mod space;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tierlog_cluster::quorum::{Member, Store};
use tierlog_cluster::{Metadata, NodeId, TopicIdPartition, id_text, parse_id};
use tierlog_hot::disk::{self, Disk, DiskFile, Health, WatchedDisk};
use tierlog_hot::format::{self, Document};
use tierlog_hot::wal::Wal;
use tierlog_hot::{AtPath, LogError};
use tierlog_tier::{DiskLock, TierError, blocking};
use tokio::sync::Semaphore;
use uuid::Uuid;

use crate::error::StartError;

const LOCK_FILE: &str = ".lock";
const IDENTITY_FILE: &str = "tierlog.identity";
const KAFKA_IDENTITY_FILE: &str = "meta.properties";
/// Names the topic's id, in Kafka's format.
const PARTITION_FILE: &str = "partition.metadata";
const PARTITION_FILE_HEAD: &str = "version: 0\ntopic_id: ";
/// How many partitions of one directory may be syncing, so that a slow disk cannot occupy every thread.
const CONCURRENT_FLUSHES: usize = 16;
/// The write-ahead log takes at most one in so many bytes of its file system.
const WAL_SHARE: u64 = 32;
const FAILURE_CHECK: Duration = Duration::from_secs(1);

pub struct DataDir {
    pub path: PathBuf,
    pub syncs: AtomicU64,
    pub sync_micros: AtomicU64,
    /// For lack of space.
    pub refused_writes: AtomicU64,
    pub flush_permits: Arc<Semaphore>,
    pub wal: DiskLock<Wal>,
    gauge: Mutex<space::Gauge>,
    pub health: Arc<Health>,
    disk: Arc<dyn Disk>,
    _lock: Arc<dyn DiskFile>,
}

#[derive(Serialize, Deserialize)]
struct Identity {
    cluster_id: String,
}

impl Document for Identity {
    const KIND: &'static str = "identity";
    const VERSION: u32 = 1;
}

/// Locks the directories, replays their write-ahead logs, and finds the metadata in one of them or begins a new service.
pub fn open_data_dirs(
    disk: &Arc<dyn Disk>,
    paths: &[PathBuf],
    node: NodeId,
) -> Result<(Vec<Arc<DataDir>>, Store), StartError> {
    let dirs = paths.iter().map(|path| DataDir::lock(disk, path).map(Arc::new)).collect::<Result<Vec<_>, _>>()?;
    let (mut logs, newcomer) = (Vec::new(), Member { node, disk: random_id() });
    for dir in &dirs {
        logs.extend(Store::open(dir.disk.clone(), &dir.path)?.map(|log| (&dir.path, log)));
    }
    if let [(first, _), (second, _), ..] = logs[..] {
        let (first, second) = (first.display(), second.display());
        return Err(StartError(format!("{first} and {second} belong to different tierlog services; pass only one's")));
    }
    let log = logs.pop().map(|(_, log)| log);
    for dir in &dirs {
        let owner = format::load::<Identity>(&**disk, &dir.path.join(IDENTITY_FILE))?.map(|found| found.cluster_id);
        if owner.is_some_and(|owner| log.as_ref().is_none_or(|log| log.state().cluster_id != owner)) {
            return Err(StartError(format!(
                "{} belongs to a tierlog service whose metadata.log is in none of the data directories; pass all of \
                 that service's with --data-dir, or only empty ones with --restore",
                dir.path.display()
            )));
        }
    }
    let fresh =
        || Store::new(dirs[0].disk.clone(), &dirs[0].path, newcomer, Metadata::new(id_text(random_id())).into());
    let log = log.unwrap_or_else(fresh);
    Ok((dirs, log))
}

/// `disk`, such that a failed sync takes its directory offline.
pub(crate) fn watched(disk: Arc<dyn Disk>, dirs: &[Arc<DataDir>]) -> Arc<dyn Disk> {
    Arc::new(WatchedDisk::new(disk, dirs.iter().map(|dir| dir.health.clone()).collect()))
}

/// From the generator that a simulation seeds.
pub fn random_id() -> Uuid {
    uuid::Builder::from_random_bytes(fastrand::u128(..).to_be_bytes()).into_uuid()
}

impl DataDir {
    fn lock(disk: &Arc<dyn Disk>, path: &Path) -> Result<Self, StartError> {
        let path = std::path::absolute(path).at(path)?;
        disk.create_dir_all(&path).at(&path)?;
        let shown = path.display();
        if disk.open(&path.join(KAFKA_IDENTITY_FILE)).is_ok() {
            return Err(StartError(format!(
                "{shown} is Apache Kafka's data directory; give tierlog its own with --data-dir"
            )));
        }
        let lock = disk.open_or_create(&path.join(LOCK_FILE)).at(&path)?;
        if !lock.try_lock().at(&path)? {
            return Err(StartError(format!(
                "the data directory {shown} is locked: another process is using it, or it is given twice"
            )));
        }
        let health = Health::of(&path);
        let disk = Arc::new(WatchedDisk::new(disk.clone(), vec![health.clone()]));
        Ok(Self {
            wal: DiskLock::new(Wal::replay(disk.clone(), &path)?),
            path,
            syncs: AtomicU64::new(0),
            sync_micros: AtomicU64::new(0),
            refused_writes: AtomicU64::new(0),
            flush_permits: Semaphore::new(CONCURRENT_FLUSHES).into(),
            gauge: Mutex::default(),
            disk,
            health,
            _lock: lock,
        })
    }

    /// Why the directory is offline until the next start: a sync in it has failed, or a call has hung.
    pub fn failure(&self) -> Option<&str> {
        self.health.failure()
    }

    /// Runs blocking `work` here, and stops waiting for it once the directory is offline: its disk may never answer.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, TierError> + Send + 'static,
    ) -> Result<T, TierError> {
        let mut outcome = std::pin::pin!(blocking(work));
        loop {
            if let Some(reason) = self.failure() {
                return Err(TierError::Refused(reason.into()));
            }
            if let Ok(outcome) = tokio::time::timeout(FAILURE_CHECK, &mut outcome).await {
                return outcome;
            }
        }
    }

    /// Marks the directory as this service's.
    pub fn adopt(&self, cluster_id: &str) -> Result<(), LogError> {
        let path = self.path.join(IDENTITY_FILE);
        if self.disk.open(&path).is_ok() {
            return Ok(());
        }
        format::store(&*self.disk, &path, &Identity { cluster_id: cluster_id.into() })?;
        self.path.parent().map_or(Ok(()), |parent| self.disk.sync_dir(parent).at(parent))
    }

    /// Without it, each partition syncs by itself.
    pub fn start_wal(&self, bytes: u64) {
        let most = self.disk.space(&self.path).map_or(u64::MAX, |space| space.total_bytes / WAL_SHARE);
        if let Err(error) = self.wal.lock().start(bytes.min(most)) {
            tracing::warn!(%error, "going on without a write-ahead log");
        }
    }

    /// Must come before a partition's directory is cut or renamed. Its log must be closed, or moving.
    pub fn release_partition(&self, path: &Path) -> Result<(), LogError> {
        let Some(release) = self.wal.lock().plan_release(path)? else { return Ok(()) };
        release.run().and_then(|()| self.wal.lock().finish_release(&release))
    }

    pub fn count_sync(&self, took: Duration) {
        self.syncs.fetch_add(1, Relaxed);
        self.sync_micros.fetch_add(took.as_micros() as u64, Relaxed);
    }

    pub fn partition_path(&self, topic: &str, index: i32) -> PathBuf {
        self.path.join(format!("{topic}-{index}"))
    }

    /// Topic names and partition numbers, by the names of directories alone.
    pub fn list_partitions(&self) -> Result<Vec<(String, i32)>, LogError> {
        let parse = |name: String| {
            let (topic, index) = name.rsplit_once('-')?;
            Some((topic.to_owned(), index.parse::<i32>().ok().filter(|number| number.to_string() == index)?))
        };
        Ok(self.disk.list(&self.path).at(&self.path)?.into_iter().filter_map(parse).collect())
    }

    /// Whether the partition directory at `path` belongs to the topic `id`.
    pub fn belongs_to(&self, path: &Path, id: Uuid) -> bool {
        self.topic_id_of(path) == Some(id)
    }

    pub fn topic_id_of(&self, path: &Path) -> Option<Uuid> {
        let bytes = disk::read(&*self.disk, &path.join(PARTITION_FILE), 1024).ok()?;
        parse_id(str::from_utf8(&bytes).ok()?.strip_prefix(PARTITION_FILE_HEAD)?)
    }

    /// Returns the new path, if the partition's directory is here. The caller syncs this directory before any append.
    pub fn rename_partition(
        &self,
        (id, index): TopicIdPartition,
        from: &str,
        to: &str,
    ) -> Result<Option<PathBuf>, LogError> {
        let (old, new) = (self.partition_path(from, index), self.partition_path(to, index));
        if !self.belongs_to(&old, id) {
            return Ok(None);
        }
        if old != new {
            // What a creation that was never committed has left.
            if self.is_vacant(&new) {
                self.remove_partition(&new);
            }
            self.release_partition(&old)?;
            self.disk.rename(&old, &new).at(&new)?;
        }
        Ok(Some(new))
    }

    /// Whether `path` is no more than an interrupted creation or removal leaves.
    pub fn is_vacant(&self, path: &Path) -> bool {
        let is_empty_segment = |name: &String| {
            name.ends_with(".log")
                && self.disk.open(&path.join(name)).and_then(|file| file.size()).is_ok_and(|s| s == 0)
        };
        let is_trivial = |name: &String| name.starts_with(PARTITION_FILE) || is_empty_segment(name);
        self.disk.list(path).is_ok_and(|names| names.iter().all(is_trivial))
    }

    /// The caller syncs the new directory, and this one.
    pub fn create_partition(&self, path: &Path, id: Uuid) -> Result<(), LogError> {
        let is_taken = self.disk.list(path).is_ok();
        // On a file system that ignores case, a vacant directory can be an empty topic whose name differs only in that.
        let is_ours = || self.disk.list(&self.path).is_ok_and(|names| names.iter().any(|name| path.ends_with(name)));
        if is_taken && !(self.is_vacant(path) && is_ours()) {
            return Err(std::io::Error::new(std::io::ErrorKind::AlreadyExists, "it exists already; move it away"))
                .at(path);
        }
        self.disk.create_dir_all(path).at(path)?;
        disk::replace(&*self.disk, &path.join(PARTITION_FILE), partition_file(id).as_bytes()).at(path)
    }

    /// Makes the partition directory at `path` durable under its name.
    pub fn sync_partition(&self, path: &Path) -> Result<(), LogError> {
        self.disk.sync_dir(path).at(path).and_then(|()| self.sync())
    }

    /// The file that names the topic goes last, so that the next start recognises an interrupted removal.
    pub fn remove_partition(&self, path: &Path) {
        let remove = |names: Vec<String>| {
            let mut contents = names.iter().filter(|name| *name != PARTITION_FILE);
            contents.try_for_each(|name| disk::allow_missing(self.disk.remove_file(&path.join(name))))?;
            self.disk.sync_dir(path)?;
            self.disk.remove_dir_all(path)
        };
        let removal = || disk::allow_missing(self.disk.list(path).and_then(remove)).at(path);
        if let Err(error) = self.release_partition(path).and_then(|()| removal()) {
            tracing::warn!(%error, "cannot remove a partition's directory");
        }
    }

    pub fn sync(&self) -> Result<(), LogError> {
        self.disk.sync_dir(&self.path).at(&self.path)
    }
}

fn partition_file(id: Uuid) -> String {
    format!("{PARTITION_FILE_HEAD}{}", id_text(id))
}

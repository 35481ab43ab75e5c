//! One process's way to a disk in memory: it injects faults, and shows the model what is written and evicted.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tierlog_hot::disk::{self, Disk, DiskFile, Space};
use tierlog_hot::{Clock, batch};
use tierlog_tier::testing::threads;

use super::host::Host;
use super::pick;

/// A node has the first, or both.
pub const DATA_DIRS: [&str; 2] = ["/a", "/b"];

/// A call that has waited so long may cost the directory.
const LONG_STALL_MS: i64 = 10_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Call {
    /// One that misses the page cache.
    Read,
    /// Any change to a file or a directory.
    Write,
    Sync,
}

/// These calls in that data directory do not return before that time.
#[derive(Debug, Clone, Copy, Hash)]
pub struct Stall {
    pub dir: &'static str,
    pub calls: &'static [Call],
    pub until_ms: i64,
}

#[derive(Debug, Default)]
pub struct DiskFaults {
    /// The share of calls before or after which other threads run.
    pub preemptions: f64,
    /// The share of appends that write a part of their bytes and fail.
    pub failing_writes: f64,
    /// How many syncs succeed before one fails.
    pub sound_syncs: Option<u32>,
    pub stall: Option<Stall>,
    /// The file or directory whose sync has failed. Later syncs of it succeed, and store nothing.
    pub betrayed: Option<PathBuf>,
    pub has_failed_write: bool,
    pub has_hung: bool,
}

impl DiskFaults {
    pub fn new() -> Self {
        Self { preemptions: pick([0.0, 0.02, 0.1, 0.3]), ..Self::default() }
    }

    /// Whether this process has met any of them.
    pub fn has_struck(&self) -> bool {
        self.betrayed.is_some() || self.has_failed_write || self.has_hung
    }
}

#[derive(Debug)]
pub struct SimulatedDisk(pub Arc<Host>);

#[derive(Debug)]
struct SimulatedFile {
    host: Arc<Host>,
    path: PathBuf,
    file: Arc<dyn DiskFile>,
}

impl Host {
    /// A yield point. The calling thread keeps its locks.
    fn preempt(&self) {
        if fastrand::f64() < self.disk_faults.lock().preemptions {
            let most_ms = if fastrand::u8(..32) == 0 { 100 } else { 4 };
            let has_slept = threads::sleep(Duration::from_millis(fastrand::u64(..most_ms)));
            self.world.log.count("preemptions inside disk calls", has_slept.into());
        }
    }

    fn wait_for_disk(&self, call: Call, path: &Path) {
        self.preempt();
        let (clock, log) = (&self.world.clock, &self.world.log);
        let left_ms = || {
            let stall = self.disk_faults.lock().stall.filter(|it| path.starts_with(it.dir) && it.calls.contains(&call));
            stall.map(|it| it.until_ms - clock.now_ms()).filter(|&ms| ms > 0)
        };
        let Some(ms) = left_ms() else { return };
        log.note((self.node, "a call hangs", call, path.as_os_str()));
        log.count(["hanging reads", "hanging writes", "hanging syncs"][call as usize], 1);
        self.disk_faults.lock().has_hung |= ms >= LONG_STALL_MS;
        while let Some(ms) = left_ms()
            && threads::sleep(Duration::from_millis(ms.min(250).unsigned_abs()))
        {}
    }

    fn read<T>(&self, path: &Path, read: impl FnOnce() -> T) -> T {
        self.wait_for_disk(Call::Read, path);
        let outcome = read();
        self.preempt();
        outcome
    }

    fn change<T>(&self, operation: &str, path: &Path, change: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        self.wait_for_disk(Call::Write, path);
        self.before(operation, path, 0).and_then(|()| change()).inspect(|_| self.preempt())
    }

    fn fails_write(&self) -> bool {
        let mut faults = self.disk_faults.lock();
        let fails = fastrand::f64() < faults.failing_writes;
        if fails {
            faults.has_failed_write = true;
            self.world.log.count("failed disk writes", 1);
            self.world.log.note("the write fails");
        }
        fails
    }

    /// A change to the disk is about to happen, unless the process dies first.
    fn before(&self, operation: &str, path: &Path, detail: u64) -> io::Result<()> {
        if !self.survives_step() {
            return Err(io::Error::other("the process is dead"));
        }
        self.world.log.note((self.node, self.lineage, operation, path.as_os_str(), detail));
        Ok(())
    }

    fn sync(&self, path: &Path, sync: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        self.wait_for_disk(Call::Sync, path);
        self.before("sync", path, 0)?;
        let mut faults = self.disk_faults.lock();
        if faults.sound_syncs == Some(0) {
            self.world.log.note("the sync fails");
            (faults.sound_syncs, faults.betrayed) = (None, Some(path.into()));
            return Err(io::Error::other("input/output error"));
        }
        faults.sound_syncs = faults.sound_syncs.map(|left| left - 1);
        let outcome = if faults.betrayed.as_deref() == Some(path) { Ok(()) } else { sync() };
        drop(faults);
        outcome.inspect(|()| self.preempt())
    }

    /// The segment files of this node's replica, in order.
    pub fn segments(&self, topic: &str, index: i32) -> Vec<PathBuf> {
        let dirs = DATA_DIRS.iter().map(|dir| PathBuf::from(format!("{dir}/{topic}-{index}")));
        let files = dirs.flat_map(|dir| self.disk.list(&dir).into_iter().flatten().map(move |name| dir.join(name)));
        files.filter(|path| segment_of(path).is_some()).collect()
    }

    /// The sound batches in them.
    pub fn stored_batches(&self, topic: &str, index: i32) -> Vec<Bytes> {
        self.segments(topic, index).iter().flat_map(|path| self.batches_in(path)).collect()
    }

    pub fn has_damaged_batch(&self, topic: &str, index: i32) -> bool {
        self.segments(topic, index).iter().any(|path| {
            let sound_bytes: usize = self.batches_in(path).iter().map(Bytes::len).sum();
            self.disk.open(path).and_then(|file| file.size()).is_ok_and(|size| size > sound_bytes as u64)
        })
    }

    fn batches_in(&self, path: &Path) -> Vec<Bytes> {
        let bytes = Bytes::from(disk::read(&*self.disk, path, u64::MAX).unwrap_or_default());
        let sound = batch::batches(&bytes).flatten().filter(|batch| batch.verify().is_ok());
        sound.map(|batch| bytes.slice_ref(batch.bytes())).collect()
    }
}

/// The topic and partition, if `path` is a segment.
fn segment_of(path: &Path) -> Option<(&str, i32)> {
    let (dir, _) = path.to_str().filter(|path| path.ends_with(".log"))?.rsplit_once('/')?;
    let (topic, index) = dir.rsplit_once('/')?.1.rsplit_once('-')?;
    Some((topic, index.parse().ok()?))
}

impl SimulatedDisk {
    fn wrap(&self, path: &Path, file: Arc<dyn DiskFile>) -> Arc<dyn DiskFile> {
        Arc::new(SimulatedFile { host: self.0.clone(), path: path.into(), file })
    }

    /// Recovery, truncation and the deletion of a topic remove segments too, but not while their replica serves.
    fn check_eviction(&self, path: &Path) -> Option<()> {
        let (host, (topic, index)) = (&self.0, segment_of(path)?);
        let retained_offset = host.server()?.replica(topic, index)?.retained_offset()?;
        host.model().check_eviction(host.lineage, (topic, index), retained_offset, &host.batches_in(path));
        Some(())
    }
}

impl Disk for SimulatedDisk {
    fn open(&self, path: &Path) -> io::Result<Arc<dyn DiskFile>> {
        Ok(self.wrap(path, self.0.read(path, || self.0.disk.open(path))?))
    }

    fn open_or_create(&self, path: &Path) -> io::Result<Arc<dyn DiskFile>> {
        Ok(self.wrap(path, self.0.change("create", path, || self.0.disk.open_or_create(path))?))
    }

    fn open_in_place(&self, path: &Path) -> io::Result<Arc<dyn DiskFile>> {
        self.open(path)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.0.change("rename to", to, || self.0.disk.rename(from, to))
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        self.0.change("remove", path, || {
            self.check_eviction(path);
            self.0.disk.remove_file(path)
        })
    }

    fn create_dir_all(&self, path: &Path) -> io::Result<()> {
        self.0.change("create", path, || self.0.disk.create_dir_all(path))
    }

    fn remove_dir_all(&self, path: &Path) -> io::Result<()> {
        self.0.change("remove", path, || self.0.disk.remove_dir_all(path))
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        self.0.read(dir, || self.0.disk.list(dir))
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        self.0.sync(dir, || self.0.disk.sync_dir(dir))
    }

    fn space(&self, dir: &Path) -> io::Result<Space> {
        let Some(total_bytes) = self.0.capacity else { return self.0.disk.space(dir) };
        Ok(Space { total_bytes, usable_bytes: total_bytes.saturating_sub(self.0.disk.bytes_under(dir)) })
    }
}

impl DiskFile for SimulatedFile {
    fn size(&self) -> io::Result<u64> {
        self.file.size()
    }

    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        self.host.read(&self.path, || self.file.read_at(buffer, position))
    }

    fn read_cached_at(&self, buffer: &mut [u8], position: u64) -> bool {
        self.file.read_cached_at(buffer, position)
    }

    fn prefetch(&self, _: Range<u64>) {}

    fn append(&self, head: &[u8], body: &[u8]) -> io::Result<()> {
        let (host, bytes) = (&self.host, [head, body].concat());
        host.wait_for_disk(Call::Write, &self.path);
        let was_alive = !host.is_dead();
        let mut outcome = host.before("append", &self.path, bytes.len() as u64);
        if outcome.is_ok() && host.fails_write() {
            outcome = Err(io::ErrorKind::StorageFull.into());
        }
        match (&outcome, segment_of(&self.path)) {
            (Ok(()), Some((topic, index))) => {
                let stored = || host.stored_batches(topic, index);
                host.model().appended((host.node, host.lineage), (topic, index), &bytes, stored);
            }
            (Err(_), _) if was_alive => self.file.append(&bytes[..fastrand::usize(..bytes.len().max(1))], &[])?,
            _ => {}
        }
        outcome.and_then(|()| self.file.append(&bytes, &[])).inspect(|()| host.preempt())
    }

    fn write_at(&self, bytes: &[u8], position: u64) -> io::Result<()> {
        self.host.change("overwrite", &self.path, || match self.host.fails_write() {
            // Whole sectors, as a heading needs.
            true => self
                .file
                .write_at(&bytes[..fastrand::usize(..=bytes.len()) / 512 * 512], position)
                .and(Err(io::ErrorKind::StorageFull.into())),
            false => self.file.write_at(bytes, position),
        })
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.host.change("truncate", &self.path, || self.file.truncate(size))
    }

    fn sync(&self) -> io::Result<()> {
        self.host.world.log.count("syncs of a write-ahead log", self.path.to_string_lossy().contains(".wal.").into());
        self.host.sync(&self.path, || self.file.sync())
    }

    fn try_lock(&self) -> io::Result<bool> {
        self.file.try_lock()
    }
}

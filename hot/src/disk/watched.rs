//! Takes a directory out of service when a sync in it fails, and tells how long a call there has been under way.
//!
//! After a failed sync the kernel may have dropped the unwritten pages, and a second sync would report success. So
//! nothing under that directory is changed or synced again; reads still work.

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use super::{Disk, DiskFile, Space};

/// Whether a directory, with all that is under it, can still be trusted.
#[derive(Debug, Default)]
pub struct Health {
    root: PathBuf,
    failure: OnceLock<String>,
    /// Calls under way, in two generations, so that timing them costs none of them a look at the clock.
    calls: [AtomicU32; 2],
    generation: AtomicUsize,
    stalled_ticks: AtomicU32,
}

impl Health {
    pub fn of(root: &Path) -> Arc<Self> {
        Arc::new(Self { root: root.into(), ..Self::default() })
    }

    /// Why the directory is offline, and the fix.
    pub fn failure(&self) -> Option<&str> {
        self.failure.get().map(String::as_str)
    }

    /// For a watchdog, at a steady pace. Returns how many ticks the oldest call under way has outlasted.
    pub fn tick(&self) -> u32 {
        let older = 1 - self.generation.load(SeqCst);
        if self.calls[older].load(SeqCst) > 0 {
            return self.stalled_ticks.fetch_add(1, SeqCst) + 1;
        }
        self.generation.store(older, SeqCst);
        self.stalled_ticks.store(0, SeqCst);
        0
    }

    /// Whether a call has been under way for several ticks.
    pub fn is_stalled(&self) -> bool {
        self.stalled_ticks.load(SeqCst) >= 4
    }

    /// Takes the directory offline. `cause` completes "since".
    pub fn fail(&self, cause: std::fmt::Arguments<'_>) {
        self.failure.get_or_init(|| {
            let root = self.root.display();
            let reason = format!("the data directory {root} is offline, since {cause}; check the disk, then restart");
            tracing::error!("{reason}");
            reason
        });
    }

    fn timed<T>(&self, call: impl FnOnce() -> T) -> T {
        let calls = &self.calls[self.generation.load(SeqCst)];
        calls.fetch_add(1, SeqCst);
        let outcome = call();
        calls.fetch_sub(1, SeqCst);
        outcome
    }

    fn check(&self) -> io::Result<()> {
        self.failure().map_or(Ok(()), |reason| Err(io::Error::other(reason)))
    }

    fn change<T>(&self, change: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        self.check().and_then(|()| self.timed(change))
    }

    fn sync(&self, path: &Path, sync: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        self.check()?;
        if let Err(error) = self.timed(sync) {
            if is_failure_to_open(&error) {
                return Err(error);
            }
            self.fail(format_args!("a sync of {} failed: {error}", path.display()));
        }
        // The kernel tells only one of two syncs that overlap.
        self.check()
    }
}

/// A directory is opened to be synced, and that can fail on a sound disk.
fn is_failure_to_open(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied)
        || matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

/// A disk that keeps the [`Health`] of some directories. Paths outside them pass through.
#[derive(Debug)]
pub struct WatchedDisk {
    disk: Arc<dyn Disk>,
    /// The deepest first, since one may be mounted inside another.
    watched: Vec<Arc<Health>>,
}

impl WatchedDisk {
    pub fn new(disk: Arc<dyn Disk>, mut watched: Vec<Arc<Health>>) -> Self {
        watched.sort_by_key(|health| std::cmp::Reverse(health.root.components().count()));
        Self { disk, watched }
    }

    fn health(&self, path: &Path) -> Option<&Arc<Health>> {
        self.watched.iter().find(|health| path.starts_with(&health.root))
    }

    fn read<T>(&self, path: &Path, read: impl FnOnce() -> T) -> T {
        match self.health(path) {
            Some(health) => health.timed(read),
            None => read(),
        }
    }

    fn change<T>(&self, path: &Path, change: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        self.check(path).and_then(|()| self.read(path, change))
    }

    fn check(&self, path: &Path) -> io::Result<()> {
        self.health(path).map_or(Ok(()), |health| health.check())
    }

    fn watch(&self, path: &Path, file: Arc<dyn DiskFile>) -> Arc<dyn DiskFile> {
        match self.health(path) {
            Some(health) => Arc::new(WatchedFile { file, path: path.into(), health: health.clone() }),
            None => file,
        }
    }
}

impl Disk for WatchedDisk {
    fn open(&self, path: &Path) -> io::Result<Arc<dyn DiskFile>> {
        Ok(self.watch(path, self.read(path, || self.disk.open(path))?))
    }

    fn open_or_create(&self, path: &Path) -> io::Result<Arc<dyn DiskFile>> {
        Ok(self.watch(path, self.change(path, || self.disk.open_or_create(path))?))
    }

    fn open_in_place(&self, path: &Path) -> io::Result<Arc<dyn DiskFile>> {
        Ok(self.watch(path, self.read(path, || self.disk.open_in_place(path))?))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.change(from, || self.disk.rename(from, to))
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        self.change(path, || self.disk.remove_file(path))
    }

    fn create_dir_all(&self, path: &Path) -> io::Result<()> {
        self.change(path, || self.disk.create_dir_all(path))
    }

    fn remove_dir_all(&self, path: &Path) -> io::Result<()> {
        // It may rightly take long.
        self.check(path).and_then(|()| self.disk.remove_dir_all(path))
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        self.read(dir, || self.disk.list(dir))
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        match self.health(dir) {
            Some(health) => health.sync(dir, || self.disk.sync_dir(dir)),
            None => self.disk.sync_dir(dir),
        }
    }

    fn space(&self, dir: &Path) -> io::Result<Space> {
        self.read(dir, || self.disk.space(dir))
    }
}

#[derive(Debug)]
struct WatchedFile {
    file: Arc<dyn DiskFile>,
    path: PathBuf,
    health: Arc<Health>,
}

impl DiskFile for WatchedFile {
    fn size(&self) -> io::Result<u64> {
        self.file.size()
    }

    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        self.health.timed(|| self.file.read_at(buffer, position))
    }

    fn read_cached_at(&self, buffer: &mut [u8], position: u64) -> bool {
        self.file.read_cached_at(buffer, position)
    }

    fn prefetch(&self, range: Range<u64>) {
        self.file.prefetch(range);
    }

    fn append(&self, head: &[u8], body: &[u8]) -> io::Result<()> {
        self.health.change(|| self.file.append(head, body))
    }

    fn write_at(&self, bytes: &[u8], position: u64) -> io::Result<()> {
        self.health.change(|| self.file.write_at(bytes, position))
    }

    fn begin_writeback(&self) {
        self.health.timed(|| self.file.begin_writeback());
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.health.change(|| self.file.truncate(size))
    }

    fn sync(&self) -> io::Result<()> {
        self.health.sync(&self.path, || self.file.sync())
    }

    fn try_lock(&self) -> io::Result<bool> {
        self.file.try_lock()
    }

    fn send_to(&self, socket: BorrowedFd<'_>, range: Range<u64>) -> io::Result<usize> {
        self.health.timed(|| self.file.send_to(socket, range))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::MemoryDisk;

    #[test]
    fn a_call_that_stalls_is_seen_among_calls_that_do_not() {
        let health = Health::of(Path::new("/a"));
        let tick_beside_a_call = || {
            health.timed(|| ());
            health.tick()
        };
        health.timed(|| assert_eq!([(); 4].map(|()| tick_beside_a_call()), [0, 1, 2, 3]));
        assert_eq!([(); 3].map(|()| tick_beside_a_call()), [0; 3]);
    }

    #[test]
    fn a_failed_sync_ends_changes_in_its_own_directory_only() {
        let (outer, inner) = (Health::of(Path::new("/a")), Health::of(Path::new("/a/b")));
        let disk = WatchedDisk::new(Arc::new(MemoryDisk::default()), vec![outer.clone(), inner.clone()]);
        disk.create_dir_all(Path::new("/a/b")).unwrap();
        let [sound, failed] = ["/a/x", "/a/b/x"].map(|path| disk.open_or_create(Path::new(path)).unwrap());

        inner.sync(Path::new("/a/b"), || Err(io::Error::from_raw_os_error(libc::EMFILE))).unwrap_err();
        failed.append(b"one", &[]).and_then(|()| failed.sync()).unwrap();
        inner.sync(Path::new("/a/b/y"), || Err(io::Error::from_raw_os_error(libc::EIO))).unwrap_err();

        assert!(inner.failure().is_some_and(|reason| reason.contains("/a/b/y")) && outer.failure().is_none());
        assert!(failed.sync().is_err() && failed.append(b"two", &[]).is_err());
        assert!(disk.remove_file(Path::new("/a/b/x")).is_err());
        assert_eq!(failed.size().unwrap(), 3);
        sound.append(b"one", &[]).and_then(|()| sound.sync()).unwrap();
    }
}

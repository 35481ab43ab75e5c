//! A disk in memory that can lose power and fill up.
//!
//! After a power cut, each file keeps its synced bytes and any prefix of the rest, possibly garbled; each name that
//! changed since its directory was synced has its old meaning or its new one. Directories themselves are durable.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use bytes::Bytes;
use parking_lot::Mutex;

use crate::disk::{Disk, DiskFile, Space};

type Files = BTreeMap<PathBuf, Arc<MemoryFile>>;

#[derive(Debug, Default)]
pub struct MemoryDisk {
    names: Mutex<Names>,
    meter: Arc<Meter>,
}

#[derive(Debug, Default)]
struct Names {
    dirs: BTreeSet<PathBuf>,
    current: Files,
    durable: Files,
}

#[derive(Debug, Default)]
struct Meter {
    bytes_read: AtomicU64,
    is_full: AtomicBool,
}

#[derive(Debug)]
struct MemoryFile {
    meter: Arc<Meter>,
    /// The bytes, and how many of them are synced.
    contents: Mutex<(Vec<u8>, usize)>,
}

impl MemoryDisk {
    pub fn bytes_read(&self) -> u64 {
        self.meter.bytes_read.load(Ordering::SeqCst)
    }

    /// While full, an append writes a part of its bytes and fails.
    pub fn set_full(&self, is_full: bool) {
        self.meter.is_full.store(is_full, Ordering::SeqCst);
    }

    /// The size of all files under `dir`.
    pub fn bytes_under(&self, dir: &Path) -> u64 {
        under(&self.names.lock().current, dir).map(|(_, file)| file.contents.lock().0.len() as u64).sum()
    }

    /// How much of a file is sure to outlast a power cut.
    pub fn durable_bytes(&self, path: &Path) -> u64 {
        self.names.lock().durable.get(path).map_or(0, |file| file.contents.lock().1 as u64)
    }

    /// Changes a file's bytes behind tierlog's back.
    pub fn tamper(&self, path: &Path, edit: impl FnOnce(&mut Vec<u8>)) {
        let file = self.names.lock().current[path].clone();
        let (bytes, synced) = &mut *file.contents.lock();
        edit(bytes);
        *synced = bytes.len();
    }

    /// What would be found after a power cut now. Handles to this disk do not reach the result.
    pub fn after_power_cut(&self, rng: &mut fastrand::Rng) -> Self {
        let names = self.names.lock();
        let survivor = Self::default();
        let mut files = Files::new();
        for path in names.current.keys().chain(names.durable.keys()).collect::<BTreeSet<_>>() {
            let Some(file) = if rng.bool() { &names.current } else { &names.durable }.get(path) else { continue };
            let (mut bytes, synced) = file.contents.lock().clone();
            bytes.truncate(rng.usize(synced..=bytes.len()));
            // A zeroed run, as a page that was never written leaves.
            if bytes.len() > synced && rng.bool() {
                let start = rng.usize(synced..bytes.len());
                bytes[start..].iter_mut().take(64).for_each(|byte| *byte = 0);
            }
            files.insert(path.clone(), survivor.new_file(bytes));
        }
        *survivor.names.lock() = Names { dirs: names.dirs.clone(), current: files.clone(), durable: files };
        survivor
    }

    fn new_file(&self, bytes: Vec<u8>) -> Arc<MemoryFile> {
        let synced = bytes.len();
        Arc::new(MemoryFile { meter: self.meter.clone(), contents: Mutex::new((bytes, synced)) })
    }
}

fn under<'a>(files: &'a Files, dir: &'a Path) -> impl Iterator<Item = (&'a PathBuf, &'a Arc<MemoryFile>)> {
    files.range(dir.to_path_buf()..).take_while(move |(path, _)| path.starts_with(dir))
}

impl Disk for MemoryDisk {
    fn open(&self, path: &Path) -> io::Result<Arc<dyn DiskFile>> {
        Ok(self.names.lock().current.get(path).ok_or(io::ErrorKind::NotFound)?.clone())
    }

    fn open_or_create(&self, path: &Path) -> io::Result<Arc<dyn DiskFile>> {
        let mut names = self.names.lock();
        if !path.parent().is_some_and(|dir| names.dirs.contains(dir)) {
            return Err(io::ErrorKind::NotFound.into());
        }
        Ok(names.current.entry(path.into()).or_insert_with(|| self.new_file(Vec::new())).clone())
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut names = self.names.lock();
        if names.dirs.contains(from) {
            let moved = |path: PathBuf| path.strip_prefix(from).map_or(path.clone(), |rest| to.join(rest));
            let Names { dirs, current, durable } = &mut *names;
            *dirs = std::mem::take(dirs).into_iter().map(moved).collect();
            for files in [current, durable] {
                *files = std::mem::take(files).into_iter().map(|(path, file)| (moved(path), file)).collect();
            }
            return Ok(());
        }
        let file = names.current.remove(from).ok_or(io::ErrorKind::NotFound)?;
        names.current.insert(to.into(), file);
        Ok(())
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        self.names.lock().current.remove(path).map(drop).ok_or(io::ErrorKind::NotFound.into())
    }

    fn create_dir_all(&self, path: &Path) -> io::Result<()> {
        self.names.lock().dirs.extend(path.ancestors().map(PathBuf::from));
        Ok(())
    }

    fn remove_dir_all(&self, dir: &Path) -> io::Result<()> {
        let mut names = self.names.lock();
        names.dirs.retain(|path| !path.starts_with(dir));
        names.current.retain(|path, _| !path.starts_with(dir));
        names.durable.retain(|path, _| !path.starts_with(dir));
        Ok(())
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        let names = self.names.lock();
        names.dirs.get(dir).ok_or(io::ErrorKind::NotFound)?;
        let children = under(&names.current, dir)
            .map(|(path, _)| path)
            .chain(&names.dirs)
            .filter(|path| path.parent() == Some(dir));
        Ok(children.filter_map(|path| Some(path.file_name()?.to_str()?.to_owned())).collect())
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        let Names { current, durable, .. } = &mut *self.names.lock();
        let children = |files: &Files| -> Vec<_> {
            let children = under(files, dir).filter(|(path, _)| path.parent() == Some(dir));
            children.map(|(path, file)| (path.clone(), file.clone())).collect()
        };
        children(durable).iter().for_each(|(path, _)| drop(durable.remove(path)));
        durable.extend(children(current));
        Ok(())
    }

    fn space(&self, _: &Path) -> io::Result<Space> {
        let usable_bytes = if self.meter.is_full.load(Ordering::SeqCst) { 0 } else { u64::MAX };
        Ok(Space { total_bytes: u64::MAX, usable_bytes })
    }
}

impl DiskFile for MemoryFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.contents.lock().0.len() as u64)
    }

    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        let (bytes, _) = &*self.contents.lock();
        let start = position as usize;
        buffer.copy_from_slice(bytes.get(start..start + buffer.len()).ok_or(io::ErrorKind::UnexpectedEof)?);
        self.meter.bytes_read.fetch_add(buffer.len() as u64, Ordering::SeqCst);
        Ok(())
    }

    /// Odd positions count as uncached, so that both paths are taken.
    fn read_cached_at(&self, buffer: &mut [u8], position: u64) -> bool {
        position.is_multiple_of(2) && self.read_at(buffer, position).is_ok()
    }

    fn prefetch(&self, _: Range<u64>) {}

    fn append(&self, head: &[u8], body: &[u8]) -> io::Result<()> {
        let (bytes, _) = &mut *self.contents.lock();
        if self.meter.is_full.load(Ordering::SeqCst) {
            bytes.extend(&head[..head.len() / 2]);
            return Err(io::ErrorKind::StorageFull.into());
        }
        bytes.extend_from_slice(head);
        bytes.extend_from_slice(body);
        Ok(())
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        let (bytes, synced) = &mut *self.contents.lock();
        bytes.truncate(size as usize);
        *synced = bytes.len().min(*synced);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let (bytes, synced) = &mut *self.contents.lock();
        *synced = bytes.len();
        Ok(())
    }

    fn map(&self) -> io::Result<Bytes> {
        Ok(self.contents.lock().0.clone().into())
    }

    fn try_lock(&self) -> io::Result<bool> {
        Ok(true)
    }

    fn os_file(&self) -> Option<&std::fs::File> {
        None
    }
}

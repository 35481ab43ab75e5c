//! A disk in memory that can lose power and fill up.
//!
//! After a power cut, each file keeps its synced bytes and any prefix of the rest, possibly garbled, and each overwritten
//! sector is old or new; each name that changed since its directory was synced has its old meaning or its new one.
//! The latest renames of directories may be undone, unless their parent was synced or a directory made or removed since.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;

use crate::disk::{Disk, DiskFile, Space};

const SECTOR_BYTES: usize = 512;

type Files = BTreeMap<OsString, Arc<MemoryFile>>;
/// By text, which compares much faster than paths do.
type Dirs = BTreeMap<OsString, Dir>;

#[derive(Debug, Default)]
pub struct MemoryDisk {
    dirs: Mutex<Dirs>,
    unsynced_renames: Mutex<Vec<(PathBuf, PathBuf)>>,
    meter: Arc<Meter>,
}

#[derive(Debug, Default)]
struct Dir {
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
    /// The synced bytes of the sectors that have been overwritten since, by position.
    overwritten: Mutex<BTreeMap<usize, Vec<u8>>>,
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
        let dirs = self.dirs.lock();
        let files = dirs.iter().filter(|(path, _)| Path::new(path).starts_with(dir)).flat_map(|(_, dir)| &dir.current);
        files.map(|(_, file)| file.contents.lock().0.len() as u64).sum()
    }

    /// Changes a file's bytes behind tierlog's back.
    pub fn tamper(&self, path: &Path, edit: impl FnOnce(&mut Vec<u8>)) {
        let file = self.file(path).expect("a file");
        let (bytes, synced) = &mut *file.contents.lock();
        edit(bytes);
        file.overwritten.lock().clear();
        *synced = bytes.len();
    }

    /// What would be found after a power cut now. Handles to this disk do not reach the result.
    pub fn after_power_cut(&self, rng: &mut fastrand::Rng) -> Self {
        let survivor = Self::default();
        for (path, Dir { current, durable }) in &*self.dirs.lock() {
            let mut files = Files::new();
            for name in current.keys().chain(durable.keys()).collect::<BTreeSet<_>>() {
                let Some(file) = if rng.bool() { current } else { durable }.get(name) else { continue };
                let (mut bytes, synced) = file.contents.lock().clone();
                bytes.truncate(rng.usize(synced..=bytes.len()));
                // A zeroed run, as a page that was never written leaves.
                if bytes.len() > synced && rng.bool() {
                    let start = rng.usize(synced..bytes.len());
                    bytes[start..].iter_mut().take(64).for_each(|byte| *byte = 0);
                }
                for (&start, old) in file.overwritten.lock().iter().filter(|_| rng.bool()) {
                    bytes.iter_mut().take(synced).skip(start).zip(old).for_each(|(byte, old)| *byte = *old);
                }
                files.insert(name.clone(), survivor.new_file(bytes));
            }
            survivor.dirs.lock().insert(path.clone(), Dir { current: files.clone(), durable: files });
        }
        for (from, to) in self.unsynced_renames.lock().iter().rev().take_while(|_| rng.bool()) {
            survivor.rename(to, from).expect("a directory");
        }
        survivor.unsynced_renames.lock().clear();
        survivor
    }

    fn settle_renames_in(&self, parent: Option<&Path>) {
        self.unsynced_renames.lock().retain(|(_, to)| to.parent() != parent);
    }

    fn file(&self, path: &Path) -> io::Result<Arc<MemoryFile>> {
        let dirs = &mut self.dirs.lock();
        let (files, name) = beside(dirs, path)?;
        Ok(files.get(name).ok_or(io::ErrorKind::NotFound)?.clone())
    }

    fn new_file(&self, bytes: Vec<u8>) -> Arc<MemoryFile> {
        let synced = bytes.len();
        Arc::new(MemoryFile {
            meter: self.meter.clone(),
            contents: Mutex::new((bytes, synced)),
            overwritten: Mutex::default(),
        })
    }
}

fn key(dir: &Path) -> &OsStr {
    dir.components().as_path().as_os_str()
}

/// The files of the directory that `path` is in, and its name there.
fn beside<'a>(dirs: &'a mut Dirs, path: &'a Path) -> io::Result<(&'a mut Files, &'a OsStr)> {
    let dir = path.parent().and_then(|dir| dirs.get_mut(dir.as_os_str()));
    Ok(dir.map(|dir| &mut dir.current).zip(path.file_name()).ok_or(io::ErrorKind::NotFound)?)
}

impl Disk for MemoryDisk {
    fn open(&self, path: &Path) -> io::Result<Arc<dyn DiskFile>> {
        Ok(self.file(path)?)
    }

    fn open_or_create(&self, path: &Path) -> io::Result<Arc<dyn DiskFile>> {
        let dirs = &mut self.dirs.lock();
        let (files, name) = beside(dirs, path)?;
        Ok(files.entry(name.into()).or_insert_with(|| self.new_file(Vec::new())).clone())
    }

    fn open_in_place(&self, path: &Path) -> io::Result<Arc<dyn DiskFile>> {
        self.open(path)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let dirs = &mut *self.dirs.lock();
        if dirs.contains_key(key(from)) {
            let moved = |path: OsString| match Path::new(&path).strip_prefix(from) {
                Ok(rest) => key(&to.join(rest)).into(),
                Err(_) => path,
            };
            *dirs = std::mem::take(dirs).into_iter().map(|(path, dir)| (moved(path), dir)).collect();
            self.unsynced_renames.lock().push((from.into(), to.into()));
            return Ok(());
        }
        let file = beside(dirs, from).map(|(files, name)| files.remove(name))?.ok_or(io::ErrorKind::NotFound)?;
        beside(dirs, to).map(|(files, name)| drop(files.insert(name.into(), file)))
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        let removed = beside(&mut self.dirs.lock(), path).map(|(files, name)| files.remove(name))?;
        removed.map(drop).ok_or(io::ErrorKind::NotFound.into())
    }

    fn create_dir_all(&self, path: &Path) -> io::Result<()> {
        self.settle_renames_in(path.parent());
        path.ancestors().for_each(|dir| _ = self.dirs.lock().entry(key(dir).into()).or_default());
        Ok(())
    }

    fn remove_dir_all(&self, dir: &Path) -> io::Result<()> {
        self.settle_renames_in(dir.parent());
        self.dirs.lock().retain(|path, _| !Path::new(path).starts_with(dir));
        Ok(())
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        let dirs = self.dirs.lock();
        let files = dirs.get(key(dir)).ok_or(io::ErrorKind::NotFound)?.current.keys().map(OsString::as_os_str);
        let children = dirs.keys().map(Path::new).filter(|path| path.parent() == Some(dir)).filter_map(Path::file_name);
        Ok(files.chain(children).map(|name| name.to_string_lossy().into()).collect())
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        self.settle_renames_in(Some(dir));
        if let Some(Dir { current, durable }) = self.dirs.lock().get_mut(key(dir)) {
            durable.clone_from(current);
        }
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

    fn write_at(&self, new: &[u8], position: u64) -> io::Result<()> {
        let ((bytes, synced), start) = (&mut *self.contents.lock(), position as usize);
        let end = start + new.len();
        if end > bytes.len() && self.meter.is_full.load(Ordering::SeqCst) {
            return Err(io::ErrorKind::StorageFull.into());
        }
        for sector in (start - start % SECTOR_BYTES..end.min(*synced)).step_by(SECTOR_BYTES) {
            let old = || bytes[sector..(sector + SECTOR_BYTES).min(*synced)].to_vec();
            self.overwritten.lock().entry(sector).or_insert_with(old);
        }
        bytes.resize(bytes.len().max(end), 0);
        bytes[start..end].copy_from_slice(new);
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
        self.overwritten.lock().clear();
        Ok(())
    }

    fn try_lock(&self) -> io::Result<bool> {
        Ok(true)
    }
}

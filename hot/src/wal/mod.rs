//! The write-ahead log of a data directory, so that one sync covers all its partitions.
//!
//! Batches go to their segments first. A [commit](Wal::commit) then copies the segments' unsynced bytes into one frame,
//! and syncs that. After a power cut, [`Wal::replay`] puts those bytes back where they were.
//!
//! Two files take turns, and are overwritten in place, so that a sync has no metadata to write. When one is full or old,
//! the other takes over, and a [`Trim`] syncs the segments that the first names and empties it.
//!
//! An entry names a segment by its path, and holds for as long as that file only grows or is removed. So before a
//! partition's directory is cut, renamed or removed, it needs a [`Release`].
//!
//! A `Wal` is meant to sit behind a lock, and all of it blocks.

mod file;
mod frame;
mod replay;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use file::WalFile;
pub use file::{FILE_NAMES, HEADING_LEN};
pub use frame::{Entry, Frame};
use replay::Replayed;
pub use replay::read_entries;

use crate::disk::Disk;
use crate::{AtPath, LogError, Unsynced, segment};

/// Bounds the time of a replay where little is written.
const MAX_AGE_MS: i64 = 60_000;
/// From this size on, a sync of the segment costs less than writing its bytes twice.
pub(crate) const BULK_BYTES: u64 = 128 << 10;
/// Of a frame, apart from its last entry.
const FRAME_BYTES: u64 = 4 << 20;

/// The base offsets of segments, by their partition's directory.
type Segments = BTreeMap<Arc<Path>, BTreeSet<i64>>;

#[derive(Debug)]
pub struct Wal {
    disk: Arc<dyn Disk>,
    dir: Arc<Path>,
    /// Of each file.
    capacity: u64,
    /// The next that a file is given. Files are replayed in this order.
    generation: u64,
    current: Option<Generation>,
    /// Its segments are being synced.
    previous: Option<Generation>,
    spare: Option<WalFile>,
    is_trimming: bool,
    /// Until that is durable in its segments.
    replayed: Option<Replayed>,
}

#[derive(Debug)]
struct Generation {
    file: WalFile,
    segments: Segments,
    began_ms: i64,
}

/// Syncs the segments that a file names, and empties it. It runs without the lock.
#[derive(Debug)]
pub struct Trim {
    disk: Arc<dyn Disk>,
    file: WalFile,
    segments: Segments,
    generation: u64,
}

impl Trim {
    pub fn run(&mut self) -> Result<(), LogError> {
        sync_segments(&*self.disk, &self.segments)?;
        self.file.reset(self.generation)
    }
}

/// Syncs the segments of one partition, so that its entries can be voided. It runs without the lock.
#[derive(Debug)]
pub struct Release {
    disk: Arc<dyn Disk>,
    dir: Arc<Path>,
    base_offsets: BTreeSet<i64>,
}

impl Release {
    pub fn run(&self) -> Result<(), LogError> {
        sync_segments(&*self.disk, &[(self.dir.clone(), self.base_offsets.clone())].into())
    }
}

impl Wal {
    /// Call it before any log in the data directory is read. It changes no file but a segment that has lost bytes.
    pub fn replay(disk: Arc<dyn Disk>, dir: &Path) -> Result<Self, LogError> {
        let replayed = replay::replay(&*disk, dir)?;
        let generation = replayed.files.iter().map(|(file, _)| file.generation() + 1).max().unwrap_or(0);
        let (current, previous, spare, replayed) = (None, None, None, Some(replayed));
        Ok(Self {
            disk,
            dir: dir.into(),
            capacity: 0,
            generation,
            current,
            previous,
            spare,
            is_trimming: false,
            replayed,
        })
    }

    /// It takes nothing until this has succeeded. Both files together grow to `bytes`.
    pub fn start(&mut self, bytes: u64) -> Result<(), LogError> {
        self.settle().map(|()| self.capacity = bytes / 2)
    }

    fn settle(&mut self) -> Result<(), LogError> {
        let Some(Replayed { files, segments }) = &mut self.replayed else { return Ok(()) };
        sync_segments(&*self.disk, segments)?;
        // A killed process may have emptied one in the page cache alone.
        files.iter().try_for_each(|(file, _)| file.sync())?;
        // The older first, since the newer may hold what voids its entries.
        for (file, _) in files.iter_mut().filter(|(_, has_frames)| *has_frames) {
            self.generation += 1;
            file.reset(self.generation - 1)?;
        }
        self.replayed = None;
        Ok(())
    }

    /// Whether a frame should take these bytes, as opposed to a sync of their segment.
    pub fn takes(&self, unsynced: &Unsynced) -> bool {
        !unsynced.is_bulk() && unsynced.len() < self.capacity / 4 && unsynced.dir.parent() == Some(&self.dir)
    }

    pub fn is_full(&self, frame: &Frame) -> bool {
        frame.len() >= FRAME_BYTES.min(self.capacity / 4)
    }

    /// Makes the frame's bytes durable, or returns false if there is no room before the next trim.
    pub fn commit(&mut self, frame: &mut Frame, now_ms: i64) -> Result<bool, LogError> {
        let capacity = self.capacity;
        let has_room = |it: &Generation| it.file.end() + frame.len() <= capacity;
        let is_spent = |it: &Generation| !has_room(it) || now_ms.saturating_sub(it.began_ms) >= MAX_AGE_MS;
        if self.previous.is_none() && self.current.as_ref().is_none_or(is_spent) {
            let next = Generation { file: self.take_spare()?, segments: Segments::new(), began_ms: now_ms };
            self.previous = self.current.replace(next);
        }
        let Some(current) = self.current.as_mut().filter(|it| has_room(it)) else { return Ok(false) };
        // First, since a write that fails may have stored the frame all the same.
        for (dir, base_offset) in frame.segments() {
            match current.segments.get_mut(dir) {
                Some(known) => _ = known.insert(*base_offset),
                None => _ = current.segments.insert(dir.clone(), [*base_offset].into()),
            }
        }
        current.file.append(frame, capacity).map(|()| true)
    }

    fn take_spare(&mut self) -> Result<WalFile, LogError> {
        if let Some(spare) = self.spare.take() {
            return Ok(spare);
        }
        let is_taken = |name: &&str| self.current.as_ref().is_some_and(|it| it.file.path().ends_with(name));
        let name = if is_taken(&FILE_NAMES[0]) { FILE_NAMES[1] } else { FILE_NAMES[0] };
        self.generation += 1;
        WalFile::create(&*self.disk, &self.dir.join(name), self.generation - 1)
    }

    /// `Some` if one is due and none is under way. It must be [finished](Self::finish_trim), whatever its outcome.
    pub fn plan_trim(&mut self) -> Option<Trim> {
        let Generation { file, segments, .. } = self.previous.as_ref().filter(|_| !self.is_trimming)?;
        (self.is_trimming, self.generation) = (true, self.generation + 1);
        let (disk, generation) = (self.disk.clone(), self.generation - 1);
        Some(Trim { disk, file: file.clone(), segments: segments.clone(), generation })
    }

    pub fn finish_trim(&mut self, trim: Trim, has_succeeded: bool) {
        self.is_trimming = false;
        if has_succeeded {
            (self.previous, self.spare) = (None, Some(trim.file));
        }
    }

    /// `None` unless a partition's directory has entries. It must get no more before the release is finished.
    pub fn plan_release(&mut self, dir: &Path) -> Result<Option<Release>, LogError> {
        self.settle()?;
        let generations = [&self.previous, &self.current].into_iter().flatten();
        let base_offsets = BTreeSet::from_iter(generations.flat_map(|it| it.segments.get(dir)).flatten().copied());
        Ok((!base_offsets.is_empty()).then(|| Release { disk: self.disk.clone(), dir: dir.into(), base_offsets }))
    }

    /// Voids the entries, after the release has been run.
    pub fn finish_release(&mut self, Release { dir, .. }: &Release) -> Result<(), LogError> {
        // It may exceed the capacity, by a few bytes for each partition.
        match self.current.as_mut().map(|it| it.file.append(&mut Frame::voiding(dir), self.capacity)) {
            Some(Ok(())) => {}
            Some(Err(error)) if self.is_trimming => return Err(error),
            // That needs no room on the disk.
            _ => return self.drain(),
        }
        [&mut self.previous, &mut self.current].into_iter().flatten().for_each(|it| _ = it.segments.remove(dir));
        Ok(())
    }

    /// Leaves the next start nothing to replay, unless a trim is under way.
    pub fn drain(&mut self) -> Result<(), LogError> {
        for _ in 0..2 {
            if self.previous.is_none() {
                self.previous = self.current.take();
            }
            let Some(mut trim) = self.plan_trim() else { break };
            let outcome = trim.run();
            self.finish_trim(trim, outcome.is_ok());
            outcome?;
        }
        Ok(())
    }
}

/// A segment that has been evicted needs none.
fn sync_segments(disk: &dyn Disk, segments: &Segments) -> Result<(), LogError> {
    // Writing them all out first lets their syncs share the file system's commits.
    for is_final in [false, true] {
        for (dir, base_offsets) in segments {
            for path in base_offsets.iter().map(|&base_offset| segment::file_path(dir, base_offset, segment::LOG)) {
                match disk.open(&path).at(&path) {
                    Ok(file) if is_final => file.sync().at(&path)?,
                    Ok(file) => file.begin_writeback(),
                    Err(error) if error.is_not_found() => {}
                    Err(error) => return Err(error),
                }
            }
        }
    }
    Ok(())
}

//! Syncs and checkpoints: planned under the log's lock, run without it, and reported back.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::{Log, LogState};
use crate::disk::{Disk, DiskFile};
use crate::segment::Indexes;
use crate::wal::BULK_BYTES;
use crate::{Aborted, AtPath, Extent, LogError, Segment};

/// The end of the active segment, for the write-ahead log to make durable.
#[derive(Debug)]
pub struct Unsynced {
    pub(crate) dir: Arc<Path>,
    pub(crate) segment: Arc<Segment>,
    pub(crate) range: Range<u64>,
    end_offset: i64,
}

impl Unsynced {
    pub fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    pub fn is_bulk(&self) -> bool {
        self.len() >= BULK_BYTES
    }
}

/// Makes everything appended so far durable in its segments. One job covers any number of appends.
#[derive(Debug)]
pub struct SyncJob {
    disk: Arc<dyn Disk>,
    segments: Vec<Arc<Segment>>,
    /// Set when a segment has been created since the last sync.
    dir: Option<Arc<Path>>,
    active: Extent,
}

impl SyncJob {
    /// Opens the files first, which may fail without harm. After an error of the sync itself, the inner one, the log must
    /// not be used again: a later sync can succeed although data was lost.
    pub fn run(&self) -> Result<Result<(), LogError>, LogError> {
        let files = self.segments.iter().map(|segment| segment.file()).collect::<Result<Vec<_>, _>>()?;
        Ok(self.sync(&files))
    }

    fn sync(&self, files: &[Arc<dyn DiskFile>]) -> Result<(), LogError> {
        for (segment, file) in self.segments.iter().zip(files) {
            file.sync().at(segment.path())?;
        }
        self.dir.as_ref().map_or(Ok(()), |dir| self.disk.sync_dir(dir).at(dir))
    }
}

/// Writes the indexes and summaries of the closed segments and of the active one.
#[derive(Debug)]
pub struct Checkpoint {
    disk: Arc<dyn Disk>,
    dir: Arc<Path>,
    /// The active segment comes last. Its summary carries the log's state once the others are evicted.
    parts: Vec<Part>,
}

#[derive(Debug)]
struct Part {
    segment: Arc<Segment>,
    extent: Extent,
    indexes: Indexes<Vec<u8>>,
    state: LogState,
    aborts: Vec<Aborted>,
}

impl Checkpoint {
    /// Must follow a successful [`SyncJob`] planned at the same time or later. May be planned again after an error.
    pub fn run(&self) -> Result<(), LogError> {
        for part in &self.parts {
            part.segment.write_summary(part.extent, &part.indexes, part.state.clone(), &part.aborts)?;
        }
        self.disk.sync_dir(&self.dir).at(&self.dir)
    }
}

impl Log {
    pub fn needs_sync(&self) -> bool {
        self.synced_offset < self.end_offset() || self.durable_base_offset < self.active.base_offset()
    }

    pub fn plan_sync(&self) -> SyncJob {
        let is_unsynced = |extent: Extent| extent.bytes > 0 && extent.end_offset > self.flushed_offset;
        let unsealed = self.closed.iter().map(|(segment, _)| segment).chain([&self.active]);
        let segments = unsealed.filter(|segment| is_unsynced(segment.extent())).cloned().collect();
        let active = self.active.extent();
        let dir = (self.durable_base_offset < active.base_offset).then(|| self.dir.clone());
        SyncJob { disk: self.disk.clone(), segments, dir, active }
    }

    pub fn finish_sync(&mut self, job: &SyncJob) {
        self.flushed_offset = job.active.end_offset;
        self.note_synced((job.active.base_offset, job.active.bytes), job.active.end_offset);
    }

    /// `None` after a roll, until a [`SyncJob`] has made the new segment's name durable.
    pub fn unsynced(&self) -> Option<Unsynced> {
        let Extent { base_offset, bytes, end_offset, .. } = self.active.extent();
        let (dir, segment, range) = (self.dir.clone(), self.active.clone(), self.synced_bytes..bytes);
        (self.durable_base_offset == base_offset).then_some(Unsynced { dir, segment, range, end_offset })
    }

    /// The write-ahead log has committed these bytes.
    pub fn finish_commit(&mut self, unsynced: &Unsynced) {
        self.note_synced((unsynced.segment.base_offset(), unsynced.range.end), unsynced.end_offset);
    }

    /// A sync and a commit can overtake each other.
    fn note_synced(&mut self, position: (i64, u64), end_offset: i64) {
        (self.durable_base_offset, self.synced_bytes) = position.max((self.durable_base_offset, self.synced_bytes));
        self.synced_offset = self.synced_offset.max(end_offset);
    }

    /// Whether a closed segment waits for a checkpoint to seal it.
    pub fn needs_sealing(&self) -> bool {
        !self.closed.is_empty()
    }

    /// Whether recovery would have anything to scan.
    pub fn needs_checkpoint(&self) -> bool {
        self.checkpointed_offset < self.end_offset() || self.checkpointed_base_offset < self.active.base_offset()
    }

    pub fn plan_checkpoint(&self) -> Checkpoint {
        let part = |segment: &Arc<Segment>, state: &LogState| {
            let (extent, indexes) = segment.snapshot();
            let position = |offset| self.aborts.partition_point(|abort| abort.marker_offset < offset);
            let aborts = self.aborts[position(extent.base_offset)..position(extent.end_offset)].to_vec();
            Part { segment: segment.clone(), extent, indexes, state: state.clone(), aborts }
        };
        let closed = self.closed.iter().map(|(segment, state)| part(segment, state));
        let parts = closed.chain([part(&self.active, &self.state)]).collect();
        Checkpoint { disk: self.disk.clone(), dir: self.dir.clone(), parts }
    }

    pub fn finish_checkpoint(&mut self, checkpoint: &Checkpoint) {
        let Some((active, closed)) = checkpoint.parts.split_last() else { return };
        for (segment, _) in self.closed.drain(..closed.len()) {
            segment.seal();
            self.sealed.push_back(segment);
        }
        self.checkpointed_offset = active.extent.end_offset;
        self.checkpointed_base_offset = active.extent.base_offset;
    }
}

//! A partition's segments on local disk.
//!
//! A `Log` is meant to sit behind a lock, so none of its methods waits for a sync or a read. Slow work is handed out:
//! a [`SyncJob`] and a [`Checkpoint`] are run without the lock, one at a time, and then reported back; reads go to a
//! [`Segment`]; [`Append`] releases the lock for its writes.

mod append;
mod copy;
mod flush;
mod past;
mod recovery;
#[cfg(test)]
mod replica_tests;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod transaction_tests;

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;

pub use append::Append;
pub use copy::Copied;
pub use flush::{Checkpoint, SyncJob, Unsynced};
pub use past::{Past, Truncation};
use serde::{Deserialize, Serialize};

use crate::batch::{Accepted, Header, Marker};
use crate::disk::Disk;
use crate::{Aborted, AtPath, Epochs, Extent, LogError, Producers, Segment, SequenceError};

/// How many sealed segments of one log may be open for reading.
const MAX_OPEN_SEALED: usize = 8;
/// With this many closed segments waiting for their sync, writers should wait too.
const MAX_UNSEALED: usize = 16;

#[derive(Debug, Clone, Copy)]
pub struct LogConfig {
    /// At most `i32::MAX`, the largest position that an index can hold.
    pub segment_bytes: u64,
    pub segment_ms: i64,
    pub index_interval_bytes: u32,
}

/// What must be known at an offset to carry on from it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogState {
    pub producers: Producers,
    pub epochs: Epochs,
}

impl LogState {
    /// Moves on past `batch`. Returns the transaction that it aborts, if that has data here.
    pub fn record(&mut self, batch: &Header, marker: Option<&Marker>, now_ms: i64) -> Option<Aborted> {
        self.epochs.begin(batch.leader_epoch, batch.base_offset);
        self.producers.record(batch, marker, now_ms)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Appended {
    pub base_offset: i64,
    pub end_offset: i64,
    pub max_timestamp: i64,
    /// The batch was a retry, and these are the offsets of the original.
    pub is_duplicate: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum AppendError {
    #[error(transparent)]
    Sequence(#[from] SequenceError),
    #[error("the record batch is {size} bytes, above the topic's segment.bytes of {limit}")]
    LargerThanSegment { size: usize, limit: u64 },
    #[error(transparent)]
    Storage(#[from] LogError),
}

#[derive(Debug)]
pub struct Log {
    disk: Arc<dyn Disk>,
    dir: Arc<Path>,
    /// Oldest first and without gaps: `sealed`, then `closed`, then `active`.
    sealed: VecDeque<Arc<Segment>>,
    closed: VecDeque<(Arc<Segment>, LogState)>,
    active: Arc<Segment>,
    state: LogState,
    /// Those whose markers are on this disk, in the markers' order.
    aborts: Vec<Aborted>,
    /// The first and the marker's offset of transactions whose markers consumers may not see yet.
    ending: VecDeque<(i64, i64)>,
    leader_epoch: i32,
    bytes: u64,
    synced_offset: i64,
    /// Where that is in the segment at `durable_base_offset`.
    synced_bytes: u64,
    /// How far the segments are synced themselves, without the write-ahead log.
    flushed_offset: i64,
    /// The base offset of the newest segment whose file name is durable.
    durable_base_offset: i64,
    /// The end offset in the newest summary, and that summary's segment.
    checkpointed_offset: i64,
    checkpointed_base_offset: i64,
    /// A failed append left bytes at the end of the active file that could not be cut yet.
    has_partial_write: bool,
    recently_read: VecDeque<Arc<Segment>>,
}

impl Log {
    /// Creates an empty log in an existing directory, durably.
    pub fn create(disk: Arc<dyn Disk>, dir: &Path) -> Result<Self, LogError> {
        let active = Segment::create(disk.clone(), dir, 0)?;
        disk.sync_dir(dir).at(dir)?;
        Ok(Self::assemble(disk, dir, VecDeque::new(), Arc::new(active), LogState::default()))
    }

    /// Like [`create`](Self::create), for a log whose records below `offset` are elsewhere.
    pub fn create_at(disk: Arc<dyn Disk>, dir: &Path, offset: i64, state: LogState) -> Result<Self, LogError> {
        let active = Segment::create(disk.clone(), dir, offset)?;
        disk.sync_dir(dir).at(dir)?;
        let log = Self::assemble(disk, dir, VecDeque::new(), Arc::new(active), state);
        log.plan_checkpoint().run().map(|()| log)
    }

    fn assemble(
        disk: Arc<dyn Disk>,
        dir: &Path,
        sealed: VecDeque<Arc<Segment>>,
        active: Arc<Segment>,
        state: LogState,
    ) -> Self {
        let extent = active.extent();
        Self {
            bytes: sealed.iter().map(|segment| segment.extent().bytes).sum::<u64>() + extent.bytes,
            synced_offset: extent.end_offset,
            synced_bytes: extent.bytes,
            flushed_offset: extent.end_offset,
            durable_base_offset: extent.base_offset,
            checkpointed_offset: extent.end_offset,
            checkpointed_base_offset: extent.base_offset,
            disk,
            dir: dir.into(),
            sealed,
            closed: VecDeque::new(),
            active,
            state,
            aborts: Vec::new(),
            ending: VecDeque::new(),
            leader_epoch: 0,
            has_partial_write: false,
            recently_read: VecDeque::new(),
        }
    }

    /// Stamps later appends with `epoch`.
    pub fn lead(&mut self, epoch: i32) {
        self.leader_epoch = epoch;
        self.state.epochs.begin(epoch, self.end_offset());
    }

    fn note_batch(&mut self, header: &Header, marker: Option<&Marker>, config: &LogConfig, now_ms: i64) {
        self.active.note_batch(header, config.index_interval_bytes, now_ms);
        let ended = marker.and_then(|marker| self.state.producers.get(marker.producer_id)?.transaction_start);
        self.ending.extend(ended.map(|first_offset| (first_offset, header.base_offset)));
        self.aborts.extend(self.state.record(header, marker, now_ms));
        self.bytes += header.len as u64;
    }

    /// Keeps a new producer's later batches from overtaking this one, should it have to be sent again.
    pub fn expect(&mut self, batch: &Accepted, now_ms: i64) {
        self.state.producers.meet(&batch.header, now_ms);
    }

    pub fn dir(&self) -> &Arc<Path> {
        &self.dir
    }

    /// Carries on in `dir`, which must hold a copy of every file. No sync or checkpoint may be under way.
    pub fn repoint(&mut self, dir: &Path) {
        self.dir = dir.into();
        self.recently_read.clear();
        let closed = self.closed.iter_mut().map(|(segment, _)| segment);
        for segment in self.sealed.iter_mut().chain(closed).chain([&mut self.active]) {
            *segment = Arc::new(segment.in_dir(dir));
        }
    }

    /// The first offset on this disk.
    pub fn start_offset(&self) -> i64 {
        self.segments().next().unwrap_or(&self.active).base_offset()
    }

    pub fn end_offset(&self) -> i64 {
        self.active.extent().end_offset
    }

    /// Everything below this offset survives a power cut.
    pub fn synced_offset(&self) -> i64 {
        self.synced_offset
    }

    /// Where the sealed segments end.
    pub fn sealed_offset(&self) -> i64 {
        self.closed.front().map_or(&self.active, |(segment, _)| segment).base_offset()
    }

    /// The offset below which every transaction has a marker below `high_watermark`.
    pub fn stable_offset(&mut self, high_watermark: i64) -> i64 {
        while self.ending.pop_front_if(|(_, marker_offset)| *marker_offset < high_watermark).is_some() {}
        let firsts = self.ending.iter().map(|&(first_offset, _)| first_offset);
        firsts.chain(self.state.producers.first_open_offset()).fold(high_watermark, i64::min)
    }

    pub fn producers(&self) -> &Producers {
        &self.state.producers
    }

    /// The transactions whose abort markers are on this disk, in the markers' order.
    pub fn aborts(&self) -> &[Aborted] {
        &self.aborts
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn epochs(&self) -> &Epochs {
        &self.state.epochs
    }

    pub fn active(&self) -> &Segment {
        &self.active
    }

    /// Oldest first, the active one last.
    pub fn segments(&self) -> impl DoubleEndedIterator<Item = &Arc<Segment>> {
        self.sealed.iter().chain(self.closed.iter().map(|(segment, _)| segment)).chain([&self.active])
    }

    /// The sealed segments that end after `offset`, oldest first.
    pub fn sealed_from(&self, offset: i64) -> impl Iterator<Item = &Arc<Segment>> {
        self.sealed.range(self.sealed.partition_point(|segment| segment.extent().end_offset <= offset)..)
    }

    /// The segment that holds `offset`, for reading; the active one for the end offset and beyond.
    pub fn segment_at(&mut self, offset: i64) -> Option<Arc<Segment>> {
        if offset >= self.sealed_offset() {
            return self.segments().rev().find(|segment| segment.base_offset() <= offset).cloned();
        }
        let index = self.sealed.partition_point(|segment| segment.base_offset() <= offset).checked_sub(1)?;
        let segment = self.sealed[index].clone();
        self.recently_read.retain(|other| !Arc::ptr_eq(other, &segment));
        if self.recently_read.len() == MAX_OPEN_SEALED {
            self.recently_read.pop_front()?.release();
        }
        self.recently_read.push_back(segment.clone());
        Some(segment)
    }

    /// Closes files that are not needed for a sync. Readers open them again.
    pub fn release_files(&mut self) {
        self.recently_read.drain(..).for_each(|segment| segment.release());
        if self.checkpointed_offset == self.end_offset() {
            self.active.release();
        }
    }

    /// Gives up the sealed segments that end at or below `offset`. The caller removes their files, in order.
    pub fn take_segments_below(&mut self, offset: i64) -> Vec<Arc<Segment>> {
        let count = self.sealed.partition_point(|segment| segment.extent().end_offset <= offset);
        let taken: Vec<_> = self.sealed.drain(..count).collect();
        self.bytes -= taken.iter().map(|segment| segment.extent().bytes).sum::<u64>();
        self.recently_read.retain(|segment| segment.extent().end_offset > offset);
        let start_offset = self.start_offset();
        self.aborts.drain(..self.aborts.partition_point(|abort| abort.marker_offset < start_offset));
        taken
    }

    pub fn forget_epochs_before(&mut self, offset: i64) {
        self.state.epochs.forget_before(offset);
    }

    pub fn forget_producers_idle_since(&mut self, cutoff_ms: i64) {
        self.state.producers.forget_idle_since(cutoff_ms);
    }

    /// Whether rolls are outrunning the disk.
    pub fn is_backlogged(&self) -> bool {
        self.closed.len() >= MAX_UNSEALED
    }
}

/// Whether the segment can take `bytes` more, which end at `end_offset`.
fn has_room(segment: &Extent, bytes: u64, end_offset: i64, config: &LogConfig, now_ms: i64) -> bool {
    let overflows_index = end_offset - segment.base_offset > i32::MAX.into();
    let is_old = segment.bytes > 0 && now_ms.saturating_sub(segment.first_append_ms) >= config.segment_ms;
    segment.bytes + bytes <= config.segment_bytes && !overflows_index && !is_old
}

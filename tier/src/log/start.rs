//! Where a log starts, and deletion that can be undone.
//!
//! ```text
//! retained ........ start ........ end
//! |-- recoverable --|--- served ---|
//! ```
//!
//! Deleting moves only the start. The records behind it are replicated, uploaded and evicted like any others, so they
//! outlast what those outlast. Purging moves the retained offset, for good. Undeleting puts the start back there.
//! The retained offset never falls, and the start falls only when the count of undeletes rises.

use std::sync::atomic::{AtomicI64, Ordering::SeqCst};

use parking_lot::Mutex;

use super::TieredLog;
use crate::TierError;
use crate::manifest::{Cut, Deletions, Manifest};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct Bounds {
    pub retained_offset: i64,
    pub deletions: Deletions,
}

/// The bounds, with both offsets readable without a lock.
#[derive(Debug, Default)]
pub(super) struct LogStart {
    bounds: Mutex<Bounds>,
    start_offset: AtomicI64,
    retained_offset: AtomicI64,
}

impl LogStart {
    pub fn new(bounds: &Bounds) -> Self {
        let start = Self::default();
        start.merge(bounds.retained_offset, &bounds.deletions);
        start
    }

    pub fn bounds(&self) -> Bounds {
        self.bounds.lock().clone()
    }

    pub fn follow(&self, manifest: &Manifest) {
        self.merge(manifest.start_offset, &manifest.deletions);
    }

    pub fn merge(&self, retained_offset: i64, deletions: &Deletions) {
        let mut bounds = self.bounds.lock();
        bounds.retained_offset = bounds.retained_offset.max(retained_offset);
        let retained_offset = bounds.retained_offset;
        bounds.deletions.merge(deletions);
        bounds.deletions.forget_below(retained_offset);
        // In this order, no reader sees the start below the retained offset.
        self.start_offset.store(retained_offset.max(bounds.deletions.end_offset()), SeqCst);
        self.retained_offset.store(retained_offset, SeqCst);
    }
}

impl TieredLog {
    /// The first offset that is served.
    pub fn start_offset(&self) -> i64 {
        self.start.start_offset.load(SeqCst)
    }

    /// The first offset that is kept, and that an undelete would make the start.
    pub fn retained_offset(&self) -> i64 {
        self.start.retained_offset.load(SeqCst)
    }

    /// Deletes the records below `offset`, which must not be past the end, and keeps them recoverable. Blocks.
    pub fn delete_below(&self, offset: i64) -> Result<(), TierError> {
        self.cut(offset, 0)
    }

    /// Deletes the records below `offset` for good. Their space is reclaimed later. Blocks.
    pub fn purge_below(&self, offset: i64) -> Result<(), TierError> {
        self.cut(offset, offset)
    }

    fn cut(&self, end_offset: i64, retained_offset: i64) -> Result<(), TierError> {
        // A power cut must not leave the end below the start.
        let is_synced = || end_offset <= self.hot().synced_offset();
        if !is_synced() {
            self.flush(false, || ())?;
        }
        if !is_synced() {
            return Err(TierError::Refused(format!("offset {end_offset} is past the end of the partition")));
        }
        let mut saved = self.files.lock();
        if end_offset > self.start_offset() || retained_offset > self.retained_offset() {
            let (mut next, is_unsettled) = (self.start.bounds(), saved.is_unsettled);
            next.retained_offset = next.retained_offset.max(retained_offset);
            next.deletions.add(Cut { end_offset, at_ms: self.tier.clock.latest_ms() });
            self.save(&mut saved, next.clone(), is_unsettled)?;
            self.start.merge(next.retained_offset, &next.deletions);
            self.hot().forget_epochs_before(next.retained_offset);
        }
        Ok(())
    }

    /// Serves the recoverable records again, if `undeletes` is more than this log has seen. Nothing is stored: the
    /// caller keeps the count, and repeats this whenever the log is opened.
    pub fn undelete(&self, undeletes: u32) {
        self.start.merge(0, &Deletions { undeletes, cuts: Vec::new() });
    }

    /// How many undeletes this log has seen.
    pub fn undeletes(&self) -> u32 {
        self.start.bounds.lock().deletions.undeletes
    }

    /// Where the records end that have been recoverable for `window_ms`, if there are any.
    pub fn purge_offset(&self, window_ms: i64) -> Option<i64> {
        let retained_offset = self.retained_offset();
        if self.start_offset() <= retained_offset {
            return None;
        }
        let (clock, mut bounds) = (&self.tier.clock, self.start.bounds.lock());
        // A clock that was ahead must not keep them until the time that it showed.
        let latest_ms = clock.latest_ms();
        bounds.deletions.cuts.iter_mut().for_each(|cut| cut.at_ms = cut.at_ms.min(latest_ms));
        let cutoff_ms = self.tier.cutoff_ms(window_ms);
        Some(bounds.deletions.made_by(cutoff_ms, retained_offset)).filter(|&offset| offset > retained_offset)
    }

    /// When the oldest of the recoverable records were deleted.
    pub(super) fn first_deletion_ms(&self) -> Option<i64> {
        let bounds = self.start.bounds.lock();
        bounds.deletions.cuts.iter().find(|cut| cut.end_offset > bounds.retained_offset).map(|cut| cut.at_ms)
    }

    /// Whether the manifest has yet to learn of a deletion, a purge or an undelete.
    pub(super) fn start_has_moved(&self, manifest: &Manifest) -> bool {
        self.retained_offset() > manifest.start_offset
            || self.start_offset().min(manifest.end_offset) > manifest.served_offset()
            || (self.undeletes() > manifest.deletions.undeletes && manifest.end_offset > 0)
    }
}

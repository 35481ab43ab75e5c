//! One partition across disk and bucket.
//!
//! ```text
//! start ........ local start ........ tiered end ........ synced .... end
//! |------------- in the bucket --------------|
//!                     |------------------- on disk ---------------------|
//! ```
//!
//! Only sealed, and so synced, segments are uploaded. A local segment is evicted only when a manifest that is known to
//! be committed covers it. A copy of that manifest is kept on disk, so a start needs no request to the bucket.
//!
//! Methods that are not `async` and say that they block must run off the network threads. Nothing that reads or
//! appends ever waits for a write to the bucket.

mod capture;
mod collect;
mod commit;
pub(crate) mod editor;
mod follow;
pub(crate) mod import;
mod no_disk;
mod read;
mod rebuild;
mod relocate;
mod replica;
mod restore;
mod retention;
mod search;
mod start;
#[cfg(test)]
mod tests;
mod upload;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};

pub use capture::{Capture, Piece};
use parking_lot::{Mutex, MutexGuard};
pub use read::{Read, Records};
pub use rebuild::Rebuild;
pub use relocate::LogCopy;
pub use replica::Base;
pub(crate) use restore::retry_pauses;
pub use restore::{History, Mismatch};
pub use retention::{LocalRetention, Retention};
pub use search::FilteredRead;
use serde::{Deserialize, Serialize};
use start::{Bounds, LogStart};
use tierlog_hot::format::{self, Document};
use tierlog_hot::{Log, LogConfig, LogError, Unsynced};

use crate::draft::Drafts;
use crate::journal::{Epoch, Journal};
use crate::manifest::{Deletions, Entry, Manifest};
use crate::{DiskLock, Folder, Tier, TierError, stall};

const STATE_FILE: &str = "tier.state";
/// A killed process's last write may land late, so its orphans are looked for a second time.
const SWEEP_DELAYS_MS: [i64; 2] = [10 * 60_000, 0];

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
struct SavedState {
    #[serde(rename = "start_offset")]
    retained_offset: i64,
    #[serde(default)]
    deletions: Deletions,
    manifest: Arc<Manifest>,
    /// A process wrote to the bucket and did not stop cleanly: `manifest` may be behind, and orphans may exist.
    is_unsettled: bool,
    /// The end of a manifest that this log was found not to continue. It counts until `manifest` gets there.
    #[serde(default)]
    lacked_end_offset: i64,
}

impl SavedState {
    /// Recovery does without the local segments below this offset.
    fn covered_offset(&self) -> i64 {
        self.retained_offset.max(self.manifest.end_offset)
    }

    /// That of a log which has nothing but what `manifest` lists.
    fn from_manifest(manifest: Arc<Manifest>, is_unsettled: bool) -> Self {
        let (retained_offset, deletions) = (manifest.start_offset, manifest.deletions.clone());
        Self { retained_offset, deletions, manifest, is_unsettled, lacked_end_offset: 0 }
    }

    fn bounds(&self) -> Bounds {
        Bounds { retained_offset: self.retained_offset, deletions: self.deletions.clone() }
    }
}

impl Document for SavedState {
    const KIND: &'static str = "tier-state";
    const VERSION: u32 = 3;
    const OLDEST_VERSION: u32 = 1;

    fn is_plausible(&self) -> bool {
        format::are_plausible([self.retained_offset]) && self.deletions.is_plausible() && self.manifest.is_plausible()
    }
}

#[derive(Debug)]
pub struct TieredLog {
    tier: Arc<Tier>,
    folder: Folder,
    epoch: Epoch,
    /// Only a leader writes to the bucket.
    is_leader: bool,
    /// Changes, when the log moves, under `files`.
    dir: Mutex<PathBuf>,
    /// Shared with this log's predecessors, which may still read.
    hot: Arc<Mutex<Log>>,
    /// Held through an append or a roll, and taken before the other locks.
    appending: DiskLock<()>,
    start: LogStart,
    /// The latest manifest that is known to be committed.
    manifest: Mutex<Arc<Manifest>>,
    /// Held while the state file is written or segments are removed; its value is what that file says.
    files: DiskLock<SavedState>,
    /// Held by the one running sync or checkpoint.
    flushing: DiskLock<()>,
    /// Held while a move has the directory under neither name.
    switching: DiskLock<()>,
    /// Why the local log can no longer be trusted.
    failure: std::sync::OnceLock<TierError>,
    writer: tokio::sync::Mutex<Writer>,
    /// Changes only while `writer` is held.
    staged: Mutex<capture::Staged>,
    drafts: Arc<Drafts>,
    has_claimed: AtomicBool,
    lacked_end_offset: AtomicI64,
    is_closed: AtomicBool,
    refuses_writes: AtomicBool,
    following: Option<follow::Following>,
}

struct SharedLog(Arc<Mutex<Log>>);

impl From<Log> for SharedLog {
    fn from(log: Log) -> Self {
        Self(Arc::new(Mutex::new(log)))
    }
}

#[derive(Debug)]
struct Writer {
    journal: Journal<Manifest>,
    /// When to sweep for orphans, the earliest last.
    sweeps_due_ms: Vec<i64>,
    /// The least base offset among the orphans that the last sweep spared.
    spared_offset: Option<i64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    pub start_offset: i64,
    pub local_start_offset: i64,
    pub tiered_end_offset: i64,
    pub end_offset: i64,
    pub local_bytes: u64,
    pub tiered_bytes: u64,
    /// What those take in the bucket: compressed, and with their indexes.
    pub stored_bytes: u64,
    pub local_segments: u64,
    pub tiered_segments: u64,
    /// Those of them that were written without compression.
    pub uncompressed_segments: u64,
    /// On disk only, in closed segments and the active one.
    pub pending_upload_bytes: u64,
    /// The segments from the start on, each counted once.
    pub served_bytes: u64,
    /// From here to the start, records are deleted and can be brought back.
    pub recoverable_offset: i64,
    /// Their segments, each counted once. `tiered_bytes` and `tiered_segments` leave them out.
    pub recoverable_bytes: u64,
    /// When the oldest of them were deleted.
    pub deleted_at_ms: Option<i64>,
}

impl TieredLog {
    /// Creates an empty log in an existing directory. It leads in `epoch`, if there is one. Blocks.
    pub fn create(
        tier: Arc<Tier>,
        dir: &Path,
        folder: Folder,
        epoch: impl Into<Option<Epoch>>,
    ) -> Result<Arc<Self>, LogError> {
        let hot = Log::create(tier.disk.clone(), dir)?;
        Ok(Arc::new(Self::assemble(tier, dir, folder, epoch.into(), hot, SavedState::default())))
    }

    /// Recovers the log from disk alone. Blocks.
    pub fn open(
        tier: Arc<Tier>,
        dir: &Path,
        folder: Folder,
        epoch: impl Into<Option<Epoch>>,
        config: &LogConfig,
    ) -> Result<Arc<Self>, LogError> {
        let mut saved = match format::load::<SavedState>(&*tier.disk, &dir.join(STATE_FILE)) {
            // Going on without the start offset could bring deleted records back.
            Err(LogError::Damaged { path, reason }) => {
                let fix = "remove it to go by the bucket's manifest, which may not know of recent deletions";
                return Err(LogError::damaged(path, format!("{reason}; {fix}")));
            }
            loaded => loaded?.unwrap_or_default(),
        };
        let covered = saved.covered_offset();
        let hot = Log::open(tier.disk.clone(), dir, config, covered, tier.clock.steady_ms())?;
        let reached = covered.max(saved.deletions.end_offset());
        if hot.end_offset() < reached {
            let reason = format!("its segments end at offset {}, but offset {reached} was reached", hot.end_offset());
            return Err(LogError::damaged(dir, reason));
        }
        saved.is_unsettled |= hot.start_offset() > covered;
        Ok(Arc::new(Self::assemble(tier, dir, folder, epoch.into(), hot, saved)))
    }

    fn assemble(
        tier: Arc<Tier>,
        dir: &Path,
        folder: Folder,
        epoch: Option<Epoch>,
        hot: impl Into<SharedLog>,
        saved: SavedState,
    ) -> Self {
        let SharedLog(hot) = hot.into();
        match epoch {
            Some(epoch) => hot.lock().lead(epoch.leader),
            None => hot.lock().follow(),
        }
        let (is_leader, epoch, now_ms) = (epoch.is_some(), epoch.unwrap_or_default(), tier.clock.steady_ms());
        let writer = Writer {
            journal: Journal::new(tier.bucket.clone(), tier.clock.clone(), folder.manifest_prefix(), epoch),
            sweeps_due_ms: SWEEP_DELAYS_MS.iter().filter(|_| saved.is_unsettled).map(|delay| now_ms + delay).collect(),
            spared_offset: None,
        };
        Self {
            dir: Mutex::new(dir.into()),
            hot,
            appending: DiskLock::default(),
            start: LogStart::new(&saved.bounds()),
            manifest: Mutex::new(saved.manifest.clone()),
            lacked_end_offset: saved.lacked_end_offset.into(),
            files: DiskLock::new(saved),
            flushing: DiskLock::default(),
            switching: DiskLock::default(),
            failure: std::sync::OnceLock::new(),
            writer: writer.into(),
            staged: Mutex::default(),
            drafts: Arc::new(Drafts::new(folder.clone(), epoch)),
            has_claimed: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
            refuses_writes: AtomicBool::new(false),
            following: None,
            is_leader,
            tier,
            folder,
            epoch,
        }
    }

    pub fn tier(&self) -> &Arc<Tier> {
        &self.tier
    }

    pub fn folder(&self) -> &Folder {
        &self.folder
    }

    /// The local log. Hold it briefly.
    pub fn hot(&self) -> MutexGuard<'_, Log> {
        self.hot.lock()
    }

    /// Runs `append` as the only writer of the local log, unless that is closed or out of service.
    pub fn write<T>(&self, append: impl FnOnce(&mut MutexGuard<'_, Log>) -> T) -> Result<T, TierError> {
        self.check_usable()?;
        let _appending = self.appending.lock();
        self.check_usable()?;
        if self.refuses_writes.load(SeqCst) {
            return Err(TierError::Closed);
        }
        Ok(stall::call_inline(|| append(&mut self.hot())))
    }

    /// The first step of closing: nothing is appended once this returns, but the log can still be flushed. Blocks.
    pub fn refuse_writes(&self) {
        self.refuses_writes.store(true, SeqCst);
        drop(self.appending.lock());
    }

    /// The latest manifest that is known to be committed.
    pub fn manifest(&self) -> Arc<Manifest> {
        self.manifest.lock().clone()
    }

    /// Takes the log out of service until the next start, and returns the first such reason.
    pub fn fail(&self, reason: TierError) -> TierError {
        self.failure.get_or_init(|| reason).clone()
    }

    /// Fails once the log is closed or out of service.
    pub fn check_usable(&self) -> Result<(), TierError> {
        match self.failure.get() {
            _ if self.is_closed.load(SeqCst) || self.tier.is_closed.load(SeqCst) => Err(TierError::Closed),
            Some(failure) => Err(failure.clone()),
            None => Ok(()),
        }
    }

    pub fn status(&self) -> Status {
        let served_bytes = self.bytes_within(self.start_offset()..i64::MAX);
        let recoverable_bytes = self.bytes_within(self.retained_offset()..self.start_offset());
        let hot = self.hot();
        let (manifest, recoverable_offset, start_offset) =
            (self.manifest(), self.retained_offset(), self.start_offset());
        let pending = hot.segments().rev().map(|segment| segment.extent());
        let pending = pending.take_while(|extent| extent.end_offset > manifest.end_offset.max(recoverable_offset));

        Status {
            start_offset,
            local_start_offset: hot.start_offset().max(start_offset).max(manifest.cleaning.rewritten_offset),
            tiered_end_offset: manifest.end_offset,
            end_offset: hot.end_offset(),
            local_bytes: hot.bytes(),
            tiered_bytes: manifest.size_from(start_offset, |entry| entry.bytes),
            stored_bytes: manifest.size_from(start_offset, Entry::stored_bytes),
            local_segments: hot.segments().count() as u64,
            tiered_segments: manifest.size_from(start_offset, |entry| entry.segments),
            uncompressed_segments: manifest.size_from(start_offset, Entry::uncompressed_segments),
            pending_upload_bytes: pending.map(|extent| extent.bytes).sum(),
            served_bytes,
            recoverable_offset,
            recoverable_bytes,
            deleted_at_ms: self.first_deletion_ms(),
        }
    }

    /// Syncs all that has been appended and calls `on_synced`; then seals closed segments, and with `checkpoint`
    /// records the active one's progress too. A failed sync makes the log unusable. Blocks.
    pub fn flush(&self, checkpoint: bool, on_synced: impl FnOnce()) -> Result<(), TierError> {
        let _flushing = self.flushing.lock();
        self.check_usable()?;
        let (sync, checkpoint) = {
            let hot = self.hot();
            let wants_checkpoint = hot.needs_sealing() || (checkpoint && hot.needs_checkpoint());
            (hot.plan_sync(), wants_checkpoint.then(|| hot.plan_checkpoint()))
        };
        sync.run()?.map_err(|error| self.fail(error.into()))?;
        self.hot().finish_sync(&sync);
        on_synced();
        if let Some(checkpoint) = checkpoint {
            checkpoint.run()?;
            self.hot().finish_checkpoint(&checkpoint);
        }
        Ok(())
    }

    /// What the write-ahead log must commit to make all of this log durable, if that would do.
    pub fn unsynced(&self) -> Option<Unsynced> {
        self.check_usable().ok().and(self.switching.try_lock()).and_then(|_not_moving| self.hot().unsynced())
    }

    /// Ends all work on the log, so that its files may be removed. Blocks until disk work under way has ended.
    pub fn close(&self) {
        self.is_closed.store(true, SeqCst);
        drop((self.appending.lock(), self.flushing.lock(), self.files.lock()));
    }

    /// Closes the log for a clean stop, sparing the next start its requests if nothing is left undone. Blocks.
    pub fn settle_and_close(&self) -> Result<(), TierError> {
        let writer = self.writer.try_lock();
        let is_idle = writer
            .as_ref()
            .is_ok_and(|w| !w.journal.is_in_doubt() && w.sweeps_due_ms.is_empty() && w.spared_offset.is_none());
        let mut saved = self.files.lock();
        let is_unsettled = !(is_idle && self.drafts.are_all_listed());
        let is_saved = self.is_saved(&saved, is_unsettled);
        let outcome = if is_saved { Ok(()) } else { self.save(&mut saved, self.start.bounds(), is_unsettled) };
        self.is_closed.store(true, SeqCst);
        outcome
    }

    fn is_saved(&self, saved: &SavedState, is_unsettled: bool) -> bool {
        saved.is_unsettled == is_unsettled
            && saved.lacked_end_offset == self.lacked_end_offset.load(SeqCst)
            && Arc::ptr_eq(&saved.manifest, &self.manifest())
    }

    fn save(&self, saved: &mut SavedState, bounds: Bounds, is_unsettled: bool) -> Result<(), TierError> {
        self.check_usable()?;
        if self.is_bucket_reader() {
            return Err(TierError::Refused("a read-only replica cannot change a partition".into()));
        }
        let Bounds { retained_offset, deletions } = bounds;
        let lacked_end_offset = self.lacked_end_offset.load(SeqCst);
        let state =
            SavedState { retained_offset, deletions, manifest: self.manifest(), is_unsettled, lacked_end_offset };
        let path = self.dir.lock().join(STATE_FILE);
        format::store(&*self.tier.disk, &path, &state)?;
        *saved = state;
        Ok(())
    }
}

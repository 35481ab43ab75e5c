//! The state in a replica of an internal topic.
//!
//! Those are tiered and compacted like any other, but a start must not need the bucket. So each replica keeps a
//! compacted replacement of its older part on disk, the checkpoint, and compaction stays below that. Nothing else
//! evicts their segments. The state is the checkpoint plus the local segments after it; with no checkpoint, as after a
//! restore, it is read from the bucket once.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use parking_lot::Mutex;
use tierlog_hot::{AtPath, LogError, format};
use tierlog_node::{ApiError, Job, is_internal};
use tierlog_tier::{ReadRequest, TierError, blocking};
use tokio::time::Instant;

use super::Replica;
use crate::fold::{Fold, State};

pub(crate) const CHECKPOINT_FILE: &str = "state.checkpoint";
const READ_BYTES: usize = 1 << 20;
/// A checkpoint is written whole. A larger one waits for as many new bytes as it has, or else for a second for each of
/// these, so that the writing grows with the changes and not with their square.
const CHEAP_BYTES: u64 = 16 << 10;

#[derive(Default)]
pub(crate) struct Checkpoint {
    /// Where the checkpoint on disk is known to end.
    offset: AtomicI64,
    /// Its size, and when it was written.
    written: Mutex<Option<(u64, Instant)>>,
    /// Held while the file is read and brought up to date. It is written outside the log's locks.
    pub lock: tokio::sync::Mutex<()>,
    job: Job,
}

impl Replica {
    /// Where the checkpoint is known to end.
    pub fn checkpointed_offset(&self) -> i64 {
        self.checkpoint.offset.load(SeqCst)
    }

    /// All that has been appended, once it is committed.
    pub async fn load_state(self: &Arc<Self>) -> Result<State, ApiError> {
        self.log.check_usable()?;
        let end_offset = self.end_offset();
        self.sync_to(end_offset).await?;
        self.committed_to(end_offset).await?;
        let _checkpoint = self.checkpoint.lock.lock().await;
        let mut state = self.read_checkpoint().await?;
        if state.end_offset < self.log.status().local_start_offset {
            state = self.advance_checkpoint(state, self.checkpoint_offset()).await?;
        }
        Ok(self.fold(state, end_offset).await.inspect_err(|error| {
            if matches!(error, TierError::Local(_)) && error.is_damage() {
                tracing::error!(topic = self.topic, partition = self.index, %error, "a partition is offline");
                self.fail(error.clone());
            }
        })?)
    }

    /// Whether a leader must checkpoint the records that it inherited before it reads the manifest. If another node has
    /// compacted them, the manifest withdraws their local copies. A checkpoint that cannot be made from the disk is no
    /// reason to wait.
    pub fn awaits_checkpoint(&self) -> bool {
        self.checkpointed_offset() < self.inherited_offset() && self.checkpoint.job.last_error().is_none()
    }

    /// Where the sealed segments end, since compaction withdraws whole ones, or what a leader has inherited, since other
    /// nodes' segments end elsewhere; but not beyond what is committed.
    fn checkpoint_offset(&self) -> i64 {
        let inherited = self.inherited_offset().min(self.position().synced);
        self.high_watermark().min(inherited.max(self.log.hot().sealed_offset()))
    }

    /// Moves the checkpoint up in the background, if that is due.
    pub fn tend_checkpoint(self: &Arc<Self>) {
        let (from, offset) = (self.checkpointed_offset(), self.checkpoint_offset());
        let is_worth_it = |(bytes, at): (u64, Instant)| {
            at.elapsed().as_secs() >= bytes / CHEAP_BYTES || self.log.bytes_within(from..offset) >= bytes
        };
        let written = *self.checkpoint.written.lock();
        let is_due = from < offset && (self.awaits_checkpoint() || written.is_none_or(is_worth_it));
        let Some(run) = is_due.then(|| self.checkpoint.job.begin()).flatten() else { return };
        let (this, what) = (self.clone(), format!("checkpoint {}-{}", self.topic, self.index));
        self.shared.node.run_job(run, what, Duration::ZERO, async move {
            let reached = this.checkpoint_to(this.checkpoint_offset()).await?;
            this.note_change();
            // A read replica's own groups are never uploaded or compacted, so there the checkpoint replaces the records.
            if this.shared.node.is_read_replica() { this.purge_below(reached).await } else { Ok(()) }
        });
    }

    /// Brings the checkpoint up to `offset`, which must be committed, and returns where it ends.
    pub(crate) async fn checkpoint_to(&self, offset: i64) -> Result<i64, TierError> {
        let _checkpoint = self.checkpoint.lock.lock().await;
        let state = self.read_checkpoint().await?;
        Ok(self.advance_checkpoint(state, offset).await?.end_offset)
    }

    /// A checkpoint that reaches at least `offset`, for a replica that begins there.
    pub(crate) async fn lend_checkpoint(&self, offset: i64) -> Result<State, TierError> {
        let _checkpoint = self.checkpoint.lock.lock().await;
        self.fold(self.read_checkpoint().await?, offset).await
    }

    /// Removes a checkpoint that holds records from `offset` on, which an unclean election has undone. Blocks.
    pub(crate) fn forget_checkpoint_beyond(&self, offset: i64) -> Result<(), LogError> {
        let (disk, path) = (&self.shared.node.tier.disk, self.checkpoint_path());
        if is_internal(&self.topic)
            && matches!(format::load::<State>(&**disk, &path), Ok(Some(it)) if it.end_offset > offset)
        {
            disk.remove_file(&path).at(&path)?;
            self.checkpoint.offset.store(0, SeqCst);
        }
        Ok(())
    }

    async fn read_checkpoint(&self) -> Result<State, TierError> {
        let (disk, path) = (self.shared.node.tier.disk.clone(), self.checkpoint_path());
        let saved = match blocking(move || format::load::<State>(&*disk, &path)).await {
            Ok(saved) => saved.filter(|saved| saved.end_offset <= self.log.hot().end_offset()).unwrap_or_default(),
            Err(error @ LogError::Damaged { .. }) => {
                tracing::warn!(%error, "rebuilding it from the log");
                State::default()
            }
            Err(error) => return Err(error.into()),
        };
        self.checkpoint.offset.store(saved.end_offset, SeqCst);
        Ok(saved)
    }

    async fn advance_checkpoint(&self, saved: State, offset: i64) -> Result<State, TierError> {
        // A power cut must not leave the checkpoint ahead of the log.
        let state = self.fold(saved, offset.min(self.position().synced)).await?;
        self.log.check_usable()?;
        let (disk, path) = (self.shared.node.tier.disk.clone(), self.checkpoint_path());
        let state = blocking(move || format::store(&*disk, &path, &state).map(|()| state)).await?;
        self.checkpoint.offset.store(state.end_offset, SeqCst);
        let bytes =
            state.committed.iter().map(|it| it.key.len() + it.value.as_ref().map_or(0, Vec::len)).sum::<usize>();
        *self.checkpoint.written.lock() = Some((bytes as u64, Instant::now()));
        Ok(state)
    }

    /// `state`, brought up to `end_offset`.
    pub async fn fold(&self, state: State, end_offset: i64) -> Result<State, TierError> {
        let mut fold = Fold::resume(state);
        while fold.end_offset < end_offset {
            let offset = fold.end_offset;
            let damaged = |reason: String| LogError::damaged(self.path(), format!("after offset {offset}, {reason}"));
            let request = ReadRequest { offset, limit_offset: end_offset, max_bytes: READ_BYTES, at_least_one: true };
            let batches = self.log.read_bytes(request).await?.unwrap_or_default();
            let added = blocking(move || fold.add(&batches).map(|()| fold)).await;
            fold = added.map_err(|error| damaged(error.to_string()))?;
            if fold.end_offset <= offset {
                return Err(damaged("records are missing".into()).into());
            }
        }
        Ok(fold.finish())
    }

    fn checkpoint_path(&self) -> PathBuf {
        self.path().join(CHECKPOINT_FILE)
    }
}

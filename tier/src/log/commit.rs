//! Every change to the manifest goes through here.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::editor::Editor;
use super::{TieredLog, Writer};
use crate::draft::Draft;
use crate::manifest::{Cleaning, Entry, Manifest};
use crate::{NewSegment, SegmentEnd, SegmentWriter, TierError, blocking};

impl TieredLog {
    /// The manifest, with this process's right to change it established.
    pub async fn claim(self: &Arc<Self>) -> Result<Arc<Manifest>, TierError> {
        self.claim_with(&mut *self.writer.lock().await).await
    }

    /// Where the bucket's records end by now. It claims nothing, so a follower may ask.
    pub async fn read_bucket_end(&self) -> Result<i64, TierError> {
        self.tier.read_uploaded_offset(&self.folder).await
    }

    /// Whether this process has seen the manifest in the bucket, and not only its copy on disk.
    pub fn has_claimed(&self) -> bool {
        self.has_claimed.load(SeqCst)
    }

    /// Starts a replacement for the segments from `base_offset` on. [`claim`](Self::claim) must have succeeded.
    pub fn segment_writer(&self, base_offset: i64) -> SegmentWriter {
        SegmentWriter::new(self.tier.clone(), self.folder.clone(), self.draft(), base_offset)
    }

    /// The end for a segment that is to replace `old`, and perhaps its predecessors.
    pub async fn end_in_place_of(&self, old: &Entry) -> Result<SegmentEnd, TierError> {
        match old.end_offset < self.manifest().end_offset {
            true => Ok(SegmentEnd::default()),
            false => Ok(self.tier.segment_end(&self.folder, old).await?.0),
        }
    }

    pub(crate) fn draft(&self) -> Draft {
        self.drafts.begin()
    }

    /// Swaps `new` for the neighbours `old`, and updates the compactor's progress, in one commit.
    /// Returns false, changing nothing, if retention has meanwhile removed any of `old`.
    pub async fn swap(
        self: &Arc<Self>,
        old: &[Entry],
        new: NewSegment,
        progress: impl FnOnce(&mut Cleaning),
    ) -> Result<bool, TierError> {
        let mut writer = self.writer.lock().await;
        let current = self.claim_with(&mut writer).await?;
        let offsets = new.entry.offsets();
        if offsets != (old[0].base_offset..old[old.len() - 1].end_offset) {
            return Err(TierError::damaged(&new.entry.name, "it does not cover the segments that it would replace"));
        }
        if self.segments(&current, offsets, old.len() + 1).await? != old {
            return Ok(false);
        }
        let mut editor = Editor::new(&self.tier, &self.folder, &current);
        editor.replace(new.entry).await?;
        progress(&mut editor.manifest.cleaning);
        self.commit(&mut writer, editor, new.draft).await.map(|()| true)
    }

    /// Commits a change to the compactor's progress alone.
    pub async fn record_cleaning(self: &Arc<Self>, progress: impl FnOnce(&mut Cleaning)) -> Result<(), TierError> {
        let mut writer = self.writer.lock().await;
        let mut editor = Editor::new(&self.tier, &self.folder, &*self.claim_with(&mut writer).await?);
        progress(&mut editor.manifest.cleaning);
        self.commit(&mut writer, editor, self.draft()).await
    }

    pub(super) async fn claim_with(self: &Arc<Self>, writer: &mut Writer) -> Result<Arc<Manifest>, TierError> {
        self.check_usable()?;
        if !self.is_leader {
            return Err(TierError::Closed);
        }
        self.save_unsettled().await;
        let manifest = writer.journal.claim(|found| self.adopt(found.cloned().unwrap_or_default())).await;
        if matches!(manifest, Err(TierError::Refused(_))) && self.check_usable().is_ok() {
            // A later leader has rightly gone beyond this log. Only the entry's epoch tells that from an older disk.
            self.check_not_behind().await.map_err(|error| self.unless_succeeded(error))?;
        }
        let manifest = manifest.map_err(|error| self.unless_succeeded(error))?;
        self.publish(&manifest).await;
        self.has_claimed.store(true, SeqCst);
        Ok(self.manifest())
    }

    /// A closed log is fenced by its own successor, which is no sign of a rival.
    fn unless_succeeded(&self, error: TierError) -> TierError {
        if self.is_closed.load(SeqCst) { TierError::Closed } else { error }
    }

    /// Refuses a manifest that cannot be the continuation of what this disk knows.
    fn adopt(&self, found: Arc<Manifest>) -> Result<Arc<Manifest>, TierError> {
        let (folder, end) = (self.folder.as_str(), found.end_offset);
        let local_start = self.hot().start_offset();
        // A log that has been succeeded no longer holds what this compares.
        self.check_usable()?;
        let evicted = if local_start > self.retained_offset() { local_start } else { 0 };
        let known_end = self.manifest().end_offset.max(evicted);
        if end < known_end {
            // Eviction must stop too: the disk may hold the only copy.
            return Err(self.fail(TierError::Refused(format!(
                "offsets {end} to {known_end} of {folder} were uploaded, but the bucket lacks them; put its objects \
                 back, and restart"
            ))));
        }
        self.check_continues(&found).map(|()| found)
    }

    /// Fails if the bucket has a later leader, or records that this log lacks. The latter takes the log out of service.
    /// It writes nothing to the bucket.
    pub async fn check_not_behind(self: &Arc<Self>) -> Result<(), TierError> {
        let head = self.tier.read_manifest(&self.folder).await?;
        if let Some(head) = head {
            if (head.epoch.generation, head.epoch.leader) > (self.epoch.generation, self.epoch.leader) {
                return Err(self.unless_succeeded(TierError::Fenced(self.folder.manifest_prefix())));
            }
            match self.check_continues(&head.state) {
                Err(error @ TierError::Refused(_)) => {
                    self.note_lacked(head.state.end_offset).await;
                    return Err(self.fail(error));
                }
                outcome => outcome?,
            }
        }
        self.note_lacked(0).await;
        Ok(())
    }

    /// Whether this or an earlier process has found the log behind the bucket, and nothing has shown otherwise since.
    pub fn is_known_behind(&self) -> bool {
        self.lacked_end_offset.load(SeqCst) > self.manifest().end_offset
    }

    async fn note_lacked(self: &Arc<Self>, end_offset: i64) {
        if self.lacked_end_offset.swap(end_offset, SeqCst) != end_offset {
            self.save_unsettled().await;
        }
    }

    fn check_continues(&self, found: &Manifest) -> Result<(), TierError> {
        let (folder, end, continues) = (self.folder.as_str(), found.end_offset, self.continues(found));
        // A log that has been succeeded no longer holds what this compares.
        self.check_usable()?;
        if !continues {
            return Err(TierError::Refused(format!(
                "{folder} in the bucket has records up to offset {end} that this disk never had: the disk is an older copy"
            )));
        }
        Ok(())
    }

    /// Whether the local log reaches the end of `manifest`, and has the same records there.
    pub(super) fn continues(&self, manifest: &Manifest) -> bool {
        let (hot, end) = (self.hot(), manifest.end_offset);
        // An older copy that has been written to since has reused offsets, under a later leader epoch.
        let epochs = hot.epochs().epoch_at(end - 1).zip(manifest.last_epoch);
        end <= hot.end_offset() && (end <= manifest.start_offset || epochs.is_none_or(|(ours, theirs)| ours == theirs))
    }

    pub(super) async fn commit(
        self: &Arc<Self>,
        writer: &mut Writer,
        editor: Editor<'_>,
        mut draft: Draft,
    ) -> Result<(), TierError> {
        let mut next = editor.finish(&mut draft).await?;
        next.deletions = self.start.bounds().deletions.below(next.end_offset);
        self.check_usable()?;
        draft.begin_commit();
        let committed = writer.journal.commit(next).await.map_err(|error| self.unless_succeeded(error))?;
        self.publish(&committed).await;
        draft.end_commit();
        Ok(())
    }

    /// Shows readers a committed manifest. The caller holds `writer`.
    async fn publish(self: &Arc<Self>, committed: &Manifest) {
        let (previous, mut next) = (self.manifest(), committed.clone());
        // Until now readers could choose what the commit retires, and a commit can stay in doubt for hours.
        let now_ms = self.tier.clock.latest_ms();
        let known: HashMap<_, _> = previous.retired.iter().map(|retired| (&retired.name, retired.at_ms)).collect();
        let is_time_known = !self.tier.clock_guard.awaits_past();
        for retired in next.retired.iter_mut().filter(|_| is_time_known) {
            retired.at_ms = known.get(&retired.name).map_or(now_ms, |at_ms| now_ms.min(*at_ms));
        }
        self.start.follow(&next);
        if next != *previous {
            *self.manifest.lock() = Arc::new(next);
            self.save_unsettled().await;
        }
    }

    /// A failure is only logged: a full disk must not stop the uploads and evictions that free it.
    async fn save_unsettled(self: &Arc<Self>) {
        if self.files.try_lock().is_some_and(|saved| self.is_saved(&saved, true)) {
            return;
        }
        let log = self.clone();
        let saved = blocking(move || {
            let mut saved = log.files.lock();
            log.save(&mut saved, log.start.bounds(), true)
        });
        if let Err(error @ TierError::Local(_)) = saved.await {
            tracing::warn!(%error, "cannot keep a local copy of the manifest");
        }
    }
}

//! Begins a local log where the bucket's ends, and tells whether a disk and a bucket belong to the same moment.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use backon::RetryableWithContext;
use futures::TryStreamExt;
use tierlog_hot::disk::Disk;
use tierlog_hot::format;

use super::{STATE_FILE, SavedState, TieredLog};
use crate::journal::{self, Epoch, Journal};
use crate::manifest::Manifest;
use crate::point::PartitionPoint;
use crate::segment::LogEnd;
use crate::{Folder, Tier, TierError, blocking};

/// A restore makes thousands of requests, so it must ride out some that fail.
pub(crate) fn retry_pauses() -> std::array::IntoIter<Duration, 4> {
    [50, 200, 1000, 3000].map(Duration::from_millis).into_iter()
}

/// Where a partition stands in the bucket, with every earlier writer fenced.
#[derive(Debug)]
pub struct History {
    pub(super) folder: Folder,
    pub(super) epoch: Epoch,
    pub(super) journal: Journal<Manifest>,
    pub(super) manifest: Arc<Manifest>,
    pub(super) end: Option<LogEnd>,
}

/// How a partition's directory and its folder in the bucket disagree.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mismatch {
    /// The bucket has records up to this offset, and the disk never had them all.
    DiskIsOlder(i64),
    /// The disk knows of uploads up to this offset, and the bucket does not.
    BucketIsOlder(i64),
}

impl Tier {
    /// Claims the manifest, and only then reads its end: five or six requests, however much is stored.
    pub async fn take_history(&self, folder: Folder, epoch: Epoch) -> Result<History, TierError> {
        // A second journal with this epoch would take the first for a rival, so the retries share one.
        let journal = Journal::new(self.bucket.clone(), self.clock.clone(), folder.manifest_prefix(), epoch);
        let attempt = |mut journal| async {
            let claimed = async {
                let manifest = self.claim_manifest(&folder, &mut journal).await?;
                self.log_end(&folder, &manifest).await.map(|end| (manifest, end))
            };
            let claimed = claimed.await;
            (journal, claimed)
        };
        let (journal, claimed) = attempt.retry(retry_pauses()).context(journal).when(TierError::is_retriable).await;
        claimed.map(|(manifest, end)| History { folder, epoch, journal, manifest, end })
    }

    /// A writer claims before it uploads. So objects without a manifest are damage, and must not be swept as orphans.
    async fn claim_manifest(
        &self,
        folder: &Folder,
        journal: &mut Journal<Manifest>,
    ) -> Result<Arc<Manifest>, TierError> {
        let missing = || TierError::Missing(format!("{}/", folder.manifest_prefix()));
        match journal.claim(|found| found.cloned().ok_or_else(missing)).await {
            Err(TierError::Missing(_)) => {
                let is_unused = self.bucket.list(folder.as_str(), None).try_next().await?.is_none();
                journal.claim(|found| found.cloned().or_else(|| is_unused.then(Arc::default)).ok_or_else(missing)).await
            }
            outcome => outcome,
        }
    }

    /// The current entry, without a claim.
    pub(crate) async fn read_manifest(&self, folder: &Folder) -> Result<Option<journal::Entry<Manifest>>, TierError> {
        Journal::new(self.bucket.clone(), self.clock.clone(), folder.manifest_prefix(), Epoch::default()).read().await
    }

    /// Where the current manifest ends.
    pub async fn read_uploaded_offset(&self, folder: &Folder) -> Result<i64, TierError> {
        Ok(self.read_manifest(folder).await?.map_or(0, |entry| entry.state.end_offset))
    }

    /// Compares without writing to either side. What cannot be read on disk is left for recovery to report.
    pub async fn compare(&self, dir: PathBuf, folder: &Folder) -> Result<Option<Mismatch>, TierError> {
        let disk = self.disk.clone();
        let on_disk = blocking(move || {
            let saved = format::load::<SavedState>(&*disk, &dir.join(STATE_FILE)).ok()?.unwrap_or_default();
            let bases = disk.list(&dir).ok()?.into_iter().filter_map(|name| name.strip_suffix(".log")?.parse().ok());
            Some((saved, bases.max()?))
        });
        let Some((saved, active_base_offset)): Option<(_, i64)> = on_disk.await else { return Ok(None) };
        let manifest = self.read_manifest(folder).await?.map(|entry| entry.state).unwrap_or_default();
        // Only sealed segments are uploaded, so on the disk that they came from a later one has begun.
        let uploaded = manifest.entries.last().map_or(0, |entry| entry.end_offset);
        Ok(if uploaded > active_base_offset.max(saved.covered_offset()) {
            Some(Mismatch::DiskIsOlder(uploaded))
        } else {
            (manifest.end_offset < saved.manifest.end_offset)
                .then(|| Mismatch::BucketIsOlder(saved.manifest.end_offset))
        })
    }
}

impl TieredLog {
    /// Where the closed log in `dir` starts, and how far it knows itself uploaded. Blocks.
    pub(crate) fn saved_offsets(disk: &dyn Disk, dir: &Path) -> Option<(i64, i64)> {
        let saved = format::load::<SavedState>(disk, &dir.join(STATE_FILE)).ok()??;
        Some((saved.retained_offset.max(saved.deletions.end_offset()), saved.manifest.end_offset))
    }

    /// Whether this replica can lead on from `history` and its entry in the last restore point with what it has.
    pub fn reaches(&self, history: &History, point: Option<&PartitionPoint>) -> bool {
        let point = point.filter(|it| it.end_offset > history.manifest.end_offset);
        self.continues(&history.manifest) && point.is_none_or(|point| !self.lacks(point))
    }

    /// Whether the point has records that this log never had, or has lost.
    pub fn lacks(&self, point: &PartitionPoint) -> bool {
        let (kept, hot) = (self.upload_offset().max(point.start_offset), self.hot());
        point.end_offset > hot.end_offset() || (point.end_offset > kept && !point.is_continued_by(hot.epochs()))
    }

    /// Like [`succeed`](Self::succeed), as the writer that took `history`. Blocks.
    pub fn lead_from(&self, history: History) -> Result<Arc<Self>, TierError> {
        Ok(Arc::new(self.successor(Some(history.epoch), true)?.writing_with(history.journal)))
    }

    /// The same log in `dir`, to which its directory has been renamed. Nothing else may be changing it.
    pub fn renamed(&self, dir: &Path) {
        self.hot().repoint(dir);
        *self.dir.lock() = dir.into();
    }

    pub(super) fn writing_with(mut self, claimed: Journal<Manifest>) -> Self {
        self.writer.get_mut().journal = claimed;
        self
    }
}

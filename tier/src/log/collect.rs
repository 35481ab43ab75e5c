//! Deletes what the bucket no longer needs.
//!
//! An object goes only when a committed manifest retired it and the delay has passed, or when no manifest can ever
//! come to list it: its own writer gave up before the commit, or it is unlisted and its epoch has been fenced. One that
//! begins at the manifest's end or beyond may be staged for a restore point, and is spared until the manifest passes it.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use super::editor::Editor;
use super::{TieredLog, Writer};
use crate::TierError;
use crate::folder::{INDEX, LOG, PAGE, PRODUCERS, offset_of};
use crate::manifest::{Manifest, Page, Retired, RetiredKind, RetiredList};

impl TieredLog {
    /// Whether [`collect`](Self::collect) has work. Makes no request.
    pub fn needs_collection(&self, may_delete_retired: bool) -> bool {
        let Ok(writer) = self.writer.try_lock() else { return false };
        let manifest = self.manifest();
        writer.journal.is_in_doubt()
            || writer.journal.needs_collection()
            || self.must_commit_start(&manifest)
            || (may_delete_retired && self.count_deletable(&manifest) > 0)
            || self.is_sweep_due(&writer)
            || !self.drafts.abandoned().is_empty()
    }

    /// Retires the segments below the start, and deletes what is due.
    pub async fn collect(self: &Arc<Self>, may_delete_retired: bool) -> Result<(), TierError> {
        let mut writer = self.writer.lock().await;
        let current = self.claim_with(&mut writer).await?;

        let deletable = if may_delete_retired { self.count_deletable(&current) } else { 0 };
        if deletable > 0 || self.must_commit_start(&current) {
            let mut editor = Editor::new(&self.tier, &self.folder, &current);
            self.delete_retired(editor.manifest.retired.drain(..deletable).collect()).await?;
            editor.start_at(self.retained_offset()).await?;
            self.commit(&mut writer, editor, self.draft()).await?;
        }

        let abandoned = self.drafts.abandoned();
        self.tier.bucket.delete(&abandoned).await?;
        self.drafts.forget_abandoned(abandoned.len());
        writer.journal.collect().await?;
        self.sweep_if_due(&mut writer).await
    }

    /// Makes sure that the bucket knows of the start, so that a restore neither revives records nor reuses offsets.
    pub async fn commit_start(self: &Arc<Self>) -> Result<(), TierError> {
        if !self.start_has_moved(&self.manifest()) {
            return Ok(());
        }
        let mut writer = self.writer.lock().await;
        let mut editor = Editor::new(&self.tier, &self.folder, &*self.claim_with(&mut writer).await?);
        editor.start_at(self.retained_offset()).await?;
        self.commit(&mut writer, editor, self.draft()).await
    }

    /// A log that never reached the bucket may not be meant to.
    fn must_commit_start(&self, manifest: &Manifest) -> bool {
        self.start_has_moved(manifest) && manifest.end_offset > 0
    }

    fn count_deletable(&self, manifest: &Manifest) -> usize {
        let cutoff_ms = self.tier.cutoff_ms(self.tier.config.delete_delay_ms);
        manifest.retired.iter().take_while(|retired| retired.at_ms <= cutoff_ms).count()
    }

    /// What goes together with `retired`. A page is deleted after its members, so a missing one has none.
    async fn members(&self, retired: &Retired) -> Result<Vec<Retired>, TierError> {
        let (bucket, key) = (&self.tier.bucket, self.folder.key(&retired.name, PAGE));
        let found = match retired.kind {
            RetiredKind::Segment | RetiredKind::Snapshot | RetiredKind::Page => return Ok(Vec::new()),
            RetiredKind::List => crate::reread(|| bucket.get_document::<RetiredList>(&key))
                .await
                .map(|(list, _)| (list.name, list.retired)),
            RetiredKind::Tree => crate::reread(|| bucket.get_document::<Page>(&key)).await.map(|(page, _)| {
                (page.name, page.entries.into_iter().map(|entry| Retired::whole(entry, retired.at_ms)).collect())
            }),
        };
        match found {
            Ok((name, members)) if name == retired.name => Ok(members),
            Ok(_) => Err(TierError::damaged(key, "it holds another page")),
            Err(TierError::Missing(_)) => Ok(Vec::new()),
            Err(error) => Err(error),
        }
    }

    async fn delete_retired(&self, mut pending: Vec<Retired>) -> Result<(), TierError> {
        let (mut keys, mut opened) = (Vec::new(), HashSet::new());
        while let Some(retired) = pending.pop() {
            match retired.kind {
                RetiredKind::Segment => keys.extend([LOG, INDEX].map(|kind| self.folder.key(&retired.name, kind))),
                RetiredKind::Snapshot => keys.push(self.folder.key(&retired.name, PRODUCERS)),
                RetiredKind::Page => keys.push(self.folder.key(&retired.name, PAGE)),
                // It comes up a second time once its members have been dealt with.
                RetiredKind::Tree | RetiredKind::List if opened.insert(retired.name.clone()) => {
                    let members = self.members(&retired).await?;
                    pending.push(retired);
                    pending.extend(members);
                }
                RetiredKind::Tree | RetiredKind::List => {
                    self.tier.bucket.delete(&std::mem::take(&mut keys)).await?;
                    keys.push(self.folder.key(&retired.name, PAGE));
                }
            }
        }
        self.tier.bucket.delete(&keys).await
    }

    fn is_sweep_due(&self, writer: &Writer) -> bool {
        writer.sweeps_due_ms.last().is_some_and(|&due_ms| due_ms <= self.tier.clock.steady_ms())
            || writer.spared_offset.is_some_and(|offset| offset < self.manifest().end_offset)
    }

    async fn sweep_if_due(&self, writer: &mut Writer) -> Result<(), TierError> {
        if !self.is_sweep_due(writer) {
            return Ok(());
        }
        let (manifest, began_ms, spared) = (self.manifest(), self.tier.clock.steady_ms(), AtomicI64::new(i64::MAX));
        let listed = self.listed_names(&manifest).await?;
        let is_orphan = |key: &str| {
            let unlisted =
                self.folder.parse(key).filter(|(name, epoch)| *epoch < self.epoch && !listed.contains(*name));
            let staged_offset = unlisted.and_then(|(name, _)| offset_of(name)).filter(|it| *it >= manifest.end_offset);
            staged_offset.inspect(|offset| _ = spared.fetch_min(*offset, Relaxed)).is_none() && unlisted.is_some()
        };
        let count = self.tier.bucket.delete_where(self.folder.as_str(), is_orphan).await?;
        if count > 0 {
            tracing::info!(folder = self.folder.as_str(), count, "deleted objects that no manifest lists");
        }
        writer.sweeps_due_ms.pop_if(|due_ms| *due_ms <= began_ms);
        writer.spared_offset = Some(spared.into_inner()).filter(|offset| *offset < i64::MAX);
        Ok(())
    }

    /// Every name that the manifest refers to, live or retired. A live page that cannot be read is an error.
    pub(super) async fn listed_names(&self, manifest: &Manifest) -> Result<HashSet<String>, TierError> {
        let mut names = HashSet::from_iter(manifest.snapshot.iter().map(|snapshot| snapshot.name.clone()));
        let mut live = manifest.entries.clone();
        while let Some(entry) = live.pop() {
            if !entry.is_segment() {
                let page = crate::cold::resolve(|| self.tier.cold.page(&self.folder, &entry)).await?;
                live.extend(page.entries.iter().cloned());
            }
            names.insert(entry.name);
        }
        let mut pending = manifest.retired.clone();
        while let Some(retired) = pending.pop() {
            if names.insert(retired.name.clone()) {
                pending.extend(self.members(&retired).await?);
            }
        }
        Ok(names)
    }
}

//! Deletes what the bucket no longer needs.
//!
//! An object goes only when a committed manifest retired it and the delay has passed, or when no manifest can ever
//! come to list it: its own writer gave up before the commit, or it is unlisted and its epoch has been fenced.

use std::collections::HashSet;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;

use super::{TieredLog, Writer};
use crate::TierError;
use crate::folder::{INDEX, LOG, PAGE};
use crate::manifest::{Editor, Entry, Manifest, Page, RetiredKind};

impl TieredLog {
    /// Whether [`collect`](Self::collect) has work. Makes no request.
    pub fn needs_collection(&self, may_delete_retired: bool) -> bool {
        let Ok(writer) = self.writer.try_lock() else { return false };
        let (manifest, now_ms) = (self.manifest(), self.tier.clock.now_ms());
        let due_ms = [writer.sweeps_due_ms.last().copied(), writer.journal.collection_due_ms()];
        writer.journal.is_in_doubt()
            || self.start_has_moved(&manifest)
            || (may_delete_retired && self.count_deletable(&manifest) > 0)
            || due_ms.into_iter().flatten().any(|due_ms| due_ms <= now_ms)
            || !self.drafts.abandoned().is_empty()
    }

    /// Retires the segments below the start, and deletes what is due.
    pub async fn collect(self: &Arc<Self>, may_delete_retired: bool) -> Result<(), TierError> {
        let mut writer = self.writer.lock().await;
        let current = self.claim_with(&mut writer).await?;

        let deletable = if may_delete_retired { self.count_deletable(&current) } else { 0 };
        if deletable > 0 || self.start_has_moved(&current) {
            let mut editor = Editor::new(&self.tier, &self.folder, &current);
            let mut keys = Vec::new();
            for retired in editor.manifest.retired.drain(..deletable) {
                match retired.kind {
                    RetiredKind::Segment => keys.extend(self.segment_keys(&retired.name)),
                    RetiredKind::Page => keys.push(self.folder.key(&retired.name, PAGE)),
                    RetiredKind::Tree => self.delete_tree(&retired.name, u8::MAX).await?,
                }
            }
            self.tier.bucket.delete(&keys).await?;
            editor.start_at(self.start_offset()).await?;
            self.commit(&mut writer, editor, self.drafts.begin()).await?;
        }

        let abandoned = self.drafts.abandoned();
        self.tier.bucket.delete(&abandoned).await?;
        self.drafts.forget_abandoned(abandoned.len());
        writer.journal.collect().await?;
        self.sweep_if_due(&mut writer).await
    }

    /// A log that never reached the bucket has nothing to tell it.
    fn start_has_moved(&self, manifest: &Manifest) -> bool {
        self.start_offset() > manifest.start_offset && !manifest.entries.is_empty()
    }

    fn count_deletable(&self, manifest: &Manifest) -> usize {
        let cutoff_ms = self.tier.clock.now_ms().saturating_sub(self.tier.config.delete_delay_ms);
        manifest.retired.iter().take_while(|retired| retired.at_ms <= cutoff_ms).count()
    }

    fn segment_keys(&self, name: &str) -> [String; 2] {
        [LOG, INDEX].map(|extension| self.folder.key(name, extension))
    }

    /// The entries of a retired page below `level`. A page is deleted after its entries, so a missing one has none.
    async fn retired_entries(&self, name: &str, level: u8) -> Result<Vec<Entry>, TierError> {
        match self.tier.bucket.get_document::<Page>(&self.folder.key(name, PAGE)).await {
            Ok((page, _)) => Ok(page.entries.into_iter().filter(|entry| entry.level < level).collect()),
            Err(TierError::Missing(_)) => Ok(Vec::new()),
            Err(error) => Err(error),
        }
    }

    fn delete_tree<'a>(&'a self, name: &'a str, level: u8) -> BoxFuture<'a, Result<(), TierError>> {
        async move {
            let mut keys = Vec::new();
            for entry in self.retired_entries(name, level).await? {
                match entry.is_segment() {
                    true => keys.extend(self.segment_keys(&entry.name)),
                    false => self.delete_tree(&entry.name, entry.level).await?,
                }
            }
            self.tier.bucket.delete(&keys).await?;
            self.tier.bucket.delete(&[self.folder.key(name, PAGE)]).await
        }
        .boxed()
    }

    async fn sweep_if_due(&self, writer: &mut Writer) -> Result<(), TierError> {
        if writer.sweeps_due_ms.last().is_none_or(|&due_ms| due_ms > self.tier.clock.now_ms()) {
            return Ok(());
        }
        let listed = self.listed_names(&self.manifest()).await?;
        let is_orphan = |key: &str| {
            self.folder.parse(key).is_some_and(|(name, epoch)| epoch < self.epoch && !listed.contains(name))
        };
        let count = self.tier.bucket.delete_where(self.folder.as_str(), is_orphan).await?;
        if count > 0 {
            tracing::info!(folder = self.folder.as_str(), count, "deleted objects that no manifest lists");
        }
        writer.sweeps_due_ms.pop();
        Ok(())
    }

    /// Every name that the manifest refers to, live or retired. A live page that cannot be read is an error.
    pub(super) async fn listed_names(&self, manifest: &Manifest) -> Result<HashSet<String>, TierError> {
        let mut names = HashSet::new();
        let mut live = manifest.entries.clone();
        while let Some(entry) = live.pop() {
            if !entry.is_segment() {
                let page = crate::cold::resolve(|| self.tier.cold.page(&self.folder, &entry)).await?;
                live.extend(page.entries.iter().cloned());
            }
            names.insert(entry.name);
        }
        let mut retired: Vec<_> =
            manifest.retired.iter().map(|retired| (retired.name.clone(), retired.kind == RetiredKind::Tree)).collect();
        while let Some((name, is_tree)) = retired.pop() {
            if names.insert(name.clone()) && is_tree {
                let entries = self.retired_entries(&name, u8::MAX).await?;
                retired.extend(entries.into_iter().map(|entry| (entry.name.clone(), !entry.is_segment())));
            }
        }
        Ok(names)
    }
}

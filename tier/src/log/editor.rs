//! Changes a manifest, keeping its root small.

use std::ops::Range;

use crate::draft::Draft;
use crate::folder::PAGE;
use crate::manifest::{Entry, Manifest, Page, Retired, RetiredKind, RetiredList, Snapshot};
use crate::{Folder, NewSegment, Tier, TierError};

/// Builds the next manifest. Nothing takes effect until the result of `finish` is committed.
pub(crate) struct Editor<'a> {
    tier: &'a Tier,
    folder: &'a Folder,
    pub manifest: Manifest,
}

impl<'a> Editor<'a> {
    pub fn new(tier: &'a Tier, folder: &'a Folder, current: &Manifest) -> Self {
        Self { tier, folder, manifest: current.clone() }
    }

    /// Returns the draft that the commit must take over.
    pub fn append(&mut self, segment: NewSegment) -> Draft {
        self.list(&segment);
        segment.draft
    }

    pub fn list(&mut self, NewSegment { entry, snapshot, listed_producers, .. }: &NewSegment) {
        if snapshot.is_some() {
            self.set_snapshot(snapshot.clone());
        }
        if let Some(snapshot) = &mut self.manifest.snapshot {
            snapshot.listed_since = snapshot.listed_since.saturating_add(*listed_producers);
        }
        self.manifest.end_offset = entry.end_offset;
        self.manifest.entries.push(entry.clone());
    }

    fn set_snapshot(&mut self, snapshot: Option<Snapshot>) {
        let (old, at_ms) = (std::mem::replace(&mut self.manifest.snapshot, snapshot), self.tier.clock.latest_ms());
        self.manifest.retired.extend(old.map(|it| Retired { name: it.name, kind: RetiredKind::Snapshot, at_ms }));
    }

    /// Moves the start, and retires the segments wholly below it.
    pub async fn start_at(&mut self, offset: i64) -> Result<(), TierError> {
        if offset > self.manifest.start_offset {
            self.manifest.start_offset = offset;
            self.manifest.end_offset = self.manifest.end_offset.max(offset);
            self.open_pages_across(offset).await?;
            let below = self.manifest.entries.partition_point(|entry| entry.end_offset <= offset);
            self.splice(0..below, None);
        }
        Ok(())
    }

    /// Puts `segment` in the place of the segments that cover the same offsets.
    pub async fn replace(&mut self, segment: Entry) -> Result<(), TierError> {
        self.open_pages_across(segment.base_offset).await?;
        self.open_pages_across(segment.end_offset).await?;
        let entries = &self.manifest.entries;
        let first = entries.partition_point(|entry| entry.end_offset <= segment.base_offset);
        let end = entries.partition_point(|entry| entry.base_offset < segment.end_offset);
        self.splice(first..end, Some(segment));
        Ok(())
    }

    /// Writes the pages that the new root needs.
    pub async fn finish(mut self, draft: &mut Draft) -> Result<Manifest, TierError> {
        if self.manifest.entries.is_empty() {
            self.set_snapshot(None);
        }
        while self.manifest.entries.first().is_some_and(|first| !first.is_segment()) {
            self.open_page(0).await?;
        }
        let capacity = self.tier.config.page_entries;
        while self.manifest.entries.len() > capacity {
            let run = run_to_pack(&self.manifest.entries, capacity);
            let name = draft.name(self.manifest.entries[run.start].base_offset, &[PAGE]);
            let page = Page { name, entries: self.manifest.entries.drain(run.clone()).collect() };
            self.tier.bucket.put_document(&self.folder.key(&page.name, PAGE), &page).await?;
            self.manifest.entries.insert(run.start, Entry::page_of(page.name, &page.entries));
        }
        // The oldest stay in the root, so that deletion keeps going however fast objects are retired.
        if self.manifest.retired.len() > 2 * capacity {
            let name = draft.name(self.manifest.start_offset, &[PAGE]);
            let list = RetiredList { name, retired: self.manifest.retired.split_off(capacity) };
            self.tier.bucket.put_document(&self.folder.key(&list.name, PAGE), &list).await?;
            let at_ms = self.tier.clock.latest_ms();
            self.manifest.retired.push(Retired { name: list.name, kind: RetiredKind::List, at_ms });
        }
        Ok(self.manifest)
    }

    async fn open_pages_across(&mut self, offset: i64) -> Result<(), TierError> {
        let straddles = |entry: &Entry| !entry.is_segment() && entry.base_offset < offset && offset < entry.end_offset;
        while let Some(index) = self.manifest.entries.iter().position(straddles) {
            self.open_page(index).await?;
        }
        Ok(())
    }

    /// Moves a page's entries up into the root.
    async fn open_page(&mut self, index: usize) -> Result<(), TierError> {
        let entry = self.manifest.entries[index].clone();
        let page = crate::cold::resolve(|| self.tier.cold.page(self.folder, &entry)).await?;
        self.manifest.entries.splice(index..=index, page.entries.iter().cloned());
        let at_ms = self.tier.clock.latest_ms();
        self.manifest.retired.push(Retired { name: entry.name, kind: RetiredKind::Page, at_ms });
        Ok(())
    }

    fn splice(&mut self, indexes: Range<usize>, replacement: Option<Entry>) {
        let at_ms = self.tier.clock.latest_ms();
        let removed = self.manifest.entries.splice(indexes, replacement);
        self.manifest.retired.extend(removed.map(|entry| Retired::whole(entry, at_ms)));
    }
}

/// The neighbours to move into a page: the longest run of the lowest level that is worth one. Never the first entry.
fn run_to_pack(entries: &[Entry], capacity: usize) -> Range<usize> {
    let longest_run = |level: u8| {
        let (mut longest, mut start) = (1..1, 1);
        for (index, entry) in entries.iter().enumerate().skip(1) {
            if entry.level > level {
                start = index + 1;
            } else if index + 1 - start > longest.len() {
                longest = start..index + 1;
            }
        }
        longest
    };
    let worthwhile = (capacity / 4).max(2);
    let run = (0..u8::MAX).map(longest_run).find(|run| run.len() >= worthwhile).unwrap_or(1..entries.len());
    run.start..run.end.min(run.start + capacity)
}

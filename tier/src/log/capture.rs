//! A leader's part in a [restore point](crate::point): putting into the bucket what that lacks of its log.

use std::collections::VecDeque;
use std::sync::Arc;

use tierlog_hot::batch::Header;
use tierlog_hot::{Segment, Wait};

use super::TieredLog;
use super::editor::Editor;
use super::upload::{Role, Source};
use crate::draft::Draft;
use crate::manifest::{Entry, Manifest};
use crate::point::{PartitionId, PartitionPoint, TailWriter};
use crate::{NewSegment, TierError};

/// Segments that are in the bucket and follow on from the manifest, which may list them once a point allows it.
#[derive(Debug, Default)]
pub(super) struct Staged {
    segments: VecDeque<NewSegment>,
    /// The snapshot of producers that the first builds on.
    snapshot: Option<String>,
}

/// A partition's entry in the point that is being taken.
#[derive(Debug)]
pub struct Capture {
    log: Arc<TieredLog>,
    point: PartitionPoint,
    uploaded_offset: i64,
    target_offset: i64,
    has_rolled: bool,
}

/// The next batches of a [`Capture`], still on disk.
pub struct Piece {
    segment: Arc<Segment>,
    offsets: std::ops::Range<i64>,
}

impl Piece {
    /// Verifies them, and stops after about a megabyte. Blocks.
    pub fn read(self) -> Result<(Vec<u8>, i64), TierError> {
        let region = self.segment.locate(self.offsets.clone(), usize::MAX, true, Wait::ForDisk)?;
        Ok(Source::new(region, self.offsets.start, self.offsets.end).into_first_piece()?)
    }
}

impl Capture {
    /// `None` once it has all. Fails if the records have left the disk meanwhile.
    pub fn next_piece(&self) -> Result<Option<Piece>, TierError> {
        let from = self.point.end_offset;
        if from >= self.target_offset {
            return Ok(None);
        }
        let gone = || TierError::Unavailable(format!("offset {from} has just left the disk"));
        let segment = self.log.hot().segment_at(from).ok_or_else(gone)?;
        let until = segment.extent().end_offset.min(self.target_offset);
        // A log that has been succeeded may have been cut.
        if from < until { Ok(Some(Piece { segment, offsets: from..until })) } else { Err(TierError::Closed) }
    }

    /// Adds what [`Piece::read`] has returned.
    pub async fn add(
        &mut self,
        partition: PartitionId,
        (batches, end_offset): (Vec<u8>, i64),
        tails: &mut TailWriter,
    ) -> Result<(), TierError> {
        let base_offset = Header::parse(&batches).map_or(self.point.end_offset, |first| first.base_offset);
        tails.write(partition, &batches).await?;
        self.point.add_run(tails.number, base_offset, std::mem::take(&mut self.has_rolled));
        self.point.end_offset = end_offset;
        Ok(())
    }

    pub fn end_offset(&self) -> i64 {
        self.point.end_offset
    }

    /// `None` if the manifest has all of it. `syncs` says whether the topic's records count only once they are synced.
    pub fn finish(mut self, syncs: bool) -> Option<PartitionPoint> {
        let end_offset = self.point.end_offset;
        self.point.is_unsynced = !syncs || self.log.hot().synced_offset() < end_offset;
        self.point.last_epoch = self.log.hot().epochs().epoch_at(end_offset - 1);
        self.point.deletions = self.point.deletions.below(end_offset);
        let has_news = end_offset > self.uploaded_offset || self.log.start_has_moved(&self.log.manifest());
        has_news.then_some(self.point)
    }
}

impl TieredLog {
    /// Begins to bring `earlier`, the partition's entry in the last point, up to `target_offset`.
    pub fn capture(self: &Arc<Self>, earlier: Option<&PartitionPoint>, target_offset: i64) -> Capture {
        // In this order, a segment that moves into the manifest is seen in one of the two.
        let (mut staged, bounds) = (self.staged_entries(), self.start.bounds());
        let (uploaded_offset, start_offset) = (self.manifest().end_offset, bounds.retained_offset.min(target_offset));
        let kept = uploaded_offset.max(start_offset);
        staged.retain(|segment| segment.end_offset > kept && segment.end_offset <= target_offset);
        let covered = staged.last().map_or(kept, |last| last.end_offset);

        let hot = self.hot();
        let continues = |it: &PartitionPoint| it.end_offset <= target_offset && it.is_continued_by(hot.epochs());
        // Another writer's staged segments are left to the sweep, and so are of no use.
        let has_tails = |it: &PartitionPoint| it.marks.first().is_some_and(|(_, offset)| *offset <= covered);
        let earlier = earlier.filter(|it| it.end_offset > covered && continues(it) && has_tails(it));
        let (end_offset, marks) = earlier.map_or((covered, Vec::new()), |it| (it.end_offset, it.marks.clone()));
        let deletions = bounds.deletions;
        let mut point =
            PartitionPoint { end_offset, marks, staged, start_offset, deletions, ..PartitionPoint::default() };
        point.forget_below(covered);
        let has_rolled = hot.active().base_offset() >= end_offset;
        Capture { log: self.clone(), point, uploaded_offset, target_offset, has_rolled }
    }

    /// Where the last sealed segment ends that is bulk: most of it lies beyond `captured_offset`, and that is much.
    /// Only those that end by `limit` count.
    pub fn bulk_offset(&self, captured_offset: i64, limit: i64) -> Option<i64> {
        let (from, hot) = (captured_offset.max(self.upload_offset()), self.hot());
        let extents = hot.sealed_from(from).map(|it| it.extent()).take_while(|it| it.end_offset <= limit);
        let is_new = |it: &tierlog_hot::Extent| it.end_offset - from >= from - it.base_offset;
        extents.filter(|it| it.bytes >= self.tier.config.min_staged_bytes && is_new(it)).last().map(|it| it.end_offset)
    }

    /// Uploads the sealed segments up to `end_offset` without listing them, as far as they follow on from the manifest.
    /// As for any upload, they must be below the last stable offset, and synced on all who could lead.
    pub async fn stage(self: &Arc<Self>, end_offset: i64) -> Result<(), TierError> {
        loop {
            // Taken anew for each, so that the manifest can take the earlier ones meanwhile.
            let mut writer = self.writer.lock().await;
            let current = self.claim_with(&mut writer).await?;
            let (from, snapshot) = {
                let mut staged = self.staged.lock();
                staged.follow(&current);
                let latest = staged.segments.iter().rev().find_map(|segment| segment.snapshot.clone());
                let from = staged.segments.back().map_or(current.end_offset, |last| last.entry.end_offset);
                (from, latest.or_else(|| current.snapshot.clone()))
            };
            // A manifest whose records are all purged may end inside a batch.
            let may_begin = |base_offset| base_offset == from || (base_offset < from && !current.entries.is_empty());
            let is_next = |it: &Arc<Segment>| may_begin(it.base_offset()) && it.extent().end_offset <= end_offset;
            let next = self.hot().sealed_from(from).next().cloned().filter(is_next);
            let Some(segment) = next.filter(|_| self.retained_offset() <= current.end_offset) else { return Ok(()) };
            let mut uploaded = self.upload(segment, from, Role::First(snapshot.as_ref())).await?;
            // A point may come to list it, so only a later writer's sweep may delete it.
            uploaded.draft.begin_commit();
            self.staged.lock().segments.push_back(uploaded);
        }
    }

    fn staged_entries(&self) -> Vec<Entry> {
        self.staged.lock().segments.iter().map(|segment| segment.entry.clone()).collect()
    }

    /// Commits the staged segments that end by `limit`, and returns their size if there are any.
    pub(super) async fn list_staged(
        self: &Arc<Self>,
        writer: &mut super::Writer,
        current: &Manifest,
        limit: i64,
    ) -> Result<Option<u64>, TierError> {
        let (mut editor, mut count) = (Editor::new(&self.tier, &self.folder, current), 0);
        {
            let mut staged = self.staged.lock();
            staged.follow(current);
            for segment in staged.segments.iter().take_while(|segment| segment.entry.end_offset <= limit) {
                editor.list(segment);
                count += 1;
            }
        }
        if count == 0 {
            return Ok(None);
        }
        let bytes = editor.manifest.bytes() - current.bytes();
        self.commit_upload(writer, editor, self.draft()).await?;
        let mut staged = self.staged.lock();
        staged.segments.drain(..count).map(|segment| segment.draft).for_each(Draft::end_commit);
        staged.snapshot = snapshot_name(&self.manifest());
        Ok(Some(bytes))
    }
}

impl Staged {
    /// Drops what does not follow on from `manifest`, as after a purge or a commit whose outcome was unknown.
    fn follow(&mut self, manifest: &Manifest) {
        let snapshot = snapshot_name(manifest);
        let is_next = self.segments.front().is_some_and(|first| first.entry.base_offset == manifest.end_offset);
        if !is_next || self.snapshot != snapshot {
            *self = Self { segments: VecDeque::new(), snapshot };
        }
    }
}

fn snapshot_name(manifest: &Manifest) -> Option<String> {
    manifest.snapshot.as_ref().map(|snapshot| snapshot.name.clone())
}

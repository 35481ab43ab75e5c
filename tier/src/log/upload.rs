//! Copies sealed segments to the bucket.

use std::sync::Arc;

use futures::future::join_all;
use tierlog_hot::batch::{self, Header, Marker};
use tierlog_hot::{Aborted, LogError, LogState, Region, Segment, Wait};

use super::editor::Editor;
use super::{TieredLog, Writer};
use crate::draft::Draft;
use crate::manifest::{Manifest, Snapshot};
use crate::{NewSegment, SegmentEnd, TierError, blocking};

/// How much of a segment is read from disk at a time.
const READ_BYTES: usize = 1 << 20;
/// A backlog of small segments shares commits, each for at most this many segments and bytes.
const RUN_SEGMENTS: usize = 65;
const RUN_BYTES: u64 = 8 << 20;
const PARALLEL_SEGMENTS: usize = 8;

/// What a segment is to its commit.
pub(super) enum Role<'a> {
    /// Only the first may bring a new snapshot of the producers.
    First(Option<&'a Snapshot>),
    Later(Option<&'a Snapshot>),
    /// It is the only one, and stops early. `state` is the log's where it begins.
    Part {
        current: &'a Manifest,
        until: i64,
        state: LogState,
    },
}

impl TieredLog {
    /// Bytes in sealed segments that the bucket lacks.
    pub fn upload_backlog_bytes(&self) -> u64 {
        let (from, hot) = (self.upload_offset(), self.hot());
        let pending =
            hot.segments().rev().map(|segment| segment.extent()).take_while(|extent| extent.end_offset > from);
        pending.filter(|extent| extent.end_offset <= hot.sealed_offset()).map(|extent| extent.bytes).sum()
    }

    /// Everything below this offset is in the bucket, or purged.
    pub fn upload_offset(&self) -> i64 {
        self.manifest().end_offset.max(self.retained_offset())
    }

    /// Uploads and commits the next sealed segment that ends at or below `stable_offset`, or the next few if they are
    /// small. Returns their size, if there were any.
    pub async fn upload_next(self: &Arc<Self>, stable_offset: i64) -> Result<Option<u64>, TierError> {
        if self.next_to_upload(stable_offset).is_none() {
            return Ok(None);
        }
        let mut writer = self.writer.lock().await;
        let current = self.claim_with(&mut writer).await?;
        if let Some(bytes) = self.list_staged(&mut writer, &current, stable_offset).await? {
            return Ok(Some(bytes));
        }
        let Some((from, run)) = self.next_to_upload(stable_offset) else { return Ok(None) };
        // The first goes alone, so that a bucket in trouble gets one request.
        let first = match self.upload(run[0].clone(), from, Role::First(current.snapshot.as_ref())).await {
            // The segment has been purged meanwhile, and its files with it.
            Err(TierError::Local(_)) if self.retained_offset() >= run[0].extent().end_offset => return Ok(Some(0)),
            // Deleting its records is the way past a damaged segment.
            Err(error @ TierError::Local(_))
                if error.is_damage() && self.start_offset() >= run[0].extent().end_offset =>
            {
                tracing::warn!(%error, "deleted records up to the end of a damaged segment cannot be brought back");
                let (log, offset) = (self.clone(), run[0].extent().end_offset);
                return blocking(move || log.purge_below(offset)).await.map(|()| Some(0));
            }
            uploaded => uploaded?,
        };
        let mut editor = Editor::new(&self.tier, &self.folder, &current);
        let mut draft = editor.append(first);
        let snapshot = editor.manifest.snapshot.clone();
        // A failure ends the run. If it lasts, the next call begins with that segment and reports it.
        'run: for group in run[1..].chunks(PARALLEL_SEGMENTS) {
            let uploads = group
                .iter()
                .map(|segment| self.upload(segment.clone(), segment.base_offset(), Role::Later(snapshot.as_ref())));
            for uploaded in join_all(uploads).await {
                let Ok(uploaded) = uploaded else { break 'run };
                draft.absorb(editor.append(uploaded));
            }
        }

        let bytes = editor.manifest.bytes() - current.bytes();
        // Records purged before they were uploaded leave a hole, which must lie below the start.
        if from > current.end_offset {
            editor.start_at(from).await?;
        }
        self.commit_upload(&mut writer, editor, draft).await.map(|()| Some(bytes))
    }

    /// Uploads what lies below `stable_offset` of a sealed segment that an open transaction holds back. The state at
    /// that offset follows from the last upload's, so there must be one, unless this is the log's beginning.
    pub async fn upload_stable_part(self: &Arc<Self>, stable_offset: i64) -> Result<(), TierError> {
        let mut writer = self.writer.lock().await;
        let current = self.claim_with(&mut writer).await?;
        let from = current.end_offset;
        let segment = self.hot().sealed_from(from).next().cloned();
        let is_cut =
            |segment: &Arc<Segment>| segment.base_offset() <= from && stable_offset < segment.extent().end_offset;
        let is_due = self.retained_offset() <= from && from < stable_offset;
        let Some(segment) = segment.filter(|segment| is_due && is_cut(segment)) else {
            return Ok(());
        };
        let state = match self.tier.log_end(&self.folder, &current).await? {
            Some(end) => end.state,
            None if from == 0 => LogState::default(),
            None => return Ok(()),
        };
        let part = self.upload(segment, from, Role::Part { current: &current, until: stable_offset, state }).await?;
        let mut editor = Editor::new(&self.tier, &self.folder, &current);
        let draft = editor.append(part);
        self.commit_upload(&mut writer, editor, draft).await
    }

    /// Reads all that the bucket lacks, as an upload would. Blocks.
    pub fn verify_pending(&self) -> Result<(), TierError> {
        let (offset, segments) = (self.upload_offset(), Vec::from_iter(self.hot().segments().cloned()));
        for segment in segments {
            let (from, until) = (offset.max(segment.base_offset()), segment.extent().end_offset);
            if from < until {
                // Marks it as open, so that its files are closed again.
                self.hot().segment_at(from);
                let mut source =
                    Source::new(segment.locate(from..until, usize::MAX, true, Wait::ForDisk)?, from, until);
                while source.refill().map(|()| !source.batches.is_empty())? {}
            }
        }
        Ok(())
    }

    pub(super) async fn commit_upload(
        self: &Arc<Self>,
        writer: &mut Writer,
        mut editor: Editor<'_>,
        draft: Draft,
    ) -> Result<(), TierError> {
        editor.manifest.last_epoch = self.hot().epochs().epoch_at(editor.manifest.end_offset - 1);
        self.commit(writer, editor, draft).await
    }

    /// The offset to start from, and the segments for one commit.
    fn next_to_upload(&self, stable_offset: i64) -> Option<(i64, Vec<Arc<Segment>>)> {
        // Eviction follows the start, so that is read under the local log's lock.
        let hot = self.hot();
        let (from, limit) = (self.upload_offset().max(hot.start_offset()), hot.sealed_offset().min(stable_offset));
        let (mut run, mut bytes) = (Vec::new(), 0);
        for segment in hot.sealed_from(from).take(RUN_SEGMENTS) {
            let extent = segment.extent();
            bytes += extent.bytes;
            if extent.end_offset > limit || (bytes > RUN_BYTES && !run.is_empty()) {
                break;
            }
            run.push(segment.clone());
        }
        (!run.is_empty()).then_some((from, run))
    }

    /// Uploads `segment` from the batch that holds `from`, verifying every batch on the way.
    pub(super) async fn upload(
        &self,
        segment: Arc<Segment>,
        from: i64,
        mut role: Role<'_>,
    ) -> Result<NewSegment, TierError> {
        let extent = segment.extent();
        let until = if let Role::Part { until, .. } = role { until } else { extent.end_offset };
        let aborted = Aborted::overlapping(self.hot().aborts(), from..until).copied().collect();
        // Marks it as open, so that its files are closed again.
        self.hot().segment_at(from);
        let located = segment.clone();
        let region = blocking(move || located.locate(from..until, usize::MAX, true, Wait::ForDisk)).await?;

        let mut source = Source::new(region, from, until).refilled().await?;
        let mut writer = self.segment_writer(Header::parse(&source.batches).map_or(from, |first| first.base_offset));
        while !source.batches.is_empty() {
            self.check_usable()?;
            if let Role::Part { state, .. } = &mut role {
                for batch in batch::batches(&source.batches).flatten() {
                    let marker = Marker::read(&batch).map_err(|error| LogError::damaged(&*source.path, error))?;
                    state.record(&batch.header, marker.as_ref(), extent.last_append_ms);
                }
            }
            writer.write(std::mem::take(&mut source.batches).into()).await?;
            source = source.refilled().await?;
        }
        let end = match role {
            Role::First(snapshot) => {
                writer.end_with(&blocking(move || segment.state_at_end()).await?, snapshot).await?
            }
            Role::Later(snapshot) => {
                let snapshot = snapshot.cloned();
                blocking(move || segment.state_at_end().map(|state| SegmentEnd::new(&state, snapshot.as_ref()))).await?
            }
            Role::Part { current, state, .. } => writer.end_with(&state, current.snapshot.as_ref()).await?,
        };
        // Other processes will compare these with the time of day, which the steady clock may have begun far from.
        let (clock, steady_ms) = (&self.tier.clock, self.tier.clock.steady_ms());
        let error_ms = steady_ms.max(clock.earliest_ms()).min(clock.latest_ms()) - steady_ms;
        let arrival = |ms: i64| ms.min(steady_ms).saturating_add(error_ms);
        writer.finish((arrival(extent.first_append_ms), arrival(extent.last_append_ms)), end, aborted).await
    }
}

/// Reads a local segment in pieces of whole, sound batches.
pub(super) struct Source {
    path: Arc<std::path::Path>,
    scanner: tierlog_hot::Scanner,
    next_offset: i64,
    end_offset: i64,
    is_first: bool,
    batches: Vec<u8>,
}

impl Source {
    pub fn new(region: Region, next_offset: i64, end_offset: i64) -> Self {
        let path = region.path.clone();
        Self { path, scanner: region.scan(), next_offset, end_offset, is_first: true, batches: Vec::new() }
    }

    /// With the offset at which it ends. Blocks.
    pub fn into_first_piece(mut self) -> Result<(Vec<u8>, i64), LogError> {
        self.refill().map(|()| (self.batches, self.next_offset))
    }

    async fn refilled(mut self) -> Result<Self, LogError> {
        blocking(move || self.refill().map(|()| self)).await
    }

    fn refill(&mut self) -> Result<(), LogError> {
        // No checksum covers a batch's base offset.
        let broken_at = |offset| LogError::damaged(&*self.path, format!("its offsets break off at {offset}"));
        self.batches.clear();
        // Growing by steps would copy.
        let room = self.scanner.remaining_bytes().min(2 * READ_BYTES);
        while self.batches.len() < READ_BYTES {
            let Some(batch) = self.scanner.next_batch()? else {
                return if self.next_offset == self.end_offset { Ok(()) } else { Err(broken_at(self.next_offset)) };
            };
            let base_offset = batch.header.base_offset;
            if base_offset > self.next_offset || (base_offset < self.next_offset && !self.is_first) {
                return Err(broken_at(self.next_offset));
            }
            (self.next_offset, self.is_first) = (batch.header.end_offset(), false);
            if self.batches.is_empty() {
                self.batches.reserve(room);
            }
            self.batches.extend_from_slice(batch.bytes());
        }
        Ok(())
    }
}

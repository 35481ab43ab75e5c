//! Streams segments from the bucket through a sieve, and back.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use tierlog_hot::batch::BatchError;
use tierlog_tier::manifest::{Cleaning, Entry};
use tierlog_tier::{TierError, blocking};

use super::Cleaner;
use super::sieve::{Garbage, Sieve};

/// Pieces of one segment that are being sifted at once.
const PARALLEL_PIECES: usize = 2;

impl Cleaner<'_> {
    pub(super) async fn scan(
        &self,
        segment: &Entry,
        offsets: Range<i64>,
    ) -> Result<BoxStream<'_, Result<Bytes, TierError>>, TierError> {
        let pieces = self.log.tier().scan(self.log.folder(), segment, offsets).await?;
        let count = |piece: Result<Bytes, TierError>| {
            self.log.check_usable()?;
            piece.inspect(|piece| _ = self.stats.read_bytes.fetch_add(piece.len() as u64, Relaxed))
        };
        Ok(pieces.map(count).boxed())
    }

    /// The bytes of garbage if they can stay, or `None` as soon as the segment proves worth a rewrite.
    pub(super) async fn survey(
        &self,
        segment: &Entry,
        offsets: Range<i64>,
        sieve: &Arc<Sieve>,
        worthwhile_bytes: u64,
    ) -> Result<Option<u64>, TierError> {
        let (mut pieces, mut garbage) = (self.scan(segment, offsets).await?, Garbage::default());
        while let Some(piece) = pieces.try_next().await? {
            let sieve = sieve.clone();
            garbage += blocking(move || sieve.survey(&piece)).await.map_err(|error| self.unreadable(segment, error))?;
            if garbage.is_urgent || (garbage.records > 0 && garbage.bytes >= worthwhile_bytes) {
                return Ok(None);
            }
        }
        // The estimate may round to nothing, which must not read as no garbage.
        Ok(Some(garbage.bytes.max(garbage.records)))
    }

    /// Replaces the neighbours `old` by one segment of what passes the sieve. Returns how many records did not,
    /// or `None` if the policy changed or one of `old` went meanwhile.
    pub(super) async fn rewrite(
        &self,
        old: &[Entry],
        sieve: &Arc<Sieve>,
        progress: impl FnOnce(&mut Cleaning),
    ) -> Result<Option<u64>, TierError> {
        let (first, last) = (&old[0], &old[old.len() - 1]);
        let (mut writer, mut removed, end_offset) = (self.log.segment_writer(first.base_offset), 0, last.end_offset);
        for segment in old {
            let sift = |piece: Bytes| {
                let sieve = sieve.clone();
                async move {
                    let sifted = blocking(move || sieve.filter(&piece, end_offset)).await;
                    sifted.map_err(|error| self.unreadable(segment, error))
                }
            };
            let mut pieces = self.scan(segment, segment.offsets()).await?.map_ok(sift).try_buffered(PARALLEL_PIECES);
            while let Some((batches, garbage)) = pieces.try_next().await? {
                writer.write(&batches).await?;
                removed += garbage.records;
            }
        }

        let state = self.log.tier().segment_index(self.log.folder(), last).await?.state.clone();
        let new = writer.finish((first.first_append_ms, last.last_append_ms), state).await?;
        self.stats.written_bytes.fetch_add(new.entry.bytes, Relaxed);
        let is_swapped = self.may_go_on() && self.log.swap(old, new, progress).await?;
        self.stats.removed_records.fetch_add(if is_swapped { removed } else { 0 }, Relaxed);
        Ok(is_swapped.then_some(removed))
    }

    pub(super) fn unreadable(&self, segment: &Entry, error: BatchError) -> TierError {
        TierError::damaged(format!("{}/{}.log", self.log.folder().as_str(), segment.name), error)
    }
}

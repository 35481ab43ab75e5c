//! The one reader that spans both tiers. No answer depends on where the records are.

use std::io::ErrorKind;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use tierlog_hot::batch::{self, HEADER_LEN, Header, NO_TIMESTAMP, TimestampMatch};
use tierlog_hot::{Aborted, LogError, Region, Segment, Wait};

use super::TieredLog;
use crate::cold::ReadRequest;
use crate::cold::{ColdRead, resolve};
use crate::manifest::{Entry, Manifest};
use crate::{Miss, PendingLoad, TierError, blocking};

const SCAN_BYTES: usize = 1 << 20;

/// Whole batches, starting with the one that holds the requested offset.
#[derive(Debug, Clone, Default)]
pub enum Records {
    #[default]
    None,
    /// In the page cache, ready for `sendfile`.
    Hot(Region),
    Cold(Vec<Bytes>),
}

impl Records {
    pub fn len(&self) -> usize {
        match self {
            Self::None => 0,
            Self::Hot(region) => region.len(),
            Self::Cold(pieces) => pieces.iter().map(Bytes::len).sum(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

#[derive(Debug)]
pub enum Read {
    Ready {
        records: Records,
        /// More may follow at once, so there is no point in waiting for a fuller answer.
        has_more: bool,
        /// The aborted transactions that overlap the records, in the order of their markers.
        aborted: Vec<Aborted>,
    },
    /// The records are on their way from the bucket. Read again once this completes.
    Loading(PendingLoad),
    OutOfRange,
}

impl Read {
    pub(super) fn of_cold(outcome: Result<ColdRead, Miss>) -> Result<Self, TierError> {
        match outcome {
            Ok(ColdRead { pieces, aborted, .. }) => {
                Ok(Self::Ready { records: Records::Cold(pieces), has_more: true, aborted })
            }
            Err(Miss::Loading(arrival)) => Ok(Self::Loading(arrival)),
            Err(Miss::Failed(error)) => Err(error),
        }
    }
}

pub(super) enum Location {
    Hot(Arc<Segment>),
    /// With the offset from which the disk serves.
    Cold(Arc<Manifest>, i64),
    Nowhere,
}

struct Snapshot {
    local: Vec<Arc<Segment>>,
    manifest: Arc<Manifest>,
    /// The offset from which the local segments are to be used.
    seam: i64,
}

impl TieredLog {
    /// Waits for the disk, but never for the bucket.
    pub async fn read(&self, request: ReadRequest) -> Result<Read, TierError> {
        self.check_usable()?;
        if request.offset < self.start_offset() { Ok(Read::OutOfRange) } else { self.read_retained(request).await }
    }

    /// The same for another replica, which keeps the recoverable records too.
    pub async fn read_retained(&self, request: ReadRequest) -> Result<Read, TierError> {
        loop {
            let segment = match self.place_of(request.offset)? {
                Location::Nowhere => return Ok(Read::OutOfRange),
                _ if request.offset >= request.limit_offset || (request.max_bytes == 0 && !request.at_least_one) => {
                    return Ok(Read::Ready { records: Records::None, has_more: false, aborted: Vec::new() });
                }
                Location::Hot(segment) => segment,
                Location::Cold(manifest, seam) => {
                    return Read::of_cold(self.tier.cold.read(&self.folder, &manifest.entries, seam, &request, None));
                }
            };
            let extent = segment.extent();
            let region = match read_hot(segment, request).await {
                Err(error) if self.was_evicted(&error, request.offset) => continue,
                region => region?,
            };
            let offsets = request.offset..request.limit_offset.min(extent.end_offset);
            if let Some(aborted) = self.aborted_among(&region, offsets, extent.bytes).await? {
                let has_more = extent.end_offset < request.limit_offset;
                return Ok(Read::Ready { records: Records::Hot(region), has_more, aborted });
            }
        }
    }

    /// The aborted transactions that overlap `region`, which holds the start of `offsets`.
    /// `None` if its segment has been evicted meanwhile, and they with it.
    async fn aborted_among(
        &self,
        region: &Region,
        mut offsets: Range<i64>,
        segment_bytes: u64,
    ) -> Result<Option<Vec<Aborted>>, TierError> {
        let has_any = Aborted::overlapping(self.hot().aborts(), offsets.clone()).next().is_some();
        if has_any && region.range.end < segment_bytes {
            let next = Region { range: region.range.end..region.range.end + HEADER_LEN as u64, ..region.clone() };
            let next = if next.is_cached() { next.read() } else { blocking(move || next.read()).await };
            offsets.end = Header::parse(&next?).map_or(offsets.end, |next| next.base_offset.min(offsets.end));
        }
        let hot = self.hot();
        Ok((offsets.start >= hot.start_offset())
            .then(|| Aborted::overlapping(hot.aborts(), offsets).copied().collect()))
    }

    /// A copy of what [`read`](Self::read) returns, waiting for the bucket if need be. `None` if out of range.
    pub async fn read_bytes(&self, request: ReadRequest) -> Result<Option<Vec<u8>>, TierError> {
        loop {
            return Ok(match self.read(request).await? {
                Read::Ready { records: Records::None, .. } => Some(Vec::new()),
                Read::Ready { records: Records::Hot(region), .. } => Some(blocking(move || region.read()).await?),
                Read::Ready { records: Records::Cold(pieces), .. } => Some(pieces.concat()),
                Read::OutOfRange => None,
                Read::Loading(arrival) => {
                    arrival.await;
                    continue;
                }
            });
        }
    }

    pub(super) fn place_of(&self, offset: i64) -> Result<Location, TierError> {
        self.check_usable()?;
        // Eviction follows the manifest and the start, so these are read after the local log.
        let (segment, local_start, end_offset) = {
            let mut hot = self.hot();
            (hot.segment_at(offset), hot.start_offset(), hot.end_offset())
        };
        let manifest = self.manifest();
        let seam = local_start.max(manifest.cleaning.rewritten_offset);
        match segment {
            _ if offset < self.retained_offset() || offset > end_offset => Ok(Location::Nowhere),
            Some(segment) if offset >= seam => Ok(Location::Hot(segment)),
            _ if offset < manifest.end_offset => Ok(Location::Cold(manifest, seam)),
            _ => Err(self.manifest_unknown()),
        }
    }

    fn manifest_unknown(&self) -> TierError {
        TierError::Unavailable(format!(
            "the manifest of {} has not been read from the bucket yet",
            self.folder.as_str()
        ))
    }

    /// Whether the file has been evicted, or has moved to another directory, so that looking again will help.
    fn was_evicted(&self, error: &LogError, offset: i64) -> bool {
        drop(self.switching.lock());
        let hot = self.hot();
        let has_moved = matches!(error, LogError::Io { path, .. } if !path.starts_with(hot.dir()));
        error.is_not_found() && (offset < hot.start_offset() || has_moved)
    }

    fn snapshot(&self) -> Result<Snapshot, TierError> {
        self.check_usable()?;
        let local: Vec<_> = self.hot().segments().cloned().collect();
        let manifest = self.manifest();
        let seam = local[0].base_offset().max(manifest.cleaning.rewritten_offset);
        if seam > manifest.end_offset.max(self.start_offset()) {
            return Err(self.manifest_unknown());
        }
        Ok(Snapshot { local, manifest, seam })
    }

    /// The first record whose timestamp is at least `target`.
    pub async fn find_timestamp(&self, target: i64) -> Result<Option<TimestampMatch>, TierError> {
        let mut from = 0;
        'search: loop {
            let Snapshot { local, manifest, seam } = self.snapshot()?;
            from = from.max(self.start_offset());
            if from < seam {
                let entries = &manifest.entries;
                match self.tier.cold.find_timestamp_below(&self.folder, entries, target, &mut from, seam) {
                    Ok(None) => from = from.max(seam),
                    Ok(found) => return Ok(found),
                    Err(Miss::Failed(error)) => return Err(error),
                    Err(Miss::Loading(arrival)) => {
                        arrival.await;
                        continue;
                    }
                }
            }
            for segment in local {
                let extent = segment.extent();
                if extent.max_timestamp < target || extent.end_offset <= from {
                    continue;
                }
                // Marks it as open, so that its files are closed again.
                self.hot().segment_at(extent.base_offset);
                match blocking(move || segment.find_timestamp(target, from)).await {
                    Ok(None) => {}
                    Err(error) if self.was_evicted(&error, extent.base_offset) => continue 'search,
                    found => return Ok(found?),
                }
            }
            return Ok(None);
        }
    }

    /// The first of the records with the greatest timestamp.
    pub async fn find_max_timestamp(&self) -> Result<Option<TimestampMatch>, TierError> {
        let Snapshot { local, manifest, .. } = self.snapshot()?;
        let start = self.start_offset();
        // The segment at the start may owe its maximum to a deleted record, so it is the one that gets read.
        let (mut greatest, mut partly_deleted) = (NO_TIMESTAMP, (NO_TIMESTAMP, start));
        let mut note = |offsets: Range<i64>, max_timestamp: i64| match offsets {
            _ if offsets.start >= start => greatest = greatest.max(max_timestamp),
            _ if offsets.end > start => partly_deleted = (max_timestamp, offsets.end),
            _ => {}
        };
        let mut entries = manifest.entries.clone();
        while let Some(entry) = entries.pop() {
            if !entry.is_segment() && entry.base_offset < start && start < entry.end_offset {
                entries.extend(resolve(|| self.tier.cold.page(&self.folder, &entry)).await?.entries.iter().cloned());
            } else {
                note(entry.offsets(), entry.max_timestamp);
            }
        }
        for extent in local.iter().map(|segment| segment.extent()).filter(|e| e.end_offset > manifest.end_offset) {
            note(extent.base_offset..extent.end_offset, extent.max_timestamp);
        }
        if partly_deleted.0 > greatest {
            greatest = greatest.max(self.max_timestamp_in(start..partly_deleted.1).await?);
        }
        if greatest == NO_TIMESTAMP { Ok(None) } else { self.find_timestamp(greatest).await }
    }

    async fn max_timestamp_in(&self, offsets: Range<i64>) -> Result<i64, TierError> {
        let (mut greatest, mut offset, mut scratch) = (NO_TIMESTAMP, offsets.start, Vec::new());
        let damaged = |error| TierError::damaged(self.folder.as_str(), error);
        let limit_offset = self.hot().end_offset();
        while offset < offsets.end {
            let request = ReadRequest { offset, limit_offset, max_bytes: SCAN_BYTES, at_least_one: true };
            let Some(bytes) = self.read_bytes(request).await?.filter(|bytes| !bytes.is_empty()) else { break };
            for batch in batch::batches(&bytes) {
                let batch = batch.map_err(damaged)?;
                offset = batch.header.end_offset();
                if batch.header.base_offset >= offsets.start {
                    greatest = greatest.max(batch.header.max_timestamp);
                    continue;
                }
                for record in batch.records(&mut scratch).map_err(damaged)? {
                    let record = record.map_err(damaged)?;
                    greatest = greatest.max(if record.offset >= offsets.start { record.timestamp } else { greatest });
                }
            }
        }
        Ok(greatest)
    }

    /// The first segment of `manifest` for which `wanted` holds. Pages for which it does not hold are skipped.
    pub async fn find_segment(
        &self,
        manifest: &Manifest,
        wanted: impl Fn(&Entry) -> bool,
    ) -> Result<Option<Entry>, TierError> {
        resolve(|| self.tier.cold.find_segment(&self.folder, &manifest.entries, &wanted)).await
    }

    /// The first `limit` segments of `manifest` that overlap `offsets`.
    pub async fn segments(
        &self,
        manifest: &Manifest,
        offsets: Range<i64>,
        limit: usize,
    ) -> Result<Vec<Entry>, TierError> {
        let (mut segments, mut offset) = (Vec::new(), offsets.start);
        while segments.len() < limit && offset < offsets.end {
            let wanted = |entry: &Entry| entry.end_offset > offset && entry.base_offset < offsets.end;
            let Some(segment) = self.find_segment(manifest, wanted).await? else { break };
            offset = segment.end_offset;
            segments.push(segment);
        }
        Ok(segments)
    }
}

/// Stays on this thread if the page cache has everything.
async fn read_hot(segment: Arc<Segment>, request: ReadRequest) -> Result<Region, LogError> {
    let ReadRequest { offset, limit_offset, max_bytes, at_least_one } = request;
    match segment.locate(offset..limit_offset, max_bytes, at_least_one, Wait::Never) {
        Ok(region) if region.is_cached() => return Ok(region),
        Err(error) if error.io_kind() != Some(ErrorKind::WouldBlock) => return Err(error),
        _ => {}
    }
    blocking(move || {
        let region = segment.locate(offset..limit_offset, max_bytes, at_least_one, Wait::ForDisk)?;
        region.warm().map(|()| region)
    })
    .await
}

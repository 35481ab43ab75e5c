//! Finds batches in a segment by offset, size and time.

use std::io;
use std::ops::Range;

use super::{Indexes, OFFSET_INDEX, Region, Segment, TIME_INDEX, damaged_at};
use crate::batch::{HEADER_LEN, Header, TimestampMatch};
use crate::{AtPath, LogError};

/// With the default index interval, one read of this size reaches the next indexed batch.
const WALK_BYTES: usize = 4096 + 2 * HEADER_LEN;

/// Whether a read may wait for the disk.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    /// Fail with `WouldBlock` instead. For threads that serve the network.
    Never,
    ForDisk,
}

impl Segment {
    /// The batches that hold `offsets`, as many as fit in `max_bytes`. With `at_least_one`, the first may exceed it.
    pub fn locate(
        &self,
        offsets: Range<i64>,
        max_bytes: usize,
        at_least_one: bool,
        wait: Wait,
    ) -> Result<Region, LogError> {
        let extent = self.extent();
        let mut region = Region { file: self.open_for(wait)?, path: self.path.clone(), range: 0..extent.bytes };
        let (start, first_len) = self.seek(&region, offsets.start, wait)?;
        let mut end =
            if offsets.end < extent.end_offset { self.seek(&region, offsets.end, wait)?.0 } else { extent.bytes };

        let limit = start.saturating_add(max_bytes as u64);
        if end > limit && first_len >= max_bytes {
            end = if at_least_one || first_len == max_bytes { start + first_len as u64 } else { start };
        } else if end > limit {
            let near = self.with_indexes(|indexes| indexes.position_near(limit))?.max(start);
            end = walk(&region, near, wait, |position, batch| position + batch.len as u64 > limit)?.0;
        }
        region.range = start..end.max(start);
        Ok(region)
    }

    /// The first record at or after offset `from` whose timestamp reaches `target`.
    pub fn find_timestamp(&self, target: i64, from: i64) -> Result<Option<TimestampMatch>, LogError> {
        let extent = self.extent();
        if extent.max_timestamp < target || extent.end_offset <= from {
            return Ok(None);
        }
        let near = self.base_offset + self.with_indexes(|indexes| indexes.offset_near_time(target))?;
        let mut scanner = self.locate(near.max(from)..extent.end_offset, usize::MAX, true, Wait::ForDisk)?.scan();
        loop {
            let position = scanner.position();
            let Some(batch) = scanner.next_batch()? else { return Ok(None) };
            let found = batch.find_timestamp(target, from).map_err(|error| damaged_at(&self.path, position, error))?;
            if found.is_some() {
                return Ok(found);
            }
        }
    }

    /// Opening a sealed segment and touching its mapped index may both wait for the disk.
    fn open_for(&self, wait: Wait) -> Result<std::sync::Arc<dyn crate::disk::DiskFile>, LogError> {
        if wait == Wait::ForDisk {
            return self.file();
        }
        let state = self.state.lock();
        let is_warm = state.growing.is_some() || state.mapped.is_some();
        state.file.clone().filter(|_| is_warm).ok_or(io::ErrorKind::WouldBlock.into()).at(&self.path)
    }

    /// The position and length of the first batch that ends after `offset`.
    fn seek(&self, whole: &Region, offset: i64, wait: Wait) -> Result<(u64, usize), LogError> {
        let near = self.with_indexes(|indexes| indexes.position_near_offset(offset - self.base_offset))?;
        walk(whole, near, wait, |_, batch| batch.end_offset() > offset)
    }

    fn with_indexes<T>(&self, look_up: impl FnOnce(Indexes<&[u8]>) -> T) -> Result<T, LogError> {
        let state = self.state.lock();
        if let Some(growing) = &state.growing {
            return Ok(look_up(growing.as_slices()));
        }
        let mapped = state.mapped.clone();
        drop(state);
        let mapped = match mapped {
            Some(mapped) => mapped,
            None => {
                let mapped = Indexes { offsets: self.map_index(OFFSET_INDEX)?, times: self.map_index(TIME_INDEX)? };
                self.state.lock().mapped = Some(mapped.clone());
                mapped
            }
        };
        Ok(look_up(mapped.as_slices()))
    }

    fn map_index(&self, extension: &str) -> Result<bytes::Bytes, LogError> {
        let path = self.path.with_extension(extension);
        let bytes = self.disk.open(&path).and_then(|file| file.map()).at(&path)?;
        // Take the page faults now, on a thread that may wait, so that later look-ups need not.
        std::hint::black_box(bytes.iter().step_by(4096).fold(0, |sum, byte| sum ^ byte));
        Ok(bytes)
    }
}

/// Steps from header to header until `stop`. Returns that batch's position and length, or the region's end and 0.
fn walk(
    region: &Region,
    mut position: u64,
    wait: Wait,
    stop: impl Fn(u64, &Header) -> bool,
) -> Result<(u64, usize), LogError> {
    let end = region.range.end;
    let mut buffer = [0; WALK_BYTES];
    let mut held = position..position;
    while position < end {
        if position + HEADER_LEN as u64 > held.end {
            held = position..end.min(position + WALK_BYTES as u64);
            let window = &mut buffer[..(held.end - held.start) as usize];
            match wait {
                Wait::Never if region.file.read_cached_at(window, position) => Ok(()),
                Wait::Never => Err(io::ErrorKind::WouldBlock.into()),
                Wait::ForDisk => region.file.read_at(window, position),
            }
            .at(&region.path)?;
        }
        let window = &buffer[(position - held.start) as usize..(held.end - held.start) as usize];
        let batch = Header::parse(window).map_err(|error| damaged_at(&region.path, position, error))?;
        if position + batch.len as u64 > end {
            return Err(damaged_at(&region.path, position, "a batch runs past the end of the segment"));
        }
        if stop(position, &batch) {
            return Ok((position, batch.len));
        }
        position += batch.len as u64;
    }
    Ok((end, 0))
}

//! Kafka's sparse indexes, byte for byte.
//!
//! An offset entry is a batch's last offset (relative to the segment) and its position. A time entry is the greatest
//! timestamp so far and the last offset of the batch that first reached it.

use super::Extent;

const OFFSET_ENTRY: usize = 8;
const TIME_ENTRY: usize = 12;

/// Both indexes of a segment: growing in memory, or mapped from their files.
#[derive(Debug, Clone, Default)]
pub(crate) struct Indexes<B> {
    pub offsets: B,
    pub times: B,
}

fn split_offset_entry(entry: &[u8; OFFSET_ENTRY]) -> (i64, u64) {
    let both = u64::from_be_bytes(*entry);
    ((both >> 32) as i64, both & u64::from(u32::MAX))
}

fn split_time_entry(&[a, b, c, d, e, f, g, h, w, x, y, z]: &[u8; TIME_ENTRY]) -> (i64, i64) {
    (i64::from_be_bytes([a, b, c, d, e, f, g, h]), u32::from_be_bytes([w, x, y, z]).into())
}

/// The last entry for which `before` holds.
fn last_where<const N: usize>(index: &[u8], before: impl FnMut(&[u8; N]) -> bool) -> Option<&[u8; N]> {
    let entries = index.as_chunks().0;
    entries[..entries.partition_point(before)].last()
}

impl<B: AsRef<[u8]>> Indexes<B> {
    pub fn as_slices(&self) -> Indexes<&[u8]> {
        Indexes { offsets: self.offsets.as_ref(), times: self.times.as_ref() }
    }

    /// A batch position at or before the batch that holds `relative_offset`.
    pub fn position_near_offset(&self, relative_offset: i64) -> u64 {
        last_where(self.offsets.as_ref(), |entry| split_offset_entry(entry).0 <= relative_offset)
            .map_or(0, |entry| split_offset_entry(entry).1)
    }

    /// A batch position at or before `position`.
    pub fn position_near(&self, position: u64) -> u64 {
        last_where(self.offsets.as_ref(), |entry| split_offset_entry(entry).1 <= position)
            .map_or(0, |entry| split_offset_entry(entry).1)
    }

    /// A relative offset below which every timestamp is under `timestamp`.
    pub fn offset_near_time(&self, timestamp: i64) -> i64 {
        last_where(self.times.as_ref(), |entry| split_time_entry(entry).0 < timestamp)
            .map_or(0, |entry| split_time_entry(entry).1)
    }
}

impl Indexes<Vec<u8>> {
    /// Indexes the batch at `position` if it is time to. `extent` already includes that batch.
    pub fn note_batch(&mut self, extent: &Extent, position: u64, interval_bytes: u32) {
        let last_indexed = self.offsets.last_chunk().map_or(0, |entry| split_offset_entry(entry).1);
        if position.saturating_sub(last_indexed) > interval_bytes.into() {
            self.offsets.extend(((extent.end_offset - 1 - extent.base_offset) as u32).to_be_bytes());
            self.offsets.extend((position as u32).to_be_bytes());
            self.note_max_timestamp(extent);
        }
    }

    /// Adds a time entry if the greatest timestamp has grown, and says whether it had.
    pub fn note_max_timestamp(&mut self, extent: &Extent) -> bool {
        let last_indexed = self.times.last_chunk().map_or(-1, |entry| split_time_entry(entry).0);
        let grown = extent.max_timestamp > last_indexed;
        if grown {
            self.times.extend(extent.max_timestamp.to_be_bytes());
            self.times.extend(((extent.offset_of_max_timestamp - extent.base_offset) as u32).to_be_bytes());
        }
        grown
    }
}

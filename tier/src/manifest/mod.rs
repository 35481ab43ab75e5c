//! A partition's manifest: which segments the bucket holds.
//!
//! The root lives in a journal and lists a bounded number of entries in offset order. An entry is a segment, or an
//! immutable page of further entries with their totals. A change rewrites the root and a few pages, however many
//! segments there are. The first entry is always a segment, so retention can rule itself out without a request.

mod deletions;
#[cfg(test)]
mod tests;

use std::ops::Range;

pub use deletions::{Cut, Deletions};
use serde::{Deserialize, Serialize};
use tierlog_hot::batch::NO_TIMESTAMP;
use tierlog_hot::format::{Document, MAX_DOCUMENT_BYTES, are_plausible};

pub(crate) const NOT_AS_LISTED: &str = "it does not match the manifest";

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    /// Records below it are gone for good, although the first segment may still hold some.
    pub start_offset: i64,
    /// Where the next upload starts.
    pub end_offset: i64,
    /// The leader epoch that wrote the last uploaded record.
    pub last_epoch: Option<i32>,
    pub entries: Vec<Entry>,
    /// No longer listed, and waiting to be deleted; oldest first. A long tail is moved out into a list.
    pub retired: Vec<Retired>,
    pub cleaning: Cleaning,
    #[serde(default)]
    pub deletions: Deletions,
    /// The producers that the last segment's end builds on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<Snapshot>,
}

/// An object with all producers as of `offset`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub name: String,
    pub offset: i64,
    /// How many producers the later segments have listed, all together.
    pub listed_since: u64,
}

impl Document for Manifest {
    const KIND: &'static str = "manifest";
    const VERSION: u32 = 3;
    const OLDEST_VERSION: u32 = 1;

    fn is_plausible(&self) -> bool {
        let Cleaning { clean_offset, exact_offset, rewritten_offset, leftover_bytes, rewrites, .. } = self.cleaning;
        are_plausible([self.start_offset, self.end_offset, clean_offset, exact_offset, rewritten_offset])
            && are_plausible([leftover_bytes, rewrites])
            && self.entries.iter().all(Entry::is_plausible)
            && self.deletions.is_plausible()
            && self.deletions.end_offset() <= self.end_offset
    }
}

impl Manifest {
    /// Where the records begin that are not deleted.
    pub fn served_offset(&self) -> i64 {
        self.start_offset.max(self.deletions.end_offset())
    }

    /// The sum of `size` over the segments that end after `offset`. A page that it cuts counts in proportion.
    pub fn size_from(&self, offset: i64, size: impl Fn(&Entry) -> u64) -> u64 {
        let part =
            |entry: &Entry| match (offset - entry.base_offset) as f64 / (entry.end_offset - entry.base_offset) as f64 {
                below if below > 0.0 && !entry.is_segment() => {
                    size(entry).saturating_sub((size(entry) as f64 * below) as u64)
                }
                _ => size(entry),
            };
        self.entries.iter().filter(|entry| entry.end_offset > offset).map(part).fold(0, u64::saturating_add)
    }

    pub fn bytes(&self) -> u64 {
        self.entries.iter().map(|entry| entry.bytes).fold(0, u64::saturating_add)
    }

    pub fn segments(&self) -> u64 {
        self.entries.iter().map(|entry| entry.segments).fold(0, u64::saturating_add)
    }
}

/// A segment, or a page with the totals of the segments under it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// The object's name, without folder and extension.
    pub name: String,
    /// 0 for a segment; for a page, one more than its highest entry.
    pub level: u8,
    pub base_offset: i64,
    /// Exclusive. A segment's last batch ends exactly here, even if compaction has emptied it.
    pub end_offset: i64,
    /// Of the batches, as clients get them.
    pub bytes: u64,
    pub segments: u64,
    pub max_timestamp: i64,
    /// When the first and the last batch arrived, by the server's clock.
    pub first_append_ms: i64,
    pub last_append_ms: i64,
    /// What `retention.ms` is counted from: the newest record's time, else `last_append_ms`.
    pub retention_time_ms: i64,
    /// Absent where the first release has written all of it: no compression, no key filters, and an index in JSON.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stored: Option<Stored>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stored {
    /// Of the objects, indexes included.
    pub bytes: u64,
    pub compressed_segments: u64,
    /// Of the records. It is the least number if that is unknown, and the greatest if there are none.
    pub min_timestamp: i64,
    /// The lengths of the documents in a segment's index object. Zeros for a page.
    pub index_bytes: [u64; 3],
}

impl Entry {
    pub fn is_segment(&self) -> bool {
        self.level == 0
    }

    pub fn offsets(&self) -> Range<i64> {
        self.base_offset..self.end_offset
    }

    /// What the bucket is billed for.
    pub fn stored_bytes(&self) -> u64 {
        self.stored.as_ref().map_or(self.bytes, |stored| stored.bytes)
    }

    /// Of a segment.
    pub(crate) fn log_object_bytes(&self) -> u64 {
        self.stored_bytes() - self.index_object_bytes().unwrap_or(0)
    }

    pub(crate) fn index_object_bytes(&self) -> Option<u64> {
        self.stored.as_ref().map(|stored| stored.index_bytes.iter().sum())
    }

    pub fn uncompressed_segments(&self) -> u64 {
        self.segments.saturating_sub(self.stored.as_ref().map_or(0, |it| it.compressed_segments))
    }

    pub fn min_timestamp(&self) -> i64 {
        self.stored.as_ref().map_or(i64::MIN, |stored| stored.min_timestamp)
    }

    pub(crate) fn is_plausible(&self) -> bool {
        are_plausible([self.base_offset, self.end_offset])
            && are_plausible([self.bytes, self.segments, self.stored_bytes()])
            && self.stored.iter().flat_map(|it| it.index_bytes).all(|bytes| bytes <= MAX_DOCUMENT_BYTES)
            && self.index_object_bytes() <= Some(self.stored_bytes())
    }

    pub(crate) fn page_of(name: String, entries: &[Self]) -> Self {
        let min = |field: fn(&Self) -> i64| entries.iter().map(field).min().unwrap_or(NO_TIMESTAMP);
        let max = |field: fn(&Self) -> i64| entries.iter().map(field).max().unwrap_or(NO_TIMESTAMP);
        let sum = |field: fn(&Self) -> u64| entries.iter().map(field).fold(0, u64::saturating_add);
        let stored = entries.iter().any(|entry| entry.stored.is_some()).then(|| Stored {
            bytes: sum(Self::stored_bytes),
            compressed_segments: sum(|entry| entry.segments - entry.uncompressed_segments()),
            min_timestamp: min(Self::min_timestamp),
            index_bytes: [0; 3],
        });
        Self {
            name,
            stored,
            level: entries.iter().map(|entry| entry.level.saturating_add(1)).max().unwrap_or(1),
            base_offset: min(|entry| entry.base_offset),
            end_offset: max(|entry| entry.end_offset),
            bytes: sum(|entry| entry.bytes),
            segments: sum(|entry| entry.segments),
            max_timestamp: max(|entry| entry.max_timestamp),
            first_append_ms: min(|entry| entry.first_append_ms),
            last_append_ms: max(|entry| entry.last_append_ms),
            retention_time_ms: max(|entry| entry.retention_time_ms),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retired {
    pub name: String,
    pub kind: RetiredKind,
    pub at_ms: i64,
}

impl Retired {
    /// `entry` and everything under it.
    pub(crate) fn whole(entry: Entry, at_ms: i64) -> Self {
        let kind = if entry.is_segment() { RetiredKind::Segment } else { RetiredKind::Tree };
        Self { name: entry.name, kind, at_ms }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RetiredKind {
    Segment,
    Snapshot,
    /// A page whose entries live on elsewhere.
    Page,
    /// A page and everything under it.
    Tree,
    /// A page of further retired objects, and those.
    List,
}

/// The compactor's progress, committed together with the segments that it describes.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cleaning {
    /// Records from here on have not yet been used to supersede others.
    pub clean_offset: i64,
    /// Nothing remains that a record below this offset supersedes.
    pub exact_offset: i64,
    /// Superseded bytes that were left in place, because their segments had too few to be worth a rewrite.
    pub leftover_bytes: u64,
    /// Local copies below this offset hold records that the bucket has dropped, and must not be served.
    pub rewritten_offset: i64,
    /// How many swaps have removed records.
    pub rewrites: u64,
    /// The newest timestamp among records that may have superseded a removed one.
    pub compacted_timestamp: Option<i64>,
    /// Clean ranges that still hold tombstones, oldest first.
    pub tombstones: Vec<Tombstones>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tombstones {
    pub offsets: Range<i64>,
    /// When all that they supersede was gone. `delete.retention.ms` counts from here.
    pub cleaned_ms: i64,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Page {
    /// Its own. Nothing else vouches for a retired page, and its entries are going to be deleted.
    pub name: String,
    pub entries: Vec<Entry>,
}

impl Document for Page {
    const KIND: &'static str = "manifest-page";
    const VERSION: u32 = 2;
    const OLDEST_VERSION: u32 = 1;

    fn is_plausible(&self) -> bool {
        self.entries.iter().all(Entry::is_plausible)
    }
}

impl Page {
    /// Whether this is the page that `entry` describes. It also rules out cycles, since levels must fall.
    pub fn matches(&self, entry: &Entry) -> bool {
        entry.level < u8::MAX && Entry::page_of(self.name.clone(), &self.entries) == *entry
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct RetiredList {
    /// Its own, as in a [`Page`].
    pub name: String,
    pub retired: Vec<Retired>,
}

impl Document for RetiredList {
    const KIND: &'static str = "retired-list";
    const VERSION: u32 = 2;
    const OLDEST_VERSION: u32 = 1;
}

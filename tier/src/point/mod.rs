//! Restore points: where every partition ended at one moment, and the objects that hold what the manifests lack.
//!
//! ```text
//! |---- in the manifest ----|---- staged segments ----|---- runs in tails ----| the point's end
//! ```
//!
//! A point lists only the partitions that go beyond their manifest. Any other ends where that does, since a manifest
//! grows only as far as a committed point allows. Staged segments are bulk: they are uploaded once, and move into the
//! manifest after the point. All else is in tails, which many partitions share.

mod journal;
mod replay;
mod tail;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

pub use journal::{POINTS_PREFIX, PointJournal};
use serde::{Deserialize, Serialize};
pub use tail::{TAILS_PREFIX, TailObject, TailWriter};
use tierlog_hot::Epochs;
use tierlog_hot::format::{Document, are_plausible};
use uuid::Uuid;

use crate::manifest::{Deletions, Entry};

/// A topic's id, and a partition's number.
pub type PartitionId = (Uuid, i32);

/// A partition that has more keeps its tails longer than it needs to.
const MAX_MARKS: usize = 16;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RestorePoint {
    /// Counts from 1.
    pub number: u64,
    pub at_ms: i64,
    pub topics: BTreeMap<Uuid, BTreeMap<i32, PartitionPoint>>,
    /// These could not take part, and end where an earlier point left them.
    pub behind: BTreeSet<PartitionId>,
    /// Each tail's name and the number of the point that added it, in the order of their records.
    pub tails: Vec<(u64, String)>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartitionPoint {
    pub end_offset: i64,
    /// The leader epoch of the last record, by which a later leader tells whether its log continues this.
    pub last_epoch: Option<i32>,
    /// A power cut may take its last records off the disks. Otherwise a disk that lacks them is an older copy.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_unsynced: bool,
    /// Each says that the tails from this point's number on have all from this offset on. The later ones are where
    /// segments begin, and take over as those are uploaded.
    pub marks: Vec<(u64, i64)>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub staged: Vec<Entry>,
    /// As in a manifest.
    #[serde(default, skip_serializing_if = "is_default")]
    pub start_offset: i64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub deletions: Deletions,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Document for RestorePoint {
    const KIND: &'static str = "restore-point";
    const VERSION: u32 = 1;

    fn is_plausible(&self) -> bool {
        are_plausible([self.number])
            && self.partitions().all(|(_, partition)| partition.is_plausible())
            && self.tails.iter().all(|(_, name)| tail::epoch_of(name).is_some())
    }
}

impl RestorePoint {
    pub fn partition(&self, (topic, index): PartitionId) -> Option<&PartitionPoint> {
        self.topics.get(&topic)?.get(&index)
    }

    pub fn partitions(&self) -> impl Iterator<Item = (PartitionId, &PartitionPoint)> {
        self.topics.iter().flat_map(|(topic, partitions)| partitions.iter().map(|(index, it)| ((*topic, *index), it)))
    }

    /// `None` says that the partition's manifest has all of it.
    pub fn set(&mut self, (topic, index): PartitionId, partition: Option<PartitionPoint>) {
        let partitions = self.topics.entry(topic).or_default();
        match partition {
            Some(partition) => partitions.insert(index, partition),
            None => partitions.remove(&index),
        };
        if partitions.is_empty() {
            self.topics.remove(&topic);
        }
    }

    /// Leaves out the tails that are older than any that a partition needs.
    pub fn drop_covered_tails(&mut self) {
        let oldest = self.partitions().filter_map(|(_, partition)| partition.first_needed()).min();
        self.tails.retain(|(number, _)| oldest.is_some_and(|oldest| *number >= oldest));
    }
}

impl PartitionPoint {
    /// The number of the first point whose tails it needs.
    pub fn first_needed(&self) -> Option<u64> {
        self.marks.first().map(|(number, _)| *number)
    }

    /// Whether a log with these epochs that is long enough has the same records.
    pub(crate) fn is_continued_by(&self, epochs: &Epochs) -> bool {
        epochs.epoch_at(self.end_offset - 1) == self.last_epoch
    }

    /// Lets go of the tails that only have what is below `offset`.
    pub(crate) fn forget_below(&mut self, offset: i64) {
        let passed = self.marks.iter().skip(1).take_while(|(_, from)| *from <= offset).count();
        self.marks.drain(..if self.end_offset <= offset { self.marks.len() } else { passed });
    }

    /// Notes that the tails of point `number` have the batches from `base_offset` on.
    pub(crate) fn add_run(&mut self, number: u64, base_offset: i64, has_rolled: bool) {
        if self.marks.is_empty() || (has_rolled && self.marks.len() < MAX_MARKS) {
            self.marks.push((number, base_offset));
        }
    }

    fn is_plausible(&self) -> bool {
        are_plausible([self.start_offset, self.end_offset])
            && self.marks.iter().all(|(_, offset)| (0..=self.end_offset).contains(offset))
            && self.staged.iter().all(|entry| entry.is_plausible() && entry.is_segment() && !entry.offsets().is_empty())
            && self.deletions.is_plausible()
            && self.start_offset.max(self.deletions.end_offset()) <= self.end_offset
    }
}

//! What an export keeps in the bucket, and where.

use std::collections::BTreeMap;
use std::ops::Range;

use chrono::NaiveDate;
use serde::{Deserialize, Serialize};
use tierlog_hot::format::Document;
use tierlog_tier::manifest::Entry;
use tierlog_tier::{Folder, TieredLog};

/// Days since 1970-01-01, in UTC.
pub(super) type Day = i32;

/// The state in an export's journal.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    /// The one topic that may ever write here.
    pub(super) owner: Owner,
    /// For each partition, the offset below which nothing is left to export.
    pub(super) exported: BTreeMap<i32, i64>,
    /// Completed steps. The files of the next one are named by the next number.
    pub(super) steps: u64,
    pub totals: Totals,
    pub last_export_ms: Option<i64>,
    /// The last step was not the last of its run.
    pub(super) is_behind: bool,
    pub(super) intent: Option<Intent>,
}

impl Document for Progress {
    const KIND: &'static str = "export-progress";
    const VERSION: u32 = 1;
}

impl Progress {
    pub fn exported_offset(&self, partition: i32) -> i64 {
        self.exported.get(&partition).copied().unwrap_or(0)
    }

    /// What the bucket holds and the export lacks. Records that were deleted first are not exported.
    pub(super) fn pending(&self, partition: i32, log: &TieredLog) -> Range<i64> {
        self.exported_offset(partition).max(log.start_offset())..log.manifest().end_offset
    }

    pub(super) fn after(&self, intent: &Intent, written: Totals, now_ms: i64) -> Self {
        let mut exported = self.exported.clone();
        exported.extend(intent.sources.iter().map(|source| (source.partition, source.offsets.end)));
        let Totals { rows, files, bytes } = self.totals;
        Self {
            owner: self.owner.clone(),
            exported,
            steps: self.steps + 1,
            totals: Totals { rows: rows + written.rows, files: files + written.files, bytes: bytes + written.bytes },
            last_export_ms: Some(now_ms),
            is_behind: intent.leaves_more,
            intent: None,
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    pub rows: u64,
    pub files: u64,
    pub bytes: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Owner {
    pub topic: String,
    #[serde(with = "hex")]
    pub topic_id: u128,
}

impl Owner {
    pub fn folder(&self, partition: i32) -> Folder {
        Folder::new(&self.topic, self.topic_id, partition)
    }

    /// Holds a [`Bookmark`] for each export that the topic has used.
    pub fn bookmarks_prefix(&self) -> String {
        format!("{}/exports", Folder::topic_prefix(&self.topic, self.topic_id))
    }
}

/// One step. It alone decides the files: one for each day in the sources, with that day's rows in their order.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Intent {
    pub format: Format,
    /// Those of one partition are in offset order.
    pub sources: Vec<Source>,
    pub leaves_more: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Format {
    Raw,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Source {
    pub partition: i32,
    pub offsets: Range<i64>,
    /// Spelt out, so that it can be read after the manifest has retired it.
    pub segment: Entry,
}

impl Source {
    /// An estimate: the segment's bytes, spread evenly over its offsets.
    pub fn bytes(&self) -> u64 {
        let count = |offsets: &Range<i64>| u128::from(offsets.end.abs_diff(offsets.start));
        (u128::from(self.segment.bytes) * count(&self.offsets) / count(&self.segment.offsets()).max(1)) as u64
    }
}

/// Leads from a topic to an export that may pin its segments, whatever the topic's settings have become.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Bookmark {}

impl Document for Bookmark {
    const KIND: &'static str = "export-bookmark";
    const VERSION: u32 = 1;
}

/// Where the export of this name is, below the bucket URL.
pub fn prefix(name: &str) -> String {
    format!("export/{name}")
}

pub(super) fn journal_prefix(name: &str) -> String {
    format!("{}/progress", prefix(name))
}

pub(super) fn data_prefix(name: &str) -> String {
    format!("{}/data", prefix(name))
}

pub(super) fn file_key(name: &str, day: Day, step: u64) -> String {
    let date = NaiveDate::from_epoch_days(day).expect("a row's time is between 1970 and 2199");
    format!("{}/kafka_date={date}/{step:012}.parquet", data_prefix(name))
}

/// Most JSON readers round a 128-bit number.
mod hex {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(id: &u128, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{id:032x}"))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u128, D::Error> {
        u128::from_str_radix(&String::deserialize(deserializer)?, 16).map_err(D::Error::custom)
    }
}

//! What must be true, worked out from what crosses the service's edges and from nothing inside it.
//!
//! `history` has each partition's records and what was promised of them, `replicas` keeps that up with what leaders
//! write and compares the other replicas with it, `reads` and `deletion` judge answers by it, `bucket` follows the
//! objects, and `points` the restore points.

mod bucket;
mod deletion;
mod history;
mod points;
mod reads;
mod replicas;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub use history::{History, Role, Term, Watermarks};
use tierlog_hot::testing::OwnedRecord;

use super::clients::Memory;
use super::world::Log;

/// The partitions that are modelled. A `place` is an index into this.
pub const PLACES: [(&str, i32); 4] = [("events", 0), ("events", 1), (COMPACTED, 0), (EXPIRING, 0)];
pub const COMPACTED: &str = "table";
pub const EXPIRING: &str = "brief";
pub const RETENTION_MS: i64 = 2000;
pub const TOMBSTONE_MS: i64 = 500;
/// Shorter than a stall.
pub const UNDELETE_MS: i64 = 10 * 60_000;
/// Longer than any stall, as it must be for a reader.
pub const DELETE_DELAY_MS: i64 = 15 * 60_000;

pub fn place_of(topic: &str, index: i32) -> Option<usize> {
    PLACES.iter().position(|place| *place == (topic, index))
}

/// A batch that a client has sent at least once. Its first value begins with its index among all.
pub struct Sent {
    pub records: Vec<OwnedRecord>,
    pub transaction: Option<usize>,
}

#[derive(Default)]
pub struct Transaction {
    pub has_asked_to_commit: bool,
    /// As the first marker or acknowledgement had it.
    pub is_committed: Option<bool>,
}

pub struct Model {
    pub histories: [History; PLACES.len()],
    pub bucket: bucket::BucketModel,
    pub points: points::PointModel,
    pub sent: Vec<Sent>,
    pub transactions: Vec<Transaction>,
    pub producer_ids: BTreeSet<i64>,
    pub schema_ids: BTreeSet<i32>,
    pub clients: Memory,
    pub undelete_ms: i64,
    /// Counts the times that the service has lost all its disks.
    pub lineage: u32,
    pub is_replicated: bool,
    /// The latest in which each partition, internal ones too, was written to.
    written_terms: BTreeMap<(String, i32), Term>,
    /// The same for each lineage.
    written_epochs: BTreeMap<(String, i32, u32), i32>,
    tickets: u64,
    log: Arc<Log>,
}

impl Model {
    pub fn new(log: Arc<Log>, is_replicated: bool) -> Self {
        Self {
            histories: PLACES.map(|(topic, index)| History::new(format!("{topic}-{index}"))),
            bucket: bucket::BucketModel::new(log.clone()),
            points: points::PointModel::default(),
            sent: Vec::new(),
            transactions: Vec::new(),
            producer_ids: BTreeSet::new(),
            schema_ids: BTreeSet::new(),
            clients: Memory::default(),
            undelete_ms: 0,
            lineage: 0,
            is_replicated,
            written_terms: BTreeMap::new(),
            written_epochs: BTreeMap::new(),
            tickets: 0,
            log,
        }
    }

    pub fn decided(&mut self, lineage: u32, number: usize, commit: bool) {
        let transaction = &mut self.transactions[number];
        assert!(!commit || transaction.has_asked_to_commit, "transaction {number} was committed unasked");
        if lineage < self.lineage {
            return;
        }
        match transaction.is_committed.replace(commit) {
            Some(earlier) => assert_eq!(earlier, commit, "transaction {number} is both committed and aborted"),
            None => self.log.count(if commit { "transactions committed" } else { "transactions aborted" }, 1),
        }
    }
}

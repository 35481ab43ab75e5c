//! Restore points: each must be of one moment, no manifest may pass the last, and a restore must show it whole.
//!
//! A batch has causes: what had been acknowledged or written in other partitions when it was appended. A point that has
//! the batch must have those too.

use std::collections::{BTreeMap, BTreeSet};

use tierlog_cluster::Metadata;
use tierlog_coordinator::transaction::{Phase, Transaction};
use tierlog_hot::batch::{Batch, Marker};
use tierlog_hot::format;
use tierlog_hot::testing::records_in;
use tierlog_node::{OFFSETS_TOPIC, SCHEMAS_TOPIC, TRANSACTIONS_TOPIC};
use tierlog_tier::journal::Entry;
use tierlog_tier::point::{RestorePoint, TailObject};
use uuid::Uuid;

use super::{History, Model, PLACES, Role, Term, place_of};

type Partition = (String, i32);
/// What it is, and the offset that its partition must have reached.
type Cause = (&'static str, Partition, i64);

#[derive(Default)]
pub struct PointModel {
    sequence: Option<u64>,
    lineage: u32,
    current: RestorePoint,
    names: BTreeMap<Uuid, String>,
    tails: BTreeSet<String>,
    /// The highest end that any point has had.
    reached: BTreeMap<Partition, i64>,
    /// Of the batches that no whole point has had yet, by their offset.
    causes: BTreeMap<(Partition, i64), (Term, Vec<Cause>)>,
    /// Where each producer's latest decision to commit ends.
    decisions: BTreeMap<i64, (Partition, i64)>,
    /// Where the schemas end, and the acknowledged ones.
    schemas_end: i64,
    acknowledged_schemas_end: i64,
    /// A cluster's node has been stopped, which may upload without a point.
    pub has_stopped_node: bool,
    /// A restore has gone by a point that was not whole, or by manifests beyond it.
    pub has_been_torn: bool,
    /// The transactions' batches when the disks were lost, by place and serial.
    before_loss: Vec<(usize, usize, i64)>,
}

impl PointModel {
    fn ends(&self) -> impl Iterator<Item = (Partition, i64)> {
        let named = |((id, index), end)| Some(((self.names.get(&id)?.clone(), index), end));
        self.current.partitions().map(|(id, it)| (id, it.end_offset)).filter_map(named)
    }

    /// 0 unless the point lists the partition.
    pub fn end(&self, topic: &str, index: i32) -> i64 {
        self.ends().find(|(partition, _)| (&*partition.0, partition.1) == (topic, index)).map_or(0, |(_, end)| end)
    }

    pub fn note_metadata(&mut self, bytes: &[u8]) {
        let Entry::<Metadata> { state, .. } = format::decode(bytes).expect("metadata");
        self.names.extend(state.topics.iter().map(|(name, topic)| (topic.id, topic.stored_name(name).to_owned())));
    }

    pub fn note_tail(&mut self, key: &str, is_there: bool) {
        let is_listed = self.current.tails.iter().any(|(_, name)| TailObject::key(name) == key);
        assert!(is_there || !is_listed, "rule 4: {key} is deleted while it is listed");
        _ = if is_there { self.tails.insert(key.into()) } else { self.tails.remove(key) };
    }

    pub fn acknowledge_schema(&mut self) {
        self.acknowledged_schemas_end = self.schemas_end;
    }

    pub fn check_manifest(&self, topic: &str, index: i32, end_offset: i64) {
        let reached = self.reached.get(&(topic.into(), index)).copied().unwrap_or(0);
        assert!(
            end_offset <= reached || self.has_stopped_node,
            "rule 3: the manifest of {topic}-{index} ends at {end_offset}, but no restore point has passed {reached}"
        );
    }
}

impl Model {
    /// A leader or a follower writes the batch.
    pub(super) fn note_causes(&mut self, partition: (&str, i32), term: Term, batch: &Batch<'_>) {
        let (key, end_offset) =
            (((partition.0.to_owned(), partition.1), batch.header.base_offset), batch.header.end_offset());
        if term.0 < self.lineage || self.points.causes.get(&key).is_some_and(|(known, _)| *known >= term) {
            return;
        }
        if self.written_terms.get(&key.0).is_some_and(|latest| term < *latest) || key.1 < self.restorable_end(partition)
        {
            return;
        }
        let is_current = |history: &History| history.term.is_some_and(|(lineage, _)| lineage == self.lineage);
        let places = || self.histories.iter().zip(PLACES).filter(|(it, _)| !it.never_syncs && is_current(it));
        let named = |(topic, index): (&str, i32)| (topic.to_owned(), index);
        let mut causes: Vec<Cause> = Vec::new();
        match partition.0 {
            SCHEMAS_TOPIC => self.points.schemas_end = end_offset,
            TRANSACTIONS_TOPIC => {
                let value = records_in(batch.bytes()).remove(0).value;
                let state = value.map(|value| Transaction::decode(&value).expect("a transaction"));
                if let Some(Transaction {
                    phase: phase @ (Phase::Prepared { commit: true } | Phase::Complete { commit: true }),
                    producer,
                    ..
                }) = state
                {
                    let is_prepared = matches!(phase, Phase::Prepared { .. });
                    for (history, place) in places() {
                        // A write that was not acknowledged may be lost, and its producer does not commit then.
                        let own = history.within(0..history.promised.end).filter(|it| it.producer_id == producer.id);
                        let last = own.filter(|it| it.serial.is_some()).last();
                        causes.extend(last.and_then(|last| match last.role {
                            _ if is_prepared => Some(("a commit's record", named(place), last.offsets.end)),
                            Role::Transactional { marker_offset, .. } => {
                                Some(("a commit's marker", named(place), marker_offset? + 1))
                            }
                            _ => None,
                        }));
                    }
                    if is_prepared {
                        self.points.decisions.insert(producer.id, (key.0.clone(), end_offset));
                    }
                }
            }
            OFFSETS_TOPIC if !batch.header.is_control() => {
                causes.extend(
                    places().map(|(history, place)| ("an offset's output", named(place), history.promised.end)),
                );
            }
            topic if place_of(topic, partition.1).is_some() && !batch.header.is_control() => {
                causes.push(("a record's schema", (SCHEMAS_TOPIC.into(), 0), self.points.acknowledged_schemas_end));
            }
            _ => {}
        }
        if let Some(marker) = Marker::read(batch).expect("a sound marker").filter(|marker| marker.commit) {
            let decision = self.points.decisions.get(&marker.producer_id).cloned();
            causes.extend(decision.map(|(shard, end_offset)| ("a marker's decision", shard, end_offset)));
        }
        self.points.causes.insert(key, (term, causes));
    }

    /// Where a restore would end the partition.
    pub fn restorable_end(&self, (topic, index): (&str, i32)) -> i64 {
        self.points.end(topic, index).max(self.bucket.offsets(topic, index).end)
    }

    pub(super) fn commit_point(&mut self, lineage: u32, bytes: &[u8]) {
        let Entry::<RestorePoint> { sequence, state, .. } = format::decode(bytes).expect("a restore point");
        let points = &mut self.points;
        if Some(sequence) <= points.sequence {
            return;
        }
        assert!(lineage >= points.lineage, "a fenced owner has committed restore point {}", state.number);
        for key in state.tails.iter().map(|(_, name)| TailObject::key(name)) {
            assert!(points.tails.contains(&key), "rule 4: {key} is listed but missing");
        }
        let (is_whole, is_restore) = (state.behind.is_empty(), lineage > points.lineage);
        points.has_been_torn |= is_restore && (!is_whole || points.has_stopped_node);
        (points.sequence, points.lineage, points.current) = (Some(sequence), lineage, RestorePoint::clone(&state));
        for (partition, end) in Vec::from_iter(points.ends()) {
            let reached = points.reached.entry(partition).or_default();
            *reached = end.max(*reached);
        }
        self.log.count(if is_whole { "restore points" } else { "restore points with partitions behind" }, 1);
        if is_whole && lineage == self.lineage {
            self.check_causes();
        }
    }

    fn check_causes(&mut self) {
        let mut causes = std::mem::take(&mut self.points.causes);
        let end_of = |(topic, index): &Partition| self.restorable_end((topic, *index));
        // What a stop has uploaded may be beyond the point, which ends before it.
        let is_taken = |(topic, index): &Partition, offset: i64| offset < self.points.end(topic, *index);
        for ((partition, offset), (_, causes)) in causes.extract_if(.., |(it, offset), _| is_taken(it, *offset)) {
            for (what, other, needed) in causes {
                let (end, number) = (end_of(&other), self.points.current.number);
                assert!(
                    end >= needed,
                    "rule 7: point {number} has offset {offset} of {partition:?} without {what}: {other:?} ends at {end}, \
                     not {needed}"
                );
            }
        }
        self.points.causes = causes;
    }

    /// A restore aborts the transactions that were committed after its point.
    pub fn lose_disks(&mut self) {
        self.lineage += 1;
        self.clients.lose_disks();
        self.transactions.iter_mut().for_each(|it| _ = it.is_committed.take_if(|commit| *commit));
        let points = &mut self.points;
        (points.causes, points.decisions, points.before_loss) = Default::default();
        (points.schemas_end, points.acknowledged_schemas_end) = (0, 0);
        for (place, history) in self.histories.iter().enumerate().filter(|(_, history)| !history.never_syncs) {
            let parts =
                history.within(0..history.promised.end).filter(|it| matches!(it.role, Role::Transactional { .. }));
            points.before_loss.extend(parts.filter_map(|it| Some((place, it.serial?, it.offsets.start))));
        }
    }

    /// After a restore, a transaction that is committed anywhere is so everywhere. `offsets` are the transactions of the
    /// commits that the transactional group has lost.
    pub fn check_transactions_are_whole(&self, lost_offsets: &[usize]) {
        let transaction_of = |serial: usize| self.sent[serial].transaction.expect("a transaction");
        let is_committed = |&(place, serial, offset): &(usize, usize, i64)| {
            let batch = self.histories[place].within(offset..offset + 1).find(|it| it.serial == Some(serial));
            // What was purged before the loss has no outcome any more.
            batch
                .is_some_and(|it| matches!(it.role, Role::Transactional { commit: Some(true), marker_offset: Some(_) }))
        };
        let parts = &self.points.before_loss;
        let mut committed =
            BTreeSet::from_iter(parts.iter().filter(|it| is_committed(it)).map(|it| transaction_of(it.1)));
        committed.extend((0..self.transactions.len()).filter(|&it| self.transactions[it].is_committed == Some(true)));
        if self.points.has_been_torn {
            return;
        }
        for part @ &(place, serial, offset) in parts.iter().filter(|it| committed.contains(&transaction_of(it.1))) {
            let (history, transaction) = (&self.histories[place], transaction_of(serial));
            let is_deleted =
                offset < history.deletable_below.max(self.bucket.offsets(PLACES[place].0, PLACES[place].1).start);
            assert!(
                is_committed(part) || is_deleted,
                "rule 7: transaction {transaction} is restored without offset {offset} of {}",
                history.name
            );
        }
        let torn = lost_offsets.iter().find(|transaction| committed.contains(transaction));
        assert_eq!(torn, None, "rule 7: a transaction is restored without its offsets");
        self.log.count("transactions restored whole", committed.len());
    }
}

//! Follows each partition from leader to leader, and compares its replicas.
//!
//! The first sign of a leader in a later term, be it an append, an answer or a request to the bucket, makes the log on
//! its disk the history. What that log lacks is lost, and must not have been promised.

use bytes::Bytes;
use tierlog_hot::batch::{self, Batch, Marker};
use tierlog_hot::testing::{OwnedRecord, records_in};

use super::{Model, PLACES, Term, place_of};

impl Model {
    /// `node` leads in `term`. Its log ends at `end_offset`, and `stored` reads the part that is on its disk.
    pub fn leads(&mut self, place: usize, (node, term): (i32, Term), end_offset: i64, stored: impl Fn() -> Vec<Bytes>) {
        let (history, (topic, index)) = (&mut self.histories[place], PLACES[place]);
        if Some(term) <= history.term {
            let (name, leader) = (&history.name, history.leader);
            assert!(
                history.is_stale(term) || node == leader,
                "rule 1: {name} is led by {leader} and {node} in {term:?}"
            );
            return;
        }
        self.log.note(("a new leader", &history.name, node, term, end_offset));
        match history.term.replace(term) {
            earlier if earlier.map_or(0, |(lineage, _)| lineage) < term.0 => {
                // Without syncs, the last point may have records that a later leader lacked.
                let point_end = if history.never_syncs { 0 } else { self.points.end(topic, index) };
                let uploaded = self.bucket.offsets(topic, index);
                let end = if history.never_syncs { self.bucket.end_before(term.0, topic, index) } else { uploaded.end };
                history.take_over(uploaded.start..end);
                history.promise(point_end);
            }
            Some(_) => self.log.count("changes of leader", (node != history.leader).into()),
            None => {}
        }
        (history.leader, history.shown_start) = (node, 0);
        let stored = stored();
        let stored = stored.iter().map(parse).filter(|batch| batch.header.base_offset < end_offset);
        let own = Vec::from_iter(stored.skip_while(|batch| history.has(batch)));
        let own_start = own.first().map_or(end_offset, |first| first.header.base_offset);
        // The leader may have purged such batches before its first sign.
        let dropped = history.dropped.clone();
        while let end = self.histories[place].end_offset()
            && let Some(batch) = dropped.iter().map(parse).rfind(|it| it.header.base_offset == end && end < own_start)
        {
            self.push(place, &batch);
        }
        let lost = self.histories[place].cut(own_start);
        self.log.count("unpromised records lost", lost);
        own.iter().for_each(|batch| self.push(place, batch));
    }

    /// Whole batches are about to be written to a segment, by a leader or a follower.
    pub fn appended(
        &mut self,
        (node, lineage): (i32, u32),
        (topic, index): (&str, i32),
        bytes: &[u8],
        stored: impl Fn() -> Vec<Bytes>,
    ) {
        for batch in batch::batches(bytes).map(|batch| batch.expect("a whole batch")) {
            let (term, offset) = ((lineage, batch.header.leader_epoch), batch.header.base_offset);
            if self.is_restored((topic, index), term) {
                continue;
            }
            let highest = self.written_epochs.entry((topic.into(), index, lineage)).or_default();
            *highest = term.1.max(*highest);
            self.note_causes((topic, index), term, &batch);
            let latest = self.written_terms.entry((topic.into(), index)).or_insert(term);
            *latest = term.max(*latest);
            let Some(place) = place_of(topic, index).filter(|&place| !self.histories[place].is_stale(term)) else {
                continue;
            };
            let history = &self.histories[place];
            if history.term == Some(term) && offset < history.end_offset() {
                assert!(history.has(&batch), "rule 1: node {node} writes another batch at {offset} of {topic}-{index}");
                self.log.count("replicated batches", 1);
            } else {
                self.leads(place, (node, term), offset, &stored);
                self.push(place, &batch);
            }
        }
    }

    /// Whether a batch of that term comes from the bucket of disks that were lost, and so is no sign of a leader.
    fn is_restored(&self, (topic, index): (&str, i32), (lineage, epoch): Term) -> bool {
        let lost = (0..lineage).filter_map(|lineage| self.written_epochs.get(&(topic.into(), index, lineage)));
        lost.max() >= Some(&epoch)
    }

    /// Whether a later leader has written to the partition, which may be an internal one.
    pub fn is_superseded(&self, (topic, index): (&str, i32), term: Term) -> bool {
        self.written_terms.get(&(topic.into(), index)).is_some_and(|latest| term < *latest)
    }

    /// Replicas agree byte for byte below the high watermark.
    pub fn check_replica(&self, place: usize, lineage: u32, high_watermark: i64, stored: &[Bytes]) {
        let history = &self.histories[place];
        if history.term.is_some_and(|term| term.0 == lineage) {
            // Beyond what is promised, the replica may follow a leader that has given no sign yet.
            let end = high_watermark.min(history.promised.end);
            for batch in stored.iter().map(parse).take_while(|batch| batch.header.base_offset < end) {
                let (name, offset) = (&history.name, batch.header.base_offset);
                assert!(history.has(&batch), "rule 1: a replica of {name} differs at {offset}, which is committed");
            }
        }
    }

    /// A replica that serves, and has purged what is below `retained_offset`, removes a segment.
    pub fn check_eviction(&self, lineage: u32, (topic, index): (&str, i32), retained_offset: i64, stored: &[Bytes]) {
        let end_offset = stored.last().map_or(0, |last| parse(last).header.end_offset());
        if end_offset > retained_offset {
            self.bucket.check_eviction(lineage, topic, index, end_offset);
            place_of(topic, index).inspect(|&place| self.check_replica(place, lineage, end_offset, stored));
        }
    }

    fn push(&mut self, place: usize, batch: &Batch<'_>) {
        let records = records_in(batch.bytes());
        if let Some(marker) = Marker::read(batch).expect("a sound marker") {
            for serial in self.histories[place].push_marker(batch, records, marker.commit) {
                let lineage = self.histories[place].term.map_or(0, |(lineage, _)| lineage);
                self.decided(lineage, self.sent[serial].transaction.expect("a transaction"), marker.commit);
            }
            return;
        }
        let serial = serial_of(&records[0]);
        let contents = Vec::from_iter(records.iter().map(|record| OwnedRecord { offset: 0, ..record.clone() }));
        assert_eq!(contents, self.sent[serial].records, "rule 1: batch {serial} has changed");
        self.histories[place].push(batch, records, serial);
    }
}

fn parse(bytes: &Bytes) -> Batch<'_> {
    Batch::parse(bytes).expect("a whole batch")
}

fn serial_of(record: &OwnedRecord) -> usize {
    let text = record.value.as_deref().and_then(|value| str::from_utf8(value).ok()?.split(':').next());
    text.and_then(|text| text.parse().ok()).expect("rule 1: a record that nobody sent")
}

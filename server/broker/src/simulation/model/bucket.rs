//! Follows the bucket's objects, and judges each change at the moment when it takes effect.
//!
//! A journal entry is committed if it is the highest when it lands, whatever its writer believes.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::RowAccessor;
use tierlog_hot::{Clock, format};
use tierlog_tier::journal::{Entry, Epoch};
use tierlog_tier::manifest::Manifest;
use tierlog_tier::testing::Change;

use super::{DELETE_DELAY_MS, Model, Role, place_of};
use crate::simulation::clients::SCRATCH;
use crate::simulation::world::Log;

pub struct BucketModel {
    /// All that is not a journal entry; `None` once it is deleted.
    objects: BTreeMap<String, Option<Bytes>>,
    /// By topic and partition.
    heads: BTreeMap<(String, i32), Head>,
    /// Segments, as keys without an extension: `None` while one is listed, then when it was retired.
    listed: BTreeMap<String, Option<i64>>,
    /// The file that each place and offset is in.
    exported: BTreeMap<(usize, i64), String>,
    log: Arc<Log>,
}

#[derive(Default)]
struct Head {
    sequence: Option<u64>,
    lineage: u32,
    epoch: Option<Epoch>,
    offsets: Range<i64>,
    segments: BTreeSet<String>,
    /// The end that each lineage has committed.
    ends: BTreeMap<u32, i64>,
}

impl BucketModel {
    pub fn new(log: Arc<Log>) -> Self {
        let (objects, heads, listed, exported) = Default::default();
        Self { objects, heads, listed, exported, log }
    }

    /// The start and the end in the committed manifest.
    pub fn offsets(&self, topic: &str, index: i32) -> Range<i64> {
        self.heads.get(&(topic.into(), index)).map_or(0..0, |head| head.offsets.clone())
    }

    /// Where it ended before the restore that began `lineage`.
    pub fn end_before(&self, lineage: u32, topic: &str, index: i32) -> i64 {
        let head = self.heads.get(&(topic.into(), index));
        head.and_then(|head| head.ends.range(..lineage).next_back()).map_or(0, |(_, end)| *end)
    }

    pub fn check_eviction(&self, lineage: u32, topic: &str, index: i32, end_offset: i64) {
        let head = self.heads.get(&(topic.into(), index));
        let committed = head.and_then(|head| head.ends.get(&lineage)).copied().unwrap_or(0);
        assert!(
            topic == SCRATCH || end_offset <= committed,
            "rule 3: {topic}-{index} is evicted up to offset {end_offset}, but its owner has committed only {committed}"
        );
        self.log.count("evictions", 1);
    }

    pub fn is_exported(&self, place: usize, offset: i64) -> bool {
        self.exported.contains_key(&(place, offset))
    }

    fn check_deletion(&mut self, key: &str) {
        assert!(!key.ends_with(".parquet"), "the exported file {key} is deleted");
        let was_there = self.objects.get_mut(key).and_then(Option::take).is_some();
        if let Some(retired_ms) = key.rsplit_once('.').and_then(|(stem, _)| self.listed.get(stem)) {
            let retired_ms = retired_ms.unwrap_or_else(|| panic!("rule 4: {key} is deleted while it is listed"));
            assert!(self.log.clock.now_ms() - retired_ms >= DELETE_DELAY_MS, "rule 4: {key} is deleted too soon");
            self.log.count("deletions of retired objects", was_there.into());
        }
    }

    /// Returns the offsets that the entry adds, if it is committed.
    fn commit(&mut self, lineage: u32, folder: &str, partition: (&str, i32), bytes: &[u8]) -> Option<Range<i64>> {
        let Entry::<Manifest> { sequence, epoch, state: manifest, .. } = format::decode(bytes).expect("a manifest");
        let head = self.heads.entry((partition.0.into(), partition.1)).or_default();
        if Some(sequence) <= head.sequence {
            self.log.count("commits of a fenced leader that did not count", (Some(epoch) < head.epoch).into());
            return None;
        }
        let is_fenced = lineage < head.lineage || head.epoch.replace(epoch) > Some(epoch);
        assert!(!is_fenced, "a fenced leader has committed entry {sequence} of {folder}");
        let added = head.offsets.end.max(manifest.start_offset)..manifest.end_offset;
        assert!(manifest.end_offset >= head.offsets.end, "rule 3: the tiered end of {folder} falls");
        assert!(manifest.start_offset >= head.offsets.start, "the start of {folder} falls");

        let segments = manifest.entries.iter().filter(|entry| entry.is_segment());
        let segments: BTreeSet<_> = segments.map(|entry| format!("{folder}/{}", entry.name)).collect();
        for new in segments.difference(&head.segments) {
            for key in [format!("{new}.log"), format!("{new}.index")] {
                assert!(self.objects.get(&key).is_some_and(Option::is_some), "rule 4: {key} is listed but missing");
            }
            self.listed.insert(new.clone(), None);
        }
        let now_ms = self.log.clock.now_ms();
        self.listed.extend(head.segments.difference(&segments).map(|old| (old.clone(), Some(now_ms))));
        (head.sequence, head.lineage, head.segments) = (Some(sequence), lineage, segments);
        head.offsets = manifest.start_offset..manifest.end_offset;
        head.ends.insert(lineage, manifest.end_offset);
        self.log.count("manifest commits", 1);
        Some(added)
    }
}

impl Model {
    pub fn bucket_changed(&mut self, lineage: u32, key: &str, change: Change) {
        self.log.note(("landed", lineage, key, matches!(change, Change::Put(_))));
        match (&key.split('/').collect::<Vec<_>>()[..], change) {
            (["topics", topic, ..], _) if topic.starts_with(SCRATCH) => {}
            (["topics", topic_and_id, index, "manifest", _], Change::Put(bytes)) => {
                let topic = topic_and_id.rsplit_once('-').expect("a topic's id").0;
                let (folder, index) = (format!("topics/{topic_and_id}/{index}"), index.parse().expect("a partition"));
                let added = self.bucket.commit(lineage, &folder, (topic, index), &bytes);
                let added = added.filter(|added| !added.is_empty());
                added.iter().for_each(|added| self.points.check_manifest(topic, index, added.end));
                if let Some((place, added)) = place_of(topic, index).zip(added) {
                    self.check_upload(place, added);
                }
                place_of(topic, index)
                    .inspect(|&place| self.check_purge(place, self.bucket.offsets(topic, index).start));
            }
            (["topics", _, _, _] | ["export", _, "data", ..], Change::Put(bytes)) => {
                match self.bucket.objects.insert(key.into(), Some(bytes.clone())) {
                    Some(Some(earlier)) => assert!(earlier == bytes, "rule 4: {key} is overwritten"),
                    _ if key.ends_with(".parquet") => self.check_export(key, bytes),
                    _ => {}
                }
            }
            (["meta", _], Change::Put(bytes)) => self.points.note_metadata(&bytes),
            (["points", _], Change::Put(bytes)) => self.commit_point(lineage, &bytes),
            (["tails", _], change) => self.points.note_tail(key, matches!(change, Change::Put(_))),
            (_, Change::Delete) => self.bucket.check_deletion(key),
            _ => {}
        }
    }

    /// That it was safe, with the markers that decide it, shows at the next power cut or change of leader.
    fn check_upload(&mut self, place: usize, added: Range<i64>) {
        let (history, mut needed) = (&mut self.histories[place], added.end);
        assert!(added.end <= history.end_offset(), "rule 3: {} is uploaded beyond its end", history.name);
        for batch in history.within(added.start.max(history.deletable_below)..added.end) {
            if let Role::Transactional { marker_offset, .. } = batch.role {
                let (name, offset) = (&history.name, batch.offsets.start);
                assert!(marker_offset.is_some(), "rule 3: {name} is uploaded with an open transaction at {offset}");
                needed = needed.max(marker_offset.unwrap_or(0) + 1);
            }
        }
        history.promise(needed);
    }

    fn check_export(&mut self, key: &str, file: Bytes) {
        let topic = key.split('/').nth(1).expect("an export's name");
        let file = SerializedFileReader::new(file).expect("a Parquet file");
        for row in file.get_row_iter(None).expect("rows") {
            let row = row.expect("a row");
            let (index, offset) = (row.get_int(0).expect("a partition"), row.get_long(1).expect("an offset"));
            let place = place_of(topic, index).expect("a modelled partition");
            assert!(offset < self.bucket.offsets(topic, index).end, "rule 6: {key} is ahead of the bucket");
            let batch = self.histories[place].within(offset..offset + 1).next().expect("a written offset");
            assert!(batch.counts(), "{key} has offset {offset}, which is {:?}", batch.role);
            let record = &batch.records[(offset - batch.offsets.start) as usize];
            let text = |column| row.get_string(column).ok().map(|text| text.clone().into_bytes());
            assert_eq!((&text(3), &text(4)), (&record.key, &record.value), "{key} has another record at {offset}");
            let earlier = self.bucket.exported.insert((place, offset), key.into());
            assert_eq!(earlier, None, "{key} repeats offset {offset}");
            self.log.count("exported rows", 1);
        }
    }
}

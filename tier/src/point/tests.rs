use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use tierlog_hot::disk::Disk;
use tierlog_hot::testing::{MemoryDisk, OwnedRecord};
use uuid::Uuid;

use super::{PartitionId, PointJournal, RestorePoint, TailObject, TailWriter};
use crate::journal::Epoch;
use crate::testing::Rig;
use crate::{Rebuild, Tier, TierError};

const PARTITION: PartitionId = (Uuid::from_u128(1), 0);

/// One node with one partition, which takes its own points.
struct Node {
    rig: Rig,
    journal: PointJournal,
    written: Vec<OwnedRecord>,
    /// Of the last point.
    end_offset: i64,
}

impl Node {
    fn new(seed: u64) -> Self {
        let rig = Rig::new(seed);
        Self { journal: PointJournal::new(rig.tier.clone(), rig.epoch), rig, written: Vec::new(), end_offset: 0 }
    }

    fn write(&mut self, batches: usize) {
        (0..batches).for_each(|_| self.written.extend(self.rig.append_random()));
        self.rig.sync();
    }

    fn restart(&mut self) {
        self.rig.epoch.leader += 1;
        self.rig.kill();
        self.journal = PointJournal::new(self.rig.tier.clone(), self.rig.epoch);
    }

    async fn take_point(&mut self, stages: bool) -> Arc<RestorePoint> {
        let (log, end_offset) = (&self.rig.log, self.rig.end_offset());
        let mut point = RestorePoint::clone(&self.journal.claim().await.unwrap());
        point.number += 1;
        if stages {
            log.stage(end_offset).await.unwrap();
        }
        let mut tails = TailWriter::new(self.rig.tier.clone(), point.number, self.journal.epoch);
        let mut capture = log.capture(point.partition(PARTITION), end_offset);
        while let Some(piece) = capture.next_piece().unwrap() {
            capture.add(PARTITION, piece.read().unwrap(), &mut tails).await.unwrap();
        }
        point.tails.extend(tails.finish().await.unwrap().into_iter().map(|name| (point.number, name)));
        point.set(PARTITION, capture.finish(true));
        point.drop_covered_tails();
        self.journal.commit(point).await.unwrap();
        self.end_offset = end_offset;
        self.journal.claim().await.unwrap()
    }

    async fn upload(&self) {
        while self.rig.log.upload_next(self.end_offset).await.unwrap().is_some() {}
    }

    async fn restore(&mut self) -> Result<(), TierError> {
        let Rig { clock, store, log, epoch, tier, .. } = &self.rig;
        let (disk, store, dir) = (Arc::new(MemoryDisk::default()), store.another(), Path::new(Rig::DIR));
        disk.create_dir_all(dir).unwrap();
        let tier = Tier::new(store.bucket(), disk.clone(), clock.clone(), tier.config);
        let epoch = Epoch { generation: epoch.generation + 1, leader: epoch.leader + 1, start: 1 };
        self.journal = PointJournal::new(tier.clone(), epoch);
        let (point, history) = (self.journal.claim().await?, tier.take_history(log.folder().clone(), epoch).await?);
        let rebuild = Rebuild::begin(tier.clone(), dir, history, point.partition(PARTITION))?.add_staged().await?;
        let mut rebuilds = tier.replay_tails(&point, BTreeMap::from([(PARTITION, rebuild)])).await?;
        self.rig.log = rebuilds.remove(&PARTITION).unwrap().finish()?;
        (self.rig.disk, self.rig.store, self.rig.tier, self.rig.epoch) = (disk, store, tier, epoch);
        Ok(())
    }

    fn tail_keys(&self) -> Vec<String> {
        self.rig.store.keys().into_iter().filter(|key| TailObject::parse(key).is_some()).collect()
    }
}

#[tokio::test(start_paused = true)]
async fn any_restore_ends_at_the_last_point() {
    for seed in 0..150 {
        let (mut node, mut start_offset) = (Node::new(seed), 0);
        for _ in 0..60 {
            let (choice, count) = (node.rig.rng.u8(..16), node.rig.rng.usize(..12));
            match choice {
                0..5 => node.write(count),
                5..9 => {
                    start_offset = node.rig.log.start_offset();
                    node.take_point(count % 2 == 0).await;
                }
                9 | 10 => node.upload().await,
                11 if count < 6 => node.rig.log.purge_below(node.rig.rng.i64(0..=node.end_offset)).unwrap(),
                11 => node.rig.log.delete_below(node.rig.rng.i64(0..=node.rig.end_offset())).unwrap(),
                12 => node.restart(),
                13 => {
                    node.rig.evict();
                    node.rig.collect_all().await.unwrap();
                    node.journal.sweep().await.unwrap();
                }
                14 => node.rig.roll(),
                _ => {
                    node.restore().await.unwrap_or_else(|error| panic!("seed {seed}: {error}"));
                    let restored_start = node.rig.log.start_offset();
                    assert_eq!(node.rig.end_offset(), node.end_offset, "seed {seed}");
                    assert!(restored_start >= start_offset, "seed {seed}: deleted records are back");
                    node.written.truncate(node.end_offset as usize);
                    let records = node.rig.replay().await.unwrap();
                    assert!(records == node.written[restored_start as usize..], "seed {seed}");
                }
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn tails_go_once_segments_cover_them() {
    let mut node = Node::new(0);
    let mut most = 0;
    for _ in 0..200 {
        node.write(1);
        most = most.max(node.take_point(false).await.tails.len());
        node.upload().await;
    }
    assert!(most <= 2 * 200 / node.rig.log.manifest().segments() as usize, "{most} tails were listed at once");

    node.rig.roll();
    node.upload().await;
    let point = node.take_point(false).await;
    assert!(point.topics.is_empty() && point.tails.is_empty());
    assert!(node.journal.sweep().await.unwrap());
    assert_eq!(node.tail_keys().len(), 200);
    assert!(!node.journal.sweep().await.unwrap() && node.tail_keys().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_staged_segment_is_uploaded_once_and_outlasts_a_successors_sweep() {
    let mut node = Node::new(0);
    node.write(40);
    node.rig.roll();
    let point = node.take_point(true).await;
    let staged = point.partition(PARTITION).unwrap().staged.clone();
    assert!(point.tails.is_empty() && staged.len() > 1 && node.rig.log.manifest().end_offset == 0);
    node.upload().await;
    assert_eq!(node.rig.log.segments(&node.rig.log.manifest(), 0..i64::MAX, 100).await.unwrap(), staged);

    node.write(40);
    node.rig.roll();
    node.take_point(true).await;
    node.restart();
    node.rig.collect_all().await.unwrap();
    node.restore().await.unwrap();
    assert_eq!(node.rig.replay().await.unwrap(), node.written);
    node.rig.roll();
    node.take_point(false).await;
    node.upload().await;
    node.rig.collect_all().await.unwrap();
    node.rig.assert_bucket_is_tidy().await;
}

#[tokio::test(start_paused = true)]
async fn a_missing_tail_is_named_and_never_skipped() {
    let mut node = Node::new(0);
    for _ in 0..3 {
        node.write(1);
        node.take_point(false).await;
    }
    let key = node.tail_keys().remove(1);
    node.rig.tier.bucket.delete(std::slice::from_ref(&key)).await.unwrap();
    assert!(matches!(node.restore().await, Err(TierError::Missing(missing)) if missing == key));
}

#[tokio::test(start_paused = true)]
async fn no_damage_to_a_tail_decodes() {
    let mut node = Node::new(0);
    node.write(2);
    node.take_point(false).await;
    let bytes = node.rig.store.object(&node.tail_keys()[0]).unwrap();
    assert_eq!(TailObject::decode("key", &bytes).unwrap().runs.len(), 1);
    for position in 0..bytes.len() {
        let mut flipped = bytes.to_vec();
        flipped[position] ^= 1;
        assert!(TailObject::decode("key", &flipped).is_err() && TailObject::decode("key", &bytes[..position]).is_err());
    }
}

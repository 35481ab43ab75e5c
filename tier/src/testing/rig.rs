//! One partition over a simulated disk, clock and bucket.
//!
//! What a bucket fault can make fail returns a `Result`; everything else panics on an error.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use tierlog_hot::Append;

use tierlog_hot::batch::{self, Accepted, Codec};
use tierlog_hot::disk::Disk;
use tierlog_hot::testing::{ManualClock, MemoryDisk, OwnedRecord, accept, builder_of, records_in};
use tierlog_hot::{Clock, LogConfig};

use super::FaultyStore;
use crate::journal::Epoch;
use crate::{Folder, LocalRetention, ReadRequest, Tier, TierConfig, TierError, TieredLog};

/// `store`, `tier` and `log` belong to one process, and are replaced by every restart.
#[derive(Debug)]
pub struct Rig {
    pub disk: Arc<MemoryDisk>,
    pub clock: Arc<ManualClock>,
    pub store: FaultyStore,
    pub tier: Arc<Tier>,
    pub log: Arc<TieredLog>,
    pub log_config: LogConfig,
    pub epoch: Epoch,
    pub rng: fastrand::Rng,
}

impl Rig {
    pub const DIR: &str = "/data/events-0";
    pub const START_MS: i64 = 1_700_000_000_000;
    /// Small enough for a few dozen batches to make many chunks, segments and pages.
    pub const TINY: TierConfig = TierConfig {
        cache_bytes: 8 << 20,
        delete_delay_ms: 60_000,
        chunk_bytes: 400,
        compression: crate::Compression::Zstd,
        page_entries: 4,
        min_staged_bytes: 1000,
        is_replicated: false,
    };

    pub fn new(seed: u64) -> Self {
        Self::with(seed, Self::TINY, 2000)
    }

    pub fn with(seed: u64, config: TierConfig, segment_bytes: u64) -> Self {
        let (disk, clock) = (Arc::new(MemoryDisk::default()), Arc::new(ManualClock::at(Self::START_MS)));
        let (store, epoch) = (FaultyStore::default(), Epoch { start: 1, ..Epoch::default() });
        let tier = Tier::new(store.bucket(), disk.clone(), clock.clone(), config);
        disk.create_dir_all(Path::new(Self::DIR)).expect("a directory");
        let log = TieredLog::create(tier.clone(), Path::new(Self::DIR), Folder::new("events", 1, 0), epoch);
        let log_config = LogConfig { segment_bytes, segment_ms: i64::MAX, index_interval_bytes: 300 };
        let (log, rng) = (log.expect("a new log"), fastrand::Rng::with_seed(seed));
        Self { disk, clock, store, tier, log, log_config, epoch, rng }
    }

    pub fn now_ms(&self) -> i64 {
        self.clock.now_ms()
    }

    pub fn end_offset(&self) -> i64 {
        self.log.hot().end_offset()
    }

    /// Appends `records` as one batch, unsynced, and returns the offsets that they got in place of their own.
    pub fn append(&self, records: &[OwnedRecord], codec: Codec) -> Range<i64> {
        self.append_batch(&accept(builder_of(records, codec)))
    }

    pub fn append_batch(&self, batch: &Accepted) -> Range<i64> {
        let appended = self.log.hot().append(batch, &self.log_config, self.now_ms()).expect("an append");
        appended.base_offset..appended.end_offset
    }

    /// Appends a batch of a few records from the last second, in no order of time, and returns them.
    pub fn append_random(&mut self) -> Vec<OwnedRecord> {
        let (base, mut records) = (self.end_offset(), Vec::new());
        for offset in base..base + self.rng.i64(1..5) {
            let timestamp = self.now_ms() - self.rng.i64(0..1000);
            records.push(OwnedRecord::random(&mut self.rng, offset, timestamp));
        }
        self.append(&records, Codec::None);
        records
    }

    /// Syncs all that was appended, and seals the closed segments.
    pub fn sync(&self) {
        self.log.flush(false, || ()).expect("a flush");
    }

    /// Closes and seals the active segment.
    pub fn roll(&self) {
        self.log.hot().roll().expect("a roll");
        self.sync();
    }

    /// Uploads every sealed segment.
    pub async fn upload(&self) -> Result<(), TierError> {
        while self.log.upload_next(i64::MAX).await?.is_some() {}
        Ok(())
    }

    /// Brings all that was appended into the bucket.
    pub async fn flush(&self) -> Result<(), TierError> {
        self.roll();
        self.upload().await
    }

    /// Removes every local segment that may go.
    pub fn evict(&self) {
        self.log.evict(LocalRetention { ms: None, bytes: Some(0) }).expect("an eviction");
    }

    /// Collects, letting time pass, until nothing is retired and every sweep has run.
    pub async fn collect_all(&self) -> Result<(), TierError> {
        loop {
            self.log.collect(true).await?;
            self.clock.advance(self.tier.config.delete_delay_ms.max(10 * 60_000));
            if !self.log.needs_collection(true) {
                return Ok(());
            }
        }
    }

    /// A clean stop, and a start.
    pub fn restart(&mut self) {
        self.log.flush(true, || ()).expect("a flush");
        self.log.settle_and_close().expect("a clean stop");
        self.kill();
    }

    /// A kill, which unsynced records survive, and a start with a new epoch, a healthy connection and an empty cache.
    pub fn kill(&mut self) {
        self.log.close();
        self.store.die_after(0);
        self.store = self.store.another();
        self.epoch.start += 1;
        self.tier = Tier::new(self.store.bucket(), self.disk.clone(), self.clock.clone(), self.tier.config);
        let folder = self.log.folder().clone();
        let log = TieredLog::open(self.tier.clone(), Path::new(Self::DIR), folder, self.epoch, &self.log_config);
        self.log = log.expect("a recovered log");
    }

    /// Like [`kill`](Self::kill), but any tail of the unsynced records is lost.
    pub fn cut_power(&mut self) {
        self.log.close();
        self.disk = Arc::new(self.disk.after_power_cut(&mut self.rng));
        self.kill();
    }

    /// Every record from the start to the end, as a consumer gets them.
    pub async fn replay(&self) -> Result<Vec<OwnedRecord>, TierError> {
        let (start, limit_offset) = (self.log.start_offset(), self.end_offset());
        let (mut records, mut offset) = (Vec::new(), start);
        while offset < limit_offset {
            let request = ReadRequest { offset, limit_offset, max_bytes: 1 << 20, at_least_one: true };
            let bytes = self.log.read_bytes(request).await?.expect("an offset in range");
            records.extend(records_in(&bytes).into_iter().filter(|record| record.offset >= offset));
            let last = batch::batches(&bytes).flatten().last().expect("a batch below the end");
            assert!(last.header.end_offset() > offset, "a read at {offset} made no progress");
            offset = last.header.end_offset();
        }
        Ok(records)
    }

    /// Asserts that the partition's segments, indexes and pages in the bucket are exactly those of its manifest.
    /// That holds after [`collect_all`](Self::collect_all), unless this process has a write that landed late.
    pub async fn assert_bucket_is_tidy(&self) {
        let (folder, keys) = (self.log.folder(), self.store.keys());
        let stored: BTreeSet<_> = keys.into_iter().filter(|key| folder.parse(key).is_some()).collect();
        let (mut listed, mut entries) = (BTreeSet::new(), self.log.manifest().entries.clone());
        listed.extend(self.log.manifest().snapshot.iter().map(|it| folder.key(&it.name, crate::folder::PRODUCERS)));
        while let Some(entry) = entries.pop() {
            if entry.is_segment() {
                listed.extend([crate::folder::LOG, crate::folder::INDEX].map(|kind| folder.key(&entry.name, kind)));
            } else {
                let page = crate::cold::resolve(|| self.tier.cold.page(folder, &entry)).await.expect("a listed page");
                entries.extend(page.entries.iter().cloned());
                listed.insert(folder.key(&entry.name, crate::folder::PAGE));
            }
        }
        let (orphans, missing): (Vec<_>, Vec<_>) =
            (stored.difference(&listed).collect(), listed.difference(&stored).collect());
        assert!(orphans.is_empty() && missing.is_empty(), "orphans: {orphans:?}, missing: {missing:?}");
    }
}

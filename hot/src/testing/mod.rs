//! Stand-ins for the clock and the disk, for this crate's tests and those of the crates above it.

mod memory_disk;

use std::sync::atomic::{AtomicI64, Ordering};

pub use memory_disk::MemoryDisk;

use crate::batch::{self, Accepted, BatchBuilder, Codec, Policy};
use crate::{Clock, Log};

/// A clock that moves only when told to.
#[derive(Debug)]
pub struct ManualClock(AtomicI64);

impl ManualClock {
    pub fn at(now_ms: i64) -> Self {
        Self(AtomicI64::new(now_ms))
    }

    pub fn advance(&self, ms: i64) {
        self.0.fetch_add(ms, Ordering::SeqCst);
    }
}

impl Clock for ManualClock {
    fn now_ms(&self) -> i64 {
        self.0.load(Ordering::SeqCst)
    }

    fn steady_ms(&self) -> i64 {
        self.now_ms()
    }
}

/// A record as a model keeps it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct OwnedRecord {
    pub offset: i64,
    pub timestamp: i64,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
}

impl OwnedRecord {
    pub fn random(rng: &mut fastrand::Rng, offset: i64, timestamp: i64) -> Self {
        let value = (0..rng.usize(..200)).map(|_| rng.u8(b'a'..b'e')).collect();
        Self { offset, timestamp, key: None, value: Some(value) }
    }
}

pub fn builder_of(records: &[OwnedRecord], codec: Codec) -> BatchBuilder {
    let mut builder = BatchBuilder::new(codec);
    for record in records {
        builder.push(record.timestamp, record.key.as_deref(), record.value.as_deref(), &[]);
    }
    builder
}

pub fn accept(builder: BatchBuilder) -> Accepted {
    batch::validate(&builder.finish().into(), &Policy::default()).expect("a valid batch")
}

/// Every record in `bytes`, which must be whole, sound batches.
pub fn records_in(bytes: &[u8]) -> Vec<OwnedRecord> {
    let (mut records, mut scratch) = (Vec::new(), Vec::new());
    for batch in batch::batches(bytes) {
        let batch = batch.expect("a whole batch");
        batch.verify().expect("a sound batch");
        for record in batch.records(&mut scratch).expect("readable records") {
            let batch::Record { offset, timestamp, key, value, .. } = record.expect("a sound record");
            records.push(OwnedRecord { offset, timestamp, key: key.map(Vec::from), value: value.map(Vec::from) });
        }
    }
    records
}

/// Syncs the log, and with `checkpoint` also seals its closed segments.
pub fn flush(log: &mut Log, checkpoint: bool) {
    let job = log.plan_sync();
    job.run().flatten().expect("a sync");
    log.finish_sync(&job);
    if checkpoint {
        let checkpoint = log.plan_checkpoint();
        checkpoint.run().expect("a checkpoint");
        log.finish_checkpoint(&checkpoint);
    }
}

use std::path::Path;
use std::sync::Arc;

use crate::Append;
use crate::batch::{Accepted, BatchBuilder, Codec, Marker};
use crate::disk::{self, Disk};
use crate::testing::{MemoryDisk, accept, flush};
use crate::{Aborted, AppendError, Log, LogConfig, SequenceError};

const CONFIG: LogConfig = LogConfig { segment_bytes: 1 << 20, segment_ms: i64::MAX, index_interval_bytes: 100 };
const DIR: &str = "/data/t-0";

fn new_log() -> (Arc<MemoryDisk>, Log) {
    let disk = Arc::new(MemoryDisk::default());
    disk.create_dir_all(Path::new(DIR)).unwrap();
    (disk.clone(), Log::create(disk, Path::new(DIR)).unwrap())
}

fn data(producer: i64, epoch: i16, sequence: i32, is_transactional: bool) -> Accepted {
    let mut builder = BatchBuilder::new(Codec::None);
    builder.set_producer(producer, epoch, sequence);
    if is_transactional {
        builder.set_transactional();
    }
    builder.push(1, None, Some(b"value"), &[]);
    accept(builder)
}

fn marker(producer_id: i64, epoch: i16, commit: bool, coordinator_epoch: i32) -> Accepted {
    Marker { producer_id, epoch, commit, coordinator_epoch }.batch(1)
}

fn append(log: &mut Log, batch: Accepted) -> Result<i64, SequenceError> {
    match log.append(&batch, &CONFIG, 1) {
        Err(AppendError::Sequence(error)) => Err(error),
        appended => Ok(appended.unwrap().base_offset),
    }
}

#[test]
fn the_stable_offset_waits_until_the_marker_is_visible() {
    let (_, mut log) = new_log();
    for batch in [data(1, 0, 0, true), data(2, 0, 0, true), marker(1, 0, true, 0), marker(2, 0, false, 0)] {
        append(&mut log, batch).unwrap();
    }
    assert_eq!([0, 1, 2, 3, 4].map(|high_watermark| log.stable_offset(high_watermark)), [0, 0, 0, 1, 4]);
}

#[test]
fn a_sync_makes_no_marker_visible() {
    let (_, mut log) = new_log();
    for batch in [data(1, 0, 0, true), marker(1, 0, true, 0), data(2, 0, 0, false)] {
        append(&mut log, batch).unwrap();
        let job = log.plan_sync();
        job.run().flatten().unwrap();
        log.finish_sync(&job);
    }
    assert_eq!(log.stable_offset(1), 0);
}

#[test]
fn markers_fence_older_producers_and_coordinators() {
    let (_, mut log) = new_log();
    append(&mut log, data(1, 0, 0, true)).unwrap();
    assert_eq!(append(&mut log, data(1, 0, 1, false)), Err(SequenceError::InTransaction));
    log.forget_producers_idle_since(i64::MAX);
    assert_eq!(log.stable_offset(1), 0);

    append(&mut log, marker(1, 0, true, 5)).unwrap();
    assert_eq!(append(&mut log, data(1, 0, 1, true)), Ok(2), "sequences go on within an epoch");
    let stale = SequenceError::StaleCoordinator { sent: 4, current: 5 };
    assert_eq!(append(&mut log, marker(1, 1, false, 4)), Err(stale));
    append(&mut log, marker(1, 1, false, 5)).unwrap();
    assert_eq!(append(&mut log, data(1, 0, 2, true)), Err(SequenceError::StaleEpoch { sent: 0, current: 1 }));
    assert_eq!(append(&mut log, data(1, 1, 2, true)), Err(SequenceError::OutOfOrder { sent: 2, expected: 0 }));
}

#[test]
fn recovery_finds_the_same_transactions_by_summary_and_by_scan() {
    for has_summaries in [false, true] {
        let (disk, mut log) = new_log();
        append(&mut log, data(1, 0, 0, true)).unwrap();
        append(&mut log, data(2, 0, 0, true)).unwrap();
        log.roll().unwrap();
        append(&mut log, marker(3, 0, false, 0)).unwrap();
        append(&mut log, marker(1, 0, false, 0)).unwrap();
        flush(&mut log, has_summaries);

        let mut log = Log::open(disk.clone(), Path::new(DIR), &CONFIG, 0, 1).unwrap();
        assert_eq!(log.aborts(), [Aborted { producer_id: 1, first_offset: 0, marker_offset: 3, stable_offset: 1 }]);
        assert_eq!(log.stable_offset(4), 1);
        let index = disk::read(&*disk, &Path::new(DIR).join("00000000000000000002.txnindex"), 100).unwrap();
        assert_eq!(index, [&[0, 0][..], &[1, 0, 3, 1].map(i64::to_be_bytes).concat()].concat());
    }
}

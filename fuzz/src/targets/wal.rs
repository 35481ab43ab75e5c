//! The entries of a frame of the write-ahead log, behind a checksum that holds.

use std::path::Path;
use std::sync::Arc;

use tierlog_hot::batch::{BatchBuilder, Codec};
use tierlog_hot::checksum::crc32c;
use tierlog_hot::disk::{self, Disk};
use tierlog_hot::testing::MemoryDisk;
use tierlog_hot::wal::{Frame, Wal};
use tierlog_hot::{Append, Log, LogConfig};

const DIR: &str = "/data";
const PARTITION: &str = "/data/t-0";
const FILE: &str = "/data/tierlog.wal.0";
const CONFIG: LogConfig = LogConfig { segment_bytes: 1 << 20, segment_ms: i64::MAX, index_interval_bytes: 4096 };
/// Where the first frame has its length, behind the heading and the salt.
const LENGTH_AT: usize = 128 + 8;

fn disk_with_one_frame() -> Arc<MemoryDisk> {
    let (disk, mut frame, mut batch) = (Arc::<MemoryDisk>::default(), Frame::default(), BatchBuilder::new(Codec::None));
    disk.create_dir_all(Path::new(PARTITION)).expect("a directory");
    let mut log = Log::create(disk.clone(), Path::new(PARTITION)).expect("a log");
    batch.push(1, None, Some(b"value"), &[]);
    log.append(&batch.accept(), &CONFIG, 0).expect("an append");
    frame.add(&log.unsynced().expect("its bytes")).expect("an entry");
    let mut wal = Wal::replay(disk.clone(), Path::new(DIR)).expect("no files");
    assert!(wal.start(4096).and_then(|()| wal.commit(&mut frame, 0)).expect("a commit"));
    disk
}

pub fn run(input: &[u8]) {
    let disk = disk_with_one_frame();
    disk.tamper(Path::new(FILE), |bytes| {
        bytes.truncate(LENGTH_AT);
        bytes.extend([&(input.len() as u32).to_be_bytes(), &crc32c(input).to_be_bytes(), input].concat());
    });
    if Wal::replay(disk.clone(), Path::new(DIR)).and_then(|mut wal| wal.start(4096)).is_ok() {
        Log::open(disk, Path::new(PARTITION), &CONFIG, 0, 0).ok();
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let file = disk::read(&*disk_with_one_frame(), Path::new(FILE), u64::MAX).expect("the file");
    let (len, rest) = file[LENGTH_AT..].split_first_chunk().expect("a frame");
    let entry = &rest[4..][..u32::from_be_bytes(*len) as usize];
    vec![entry.into(), entry.repeat(2)]
}

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::file::FILE_NAMES;
use super::{Frame, Wal};
use crate::batch::Codec;
use crate::disk::{self, Disk};
use crate::testing::{MemoryDisk, OwnedRecord, accept, builder_of, flush};
use crate::{Append, Log, LogConfig, LogError};

const DIR: &str = "/data";
const CONFIG: LogConfig = LogConfig { segment_bytes: 4000, segment_ms: i64::MAX, index_interval_bytes: 300 };

struct Fixture {
    disk: Arc<MemoryDisk>,
    wal: Wal,
    logs: Vec<Log>,
}

fn dir_of(number: usize) -> PathBuf {
    Path::new(DIR).join(format!("t-{number}"))
}

impl Fixture {
    fn new(logs: usize) -> Self {
        let disk = Arc::<MemoryDisk>::default();
        for dir in (0..logs).map(dir_of) {
            disk.create_dir_all(&dir).unwrap();
            Log::create(disk.clone(), &dir).unwrap();
        }
        Self::open(disk, logs).unwrap()
    }

    fn open(disk: Arc<MemoryDisk>, logs: usize) -> Result<Self, LogError> {
        let mut wal = Wal::replay(disk.clone(), Path::new(DIR))?;
        wal.start(8000)?;
        let logs = (0..logs).map(|number| Log::open(disk.clone(), &dir_of(number), &CONFIG, 0, 0));
        Ok(Self { logs: logs.collect::<Result<_, _>>()?, disk, wal })
    }

    fn append(&mut self, number: usize, rng: &mut fastrand::Rng) {
        let batch = accept(builder_of(&[OwnedRecord::random(rng, 0, 1)], Codec::None));
        self.logs[number].append(&batch, &CONFIG, 0).unwrap();
    }

    /// Syncs all logs, and returns how many the write-ahead log has taken.
    fn commit(&mut self, now_ms: i64) -> usize {
        let (mut frame, mut members) = (Frame::default(), Vec::new());
        for log in self.logs.iter_mut().filter(|log| log.needs_sync()) {
            match log.unsynced().filter(|it| self.wal.takes(it)) {
                Some(unsynced) => members.extend(frame.add(&unsynced).ok().map(|()| (log, unsynced))),
                None => flush(log, true),
            }
        }
        let is_committed = !members.is_empty() && self.wal.commit(&mut frame, now_ms).unwrap();
        let taken = if is_committed { members.len() } else { 0 };
        for (log, unsynced) in members {
            if is_committed { log.finish_commit(&unsynced) } else { flush(log, false) }
        }
        taken
    }

    fn bytes(&self, number: usize) -> Vec<u8> {
        let read = |segment: &Arc<crate::Segment>| disk::read(&*self.disk, segment.path(), u64::MAX).unwrap();
        self.logs[number].segments().flat_map(read).collect()
    }

    fn recreate(&mut self, number: usize) {
        let dir = dir_of(number);
        if let Some(release) = self.wal.plan_release(&dir).unwrap() {
            release.run().and_then(|()| self.wal.finish_release(&release)).unwrap();
        }
        self.disk.remove_dir_all(&dir).and_then(|()| self.disk.create_dir_all(&dir)).unwrap();
        self.logs[number] = Log::create(self.disk.clone(), &dir).unwrap();
    }
}

#[test]
fn a_power_cut_keeps_what_was_committed_and_brings_nothing_else_back() {
    let mut taken = 0;
    for seed in 0..150 {
        let (rng, mut fixture, mut now_ms) = (&mut fastrand::Rng::with_seed(seed), Fixture::new(3), 0);
        let mut trim = None;
        for _ in 0..200 {
            match (rng.u8(..40), rng.usize(..3)) {
                (0..18, number) => fixture.append(number, rng),
                (18..30, _) => taken += fixture.commit(now_ms),
                (30..32, number) => flush(&mut fixture.logs[number], rng.bool()),
                (32..34, number) => fixture.recreate(number),
                (34..38, _) => match trim.take() {
                    None => trim = fixture.wal.plan_trim(),
                    Some(mut trim) => {
                        trim.run().unwrap();
                        fixture.wal.finish_trim(trim, true);
                    }
                },
                (38, _) => now_ms += 40_000,
                _ => {
                    let before = [0, 1, 2].map(|number| (fixture.logs[number].synced_offset(), fixture.bytes(number)));
                    let disk = if rng.bool() { fixture.disk.after_power_cut(rng).into() } else { fixture.disk };
                    (fixture, trim) = (Fixture::open(disk, 3).unwrap(), None);
                    for (number, (synced, bytes)) in before.into_iter().enumerate() {
                        assert!(fixture.logs[number].end_offset() >= synced, "seed {seed}");
                        assert!(bytes.starts_with(&fixture.bytes(number)), "seed {seed}");
                    }
                }
            }
        }
    }
    assert!(taken > 5000, "{taken}");
}

#[test]
fn the_files_stay_within_their_bytes_and_a_drain_leaves_nothing_to_read() {
    let (rng, mut fixture) = (&mut fastrand::Rng::with_seed(0), Fixture::new(1));
    for _ in 0..500 {
        fixture.append(0, rng);
        fixture.commit(0);
    }
    let size = |name: &&str| fixture.disk.open(&Path::new(DIR).join(name)).unwrap().size().unwrap();
    assert!((6000..=8000).contains(&FILE_NAMES.iter().map(size).sum::<u64>()));
    fixture.wal.drain().unwrap();
    assert!(Wal::replay(fixture.disk.clone(), Path::new(DIR)).unwrap().replayed.unwrap().segments.is_empty());
}

#[test]
fn a_changed_byte_is_reported_unless_it_may_be_a_torn_last_frame() {
    let (rng, mut fixture) = (&mut fastrand::Rng::with_seed(0), Fixture::new(1));
    let mut ends = Vec::new();
    for _ in 0..3 {
        fixture.append(0, rng);
        assert_eq!(fixture.commit(0), 1);
        ends.push(fixture.wal.current.as_ref().unwrap().file.end() as usize);
    }
    let path = Path::new(DIR).join(FILE_NAMES[0]);
    let heading_len = disk::read(&*fixture.disk, &path, u64::MAX).unwrap().iter().position(|&byte| byte == 0).unwrap();
    for position in (0..heading_len).chain(128..ends[2]) {
        fixture.disk.tamper(&path, |bytes| bytes[position] ^= 1);
        let error = Wal::replay(fixture.disk.clone(), Path::new(DIR)).err();
        assert_eq!(error.is_some_and(|it| it.to_string().contains(FILE_NAMES[0])), position < ends[1], "{position}");
        fixture.disk.tamper(&path, |bytes| bytes[position] ^= 1);
    }
}

//! Kafka's segment files, opened for reading only. Everything here blocks.

use std::fs::{self, File};
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use tierlog_hot::batch::{Batch, BatchError, HEADER_LEN, Header};
use tierlog_hot::{AtPath, LogError};

const BUFFER_BYTES: usize = 256 << 10;
/// Bounds the memory and the time that checksums take in a search past a flaw.
const MAX_PROBED_BYTES: u64 = 64 << 20;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct SegmentFile {
    pub path: PathBuf,
    /// The number that its name starts with.
    pub base_offset: i64,
    pub bytes: u64,
    pub modified_ms: i64,
}

/// The files in `dir` that are named by an offset and end in `suffix`, in order.
pub(super) fn list_files(dir: &Path, suffix: &str) -> Result<Vec<SegmentFile>, LogError> {
    let mut files = Vec::new();
    for entry in fs::read_dir(dir).at(dir)? {
        let path = entry.at(dir)?.path();
        let name = path.file_name().and_then(|name| name.to_str()).filter(|name| name.ends_with(suffix));
        let Some(base_offset @ 0..) = name.and_then(|name| name.get(..20)?.parse().ok()) else { continue };
        let metadata = fs::metadata(&path).at(&path)?;
        let modified_ms = metadata.mtime().saturating_mul(1000);
        files.push(SegmentFile { path, base_offset, bytes: metadata.len(), modified_ms });
    }
    files.sort_by_key(|file| file.base_offset);
    Ok(files)
}

/// Reads a range of a file batch by batch, and verifies each checksum.
pub(super) struct Batches {
    path: PathBuf,
    file: BufReader<File>,
    rest: Range<u64>,
    /// Where `buffer` was read from.
    last_position: u64,
    buffer: Vec<u8>,
}

impl Batches {
    pub fn open(path: &Path, range: Range<u64>) -> Result<Self, LogError> {
        let mut file = File::open(path).at(path)?;
        file.seek(SeekFrom::Start(range.start)).at(path)?;
        Ok(Self {
            path: path.into(),
            file: BufReader::with_capacity(BUFFER_BYTES, file),
            last_position: range.start,
            rest: range,
            buffer: Vec::new(),
        })
    }

    pub fn position(&self) -> u64 {
        self.rest.start
    }

    /// What was read last, even if it was no batch.
    pub fn last_bytes(&self) -> &[u8] {
        &self.buffer
    }

    /// The outer error is the disk's. Reading can go on after a bad checksum, but after no other flaw.
    pub fn try_next(&mut self) -> Result<Option<Result<Batch<'_>, BatchError>>, LogError> {
        let left = self.rest.end - self.rest.start;
        if left == 0 {
            return Ok(None);
        }
        self.last_position = self.rest.start;
        self.buffer.resize(left.min(HEADER_LEN as u64) as usize, 0);
        self.file.read_exact(&mut self.buffer).at(&self.path)?;
        let len = match Header::parse(&self.buffer) {
            Ok(header) if header.len as u64 <= left => header.len,
            outcome => return Ok(Some(outcome.and(Err(BatchError::Truncated)))),
        };
        self.buffer.resize(len, 0);
        self.file.read_exact(&mut self.buffer[HEADER_LEN..]).at(&self.path)?;
        self.rest.start += len as u64;
        Ok(Some(Batch::parse(&self.buffer).and_then(|batch| batch.verify().map(|()| batch))))
    }

    /// Whether the flaw that was read last is a torn tail: no sound batch from `next_offset` on lies anywhere after it.
    /// Its length cannot be trusted, so every position is tried. A rest with too much to rule out is no tail either.
    pub fn is_torn_tail(&self, next_offset: i64) -> Result<bool, LogError> {
        let (file, end) = (self.file.get_ref(), self.rest.end);
        // The offsets of one segment differ by no more than this.
        let offsets = next_offset..=next_offset.saturating_add(i32::MAX.into());
        let (mut window, mut candidate, mut probed) = (Vec::new(), Vec::new(), 0);
        for start in (self.last_position + 1..end).step_by(BUFFER_BYTES) {
            window.resize((end - start).min((BUFFER_BYTES + HEADER_LEN - 1) as u64) as usize, 0);
            file.read_exact_at(&mut window, start).at(&self.path)?;
            for (position, bytes) in (start..).zip(window.windows(HEADER_LEN)) {
                let Ok(header) = Header::parse(bytes) else { continue };
                if !offsets.contains(&header.base_offset) || header.len as u64 > end - position {
                    continue;
                }
                probed += header.len as u64;
                if probed > MAX_PROBED_BYTES {
                    return Ok(false);
                }
                candidate.resize(header.len, 0);
                file.read_exact_at(&mut candidate, position).at(&self.path)?;
                if Batch::parse(&candidate).is_ok_and(|batch| batch.verify().is_ok()) {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// For a range that has been found sound before.
    pub fn next_sound(&mut self) -> Result<Option<Batch<'_>>, LogError> {
        let (path, position) = (self.path.clone(), self.position());
        self.try_next()?.transpose().map_err(|flaw| LogError::damaged(path, format!("at byte {position}, {flaw}")))
    }
}

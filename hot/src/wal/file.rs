//! One file of the write-ahead log: a heading in its first sector, and then frames.
//!
//! The heading's random salt begins each frame, so what an earlier generation has left behind the last one is no frame.
//! A frame is synced before the next is written, so only the last can be torn.

use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::frame::{self, Frame, HEADER_LEN, Salt};
use crate::checksum::crc32c;
use crate::disk::{self, Disk, DiskFile};
use crate::format::{self, Document};
use crate::{AtPath, LogError};

pub const FILE_NAMES: [&str; 2] = ["tierlog.wal.0", "tierlog.wal.1"];
/// Within a sector, which is overwritten whole or not at all.
pub const HEADING_LEN: u64 = 128;
/// A file grows by zeros, this many at most.
const GROWTH_BYTES: u64 = 1 << 20;
/// Far above what a commit writes.
const MAX_FRAME_BYTES: u64 = 64 << 20;
const SEARCH_BYTES: u64 = 1 << 20;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct Heading {
    generation: u64,
    salt: u64,
}

impl Document for Heading {
    const KIND: &'static str = "wal";
    const VERSION: u32 = 1;

    fn is_plausible(&self) -> bool {
        format::are_plausible([self.generation])
    }
}

impl Heading {
    fn new(generation: u64) -> Self {
        Self { generation, salt: fastrand::u64(1..) }
    }

    fn encode(self) -> Vec<u8> {
        let mut bytes = format::encode(&self);
        bytes.resize(HEADING_LEN as usize, 0);
        bytes
    }
}

#[derive(Debug, Clone)]
pub(super) struct WalFile {
    path: Arc<Path>,
    file: Arc<dyn DiskFile>,
    heading: Heading,
    /// Where the next frame goes, or is read.
    end: u64,
    size: u64,
}

impl WalFile {
    /// An empty one, in the space of the file that is there.
    pub fn create(disk: &dyn Disk, path: &Path, generation: u64) -> Result<Self, LogError> {
        if disk.open(path).at(path).is_err_and(|error| error.is_not_found()) {
            disk::replace(disk, path, &Heading::new(generation).encode()).at(path)?;
        }
        // An earlier process may have been killed before this.
        path.parent().map_or(Ok(()), |dir| disk.sync_dir(dir).at(dir))?;
        let mut file = Self::open(disk, path)?;
        file.reset(generation).map(|()| file)
    }

    pub fn open(disk: &dyn Disk, path: &Path) -> Result<Self, LogError> {
        Self::over(disk.open_in_place(path).at(path)?, path)
    }

    pub fn over(file: Arc<dyn DiskFile>, path: &Path) -> Result<Self, LogError> {
        let size = file.size().at(path)?;
        let mut bytes = vec![0; size.min(HEADING_LEN) as usize];
        file.read_at(&mut bytes, 0).at(path)?;
        let document = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
        let heading = format::decode(document).map_err(|error| error.at(path))?;
        Ok(Self { path: path.into(), file, heading, end: HEADING_LEN, size })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn generation(&self) -> u64 {
        self.heading.generation
    }

    pub fn end(&self) -> u64 {
        self.end
    }

    fn salt(&self) -> Salt {
        self.heading.salt.to_be_bytes()
    }

    pub fn sync(&self) -> Result<(), LogError> {
        self.file.sync().at(&self.path)
    }

    pub fn reset(&mut self, generation: u64) -> Result<(), LogError> {
        let heading = Heading::new(generation);
        self.file.write_at(&heading.encode(), 0).and_then(|()| self.file.sync()).at(&self.path)?;
        (self.heading, self.end) = (heading, HEADING_LEN);
        Ok(())
    }

    pub fn append(&mut self, frame: &mut Frame, capacity: u64) -> Result<(), LogError> {
        let end = self.end + frame.len();
        self.file.write_at(frame.seal(self.salt()), self.end).at(&self.path)?;
        if end > self.size {
            // Written, not merely allocated, or the first sync of each block would still change metadata.
            let zeros = vec![0; end.min(GROWTH_BYTES).min(capacity.saturating_sub(end)) as usize];
            self.size = end + self.file.write_at(&zeros, end).map_or(0, |()| zeros.len() as u64);
        }
        self.sync()?;
        self.end = end;
        Ok(())
    }

    /// Reads the next frame's entries, or returns false after the last.
    pub fn next_frame(&mut self, entries: &mut Vec<u8>) -> Result<bool, LogError> {
        let is_sound = self.read_frame(self.end, entries)?;
        self.end += if is_sound { (HEADER_LEN + entries.len()) as u64 } else { 0 };
        Ok(is_sound)
    }

    fn read_frame(&self, position: u64, entries: &mut Vec<u8>) -> Result<bool, LogError> {
        let (mut header, start) = ([0; HEADER_LEN], position + HEADER_LEN as u64);
        let Some(room) = self.size.checked_sub(start) else { return Ok(false) };
        self.file.read_at(&mut header, position).at(&self.path)?;
        let parsed = frame::parse_header(&header, self.salt());
        let Some((len, crc)) = parsed.filter(|(len, _)| (1..=room.min(MAX_FRAME_BYTES)).contains(len)) else {
            return Ok(false);
        };
        entries.resize(len as usize, 0);
        self.file.read_at(entries, start).at(&self.path)?;
        Ok(crc32c(entries) == crc)
    }

    /// Fails if a sound frame follows the place at which reading has stopped. A torn write does not leave that.
    pub fn check_end(&self) -> Result<(), LogError> {
        let (salt, mut window, mut entries) = (self.salt(), Vec::new(), Vec::new());
        let limit = self.size.min(self.end + 2 * super::FRAME_BYTES);
        for start in (self.end..limit).step_by(SEARCH_BYTES as usize) {
            window.resize((self.size - start).min(SEARCH_BYTES + salt.len() as u64) as usize, 0);
            self.file.read_at(&mut window, start).at(&self.path)?;
            for found in memchr::memmem::find_iter(&window, &salt) {
                if self.read_frame(start + found as u64, &mut entries)? {
                    return Err(LogError::damaged(&*self.path, format!("its frame at byte {} has changed", self.end)));
                }
            }
        }
        Ok(())
    }
}

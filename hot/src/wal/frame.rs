//! What one commit writes.
//!
//! ```text
//! frame:  salt (8)  length of the entries (4)  their CRC-32C (4)  entries
//! entry:  length of the directory's name, that name, base offset, position, length of the bytes, those bytes
//! ```
//!
//! The numbers of an entry are zigzag varints. One without bytes voids the earlier entries of its directory.

use std::path::{Component, Path};
use std::sync::Arc;

use crate::checksum::crc32c;
use crate::{AtPath, LogError, Unsynced, varint};

pub(super) const HEADER_LEN: usize = 16;

pub(super) type Salt = [u8; 8];

#[derive(Debug)]
pub struct Frame {
    bytes: Vec<u8>,
    segments: Vec<(Arc<Path>, i64)>,
}

#[derive(Debug)]
pub struct Entry<'a> {
    /// Of the partition's directory.
    pub name: &'a str,
    pub base_offset: i64,
    pub position: u64,
    pub bytes: &'a [u8],
}

impl Default for Frame {
    fn default() -> Self {
        Self { bytes: vec![0; HEADER_LEN], segments: Vec::new() }
    }
}

impl Frame {
    pub(super) fn voiding(dir: &Path) -> Self {
        let mut frame = Self::default();
        frame.begin_entry(dir, [0; 3]);
        frame
    }

    /// Copies the bytes from their segment. After an error the frame is as it was.
    pub fn add(&mut self, Unsynced { dir, segment, range, .. }: &Unsynced) -> Result<(), LogError> {
        let (file, before) = (segment.file()?, self.bytes.len());
        self.begin_entry(dir, [segment.base_offset(), range.start as i64, (range.end - range.start) as i64]);
        let start = self.bytes.len();
        self.bytes.resize(start + (range.end - range.start) as usize, 0);
        let read = file.read_at(&mut self.bytes[start..], range.start).at(segment.path());
        read.inspect_err(|_| self.bytes.truncate(before))?;
        self.segments.push((dir.clone(), segment.base_offset()));
        Ok(())
    }

    fn begin_entry(&mut self, dir: &Path, numbers: [i64; 3]) {
        let name = dir.file_name().unwrap_or_default().as_encoded_bytes();
        varint::put_signed(&mut self.bytes, name.len() as i64);
        self.bytes.extend_from_slice(name);
        numbers.into_iter().for_each(|number| varint::put_signed(&mut self.bytes, number));
    }

    pub fn clear(&mut self) {
        self.bytes.truncate(HEADER_LEN);
        self.segments.clear();
    }

    pub(super) fn len(&self) -> u64 {
        self.bytes.len() as u64
    }

    pub(super) fn segments(&self) -> &[(Arc<Path>, i64)] {
        &self.segments
    }

    pub(super) fn seal(&mut self, salt: Salt) -> &[u8] {
        let (header, entries) = self.bytes.split_at_mut(HEADER_LEN);
        header[..8].copy_from_slice(&salt);
        header[8..12].copy_from_slice(&(entries.len() as u32).to_be_bytes());
        header[12..].copy_from_slice(&crc32c(entries).to_be_bytes());
        &self.bytes
    }
}

/// The length of the entries and their checksum, if the header has that salt.
pub(super) fn parse_header(header: &[u8; HEADER_LEN], salt: Salt) -> Option<(u64, u32)> {
    let (len, crc) = header.strip_prefix(&salt)?.split_first_chunk()?;
    Some((u32::from_be_bytes(*len).into(), u32::from_be_bytes(*crc.first_chunk()?)))
}

/// `None` if it is malformed.
pub(super) fn take_entry<'a>(rest: &mut &'a [u8]) -> Option<Entry<'a>> {
    let number = |rest: &mut &[u8]| varint::get_i64(rest).filter(|number| (0..1 << 60).contains(number));
    let name_len = number(rest)? as usize;
    let name = str::from_utf8(rest.split_off(..name_len)?).ok()?;
    let is_plain = Path::new(name).components().eq([Component::Normal(name.as_ref())]);
    let [base_offset, position, len] = [number(rest)?, number(rest)?, number(rest)?];
    let bytes = rest.split_off(..len as usize)?;
    is_plain.then_some(Entry { name, base_offset, position: position as u64, bytes })
}

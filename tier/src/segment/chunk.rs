//! A run of whole batches: the unit of compression, checksums, seeks, searches and caching.

use std::cell::RefCell;
use std::io::Cursor;

use bytes::Bytes;
use serde::Serialize;
use tierlog_hot::batch::{self, NO_TIMESTAMP};
use tierlog_hot::checksum::crc32c;
use zstd::bulk::{Compressor, Decompressor};
use zstd::zstd_safe::{self, CParameter};

use super::key_filter::{ChunkKeys, KeyHash};
use crate::TierError;
use crate::bucket::Bucket;

/// On JSON in chunks of this size, higher levels are slower and no smaller, and so is a larger table.
const ZSTD_PARAMETERS: [CParameter; 3] =
    [CParameter::CompressionLevel(1), CParameter::HashLog(13), CParameter::MinMatch(6)];
/// A chunk is stored as it is unless this many samples of it shrink by a fiftieth.
const SAMPLES: usize = 4;
const SAMPLE_BYTES: usize = 4 << 10;
const MIN_SAMPLED_BYTES: usize = 64 << 10;

thread_local! {
    static DECOMPRESSOR: RefCell<Decompressor<'static>> = RefCell::default();
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Compression {
    None,
    Zstd,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub(crate) struct Chunk {
    /// These three are of the object, and the next two of the batches.
    pub position: u64,
    pub stored_bytes: u32,
    pub stored_crc: u32,
    pub bytes: u32,
    pub crc: u32,
    pub end_offset: i64,
    /// Markers included, as ListOffsets has it.
    pub max_timestamp: i64,
    /// The least and the greatest of its records' timestamps. Without records, the first is the greater.
    pub record_times: [i64; 2],
    /// Of each shard of its key filter.
    pub filter_bytes: u32,
}

/// What a chunk's batches hold.
pub(crate) struct Contents {
    pub end_offset: i64,
    pub max_timestamp: i64,
    pub record_times: [i64; 2],
    pub filter: Vec<u8>,
}

impl Contents {
    /// A batch whose records cannot be read may hold anything. Blocks.
    pub fn of(batches: &[u8]) -> Self {
        let (mut end_offset, mut max_timestamp, mut record_times) = (0, NO_TIMESTAMP, [i64::MAX, i64::MIN]);
        let (mut keys, mut scratch) = (ChunkKeys::default(), Vec::new());
        for batch in batch::batches(batches).flatten() {
            (end_offset, max_timestamp) = (batch.header.end_offset(), max_timestamp.max(batch.header.max_timestamp));
            if batch.header.is_control() || batch.header.record_count == 0 {
                continue;
            }
            let outcome = batch.records(&mut scratch).and_then(|mut records| {
                records.try_for_each(|record| {
                    let record = record?;
                    record_times = [record_times[0].min(record.timestamp), record_times[1].max(record.timestamp)];
                    keys.extend(record.key.map(KeyHash::of));
                    Ok(())
                })
            });
            if outcome.is_err() {
                (record_times, keys) = ([i64::MIN, i64::MAX], ChunkKeys::any());
            }
        }
        Self { end_offset, max_timestamp, record_times, filter: keys.into_filter(batches.len()) }
    }
}

/// A chunk on its way into an object, where it has no position yet.
pub(super) struct Encoded {
    pub chunk: Chunk,
    pub stored: Vec<Bytes>,
    pub filter: Vec<u8>,
}

/// Blocks.
pub(super) fn encode(chunks: Vec<Bytes>, compression: Compression) -> std::io::Result<Vec<Encoded>> {
    let mut compressor = compressor()?;
    let encode = |batches: Bytes| {
        let stored = match compression {
            Compression::None => vec![batches.clone()],
            Compression::Zstd => frame(&batches, &mut compressor)?,
        };
        let Contents { end_offset, max_timestamp, record_times, filter } = Contents::of(&batches);
        let chunk = Chunk {
            position: 0,
            stored_bytes: stored.iter().map(|part| part.len() as u32).sum(),
            stored_crc: stored.iter().fold(0, |crc, part| tierlog_hot::checksum::crc32c_append(crc, part)),
            bytes: batches.len() as u32,
            crc: crc32c(&batches),
            filter_bytes: super::key_filter::shard_bytes(&filter),
            end_offset,
            max_timestamp,
            record_times,
        };
        Ok(Encoded { chunk, stored, filter })
    };
    chunks.into_iter().map(encode).collect()
}

fn compressor() -> std::io::Result<Compressor<'static>> {
    let mut compressor = Compressor::default();
    ZSTD_PARAMETERS.into_iter().try_for_each(|parameter| compressor.set_parameter(parameter))?;
    Ok(compressor)
}

fn frame(bytes: &Bytes, compressor: &mut Compressor<'_>) -> std::io::Result<Vec<Bytes>> {
    Ok(if may_shrink(bytes, compressor)? { vec![compressor.compress(bytes)?.into()] } else { raw_frame(bytes) })
}

/// A zstd frame whatever the setting, of raw blocks without compression. Blocks.
pub(crate) fn compress_frame(bytes: &Bytes, compression: Compression) -> std::io::Result<Vec<u8>> {
    Ok(match compression {
        Compression::None => raw_frame(bytes).concat(),
        Compression::Zstd => frame(bytes, &mut compressor()?)?.concat(),
    })
}

/// Blocks.
pub(crate) fn decompress_frame(key: &str, frame: &[u8], max_bytes: u64) -> Result<Vec<u8>, TierError> {
    let malformed = || TierError::damaged(key, "it does not decompress");
    let size = zstd_safe::get_frame_content_size(frame).ok().flatten().filter(|size| *size <= max_bytes);
    let mut bytes = room_for(key, size.ok_or_else(malformed)? as usize)?;
    DECOMPRESSOR.with_borrow_mut(|zstd| zstd.decompress_to_buffer(frame, &mut bytes)).map_err(|_| malformed())?;
    Ok(bytes)
}

fn may_shrink(batches: &[u8], compressor: &mut Compressor<'_>) -> std::io::Result<bool> {
    if batches.len() < MIN_SAMPLED_BYTES {
        return Ok(true);
    }
    let samples = batches.chunks_exact(batches.len() / SAMPLES).map(|part| &part[part.len() - SAMPLE_BYTES..]);
    let sample = Vec::from_iter(samples).concat();
    Ok(compressor.compress(&sample)?.len() < sample.len() - sample.len() / 50)
}

/// A zstd frame of raw blocks (RFC 8878, 3.1.1), which the library cannot be asked for. It copies nothing.
fn raw_frame(batches: &Bytes) -> Vec<Bytes> {
    const ONE_SEGMENT_WITH_SIZE: u8 = 0b1010_0000;
    let (len, block_bytes) = (batches.len(), zstd_safe::BLOCKSIZE_MAX as usize);
    let header = [&zstd_safe::MAGICNUMBER.to_le_bytes()[..], &[ONE_SEGMENT_WITH_SIZE], &(len as u32).to_le_bytes()];
    let mut parts = vec![header.concat().into()];
    for start in (0..len).step_by(block_bytes) {
        let end = len.min(start + block_bytes);
        let header = ((end - start) as u32) << 3 | u32::from(end == len);
        parts.extend([Bytes::copy_from_slice(&header.to_le_bytes()[..3]), batches.slice(start..end)]);
    }
    parts
}

impl Chunk {
    pub fn end_position(&self) -> u64 {
        self.position + u64::from(self.stored_bytes)
    }

    /// Downloads a run of adjacent chunks, and returns their verified batches.
    pub async fn download(
        bucket: &Bucket,
        key: &str,
        run: &[Self],
        compression: Compression,
    ) -> Result<Bytes, TierError> {
        let start = run[0].position;
        crate::reread(|| async move {
            let stored = bucket.get_range(key, start..run[run.len() - 1].end_position()).await?;
            let of = move |chunk: &Self| (chunk.position - start) as usize..(chunk.end_position() - start) as usize;
            if compression == Compression::None {
                return run.iter().try_for_each(|chunk| chunk.verify(key, &stored[of(chunk)])).map(|()| stored);
            }
            let (key, run) = (key.to_owned(), run.to_vec());
            crate::blocking(move || {
                let mut batches = room_for(&key, run.iter().map(|chunk| chunk.bytes as usize).sum())?;
                run.iter().try_for_each(|chunk| chunk.decompress(&key, &stored[of(chunk)], &mut batches))?;
                Ok(batches.into())
            })
            .await
        })
        .await
    }

    /// The verified batches. It takes the buffer `stored` if it can, instead of copying.
    pub fn decode(&self, key: &str, stored: &mut Vec<u8>, compression: Compression) -> Result<Vec<u8>, TierError> {
        if compression == Compression::None {
            return self.verify(key, stored).map(|()| std::mem::take(stored));
        }
        let mut batches = room_for(key, self.bytes as usize)?;
        self.decompress(key, stored, &mut batches).map(|()| batches)
    }

    fn verify(&self, key: &str, stored: &[u8]) -> Result<(), TierError> {
        if crc32c(stored) == self.stored_crc { Ok(()) } else { Err(self.damaged(key, "fail their checksum")) }
    }

    /// Appends within the capacity of `out`, which bounds what a frame can expand to.
    fn decompress(&self, key: &str, stored: &[u8], out: &mut Vec<u8>) -> Result<(), TierError> {
        self.verify(key, stored)?;
        let (start, mut spare) = (out.len(), Cursor::new(&mut *out));
        spare.set_position(start as u64);
        match DECOMPRESSOR.with_borrow_mut(|zstd| zstd.decompress_to_buffer(stored, &mut spare)) {
            Ok(len) if len == self.bytes as usize && crc32c(&out[start..]) == self.crc => Ok(()),
            _ => Err(self.damaged(key, "do not decompress to what the index says")),
        }
    }

    fn damaged(&self, key: &str, flaw: &str) -> TierError {
        TierError::damaged(key, format!("bytes {} to {} {flaw}", self.position, self.end_position()))
    }
}

fn room_for(key: &str, bytes: usize) -> Result<Vec<u8>, TierError> {
    let mut room = Vec::new();
    let lacking = |_| TierError::Unavailable(format!("there is no memory for {bytes} bytes of {key}"));
    room.try_reserve_exact(bytes).map_err(lacking).map(|()| room)
}

/// Decodes any bytes as a chunk whose stored checksum holds, and reads what it can of them as batches.
#[cfg(any(test, feature = "testing"))]
pub fn decode_frame(stored: &[u8]) {
    let Encoded { chunk, .. } = encode(vec![Bytes::new()], Compression::Zstd).expect("a chunk").remove(0);
    let (chunk, mut batches) = (Chunk { stored_crc: crc32c(stored), ..chunk }, Vec::with_capacity(1 << 16));
    _ = chunk.decompress("key", stored, &mut batches);
    assert!(batches.len() <= 1 << 16);
    Contents::of(&batches);
}

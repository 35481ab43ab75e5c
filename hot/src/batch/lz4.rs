//! Reads an LZ4 frame straight into its place. The library's frame decoder copies every block twice, and lets a missing
//! end mark, trailing bytes and linked blocks pass, on each of which consumers would choke.

use lz4_flex::block::{DecompressError, decompress_into};
use twox_hash::XxHash32;

use super::BatchError;

const MAGIC: &[u8] = b"\x04\x22\x4d\x18";
/// Version 1 with independent blocks, and neither a dictionary nor the reserved bit.
const FIXED_FLAGS: u8 = 0x60;
const BLOCK_CHECKSUMS: u8 = 0x10;
const CONTENT_SIZE: u8 = 0x08;
const CONTENT_CHECKSUM: u8 = 0x04;
const STORED_BLOCK: u32 = 1 << 31;
/// A block is never more than this many times its compressed size.
const MAX_RATIO: usize = 255;

/// `out` must be empty.
pub(super) fn decompress(frame: &[u8], out: &mut Vec<u8>, limit: usize) -> Result<(), BatchError> {
    let malformed = || BatchError::BadCompression("it is not one sound LZ4 frame of independent blocks".into());
    read_frame(frame, out, limit).ok_or_else(malformed)?
}

/// `None` if the frame is malformed.
fn read_frame(frame: &[u8], out: &mut Vec<u8>, limit: usize) -> Option<Result<(), BatchError>> {
    let mut rest = frame.strip_prefix(MAGIC)?;
    let &[flags, size_code] = rest.first_chunk()?;
    let has = |flag: u8| flags & flag != 0;
    let descriptor = rest.split_off(..if has(CONTENT_SIZE) { 10 } else { 2 })?;
    require(flags & !(BLOCK_CHECKSUMS | CONTENT_SIZE | CONTENT_CHECKSUM) == FIXED_FLAGS)?;
    require([0x40, 0x50, 0x60, 0x70].contains(&size_code))?;
    require(*rest.split_off_first()? == (XxHash32::oneshot(0, descriptor) >> 8) as u8)?;
    let max_block_bytes = 1 << (8 + 2 * (size_code >> 4));

    // Room that was made for one block and not used serves the next.
    let mut filled = 0;
    while let word @ 1.. = take_word(&mut rest)? {
        let block = rest.split_off(..(word & !STORED_BLOCK) as usize).filter(|block| block.len() <= max_block_bytes)?;
        require(!has(BLOCK_CHECKSUMS) || take_word(&mut rest)? == XxHash32::oneshot(0, block))?;
        let most = if word & STORED_BLOCK == 0 { max_block_bytes.min(block.len() * MAX_RATIO) } else { block.len() };
        let room = most.min(limit - filled);
        out.resize(out.len().max(filled + room), 0);
        let target = &mut out[filled..filled + room];
        filled += match word & STORED_BLOCK {
            0 => match decompress_into(block, target) {
                Err(DecompressError::OutputTooSmall { .. }) if room < most => {
                    return Some(Err(BatchError::TooLarge(limit)));
                }
                outcome => outcome.ok()?,
            },
            _ if room < most => return Some(Err(BatchError::TooLarge(limit))),
            _ => {
                target.copy_from_slice(block);
                room
            }
        };
    }
    out.truncate(filled);
    require(!has(CONTENT_SIZE) || descriptor[2..] == (filled as u64).to_le_bytes())?;
    require(!has(CONTENT_CHECKSUM) || take_word(&mut rest)? == XxHash32::oneshot(0, out))?;
    rest.is_empty().then_some(Ok(()))
}

fn require(condition: bool) -> Option<()> {
    condition.then_some(())
}

fn take_word(rest: &mut &[u8]) -> Option<u32> {
    rest.split_off(..4)?.first_chunk().copied().map(u32::from_le_bytes)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use lz4_flex::frame::{BlockSize, FrameEncoder, FrameInfo};

    use super::*;

    fn decompressed(frame: &[u8], limit: usize) -> Result<Vec<u8>, BatchError> {
        let mut out = Vec::new();
        decompress(frame, &mut out, limit).map(|()| out)
    }

    #[test]
    fn every_kind_of_frame_reads_back_and_no_changed_byte_gets_past_its_checksums() {
        let mut rng = fastrand::Rng::with_seed(0);
        for round in 0..48 {
            let (len, alphabet) = ([0, 300, 140_000][round % 3], [0, 3, 255][round / 3 % 3]);
            let plain: Vec<_> = (0..len).map(|_| rng.u8(..=alphabet)).collect();
            let info = FrameInfo::new()
                .block_size([BlockSize::Max64KB, BlockSize::Max4MB][rng.usize(..2)])
                .block_checksums(rng.bool())
                .content_checksum(rng.bool())
                .content_size(rng.bool().then_some(len as u64));
            let mut encoder = FrameEncoder::with_frame_info(info.clone(), Vec::new());
            encoder.write_all(&plain).unwrap();
            let mut frame = encoder.finish().unwrap();

            assert!(decompressed(&frame, len).unwrap() == plain);
            assert!(len == 0 || decompressed(&frame, len - 1) == Err(BatchError::TooLarge(len - 1)));
            assert!(decompressed(&frame[..rng.usize(..frame.len())], len).is_err());
            let position = rng.usize(..frame.len());
            frame[position] ^= 1 << rng.u8(..8);
            let changed = decompressed(&frame, 2 * len);
            assert!(!(info.block_checksums || info.content_checksum) || changed.is_err() || changed.unwrap() == plain);
        }
    }
}

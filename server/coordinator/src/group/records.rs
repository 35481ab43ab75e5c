//! Committed offsets in Kafka's own encoding (key version 1, value version 3), so that its tools can read them.

use bytes::{Buf, BufMut};

use super::{Committed, OffsetKey};

const KEY_VERSION: i16 = 1;
const VALUE_VERSION: i16 = 3;

/// The record is damaged, or of a version that this release does not know.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct UnreadableRecord;

impl From<bytes::TryGetError> for UnreadableRecord {
    fn from(_: bytes::TryGetError) -> Self {
        Self
    }
}

impl OffsetKey {
    /// The longest group name or metadata that a record can hold.
    pub const MAX_TEXT_BYTES: usize = i16::MAX as usize;

    pub fn encode(&self) -> Vec<u8> {
        let mut out = KEY_VERSION.to_be_bytes().to_vec();
        put_text(&mut out, &self.group);
        put_text(&mut out, &self.topic);
        out.put_i32(self.partition);
        out
    }

    pub fn decode(mut bytes: &[u8]) -> Result<Self, UnreadableRecord> {
        expect_version(&mut bytes, KEY_VERSION)?;
        Ok(Self { group: get_text(&mut bytes)?, topic: get_text(&mut bytes)?, partition: bytes.try_get_i32()? })
    }
}

impl Committed {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = VALUE_VERSION.to_be_bytes().to_vec();
        out.put_i64(self.offset);
        out.put_i32(self.leader_epoch);
        put_text(&mut out, &self.metadata);
        out.put_i64(self.at_ms);
        out
    }

    pub fn decode(mut bytes: &[u8]) -> Result<Self, UnreadableRecord> {
        expect_version(&mut bytes, VALUE_VERSION)?;
        Ok(Self {
            offset: bytes.try_get_i64()?,
            leader_epoch: bytes.try_get_i32()?,
            metadata: get_text(&mut bytes)?,
            at_ms: bytes.try_get_i64()?,
        })
    }
}

fn expect_version(bytes: &mut &[u8], version: i16) -> Result<(), UnreadableRecord> {
    if bytes.try_get_i16()? == version { Ok(()) } else { Err(UnreadableRecord) }
}

fn put_text(out: &mut Vec<u8>, text: &str) {
    out.put_u16(text.len() as u16);
    out.put_slice(text.as_bytes());
}

fn get_text(bytes: &mut &[u8]) -> Result<String, UnreadableRecord> {
    let len = bytes.try_get_u16()?.into();
    let text = bytes.split_off(..len).and_then(|text| str::from_utf8(text).ok());
    text.map(String::from).ok_or(UnreadableRecord)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_round_trip_and_cut_ones_are_refused() {
        let key = OffsetKey { group: "grüppe".into(), topic: "t".into(), partition: 3 };
        let committed = Committed { offset: 9, leader_epoch: -1, metadata: "m".into(), at_ms: 5 };
        let (key_bytes, value_bytes) = (key.encode(), committed.encode());
        assert_eq!((OffsetKey::decode(&key_bytes), Committed::decode(&value_bytes)), (Ok(key), Ok(committed)));
        assert!((0..key_bytes.len()).all(|len| OffsetKey::decode(&key_bytes[..len]).is_err()));
        assert!((0..value_bytes.len()).all(|len| Committed::decode(&value_bytes[..len]).is_err()));
    }
}

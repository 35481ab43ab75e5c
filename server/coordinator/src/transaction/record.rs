//! Transaction state in Kafka's own encoding (key version 0, value version 1), so that its tools can read it.

use bytes::{Buf, BufMut};

use super::{Partitions, Phase, Producer, Transaction};

/// The longest transactional id that a key can hold.
pub const MAX_ID_BYTES: usize = i16::MAX as usize;

const KEY_VERSION: i16 = 0;
const VALUE_VERSION: i16 = 1;
const PREVIOUS_ID_TAG: usize = 0;
const SUCCESSOR_TAG: usize = 1;
const PREVIOUS_EPOCH_TAG: usize = 4;

/// Kafka spreads transactional ids over partitions as it does groups.
pub fn partition_of_id(id: &str, partitions: usize) -> usize {
    crate::group::partition_of_group(id, partitions)
}

pub fn encode_key(id: &str) -> Vec<u8> {
    [&KEY_VERSION.to_be_bytes(), &(id.len() as u16).to_be_bytes(), id.as_bytes()].concat()
}

/// `None` if the key is damaged, or of a version that this release does not know.
pub fn decode_key(mut bytes: &[u8]) -> Option<&str> {
    let is_whole = bytes.try_get_i16().ok()? == KEY_VERSION && usize::from(bytes.try_get_u16().ok()?) == bytes.len();
    str::from_utf8(bytes).ok().filter(|_| is_whole)
}

impl Transaction {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = VALUE_VERSION.to_be_bytes().to_vec();
        out.put_i64(self.producer.id);
        out.put_i16(self.producer.epoch);
        out.put_i32(self.timeout_ms);
        out.put_u8(self.phase.number());
        put_varint(&mut out, self.partitions.by_topic().len() + 1);
        for (topic, indexes) in self.partitions.by_topic() {
            put_varint(&mut out, topic.len() + 1);
            out.put_slice(topic.as_bytes());
            put_varint(&mut out, indexes.len() + 1);
            indexes.iter().for_each(|index| out.put_i32(*index));
            put_varint(&mut out, 0);
        }
        out.put_i64(self.updated_ms);
        out.put_i64(self.started_ms);

        let tagged = [
            self.previous.map(|previous| (PREVIOUS_ID_TAG, previous.id.to_be_bytes().to_vec())),
            self.successor.map(|id| (SUCCESSOR_TAG, id.to_be_bytes().to_vec())),
            self.previous.map(|previous| (PREVIOUS_EPOCH_TAG, previous.epoch.to_be_bytes().to_vec())),
        ];
        put_varint(&mut out, tagged.iter().flatten().count());
        for (tag, field) in tagged.iter().flatten() {
            put_varint(&mut out, *tag);
            put_varint(&mut out, field.len());
            out.put_slice(field);
        }
        out
    }

    /// `None` if the value is damaged, or of a version that this release does not know.
    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        let bytes = &mut bytes;
        bytes.try_get_i16().ok().filter(|version| *version == VALUE_VERSION)?;
        let producer = Producer { id: bytes.try_get_i64().ok()?, epoch: bytes.try_get_i16().ok()? };
        let (timeout_ms, phase) = (bytes.try_get_i32().ok()?, Phase::from_number(bytes.try_get_u8().ok()?)?);
        let mut partitions = Partitions::default();
        for _ in 1..get_varint(bytes)? {
            let len = get_varint(bytes)?.checked_sub(1)?;
            let topic = str::from_utf8(bytes.split_off(..len)?).ok()?;
            for _ in 1..get_varint(bytes)? {
                partitions.insert(topic, bytes.try_get_i32().ok()?);
            }
            get_tagged(bytes)?;
        }
        let (updated_ms, started_ms) = (bytes.try_get_i64().ok()?, bytes.try_get_i64().ok()?);

        let (mut previous_id, mut previous_epoch, mut successor) = (None, None, None);
        for (tag, mut field) in get_tagged(bytes)? {
            match tag {
                PREVIOUS_ID_TAG => previous_id = Some(field.try_get_i64().ok()?),
                PREVIOUS_EPOCH_TAG => previous_epoch = Some(field.try_get_i16().ok()?),
                SUCCESSOR_TAG => successor = Some(field.try_get_i64().ok()?).filter(|id| *id >= 0),
                _ => {}
            }
        }
        let previous = previous_id.zip(previous_epoch).map(|(id, epoch)| Producer { id, epoch });
        let state = Self { producer, previous, successor, timeout_ms, phase, partitions, started_ms, updated_ms };
        (bytes.is_empty() && (phase.is_open() || state.partitions.is_empty())).then_some(state)
    }
}

fn put_varint(out: &mut Vec<u8>, mut value: usize) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

/// Four bytes hold more than any record's length.
fn get_varint(bytes: &mut &[u8]) -> Option<usize> {
    let mut value = 0;
    for shift in [0, 7, 14, 21] {
        let byte = bytes.try_get_u8().ok()?;
        value |= usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

fn get_tagged<'a>(bytes: &mut &'a [u8]) -> Option<Vec<(usize, &'a [u8])>> {
    let mut fields = Vec::new();
    for _ in 0..get_varint(bytes)? {
        let (tag, len) = (get_varint(bytes)?, get_varint(bytes)?);
        fields.push((tag, bytes.split_off(..len)?));
    }
    Some(fields)
}

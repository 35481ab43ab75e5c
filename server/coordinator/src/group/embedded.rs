//! What consumers put inside the classic protocol's opaque bytes. Later versions only add fields at the end.

use bytes::Bytes;

use super::stored::codec::{Parsed, Reader, UnreadableRecord, Writer};

pub const PROTOCOL_TYPE: &str = "consumer";
const NEWEST_VERSION: i16 = 3;

pub type Named = Vec<(String, Vec<i32>)>;

#[derive(Debug, Default)]
pub struct Subscription {
    pub version: i16,
    pub topics: Vec<String>,
    pub owned: Named,
    pub rack_id: Option<String>,
}

#[derive(Debug, Default)]
pub struct Assignment {
    pub partitions: Named,
    pub has_user_data: bool,
}

impl Subscription {
    pub fn decode(bytes: &[u8]) -> Parsed<Self> {
        let mut reader = Reader::plain(bytes);
        let version @ 0.. = reader.i16()? else { return Err(UnreadableRecord) };
        let (topics, _user_data) = (reader.list(Reader::text)?, reader.bytes()?);
        let owned = if version >= 1 { get_partitions(&mut reader)? } else { Vec::new() };
        let rack_id = if version >= 3 { reader.i32().and_then(|_generation| reader.optional_text())? } else { None };
        Ok(Self { version, topics, owned, rack_id })
    }

    /// Reads no further than the topics, which all clients agree on.
    pub fn topics(bytes: &[u8]) -> Parsed<Vec<String>> {
        let mut reader = Reader::plain(bytes);
        reader.i16().and_then(|_version| reader.list(Reader::text))
    }
}

impl Assignment {
    pub fn decode(bytes: &[u8]) -> Parsed<Self> {
        if bytes.is_empty() {
            return Ok(Self::default());
        }
        let mut reader = Reader::plain(bytes);
        let 0.. = reader.i16()? else { return Err(UnreadableRecord) };
        Ok(Self { partitions: get_partitions(&mut reader)?, has_user_data: !reader.bytes()?.is_empty() })
    }

    pub fn encode(version: i16, partitions: &Named) -> Bytes {
        let mut writer = Writer::plain(version.min(NEWEST_VERSION));
        writer.count(partitions.len());
        for (topic, indexes) in partitions {
            writer.text(topic).i32s(indexes.iter().copied());
        }
        writer.i32(-1).finish().into()
    }
}

fn get_partitions(reader: &mut Reader<'_>) -> Parsed<Named> {
    reader.list(|reader| Ok((reader.text()?, reader.list(Reader::i32)?)))
}

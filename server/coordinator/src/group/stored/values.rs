//! The values. Each encoder names the Kafka schema that it follows.

use bytes::Bytes;
use uuid::Uuid;

use super::Key;
use super::codec::{Parsed, Reader, UnreadableRecord, Writer};
use crate::group::classic::{self, Classic, Phase, Protocol};
use crate::group::consumer::{ClassicDetails, Consumer, Current, Details, Owned, Partitions, Progress, by_topic};
use crate::group::offsets::Entry;
use crate::group::{Assignor, Committed};

/// As the time of a classic group's state, this marks one that must rebalance when it is loaded.
const UNFINISHED: i64 = -1;

impl Committed {
    /// Reads every version that Kafka has written.
    pub fn decode(bytes: &[u8]) -> Result<Self, UnreadableRecord> {
        Entry::decode(bytes).map(|entry| entry.committed)
    }
}

impl Entry {
    /// OffsetCommitValue.
    pub fn encode(&self) -> Vec<u8> {
        let Committed { offset, leader_epoch, ref metadata, at_ms } = self.committed;
        if let Some(expires_ms) = self.expires_ms {
            return Writer::plain(1).i64(offset).text(metadata).i64(at_ms).i64(expires_ms).finish();
        }
        let topic_id = self.topic_id.as_ref().map(|id| &id.as_bytes()[..]);
        Writer::flexible(4).i64(offset).i32(leader_epoch).text(metadata).i64(at_ms).tag(topic_id).finish()
    }

    pub fn decode(bytes: &[u8]) -> Parsed<Self> {
        let mut reader = Reader::plain(bytes);
        let version @ 0..=4 = reader.i16()? else { return Err(UnreadableRecord) };
        reader.is_flexible = version >= 4;
        let committed = Committed {
            offset: reader.i64()?,
            leader_epoch: if version >= 3 { reader.i32()? } else { -1 },
            metadata: reader.text()?,
            at_ms: reader.i64()?,
        };
        let expires_ms = if version == 1 { Some(reader.i64()?) } else { None };
        let topic_id = reader.finish()?.map(|mut tagged| tagged.uuid()).transpose()?;
        Ok(Self { committed, topic_id, expires_ms })
    }
}

impl Classic {
    /// GroupMetadataValue.
    pub fn encode(&self) -> Vec<u8> {
        let since_ms = if matches!(self.phase, Phase::Empty | Phase::Stable) { self.since_ms } else { UNFINISHED };
        let mut writer = Writer::plain(3);
        writer.text(&self.protocol_type).i32(self.generation).optional_text(self.protocol.as_deref());
        writer.optional_text(self.leader.as_deref()).i64(since_ms).count(self.members.len());
        for (id, member) in &self.members {
            writer.text(id).optional_text(member.instance_id.as_deref());
            writer.text(&member.client_id).text(&member.client_host);
            writer.i32(member.rebalance_timeout_ms).i32(member.session_timeout_ms);
            writer.bytes(&self.metadata_of(member)).bytes(&member.assignment);
        }
        writer.finish()
    }

    pub fn decode(bytes: &[u8]) -> Parsed<Self> {
        let mut reader = Reader::plain(bytes);
        let 3 = reader.i16()? else { return Err(UnreadableRecord) };
        let mut group = Self {
            protocol_type: reader.text()?,
            generation: reader.i32()?,
            protocol: reader.optional_text()?,
            leader: reader.optional_text()?,
            since_ms: reader.i64()?,
            ..Self::default()
        };
        group.members = reader.list(|reader| {
            let (id, name) = (reader.text()?, group.protocol.clone().ok_or(UnreadableRecord)?);
            let member = classic::Member {
                instance_id: reader.optional_text()?,
                client_id: reader.text()?,
                client_host: reader.text()?,
                rebalance_timeout_ms: reader.i32()?,
                session_timeout_ms: reader.i32()?,
                protocols: vec![Protocol { name, metadata: Bytes::copy_from_slice(reader.bytes()?) }],
                assignment: Bytes::copy_from_slice(reader.bytes()?),
                ..Default::default()
            };
            Ok((id, member))
        })?;
        if !group.members.is_empty() {
            group.phase = if group.since_ms == UNFINISHED { Phase::Syncing } else { Phase::Stable };
        }
        reader.finish().map(|_| group)
    }
}

/// ConsumerGroupMetadataValue and ConsumerGroupTargetAssignmentMetadataValue: an epoch, with a hash or a time.
pub fn encode_stamped(epoch: i32, stamp: i64) -> Vec<u8> {
    Writer::flexible(0).i32(epoch).tag(Some(&stamp.to_be_bytes())).finish()
}

fn decode_stamped(mut reader: Reader<'_>) -> Parsed<(i32, i64)> {
    Ok((reader.i32()?, reader.finish()?.map_or(Ok(0), |mut tagged| tagged.i64())?))
}

/// ConsumerGroupTargetAssignmentMemberValue.
pub fn encode_target(target: &Partitions) -> Vec<u8> {
    let (mut writer, topics) = (Writer::flexible(0), by_topic(target));
    writer.count(topics.len());
    for (topic, indexes) in topics {
        writer.raw(topic.as_bytes()).i32s(indexes.into_iter()).tag(None);
    }
    writer.tag(None).finish()
}

fn put_owned(writer: &mut Writer, owned: &Owned) {
    let topics = by_topic(owned.keys());
    writer.count(topics.len());
    for (topic, indexes) in topics {
        let epochs = Writer::nested().i32s(indexes.iter().map(|index| owned[&(topic, *index)])).finish();
        writer.raw(topic.as_bytes()).i32s(indexes.into_iter()).tag(Some(&epochs));
    }
}

/// Also reads a target, whose partitions have no epochs.
fn get_owned(reader: &mut Reader<'_>) -> Parsed<Owned> {
    let topics: Vec<(Uuid, Vec<i32>, Vec<i32>)> = reader.list(|reader| {
        let (topic, indexes) = (reader.uuid()?, reader.list(Reader::i32)?);
        Ok((topic, indexes, reader.tag()?.map_or(Ok(Vec::new()), |mut tagged| tagged.list(Reader::i32))?))
    })?;
    let rows = topics.into_iter().flat_map(|(topic, indexes, epochs)| {
        indexes.into_iter().map(move |index| (topic, index)).zip(epochs.into_iter().chain(std::iter::repeat(0)))
    });
    Ok(rows.collect())
}

impl Current {
    /// ConsumerGroupCurrentMemberAssignmentValue.
    pub fn encode(&self) -> Vec<u8> {
        let mut writer = Writer::flexible(0);
        writer.i32(self.epoch).i32(self.previous_epoch).raw(&[self.progress as u8]);
        put_owned(&mut writer, &self.assigned);
        put_owned(&mut writer, &self.revoking);
        writer.tag(None).finish()
    }

    fn decode(mut reader: Reader<'_>) -> Parsed<Self> {
        let (epoch, previous_epoch) = (reader.i32()?, reader.i32()?);
        let progress = match reader.i8()? {
            0 => Progress::Stable,
            1 => Progress::Revoking,
            2 => Progress::Waiting,
            _ => return Err(UnreadableRecord),
        };
        let (assigned, revoking) = (get_owned(&mut reader)?, get_owned(&mut reader)?);
        reader.finish().map(|_| Self { epoch, previous_epoch, progress, assigned, revoking })
    }
}

impl Details {
    /// ConsumerGroupMemberMetadataValue.
    pub fn encode(&self) -> Vec<u8> {
        let mut writer = Writer::flexible(0);
        writer.optional_text(self.instance_id.as_deref()).optional_text(self.rack_id.as_deref());
        writer.text(&self.client_id).text(&self.client_host).count(self.topics.len());
        for topic in &self.topics {
            writer.text(topic);
        }
        writer.text(&self.regex).i32(self.rebalance_timeout_ms).optional_text(self.assignor.map(Assignor::name));
        let classic = self.classic.as_ref().map(|classic| {
            let mut writer = Writer::nested();
            writer.varint(1).i32(classic.session_timeout_ms).count(classic.protocols.len());
            for protocol in &classic.protocols {
                writer.text(&protocol.name).bytes(&protocol.metadata).tag(None);
            }
            writer.tag(None).finish()
        });
        writer.tag(classic.as_deref()).finish()
    }

    fn decode(mut reader: Reader<'_>) -> Parsed<Self> {
        let mut details = Self {
            instance_id: reader.optional_text()?,
            rack_id: reader.optional_text()?,
            client_id: reader.text()?,
            client_host: reader.text()?,
            topics: reader.list(Reader::text)?,
            regex: reader.optional_text()?.unwrap_or_default(),
            rebalance_timeout_ms: reader.i32()?,
            assignor: reader.optional_text()?.map(|name| Assignor::named(&name).ok_or(UnreadableRecord)).transpose()?,
            classic: None,
        };
        if let Some(mut tagged) = reader.finish()?
            && tagged.i8()? > 0
        {
            let session_timeout_ms = tagged.i32()?;
            let protocols = tagged.list(|reader| {
                let protocol = Protocol { name: reader.text()?, metadata: Bytes::copy_from_slice(reader.bytes()?) };
                reader.tag().map(|_| protocol)
            })?;
            details.classic = Some(ClassicDetails { session_timeout_ms, protocols });
        }
        Ok(details)
    }
}

impl Consumer {
    pub(super) fn absorb(&mut self, key: Key<String>, value: &[u8]) -> Parsed<()> {
        let mut reader = Reader::flexible(value)?;
        match key {
            Key::GroupEpoch => (self.epoch, self.topics_hash) = decode_stamped(reader)?,
            Key::TargetEpoch => (self.target_epoch, self.target_ms) = decode_stamped(reader)?,
            Key::Member(id) => self.members.entry(id).or_default().details = Details::decode(reader)?,
            Key::Current(id) => self.members.entry(id).or_default().current = Current::decode(reader)?,
            Key::Target(id) => {
                self.members.entry(id).or_default().target = get_owned(&mut reader)?.into_keys().collect();
                reader.finish()?;
            }
            Key::Offset(..) | Key::Classic => return Err(UnreadableRecord),
        }
        Ok(())
    }
}

//! Committed offsets, kept in an internal topic that stays whole on disk.
//!
//! When a partition of it has grown well beyond its live offsets, those are appended afresh and the start is moved up
//! to them. That bounds the topic, and the time to load it, without the bucket.

use std::sync::Arc;

use tierlog_coordinator::group::{Committed, OffsetKey, Offsets, partition_of_group};
use tierlog_hot::batch::{self, BatchBuilder, Codec, Policy};
use tierlog_tier::{ReadRequest, TierError};
use tierlog_wire::ResponseError;
use tokio::sync::Mutex;

use crate::{Acks, Broker, OFFSETS_TOPIC, Partition, Produced, Refusal, Topic};

const PARTITIONS: usize = 4;
const BATCH_BYTES: usize = 512 << 10;
/// Every stored offset repeats its group's name.
const MAX_GROUP_NAME_BYTES: usize = 1024;
const MAX_OFFSETS_PER_PARTITION: usize = 250_000;
/// A partition is rewritten once it has this many records beyond twice its live ones.
const SLACK_RECORDS: i64 = 50_000;

#[derive(Default)]
pub(crate) struct Groups([Mutex<Offsets>; PARTITIONS]);

type Update = (OffsetKey, Option<Committed>);

impl Broker {
    /// Each offset comes with its topic and partition.
    pub async fn commit_offsets(
        self: &Arc<Self>,
        group: &str,
        offsets: Vec<(String, i32, Committed)>,
    ) -> Result<(), Refusal> {
        if group.len() > MAX_GROUP_NAME_BYTES {
            return Err(Refusal::new(ResponseError::InvalidGroupId, "the group's name is too long"));
        }
        if offsets.is_empty() {
            return Ok(());
        }
        let keyed = |(topic, partition, committed)| (OffsetKey { group: group.into(), topic, partition }, committed);
        let offsets: Vec<_> = offsets.into_iter().map(keyed).collect();
        let topic = self.ensure_topic(OFFSETS_TOPIC).await?;
        let shard = partition_of_group(group, PARTITIONS);
        let mut state = self.groups.0[shard].lock().await;
        let added = offsets.iter().filter(|(key, _)| state.get(key).is_none()).count();
        if state.iter().len() + added > MAX_OFFSETS_PER_PARTITION {
            return Err(Refusal::new(ResponseError::InvalidCommitOffsetSize, "too many offsets are stored"));
        }
        let updates = offsets.into_iter().map(|(key, committed)| (key, Some(committed))).collect();
        let produced = self.write_offsets(&topic, shard, &mut state, updates).await?;
        self.rewrite_if_bloated(&topic, shard, &mut state).await?;
        drop(state);
        produced.iter().map(Produced::durable).collect::<futures::future::TryJoinAll<_>>().await.map(drop)
    }

    /// Ordered by topic and partition.
    pub async fn committed_offsets(&self, group: &str) -> Result<Vec<(OffsetKey, Committed)>, Refusal> {
        let shard = partition_of_group(group, PARTITIONS);
        // "Nothing committed" would send the group back to its reset position.
        if let Ok(topic) = self.topic(OFFSETS_TOPIC) {
            topic.partition(shard as i32)?.log.check_usable()?;
        }
        let state = self.groups.0[shard].lock().await;
        Ok(state.of_group(group).map(|(key, committed)| (key.clone(), committed.clone())).collect())
    }

    /// Removes what groups have committed for a topic that has been deleted.
    pub(crate) async fn forget_topic_offsets(self: &Arc<Self>, name: &str) -> Result<(), Refusal> {
        self.remove_group_offsets(|key, _| key.topic == name).await
    }

    async fn remove_group_offsets(&self, condemned: impl Fn(&OffsetKey, &Committed) -> bool) -> Result<(), Refusal> {
        let Ok(topic) = self.topic(OFFSETS_TOPIC) else { return Ok(()) };
        for (shard, state) in self.groups.0.iter().enumerate() {
            let mut state = state.lock().await;
            let removals = state.iter().filter(|(key, committed)| condemned(key, committed));
            let removals = removals.map(|(key, _)| (key.clone(), None)).collect();
            if let Some(last) = self.write_offsets(&topic, shard, &mut state, removals).await?.pop() {
                last.durable().await?;
            }
        }
        Ok(())
    }

    /// Removes the offsets that are past their retention, or whose topic is gone.
    pub(crate) async fn expire_group_offsets(&self) -> Result<(), Refusal> {
        let cutoff_ms = self.now_ms().saturating_sub(self.settings.broker().offsets_retention_ms);
        self.remove_group_offsets(|key, committed| committed.at_ms <= cutoff_ms || self.topic(&key.topic).is_err())
            .await
    }

    /// A partition that cannot be read goes offline, and with it the groups that it holds.
    pub(crate) async fn start_groups(self: &Arc<Self>) {
        let Ok(topic) = self.topic(OFFSETS_TOPIC) else { return };
        for partition in topic.online() {
            match load(partition).await {
                Ok(offsets) => *self.groups.0[partition.index as usize].lock().await = offsets,
                Err(reason) => {
                    tracing::error!(topic = OFFSETS_TOPIC, partition = partition.index, %reason, "a partition is offline");
                    partition.log.fail(TierError::Refused(reason.message));
                }
            }
        }
        // Before any request, so that a new topic cannot inherit the offsets of one whose deletion was interrupted.
        if let Err(error) = self.expire_group_offsets().await {
            tracing::warn!(%error, "cannot expire committed offsets");
        }
    }

    /// Appends the updates in as few batches as fit, and applies each batch once it is in the log.
    async fn write_offsets(
        &self,
        topic: &Topic,
        shard: usize,
        state: &mut Offsets,
        updates: Vec<Update>,
    ) -> Result<Vec<Produced>, Refusal> {
        let (mut produced, mut updates) = (Vec::new(), updates.into_iter().peekable());
        while updates.peek().is_some() {
            let (mut builder, mut written) = (BatchBuilder::new(Codec::None), Vec::new());
            while let Some((key, committed)) = updates.next_if(|_| builder.plain_len() < BATCH_BYTES) {
                builder.push(
                    self.now_ms(),
                    Some(&key.encode()),
                    committed.as_ref().map(Committed::encode).as_deref(),
                    &[],
                );
                written.push((key, committed));
            }
            let batch = batch::validate(&builder.finish().into(), &Policy::default())?;
            produced.push(self.append(topic.partition(shard as i32)?, &topic.config, &batch, Acks::All).await?);
            written.into_iter().for_each(|(key, committed)| state.apply(key, committed));
        }
        Ok(produced)
    }

    async fn rewrite_if_bloated(&self, topic: &Topic, shard: usize, state: &mut Offsets) -> Result<(), Refusal> {
        let partition = topic.partition(shard as i32)?;
        let end_offset = partition.log.hot().end_offset();
        if end_offset - partition.log.start_offset() < 2 * state.iter().len() as i64 + SLACK_RECORDS {
            return Ok(());
        }
        partition.roll()?;
        let live = state.iter().map(|(key, committed)| (key.clone(), Some(committed.clone()))).collect();
        if let Some(last) = self.write_offsets(topic, shard, state, live).await?.pop() {
            last.durable().await?;
        }
        Ok(partition.start_at(end_offset).await?)
    }
}

async fn load(partition: &Partition) -> Result<Offsets, Refusal> {
    let (mut state, mut scratch) = (Offsets::default(), Vec::new());
    let (mut offset, limit_offset) = (partition.log.start_offset(), partition.high_watermark());
    while offset < limit_offset {
        let request = ReadRequest { offset, limit_offset, max_bytes: BATCH_BYTES, at_least_one: true };
        let bytes = partition.log.read_bytes(request).await?.filter(|bytes| !bytes.is_empty());
        offset = bytes.and_then(|bytes| replay(&bytes, &mut state, &mut scratch)).ok_or_else(|| {
            let name = format!("{OFFSETS_TOPIC}-{}", partition.index);
            let message = format!("{name} is damaged after offset {offset}, or was written by a newer tierlog");
            Refusal::new(ResponseError::CorruptMessage, message)
        })?;
    }
    Ok(state)
}

/// Applies the batches, and returns the offset after them.
fn replay(batches: &[u8], state: &mut Offsets, scratch: &mut Vec<u8>) -> Option<i64> {
    let mut end_offset = None;
    for batch in batch::batches(batches) {
        let batch = batch.ok().filter(|batch| batch.verify().is_ok())?;
        for record in batch.records(scratch).ok()? {
            let record = record.ok()?;
            state.apply(OffsetKey::decode(record.key?).ok()?, record.value.map(Committed::decode).transpose().ok()?);
        }
        end_offset = Some(batch.header.end_offset());
    }
    end_offset
}

//! A group's committed offsets, at its coordinator.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use tierlog_wire::ResponseError;
use tierlog_wire::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use tierlog_wire::messages::offset_fetch_request::{OffsetFetchRequestGroup, OffsetFetchRequestTopics};
use tierlog_wire::messages::{GroupId, OffsetCommitRequest, OffsetFetchRequest};

use crate::cluster::{Cluster, topic_name};
use crate::retry::Refusal;

/// By topic and partition.
pub type Offsets = BTreeMap<String, BTreeMap<i32, i64>>;

/// Who commits.
#[derive(Debug, Clone)]
pub struct Seat {
    pub member_id: String,
    pub generation: i32,
}

impl Seat {
    /// Someone who is no member, and may commit only while the group has none.
    pub const OUTSIDER: Self = Self { member_id: String::new(), generation: -1 };
}

pub fn group_id(group: &str) -> GroupId {
    GroupId(group.to_owned().into())
}

/// All that the group has committed.
pub async fn committed(cluster: &mut Cluster, group: &str) -> Result<Offsets> {
    fetch(cluster, group, None).await
}

/// Where to resume some partitions. It waits for transactions that are about to move them.
pub async fn settled(
    cluster: &mut Cluster,
    group: &str,
    topic: &str,
    partitions: &[i32],
) -> Result<BTreeMap<i32, i64>> {
    let wanted = OffsetFetchRequestTopics::default().with_name(topic_name(topic));
    let wanted = vec![wanted.with_partition_indexes(partitions.to_vec())];
    Ok(fetch(cluster, group, Some(wanted)).await?.remove(topic).unwrap_or_default())
}

async fn fetch(cluster: &mut Cluster, group: &str, topics: Option<Vec<OffsetFetchRequestTopics>>) -> Result<Offsets> {
    let request = OffsetFetchRequest::default()
        .with_require_stable(topics.is_some())
        .with_groups(vec![OffsetFetchRequestGroup::default().with_group_id(group_id(group)).with_topics(topics)]);
    let fetched = cluster.retrying(async |cluster| {
        let answer = cluster.call_coordinator(group, &request).await?.groups.pop();
        let answer = answer.context("the server's answer is empty")?;
        Refusal::check(answer.error_code, None)?;
        let mut offsets = Offsets::new();
        for topic in answer.topics {
            for partition in topic.partitions {
                Refusal::check(partition.error_code, None)?;
                if partition.committed_offset >= 0 {
                    let known = offsets.entry(topic.name.to_string()).or_default();
                    known.insert(partition.partition_index, partition.committed_offset);
                }
            }
        }
        Ok(offsets)
    });
    fetched.await.context("cannot read the group's offsets")
}

pub async fn commit(cluster: &mut Cluster, group: &str, seat: &Seat, offsets: &Offsets) -> Result<()> {
    let topics = offsets.iter().map(|(topic, offsets)| {
        let partitions = offsets.iter().map(|(&partition, &offset)| {
            OffsetCommitRequestPartition::default().with_partition_index(partition).with_committed_offset(offset)
        });
        OffsetCommitRequestTopic::default().with_name(topic_name(topic)).with_partitions(partitions.collect())
    });
    let request = OffsetCommitRequest::default()
        .with_group_id(group_id(group))
        .with_member_id(seat.member_id.clone().into())
        .with_generation_id_or_member_epoch(seat.generation)
        .with_topics(topics.collect());
    let committed = cluster.retrying(async |cluster| {
        for topic in cluster.call_coordinator(group, &request).await?.topics {
            for partition in topic.partitions {
                if partition.error_code == ResponseError::UnknownTopicOrPartition.code() {
                    bail!("topic {} was deleted", topic.name.as_str());
                }
                Refusal::check(partition.error_code, None)?;
            }
        }
        Ok(())
    });
    committed.await.context("cannot commit the group's offsets")
}

//! Committed offsets, for consumers that assign their own partitions. Groups have no members here.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use tierlog_broker::Refusal;
use tierlog_coordinator::group::{Committed, OffsetKey};
use tierlog_wire::ResponseError;
use tierlog_wire::messages::find_coordinator_response::Coordinator;
use tierlog_wire::messages::offset_commit_response::{OffsetCommitResponsePartition, OffsetCommitResponseTopic};
use tierlog_wire::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponsePartitions, OffsetFetchResponseTopic,
    OffsetFetchResponseTopics,
};
use tierlog_wire::messages::{
    FindCoordinatorRequest, FindCoordinatorResponse, OffsetCommitRequest, OffsetCommitResponse, OffsetFetchRequest,
    OffsetFetchResponse, TopicName,
};

use super::{Context, error_code, error_message, first_of_each, text};

const GROUP_KEY: i8 = 0;

pub async fn find_coordinator(
    context: &Context,
    request: FindCoordinatorRequest,
    version: i16,
) -> FindCoordinatorResponse {
    let found = match request.key_type {
        GROUP_KEY => Ok((context.broker.node_id(), &*context.advertised.host, context.advertised.port.into())),
        _ => Err(Refusal::invalid_request("this server supports neither transactions nor share groups")),
    };
    let (code, message) = (error_code(&found), error_message(&found));
    let (node, host, port) = found.map_or((-1, text(""), -1), |(node, host, port)| (node, text(host), port));
    let response = FindCoordinatorResponse::default();
    if version < 4 {
        return response
            .with_error_code(code)
            .with_error_message(message)
            .with_node_id(node.into())
            .with_host(host)
            .with_port(port);
    }
    let row = Coordinator::default().with_node_id(node.into()).with_host(host).with_port(port);
    let row = row.with_error_code(code).with_error_message(message);
    response.with_coordinators(request.coordinator_keys.into_iter().map(|key| row.clone().with_key(key)).collect())
}

/// Trouble with storage is, to a client, a coordinator that it should look for again.
fn as_coordinator_error(refusal: Refusal) -> Refusal {
    match refusal.code {
        ResponseError::InvalidGroupId | ResponseError::InvalidCommitOffsetSize => refusal,
        _ => Refusal { code: ResponseError::CoordinatorNotAvailable, ..refusal },
    }
}

pub async fn offset_commit(context: &Context, request: OffsetCommitRequest, version: i16) -> OffsetCommitResponse {
    let (broker, group) = (&context.broker, request.group_id.as_str());
    let max_metadata = broker.settings.broker().offset_metadata_max_bytes.min(OffsetKey::MAX_TEXT_BYTES);
    let (mut offsets, mut topics) = (Vec::new(), Vec::new());
    for wanted in &request.topics {
        let count = broker.topic(&wanted.name).map_or(0, |topic| topic.partitions.len() as i32);
        let rows = wanted.partitions.iter().map(|partition| {
            let row = OffsetCommitResponsePartition::default().with_partition_index(partition.partition_index);
            let metadata = partition.committed_metadata.as_deref().unwrap_or_default();
            if !(0..count).contains(&partition.partition_index) {
                return row.with_error_code(ResponseError::UnknownTopicOrPartition.code());
            }
            if metadata.len() > max_metadata {
                return row.with_error_code(ResponseError::OffsetMetadataTooLarge.code());
            }
            let committed = Committed {
                offset: partition.committed_offset,
                leader_epoch: partition.committed_leader_epoch,
                metadata: metadata.into(),
                at_ms: broker.tier.clock.now_ms(),
            };
            offsets.push((wanted.name.to_string(), partition.partition_index, committed));
            row
        });
        topics
            .push(OffsetCommitResponseTopic::default().with_name(wanted.name.clone()).with_partitions(rows.collect()));
    }

    let outcome = if request.generation_id_or_member_epoch >= 0 {
        let code = match broker.committed_offsets(group).await.is_ok_and(|offsets| offsets.is_empty()) {
            false => ResponseError::UnknownMemberId,
            true if version >= 9 => ResponseError::GroupIdNotFound,
            true => ResponseError::IllegalGeneration,
        };
        Err(Refusal::new(code, "the group has no members"))
    } else {
        broker.commit_offsets(group, offsets).await.map_err(as_coordinator_error)
    };
    for row in topics.iter_mut().flat_map(|topic| &mut topic.partitions).filter(|row| row.error_code == 0) {
        row.error_code = error_code(&outcome);
    }
    OffsetCommitResponse::default().with_topics(topics)
}

type Rows = Vec<(TopicName, Vec<(i32, Committed)>)>;

/// The wanted partitions, or all that the group has committed, and the error code for them all.
async fn look_up(context: &Context, group: &str, wanted: Option<Vec<(TopicName, Vec<i32>)>>) -> (Rows, i16) {
    let outcome = context.broker.committed_offsets(group).await.map_err(as_coordinator_error);
    let code = error_code(&outcome);
    let mut known: HashMap<TopicName, BTreeMap<i32, Committed>> = HashMap::new();
    for (key, committed) in outcome.unwrap_or_default() {
        known.entry(text(key.topic).into()).or_default().insert(key.partition, committed);
    }
    let mut indexes: BTreeMap<TopicName, BTreeSet<i32>> = BTreeMap::new();
    match wanted {
        Some(wanted) => wanted.into_iter().for_each(|(topic, more)| indexes.entry(topic).or_default().extend(more)),
        None => indexes.extend(known.iter().map(|(topic, offsets)| (topic.clone(), offsets.keys().copied().collect()))),
    }
    let nothing = || Committed { offset: -1, leader_epoch: -1, metadata: String::new(), at_ms: 0 };
    let rows = indexes.into_iter().map(|(topic, indexes)| {
        let mut offsets = known.remove(&topic).unwrap_or_default();
        (topic, indexes.into_iter().map(|index| (index, offsets.remove(&index).unwrap_or_else(nothing))).collect())
    });
    (rows.collect(), code)
}

/// Versions below 8 and from 8 on have rows of the same shape, in different types.
macro_rules! topic_rows {
    ($rows:expr, $code:expr, $topic:ident, $partition:ident) => {
        Vec::from_iter($rows.into_iter().map(|(name, offsets)| {
            let partitions = offsets.into_iter().map(|(index, committed)| {
                $partition::default()
                    .with_partition_index(index)
                    .with_committed_offset(committed.offset)
                    .with_committed_leader_epoch(committed.leader_epoch)
                    .with_metadata(Some(text(committed.metadata)))
                    .with_error_code($code)
            });
            $topic::default().with_name(name).with_partitions(partitions.collect())
        }))
    };
}

pub async fn offset_fetch(context: &Context, request: OffsetFetchRequest, version: i16) -> OffsetFetchResponse {
    if version < 8 {
        let wanted = request.topics.map(|topics| topics.into_iter().map(|t| (t.name, t.partition_indexes)).collect());
        let (rows, code) = look_up(context, &request.group_id, wanted).await;
        let topics = topic_rows!(rows, code, OffsetFetchResponseTopic, OffsetFetchResponsePartition);
        return OffsetFetchResponse::default().with_error_code(code).with_topics(topics);
    }
    let mut groups = Vec::new();
    for (group, _) in first_of_each(request.groups, |group| group.group_id.clone()) {
        let wanted = group.topics.map(|topics| topics.into_iter().map(|t| (t.name, t.partition_indexes)).collect());
        let (rows, code) = look_up(context, &group.group_id, wanted).await;
        let topics = topic_rows!(rows, code, OffsetFetchResponseTopics, OffsetFetchResponsePartitions);
        groups.push(
            OffsetFetchResponseGroup::default().with_group_id(group.group_id).with_error_code(code).with_topics(topics),
        );
    }
    OffsetFetchResponse::default().with_groups(groups)
}

/// Answers one of this module's APIs. `_hung_up` completes when the client has left.
pub async fn answer(
    context: &Context,
    header: &tierlog_wire::Header,
    mut body: bytes::Bytes,
    _hung_up: impl Future<Output = ()>,
    output: &mut super::Output,
) -> anyhow::Result<()> {
    use tierlog_wire::messages::ApiKey;
    match header.api_key {
        ApiKey::FindCoordinator => reply!(find_coordinator, context, header, body, output),
        ApiKey::OffsetCommit => reply!(offset_commit, context, header, body, output),
        ApiKey::OffsetFetch => reply!(offset_fetch, context, header, body, output),
        other => anyhow::bail!("{other:?} is not supported"),
    }
    Ok(())
}

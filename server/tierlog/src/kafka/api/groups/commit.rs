//! Committing and deleting offsets.

use std::collections::BTreeMap;

use tierlog_coordinator::group::{Commit, Committed, Committer};
use tierlog_node::ApiError;
use tierlog_wire::ResponseError;
use tierlog_wire::messages::offset_commit_response::{OffsetCommitResponsePartition, OffsetCommitResponseTopic};
use tierlog_wire::messages::offset_delete_response::{OffsetDeleteResponsePartition, OffsetDeleteResponseTopic};
use tierlog_wire::messages::txn_offset_commit_response::{
    TxnOffsetCommitResponsePartition, TxnOffsetCommitResponseTopic,
};
use tierlog_wire::messages::{
    OffsetCommitRequest, OffsetCommitResponse, OffsetDeleteRequest, OffsetDeleteResponse, TxnOffsetCommitRequest,
    TxnOffsetCommitResponse,
};

use super::{Context, Operation, Resource, ask, code_of, flatten};

/// No topic has a longer name. Each of a request's partitions gets a copy.
const MAX_TOPIC_NAME_BYTES: usize = 255;

/// The offsets of a request. Both kinds of commit have rows of the same shape, in different types.
macro_rules! offsets {
    ($context:expr, $request:expr) => {{
        let at_ms = $context.broker.node.tier.clock.latest_ms();
        Vec::from_iter($request.topics.iter().flat_map(|topic| {
            let name = &topic.name[..topic.name.floor_char_boundary(MAX_TOPIC_NAME_BYTES)];
            topic.partitions.iter().map(move |row| {
                let metadata = row.committed_metadata.as_deref().unwrap_or_default().into();
                let (offset, leader_epoch) = (row.committed_offset, row.committed_leader_epoch);
                (name.to_owned(), row.partition_index, Committed { offset, leader_epoch, metadata, at_ms })
            })
        }))
    }};
}

/// The rows of a response, given a code for each partition of the request.
macro_rules! rows {
    ($request:expr, $codes:expr, $topic:ident, $partition:ident) => {{
        let (mut codes, mut topics) = ($codes.into_iter(), BTreeMap::<_, Vec<_>>::new());
        for topic in $request.topics.into_iter().filter(|topic| !topic.partitions.is_empty()) {
            topics.entry(topic.name).or_default().extend(topic.partitions.iter().zip(codes.by_ref()).map(
                |(row, code)| {
                    $partition::default().with_partition_index(row.partition_index).with_error_code(code_of(&code))
                },
            ));
        }
        topics.into_iter().map(|(name, rows)| $topic::default().with_name(name).with_partitions(rows)).collect()
    }};
}

type Outcomes = Vec<Result<(), ResponseError>>;

/// Takes out the rows whose topic the client may not read, or all if the request is not `admitted`, and returns the
/// verdict on each.
fn screen<T>(context: &Context, admitted: Result<(), ApiError>, rows: &mut Vec<T>, topic: fn(&T) -> &str) -> Outcomes {
    let mut verdicts = Outcomes::with_capacity(rows.len());
    rows.retain(|row| {
        let right = || context.require(Operation::Read, Resource::Topic(topic(row))).map_err(|error| error.code);
        let verdict = admitted.as_ref().map_or_else(|error| Err(error.code), |()| right());
        verdicts.push(verdict);
        verdict.is_ok()
    });
    verdicts
}

/// Puts the `outcomes` of the rows that passed among the `verdicts` on all.
fn merge(verdicts: Outcomes, outcomes: Outcomes) -> Outcomes {
    let mut outcomes = outcomes.into_iter();
    verdicts.into_iter().filter_map(|verdict| if verdict.is_ok() { outcomes.next() } else { Some(verdict) }).collect()
}

/// Whether each offset's partition exists.
fn look_up(context: &Context, offsets: &[(String, i32, Committed)]) -> Outcomes {
    let count = |name: &str| context.broker.topic(name).map_or(0, |topic| topic.partitions.len() as i32);
    let exists = |(name, index, _): &(String, i32, Committed)| (0..count(name)).contains(index);
    offsets.iter().map(|row| exists(row).then_some(()).ok_or(ResponseError::UnknownTopicOrPartition)).collect()
}

/// A refusal of the whole request goes to each partition that exists.
fn spread(outcome: Result<Outcomes, ApiError>, found: Outcomes) -> Outcomes {
    outcome.unwrap_or_else(|error| found.into_iter().map(|found| found.and(Err(error.code))).collect())
}

pub async fn offset_commit(context: &Context, request: OffsetCommitRequest, version: i16) -> OffsetCommitResponse {
    let (instance_id, generation) = (request.group_instance_id.as_deref(), request.generation_id_or_member_epoch);
    let mut commit = Commit {
        group: &request.group_id,
        by: Committer { member_id: &request.member_id, instance_id, generation },
        knows_epochs: version >= 9,
        transaction: None,
        retention_ms: Some(request.retention_time_ms).filter(|ms| *ms != -1),
        is_abandoned: context.is_abandoned,
        offsets: offsets!(context, request),
    };
    let admitted = context.require(Operation::Read, Resource::Group(commit.group));
    let verdicts = screen(context, admitted, &mut commit.offsets, |row| &row.0);
    let outcomes = match commit.offsets.len() {
        0 => verdicts,
        count => merge(verdicts, spread(context.broker.groups.commit(commit).await, vec![Ok(()); count])),
    };
    let topics = rows!(request, outcomes, OffsetCommitResponseTopic, OffsetCommitResponsePartition);
    OffsetCommitResponse::default().with_topics(topics)
}

pub async fn txn_offset_commit(
    context: &Context,
    request: TxnOffsetCommitRequest,
    version: i16,
) -> TxnOffsetCommitResponse {
    let instance_id = request.group_instance_id.as_deref();
    let mut commit = Commit {
        group: &request.group_id,
        by: Committer { member_id: &request.member_id, instance_id, generation: request.generation_id },
        knows_epochs: false,
        transaction: Some((request.producer_id.0, request.producer_epoch)),
        retention_ms: None,
        is_abandoned: false,
        offsets: offsets!(context, request),
    };
    let admitted = context
        .require(Operation::Write, Resource::TransactionalId(&request.transactional_id))
        .and_then(|()| context.require(Operation::Read, Resource::Group(commit.group)));
    let verdicts = screen(context, admitted, &mut commit.offsets, |row| &row.0);
    let found = look_up(context, &commit.offsets);
    let outcome = match () {
        () if !found.contains(&Ok(())) => Ok(found.clone()),
        () if commit.group.is_empty() => Err(ApiError::new(ResponseError::InvalidGroupId, "the group has no name")),
        () => context.broker.transactions.commit_offsets(&request.transactional_id, version >= 5, commit).await,
    };
    let outcome = outcome.map_err(|error| ApiError { code: as_known_to(version, error.code), ..error });
    let outcomes = merge(verdicts, spread(outcome, found));
    let topics = rows!(request, outcomes, TxnOffsetCommitResponseTopic, TxnOffsetCommitResponsePartition);
    TxnOffsetCommitResponse::default().with_topics(topics)
}

/// The code that a client of this TxnOffsetCommit version handles as it should.
fn as_known_to(version: i16, code: ResponseError) -> ResponseError {
    match code {
        ResponseError::TransactionAbortable if version < 4 => ResponseError::InvalidTxnState,
        ResponseError::ConcurrentTransactions | ResponseError::CoordinatorLoadInProgress => match version {
            ..2 => ResponseError::CoordinatorNotAvailable,
            _ => ResponseError::CoordinatorLoadInProgress,
        },
        _ => code,
    }
}

pub async fn offset_delete(context: &Context, request: OffsetDeleteRequest, _version: i16) -> OffsetDeleteResponse {
    let topics = request.topics.iter();
    let partitions = topics.flat_map(|topic| topic.partitions.iter().map(|row| (&**topic.name, row.partition_index)));
    let (group, mut partitions) = (&request.group_id, Vec::from_iter(partitions));
    let verdicts = screen(context, Ok(()), &mut partitions, |row| row.0);
    let deleted =
        ask(context, Operation::Delete, group, |groups, step| groups.delete_offsets(step, group, &partitions));
    match flatten(deleted.await) {
        Ok(outcomes) => {
            let topics =
                rows!(request, merge(verdicts, outcomes), OffsetDeleteResponseTopic, OffsetDeleteResponsePartition);
            OffsetDeleteResponse::default().with_topics(topics)
        }
        Err(error) => OffsetDeleteResponse::default().with_error_code(error.code()),
    }
}

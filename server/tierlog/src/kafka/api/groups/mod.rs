//! Consumer groups: finding the coordinator, membership, offsets and administration.

mod admin;
mod commit;
mod fetch;
mod members;

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use bytes::Bytes;
use tierlog_coordinator::ShardedService;
use tierlog_coordinator::group::{self, Client, Denial, Sight, Step};
use tierlog_node::ApiError;
use tierlog_wire::messages::find_coordinator_response::Coordinator;
use tierlog_wire::messages::{ApiKey, FindCoordinatorRequest, FindCoordinatorResponse};
use tierlog_wire::{Header, ResponseError, decode_request, encode_response};

use super::{Context, Operation, Output, Resource, error_code, error_message, text};

const GROUP_KEY: i8 = 0;
const TRANSACTION_KEY: i8 = 1;

/// Answers one of this module's APIs. `hung_up` completes when the client has left.
pub async fn answer(
    context: &Context,
    header: &Header,
    mut body: Bytes,
    hung_up: impl Future<Output = ()>,
    output: &mut Output,
) -> anyhow::Result<()> {
    macro_rules! by {
        ($handler:path) => {
            reply!($handler, context, header, body, output)
        };
        // For the handlers that record who asked, or wait for other members.
        ($handler:path, $($more:expr),+) => {{
            let response = $handler(context, decode_request(&mut body, header.version)?, $($more),+).await;
            encode_response(&mut output.bytes, header, &response)?
        }};
    }
    // Kafka shows hosts as Java prints an address, and tools expect the slash.
    let host = || format!("/{}", context.identity.host);
    let (id, version) = (header.client_id.as_deref().unwrap_or_default(), header.version);
    let sight = context.broker.access.is_on().then_some(context as &dyn Sight);
    match header.api_key {
        ApiKey::FindCoordinator => by!(find_coordinator),
        ApiKey::JoinGroup => by!(members::join_group, Client { id, host: &host(), version, sight }, hung_up),
        ApiKey::SyncGroup => by!(members::sync_group, version, hung_up),
        ApiKey::Heartbeat => by!(members::heartbeat),
        ApiKey::LeaveGroup => by!(members::leave_group),
        ApiKey::ConsumerGroupHeartbeat => {
            by!(members::consumer_group_heartbeat, Client { id, host: &host(), version, sight })
        }
        ApiKey::OffsetCommit => by!(commit::offset_commit),
        ApiKey::TxnOffsetCommit => by!(commit::txn_offset_commit),
        ApiKey::OffsetDelete => by!(commit::offset_delete),
        ApiKey::OffsetFetch => by!(fetch::offset_fetch),
        ApiKey::ListGroups => by!(admin::list_groups),
        ApiKey::DescribeGroups => by!(admin::describe_groups),
        ApiKey::ConsumerGroupDescribe => by!(admin::consumer_group_describe),
        ApiKey::DeleteGroups => by!(admin::delete_groups),
        other => anyhow::bail!("{other:?} is not supported"),
    }
    Ok(())
}

async fn find_coordinator(context: &Context, request: FindCoordinatorRequest, version: i16) -> FindCoordinatorResponse {
    let broker = &context.broker;
    // By shard, so that many keys wait only once for a controller that is away.
    let mut coordinators = HashMap::new();
    let mut rows = Vec::new();
    for key in if version >= 4 { request.coordinator_keys } else { vec![request.key] } {
        let found = async {
            let (resource, shard) = match request.key_type {
                GROUP_KEY => (Resource::Group(&key), broker.groups.shard_of(&key)),
                TRANSACTION_KEY => (Resource::TransactionalId(&key), broker.transactions.shard_of(&key)),
                _ => {
                    return Err(ApiError::invalid_request(
                        "this server coordinates only consumer groups and transactions",
                    ));
                }
            };
            context.require(Operation::Describe, resource)?;
            let coordinator = match coordinators.entry(shard) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(vacant) if request.key_type == GROUP_KEY => {
                    vacant.insert(broker.groups.runtime().coordinator_of(shard).await)
                }
                Entry::Vacant(vacant) => vacant.insert(broker.transactions.runtime().coordinator_of(shard).await),
            };
            let unlisted =
                || ApiError::new(ResponseError::CoordinatorNotAvailable, "its node has no listener of this name");
            context.endpoint(&broker.metadata(), coordinator.clone()?).ok_or_else(unlisted)
        }
        .await;
        let row = Coordinator::default()
            .with_key(key)
            .with_error_code(error_code(&found))
            .with_error_message(error_message(&found));
        rows.push(match found {
            Ok(endpoint) => row.with_node_id(endpoint.id).with_host(endpoint.host).with_port(endpoint.port),
            Err(_) => row.with_node_id((-1).into()).with_port(-1),
        });
    }
    let response = FindCoordinatorResponse::default();
    let Some(row) = rows.pop_if(|_| version < 4) else { return response.with_coordinators(rows) };
    response
        .with_error_code(row.error_code)
        .with_error_message(row.error_message)
        .with_node_id(row.node_id)
        .with_host(row.host)
        .with_port(row.port)
}

/// Puts a request to the group's coordinator, if the client has the right on the group.
async fn ask<T>(
    context: &Context,
    operation: Operation,
    group: &str,
    work: impl FnOnce(&mut group::Coordinator, &mut Step) -> T,
) -> Result<T, ApiError> {
    context.require(operation, Resource::Group(group))?;
    context.broker.groups.with_group(group, work).await
}

/// One code, whether the coordinator refused or could not be asked.
fn flatten<T>(outcome: Result<Result<T, ResponseError>, ApiError>) -> Result<T, ResponseError> {
    outcome.map_err(|error| error.code)?
}

/// As [`flatten`], for the responses that can say why.
fn explain<T>(outcome: Result<Result<T, Denial>, ApiError>) -> Result<T, ApiError> {
    outcome?.map_err(|denial| ApiError::new(denial.code, denial.reason))
}

fn code_of<T>(outcome: &Result<T, ResponseError>) -> i16 {
    outcome.as_ref().err().map_or(0, |error| error.code())
}

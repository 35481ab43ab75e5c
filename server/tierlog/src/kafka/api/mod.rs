//! One thin handler per Kafka API: each translates a request into calls on the broker, and the outcome into Kafka's
//! response. A response is never larger than its request allows: repeated names are answered once.

/// Decodes the request, runs the handler and encodes its response.
macro_rules! reply {
    ($handler:path, $context:expr, $header:expr, $body:expr, $output:expr) => {{
        let request = tierlog_wire::decode_request(&mut $body, $header.version)?;
        let response = $handler($context, request, $header.version).await;
        tierlog_wire::encode_response(&mut $output.bytes, $header, &response)?
    }};
}

mod acls;
mod cluster;
mod configs;
mod elections;
mod fetch;
mod groups;
mod log_dirs;
mod metadata;
mod nodes;
mod offsets;
mod produce;
mod quotas;
mod reassignments;
mod rights;
mod topic_partitions;
mod topics;
mod transactions;
mod users;

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use bytes::Bytes;
pub use cluster::refuse_api_versions;
pub use fetch::fetch_nothing;
pub use produce::{PendingProduce, produce};
use tierlog_broker::Broker;
use tierlog_broker::access::{Identity, Operation, Resource};
use tierlog_node::ApiError;
use tierlog_replication::Replica;
use tierlog_settings::Address;
use tierlog_wire::messages::ApiKey;
use tierlog_wire::protocol::StrBytes;
use tierlog_wire::sessions::Sessions;
use tierlog_wire::{Header, decode_request};

use super::output::Output;

/// Error messages may quote the client, and must fit a protocol string.
const MAX_MESSAGE_BYTES: usize = 1000;

/// What a handler knows of its connection.
pub struct Context {
    pub broker: Arc<Broker>,
    pub fetch_sessions: Arc<Sessions>,
    /// Where this client should connect.
    pub advertised: Address,
    /// Its position among the listeners.
    pub listener: usize,
    pub identity: Identity,
    /// What the client's quota allows the present fetch.
    pub max_fetch_bytes: usize,
    /// Whether the client of the present OffsetCommit has hung up.
    pub is_abandoned: bool,
}

/// Answers any request but Produce. An error closes the connection. `hung_up` cuts a long poll short.
pub async fn answer(
    context: &Context,
    header: &Header,
    mut body: Bytes,
    hung_up: impl Future<Output = ()>,
    output: &mut Output,
) -> anyhow::Result<()> {
    let version = header.version;
    macro_rules! by {
        ($handler:path) => {
            reply!($handler, context, header, body, output)
        };
    }
    match header.api_key {
        ApiKey::Fetch => fetch::fetch(context, header, decode_request(&mut body, version)?, hung_up, output).await?,
        ApiKey::ApiVersions => by!(cluster::api_versions),
        ApiKey::DescribeCluster => by!(cluster::describe_cluster),
        ApiKey::Metadata => by!(metadata::metadata),
        ApiKey::ListOffsets => by!(offsets::list_offsets),
        ApiKey::OffsetForLeaderEpoch => by!(offsets::offset_for_leader_epoch),
        ApiKey::DeleteRecords => by!(offsets::delete_records),
        ApiKey::CreateTopics => by!(topics::create_topics),
        ApiKey::DeleteTopics => by!(topics::delete_topics),
        ApiKey::CreatePartitions => by!(topics::create_partitions),
        ApiKey::DescribeConfigs => by!(configs::describe_configs),
        ApiKey::AlterConfigs => by!(configs::alter_configs),
        ApiKey::IncrementalAlterConfigs => by!(configs::incremental_alter_configs),
        ApiKey::DescribeLogDirs => by!(log_dirs::describe_log_dirs),
        ApiKey::AlterReplicaLogDirs => by!(log_dirs::alter_replica_log_dirs),
        ApiKey::DescribeTopicPartitions => by!(topic_partitions::describe_topic_partitions),
        ApiKey::AlterPartitionReassignments => by!(reassignments::alter_partition_reassignments),
        ApiKey::ListPartitionReassignments => by!(reassignments::list_partition_reassignments),
        ApiKey::ElectLeaders => by!(elections::elect_leaders),
        ApiKey::DescribeAcls => by!(acls::describe_acls),
        ApiKey::CreateAcls => by!(acls::create_acls),
        ApiKey::DeleteAcls => by!(acls::delete_acls),
        ApiKey::DescribeUserScramCredentials => by!(users::describe_credentials),
        ApiKey::AlterUserScramCredentials => by!(users::alter_credentials),
        ApiKey::DescribeClientQuotas => by!(quotas::describe_quotas),
        ApiKey::AlterClientQuotas => by!(quotas::alter_quotas),
        ApiKey::FindCoordinator
        | ApiKey::OffsetCommit
        | ApiKey::OffsetFetch
        | ApiKey::OffsetDelete
        | ApiKey::TxnOffsetCommit
        | ApiKey::JoinGroup
        | ApiKey::SyncGroup
        | ApiKey::Heartbeat
        | ApiKey::LeaveGroup
        | ApiKey::DescribeGroups
        | ApiKey::ListGroups
        | ApiKey::DeleteGroups
        | ApiKey::ConsumerGroupHeartbeat
        | ApiKey::ConsumerGroupDescribe => groups::answer(context, header, body, hung_up, output).await?,
        ApiKey::InitProducerId
        | ApiKey::AddPartitionsToTxn
        | ApiKey::AddOffsetsToTxn
        | ApiKey::EndTxn
        | ApiKey::WriteTxnMarkers
        | ApiKey::DescribeProducers
        | ApiKey::DescribeTransactions
        | ApiKey::ListTransactions => transactions::answer(context, header, body, hung_up, output).await?,
        other => anyhow::bail!("{other:?} is not supported"),
    }
    Ok(())
}

impl Context {
    /// The partition, if the client's idea of its leader epoch is right.
    fn partition(&self, topic: &str, index: i32, leader_epoch: i32) -> Result<Arc<Replica>, ApiError> {
        let partition = self.broker.topic(topic)?.partition(index)?.clone();
        partition.check_leader_epoch(leader_epoch).map(|()| partition)
    }
}

fn text(text: impl Into<String>) -> StrBytes {
    StrBytes::from_string(text.into())
}

fn error_code<T>(outcome: &Result<T, ApiError>) -> i16 {
    outcome.as_ref().err().map_or(0, |error| error.code.code())
}

fn error_message<T>(outcome: &Result<T, ApiError>) -> Option<StrBytes> {
    let message = &outcome.as_ref().err()?.message;
    Some(text(&message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)]))
}

/// The first item of each key, in order, and whether its key was repeated.
fn first_of_each<T, K: Hash + Eq>(items: impl IntoIterator<Item = T>, key: impl Fn(&T) -> K) -> Vec<(T, bool)> {
    let (mut firsts, mut positions) = (Vec::new(), HashMap::new());
    for item in items {
        let position = *positions.entry(key(&item)).or_insert(firsts.len());
        match firsts.get_mut(position) {
            Some((_, is_repeated)) => *is_repeated = true,
            None => firsts.push((item, false)),
        }
    }
    firsts
}

/// Has `change` carry out the wishes that are not refused yet, and returns the outcome of every wish.
async fn change_valid<W, T, F>(
    wishes: Vec<Result<W, ApiError>>,
    change: impl FnOnce(Vec<W>) -> F,
) -> Vec<Result<T, ApiError>>
where
    F: Future<Output = Result<Vec<Result<T, ApiError>>, ApiError>>,
{
    let mut valid = Vec::new();
    let checks: Vec<_> = wishes.into_iter().map(|wish| wish.map(|wish| valid.push(wish))).collect();
    let outcomes = if valid.is_empty() { Ok(Vec::new()) } else { change(valid).await };
    let mut outcomes = outcomes.map(Vec::into_iter);
    let mut next = || match &mut outcomes {
        Ok(outcomes) => outcomes.next().expect("a change answers each wish"),
        Err(error) => Err(error.clone()),
    };
    checks.into_iter().map(|check| check.and_then(|()| next())).collect()
}

fn refuse_repeat(is_repeated: bool) -> Result<(), ApiError> {
    if is_repeated { Err(ApiError::invalid_request("the request names this more than once")) } else { Ok(()) }
}

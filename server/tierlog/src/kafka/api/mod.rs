//! One thin handler per Kafka API: each translates a request into calls on the broker, and the outcome into Kafka's
//! response. A response is never larger than its request allows: repeated names are answered once.

mod cluster;
mod configs;
mod fetch;
mod groups;
mod log_dirs;
mod metadata;
mod offsets;
mod produce;
mod topics;

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use bytes::Bytes;
pub use cluster::refuse_api_versions;
pub use produce::{PendingProduce, produce};
use tierlog_broker::{Broker, Partition, Refusal};
use tierlog_settings::Address;
use tierlog_wire::messages::ApiKey;
use tierlog_wire::protocol::StrBytes;
use tierlog_wire::{Header, decode_request, encode_response};

use super::output::Output;

/// Error messages may quote the client, and must fit a protocol string.
const MAX_MESSAGE_BYTES: usize = 1000;

/// What a handler knows of its connection.
pub struct Context {
    pub broker: Arc<Broker>,
    /// Where this client should connect.
    pub advertised: Address,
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
    macro_rules! reply {
        ($handler:path) => {{
            let response = $handler(context, decode_request(&mut body, version)?, version).await;
            encode_response(&mut output.bytes, header, &response)?
        }};
    }
    match header.api_key {
        ApiKey::Fetch => fetch::fetch(context, header, decode_request(&mut body, version)?, hung_up, output).await?,
        ApiKey::ApiVersions => reply!(cluster::api_versions),
        ApiKey::DescribeCluster => reply!(cluster::describe_cluster),
        ApiKey::Metadata => reply!(metadata::metadata),
        ApiKey::InitProducerId => reply!(produce::init_producer_id),
        ApiKey::ListOffsets => reply!(offsets::list_offsets),
        ApiKey::OffsetForLeaderEpoch => reply!(offsets::offset_for_leader_epoch),
        ApiKey::DeleteRecords => reply!(offsets::delete_records),
        ApiKey::CreateTopics => reply!(topics::create_topics),
        ApiKey::DeleteTopics => reply!(topics::delete_topics),
        ApiKey::CreatePartitions => reply!(topics::create_partitions),
        ApiKey::DescribeConfigs => reply!(configs::describe_configs),
        ApiKey::AlterConfigs => reply!(configs::alter_configs),
        ApiKey::IncrementalAlterConfigs => reply!(configs::incremental_alter_configs),
        ApiKey::DescribeLogDirs => reply!(log_dirs::describe_log_dirs),
        ApiKey::FindCoordinator => reply!(groups::find_coordinator),
        ApiKey::OffsetCommit => reply!(groups::offset_commit),
        ApiKey::OffsetFetch => reply!(groups::offset_fetch),
        other => anyhow::bail!("{other:?} is not supported"),
    }
    Ok(())
}

impl Context {
    /// The partition, if the client's idea of its leader epoch is right.
    fn partition(&self, topic: &str, index: i32, leader_epoch: i32) -> Result<Arc<Partition>, Refusal> {
        let partition = self.broker.topic(topic)?.partition(index)?.clone();
        partition.check_leader_epoch(leader_epoch).map(|()| partition)
    }
}

fn text(text: impl Into<String>) -> StrBytes {
    StrBytes::from_string(text.into())
}

fn error_code<T>(outcome: &Result<T, Refusal>) -> i16 {
    outcome.as_ref().err().map_or(0, |refusal| refusal.code.code())
}

fn error_message<T>(outcome: &Result<T, Refusal>) -> Option<StrBytes> {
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

fn refuse_repeat(is_repeated: bool) -> Result<(), Refusal> {
    if is_repeated { Err(Refusal::invalid_request("the request names this more than once")) } else { Ok(()) }
}

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tierlog_coordinator::Claim;
use tierlog_coordinator::transaction::{Partitions, Producer};
use tierlog_hot::batch::{self, Codec};
use tierlog_node::ApiError;
use tierlog_replication::{Acks, Produced, Topic};
use tierlog_wire::messages::produce_request::TopicProduceData;
use tierlog_wire::messages::produce_response::{
    BatchIndexAndErrorMessage, PartitionProduceResponse, TopicProduceResponse,
};
use tierlog_wire::messages::{ProduceRequest, ProduceResponse};
use tierlog_wire::{Header, ResponseError, WireError, decode_request, encode_response};
use tokio::time::{Instant, timeout_at};

use super::{Context, Operation, Output, Resource, error_code, error_message, text};

const FIRST_VERSION_WITH_ZSTD: i16 = 7;
const FIRST_VERSION_WITH_TOPIC_IDS: i16 = 13;

/// A produce request whose batches are appended, and whose answer may be waiting for a sync.
/// It refers to nothing in the request's frame, so that the connection can reuse that buffer.
pub struct PendingProduce {
    header: Header,
    response: ProduceResponse,
    /// By position of topic and partition in `response`.
    unsettled: Vec<(usize, usize, Produced)>,
    weight: usize,
    replicating_bytes: usize,
    /// When the request stops waiting for other nodes.
    deadline: Instant,
}

/// `None` with acks=0, where closing the connection is the only way to report an error.
pub async fn produce(context: &Context, header: Header, mut body: Bytes) -> anyhow::Result<Option<PendingProduce>> {
    let (broker, version) = (&context.broker, header.version);
    let request: ProduceRequest = decode_request(&mut body, version)?;
    let acks = match request.acks {
        0 => Ok(Acks::None),
        1 => Ok(Acks::Leader),
        -1 => Ok(Acks::All),
        other => {
            Err(ApiError::new(ResponseError::InvalidRequiredAcks, format!("acks must be 0, 1 or -1, not {other}")))
        }
    };
    let right = may_transact(context, &request);
    let header = Header { client_id: None, ..header };
    let deadline = Instant::now() + Duration::from_millis(request.timeout_ms.max(0) as u64);
    let mut pending = PendingProduce {
        header,
        response: ProduceResponse::default(),
        unsettled: Vec::new(),
        weight: 1,
        replicating_bytes: 0,
        deadline,
    };

    let claim =
        Claim { transactional_id: request.transactional_id.as_ref().map(|id| id.as_str()), produce_version: version };
    if let Some(id) = claim.transactional_id.filter(|_| claim.adds_implicitly() && acks.is_ok() && right.is_ok()) {
        Box::pin(add_all_at_once(context, id, &request.topic_data, version)).await;
    }
    for data in request.topic_data {
        let topic = right.clone().and_then(|()| topic_of(context, &data, version));
        let mut rows = Vec::with_capacity(data.partition_data.len());
        for partition in data.partition_data {
            let batch = partition.records.unwrap_or_default();
            let bytes = batch.len();
            let outcome = match (&acks, &topic) {
                (Err(error), _) | (_, Err(error)) => Err(error.clone()),
                _ if version < FIRST_VERSION_WITH_ZSTD && is_zstd(&batch) => {
                    Err(ApiError::new(ResponseError::UnsupportedCompressionType, "zstd needs Produce version 7"))
                }
                (Ok(acks), Ok(topic)) => broker.produce(topic, partition.index, batch, *acks, claim).await,
            };
            if let (Ok(Acks::None), Err(error)) = (&acks, &outcome) {
                anyhow::bail!("a produce request with acks=0 failed: {error}");
            }
            if outcome.as_ref().is_ok_and(Produced::awaits_followers) {
                pending.replicating_bytes += bytes;
            }
            let row = row(partition.index, outcome.as_ref().map_err(ApiError::clone));
            pending.unsettled.extend(outcome.map(|produced| (pending.response.responses.len(), rows.len(), produced)));
            rows.push(row);
        }
        pending.weight += rows.len().max(1);
        let topic =
            TopicProduceResponse::default().with_name(text(data.name.as_str()).into()).with_topic_id(data.topic_id);
        pending.response.responses.push(topic.with_partition_responses(rows));
    }
    Ok((acks != Ok(Acks::None)).then_some(pending))
}

/// The transactional id matters only if a batch is transactional.
fn may_transact(context: &Context, request: &ProduceRequest) -> Result<(), ApiError> {
    let mut batches = request.topic_data.iter().flat_map(|data| &data.partition_data).flat_map(|it| &it.records);
    let is_transactional = |batch: &Bytes| batch::Header::parse(batch).is_ok_and(|header| header.is_transactional());
    match &request.transactional_id {
        Some(id) if batches.any(is_transactional) => context.require(Operation::Write, Resource::TransactionalId(id)),
        _ => Ok(()),
    }
}

/// The topic, if the client may write to it.
fn topic_of(context: &Context, data: &TopicProduceData, version: i16) -> Result<Arc<Topic>, ApiError> {
    if version >= FIRST_VERSION_WITH_TOPIC_IDS {
        let topic = context.broker.topic_by_id(data.topic_id)?;
        return context.require(Operation::Write, Resource::Topic(&topic.name)).map(|()| topic);
    }
    context.require(Operation::Write, Resource::Topic(&data.name))?;
    context.broker.topic(&data.name)
}

/// Adds the request's partitions to its transaction with one sync, where the batches would each wait for their own.
async fn add_all_at_once(context: &Context, id: &str, topics: &[TopicProduceData], version: i16) {
    let (broker, mut sender, mut missing) = (&context.broker, None, Partitions::default());
    for data in topics {
        let Some(topic) = topic_of(context, data, version).ok().filter(|topic| !topic.is_internal()) else { continue };
        for partition in data.partition_data.iter().filter(|partition| topic.partition(partition.index).is_ok()) {
            let header = batch::Header::parse(partition.records.as_deref().unwrap_or_default());
            let Some(header) = header.ok().filter(batch::Header::is_transactional) else { continue };
            let producer = Producer { id: header.producer_id, epoch: header.producer_epoch };
            if *sender.get_or_insert(producer) == producer
                && broker.transactions.verify_transaction(id, producer, &topic.name, partition.index).is_err()
            {
                missing.insert(&topic.name, partition.index);
            }
        }
    }
    if let Some(producer) = sender.filter(|_| !missing.is_empty()) {
        // Each batch is admitted by itself afterwards, and reports what is wrong.
        broker.transactions.add_partitions_to_transaction(id, producer, missing).await.ok();
    }
}

fn is_zstd(batch: &[u8]) -> bool {
    batch::Header::parse(batch).and_then(|header| header.codec()) == Ok(Codec::Zstd)
}

fn row(index: i32, outcome: Result<&Produced, ApiError>) -> PartitionProduceResponse {
    let row = PartitionProduceResponse::default().with_index(index).with_error_code(error_code(&outcome));
    match &outcome {
        Ok(produced) => row
            .with_base_offset(produced.base_offset)
            .with_log_append_time_ms(produced.log_append_time.unwrap_or(-1))
            .with_log_start_offset(produced.log_start_offset),
        Err(error) => {
            let message = error_message(&outcome);
            let name = |&record| {
                BatchIndexAndErrorMessage::default()
                    .with_batch_index(record)
                    .with_batch_index_error_message(message.clone())
            };
            row.with_base_offset(-1)
                .with_record_errors(error.records.iter().map(name).collect())
                .with_error_message(message)
        }
    }
}

impl PendingProduce {
    /// Roughly how many rows the answer has.
    pub fn weight(&self) -> usize {
        self.weight
    }

    /// The size of the batches whose acknowledgement waits for other nodes.
    pub fn replicating_bytes(&self) -> usize {
        self.replicating_bytes
    }

    pub fn set_throttle(&mut self, ms: i32) {
        self.response.throttle_time_ms = ms;
    }

    /// Waits until every batch may be acknowledged, or has failed. It may be cancelled and called again.
    pub async fn settle(&mut self) {
        while let Some((topic, position, produced)) = self.unsettled.last() {
            let cause = match produced.awaits_point() {
                true => "the records have not reached the bucket yet",
                false => "the followers have not copied the records yet",
            };
            let late = |_| ApiError::new(ResponseError::RequestTimedOut, cause);
            let outcome = match produced.awaits_followers() || produced.awaits_point() {
                true => timeout_at(self.deadline, produced.durable()).await.map_err(late).flatten(),
                false => produced.durable().await,
            };
            if let Err(error) = outcome {
                let failed = &mut self.response.responses[*topic].partition_responses[*position];
                *failed = row(failed.index, Err(error));
            }
            self.unsettled.pop();
        }
    }

    /// Only after `settle`.
    pub fn encode(self, output: &mut Output) -> Result<(), WireError> {
        encode_response(&mut output.bytes, &self.header, &self.response)
    }
}

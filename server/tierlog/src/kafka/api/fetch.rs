use std::collections::HashSet;
use std::time::Duration;

use tierlog_broker::{FetchLimits, FetchPart, Refusal};
use tierlog_wire::fetch::{self, PartitionReply, TopicReply};
use tierlog_wire::messages::FetchRequest;
use tierlog_wire::{Header, ResponseError, WireError};

use super::{Context, Output};

const FIRST_VERSION_WITH_TOPIC_IDS: i16 = 13;
pub const READ_COMMITTED: i8 = 1;
/// Sessions are declined, so every fetch is a full one.
const NO_SESSION: i32 = 0;
const FULL_FETCH_EPOCHS: [i32; 2] = [0, -1];

pub async fn fetch(
    context: &Context,
    header: &Header,
    mut request: FetchRequest,
    hung_up: impl Future<Output = ()>,
    output: &mut Output,
) -> Result<(), WireError> {
    if !FULL_FETCH_EPOCHS.contains(&request.session_epoch) {
        let code = ResponseError::FetchSessionIdNotFound.code();
        return fetch::encode(&mut output.bytes, header, code, NO_SESSION, &[]).map(drop);
    }
    let mut seen = HashSet::new();
    for topic in &mut request.topics {
        topic.partitions.retain(|wanted| seen.insert((topic.topic.clone(), topic.topic_id, wanted.partition)));
    }
    let size = |bytes: i32| usize::try_from(bytes).unwrap_or(0);
    let broker = &context.broker;
    let mut parts = Vec::new();
    for wanted in &request.topics {
        let by_id = header.version >= FIRST_VERSION_WITH_TOPIC_IDS;
        let topic = if by_id { broker.topic_by_id(wanted.topic_id) } else { broker.topic(&wanted.topic) };
        parts.extend(wanted.partitions.iter().map(|wanted| {
            let partition = topic.as_ref().map_err(Refusal::clone).and_then(|topic| {
                let partition = topic.partition(wanted.partition)?;
                partition.check_leader_epoch(wanted.current_leader_epoch).map(|()| partition.clone())
            });
            let partition = partition.map_err(|refusal| refusal.code);
            FetchPart {
                partition,
                offset: wanted.fetch_offset,
                last_fetched_epoch: wanted.last_fetched_epoch,
                max_bytes: size(wanted.partition_max_bytes),
            }
        }));
    }
    let limits = FetchLimits {
        max_wait: Duration::from_millis(size(request.max_wait_ms) as u64),
        min_bytes: size(request.min_bytes),
        max_bytes: size(request.max_bytes),
        committed_only: request.isolation_level == READ_COMMITTED,
    };

    let mut answers = broker.fetch(&parts, limits, hung_up).await.into_iter();
    let (mut topics, mut records) = (Vec::new(), Vec::new());
    for wanted in request.topics {
        let partitions = wanted.partitions.iter().zip(&mut answers).map(|(wanted, answer)| {
            let fetched = answer.as_ref().ok();
            let reply = PartitionReply {
                index: wanted.partition,
                error_code: answer.as_ref().err().map_or(0, |&code| code_for(code, header.version).code()),
                high_watermark: fetched.map_or(-1, |fetched| fetched.high_watermark),
                last_stable_offset: fetched.map_or(-1, |fetched| fetched.last_stable_offset),
                log_start_offset: fetched.map_or(-1, |fetched| fetched.log_start_offset),
                aborted: limits.committed_only.then(Vec::new),
                diverging_epoch: fetched.and_then(|fetched| fetched.diverging_epoch),
                records_len: fetched.map_or(0, |fetched| fetched.records.len()),
            };
            records.extend(answer.ok().map(|fetched| fetched.records).filter(|records| !records.is_empty()));
            reply
        });
        topics.push(TopicReply { partitions: partitions.collect(), name: wanted.topic, id: wanted.topic_id });
    }
    let positions = fetch::encode(&mut output.bytes, header, 0, NO_SESSION, &topics)?;
    output.holes.extend(positions.into_iter().zip(records));
    Ok(())
}

/// Clients of version 5 and below do not know that a storage error is worth a retry.
fn code_for(code: ResponseError, version: i16) -> ResponseError {
    if code == ResponseError::KafkaStorageError && version <= 5 { ResponseError::NotLeaderOrFollower } else { code }
}

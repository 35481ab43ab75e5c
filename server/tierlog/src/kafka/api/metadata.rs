use std::sync::Arc;

use tierlog_broker::{Refusal, Topic};
use tierlog_cluster::check_topic_name;
use tierlog_wire::ResponseError;
use tierlog_wire::messages::metadata_request::MetadataRequestTopic;
use tierlog_wire::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use tierlog_wire::messages::{BrokerId, MetadataRequest, MetadataResponse};

use super::cluster::ALL_CLUSTER_OPERATIONS;
use super::{Context, first_of_each, text};

pub const ALL_TOPIC_OPERATIONS: i32 = 3576;

pub async fn metadata(context: &Context, request: MetadataRequest, version: i16) -> MetadataResponse {
    let broker = &context.broker;
    let node = BrokerId(broker.node_id());
    let describe = |topic: &Topic| describe(topic, node, request.include_topic_authorized_operations);

    let mut topics = Vec::new();
    match request.topics.filter(|wanted| version > 0 || !wanted.is_empty()) {
        None => topics.extend(broker.topics().iter().map(|topic| describe(topic))),
        Some(wanted) => {
            let may_create = request.allow_auto_topic_creation && broker.settings.broker().auto_create_topics;
            let key = |topic: &MetadataRequestTopic| by_name(topic).map(String::from).ok_or(topic.topic_id);
            for (wanted, _) in first_of_each(wanted, key) {
                topics.push(match find(context, &wanted, may_create).await {
                    Ok(topic) => describe(&topic),
                    Err(refusal) => MetadataResponseTopic::default()
                        .with_error_code(refusal.code.code())
                        .with_name(by_name(&wanted).or((version < 12).then_some("")).map(|name| text(name).into()))
                        .with_topic_id(wanted.topic_id),
                });
            }
        }
    }

    let this_node = MetadataResponseBroker::default()
        .with_node_id(node)
        .with_host(text(&context.advertised.host))
        .with_port(context.advertised.port.into())
        .with_rack(broker.settings.broker().rack.as_ref().map(text));
    let mut response = MetadataResponse::default();
    if request.include_cluster_authorized_operations {
        response.cluster_authorized_operations = ALL_CLUSTER_OPERATIONS;
    }
    response
        .with_brokers(vec![this_node])
        .with_cluster_id(Some(text(&broker.cluster_id)))
        .with_controller_id(node)
        .with_topics(topics)
}

/// An id, where one is given, counts for more than the name.
fn by_name(topic: &MetadataRequestTopic) -> Option<&str> {
    topic.name.as_ref().filter(|_| topic.topic_id.is_nil()).map(|name| name.as_str())
}

async fn find(context: &Context, wanted: &MetadataRequestTopic, may_create: bool) -> Result<Arc<Topic>, Refusal> {
    let Some(name) = by_name(wanted) else { return context.broker.topic_by_id(wanted.topic_id) };
    check_topic_name(name).map_err(|reason| Refusal::new(ResponseError::InvalidTopicException, reason))?;
    if may_create { context.broker.ensure_topic(name).await } else { context.broker.topic(name) }
}

fn describe(topic: &Topic, node: BrokerId, with_operations: bool) -> MetadataResponseTopic {
    let partitions = topic.partitions.iter().zip(0..).map(|(partition, index)| {
        let row = MetadataResponsePartition::default().with_partition_index(index).with_replica_nodes(vec![node]);
        match partition {
            Ok(partition) if !partition.is_offline() => {
                row.with_leader_id(node).with_leader_epoch(partition.leader_epoch).with_isr_nodes(vec![node])
            }
            _ => row
                .with_error_code(ResponseError::LeaderNotAvailable.code())
                .with_leader_id(BrokerId(-1))
                .with_offline_replicas(vec![node]),
        }
    });
    let mut row = MetadataResponseTopic::default();
    if with_operations {
        row.topic_authorized_operations = ALL_TOPIC_OPERATIONS;
    }
    row.with_name(Some(text(&topic.name).into()))
        .with_topic_id(topic.id)
        .with_is_internal(topic.is_internal())
        .with_partitions(partitions.collect())
}

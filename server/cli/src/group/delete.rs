//! `tierlog group delete`.

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use tierlog_wire::ResponseError;
use tierlog_wire::messages::offset_delete_request::{OffsetDeleteRequestPartition, OffsetDeleteRequestTopic};
use tierlog_wire::messages::{DeleteGroupsRequest, OffsetDeleteRequest};

use super::coordinator::{self, group_id};
use super::report::Group;
use super::{Common, has_members, no_such_group};
use crate::cluster::{Cluster, topic_name};
use crate::output::{self, excerpt};
use crate::retry::Refusal;

#[derive(Debug, clap::Args)]
pub struct Args {
    group: String,
    /// Keep the group, and delete only its offsets in this topic
    #[arg(short, long)]
    topic: Option<String>,
    /// Succeed if there is nothing to delete
    #[arg(long)]
    if_exists: bool,
    #[command(flatten)]
    common: Common,
}

pub async fn run(args: Args) -> Result<()> {
    let (mut cluster, group) = (args.common.server.kafka().await?, &args.group);
    let exists = Group::find(&mut cluster, group).await?.is_some();
    ensure!(exists || args.if_exists, no_such_group(group));
    let (deleted, sentence) = match &args.topic {
        _ if !exists => (false, format!("There is no group {group}.")),
        None => (delete_group(&mut cluster, group).await.map(|()| true)?, format!("Deleted group {group}.")),
        Some(topic) => match coordinator::committed(&mut cluster, group).await?.remove(topic) {
            Some(offsets) => {
                delete_offsets(&mut cluster, group, topic, offsets.into_keys()).await?;
                (true, format!("Deleted the offsets of group {group} in topic {topic}."))
            }
            None if args.if_exists => (false, format!("Group {group} has no offsets in topic {topic}.")),
            None => {
                bail!(
                    "group {} has no offsets in topic {}; see `tierlog group describe`",
                    excerpt(group),
                    excerpt(topic)
                )
            }
        },
    };
    output::report(args.common.json, &json!({"name": group, "topic": args.topic, "deleted": deleted}), sentence)
}

async fn delete_group(cluster: &mut Cluster, group: &str) -> Result<()> {
    let request = DeleteGroupsRequest::default().with_groups_names(vec![group_id(group)]);
    let deleted = cluster.retrying(async |cluster| {
        let result = cluster.call_coordinator(group, &request).await?.results.pop();
        check(group, result.context("the server's answer is empty")?.error_code)
    });
    deleted.await
}

async fn delete_offsets(
    cluster: &mut Cluster,
    group: &str,
    topic: &str,
    partitions: impl Iterator<Item = i32>,
) -> Result<()> {
    let partitions = partitions.map(|index| OffsetDeleteRequestPartition::default().with_partition_index(index));
    let topic = OffsetDeleteRequestTopic::default().with_name(topic_name(topic)).with_partitions(partitions.collect());
    let request = OffsetDeleteRequest::default().with_group_id(group_id(group)).with_topics(vec![topic]);
    let deleted = cluster.retrying(async |cluster| {
        let answer = cluster.call_coordinator(group, &request).await?;
        let codes = answer.topics.iter().flat_map(|topic| &topic.partitions).map(|partition| partition.error_code);
        std::iter::once(answer.error_code).chain(codes).try_for_each(|code| check(group, code))
    });
    deleted.await
}

fn check(group: &str, code: i16) -> Result<()> {
    match ResponseError::try_from_code(code) {
        // It was there a moment ago: an attempt whose answer was lost has deleted it.
        None | Some(ResponseError::GroupIdNotFound) => Ok(()),
        Some(ResponseError::NonEmptyGroup | ResponseError::GroupSubscribedToTopic) => Err(has_members(group)),
        Some(error) => Err(Refusal::new(error, None)).context("cannot delete"),
    }
}

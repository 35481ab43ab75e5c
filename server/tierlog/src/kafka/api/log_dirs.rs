use std::collections::HashSet;
use std::sync::Arc;

use tierlog_tier::blocking;
use tierlog_wire::ResponseError;
use tierlog_wire::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use tierlog_wire::messages::{DescribeLogDirsRequest, DescribeLogDirsResponse};

use super::{Context, text};

/// Sizes are those on disk; the bucket is no log directory.
pub async fn describe_log_dirs(context: &Context, request: DescribeLogDirsRequest, _: i16) -> DescribeLogDirsResponse {
    let broker = context.broker.clone();
    blocking(move || {
        let wanted: Option<HashSet<_>> = request.topics.as_ref().map(|topics| {
            topics
                .iter()
                .flat_map(|topic| topic.partitions.iter().map(|&index| (topic.topic.as_str(), index)))
                .collect()
        });
        let topics = broker.topics();
        let results = broker.data_dirs.iter().map(|dir| {
            let rows = topics.iter().filter_map(|topic| {
                let here = topic.online().filter(|partition| Arc::ptr_eq(&partition.data_dir, dir));
                let here =
                    here.filter(|p| wanted.as_ref().is_none_or(|wanted| wanted.contains(&(&*topic.name, p.index))));
                let partitions: Vec<_> = here
                    .map(|partition| {
                        DescribeLogDirsPartition::default()
                            .with_partition_index(partition.index)
                            .with_partition_size(partition.log.hot().bytes() as i64)
                    })
                    .collect();
                let row = DescribeLogDirsTopic::default().with_name(text(&topic.name).into());
                (!partitions.is_empty()).then(|| row.with_partitions(partitions))
            });
            let result = DescribeLogDirsResult::default().with_log_dir(text(dir.path.to_string_lossy()));
            match broker.tier.disk.space(&dir.path) {
                Ok(space) => result
                    .with_topics(rows.collect())
                    .with_total_bytes(space.total_bytes.try_into().unwrap_or(i64::MAX))
                    .with_usable_bytes(space.usable_bytes.try_into().unwrap_or(i64::MAX)),
                Err(_) => result.with_error_code(ResponseError::KafkaStorageError.code()),
            }
        });
        DescribeLogDirsResponse::default().with_results(results.collect())
    })
    .await
}

//! `tierlog status`.

use anyhow::Result;
use serde::Deserialize;
use tierlog_tier::clock::Skew;

use crate::flush::on_disk_only;
use crate::options::Common;
use crate::output::{self, count, escape, size};
use crate::time::format_duration;
use crate::topic::LowReplication;

const MAX_TROUBLES_SHOWN: usize = 5;

#[derive(Deserialize)]
struct Status {
    role: String,
    restores: u32,
    bucket: String,
    bucket_is_up: bool,
    bucket_failure: Option<String>,
    node_id: Option<i32>,
    has_controller: bool,
    pending_upload_bytes: Option<u64>,
    upload_backlog_bytes: Option<u64>,
    oldest_pending: Option<OldestPending>,
    restore_point_age_ms: Option<i64>,
    untiered_topics: Vec<String>,
    untiered_bytes: u64,
    deleted_disk_only_topics: Vec<String>,
    unknown_partitions: usize,
    failing_exports: Vec<FailingExport>,
    replica_staleness_ms: Option<i64>,
    clock_skew: Option<Skew>,
    under_min_isr_partitions: Option<usize>,
    offline_partitions: u64,
    data_dirs: Vec<DataDir>,
    troubled_partitions: usize,
    troubles: Vec<Trouble>,
    #[serde(flatten)]
    replication: LowReplication,
}

#[derive(Deserialize)]
struct OldestPending {
    topic: String,
    is_deleted: bool,
    partition: i32,
    age_ms: i64,
}

#[derive(Deserialize)]
struct FailingExport {
    topic: String,
    is_deleted: bool,
    error: String,
}

#[derive(Deserialize)]
struct DataDir {
    path: String,
    is_full: bool,
    error: Option<String>,
}

#[derive(Deserialize)]
struct Trouble {
    topic: String,
    partition: i32,
    error: String,
}

pub async fn run(args: Common) -> Result<()> {
    let answer: serde_json::Value = args.server.http().await?.get("/v1/status").await?;
    if args.json {
        return output::json(&answer);
    }
    let rows = Status::deserialize(&answer)?.rows();
    let width = rows.iter().map(|(label, _)| label.len()).fold(0, usize::max);
    rows.into_iter().try_for_each(|(label, text)| output::line(format_args!("{label:width$}  {}", escape(text))))
}

fn deleted_mark(is_deleted: bool) -> &'static str {
    if is_deleted { " (deleted)" } else { "" }
}

impl Status {
    fn rows(self) -> Vec<(&'static str, String)> {
        let restored =
            if self.restores == 0 { String::new() } else { format!(", after {}", count(self.restores, "restore")) };
        let health = match self.bucket_failure {
            Some(reason) => format!("FAILING; {reason}"),
            None if self.bucket_is_up => "answering".into(),
            None => "NOT ANSWERING; see the server's log".into(),
        };
        let mut rows = vec![("Role", self.role + &restored), ("Bucket", format!("{}: {health}", self.bucket))];
        if let Some(node) = self.node_id {
            rows.insert(1, ("Node", format!("{node}, whose own figures these are; see `tierlog cluster status` too")));
            if !self.has_controller {
                let text = "NONE that this node hears from, so nothing can fail over or change; a majority of the \
                            voters must be up";
                rows.insert(2, ("Controller", text.into()));
            }
        }
        if let Some(skew) = self.clock_skew {
            let (gap, other) = (format_duration(skew.ahead_ms.saturating_abs()), skew.witness.description());
            let way = if skew.ahead_ms > 0 { "AHEAD of" } else { "BEHIND" };
            rows.push((
                "Clock",
                match skew.is_catching_up() {
                    true => format!("it has jumped, as after downtime; expiry is {gap} behind, and catching up"),
                    false => format!("{gap} {way} {other}; whatever expires goes by the earlier of the two"),
                },
            ));
        }
        match self.restore_point_age_ms {
            Some(0) => rows.push(("Restore point", "current".into())),
            Some(ms) => rows.push(("Restore point", format!("{} old", format_duration(ms)))),
            None => {}
        }
        if self.unknown_partitions > 0 && self.replica_staleness_ms.is_none() {
            let unknown = count(self.unknown_partitions, "partition");
            rows.push(("Not yet uploaded", format!("UNKNOWN for {unknown} that no node serves")));
        }
        let is_all_tiered = self.untiered_topics.is_empty() && self.deleted_disk_only_topics.is_empty();
        match (self.replica_staleness_ms, self.oldest_pending) {
            (Some(ms), _) => rows.push(("Current as of", format!("{} ago", format_duration(ms)))),
            (None, None) if self.unknown_partitions > 0 => {}
            (None, None) if is_all_tiered => rows.push(("Not yet uploaded", "nothing".into())),
            (None, None) => rows.push(("Not yet uploaded", "nothing of the tiered topics".into())),
            (None, Some(OldestPending { topic, is_deleted, partition, age_ms })) => {
                let [pending, backlog] =
                    [self.pending_upload_bytes, self.upload_backlog_bytes].map(|bytes| size(bytes.unwrap_or(0)));
                rows.push(("Not yet uploaded", format!("{pending}, of which {backlog} in closed segments")));
                let (age, mark) = (format_duration(age_ms), deleted_mark(is_deleted));
                rows.push(("Oldest of that", format!("{age} old, in {topic}-{partition}{mark}")));
            }
        }
        if !self.untiered_topics.is_empty() {
            let (bytes, topics) = (size(self.untiered_bytes), self.untiered_topics.join(", "));
            rows.push(("Never uploaded", format!("{bytes} on disk only, in {topics}")));
        }
        if !self.deleted_disk_only_topics.is_empty() {
            rows.push(("At risk", on_disk_only(&self.deleted_disk_only_topics)));
        }
        for FailingExport { topic, is_deleted, error } in self.failing_exports.iter().take(MAX_TROUBLES_SHOWN) {
            rows.push(("Export failing", format!("{topic}{}: {error}", deleted_mark(*is_deleted))));
        }
        if let more @ 1.. = self.failing_exports.len().saturating_sub(MAX_TROUBLES_SHOWN) {
            rows.push(("Export failing", format!("in {more} more; see `tierlog export status`")));
        }
        if let Some(partitions @ 1..) = self.under_min_isr_partitions {
            let partitions = count(partitions, "partition");
            let text = format!("REFUSED by {partitions} under min.insync.replicas; see `tierlog cluster status`");
            rows.push(("acks=all writes", text));
        }
        rows.extend(self.replication.lines(MAX_TROUBLES_SHOWN).into_iter().map(|line| ("Too few replicas", line)));
        for DataDir { path, is_full, error } in self.data_dirs {
            let state = if is_full { "FULL; writes are refused" } else { "ok" };
            rows.push((
                "Data directory",
                format!("{path}: {}", error.map_or(state.into(), |it| format!("OFFLINE; {it}"))),
            ));
        }
        if self.offline_partitions > 0 {
            rows.push(("Offline", count(self.offline_partitions, "partition")));
        }
        for Trouble { topic, partition, error } in self.troubles.into_iter().take(MAX_TROUBLES_SHOWN) {
            rows.push(("Trouble", format!("{topic}-{partition}: {error}")));
        }
        if let more @ 1.. = self.troubled_partitions.saturating_sub(MAX_TROUBLES_SHOWN) {
            rows.push(("Trouble", format!("in {more} more; see `tierlog topic describe`")));
        }
        rows
    }
}

//! `/metrics`, in Prometheus's text format.
//!
//! A figure that cannot be seen is NaN. Unlike zero or a missing sample, that also makes any sum over it unknown.

mod process;

use std::fmt::{Display, Write};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use tierlog_broker::{Broker, GroupLag};
use tierlog_cluster::NodeState;
use tierlog_node::{DataDir, TRANSACTIONS_TOPIC, at_least};
use tierlog_tier::Status;
use tierlog_tier::clock::Witness;

use super::{App, status};
use crate::kafka::Server;

pub async fn render(State(server): App) -> impl IntoResponse {
    let mut page = Page::default();
    identity(&mut page, &server.broker);
    clock(&mut page, &server.broker);
    process::report(&mut page);
    let requests = server.request_counts().map(|(api, count)| (format!("{api:?}"), count));
    page.by("requests_total", "Kafka requests received.", "api", requests);
    connections(&mut page, &server);
    page.one("fetch_sessions", "Incremental fetch sessions.", server.fetch_sessions.count() as u64);
    page.one(
        "access_denials_total",
        "Requests, or parts of one, that ACLs denied.",
        server.broker.access.denial_count(),
    );
    cluster(&mut page, &server.broker);
    traffic(&mut page, &server.broker);
    storage(&mut page, &server.broker);
    data_dirs(&mut page, &server.broker);
    bucket(&mut page, &server.broker);
    groups(&mut page, server.broker.group_lags().await);
    transactions(&mut page, &server.broker);
    compaction(&mut page, &server.broker);
    export(&mut page, &server.broker);
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page.0)
}

fn identity(page: &mut Page, broker: &Broker) {
    let role = if broker.node.is_read_replica() { "replica" } else { "owner" };
    page.introduce("info", "Always 1.");
    page.sample("info", &[("version", &env!("CARGO_PKG_VERSION")), ("role", &role)], 1);
}

fn clock(page: &mut Page, broker: &Broker) {
    let skew = broker.node.tier.clock_guard.skew();
    let ahead = |witness| skew.filter(|it| it.witness == witness).map_or(0, |it| it.ahead_ms / 1000);
    let samples = [("store", ahead(Witness::Store)), ("peer", ahead(Witness::Peer)), ("past", ahead(Witness::Past))];
    page.by("clock_skew_seconds", "How far the wall clock is ahead of what contradicts it most.", "witness", samples);
}

fn connections(page: &mut Page, server: &Server) {
    page.one("connections", "Open Kafka connections.", load(&server.door.open));
    page.one("max_connections", "The limit on those.", server.broker.node.config().max_connections as u64);
    page.one("http_connections", "Open HTTP connections.", load(&server.http_door.open));
    let refused = load(&server.door.refused) + load(&server.http_door.refused);
    page.one("connections_refused_total", "Connections that a limit turned away or pushed out.", refused);
    page.one(
        "failed_logins_total",
        "Wrong names or passwords, by SASL or HTTP.",
        load(&server.passwords.failed_logins),
    );
    let failed_handshakes = server.tls.as_ref().map_or(0, |tls| load(&tls.failed_handshakes));
    page.one("failed_tls_handshakes_total", "TLS handshakes that either side refused.", failed_handshakes);
    let throttled_ms = load(&server.accounts.throttled_ms) as i64;
    page.seconds("throttled_seconds_total", "Time for which quotas told clients to hold off.", throttled_ms);
    let memory = server.request_memory.bytes_in_use() as u64;
    page.one("request_memory_bytes", "The part of queued.max.request.bytes that is taken.", memory);
    if let Some(tls) = &server.tls {
        let expiry = tls.expiry_seconds();
        page.one("tls_certificate_expiry_timestamp_seconds", "When the server's certificate expires.", expiry);
    }
}

fn cluster(page: &mut Page, broker: &Broker) {
    let status = broker.operations.cluster_status();
    let live = status.nodes.iter().filter(|node| node.state == Some(NodeState::Live));
    page.one("nodes", "Nodes of the cluster.", status.nodes.len() as u64);
    page.one(
        "live_nodes",
        "Those that are neither fenced, starting nor stopping.",
        Gauge(status.controller.map(|_| live.count())),
    );
    page.one("has_controller", "1 while this node hears from a controller.", u8::from(status.controller.is_some()));
    page.one(
        "leaderless_partitions",
        "The cluster's partitions without a leader.",
        Gauge(status.leaderless_partitions),
    );
    let (short, under) = (Gauge(status.under_min_isr_partitions), Gauge(status.under_replicated_partitions));
    page.one("under_min_isr_partitions", "Those with fewer replicas in sync than min.insync.replicas.", short);
    page.one("under_replicated_partitions", "Those with a replica out of sync.", under);
    page.one("moving_partitions", "Those that are being reassigned.", Gauge(status.moving_partitions));
    let low = status.replication.low_replication_topics as u64;
    page.one("low_replication_topics", "Topics with fewer replicas than default.replication.factor.", low);
}

fn traffic(page: &mut Page, broker: &Broker) {
    let counters = broker.replicas.counters();
    page.one("produced_bytes_total", "Bytes of batches appended.", load(&counters.produced_bytes));
    page.one("produced_records_total", "Records appended.", load(&counters.produced_records));
    page.one("refused_batches_total", "Batches that a topic did not take.", load(&counters.refused_batches));
    let fetched = [("hot", load(&counters.fetched_hot_bytes)), ("cold", load(&counters.fetched_cold_bytes))];
    page.by("fetched_bytes_total", "Bytes of batches served, from disk (hot) or bucket (cold).", "tier", fetched);
    page.one("syncs_total", "Group commits.", broker.node.data_dirs.iter().map(|dir| load(&dir.syncs)).sum::<u64>());
    let sync_micros: u64 = broker.node.data_dirs.iter().map(|dir| load(&dir.sync_micros)).sum();
    page.seconds("sync_seconds_total", "Time that group commits took.", (sync_micros / 1000) as i64);
}

fn storage(page: &mut Page, broker: &Broker) {
    let topics = broker.topics();
    let statuses: Vec<Vec<_>> =
        topics.iter().map(|topic| topic.leaders().map(|p| p.log().status()).collect()).collect();
    let per_topic = |field: fn(&Status) -> u64| {
        topics.iter().zip(&statuses).map(move |(topic, statuses)| {
            let is_known = topic.unknown_partitions().next().is_none();
            (&topic.name, Gauge(is_known.then(|| statuses.iter().map(field).sum::<u64>())))
        })
    };
    let local = topics.iter().map(|topic| (&topic.name, topic.replicas().map(|it| it.local_bytes()).sum::<u64>()));
    page.by("local_bytes", "Bytes of segments on disk.", "topic", local);
    page.by(
        "tiered_bytes",
        "Bytes of segments in the bucket, before compression.",
        "topic",
        per_topic(|status| status.tiered_bytes),
    );
    page.by(
        "stored_bytes",
        "What those take in the bucket, indexes included.",
        "topic",
        per_topic(|status| status.stored_bytes),
    );
    page.by(
        "uncompressed_segments",
        "Segments in the bucket that were written without compression.",
        "topic",
        per_topic(|status| status.uncompressed_segments),
    );
    let ends = per_topic(|status| status.end_offset.unsigned_abs());
    page.by("end_offsets", "The sum of the partitions' end offsets.", "topic", ends);
    page.one(
        "partitions",
        "Partitions of all topics.",
        topics.iter().map(|topic| topic.partitions.len()).sum::<usize>(),
    );
    let failing = topics
        .iter()
        .flat_map(|topic| topic.replicas())
        .filter(|partition| broker.maintenance.jobs.trouble(partition).is_some());
    page.one("failing_partitions", "Partitions whose latest background job failed.", failing.count() as u64);

    let status = broker.status();
    let is_complete = status.unknown_partitions == 0;
    let (backlog, offline) =
        (Gauge(at_least(status::upload_backlog_bytes(broker), is_complete)), status::offline_partitions(broker));
    page.one("upload_backlog_bytes", "Bytes of closed segments that wait for their upload.", backlog);
    page.one("upload_failures_total", "Uploads that failed.", load(&broker.maintenance.uploads.failures));
    page.one("offline_partitions", "Partitions that local storage keeps from serving.", offline);

    page.one(
        "pending_upload_bytes",
        "Bytes of tiered topics that are in no uploaded segment.",
        Gauge(status.pending_upload_bytes),
    );
    page.one(
        "untiered_bytes",
        "Bytes of the other topics that the bucket lacks.",
        Gauge(at_least(status.untiered_bytes, is_complete)),
    );
    page.one(
        "oldest_unuploaded_record_age_seconds",
        "Time since the oldest record that is in no uploaded segment arrived; 0 if there is none.",
        Gauge(status.oldest_pending.map(|oldest| oldest.age_ms as f64 / 1000.0).or(is_complete.then_some(0.0))),
    );
    if status.replica_staleness_ms.is_none() {
        page.one(
            "restore_point_age_seconds",
            "Time since a restore would have had all that this node has committed; 0 if it would now.",
            Gauge(status.restore_point_age_ms.map(|ms| ms as f64 / 1000.0)),
        );
    }
    if let Some(ms) = status.replica_staleness_ms {
        page.seconds("replica_staleness_seconds", "Time since all that is served was known to be current.", ms);
    }
}

fn data_dirs(page: &mut Page, broker: &Broker) {
    let per_dir =
        |field: fn(&DataDir) -> u64| broker.node.data_dirs.iter().map(move |dir| (dir.path.display(), field(dir)));
    page.by("data_dir_offline", "1 after a failed sync.", "dir", per_dir(|dir| dir.failure().is_some().into()));
    page.by("data_dir_full", "1 while it is down to its reserve.", "dir", per_dir(|dir| dir.is_full().into()));
    let measured = |field: fn(&DataDir) -> u64| {
        broker
            .node
            .data_dirs
            .iter()
            .map(move |dir| (dir.path.display(), Gauge((dir.total_bytes() > 0).then(|| field(dir)))))
    };
    page.by("data_dir_free_bytes", "Free space on its file system.", "dir", measured(DataDir::free_bytes));
    page.by("data_dir_size_bytes", "The size of its file system.", "dir", measured(DataDir::total_bytes));
    let refused = per_dir(|dir| load(&dir.refused_writes));
    page.by("data_dir_refused_writes_total", "Writes refused for lack of space.", "dir", refused);
}

fn groups(page: &mut Page, lags: Vec<GroupLag>) {
    page.introduce("group_lag_records", "Offsets from a group's committed one to the partition's end.");
    for it in lags {
        page.sample(
            "group_lag_records",
            &[("group", &it.group), ("topic", &it.topic), ("partition", &it.partition)],
            Gauge(it.lag),
        );
    }
}

fn transactions(page: &mut Page, broker: &Broker) {
    let ages_ms = broker.transactions.open_transaction_ages_ms();
    let topic = broker.topic(TRANSACTIONS_TOPIC).ok();
    let is_complete = topic.is_none_or(|topic| topic.unknown_partitions().next().is_none());
    page.one("open_transactions", "Transactions that have not ended.", Gauge(at_least(ages_ms.len(), is_complete)));
    let oldest = Gauge(at_least(ages_ms.into_iter().max().unwrap_or(0) as f64 / 1000.0, is_complete));
    page.one("oldest_transaction_seconds", "Age of the oldest open transaction; 0 if there is none.", oldest);
}

fn bucket(page: &mut Page, broker: &Broker) {
    let stats = broker.node.tier.bucket.stats();
    page.one("bucket_up", "1 if the latest bucket request got a proper answer.", u8::from(stats.is_up.load(Relaxed)));
    let requests = [("get", &stats.gets), ("put", &stats.puts), ("list", &stats.lists), ("delete", &stats.deletes)];
    page.by(
        "bucket_requests_total",
        "Bucket requests.",
        "operation",
        requests.map(|(name, count)| (name, load(count))),
    );
    page.one("bucket_errors_total", "Bucket requests that failed or timed out.", load(&stats.errors));
    page.one("bucket_uploaded_bytes_total", "Bytes written to the bucket.", load(&stats.uploaded_bytes));
    page.one("bucket_downloaded_bytes_total", "Bytes read from the bucket.", load(&stats.downloaded_bytes));
    page.one("cold_memory_bytes", "The part of bucket.cache.bytes in use.", broker.node.tier.cold_memory_bytes());
    page.one("cold_memory_limit_bytes", "The setting bucket.cache.bytes.", broker.node.config().cache_bytes);
}

fn compaction(page: &mut Page, broker: &Broker) {
    let stats = &broker.maintenance.cleaning.stats;
    page.one("compaction_rounds_total", "Rounds of key compaction completed.", load(&stats.rounds));
    page.one("compaction_read_bytes_total", "Bytes read to compact or merge segments.", load(&stats.read_bytes));
    page.one("compaction_written_bytes_total", "Bytes of replacement segments.", load(&stats.written_bytes));
    page.one("compaction_removed_records_total", "Records that compaction removed.", load(&stats.removed_records));
    page.one(
        "compaction_merged_segments_total",
        "Small segments merged into larger ones.",
        load(&stats.merged_segments),
    );
    page.one(
        "compaction_failures_total",
        "Steps of compaction that failed.",
        load(&broker.maintenance.cleaning.failures),
    );
}

fn export(page: &mut Page, broker: &Broker) {
    let stats = &broker.maintenance.export_table.stats;
    page.one("export_rows_total", "Rows exported.", load(&stats.rows));
    page.one("export_files_total", "Parquet files exported.", load(&stats.files));
    page.one("export_bytes_total", "Bytes of Parquet exported.", load(&stats.bytes));
    page.one("export_error_rows_total", "Rows exported with an export_error.", load(&stats.error_rows));
    page.one("export_failures_total", "Attempts to export that failed.", load(&broker.maintenance.exports.failures));
    let topics = broker.topics();
    let lags = topics.iter().filter_map(|topic| {
        broker
            .maintenance
            .export_table
            .of(topic)
            .lag()
            .map(|(lag, is_complete)| (&topic.name, Gauge(at_least(lag, is_complete))))
    });
    page.by("export_lag_records", "Offsets that wait for their export.", "topic", lags);
}

fn load(counter: &AtomicU64) -> u64 {
    counter.load(Relaxed)
}

/// A value that may be unknown.
struct Gauge<N>(Option<N>);

impl<N: Display> Display for Gauge<N> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.0 {
            Some(value) => value.fmt(formatter),
            None => formatter.write_str("NaN"),
        }
    }
}

/// A name that ends in `_total` is a counter, any other a gauge.
#[derive(Default)]
struct Page(String);

impl Page {
    fn introduce(&mut self, name: &str, help: &str) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        writeln!(self.0, "# HELP tierlog_{name} {help}\n# TYPE tierlog_{name} {kind}").ok();
    }

    fn one(&mut self, name: &str, help: &str, value: impl Display) {
        self.introduce(name, help);
        writeln!(self.0, "tierlog_{name} {value}").ok();
    }

    fn seconds(&mut self, name: &str, help: &str, ms: i64) {
        self.introduce(name, help);
        writeln!(self.0, "tierlog_{name} {}", ms as f64 / 1000.0).ok();
    }

    fn by(
        &mut self,
        name: &str,
        help: &str,
        label: &str,
        values: impl IntoIterator<Item = (impl Display, impl Display)>,
    ) {
        self.introduce(name, help);
        for (key, value) in values {
            self.sample(name, &[(label, &key)], value);
        }
    }

    fn sample(&mut self, name: &str, labels: &[(&str, &dyn Display)], value: impl Display) {
        let labels: Vec<_> = labels.iter().map(|(label, text)| format!("{label}=\"{}\"", escape(text))).collect();
        writeln!(self.0, "tierlog_{name}{{{}}} {value}", labels.join(",")).ok();
    }
}

/// The format has escapes for three characters. Other control characters are spelled out, to keep them from terminals.
fn escape(label: &dyn Display) -> String {
    let mut escaped = String::new();
    for c in label.to_string().chars() {
        match c {
            '\\' | '"' | '\n' => escaped.extend(c.escape_default()),
            _ if c.is_control() => escaped.extend(std::iter::once('\\').chain(c.escape_unicode())),
            _ => escaped.push(c),
        }
    }
    escaped
}

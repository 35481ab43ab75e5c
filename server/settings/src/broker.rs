//! The broker's settings in effect. They are fixed for the life of the process.

use std::path::PathBuf;

use crate::bucket::BucketEncryption;
use crate::cluster::ClusterConfig;
use crate::connections::ConnectionConfig;
use crate::coordinators::{GroupConfig, TransactionConfig};
use crate::error::{SettingError, quoted, refuse};
use crate::layers::{Layers, NEVER_MS, Source};
use crate::listeners::{self, Listener};
use crate::registry::RegistryConfig;
use crate::security::SecurityConfig;
use crate::setting::items;
use crate::{Address, Overrides};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BrokerConfig {
    pub node_id: i32,
    pub cluster: ClusterConfig,
    pub data_dirs: Vec<PathBuf>,
    /// `None` leaves it to the size of the file system.
    pub disk_reserve_bytes: Option<u64>,
    pub wal_bytes: u64,
    /// Never empty.
    pub listeners: Vec<Listener>,
    pub http: Address,
    pub http_is_tls: bool,
    pub http_allowed_hosts: Vec<String>,
    pub security: SecurityConfig,
    pub connections: ConnectionConfig,
    pub rack: Option<String>,
    pub schema_registry: Option<RegistryConfig>,
    pub bucket_url: String,
    pub s3_endpoint: Option<String>,
    pub bucket_encryption: Option<BucketEncryption>,
    pub cache_bytes: u64,
    pub compresses_segments: bool,
    pub delete_delay_ms: i64,
    pub bucket_timeout_ms: u64,
    pub bucket_poll_interval_ms: u64,
    pub sync_interval_ms: u64,
    pub upload_concurrency: usize,
    pub shutdown_flush_timeout_ms: u64,
    pub num_partitions: i32,
    pub default_replication_factor: i16,
    pub auto_create_topics: bool,
    pub delete_topic_enable: bool,
    pub tier_interval_ms: u64,
    pub retention_check_interval_ms: u64,
    pub checkpoint_interval_ms: i64,
    pub producer_id_expiration_ms: i64,
    pub max_request_bytes: usize,
    /// At least `max_request_bytes`.
    pub queued_request_bytes: usize,
    pub fetch_max_bytes: usize,
    pub max_connections: usize,
    pub connection_idle_ms: u64,
    pub list_offsets_timeout_ms: u64,
    pub offset_metadata_max_bytes: usize,
    pub offsets_retention_ms: i64,
    pub groups: GroupConfig,
    pub transactions: TransactionConfig,
    pub fetch_session_slots: usize,
    pub describe_partition_limit: usize,
    pub cleaner_enable: bool,
    pub cleaner_backoff_ms: u64,
    pub cleaner_threads: usize,
    pub cleaner_buffer_bytes: usize,
}

impl BrokerConfig {
    /// The replicas of a topic that asks for no count, once there are enough nodes.
    pub fn default_replicas(&self) -> usize {
        self.cluster.implied_replicas.unwrap_or(self.default_replication_factor.unsigned_abs().into())
    }

    pub(crate) fn new(given: &Overrides) -> Result<Self, SettingError> {
        let (layers, nothing) = (Layers::single(Source::StartUp, given), Overrides::new());
        let defaults = Layers::single(Source::StartUp, &nothing);
        let listeners = listeners::all(&layers, given)?;
        let (http, http_is_tls) = listeners::http(&layers.get::<String>("http.listener"))?;
        let Some(bucket_url) = layers.text("bucket.url") else {
            refuse!("bucket.url is empty; give a URL such as s3://bucket/prefix, or a folder");
        };
        let max_request_bytes = layers.get("socket.request.max.bytes");
        let node_id = node_id(given).transpose()?.unwrap_or_else(|| defaults.get("node.id"));
        Ok(Self {
            node_id,
            cluster: ClusterConfig::new(&layers, given, node_id)?,
            data_dirs: data_dirs(&layers.get::<String>("log.dirs"))?,
            disk_reserve_bytes: layers.get::<i64>("disk.reserve.bytes").try_into().ok(),
            wal_bytes: layers.get("disk.wal.bytes"),
            security: SecurityConfig::new(&layers, given, &listeners, http_is_tls)?,
            listeners,
            http,
            http_is_tls,
            http_allowed_hosts: items(&layers.text("http.allowed.hosts").unwrap_or_default())
                .map(String::from)
                .collect(),
            connections: ConnectionConfig::new(&layers)?,
            rack: layers.text("broker.rack"),
            schema_registry: RegistryConfig::new(&layers, given)?,
            bucket_encryption: BucketEncryption::new(&layers, &bucket_url)?,
            bucket_url,
            s3_endpoint: layers.text("bucket.s3.endpoint"),
            cache_bytes: layers.get("bucket.cache.bytes"),
            compresses_segments: layers.text("bucket.compression").as_deref() == Some("zstd"),
            delete_delay_ms: layers.get("bucket.delete.delay.ms"),
            bucket_timeout_ms: layers.get("bucket.request.timeout.ms"),
            bucket_poll_interval_ms: NEVER_MS.min(layers.get("bucket.poll.interval.ms")),
            sync_interval_ms: layers.get("bucket.sync.interval.ms"),
            upload_concurrency: layers.get("bucket.upload.concurrency"),
            shutdown_flush_timeout_ms: layers.get("shutdown.flush.timeout.ms"),
            num_partitions: layers.get("num.partitions"),
            default_replication_factor: layers.get("default.replication.factor"),
            auto_create_topics: layers.get("auto.create.topics.enable"),
            delete_topic_enable: layers.get("delete.topic.enable"),
            tier_interval_ms: NEVER_MS.min(layers.get("remote.log.manager.task.interval.ms")),
            retention_check_interval_ms: NEVER_MS.min(layers.get("log.retention.check.interval.ms")),
            checkpoint_interval_ms: layers.get("log.flush.offset.checkpoint.interval.ms"),
            producer_id_expiration_ms: layers.get("producer.id.expiration.ms"),
            max_request_bytes,
            queued_request_bytes: match given.get("queued.max.request.bytes").and_then(|bytes| bytes.parse().ok()) {
                None | Some(0) => max_request_bytes.max(defaults.get("queued.max.request.bytes")),
                Some(bytes) if bytes >= max_request_bytes => bytes,
                Some(bytes) => refuse!(
                    "queued.max.request.bytes ({bytes}) must be at least socket.request.max.bytes ({max_request_bytes})"
                ),
            },
            fetch_max_bytes: layers.get("fetch.max.bytes"),
            max_connections: layers.get("max.connections"),
            connection_idle_ms: match layers.get::<i64>("connections.max.idle.ms") {
                ..=0 => NEVER_MS,
                idle => NEVER_MS.min(idle.unsigned_abs()),
            },
            list_offsets_timeout_ms: NEVER_MS.min(layers.get("remote.list.offsets.request.timeout.ms")),
            offset_metadata_max_bytes: layers.get("offset.metadata.max.bytes"),
            offsets_retention_ms: layers.get::<i64>("offsets.retention.minutes") * 60_000,
            groups: GroupConfig::new(&layers)?,
            transactions: TransactionConfig::new(&layers),
            fetch_session_slots: layers.get("max.incremental.fetch.session.cache.slots"),
            describe_partition_limit: layers.get("max.request.partition.size.limit"),
            cleaner_enable: layers.get("log.cleaner.enable"),
            cleaner_backoff_ms: NEVER_MS.min(layers.get("log.cleaner.backoff.ms")),
            cleaner_threads: layers.get("log.cleaner.threads"),
            cleaner_buffer_bytes: usize::try_from(layers.get::<u64>("log.cleaner.dedupe.buffer.size"))
                .unwrap_or(usize::MAX),
        })
    }

    pub fn http_url(&self) -> String {
        format!("{}://{}", if self.http_is_tls { "https" } else { "http" }, self.http)
    }
}

fn node_id(given: &Overrides) -> Option<Result<i32, SettingError>> {
    let id = |name| given.get(name).and_then(|id| id.parse::<i32>().ok()).filter(|id| *id >= 0);
    match (id("node.id"), id("broker.id")) {
        (Some(node), Some(broker)) if node != broker => {
            Some(Err(SettingError(format!("node.id ({node}) and broker.id ({broker}) differ; remove one of them"))))
        }
        (node, broker) => node.or(broker).map(Ok),
    }
}

fn data_dirs(list: &str) -> Result<Vec<PathBuf>, SettingError> {
    let mut dirs = Vec::new();
    for item in items(list) {
        let dir = PathBuf::from(item);
        if dirs.contains(&dir) {
            refuse!("log.dirs names {} twice; list each directory once", quoted(item));
        }
        dirs.push(dir);
    }
    if dirs.is_empty() {
        refuse!("log.dirs is empty; name at least one data directory");
    }
    Ok(dirs)
}

//! A topic's settings in effect, and the checks that span several of them.

use tierlog_schema::formats::{Envelope, Formats, ValueFormat};

use crate::error::{SettingError, refuse};
use crate::layers::{Layers, Source};
use crate::setting::items;
use crate::{Dynamic, Overrides, Scope, Settings, catalogue};

const INHERIT: i64 = -2;

/// Whether a change to this topic setting can remove records.
pub fn is_destructive(name: &str) -> bool {
    let of_compaction = ["min.compaction.lag.ms", "max.compaction.lag.ms", "min.cleanable.dirty.ratio"];
    ["retention.ms", "retention.bytes", "cleanup.policy", "delete.retention.ms"].contains(&name)
        || of_compaction.contains(&name)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlushPolicy {
    Auto,
    Always,
    Never,
    Bucket,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    Producer,
    Uncompressed,
    Gzip,
    Snappy,
    Lz4,
    Zstd,
}

/// For a limit, `None` means that there is none.
#[derive(Clone, Debug, PartialEq)]
pub struct TopicConfig {
    pub segment_bytes: u64,
    pub segment_ms: i64,
    pub index_interval_bytes: u32,
    /// As configured: total retention applies only if `delete` is set.
    pub retention_ms: Option<i64>,
    pub retention_bytes: Option<u64>,
    /// Capped by the total if `delete` is set.
    pub local_retention_ms: Option<i64>,
    pub local_retention_bytes: Option<u64>,
    /// Always true on a compacted or exporting topic, since both jobs work in the bucket.
    pub remote_storage: bool,
    pub delete: bool,
    pub compact: bool,
    pub flush_policy: FlushPolicy,
    pub flush_messages: Option<u64>,
    pub flush_ms: Option<i64>,
    pub max_message_bytes: usize,
    pub compression: Compression,
    pub log_append_time: bool,
    pub timestamp_before_max_ms: i64,
    pub timestamp_after_max_ms: i64,
    pub min_cleanable_dirty_ratio: f64,
    pub min_compaction_lag_ms: i64,
    pub max_compaction_lag_ms: i64,
    pub delete_retention_ms: i64,
    pub export_enable: bool,
    pub export_merge: bool,
    pub export_interval_ms: i64,
    pub export_name: Option<String>,
    pub export_formats: Formats,
}

impl TopicConfig {
    fn new(layers: &Layers) -> Self {
        let policy: String = layers.get("cleanup.policy");
        let [delete, compact] = ["delete", "compact"].map(|word| items(&policy).any(|item| item == word));
        let limit = |name| Some(layers.get::<i64>(name)).filter(|limit| *limit >= 0);
        let local_limit = |name, total: Option<i64>| match layers.get(name) {
            INHERIT => total,
            _ => [limit(name), total.filter(|_| delete)].into_iter().flatten().min(),
        };
        let interval = |name| limit(name).filter(|interval| *interval < i64::MAX);
        let (retention_ms, retention_bytes) = (limit("retention.ms"), limit("retention.bytes"));
        let export_enable = layers.get("export.enable");
        let uploads = layers.get("remote.storage.enable") && !layers.get::<bool>("remote.log.copy.disable");
        Self {
            segment_bytes: layers.get("segment.bytes"),
            segment_ms: layers.get("segment.ms"),
            index_interval_bytes: layers.get("index.interval.bytes"),
            retention_ms,
            retention_bytes: retention_bytes.map(i64::unsigned_abs),
            local_retention_ms: local_limit("local.retention.ms", retention_ms),
            local_retention_bytes: local_limit("local.retention.bytes", retention_bytes).map(i64::unsigned_abs),
            remote_storage: uploads || compact || export_enable || layers.get::<String>("flush.policy") == "bucket",
            delete,
            compact,
            flush_policy: match layers.get::<String>("flush.policy").as_str() {
                "always" => FlushPolicy::Always,
                "never" => FlushPolicy::Never,
                "bucket" => FlushPolicy::Bucket,
                _ => FlushPolicy::Auto,
            },
            flush_messages: interval("flush.messages").map(i64::unsigned_abs),
            flush_ms: interval("flush.ms"),
            max_message_bytes: layers.get("max.message.bytes"),
            compression: match layers.get::<String>("compression.type").as_str() {
                "uncompressed" => Compression::Uncompressed,
                "gzip" => Compression::Gzip,
                "snappy" => Compression::Snappy,
                "lz4" => Compression::Lz4,
                "zstd" => Compression::Zstd,
                _ => Compression::Producer,
            },
            log_append_time: layers.get::<String>("message.timestamp.type") == "LogAppendTime",
            timestamp_before_max_ms: layers.get("message.timestamp.before.max.ms"),
            timestamp_after_max_ms: layers.get("message.timestamp.after.max.ms"),
            min_cleanable_dirty_ratio: layers.get("min.cleanable.dirty.ratio"),
            min_compaction_lag_ms: layers.get("min.compaction.lag.ms"),
            max_compaction_lag_ms: layers.get("max.compaction.lag.ms"),
            delete_retention_ms: layers.get("delete.retention.ms"),
            export_enable,
            export_merge: layers.get("export.merge.enable"),
            export_interval_ms: layers.get("export.interval.ms"),
            export_name: layers.text("export.name"),
            export_formats: Formats::of_topic(|name| layers.text(name).unwrap_or_default()),
        }
    }
}

impl Settings {
    /// A stored value that is unknown or no longer valid is passed over.
    pub fn topic(&self, dynamic: &Dynamic, overrides: &Overrides) -> TopicConfig {
        TopicConfig::new(&Layers::topic(&self.given, dynamic, overrides))
    }

    pub fn check_topic(&self, dynamic: &Dynamic, overrides: &Overrides) -> Result<(), SettingError> {
        for (name, value) in overrides {
            catalogue::require(Scope::Topic, name)?.check(value)?;
        }
        cross_check(&Layers::topic(&self.given, dynamic, overrides), Source::Topic)
    }
}

/// Checks the topic settings that constrain each other. A local retention is held to the total only if it was set in
/// the `edited` layer: one that is inherited is capped instead.
pub(crate) fn cross_check(layers: &Layers, edited: Source) -> Result<(), SettingError> {
    let config = TopicConfig::new(layers);
    let (min, max) = (config.min_compaction_lag_ms, config.max_compaction_lag_ms);
    if min > max {
        refuse!("min.compaction.lag.ms ({min}) must not exceed max.compaction.lag.ms ({max})");
    }
    for (local_name, total_name) in
        [("local.retention.ms", "retention.ms"), ("local.retention.bytes", "retention.bytes")]
    {
        let (local, total): (i64, i64) = (layers.get(local_name), layers.get(total_name));
        let explicit = layers.winner(local_name).is_some_and(|winner| winner.source == edited);
        if explicit && config.remote_storage && total >= 0 && (local == -1 || local > total) {
            refuse!(
                "{local_name} ({local}) would keep more than {total_name} ({total}); lower it, or use -2 for the same"
            );
        }
    }
    // Files are final, so the topic's history would go without columns for good.
    let Formats { value, envelope, .. } = &config.export_formats;
    let is_unlisted = matches!(value, ValueFormat::Json(shape) if shape.0.is_empty());
    if config.export_enable && is_unlisted && *envelope != Envelope::Debezium {
        refuse!("export.value.format=json needs export.value.columns; `tierlog export infer TOPIC` proposes them");
    }
    // Someone who means "no limit" by it would lose every topic's history.
    if let Some(winner) = layers.winner("retention.ms").filter(|winner| winner.source == edited)
        && edited != Source::Topic
        && winner.value == "0"
    {
        refuse!("{} must be at least 1, or -1 to keep history for ever", winner.name);
    }
    Ok(())
}

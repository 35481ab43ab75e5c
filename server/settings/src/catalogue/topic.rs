//! Topic settings. Their synonyms are the broker settings that supply their defaults.

use crate::setting::Kind::{Bool, Double, Int, List, Long, Text};
use crate::setting::{Rule, Setting, effective, inert};

const MINUTE: i64 = 60_000;
const HOUR: i64 = 60 * MINUTE;
const NO_LIMIT: &str = "9223372036854775807";

pub(super) static SETTINGS: &[Setting] = &[
    effective("cleanup.policy", List, "Whether old records expire, are replaced by newer ones of the same key, or both.")
        .default("delete")
        .one_of(&["delete", "compact"])
        .synonyms(&[("log.cleanup.policy", 1)]),
    effective("retention.ms", Long, "Age at which history is deleted, from the bucket too; -1 keeps it.")
        .default("-1")
        .min(-1)
        .synonyms(&[("log.retention.ms", 1), ("log.retention.minutes", MINUTE), ("log.retention.hours", HOUR)]),
    effective("retention.bytes", Long, "Size of a partition, over both tiers, past which history goes; -1 keeps it.")
        .default("-1")
        .synonyms(&[("log.retention.bytes", 1)]),
    effective(
        "local.retention.ms",
        Long,
        "Time from arrival that uploaded data stays on disk; -1 no limit, -2 the total.",
    )
    .default("21600000")
    .min(-2)
    .synonyms(&[("log.local.retention.ms", 1)]),
    effective(
        "local.retention.bytes",
        Long,
        "Disk per partition past which uploaded data goes; -1 no limit, -2 the total.",
    )
    .default("-2")
    .min(-2)
    .synonyms(&[("log.local.retention.bytes", 1)]),
    effective("remote.storage.enable", Bool, "Upload closed segments; a compacted or exporting topic always does.")
        .default("true")
        .synonyms(&[("remote.log.storage.system.enable", 1)]),
    effective("remote.log.copy.disable", Bool, "When true, the same as remote.storage.enable=false.").default("false"),
    effective("segment.bytes", Int, "Size at which a segment is closed.")
        .default("134217728")
        .min(1024)
        .synonyms(&[("log.segment.bytes", 1)]),
    effective("segment.ms", Long, "Age at which a segment is closed, on an idle partition too.")
        .default("300000")
        .min(1)
        .synonyms(&[("log.roll.ms", 1), ("log.roll.hours", HOUR)]),
    effective("index.interval.bytes", Int, "Log bytes between two entries of a segment's index.")
        .default("4096")
        .min(0)
        .synonyms(&[("log.index.interval.bytes", 1)]),
    effective("flush.policy", Text, "When a write waits for the disk: with acks=all (auto), always or never; or for the bucket too.")
        .default("auto")
        .one_of(&["auto", "always", "never", "bucket"])
        .synonyms(&[("log.flush.policy", 1)]),
    effective("flush.messages", Long, "Also sync after this many records, under any policy.")
        .default(NO_LIMIT)
        .min(1)
        .synonyms(&[("log.flush.interval.messages", 1)]),
    effective("flush.ms", Long, "Also sync data that has waited this long, under any policy.")
        .default(NO_LIMIT)
        .min(0)
        .synonyms(&[("log.flush.interval.ms", 1), ("log.flush.scheduler.interval.ms", 1)]),
    effective("max.message.bytes", Int, "Largest record batch that is accepted.")
        .default("1048588")
        .min(0)
        .synonyms(&[("message.max.bytes", 1)]),
    effective("compression.type", Text, "Codec of stored batches; producer keeps them as sent.")
        .default("producer")
        .one_of(&["producer", "uncompressed", "gzip", "snappy", "lz4", "zstd"])
        .synonyms(&[("compression.type", 1)]),
    effective("message.timestamp.type", Text, "Whether records carry the producer's time or the server's.")
        .default("CreateTime")
        .one_of(&["CreateTime", "LogAppendTime"])
        .synonyms(&[("log.message.timestamp.type", 1)]),
    effective("message.timestamp.before.max.ms", Long, "How far a producer's timestamp may lie in the past.")
        .default(NO_LIMIT)
        .min(0)
        .synonyms(&[("log.message.timestamp.before.max.ms", 1)]),
    effective("message.timestamp.after.max.ms", Long, "How far a producer's timestamp may lie in the future.")
        .default("3600000")
        .min(0)
        .synonyms(&[("log.message.timestamp.after.max.ms", 1)]),
    effective(
        "min.insync.replicas",
        Int,
        "In-sync replicas that an acks=all write needs, capped at the replica count; if unset, 2 with three or more replicas.",
    )
    .default("1")
    .min(1)
    .synonyms(&[("min.insync.replicas", 1)]),
    effective("unclean.leader.election.enable", Bool, "Let a replica lead that may lack acknowledged records.")
        .default("false")
        .synonyms(&[("unclean.leader.election.enable", 1)]),
    effective("min.cleanable.dirty.ratio", Double, "Share of a partition not yet compacted that starts a pass.")
        .default("0.5")
        .rule(Rule::Fraction(1.0))
        .synonyms(&[("log.cleaner.min.cleanable.ratio", 1)]),
    effective("min.compaction.lag.ms", Long, "Age below which compaction leaves a record alone.")
        .default("0")
        .min(0)
        .synonyms(&[("log.cleaner.min.compaction.lag.ms", 1)]),
    effective("max.compaction.lag.ms", Long, "Age at which a record forces a pass, whatever the dirty ratio.")
        .default(NO_LIMIT)
        .min(1)
        .synonyms(&[("log.cleaner.max.compaction.lag.ms", 1)]),
    effective("delete.retention.ms", Long, "How long a tombstone stays readable after its first compaction.")
        .default("86400000")
        .min(0)
        .synonyms(&[("log.cleaner.delete.retention.ms", 1)]),
    effective("export.enable", Bool, "Write the topic to the bucket as Parquet.").default("false"),
    effective("export.merge.enable", Bool, "Copy each closed day into large files for the Iceberg table.")
        .default("false"),
    effective("export.interval.ms", Long, "Time between export runs.").default("900000").min(1),
    effective("export.name", Text, "Folder under export/ in the bucket; the topic's name if unset.").rule(Rule::Name),
    effective("export.value.format", Text, "How values become columns: not at all, as JSON, or by their schemas.")
        .default("raw")
        .one_of(&["raw", "json", "registry"]),
    effective(
        "export.value.columns",
        Text,
        "The columns of the json format, such as: id string, amount decimal(12,2).",
    )
    .rule(Rule::Columns),
    effective(
        "export.value.keep",
        Text,
        "Whether a decoded value also stays whole; auto keeps it if fields may be lost.",
    )
    .default("auto")
    .one_of(&["auto", "true", "false"]),
    effective(
        "export.value.envelope",
        Text,
        "Whether JSON with Connect's schema and payload is unwrapped; debezium also says that values are change events.",
    )
    .default("auto")
    .one_of(&["auto", "debezium", "none"]),
    effective("export.key.format", Text, "Whether keys are decoded; auto does if the values' format is registry.")
        .default("auto")
        .one_of(&["auto", "raw", "registry"]),
    effective("export.string.types", List, "Types whose new columns are strings instead, for readers such as Spark.")
        .one_of(&["time", "uuid"]),
    effective("export.timestamp.truncate", Bool, "Cut decoded times to microseconds, and keep the raw value.")
        .default("true"),
    inert("compression.gzip.level", Int).default("-1").between(-1, 9).synonyms(&[("compression.gzip.level", 1)]),
    inert("compression.lz4.level", Int).default("9").between(1, 17).synonyms(&[("compression.lz4.level", 1)]),
    inert("compression.zstd.level", Int).default("3").between(-131072, 22).synonyms(&[("compression.zstd.level", 1)]),
    inert("errors.deadletterqueue.group.enable", Bool).default("false"),
    inert("file.delete.delay.ms", Long).default("60000").min(0).synonyms(&[("log.segment.delete.delay.ms", 1)]),
    inert("follower.replication.throttled.replicas", List).default(""),
    inert("internal.segment.bytes", Int),
    inert("leader.replication.throttled.replicas", List).default(""),
    inert("max.decompressed.message.bytes", Int)
        .between(1, 2147483639)
        .synonyms(&[("max.decompressed.message.bytes", 1)]),
    inert("preallocate", Bool).default("false").synonyms(&[("log.preallocate", 1)]),
    inert("remote.copy.lag.bytes", Long).default("-1").min(-1).synonyms(&[("log.remote.copy.lag.bytes", 1)]),
    inert("remote.copy.lag.ms", Long).default("0").min(-1).synonyms(&[("log.remote.copy.lag.ms", 1)]),
    inert("remote.log.delete.on.disable", Bool).default("false"),
    inert("segment.index.bytes", Int).default("10485760").min(4).synonyms(&[("log.index.size.max.bytes", 1)]),
    inert("segment.jitter.ms", Long)
        .default("0")
        .min(0)
        .synonyms(&[("log.roll.jitter.ms", 1), ("log.roll.jitter.hours", HOUR)]),
    // Kafka 3 only.
    inert("message.downconversion.enable", Bool).synonyms(&[("log.message.downconversion.enable", 1)]),
    inert("message.format.version", Text).synonyms(&[("log.message.format.version", 1)]),
    inert("message.timestamp.difference.max.ms", Long)
        .min(0)
        .synonyms(&[("log.message.timestamp.difference.max.ms", 1)]),
];

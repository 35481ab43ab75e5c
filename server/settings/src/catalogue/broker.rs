//! Broker settings that are acted on. The defaults of topic settings are in the topic table.

use super::{RANGE_CLASS, UNIFORM_CLASS};
use crate::setting::Kind::{Bool, Class, Int, List, Long, Secret, Text};
use crate::setting::{Rule, Setting, effective};

pub(super) static SETTINGS: &[Setting] = &[
    effective("node.id", Int, "This node's id; -1 means the default.")
        .default("1")
        .min(-1)
        .synonyms(&[("node.id", 1), ("broker.id", 1)]),
    effective("broker.rack", Text, "This node's rack. A partition's replicas go on as many racks as there are."),
    effective("log.dirs", List, "Data directories, separated by commas.")
        .default("./tierlog-data")
        .rule(Rule::Location)
        .synonyms(&[("log.dirs", 1), ("log.dir", 1)]),
    effective("disk.reserve.bytes", Long, "Free space in each data directory that client writes may not use.")
        .default("-1")
        .min(-1),
    effective("disk.wal.bytes", Long, "The most that each data directory's write-ahead log takes.")
        .default("536870912")
        .min(0),
    effective("listeners", List, "Where Kafka clients connect.")
        .default("PLAINTEXT://127.0.0.1:9092")
        .rule(Rule::Endpoint),
    effective("advertised.listeners", List, "The addresses that clients are told, if not the listeners' own.")
        .rule(Rule::Endpoint),
    effective("listener.security.protocol.map", Text, "NAME:PROTOCOL pairs for listeners with names of their own.")
        .rule(Rule::Endpoint),
    effective("controller.listener.names", List, "Listeners to skip, besides one named CONTROLLER.")
        .rule(Rule::Endpoint),
    effective("control.plane.listener.name", Text, "One more listener to skip.").rule(Rule::Endpoint),
    effective("http.listener", Text, "Where the HTTP routes and metrics are served; https:// in front turns TLS on.")
        .default("127.0.0.1:9644")
        .rule(Rule::Endpoint),
    effective("schema.registry.url", Text, "An outside schema registry to decode records with, not the built-in one.")
        .rule(Rule::Location),
    effective("schema.registry.basic.auth.user.info", Secret, "USER:PASSWORD for that registry."),
    effective("bucket.url", Text, "Where history is kept.").default("./tierlog-bucket").rule(Rule::Location),
    effective("bucket.s3.endpoint", Text, "URL of an S3-compatible store other than AWS.").rule(Rule::Location),
    effective("bucket.s3.sse", Text, "The server-side encryption that every write asks for.")
        .default("none")
        .one_of(&["none", "AES256", "aws:kms", "aws:kms:dsse"]),
    effective("bucket.s3.sse.kms.key.id", Text, "The KMS key's id, alias or ARN; the store's default if unset."),
    effective(
        "bucket.s3.sse.bucket.key.enable",
        Bool,
        "Whether to ask for an S3 Bucket Key, which saves KMS requests.",
    )
    .default("false"),
    effective("remote.log.manager.copy.max.bytes.per.second", Long, "The most that is uploaded to the bucket.")
        .default("9223372036854775807")
        .min(1)
        .dynamic(),
    effective("remote.log.manager.fetch.max.bytes.per.second", Long, "The most that is downloaded for consumers.")
        .default("9223372036854775807")
        .min(1)
        .dynamic(),
    effective("bucket.cache.bytes", Long, "Memory for reads from the bucket.").default("268435456").min(8 << 20),
    effective("bucket.compression", Text, "How segments are stored in the bucket. Clients see no difference.")
        .default("zstd")
        .one_of(&["zstd", "none"]),
    effective("bucket.delete.delay.ms", Long, "How long a retired object stays in the bucket.")
        .default("900000")
        .min(0),
    effective(
        "bucket.undelete.ms",
        Long,
        "How long deleted topics and records can be brought back; 0 deletes at once.",
    )
    .default("86400000")
    .min(0)
    .dynamic(),
    effective("bucket.request.timeout.ms", Long, "Time for one bucket request, plus 1 s per 128 KiB that it moves.")
        .default("30000")
        .between(1, i32::MAX as i64),
    effective(
        "bucket.poll.interval.ms",
        Long,
        "Time between checks of who owns the bucket, and of a replica for news.",
    )
    .default("2000")
    .min(10),
    effective("bucket.sync.interval.ms", Long, "Time between restore points, while anything is written.")
        .default("1000")
        .between(10, i32::MAX as i64),
    effective("bucket.upload.concurrency", Int, "Uploads that run at once.").default("4").between(1, 1024),
    effective("shutdown.flush.timeout.ms", Long, "Time that a clean stop spends on uploading; 0 skips it.")
        .default("20000")
        .between(0, i32::MAX as i64),
    effective(
        "remote.log.manager.task.interval.ms",
        Long,
        "Longest wait for a retry of bucket work, or an upload's point; below 1 s, also the pace of housekeeping.",
    )
    .default("30000")
    .min(1),
    effective("remote.list.offsets.request.timeout.ms", Long, "Time for an offset look-up that needs the bucket.")
        .default("30000")
        .min(1),
    effective("log.retention.check.interval.ms", Long, "Time between checks of total retention.")
        .default("300000")
        .min(1),
    effective("log.flush.offset.checkpoint.interval.ms", Int, "Time between notes of how far each log is synced.")
        .default("60000")
        .min(0),
    effective("log.cleaner.enable", Bool, "Run key compaction.").default("true"),
    effective("log.cleaner.backoff.ms", Long, "Pause of the compactor when it has no work.").default("15000").min(0),
    effective("log.cleaner.threads", Int, "Partitions that are compacted at once.").default("1").min(1),
    effective("log.cleaner.dedupe.buffer.size", Long, "Memory for the keys of all compaction passes.")
        .default("134217728")
        .min(64 << 10),
    effective("num.partitions", Int, "Partitions of a topic created without a count.").default("1").min(1),
    effective(
        "default.replication.factor",
        Int,
        "Replicas of a topic created without a count; if unset, one for each voter, up to 3.",
    )
    .default("1")
    .between(1, i16::MAX as i64),
    effective("auto.create.topics.enable", Bool, "Create a missing topic when a client asks for it.").default("true"),
    effective("delete.topic.enable", Bool, "Allow topics to be deleted.").default("true"),
    effective("producer.id.expiration.ms", Int, "How long an idle producer is remembered, to detect its duplicates.")
        .default("86400000")
        .min(1),
    effective("offset.metadata.max.bytes", Int, "Largest note on a committed offset.").default("4096").min(0),
    effective("offsets.retention.minutes", Int, "How long a committed offset is kept.").default("10080").min(1),
    effective(
        "group.initial.rebalance.delay.ms",
        Int,
        "Wait for more members before a classic group's first assignment.",
    )
    .default("3000")
    .min(0),
    effective("group.min.session.timeout.ms", Int, "Shortest session time-out that a classic member may ask for.")
        .default("6000"),
    effective("group.max.session.timeout.ms", Int, "Longest session time-out that a classic member may ask for.")
        .default("1800000"),
    effective("group.max.size", Int, "Most members of a classic group.").default("2147483647").min(1),
    effective("group.consumer.session.timeout.ms", Int, "Silence after which a consumer-protocol member is removed.")
        .default("45000")
        .min(1),
    effective("group.consumer.min.session.timeout.ms", Int, "If set, a lower bound on the session time-out.").min(1),
    effective("group.consumer.max.session.timeout.ms", Int, "If set, an upper bound on the session time-out.").min(1),
    effective("group.consumer.heartbeat.interval.ms", Int, "Time between heartbeats of consumer-protocol members.")
        .default("5000")
        .min(1),
    effective("group.consumer.min.heartbeat.interval.ms", Int, "If set, a lower bound on the heartbeat interval.")
        .min(1),
    effective("group.consumer.max.heartbeat.interval.ms", Int, "If set, an upper bound on the heartbeat interval.")
        .min(1),
    effective("group.consumer.max.size", Int, "Most members of a consumer-protocol group.")
        .default("2147483647")
        .min(1),
    effective("group.consumer.assignors", List, "Server-side assignors on offer; the first is the default.")
        .default("uniform,range")
        .one_of(&["uniform", "range", UNIFORM_CLASS, RANGE_CLASS]),
    effective("group.consumer.migration.policy", Text, "Which way a group with members may change protocol.")
        .default("bidirectional")
        .one_of(&["bidirectional", "upgrade", "downgrade", "disabled"]),
    effective("offsets.retention.check.interval.ms", Long, "Time between checks for expired offsets.")
        .default("600000")
        .min(1),
    effective("transaction.max.timeout.ms", Int, "Longest time-out that a transactional producer may ask for.")
        .default("900000")
        .min(1),
    effective("transactional.id.expiration.ms", Int, "How long an idle transactional id is remembered.")
        .default("604800000")
        .min(1),
    effective(
        "transaction.abort.timed.out.transaction.cleanup.interval.ms",
        Int,
        "Time between checks for timed-out transactions.",
    )
    .default("10000")
    .min(1),
    effective(
        "transaction.remove.expired.transaction.cleanup.interval.ms",
        Int,
        "Time between checks for expired transactional ids.",
    )
    .default("3600000")
    .min(1),
    effective(
        "max.incremental.fetch.session.cache.slots",
        Int,
        "Most fetch sessions; further consumers send full fetches.",
    )
    .default("1000")
    .min(0),
    effective("max.request.partition.size.limit", Int, "Most partitions in one page of DescribeTopicPartitions.")
        .default("2000")
        .min(1),
    effective("socket.request.max.bytes", Int, "Largest request.").default("104857600").min(1),
    effective(
        "queued.max.request.bytes",
        Long,
        "Memory for requests in progress, beyond 64 KiB per connection; -1 means the default, which grows to fit the \
         largest request.",
    )
    .default("268435456")
    .min(-1),
    effective("fetch.max.bytes", Int, "Most record bytes in a fetch response, unless its first batch is larger.")
        .default("57671680")
        .min(1024),
    effective("max.connections", Int, "Most Kafka connections at once.").default("10000").min(0),
    effective("connections.max.idle.ms", Long, "Silence after which a connection is closed; 0 or less, never.")
        .default("600000"),
    effective("create.topic.policy.class.name", Class, "Must be empty: Java plug-ins are not supported.")
        .rule(Rule::Unsupported("allow topics that the policy forbids")),
    effective("alter.config.policy.class.name", Class, "Must be empty: Java plug-ins are not supported.")
        .rule(Rule::Unsupported("allow changes that the policy forbids")),
];

//! The settings that a seed picks for its nodes and topics.

use tierlog_settings::{Settings, Sources};

use super::model::{COMPACTED, DELETE_DELAY_MS, EXPIRING, RETENTION_MS, TOMBSTONE_MS, UNDELETE_MS};
use super::server::PEER_PORTS;
use super::{one_in, pick};

const SMALL_DISK_BYTES: u64 = 24 << 10;

#[derive(Debug)]
pub struct Plan {
    nodes: i32,
    pub voters: usize,
    /// Of each data directory, if it is small.
    pub capacity: Option<u64>,
    pub undelete_ms: i64,
    pub flags: Vec<(&'static str, String)>,
    pub topics: Vec<TopicPlan>,
}

#[derive(Debug, Clone)]
pub struct TopicPlan {
    pub name: &'static str,
    pub partitions: i32,
    /// The replicas of each partition, unless they are left to the service.
    pub assignments: Vec<Vec<i32>>,
    pub settings: Vec<(&'static str, String)>,
}

impl Plan {
    pub fn new(nodes: i32, voters: i32) -> Self {
        let undelete_ms = pick([0, UNDELETE_MS, UNDELETE_MS]);
        let mut flags = vec![
            ("log.dirs", pick(["/a", "/a,/b"]).to_owned()),
            ("log.segment.bytes", "1024".into()),
            ("log.index.interval.bytes", "300".into()),
            ("log.retention.check.interval.ms", "1000".into()),
            ("log.flush.offset.checkpoint.interval.ms", pick(["1000", "60000", "60000"]).into()),
            ("log.cleaner.backoff.ms", "500".into()),
            ("log.cleaner.min.cleanable.ratio", pick(["0.01", "0.5"]).into()),
            ("log.cleaner.delete.retention.ms", TOMBSTONE_MS.to_string()),
            ("log.cleaner.dedupe.buffer.size", "65536".into()),
            ("remote.log.manager.task.interval.ms", "1000".into()),
            ("bucket.delete.delay.ms", DELETE_DELAY_MS.to_string()),
            ("bucket.sync.interval.ms", pick(["50", "300", "1000"]).into()),
            ("bucket.undelete.ms", undelete_ms.to_string()),
            ("disk.reserve.bytes", (SMALL_DISK_BYTES / 4).to_string()),
            ("disk.wal.bytes", pick(["0", "4000", "4000", "20000", "20000", "200000"]).into()),
            ("transaction.abort.timed.out.transaction.cleanup.interval.ms", "1000".into()),
            ("shutdown.flush.timeout.ms", "2000".into()),
        ];
        if nodes > 1 {
            let list = Vec::from_iter((1..=voters).map(|node| format!("{node}@{}", peer_address(node))));
            flags.extend([
                ("peer.voters", list.join(",")),
                ("broker.session.timeout.ms", pick(["1000", "1000", "2500"]).into()),
                ("replica.lag.time.max.ms", pick(["700", "2000", "10000"]).into()),
                ("leader.imbalance.check.interval.seconds", pick(["1", "10"]).into()),
            ]);
            flags.extend(one_in(4).then(|| ("min.insync.replicas", "1".into())));
        }
        let exports = one_in(5);
        let topics = [("events", 2), (COMPACTED, 1), (EXPIRING, 1)].map(|(name, partitions)| {
            let mut settings = vec![
                (
                    "flush.policy",
                    pick(["auto", "auto", "auto", "always", if nodes > 1 { "auto" } else { "never" }]).into(),
                ),
                ("local.retention.bytes", pick(["0", "0", "2000", "-2"]).into()),
                ("segment.ms", pick(["500", "300000"]).into()),
                ("export.interval.ms", "2000".into()),
                ("export.enable", (exports && one_in(2)).to_string()),
            ];
            settings.extend((name == COMPACTED).then(|| ("cleanup.policy", "compact".into())));
            settings.extend((name == EXPIRING).then(|| ("retention.ms", RETENTION_MS.to_string())));
            TopicPlan { name, partitions, assignments: Vec::new(), settings }
        });
        // A cluster's Raft log alone would fill it.
        let capacity = (nodes == 1 && one_in(5)).then_some(SMALL_DISK_BYTES);
        Self { nodes, voters: voters as usize, capacity, undelete_ms, flags, topics: topics.into() }
    }

    /// Of every partition.
    pub fn replicas(&self) -> usize {
        self.nodes.min(3) as usize
    }

    /// Whether whatever is committed is on more than one disk.
    pub fn survives_lost_disk(&self) -> bool {
        self.nodes > 1 && !self.flags.iter().any(|(name, _)| *name == "min.insync.replicas")
    }

    pub fn settings(&self, node: i32) -> Settings {
        let mut flags = self.flags.clone();
        flags.push(("node.id", node.to_string()));
        // So that later starts have segments to compress.
        flags.extend(one_in(4).then(|| ("bucket.compression", "none".into())));
        flags.extend((self.nodes > 1).then(|| ("peer.listener", peer_address(node))));
        let flags = flags.into_iter().map(|(name, value)| (name.into(), value)).collect();
        tierlog_settings::load(&Sources { flags, ..Sources::default() }).expect("valid settings").0
    }
}

/// No socket is ever opened.
fn peer_address(node: i32) -> String {
    format!("127.0.0.1:{}", PEER_PORTS + node)
}

//! Nodes in memory, for the tests of this crate and of those above it. They need a paused clock.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use tierlog_cluster::NodeId;
use tierlog_hot::Clock;
use tierlog_hot::testing::MemoryDisk;
use tierlog_settings::Sources;
use tierlog_tier::Records;
use tierlog_tier::testing::{FaultyStore, Rig, threads};
use tokio::time::{Instant, sleep};

use crate::{Environment, Lane, Network, NodeContext, Runtimes, StartError};

/// A bucket, a clock, and the network between the nodes from 1 to `size`. A node's peer port is its id.
pub struct World {
    pub size: NodeId,
    pub store: FaultyStore,
    clock: Arc<PausedClock>,
    nodes: Mutex<BTreeMap<NodeId, Weak<NodeContext>>>,
    isolated: Mutex<BTreeSet<NodeId>>,
}

impl World {
    pub fn new(size: NodeId) -> Arc<Self> {
        threads::turn_on();
        fastrand::seed(0);
        let (store, nodes, isolated) = Default::default();
        Arc::new(Self { size, store, clock: PausedClock(Instant::now()).into(), nodes, isolated })
    }

    /// Its data directory is `/data`, unless `flags` say otherwise.
    pub async fn open(
        self: &Arc<Self>,
        id: NodeId,
        disk: Arc<MemoryDisk>,
        flags: &[(&str, &str)],
    ) -> Result<Arc<NodeContext>, StartError> {
        let mut all = BTreeMap::from([("node.id", id.to_string()), ("log.dirs", "/data".into())]);
        if self.size > 1 {
            let voters = Vec::from_iter((1..=self.size).map(|node| format!("{node}@127.0.0.1:{node}")));
            all.extend([("peer.voters", voters.join(",")), ("peer.listener", format!("127.0.0.1:{id}"))]);
        }
        all.extend(flags.iter().map(|&(name, value)| (name, value.into())));
        let flags = all.into_iter().map(|(name, value)| (name.into(), value)).collect();
        let settings = tierlog_settings::load(&Sources { flags, ..Sources::default() }).expect("valid settings").0;
        let network = (self.size > 1).then(|| Arc::new(Link { world: self.clone(), id }) as Arc<dyn Network>);
        let (clock, bucket, runtimes) = (self.clock.clone(), self.store.bucket(), Runtimes::current());
        NodeContext::open(
            settings,
            Environment { clock, disk, bucket, runtimes, network, tier_config: Default::default() },
            false,
        )
        .await
    }

    /// Calls from and to the node go unanswered until the network is healed.
    pub fn isolate(&self, id: NodeId) {
        self.isolated.lock().insert(id);
    }

    pub fn heal(&self) {
        self.isolated.lock().clear();
    }
}

/// Panics unless `is_done` comes to hold within so many seconds.
pub async fn within(seconds: u64, what: &str, mut is_done: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(seconds);
    while !is_done() {
        assert!(Instant::now() < deadline, "after {seconds} s, still waiting for {what}");
        sleep(Duration::from_millis(10)).await;
    }
}

#[derive(Debug)]
struct PausedClock(Instant);

impl Clock for PausedClock {
    fn now_ms(&self) -> i64 {
        Rig::START_MS + self.0.elapsed().as_millis() as i64
    }

    fn steady_ms(&self) -> i64 {
        self.now_ms()
    }
}

struct Link {
    world: Arc<World>,
    id: NodeId,
}

impl Link {
    async fn carry(&self, other: NodeId) {
        sleep(Duration::from_millis(1)).await;
        while [self.id, other].iter().any(|node| self.world.isolated.lock().contains(node)) {
            sleep(Duration::from_millis(100)).await;
        }
    }
}

#[async_trait]
impl Network for Link {
    fn set_key(&self, _: &[u8]) {}

    fn attach(&self, node: Weak<NodeContext>) {
        self.world.nodes.lock().insert(self.id, node);
    }

    async fn call(&self, address: &str, _: Lane, request: Vec<u8>) -> io::Result<(Bytes, Bytes)> {
        let callee = address.rsplit(':').next().and_then(|port| port.parse().ok()).expect("a node's address");
        self.carry(callee).await;
        let node = self.world.nodes.lock().get(&callee).and_then(Weak::upgrade);
        let answer = node.ok_or(io::ErrorKind::ConnectionRefused)?.answer_peer(&request).await;
        let records = answer.records.iter().map(bytes_of).collect::<Option<Vec<_>>>();
        self.carry(callee).await;
        Ok((answer.head.into(), records.ok_or(io::ErrorKind::ConnectionReset)?.concat().into()))
    }
}

/// What would be sent. `None` if the disk fails.
pub fn bytes_of(records: &Records) -> Option<Vec<u8>> {
    match records {
        Records::None => Some(Vec::new()),
        Records::Hot(region) => region.read().ok(),
        Records::Cold(pieces) => Some(pieces.concat()),
    }
}

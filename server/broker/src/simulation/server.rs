//! The simulation's only contact with the broker's code: its public requests, and the network that it is handed.

use std::io;
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use super::model::PLACES;
use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use tierlog_cluster::Metadata;
use tierlog_controller::Reassignment;
use tierlog_coordinator::ShardedService;
use tierlog_coordinator::group::{Commit, Committed, Committer};
use tierlog_coordinator::group::{Coordinator, Step};
use tierlog_coordinator::transaction::{Partitions, Producer};
use tierlog_hot::batch::TimestampMatch;
use tierlog_node::testing::bytes_of;
use tierlog_node::{Environment, Lane, Network, NodeContext, Runtimes};
use tierlog_registry::Submission;
use tierlog_replication::{FetchLimits, FetchPart, Replica as Partition};
use tierlog_schema::definition::{Definition, Kind};
use tierlog_settings::Settings;
use tierlog_tier::bucket::Bucket;
use tierlog_wire::ResponseError;
use tokio::runtime::Handle;
use uuid::Uuid;

use super::disk::SimulatedDisk;
use super::host::Host;
use super::model::Term;
use crate::deletion::Undelete;
use crate::{Broker, ConfigEdit, ConfigTarget, Mode, NewTopic};
pub use tierlog_coordinator::Claim;
pub use tierlog_node::{ApiError, OFFSETS_TOPIC, SCHEMAS_TOPIC};
pub use tierlog_replication::{Acks, Fetched, OffsetQuery};

/// Node N listens for its peers on this port plus N.
pub const PEER_PORTS: i32 = 7000;

/// Whom a request is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Route {
    Any,
    Node(i32),
    Leader(&'static str, i32),
    Group(&'static str),
    Transaction(&'static str),
    Registry,
}

#[derive(Clone)]
pub struct Server {
    broker: Arc<Broker>,
    lineage: u32,
    /// Calls that read the time must enter it, or they get the real time or that of their caller's runtime.
    runtime: Handle,
}

/// A node's replica of a partition, in one role and one leader epoch.
pub struct Replica {
    partition: Arc<Partition>,
    pub term: Term,
}

#[derive(Debug, Clone, Copy)]
pub struct ReplicaState {
    pub term: Term,
    /// What is below this is gone for good.
    pub retained_offset: i64,
    pub start_offset: i64,
    pub high_watermark: i64,
    pub end_offset: i64,
    pub undeletes: u32,
}

impl Replica {
    /// `None` once it has lost its role, or failed.
    pub fn state(&self) -> Option<ReplicaState> {
        let (log, high_watermark) = (self.partition.log(), self.partition.high_watermark());
        let (retained_offset, start_offset) = (self.retained_offset()?, self.start_offset());
        let (end_offset, undeletes) = (self.partition.end_offset(), log.undeletes());
        Some(ReplicaState { term: self.term, retained_offset, start_offset, high_watermark, end_offset, undeletes })
    }

    /// The same, for a caller that may be within the log's lock.
    pub fn retained_offset(&self) -> Option<i64> {
        self.partition.log().check_usable().ok().map(|()| self.partition.log().retained_offset())
    }

    pub fn start_offset(&self) -> i64 {
        self.partition.log().start_offset()
    }

    pub async fn list_offsets(&self, query: OffsetQuery, committed: bool) -> Result<Option<TimestampMatch>, ApiError> {
        self.partition.find_offset(query, committed).await
    }
}

impl Server {
    pub async fn start(host: &Arc<Host>, settings: Settings, bucket: Bucket, restores: bool) -> Result<Self, String> {
        let (runtime, disk) = (&host.mailbox.handle, Arc::new(SimulatedDisk(host.clone())));
        let [control, network, background, low_priority] = [(); 4].map(|()| runtime.clone());
        let runtimes = Runtimes { control, network, background, low_priority };
        let network = host.world.is_replicated().then(|| Arc::new(Peers(host.clone())) as Arc<dyn Network>);
        let tier_config =
            tierlog_tier::TierConfig { min_staged_bytes: super::pick([500, 4 << 20]), ..Default::default() };
        let environment = Environment { clock: host.clone(), disk, bucket, runtimes, network, tier_config };
        let started = Broker::start(if restores { Mode::Restore } else { Mode::Own }, settings, environment).await;
        started
            .map(|broker| Self { broker, lineage: host.lineage, runtime: runtime.clone() })
            .map_err(|error| error.to_string())
    }

    pub async fn failed(&self) -> String {
        self.broker.node.failed().await.to_string()
    }

    pub async fn hand_over(&self) {
        self.broker.hand_over().await;
    }

    pub async fn stop(&self) -> Result<(), String> {
        self.broker.stop().await.map(drop).map_err(|error| error.to_string())
    }

    /// As far as this node knows it.
    pub fn metadata(&self) -> Arc<Metadata> {
        self.broker.metadata()
    }

    pub fn controller(&self) -> Option<i32> {
        let _clock = self.runtime.enter();
        self.broker.operations.cluster_status().controller
    }

    pub fn voters(&self) -> usize {
        let _clock = self.runtime.enter();
        self.broker.operations.cluster_status().nodes.iter().filter(|node| node.is_voter).count()
    }

    /// Each with whether it is offline.
    pub fn data_dirs(&self) -> Vec<(PathBuf, bool)> {
        self.broker.node.data_dirs.iter().map(|dir| (dir.path.clone(), dir.failure().is_some())).collect()
    }

    /// Metadata, or FindCoordinator.
    pub async fn locate(&self, route: Route) -> Result<i32, ApiError> {
        let broker = &self.broker;
        match route {
            Route::Any => Ok(broker.node.id()),
            Route::Node(node) => Ok(node),
            Route::Leader(topic, index) => {
                let leader = broker.topic(topic)?.partition_state(index as usize, &broker.metadata()).leader;
                leader.ok_or_else(|| ApiError::new(ResponseError::LeaderNotAvailable, "there is no leader"))
            }
            Route::Group(group) => broker.groups.runtime().coordinator_of(broker.groups.shard_of(group)).await,
            Route::Transaction(id) => {
                broker.transactions.runtime().coordinator_of(broker.transactions.shard_of(id)).await
            }
            Route::Registry => broker.registry.runtime().coordinator_of(0).await,
        }
    }

    pub fn leader(&self, topic: &str, index: i32) -> Result<Replica, ApiError> {
        let _clock = self.runtime.enter();
        Ok(self.wrap(self.broker.topic(topic)?.partition(index)?))
    }

    /// The same, even while it serves no client, since it may still upload.
    pub fn leading(&self, topic: &str, index: i32) -> Option<Replica> {
        Some(self.wrap(self.broker.topic(topic).ok()?.leading(index).ok()?))
    }

    /// Whether it leads or follows.
    pub fn replica(&self, topic: &str, index: i32) -> Option<Replica> {
        Some(self.wrap(self.broker.topic(topic).ok()?.replica(index).ok()?))
    }

    fn wrap(&self, partition: &Arc<Partition>) -> Replica {
        Replica { partition: partition.clone(), term: (self.lineage, partition.leader_epoch) }
    }

    /// Returns the batch's offset once it is acknowledged.
    pub async fn produce(
        &self,
        (topic, index): (&str, i32),
        batch: Bytes,
        acks: Acks,
        claim: Claim<'_>,
    ) -> Result<i64, ApiError> {
        let produced = self.broker.produce(&*self.broker.topic(topic)?, index, batch, acks, claim).await?;
        produced.durable().await.map(|()| produced.base_offset)
    }

    /// The answer, and its records.
    pub async fn fetch(
        &self,
        leader: &Replica,
        offset: i64,
        max_bytes: usize,
        committed_only: bool,
    ) -> Result<(Fetched, Vec<u8>), ApiError> {
        let part = FetchPart { partition: Ok(leader.partition.clone()), offset, last_fetched_epoch: -1, max_bytes };
        let limits =
            FetchLimits { max_wait: Duration::from_millis(500), min_bytes: 1, max_bytes, committed_only, filter: None };
        let answer = self.broker.replicas.fetch(&[part], limits, std::future::pending()).await.remove(0);
        let fetched = answer.map_err(|code| ApiError::new(code, "a fetch is refused"))?;
        let bytes = bytes_of(&fetched.records).expect("readable records");
        Ok((fetched, bytes))
    }

    pub async fn new_producer_id(&self) -> Result<i64, ApiError> {
        self.broker.producer_ids.next().await
    }

    pub async fn init_transactions(&self, id: &str, timeout_ms: i32) -> Result<Producer, ApiError> {
        self.broker.transactions.init_transactions(id, timeout_ms, None).await
    }

    pub async fn add_partition(&self, id: &str, by: Producer, partition: (&str, i32)) -> Result<(), ApiError> {
        self.broker.transactions.add_partitions_to_transaction(id, by, Partitions::from_iter([partition])).await
    }

    pub async fn add_group(&self, id: &str, by: Producer, group: &str) -> Result<(), ApiError> {
        self.broker.transactions.add_group_to_transaction(id, by, group).await
    }

    pub async fn end_transaction(
        &self,
        id: &str,
        by: Producer,
        commit: bool,
        bumps: bool,
    ) -> Result<Producer, ApiError> {
        self.broker.transactions.end_transaction(id, by, commit, bumps).await
    }

    /// Commits an offset with a note, perhaps in the transaction of an id and its producer.
    pub async fn commit_offset(
        &self,
        group: &str,
        (topic, index): (&str, i32),
        (offset, metadata): (i64, String),
        by: Option<(&str, Producer)>,
    ) -> Result<(), ApiError> {
        let at_ms = self.broker.node.tier.clock.latest_ms();
        let offsets = vec![(topic.into(), index, Committed { offset, leader_epoch: -1, metadata, at_ms })];
        let Some((id, producer)) = by else { return self.broker.groups.commit_offsets(group, offsets).await };
        let transaction = Some((producer.id, producer.epoch));
        let commit = Commit { transaction, ..Commit::new(group, Committer::NOBODY, offsets) };
        let mut outcomes = self.broker.transactions.commit_offsets(id, false, commit).await?;
        outcomes.remove(0).map_err(|code| ApiError::new(code, "the offset is refused"))
    }

    /// The group's first offset, with its note.
    /// The group's offset with its note, and whether a consumer is told to wait for a transaction.
    pub async fn committed_offset(&self, group: &str) -> Result<(Option<(i64, String)>, bool), ApiError> {
        let look = |coordinator: &mut Coordinator, _: &mut Step| {
            let committed = coordinator.committed_of(group).next().map(|(_, it)| (it.offset, it.metadata.clone()));
            let stable = coordinator.fetch(group, None, Some(vec![(PLACES[0].0.into(), vec![PLACES[0].1])]), true);
            (committed, stable.is_ok_and(|topics| topics.values().flat_map(|it| it.values()).any(Result::is_err)))
        };
        self.broker.groups.with_group(group, look).await
    }

    /// The partition of [`OFFSETS_TOPIC`] that holds the group.
    pub fn offsets_partition(&self, group: &str) -> i32 {
        self.broker.groups.shard_of(group) as i32
    }

    /// A new subject, with a schema of its own. Returns the schema's id.
    pub async fn register_schema(&self, subject: String) -> Result<i32, ApiError> {
        let text = format!(r#"{{"type": "record", "name": "{subject}", "fields": []}}"#);
        let definition = Definition { kind: Kind::Avro, text, references: Vec::new() };
        let sent = Submission { definition, metadata: None, normalize: false, id: None, version: None, guid: None };
        let registered = self.broker.registry.change_schemas(move |draft| draft.register(&subject, sent)).await;
        registered
            .map(|(_, schema)| schema.id)
            .map_err(|error| ApiError::new(ResponseError::CoordinatorNotAvailable, error))
    }

    pub fn topic_id(&self, name: &str) -> Option<Uuid> {
        self.broker.topic(name).ok().map(|topic| topic.id)
    }

    /// The replicas of each partition are given, or else left to the service.
    pub async fn create_topic(
        &self,
        name: &str,
        (partitions, assignments): (i32, Vec<Vec<i32>>),
        settings: &[(&str, String)],
    ) -> Result<Uuid, ApiError> {
        let settings = settings.iter().map(|(name, value)| ConfigEdit::set(name, Some(value))).collect();
        let partitions = assignments.is_empty().then_some(partitions);
        let topic = NewTopic { name: name.into(), partitions, assignments, settings, ..NewTopic::default() };
        self.broker.create_topic(topic).await.map(|topic| topic.id)
    }

    pub async fn configure(&self, topic: &str, name: &str, value: &str) -> Result<(), ApiError> {
        let edits = vec![ConfigEdit::set(name, Some(value))];
        self.broker.configure(ConfigTarget::Topic(topic.into()), edits, false, false).await
    }

    /// Without `replicas`, it cancels a move.
    pub async fn reassign(&self, topic: &str, partition: i32, replicas: Option<Vec<i32>>) -> Result<(), ApiError> {
        self.broker
            .operations
            .reassign(vec![Reassignment { topic: topic.into(), partition, replicas }], false)
            .await?
            .remove(0)
    }

    pub async fn delete_topic(&self, id: Uuid) -> Result<(), ApiError> {
        self.broker.delete_topics(vec![id]).await?.remove(0).map(drop)
    }

    /// Returns the new start.
    pub async fn delete_records(&self, (topic, index): (&str, i32), offset: i64) -> Result<i64, ApiError> {
        self.broker.topic(topic)?.delete_records(index, offset).await
    }

    /// Brings back the deleted topic of that `id` in the place of its namesake, or else a live topic's records.
    pub async fn undelete(&self, topic: &str, id: Option<Uuid>) -> Result<(), ApiError> {
        self.broker.undelete(topic, Undelete { id, new_name: None, replaces: id.is_some() }).await.map(drop)
    }

    pub async fn flush(&self) -> Result<(), ApiError> {
        self.broker.maintenance.flusher.flush(self.broker.replicas.topics_to_keep()).await.map(drop)
    }

    pub async fn compact(&self, topic: &str) -> Result<(), ApiError> {
        self.broker.maintenance.cleaning.compact_now(self.broker.topic(topic)?).await.map(drop)
    }

    /// Returns whether the topic is exported at all.
    pub async fn export(&self, topic: &str) -> Result<bool, ApiError> {
        let topic = self.broker.topic(topic)?;
        if topic.config.export_enable {
            self.broker.maintenance.exports.export_now(&topic).await.map(|()| true)
        } else {
            Ok(false)
        }
    }
}

/// What a process has told its network.
#[derive(Default)]
pub struct PeerListener {
    key: Mutex<Vec<u8>>,
    node: OnceLock<Weak<NodeContext>>,
}

struct Peers(Arc<Host>);

#[async_trait]
impl Network for Peers {
    fn set_key(&self, key: &[u8]) {
        *self.0.peer_listener.key.lock() = key.into();
    }

    fn attach(&self, node: Weak<NodeContext>) {
        self.0.peer_listener.node.get_or_init(|| node);
    }

    async fn call(&self, address: &str, _: Lane, request: Vec<u8>) -> io::Result<(Bytes, Bytes)> {
        let (caller, key) = (&self.0, self.0.peer_listener.key.lock().clone());
        if caller.is_dead() {
            return std::future::pending().await;
        }
        let port = address.rsplit_once(':').and_then(|(_, port)| port.parse::<i32>().ok());
        let (from, to) = (caller.node, port.expect("a peer's address") - PEER_PORTS);
        let lag_ms = caller.world.network.step_lag_ms.load(SeqCst);
        if lag_ms > 0 && request.starts_with(br#"{"name":"point-step""#) {
            tokio::time::sleep(Duration::from_millis(fastrand::u64(..u64::from(lag_ms)))).await;
        }
        let answer = move |callee: Arc<Host>| async move {
            let node = callee.peer_listener.node.get()?.upgrade()?;
            if *callee.peer_listener.key.lock() != key {
                return Some(Err(io::ErrorKind::PermissionDenied.into()));
            }
            let answer = node.answer_peer(&request).await;
            let records = answer.records.iter().map(bytes_of).collect::<Option<Vec<_>>>()?.concat();
            let (log, text) = (&callee.world.log, String::from_utf8_lossy);
            log.note(("a call", from, to, request.len(), answer.head.len(), records.len()));
            log.show(|| format!("{:.1500} => {:.1500}", text(&request), text(&answer.head)));
            Some(Ok((answer.head.into(), records.into())))
        };
        let answer = caller.world.network.call((from, caller.mailbox.clone()), to, answer).await;
        answer.unwrap_or_else(|| Err(io::ErrorKind::ConnectionReset.into()))
    }
}

//! Brings this node's replicas in line with the metadata, and publishes them.
//!
//! One task applies the metadata. It may skip states, never waits for the bucket or another node, and stops waiting for
//! a disk once that has been taken offline. Each round ends in one new snapshot, so no request sees half of a change.

mod opening;
mod roles;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::StreamExt;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use tierlog_cluster::{LogEnd, Metadata, TopicIdPartition, TopicMeta};
use tierlog_controller::{Controller, LogEnds, Membership, Ownership};
use tierlog_node::{ApiError, NodeContext, Watched, amortized_pause, is_internal, kept_on_disk};
use tierlog_settings::{Dynamic, FlushPolicy, Overrides, Settings, TopicConfig};
use tierlog_tier::{TierError, TieredLog, joined};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};
use uuid::Uuid;

use crate::changes::{ChangeQueue, Changes};
use crate::replica::{Counters, PointDemand, Replica, Shared, WalWriter};
use crate::topic::{Topic, Topics, winding_down};
use crate::write_gate::WriteGate;

/// For each partition of a topic, its replica or why there is none.
type Partitions = Vec<Result<Arc<Replica>, ApiError>>;

pub use opening::{Opened, offline};

/// Replicas whose directories are worked on at once.
pub const PARALLEL_PARTITIONS: usize = 16;

pub struct ReplicaManager {
    pub node: Arc<NodeContext>,
    pub(crate) controller: Arc<Controller>,
    pub(crate) ownership: Arc<Ownership>,
    pub(crate) shared: Arc<Shared>,
    /// Also told when a leader is fenced, or serves again.
    topics: Watched<Arc<Topics>>,
    /// Whoever holds it may replace replicas and the snapshot.
    held: tokio::sync::Mutex<Held>,
    has_replaced: Notify,
    /// The topics in which this node may have won an unclean election.
    pub(crate) unclean_elections: ChangeQueue,
    /// Whether the watchdog last found a leader fenced.
    is_fenced: AtomicBool,
    /// Sees each state before any request does.
    on_metadata: Box<dyn Fn(&Metadata) + Send + Sync>,
}

/// A replica, or why it is unusable.
type Slot = Result<Arc<Replica>, ApiError>;

#[derive(Default)]
struct Held {
    /// Only between the opening of the logs and their closing are there roles to change.
    is_open: bool,
    replicas: BTreeMap<TopicIdPartition, Slot>,
    /// Created for a change that has yet to be committed.
    prepared: BTreeMap<TopicIdPartition, Arc<Replica>>,
    /// Those whose missing directory has been logged.
    missed: BTreeSet<TopicIdPartition>,
    /// What the directories went by when they were opened, until the first round has caught up with that.
    opened_under: Option<Arc<Metadata>>,
    /// The topics that have replicas which the snapshot lacks.
    stale: BTreeSet<Uuid>,
}

impl ReplicaManager {
    /// It follows the metadata from now on, and has no replicas until it [holds](Self::hold) some.
    pub fn start(
        node: Arc<NodeContext>,
        controller: Arc<Controller>,
        membership: Arc<Membership>,
        ownership: Arc<Ownership>,
        on_metadata: impl Fn(&Metadata) + Send + Sync + 'static,
    ) -> Arc<Self> {
        let shared = Shared {
            node: node.clone(),
            membership,
            write_gate: WriteGate::new(node.clone(), ownership.clone()),
            wal_writers: node.data_dirs.iter().map(|dir| WalWriter::new(node.clone(), dir.clone())).collect(),
            counters: Counters::default(),
            maintenance: ChangeQueue::default(),
            isr: ChangeQueue::default(),
            points: ChangeQueue::default(),
            raising: Default::default(),
            point_demands: Watched::new(0),
            saw_fenced: false.into(),
            is_handing_over: false.into(),
        };
        let this = Arc::new(Self {
            topics: Watched::new(Topics { metadata: node.store.state(), ..Topics::default() }.into()),
            node,
            controller,
            ownership,
            shared: shared.into(),
            held: Default::default(),
            has_replaced: Notify::new(),
            unclean_elections: ChangeQueue::default(),
            is_fenced: false.into(),
            on_metadata: Box::new(on_metadata),
        });
        this.node.serve(&this, |this, LogEnds(partitions)| async move {
            let end = |id| {
                let replica = this.replica(id).filter(|replica| replica.log().check_usable().is_ok())?;
                let hot = replica.log().hot();
                Some(LogEnd { epochs: hot.epochs().clone(), offset: hot.end_offset() })
            };
            Ok((this.node.incarnation, partitions.into_iter().map(end).collect()))
        });
        // Not as one of the node's tasks: a round that is cut short would leave replicas closed and unreplaced.
        tokio::spawn(this.clone().follow_metadata());
        this
    }

    async fn follow_metadata(self: Arc<Self>) {
        loop {
            let visited = self.apply(&mut *self.held.lock().await, false).await;
            let (seen, not_before) = (self.metadata(), Instant::now() + amortized_pause(visited));
            tokio::select! {
                biased;
                () = self.node.tasks_stopped() => break,
                _ = self.node.store.until(|state| !std::ptr::eq(state, &*seen)) => {}
                () = async { self.has_replaced.notified().await; sleep_until(not_before).await } => {}
            }
        }
        self.snapshot().all().flat_map(|topic| topic.replicas()).for_each(|replica| replica.wake_all());
    }

    /// Takes replicas that have been opened or rebuilt into service.
    pub async fn hold(&self, replicas: Opened) {
        let mut held = self.held.lock().await;
        // One such log makes all of a single node's disk an older copy.
        if !self.node.is_cluster() && replicas.values().flatten().any(|replica| replica.log().is_known_behind()) {
            self.shared.write_gate.is_disk_behind.store(true, SeqCst);
        }
        held.replicas.extend(replicas);
        held.is_open = true;
        self.apply(&mut held, true).await;
    }

    /// For a stop: the snapshot has the replicas that there will be.
    pub async fn freeze_roles(&self) {
        let mut held = self.held.lock().await;
        self.apply(&mut held, false).await;
        held.is_open = false;
    }

    /// Puts what `succeed` makes in the place of `old`, unless something else has taken that. `succeed` may block, and
    /// a failure costs the replica. It carries on if the caller goes away.
    pub(crate) async fn replace(
        self: &Arc<Self>,
        old: Arc<Replica>,
        succeed: impl FnOnce(&NodeContext, &Replica) -> Result<Replica, TierError> + Send + 'static,
    ) {
        let this = self.clone();
        joined(tokio::spawn(async move {
            let mut held = this.held.lock().await;
            let is_current = matches!(held.replicas.get(&old.id), Some(Ok(current)) if Arc::ptr_eq(current, &old));
            if is_current && held.is_open && old.log().check_usable().is_ok() {
                let (node, replaced) = (this.node.clone(), old.clone());
                let next = old.data_dir().run(move || succeed(&node, &replaced)).await;
                held.replicas
                    .insert(old.id, next.map(Arc::new).map_err(|error| offline(old.topic_name(), old.index, error)));
                held.stale.insert(old.id.0);
                this.has_replaced.notify_one();
            }
        }))
        .await
    }

    pub(crate) async fn publish_again(&self, topic: Uuid) {
        self.held.lock().await.stale.insert(topic);
        self.has_replaced.notify_one();
    }

    fn publish(&self, topics: Topics, changed: Vec<Uuid>) {
        let _raising = self.shared.raising.read();
        self.topics.set(topics.into());
        if !changed.is_empty() {
            for queue in [&self.shared.maintenance, &self.shared.isr, &self.shared.points, &self.unclean_elections] {
                queue.push_topics(changed.iter().copied());
            }
        }
    }

    /// For a read replica: shows these topics of another service, with their partitions, and no longer the `hidden`.
    pub async fn show(&self, shown: Vec<(String, TopicMeta, Partitions)>, hidden: Vec<Uuid>) {
        let _held = self.held.lock().await;
        let (mut topics, mut changed) = (Topics::clone(&self.snapshot()), hidden.clone());
        let gone = Vec::from_iter(hidden.into_iter().filter_map(|id| topics.remove(id)));
        for (name, meta, partitions) in shown {
            changed.push(meta.id);
            let broken = (0..).zip(&partitions).filter_map(|(index, it)| Some((index, it.clone().err()?))).collect();
            topics.put(Topic { partitions, broken, ..self.assemble_topic(&topics.metadata, &name, meta.into()) });
        }
        self.publish(topics, changed);
        gone.iter().flat_map(|topic| topic.leaders()).for_each(|replica| replica.fail(TierError::Closed));
    }

    /// A replica that shows `log`, which reads the bucket alone.
    pub fn bucket_reader(
        &self,
        topic: &str,
        id: TopicIdPartition,
        leader_epoch: i32,
        log: Arc<TieredLog>,
    ) -> Arc<Replica> {
        Replica::new(self.shared.clone(), topic, id, leader_epoch, log, self.node.data_dirs[0].clone()).into()
    }

    /// The topic without its partitions.
    fn assemble_topic(&self, metadata: &Metadata, name: &str, meta: Arc<TopicMeta>) -> Topic {
        let (settings, dynamic) = (&self.node.settings, self.node.dynamic(metadata));
        let config = config_of(settings, &dynamic, name, &meta.config);
        Topic {
            name: name.into(),
            id: meta.id,
            overrides: meta.config.clone(),
            config: if meta.deleted.is_some() { winding_down(config) } else { config },
            undelete_ms: if is_internal(name) { 0 } else { settings.undelete_ms(&dynamic) },
            partitions: Vec::new(),
            followers: Vec::new(),
            broken: Vec::new(),
            version: metadata.version,
            node: self.node.id(),
            meta,
        }
    }

    pub fn topic_config(&self, name: &str, overrides: &Overrides) -> TopicConfig {
        config_of(&self.node.settings, &self.dynamic(), name, overrides)
    }

    pub fn snapshot(&self) -> Arc<Topics> {
        self.topics.get()
    }

    /// Waits until `is_done`, which may depend on the snapshot and on which leaders are fenced.
    pub async fn until(&self, is_done: impl Fn(&Arc<Topics>) -> bool) -> Arc<Topics> {
        self.topics.until(is_done).await
    }

    /// The state that requests on this node see.
    pub fn metadata(&self) -> Arc<Metadata> {
        self.topics.with(|topics| topics.metadata.clone())
    }

    pub fn dynamic(&self) -> Dynamic {
        self.node.dynamic(&self.metadata())
    }

    pub fn topic(&self, name: &str) -> Result<Arc<Topic>, ApiError> {
        self.topics.with(|topics| topics.by_name.get(name).cloned()).ok_or_else(|| ApiError::unknown_topic(name))
    }

    pub fn topic_by_id(&self, id: Uuid) -> Result<Arc<Topic>, ApiError> {
        self.hosted_topic(id).ok().filter(|topic| !topic.is_deleted()).ok_or_else(ApiError::unknown_topic_id)
    }

    /// A deleted topic too, since its replicas and jobs go on. Never for a client.
    pub fn hosted_topic(&self, id: Uuid) -> Result<Arc<Topic>, ApiError> {
        self.topics.with(|topics| topics.get(id).cloned()).ok_or_else(ApiError::unknown_topic_id)
    }

    /// Ordered by name.
    pub fn topics(&self) -> Vec<Arc<Topic>> {
        self.snapshot().by_name.values().cloned().collect()
    }

    /// With the deleted ones.
    pub fn hosted_topics(&self) -> Vec<Arc<Topic>> {
        self.snapshot().all().cloned().collect()
    }

    pub fn deleted_topics(&self) -> Vec<Arc<Topic>> {
        self.snapshot().deleted.values().cloned().collect()
    }

    /// What belongs in the bucket: the live topics, and the deleted ones that can get there.
    pub fn topics_to_keep(&self) -> Vec<Arc<Topic>> {
        self.snapshot().all().filter(|topic| topic.is_kept()).cloned().collect()
    }

    /// The deleted topics that are not uploaded.
    pub fn deleted_on_disk(&self) -> Vec<Arc<Topic>> {
        self.snapshot().deleted.values().filter(|topic| !topic.is_kept()).cloned().collect()
    }

    pub(crate) fn replica(&self, (id, index): TopicIdPartition) -> Option<Arc<Replica>> {
        self.hosted_topic(id).ok()?.replica(index).ok().cloned()
    }

    /// The partitions, without those of purged topics.
    pub fn resolve(&self, partitions: Vec<TopicIdPartition>) -> Vec<(Arc<Topic>, i32)> {
        partitions.into_iter().filter_map(|(id, index)| Some((self.hosted_topic(id).ok()?, index))).collect()
    }

    pub fn counters(&self) -> &Counters {
        &self.shared.counters
    }

    /// What maintenance has yet to look at.
    pub fn changes(&self) -> &ChangeQueue {
        &self.shared.maintenance
    }

    /// What has changed since the last call, for restore points. It has every change that a client can have seen.
    pub fn take_point_changes(&self) -> Changes {
        let _raised = self.shared.raising.write();
        self.shared.points.take()
    }

    /// How many are waiting for a restore point.
    pub fn point_demands(&self) -> &Watched<usize> {
        &self.shared.point_demands
    }

    pub fn demand_point(&self) -> PointDemand {
        PointDemand::new(self.shared.clone())
    }

    /// For a start that has gone on without the bucket, which may be merely slow.
    pub fn probe_for_outage(&self) {
        self.shared.write_gate.probe_for_outage();
    }

    /// Whether this node is cut off, and has stopped serving partitions that it led.
    pub fn is_fenced(&self) -> bool {
        self.is_fenced.load(SeqCst)
    }

    /// For the watchdog, at each tick. Returns what it last said.
    pub(crate) fn set_fenced(&self, is_fenced: bool) -> bool {
        if self.shared.saw_fenced.swap(false, SeqCst) {
            self.topics.update(|_| ());
        }
        self.is_fenced.swap(is_fenced, SeqCst)
    }
}

fn config_of(settings: &Settings, dynamic: &Dynamic, name: &str, overrides: &Overrides) -> TopicConfig {
    let config = settings.topic(dynamic, overrides);
    if !is_internal(name) {
        return config;
    }
    // Where records wait for the bucket by default, so do offsets and schemas.
    let usual = Some(settings.topic(dynamic, &Overrides::new()).flush_policy).filter(|it| *it == FlushPolicy::Bucket);
    kept_on_disk(TopicConfig { flush_policy: usual.unwrap_or(config.flush_policy), ..config })
}

/// The outcomes of `work`, in order, of which only so much runs at once.
async fn in_parallel<T>(work: Vec<impl Future<Output = T>>) -> Vec<T> {
    futures::stream::iter(work).buffered(PARALLEL_PARTITIONS).collect().await
}

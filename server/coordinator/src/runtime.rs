//! Keeps a service's state in step with an internal topic.
//!
//! Each partition is a shard, and its leader is the coordinator. The runtime loads a shard when this node comes to lead
//! it, and closes its [`ShardLog`] when the node stops leading or a write fails: the state may be ahead of the log then,
//! so it is dropped and loaded again. A closed log takes no append, which fences whatever still holds the old state.

use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use tierlog_cluster::placement::Planner;
use tierlog_cluster::{Command, Metadata, NodeId};
use tierlog_controller::Controller;
use tierlog_hot::batch::{Accepted, BatchBuilder, Codec};
use tierlog_node::{ApiError, INTERNAL_REPLICAS, Pool, Watched, internal_topic_shape, random_id};
use tierlog_replication::{Acks, Produced, Replica, ReplicaManager, State, Topic, Topics};
use tierlog_tier::{DiskLock, TierError};
use tierlog_wire::ResponseError;
use tokio::time::{sleep, timeout};

const FIRST_RELOAD_PAUSE: Duration = Duration::from_millis(100);
const MAX_RELOAD_PAUSE: Duration = Duration::from_secs(5);
const LOAD_TIMEOUT: Duration = Duration::from_secs(15);

pub trait ShardedService: Send + Sync + Sized + 'static {
    const TOPIC: &'static str;
    /// What clients are told while a shard is being loaded.
    const LOADING: ResponseError;
    type Shard: Send + Sync;

    fn runtime(&self) -> &Runtime<Self>;

    /// Builds a shard from all that its log holds.
    fn load(&self, log: Arc<ShardLog>, state: State) -> impl Future<Output = Result<Self::Shard, ApiError>> + Send;

    /// The shard's timers. It is cancelled when the log is closed.
    fn run(&self, _shard: &Self::Shard) -> impl Future<Output = ()> + Send {
        std::future::pending()
    }

    /// The shard's log has been closed.
    fn unload(&self, _shard: &Self::Shard) {}
}

pub struct Runtime<S: ShardedService> {
    replicas: Arc<ReplicaManager>,
    controller: Arc<Controller>,
    shards: Vec<LatestLoad<S::Shard>>,
}

/// How the latest load of a shard has ended; `None` before it has.
type LatestLoad<Shard> = Watched<Option<Arc<Load<Shard>>>>;

struct Load<Shard> {
    log: Arc<ShardLog>,
    outcome: Result<Arc<Shard>, ApiError>,
}

/// One partition of an internal topic, for as long as one load of it counts.
pub struct ShardLog {
    replicas: Arc<ReplicaManager>,
    topic: &'static str,
    pub index: usize,
    /// The coordinator epoch, which is the partition's leader epoch.
    pub epoch: i32,
    is_closed: Watched<bool>,
    /// Held through an append, so that the next load sees all that this one has written.
    appending: DiskLock<()>,
}

/// `None` unless this node coordinates the shard.
fn coordinator_epoch(topics: &Topics, name: &str, index: usize) -> Option<i32> {
    match topics.by_name.get(name).map(|topic| topic.partition(index as i32)) {
        Some(Ok(replica)) => Some(replica.leader_epoch),
        // It is this node's affair, and loading it says what is wrong.
        Some(Err(error)) => (!error.is_not_leader()).then_some(-1),
        // A single node creates the topic only when it has something to write.
        None => (!topics.metadata.is_cluster()).then_some(0),
    }
}

/// Clients retry on this code, and give up on a storage error.
pub(crate) fn unavailable(error: impl Into<ApiError>) -> ApiError {
    ApiError { code: ResponseError::CoordinatorNotAvailable, ..error.into() }
}

fn not_coordinator(topic: &str, index: usize) -> ApiError {
    ApiError::new(ResponseError::NotCoordinator, format!("another node coordinates {topic}-{index}"))
}

impl<S: ShardedService> Runtime<S> {
    pub fn new(replicas: Arc<ReplicaManager>, controller: Arc<Controller>) -> Self {
        let shards = (0..internal_topic_shape(S::TOPIC).0).map(|_| Watched::new(None)).collect();
        Self { replicas, controller, shards }
    }

    /// On a single node it returns once every shard has been tried. In a cluster, a load waits for followers.
    pub async fn start(service: &Arc<S>) {
        let (runtime, node) = (service.runtime(), &service.runtime().replicas.node);
        (0..runtime.shards.len())
            .for_each(|index| node.spawn(Pool::Background, Self::keep_loaded(service.clone(), index)));
        for shard in &runtime.shards {
            shard.until(|load| load.is_some() || node.is_cluster()).await;
        }
    }

    async fn keep_loaded(service: Arc<S>, index: usize) {
        let (runtime, replicas) = (service.runtime(), &service.runtime().replicas);
        let backoff = ExponentialBuilder::new()
            .with_min_delay(FIRST_RELOAD_PAUSE)
            .with_max_delay(MAX_RELOAD_PAUSE)
            .without_max_times();
        let (mut pauses, mut failed_in) = (backoff.build(), None);
        loop {
            let Some(epoch) = runtime.epoch(index) else {
                runtime.shards[index].set(None);
                replicas.until(|topics| coordinator_epoch(topics, S::TOPIC, index).is_some()).await;
                continue;
            };
            let (is_closed, appending) = (Watched::default(), DiskLock::default());
            let log =
                Arc::new(ShardLog { replicas: replicas.clone(), topic: S::TOPIC, index, epoch, is_closed, appending });
            let serve = async {
                let outcome = async { service.load(log.clone(), log.read().await?).await }.await.map(Arc::new);
                runtime.shards[index].set(Some(Load { log: log.clone(), outcome: outcome.clone() }.into()));
                match outcome {
                    Ok(shard) => {
                        (pauses, failed_in) = (backoff.build(), None);
                        tokio::select! {
                            biased;
                            _ = log.is_closed.until(|is_closed| *is_closed) => {}
                            () = service.run(&shard) => {}
                        }
                    }
                    Err(error) if is_passing(&error) || failed_in.replace(epoch) == Some(epoch) => {}
                    Err(error) => {
                        tracing::error!(partition = index, %error, "cannot load {}; will try again", S::TOPIC)
                    }
                }
                sleep(pauses.next().unwrap_or(MAX_RELOAD_PAUSE)).await;
            };
            tokio::select! {
                biased;
                _ = replicas.until(|topics| coordinator_epoch(topics, S::TOPIC, index) != Some(epoch)) => {}
                () = serve => {}
            }
            log.is_closed.set(true);
            drop(log.appending.lock());
            // A failure stays on show until the next attempt has ended.
            let unloaded = runtime.shards[index].update(|load| load.take_if(|load| load.outcome.is_ok()));
            unloaded.iter().flat_map(|load| &load.outcome).for_each(|shard| service.unload(shard));
        }
    }

    /// The leader epoch in which this node coordinates the shard, if it does.
    pub fn epoch(&self, index: usize) -> Option<i32> {
        coordinator_epoch(&self.replicas.snapshot(), S::TOPIC, index)
    }

    /// The shards that this node coordinates.
    pub fn own_shards(&self) -> Vec<usize> {
        (0..self.shards.len()).filter(|&index| self.epoch(index).is_some()).collect()
    }

    /// `None` while it is being loaded.
    fn find(&self, index: usize) -> Option<Result<Arc<S::Shard>, ApiError>> {
        let Some((epoch, shard)) = self.epoch(index).zip(self.shards.get(index)) else {
            return Some(Err(not_coordinator(S::TOPIC, index)));
        };
        let load =
            shard.get().filter(|load| load.log.epoch == epoch && (load.outcome.is_err() || !load.log.is_closed()))?;
        Some(load.outcome.clone().map_err(unavailable))
    }

    pub fn shard(&self, index: usize) -> Result<Arc<S::Shard>, ApiError> {
        self.find(index)
            .unwrap_or_else(|| Err(ApiError::new(S::LOADING, format!("{}-{index} is being loaded", S::TOPIC))))
    }

    /// The same, for a caller that can wait for a load.
    pub async fn loaded_shard(&self, index: usize) -> Result<Arc<S::Shard>, ApiError> {
        timeout(LOAD_TIMEOUT, self.shards[index].until(|_| self.find(index).is_some())).await.ok();
        self.shard(index)
    }

    /// A coordinator that has been replaced unawares does not know what its successor has done. A write would tell it so,
    /// and before a final answer without one it asks the controller whether `epoch` still holds.
    pub async fn confirm_epoch(&self, index: usize, epoch: Option<i32>) -> Result<(), ApiError> {
        self.controller.confirm().await.map_err(unavailable)?;
        (self.epoch(index) == epoch).then_some(()).ok_or_else(|| not_coordinator(S::TOPIC, index))
    }

    /// The node that coordinates the shard.
    pub async fn coordinator_of(&self, index: usize) -> Result<NodeId, ApiError> {
        let own = self.replicas.node.id();
        if self.epoch(index).is_some() {
            return Ok(own);
        }
        let topic = self.ensure_topic().await.map_err(unavailable)?;
        let leader = topic.leader(index as i32).filter(|&leader| leader != own || self.epoch(index).is_some());
        leader.ok_or_else(|| unavailable(ApiError::not_leader(format!("{}-{index} has no leader", S::TOPIC))))
    }

    pub async fn ensure_topic(&self) -> Result<Arc<Topic>, ApiError> {
        if let Ok(topic) = self.replicas.topic(S::TOPIC) {
            return Ok(topic);
        }
        let replicas = self.replicas.clone();
        let creation = self.controller.change_async(move |metadata| plan_topic(replicas.clone(), metadata, S::TOPIC));
        creation.await.and_then(|()| self.replicas.topic(S::TOPIC))
    }
}

async fn plan_topic(
    manager: Arc<ReplicaManager>,
    metadata: Arc<Metadata>,
    name: &'static str,
) -> Result<(Option<Command>, ()), ApiError> {
    if metadata.topics.contains_key(name) {
        return Ok((None, ()));
    }
    let (id, (partitions, config)) = (random_id(), internal_topic_shape(name));
    manager.prepare_replicas(&[(name, name, id, 0..partitions)]).await.remove(0)?;
    let replicas = Planner::new(&metadata).place(partitions, INTERNAL_REPLICAS);
    Ok((Some(Command::CreateTopic { name: name.into(), id, partitions, config, replicas, wanted_replicas: 0 }), ()))
}

/// Whether it is only what a failover brings.
fn is_passing(error: &ApiError) -> bool {
    use ResponseError::{NotCoordinator, NotEnoughReplicas, NotEnoughReplicasAfterAppend};
    error.is_not_leader() || matches!(error.code, NotCoordinator | NotEnoughReplicas | NotEnoughReplicasAfterAppend)
}

impl ShardLog {
    pub fn is_closed(&self) -> bool {
        self.is_closed.get()
    }

    /// Has the shard loaded again, since its state may be ahead of the log after `error`.
    pub fn fail(&self, error: &ApiError) {
        if !self.is_closed.update(|is_closed| std::mem::replace(is_closed, true)) && !is_passing(error) {
            tracing::warn!(partition = self.index, %error, "cannot write to {}; loading it again", self.topic);
        }
    }

    /// The topic and its partition, unless this log is closed or another node leads.
    pub fn replica(&self) -> Result<(Arc<Topic>, Arc<Replica>), ApiError> {
        let topic = self.replicas.topic(self.topic)?;
        match topic.partition(self.index as i32).cloned() {
            Ok(replica) if replica.leader_epoch == self.epoch && !self.is_closed() => Ok((topic, replica)),
            Err(error) if !error.is_not_leader() => Err(error),
            _ => Err(not_coordinator(self.topic, self.index)),
        }
    }

    /// All that has been appended; nothing if the topic does not exist yet.
    pub async fn read(&self) -> Result<State, ApiError> {
        if self.replicas.topic(self.topic).is_err() {
            Ok(State::default())
        } else {
            self.replica()?.1.load_state().await
        }
    }

    /// Takes the partition out of service, since the record at `offset` cannot be understood.
    pub fn fail_as_unreadable(&self, offset: i64) -> ApiError {
        let reason = format!("{}-{} is damaged at offset {offset}, or is from a newer tierlog", self.topic, self.index);
        self.replica().into_iter().for_each(|(_, replica)| replica.fail(TierError::Refused(reason.clone())));
        ApiError::new(ResponseError::CorruptMessage, reason)
    }

    /// Appends one batch, which is all or nothing, perhaps in the transaction of a producer id and epoch.
    pub fn append(
        &self,
        records: &[(Vec<u8>, Option<Vec<u8>>)],
        transaction: Option<(i64, i16)>,
    ) -> Result<Produced, ApiError> {
        let (mut builder, now_ms) = (BatchBuilder::new(Codec::None), self.replicas.node.now_ms());
        if let Some((producer_id, epoch)) = transaction {
            builder.set_producer(producer_id, epoch, -1);
            builder.set_transactional();
        }
        records.iter().for_each(|(key, value)| builder.push(now_ms, Some(key), value.as_deref(), &[]));
        self.append_batch(&builder.accept())
    }

    pub fn append_batch(&self, batch: &Accepted) -> Result<Produced, ApiError> {
        let _appending = self.appending.lock();
        self.replica().and_then(|(topic, replica)| replica.append(&topic.config, batch, Acks::All))
    }
}

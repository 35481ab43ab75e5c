//! Runs the group coordinators, one for each partition of the offsets topic.
//!
//! An `ApiError` from here means that the coordinator could not be asked, or its answer not be made durable. What the
//! coordinator itself refuses is part of that answer.

mod shard;

use std::sync::Arc;

use shard::{GroupShard, reloading};
use tierlog_controller::Controller;
use tierlog_hot::batch::Marker;
use tierlog_node::{ApiError, OFFSETS_TOPIC, SHARDS};
use tierlog_replication::{Produced, Replica, ReplicaManager, State, Topic, VerificationGuard};
use tierlog_wire::ResponseError;
use tierlog_wire::messages::list_groups_response::ListedGroup;

use crate::group::{Commit, Committed, Committer, Coordinator, OffsetKey, Reply, Step, Ticket, partition_of_group};
use crate::runtime::{Runtime, ShardLog, ShardedService, unavailable};

/// An offset's record, without its text.
const RECORD_BYTES: usize = 64;

/// For each offset of a commit.
pub(crate) type Outcomes = Vec<Result<(), ResponseError>>;

pub struct Groups {
    replicas: Arc<ReplicaManager>,
    runtime: Runtime<Self>,
}

impl ShardedService for Groups {
    const TOPIC: &'static str = OFFSETS_TOPIC;
    /// Java's classic consumer gives up on a heartbeat that is told "load in progress".
    const LOADING: ResponseError = ResponseError::CoordinatorNotAvailable;
    type Shard = GroupShard;

    fn runtime(&self) -> &Runtime<Self> {
        &self.runtime
    }

    async fn load(&self, log: Arc<ShardLog>, state: State) -> Result<GroupShard, ApiError> {
        GroupShard::load(self.replicas.clone(), log, state).await
    }

    async fn run(&self, shard: &GroupShard) {
        shard.run_timers().await;
    }
}

impl Groups {
    pub fn new(replicas: Arc<ReplicaManager>, controller: Arc<Controller>) -> Arc<Self> {
        Arc::new(Self { runtime: Runtime::new(replicas.clone(), controller), replicas })
    }

    /// The partition of the offsets topic that holds the group.
    pub fn shard_of(&self, group: &str) -> usize {
        partition_of_group(group, SHARDS)
    }

    /// Puts a request that cannot create a group to the group's coordinator.
    pub async fn with_group<T>(
        &self,
        group: &str,
        work: impl FnOnce(&mut Coordinator, &mut Step) -> T,
    ) -> Result<T, ApiError> {
        self.with_shard(self.shard_of(group), work).await
    }

    /// Puts a request that may create the group to its coordinator.
    pub async fn with_new_group<T>(
        &self,
        group: &str,
        work: impl FnOnce(&mut Coordinator, &mut Step) -> T,
    ) -> Result<T, ApiError> {
        self.ensure_topic().await?;
        self.with_group(group, work).await
    }

    /// Puts a JoinGroup or a SyncGroup to the coordinator, and waits for its reply. It may be cancelled.
    pub async fn park_in_group(
        &self,
        group: &str,
        work: impl FnOnce(&mut Coordinator, &mut Step, Ticket),
    ) -> Result<Reply, ApiError> {
        self.ensure_topic().await?;
        let (receiver, _) = self.runtime.shard(self.shard_of(group))?.step(None, |live, step| {
            let (ticket, receiver) = live.park();
            work(&mut live.coordinator, step, ticket);
            receiver
        })?;
        let (reply, pending) = receiver.await.map_err(|_| reloading())?;
        pending.durable().await.map(|()| reply)
    }

    /// The classic heartbeat, which never waits for the disk.
    pub fn heartbeat(&self, group: &str, who: Committer<'_>) -> Result<(), ResponseError> {
        let shard = self.runtime.shard(self.shard_of(group));
        let outcome =
            shard.and_then(|shard| shard.step(None, |live, step| live.coordinator.heartbeat(step, group, who)));
        outcome.map_err(|error| error.code)?.0
    }

    /// Those that this node coordinates, ordered by name.
    pub async fn list(&self) -> Result<Vec<ListedGroup>, ApiError> {
        let mut groups = Vec::new();
        for shard in self.runtime.own_shards() {
            self.with_shard(shard, |coordinator, _| groups.extend(coordinator.list())).await?;
        }
        groups.sort_by(|one, other| one.group_id.cmp(&other.group_id));
        Ok(groups)
    }

    async fn with_shard<T>(
        &self,
        shard: usize,
        work: impl FnOnce(&mut Coordinator, &mut Step) -> T,
    ) -> Result<T, ApiError> {
        let (outcome, pending) =
            self.runtime.shard(shard)?.step(None, |live, step| work(&mut live.coordinator, step))?;
        pending.durable().await.map(|()| outcome)
    }

    pub(crate) async fn ensure_topic(&self) -> Result<Arc<Topic>, ApiError> {
        self.runtime.ensure_topic().await.map_err(unavailable)
    }

    /// The partition that a commit of the group goes to.
    pub(crate) async fn replica_of(&self, group: &str) -> Result<(Arc<Topic>, Arc<Replica>), ApiError> {
        self.ensure_topic().await?;
        let replica = self.runtime.shard(self.shard_of(group))?.log.replica();
        replica.map_err(|error| if error.code == ResponseError::NotCoordinator { error } else { unavailable(error) })
    }

    pub async fn commit(&self, commit: Commit<'_>) -> Result<Outcomes, ApiError> {
        self.commit_verified(commit, None).await
    }

    /// `guard` is let go once the records are in the log.
    pub(crate) async fn commit_verified(
        &self,
        commit: Commit<'_>,
        guard: Option<VerificationGuard>,
    ) -> Result<Outcomes, ApiError> {
        let (_, replica) = self.replica_of(commit.group).await?;
        // Refused here, because a failed append would cost every group of the shard a reload.
        replica.check_min_isr(ResponseError::CoordinatorNotAvailable)?;
        let texts = commit.offsets.iter().map(|(topic, _, committed)| topic.len() + committed.metadata.len());
        let bytes: usize = texts.map(|text| RECORD_BYTES + commit.group.len() + text).sum();
        replica.data_dir().admit_offsets(bytes, self.replicas.node.config().disk_reserve_bytes).map_err(unavailable)?;
        if let Some((producer_id, epoch)) = commit.transaction
            && replica.producer(producer_id).is_some_and(|known| epoch < known.epoch)
        {
            return Err(ApiError::new(ResponseError::InvalidProducerEpoch, "a later epoch has fenced the producer"));
        }
        let shard = self.runtime.shard(replica.index as usize)?;
        let step = move || shard.step(commit.transaction, |live, step| live.coordinator.commit(step, commit));
        let (outcomes, pending) = match guard {
            // It vouches for one leader epoch.
            Some(guard) if !guard.is_for(&replica) => return Err(reloading()),
            Some(guard) => guard.write(step).map_err(unavailable)??,
            None => step()?,
        };
        pending.durable().await.map(|()| outcomes)
    }

    /// Commits for a group that has no members, and fails if any offset is refused. Each has its topic and partition.
    pub async fn commit_offsets(&self, group: &str, offsets: Vec<(String, i32, Committed)>) -> Result<(), ApiError> {
        let outcome: Result<(), _> =
            self.commit(Commit::new(group, Committer::NOBODY, offsets)).await?.into_iter().collect();
        outcome
            .map_err(|code| ApiError::new(code, format!("cannot commit offsets for the group {group:.255?}: {code}")))
    }

    /// Ordered by topic and partition.
    pub async fn committed_offsets(&self, group: &str) -> Result<Vec<(OffsetKey, Committed)>, ApiError> {
        self.with_group(group, |coordinator, _| {
            coordinator.committed_of(group).map(|(key, committed)| (key.clone(), committed.clone())).collect()
        })
        .await
    }

    pub(crate) fn end_transaction(&self, replica: &Replica, marker: Marker) -> Result<Arc<Produced>, ApiError> {
        let shard = self.runtime.shard(replica.index as usize)?;
        if shard.log.epoch == replica.leader_epoch { shard.end_transaction(marker) } else { Err(reloading()) }
    }

    /// Removes what groups have committed for topics that have been deleted. It cannot fail: a shard that is not
    /// loaded does the same when it is.
    pub async fn forget_deleted_topics(&self) {
        for shard in self.runtime.own_shards() {
            // Every step begins by catching up with the topics.
            if let Err(error) = self.with_shard(shard, |_, _| ()).await {
                tracing::warn!(%error, "cannot yet remove a deleted topic's committed offsets");
            }
        }
    }

    /// After a restore, moves the offsets that lie beyond a partition's end back to it.
    pub async fn clamp_offsets(&self) -> Result<(), ApiError> {
        let end_of = |name: &str, index| Some(self.replicas.topic(name).ok()?.partition(index).ok()?.high_watermark());
        for shard in self.runtime.own_shards() {
            self.with_shard(shard, |coordinator, step| coordinator.clamp(step, end_of)).await?;
        }
        Ok(())
    }

    /// Every committed offset of the shards that are loaded, in order.
    pub fn all_offsets(&self) -> Vec<(OffsetKey, i64)> {
        let mut offsets = Vec::new();
        for shard in (0..SHARDS).filter_map(|index| self.runtime.shard(index).ok()) {
            shard.read(|coordinator| offsets.extend(coordinator.committed().map(|(key, it)| (key.clone(), it.offset))));
        }
        offsets.sort();
        offsets
    }
}

//! Followers that cannot carry on as they are: one whose log has diverged, is behind the bucket or is damaged.

use std::sync::Arc;
use std::time::Duration;

use tierlog_cluster::NodeId;
use tierlog_hot::{LogConfig, format};
use tierlog_node::{ApiError, NodeContext, PeerError, Pool};
use tierlog_tier::{Base, TierError, TieredLog};
use tierlog_wire::ResponseError;
use tokio::sync::Semaphore;
use tokio::time::sleep;

use crate::directories::Replacement;
use crate::fold::State;
use crate::manager::ReplicaManager;
use crate::protocol::FetchBase;
use crate::replica::{CHECKPOINT_FILE, Replica};
use crate::topic::{Topic, log_config};

const BASE_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const CONCURRENT_REPAIRS: usize = 8;

pub(crate) struct Repairs {
    node: Arc<NodeContext>,
    replicas: Arc<ReplicaManager>,
    permits: Semaphore,
}

pub(crate) enum Repair {
    /// Cuts the log at this offset, or resets it if that reaches below what it may cut.
    Truncate(i64),
    /// Begins again where the leader's uploads end.
    Reset,
}

impl Repairs {
    pub fn new(replicas: Arc<ReplicaManager>) -> Arc<Self> {
        let this =
            Arc::new(Self { node: replicas.node.clone(), replicas, permits: Semaphore::new(CONCURRENT_REPAIRS) });
        this.node.serve(&this, Self::lend_base);
        this
    }

    /// Its records may go only once no election can count on them.
    pub fn rebuild_if_damaged(self: &Arc<Self>, leader: NodeId, follower: &Arc<Replica>) {
        let is_dispensable =
            |topic: Arc<Topic>| topic.meta.partition(follower.index).is_some_and(|it| !it.is_candidate(self.node.id()));
        if follower.is_damaged() && self.replicas.hosted_topic(follower.id.0).is_ok_and(is_dispensable) {
            self.start(leader, follower, Repair::Reset);
        }
    }

    pub fn start(self: &Arc<Self>, leader: NodeId, follower: &Arc<Replica>, repair: Repair) {
        if !follower.set_in_repair(true) {
            return;
        }
        let (this, follower) = (self.clone(), follower.clone());
        self.node.spawn(Pool::Network, async move {
            if let Err(error) = this.repair(leader, &follower, repair).await {
                if !error.may_have_moved() {
                    follower.log_error("cannot bring a replica in line with its leader", &error);
                }
                sleep(RETRY_PAUSE).await;
                follower.set_in_repair(false);
            }
        });
    }

    async fn repair(&self, leader: NodeId, follower: &Arc<Replica>, repair: Repair) -> Result<(), PeerError> {
        let _permit = self.permits.acquire().await;
        let topic = self.replicas.hosted_topic(follower.id.0).map_err(ApiError::not_leader)?;
        let (log, config) = (follower.log(), log_config(&topic.config));
        let floor = log.upload_offset().max(log.start_offset()).max(log.hot().start_offset());
        match repair {
            Repair::Truncate(end) if end >= floor => {
                Ok(self.truncate(follower, end, config).await.map_err(ApiError::from)?)
            }
            _ => self.reset(leader, follower, config).await,
        }
    }

    async fn truncate(&self, follower: &Arc<Replica>, end: i64, config: LogConfig) -> Result<(), TierError> {
        let (from, plan) = (follower.end_offset(), follower.log().plan_truncation(end, config).await?);
        let _checkpoint = follower.checkpoint.lock.lock().await;
        let truncate = move |node: &NodeContext, old: &Replica| {
            old.log().close();
            old.forget_checkpoint_beyond(end)?;
            old.data_dir().release_partition(&old.path())?;
            plan.run(&old.path())?;
            let (topic, partition) = (old.topic_name(), old.index);
            tracing::info!(topic, partition, from, to = end, "cut records that the leader does not have");
            let log = TieredLog::open(node.tier.clone(), &old.path(), old.log().folder().clone(), None, &config)?;
            Ok(old.successor(topic, old.leader_epoch, log))
        };
        self.replicas.replace(follower.clone(), truncate).await;
        Ok(())
    }

    async fn reset(&self, leader: NodeId, follower: &Arc<Replica>, config: LogConfig) -> Result<(), PeerError> {
        let call =
            FetchBase { partition: follower.id, leader_epoch: follower.leader_epoch, verifies: follower.is_damaged() };
        let (base, checkpoint) = self.node.ask(leader, &call, BASE_TIMEOUT).await.inspect_err(|error| {
            if call.verifies
                && matches!(error, PeerError::Refused(error) if error.code == ResponseError::CorruptMessage)
            {
                follower.give_up_rebuilding();
            }
        })?;
        let _checkpoint = follower.checkpoint.lock.lock().await;
        let reset = move |node: &NodeContext, old: &Replica| {
            old.log().close();
            let (topic, partition, offset) = (old.topic_name(), old.index, base.offset);
            let replacement = Replacement::new(old.data_dir(), old.id);
            let built = replacement.create().and_then(|path| {
                checkpoint
                    .iter()
                    .try_for_each(|it| format::store(&*node.tier.disk, &path.join(CHECKPOINT_FILE), it))?;
                base.create(&node.tier, &path)
            });
            built.inspect_err(|_| replacement.abandon(node))?;
            replacement.install(node, topic)?;
            tracing::info!(topic, partition, offset, "a replica begins where the leader's uploads end");
            Ok(old.replacement(TieredLog::open(
                node.tier.clone(),
                &old.path(),
                old.log().folder().clone(),
                None,
                &config,
            )?))
        };
        self.replicas.replace(follower.clone(), reset).await;
        Ok(())
    }

    async fn lend_base(self: Arc<Self>, call: FetchBase) -> Result<(Base, Option<State>), ApiError> {
        let topic = self.replicas.hosted_topic(call.partition.0).map_err(ApiError::not_leader)?;
        let replica = topic.leading(call.partition.1)?;
        replica.check_leader_epoch(call.leader_epoch).map_err(ApiError::not_leader)?;
        if call.verifies {
            replica.verify().await?;
        }
        let base = replica.log().base().await?;
        let checkpoint = match topic.is_internal() {
            true => Some(replica.lend_checkpoint(base.offset).await?),
            false => None,
        };
        Ok((base, checkpoint))
    }
}

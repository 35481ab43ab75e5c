//! Putting everything into the bucket on request.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use serde::{Deserialize, Serialize};
use tierlog_cluster::TopicIdPartition;
use tierlog_controller::Ownership;
use tierlog_coordinator::Transactions;
use tierlog_node::{ApiError, NodeContext, PeerCall, Pool};
use tierlog_replication::{Replica, ReplicaManager, Topic};
use tierlog_tier::TierError;
use tierlog_wire::ResponseError;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use crate::leaders::ask_leaders;
use crate::points::Haste;
use crate::successors;
use crate::uploads::{Uploads, evict};

/// Partitions that one flush works on at once; uploads have their own, lower limit.
const PARALLEL_FLUSHES: usize = 16;

/// A flush rides out this many failed requests per partition before it reports one.
const FLUSH_RETRIES: usize = 1;

/// How long a whole flush waits for open transactions, since uploads stop at the last stable offset.
const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(3);

/// Longer than a silent follower stays in the ISR.
const COPY_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Flusher {
    node: Arc<NodeContext>,
    replicas: Arc<ReplicaManager>,
    pub(crate) ownership: Arc<Ownership>,
    uploads: Arc<Uploads>,
    transactions: Arc<Transactions>,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Flushed {
    pub partitions: usize,
    pub uploaded_bytes: u64,
}

#[derive(Serialize, Deserialize)]
struct Flush(Vec<TopicIdPartition>, Goal);

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum Goal {
    /// What an open transaction keeps out of the manifest may be in a restore point instead.
    Restorable,
    /// All is in the manifests, where compaction and export work.
    Listed,
}

impl PeerCall for Flush {
    const NAME: &'static str = "flush";
    type Reply = Flushed;
}

impl Flusher {
    pub(crate) fn new(uploads: Arc<Uploads>, transactions: Arc<Transactions>) -> Arc<Self> {
        let (replicas, ownership) = (uploads.replicas.clone(), uploads.ownership.clone());
        let this = Arc::new(Self { node: replicas.node.clone(), replicas, ownership, uploads, transactions });
        successors::serve(&this.replicas);
        this.node.serve(&this, |this, Flush(partitions, goal)| this.flush_served(partitions, goal));
        this
    }

    /// Puts the metadata, and all that has been written to the tiered ones of `topics`, into the bucket.
    /// It carries on if the caller goes away, and uploads what it can before it reports a failure.
    pub async fn flush(self: &Arc<Self>, topics: Vec<Arc<Topic>>) -> Result<Flushed, ApiError> {
        self.flush_to(topics, Goal::Restorable).await
    }

    /// The same, but it fails unless all of it is in segments.
    pub(crate) async fn flush_segments(self: &Arc<Self>, topic: Arc<Topic>) -> Result<Flushed, ApiError> {
        self.flush_to(vec![topic], Goal::Listed).await
    }

    async fn flush_to(self: &Arc<Self>, mut topics: Vec<Arc<Topic>>, goal: Goal) -> Result<Flushed, ApiError> {
        self.node.check_writable()?;
        topics.retain(|topic| topic.config.remote_storage);
        let this = self.clone();
        let flush = async move {
            this.ownership.publish().await?;
            let parts = ask_leaders(&this.replicas, &topics, |partitions| Flush(partitions, goal)).await?;
            let (partitions, bytes) = (parts.iter().map(|it| it.partitions), parts.iter().map(|it| it.uploaded_bytes));
            Ok(Flushed { partitions: partitions.sum(), uploaded_bytes: bytes.sum() })
        };
        self.node.detached(Pool::Background, flush).await
    }

    /// Uploads what this node leads, and fails unless somebody answers for the rest of its disk.
    pub async fn flush_before_stop(self: &Arc<Self>) -> Result<Flushed, ApiError> {
        if self.node.store.is_sole_voter() {
            self.ownership.publish().await?;
        }
        self.uploads.points.note_stop();
        let mut own = Vec::new();
        for topic in self.replicas.topics_to_keep().iter().filter(|topic| topic.config.remote_storage) {
            // An unusable replica may hold the only copy, so it has to fail the flush.
            let stranded = topic.unknown_partitions().filter(|index| topic.broken.iter().any(|it| it.0 == *index));
            own.extend(topic.leaders().map(|replica| replica.id).chain(stranded.map(|index| (topic.id, index))));
        }
        let flushed = self.clone().flush_own(own, Goal::Restorable).await?;
        successors::confirm(&self.replicas).await.map(|()| flushed)
    }

    /// A fenced leader cannot vouch for a partition, since a successor may hold later records.
    async fn flush_served(self: Arc<Self>, partitions: Vec<TopicIdPartition>, goal: Goal) -> Result<Flushed, ApiError> {
        let flushed = self.clone().flush_own(partitions.clone(), goal).await?;
        self.replicas.resolve(partitions).iter().try_for_each(|(topic, index)| topic.partition(*index).map(drop))?;
        Ok(flushed)
    }

    async fn flush_own(self: Arc<Self>, partitions: Vec<TopicIdPartition>, goal: Goal) -> Result<Flushed, ApiError> {
        let (node, partitions) = (self.node.clone(), self.replicas.resolve(partitions));
        let flush = async move {
            self.ownership.publish_up_to(partitions.iter().map(|(topic, _)| topic.version).max().unwrap_or(0)).await?;
            // Rolled first, so that no transaction which begins after the deadline can be in the way.
            let rolled = Vec::from_iter(partitions.iter().map(|(topic, index)| (topic, roll(topic, *index))));
            let (deadline, mut flushes) = (Instant::now() + TRANSACTION_TIMEOUT, Vec::new());
            for (topic, rolled) in rolled {
                flushes.push(self.flush_partition(topic, rolled, (goal, deadline)));
            }
            let outcomes: Vec<_> = futures::stream::iter(flushes).buffer_unordered(PARALLEL_FLUSHES).collect().await;
            Ok(Flushed {
                partitions: outcomes.len(),
                uploaded_bytes: outcomes.into_iter().sum::<Result<u64, ApiError>>()?,
            })
        };
        node.detached(Pool::Background, flush).await
    }

    async fn flush_partition(
        &self,
        topic: &Topic,
        rolled: Result<(&Arc<Replica>, i64), ApiError>,
        (goal, deadline): (Goal, Instant),
    ) -> Result<u64, ApiError> {
        let (partition, target) = rolled?;
        partition.seal_closed().await?;
        let late =
            |_| ApiError::new(ResponseError::RequestTimedOut, "the followers have not copied the latest records");
        if let Err(error) = timeout(COPY_TIMEOUT, partition.committed_to(target)).await.map_err(late).flatten() {
            while self.uploads.upload_next(topic, partition, Haste::Now).await?.is_some() {}
            self.uploads.upload_stable_part(partition).await?;
            return Err(ApiError { message: format!("in {}-{}, {error}", topic.name, partition.index), ..error });
        }
        let (bytes, mut retries) = (partition.log().upload_backlog_bytes(), 0..FLUSH_RETRIES);
        let progress = Arc::new(Notify::new());
        partition.park(&progress);
        while partition.log().upload_offset() < target {
            let is_held = partition.decided_offset() < target;
            match self.uploads.upload_next(topic, partition, Haste::Now).await {
                Err(TierError::Unavailable(_)) if retries.next().is_some() => {}
                Err(error) => return Err(error.into()),
                Ok(Some(_)) => {}
                Ok(None) if is_held => {
                    let has_waited = tokio::time::timeout_at(deadline, progress.notified()).await.is_err();
                    if (has_waited || Instant::now() >= deadline) && partition.decided_offset() < target {
                        self.uploads.upload_stable_part(partition).await?;
                        if goal == Goal::Restorable && self.uploads.points.cover(partition, target).await? {
                            break;
                        }
                        return Err(self.transaction_in_the_way(topic, partition));
                    }
                }
                // The rest was evicted before a crash, and only the bucket's manifest knows of it.
                Ok(None) => drop(partition.log().claim().await?),
            }
        }
        match partition.log().commit_start().await {
            Err(TierError::Unavailable(_)) if retries.next().is_some() => partition.log().commit_start().await?,
            outcome => outcome?,
        }
        partition.note_change();
        evict(topic, partition).await?;
        Ok(bytes)
    }

    fn transaction_in_the_way(&self, topic: &Topic, partition: &Replica) -> ApiError {
        let oldest = partition.open_transactions().into_iter().next();
        let culprit = match oldest.map(|open| (open.id, self.transactions.transactional_id_of(open.id))) {
            Some((_, Some(id))) => format!("the open transaction of the transactional id {id:.200?}"),
            Some((producer_id, None)) => format!("the open transaction of the producer id {producer_id}"),
            None => "a transaction that is just ending".to_owned(),
        };
        let (name, index, offset) = (&topic.name, partition.index, partition.log().upload_offset());
        let message = format!(
            "{culprit} keeps {name}-{index} out of the bucket's segments from offset {offset} on; try again when it has \
             committed, aborted or timed out"
        );
        ApiError::new(ResponseError::ConcurrentTransactions, message)
    }
}

/// The replica, and where its closed segments now end.
fn roll(topic: &Topic, index: i32) -> Result<(&Arc<Replica>, i64), ApiError> {
    let replica = topic.leading(index)?;
    Ok((replica, replica.roll()?))
}

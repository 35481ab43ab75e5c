//! What this node asks of the controller for the partitions that it holds: ISR changes, and replicas that have failed.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tierlog_cluster::{Command, IsrChange, TopicIdPartition};
use tierlog_node::{ApiError, NodeContext, amortized_pause};
use tokio::time::{Instant, sleep, timeout};

use crate::changes::Changes;
use crate::manager::ReplicaManager;
use crate::topic::Topics;

const TICK: Duration = Duration::from_millis(200);
/// This often it looks at every partition, in case a change went unnoted.
const SWEEP_PAUSE: Duration = Duration::from_secs(30);

pub(crate) struct IsrUpdater {
    node: Arc<NodeContext>,
    replicas: Arc<ReplicaManager>,
    /// The partitions for which time alone can bring a request.
    unsettled: BTreeSet<TopicIdPartition>,
}

#[derive(Default)]
struct Requests {
    changes: Vec<IsrChange>,
    offline: Vec<TopicIdPartition>,
    damaged: Vec<TopicIdPartition>,
}

impl IsrUpdater {
    pub fn new(replicas: Arc<ReplicaManager>) -> Self {
        Self { node: replicas.node.clone(), replicas, unsettled: BTreeSet::new() }
    }

    pub async fn run(mut self) {
        let (shared, mut next_sweep) = (self.replicas.shared.clone(), Instant::now());
        loop {
            let Changes { topics: mut changed, partitions: mut due } = shared.isr.take();
            let (topics, mut requests) = (self.replicas.snapshot(), Requests::default());
            if Instant::now() >= next_sweep {
                next_sweep = Instant::now() + SWEEP_PAUSE;
                changed.extend(topics.all().map(|topic| topic.id));
            }
            due.extend(
                changed
                    .into_iter()
                    .filter_map(|id| topics.get(id))
                    .flat_map(|it| it.meta.partitions_by_id())
                    .map(|(id, _)| id),
            );
            due.append(&mut self.unsettled);
            let pause = amortized_pause(due.len()).min(TICK);
            due.retain(|&id| self.visit(&topics, id, &mut requests) == Some(true));
            self.unsettled = due;
            let has_failed = self.send(requests).await.is_err();
            sleep(if has_failed { TICK } else { pause }).await;
            // Appends do not wake it.
            timeout(TICK - pause, shared.isr.woken()).await.ok();
        }
    }

    /// Returns whether the partition needs another visit, even if nothing happens to it.
    fn visit(&self, topics: &Topics, id: TopicIdPartition, requests: &mut Requests) -> Option<bool> {
        let (topic, own) = (topics.get(id.0)?, self.node.id());
        let placed = topic.meta.partition(id.1).filter(|it| it.replicas.contains(&own))?;
        let Some(replica) = topic.replica(id.1).ok().filter(|replica| !replica.is_offline()) else {
            // A single node says so itself, and nobody else could lead.
            let is_news = topics.metadata.is_cluster() && !placed.offline.contains(&own);
            return is_news.then(|| requests.offline.push(id)).map(|()| true);
        };
        if replica.is_damaged() && placed.is_candidate(own) && placed.isr.iter().any(|&other| other != own) {
            tracing::warn!(topic = topic.name, partition = id.1, "this replica is damaged; rebuilding it from another");
            requests.damaged.push(id);
            return Some(true);
        }
        let (max_lag_ms, now_ms) = (self.node.config().cluster.max_lag_ms, self.node.uptime_ms());
        let (change, awaits_sync, is_settled) = replica.lead(|it| {
            it.needs_tending()
                .then(|| (it.propose(id, &topics.metadata, max_lag_ms, now_ms), it.awaits_own_sync(), it.is_settled()))
        })??;
        if awaits_sync {
            replica.request_sync();
        }
        if let Some(IsrChange { isr: to, .. }) = change.as_ref().filter(|it| it.isr.len() < placed.isr.len()) {
            tracing::warn!(topic = topic.name, partition = id.1, from = ?placed.isr, ?to, "a follower has fallen behind");
        }
        requests.changes.extend(change);
        Some(!is_settled)
    }

    async fn send(&self, Requests { changes, offline, damaged }: Requests) -> Result<(), ApiError> {
        let (node, incarnation) = (self.node.id(), self.node.incarnation);
        let commands = [
            (!offline.is_empty()).then_some(Command::Offline { node, incarnation, places: offline }),
            (!damaged.is_empty()).then_some(Command::Damaged { node, incarnation, places: damaged }),
            (!changes.is_empty()).then_some(Command::AlterIsr(changes)),
        ];
        match Vec::from_iter(commands.into_iter().flatten()) {
            commands if commands.is_empty() => Ok(()),
            commands => self.replicas.controller.commit(Command::Batch(commands)).await.map(drop),
        }
    }
}

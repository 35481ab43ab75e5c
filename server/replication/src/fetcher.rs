//! A follower's side of replication: for each leader node and data directory, one task that copies records, and one that
//! does the slower things which the leader asks for and reports them. So a disk that stalls holds up no other's replicas.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use parking_lot::Mutex;
use tierlog_cluster::{NodeId, TopicIdPartition};
use tierlog_hot::Copied;
use tierlog_node::{ApiError, NodeContext, PeerError, Pool, amortized_pause, is_internal};
use tierlog_tier::{TierError, blocking};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use crate::manager::ReplicaManager;
use crate::protocol::{
    FetchPosition, MAX_RESPONSE_BYTES, MAX_WAIT, PartitionResponse, PositionReport, Progress, Refreshes, ReplicaFetch,
    mark_of,
};
use crate::repair::{Repair, Repairs};
use crate::replica::Replica;
use crate::topic::{Topic, Topics};

const RESPONSE_TIMEOUT: Duration = Duration::from_secs(5);
/// A follower asks for no more than its link carries in this time. A response that times out is lost whole, so with a
/// fixed size a follower on a slow link would never catch up.
const RESPONSE_TARGET: Duration = Duration::from_secs(1);
const MIN_RESPONSE_BYTES: usize = 64 << 10;
const RETRY_PAUSE: Duration = Duration::from_millis(100);
const TASK_TIMEOUT: Duration = Duration::from_secs(5);
/// After a response of less, the next request waits for the sync and reports it. After more, they overlap.
const PIPELINED_BYTES: usize = 1 << 20;
/// But one partition's slow sync holds up the others for no longer than this.
const SYNC_WAIT: Duration = Duration::from_millis(20);
const PARALLEL_TASKS: usize = 32;

struct Fetcher {
    node: Arc<NodeContext>,
    replicas: Arc<ReplicaManager>,
    repairs: Arc<Repairs>,
    leader: NodeId,
    /// Its index among the data directories.
    dir: usize,
    /// The deletions and manifests that the leader has asked for.
    tasks: Mutex<BTreeMap<TopicIdPartition, (Arc<Replica>, Progress)>>,
    has_tasks: Notify,
}

struct SessionPartition {
    replica: Arc<Replica>,
    /// What the leader's session has.
    sent: Option<FetchPosition>,
    seen_changes: u64,
    saw_damage: bool,
}

/// Runs the fetchers for every other node that there comes to be.
pub(crate) async fn start_fetchers(replicas: Arc<ReplicaManager>, repairs: Arc<Repairs>) {
    let (node, mut known) = (&replicas.node, BTreeSet::from([replicas.node.id()]));
    loop {
        let topics = replicas.until(|topics| topics.metadata.nodes.keys().any(|id| !known.contains(id))).await;
        let leaders = topics.metadata.nodes.keys().filter(|id| known.insert(**id));
        for (leader, dir) in leaders.flat_map(|&leader| (0..node.data_dirs.len()).map(move |dir| (leader, dir))) {
            let (replicas, repairs, tasks, has_tasks) =
                (replicas.clone(), repairs.clone(), Mutex::default(), Notify::new());
            let fetcher = Arc::new(Fetcher { node: node.clone(), replicas, repairs, leader, dir, tasks, has_tasks });
            node.spawn(Pool::Network, fetcher.clone().run());
            node.spawn(Pool::Network, fetcher.run_tasks());
        }
    }
}

/// `None` while the replica must not count as one that has the leader's records.
fn fetch_position(replica: &Replica) -> Option<FetchPosition> {
    let manifest = mark_of(&replica.log().manifest());
    let (position, last_epoch) = replica.position_and_epoch();
    let (partition, leader_epoch, reclaim_offset) = (replica.id, replica.leader_epoch, replica.reclaim_offset());
    let fetch =
        FetchPosition { partition, leader_epoch, position, last_epoch, manifest, reclaim_offset, saw_damage: false };
    is_active(replica).then_some(fetch)
}

fn is_active(replica: &Replica) -> bool {
    !replica.is_in_repair() && !replica.is_damaged() && replica.log().check_usable().is_ok()
}

/// How much to ask for after a response of `bytes` that `took` so long, to a request for `asked`.
fn next_max_bytes(asked: usize, bytes: usize, took: Duration) -> usize {
    let carried = bytes as f64 * RESPONSE_TARGET.div_duration_f64(took);
    let wanted = if took > RESPONSE_TARGET { carried as usize } else { 2 * asked };
    wanted.clamp(MIN_RESPONSE_BYTES, MAX_RESPONSE_BYTES)
}

impl Fetcher {
    fn followers(&self, topics: &Topics) -> Vec<Arc<Replica>> {
        let is_here = |replica: &&Arc<Replica>| Arc::ptr_eq(&replica.data_dir(), &self.node.data_dirs[self.dir]);
        let of_topic = |topic: &Arc<Topic>| {
            let followers = topic.followers.iter().filter(|it| topic.leader(it.index) == Some(self.leader));
            Vec::from_iter(followers.filter(is_here).cloned())
        };
        topics.all().flat_map(of_topic).collect()
    }

    /// Completes once the replicas that follow this leader are no longer the `followers` of `seen`.
    async fn followers_change(&self, mut seen: Arc<Topics>, followers: &[Arc<Replica>]) {
        while self.followers(&seen).iter().map(Arc::as_ptr).eq(followers.iter().map(Arc::as_ptr)) {
            // So that many changes share a session.
            sleep(amortized_pause(seen.partition_count)).await;
            seen = self.replicas.until(|topics| !Arc::ptr_eq(topics, &seen)).await;
        }
    }

    async fn run(self: Arc<Self>) {
        // By the clock, so that a leader can tell the later of two sessions across this node's restarts.
        let mut session = self.node.now_ms().unsigned_abs() << 16;
        let mut max_bytes = MAX_RESPONSE_BYTES;
        loop {
            let topics = self.replicas.snapshot();
            let followers = self.followers(&topics);
            session += 1;
            let error = tokio::select! {
                biased;
                () = self.followers_change(topics, &followers) => continue,
                Err(error) = self.run_session(session, &followers, &mut max_bytes), if !followers.is_empty() => error,
            };
            tracing::debug!(leader = self.leader, %error, "cannot copy from a leader");
            max_bytes = MIN_RESPONSE_BYTES;
            sleep(RETRY_PAUSE.max(amortized_pause(followers.len()))).await;
        }
    }

    async fn run_session(
        self: &Arc<Self>,
        session: u64,
        followers: &[Arc<Replica>],
        max_bytes: &mut usize,
    ) -> Result<std::convert::Infallible, PeerError> {
        let new = |replica: &Arc<Replica>| SessionPartition {
            replica: replica.clone(),
            sent: None,
            seen_changes: 0,
            saw_damage: false,
        };
        let mut partitions = BTreeMap::from_iter(followers.iter().map(|replica| (replica.id, new(replica))));
        let (mut changed, mut refreshes, mut is_first) = (Vec::new(), Refreshes::default(), true);
        loop {
            if let Some(is_full) = refreshes.due(self.node.uptime_ms()) {
                // A damaged one waits for a change of the ISR.
                let has_changed =
                    |it: &&SessionPartition| is_full || it.seen_changes != it.replica.changes() || it.sent.is_none();
                changed.extend(partitions.values().filter(has_changed).map(|it| it.replica.id));
            }
            let (mut positions, mut forgotten) = (Vec::new(), Vec::new());
            for id in changed.drain(..) {
                let Some(SessionPartition { replica, sent, seen_changes, saw_damage }) = partitions.get_mut(&id) else {
                    continue;
                };
                *seen_changes = replica.changes();
                self.repairs.rebuild_if_damaged(self.leader, replica);
                match fetch_position(replica).map(|it| FetchPosition { saw_damage: *saw_damage, ..it }) {
                    Some(fetch) => positions.extend((sent.replace(fetch) != Some(fetch)).then_some(fetch)),
                    None => forgotten.extend(sent.take().map(|_| id)),
                }
            }
            let (report, is_first) = (self.report(positions), std::mem::take(&mut is_first));
            let (request, asked_at) = (
                ReplicaFetch { dir: self.dir, session, is_first, max_bytes: *max_bytes, report, forgotten },
                Instant::now(),
            );
            let (responses, mut records) =
                self.node.ask_for_records(self.leader, &request, MAX_WAIT + RESPONSE_TIMEOUT).await?;
            *max_bytes = next_max_bytes(*max_bytes, records.len(), asked_at.elapsed());
            let (is_pipelined, mut unsynced) = (records.len() >= PIPELINED_BYTES, Vec::new());
            for (id, response) in responses {
                let bytes = if let PartitionResponse::Progress(progress) = &response { progress.bytes } else { 0 };
                let partition = partitions.get_mut(&id).filter(|_| bytes <= records.len());
                let partition = partition.ok_or_else(|| PeerError::Unreachable("its response is malformed".into()))?;
                let wanted_sync = self.take_response(partition, response, &records.split_to(bytes)).await;
                unsynced.extend(wanted_sync.map(|offset| (partition.replica.clone(), offset)));
                changed.push(id);
            }
            // Only now, so that one commit covers them all.
            unsynced.iter().for_each(|(replica, _)| replica.request_sync());
            if !unsynced.is_empty() && (is_pipelined || timeout(SYNC_WAIT, await_syncs(&unsynced)).await.is_err()) {
                self.node.spawn(Pool::Network, self.clone().report_syncs(unsynced));
            }
        }
    }

    async fn report_syncs(self: Arc<Self>, unsynced: Vec<(Arc<Replica>, i64)>) {
        timeout(TASK_TIMEOUT, await_syncs(&unsynced)).await.ok();
        self.report_now(unsynced.iter().filter_map(|(replica, _)| fetch_position(replica)).collect()).await;
    }

    /// The next request for records says it too.
    async fn report_now(&self, positions: Vec<FetchPosition>) {
        self.node.ask(self.leader, &self.report(positions), MAX_WAIT).await.ok();
    }

    fn report(&self, positions: Vec<FetchPosition>) -> PositionReport {
        PositionReport { node: self.node.id(), incarnation: self.node.incarnation, positions }
    }

    /// Returns how far the replica has yet to sync for the leader, if at all.
    async fn take_response(
        &self,
        partition: &mut SessionPartition,
        response: PartitionResponse,
        records: &[u8],
    ) -> Option<i64> {
        let (replica, end) = (&partition.replica, partition.replica.end_offset());
        let progress = match response {
            _ if !is_active(replica) => return None,
            PartitionResponse::Diverged(epoch, leader_end) => {
                let agreed_end = replica.log().hot().epochs().agreed_end(end, (epoch, leader_end));
                // Without a cut, the leader would say the same again.
                let repair = if agreed_end < end { Repair::Truncate(agreed_end) } else { Repair::Reset };
                self.repairs.start(self.leader, replica, repair);
                return None;
            }
            PartitionResponse::Progress(progress) => progress,
        };
        let copied = Copied::verify(records, replica.leader_epoch);
        partition.saw_damage = copied.is_err();
        match copied {
            Ok(copied) if end < progress.upload_offset && copied.base_offset() != Some(end) => {
                self.repairs.start(self.leader, replica, Repair::Reset);
                return None;
            }
            Ok(copied) if copied.base_offset().is_some() => match self.append(replica, &copied, records.len()).await {
                Err(error) if !error.is_not_leader() => replica.log_error("cannot copy records", &error),
                _ => {}
            },
            Ok(_) => {}
            Err(error) => replica.log_error("the leader has sent a damaged batch", &error),
        }
        let position = replica.position();
        replica.raise_high_watermark(progress.high_watermark.min(position.end));
        let wanted_sync = progress.wanted_sync.min(position.end);
        let has_more =
            position.start < progress.start_offset || replica.log().retained_offset() < progress.retained_offset;
        if has_more || progress.manifest.is_some() {
            let mut tasks = self.tasks.lock();
            let earlier = tasks.remove(&replica.id).filter(|(earlier, _)| Arc::ptr_eq(earlier, replica));
            let manifest = progress.manifest.clone().or(earlier.and_then(|(_, earlier)| earlier.manifest));
            tasks.insert(replica.id, (replica.clone(), Progress { manifest, ..progress }));
            self.has_tasks.notify_one();
        }
        (position.synced < wanted_sync).then_some(wanted_sync)
    }

    async fn append(&self, replica: &Arc<Replica>, copied: &Copied<'_>, bytes: usize) -> Result<(), ApiError> {
        let topic = self.replicas.hosted_topic(replica.id.0).map_err(ApiError::not_leader)?;
        if !topic.is_internal() {
            replica.admit(bytes)?;
        }
        replica.wait_for_disk(None).await?;
        replica.append_copied(&topic.config, copied)
    }

    async fn run_tasks(self: Arc<Self>) {
        loop {
            self.has_tasks.notified().await;
            let (tasks, mut work) = (std::mem::take(&mut *self.tasks.lock()), Vec::new());
            for (replica, progress) in tasks.into_values() {
                work.push(async move {
                    match timeout(TASK_TIMEOUT, follow(&replica, progress)).await {
                        Ok(Ok(()) | Err(TierError::Closed)) | Err(_) => {}
                        Ok(Err(error)) => replica.log_error("cannot follow the leader", &error),
                    }
                    fetch_position(&replica)
                });
            }
            let done: Vec<_> = futures::stream::iter(work).buffer_unordered(PARALLEL_TASKS).collect().await;
            self.report_now(done.into_iter().flatten().collect()).await;
        }
    }
}

/// A failure takes the replica offline, or passes.
async fn await_syncs(unsynced: &[(Arc<Replica>, i64)]) {
    for (replica, offset) in unsynced {
        replica.synced_to(*offset).await.ok();
    }
}

async fn follow(replica: &Arc<Replica>, progress: Progress) -> Result<(), TierError> {
    let (log, end) = (replica.log().clone(), replica.end_offset());
    let manifest_end = progress.manifest.as_ref().map_or(0, |manifest| manifest.end_offset);
    replica.sync_to(manifest_end.min(end)).await?;
    if log.retained_offset() < progress.retained_offset.min(end) {
        replica.purge_below(progress.retained_offset.min(end)).await?;
    }
    if log.start_offset() < progress.start_offset.min(end) {
        replica.delete_below(progress.start_offset.min(end)).await?;
    }
    if let Some(manifest) = progress.manifest {
        // The manifest withdraws local bytes that only the checkpoint can stand in for without the bucket.
        if is_internal(replica.topic_name()) && replica.checkpointed_offset() < manifest.cleaning.rewritten_offset {
            let outcome = replica.checkpoint_to(manifest.end_offset).await;
            // If those bytes are gone already, it takes the manifest to find them.
            if replica.checkpointed_offset() >= log.status().local_start_offset {
                outcome?;
            }
        }
        blocking(move || log.follow_manifest(manifest)).await?;
        replica.wake_maintenance();
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_follower_asks_for_what_its_link_carries_in_a_second() {
        let after = |asked, bytes, ms| next_max_bytes(asked, bytes, Duration::from_millis(ms));
        assert_eq!(after(4 << 20, 4 << 20, 4000), 1 << 20);
        assert_eq!(after(1 << 20, 10, 400), 2 << 20);
        assert_eq!([after(8 << 20, 8 << 20, 1), after(1 << 20, 10, 5000)], [MAX_RESPONSE_BYTES, MIN_RESPONSE_BYTES]);
    }
}

//! A leader's side of replication. A round looks only at the partitions that have news for the follower.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use parking_lot::Mutex;
use tierlog_cluster::quorum::ELECTION_MS;
use tierlog_cluster::{Liveness, NodeId, TopicIdPartition};
use tierlog_node::{ApiError, NodeContext};
use tierlog_tier::{Read, ReadRequest, Records};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};
use uuid::Uuid;

use crate::manager::ReplicaManager;
use crate::protocol::{
    FetchPosition, MAX_RESPONSE_BYTES, MAX_WAIT, ManifestMark, PartitionResponse, PositionReport, Progress, Refreshes,
    ReplicaFetch, mark_of,
};
use crate::replica::Replica;

/// How soon a follower that has copied records hears that they are committed. If all nodes stop, the last one can upload
/// only what it knows to be.
const COMMIT_WAIT: Duration = Duration::from_millis(50);
/// A manifest that the follower has not taken up is sent again after this.
const RESEND_MS: u64 = 2000;
const PARTITION_BYTES: usize = 4 << 20;

/// A follower, and one of its data directories.
type FetcherId = (NodeId, usize);

pub(crate) struct FetchServer {
    node: Arc<NodeContext>,
    replicas: Arc<ReplicaManager>,
    /// Each is out while its request is being answered.
    sessions: Mutex<BTreeMap<FetcherId, Session>>,
    /// That of each fetcher's latest session.
    following_until_ms: Mutex<BTreeMap<FetcherId, Arc<AtomicU64>>>,
}

#[derive(Default)]
struct Session {
    id: u64,
    partitions: Vec<SessionPartition>,
    index_of: HashMap<TopicIdPartition, usize>,
    wake_up: Arc<Notify>,
    following_until_ms: Arc<AtomicU64>,
    refreshes: Refreshes,
    /// The partition that the next round begins with, so that none starves.
    first: usize,
}

struct SessionPartition {
    fetch: FetchPosition,
    /// Once this node leads in the follower's epoch.
    replica: Option<Arc<Replica>>,
    /// The position has yet to be compared with the log, and counted.
    is_unchecked: bool,
    is_forgotten: bool,
    /// The follower is out of sync or has things left to do, so time alone is a reason to look again.
    is_behind: bool,
    seen_news: Option<u64>,
    seen_changes: u64,
    told: Progress,
    told_manifest: Option<(ManifestMark, u64)>,
}

/// A response in the making.
#[derive(Default)]
struct Round {
    responses: Vec<(TopicIdPartition, PartitionResponse)>,
    records: Vec<Records>,
    bytes: usize,
    max_bytes: usize,
    is_due: bool,
}

impl FetchServer {
    pub fn new(replicas: Arc<ReplicaManager>) -> Arc<Self> {
        let node = replicas.node.clone();
        let this = Arc::new(Self { node, replicas, sessions: Mutex::default(), following_until_ms: Mutex::default() });
        this.node.serve_with_records(&this, Self::fetch);
        this.node.serve(&this, |this, PositionReport { node, incarnation, positions }| async move {
            for fetch in &positions {
                this.leader_for(fetch).map(|replica| this.count_position(&replica, (node, incarnation), fetch));
            }
            Ok(())
        });
        this
    }

    async fn fetch(
        self: Arc<Self>,
        request: ReplicaFetch,
    ) -> Result<(Vec<(TopicIdPartition, PartitionResponse)>, Vec<Records>), ApiError> {
        let ReplicaFetch { dir, session: id, is_first, max_bytes, report, forgotten } = request;
        let (follower @ (node, _), now_ms) = ((report.node, report.incarnation), self.node.uptime_ms());
        let known = self.sessions.lock().remove(&(node, dir)).filter(|session| session.id == id);
        let session = known.or_else(|| is_first.then(|| Session { id, ..Session::default() }));
        let mut session = session.ok_or_else(|| ApiError::not_leader("the session has ended"))?;
        // No election that passes over this node ends sooner.
        let trust_ms = ELECTION_MS.0 + Liveness::predecessor_grace_ms(self.node.config().cluster.session_ms);
        session.following_until_ms.store(now_ms + trust_ms, SeqCst);
        let max_wait = if report.positions.is_empty() { MAX_WAIT } else { COMMIT_WAIT };
        session.update(node, report.positions, forgotten, now_ms);
        let mut round = Round { max_bytes: max_bytes.min(MAX_RESPONSE_BYTES), ..Round::default() };
        let (deadline, mut is_new) = (Instant::now() + max_wait, is_first);
        loop {
            let seen = self.replicas.snapshot();
            self.look(&mut session, follower, &mut round).await;
            // A partition that the new fetch session leaves out must stop counting as followed.
            if std::mem::take(&mut is_new)
                && let Some(earlier) =
                    self.following_until_ms.lock().insert((node, dir), session.following_until_ms.clone())
            {
                earlier.store(0, SeqCst);
            }
            if round.is_due || Instant::now() >= deadline {
                break;
            }
            let awaits_lead = session.partitions.iter().any(|it| it.replica.is_none() && !it.is_forgotten);
            tokio::select! {
                biased;
                () = session.wake_up.notified() => {}
                _ = self.replicas.until(|topics| !Arc::ptr_eq(topics, &seen)), if awaits_lead => {}
                () = sleep_until(deadline) => {}
            }
        }
        let mut sessions = self.sessions.lock();
        // The follower may have given this request up, and begun a later session.
        if sessions.get(&(node, dir)).is_none_or(|other| other.id < id) {
            sessions.insert((node, dir), session);
        }
        Ok((round.responses, round.records))
    }

    async fn look(&self, session: &mut Session, follower: (NodeId, Uuid), round: &mut Round) {
        let (count, first) = (session.partitions.len(), session.first);
        for at in (first..count).chain(0..first) {
            let partition = &mut session.partitions[at];
            if partition.replica.is_none() && !partition.is_forgotten {
                partition.replica = self.leader_for(&partition.fetch).inspect(|replica| {
                    replica.park_follower(&session.wake_up);
                    replica.set_following(follower.0, session.following_until_ms.clone());
                });
            }
            let has_news = |replica: &&Arc<Replica>| partition.seen_news != Some(replica.news());
            let Some(replica) = partition.replica.as_ref().filter(has_news).cloned() else { continue };
            if std::mem::take(&mut partition.is_unchecked)
                && let Some((epoch, end)) = self.count_position(&replica, follower, &partition.fetch)
            {
                (partition.is_unchecked, round.is_due) = (true, true);
                round.responses.push((replica.id, PartitionResponse::Diverged(epoch, end)));
            } else if round.bytes < round.max_bytes {
                (partition.seen_news, partition.is_behind) = (Some(replica.news()), true);
                self.serve(partition, &replica, follower.0, round).await;
                session.first = if round.bytes < round.max_bytes { session.first } else { (at + 1) % count };
            }
        }
    }

    fn leader_for(&self, fetch: &FetchPosition) -> Option<Arc<Replica>> {
        self.replicas.replica(fetch.partition).filter(|it| it.is_leader() && it.leader_epoch == fetch.leader_epoch)
    }

    /// Counts the follower's position if its log is a prefix of this one, and else says where they part.
    fn count_position(
        &self,
        replica: &Arc<Replica>,
        (node, incarnation): (NodeId, Uuid),
        fetch: &FetchPosition,
    ) -> Option<(i32, i64)> {
        let divergence = {
            let hot = replica.log().hot();
            // Once closed, it may have copied another leader's records.
            replica.log().check_usable().ok()?;
            hot.epochs().divergence(hot.end_offset(), fetch.last_epoch, fetch.position.end)
        };
        if divergence.is_none() {
            replica.reclaim_to(fetch.reclaim_offset);
            if fetch.saw_damage {
                replica.verify_soon();
            }
            let now_ms = self.node.uptime_ms();
            if replica.lead(|leadership| leadership.note_follower(node, incarnation, fetch.position, now_ms))? {
                replica.note_change();
                self.replicas.shared.isr.wake();
            }
            replica.wake_commits();
        }
        divergence
    }

    async fn serve(&self, partition: &mut SessionPartition, replica: &Replica, follower: NodeId, round: &mut Round) {
        let (fetch, log, now_ms) = (&partition.fetch, replica.log(), self.node.uptime_ms());
        let (manifest, retained_offset) = (log.manifest(), log.retained_offset());
        let (start_offset, end) = (log.start_offset(), fetch.position.end);
        let (limit_offset, max_bytes) = (replica.end_offset(), PARTITION_BYTES.min(round.max_bytes));
        let request = ReadRequest { offset: end.max(retained_offset), limit_offset, max_bytes, at_least_one: true };
        // After a deletion of records, the manifest can end inside the first batch that is retained.
        let can_append = end >= manifest.end_offset || manifest.end_offset <= retained_offset;
        let records = match can_append && request.offset < limit_offset {
            true => match log.read_retained(request).await {
                Ok(Read::Ready { records, .. }) => records,
                Err(error) if log.check_usable().is_ok() => {
                    replica.note_read_error(&error);
                    return replica.log_error("cannot serve a follower", &error);
                }
                _ => return,
            },
            false => Records::None,
        };
        let leadership = replica.lead(|it| (it.wanted_sync(), it.is_in_sync(follower)));
        let Some((wanted_sync, is_in_sync)) = leadership.filter(|_| log.check_usable().is_ok()) else { return };
        let mark = mark_of(&manifest);
        let is_newer = mark != fetch.manifest && mark.0 >= fetch.manifest.0 && end >= manifest.end_offset;
        let is_told = partition.told_manifest.is_some_and(|(told, at_ms)| told == mark && now_ms < at_ms + RESEND_MS);
        let mut progress = Progress {
            bytes: records.len(),
            high_watermark: replica.high_watermark(),
            upload_offset: manifest.end_offset.max(retained_offset),
            retained_offset,
            start_offset,
            wanted_sync,
            manifest: None,
        };
        let told = std::mem::replace(&mut partition.told, progress.clone());
        if is_newer && !is_told {
            (progress.manifest, partition.told_manifest) = (Some(manifest), Some((mark, now_ms)));
        }
        let is_urgent = progress.bytes > 0
            || progress.manifest.is_some()
            || end < progress.upload_offset
            || (wanted_sync, retained_offset, start_offset)
                != (told.wanted_sync, told.retained_offset, told.start_offset);
        // What has not been done is asked for again with the next response.
        let is_undone = fetch.position.synced < wanted_sync || fetch.position.start < start_offset;
        partition.is_behind = !is_in_sync || is_undone || is_newer || end < limit_offset;
        if is_urgent || is_undone || progress.high_watermark != told.high_watermark {
            (round.is_due, round.bytes) = (round.is_due || is_urgent, round.bytes + progress.bytes);
            round.responses.push((replica.id, PartitionResponse::Progress(progress)));
            round.records.extend((!records.is_empty()).then_some(records));
        }
    }
}

impl Session {
    fn update(
        &mut self,
        follower: NodeId,
        positions: Vec<FetchPosition>,
        forgotten: Vec<TopicIdPartition>,
        now_ms: u64,
    ) {
        for at in forgotten.iter().filter_map(|id| self.index_of.get(id)) {
            let partition = &mut self.partitions[*at];
            partition.is_forgotten = true;
            partition.replica.take().into_iter().for_each(|replica| replica.set_following(follower, Arc::default()));
        }
        for fetch in positions {
            let at = *self.index_of.entry(fetch.partition).or_insert(self.partitions.len());
            match self.partitions.get_mut(at) {
                Some(known) => {
                    (known.fetch, known.is_unchecked, known.is_forgotten, known.seen_news) = (fetch, true, false, None)
                }
                None => self.partitions.push(SessionPartition {
                    fetch,
                    replica: None,
                    is_unchecked: true,
                    is_forgotten: false,
                    is_behind: false,
                    seen_news: None,
                    seen_changes: 0,
                    told: Progress::default(),
                    told_manifest: None,
                }),
            }
        }
        let Some(is_full) = self.refreshes.due(now_ms) else { return };
        for partition in &mut self.partitions {
            let changes = partition.replica.as_ref().map_or(0, |replica| replica.changes());
            if std::mem::replace(&mut partition.seen_changes, changes) != changes || partition.is_behind || is_full {
                (partition.is_unchecked, partition.seen_news) = (true, None);
            }
        }
    }
}

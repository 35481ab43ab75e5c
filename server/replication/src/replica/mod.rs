//! This node's replica of a partition, in one role and one leader epoch.
//!
//! A change of either closes it, and a successor takes over its files. So whatever is under way on the old one fails
//! with "not leader", and nobody has to check the role twice.

mod append;
mod checkpoint;
mod coverage;
mod flush;
mod offsets;
mod verification;
mod wal_writer;
mod watermark;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64};
use std::time::Duration;

use checkpoint::Checkpoint;
use flush::GroupCommit;
use parking_lot::{Mutex, RwLock};
use tierlog_cluster::{Leadership, NodeId, PartitionMeta, TopicIdPartition};
use tierlog_controller::Membership;
use tierlog_hot::{Append, Extent, ProducerInfo};
use tierlog_node::{ApiError, DataDir, Job, NodeContext, Watched};
use tierlog_tier::{TierError, TieredLog, blocking};
use tierlog_wire::ResponseError;
use tokio::time::Instant;
use verification::Verifications;
use watermark::Watermark;

use crate::changes::{ChangeQueue, QueuedIn};
use crate::write_gate::{Comparison, WriteGate};

pub use append::{Acks, Produced};
pub(crate) use checkpoint::CHECKPOINT_FILE;
pub use coverage::{Coverage, PointDemand};
pub use offsets::OffsetQuery;
pub use verification::{Stamp, VerificationGuard};
pub(crate) use wal_writer::WalWriter;

const ERROR_LOG_PAUSE: Duration = Duration::from_secs(10);
const VERIFY_PAUSE: Duration = Duration::from_secs(10);

/// What all replicas of a node share.
pub(crate) struct Shared {
    pub node: Arc<NodeContext>,
    pub membership: Arc<Membership>,
    pub write_gate: Arc<WriteGate>,
    pub wal_writers: Vec<Arc<WalWriter>>,
    pub counters: Counters,
    pub maintenance: ChangeQueue,
    pub isr: ChangeQueue,
    pub points: ChangeQueue,
    /// Shared while a high watermark rises and is noted as a change, so that a restore point misses none that a client
    /// has seen.
    pub raising: RwLock<()>,
    /// How many are waiting for a restore point.
    pub point_demands: Watched<usize>,
    /// Somebody has found a leader fenced, and may be waiting for that to end, which nothing but time announces.
    pub saw_fenced: AtomicBool,
    pub is_handing_over: AtomicBool,
}

#[derive(Debug, Default)]
pub struct Counters {
    pub produced_bytes: AtomicU64,
    pub produced_records: AtomicU64,
    pub refused_batches: AtomicU64,
    pub fetched_hot_bytes: AtomicU64,
    pub fetched_cold_bytes: AtomicU64,
}

pub struct Replica {
    pub id: TopicIdPartition,
    pub index: i32,
    pub leader_epoch: i32,
    topic: String,
    log: Arc<TieredLog>,
    role: Role,
    shared: Arc<Shared>,
    data_dir: RwLock<Arc<DataDir>>,
    watermark: Watermark,
    group_commit: GroupCommit,
    verifications: Verifications,
    comparison: Arc<Comparison>,
    coverage: Mutex<Option<Coverage>>,
    /// What compaction must stay below, if this is a partition of an internal topic.
    pub(crate) checkpoint: Arc<Checkpoint>,
    /// Where the latest transaction marker ends that may not be synced.
    marker_end_offset: AtomicI64,
    /// A replica needs the room of the deleted records below this offset.
    reclaim_offset: AtomicI64,
    soundness: Mutex<Soundness>,
    verification_job: Job,
    changes: AtomicU64,
    queued_in: [QueuedIn; 3],
    last_error_logged: Mutex<Option<Instant>>,
}

enum Role {
    Leader(Box<Leader>),
    /// While in repair, its log is being cut back or replaced, and takes no appends.
    Follower {
        is_in_repair: AtomicBool,
    },
    /// It shows what another process has put into the bucket.
    BucketReader,
}

struct Leader {
    leadership: Mutex<Leadership>,
    /// Where the log ended when this replica took the lead.
    inherited_offset: i64,
    was_elected_uncleanly: bool,
    /// Until when each follower is known to be following, as its fetch session says.
    following_until_ms: Mutex<BTreeMap<NodeId, Arc<AtomicU64>>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Soundness {
    Sound,
    /// It is to leave the ISR, and be rebuilt from another replica.
    Damaged,
    /// That has been tried, and the other one was damaged too.
    Unrepairable,
}

impl Replica {
    /// A replica that does not lead.
    pub(crate) fn new(
        shared: Arc<Shared>,
        topic: &str,
        id: TopicIdPartition,
        leader_epoch: i32,
        log: Arc<TieredLog>,
        data_dir: Arc<DataDir>,
    ) -> Self {
        Self {
            id,
            index: id.1,
            leader_epoch,
            topic: topic.into(),
            role: if log.is_bucket_reader() {
                Role::BucketReader
            } else {
                Role::Follower { is_in_repair: false.into() }
            },
            shared,
            data_dir: RwLock::new(data_dir),
            watermark: Watermark::new(log.upload_offset().max(log.start_offset())),
            group_commit: GroupCommit::new(&log),
            verifications: Verifications::default(),
            comparison: Comparison::of(log.clone()),
            coverage: Mutex::default(),
            checkpoint: Arc::default(),
            marker_end_offset: AtomicI64::new(0),
            reclaim_offset: AtomicI64::new(0),
            soundness: Mutex::new(Soundness::Sound),
            verification_job: Job::default(),
            changes: AtomicU64::new(0),
            queued_in: Default::default(),
            last_error_logged: Mutex::default(),
            log,
        }
    }

    /// What takes this one's place with `log`, which has nothing in common with its own.
    pub(crate) fn replacement(&self, log: Arc<TieredLog>) -> Self {
        Self::new(self.shared.clone(), &self.topic, self.id, self.leader_epoch, log, self.data_dir())
    }

    /// What takes this one's place with `log`, which has taken over its files.
    pub(crate) fn successor(&self, topic: &str, leader_epoch: i32, log: Arc<TieredLog>) -> Self {
        let (checkpoint, soundness) = (self.checkpoint.clone(), Mutex::new(*self.soundness.lock()));
        let next = Self { topic: topic.into(), leader_epoch, checkpoint, soundness, ..self.replacement(log) };
        next.raise_high_watermark(self.high_watermark().min(next.end_offset()));
        next
    }

    /// It commits nothing until it is told of its ISR.
    pub(crate) fn leading(self) -> Self {
        self.lead_as(false)
    }

    /// The same after an unclean election.
    pub(crate) fn leading_uncleanly(self) -> Self {
        self.lead_as(true)
    }

    fn lead_as(self, was_elected_uncleanly: bool) -> Self {
        let (node, own) = (&self.shared.node, self.position());
        let leadership =
            Leadership::new(node.id(), PartitionMeta::default(), own, self.high_watermark(), node.uptime_ms());
        let leader = Leader {
            leadership: leadership.into(),
            inherited_offset: own.end,
            was_elected_uncleanly,
            following_until_ms: Mutex::default(),
        };
        // Markers of earlier leaders may not be synced here.
        Self { role: Role::Leader(leader.into()), marker_end_offset: own.end.into(), ..self }
    }

    /// For tiering and reading. Only the replica appends to it.
    pub fn log(&self) -> &Arc<TieredLog> {
        &self.log
    }

    fn leader(&self) -> Option<&Leader> {
        if let Role::Leader(leader) = &self.role { Some(leader) } else { None }
    }

    pub fn is_leader(&self) -> bool {
        self.leader().is_some()
    }

    pub fn was_elected_uncleanly(&self) -> bool {
        self.leader().is_some_and(|leader| leader.was_elected_uncleanly)
    }

    /// When this replica took the lead, on the node's uptime, unless it is the partition's first leader.
    pub fn succeeded_at_ms(&self) -> Option<u64> {
        self.lead(|leadership| leadership.since_ms()).filter(|_| self.leader_epoch > 0)
    }

    /// Whether this leader may have been replaced unawares: the node's lease has run out, and a replica that could be
    /// elected has stopped following. It then serves no client, until one of the two changes.
    pub fn is_fenced(&self) -> bool {
        let Some(leader) = self.leader().filter(|_| !self.shared.membership.has_lease()) else { return false };
        let (leadership, following) = (leader.leadership.lock(), leader.following_until_ms.lock());
        let now_ms = self.shared.node.uptime_ms();
        let is_following = |node| following.get(&node).is_some_and(|until_ms| now_ms < until_ms.load(SeqCst));
        let is_fenced = !leadership.rivals().all(is_following);
        self.shared.saw_fenced.fetch_or(is_fenced, SeqCst);
        is_fenced
    }

    pub(crate) fn check_not_fenced(&self) -> Result<(), ApiError> {
        let message = || format!("this node is cut off, so another may lead {}-{} by now", self.topic, self.index);
        if self.is_fenced() { Err(ApiError::not_leader(message())) } else { Ok(()) }
    }

    pub(crate) fn set_following(&self, node: NodeId, until_ms: Arc<AtomicU64>) {
        self.leader().map(|leader| leader.following_until_ms.lock().insert(node, until_ms));
    }

    pub(crate) fn is_in_repair(&self) -> bool {
        matches!(&self.role, Role::Follower { is_in_repair } if is_in_repair.load(SeqCst))
    }

    /// Returns whether that changes anything.
    pub(crate) fn set_in_repair(&self, is_now: bool) -> bool {
        let was = matches!(&self.role, Role::Follower { is_in_repair } if is_in_repair.swap(is_now, SeqCst));
        self.note_change();
        was != is_now
    }

    pub(crate) fn topic_name(&self) -> &str {
        &self.topic
    }

    /// It changes when the partition is moved.
    pub fn data_dir(&self) -> Arc<DataDir> {
        self.data_dir.read().clone()
    }

    pub(crate) fn set_data_dir(&self, dir: Arc<DataDir>) {
        *self.data_dir.write() = dir;
    }

    pub(crate) fn path(&self) -> PathBuf {
        self.data_dir().partition_path(&self.topic, self.index)
    }

    pub fn end_offset(&self) -> i64 {
        self.log.hot().end_offset()
    }

    pub fn sealed_offset(&self) -> i64 {
        self.log.hot().sealed_offset()
    }

    pub fn local_bytes(&self) -> u64 {
        self.log.hot().bytes()
    }

    /// The segments on disk that end after `offset`, oldest first.
    pub fn segments_after(&self, offset: i64) -> Vec<Extent> {
        let hot = self.log.hot();
        let newest_first = hot.segments().rev().map(|segment| segment.extent());
        let mut extents = Vec::from_iter(newest_first.take_while(|extent| extent.end_offset > offset));
        extents.reverse();
        extents
    }

    pub fn active_segment(&self) -> Extent {
        self.log.hot().active().extent()
    }

    pub fn epoch_at(&self, offset: i64) -> Option<i32> {
        self.log.hot().epochs().epoch_at(offset)
    }

    pub fn producer(&self, id: i64) -> Option<ProducerInfo> {
        self.log.hot().producers().get(id)
    }

    pub fn producers(&self) -> Vec<ProducerInfo> {
        self.log.hot().producers().iter().collect()
    }

    /// The oldest first.
    pub fn open_transactions(&self) -> Vec<ProducerInfo> {
        self.log.hot().producers().open_transactions().collect()
    }

    pub fn forget_producers_idle_since(&self, cutoff_ms: i64) {
        self.log.hot().forget_producers_idle_since(cutoff_ms);
    }

    pub fn release_files(&self) {
        self.log.hot().release_files();
    }

    /// Closes the active segment, unless it is empty, and returns where the closed ones end.
    pub fn roll(&self) -> Result<i64, TierError> {
        Ok(self.log.write(|hot| hot.roll().map(|()| hot.active().base_offset()))??)
    }

    /// Whether the partition is out of service until the next start.
    pub fn is_offline(&self) -> bool {
        self.data_dir().failure().is_some() || !matches!(self.log.check_usable(), Ok(()) | Err(TierError::Closed))
    }

    /// Compares the leader epoch that a client believes in, if it names one.
    pub fn check_leader_epoch(&self, believed: i32) -> Result<(), ApiError> {
        let code = match believed {
            _ if believed == -1 || believed == self.leader_epoch => return Ok(()),
            _ if believed < self.leader_epoch => ResponseError::FencedLeaderEpoch,
            _ => ResponseError::UnknownLeaderEpoch,
        };
        Err(ApiError::new(code, format!("the leader epoch is {}, not {believed}", self.leader_epoch)))
    }

    /// Takes the replica out of service until the next start.
    pub fn fail(&self, reason: TierError) {
        self.log.fail(reason);
        self.wake_all();
        self.note_change();
    }

    /// Has a leader pass the lead on and be rebuilt, if `error` says that its local records are damaged.
    pub fn note_read_error(&self, error: &TierError) {
        let mut soundness = self.soundness.lock();
        if matches!(error, TierError::Local(_))
            && error.is_damage()
            && self.is_leader()
            && *soundness == Soundness::Sound
        {
            *soundness = Soundness::Damaged;
            self.note_change();
        }
    }

    /// Reads all that only the disks hold.
    pub(crate) async fn verify(&self) -> Result<(), TierError> {
        let log = self.log.clone();
        blocking(move || log.verify_pending()).await.inspect_err(|error| self.note_read_error(error))
    }

    pub(crate) fn verify_soon(self: &Arc<Self>) {
        if let Some(run) = self.verification_job.begin() {
            let (this, what) = (self.clone(), format!("verify {}-{}", self.topic, self.index));
            self.shared.node.run_job(run, what, VERIFY_PAUSE, async move { this.verify().await });
        }
    }

    pub(crate) fn is_damaged(&self) -> bool {
        *self.soundness.lock() == Soundness::Damaged
    }

    pub(crate) fn give_up_rebuilding(&self) {
        *self.soundness.lock() = Soundness::Unrepairable;
    }

    pub fn reclaim_offset(&self) -> i64 {
        self.reclaim_offset.load(SeqCst)
    }

    pub fn reclaim_to(&self, offset: i64) {
        if self.reclaim_offset.fetch_max(offset, SeqCst) < offset {
            self.note_change();
        }
    }

    /// Has maintenance, restore points, the ISR's upkeep and replica fetching look at this replica within a tick. They
    /// ignore it otherwise.
    pub fn note_change(&self) {
        self.changes.fetch_add(1, SeqCst);
        self.shared.maintenance.push(self.id, &self.queued_in[0]);
        self.shared.isr.push(self.id, &self.queued_in[1]);
        self.shared.points.push(self.id, &self.queued_in[2]);
    }

    /// The same, and maintenance looks at once.
    pub fn wake_maintenance(&self) {
        self.note_change();
        self.shared.maintenance.wake();
    }

    pub(crate) fn changes(&self) -> u64 {
        self.changes.load(SeqCst)
    }

    /// For an error that clients can provoke at any rate.
    pub fn log_error(&self, what: &str, error: &dyn Display) {
        self.note_change();
        let mut last = self.last_error_logged.lock();
        if last.is_none_or(|time| time.elapsed() >= ERROR_LOG_PAUSE) {
            *last = Some(Instant::now());
            tracing::error!(%error, "{what}");
        }
    }
}

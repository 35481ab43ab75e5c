//! Restore points: about once a second, while anything is written, the bucket gets the service as it is at one moment.
//!
//! A node whose leaders have moved asks the controller, which leads all nodes through these steps, one after another:
//!
//! 1. Commits of transactions are held back.
//! 2. The committed offsets' ends are noted, so that none is ahead of its output.
//! 3. The ends of the users' partitions are noted. They have all records of the commits that were prepared, and all
//!    markers of those that were completed.
//! 4. The ends of the transactions' state and of the schemas are noted, which thus have the decision behind every marker,
//!    and every record's schema. The hold ends.
//! 5. The metadata, and all up to those ends, is uploaded. Then the point is committed, and manifests may grow that far.
//!
//! An attempt is void if the hold has run out or a leader has changed meanwhile. A partition or a node that stays in
//! trouble is left where an earlier point had it, and the point says so. [`tierlog_tier::point`] has the objects.

mod changes;
mod participant;
mod protocol;
mod reach;
mod taker;
mod uploader;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use participant::Participant;
use protocol::{Outcome, TakePoint};
use taker::{Taker, journal_of};
use tierlog_controller::{Controller, Ownership, START_TIMEOUT};
use tierlog_coordinator::Transactions;
use tierlog_node::{Pool, Watched};
use tierlog_replication::{Replica, ReplicaManager};
use tierlog_tier::TierError;
use tierlog_tier::point::{PointJournal, RestorePoint};
use tokio::time::{Instant, sleep, timeout};

const STEP_TIMEOUT: Duration = Duration::from_secs(1);
/// Commits are held back for this long if the controller dies in the middle.
const HOLD_TIMEOUT: Duration = Duration::from_secs(2);
/// A call that waits for long work is answered after this time, so that a lost one is noticed.
const POLL_TIMEOUT: Duration = Duration::from_secs(2);
const CONTROLLER_TIMEOUT: Duration = Duration::from_secs(2);
/// How soon the first write after a pause is noticed.
const TICK: Duration = Duration::from_millis(200);
/// Whoever waits for a point gives up after this long, unless an attempt is under way. It outlasts an election.
const COVER_TIMEOUT: Duration = Duration::from_secs(15);
const STOP_TIMEOUT: Duration = Duration::from_millis(500);

pub struct RestorePoints {
    replicas: Arc<ReplicaManager>,
    controller: Arc<Controller>,
    participant: Arc<Participant>,
    journal: Arc<tokio::sync::Mutex<Option<PointJournal>>>,
    /// Counts the controller's answers.
    latest: Watched<(u64, Outcome)>,
    is_stopping: AtomicBool,
    /// The last uploads of a stop go on without points.
    is_waived: AtomicBool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Haste {
    Routine,
    Now,
}

impl RestorePoints {
    pub(crate) fn new(
        replicas: Arc<ReplicaManager>,
        controller: Arc<Controller>,
        ownership: Arc<Ownership>,
        transactions: Arc<Transactions>,
    ) -> Arc<Self> {
        let (node, journal) = (replicas.node.clone(), Arc::<tokio::sync::Mutex<_>>::default());
        let (participant, latest) =
            (Participant::new(replicas.clone(), transactions), Watched::new((0, Outcome::Pending)));
        let taker = Taker::new(node.clone(), (controller.clone(), ownership), journal.clone());
        let (is_stopping, is_waived) = Default::default();
        let this = Arc::new(Self { replicas, controller, participant, journal, latest, is_stopping, is_waived });
        reach::serve(&node);
        if !node.is_read_replica() {
            node.spawn(Pool::Background, taker.run());
            node.spawn(Pool::Background, this.clone().keep_asking());
        }
        this
    }

    /// For the node that restores: the last point, once the former owner can take no other.
    pub async fn take_over(&self) -> Result<Arc<RestorePoint>, TierError> {
        journal_of(&mut *self.journal.lock().await, &self.replicas.node, &self.controller)?.claim().await
    }

    /// For a single node that starts after a crash, which a copy of a running node's disk looks like.
    pub async fn check_disks(&self) -> Result<(), TierError> {
        let (node, topics) = (&self.replicas.node, self.replicas.snapshot());
        // The first point makes the same comparison.
        let Ok(Ok(point)) = timeout(START_TIMEOUT, node.tier.read_point()).await else { return Ok(()) };
        for ((id, index), listed) in point.partitions() {
            let Some((topic, replica)) = topics.get(id).and_then(|it| Some((it, it.leading(index).ok()?))) else {
                continue;
            };
            if replica.log().lacks(listed) {
                uploader::check_may_lack(node, topic, replica, listed)?;
            }
        }
        Ok(())
    }

    /// How long ago a restore would have had all that this node's leaders have committed; zero if it would now.
    pub fn age(&self) -> Duration {
        let mut pending = self.participant.pending.lock();
        pending.refresh(&self.replicas);
        pending.age()
    }

    async fn keep_asking(self: Arc<Self>) {
        let (node, demands) = (&self.replicas.node, self.replicas.point_demands());
        let tick = TICK.min(Duration::from_millis(node.config().sync_interval_ms));
        loop {
            let is_urgent = demands.get() > 0;
            if node.store.state().is_restoring || !self.participant.pending.lock().refresh(&self.replicas) {
                // A demand can outlive its cause by a moment.
                let next_demand = async {
                    demands.until(|count| *count == 0).await;
                    demands.until(|count| *count > 0).await
                };
                timeout(if is_urgent { tick / 20 } else { tick }, next_demand).await.ok();
                continue;
            }
            let call = TakePoint { is_urgent };
            let outcome = tokio::select! {
                biased;
                outcome = self.controller.ask(&call, POLL_TIMEOUT + 2 * STEP_TIMEOUT, CONTROLLER_TIMEOUT) => outcome,
                _ = demands.until(|count| *count > 0), if !is_urgent => continue,
            };
            let is_unanswered = outcome.is_err();
            let outcome = outcome.unwrap_or_else(|error| Outcome::Void(error.message));
            self.latest.update(|latest| *latest = (latest.0 + 1, outcome));
            if is_unanswered {
                sleep(tick).await;
            }
        }
    }

    /// The manifest may grow up to this offset.
    pub(crate) fn upload_limit(&self, replica: &Replica) -> i64 {
        if self.is_waived.load(SeqCst) { i64::MAX } else { replica.upload_limit() }
    }

    /// Waits until the manifest may grow up to `offset`, which must not be beyond the last stable offset.
    pub(crate) async fn allow(&self, replica: &Replica, offset: i64, haste: Haste) -> Result<(), TierError> {
        self.await_point(replica, haste, || self.upload_limit(replica) >= offset).await
    }

    /// Waits until a restore would have the committed records below `offset`, open transactions or not.
    pub(crate) async fn cover(&self, replica: &Replica, offset: i64) -> Result<bool, TierError> {
        let is_covered = || replica.covered_offset() >= offset;
        self.await_point(replica, Haste::Now, || is_covered() || self.is_waived.load(SeqCst)).await?;
        Ok(is_covered())
    }

    /// When a cluster's nodes stop together, soon no controller is left, and their records matter more than a point. What
    /// a stopping node still leads has no successor, so any later point names it as behind.
    pub(crate) fn note_stop(&self) {
        self.is_stopping.store(self.replicas.node.is_cluster(), SeqCst);
    }

    async fn await_point(&self, replica: &Replica, haste: Haste, is_done: impl Fn() -> bool) -> Result<(), TierError> {
        let (began, mut demand, config) = (Instant::now(), None, self.replicas.node.config());
        // An upload asks for a point only if the routine one is late, or would keep it waiting for long.
        let routine_wait = Duration::from_millis((config.sync_interval_ms * 3 / 2).min(config.tier_interval_ms));
        let (mut active_at, mut reason) = (began, "no restore point has been taken".to_owned());
        loop {
            let seen = self.latest.with(|(count, _)| *count);
            if is_done() {
                return Ok(());
            }
            replica.log().check_usable()?;
            let is_stopping = self.is_stopping.load(SeqCst);
            if is_stopping && began.elapsed() >= STOP_TIMEOUT {
                self.is_waived.store(true, SeqCst);
                return Ok(());
            } else if active_at.elapsed() >= COVER_TIMEOUT {
                return Err(TierError::Unavailable(reason));
            } else if !is_stopping && replica.is_fenced() {
                return Err(TierError::Unavailable(
                    "this node is cut off, so it takes part in no restore point".into(),
                ));
            }
            if haste == Haste::Now || began.elapsed() >= routine_wait {
                demand.get_or_insert_with(|| self.replicas.demand_point());
            }
            match timeout(STOP_TIMEOUT.min(routine_wait), self.latest.until(|(count, _)| *count > seen))
                .await
                .map(|(_, it)| it)
            {
                Ok(Outcome::Failed(error)) if !is_done() => return Err(TierError::Unavailable(error)),
                Ok(Outcome::Pending) => active_at = Instant::now(),
                // Attempts may each take long, and yet all be void.
                Ok(Outcome::Void(cause)) if began.elapsed() >= COVER_TIMEOUT => {
                    return Err(TierError::Unavailable(cause));
                }
                Ok(Outcome::Void(cause)) => reason = cause,
                Ok(Outcome::Taken) if !is_done() => {
                    if let Some(trouble) = self.participant.pending.lock().trouble(replica.id) {
                        return Err(TierError::Unavailable(trouble));
                    }
                }
                _ => {}
            }
        }
    }
}

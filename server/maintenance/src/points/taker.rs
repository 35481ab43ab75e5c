//! The controller's part: it paces the points, leads the nodes through the steps, commits, and sweeps up.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tierlog_cluster::{Metadata, NodeId};
use tierlog_controller::{Controller, Ownership};
use tierlog_node::{ApiError, NodeContext, PeerError, Pool, SCHEMAS_TOPIC, Watched};
use tierlog_tier::TierError;
use tierlog_tier::journal::Epoch;
use tierlog_tier::point::{PointJournal, RestorePoint};
use tierlog_wire::ResponseError;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use super::protocol::{DoStep, Noted, Outcome, Step, TakePoint, Upload, Uploaded};
use super::reach::{resign_if_cut_off, unless_cut_off};
use super::{POLL_TIMEOUT, STEP_TIMEOUT};

/// Between the starts of two attempts, however many wait.
const MIN_PAUSE: Duration = Duration::from_millis(25);
const VOID_PAUSE: Duration = Duration::from_millis(100);
const MAX_FAILURE_PAUSE: Duration = Duration::from_secs(2);
/// Points go on without a node that has failed them for this long, while the others have not.
const NODE_GRACE: Duration = Duration::from_secs(10);
/// Every point lists the tails since the oldest open segment began. So all segments are closed after this many points
/// that somebody has waited for, and a few more for each partition, which pay for its upload.
const HURRIED_POINTS: usize = 500;
const HURRIED_POINTS_PER_PARTITION: usize = 4;
const UPKEEP_PAUSE: Duration = Duration::from_secs(60);
/// An earlier controller's last write may land late.
const FIRST_SWEEP_PAUSE: Duration = Duration::from_secs(600);

/// What the nodes ask for, and what they are told.
pub(super) struct Requests {
    controller: Arc<Controller>,
    /// Whether it is urgent, if a point is wanted.
    wanted: Watched<Option<bool>>,
    /// Counts the attempts.
    ended: Watched<(u64, Outcome)>,
}

impl Requests {
    async fn answer(self: Arc<Self>, TakePoint { is_urgent }: TakePoint) -> Result<Outcome, ApiError> {
        let elsewhere = || ApiError::new(ResponseError::NotController, "another node takes the restore points");
        self.controller.own_start().ok_or_else(elsewhere)?;
        let seen = self.ended.with(|(count, _)| *count);
        self.wanted.update(|wanted| *wanted = Some(is_urgent).max(*wanted));
        let ended = timeout(POLL_TIMEOUT, self.ended.until(|(count, _)| *count > seen)).await;
        Ok(ended.map_or(Outcome::Pending, |(_, outcome)| outcome))
    }
}

pub(super) struct Taker {
    node: Arc<NodeContext>,
    ownership: Arc<Ownership>,
    requests: Arc<Requests>,
    journal: Arc<tokio::sync::Mutex<Option<PointJournal>>>,
    /// Since when each node has failed.
    failing: BTreeMap<NodeId, Instant>,
    /// Since when this node's own requests have.
    cut_off_since: Option<Instant>,
    sweep_at: Option<Instant>,
    /// Since all segments were last closed.
    hurried_points: usize,
    listed_partitions: usize,
}

enum Failure {
    Void(String),
    Bucket(TierError),
}

impl From<TierError> for Failure {
    fn from(error: TierError) -> Self {
        match error {
            TierError::Closed => Self::Void("this node is no longer the controller".into()),
            error => Self::Bucket(error),
        }
    }
}

impl From<PeerError> for Failure {
    fn from(error: PeerError) -> Self {
        match error.may_have_moved() {
            true => Self::Void(error.to_string()),
            false => Self::Bucket(ApiError::from(error).into_unavailable()),
        }
    }
}

/// One attempt's nodes.
struct Party {
    attempt: u64,
    began: Instant,
    nodes: BTreeSet<NodeId>,
    /// Records must not get ahead of their schemas, so no point can do without this one.
    indispensable: Option<NodeId>,
}

/// The journal of this node's term as the controller.
pub(super) fn journal_of<'a>(
    slot: &'a mut Option<PointJournal>,
    node: &NodeContext,
    controller: &Controller,
) -> Result<&'a mut PointJournal, TierError> {
    let start = controller.own_start().ok_or(TierError::Closed)?;
    let epoch = Epoch { start, ..node.epoch(0) };
    slot.take_if(|journal| journal.epoch != epoch);
    Ok(slot.get_or_insert_with(|| PointJournal::new(node.tier.clone(), epoch)))
}

impl Taker {
    pub fn new(
        node: Arc<NodeContext>,
        (controller, ownership): (Arc<Controller>, Arc<Ownership>),
        journal: Arc<tokio::sync::Mutex<Option<PointJournal>>>,
    ) -> Self {
        let ended = Watched::new((0, Outcome::Pending));
        let requests = Arc::new(Requests { controller, wanted: Watched::new(None), ended });
        node.serve(&requests, Requests::answer);
        Self {
            node,
            ownership,
            requests,
            journal,
            failing: BTreeMap::new(),
            cut_off_since: None,
            sweep_at: None,
            hurried_points: 0,
            listed_partitions: 0,
        }
    }

    pub async fn run(mut self) {
        let (requests, interval) = (self.requests.clone(), Duration::from_millis(self.node.config().sync_interval_ms));
        let (mut began, mut not_before, mut failures) = (Instant::now(), Instant::now(), 0u32);
        let (mut upkeep_at, mut term) = (Instant::now(), None);
        loop {
            if Instant::now() >= upkeep_at {
                if std::mem::replace(&mut term, requests.controller.own_start()) != term {
                    self.sweep_at = self.sweep_at.or(Some(Instant::now() + FIRST_SWEEP_PAUSE));
                }
                // A failure is for the points to report.
                unless_cut_off(&self.node.clone(), self.tidy()).await.ok();
                upkeep_at = Instant::now() + UPKEEP_PAUSE.min(self.sweep_pause());
            }
            if timeout_at(upkeep_at, requests.wanted.until(Option::is_some)).await.is_err() {
                continue;
            }
            let due_at = began + interval;
            let is_hurried = timeout_at(due_at.min(upkeep_at), requests.wanted.until(|it| *it == Some(true))).await;
            if is_hurried.is_err() && Instant::now() < due_at {
                continue;
            }
            sleep_until(not_before).await;
            requests.wanted.set(None);
            let (start, taken) = (Instant::now(), self.take().await);
            failures = if matches!(taken, Err(Failure::Bucket(_))) { failures.saturating_add(1) } else { 0 };
            let outcome;
            (outcome, not_before) = match taken {
                Ok(()) => {
                    self.hurried_points += usize::from(start < due_at);
                    (began, self.cut_off_since) = (start, None);
                    (Outcome::Taken, start + MIN_PAUSE)
                }
                Err(Failure::Void(reason)) => (Outcome::Void(reason), Instant::now() + VOID_PAUSE),
                Err(Failure::Bucket(error)) => {
                    self.report(&error, failures).await;
                    if self.cut_off_since.get_or_insert(start).elapsed() >= NODE_GRACE {
                        self.cut_off_since = None;
                        resign_if_cut_off(&self.node, &requests.controller).await;
                    }
                    let pause = MAX_FAILURE_PAUSE.min(VOID_PAUSE * (1 << failures.min(8)));
                    (Outcome::Failed(error.to_string()), Instant::now() + pause)
                }
            };
            requests.ended.update(|ended| *ended = (ended.0 + 1, outcome));
        }
    }

    async fn report(&self, error: &TierError, failures: u32) {
        if matches!(error, TierError::Fenced(_)) {
            // The metadata tells best who has taken over. In a cluster it is mostly the next controller.
            self.ownership.publish().await.ok();
            if !self.node.is_cluster() {
                self.node.self_fence(error);
            }
        } else if failures.is_power_of_two() && self.node.failure().is_none() {
            tracing::warn!(%error, "cannot take a restore point; will try again");
        }
    }

    fn sweep_pause(&self) -> Duration {
        let config = self.node.config();
        Duration::from_millis(config.delete_delay_ms.unsigned_abs().max(config.tier_interval_ms).min(u32::MAX.into()))
    }

    /// It runs between attempts, as a sweep must.
    async fn tidy(&mut self) -> Result<(), TierError> {
        let slot = self.journal.clone();
        let mut slot = slot.lock().await;
        let journal = journal_of(&mut slot, &self.node, &self.requests.controller)?;
        journal.collect().await?;
        if self.sweep_at.is_none_or(|at| Instant::now() < at) || !self.ownership.has_published(1) {
            return Ok(());
        }
        // Also after a failure, which may have come once the next deletions were chosen.
        self.sweep_at = Some(Instant::now() + self.sweep_pause());
        if journal.has_tails().await? {
            self.ownership.publish().await?;
            if journal.sweep().await? {
                // It lets go of the tails that uploads have covered since the last write.
                self.requests.wanted.set(Some(true));
                self.sweep_at = Some(Instant::now() + self.sweep_pause());
                return Ok(());
            }
        }
        self.sweep_at = None;
        Ok(())
    }

    async fn take(&mut self) -> Result<(), Failure> {
        let before = self.node.store.state();
        if before.is_restoring || self.node.failure().is_some() {
            return Err(Failure::Void("the service is being restored, or is ending".into()));
        }
        let registry = before.topics.get(SCHEMAS_TOPIC).and_then(|topic| topic.partition(0)?.leader);
        let mut party = Party {
            attempt: fastrand::u64(..),
            began: Instant::now(),
            nodes: leaders(&before),
            indispensable: registry,
        };
        let (invited, outcome) = (party.nodes.clone(), self.lead(&mut party, &before).await);
        let (attempt, node) = (party.attempt, self.node.clone());
        let tell = move |to: NodeId, step| {
            let node = node.clone();
            async move { drop(node.ask(to, &DoStep { attempt, step }, STEP_TIMEOUT).await) }
        };
        let informed = if outcome.is_ok() { party.nodes } else { BTreeSet::new() };
        invited.difference(&informed).for_each(|&to| self.node.spawn(Pool::Background, tell(to, Step::Abandoned)));
        self.failing.retain(|node, _| invited.contains(node) && !informed.contains(node));
        let number = outcome?;
        join_all(informed.iter().map(|&to| tell(to, Step::Committed(number)))).await;
        Ok(())
    }

    /// Returns the number of the point that holds afterwards.
    async fn lead(&mut self, party: &mut Party, before: &Metadata) -> Result<u64, Failure> {
        // The other nodes do the same before they answer.
        let applied = timeout(STEP_TIMEOUT, self.node.await_applied(before.version)).await;
        applied
            .ok()
            .and_then(Result::ok)
            .ok_or_else(|| Failure::Void("the controller is behind with the metadata".into()))?;
        let closes_all = self.hurried_points >= HURRIED_POINTS + HURRIED_POINTS_PER_PARTITION * self.listed_partitions;
        if closes_all {
            self.hurried_points = 0;
        }
        self.step(party, Step::Prepare { closes_all }).await?;
        let at_ms = self.node.now_ms();
        for step in [Step::Hold, Step::NoteOffsets, Step::NoteRecords] {
            self.step(party, step).await?;
        }
        let noted = self.step(party, Step::NoteRest).await?;
        party.indispensable = party.indispensable.filter(|node| noted.get(node).is_some_and(|it| it.has_new_schemas));
        let after = self.requests.controller.catch_up().await.map_err(|error| Failure::Void(error.message))?;
        if has_new_leaders(before, &after) {
            return Err(Failure::Void("a partition has just changed its leader".into()));
        }

        let slot = self.journal.clone();
        let mut slot = slot.lock().await;
        let journal = journal_of(&mut slot, &self.node, &self.requests.controller)?;
        let version = noted.values().map(|it| it.metadata_version).fold(1, u64::max);
        let claimed = async {
            self.ownership.publish_up_to(version).await?;
            journal.claim().await
        };
        let earlier = unless_cut_off(&self.node, claimed).await.inspect_err(|_| self.failing.clear())?;
        self.listed_partitions = earlier.partitions().count();
        self.sweep_at = Some(Instant::now() + self.sweep_pause()).into_iter().chain(self.sweep_at).min();
        let uploads = noted.iter().map(|(&node, noted)| {
            let known = noted.partitions.iter().filter_map(|&id| Some((id, earlier.partition(id)?.clone())));
            let (attempt, number, epoch) = (party.attempt, earlier.number + 1, journal.epoch);
            upload(&self.node, node, Upload { attempt, number, epoch, earlier: known.collect() })
        });
        let uploaded = join_all(uploads).await;
        let uploaded = self.weigh(party, noted.into_keys().zip(uploaded).collect())?;

        let next = advance(&earlier, uploaded, &after);
        if next == *earlier {
            return Ok(earlier.number);
        }
        let number = earlier.number + 1;
        let commit = journal.commit(RestorePoint { number, at_ms, ..next });
        unless_cut_off(&self.node, commit).await.inspect_err(|_| self.failing.clear())?;
        Ok(number)
    }

    async fn step(&mut self, party: &mut Party, step: Step) -> Result<BTreeMap<NodeId, Noted>, Failure> {
        let call = DoStep { attempt: party.attempt, step };
        let replies = join_all(party.nodes.iter().map(|&node| self.node.ask(node, &call, STEP_TIMEOUT))).await;
        let replies = party.nodes.iter().copied().zip(replies.into_iter().map(|it| Ok(it?))).collect();
        self.weigh(party, replies)
    }

    /// Fails, unless the party can go on without the nodes that have.
    fn weigh<T>(
        &mut self,
        party: &mut Party,
        replies: Vec<(NodeId, Result<T, Failure>)>,
    ) -> Result<BTreeMap<NodeId, T>, Failure> {
        let is_general = replies.iter().all(|(_, reply)| reply.is_err());
        let (mut answers, mut failure) = (BTreeMap::new(), None);
        for (node, reply) in replies {
            match reply {
                Ok(answer) => drop(answers.insert(node, answer)),
                Err(error) => {
                    let has_lasted = self.failing.entry(node).or_insert(party.began).elapsed() >= NODE_GRACE;
                    if is_general || !has_lasted || party.indispensable == Some(node) {
                        failure = failure.or(Some(error));
                    }
                    party.nodes.remove(&node);
                }
            }
        }
        if is_general {
            self.failing.clear();
        }
        failure.map_or(Ok(answers), Err)
    }
}

async fn upload(own: &NodeContext, node: NodeId, call: Upload) -> Result<Uploaded, Failure> {
    loop {
        if let Some(outcome) = own.ask(node, &call, POLL_TIMEOUT + 2 * STEP_TIMEOUT).await? {
            return outcome.map_err(Failure::Void);
        }
    }
}

fn leaders(metadata: &Metadata) -> BTreeSet<NodeId> {
    metadata.partitions_by_id().filter_map(|(_, partition)| partition.leader).collect()
}

/// Whether a leader may have taken records that no step has seen.
fn has_new_leaders(before: &Metadata, after: &Metadata) -> bool {
    let terms = |metadata: &Metadata| {
        BTreeMap::from_iter(metadata.partitions_by_id().map(|(id, it)| (id, (it.leader, it.leader_epoch))))
    };
    before.version != after.version && {
        let (earlier, asked) = (terms(before), leaders(before));
        terms(after).into_iter().any(|(id, term @ (leader, _))| match earlier.get(&id) {
            Some(known) => *known != term,
            None => leader.is_some_and(|leader| !asked.contains(&leader)),
        })
    }
}

/// `earlier` with what the nodes have uploaded, and still its number and time.
fn advance(earlier: &RestorePoint, uploaded: BTreeMap<NodeId, Uploaded>, metadata: &Metadata) -> RestorePoint {
    let is_absent = |leader: Option<NodeId>| leader.is_none_or(|leader| !uploaded.contains_key(&leader));
    let behind = metadata.partitions_by_id().filter(|(_, it)| it.awaits_history || is_absent(it.leader));
    let mut next = RestorePoint { behind: behind.map(|(id, _)| id).collect(), ..earlier.clone() };
    for Uploaded { tails, partitions, behind } in uploaded.into_values() {
        next.tails.extend(tails.into_iter().map(|name| (earlier.number + 1, name)));
        next.behind.extend(behind);
        partitions.into_iter().for_each(|(id, partition)| next.set(id, partition));
    }
    let existing = BTreeSet::from_iter(metadata.topics.values().map(|topic| topic.id));
    next.topics.retain(|id, _| existing.contains(id));
    next.drop_covered_tails();
    next
}

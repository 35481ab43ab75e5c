//! A leader's view of its followers: what is committed, and who should be in the ISR.
//!
//! The high watermark is the least position among the ISR, whoever is proposed for it, and outsiders that are about to
//! be. One proposal is out at a time. It stays out, and is sent again, until the partition's version changes: before
//! that, it may take effect at any moment.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{IsrChange, Metadata, MinIsr, NodeId, PartitionMeta, TopicIdPartition};

/// An outsider that has been level with the leader holds the high watermark back for this long, so that it can join.
const JOIN_WINDOW_MS: u64 = 1000;

/// How far a replica has got.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub end: i64,
    pub synced: i64,
    /// Its records below this are deleted.
    pub start: i64,
    /// It serves none of its own bytes below this, since compaction has replaced them.
    pub rewritten: i64,
}

#[derive(Debug, Clone, Copy)]
struct Follower {
    incarnation: Uuid,
    position: Position,
    /// When it last had all that the leader had.
    level_ms: Option<u64>,
    /// The time of a report, and the leader's end then, which it has yet to reach.
    goal: Option<(u64, i64)>,
}

#[derive(Debug, Clone)]
pub struct Leadership {
    node: NodeId,
    partition: PartitionMeta,
    min_isr: MinIsr,
    /// Whether the flush policy has a copy count only once it is synced.
    syncs: bool,
    since_ms: u64,
    /// Where this leader's own records begin.
    epoch_start: i64,
    end: i64,
    /// How far this node's copy is as safe as the flush policy asks of a single node.
    durable: i64,
    synced: i64,
    /// A proposal to stand alone is waiting for a sync.
    is_held_back: bool,
    high_watermark: i64,
    /// The bucket may have been told of offsets below this, so every replica in the ISR must have synced them.
    sync_floor: i64,
    /// What a joiner must know of deletion and compaction.
    known: Position,
    followers: BTreeMap<NodeId, Follower>,
    /// Outsiders that hold the high watermark back.
    approaching: Vec<NodeId>,
    proposal: Option<IsrChange>,
    /// As of the last call to `propose`.
    is_settled: bool,
}

impl Leadership {
    /// `high_watermark` is what this node knew as a follower.
    pub fn new(node: NodeId, partition: PartitionMeta, own: Position, high_watermark: i64, now_ms: u64) -> Self {
        Self {
            node,
            partition,
            min_isr: MinIsr::Count(usize::MAX),
            syncs: false,
            since_ms: now_ms,
            epoch_start: own.end,
            end: own.end,
            durable: own.synced,
            synced: own.synced,
            is_held_back: false,
            high_watermark,
            sync_floor: own.synced,
            known: own,
            followers: BTreeMap::new(),
            approaching: Vec::new(),
            proposal: None,
            is_settled: false,
        }
    }

    /// Goes by the controller's latest word, which is still of this leader epoch.
    pub fn update(&mut self, partition: &PartitionMeta, min_isr: MinIsr, syncs: bool) {
        if partition.version != self.partition.version {
            self.proposal = None;
        }
        // What a node said before it left the ISR is no reason to take it back.
        let has_left = |node: &NodeId| self.partition.isr.contains(node) && !partition.isr.contains(node);
        self.followers.retain(|node, _| partition.replicas.contains(node) && !has_left(node));
        self.approaching.retain(|node| self.followers.contains_key(node) && !partition.isr.contains(node));
        (self.min_isr, self.syncs) = (min_isr, syncs);
        self.partition = partition.clone();
        self.advance();
    }

    fn counts_only_synced(&self) -> bool {
        // The last step of a move to one replica drops every other copy.
        self.syncs
            || self.partition.is_synced
            || self.proposal.as_ref().is_some_and(|proposal| proposal.is_synced)
            || self.partition.moving.as_ref().is_some_and(|moving| moving.to.len() == 1)
    }

    pub fn since_ms(&self) -> u64 {
        self.since_ms
    }

    pub fn high_watermark(&self) -> i64 {
        self.high_watermark
    }

    pub fn is_in_sync(&self, node: NodeId) -> bool {
        self.partition.isr.contains(&node)
    }

    pub fn in_sync_followers(&self) -> impl Iterator<Item = NodeId> {
        self.partition.isr.iter().copied().filter(|&node| node != self.node)
    }

    pub fn has_followers(&self) -> bool {
        self.partition.replicas.len() > 1
    }

    /// Whether there can be anything to propose.
    pub fn needs_tending(&self) -> bool {
        self.has_followers() || self.partition.is_synced || !self.partition.can_commit(self.min_isr)
    }

    /// The copies in sync and those that are needed, if there are too few for `acks=all`.
    pub fn shortfall(&self) -> Option<(usize, usize)> {
        let (copies, needed) = (self.partition.isr.len(), self.partition.needed_replicas(self.min_isr));
        (copies < needed).then_some((copies, needed))
    }

    /// Whether records are committed only once this node has synced them.
    pub fn needs_own_sync(&self) -> bool {
        let is_alone = |isr: &[NodeId]| isr.len() == 1;
        self.counts_only_synced()
            || is_alone(&self.partition.isr)
            || self.proposal.as_ref().is_some_and(|proposal| is_alone(&proposal.isr))
    }

    pub fn note_own(&mut self, end: i64, durable: i64) {
        (self.end, self.durable) = (self.end.max(end), self.durable.max(durable));
        self.advance();
    }

    pub fn note_sync(&mut self, offset: i64) {
        self.synced = self.synced.max(offset);
        self.note_own(offset, offset);
    }

    /// A follower, whose log is a prefix of this one, has reported. Returns whether there may be news to propose.
    pub fn note_follower(&mut self, node: NodeId, incarnation: Uuid, position: Position, now_ms: u64) -> bool {
        if node == self.node || !self.partition.replicas.contains(&node) {
            return false;
        }
        let new = Follower { incarnation, position, level_ms: None, goal: None };
        let held = self.held_by(position);
        let is_counted = self.counted().any(|other| other == node);
        let follower = self.followers.entry(node).or_insert(new);
        if follower.incarnation != incarnation {
            // A node leaves the ISR when it restarts. So this is a late word of a former process, or an early one.
            if is_counted {
                return false;
            }
            *follower = new;
        }
        // Reports can overtake each other.
        let (known, told) = (follower.position, position);
        follower.position = Position {
            end: known.end.max(told.end),
            synced: known.synced.max(told.synced),
            start: known.start.max(told.start),
            rewritten: known.rewritten.max(told.rewritten),
        };
        let reached_ms = follower.goal.take_if(|(_, end)| held >= *end).map(|(ms, _)| ms);
        let level_ms = (held >= self.end).then_some(now_ms).or(reached_ms);
        follower.goal.get_or_insert((now_ms, self.end));
        follower.level_ms = follower.level_ms.max(level_ms);
        self.advance();
        self.partition.is_untouched || (!self.partition.isr.contains(&node) && level_ms.is_some())
    }

    /// The followers that are in the ISR or may be at any moment.
    fn counted(&self) -> impl Iterator<Item = NodeId> {
        let proposed = self.proposal.iter().flat_map(|proposal| &proposal.isr);
        self.partition.isr.iter().chain(proposed).copied().filter(|&node| node != self.node)
    }

    /// The other replicas that would be elected if this node were fenced.
    pub fn rivals(&self) -> impl Iterator<Item = NodeId> {
        self.counted().chain(self.partition.eligible.iter().copied())
    }

    fn position_of(&self, node: NodeId) -> Position {
        self.followers.get(&node).map(|follower| follower.position).unwrap_or_default()
    }

    /// The least of a part of the counted followers' positions.
    pub fn least(&self, part: impl Fn(Position) -> i64) -> i64 {
        self.counted().map(|node| part(self.position_of(node))).min().unwrap_or(i64::MAX)
    }

    fn held_by(&self, position: Position) -> i64 {
        if self.counts_only_synced() { position.synced } else { position.end }
    }

    fn held_here(&self) -> i64 {
        match (self.counts_only_synced(), self.needs_own_sync()) {
            (true, _) => self.synced,
            (false, true) => self.durable,
            (false, false) => self.end,
        }
    }

    fn advance(&mut self) {
        if self.partition.can_commit(self.min_isr) {
            let others = self.counted().chain(self.approaching.iter().copied());
            let least = others.map(|node| self.held_by(self.position_of(node))).fold(self.held_here(), i64::min);
            self.high_watermark = self.high_watermark.max(least);
        }
    }

    /// From now on nobody joins who has synced less than `synced`, or knows less of deletion and compaction.
    pub fn require(&mut self, Position { synced, start, rewritten, .. }: Position) {
        self.sync_floor = self.sync_floor.max(synced);
        (self.known.start, self.known.rewritten) = (self.known.start.max(start), self.known.rewritten.max(rewritten));
    }

    /// An undelete moves the start back, and nobody need know of more deletions than this node does.
    pub fn note_start(&mut self, start: i64) {
        self.known.start = self.known.start.min(start);
    }

    /// Whether a replica outside the ISR may yet be elected. Nothing waits for such a one to learn of a deletion.
    pub fn has_eligible_replicas(&self) -> bool {
        !self.partition.eligible.is_empty() || !self.partition.doubted.is_empty()
    }

    /// How far followers should sync without delay.
    pub fn wanted_sync(&self) -> i64 {
        if self.counts_only_synced() { self.end } else { self.sync_floor }
    }

    /// What to ask of the controller, if anything. Call it after any change, and a few times a second until it
    /// [is settled](Self::is_settled).
    pub fn propose(
        &mut self,
        place: TopicIdPartition,
        metadata: &Metadata,
        max_lag_ms: u64,
        now_ms: u64,
    ) -> Option<IsrChange> {
        if self.is_settled {
            // They had it all until the change that is the reason for this call.
            let in_sync = self.followers.iter_mut().filter(|(node, _)| self.partition.isr.contains(node));
            in_sync.for_each(|(_, follower)| follower.level_ms = Some(now_ms));
        }
        let is_outsider = |node: NodeId, follower: &Follower| {
            let is_current = metadata.incarnation(node, follower.incarnation).is_some();
            let is_level =
                follower.level_ms.is_some_and(|ms| now_ms.saturating_sub(ms) <= JOIN_WINDOW_MS.min(max_lag_ms));
            !self.partition.isr.contains(&node)
                && self.partition.can_serve(node, &metadata.nodes)
                && is_current
                && is_level
        };
        let outsiders = self.followers.iter().filter(|(node, follower)| is_outsider(**node, follower));
        self.approaching = outsiders.map(|(node, _)| *node).collect();
        if self.proposal.is_none() {
            self.proposal = self.choose(place, max_lag_ms, now_ms);
        }
        self.advance();
        let is_waiting = self.proposal.is_some() || !self.approaching.is_empty() || self.awaits_own_sync();
        self.is_settled = !is_waiting && self.counted().all(|node| self.has_all(node));
        self.proposal.clone()
    }

    /// Whether time alone can give `propose` nothing to do.
    pub fn is_settled(&self) -> bool {
        self.is_settled
    }

    fn has_all(&self, node: NodeId) -> bool {
        self.followers
            .get(&node)
            .is_some_and(|it| it.position.end >= self.end && it.position.synced >= self.wanted_sync())
    }

    fn choose(&mut self, place: TopicIdPartition, max_lag_ms: u64, now_ms: u64) -> Option<IsrChange> {
        let keeps_up = |node: &NodeId| {
            let level_ms = self.followers.get(node).and_then(|it| it.level_ms).unwrap_or(self.since_ms);
            *node == self.node || self.has_all(*node) || now_ms.saturating_sub(level_ms) <= max_lag_ms
        };
        let may_join = |node: &&NodeId| {
            let position = self.position_of(**node);
            self.held_by(position) >= self.high_watermark.max(self.epoch_start)
                && position.synced >= self.sync_floor
                && position.start >= self.known.start
                && position.rewritten >= self.known.rewritten
        };
        let joiners = self.approaching.iter().filter(may_join);
        let joiners = BTreeMap::from_iter(joiners.map(|node| (*node, self.followers[node].incarnation)));
        let isr = Vec::from_iter(self.partition.isr.iter().copied().filter(keeps_up).chain(joiners.keys().copied()));

        // Any proposal vouches for the directories of its replicas.
        if self.partition.is_untouched
            && !isr.iter().all(|node| *node == self.node || self.followers.contains_key(node))
        {
            self.is_held_back = false;
            return None;
        }
        let (is_alone, is_synced) = (isr.len() == 1, self.may_vouch_for_syncs(&isr));
        let is_news = (&isr, is_synced) != (&self.partition.isr, self.partition.is_synced)
            || (self.partition.is_untouched && isr.len() >= self.partition.needed_replicas(self.min_isr))
            || self.partition.is_unclean
            || (is_alone && self.partition.synced_on != Some(self.node));
        // What earlier leaders committed lies below the epoch's start.
        let is_ready = !is_alone || self.synced >= self.high_watermark.max(self.epoch_start);
        self.is_held_back = is_news && !is_ready;
        (is_news && is_ready).then_some(IsrChange { place, version: self.partition.version, isr, joiners, is_synced })
    }

    /// Whether the partition [is synced](PartitionMeta::is_synced), once `isr` has taken effect.
    fn may_vouch_for_syncs(&self, isr: &[NodeId]) -> bool {
        let committed = self.high_watermark.max(self.epoch_start);
        let have_all = || {
            self.partition.eligible.is_empty()
                && self.partition.isr.iter().all(|node| isr.contains(node))
                && self.synced.min(self.least(|it| it.synced)) >= committed
        };
        self.syncs && self.has_followers() && (self.partition.is_synced || have_all())
    }

    /// Whether a sync is all that keeps this node from committing, or from standing alone.
    pub fn awaits_own_sync(&self) -> bool {
        self.is_held_back || self.held_here() < self.end
    }
}

//! Who holds a partition, who leads it, and who may come to.
//!
//! Every replica in `isr` has every committed record. The high watermark stands still while the ISR is undersized, so
//! those that leave it then stay complete, and are `eligible` (KIP-966). While the partition `is_synced`, a crash
//! takes nothing committed from them. Otherwise one that restarts without a clean stop is `doubted`. With nobody in sync
//! or eligible, the longest log leads once all doubted replicas are back. Anything less is an unclean election.
//!
//! An ISR of one counts as undersized until its leader has synced, and said so. From then on it commits only what it has
//! synced, and a crash casts no doubt on it. That is all a single node ever is.

use serde::{Deserialize, Serialize};

use crate::nodes::Nodes;
use crate::{IsrChange, Metadata, MinIsr, Node, NodeId, NodeState, Recovery};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PartitionMeta {
    /// Raised by each election, and whenever a replica is dropped.
    pub leader_epoch: i32,
    /// Raised by each change.
    pub version: u32,
    /// The preferred leader first. During a move, the old and the new.
    pub replicas: Vec<NodeId>,
    pub leader: Option<NodeId>,
    pub isr: Vec<NodeId>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub eligible: Vec<NodeId>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub doubted: Vec<NodeId>,
    /// Replicas that are out of service until their node starts again.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub offline: Vec<NodeId>,
    /// Every replica that is in sync or eligible has synced every committed record. Leaders keep it so until one has
    /// withdrawn this.
    #[serde(skip_serializing_if = "is_false")]
    pub is_synced: bool,
    /// The node that has synced every committed record.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub synced_on: Option<NodeId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub moving: Option<Move>,
    /// Its directory counts for nothing, and is to be built anew from the bucket.
    #[serde(skip_serializing_if = "is_false")]
    pub awaits_history: bool,
    /// No leader has reported enough replicas with a directory yet. So nothing is committed and a directory may still be missing.
    #[serde(skip_serializing_if = "is_false")]
    pub is_untouched: bool,
    /// The leader may lack what is in the bucket, and must look there before it serves.
    #[serde(skip_serializing_if = "is_false")]
    pub is_unclean: bool,
    /// An eligible replica has lost its disk, and with it perhaps the only synced copy of an upload.
    #[serde(skip_serializing_if = "is_false")]
    pub has_lost_copy: bool,
}

fn is_false(flag: &bool) -> bool {
    !flag
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Move {
    pub from: Vec<NodeId>,
    pub to: Vec<NodeId>,
}

/// What a partition's rules depend on besides itself.
#[derive(Clone, Copy)]
pub(crate) struct Setting<'a> {
    pub nodes: &'a Nodes,
    pub min_isr: MinIsr,
}

/// Returns whether the node was there.
fn take(nodes: &mut Vec<NodeId>, node: NodeId) -> bool {
    nodes.extract_if(.., |other| *other == node).count() > 0
}

impl PartitionMeta {
    /// Led by its only replica, whose directory exists.
    pub fn alone(node: NodeId, leader_epoch: i32) -> Self {
        let (leader, only) = (Some(node), vec![node]);
        Self { leader_epoch, replicas: only.clone(), leader, isr: only, synced_on: leader, ..Self::default() }
    }

    pub(crate) fn new(replicas: Vec<NodeId>, leader_epoch: i32, nodes: &Nodes) -> Self {
        match replicas[..] {
            // A single node creates the directories first.
            [only] if nodes.len() == 1 => Self::alone(only, leader_epoch),
            _ => {
                let is_live = |node: &NodeId| nodes.get(node).is_some_and(Node::is_live);
                let (isr, eligible): (Vec<_>, _) = replicas.iter().copied().partition(is_live);
                let (leader, eligible) = (isr.first().copied(), if isr.is_empty() { eligible } else { Vec::new() });
                Self { leader_epoch, replicas, leader, isr, eligible, is_untouched: true, ..Self::default() }
            }
        }
    }

    /// The replicas that it will have when no move is under way.
    pub fn target(&self) -> &[NodeId] {
        self.moving.as_ref().map_or(&self.replicas, |moving| &moving.to)
    }

    /// The replicas that it had before the move, if one is under way.
    pub fn origin(&self) -> &[NodeId] {
        self.moving.as_ref().map_or(&self.replicas, |moving| &moving.from)
    }

    /// `min_isr`, capped at the replica count. Replicas that are being added do not count, so they hold no write back.
    pub fn needed_replicas(&self, min_isr: MinIsr) -> usize {
        let replicas = self.origin().len();
        min_isr.count(replicas).min(replicas).max(1)
    }

    /// How many of `target` must be in sync before a move there may drop a copy.
    pub fn needed_to_move(&self, target: &[NodeId], min_isr: MinIsr) -> usize {
        min_isr.count(self.origin().len().max(target.len())).min(target.len()).max(1)
    }

    pub fn is_under_replicated(&self) -> bool {
        self.isr.len() < self.origin().len()
    }

    /// Whether the high watermark may rise.
    pub fn can_commit(&self, min_isr: MinIsr) -> bool {
        let is_safe = self.isr.len() > 1 || (self.leader.is_some() && self.synced_on == self.leader);
        is_safe && self.isr.len() >= self.needed_replicas(min_isr) && !self.is_untouched && !self.is_unclean
    }

    /// Whether another than the preferred replica leads, although that one could.
    pub fn can_prefer(&self) -> bool {
        self.replicas.first().is_some_and(|first| self.isr.contains(first) && self.leader != Some(*first))
    }

    /// For a partition that waits for a [`Recovery`], whether that would be unclean.
    pub fn recovery_is_unclean(&self, metadata: &Metadata) -> Option<bool> {
        let is_back = |node: &NodeId| self.can_serve(*node, &metadata.nodes);
        let has_all = self.eligible.is_empty() && !self.doubted.is_empty() && self.doubted.iter().all(is_back);
        self.leader.is_none().then_some(!has_all && !self.is_untouched)
    }

    pub fn can_serve(&self, node: NodeId, nodes: &Nodes) -> bool {
        self.replicas.contains(&node) && !self.offline.contains(&node) && nodes.get(&node).is_some_and(Node::is_live)
    }

    /// Whether the node may be elected for what it holds.
    pub fn is_candidate(&self, node: NodeId) -> bool {
        [&self.isr, &self.eligible, &self.doubted].iter().any(|nodes| nodes.contains(&node))
    }

    /// Gives it to the only node, which has all that there is of it.
    pub(crate) fn hand_to(&mut self, node: NodeId) {
        let Self { leader_epoch, version, awaits_history, .. } = *self;
        let (replicas, eligible, synced_on) = (vec![node], vec![node], Some(node));
        *self = Self { leader_epoch, version, awaits_history, replicas, eligible, synced_on, ..Self::default() };
    }

    /// The node, which is in no ISR, has started after a crash.
    pub(crate) fn doubt(&mut self, node: NodeId) {
        if !self.is_synced && self.synced_on != Some(node) && take(&mut self.eligible, node) {
            self.doubted.push(node);
        }
    }

    /// The node, which is in no ISR, has nothing of the partition any more.
    pub(crate) fn lose(&mut self, node: NodeId) {
        self.has_lost_copy |= take(&mut self.eligible, node) | take(&mut self.doubted, node);
        self.synced_on.take_if(|synced| *synced == node);
    }

    /// The node has started without the partition's directory. If that is the last copy, it may yet be put back.
    pub(crate) fn miss(&mut self, node: NodeId) {
        let has_other = self.replicas.iter().any(|&other| other != node && self.is_candidate(other));
        match self.is_candidate(node) && !has_other && !self.is_untouched {
            true => self.take_offline(node),
            false => self.lose(node),
        }
    }

    pub(crate) fn take_offline(&mut self, node: NodeId) {
        if self.replicas.contains(&node) && !self.offline.contains(&node) {
            self.offline.push(node);
        }
    }

    pub(crate) fn drop_damaged(&mut self, node: NodeId) {
        if self.isr.iter().any(|&other| other != node) {
            [&mut self.isr, &mut self.eligible, &mut self.doubted].into_iter().for_each(|nodes| _ = take(nodes, node));
            self.leader.take_if(|leader| *leader == node);
        }
    }

    pub(crate) fn alter_isr(&mut self, change: IsrChange, setting: Setting<'_>) {
        let Some(leader) = self.leader.filter(|_| change.version == self.version) else { return };
        // Even a refusal is a change, so that the leader learns of it and no copy of the request can count later.
        self.version = self.version.wrapping_add(1);
        let may_join = |node: &NodeId| {
            let incarnation = setting.nodes.get(node).map(|it| &it.profile.incarnation);
            self.can_serve(*node, setting.nodes) && change.joiners.get(node) == incarnation
        };
        if !change.isr.contains(&leader) || !change.isr.iter().all(|node| self.isr.contains(node) || may_join(node)) {
            return;
        }
        let left = self.isr.iter().filter(|node| !change.isr.contains(node));
        self.eligible.extend(left);
        self.isr = self.replicas.iter().copied().filter(|node| change.isr.contains(node)).collect();
        self.synced_on = (self.isr.len() == 1).then_some(leader);
        self.is_untouched &= self.isr.len() < self.needed_replicas(setting.min_isr);
        (self.is_unclean, self.is_synced) = (false, change.is_synced);
    }

    pub(crate) fn recover(&mut self, recovery: Recovery, setting: Setting<'_>) {
        let Recovery { version, node, incarnation, is_unclean, .. } = recovery;
        let is_same = setting.nodes.get(&node).is_some_and(|it| it.is_live() && it.profile.incarnation == incarnation);
        if self.leader.is_none() && version == self.version && is_same && self.replicas.contains(&node) {
            self.is_unclean |= is_unclean || self.has_lost_copy;
            (self.eligible, self.has_lost_copy) = (Vec::new(), false);
            // The shorter logs of a clean election still count, should the longest be lost before they have caught up.
            self.doubted.retain(|_| !is_unclean);
            take(&mut self.offline, node);
            (self.isr, self.synced_on, self.is_synced) = (vec![node], None, false);
            self.elect(node);
        }
    }

    pub(crate) fn elect_preferred(&mut self) {
        if self.can_prefer() {
            self.elect(self.replicas[0]);
        }
    }

    pub(crate) fn reassign(&mut self, target: Option<Vec<NodeId>>, setting: Setting<'_>) {
        let from = self.origin().to_vec();
        let to = target.unwrap_or(from.clone());
        if to.is_empty() || !to.iter().all(|node| setting.nodes.contains_key(node)) || self.awaits_history {
            return;
        }
        let kept = self.replicas.iter().filter(|node| from.contains(node) || self.is_candidate(**node));
        self.set_replicas(to.iter().chain(kept.filter(|node| !to.contains(node))).copied().collect());
        self.moving = Some(Move { from, to });
    }

    /// A dropped replica deletes its log. The new epoch voids what it had reported, should it be added again at once.
    fn set_replicas(&mut self, replicas: Vec<NodeId>) {
        if let Some(leader) = self.leader.filter(|_| self.replicas.iter().any(|node| !replicas.contains(node))) {
            self.elect(leader);
        }
        self.replicas = replicas;
    }

    fn elect(&mut self, node: NodeId) {
        self.leader = Some(node);
        self.leader_epoch = self.leader_epoch.saturating_add(1);
        self.synced_on.take_if(|synced| *synced != node);
    }

    /// Draws the consequences of any change.
    pub(crate) fn settle(&mut self, setting: Setting<'_>) {
        self.withdraw_absent(setting.nodes);
        self.finish_move(setting.min_isr);
        if self.leader.is_none() {
            let first_of = |nodes: &[NodeId]| {
                self.replicas.iter().copied().find(|node| nodes.contains(node) && self.can_serve(*node, setting.nodes))
            };
            if let Some(node) = first_of(&self.isr).or_else(|| first_of(&self.eligible)) {
                self.isr.extend(self.isr.is_empty().then_some(node));
                self.elect(node);
            }
        }
        let is_outside = |node: &NodeId| self.replicas.contains(node) && !self.isr.contains(node);
        self.eligible.retain(is_outside);
        self.doubted.retain(is_outside);
        self.offline.retain(is_outside);
        if self.can_commit(setting.min_isr) {
            (self.eligible, self.doubted, self.has_lost_copy) = (Vec::new(), Vec::new(), false);
        }
    }

    fn withdraw_absent(&mut self, nodes: &Nodes) {
        for node in self.isr.clone() {
            let is_stopping = nodes.get(&node).is_some_and(|it| it.state == NodeState::Stopping);
            let is_needed = is_stopping && self.isr.len() == 1 && self.leader == Some(node);
            if !self.can_serve(node, nodes) && (!is_needed || self.offline.contains(&node)) {
                take(&mut self.isr, node);
                self.eligible.push(node);
                self.leader.take_if(|leader| *leader == node);
            }
        }
    }

    fn finish_move(&mut self, min_isr: MinIsr) {
        let Some(Move { from, to }) = &self.moving else { return };
        let has_added = to.iter().all(|node| from.contains(node) || self.isr.contains(node));
        let in_sync = to.iter().filter(|node| self.isr.contains(node)).count();
        let drops_a_copy = self.replicas.iter().any(|&node| !to.contains(&node) && self.is_candidate(node));
        if has_added && (in_sync >= self.needed_to_move(to, min_isr) || !drops_a_copy) {
            self.isr.retain(|node| to.contains(node));
            self.leader.take_if(|leader| !to.contains(leader));
            self.set_replicas(to.clone());
            self.moving = None;
        }
    }
}

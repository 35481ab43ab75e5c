//! The work of the node that leads the Raft log: it commits commands, and registers and fences nodes. Elections among
//! in-sync replicas need no step of their own: the metadata's rules make them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tierlog_cluster::quorum::{ELECTION_MS, Member, Outcome, QuorumError};
use tierlog_cluster::{Command, Liveness, MIN_ISR, Metadata, MinIsr, Node, NodeId, Profile, UNCLEAN_ELECTION};
use tierlog_node::{ApiError, NodeContext, Pool, random_id};
use tierlog_wire::ResponseError;
use tokio::time::sleep;

use crate::client::{Controller, Term};
use crate::placement::Placement;
use crate::protocol::{ControllerRequest, ControllerResponse, retirement};

const TICK: Duration = Duration::from_millis(50);
/// A node that has sent no heartbeat for this long has no say in what time it is.
const CLOCK_READING_MS: i64 = 10_000;

pub struct ActiveController {
    node: Arc<NodeContext>,
    controller: Arc<Controller>,
    /// Of the latest term.
    liveness: Mutex<Option<Liveness>>,
    /// How far each node's wall clock is from this one's steady clock, and when it said so.
    clocks: Mutex<BTreeMap<NodeId, (i64, i64)>>,
}

impl ActiveController {
    /// It does nothing while another node is the controller.
    pub fn new(controller: Arc<Controller>) -> Arc<Self> {
        let node = controller.node.clone();
        let this = Arc::new(Self { node, controller, liveness: Mutex::default(), clocks: Mutex::default() });
        this.node.serve(&this, Self::answer);
        this
    }

    pub async fn start(self: &Arc<Self>) -> Result<(), ApiError> {
        if self.node.store.is_sole_voter() {
            self.begin_term(None).await?;
        }
        if self.node.peers.is_some() {
            self.node.spawn(Pool::Control, self.clone().watch_nodes());
        }
        self.node.spawn(Pool::Background, Placement::new(self.controller.clone()).run());
        Ok(())
    }

    async fn begin_term(&self, predecessor: Option<NodeId>) -> Result<(), ApiError> {
        let node = &self.node;
        let (id, defaults) = (random_id(), MinIsr::fill_default(node.settings.given_of(&[MIN_ISR, UNCLEAN_ELECTION])));
        let raft_term = self.controller.quorum.leader().map_or(0, |(_, term)| term);
        let liveness = Liveness::new(node.id(), predecessor, node.config().cluster.session_ms, node.uptime_ms());
        self.controller.decide(Command::BeginTerm { id, defaults }).await?;
        let state = node.store.state();
        if state.start_id() == Some(id) {
            *self.liveness.lock() = Some(liveness);
            *self.controller.term.lock() = Some(Term { raft_term, start: state.start_number() });
        }
        Ok(())
    }

    async fn answer(self: Arc<Self>, request: ControllerRequest) -> Result<ControllerResponse, ApiError> {
        self.controller.own_start().ok_or(QuorumError::NotLeader)?;
        let (state, mut lease_ms) = (self.node.store.state(), 0);
        let unchanged = |version| Outcome { version, is_applied: true };
        let outcome = match request {
            ControllerRequest::Register { node, profile, stopped_after, seen_version, peer_key } => {
                self.check_newcomer(&state, node, &profile)?;
                if node != self.node.id() {
                    tracing::info!(node, "a node is starting");
                }
                let seen_version = Some(seen_version);
                self.controller
                    .decide(Command::Register { node, profile, stopped_after, seen_version, peer_key })
                    .await?
            }
            ControllerRequest::Heartbeat { member, incarnation, keeps_up, wall_ms } => {
                check_not_retired(&state, member)?;
                let steady_ms = self.node.steady_ms();
                self.clocks.lock().insert(member.node, (wall_ms.saturating_sub(steady_ms), steady_ms));
                if let Some(liveness) = self.liveness.lock().as_mut().filter(|_| keeps_up) {
                    liveness.hear(member.node, incarnation, self.node.uptime_ms());
                }
                let majority_age_ms = self.controller.quorum.majority_age_ms();
                let age_ms =
                    majority_age_ms.ok_or_else(|| ApiError::not_leader("the last one has lost its majority"))?;
                if keeps_up && state.incarnation(member.node, incarnation).is_some_and(Node::is_serving) {
                    lease_ms = self.lease_ms(member.node).saturating_sub(age_ms);
                }
                unchanged(state.version)
            }
            ControllerRequest::Depart { node, incarnation } => {
                self.liveness.lock().iter_mut().for_each(|liveness| liveness.forget(node));
                self.controller.decide(Command::Fence { node, incarnation, is_silent: true }).await?
            }
            ControllerRequest::Commit(command) => self.controller.decide(command).await?,
            ControllerRequest::Version => unchanged(self.controller.quorum.latest_version().await?),
        };
        let published_version = self.controller.published_version.get();
        Ok(ControllerResponse { outcome, published_version, clocks_ms: self.clock_range(), lease_ms })
    }

    /// How long after the majority last answered this controller nobody will fence the node. A successor needs an
    /// election first, and then gives this node less time than the others.
    fn lease_ms(&self, node: NodeId) -> u64 {
        let session_ms = self.node.config().cluster.session_ms;
        match node == self.node.id() {
            true => ELECTION_MS.0 + Liveness::predecessor_grace_ms(session_ms),
            false => session_ms,
        }
    }

    /// The least and the greatest that the nodes' wall clocks read now.
    fn clock_range(&self) -> [i64; 2] {
        let (steady_ms, mut readings) = (self.node.steady_ms(), self.clocks.lock());
        readings.retain(|_, (_, heard_ms)| steady_ms - *heard_ms <= CLOCK_READING_MS);
        let times = readings.values().map(|(offset_ms, _)| offset_ms.saturating_add(steady_ms));
        times.fold([self.node.now_ms(); 2], |[least, greatest], ms| [least.min(ms), greatest.max(ms)])
    }

    fn check_newcomer(&self, state: &Metadata, node: NodeId, profile: &Profile) -> Result<(), ApiError> {
        check_not_retired(state, Member { node, disk: profile.disk })?;
        let wait = |reason: String| Err(ApiError::new(ResponseError::BrokerNotAvailable, reason));
        let is_rival = |known: &Node| known.profile.disk != profile.disk && known.is_serving();
        if profile.incarnation == self.node.incarnation {
            Ok(())
        } else if state.is_restoring || state.incarnation(self.node.id(), self.node.incarnation).is_none() {
            wait(format!("the controller, node {}, is still starting", self.node.id()))
        } else if node == self.node.id() || state.nodes.get(&node).is_some_and(is_rival) {
            wait(format!(
                "another process was last heard as node {node}; unless that has ended, stop it or choose another --node-id"
            ))
        } else {
            Ok(())
        }
    }

    /// Begins a term whenever this node comes to lead the log, and then fences the nodes that it does not hear.
    async fn watch_nodes(self: Arc<Self>) {
        let mut predecessor = None;
        loop {
            sleep(TICK).await;
            match self.controller.quorum.leader() {
                Some((leader, _)) if leader != self.node.store.member() => predecessor = Some(leader.node),
                Some((_, term)) if !self.controller.is_this_node() => {
                    let is_controller = self.begin_term(predecessor).await.is_ok() && self.controller.is_this_node();
                    is_controller.then(|| tracing::info!(term, "this node is the controller"));
                }
                _ => {}
            }
            if !self.controller.is_this_node() {
                continue;
            }
            let (state, now_ms) = (self.node.store.state(), self.node.uptime_ms());
            let verdicts = self.liveness.lock().as_mut().map(|liveness| liveness.verdicts(&state, now_ms));
            for verdict in verdicts.unwrap_or_default() {
                match (self.controller.decide(verdict.clone()).await, verdict) {
                    (Ok(_), Command::Fence { node, is_silent: true, .. }) => {
                        tracing::warn!(node, "fenced a silent node")
                    }
                    (Ok(_), Command::Fence { node, .. }) => tracing::info!(node, "a fenced node is back"),
                    _ => {}
                }
            }
        }
    }
}

fn check_not_retired(state: &Metadata, Member { node, disk }: Member) -> Result<(), ApiError> {
    match state.retired_disks.contains(&disk) {
        true => Err(ApiError::new(ResponseError::BrokerIdNotRegistered, retirement(node))),
        false => Ok(()),
    }
}

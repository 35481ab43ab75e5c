//! Reaching the controller from any node, and changing the metadata.
//!
//! A change is checked where it is asked for, against the latest metadata, and sent to the controller as an edit of
//! exactly that. If another edit got there first it does nothing, and is checked again. So it can be sent twice, too.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_trait::async_trait;
use futures::TryFutureExt;
use futures::future::join_all;
use parking_lot::Mutex;
use tierlog_cluster::quorum::{Outcome, Quorum, QuorumError, RaftCall, RaftReply, Transport};
use tierlog_cluster::{Command, Metadata, NodeId};
use tierlog_node::{ApiError, NodeContext, PeerCall, PeerError, Pool, Watched};
use tierlog_tier::{blocking, joined};
use tierlog_wire::ResponseError;
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep, timeout};

use crate::protocol::{CatchUp, ControllerRequest, ControllerResponse, Ping, Raft};

/// Long enough for an election.
pub(crate) const CONTROLLER_TIMEOUT: Duration = Duration::from_secs(8);
pub(crate) const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(3);
const ATTEMPT_PAUSE: Duration = Duration::from_millis(40);
const CONFIRMATION_TIMEOUT: Duration = Duration::from_secs(2);
const CONFIRMATION_PAUSE_MS: u64 = 1000;
/// How long a change waits for the other nodes to apply it, so that a client finds it wherever it asks next.
const SPREAD_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Controller {
    pub(crate) node: Arc<NodeContext>,
    pub(crate) quorum: Quorum,
    /// The latest term in which this node was the controller.
    pub(crate) term: Mutex<Option<Term>>,
    /// Set once this process has seen the store honour create-only writes. It commits nothing there before.
    pub(crate) store_checked: OnceCell<()>,
    /// The metadata version that is known to be in the bucket; 0 until the controller has claimed the bucket.
    pub(crate) published_version: Watched<u64>,
    /// Held from checking a change until it has taken effect.
    edits: tokio::sync::Mutex<()>,
    /// Until when [`confirm`](Self::confirm) fails at once, since it has just timed out.
    unconfirmable_until_ms: AtomicU64,
}

#[derive(Clone, Copy)]
pub(crate) struct Term {
    pub raft_term: u64,
    /// The start that the metadata has it as.
    pub start: u64,
}

struct RaftTransport(Arc<NodeContext>);

#[async_trait]
impl Transport for RaftTransport {
    async fn send(&self, node: NodeId, call: RaftCall) -> Result<RaftReply, String> {
        let address = self.0.peer_address(node).ok_or_else(|| format!("node {node} has no address"))?;
        self.0.ask_at(&address, &Raft(call)).await.map(|(reply, _)| reply).map_err(|error| error.to_string())
    }
}

fn no_controller(reason: impl Display) -> ApiError {
    let message = format!("there is no controller, which needs a majority of the voters to be up ({reason})");
    ApiError::new(ResponseError::RequestTimedOut, message)
}

impl Controller {
    /// Starts this node's member of the Raft log.
    pub async fn start(node: Arc<NodeContext>, has_checked_store: bool) -> Result<Arc<Self>, ApiError> {
        let transport = node.peers.as_ref().map(|_| Arc::new(RaftTransport(node.clone())) as Arc<dyn Transport>);
        let this = Arc::new(Self {
            quorum: node.detached(Pool::Control, Quorum::start(node.store.clone(), transport)).await?,
            term: Mutex::default(),
            store_checked: OnceCell::new_with(has_checked_store.then_some(())),
            published_version: Watched::default(),
            edits: Default::default(),
            unconfirmable_until_ms: AtomicU64::new(0),
            node,
        });
        this.node.serve(&this, |this, Raft(call)| async move { Ok(this.quorum.answer(call).await?) });
        this.node.serve(&this, |this, Ping| async move { Ok(this.node.store.has_log()) });
        this.node.serve(&this, |_, CatchUp| async { Ok(()) });
        Ok(this)
    }

    pub async fn shut_down(&self) {
        self.quorum.shut_down().await;
    }

    /// Returns false unless this node is the controller, and `heir` a voter that is up to date.
    pub async fn resign_to(&self, heir: NodeId) -> bool {
        self.quorum.hand_over(|voter| voter.node == heir).await
    }

    /// The leader of the Raft log, as far as this node knows.
    pub fn id(&self) -> Option<NodeId> {
        match self.node.store.is_sole_voter() {
            true => Some(self.node.id()),
            false => self.quorum.leader().map(|(member, _)| member.node),
        }
    }

    /// The start as which this node is the controller, if it is.
    pub fn own_start(&self) -> Option<u64> {
        let (Term { raft_term, start }, store) = ((*self.term.lock())?, &self.node.store);
        // A sole voter stays the controller although its disk has failed.
        (store.is_sole_voter() || self.quorum.leader() == Some((store.member(), raft_term))).then_some(start)
    }

    pub fn is_this_node(&self) -> bool {
        self.own_start().is_some()
    }

    /// Commits the command that `plan` makes, if it makes one. `plan` may block, and may be called again.
    /// It carries on if the caller goes away.
    pub async fn change<T: Send + 'static>(
        self: &Arc<Self>,
        plan: impl Fn(&Metadata) -> Result<(Option<Command>, T), ApiError> + Send + Sync + 'static,
    ) -> Result<T, ApiError> {
        let plan = Arc::new(plan);
        self.change_async(move |metadata| {
            let plan = plan.clone();
            blocking(move || plan(&metadata))
        })
        .await
    }

    /// The same for a plan that waits. Requests on this node see at least the metadata that it is given.
    pub async fn change_async<T: Send + 'static, F>(
        self: &Arc<Self>,
        plan: impl Fn(Arc<Metadata>) -> F + Send + 'static,
    ) -> Result<T, ApiError>
    where
        F: Future<Output = Result<(Option<Command>, T), ApiError>> + Send,
    {
        let (this, deadline) = (self.clone(), Instant::now() + CONTROLLER_TIMEOUT);
        joined(tokio::spawn(async move {
            let edits = this.edits.lock().await;
            // Those who have queued behind a change that found no controller need not each wait as long.
            if Instant::now() >= deadline && this.id().is_none() {
                return Err(no_controller("none is known"));
            }
            let outcome = loop {
                this.node.check_in_service()?;
                let metadata = this.catch_up().await?;
                let (after, (command, outcome)) = (metadata.edits, plan(metadata).await?);
                let Some(command) = command else { return Ok(outcome) };
                if this.commit(Command::Edit { after, command: command.into() }).await?.is_applied {
                    break outcome;
                }
            };
            drop(edits);
            this.spread_metadata().await;
            Ok(outcome)
        }))
        .await
    }

    /// Commits here or not at all, since what a fenced controller has decided must not reach its successor.
    pub(crate) async fn decide(&self, command: Command) -> Result<Outcome, ApiError> {
        let quorum = &self.quorum;
        if quorum.store().is_sole_voter() {
            return Ok(quorum.write(command).await?);
        }
        // Without a majority, commands would pile up and take effect when nobody expects them any more.
        let writing = quorum.latest_version().and_then(|_| quorum.write(command));
        Ok(timeout(ATTEMPT_TIMEOUT, writing).await.unwrap_or(Err(QuorumError::NotLeader))?)
    }

    /// Commits a command that needs no check, and returns once this node has applied it.
    pub async fn commit(&self, command: Command) -> Result<Outcome, ApiError> {
        self.node.check_in_service()?;
        let response = self.request(&ControllerRequest::Commit(command), ATTEMPT_TIMEOUT, CONTROLLER_TIMEOUT).await?;
        self.await_version(response.outcome.version).await.map(|_| response.outcome)
    }

    /// Returns once this node has applied every change that was committed before the call.
    pub async fn catch_up(&self) -> Result<Arc<Metadata>, ApiError> {
        if self.node.store.is_sole_voter() {
            return self.await_version(0).await;
        }
        let response = self.request(&ControllerRequest::Version, ATTEMPT_TIMEOUT, CONTROLLER_TIMEOUT).await?;
        self.await_version(response.outcome.version).await
    }

    /// [Catches up](Self::catch_up) on behalf of a client, before it is told what only the current leader can know.
    pub async fn confirm(&self) -> Result<(), ApiError> {
        // A request's partitions come here one after another, and must not each wait as long.
        if self.node.uptime_ms() >= self.unconfirmable_until_ms.load(Relaxed) {
            if matches!(timeout(CONFIRMATION_TIMEOUT, self.catch_up()).await, Ok(Ok(_))) {
                return Ok(());
            }
            self.unconfirmable_until_ms.store(self.node.uptime_ms() + CONFIRMATION_PAUSE_MS, Relaxed);
        }
        Err(ApiError::not_leader("the controller does not answer"))
    }

    async fn await_version(&self, version: u64) -> Result<Arc<Metadata>, ApiError> {
        let reached = timeout(CONTROLLER_TIMEOUT, self.node.store.until(|state| state.version >= version)).await;
        let metadata = reached.map_err(|_| no_controller("its log does not arrive here"))?;
        self.node.await_applied(metadata.version).await.map(|()| metadata)
    }

    pub(crate) async fn spread_metadata(&self) {
        self.unresponsive_nodes(SPREAD_TIMEOUT).await;
    }

    /// The other nodes that count as serving, and do not apply this node's metadata within `max_wait`.
    pub(crate) async fn unresponsive_nodes(&self, max_wait: Duration) -> Vec<NodeId> {
        let (metadata, mut calls) = (self.node.store.state(), Vec::new());
        for (&id, _) in metadata.nodes.iter().filter(|(id, node)| **id != self.node.id() && node.is_serving()) {
            calls.push(async move { self.node.ask(id, &CatchUp, max_wait).await.is_err().then_some(id) });
        }
        join_all(calls).await.into_iter().flatten().collect()
    }

    pub(crate) async fn request(
        &self,
        request: &ControllerRequest,
        attempt: Duration,
        max_wait: Duration,
    ) -> Result<ControllerResponse, ApiError> {
        self.ask(request, attempt, max_wait).await.inspect(|response| self.note_published(response.published_version))
    }

    /// Knowing that the metadata is published is what lets a node commit to the bucket.
    pub(crate) fn note_published(&self, version: u64) {
        if self.store_checked.initialized() && self.published_version.get() < version {
            self.published_version.update(|known| *known = version.max(*known));
        }
    }

    /// Looks for the controller for as long as `max_wait`, and gives each node that it tries `attempt`.
    pub async fn ask<C: PeerCall>(
        &self,
        call: &C,
        attempt: Duration,
        max_wait: Duration,
    ) -> Result<C::Reply, ApiError> {
        let (node, deadline) = (&self.node, Instant::now() + max_wait);
        let Some(peers) = node.peers.as_ref().filter(|_| !node.store.is_sole_voter()) else {
            return Ok(node.ask(node.id(), call, Duration::MAX).await?);
        };
        let mut round = fastrand::usize(..1 << 16);
        loop {
            round += 1;
            let (known, addresses) = (self.id(), peers.all_addresses(&node.store.state()));
            let exchange = async {
                if let Some(id) = known.filter(|_| round.is_multiple_of(2) || self.quorum.hears_leader()) {
                    return node.ask(id, call, attempt).await;
                }
                // A node that has yet to join, or has been dropped from the log, is not told who leads.
                let guess = addresses.get(round / 2 % addresses.len().max(1));
                let address = guess.ok_or_else(|| PeerError::Unreachable("no other node is known".into()))?;
                let silence = |_| PeerError::Unreachable(format!("the node at {address} does not answer"));
                timeout(attempt, node.ask_at(address, call)).await.map_err(silence)?.map(|(reply, _)| reply)
            };
            let replaced = async {
                while self.id().is_none_or(|now| Some(now) == known) {
                    sleep(ATTEMPT_PAUSE).await;
                }
            };
            let outcome = tokio::select! {
                biased;
                outcome = exchange => outcome,
                () = replaced, if known.is_some() => Err(PeerError::Unreachable("it has been replaced".into())),
            };
            match outcome {
                Err(error) if error.may_have_moved() && Instant::now() >= deadline => return Err(no_controller(error)),
                Err(error) if error.may_have_moved() => sleep(ATTEMPT_PAUSE).await,
                outcome => return Ok(outcome?),
            }
        }
    }
}

//! This node's coming and going: it registers, is admitted once its logs are open, sends heartbeats, and hands over.
//!
//! Each answered heartbeat extends a lease, during which no controller will fence this node.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use futures::future::join_all;
use tierlog_cluster::quorum::Member;
use tierlog_cluster::{Command, Metadata, Profile, TopicIdPartition};
use tierlog_node::{ApiError, NodeContext, Pool, StartError};
use tierlog_settings::Listener;
use tierlog_tier::blocking;
use tierlog_wire::ResponseError;
use tokio::time::{Instant, sleep, timeout};

use crate::client::{ATTEMPT_TIMEOUT, CONTROLLER_TIMEOUT, Controller};
use crate::protocol::{ControllerRequest, Ping, retirement};

pub const REMINDER_PAUSE: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
const PING_TIMEOUT: Duration = Duration::from_secs(1);
const HAND_OVER_TIMEOUT: Duration = Duration::from_secs(3);
/// A node that takes longer to apply the metadata has a disk that hangs, and gets itself fenced.
const APPLY_TIMEOUT: Duration = Duration::from_secs(60);
/// Lets clients hear of the new leaders from this node, before their connections end.
const HAND_OVER_GRACE: Duration = Duration::from_millis(300);
const DEPARTURE_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Membership {
    node: Arc<NodeContext>,
    controller: Arc<Controller>,
    /// When a heartbeat was last answered.
    answered_ms: AtomicU64,
    /// A node that sends no heartbeats is never fenced.
    lease_until_ms: AtomicU64,
    has_retired: AtomicBool,
}

impl Membership {
    pub fn new(controller: Arc<Controller>) -> Arc<Self> {
        let (node, answered_ms, lease_until_ms) = (controller.node.clone(), 0.into(), u64::MAX.into());
        Arc::new(Self { node, controller, answered_ms, lease_until_ms, has_retired: false.into() })
    }

    /// Returns once this node has applied metadata that knows this process. It then leads nothing, and is in no ISR.
    pub async fn register(self: &Arc<Self>, restore_flag_dirs: Vec<String>) -> Result<(), StartError> {
        let (node, store) = (self.node.id(), &self.node.store);
        let peer_key = self.node.peers.as_ref().map(|peers| {
            let key = store.state().peer_key.clone().unwrap_or_else(|| peers.fresh_key());
            peers.use_key(&key);
            peers.network.attach(Arc::downgrade(&self.node));
            key
        });
        self.node.spawn(Pool::Control, self.clone().watch_registration());
        let (profile, stopped_after) = (self.profile(restore_flag_dirs), store.stopped_after());
        self.insist(|seen_version| {
            let (profile, peer_key) = (profile.clone(), peer_key.clone());
            ControllerRequest::Register { node, profile, stopped_after, seen_version, peer_key }
        })
        .await
    }

    fn profile(&self, restore_flag_dirs: Vec<String>) -> Profile {
        let config = self.node.config();
        let peer = config.cluster.advertised.as_ref().filter(|_| self.node.peers.is_some());
        let address = |listener: &Listener| match (&listener.advertised, peer) {
            (None, Some(peer)) if listener.address.is_wildcard() => (peer.host.clone(), listener.address.port),
            _ => (listener.reachable_address().host, listener.reachable_address().port),
        };
        let http_url = match peer.filter(|_| config.http.is_wildcard()) {
            Some(peer) => {
                let reachable = tierlog_settings::Address { host: peer.host.clone(), port: config.http.port };
                config.http_url().replace(&config.http.to_string(), &reachable.to_string())
            }
            None => config.http_url(),
        };
        Profile {
            disk: self.node.store.member().disk,
            incarnation: self.node.incarnation,
            rack: config.rack.clone(),
            peer_address: peer.map(ToString::to_string),
            listeners: config.listeners.iter().map(|listener| (listener.name.clone(), address(listener))).collect(),
            http_url,
            wants_vote: config.cluster.voters.is_empty() || config.cluster.voters.contains_key(&self.node.id()),
            restore_flag_dirs,
        }
    }

    /// Asks until the controller has carried it out, and this node has seen that. `request` is given the latest
    /// version of the metadata that this node has heard of.
    async fn insist(&self, request: impl Fn(u64) -> ControllerRequest) -> Result<(), StartError> {
        let (store, mut reminded) = (&self.node.store, Instant::now() - REMINDER_PAUSE * 4 / 5);
        let (mut reasons, mut seen_version) = (BTreeSet::<String>::new(), store.state().version);
        loop {
            let reason = match self.controller.request(&request(seen_version), ATTEMPT_TIMEOUT, RETRY_PAUSE).await {
                Ok(response) => {
                    if !store.is_sole_voter() {
                        self.node.tier.clock_guard.hear_peers(response.clocks_ms);
                    }
                    seen_version = response.outcome.version;
                    let has_seen = |state: &Metadata| store.has_log() && state.version >= response.outcome.version;
                    match timeout(ATTEMPT_TIMEOUT, store.until(has_seen)).await {
                        Ok(state) if state.incarnation(self.node.id(), self.node.incarnation).is_some() => break,
                        Ok(_) => {
                            self.node.check_in_service()?;
                            "another process has registered as this node".into()
                        }
                        Err(_) => "the controller's log does not arrive; it must be able to reach --peer-listen".into(),
                    }
                }
                Err(error) if error.code == ResponseError::BrokerIdNotRegistered || store.is_sole_voter() => {
                    return Err(error.into());
                }
                Err(error) => error.message,
            };
            if let Some(failure) = store.failure() {
                return Err(StartError(failure));
            }
            // Each attempt may have asked another node.
            reasons.insert(reason);
            if reminded.elapsed() >= REMINDER_PAUSE {
                reminded = Instant::now();
                let reason = Vec::from_iter(std::mem::take(&mut reasons)).join("; ");
                tracing::warn!(reason, "waiting to enter the cluster");
            }
            sleep(RETRY_PAUSE).await;
        }
        self.node.await_applied(store.state().version).await?;
        Ok(self.node.check_in_service()?)
    }

    /// Tells the controller that this node has opened its replicas but for these, so that they may lead.
    pub async fn enter_service(
        self: &Arc<Self>,
        missing: Vec<TopicIdPartition>,
        damaged: Vec<TopicIdPartition>,
    ) -> Result<(), StartError> {
        let (node, incarnation) = (self.node.id(), self.node.incarnation);
        let began_ms = self.node.uptime_ms();
        if self.node.peers.is_some() {
            self.answered_ms.store(began_ms, SeqCst);
            self.node.spawn(Pool::Control, self.clone().send_heartbeats());
        }
        let admit = ControllerRequest::Commit(Command::Admit { node, incarnation, missing, damaged });
        self.insist(|_| admit.clone()).await?;
        if self.node.peers.is_some() {
            // The controller waits a whole session for the first heartbeat.
            self.lease_until_ms.store(self.node.uptime_ms() + self.node.config().cluster.session_ms, SeqCst);
        }
        Ok(())
    }

    /// A node that has not applied what the previous answer told it of would not know that it is to lead.
    async fn send_heartbeats(self: Arc<Self>) {
        let (node, store, config) = (&self.node, &self.node.store, &self.node.config().cluster);
        let (interval, max_wait) =
            (Duration::from_millis(config.heartbeat_ms), Duration::from_millis(config.session_ms / 4));
        let (mut told_version, mut awaited, mut has_complained) = (0, (0, Instant::now()), false);
        loop {
            if node.applied.get().version >= awaited.0 {
                awaited = (store.state().version, Instant::now());
            }
            let has_disk = store.failure().is_none() && node.data_dirs.iter().any(|dir| dir.failure().is_none());
            let keeps_up = store.state().version >= told_version && has_disk && awaited.1.elapsed() <= APPLY_TIMEOUT;
            let (member, incarnation, sent_ms) = (store.member(), node.incarnation, node.uptime_ms());
            let request = ControllerRequest::Heartbeat { member, incarnation, keeps_up, wall_ms: node.now_ms() };
            match self.controller.request(&request, max_wait, max_wait).await {
                Ok(response) => {
                    node.tier.clock_guard.hear_peers(response.clocks_ms);
                    self.answered_ms.store(node.uptime_ms(), SeqCst);
                    if std::mem::take(&mut has_complained) {
                        tracing::info!("there is a controller again");
                    }
                    told_version = if keeps_up { response.outcome.version } else { told_version };
                    // After a lapse, the metadata may have given this node's partitions to others.
                    if self.has_lease() || node.applied.get().version >= response.outcome.version {
                        self.lease_until_ms.fetch_max(sent_ms + response.lease_ms, SeqCst);
                    }
                    sleep(interval).await;
                }
                Err(error) if error.code == ResponseError::BrokerIdNotRegistered => return self.retire(),
                Err(reason) => {
                    if self.unanswered_ms() > 2 * config.session_ms && !std::mem::replace(&mut has_complained, true) {
                        tracing::warn!(%reason, "nothing can fail over or change");
                    }
                    sleep(RETRY_PAUSE / 2).await;
                }
            }
        }
    }

    /// Whether it is certain that no controller has fenced this node unawares.
    pub fn has_lease(&self) -> bool {
        let until_ms = self.lease_until_ms.load(SeqCst);
        until_ms == u64::MAX || self.node.uptime_ms() < until_ms
    }

    /// Whether this node hears from a controller. Otherwise its metadata may be out of date.
    pub fn has_controller(&self) -> bool {
        let is_answered = self.unanswered_ms() <= self.node.config().cluster.session_ms;
        self.controller.id().is_some() && (self.node.store.is_sole_voter() || is_answered)
    }

    /// How long no controller with a majority has answered a heartbeat.
    fn unanswered_ms(&self) -> u64 {
        self.node.uptime_ms().saturating_sub(self.answered_ms.load(SeqCst))
    }

    /// Ends this process's service once the metadata has no place for it any more.
    async fn watch_registration(self: Arc<Self>) {
        let (store, Member { node, disk }) = (&self.node.store, self.node.store.member());
        let is_registered = |state: &Metadata| state.incarnation(node, self.node.incarnation).is_some();
        store.until(is_registered).await;
        match store.until(|state| !is_registered(state)).await.retired_disks.contains(&disk) {
            true => self.retire(),
            false => self.node.leave_service(&format_args!(
                "another process has taken the place of node {node}; give each its own --node-id"
            )),
        }
    }

    fn retire(&self) {
        self.has_retired.store(true, SeqCst);
        self.node.leave_service(&retirement(self.node.id()));
    }

    /// Whether the reason that [`NodeContext::failed`] gives is that the node has been decommissioned.
    pub fn has_retired(&self) -> bool {
        self.has_retired.load(SeqCst)
    }

    /// Waits until nodes that have just died are fenced. A hand-over would give them leads, and once this node is gone
    /// there may be no majority to take those back. If no node answers, there is none now.
    pub async fn await_fencing(&self) {
        let is_settled = || async {
            let metadata = self.node.store.state();
            let others = metadata.nodes.iter().filter(|(id, node)| **id != self.node.id() && node.is_live());
            let answers = join_all(others.map(|(id, _)| self.node.ask(*id, &Ping, PING_TIMEOUT))).await;
            answers.iter().all(Result::is_ok) || answers.iter().all(Result::is_err)
        };
        let waiting = async {
            while !is_settled().await {
                sleep(RETRY_PAUSE).await;
            }
        };
        timeout(CONTROLLER_TIMEOUT, waiting).await.ok();
    }

    /// Gives away every lead that another node can take, the controller's too. Call it while clients are still served.
    pub async fn hand_over(&self) {
        if !self.is_another_serving() {
            return;
        }
        let handing = async {
            self.controller.commit(Command::Drain { node: self.node.id(), incarnation: self.node.incarnation }).await?;
            self.controller.spread_metadata().await;
            let is_fit =
                |voter: Member| self.node.store.state().nodes.get(&voter.node).is_some_and(|node| node.is_live());
            while self.controller.quorum.hand_over(is_fit).await {
                sleep(RETRY_PAUSE).await;
            }
            sleep(HAND_OVER_GRACE).await;
            Ok::<_, ApiError>(())
        };
        if !matches!(timeout(HAND_OVER_TIMEOUT, handing).await, Ok(Ok(()))) {
            tracing::warn!("stopping without a hand-over, since there is no controller");
        }
    }

    fn is_another_serving(&self) -> bool {
        self.node.store.state().nodes.iter().any(|(id, node)| *id != self.node.id() && node.is_serving())
    }

    /// The last step of a stop. Unless it `is_clean`, the next start doubts this node's replicas.
    pub async fn depart(&self, is_clean: bool) {
        let (node, incarnation, store) = (self.node.id(), self.node.incarnation, self.node.store.clone());
        if self.is_another_serving() {
            let request = ControllerRequest::Depart { node, incarnation };
            self.controller.request(&request, DEPARTURE_TIMEOUT, Duration::ZERO).await.ok();
        }
        // Raft may be waiting for a disk that hangs.
        if !self.node.has_offline_dir() {
            self.controller.shut_down().await;
            if is_clean {
                blocking(move || store.note_clean_stop(incarnation)).await.ok();
            }
        }
    }
}

//! Calls between nodes, and from clients, as over TCP: one arrives once or not at all, and a caller whose call or reply
//! is lost finds its connection reset. A cut holds messages back in silence; when it ends, some of them still arrive.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tierlog_hot::Clock;
use tokio::sync::oneshot;

use super::executor::Mailbox;
use super::host::Host;
use super::world::Log;

/// Stands for the clients where a node's id would.
pub const CLIENTS: i32 = 0;
const RETRANSMISSION: Duration = Duration::from_millis(100);

/// One half of the calls from one machine to another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Leg {
    Request { caller: i32, callee: i32 },
    Reply { caller: i32, callee: i32 },
}

pub struct Network {
    hosts: Mutex<BTreeMap<i32, Weak<Host>>>,
    /// Until when each is cut.
    cuts: Mutex<BTreeMap<Leg, i64>>,
    /// This many of a hundred messages are lost or late.
    noise: AtomicU8,
    /// A step of a restore point reaches another node up to this much later.
    pub step_lag_ms: AtomicU8,
    log: Arc<Log>,
}

impl Network {
    pub fn new(log: Arc<Log>) -> Self {
        Self {
            hosts: Mutex::default(),
            cuts: Mutex::default(),
            noise: AtomicU8::new(0),
            step_lag_ms: AtomicU8::new(0),
            log,
        }
    }

    /// The process takes over its node's address.
    pub fn plug_in(&self, host: &Arc<Host>) {
        self.hosts.lock().insert(host.node, Arc::downgrade(host));
    }

    pub fn cut(&self, leg: Leg, duration: Duration) {
        self.log.note(("a cut of", leg, duration));
        self.cuts.lock().insert(leg, self.log.clock.now_ms() + duration.as_millis() as i64);
    }

    /// Nothing that `from` sends gets to `to`.
    pub fn cut_one_way(&self, from: i32, to: i32, duration: Duration) {
        self.cut(Leg::Request { caller: from, callee: to }, duration);
        self.cut(Leg::Reply { caller: to, callee: from }, duration);
    }

    pub fn cut_both_ways(&self, one: i32, other: i32, duration: Duration) {
        self.cut_one_way(one, other, duration);
        self.cut_one_way(other, one, duration);
    }

    pub fn set_noise(&self, percent: u8) {
        self.noise.store(percent, SeqCst);
    }

    pub fn heal(&self) {
        self.cuts.lock().clear();
        self.set_noise(0);
    }

    /// Runs `serve` in the callee's process. `None` if the connection is refused or reset, or `serve` says so.
    pub async fn call<T: Send + 'static, F: Future<Output = Option<T>> + Send + 'static>(
        &self,
        (caller, mailbox): (i32, Arc<Mailbox>),
        callee: i32,
        serve: impl FnOnce(Arc<Host>) -> F + Send + 'static,
    ) -> Option<T> {
        let (request, sent_ms) = (Leg::Request { caller, callee }, self.log.clock.now_ms());
        let host = self.hosts.lock().get(&callee).and_then(Weak::upgrade).filter(|host| !host.is_dead());
        let Some(host) = host else {
            self.carry(request, sent_ms + 1).await;
            return None;
        };
        let ((sender, receiver), server, reset) = (oneshot::channel(), host.clone(), host.reset.clone());
        let serving = async move {
            let world = server.world.clone();
            // Kafka's protocol has no defence against a request from a connection that its client has closed.
            if caller != CLIENTS || !sender.is_closed() {
                let reply = serve(server).await;
                if world.network.carry(Leg::Reply { caller, callee }, 0).await {
                    sender.send((world.clock.now_ms(), reply)).ok();
                }
            }
            mailbox.wake();
        };
        host.mailbox.clone().spawn(async move {
            if host.world.network.carry(request, sent_ms).await {
                host.serve(serving, caller == CLIENTS).await;
            }
        });
        let replied = tokio::select! {
            biased;
            replied = receiver => replied.ok(),
            () = reset.notified() => None,
        };
        let (arrival_ms, reply) = replied.unwrap_or((sent_ms + 1, None));
        self.log.clock.sleep_until(arrival_ms).await;
        reply
    }

    /// Returns whether the message arrives, once that is known.
    async fn carry(&self, leg: Leg, sent_ms: i64) -> bool {
        let clock = &self.log.clock;
        // The receiver's turn may have begun at an earlier time than the sender's had reached.
        clock.sleep_until(sent_ms).await;
        let mut arrives = true;
        if fastrand::u8(..100) < self.noise.load(SeqCst) {
            arrives = fastrand::bool();
            self.log.count(if arrives { "late messages" } else { "lost messages" }, 1);
            let most_ms = if fastrand::u8(..4) == 0 { 3000 } else { 200 };
            tokio::time::sleep(Duration::from_millis(fastrand::u64(..most_ms))).await;
        }
        let is_cut = || self.cuts.lock().get(&leg).is_some_and(|&until_ms| clock.now_ms() < until_ms);
        if is_cut() {
            arrives &= fastrand::bool();
            while is_cut() {
                tokio::time::sleep(RETRANSMISSION).await;
            }
        }
        arrives
    }
}

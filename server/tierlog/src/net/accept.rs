//! Accepts connections within a total limit and a limit per address.
//!
//! A connection beyond its address's limit is closed at once. At the total limit newcomers wait, as in Kafka, but not
//! for loiterers: a connection that has been without [`Ticket::protect`] for `GRACE` gives up its place to one.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::Poll;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tierlog_broker::Broker;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{self, AbortHandle, JoinSet};

use super::complain;

/// Gives descriptors time to free up when `accept` has run out of them.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);
const GRACE: Duration = Duration::from_secs(1);
const LOITERER_CHECK: Duration = Duration::from_millis(50);

/// The unprotected connections, by how long they have been so.
type Lobby = Arc<Mutex<BTreeSet<(Instant, task::Id)>>>;

pub struct Door {
    max: usize,
    broker: Arc<Broker>,
    lobby: Lobby,
    pub open: AtomicU64,
    /// Those that a limit has turned away or pushed out.
    pub refused: AtomicU64,
}

pub struct Arrival {
    /// Its position among the listeners.
    pub listener: usize,
    pub socket: TcpStream,
    pub peer: IpAddr,
    lobby: Lobby,
}

impl Arrival {
    /// To be called in the connection's task. The ticket starts out unprotected.
    pub fn ticket(&self) -> Ticket {
        let ticket = Ticket { lobby: self.lobby.clone(), task: task::id(), exposed_at: Mutex::new(None) };
        ticket.expose();
        ticket
    }
}

/// A connection's hold on its place. Dropping it protects the connection for good.
pub struct Ticket {
    lobby: Lobby,
    task: task::Id,
    exposed_at: Mutex<Option<Instant>>,
}

impl Ticket {
    pub fn expose(&self) {
        let since = *self.exposed_at.lock().get_or_insert_with(Instant::now);
        self.lobby.lock().insert((since, self.task));
    }

    pub fn protect(&self) {
        if let Some(since) = self.exposed_at.lock().take() {
            self.lobby.lock().remove(&(since, self.task));
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.protect();
    }
}

#[derive(Default)]
struct Register {
    tasks: HashMap<task::Id, (AbortHandle, IpAddr)>,
    by_ip: HashMap<IpAddr, usize>,
}

impl Register {
    fn add(&mut self, task: AbortHandle, ip: IpAddr) {
        self.tasks.insert(task.id(), (task, ip));
        *self.by_ip.entry(ip).or_default() += 1;
    }

    fn remove(&mut self, id: task::Id) -> Option<(AbortHandle, IpAddr)> {
        let (task, ip) = self.tasks.remove(&id)?;
        if let Entry::Occupied(mut count) = self.by_ip.entry(ip) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
        Some((task, ip))
    }
}

impl Door {
    pub fn new(max: usize, broker: Arc<Broker>) -> Self {
        Self { max, broker, lobby: Lobby::default(), open: 0.into(), refused: 0.into() }
    }

    pub fn is_full(&self) -> bool {
        self.open.load(Relaxed) >= self.max as u64
    }

    /// Gives each connection a task until `stop` completes, and returns once all of them have ended.
    pub async fn admit_until<T, F: Future<Output = ()> + Send + 'static>(
        &self,
        listeners: Vec<TcpListener>,
        serve: impl Fn(Arrival) -> F,
        stop: impl Future<Output = T>,
    ) -> T {
        let (mut tasks, mut register, mut stop) = (JoinSet::new(), Register::default(), std::pin::pin!(stop));
        let mut latest = 0;
        let reason = loop {
            self.open.store(register.tasks.len() as u64, Relaxed);
            let has_room = register.tasks.len() < self.max || self.loiterer().is_some();
            let (socket, peer) = tokio::select! {
                biased;
                reason = &mut stop => break reason,
                Some(ended) = tasks.join_next_with_id() => {
                    register.remove(ended.map_or_else(|error| error.id(), |(id, ())| id));
                    continue;
                }
                () = tokio::time::sleep(LOITERER_CHECK), if !has_room => continue,
                accepted = accept_any(&listeners, &mut latest), if has_room => match accepted {
                    Ok((socket, peer)) => (socket, peer.ip().to_canonical()),
                    Err(error) => {
                        tracing::warn!(%error, "cannot accept a connection");
                        tokio::time::sleep(ACCEPT_BACKOFF).await;
                        continue;
                    }
                },
            };
            if self.make_room(&mut register, peer) {
                let arrival = Arrival { listener: latest, socket, peer, lobby: self.lobby.clone() };
                register.add(tasks.spawn(serve(arrival)), peer);
            }
        };
        drop(listeners);
        let mut ending = std::pin::pin!(tasks.shutdown());
        // A task that is stuck in a call to an offline disk may never end.
        while tokio::time::timeout(GRACE, &mut ending).await.is_err() && !self.broker.node.has_offline_dir() {}
        reason
    }

    fn loiterer(&self) -> Option<(Instant, task::Id)> {
        self.lobby.lock().first().copied().filter(|(since, _)| since.elapsed() >= GRACE)
    }

    fn make_room(&self, register: &mut Register, peer: IpAddr) -> bool {
        let refuse = |what, ip, reason| {
            self.refused.fetch_add(1, Relaxed);
            complain(what, ip, reason);
        };
        let limit = self.broker.node.settings.connection_limit(&self.broker.dynamic(), peer);
        if register.by_ip.get(&peer).copied().unwrap_or(0) >= limit {
            refuse("refused a connection", peer, "its address is at max.connections.per.ip");
            return false;
        }
        while register.tasks.len() >= self.max {
            let Some(loiterer) = self.loiterer() else {
                refuse("refused a connection", peer, "the server is at its limit of connections");
                return false;
            };
            self.lobby.lock().remove(&loiterer);
            if let Some((task, ip)) = register.remove(loiterer.1) {
                task.abort();
                refuse("closed a connection", ip, "the server is at its limit of connections, and this one was unused");
            }
        }
        true
    }
}

/// Starts after the `latest` listener to have had a connection, so that a flood on one does not shut out the others.
async fn accept_any(listeners: &[TcpListener], latest: &mut usize) -> io::Result<(TcpStream, SocketAddr)> {
    std::future::poll_fn(|context| {
        for index in (1..=listeners.len()).map(|step| (*latest + step) % listeners.len()) {
            if let Poll::Ready(accepted) = listeners[index].poll_accept(context) {
                *latest = index;
                return Poll::Ready(accepted);
            }
        }
        Poll::Pending
    })
    .await
}

//! One run of a node: what its disk, its bucket, its peers and its clients share.

use std::fmt;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tierlog_hot::Clock;
use tierlog_hot::testing::MemoryDisk;
use tierlog_settings::Settings;
use tierlog_tier::bucket::StoreClock;
use tierlog_tier::testing::{Fault, FaultyStore, Operation, Request};
use tokio::sync::Notify;

use super::HAS_PANICKED;
use super::clients::Session;
use super::disk::DiskFaults;
use super::executor::{Executor, Mailbox};
use super::model::Model;
use super::server::{PeerListener, Server};
use super::world::World;

/// How the bucket treats a process.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Weather {
    Calm,
    /// This many of a hundred requests fail, hang, are slow, lose their reply or land late.
    Rough(u8),
    Slow,
    Outage,
    Silence,
    /// Only `meta/` is out of reach, so an owner does not learn that it has been fenced.
    Uninformed,
    /// All but `meta/` is.
    OnlyMetadata,
}

impl Weather {
    fn fault(self, request: &Request) -> Option<Fault> {
        let delay = || Duration::from_millis(fastrand::u64(1..400));
        match self {
            Self::Rough(percent) if fastrand::u8(..100) < percent => Some(match fastrand::u8(..16) {
                0..3 => Fault::Fail,
                3..6 => Fault::LoseReply,
                6..9 => Fault::Late,
                9..12 => Fault::Delay(delay()),
                12..15 => Fault::DelayReply(delay()),
                _ => Fault::Hang,
            }),
            Self::Slow => {
                Some(if fastrand::bool() { Fault::Delay(delay() / 4) } else { Fault::DelayReply(delay() / 4) })
            }
            Self::Outage => Some(Fault::Fail),
            Self::Silence => Some(Fault::Hang),
            Self::OnlyMetadata if !request.key.starts_with("meta") => Some(Fault::Fail),
            Self::Uninformed if request.key.starts_with("meta") => Some(Fault::Fail),
            _ => None,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Phase {
    Starting,
    Serving,
    Stopping,
    Stopped,
    /// The start has failed.
    Refused(String),
    /// It has left the service by itself.
    Failed(String),
}

pub struct Host {
    pub world: Arc<World>,
    pub node: i32,
    /// Counts the times that the service has lost all its disks.
    pub lineage: u32,
    pub mailbox: Arc<Mailbox>,
    pub phase: Mutex<Phase>,
    pub disk: Arc<MemoryDisk>,
    /// Of each data directory, if it is small.
    pub capacity: Option<u64>,
    pub disk_faults: Mutex<DiskFaults>,
    pub weather: Mutex<Weather>,
    pub has_met_bad_weather: AtomicBool,
    /// The process dies at this change to the disk or request to the bucket.
    pub steps_left: Mutex<Option<u32>>,
    /// It has closed its clients' connections, and the model hears no answer.
    pub is_deserted: AtomicBool,
    /// How far the machine's wall clock is ahead.
    pub clock_error_ms: AtomicI64,
    pub peer_listener: PeerListener,
    /// Wakes its callers when it ends. Its dropped tasks would too, but in an order that no seed governs.
    pub reset: Arc<Notify>,
    store_clock: OnceLock<StoreClock>,
    server: Mutex<Option<Server>>,
    running_clients: AtomicU32,
    is_dead: AtomicBool,
    death: Notify,
}

impl Host {
    pub fn model(&self) -> MutexGuard<'_, Model> {
        self.world.model.lock()
    }

    /// Once it has started.
    pub fn server(&self) -> Option<Server> {
        self.server.lock().clone()
    }

    pub fn is_serving(&self) -> bool {
        !self.is_dead() && *self.phase.lock() == Phase::Serving
    }

    pub fn is_dead(&self) -> bool {
        self.is_dead.load(SeqCst)
    }

    pub fn has_clients(&self) -> bool {
        !self.is_dead() && !self.is_deserted.load(SeqCst)
    }

    pub fn survives_step(&self) -> bool {
        let mut left = self.steps_left.lock();
        if (*left == Some(0) || HAS_PANICKED.get()) && !self.is_dead.swap(true, SeqCst) {
            self.world.log.note((self.node, "the process dies"));
            self.death.notify_one();
        }
        *left = left.map(|left| left.saturating_sub(1));
        !self.is_dead()
    }

    /// A clock that nothing contradicts through a long stall is rightly believed, so it must be right by then.
    pub fn correct_unwitnessed_clock(&self) {
        if self.store_clock.get().is_none_or(|clock| clock.latest().is_none()) {
            self.clock_error_ms.store(0, SeqCst);
        }
    }

    /// Runs a request until it ends or its connection does.
    pub async fn serve(self: Arc<Self>, request: impl Future<Output = ()>, is_from_client: bool) {
        let mut request = pin!(request);
        let is_connected = || if is_from_client { self.has_clients() } else { !self.is_dead() };
        let poll = |context: &mut Context<'_>| {
            self.running_clients.fetch_add(is_from_client.into(), SeqCst);
            let poll = if is_connected() { request.as_mut().poll(context) } else { Poll::Ready(()) };
            self.running_clients.fetch_sub(is_from_client.into(), SeqCst);
            poll
        };
        std::future::poll_fn(poll).await;
    }

    /// Whether a client's request is inside a disk call. It tells the model of its answer even if it is deserted now.
    pub fn has_stalled_client(&self) -> bool {
        self.running_clients.load(SeqCst) > 0
    }

    /// Runs a check that acts as a client, without the network between them.
    pub fn spawn_client(self: &Arc<Self>, client: impl Future<Output = ()> + Send + 'static) {
        self.mailbox.spawn(self.clone().serve(client, true));
    }

    fn connect(self: &Arc<Self>) -> FaultyStore {
        let (store, host) = (self.world.store.another(), self.clone());
        store.script(move |request| {
            let was_alive = !host.is_dead();
            // The model must have a leader's log before it judges its uploads.
            if let Some(session) = Session::of(&host).filter(|_| was_alive && request.operation == Operation::Put) {
                session.show_leads();
            }
            if !host.survives_step() {
                return Some(if was_alive { Fault::Late } else { Fault::Hang });
            }
            let fault = host.weather.lock().fault(request);
            match fault {
                None => _ = host.store_clock.get().inspect(|clock| clock.note(host.world.clock.now_ms())),
                Some(_) => host.has_met_bad_weather.store(true, SeqCst),
            }
            host.world.log.count("failed or delayed bucket requests", fault.iter().len());
            host.world.log.note((host.node, host.lineage, request, fault));
            fault
        });
        let (world, lineage) = (Arc::downgrade(&self.world), self.lineage);
        store.observe(move |key, change| {
            world.upgrade().inspect(|world| world.model.lock().bucket_changed(lineage, key, change));
        });
        store
    }
}

impl Clock for Host {
    fn now_ms(&self) -> i64 {
        self.world.clock.now_ms() + self.clock_error_ms.load(SeqCst)
    }

    fn steady_ms(&self) -> i64 {
        self.world.clock.steady_ms()
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Host")
    }
}

/// Dropping it kills it.
pub struct Process {
    pub host: Arc<Host>,
    pub executor: Executor,
    store: FaultyStore,
}

impl Process {
    /// It starts at its first turn.
    pub fn new(
        world: &Arc<World>,
        (node, lineage): (i32, u32),
        (disk, capacity): (Arc<MemoryDisk>, Option<u64>),
        settings: Settings,
        restores: bool,
    ) -> Self {
        let executor = Executor::new(&world.clock);
        let host = Arc::new(Host {
            world: world.clone(),
            node,
            lineage,
            mailbox: executor.mailbox.clone(),
            phase: Mutex::new(Phase::Starting),
            disk,
            capacity,
            disk_faults: DiskFaults::new().into(),
            weather: Mutex::new(Weather::Calm),
            has_met_bad_weather: AtomicBool::new(false),
            steps_left: Mutex::default(),
            is_deserted: AtomicBool::new(false),
            clock_error_ms: AtomicI64::new(0),
            peer_listener: PeerListener::default(),
            reset: Arc::default(),
            store_clock: OnceLock::new(),
            server: Mutex::default(),
            running_clients: AtomicU32::new(0),
            is_dead: AtomicBool::new(false),
            death: Notify::new(),
        });
        world.network.plug_in(&host);
        let store = host.connect();
        executor.mailbox.spawn(main(host.clone(), store.clone(), settings, restores));
        Self { host, executor, store }
    }

    pub fn take_turn(&self, end_ms: i64) {
        if !self.host.is_dead() {
            let _logs = tracing::info_span!("node", id = self.host.node).entered();
            self.executor.take_turn(end_ms, self.host.death.notified());
        }
    }

    /// As on SIGTERM.
    pub fn stop(&self) {
        let (host, server) = (self.host.clone(), self.host.server().expect("a process that serves"));
        *host.phase.lock() = Phase::Stopping;
        host.model().points.has_stopped_node |= host.world.is_replicated();
        self.executor.mailbox.spawn(async move {
            server.hand_over().await;
            host.is_deserted.store(true, SeqCst);
            let stopped = server.stop().await;
            assert!(stopped.is_ok() || host.is_dead() || host.disk_faults.lock().has_struck(), "{stopped:?}");
            host.world.log.count("clean stops", 1);
            *host.phase.lock() = Phase::Stopped;
        });
    }
}

async fn main(host: Arc<Host>, store: FaultyStore, settings: Settings, restores: bool) {
    let bucket = store.bucket();
    host.store_clock.get_or_init(|| bucket.store_clock().clone());
    let end = match Server::start(&host, settings, bucket, restores).await {
        Err(reason) => Phase::Refused(reason),
        Ok(_) if host.is_dead() => return,
        Ok(server) => {
            host.world.log.note((host.node, "serves"));
            (*host.server.lock(), *host.phase.lock()) = (Some(server.clone()), Phase::Serving);
            Session::of(&host).expect("a server").check_recovery();
            Phase::Failed(server.failed().await)
        }
    };
    *host.phase.lock() = end;
}

impl Drop for Process {
    fn drop(&mut self) {
        self.host.is_dead.store(true, SeqCst);
        self.host.reset.notify_waiters();
        // It holds the host, and late requests may hold the connection.
        drop(self.host.server.lock().take());
        self.store.heal();
        self.store.die_after(0);
    }
}

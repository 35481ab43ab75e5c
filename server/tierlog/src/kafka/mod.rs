//! The Kafka listeners.

mod api;
mod connection;
mod frames;
mod link;
mod login;
mod memory;
pub mod output;
mod quotas;
mod stuck;
mod window;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use memory::RequestMemory;
use quotas::Accounts;
use stuck::StuckConnections;
use tierlog_broker::Broker;
use tierlog_node::Pool;
use tierlog_settings::{Address, BrokerConfig};
use tierlog_wire::SUPPORTED;
use tierlog_wire::messages::ApiKey;
use tierlog_wire::sessions::Sessions;
use tokio::net::TcpListener;

use crate::net::{Door, Passwords, Tls};
use crate::peer::PeerNetwork;

/// Above every API key that Kafka has.
const API_KEYS: usize = 256;

/// What all connections share, those of HTTP included.
pub struct Server {
    pub broker: Arc<Broker>,
    pub door: Door,
    pub http_door: Door,
    pub tls: Option<Arc<Tls>>,
    pub peers: Option<Arc<PeerNetwork>>,
    pub passwords: Passwords,
    pub accounts: Accounts,
    pub fetch_sessions: Arc<Sessions>,
    requests: [AtomicU64; API_KEYS],
    pub request_memory: RequestMemory,
    pub is_stopping: AtomicBool,
    stuck: Arc<StuckConnections>,
}

impl Server {
    pub fn new(broker: Arc<Broker>, tls: Option<Arc<Tls>>, peers: Option<Arc<PeerNetwork>>) -> Self {
        let config = broker.node.config();
        Self {
            door: Door::new(config.max_connections, broker.clone()),
            http_door: Door::new(config.connections.max_http, broker.clone()),
            tls,
            peers,
            passwords: Passwords::new(broker.clone()),
            accounts: Accounts::new(config.connections.quota_burst_seconds),
            fetch_sessions: Arc::new(Sessions::new(config.fetch_session_slots)),
            requests: [const { AtomicU64::new(0) }; _],
            request_memory: RequestMemory::new(config.queued_request_bytes, config.max_request_bytes),
            is_stopping: AtomicBool::new(false),
            stuck: Arc::default(),
            broker,
        }
    }

    fn count(&self, api: ApiKey) {
        self.requests[api as usize].fetch_add(1, Relaxed);
    }

    pub fn request_counts(&self) -> impl Iterator<Item = (ApiKey, u64)> {
        SUPPORTED.iter().map(|api| (api.key, self.requests[api.key as usize].load(Relaxed)))
    }

    /// Serves connections until `stop` completes, and returns once all of them are closed. The `listeners` are in the
    /// order of the settings.
    pub async fn serve_until<T>(self: &Arc<Self>, listeners: Vec<TcpListener>, stop: impl Future<Output = T>) -> T {
        self.broker.node.spawn(Pool::Control, self.stuck.clone().sweep(self.broker.node.clone()));
        let stop = async {
            let reason = stop.await;
            self.is_stopping.store(true, Relaxed);
            reason
        };
        self.door.admit_until(listeners, |arrival| connection::serve(self.clone(), arrival), stop).await
    }
}

/// An address at which a client on this machine finds the listener.
pub fn reachable_address(config: &BrokerConfig) -> Address {
    config.listeners[0].reachable_address()
}

//! Internal to tierlog: what all parts of a running node share.
//!
//! [`NodeContext`] has the settings, the storage, the threads and the way to other nodes, and knows none of the parts.

mod data_dir;
mod error;
pub mod fence;
mod internal;
mod job;
mod peers;
mod rpc;
mod tasks;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(test)]
mod tests;
mod watched;

use std::fmt::Display;
use std::sync::{Arc, OnceLock};

use tierlog_cluster::quorum::Store;
use tierlog_cluster::{Metadata, NodeId};
use tierlog_hot::Clock;
use tierlog_hot::disk::Disk;
use tierlog_settings::{BrokerConfig, Dynamic, Settings};
use tierlog_tier::bucket::Bucket;
use tierlog_tier::journal::Epoch;
use tierlog_tier::{Compression, Tier, TierConfig, TierError, blocking};
use tierlog_wire::ResponseError;
use tokio::time::Instant;
use uuid::Uuid;

pub use data_dir::{DataDir, open_data_dirs, random_id};
pub use error::{ApiError, PeerError, StartError};
pub use internal::{
    INTERNAL_REPLICAS, OFFSETS_TOPIC, SCHEMAS_TOPIC, SHARDS, TRANSACTIONS_TOPIC, internal_topic_shape, is_internal,
    kept_on_disk, user_topic, wanted_replicas,
};
pub use job::{Job, Run};
pub use peers::{Lane, Network, Peers};
pub use rpc::{Answer, PeerCall};
pub use tasks::{Pool, Runtimes, amortized_pause};
pub use watched::Watched;

/// All that a node needs of the outside.
pub struct Environment {
    pub clock: Arc<dyn Clock>,
    pub disk: Arc<dyn Disk>,
    pub bucket: Bucket,
    pub runtimes: Runtimes,
    /// The way to other nodes, if there is a peer listener.
    pub network: Option<Arc<dyn Network>>,
    /// The sizes that no setting governs.
    pub tier_config: TierConfig,
}

/// How far requests on this node see the metadata.
#[derive(Debug, Clone, Copy, Default)]
pub struct Applied {
    pub version: u64,
    /// Whether the replicas have been opened, and given their roles.
    pub has_replicas: bool,
}

pub struct NodeContext {
    pub settings: Settings,
    pub tier: Arc<Tier>,
    pub data_dirs: Vec<Arc<DataDir>>,
    /// This node's copy of the metadata log. Its state may be ahead of `applied`.
    pub store: Store,
    pub applied: Watched<Applied>,
    /// `None` without a peer listener.
    pub peers: Option<Peers>,
    /// Names this process.
    pub incarnation: Uuid,
    is_read_replica: bool,
    started: Instant,
    runtimes: Runtimes,
    handlers: rpc::Handlers,
    is_stopped: Arc<Watched<bool>>,
    /// Why the service must stop at once.
    failure: OnceLock<String>,
    /// Set once the disk has noted what it has to about that.
    has_failed: Watched<bool>,
}

impl NodeContext {
    /// Locks the data directories, and reads the metadata from them. Writes nothing else, but what a power cut has taken.
    pub async fn open(
        settings: Settings,
        environment: Environment,
        is_read_replica: bool,
    ) -> Result<Arc<Self>, StartError> {
        let Environment { clock, disk, bucket, runtimes, network, tier_config } = environment;
        let config = settings.broker();
        let (opened_disk, paths, id) = (disk.clone(), config.data_dirs.clone(), config.node_id);
        let (data_dirs, store) = blocking(move || open_data_dirs(&opened_disk, &paths, id)).await?;
        let peers = network.map(|network| Peers::new(network, store.clone(), config.cluster.clone()));
        let (cache_bytes, delete_delay_ms, is_replicated) =
            (config.cache_bytes, config.delete_delay_ms, peers.is_some());
        let compression = if config.compresses_segments { Compression::Zstd } else { Compression::None };
        let tier_config = TierConfig { cache_bytes, compression, delete_delay_ms, is_replicated, ..tier_config };
        let tier = Tier::new(bucket, data_dir::watched(disk, &data_dirs), clock, tier_config);
        tier.download_on(runtimes.background.clone());
        Ok(Arc::new(Self {
            settings,
            tier,
            data_dirs,
            store,
            applied: Watched::default(),
            peers,
            incarnation: random_id(),
            is_read_replica,
            started: Instant::now(),
            runtimes,
            handlers: rpc::Handlers::default(),
            is_stopped: Arc::default(),
            failure: OnceLock::new(),
            has_failed: Watched::default(),
        }))
    }

    pub fn config(&self) -> &BrokerConfig {
        self.settings.broker()
    }

    pub fn id(&self) -> NodeId {
        self.config().node_id
    }

    /// Whether the service has other nodes.
    pub fn is_cluster(&self) -> bool {
        self.store.state().is_cluster()
    }

    pub fn has_offline_dir(&self) -> bool {
        self.data_dirs.iter().any(|dir| dir.failure().is_some())
    }

    pub fn is_read_replica(&self) -> bool {
        self.is_read_replica
    }

    /// Refuses, for good, on a read replica.
    pub fn check_writable(&self) -> Result<(), ApiError> {
        if self.is_read_replica { Err(ApiError::read_only()) } else { Ok(()) }
    }

    /// The broker-level overrides made through the Kafka API.
    pub fn dynamic(&self, metadata: &Metadata) -> Dynamic {
        let node = metadata.node_configs.get(&self.id()).cloned().unwrap_or_default();
        Dynamic { cluster: metadata.cluster_config.clone(), node }
    }

    /// What a leader in `leader_epoch` writes to the bucket as.
    pub fn epoch(&self, leader_epoch: i32) -> Epoch {
        let metadata = self.store.state();
        Epoch { generation: metadata.generation, leader: leader_epoch, start: metadata.start_number() }
    }

    pub fn now_ms(&self) -> i64 {
        self.tier.clock.now_ms()
    }

    /// For intervals and arrivals.
    pub fn steady_ms(&self) -> i64 {
        self.tier.clock.steady_ms()
    }

    /// For time-outs between nodes.
    pub fn uptime_ms(&self) -> u64 {
        self.started.elapsed().as_millis() as u64
    }

    /// Returns once requests on this node see the metadata's `version`.
    pub async fn await_applied(&self, version: u64) -> Result<(), ApiError> {
        tokio::select! {
            biased;
            _ = self.applied.until(|applied| applied.version >= version) => Ok(()),
            () = self.tasks_stopped() => self.check_in_service().and(Err(ApiError::not_leader("this node is stopping"))),
        }
    }

    /// Ends the service because the bucket is not its own any more.
    pub fn self_fence(&self, error: &TierError) {
        let reason = match error {
            TierError::Fenced(prefix) => format!(
                "another tierlog process has taken over {prefix} in the bucket, or this data directory is an older copy"
            ),
            error => error.to_string(),
        };
        if self.failure().is_none() {
            tracing::error!(%reason, "the bucket is not this server's any more; stopping");
        }
        self.end_service(&reason, matches!(error, TierError::Superseded(_) | TierError::Fenced(_)));
    }

    pub fn leave_service(&self, reason: &dyn Display) {
        self.end_service(&reason.to_string(), false);
    }

    /// Ends all work for good. Nothing is acknowledged, and no data on disk is changed, from here on.
    fn end_service(&self, reason: &str, is_superseded: bool) {
        if self.failure.set(reason.into()).is_err() {
            return;
        }
        self.tier.close();
        self.stop_tasks();
        // It blocks this thread, since the process exits on the news.
        if is_superseded && self.store.state().bucket_url.as_deref() == Some(self.tier.bucket.url()) {
            fence::store(&self.tier, &self.data_dirs, reason);
        }
        self.has_failed.set(true);
    }

    /// Why the service has ended, if it has.
    pub fn failure(&self) -> Option<&str> {
        self.failure.get().map(String::as_str)
    }

    pub fn check_in_service(&self) -> Result<(), ApiError> {
        self.failure().map_or(Ok(()), |reason| Err(ApiError::new(ResponseError::NotController, reason)))
    }

    /// Completes, with the reason, if this node must stop at once: the bucket is not its own, or it has no place in
    /// the cluster.
    pub async fn failed(&self) -> StartError {
        self.has_failed.until(|has_failed| *has_failed).await;
        StartError(self.failure().unwrap_or_default().into())
    }
}

/// A measure of trouble that may leave something out. What was seen is then a lower bound, which is worth showing
/// unless it is zero.
pub fn at_least<N: Default + PartialEq>(seen: N, is_complete: bool) -> Option<N> {
    (is_complete || seen != N::default()).then_some(seen)
}

//! Internal to tierlog: the log in the bucket, and reads that span both tiers.
//!
//! [`TieredLog`] is one partition across disk and bucket. [`Tier`] is what all partitions share.

pub mod audit;
mod blocking;
pub mod bucket;
pub mod clock;
mod cold;
mod draft;
mod error;
mod folder;

pub mod journal;
mod log;
pub mod manifest;
pub mod point;
mod segment;
mod stall;
mod stranded;
#[cfg(any(test, feature = "testing"))]
pub mod testing;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

pub use blocking::{blocking, spawn_blocking, spawn_on};
pub use cold::{Miss, PendingLoad, ReadRequest};
pub use error::{TierError, reread};
pub use folder::Folder;

pub use log::import::{Importer, PlannedSegment};
pub use log::{
    Base, Capture, FilteredRead, History, LocalRetention, LogCopy, Mismatch, Piece, Read, Rebuild, Records, Retention,
    Status, TieredLog,
};
pub use segment::{Compression, NewSegment, SegmentEnd, SegmentIndex, SegmentWriter};
pub use stall::{DiskLock, call_inline, has_inline_calls};
pub use stranded::{Comparison, Divergence, EpochSpan, LocalLog, LocalTopic, Tail};
use tierlog_hot::Clock;
use tierlog_hot::disk::Disk;

use crate::bucket::Bucket;
use crate::clock::ClockGuard;
use crate::cold::Cold;

#[derive(Debug, Clone, Copy)]
pub struct TierConfig {
    /// The budget for cached chunks and indexes, read-ahead, and cold records on their way to clients.
    pub cache_bytes: u64,
    /// How long a retired object stays readable.
    pub delete_delay_ms: i64,
    /// The size at which a chunk is full.
    pub chunk_bytes: usize,
    /// Of the segments that are written.
    pub compression: Compression,
    /// The most entries in a manifest's root, and in one of its pages.
    pub page_entries: usize,
    /// A smaller segment goes into a restore point's tails, since it is not worth requests of its own there.
    pub min_staged_bytes: u64,
    /// Whether logs may have other replicas, and so must be able to go back without the bucket.
    pub is_replicated: bool,
}

impl Default for TierConfig {
    fn default() -> Self {
        Self {
            cache_bytes: 256 << 20,
            delete_delay_ms: 15 * 60_000,
            chunk_bytes: 256 << 10,
            compression: Compression::Zstd,
            page_entries: 128,
            min_staged_bytes: 4 << 20,
            is_replicated: false,
        }
    }
}

#[derive(Debug)]
pub struct Tier {
    pub bucket: Bucket,
    pub disk: Arc<dyn Disk>,
    pub clock: Arc<dyn Clock>,
    /// The same, for those who tell it of witnesses.
    pub clock_guard: Arc<ClockGuard>,
    pub config: TierConfig,
    cold: Cold,
    is_closed: AtomicBool,
}

impl Tier {
    pub fn new(bucket: Bucket, disk: Arc<dyn Disk>, clock: Arc<dyn Clock>, config: TierConfig) -> Arc<Self> {
        let clock_guard = Arc::new(ClockGuard::new(clock, bucket.store_clock().clone()));
        let cold = Cold::new(bucket.clone(), config.cache_bytes);
        Arc::new(Self { cold, bucket, disk, clock: clock_guard.clone(), clock_guard, config, is_closed: false.into() })
    }

    /// Keeps the copying and checking of downloads off the threads that answer clients. Only the first call counts.
    pub fn download_on(&self, runtime: tokio::runtime::Handle) {
        self.cold.download_on(runtime);
    }

    /// What was stamped by this time has surely waited for `delay_ms`. Without a delay, no clock is asked.
    fn cutoff_ms(&self, delay_ms: i64) -> i64 {
        if delay_ms == 0 { i64::MAX } else { self.clock.earliest_ms().saturating_sub(delay_ms) }
    }

    /// Closes every log at once, for good.
    pub fn close(&self) {
        self.is_closed.store(true, SeqCst);
    }

    /// Releases what cold readers have abandoned. Call it about once a second.
    pub fn release_idle(&self) {
        self.cold.release_idle();
    }

    /// How much of the cold-read budget is in use.
    pub fn cold_memory_bytes(&self) -> u64 {
        self.cold.memory_bytes()
    }
}

/// The result of a task that nobody aborts.
pub async fn joined<T>(task: impl Future<Output = Result<T, tokio::task::JoinError>>) -> T {
    match task.await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and is about to drop the caller too.
        Err(Err(_)) => std::future::pending().await,
    }
}

//! The node's threads, and running work on them until it stops.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use tierlog_tier::{TierError, joined, spawn_on};
use tokio::runtime::Handle;

use crate::NodeContext;
use crate::job::Run;

/// Damage does not heal by itself, and each attempt may read a whole log to get to it.
const DAMAGE_BACKOFF: Duration = Duration::from_secs(900);

#[derive(Debug, Clone, Copy)]
pub enum Pool {
    /// Raft, heartbeats and watchdogs. Nothing here waits for a disk or a client.
    Control,
    /// Clients and replication.
    Network,
    /// Uploads, downloads and housekeeping.
    Background,
    /// Compaction and export, on threads that yield to all others.
    LowPriority,
}

/// One for each [`Pool`].
#[derive(Clone)]
pub struct Runtimes {
    pub control: Handle,
    pub network: Handle,
    pub background: Handle,
    pub low_priority: Handle,
}

impl Runtimes {
    /// The calling runtime for everything.
    pub fn current() -> Self {
        let current = Handle::current;
        Self { control: current(), network: current(), background: current(), low_priority: current() }
    }

    fn of(&self, pool: Pool) -> &Handle {
        match pool {
            Pool::Control => &self.control,
            Pool::Network => &self.network,
            Pool::Background => &self.background,
            Pool::LowPriority => &self.low_priority,
        }
    }
}

impl NodeContext {
    /// Runs `work` until it ends or the tasks are stopped.
    pub fn spawn(&self, pool: Pool, work: impl Future<Output = ()> + Send + 'static) {
        let is_stopped = self.is_stopped.clone();
        spawn_on(self.runtimes.of(pool), async move {
            tokio::select! {
                biased;
                _ = is_stopped.until(|is_stopped| *is_stopped) => {}
                () = work => {}
            }
        });
    }

    /// Runs `work` to its end, even if the caller goes away or the tasks are stopped.
    pub async fn detached<T: Send + 'static>(&self, pool: Pool, work: impl Future<Output = T> + Send + 'static) -> T {
        joined(spawn_on(self.runtimes.of(pool), work)).await
    }

    /// Cancels all that was [spawned](Self::spawn).
    pub fn stop_tasks(&self) {
        self.is_stopped.set(true);
    }

    pub async fn tasks_stopped(&self) {
        self.is_stopped.until(|is_stopped| *is_stopped).await;
    }

    /// Runs `work` in the background; after a success the job pauses for `pause`.
    pub fn run_job(
        self: &Arc<Self>,
        run: Run,
        what: impl Display + Send + 'static,
        pause: Duration,
        work: impl Future<Output = Result<(), TierError>> + Send + 'static,
    ) {
        let node = self.clone();
        self.spawn(Pool::Background, async move { node.end_job(run, what, pause, work.await) });
    }

    pub fn end_job(&self, run: Run, what: impl Display, pause: Duration, outcome: Result<(), TierError>) {
        match outcome {
            Ok(()) | Err(TierError::Closed) => run.succeed(pause),
            Err(error) => {
                let usual_backoff = Duration::from_millis(self.config().tier_interval_ms);
                let is_news = run.fail(&error, if error.is_damage() { DAMAGE_BACKOFF } else { usual_backoff });
                match error {
                    TierError::Fenced(_) if !self.is_cluster() => self.self_fence(&error),
                    // In a cluster, it is a new leader that this node is about to hear of.
                    TierError::Fenced(_) if is_news => tracing::info!("leaving it to the next leader to {what}"),
                    _ if is_news => tracing::warn!(%error, "cannot {what}; will try again"),
                    _ => {}
                }
            }
        }
    }
}

/// How long to pause after a pass over `items` things, so that repeating it costs a fixed share of the time. Many
/// changes in a row then share passes, and their cost grows with their number, not with its square.
pub fn amortized_pause(items: usize) -> Duration {
    Duration::from_millis(5) + Duration::from_micros(100) * items.min(10_000) as u32
}

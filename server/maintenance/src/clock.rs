//! Gives the clock's guard the time of the last run, and reports what it finds.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tierlog_hot::LogError;
use tierlog_hot::format::{self, Document};
use tierlog_node::{Job, NodeContext};
use tierlog_replication::Topics;
use tierlog_tier::clock::{Skew, Witness};
use tierlog_tier::{DiskLock, blocking};

const FILE: &str = "clock.state";
const SAVE_PAUSE: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
struct LastRun {
    believed_ms: i64,
}

impl Document for LastRun {
    const KIND: &'static str = "clock";
    const VERSION: u32 = 1;

    fn is_plausible(&self) -> bool {
        format::are_plausible([self.believed_ms])
    }
}

pub struct ClockFile {
    node: Arc<NodeContext>,
    saving: Job,
    /// Held while the file is written.
    file: DiskLock<()>,
    logged: Mutex<Option<Witness>>,
}

impl ClockFile {
    pub(crate) fn new(node: Arc<NodeContext>) -> Arc<Self> {
        Arc::new(Self { node, saving: Job::default(), file: DiskLock::default(), logged: Mutex::default() })
    }

    fn path(&self) -> PathBuf {
        self.node.data_dirs[0].path.join(FILE)
    }

    /// Returns whether the last run has left its time.
    pub async fn resume(&self) -> Result<bool, LogError> {
        let (disk, path) = (self.node.tier.disk.clone(), self.path());
        let last_run = match blocking(move || format::load::<LastRun>(&*disk, &path)).await {
            Err(error @ LogError::UnknownVersion { .. }) => return Err(error),
            loaded => loaded.unwrap_or_else(|error| {
                tracing::warn!(%error, "cannot compare the clock with that of the last run");
                None
            }),
        };
        Ok(last_run.inspect(|it| self.node.tier.clock_guard.resume(it.believed_ms)).is_some())
    }

    /// Without the last run's time, as after a restore, the arrival of the newest record stands for it.
    pub fn resume_from_logs(&self, topics: &Topics) {
        let logs = topics.all().flat_map(|topic| topic.replicas()).map(|partition| partition.log());
        if let Some(arrival_ms) = logs.filter_map(|log| log.last_arrival_ms()).max() {
            self.node.tier.clock_guard.resume(arrival_ms);
            self.node.tier.clock_guard.review();
        }
        self.node.tier.clock_guard.set_awaits_past(false);
    }

    /// A failure only makes the next start take longer to believe its clock.
    pub async fn save(self: &Arc<Self>) {
        // An earlier write may be stuck there.
        if self.node.data_dirs[0].failure().is_some() {
            return;
        }
        let this = self.clone();
        let saving = blocking(move || {
            let (_file, believed_ms) = (this.file.lock(), this.node.tier.clock_guard.believed_ms());
            format::store(&*this.node.tier.disk, &this.path(), &LastRun { believed_ms })
        });
        if let Err(error) = saving.await {
            tracing::debug!(%error, "cannot note the time");
        }
    }

    pub(crate) fn tend(self: &Arc<Self>) {
        let guard = &self.node.tier.clock_guard;
        guard.review();
        let skew = guard.skew();
        let witness = skew.map(|skew| skew.witness);
        if std::mem::replace(&mut *self.logged.lock(), witness) != witness {
            log_skew(skew);
        }
        let Some(run) = self.saving.begin() else { return };
        let this = self.clone();
        self.node.run_job(run, "note the time", SAVE_PAUSE, async move {
            this.save().await;
            Ok(())
        });
    }
}

fn log_skew(skew: Option<Skew>) {
    let Some(skew) = skew else { return tracing::info!("the clock is believed again") };
    let (ahead_ms, other) = (skew.ahead_ms, skew.witness.description());
    if skew.is_catching_up() {
        return tracing::info!(gap_ms = ahead_ms, "time has jumped, as after downtime; expiry catches up gradually");
    }
    tracing::warn!(ahead_ms, "the clock differs from {other}; whatever expires goes by the earlier of the two");
}

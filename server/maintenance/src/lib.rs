//! Internal to tierlog: when to take a restore point, upload, evict, expire, compact and export. It knows no requests.
//!
//! The `scheduler` visits the partitions that have changed, and the others ever more rarely. A visit is cheap and makes
//! no request; whatever is due runs as a job of its own, so that a bucket which hangs delays neither rolls nor eviction.
//! How each job is done is for `tierlog_tier` and `tierlog_compactor`.

mod cleaning;
mod clock;
mod compression;
mod export;
mod export_state;
mod flush;
mod jobs;
mod leaders;
mod points;
mod purge;
mod relief;
mod scheduler;
mod successors;
mod survey;
#[cfg(test)]
mod tests;
mod tiering;
mod uploads;

use std::sync::Arc;

use tierlog_controller::{Controller, Ownership};
use tierlog_coordinator::Transactions;
use tierlog_node::Pool;
use tierlog_registry::Registry;
use tierlog_replication::ReplicaManager;

use crate::scheduler::Scheduler;
use crate::tiering::Tiering;

pub use cleaning::{Cleaning, Compacted, compaction_wait_ms};
pub use clock::ClockFile;
pub use export::{ExportStatus, Exports};
pub use export_state::{Export, ExportTable};
pub use flush::{Flushed, Flusher};
pub use jobs::JobTable;
pub use leaders::ask_leaders;
pub use points::RestorePoints;
pub use purge::Purges;
pub use survey::{CleaningStatus, PartitionView, Span, Survey};
pub use uploads::Uploads;

pub struct Maintenance {
    pub clock: Arc<ClockFile>,
    pub jobs: Arc<JobTable>,
    pub export_table: Arc<ExportTable>,
    pub survey: Arc<Survey>,
    pub points: Arc<RestorePoints>,
    pub uploads: Arc<Uploads>,
    pub flusher: Arc<Flusher>,
    pub exports: Arc<Exports>,
    pub cleaning: Arc<Cleaning>,
    pub purges: Arc<Purges>,
    replicas: Arc<ReplicaManager>,
    ownership: Arc<Ownership>,
}

impl Maintenance {
    pub fn new(
        replicas: Arc<ReplicaManager>,
        controller: Arc<Controller>,
        ownership: Arc<Ownership>,
        transactions: Arc<Transactions>,
        registry: Arc<Registry>,
    ) -> Self {
        let (jobs, export_table) = (JobTable::new(replicas.node.clone()), ExportTable::new(replicas.clone()));
        let survey = Survey::new(replicas.clone(), jobs.clone(), export_table.clone());
        let points = RestorePoints::new(replicas.clone(), controller.clone(), ownership.clone(), transactions.clone());
        let uploads = Uploads::new(replicas.clone(), ownership.clone(), points.clone());
        let flusher = Flusher::new(uploads.clone(), transactions);
        let exports = Exports::new(export_table.clone(), survey.clone(), flusher.clone(), controller.clone(), registry);
        let cleaning = Cleaning::new(jobs.clone(), exports.clone());
        let (clock, purges) = (ClockFile::new(replicas.node.clone()), Purges::new(exports.clone()));
        Self {
            clock,
            jobs,
            export_table,
            survey,
            points,
            uploads,
            flusher,
            exports,
            cleaning,
            purges,
            replicas,
            ownership,
        }
    }

    pub fn start(&self) {
        let tiering =
            Tiering::new(self.jobs.clone(), self.uploads.clone(), self.exports.clone(), self.cleaning.clone());
        let scheduler = Scheduler::new(
            self.replicas.clone(),
            self.ownership.clone(),
            tiering,
            self.clock.clone(),
            self.purges.clone(),
        );
        self.replicas.node.spawn(Pool::Background, scheduler.run());
    }
}

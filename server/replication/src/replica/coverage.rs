//! How much of a leader's log the last restore point has, and the writes that wait for the next.

use std::sync::Arc;
use std::time::Duration;

use tierlog_node::ApiError;
use tierlog_wire::ResponseError;

use super::{Replica, Shared};

/// For the coordinators' writes. A client's ends with its own time-out.
const POINT_TIMEOUT: Duration = Duration::from_secs(30);

/// What a restore point takes of a partition.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Coverage {
    pub end_offset: i64,
    /// Every transaction with a record below it has its marker below the end.
    pub stable_offset: i64,
    pub retained_offset: i64,
    pub start_offset: i64,
    /// Where the manifest ended. When that moves, tails can go, which is never urgent.
    pub uploaded_offset: i64,
}

/// While it lives, restore points are taken as fast as they may be.
pub struct PointDemand(Arc<Shared>);

impl PointDemand {
    pub(crate) fn new(shared: Arc<Shared>) -> Self {
        shared.point_demands.update(|count| *count += 1);
        Self(shared)
    }
}

impl Drop for PointDemand {
    fn drop(&mut self) {
        self.0.point_demands.update(|count| *count -= 1);
    }
}

impl Replica {
    /// What a point would take just now.
    pub fn committed_extent(&self) -> Coverage {
        // The high watermark comes last, so that it is at or beyond the others.
        let (uploaded_offset, retained_offset) = (self.log.manifest().end_offset, self.log.retained_offset());
        let (start_offset, stable_offset) = (self.log.start_offset(), self.decided_offset());
        let end_offset = self.high_watermark().max(stable_offset);
        Coverage { end_offset, stable_offset, retained_offset, start_offset, uploaded_offset }
    }

    /// Whether its high watermark is beyond all that an earlier leader can have acknowledged.
    pub fn has_committed_inheritance(&self) -> bool {
        self.high_watermark() >= self.inherited_offset()
    }

    /// `None` until a point has been taken in this leader's time.
    pub fn coverage(&self) -> Option<Coverage> {
        *self.coverage.lock()
    }

    pub fn set_coverage(&self, coverage: Option<Coverage>) {
        *self.coverage.lock() = coverage;
        self.wake_commits();
    }

    /// The manifest may grow up to this offset.
    pub fn upload_limit(&self) -> i64 {
        self.coverage().map_or(0, |it| it.stable_offset).max(self.log.upload_offset())
    }

    /// A restore would have the records below this offset.
    pub fn covered_offset(&self) -> i64 {
        self.coverage().map_or(0, |it| it.end_offset).max(self.log.manifest().end_offset)
    }

    /// About how many bytes of the active segment lie beyond that.
    pub fn uncovered_active_bytes(&self) -> u64 {
        let (covered_offset, active) = (self.covered_offset(), self.active_segment());
        let records = (active.end_offset - active.base_offset).max(1);
        (active.bytes as f64 * (active.end_offset - covered_offset).clamp(0, records) as f64 / records as f64) as u64
    }

    /// Waits for a restore point with the committed records below `offset`.
    pub(super) async fn covered_to(&self, offset: i64) -> Result<(), ApiError> {
        self.await_point(|| self.covered_offset() >= offset).await
    }

    /// Waits until a restore would not serve the records below `offset`.
    pub(crate) async fn deletion_covered(&self, offset: i64) -> Result<(), ApiError> {
        // An undelete may have come meanwhile.
        let offset = || offset.min(self.log.start_offset());
        let covered = || self.coverage().map_or(0, |it| it.start_offset).max(self.log.manifest().served_offset());
        self.await_point(|| covered() >= offset()).await
    }

    async fn await_point(&self, is_done: impl Fn() -> bool) -> Result<(), ApiError> {
        // A restore takes none, and is done again if its disk is lost.
        if is_done() || self.shared.node.store.state().is_restoring {
            return Ok(());
        }
        let _demand = PointDemand::new(self.shared.clone());
        let waiting = async {
            loop {
                let progress = self.progress();
                if is_done() {
                    return Ok(());
                }
                self.log.check_usable()?;
                self.check_not_fenced()?;
                progress.await;
            }
        };
        let late = |_| ApiError::new(ResponseError::RequestTimedOut, "it has not reached the bucket yet");
        tokio::time::timeout(POINT_TIMEOUT, waiting).await.map_err(late)?
    }
}

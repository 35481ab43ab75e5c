//! Holds commits back while a restore point notes where the partitions end.
//!
//! A commit that was prepared before the hold has all its records below those ends, and one that was completed before it
//! has all its markers there. So it is enough that neither is stored meanwhile: nobody waits for the commits under way.

use tierlog_node::Watched;
use tokio::time::{Instant, timeout_at};

/// Each hold has an id, and a time at which it ends by itself.
#[derive(Default)]
pub struct CommitHold(Watched<Option<(u64, Instant)>>);

impl CommitHold {
    pub fn begin(&self, id: u64, until: Instant) {
        self.0.set(Some((id, until)));
    }

    /// Returns whether it has lasted until now.
    pub fn release(&self, id: u64) -> bool {
        self.0.update(|hold| hold.take_if(|(held, _)| *held == id)).is_some_and(|(_, until)| Instant::now() < until)
    }

    pub(super) async fn pass(&self) {
        while let hold @ Some((_, until)) = self.0.get().filter(|(_, until)| Instant::now() < *until) {
            timeout_at(until, self.0.until(|now| *now != hold)).await.ok();
        }
    }
}

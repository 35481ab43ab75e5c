//! Transaction verification (KIP-890): keeps a partition's writes and markers in order although their coordinator may be on another node.
//!
//! A write that was verified must not land behind the marker of its transaction, so a marker voids the verifications under
//! way. A marker that was delayed must not end the next transaction, so each carries the [`Stamp`] of its decision, and
//! is dropped if a later one has verified a write.

use std::collections::BTreeMap;
use std::sync::Arc;

use tierlog_node::ApiError;
use tierlog_tier::DiskLock;
use tierlog_wire::ResponseError;
use tokio::sync::OwnedRwLockReadGuard;

use super::Replica;

/// How far a transactional id's record had got: the coordinator's leader epoch, and an offset of its log.
pub type Stamp = (i32, i64);

/// By producer id, since its last marker.
#[derive(Default)]
pub(super) struct Verifications(DiskLock<BTreeMap<i64, Verification>>);

#[derive(Default)]
struct Verification {
    token: Arc<()>,
    /// The latest under which a write has landed.
    stamp: Option<Stamp>,
}

/// The right to one write in a transaction.
pub struct VerificationGuard {
    partition: Arc<Replica>,
    producer_id: i64,
    token: Arc<()>,
    pub stamp: Option<Stamp>,
    /// Keeps a coordinator on this node from ending the transaction.
    pub gate: Option<OwnedRwLockReadGuard<()>>,
}

impl VerificationGuard {
    /// Call it before asking the coordinator.
    pub fn begin(partition: &Arc<Replica>, producer_id: i64) -> Self {
        let token = partition.verifications.0.lock().entry(producer_id).or_default().token.clone();
        Self { partition: partition.clone(), producer_id, token, stamp: None, gate: None }
    }

    pub fn is_for(&self, replica: &Arc<Replica>) -> bool {
        Arc::ptr_eq(&self.partition, replica)
    }

    /// Runs `append`, which writes to the replica, unless a marker has come in between.
    pub fn write<T>(&self, append: impl FnOnce() -> T) -> Result<T, ApiError> {
        let mut verifications = self.partition.verifications.0.lock();
        let verification = verifications.get_mut(&self.producer_id).filter(|it| Arc::ptr_eq(&it.token, &self.token));
        let ended =
            || ApiError::new(ResponseError::ConcurrentTransactions, "a transaction of this producer has just ended");
        let verification = verification.ok_or_else(ended)?;
        verification.stamp = verification.stamp.max(self.stamp);
        Ok(append())
    }
}

impl Drop for VerificationGuard {
    fn drop(&mut self) {
        let mut verifications = self.partition.verifications.0.lock();
        let is_unused = |it: &Verification| Arc::ptr_eq(&it.token, &self.token) && it.stamp.is_none();
        if verifications.get(&self.producer_id).is_some_and(is_unused) && Arc::strong_count(&self.token) == 2 {
            verifications.remove(&self.producer_id);
        }
    }
}

impl Replica {
    /// A marker with this stamp is stale once the producer has written under a later one.
    pub fn latest_stamp(&self, producer_id: i64) -> Stamp {
        self.verifications.0.lock().get(&producer_id).and_then(|verification| verification.stamp).unwrap_or((-1, -1))
    }

    /// Runs `append`, which writes a marker, unless that is stale. An operator's has no stamp.
    pub fn write_marker<T>(
        &self,
        producer_id: i64,
        stamp: Option<Stamp>,
        append: impl FnOnce() -> Result<T, ApiError>,
    ) -> Result<Option<T>, ApiError> {
        let mut verifications = self.verifications.0.lock();
        if stamp.is_some() && verifications.get(&producer_id).is_some_and(|verification| verification.stamp > stamp) {
            return Ok(None);
        }
        let appended = append()?;
        verifications.remove(&producer_id);
        Ok(Some(appended))
    }
}

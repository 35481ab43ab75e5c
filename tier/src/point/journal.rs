//! The journal of restore points, and the removal of tails that none lists.
//!
//! A tail that the current point lacks can never be listed again, provided that its writer is this one or an earlier one,
//! and that no point is being taken. It is deleted at the sweep after the one that finds it.

use std::collections::HashSet;
use std::sync::Arc;

use futures::TryStreamExt;

use super::{RestorePoint, TAILS_PREFIX, TailObject};
use crate::journal::{Epoch, Journal};
use crate::{Tier, TierError};

pub const POINTS_PREFIX: &str = "points";

#[derive(Debug)]
pub struct PointJournal {
    tier: Arc<Tier>,
    pub epoch: Epoch,
    journal: Journal<RestorePoint>,
    /// The keys that the last sweep found unlisted.
    condemned: Vec<String>,
}

impl Tier {
    /// The current point, whoever took it. Without any, it lists nothing.
    pub async fn read_point(&self) -> Result<Arc<RestorePoint>, TierError> {
        let mut journal = Journal::new(self.bucket.clone(), self.clock.clone(), POINTS_PREFIX.into(), Epoch::default());
        Ok(journal.read().await?.map(|entry| entry.state).unwrap_or_default())
    }
}

impl PointJournal {
    pub fn new(tier: Arc<Tier>, epoch: Epoch) -> Self {
        let journal = Journal::new(tier.bucket.clone(), tier.clock.clone(), POINTS_PREFIX.into(), epoch);
        Self { tier, epoch, journal, condemned: Vec::new() }
    }

    /// The current point, with every earlier writer fenced.
    pub async fn claim(&mut self) -> Result<Arc<RestorePoint>, TierError> {
        self.journal.claim(|found| Ok(found.cloned().unwrap_or_default())).await
    }

    pub async fn commit(&mut self, point: RestorePoint) -> Result<(), TierError> {
        self.journal.commit(point).await.map(drop)
    }

    /// Deletes the entries that were superseded long enough ago. It makes no request if there are none.
    pub async fn collect(&mut self) -> Result<(), TierError> {
        self.journal.collect().await
    }

    pub async fn has_tails(&self) -> Result<bool, TierError> {
        Ok(self.tier.bucket.list(TAILS_PREFIX, None).try_next().await?.is_some())
    }

    /// Sweeps must be `delete_delay_ms` apart. Returns whether any tail remains.
    pub async fn sweep(&mut self) -> Result<bool, TierError> {
        let point = self.claim().await?;
        self.tier.bucket.delete(&self.condemned).await?;
        self.condemned.clear();
        let listed = HashSet::<_>::from_iter(point.tails.iter().map(|(_, name)| name.as_str()));
        let mut keys: Vec<_> = self.tier.bucket.list(TAILS_PREFIX, None).try_collect().await?;
        keys.retain(|key| {
            TailObject::parse(key).is_some_and(|(name, epoch)| epoch <= self.epoch && !listed.contains(name))
        });
        self.condemned = keys;
        Ok(!listed.is_empty() || !self.condemned.is_empty())
    }
}

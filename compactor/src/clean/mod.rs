//! Key compaction, and the merging of small segments, both on what is in the bucket.
//!
//! A round maps each key of the dirty range to its newest offset, then rewrites segments from the oldest on without
//! the records that the map supersedes. Each replacement is swapped in by its own manifest commit, and the round's
//! progress is committed last, so a crash at any point only repeats work. What keeps deleted keys deleted:
//!
//! - Only records in the bucket supersede others, and a swap withdraws the local copies of its range.
//! - A segment with little garbage is left alone, but never if a tombstone has come for any of that garbage.
//! - Aborted records supersede nothing, and go in the first round that reaches them.
//! - A tombstone's clock starts in the commit that ends its round, when all that it governs is gone.
//!
//! At most one step may run per partition at a time. All state is in the manifest.

mod filter;
mod key_map;
mod markers;
mod merge;
mod rewrite;
mod round;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod transaction_tests;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use tierlog_hot::Clock;
use tierlog_tier::manifest::Manifest;
use tierlog_tier::{TierError, TieredLog};

/// Once garbage that was left in place reaches this share of the log, a round removes all of it.
const MAX_LEFTOVER_SHARE: f64 = 0.2;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Policy {
    /// `None` for a topic whose segments are only merged.
    pub compaction: Option<Compaction>,
    /// The most that a merged segment may hold.
    pub segment_bytes: u64,
    /// Merging must not delay retention by much.
    pub retention_ms: Option<i64>,
    /// No segment that reaches beyond this offset may change.
    pub keep_from: i64,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Compaction {
    pub min_dirty_ratio: f64,
    pub min_lag_ms: i64,
    /// With a limit, no garbage is left in place.
    pub max_lag_ms: Option<i64>,
    pub delete_retention_ms: i64,
    /// Compaction has only just been turned on, perhaps by mistake. Of the routine rounds, only `max_lag_ms` starts any.
    pub is_deferred: bool,
    /// The memory for the key map.
    pub map_bytes: usize,
}

#[derive(Debug, Default)]
pub struct CleanStats {
    pub rounds: AtomicU64,
    pub read_bytes: AtomicU64,
    pub written_bytes: AtomicU64,
    pub removed_records: AtomicU64,
    pub merged_segments: AtomicU64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Effort {
    /// What the policy's thresholds call for.
    Routine,
    /// Remove everything that a record below `end_offset` supersedes, whatever it costs.
    Full { end_offset: i64 },
}

/// A bounded piece of work.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Step {
    Compact { from: i64, until: i64, is_exact: bool },
    DropTombstones(std::ops::Range<i64>),
    Merge(Vec<tierlog_tier::manifest::Entry>),
}

pub struct Cleaner<'a> {
    pub log: &'a Arc<TieredLog>,
    pub policy: Policy,
    /// The policy as it is now. A step stops removing records as soon as it has changed for the stricter.
    pub current_policy: &'a (dyn Fn() -> Option<Policy> + Sync),
    pub stats: &'a CleanStats,
}

impl Cleaner<'_> {
    /// The next step that is due. It needs no more of the bucket than manifest pages, which are cached.
    pub async fn plan(&self, effort: Effort) -> Result<Option<Step>, TierError> {
        self.plan_for(&self.log.manifest(), effort).await
    }

    /// Carries out the next step, unless `admit` refuses it; it may be another than an earlier plan named. Returns how
    /// many records it removed, or `None` if nothing was due.
    pub async fn step(
        &self,
        effort: Effort,
        admit: impl FnOnce(&Step) -> Result<(), TierError>,
    ) -> Result<Option<u64>, TierError> {
        if self.plan(effort).await?.is_none() {
            return Ok(None);
        }
        // The copy of the manifest that was planned from may be behind until the journal is claimed.
        let manifest = self.log.claim().await?;
        let Some(step) = self.plan_for(&manifest, effort).await? else { return Ok(None) };
        admit(&step)?;
        let removed = match (step, self.policy.compaction) {
            (Step::Compact { from, until, is_exact }, Some(compaction)) => {
                self.compact(&manifest, from..until, is_exact, compaction).await?
            }
            (Step::DropTombstones(offsets), _) => self.drop_tombstones(&manifest, offsets).await?,
            (Step::Merge(segments), _) => self.merge(&segments).await?,
            _ => return Ok(None),
        };
        Ok(Some(removed))
    }

    async fn plan_for(&self, manifest: &Manifest, effort: Effort) -> Result<Option<Step>, TierError> {
        let Some(first) = manifest.entries.first() else { return Ok(None) };
        let kept = self.log.find_segment(manifest, |entry| entry.end_offset > self.policy.keep_from).await?;
        let mut limit = kept.map_or(manifest.end_offset, |segment| segment.base_offset).min(self.policy.keep_from);
        if let Some(compaction) = self.policy.compaction {
            let is_due = |cleaned_ms: i64| {
                self.clock().earliest_ms().saturating_sub(cleaned_ms) >= compaction.delete_retention_ms
            };
            let oldest = manifest.cleaning.tombstones.first();
            if let Some(due) = oldest.filter(|range| is_due(range.cleaned_ms) && range.offsets.end <= limit) {
                return Ok(Some(Step::DropTombstones(due.offsets.clone())));
            }
            limit = limit.min(self.first_too_young(manifest, compaction.min_lag_ms).await?);
            if let Some(step) = self.plan_round(manifest, first.base_offset..limit, effort, compaction).await? {
                return Ok(Some(step));
            }
        }
        Ok(self.plan_merge(manifest, limit).await?.map(Step::Merge))
    }

    /// Where the first dirty segment starts that holds a record younger than `min_lag_ms`.
    async fn first_too_young(&self, manifest: &Manifest, min_lag_ms: i64) -> Result<i64, TierError> {
        if min_lag_ms == 0 {
            return Ok(i64::MAX);
        }
        let (cutoff_ms, clean_offset) =
            (self.clock().earliest_ms().saturating_sub(min_lag_ms), manifest.cleaning.clean_offset);
        // A timestamp in the future must not put compaction off, so arrival counts if it is earlier.
        let young = self.log.find_segment(manifest, |entry| {
            entry.end_offset > clean_offset && entry.retention_time_ms.min(entry.last_append_ms) > cutoff_ms
        });
        Ok(young.await?.map_or(i64::MAX, |segment| segment.base_offset))
    }

    async fn plan_round(
        &self,
        manifest: &Manifest,
        cleanable: std::ops::Range<i64>,
        effort: Effort,
        compaction: Compaction,
    ) -> Result<Option<Step>, TierError> {
        let cleaning = &manifest.cleaning;
        let exact_round = |until: i64| {
            let from = cleaning.exact_offset.max(cleanable.start);
            (from < until).then_some(Step::Compact { from, until, is_exact: true })
        };
        if let Effort::Full { end_offset } = effort {
            return Ok(exact_round(end_offset.min(cleanable.end)));
        }
        let (from, until) = (cleaning.clean_offset.max(cleanable.start), cleanable.end);
        if !compaction.is_deferred && cleaning.leftover_bytes as f64 > MAX_LEFTOVER_SHARE * manifest.bytes() as f64 {
            return Ok(exact_round(until));
        }
        if from >= until {
            return Ok(compaction.max_lag_ms.and_then(|_| exact_round(until)));
        }
        let mut is_due = !compaction.is_deferred
            && bytes_in(manifest, from..until) >= compaction.min_dirty_ratio * bytes_in(manifest, cleanable.clone());
        if let Some(max_lag_ms) = compaction.max_lag_ms {
            let oldest = self.log.find_segment(manifest, |entry| entry.end_offset > from).await?;
            let cutoff_ms = self.clock().earliest_ms().saturating_sub(max_lag_ms);
            is_due |= oldest.is_some_and(|segment| segment.first_append_ms <= cutoff_ms);
            return Ok(exact_round(until).filter(|_| is_due));
        }
        Ok(is_due.then_some(Step::Compact { from, until, is_exact: false }))
    }

    fn may_go_on(&self) -> bool {
        let Policy { compaction, keep_from, .. } = self.policy;
        (self.current_policy)().is_some_and(|now| now.compaction == compaction && now.keep_from >= keep_from)
    }

    fn clock(&self) -> &dyn Clock {
        &*self.log.tier().clock
    }
}

/// An estimate from the root alone: an entry that `offsets` cuts counts in proportion.
fn bytes_in(manifest: &Manifest, offsets: std::ops::Range<i64>) -> f64 {
    let shares = manifest.entries.iter().map(|entry| {
        let overlap = entry.end_offset.min(offsets.end) - entry.base_offset.max(offsets.start);
        entry.bytes as f64 * (overlap.max(0) as f64 / (entry.end_offset - entry.base_offset).max(1) as f64)
    });
    shares.sum()
}

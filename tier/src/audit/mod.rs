//! Checks what a bucket holds against what its journals say. Nothing here writes.
//!
//! A server may be at work meanwhile. So an object counts as missing only if a manifest lists it both before and after
//! it was looked for, and as an orphan only if it outlasts a later reading of the manifest that does not list it either.
//! While any part of a manifest cannot be read, nothing in its folder is called an orphan: someone might delete it.

mod partition;
mod point;
mod segment;
#[cfg(test)]
mod tests;
mod tree;

use std::sync::Arc;

use futures::TryStreamExt;
pub use partition::{PartitionReport, Totals, check_partition};
pub use point::{PointReport, PointTotals, check_point};
use serde::Serialize;
use tierlog_hot::SystemClock;
use tierlog_hot::format::Document;

use crate::TierError;
use crate::bucket::{Bucket, Listed};
use crate::journal::{Entry, Epoch, Journal};

/// No upload waits this long for the commit that lists it.
pub const IN_FLIGHT_MS: i64 = 60 * 60_000;

#[derive(Debug, Clone, Copy)]
pub struct Options {
    /// Download everything, and check every checksum.
    pub is_deep: bool,
    pub now_ms: i64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Missing,
    Damaged,
    /// Of a format version that this release does not know.
    Unreadable,
    /// What could list it is missing or damaged.
    Unaccounted,
    Orphan,
    /// Too new to be an orphan: its commit may be yet to come.
    InFlight,
}

impl Verdict {
    /// Whether data is lost, or cannot be vouched for.
    pub fn is_failure(self) -> bool {
        self <= Self::Unreadable
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Finding {
    pub verdict: Verdict,
    pub key: String,
    pub detail: String,
}

impl Finding {
    pub fn new(verdict: Verdict, key: impl Into<String>, detail: impl Into<String>) -> Self {
        Self { verdict, key: key.into(), detail: detail.into() }
    }

    /// What `error` says about an object. An error that is about the way to the bucket is handed back.
    pub fn of(error: TierError) -> Result<Self, TierError> {
        Ok(match error {
            TierError::Missing(key) => Self::new(Verdict::Missing, key, "it is not in the bucket"),
            TierError::Damaged { key, reason } => Self::new(Verdict::Damaged, key, reason),
            TierError::UnknownVersion { key, version } => {
                Self::new(Verdict::Unreadable, key, format!("it has format version {version}; run a newer release"))
            }
            error => return Err(error),
        })
    }

    /// For an object that nothing lists, though its writer may still come to.
    pub fn unlisted(object: &Listed, now_ms: i64) -> Self {
        if now_ms.saturating_sub(object.modified_ms) < IN_FLIGHT_MS {
            Self::new(Verdict::InFlight, &object.key, "it is not committed, but less than an hour old")
        } else {
            Self::new(Verdict::Orphan, &object.key, "it was never committed")
        }
    }

    pub fn foreign(key: &str) -> Self {
        Self::new(Verdict::Orphan, key, "tierlog gives no object such a name")
    }
}

/// The value, or `None` with a finding added if the object is at fault.
pub fn noting<T>(findings: &mut Vec<Finding>, outcome: Result<T, TierError>) -> Result<Option<T>, TierError> {
    outcome.map(Some).or_else(|error| {
        findings.push(Finding::of(error)?);
        Ok(None)
    })
}

/// The current entry of the journal under `prefix`.
pub async fn head<S: Document>(bucket: &Bucket, prefix: &str) -> Result<Option<Entry<S>>, TierError> {
    Journal::new(bucket.clone(), Arc::new(SystemClock), prefix.into(), Epoch::default()).read().await
}

/// The number of the entry that `key` names in the journal under `prefix`.
pub fn sequence_of(prefix: &str, key: &str) -> Option<u64> {
    key.strip_prefix(prefix)?.strip_prefix('/').filter(|number| number.len() == 20)?.parse().ok()
}

/// Reads every entry of the journal under `prefix`, superseded ones too.
pub async fn check_entries<S: Document>(
    bucket: &Bucket,
    prefix: &str,
    findings: &mut Vec<Finding>,
) -> Result<(), TierError> {
    let keys: Vec<_> = bucket.list(prefix, None).try_collect().await?;
    for key in keys.iter().filter(|key| sequence_of(prefix, key).is_some()) {
        match crate::reread(|| bucket.get_document::<Entry<S>>(key)).await {
            Ok(_) | Err(TierError::Missing(_)) => {}
            Err(_) if findings.iter().any(|known| known.key == *key) => {}
            Err(error) => findings.push(Finding::of(error)?),
        }
    }
    Ok(())
}

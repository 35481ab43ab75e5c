//! The last restore point, with its tails and staged segments.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use tierlog_hot::batch;

use super::{Finding, Options, Verdict, check_entries, head, noting, segment};
use crate::bucket::{Bucket, Listed};
use crate::folder::{INDEX, LOG};
use crate::manifest::Manifest;
use crate::point::{POINTS_PREFIX, RestorePoint, TAILS_PREFIX, TailObject};
use crate::{Folder, TierError};

const TAILS_AT_ONCE: usize = 8;

#[derive(Debug, Clone, Copy, Serialize)]
pub struct PointTotals {
    pub number: u64,
    pub at_ms: i64,
    pub tails: u64,
    pub stored_bytes: u64,
    /// Those that took no part.
    pub partitions_behind: u64,
}

#[derive(Debug, Default)]
pub struct PointReport {
    /// `None` without a readable point.
    pub totals: Option<PointTotals>,
    /// The keys of the staged segments, which no manifest lists yet.
    pub staged_keys: BTreeSet<String>,
    pub findings: Vec<Finding>,
}

/// `folders` has those of all partitions that exist.
pub async fn check_point(
    bucket: &Bucket,
    folders: impl Iterator<Item = &Folder>,
    options: Options,
) -> Result<PointReport, TierError> {
    let folders = BTreeMap::from_iter(folders.filter_map(|folder| Some((folder.partition_id()?, folder))));
    let (mut report, mut suspicions) = (PointReport::default(), Vec::new());
    let read = || async { Ok(head::<RestorePoint>(bucket, POINTS_PREFIX).await?.map(|entry| entry.state)) };
    let point = noting(&mut report.findings, read().await)?.flatten().unwrap_or_default();
    let listing = bucket.list_objects(TAILS_PREFIX).map_ok(|object| (object.key.clone(), object));
    let objects: BTreeMap<String, Listed> = listing.try_collect().await?;
    let foreign = objects.keys().filter(|key| TailObject::parse(key).is_none());
    report.findings.extend(foreign.map(|key| Finding::foreign(key)));

    let keys = Vec::from_iter(point.tails.iter().map(|(_, name)| TailObject::key(name)));
    let absent = keys.iter().filter(|key| !objects.contains_key(*key));
    suspicions.extend(absent.map(|key| Finding::new(Verdict::Missing, key, "the last restore point lists it")));
    if options.is_deep {
        let checks = Vec::from_iter(point.tails.iter().map(|(_, name)| check_tail(bucket, name)));
        let mut checks = stream::iter(checks).buffer_unordered(TAILS_AT_ONCE);
        while let Some(outcome) = checks.next().await {
            noting(
                &mut suspicions,
                outcome.or_else(|it| if matches!(it, TierError::Missing(_)) { Ok(()) } else { Err(it) }),
            )?;
        }
        check_entries::<RestorePoint>(bucket, POINTS_PREFIX, &mut report.findings).await?;
    }
    let staging = point.partitions().filter(|(_, partition)| !partition.staged.is_empty());
    for (folder, partition) in staging.filter_map(|(id, it)| Some((folders.get(&id)?, it))) {
        // The partition's own check reports what is wrong with its manifest.
        let manifest = noting(&mut Vec::new(), head::<Manifest>(bucket, &folder.manifest_prefix()).await)?.flatten();
        let uploaded = manifest.map_or(0, |it| it.state.end_offset).max(partition.start_offset);
        for entry in partition.staged.iter().filter(|entry| entry.end_offset > uploaded) {
            let [log, index] = [LOG, INDEX].map(|kind| folder.key(&entry.name, kind));
            let listed = [size_of(bucket, &log).await?, size_of(bucket, &index).await?];
            suspicions.extend(segment::check(bucket, folder, entry, listed, options.is_deep).await?);
            report.staged_keys.extend([log, index]);
        }
    }
    // A server may have let go of an object meanwhile.
    if !suspicions.is_empty() {
        let again = noting(&mut report.findings, read().await)?.flatten().unwrap_or_default();
        let staged = again.partitions().flat_map(|(_, it)| &it.staged).map(|entry| &entry.name);
        let listed = Vec::from_iter(again.tails.iter().map(|(_, name)| name).chain(staged));
        report.findings.extend(suspicions.into_iter().filter(|it| listed.iter().any(|name| it.key.contains(*name))));
    }
    report.totals = (point.number > 0).then(|| PointTotals {
        number: point.number,
        at_ms: point.at_ms,
        tails: keys.len() as u64,
        stored_bytes: keys.iter().filter_map(|key| objects.get(key)).map(|object| object.bytes).sum(),
        partitions_behind: point.behind.len() as u64,
    });
    Ok(report)
}

async fn size_of(bucket: &Bucket, key: &str) -> Result<Option<u64>, TierError> {
    match bucket.size(key).await {
        Err(TierError::Missing(_)) => Ok(None),
        outcome => outcome.map(Some),
    }
}

async fn check_tail(bucket: &Bucket, name: &str) -> Result<(), TierError> {
    let tail = TailObject::load(bucket, name).await?;
    let mut batches = tail.runs.iter().flat_map(|(_, run)| batch::batches(run));
    batches.try_for_each(|batch| batch?.verify()).map_err(|error| TierError::damaged(TailObject::key(name), error))
}

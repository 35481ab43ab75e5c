//! Checks a whole bucket: `meta/`, each export, each partition, the last restore point, and what belongs to none of them.
//!
//! A server may be at work meanwhile. It records a topic before the first upload and a deletion before any removal, so
//! the metadata is read after the bucket is listed, and once more at the end.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use tierlog_cluster::Metadata;
use tierlog_compactor::iceberg;
use tierlog_tier::audit::{self, Finding, Options, PointTotals, Totals, Verdict, noting};
use tierlog_tier::bucket::{Bucket, Listed};
use tierlog_tier::point::{POINTS_PREFIX, TAILS_PREFIX};
use tierlog_tier::{Folder, TierError};

use super::exports::{self, Export};
use crate::progress::Progress;

const META: &str = "meta";
const PARTITIONS_AT_ONCE: usize = 4;

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub cluster_id: Option<String>,
    pub partitions: Vec<Partition>,
    /// Those of deleted topics that can still be brought back.
    pub deleted_partitions: Vec<Partition>,
    pub restore_point: Option<PointTotals>,
    pub exports: Vec<Export>,
    /// Those that can be brought back, and those whose objects wait to be removed.
    pub deleted_topics: Vec<String>,
    pub findings: Vec<Finding>,
}

#[derive(Debug, Serialize)]
pub struct Partition {
    pub topic: String,
    pub partition: i32,
    /// `None` if nothing has been uploaded, or the manifest cannot be read.
    #[serde(flatten)]
    pub totals: Option<Totals>,
    #[serde(skip)]
    pub folder: Folder,
    #[serde(skip)]
    is_deleted: bool,
}

/// What one listing shows, without the keys that a later step lists again.
#[derive(Default)]
struct Inventory {
    /// Each with its topic, its number and the size of its segments.
    folders: BTreeMap<Folder, (String, i32, u64)>,
    exports: BTreeSet<String>,
    bookmarks: Vec<Listed>,
    strays: Vec<Finding>,
    has_metadata: bool,
}

pub async fn survey(bucket: &Bucket, options: Options, quiet: bool) -> Result<Report> {
    let listing = Progress::spinner("Listing", quiet);
    let mut inventory = take_inventory(bucket, options.now_ms).await?;
    drop(listing);
    ensure!(
        inventory.has_metadata || !inventory.folders.is_empty() || !inventory.exports.is_empty(),
        "the bucket {} holds no tierlog service; check --bucket and its prefix",
        bucket.url()
    );
    let mut report = Report::default();
    let metadata = read_metadata(bucket, &mut report.findings).await?;
    if options.is_deep {
        audit::check_entries::<Metadata>(bucket, META, &mut report.findings).await?;
    }
    report.cluster_id = metadata.as_ref().map(|metadata| metadata.cluster_id.clone());
    report.partitions = partitions_of(metadata.as_deref(), &inventory);

    let bytes_of = |partition: &Partition| inventory.folders.get(&partition.folder).map(|&(_, _, bytes)| bytes);
    let progress = Progress::bytes("Checking", Some(report.partitions.iter().filter_map(bytes_of).sum()), quiet);
    // Before the manifests, which an export can then only be behind.
    for name in &inventory.exports {
        report.exports.extend(exports::check(bucket, name, options.is_deep, &mut report.findings).await?);
        report.findings.extend(iceberg::audit::check(bucket, name, options).await?);
    }
    let on_checked = &|bytes| progress.inc(bytes);
    let checks = report.partitions.iter_mut().map(|partition| async move {
        let checked = audit::check_partition(bucket, &partition.folder, options, on_checked).await?;
        partition.totals = checked.totals;
        Ok::<_, TierError>(checked.findings)
    });
    let found: Vec<_> = stream::iter(checks).buffer_unordered(PARTITIONS_AT_ONCE).try_concat().await?;
    let folders = report.partitions.iter().map(|partition| &partition.folder);
    let point = audit::check_point(bucket, folders, options).await?;
    report.findings.extend(found.into_iter().filter(|it: &Finding| !point.staged_keys.contains(&it.key)));
    report.findings.extend(point.findings);
    report.restore_point = point.totals;
    let overruns = report.exports.iter().flat_map(|export| {
        report.partitions.iter().filter_map(|it| export.overrun(&it.folder, it.totals.map_or(0, |it| it.end_offset)))
    });
    let is_news = |overrun: &Finding| !report.findings.iter().any(|known| known.key.starts_with(&overrun.key));
    let overruns: Vec<_> = overruns.filter(is_news).collect();
    report.findings.extend(overruns);
    for bookmark in &inventory.bookmarks {
        exports::check_bookmark(bucket, &bookmark.key, &mut report.findings).await?;
        let Some((topic_prefix, name)) = bookmark.key.rsplit_once("exports/") else { continue };
        // The export of a deleted topic is its owner's to remove.
        let is_of_topic = |it: &Partition| !it.is_deleted && it.folder.as_str().starts_with(topic_prefix);
        if !inventory.exports.contains(name) && report.partitions.iter().any(is_of_topic) {
            report.findings.extend(exports::check_exists(bucket, name, bookmark, options.now_ms).await?);
        }
    }

    if let (Some(before), Some(after)) = (&metadata, read_metadata(bucket, &mut report.findings).await?) {
        report.partitions.iter().for_each(|partition| _ = inventory.folders.remove(&partition.folder));
        account_for_topics(bucket, &mut report, &inventory, [before, &after]).await?;
    }
    for stray in inventory.strays {
        if bucket.exists(&stray.key).await.unwrap_or(true) {
            report.findings.push(stray);
        }
    }
    report.deleted_partitions = report.partitions.extract_if(.., |partition| partition.is_deleted).collect();
    report.findings.sort();
    report.findings.dedup();
    Ok(report)
}

async fn take_inventory(bucket: &Bucket, now_ms: i64) -> Result<Inventory, TierError> {
    let (mut inventory, mut objects) = (Inventory::default(), bucket.list_objects(""));
    while let Some(object) = objects.try_next().await? {
        if let Some((folder, topic, _, partition)) = Folder::containing(&object.key) {
            let (_, _, bytes) = inventory.folders.entry(folder).or_insert_with(|| (topic.into(), partition, 0));
            *bytes += if object.key.ends_with(".log") { object.bytes } else { 0 };
            continue;
        }
        match object.key.split('/').collect::<Vec<_>>()[..] {
            [META, _] if audit::sequence_of(META, &object.key).is_some() => inventory.has_metadata = true,
            [POINTS_PREFIX, _] if audit::sequence_of(POINTS_PREFIX, &object.key).is_some() => {}
            [TAILS_PREFIX, _, ..] => {}
            ["export", name, _, ..] => _ = inventory.exports.insert(name.into()),
            ["topics", _, "exports", _] => inventory.bookmarks.push(object),
            ["probe" | ".staging", ..] => inventory.strays.push(Finding::unlisted(&object, now_ms)),
            _ => inventory.strays.push(Finding::foreign(&object.key)),
        }
    }
    Ok(inventory)
}

async fn read_metadata(bucket: &Bucket, findings: &mut Vec<Finding>) -> Result<Option<Arc<Metadata>>, TierError> {
    let head = audit::head::<Metadata>(bucket, META).await;
    let head = head.and_then(|head| head.ok_or_else(|| TierError::Missing(format!("{META}/"))));
    Ok(noting(findings, head)?.map(|head| head.state))
}

/// Those that the metadata names, or without it those that the keys do.
fn partitions_of(metadata: Option<&Metadata>, inventory: &Inventory) -> Vec<Partition> {
    let unchecked = |topic: &String, partition, folder, is_deleted| Partition {
        topic: topic.clone(),
        partition,
        totals: None,
        folder,
        is_deleted,
    };
    let Some(metadata) = metadata else {
        let folders = inventory.folders.iter();
        return folders.map(|(folder, (topic, index, _))| unchecked(topic, *index, folder.clone(), false)).collect();
    };
    let partitions = metadata.topics.iter().flat_map(|(name, topic)| {
        (0..topic.partitions.len() as i32).map(move |index| {
            let folder = Folder::new(topic.stored_name(name), topic.id.as_u128(), index);
            unchecked(topic.deleted.as_ref().map_or(name, |it| &it.name), index, folder, topic.deleted.is_some())
        })
    });
    partitions.collect()
}

/// Excuses what has been purged, and names the objects of the folders that are left in `inventory`.
async fn account_for_topics(
    bucket: &Bucket,
    report: &mut Report,
    inventory: &Inventory,
    [before, after]: [&Metadata; 2],
) -> Result<(), TierError> {
    let mut purged: BTreeMap<_, _> =
        before.deleted.iter().chain(&after.deleted).map(|(id, topic)| (*id, topic.name.as_str())).collect();
    let kept = BTreeSet::from_iter(after.topics.values().map(|topic| topic.id));
    let gone = before.topics.iter().filter(|(_, topic)| !kept.contains(&topic.id));
    purged.extend(gone.map(|(name, topic)| (topic.id, topic.stored_name(name))));
    let recoverable = after.topics.values().filter_map(|topic| Some(topic.deleted.as_ref()?.name.as_str()));
    report.deleted_topics = recoverable.chain(purged.values().copied()).map(String::from).collect();
    let prefixes: BTreeSet<_> = purged.iter().map(|(id, name)| Folder::topic_prefix(name, id.as_u128())).collect();
    let is_deleted = |key: &str| key.match_indices('/').nth(1).is_some_and(|(end, _)| prefixes.contains(&key[..end]));
    report.findings.retain(|finding| !is_deleted(&finding.key));

    for folder in inventory.folders.keys().filter(|folder| !is_deleted(folder.as_str())) {
        let detail =
            "the metadata has no such partition; an unfinished import leaves this, as does a lost entry of meta/";
        let orphans = bucket.list(folder.as_str(), None).map_ok(|key| Finding::new(Verdict::Orphan, key, detail));
        report.findings.extend(orphans.try_collect::<Vec<_>>().await?);
    }
    Ok(())
}

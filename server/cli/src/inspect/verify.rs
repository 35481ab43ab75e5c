//! `tierlog verify`: says what is wrong with a bucket, if anything.

use anyhow::{Result, ensure};
use serde::Serialize;
use tierlog_tier::audit::{Finding, Options, Verdict};

use super::BucketArgs;
use super::survey::{Report, survey};
use crate::output::{self, ClosedPipe, count, size};
use crate::table::{Column, Table};
use crate::time;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    bucket: BucketArgs,
    /// Also download every segment, and check every checksum
    #[arg(long)]
    deep: bool,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Show no progress
    #[arg(long, short)]
    quiet: bool,
}

#[derive(Serialize)]
struct Outcome<'a> {
    ok: bool,
    bucket: &'a str,
    deep: bool,
    #[serde(flatten)]
    report: &'a Report,
}

pub async fn run(args: Args) -> Result<()> {
    let bucket = args.bucket.open(None).await?;
    bucket.reach().await?;
    let report = survey(&bucket, Options { is_deep: args.deep, now_ms: time::now() }, args.quiet).await?;
    let failures = report.findings.iter().filter(|finding| finding.verdict.is_failure()).count() as u64;
    let outcome = Outcome { ok: failures == 0, bucket: bucket.url(), deep: args.deep, report: &report };
    let printed = if args.json { output::json(&outcome) } else { print(&outcome) };
    // A reader that has had enough must not turn damage into success.
    printed.or_else(|error| if error.is::<ClosedPipe>() { Ok(()) } else { Err(error) })?;
    ensure!(
        outcome.ok,
        "the bucket {} has {}; put them back from a backup or from the bucket's older versions",
        bucket.url(),
        count(failures, "missing or unreadable object")
    );
    Ok(())
}

fn print(Outcome { ok, deep, report, .. }: &Outcome<'_>) -> Result<()> {
    let numbers = ["PARTITION", "START", "END", "SEGMENTS", "SIZE", "STORED", "RETIRED"].map(Column::Right);
    let mut table =
        Table::new(std::array::from_fn::<_, 8, _>(|i| if i == 0 { Column::Left("TOPIC") } else { numbers[i - 1] }));
    let deleted = report.deleted_partitions.iter().map(|partition| (partition, " (deleted)"));
    let partitions = Vec::from_iter(report.partitions.iter().map(|partition| (partition, "")).chain(deleted));
    for (partition, mark) in &partitions {
        let [start, end, segments, bytes, stored, retired] =
            partition.totals.map_or(["-"; 6].map(String::from), |it| {
                let (start, end) = (it.start_offset.to_string(), it.end_offset.to_string());
                [
                    start,
                    end,
                    it.segments.to_string(),
                    size(it.bytes),
                    size(it.stored_bytes),
                    it.retired_objects.to_string(),
                ]
            });
        let topic = partition.topic.clone() + mark;
        table.row([topic, partition.partition.to_string(), start, end, segments, bytes, stored, retired]);
    }
    output::line(format_args!("{table}\n"))?;
    let say = |text: String| output::line(output::escape(text));
    if let Some(point) = &report.restore_point {
        let (tails, bytes) = (count(point.tails, "tail"), size(point.stored_bytes));
        say(format!("The last restore point is of {}, with {tails} ({bytes}).", time::format(point.at_ms)))?;
        if point.partitions_behind > 0 {
            say(format!("{} took no part in it.", count(point.partitions_behind, "partition")))?;
        }
    }
    for export in &report.exports {
        let (files, rows) = (count(export.totals.files, "file"), count(export.totals.rows, "row"));
        say(format!("Export {} of {}: {files}, {rows}.", export.name, export.topic))?;
    }
    for topic in &report.deleted_topics {
        say(format!("The topic {topic} is deleted; the server removes its objects once it cannot be undeleted."))?;
    }
    for Finding { verdict, key, detail } in &report.findings {
        say(format!("{} {key}: {detail}", label(*verdict)))?;
    }
    if let absent @ 1.. = partitions.iter().filter(|(partition, _)| partition.totals.is_none()).count() {
        say(format!(
            "Not checked: {} without a manifest. The bucket does not tell one that never uploaded from one whose \
             folder is lost; compare with `tierlog topic describe`.",
            count(absent, "partition")
        ))?;
    }
    if !ok {
        return Ok(());
    }
    let totals = || partitions.iter().filter_map(|(partition, _)| partition.totals);
    let segments = count(totals().map(|it| it.segments).sum::<u64>(), "segment");
    let bytes = size(totals().map(|it| it.bytes).fold(0, u64::saturating_add));
    let extent =
        if *deep { "every checksum holds" } else { "offsets, indexes and sizes agree; --deep reads the records too" };
    say(format!("OK: {segments} ({bytes}); {extent}."))
}

fn label(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Missing => "missing",
        Verdict::Damaged => "damaged",
        Verdict::Unreadable => "unreadable",
        Verdict::Unaccounted => "unaccounted",
        Verdict::Orphan => "orphan",
        Verdict::InFlight => "in flight",
    }
}

//! `tierlog consume`.
//!
//! The calling task fetches while another thread checks, decodes and prints what was fetched before.

pub mod decode;
pub mod fetcher;
pub mod position;
mod printer;

use std::io::IsTerminal;

use anyhow::{Result, bail, ensure};
use tokio::sync::mpsc;

use self::fetcher::{Cursor, Fetcher, Following};
use self::position::Position;
use self::printer::Printer;
use crate::cluster::{Cluster, END, START, Topic};
use crate::output;
use crate::progress::Progress;
use crate::server::Server;

/// The offset at which a partition that is being followed stops.
const NEVER: i64 = i64::MAX;

#[derive(Debug, clap::Args)]
pub struct Args {
    topic: String,
    /// Start here: an offset, a date, a date and time (UTC by default), how long ago (2h), start, end or now
    #[arg(long, value_name = "POSITION", default_value = "start", value_parser = Position::parse)]
    from: Position,
    /// Stop just before this; written like --from [default: end]
    #[arg(long, value_name = "POSITION", value_parser = Position::parse)]
    until: Option<Position>,
    /// At the end, wait for more records
    #[arg(short, long)]
    follow: bool,
    /// Read only this partition; may be repeated
    #[arg(short, long, value_name = "N", value_delimiter = ',')]
    partition: Vec<i32>,
    /// Stop after this many records
    #[arg(short = 'n', long, value_name = "N")]
    limit: Option<u64>,
    /// Print each record as a line of JSON, with its key, headers, offset and timestamp
    #[arg(long)]
    json: bool,
    /// Show no progress
    #[arg(short, long)]
    quiet: bool,
    #[command(flatten)]
    server: Server,
}

pub async fn run(args: Args) -> Result<()> {
    match (args.from, args.until) {
        (Position::Offset(from), Some(Position::Offset(until)))
        | (Position::Time(from), Some(Position::Time(until)))
            if from > until =>
        {
            bail!("--from is later than --until; swap them")
        }
        _ => {}
    }
    let mut cluster = args.server.kafka().await?;
    let mut topic = cluster.topic(&args.topic).await?;
    let cursors = cursors(&args, &mut cluster, &mut topic).await?;
    let backlog = cursors.iter().map(Cursor::backlog).sum();
    let progress = Progress::offsets("Reading", backlog, args.quiet || backlog == 0);
    let until_time = args.until.and_then(Position::time);
    let printer = Printer {
        topic: args.topic,
        as_json: args.json,
        is_terminal: std::io::stdout().is_terminal(),
        timestamps: args.from.time().unwrap_or(i64::MIN)..until_time.unwrap_or(i64::MAX),
        remaining: args.limit.unwrap_or(u64::MAX),
        progress: progress.clone(),
    };
    let following = (args.follow && cursors.iter().any(|cursor| cursor.stop == NEVER))
        .then_some(Following { until_time, takes_new_partitions: args.partition.is_empty() });

    let (sender, receiver) = mpsc::channel(2);
    let mut printing = tokio::task::spawn_blocking(move || printer.run(receiver));
    tokio::select! {
        printed = &mut printing => printed?,
        fetched = Fetcher::new(cluster, topic, cursors, following, progress.clone()).run(sender) => {
            printing.await?.and(fetched)
        }
    }
}

/// Where to start and stop in each partition.
async fn cursors(args: &Args, cluster: &mut Cluster, topic: &mut Topic) -> Result<Vec<Cursor>> {
    let mut partitions =
        if args.partition.is_empty() { topic.partition_numbers().collect() } else { args.partition.clone() };
    partitions.sort_unstable();
    partitions.dedup();
    let starts = cluster.offsets(topic, &partitions, START).await?;
    let ends = cluster.offsets(topic, &partitions, END).await?;
    let firsts = match args.from {
        Position::Start => starts.clone(),
        Position::End => ends.clone(),
        Position::Offset(offset) => {
            let end = ends.iter().copied().fold(0, i64::max);
            ensure!(
                offset <= end,
                "--from {offset} is past the end, which is offset {end}; give a lower offset, or a time such as 2024-05-17 or 2h"
            );
            for (partition, start) in partitions.iter().zip(&starts).filter(|(_, start)| **start > offset) {
                output::warn(format_args!(
                    "partition {partition} starts at offset {start}; earlier records were deleted"
                ));
            }
            starts.iter().map(|&start| start.max(offset)).collect()
        }
        Position::Time(millis) => {
            let _progress = Progress::spinner("Searching", args.quiet);
            let found = cluster.offsets(topic, &partitions, millis.max(0)).await?;
            found.into_iter().zip(&ends).map(|(found, &end)| if found < 0 { end } else { found }).collect()
        }
    };
    let cursor = |(index, &partition): (usize, &i32)| {
        let end = ends[index];
        let stop = match args.until {
            Some(Position::Start) => starts[index],
            Some(Position::End) => end,
            Some(Position::Offset(offset)) if args.follow => offset,
            Some(Position::Offset(offset)) => offset.min(end),
            // A record of the time range may have arrived at any time since, so the search goes on to the end.
            Some(Position::Time(_)) | None if args.follow => NEVER,
            Some(Position::Time(_)) | None => end,
        };
        Cursor { partition, first: firsts[index], next: firsts[index].min(end), stop, backlog_end: stop.min(end) }
    };
    Ok(partitions.iter().enumerate().map(cursor).collect())
}

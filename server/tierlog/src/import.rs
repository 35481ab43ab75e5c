//! `tierlog import`: runs the service without listeners for as long as it takes to adopt Kafka's topics.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Result, bail};
use tierlog_broker::import::{Event, KafkaDirs, Observer, Options, Report};
use tierlog_broker::{Broker, Mode};
use tierlog_cli::inspect::BucketArgs;
use tierlog_cli::output::{self, count};
use tierlog_cli::progress::Progress;
use tierlog_cli::table::{Column, Table};
use tierlog_hot::SystemClock;
use tierlog_hot::disk::{self, RealDisk};
use tierlog_node::{Environment, Runtimes};
use tierlog_settings::units;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The log.dirs of a stopped broker, or of all brokers of a stopped cluster, and the metadata.log.dir if any
    #[arg(required = true, value_name = "KAFKA_LOG_DIR")]
    kafka_dirs: Vec<PathBuf>,
    /// Import only this topic; repeat it for several [default: all]
    #[arg(long = "topic", value_name = "TOPIC")]
    topics: Vec<String>,
    /// Give a topic a setting in place of Kafka's; an empty value leaves it out
    #[arg(long, value_name = "TOPIC:KEY=VALUE", value_parser = parse_topic_setting)]
    topic_config: Vec<[String; 3]>,
    /// The data directory of the tierlog server, which must be stopped; repeat it for several [default: ./tierlog-data]
    #[arg(long = "data-dir", value_name = "DIR")]
    data_dirs: Vec<String>,
    #[command(flatten)]
    bucket: BucketArgs,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// Show no progress
    #[arg(long, short)]
    quiet: bool,
}

fn parse_topic_setting(text: &str) -> Result<[String; 3], &'static str> {
    let parts = text.split_once(':').and_then(|(topic, setting)| Some((topic, setting.split_once('=')?)));
    parts.map(|(topic, (key, value))| [topic, key.trim(), value].map(String::from)).ok_or("write it as TOPIC:KEY=VALUE")
}

pub async fn run(mut args: Args) -> Result<()> {
    // Rewriting the topics that are done would only compete with the upload of the others.
    args.bucket.set("log.cleaner.enable", "false");
    let settings = args.bucket.settings(&args.data_dirs)?;
    let (config, kafka) = (settings.broker().clone(), KafkaDirs::open(&args.kafka_dirs)?);
    let folder = Some(config.bucket_url.trim_start_matches("file://")).filter(|url| !url.contains("://"));
    let mut own_dirs = config.data_dirs.iter().map(PathBuf::as_path).chain(folder.map(Path::new));
    if let Some(dir) = own_dirs.find(|dir| kafka.contains(dir)) {
        bail!(
            "{} lies in Kafka's directory, which must stay as it is; choose another --data-dir or --bucket",
            dir.display()
        );
    }
    let mut options = Options { topics: args.topics.into_iter().collect(), ..Options::default() };
    for [topic, key, value] in args.topic_config {
        let value = if value.trim().is_empty() { value } else { units::setting_value(&key, &value)? };
        options.settings.entry(topic).or_default().insert(key, value);
    }

    disk::raise_open_file_limit();
    let bucket = tierlog_broker::open_bucket(&config, Mode::Own).await?;
    let (clock, disk) = (Arc::new(SystemClock), Arc::new(RealDisk));

    let broker = Broker::start(
        Mode::Own,
        settings,
        Environment {
            clock,
            disk,
            bucket,
            runtimes: Runtimes::current(),
            network: None,
            tier_config: Default::default(),
        },
    )
    .await?;
    let imported = broker.import(&kafka, &options, observer(args.quiet)).await;
    let stopped = broker.stop().await;
    let report = imported?;
    if let Some(reason) = stopped?.upload_failure {
        output::warn(format_args!("the bucket may lack part of the import until the server has run: {reason}"));
    }
    if args.json { output::json(&report) } else { print(&report) }
}

fn observer(quiet: bool) -> Observer {
    let progress = Mutex::new(Progress::spinner("Reading", quiet));
    Arc::new(move |event| {
        let Ok(mut progress) = progress.lock() else { return };
        match event {
            Event::Stage(name, bytes) => *progress = Progress::bytes(name, Some(bytes), quiet),
            Event::Advanced(bytes) => progress.inc(bytes),
            Event::Warning(text) => progress.suspend(|| output::warn(text)),
        }
    })
}

fn print(report: &Report) -> Result<()> {
    let (left, right) = (Column::Left, Column::Right);
    let mut table = Table::new([left("TOPIC"), right("PARTITIONS"), right("SIZE"), left("STATE"), left("SETTINGS")]);
    for topic in &report.topics {
        let settings: Vec<_> = topic.config.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let state = if topic.is_new { "imported" } else { "imported earlier, left as it is" };
        let (partitions, size) = (topic.partitions.len().to_string(), output::size(topic.bytes));
        table.row([topic.name.clone(), partitions, size, state.into(), settings.join(" ")]);
    }
    let topics = count(report.topics.iter().filter(|topic| topic.is_new).count(), "topic");
    let (offsets, groups) = (count(report.committed_offsets, "committed offset"), count(report.groups, "group"));
    output::line(format_args!("{table}\n\nImported {topics}, and {offsets} of {groups}."))
}

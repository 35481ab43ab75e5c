//! `tierlog serve`: from flags to a running service, and to its clean stop.

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, anyhow};
use tierlog_broker::{Broker, Mode, RestoreCode};
use tierlog_hot::SystemClock;
use tierlog_hot::disk::{self, RealDisk};
use tierlog_node::Network;
use tierlog_node::{Environment, Runtimes};
use tierlog_settings::{Address, Listener, Protocol, Settings, Sources};
use tokio::net::{TcpListener, TcpSocket};
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;

use crate::net::{self, Tls};
use crate::panics::FatalPanics;
use crate::peer::PeerNetwork;
use crate::{http, kafka, logging};

const LISTEN_BACKLOG: u32 = 4096;
/// Lets a decommissioned node answer the request that asked for it.
const LAST_ANSWER: Duration = Duration::from_secs(1);

// No `Debug`, since a setting may be a secret.
#[derive(clap::Args)]
pub struct Args {
    /// A Kafka-style .properties file; TIERLOG_* variables beat it, and flags beat both
    #[arg(long, value_name = "FILE", env = "TIERLOG_CONFIG")]
    config: Option<PathBuf>,
    /// Set a broker setting, such as num.partitions=8
    #[arg(long = "set", value_name = "KEY=VALUE", value_parser = parse_setting)]
    settings: Vec<(String, String)>,
    /// Where recent segments live; repeat it for several disks [default: ./tierlog-data]
    #[arg(long = "data-dir", value_name = "DIR")]
    data_dirs: Vec<String>,
    /// Where Kafka clients connect, by PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL; repeat it for several [default: 127.0.0.1:9092]
    #[arg(long, value_name = "[PROTO://]HOST:PORT")]
    listen: Vec<String>,
    /// The address that clients are told to use [default: the one that they reached]
    #[arg(long, value_name = "[PROTO://]HOST:PORT")]
    advertise: Vec<String>,
    /// Where the HTTP API and metrics are served [default: 127.0.0.1:9644]
    #[arg(long, value_name = "[https://]HOST:PORT")]
    http: Option<String>,
    /// A PEM file with the server's certificate and its chain; the TLS files are reloaded when they change
    #[arg(long, value_name = "FILE")]
    tls_cert: Option<String>,
    /// A PEM file with its private key
    #[arg(long, value_name = "FILE")]
    tls_key: Option<String>,
    /// A PEM file with the authorities whose client certificates SSL listeners then require
    #[arg(long, value_name = "FILE")]
    tls_client_ca: Option<String>,
    /// Where history lives: s3://bucket/prefix, gs://, az://, file:///dir or a path [default: ./tierlog-bucket]
    #[arg(long, value_name = "URL")]
    bucket: Option<String>,
    /// The address of MinIO or another S3-compatible store [default: AWS_ENDPOINT_URL, else Amazon S3]
    #[arg(long, value_name = "URL")]
    s3_endpoint: Option<String>,
    /// If the data directories are empty, take over the service in the bucket and rebuild it. If that last ran on the same
    /// ones with this flag, it asks for a CODE; =always never asks, for throw-away disks
    #[arg(long, value_name = "CODE|always", num_args = 0..=1, require_equals = true, default_missing_value = "once", value_parser = parse_restore)]
    restore: Option<Mode>,
    /// Serve what another server has put into the bucket, with consumer groups of its own, and write nothing there
    #[arg(long, conflicts_with = "restore")]
    read_only: bool,
    /// This node's number in a cluster [default: 1]
    #[arg(long, value_name = "N")]
    node_id: Option<String>,
    /// Where the other nodes of a cluster connect
    #[arg(long, value_name = "HOST:PORT")]
    peer_listen: Option<String>,
    /// The nodes that vote on the cluster's metadata, with their peer listeners; give every node the same list
    #[arg(long, value_name = "ID@HOST:PORT,...")]
    voters: Option<String>,
    #[command(flatten)]
    logging: logging::Args,
}

fn parse_setting(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.trim().into(), value.into())).ok_or("write it as KEY=VALUE")
}

fn parse_restore(text: &str) -> Result<Mode, &'static str> {
    match text {
        "once" => Ok(Mode::RestoreOnce(None)),
        "always" => Ok(Mode::Restore),
        code => (RestoreCode::parse(code).map(|code| Mode::RestoreOnce(Some(code))))
            .ok_or("write --restore, --restore=always, or the code that a refused start has given"),
    }
}

impl Args {
    fn mode(&self) -> Mode {
        if self.read_only { Mode::ReadOnly } else { self.restore.unwrap_or(Mode::Own) }
    }

    fn into_sources(self) -> Sources {
        let joined = |values: Vec<String>| (!values.is_empty()).then(|| values.join(","));
        let named = [
            ("log.dirs", joined(self.data_dirs)),
            ("listeners", joined(self.listen)),
            ("advertised.listeners", joined(self.advertise)),
            ("http.listener", self.http),
            ("tls.cert", self.tls_cert),
            ("tls.key", self.tls_key),
            ("tls.client.ca", self.tls_client_ca),
            ("bucket.url", self.bucket),
            ("bucket.s3.endpoint", self.s3_endpoint),
            ("node.id", self.node_id),
            ("peer.listener", self.peer_listen),
            ("peer.voters", self.voters),
        ];
        let mut flags = self.settings;
        flags.extend(named.into_iter().filter_map(|(key, value)| Some((key.into(), value?))));
        let env =
            std::env::vars_os().map(|(name, value)| (name.to_string_lossy().into(), value.to_string_lossy().into()));
        Sources { file: self.config, env: env.collect(), flags }
    }
}

pub fn run(args: Args) -> anyhow::Result<()> {
    logging::init(&args.logging);
    let fatal_panics = FatalPanics::begin();
    let mode = args.mode();
    let (settings, warnings) = tierlog_settings::load(&args.into_sources())?;
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    disk::raise_open_file_limit();

    // One more than there are cores, since one is always kept out of disk calls that may stall.
    let workers = std::thread::available_parallelism().map_or(1, usize::from) + 1;
    let (control, network) =
        (runtime("control").worker_threads(1).build()?, runtime("network").worker_threads(workers).build()?);
    let runtimes = [control, network, runtime("background").build()?, compactor_runtime()?];
    let [control, network, background, low_priority] = runtimes.each_ref().map(|runtime| runtime.handle().clone());
    let outcome = runtimes[1].block_on(serve(mode, settings, Runtimes { control, network, background, low_priority }));
    // A task may panic on a timer or socket of a runtime that has shut down before its own.
    drop(fatal_panics);
    runtimes.into_iter().for_each(Runtime::shutdown_background);
    outcome
}

fn runtime(name: &str) -> Builder {
    let mut builder = Builder::new_multi_thread();
    builder.thread_name(name).enable_all();
    builder
}

/// The threads that do the heavy work yield to all others. The event loop, which starts first, does not: it drives
/// connections to the bucket that fetches and uploads reuse.
fn compactor_runtime() -> std::io::Result<Runtime> {
    let has_event_loop = AtomicBool::new(false);
    let on_thread_start = move || {
        if has_event_loop.swap(true, Ordering::Relaxed) {
            disk::lower_thread_priority();
        }
    };
    runtime("compactor").worker_threads(1).on_thread_start(on_thread_start).build()
}

async fn serve(mode: Mode, mut settings: Settings, runtimes: Runtimes) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut stop_signal = async || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };

    let config = settings.broker().clone();
    let tls = config.security.tls.as_ref().map(Tls::load).transpose()?.map(Arc::new);
    let (mut kafka_listeners, mut kafka_ports) = (Vec::new(), Vec::new());
    for listener in &config.listeners {
        let (listener, port) = listen(&listener.address, "--listen").await?;
        kafka_listeners.push(listener);
        kafka_ports.push(port);
    }
    let (http_listener, http_port) = listen(&config.http, "--http").await?;
    settings.set_bound(&kafka_ports, http_port);
    let peers = match &config.cluster.listener {
        Some(address) => Some(PeerNetwork::serve(listen(address, "--peer-listen").await?.0, tls.clone(), &runtimes)?),
        None => None,
    };
    let uploads_at_stop = mode != Mode::ReadOnly && config.shutdown_flush_timeout_ms > 0;
    let cut_short = |reason: &str| if uploads_at_stop { Err(NotUploaded(reason.into()).into()) } else { Ok(()) };
    let has_data = config.data_dirs.iter().any(|dir| dir.read_dir().is_ok_and(|mut entries| entries.next().is_some()));
    let start = async {
        let network = peers.clone().map(|peers| peers as Arc<dyn Network>);
        let bucket = tierlog_broker::open_bucket(&config, mode).await?;
        let (clock, disk) = (Arc::new(SystemClock), Arc::new(RealDisk));
        let environment = Environment { clock, disk, bucket, runtimes, network, tier_config: Default::default() };
        anyhow::Ok(Broker::start(mode, settings, environment).await?)
    };
    let broker = tokio::select! {
        broker = start => broker?,
        () = stop_signal() => return if has_data { cut_short("the stop came before the start was complete") } else { Ok(()) },
    };

    if let Some(tls) = &tls {
        tokio::spawn(tls.clone().follow_files());
    }
    let server = Arc::new(kafka::Server::new(broker.clone(), tls, peers));
    tokio::spawn(net::http::serve(server.clone(), http_listener, http::routes(server.clone())));
    announce(&broker);
    let stop_asked = Notify::new();
    let second_signal = async {
        stop_signal().await;
        stop_asked.notify_one();
        stop_signal().await;
    };
    tokio::select! {
        outcome = serve_and_stop(&server, kafka_listeners, &stop_asked) => outcome,
        () = second_signal => cut_short("a second signal cut the stop short"),
    }
}

async fn serve_and_stop(
    server: &Arc<kafka::Server>,
    listeners: Vec<TcpListener>,
    stop_asked: &Notify,
) -> anyhow::Result<()> {
    let broker = &server.broker;
    let serving = async {
        tokio::select! {
            () = stop_asked.notified() => {}
            failure = broker.node.failed() => return Some(failure),
        }
        server.is_stopping.store(true, Ordering::Relaxed);
        broker.hand_over().await;
        None
    };
    match server.serve_until(listeners, serving).await {
        Some(reason) if broker.membership.has_retired() => {
            tracing::info!("{reason}");
            tokio::time::sleep(LAST_ANSWER).await;
            return Ok(());
        }
        Some(failure) => return Err(broker.explain_failure(failure).await.into()),
        None => {}
    }
    tracing::info!("stopping; signal again to stop without waiting for the bucket");
    let stopped = match broker.stop().await {
        Ok(stopped) => stopped,
        Err(failure) => return Err(broker.explain_failure(failure).await.into()),
    };
    tracing::info!("stopped");
    stopped.upload_failure.map_or(Ok(()), |reason| Err(NotUploaded(reason).into()))
}

/// A stop after which the disk may hold records that the bucket lacks.
#[derive(Debug)]
pub struct NotUploaded(String);

impl NotUploaded {
    /// `EX_TEMPFAIL`, which sets it apart from a failure of the service.
    pub const EXIT_STATUS: u8 = 75;
}

impl std::fmt::Display for NotUploaded {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let reason = tierlog_cli::output::escape(&self.0);
        write!(
            formatter,
            "the bucket may lack records ({reason}); keep the disk, from which the next start uploads them"
        )
    }
}

impl std::error::Error for NotUploaded {}

/// The listener, and the port that it really got.
async fn listen(address: &Address, flag: &str) -> anyhow::Result<(TcpListener, u16)> {
    let bind = async {
        let mut candidates: Vec<_> = tokio::net::lookup_host((&*address.host, address.port)).await?.collect();
        candidates.sort_by_key(|candidate| candidate.is_ipv6());
        let target = *candidates.first().context("the host has no address")?;
        let socket = if target.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(target)?;
        anyhow::Ok(socket.listen(LISTEN_BACKLOG)?)
    };
    let listener =
        bind.await.map_err(|error| anyhow!("cannot listen on {address}: {error}; choose another with {flag}"))?;
    let port = listener.local_addr()?.port();
    Ok((listener, port))
}

fn announce(broker: &Broker) {
    let (config, bucket) = (broker.node.config(), &broker.node.tier.bucket);
    tracing::info!(kafka = %config.listeners[0].address, http = %config.http, cluster_id = broker.cluster_id, "ready");

    let dirs: Vec<_> = broker.node.data_dirs.iter().map(|dir| dir.path.display().to_string()).collect();
    let endpoint = bucket.endpoint().map(|endpoint| format!(" at {endpoint}")).unwrap_or_default();
    let program = std::env::args_os().next().map_or("tierlog".into(), |path| path.to_string_lossy().into_owned());
    let reachable = kafka::reachable_address(config);
    let is_default = reachable == Settings::default().broker().listeners[0].address;
    let protocol = config.listeners[0].protocol;
    let mut server = match protocol.is_tls() {
        true => format!(" --server {}://{reachable}", protocol.name()),
        false if is_default => String::new(),
        false => format!(" --server {reachable}"),
    };
    if protocol.is_sasl() {
        server += &format!(" --user {}", config.security.admin.as_ref().map_or("NAME", |(user, _)| user));
    }
    let password = if protocol.is_sasl() { ", with the password in TIERLOG_PASSWORD" } else { "" };
    let kafka = match &config.listeners[..] {
        [only] if protocol == Protocol::Plaintext => only.address.to_string(),
        all => all.iter().map(Listener::to_string).collect::<Vec<_>>().join(", "),
    };
    let restored = broker.restore_report().map(|report| format!("{report}\n\n")).unwrap_or_default();
    let (role, hints) = match broker.node.is_read_replica() {
        true => (", as a read-only replica", format!("{program} topic list{server}")),
        false => (
            "",
            format!(
                "echo hello | {program} produce greetings{server}
  {program} consume greetings{server}
  {program} topic describe greetings{server}"
            ),
        ),
    };
    let node =
        config.cluster.listener.as_ref().map(|peer| format!(", as node {} with peers on {peer}", config.node_id));
    let role = node.as_deref().unwrap_or(role);
    let is_tiered = broker.node.settings.topic(&broker.dynamic(), &Default::default()).remote_storage;
    let untiered =
        if is_tiered || broker.node.is_read_replica() { "" } else { " (topics are NOT uploaded to it by default)" };
    let banner = format!(
        "{restored}tierlog {version} is ready{role}.

  Kafka   {kafka}
  HTTP    {http}
  Disk    {dirs}
  Bucket  {url}{endpoint}{untiered}

Point a Kafka client at {reachable}, or try{password}:

  {hints}
",
        version = env!("CARGO_PKG_VERSION"),
        http = config.http_url(),
        dirs = dirs.join(", "),
        url = bucket.url(),
    );
    writeln!(std::io::stdout(), "{banner}").ok();
}

//! A deterministic simulation of the whole service, as a single node and as a cluster of three to five.
//!
//! A seed decides everything: the settings (`plan`), what `clients` send, how tasks interleave (`executor`), and each of
//! the `faults` of the disks, the bucket and the network. Real brokers, which only `server` touches, run on one thread
//! with paused clocks through the `scenario`. Every write to a segment, eviction, change to the bucket and answer to a
//! client is held against the `model`; a broken rule, like any other panic, fails the seed.
//!
//! `TIERLOG_TEST_SEEDS` is a count or a range `FROM..TO`. With a single seed, all that happens is printed.

mod clients;
mod cluster;
mod directed;
mod disk;
mod executor;
mod faults;
mod host;
mod model;
mod network;
mod plan;
mod scenario;
mod server;
mod world;

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Once, mpsc};
use std::time::{Duration, Instant};

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use world::{Report, World};

/// In real time. A task that spins stops the simulated clock, and so does a plain lock that is held across a disk call.
const SEED_TIMEOUT: Duration = Duration::from_secs(300);
/// A run ends when so many seeds have failed.
const MAX_FAILURES: usize = 10;

/// A kind of service, and the events that its seeds must get to, so that the checks cannot fall idle unnoticed.
struct Suite {
    name: &'static str,
    /// A seed picks one.
    sizes: &'static [i32],
    default_seeds: u64,
    /// Within the default number of seeds, besides [`EVENTS`].
    events: &'static [&'static str],
    /// Within ten times as many.
    rare_events: &'static [&'static str],
}

const EVENTS: &[&str] = &[
    "acknowledged batches",
    "cold fetches",
    "deletions of records",
    "evictions",
    "failed or delayed bucket requests",
    "fetches with aborted records",
    "fetches with compacted records",
    "hot fetches",
    "kills",
    "look-ups by time",
    "manifest commits",
    "offset commits",
    "power cuts",
    "preemptions inside disk calls",
    "registered schemas",
    "restore points",
    "retries answered as duplicates",
    "syncs of a write-ahead log",
    "transactions aborted",
    "transactions committed",
    "unpromised records lost",
];

const SINGLE_NODE: Suite = Suite {
    name: "single",
    sizes: &[1],
    default_seeds: 100,
    events: &[
        "clean stops",
        "clock steps",
        "crashes during a start",
        "deletions of retired objects",
        "directories taken offline",
        "dropped tombstones",
        "exported rows",
        "failed disk writes",
        "purges of deleted records",
        "restores",
        "starts with a wrong clock",
        "starts without the bucket",
        "take-overs",
        "transactions restored whole",
        "undeletes of records",
        "writes refused for space",
    ],
    rare_events: &["commits of a fenced leader that did not count", "deleted topics", "undeleted topics"],
};

const CLUSTER: Suite = Suite {
    name: "cluster",
    sizes: &[3, 3, 3, 3, 4, 5],
    default_seeds: 20,
    events: &["changes of leader", "cuts", "isolations", "lost messages", "pauses", "replicated batches"],
    rare_events: &[
        "clean stops",
        "clock steps",
        "deleted topics",
        "directories taken offline",
        "dropped tombstones",
        "exported rows",
        "failed disk writes",
        "hanging reads",
        "hanging syncs",
        "hanging writes",
        "reassignments",
        "restore points with partitions behind",
        "restores",
        "undeleted topics",
        "undeletes of records",
        "wiped disks",
        "writes taken by a stale leader",
    ],
};

thread_local!(static HAS_PANICKED: Cell<bool> = const { Cell::new(false) });

fn one_in(times: u8) -> bool {
    fastrand::u8(..times) == 0
}

fn pick<T: Copy, const N: usize>(choices: [T; N]) -> T {
    choices[fastrand::usize(..N)]
}

/// `None` if the seed fails; the panic has said why.
fn run(seed: u64, sizes: &'static [i32], is_verbose: bool, story: fn(&Arc<World>)) -> Option<Report> {
    // tokio swallows the panics of its tasks.
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            HAS_PANICKED.set(true);
            usual(panic);
        }));
    });
    let thread = std::thread::Builder::new().name(format!("seed {seed}")).stack_size(16 << 20).spawn(move || {
        tierlog_tier::testing::threads::turn_on();
        let _logs = is_verbose.then(|| {
            let logger = tracing_subscriber::fmt().without_time().with_ansi(false).with_test_writer().finish();
            let targets = Targets::new().with_default(Level::INFO).with_target("openraft", Level::ERROR);
            tracing::subscriber::set_default(logger.with(targets))
        });
        fastrand::seed(seed);
        let world = World::new(*fastrand::choice(sizes).expect("a size"), is_verbose);
        story(&world);
        (!HAS_PANICKED.get()).then(|| world.report())
    });
    thread.expect("a thread").join().ok().flatten()
}

fn chosen_seeds(default: u64) -> Range<u64> {
    let Ok(text) = std::env::var("TIERLOG_TEST_SEEDS") else { return 0..default };
    let (from, to) = text.split_once("..").unwrap_or(("0", &text));
    let number = |text: &str| text.parse().expect("TIERLOG_TEST_SEEDS must be a count, or FROM..TO");
    number(from)..number(to)
}

impl Suite {
    fn check_rules(&self) {
        let (seeds, began, sizes) = (chosen_seeds(self.default_seeds), Instant::now(), self.sizes);
        let (next, count) = (Arc::new(AtomicU64::new(seeds.start)), seeds.end - seeds.start);
        let (sender, outcomes) = mpsc::channel();
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            let (next, sender) = (next.clone(), sender.clone());
            std::thread::spawn(move || {
                let seeds = std::iter::repeat_with(|| next.fetch_add(1, SeqCst)).take_while(|&seed| seed < seeds.end);
                let mut outcomes = seeds.map(|seed| (seed, run(seed, sizes, count == 1, scenario::play)));
                outcomes.try_for_each(|outcome| sender.send(outcome)).ok();
            });
        }

        let (mut waiting, mut total, mut failed) = (BTreeSet::from_iter(seeds), Report::default(), Vec::new());
        while let Some(&oldest) = waiting.first().filter(|_| failed.len() < MAX_FAILURES) {
            let outcome = outcomes.recv_timeout(SEED_TIMEOUT);
            let (seed, report) = outcome.unwrap_or_else(|_| panic!("seed {oldest} does not end"));
            waiting.remove(&seed);
            report.map_or_else(|| failed.push(seed), |report| total.add(report));
        }
        let name = self.name;
        println!("{} {name} seeds ran in {:.1?}", count - waiting.len() as u64, began.elapsed());
        total.events.iter().for_each(|(event, times)| println!("{times:>12}  {event}"));
        assert!(failed.is_empty(), "the seeds {failed:?} failed; watch one with tests/simulate {name} --seed N");
        for (events, factor) in [(EVENTS, 1), (self.events, 1), (self.rare_events, 10)] {
            let missed: Vec<_> = events.iter().filter(|event| !total.events.contains_key(*event)).collect();
            let is_enough = count >= factor * self.default_seeds;
            assert!(!is_enough || missed.is_empty(), "the simulation no longer gets to {missed:?}");
        }
    }

    fn check_replays(&self) {
        let mut digests = BTreeSet::new();
        for seed in chosen_seeds(self.default_seeds).step_by(10) {
            let [first, second] = [(); 2].map(|()| run(seed, self.sizes, false, scenario::play).expect("a clean run"));
            assert_eq!(first, second, "seed {seed} went two ways");
            assert!(digests.insert(first.digest), "seed {seed} went the way of another");
        }
    }
}

#[test]
fn single_keeps_the_rules() {
    SINGLE_NODE.check_rules();
}

#[test]
fn single_replays_identically() {
    SINGLE_NODE.check_replays();
}

#[test]
fn cluster_keeps_the_rules() {
    CLUSTER.check_rules();
}

#[test]
fn cluster_replays_identically() {
    CLUSTER.check_replays();
}

//! A deterministic simulation of the whole service.
//!
//! A seed decides everything: the settings, what clients send, how tasks interleave, and each fault of the disk and
//! the bucket. The real [`Broker`](crate::Broker) runs on one thread with a paused clock, through crashes, restores
//! and take-overs (`scenario`). Every write to a segment, eviction, change to the bucket and answer to a client is held
//! against the `model`; a broken rule, like any other panic, fails the seed.
//!
//! `TIERLOG_TEST_SEEDS` is a count or a range `FROM..TO`. With a single seed, all that happens is printed.

mod clients;
mod disk;
mod model;
mod process;
mod scenario;
mod world;

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Once, mpsc};
use std::time::{Duration, Instant};

use world::{Report, World};

const DEFAULT_SEEDS: u64 = 200;
/// In real time. A task that spins stops the simulated clock.
const PATIENCE: Duration = Duration::from_secs(300);

thread_local!(static HAS_PANICKED: Cell<bool> = const { Cell::new(false) });

/// `None` if the seed fails; the panic has said why.
fn run(seed: u64, is_verbose: bool) -> Option<Report> {
    // tokio swallows the panics of its tasks.
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            HAS_PANICKED.set(true);
            usual(panic);
        }));
    });
    let thread = std::thread::Builder::new().name(format!("seed {seed}")).spawn(move || {
        tierlog_tier::testing::inline::turn_on();
        let logger = || tracing_subscriber::fmt().without_time().with_ansi(false).with_test_writer().finish();
        let _logs = is_verbose.then(|| tracing::subscriber::set_default(logger()));
        fastrand::seed(seed);
        let world = World::new(is_verbose);
        scenario::play(&world);
        (!HAS_PANICKED.get()).then(|| world.report())
    });
    thread.expect("a thread").join().ok().flatten()
}

fn chosen_seeds() -> Range<u64> {
    let Ok(text) = std::env::var("TIERLOG_TEST_SEEDS") else { return 0..DEFAULT_SEEDS };
    let (from, to) = text.split_once("..").unwrap_or(("0", &text));
    let number = |text: &str| text.parse().expect("TIERLOG_TEST_SEEDS must be a count, or FROM..TO");
    number(from)..number(to)
}

#[test]
fn the_rules_hold() {
    let (seeds, began) = (chosen_seeds(), Instant::now());
    let (next, count) = (Arc::new(AtomicU64::new(seeds.start)), seeds.end - seeds.start);
    let (sender, outcomes) = mpsc::channel();
    for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
        let (next, sender) = (next.clone(), sender.clone());
        std::thread::spawn(move || {
            let seeds = std::iter::repeat_with(|| next.fetch_add(1, SeqCst)).take_while(|&seed| seed < seeds.end);
            seeds.map(|seed| (seed, run(seed, count == 1))).try_for_each(|outcome| sender.send(outcome)).ok();
        });
    }

    let (mut waiting, mut total) = (seeds.collect::<BTreeSet<_>>(), Report::default());
    while let Some(&oldest) = waiting.first() {
        let (seed, report) = outcomes.recv_timeout(PATIENCE).unwrap_or_else(|_| panic!("seed {oldest} does not end"));
        waiting.remove(&seed);
        total.add(report.unwrap_or_else(|| panic!("seed {seed} failed; watch it with tests/simulate --seed {seed}")));
    }
    println!("{count} seeds ran clean in {:.1?}", began.elapsed());
    total.events.iter().for_each(|(event, times)| println!("{times:>12}  {event}"));
    for (events, enough_seeds) in [(world::EVENTS, DEFAULT_SEEDS), (world::RARE_EVENTS, 10 * DEFAULT_SEEDS)] {
        let missed: Vec<_> = events.iter().filter(|event| !total.events.contains_key(*event)).collect();
        assert!(count < enough_seeds || missed.is_empty(), "the simulation no longer gets to {missed:?}");
    }
}

#[test]
fn a_seed_replays_identically() {
    let mut digests = BTreeSet::new();
    for seed in chosen_seeds().step_by(20) {
        let [first, second] = [(); 2].map(|()| run(seed, false).expect("a clean run"));
        assert_eq!(first, second, "seed {seed} went two ways");
        assert!(digests.insert(first.digest), "seed {seed} went the way of another");
    }
}

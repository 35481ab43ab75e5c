//! What goes wrong, and how often.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tierlog_hot::disk::Disk;

use super::clients::Session;
use super::cluster::Cluster;
use super::disk::{Call, DATA_DIRS, Stall};
use super::host::{Host, Weather};
use super::network::{CLIENTS, Leg};
use super::{one_in, pick};

/// Long enough for journal entries to be collected, and orphans swept.
pub const STALL: Duration = Duration::from_secs(11 * 60);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Fault {
    Weather,
    LateLanding,
    Stall,
    ClockStep,
    FailingWrites,
    FailingSync,
    SlowDisk,
    HangingDisk,
    Crash,
    Stop,
    Pause,
    Noise,
    /// Of one link, in one direction or both.
    Cut,
    /// Of a node or two from the others, and perhaps from the clients.
    Isolation,
    KillAll,
    Wipe,
    /// Every disk is lost, and the service is restored.
    Disaster,
}

/// Each fault's weight on a single node, and in a cluster.
const MIX: &[(Fault, [usize; 2])] = &[
    (Fault::Weather, [20, 8]),
    (Fault::LateLanding, [8, 3]),
    (Fault::Stall, [12, 3]),
    (Fault::ClockStep, [8, 4]),
    (Fault::FailingWrites, [6, 4]),
    (Fault::FailingSync, [4, 3]),
    (Fault::SlowDisk, [5, 6]),
    (Fault::HangingDisk, [1, 4]),
    (Fault::Crash, [20, 20]),
    (Fault::Stop, [4, 6]),
    (Fault::Pause, [1, 10]),
    (Fault::Noise, [2, 8]),
    (Fault::Cut, [1, 12]),
    (Fault::Isolation, [0, 14]),
    (Fault::KillAll, [0, 6]),
    (Fault::Wipe, [0, 5]),
    (Fault::Disaster, [5, 1]),
];

impl Fault {
    pub fn any(is_replicated: bool) -> Self {
        let lots =
            MIX.iter().flat_map(|(fault, weights)| std::iter::repeat_n(*fault, weights[usize::from(is_replicated)]));
        fastrand::choice(Vec::from_iter(lots)).expect("a fault")
    }
}

impl Cluster {
    /// Sets off a fault that needs no help from the scenario.
    pub fn inject(&mut self, fault: Fault) {
        let (world, duration) = (self.world.clone(), Duration::from_millis(fastrand::u64(300..5000)));
        let (node, network) = (world.any_node(), &world.network);
        world.log.note((fault, node));
        match (fault, self.host(node)) {
            (Fault::Weather, host) => {
                let (weather, hosts) = (any_weather(), if one_in(2) { self.hosts() } else { Vec::from_iter(host) });
                world.log.note(weather);
                hosts.iter().for_each(|host| *host.weather.lock() = weather);
            }
            (Fault::LateLanding, _) => world.store.land_late(),
            (Fault::Stall, _) => self.stall(STALL),
            (Fault::Noise, _) => network.set_noise(pick([0, 2, 5, 20])),
            (Fault::Cut, _) => {
                let other = (node + fastrand::i32(1..=world.nodes)) % (world.nodes + 1);
                match fastrand::u8(..5) {
                    0 => network.cut(Leg::Request { caller: other, callee: node }, duration),
                    1 => network.cut(Leg::Reply { caller: other, callee: node }, duration),
                    2 => network.cut_one_way(other, node, duration),
                    _ => network.cut_both_ways(node, other, duration),
                }
                world.log.count("cuts", 1);
            }
            (Fault::Isolation, _) => {
                let (inside, ways) = ([node, pick([node, node, world.any_node()])], fastrand::u8(..5));
                let outside = (pick([1, 1, CLIENTS])..=world.nodes).filter(|other| !inside.contains(other));
                for (one, other) in outside.flat_map(|other| inside.map(|one| (one, other))) {
                    match ways {
                        0 => network.cut_one_way(one, other, duration),
                        1 => network.cut_one_way(other, one, duration),
                        _ => network.cut_both_ways(one, other, duration),
                    }
                }
                world.log.count("isolations", 1);
            }
            (Fault::KillAll, _) => (1..=world.nodes).for_each(|each| self.crash(each, !one_in(4))),
            (Fault::Wipe, _) => self.wipe(node),
            (Fault::ClockStep, Some(host)) => world.log.count("clock steps", (step_clock(&host) != 0).into()),
            (Fault::FailingWrites | Fault::FailingSync, Some(host)) => trouble_disk(&host, fault),
            (Fault::SlowDisk, Some(host)) => stall_disk(&host, self.after(duration)),
            (Fault::HangingDisk, Some(host)) => stall_disk(&host, i64::MAX),
            (Fault::Crash, Some(host)) if !one_in(3) => *host.steps_left.lock() = Some(fastrand::u32(..60)),
            (Fault::Crash, _) => self.crash(node, !one_in(3)),
            (Fault::Stop, Some(host)) if host.is_serving() => {
                self.machine(node).process.iter().for_each(|it| it.stop())
            }
            (Fault::Pause, Some(_)) => {
                let until_ms = self.after(duration);
                self.machine(node).process.iter_mut().for_each(|process| process.executor.paused_until_ms = until_ms);
                world.log.count("pauses", 1);
            }
            _ => {}
        }
    }

    /// Once in a run, since a second voter without its disk could leave no majority.
    fn wipe(&mut self, node: i32) {
        if self.plan.survives_lost_disk() && !self.has_wiped {
            self.crash(node, false);
            let machine = self.machine(node);
            (machine.disk, machine.is_established) = (Arc::default(), false);
            self.has_wiped = true;
            self.world.log.count("wiped disks", 1);
        }
    }

    /// Ends every fault. A process whose disk has failed it is started again, as its operator would.
    pub fn heal(&mut self, weather: Weather) {
        self.world.log.note(("the faults end", weather));
        self.world.network.heal();
        self.has_faulty_starts = false;
        for node in 1..=self.world.nodes {
            if self.host(node).is_some_and(|host| host.is_dead() || host.disk_faults.lock().has_struck()) {
                self.crash(node, one_in(2));
            }
            let machine = self.machine(node);
            machine.restart_ms = 0;
            if let Some(process) = &mut machine.process {
                process.executor.paused_until_ms = 0;
                calm(&process.host, weather);
            }
        }
    }
}

pub fn calm(host: &Host, weather: Weather) {
    let mut faults = host.disk_faults.lock();
    (faults.failing_writes, faults.sound_syncs, faults.stall) = (0.0, None, None);
    (*host.weather.lock(), *host.steps_left.lock()) = (weather, None);
}

pub fn trouble_start(host: &Host, is_established: bool) {
    *host.weather.lock() = any_weather();
    *host.steps_left.lock() = one_in(5).then(|| fastrand::u32(..if one_in(2) { 40 } else { 250 }));
    if one_in(12) {
        trouble_disk(host, pick([Fault::FailingWrites, Fault::FailingWrites, Fault::FailingSync]));
    }
    // With neither a bucket nor a last run, no server could know.
    if one_in(4) && (!is_established || host.disk.open("/a/clock.state".as_ref()).is_ok()) {
        host.world.log.count("starts with a wrong clock", (step_clock(host) != 0).into());
    }
}

/// A failed sync takes exactly its data directory offline.
pub fn check_failed_sync(host: &Arc<Host>) {
    let Some(session) = Session::of(host).filter(|_| host.is_serving()) else { return };
    let faults = host.disk_faults.lock();
    let Some(path) = faults.betrayed.as_ref().filter(|_| !faults.has_hung) else { return };
    for (dir, is_offline) in session.server.data_dirs() {
        assert_eq!(is_offline, path.starts_with(dir), "a sync of {path:?} has failed");
    }
    host.world.log.count("directories taken offline", 1);
}

fn any_weather() -> Weather {
    use Weather::*;
    pick([Calm, Calm, Calm, Rough(5), Rough(5), Rough(30), Slow, Outage, Silence])
}

fn step_clock(host: &Host) -> i64 {
    const HOUR_MS: i64 = 3_600_000;
    let error_ms = pick([0, 1, -1, 365 * 24, -365 * 24]) * HOUR_MS;
    host.world.log.note((host.node, "the clock is ahead by", error_ms));
    host.clock_error_ms.store(error_ms, SeqCst);
    error_ms
}

fn stall_disk(host: &Host, until_ms: i64) {
    use Call::*;
    let stall = Stall {
        dir: pick(DATA_DIRS),
        calls: pick([&[Sync][..], &[Write, Sync], &[Read], &[Read, Write, Sync]]),
        until_ms,
    };
    host.world.log.note(stall);
    host.disk_faults.lock().stall = Some(stall);
}

fn trouble_disk(host: &Host, fault: Fault) {
    let mut faults = host.disk_faults.lock();
    match fault {
        Fault::FailingSync if faults.betrayed.is_none() => faults.sound_syncs = Some(fastrand::u32(..30)),
        _ => faults.failing_writes = pick([0.02, 0.2, 1.0]),
    }
}

//! Consumers come and go, topics change and the coordinator restarts, over a network that may delay, repeat and lose.
//!
//! Throughout, no two consumers can commit for one partition, and the log equals the live state. Where nothing is
//! lost, no two even work on one. Once the trouble ends, every partition finds its owner and the writing stops.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;

use super::clients::{Consumer, Kind, Request, Response, partitions_of};
use super::host::{GROUP, Host, REBALANCE_MS, SESSION_MS};
use crate::group::consumer::{Partition, Partitions};
use crate::group::coordinator::Group;
use crate::group::{Committer, Ticket};

const STEP_MS: i64 = 250;
const SUBSCRIPTIONS: [&[&str]; 5] = [&["a", "b"], &["a"], &["a", "b"], &["b", "c"], &["a", "b", "c"]];

/// One request of one seat. Answers to any but its latest are ignored.
type Call = (usize, u64);

enum Packet {
    Request(Call, Request),
    Response(Call, Response),
}

#[derive(Default)]
struct Seat {
    consumer: Option<Consumer>,
    call: u64,
    is_waiting: bool,
    /// When it next sends, or gives up waiting.
    due: i64,
}

struct Simulation {
    rng: Rng,
    host: Host,
    kinds: &'static [Kind],
    is_lossy: bool,
    is_calm: bool,
    seats: Vec<Seat>,
    network: BTreeMap<(i64, u64), Packet>,
    parked: BTreeMap<Ticket, Call>,
}

impl Simulation {
    fn one_in(&mut self, count: u32) -> bool {
        self.rng.u32(..count) == 0
    }

    fn post(&mut self, packet: Packet) {
        let is_rough = self.is_lossy && !self.is_calm;
        if !(is_rough && self.one_in(25)) {
            let longest = if is_rough && self.one_in(15) { 2 * i64::from(SESSION_MS) } else { 2 * STEP_MS };
            self.network.insert((self.host.now + self.rng.i64(0..longest), self.host.ticket()), packet);
        }
    }

    fn send(&mut self, call: Call, request: Request) {
        if self.is_lossy && !self.is_calm && self.one_in(8) {
            self.post(Packet::Request(call, request.clone()));
        }
        self.post(Packet::Request(call, request));
    }

    fn serve(&mut self, call: Call, request: Request) {
        let host = &mut self.host;
        let response = match request {
            Request::Join(request) => return assert!(self.parked.insert(host.send_join(9, &request), call).is_none()),
            Request::Sync(request) => return assert!(self.parked.insert(host.send_sync(&request), call).is_none()),
            Request::Leave(id) => return drop(host.run(|groups, step| groups.leave(step, GROUP, &[(&id, None)]))),
            Request::Beat(request) => Response::Beat(host.beat(&request).map_err(|denial| denial.code)),
            Request::Heartbeat { member_id, instance_id, generation } => {
                let who = Committer { member_id: &member_id, instance_id: instance_id.as_deref(), generation };
                Response::Plain(host.run(|groups, step| groups.heartbeat(step, GROUP, who)))
            }
        };
        self.post(Packet::Response(call, response));
    }

    fn advance(&mut self) {
        let appended = self.host.appended;
        self.host.pass(STEP_MS);
        let now = self.host.now;
        for index in 0..self.seats.len() {
            let seat = &mut self.seats[index];
            let Some(consumer) = seat.consumer.as_mut().filter(|_| seat.due <= now) else { continue };
            if seat.is_waiting {
                consumer.time_out();
            }
            let request = consumer.next_request(&self.host);
            let may_park = matches!(request, Request::Join(_) | Request::Sync(_));
            (seat.call, seat.is_waiting) = (seat.call + 1, true);
            seat.due = now + 3000 + if may_park { REBALANCE_MS.into() } else { 0 };
            let call = (index, seat.call);
            self.send(call, request);
        }
        while let Some(entry) = self.network.first_entry().filter(|entry| entry.key().0 <= now) {
            match entry.remove() {
                Packet::Request(call, request) => self.serve(call, request),
                Packet::Response((index, call), response) => {
                    let seat = &mut self.seats[index];
                    if let Some(consumer) = seat.consumer.as_mut().filter(|_| seat.is_waiting && seat.call == call) {
                        consumer.receive(&self.host, response);
                        (seat.is_waiting, seat.due) = (false, now + if consumer.is_at_rest() { 1500 } else { 0 });
                    }
                }
            }
        }
        for (ticket, reply) in std::mem::take(&mut self.host.replies) {
            let call = self.parked.remove(&ticket).expect("a ticket was answered twice");
            self.post(Packet::Response(call, Response::Parked(reply)));
        }
        self.check_owners();
        if self.host.appended > appended {
            self.check_coordinator();
        }
    }

    fn disturb(&mut self) {
        let index = self.rng.usize(..self.seats.len());
        match self.rng.u32(..10) {
            0 => {
                let name = self.rng.choice(["a", "b", "c"]).unwrap();
                let count = self.host.topics.get(name).map_or(0, |(_, count)| *count);
                // Classic members know topics by name, so only the others can tell a new topic from a deleted one.
                let deletes = self.kinds == [Kind::Modern] && self.one_in(3);
                self.host.set_topic(name, if deletes { 0 } else { count + 1 });
                self.consumers().filter(|consumer| consumer.is_at_rest()).for_each(Consumer::rejoin);
            }
            1 if self.is_lossy => {
                self.host.restart();
                self.parked.clear();
                self.check_coordinator();
            }
            _ => {
                self.seats[index].call += 1;
                self.seats[index].is_waiting = false;
                match self.seats[index].consumer.take() {
                    // Without a farewell, it has crashed.
                    Some(consumer) => {
                        if let Some(request) = consumer.farewell().filter(|_| !self.one_in(4)) {
                            self.send((index, 0), request);
                        }
                    }
                    None => {
                        let (kind, instance) = (*self.rng.choice(self.kinds).unwrap(), format!("i{index}"));
                        let instance = (index < 2).then_some(instance);
                        let consumer = Consumer::new(kind, SUBSCRIPTIONS[index], instance, self.host.ticket());
                        // Its predecessor's requests must have arrived, unless the network is meant to reorder.
                        (self.seats[index].consumer, self.seats[index].due) = (Some(consumer), self.host.now + 1000);
                    }
                }
            }
        }
    }

    fn consumers(&mut self) -> impl Iterator<Item = &mut Consumer> {
        self.seats.iter_mut().filter_map(|seat| seat.consumer.as_mut())
    }

    fn may_commit(&mut self, index: usize, (topic, partition): Partition) -> bool {
        let consumer = self.seats[index].consumer.as_ref().unwrap();
        let Some(name) = self.host.coordinator.catalog.name_of(topic) else { return false };
        let (member_id, instance_id) = (&*consumer.member_id, consumer.instance_id.as_deref());
        let mut commit = self.host.commit_of(name, partition, self.host.now);
        commit.by = Committer { member_id, instance_id, generation: consumer.generation };
        self.host.commit(commit).is_ok()
    }

    fn check_owners(&mut self) {
        let mut owners: BTreeMap<Partition, Vec<usize>> = BTreeMap::new();
        for (index, seat) in self.seats.iter().enumerate() {
            let owned = seat.consumer.iter().flat_map(|consumer| &consumer.owned);
            owned.for_each(|partition| owners.entry(*partition).or_default().push(index));
        }
        for (partition, rivals) in owners.into_iter().filter(|(_, rivals)| rivals.len() > 1) {
            assert!(self.is_lossy, "{rivals:?} all work on {partition:?}");
            let committers = rivals.iter().filter(|index| self.may_commit(**index, partition)).count();
            assert!(committers <= 1, "{rivals:?} can all commit for {partition:?}");
        }
    }

    fn check_coordinator(&self) {
        self.host.check_stored();
        let mut parked = BTreeSet::new();
        match self.host.coordinator.group(GROUP) {
            Some(Group::Consumer(group)) => {
                let mut held = Partitions::new();
                assert!(group.members.values().flat_map(|member| member.current.held()).all(|one| held.insert(*one)));
            }
            Some(Group::Classic(group)) => {
                parked.extend(group.members.values().flat_map(|one| [one.parked_join, one.parked_sync]).flatten());
            }
            None => {}
        }
        assert!(parked.iter().eq(self.parked.keys()), "a request was dropped without an answer");
    }

    fn has_converged(&mut self) -> bool {
        let topics: Vec<_> = self.consumers().flat_map(|consumer| consumer.topics).collect();
        let mut owned: Vec<_> = self.consumers().flat_map(|consumer| consumer.owned.clone()).collect();
        owned.sort();
        owned.iter().eq(&partitions_of(&self.host, &topics))
            && self.consumers().all(|consumer| consumer.is_at_rest())
            && self.host.state().is_none_or(|state| state == if topics.is_empty() { "Empty" } else { "Stable" })
    }

    fn run_for(&mut self, ms: i32) {
        (0..i64::from(ms) / STEP_MS).for_each(|_| self.advance());
    }

    fn run(&mut self) {
        for _ in 0..500 {
            self.advance();
            if self.one_in(12) {
                self.disturb();
            }
        }
        self.is_calm = true;
        self.run_for(2 * (REBALANCE_MS + SESSION_MS));
        if matches!(self.host.coordinator.group(GROUP), Some(Group::Classic(_))) {
            // A static member's return starts no rebalance, even if its former self was about to ask for one.
            self.consumers().filter(|consumer| consumer.is_at_rest()).for_each(Consumer::rejoin);
        }
        self.run_for(2 * SESSION_MS);
        assert!(self.has_converged(), "no convergence");

        let (appended, state) = (self.host.appended, self.host.state());
        self.host.restart();
        self.run_for(SESSION_MS + 2000);
        assert!(self.has_converged(), "a restart disturbed the group");
        assert!(self.host.appended == appended || state.unwrap() == "Empty", "a settled group wrote");
    }
}

/// GROUP_SEEDS in the environment asks for more seeds.
fn simulate(kinds: &'static [Kind]) {
    for seed in 0..std::env::var("GROUP_SEEDS").map_or(60, |count| count.parse().unwrap()) {
        let mut rng = Rng::with_seed(seed);
        let host = Host::new(|config| {
            config.initial_rebalance_delay_ms = rng.choice([0, 2000]).unwrap();
            config.may_downgrade = rng.bool();
            config.assignors.rotate_left(rng.usize(..2));
        });
        let seats = SUBSCRIPTIONS.iter().map(|_| Seat::default()).collect();
        let (network, parked) = Default::default();
        let mut simulation =
            Simulation { rng, host, kinds, is_lossy: seed % 3 > 0, is_calm: false, seats, network, parked };
        if std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| simulation.run())).is_err() {
            let notes = simulation.host.notes.clone();
            let consumers = Vec::from_iter(simulation.consumers().map(|consumer| format!("{consumer:?}")));
            panic!(
                "seed {seed} failed\n{}\n{}",
                notes[notes.len().saturating_sub(10)..].join("\n"),
                consumers.join("\n")
            );
        }
    }
}

#[test]
fn classic_members() {
    simulate(&[Kind::Eager, Kind::Cooperative]);
}

#[test]
fn consumer_protocol_members() {
    simulate(&[Kind::Modern]);
}

#[test]
fn members_of_both_protocols() {
    simulate(&[Kind::Eager, Kind::Cooperative, Kind::Modern]);
}

//! Stories that random faults seldom tell, or whose point is how soon something happens. Each runs with a few seeds, and
//! under all the checks of the model.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::clients::{Client, GROUPS, TRANSACTIONAL_IDS, TRIMMED};
use super::cluster::{Cluster, DEADLINE};
use super::disk::{Call, DATA_DIRS, Stall};
use super::faults::Fault;
use super::host::Weather;
use super::model::{PLACES, UNDELETE_MS};
use super::network::Leg;
use super::plan::Plan;
use super::server::{Acks, OFFSETS_TOPIC, Route, SCHEMAS_TOPIC};
use super::world::World;
use super::{chosen_seeds, run};

const DEFAULT_SEEDS: u64 = 1;
const FOR_GOOD: Duration = Duration::from_secs(3600);
/// The place that the stories are about.
const EVENTS: (&str, i32) = PLACES[0];

fn tell(nodes: &'static [i32], story: fn(&Arc<World>)) {
    let seeds = chosen_seeds(DEFAULT_SEEDS);
    let is_verbose = seeds.end - seeds.start == 1 && std::env::var_os("TIERLOG_TEST_SEEDS").is_some();
    seeds.for_each(|seed| assert!(run(seed, nodes, is_verbose, story).is_some(), "seed {seed} failed"));
}

/// Default time-outs unless `flags` has others, three voters, and segments that stay on disk.
fn plan(world: &World, flags: &[(&'static str, &str)]) -> Plan {
    let mut plan = Plan::new(world.nodes, 3);
    let own = [
        "broker.session.timeout.ms",
        "replica.lag.time.max.ms",
        "min.insync.replicas",
        "log.dirs",
        "bucket.sync.interval.ms",
        "leader.imbalance.check.interval.seconds",
    ];
    plan.flags.retain(|(name, _)| !own.contains(name));
    let common = [("log.dirs", "/a"), ("leader.imbalance.check.interval.seconds", "1")];
    let common = common.iter().filter(|(name, _)| flags.iter().all(|(given, _)| given != name));
    plan.flags.extend(common.chain(flags).map(|&(name, value)| (name, value.into())));
    for topic in &mut plan.topics {
        topic.settings.retain(|(name, _)| ["cleanup.policy", "retention.ms"].contains(name));
    }
    plan
}

fn found(world: &Arc<World>, plan: Plan) -> Cluster {
    let mut cluster = Cluster::new(world, plan);
    cluster.found();
    cluster
}

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

impl Cluster {
    /// By the latest metadata that any node has.
    fn leader(&self, (topic, index): (&str, i32)) -> Option<i32> {
        let metadata = self.sessions().iter().map(|at| at.server.metadata()).max_by_key(|metadata| metadata.version)?;
        metadata.topics[topic].partition(index)?.leader
    }

    fn controller(&self) -> i32 {
        self.sessions()[0].server.controller().expect("a controller")
    }

    fn locate(&mut self, route: Route) -> i32 {
        let locate = move |client: Client| async move {
            client.call(Route::Any, move |at| async move { at.server.locate(route).await }).await
        };
        self.insist(("nobody is in charge", DEADLINE), locate)
    }

    /// Asks the controller to move a partition, and waits until the first of its new replicas is elected.
    fn assign(&mut self, (topic, index): (&'static str, i32), replicas: [i32; 3]) {
        let route = Route::Node(self.controller());
        self.insist(("a partition cannot be moved", DEADLINE), |client| async move {
            let replicas = Some(replicas.to_vec());
            client.call(route, move |at| async move { at.server.reassign(topic, index, replicas).await }).await
        });
        self.run_until(DEADLINE, |cluster| match cluster.leader((topic, index)) == Some(replicas[0]) {
            true => Ok(()),
            false => Err("the preferred leader is not elected".into()),
        });
    }

    fn hang(&self, node: i32, dir: &'static str, calls: &'static [Call]) {
        self.host(node).expect("a process").disk_faults.lock().stall = Some(Stall { dir, calls, until_ms: i64::MAX });
    }

    /// Returns the client, which now knows the leader.
    fn write(&mut self, acks: Acks) -> Client {
        self.insist(("a write fails", seconds(10)), |client| async move {
            client.clone().write(0, acks).await.map(|()| client)
        })
    }

    fn await_other_leader(&mut self, former: i32, limit: Duration) {
        self.run_until(limit, |cluster| match cluster.leader(EVENTS) {
            Some(leader) if leader != former => Ok(()),
            _ => Err(format!("no other node than {former} leads")),
        });
    }

    /// Writes until all the records so far are in a closed segment, and returns where they ended.
    fn fill_segment(&mut self) -> i64 {
        self.write(Acks::All);
        let end = self.world.model.lock().histories[0].end_offset();
        // No batch is smaller than 70 bytes, and a segment has 1,024.
        (0..15).for_each(|_| drop(self.write(Acks::All)));
        end
    }
}

/// The three nodes, from `first` on.
fn from(first: i32) -> [i32; 3] {
    [0, 1, 2].map(|step| (first - 1 + step) % 3 + 1)
}

#[test]
fn a_leader_that_is_cut_off_from_its_peers_lets_its_clients_go() {
    tell(&[3], |world| {
        let mut cluster = found(world, plan(world, &[]));
        let [leader, peers @ ..] = from(cluster.leader(EVENTS).expect("a leader"));
        let (hasty, careful) = (cluster.write(Acks::Leader), cluster.write(Acks::All));
        peers.iter().for_each(|&peer| world.network.cut_both_ways(leader, peer, FOR_GOOD));
        cluster.await_other_leader(leader, seconds(10));
        let outcome = cluster.insist(("", DEADLINE), |_| {
            let write = hasty.clone().write(0, Acks::Leader);
            async { Ok(write.await) }
        });
        assert!(outcome.is_err(), "the former leader takes a write that will be lost");
        cluster.insist(("a client has not moved", seconds(10)), |_| careful.clone().write(0, Acks::All));
        cluster.settle();
    });
}

#[test]
fn any_two_of_three_nodes_serve_after_a_power_cut_on_all() {
    tell(&[3], |world| {
        let mut cluster = found(world, plan(world, &[]));
        for step in 0..3 {
            cluster.await_health();
            let absent = from(cluster.leader(EVENTS).expect("a leader"))[step];
            cluster.write(Acks::All);
            (1..=3).for_each(|node| cluster.crash(node, true));
            cluster.machine(absent).restart_ms = i64::MAX;
            cluster.insist(("two nodes take no write", seconds(30)), |client| client.write(0, Acks::All));
            cluster.heal(Weather::Calm);
        }
        cluster.settle();
    });
}

#[test]
fn a_failover_needs_no_bucket() {
    tell(&[3], |world| {
        let mut cluster = found(world, plan(world, &[]));
        cluster.heal(Weather::Outage);
        let (leader, end) = (cluster.leader(EVENTS).expect("a leader"), cluster.fill_segment());
        cluster.crash(leader, true);
        cluster.machine(leader).restart_ms = i64::MAX;
        cluster.await_other_leader(leader, seconds(10));
        cluster.write(Acks::All);
        cluster.heal(Weather::Calm);
        cluster.await_uploads(EVENTS, end, seconds(10));
        cluster.settle();
    });
}

#[test]
fn a_leader_with_its_followers_serves_without_a_controller() {
    tell(&[5], |world| {
        let mut cluster = found(world, plan(world, &[]));
        cluster.assign(EVENTS, [4, 5, 1]);
        cluster.await_health();
        for voter in [2, 3] {
            cluster.crash(voter, false);
            cluster.machine(voter).restart_ms = i64::MAX;
        }
        for _ in 0..10 {
            cluster.run_for(seconds(1));
            cluster.write(Acks::All);
        }
        cluster.settle();
    });
}

#[test]
fn nodes_that_stop_together_upload_all_that_they_acknowledged() {
    tell(&[3], |world| {
        let mut cluster = found(world, plan(world, &[]));
        let order = from(cluster.leader(EVENTS).expect("a leader"));
        cluster.write(Acks::All);
        let end = world.model.lock().histories[0].promised.end;
        order.into_iter().for_each(|node| cluster.machine(node).process.iter().for_each(|process| process.stop()));
        while !cluster.hosts().is_empty() {
            cluster.run_for(Duration::from_millis(1));
            cluster.machines.iter_mut().for_each(|machine| machine.restart_ms = i64::MAX);
        }
        assert_eq!(cluster.uploaded(EVENTS), end, "acknowledged records are on the disks alone");
        cluster.settle();
    });
}

fn hang_the_leader(world: &Arc<World>, calls: &'static [Call]) {
    let mut cluster = found(world, plan(world, &[]));
    let leader = cluster.leader(EVENTS).expect("a leader");
    cluster.hang(leader, "/a", calls);
    // Closing a segment calls for a sync, and uploading it for a read.
    let writer = Client::new(world, &cluster.users.mailbox);
    (0..16).for_each(|_| {
        let write = writer.clone().write(0, Acks::Leader);
        cluster.users.mailbox.spawn(async move { drop(write.await) });
    });
    cluster.await_other_leader(leader, seconds(30));
    let end = cluster.fill_segment();
    cluster.await_uploads(EVENTS, end, seconds(30));
    cluster.settle();
}

#[test]
fn a_hanging_sync_takes_the_directory_offline() {
    tell(&[3], |world| hang_the_leader(world, &[Call::Sync]));
}

#[test]
fn a_hanging_write_takes_the_directory_offline() {
    tell(&[3], |world| hang_the_leader(world, &[Call::Write]));
}

#[test]
fn a_hanging_read_takes_the_directory_offline() {
    tell(&[3], |world| hang_the_leader(world, &[Call::Read]));
}

#[test]
fn a_follower_whose_disk_hangs_goes_on_copying_to_its_other_disk() {
    tell(&[3], |world| {
        let mut cluster = found(world, plan(world, &[("log.dirs", "/a,/b"), ("min.insync.replicas", "3")]));
        let nodes @ [_, follower, _] = from(cluster.controller());
        let host = cluster.host(follower).expect("a process");
        let [sound, stuck] = DATA_DIRS.map(|dir| {
            let is_there = |&place: &usize| host.segments(PLACES[place].0, PLACES[place].1)[0].starts_with(dir);
            (0..PLACES.len()).find(is_there).expect("a replica in each directory")
        });
        [sound, stuck].into_iter().for_each(|place| cluster.assign(PLACES[place], nodes));
        cluster.await_health();
        cluster.hang(follower, DATA_DIRS[1], &[Call::Write, Call::Sync]);
        cluster.insist(("a write fails", seconds(2)), |client| client.write(stuck, Acks::Leader));
        // Until well after the directory has gone offline.
        for _ in 0..15 {
            cluster.run_for(seconds(2));
            cluster.insist(("a write to the sound disks fails", seconds(2)), |client| client.write(sound, Acks::All));
        }
        cluster.settle();
    });
}

#[test]
fn a_rotten_byte_on_the_leader_is_replaced_from_a_sound_replica() {
    tell(&[3], |world| {
        let mut cluster = found(world, plan(world, &[]));
        cluster.heal(Weather::Outage);
        let end = cluster.fill_segment();
        let host = cluster.host(cluster.leader(EVENTS).expect("a leader")).expect("a process");
        let segment = host.segments(EVENTS.0, EVENTS.1).remove(0);
        host.disk.tamper(&segment, |bytes| bytes[64] ^= 1);
        cluster.heal(Weather::Calm);
        cluster.await_uploads(EVENTS, end, seconds(40));
        cluster.settle();
    });
}

#[test]
fn offsets_survive_a_coordinator_that_hears_of_their_topic_as_it_takes_over() {
    tell(&[3], |world| {
        let mut plan = plan(world, &[("broker.session.timeout.ms", "30000")]);
        let events = plan.topics.remove(0);
        let mut cluster = found(world, plan);
        let offsets = (OFFSETS_TOPIC, cluster.sessions()[0].server.offsets_partition(GROUPS[0]));
        let [controller, coordinator, successor] = from(cluster.controller());
        cluster.assign(offsets, [coordinator, successor, controller]);
        cluster.await_health();
        // It goes on copying the offsets, but the metadata no longer reaches it.
        world.network.cut(Leg::Request { caller: controller, callee: successor }, FOR_GOOD);
        cluster.create(events);
        cluster.insist(("a commit fails", seconds(10)), Client::commit_offset);
        cluster.assign(offsets, [successor, coordinator, controller]);
        world.network.heal();
        cluster.await_health();
        cluster.insist(("the group has no coordinator", DEADLINE), |client| client.check_offsets(false));
        cluster.settle();
    });
}

#[test]
fn the_last_stable_offset_waits_for_a_marker_that_only_the_leader_has() {
    tell(&[3], |world| {
        let mut plan = plan(world, &[("broker.session.timeout.ms", "30000")]);
        plan.topics[0].settings.push(("flush.policy", "always".into()));
        let mut cluster = found(world, plan);
        let [coordinator, leader, follower] = from(cluster.locate(Route::Transaction(TRANSACTIONAL_IDS[0])));
        cluster.assign(EVENTS, [leader, follower, coordinator]);
        cluster.await_health();
        let open = cluster.insist(("a transaction cannot begin", DEADLINE), |client| async move {
            let open = client.begin(0, client.init(0, 60_000).await?);
            client.write_in(open, 0, &mut 0).await.map(|()| open)
        });
        for leg in [Leg::Request { caller: follower, callee: leader }, Leg::Reply { caller: follower, callee: leader }]
        {
            world.network.cut(leg, FOR_GOOD);
        }
        let producer = Client::new(world, &cluster.users.mailbox);
        cluster.users.mailbox.spawn(async move { drop(producer.end(open, true).await) });
        cluster.run_until(seconds(5), |cluster| match cluster.world.model.lock().histories[0].batches.len() {
            1 => Err("the marker is not written".into()),
            _ => Ok(()),
        });
        // The leader syncs each of these, and the marker with them.
        (0..2).for_each(|_| drop(cluster.write(Acks::Leader)));
        let stable_offset = cluster.insist(("there is no last stable offset", seconds(5)), |client| async move {
            client.call(Route::Node(leader), |at| async move { at.list_latest(0, true).await }).await
        });
        assert_eq!(stable_offset, 0, "the last stable offset has passed a marker that is not committed");
        cluster.settle();
    });
}

#[test]
fn fetched_watermarks_do_not_go_back_in_a_failover_or_a_restart() {
    tell(&[3], |world| {
        let mut cluster = found(world, plan(world, &[]));
        Client::start_all(world, &cluster.users.mailbox);
        cluster.run_for(seconds(2));
        cluster.crash(cluster.leader(EVENTS).expect("a leader"), false);
        cluster.run_for(seconds(6));
        cluster.inject(Fault::KillAll);
        cluster.run_for(seconds(8));
        cluster.settle();
    });
}

#[test]
fn records_wait_for_their_schemas_when_the_registry_does_not_answer() {
    tell(&[3], |world| {
        let mut cluster = found(world, plan(world, &[]));
        cluster.insist(("a schema cannot be registered", DEADLINE), Client::register_schema);
        let [registry, leader, third] = from(cluster.locate(Route::Registry));
        cluster.assign(EVENTS, [leader, third, registry]);
        cluster.insist(("a flush fails", DEADLINE), Client::flush);
        let schemas_end = cluster.uploaded((SCHEMAS_TOPIC, 0));
        *cluster.host(registry).expect("a process").weather.lock() = Weather::Silence;
        cluster.insist(("a schema cannot be registered", DEADLINE), Client::register_schema);
        cluster.fill_segment();
        cluster.run_for(seconds(15));
        assert_eq!(cluster.uploaded((SCHEMAS_TOPIC, 0)), schemas_end, "the schema has found a way to the bucket");
        assert_eq!(cluster.uploaded(EVENTS), 0, "records are in the bucket before their schema");
        cluster.settle();
    });
}

#[test]
fn an_eligible_replica_undoes_no_deletion() {
    tell(&[5], |world| {
        let mut cluster = found(world, plan(world, &[]));
        cluster.assign(PLACES[TRIMMED], [4, 5, 3]);
        cluster.await_health();
        cluster.insist(("a write fails", DEADLINE), |client| client.write(TRIMMED, Acks::All));
        // The second leaves an ISR that is then too small, and so may lead later.
        for follower in [3, 5] {
            (1..=5)
                .filter(|&other| other != follower)
                .for_each(|other| world.network.cut_both_ways(follower, other, FOR_GOOD));
            cluster.run_for(seconds(6));
        }
        // The model holds the service to those that it acknowledges.
        for _ in 0..20 {
            cluster.insist(("a deletion is not answered", DEADLINE), |client| async {
                Ok(client.delete_records().await.is_ok())
            });
        }
        cluster.crash(4, false);
        cluster.machine(4).restart_ms = i64::MAX;
        world.network.heal();
        cluster.run_until(DEADLINE, |cluster| match cluster.leader(PLACES[TRIMMED]) {
            Some(5) => Ok(()),
            leader => Err(format!("{leader:?} leads, and not the eligible replica")),
        });
        cluster.check_nodes();
        cluster.settle();
    });
}

#[test]
fn followers_join_after_a_restore_from_a_manifest_that_predates_an_undelete() {
    tell(&[3], |world| {
        let mut plan = plan(world, &[]);
        plan.flags.retain(|(name, _)| *name != "bucket.undelete.ms");
        plan.flags.push(("bucket.undelete.ms", UNDELETE_MS.to_string()));
        plan.undelete_ms = UNDELETE_MS;
        let mut cluster = found(world, plan);
        cluster.insist(("a write fails", DEADLINE), |client| client.write(TRIMMED, Acks::All));
        while world.model.lock().histories[TRIMMED].promised.start == 0 {
            cluster.insist(("a deletion fails", DEADLINE), Client::delete_records);
        }
        cluster.insist(("a flush fails", DEADLINE), Client::flush);
        cluster.hosts().iter().for_each(|host| *host.weather.lock() = Weather::OnlyMetadata);
        cluster.insist(("an undelete fails", DEADLINE), Client::undelete_records);
        cluster.run_for(seconds(3));
        cluster.lose_disks();
        cluster.settle();
    });
}

#[test]
fn a_restore_lacks_no_more_than_the_last_two_seconds() {
    tell(&[3], |world| {
        let mut cluster = found(world, plan(world, &[("bucket.sync.interval.ms", "1000")]));
        Client::start_all(world, &cluster.users.mailbox);
        cluster.run_for(Duration::from_millis(fastrand::u64(1000..3000)));
        let ends = world.model.lock().histories.each_ref().map(|history| history.promised.end);
        cluster.run_for(seconds(2));
        for (partition, end) in PLACES.into_iter().zip(ends) {
            assert!(world.model.lock().restorable_end(partition) >= end, "rule 7: {partition:?} is too far behind");
        }
        cluster.lose_disks();
        cluster.settle();
    });
}

/// Points follow each other closely, over a slow network, so that much happens between their steps.
#[test]
fn restore_points_are_of_one_moment() {
    tell(&[3], |world| {
        let mut cluster = found(world, plan(world, &[("bucket.sync.interval.ms", "10")]));
        world.network.step_lag_ms.store(u8::MAX, SeqCst);
        Client::start_all(world, &cluster.users.mailbox);
        for _ in 0..40 {
            cluster.insist(("a schema cannot be registered", DEADLINE), Client::register_schema);
            cluster.run_for(Duration::from_millis(200));
        }
        cluster.lose_disks();
        cluster.settle();
    });
}

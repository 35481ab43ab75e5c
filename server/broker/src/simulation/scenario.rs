//! The story of one seed, on one node or many: a first start, clients at work through a row of faults, and then a calm
//! last look.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tierlog_wire::ResponseError;

use super::clients::{Client, Session};
use super::cluster::{Cluster, DEADLINE, Machine};
use super::faults::{Fault, STALL, calm};
use super::host::{Phase, Weather};
use super::model::PLACES;
use super::plan::{Plan, TopicPlan};
use super::server::{ApiError, Route};
use super::world::World;
use super::{one_in, pick};

pub fn play(world: &Arc<World>) {
    let mut cluster = Cluster::new(world, Plan::new(world.nodes, pick([world.nodes.min(3), world.nodes])));
    cluster.has_faulty_starts = one_in(8);
    cluster.found();
    world.network.step_lag_ms.store(pick([0, 0, 10, 100]), SeqCst);
    Client::start_all(world, &cluster.users.mailbox);
    cluster.has_faulty_starts = true;
    // A cluster needs longer to react.
    let most_ms = if world.is_replicated() { 1500 } else { 700 };
    for _ in 0..fastrand::u8(3..10) {
        cluster.run_for(Duration::from_millis(fastrand::u64(50..most_ms)));
        cluster.check_nodes();
        match Fault::any(world.is_replicated()) {
            Fault::Disaster => cluster.restore(),
            fault => cluster.inject(fault),
        }
    }
    cluster.run_for(Duration::from_millis(fastrand::u64(1..2 * most_ms)));
    cluster.check_nodes();
    cluster.settle();
    if one_in(8) {
        cluster.lose_disks();
        cluster.check_everything();
    }
}

impl Cluster {
    /// The first start, and the topics.
    pub fn found(&mut self) {
        self.world.log.show(|| format!("{:?}", self.plan));
        self.run_for(Duration::from_millis(100));
        self.heal(Weather::Calm);
        self.await_health();
        for topic in self.plan.topics.clone() {
            self.create(topic);
        }
        if self.world.is_replicated() {
            self.insist(("the coordinators do not start", DEADLINE), Client::check_coordinators);
        }
        self.insist(("a first flush fails", DEADLINE), Client::flush);
        self.await_health();
    }

    pub fn create(&mut self, topic: TopicPlan) {
        let never_syncs = topic.settings.contains(&("flush.policy", "never".into()));
        for place in (0..PLACES.len()).filter(|&place| PLACES[place].0 == topic.name) {
            self.world.model.lock().histories[place].never_syncs = never_syncs;
        }
        self.insist(("a topic cannot be created", DEADLINE), |client| create(client, topic.clone()));
    }

    /// What holds at any moment.
    pub fn check_nodes(&self) {
        let sessions = self.sessions();
        sessions.iter().for_each(Session::check_replicas);
        if let ([only], false) = (&sessions[..], self.world.is_replicated())
            && only.host.disk_faults.lock().betrayed.is_some()
        {
            only.host.spawn_client(only.clone().check_writes());
        }
    }

    /// The disks are lost in the middle of the work. A single node may live on, and believe that it is the owner.
    fn restore(&mut self) {
        let owner = self.sessions().pop().filter(|_| !self.world.is_replicated() && one_in(2));
        if let Some(owner) =
            owner.filter(|owner| !owner.host.disk_faults.lock().has_struck() && !owner.host.has_stalled_client())
        {
            self.world.log.count("take-overs", 1);
            owner.host.is_deserted.store(true, SeqCst);
            calm(&owner.host, Weather::Calm);
            owner.host.mailbox.clone().spawn(owner.write_unheard());
            self.fenced = self.machine(1).process.take();
        }
        self.lose_disks();
        self.users.paused_until_ms = 0;
        self.wake_fenced();
        self.has_faulty_starts = true;
    }

    /// Returns with the service restored, and the users paused.
    pub fn lose_disks(&mut self) {
        self.world.log.note("every disk is lost");
        self.world.log.count("restores", 1);
        self.users.paused_until_ms = i64::MAX;
        self.machines.fill_with(Machine::default);
        self.world.model.lock().lose_disks();
        self.world.network.heal();
        // Until the others have joined, a cluster has one replica of everything, and one voter.
        self.has_faulty_starts &= !self.world.is_replicated();
        self.is_restoring = true;
        self.run_for(Duration::from_millis(fastrand::u64(..1500)));
        self.heal(Weather::Calm);
        self.await_health();
        self.is_restoring = false;
        self.fenced.iter_mut().for_each(|fenced| fenced.executor.paused_until_ms = i64::MAX);
        // The model has to hear of the leaders, and so of what they have.
        self.check_nodes();
        self.insist(("rule 7: the groups are not restored", DEADLINE), |client| client.check_offsets(true));
    }

    /// The former owner goes on where it was paused, often after the entries that would stop it have been collected.
    fn wake_fenced(&mut self) {
        let Some(host) = self.fenced.as_ref().map(|fenced| fenced.host.clone()) else { return };
        if !one_in(4) {
            self.run_for(Duration::from_millis(600));
            self.stall(STALL);
            self.run_for(Duration::from_millis(200));
        }
        *host.weather.lock() = pick([Weather::Uninformed, Weather::Uninformed, Weather::Rough(20)]);
        self.fenced.iter_mut().for_each(|fenced| fenced.executor.paused_until_ms = 0);
        self.run_for(Duration::from_millis(fastrand::u64(1..1200)));

        calm(&host, Weather::Calm);
        self.users.paused_until_ms = i64::MAX;
        // A request that hangs may have to time out first.
        self.run_until(Duration::from_secs(40), |_| match *host.phase.lock() {
            Phase::Failed(_) => Ok(()),
            _ => Err("a fenced owner has not given up".into()),
        });
        self.run_in(&host.mailbox, Session::of(&host).expect("a server").check_refusals());
        (self.fenced, self.users.paused_until_ms) = (None, 0);
    }

    /// The faults end, those of the bucket last, and the users go home.
    pub fn settle(&mut self) {
        self.users.paused_until_ms = i64::MAX;
        if one_in(4) && self.machines.iter().all(|machine| machine.is_established) {
            self.heal(Weather::Outage);
            self.run_for(Duration::from_millis(1));
            self.hosts().iter().for_each(|host| calm(host, Weather::Outage));
            let has_wiped = self.has_wiped;
            self.insist(("rule 7: without the bucket, a write fails", DEADLINE), |client| async move {
                // Only the bucket can tell whether the wiped disk had the one synced copy of an upload.
                let is_excused = |error: &ApiError| has_wiped && error.message.contains("waits for the bucket");
                client.check_writes().await.or_else(|error| if is_excused(&error) { Ok(()) } else { Err(error) })
            });
        }
        self.heal(Weather::Calm);
        self.world.store.land_late();
        self.run_for(Duration::from_millis(100));
        // What hangs in the bucket times out meanwhile, and so do transactions.
        self.stall(if one_in(2) { STALL } else { Duration::from_secs(60) });
        if one_in(4) {
            self.check_unasked_uploads();
        }
        self.check_everything();
    }

    /// Without a flush, all reaches the bucket once its segment is old enough.
    fn check_unasked_uploads(&mut self) {
        self.run_for(Duration::from_millis(100));
        self.await_health();
        self.check_nodes();
        let ends = self.world.model.lock().histories.each_ref().map(|history| history.promised.end);
        self.stall(STALL);
        PLACES.into_iter().zip(ends).for_each(|(partition, end)| self.await_uploads(partition, end, DEADLINE));
    }

    pub fn uploaded(&self, (topic, index): (&str, i32)) -> i64 {
        self.world.model.lock().bucket.offsets(topic, index).end
    }

    /// What retention has purged meanwhile need not be uploaded.
    pub fn await_uploads(&mut self, partition: (&str, i32), offset: i64, limit: Duration) {
        let is_purged = |at: &Session| {
            at.server.leader(partition.0, partition.1).is_ok_and(|it| it.retained_offset() >= Some(offset))
        };
        self.run_until(limit, |cluster| match cluster.uploaded(partition) {
            end if end >= offset || cluster.sessions().iter().any(is_purged) => Ok(()),
            end => Err(format!("the uploads of {partition:?} have stopped at {end}, short of {offset}")),
        });
    }

    /// Every partition gets a leader and a full ISR, all reaches the bucket, and all that was promised is there.
    fn check_everything(&mut self) {
        self.await_health();
        // The model has to hear of a leader that has done nothing yet.
        self.check_nodes();
        self.insist(("a flush fails", DEADLINE), Client::flush_to_the_end);
        self.insist(("a compaction fails", DEADLINE), Client::compact);
        self.insist(("an export fails", DEADLINE), Client::check_exports);
        self.insist(("the records cannot be read", DEADLINE), Client::check_all_records);
        self.insist(("the coordinators do not answer", DEADLINE), Client::check_coordinators);
        self.await_health();
        self.run_until(DEADLINE, |cluster| cluster.sessions().iter().try_for_each(Session::has_caught_up));
        self.check_nodes();
        self.sessions().iter().for_each(Session::check_scratch);
    }
}

async fn create(client: Client, topic: TopicPlan) -> Result<(), ApiError> {
    let TopicPlan { name, partitions, assignments, settings } = topic;
    let create =
        move |at: Session| async move { at.server.create_topic(name, (partitions, assignments), &settings).await };
    match client.call(Route::Any, create).await {
        Err(error) if error.code != ResponseError::TopicAlreadyExists => Err(error),
        _ => Ok(()),
    }
}

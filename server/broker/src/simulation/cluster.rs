//! The machines of a service, be it one or five. Time passes for them and their clients in short steps, and like an init
//! system this starts a process again when it has ended.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tierlog_hot::Clock;
use tierlog_hot::testing::MemoryDisk;
use tokio::sync::oneshot;

use super::clients::{Client, Session};
use super::executor::{Executor, Mailbox};
use super::host::{Host, Phase, Process};
use super::plan::Plan;
use super::server::ApiError;
use super::world::World;
use super::{HAS_PANICKED, faults};

/// A message may wait this long for its receiver's next turn, which is the network's usual latency.
const MAX_STEP_MS: i64 = 30;
/// At the end of a step, so many rounds of messages take no time.
const INSTANT_ROUNDS: usize = 8;
/// For whatever must happen once the faults are over.
pub const DEADLINE: Duration = Duration::from_secs(90);

#[derive(Default)]
pub struct Machine {
    pub disk: Arc<MemoryDisk>,
    pub process: Option<Process>,
    /// The earliest time for the next start.
    pub restart_ms: i64,
    /// Whether this disk has had a whole start. Only until then may a start need the bucket.
    pub is_established: bool,
}

pub struct Cluster {
    pub world: Arc<World>,
    pub plan: Plan,
    /// Node N's is at N - 1.
    pub machines: Vec<Machine>,
    /// Runs the clients that make the load.
    pub users: Executor,
    /// The owner before the latest restore, if it lives on.
    pub fenced: Option<Process>,
    /// Whether starts may meet faults.
    pub has_faulty_starts: bool,
    pub is_restoring: bool,
    pub has_wiped: bool,
    /// Runs the scenario's own requests.
    operator: Executor,
}

impl Cluster {
    pub fn new(world: &Arc<World>, plan: Plan) -> Self {
        world.model.lock().undelete_ms = plan.undelete_ms;
        let mut operator = Executor::new(&world.clock);
        operator.paused_until_ms = i64::MAX;
        Self {
            world: world.clone(),
            plan,
            machines: (0..world.nodes).map(|_| Machine::default()).collect(),
            users: Executor::new(&world.clock),
            fenced: None,
            has_faulty_starts: false,
            is_restoring: false,
            has_wiped: false,
            operator,
        }
    }

    pub fn machine(&mut self, node: i32) -> &mut Machine {
        &mut self.machines[node as usize - 1]
    }

    pub fn host(&self, node: i32) -> Option<Arc<Host>> {
        self.machines[node as usize - 1].process.as_ref().map(|process| process.host.clone())
    }

    pub fn hosts(&self) -> Vec<Arc<Host>> {
        (1..=self.world.nodes).filter_map(|node| self.host(node)).collect()
    }

    /// With the nodes that serve.
    pub fn sessions(&self) -> Vec<Session> {
        self.hosts().iter().filter(|host| host.is_serving()).filter_map(Session::of).collect()
    }

    /// The true time after `duration`.
    pub fn after(&self, duration: Duration) -> i64 {
        self.world.clock.now_ms() + duration.as_millis() as i64
    }

    fn step(&mut self) {
        (1..=self.world.nodes).for_each(|node| self.supervise(node));
        let processes = self.machines.iter().filter_map(|machine| machine.process.as_ref()).chain(&self.fenced);
        let mut turns = Vec::from_iter(processes.map(|process| (&process.executor, Some(process))));
        turns.extend([(&self.users, None), (&self.operator, None)]);
        turns.retain(|(executor, _)| !executor.is_paused());
        fastrand::shuffle(&mut turns);
        let end_ms = self.world.clock.now_ms() + fastrand::i64(1..=MAX_STEP_MS);
        for round in 0..=INSTANT_ROUNDS {
            for (executor, process) in turns.iter().filter(|(executor, _)| round == 0 || executor.has_mail()) {
                match process {
                    Some(process) => process.take_turn(end_ms),
                    None => executor.take_turn(end_ms, std::future::pending()),
                }
                if HAS_PANICKED.get() {
                    std::panic::resume_unwind(Box::new("a task has panicked"));
                }
            }
            self.world.clock.set(end_ms);
        }
    }

    pub fn run_for(&mut self, duration: Duration) {
        let end_ms = self.after(duration);
        while self.world.clock.now_ms() < end_ms {
            self.step();
        }
    }

    /// Runs until `check` passes, and fails with its complaint if that takes longer than `limit`.
    pub fn run_until<T>(&mut self, limit: Duration, mut check: impl FnMut(&Self) -> Result<T, String>) -> T {
        let deadline_ms = self.after(limit);
        loop {
            match check(self) {
                Ok(outcome) => return outcome,
                Err(complaint) => assert!(self.world.clock.now_ms() < deadline_ms, "after {limit:?}, {complaint}"),
            }
            self.step();
        }
    }

    /// Runs until `work` is done in the executor of that mailbox.
    pub fn run_in<T: Send + 'static>(
        &mut self,
        mailbox: &Mailbox,
        work: impl Future<Output = T> + Send + 'static,
    ) -> T {
        let (sender, mut receiver) = oneshot::channel();
        mailbox.spawn(async move { drop(sender.send(work.await)) });
        self.run_until(DEADLINE, |_| receiver.try_recv().map_err(|_| "a request has not ended".into()))
    }

    /// Has a new client do `work` until it succeeds, and fails if that takes longer than `limit`.
    pub fn insist<T: Send + 'static, F: Future<Output = Result<T, ApiError>> + Send + 'static>(
        &mut self,
        (what, limit): (&str, Duration),
        work: impl Fn(Client) -> F,
    ) -> T {
        let (mailbox, deadline_ms) = (self.operator.mailbox.clone(), self.after(limit));
        let client = Client::new(&self.world, &mailbox).without_timeout();
        self.operator.paused_until_ms = 0;
        let outcome = loop {
            let outcome = self.run_in(&mailbox, work(client.clone()));
            let is_late = self.world.clock.now_ms() > deadline_ms;
            assert!(!is_late, "after {limit:?}, {what}: {:?}", outcome.err());
            match outcome {
                Ok(outcome) => break outcome,
                Err(_) => self.run_for(Duration::from_millis(200)),
            }
        };
        self.operator.paused_until_ms = i64::MAX;
        outcome
    }

    /// Lets time pass while everything is paused, which costs nothing.
    pub fn stall(&mut self, duration: Duration) {
        self.world.log.note(("a stall of", duration));
        self.hosts().iter().for_each(|host| host.correct_unwitnessed_clock());
        self.fenced.iter().for_each(|fenced| fenced.host.correct_unwitnessed_clock());
        self.world.clock.set(self.after(duration));
    }

    /// Runs until every node serves, and agrees that every partition has a leader and all its replicas in sync.
    pub fn await_health(&mut self) {
        self.run_until(DEADLINE, Self::health);
    }

    fn health(&self) -> Result<(), String> {
        let (sessions, replicas) = (self.sessions(), self.plan.replicas());
        if sessions.len() < self.machines.len() {
            return Err("a node has not started".into());
        }
        let version = sessions[0].server.metadata().version;
        for Session { host, server } in &sessions {
            let (node, metadata) = (host.node, server.metadata());
            for (name, topic) in &metadata.topics {
                let is_well = |it: &tierlog_cluster::PartitionMeta| {
                    let is_full = it.isr.len() == replicas && it.replicas.len() == replicas && it.moving.is_none();
                    it.leader.is_some() && is_full && it.can_commit(metadata.min_isr(topic))
                };
                if let Some(((_, index), partition)) =
                    topic.partitions_by_id().find(|(_, partition)| !is_well(partition))
                {
                    return Err(format!("{name}-{index} lacks a leader or a full ISR on node {node}: {partition:?}"));
                }
            }
            let is_whole = metadata.nodes.values().all(|node| node.is_live()) && server.voters() == self.plan.voters;
            if metadata.version != version || !is_whole || server.controller().is_none() {
                return Err(format!("node {node} lacks the latest metadata, a controller, a voter or a live node"));
            }
        }
        Ok(())
    }

    fn supervise(&mut self, node: i32) {
        let Some(host) = self.host(node) else {
            if self.world.clock.now_ms() >= self.machine(node).restart_ms {
                self.start(node);
            }
            return;
        };
        let (phase, has_struck) = (host.phase.lock().clone(), host.disk_faults.lock().has_struck());
        match phase {
            Phase::Starting if host.is_dead() => self.world.log.count("crashes during a start", 1),
            _ if host.is_dead() => {}
            Phase::Starting | Phase::Stopping => return,
            Phase::Serving => return self.machine(node).is_established |= !has_struck,
            Phase::Stopped => {}
            Phase::Refused(reason) => {
                self.world.log.note((node, &reason));
                // A busy former owner can keep a restore from claiming a journal for a while.
                let has_rival = self.fenced.as_ref().is_some_and(|fenced| !fenced.executor.is_paused());
                let lacks_bucket = has_rival || host.has_met_bad_weather.load(SeqCst);
                let has_excuse = has_struck || (lacks_bucket && !self.machine(node).is_established);
                assert!(has_excuse, "rule 7: a start fails: {reason}");
            }
            Phase::Failed(reason) => panic!("node {node} gives up: {reason}"),
        }
        self.crash(node, fastrand::u8(..3) > 0);
    }

    fn start(&mut self, node: i32) {
        let (world, lineage) = (self.world.clone(), self.world.model.lock().lineage);
        world.log.note((node, "a start", lineage));
        // A cluster's node that is cut off and empty would fence the others if it kept the flag.
        let restores = self.is_restoring || (lineage > 0 && !world.is_replicated());
        let Machine { disk, is_established, .. } = self.machine(node);
        let (disk, is_established) = (disk.clone(), *is_established);
        let process =
            Process::new(&world, (node, lineage), (disk, self.plan.capacity), self.plan.settings(node), restores);
        if self.has_faulty_starts && fastrand::u8(..3) > 0 {
            faults::trouble_start(&process.host, is_established);
        }
        if let Some(fenced) = self.fenced.as_mut().filter(|_| !is_established) {
            fenced.executor.paused_until_ms = if fastrand::bool() { 0 } else { i64::MAX };
        }
        self.machine(node).process = Some(process);
    }

    /// Ends the node's process.
    pub fn crash(&mut self, node: i32, loses_power: bool) {
        self.host(node).inspect(faults::check_failed_sync);
        let event = if loses_power { "power cuts" } else { "kills" };
        self.world.log.note((node, event));
        self.world.log.count(event, 1);
        let is_noticed = self.world.is_replicated() && fastrand::bool();
        let restart_ms = self.after(Duration::from_millis(fastrand::u64(..if is_noticed { 4000 } else { 100 })));
        let machine = self.machine(node);
        (machine.process, machine.restart_ms) = (None, restart_ms);
        if loses_power {
            machine.disk = Arc::new(machine.disk.after_power_cut(&mut fastrand::Rng::with_seed(fastrand::u64(..))));
        }
    }
}

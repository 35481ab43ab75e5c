//! One group coordinator, kept in step with its partition of the offsets topic.
//!
//! A step and the append of its records happen under one lock, so the log's order is the state's. Every answer then
//! waits for the shard's latest append to be durable. If an append or a sync fails, the shard is dropped with its parked
//! requests, and clients are told to retry.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::MutexGuard;
use tierlog_hot::batch::Marker;
use tierlog_node::{ApiError, NodeContext, amortized_pause};
use tierlog_replication::{Produced, ReplicaManager, State};
use tierlog_settings::BrokerConfig;
use tierlog_tier::{DiskLock, blocking};
use tierlog_wire::ResponseError;
use tokio::sync::{Notify, oneshot};
use tokio::time::sleep;

use crate::group::{Assignor, Config, Coordinator, Loader, Record, Reply, Step, Ticket};
use crate::runtime::{ShardLog, unavailable};

/// The coordinator keeps what must be atomic below this. Only runs of independent records are cut.
const BATCH_BYTES: usize = 14 << 20;

const RECORD_OVERHEAD_BYTES: usize = 16;

pub struct GroupShard {
    replicas: Arc<ReplicaManager>,
    pub(super) log: Arc<ShardLog>,
    live: DiskLock<Live>,
    /// Told when the next deadline comes closer.
    wake_up: Notify,
}

pub(super) struct Live {
    pub coordinator: Coordinator,
    latest: Option<Arc<Produced>>,
    catalog_version: Option<u64>,
    /// At most two for each member.
    parked: BTreeMap<Ticket, oneshot::Sender<(Reply, Pending)>>,
    next_ticket: Ticket,
}

/// All that a step has seen, which must be durable before a client hears of it.
pub(super) struct Pending(Option<(Arc<ShardLog>, Arc<Produced>)>);

impl Pending {
    pub async fn durable(self) -> Result<(), ApiError> {
        let Some((log, produced)) = self.0 else { return Ok(()) };
        produced.durable().await.inspect_err(|error| log.fail(error)).map_err(unavailable)
    }
}

impl Live {
    pub fn park(&mut self) -> (Ticket, oneshot::Receiver<(Reply, Pending)>) {
        let (sender, receiver) = oneshot::channel();
        self.next_ticket += 1;
        self.parked.insert(self.next_ticket, sender);
        (self.next_ticket, receiver)
    }
}

impl GroupShard {
    pub(super) async fn load(
        replicas: Arc<ReplicaManager>,
        log: Arc<ShardLog>,
        state: State,
    ) -> Result<Self, ApiError> {
        let loader = blocking(move || read(&state)).await.map_err(|offset| log.fail_as_unreadable(offset))?;
        let mut step = begin_step(&replicas.node);
        let coordinator = loader.finish(config(replicas.node.config()), &mut step);
        let live = Live { coordinator, latest: None, catalog_version: None, parked: BTreeMap::new(), next_ticket: 0 };
        let shard = Self { replicas, log, live: DiskLock::new(live), wake_up: Notify::new() };
        shard.carry_out(&mut shard.live.lock(), step, None)?;
        // At once, so that no request sees offsets that expired, or lost their topic, while the server was down.
        shard.try_step(None, |live, step| live.coordinator.tick(step))?;
        Ok(shard)
    }

    pub(super) async fn run_timers(&self) {
        loop {
            let seen = self.replicas.snapshot();
            if self.step(None, |live, step| live.coordinator.tick(step)).is_err() {
                return;
            }
            let wait_ms = self.read(Coordinator::next_deadline).saturating_sub(self.replicas.node.uptime_ms() as i64);
            let topics_change = async {
                self.replicas.until(|topics| topics.catalog_version != seen.catalog_version).await;
                // A request catches up by itself.
                sleep(amortized_pause(seen.by_name.len())).await;
            };
            tokio::select! {
                biased;
                () = self.wake_up.notified() => {}
                () = topics_change => {}
                () = sleep(Duration::from_millis(wait_ms.max(0).unsigned_abs())) => {}
            }
        }
    }

    pub(super) fn read<T>(&self, read: impl FnOnce(&Coordinator) -> T) -> T {
        read(&self.live.lock().coordinator)
    }

    fn lock(&self) -> Result<MutexGuard<'_, Live>, ApiError> {
        let live = Some(self.live.lock()).filter(|_| !self.log.is_closed());
        live.ok_or_else(reloading)
    }

    /// Runs `work` and carries out its effects, perhaps in the transaction of a producer id and epoch.
    pub(super) fn step<T>(
        &self,
        transaction: Option<(i64, i16)>,
        work: impl FnOnce(&mut Live, &mut Step) -> T,
    ) -> Result<(T, Pending), ApiError> {
        self.try_step(transaction, work).map_err(unavailable)
    }

    /// The same, with the cause's own code.
    fn try_step<T>(
        &self,
        transaction: Option<(i64, i16)>,
        work: impl FnOnce(&mut Live, &mut Step) -> T,
    ) -> Result<(T, Pending), ApiError> {
        let live = &mut *self.lock()?;
        let deadline = live.coordinator.next_deadline();
        let outcome = self.update_topics(live).and_then(|()| {
            let mut step = begin_step(&self.replicas.node);
            let outcome = work(live, &mut step);
            self.carry_out(live, step, transaction).map(|()| (outcome, self.pending(live)))
        });
        if live.coordinator.next_deadline() < deadline {
            self.wake_up.notify_one();
        }
        outcome.inspect_err(|error| self.log.fail(error))
    }

    /// Appends a transaction's marker, and applies it.
    pub(super) fn end_transaction(&self, marker: Marker) -> Result<Arc<Produced>, ApiError> {
        let mut live = self.lock()?;
        let produced = self.log.append_batch(&marker.batch(self.replicas.node.now_ms())).inspect_err(|error| {
            if error.code == ResponseError::KafkaStorageError {
                self.log.fail(error);
            }
        })?;
        live.coordinator.end_transaction(marker.producer_id, marker.commit);
        Ok(live.latest.insert(produced.into()).clone())
    }

    fn pending(&self, live: &Live) -> Pending {
        Pending(live.latest.clone().map(|produced| (self.log.clone(), produced)))
    }

    /// One snapshot has every topic of the metadata, so a topic that it lacks is gone, and its offsets may go.
    fn update_topics(&self, live: &mut Live) -> Result<(), ApiError> {
        let topics = self.replicas.snapshot();
        if live.catalog_version.replace(topics.catalog_version) == Some(topics.catalog_version) {
            return Ok(());
        }
        let listed = topics.by_name.values().map(|topic| (topic.name.clone(), topic.id, topic.partitions.len() as i32));
        let (deleted, mut step) =
            (topics.deleted.values().map(|topic| topic.id).collect(), begin_step(&self.replicas.node));
        live.coordinator.set_topics(&mut step, listed, &deleted);
        self.carry_out(live, step, None)
    }

    fn carry_out(&self, live: &mut Live, step: Step, transaction: Option<(i64, i16)>) -> Result<(), ApiError> {
        let mut start = 0;
        while start < step.records.len() {
            let producer = step.producers.get(&start);
            let len = batch_len(&step.records[start..], |at| step.producers.get(&(start + at)) == producer);
            let unknown = || ApiError::new(ResponseError::InvalidTxnState, "the log has no such transaction");
            let transaction = match producer {
                Some(&id) => Some((id, self.log.replica()?.1.producer(id).ok_or_else(unknown)?.epoch)),
                None => transaction,
            };
            live.latest = Some(self.log.append(&step.records[start..start + len], transaction)?.into());
            start += len;
        }
        for (ticket, reply) in step.replies {
            // Its client may have hung up.
            live.parked.remove(&ticket).and_then(|sender| sender.send((reply, self.pending(live))).ok());
        }
        step.notes.iter().for_each(|note| tracing::info!("{note}"));
        Ok(())
    }
}

pub(super) fn reloading() -> ApiError {
    ApiError::new(ResponseError::CoordinatorNotAvailable, "the group coordinator is being loaded again")
}

fn begin_step(node: &NodeContext) -> Step {
    let (earliest_ms, wall_ms) = (node.tier.clock.earliest_ms(), node.tier.clock.latest_ms());
    let wall_doubt_ms = wall_ms.saturating_sub(earliest_ms);
    Step { now: node.uptime_ms() as i64, wall_ms, wall_doubt_ms, random: fastrand::u128(..), ..Step::default() }
}

/// How many of the records go into the next batch: at least one.
fn batch_len(records: &[Record], belongs: impl Fn(usize) -> bool) -> usize {
    let mut bytes = 0;
    let overflow = records.iter().enumerate().position(|(at, (key, value))| {
        bytes += RECORD_OVERHEAD_BYTES + key.len() + value.as_ref().map_or(0, Vec::len);
        bytes > BATCH_BYTES || !belongs(at)
    });
    overflow.unwrap_or(records.len()).max(1)
}

/// Fails with the offset of a record that it cannot read.
fn read(state: &State) -> Result<Loader, i64> {
    let pending = state.pending.iter().flat_map(|(producer, all)| all.iter().map(|record| (record, Some(*producer))));
    let mut records: Vec<_> = state.committed.iter().map(|record| (record, None)).chain(pending).collect();
    records.sort_by_key(|(record, _)| record.offset);
    let mut loader = Loader::default();
    for (record, producer) in records {
        let value = record.value.as_ref().ok_or(record.offset)?;
        loader.add(&record.key, value, producer).map_err(|_| record.offset)?;
    }
    Ok(loader)
}

fn config(broker: &BrokerConfig) -> Config {
    let groups = &broker.groups;
    Config {
        initial_rebalance_delay_ms: groups.initial_rebalance_delay_ms,
        session_timeouts_ms: groups.min_session_timeout_ms..=groups.max_session_timeout_ms,
        max_size: groups.max_size,
        consumer_session_timeout_ms: groups.consumer_session_timeout_ms,
        consumer_heartbeat_interval_ms: groups.consumer_heartbeat_interval_ms,
        consumer_max_size: groups.consumer_max_size,
        assignors: groups.consumer_assignors.iter().filter_map(|name| Assignor::named(name)).collect(),
        may_upgrade: groups.migration_policy.upgrade,
        may_downgrade: groups.migration_policy.downgrade,
        offset_metadata_max_bytes: broker.offset_metadata_max_bytes,
        offsets_retention_ms: broker.offsets_retention_ms,
        expiry_interval_ms: groups.offsets_retention_check_interval_ms.clamp(1, u32::MAX.into()) as i64,
    }
}

//! What the coordinator does unasked: loading, finishing what a crash left, time-outs and expiry.
//!
//! Ages run on the steady clock. A stored time only says where an age begins when it is loaded, and counts only as far
//! as no error of the clocks can explain it. So a wrong clock shortens nothing, and restarts add at most [`MARGIN_MS`].

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures::StreamExt;
use tierlog_node::{ApiError, Pool, TRANSACTIONS_TOPIC};
use tierlog_replication::{State, Stored};
use tierlog_tier::clock::TOLERANCE_MS;
use tierlog_wire::ResponseError;
use tokio::time::Instant;

use super::Transactions;
use super::slots::{Loaded, Slot};
use crate::runtime::{Runtime, ShardLog, ShardedService};
use crate::transaction::{Event, Transaction, decode_key};

/// Open transactions are looked at this often, or as often as the settings ask.
const TICK: Duration = Duration::from_secs(1);

/// Ids that are worked on at once, so that they share syncs.
const PARALLEL_IDS: usize = 256;
/// The clock that stamped a time and the one that reads it may each be off by the tolerance, unnoticed.
const MARGIN_MS: i64 = 2 * TOLERANCE_MS;

/// Its ids are among the [`Slots`].
pub struct TransactionShard(pub(super) Arc<ShardLog>);

impl ShardedService for Transactions {
    const TOPIC: &'static str = TRANSACTIONS_TOPIC;
    const LOADING: ResponseError = ResponseError::CoordinatorLoadInProgress;
    type Shard = TransactionShard;

    fn runtime(&self) -> &Runtime<Self> {
        &self.runtime
    }

    async fn load(&self, log: Arc<ShardLog>, state: State) -> Result<TransactionShard, ApiError> {
        let topics = self.replicas.snapshot();
        let loaded = |(id, mut state): (&str, Transaction)| {
            // A record from before topics could be undeleted has only the names that they were created with.
            state.partitions.identify(|name| {
                Vec::from_iter(topics.all().filter(|topic| topic.stored_name() == name).map(|topic| topic.id))
            });
            Loaded { id: id.to_owned(), since_ms: self.loaded_since_ms(&state), state }
        };
        let decode = |stored: &Stored| {
            let state = decode_key(&stored.key).zip(stored.value.as_deref().and_then(Transaction::decode));
            state.map(loaded).ok_or_else(|| {
                let place = format!("offset {} of {TRANSACTIONS_TOPIC}-{}", stored.offset, log.index);
                let message = format!("the record at {place} is damaged, or was written by a newer tierlog");
                ApiError::new(ResponseError::CorruptMessage, message)
            })
        };

        let states = state.committed.iter().filter(|stored| stored.value.is_some()).map(decode);
        self.slots.install(&log, state.end_offset, states.collect::<Result<_, _>>()?);
        Ok(TransactionShard(log))
    }

    fn unload(&self, shard: &TransactionShard) {
        self.slots.forget_shard(shard.0.index);
    }
}

impl Transactions {
    /// A shard that cannot be read puts its own transactional ids out of service, and no others.
    pub async fn start(self: &Arc<Self>) {
        Runtime::start(self).await;
        // A single node can finish what a crash has left before it serves. Other nodes may be slow to answer.
        if !self.node.is_cluster() {
            self.tend_all(self.slots.open(), |_| Event::Settle).await.ok();
            self.abort_hanging(self.open_in_partitions().iter().collect()).await;
        }
        self.node.spawn(Pool::Background, self.clone().watch_transactions());
        self.node.spawn(Pool::Background, self.clone().watch_for_hanging());
        self.node.spawn(Pool::Background, self.clone().expire_transactional_ids());
    }

    /// After a restore, completes the decided transactions and aborts the others. The stored state may be behind the
    /// clients, so every id gets a new producer id, which fences whoever held it.
    pub async fn drop_stale_transactions(&self) -> Result<(), ApiError> {
        self.check_all_loaded()?;
        self.tend_all(self.slots.all(), |_| Event::Retire).await?;
        self.abort_hanging(self.open_in_partitions().iter().collect()).await;
        Ok(())
    }

    /// The first [`Slot::since_ms`] of a state that has been loaded.
    fn loaded_since_ms(&self, state: &Transaction) -> i64 {
        let stamp_ms = if state.phase.is_open() { state.started_ms } else { state.updated_ms };
        let age_ms = self.node.tier.clock.earliest_ms().saturating_sub(stamp_ms).saturating_sub(MARGIN_MS);
        self.node.steady_ms().saturating_sub(age_ms.max(0))
    }

    /// The best guess at how long ago the transaction began, for people. Nothing expires by it.
    pub(super) fn shown_age_ms(&self, slot: &Slot, state: &Transaction) -> i64 {
        self.node.tier.clock.earliest_ms().saturating_sub(state.started_ms).max(slot.elapsed_ms(self.node.steady_ms()))
    }

    /// Each id gets a task of its own, so that a disk which hangs holds up only the transactions on it.
    async fn watch_transactions(self: Arc<Self>) {
        let tick = TICK.min(Duration::from_millis(self.node.config().transactions.abort_interval_ms));
        loop {
            let began = Instant::now();
            for slot in self.slots.open() {
                let is_due = slot.machine.lock().has_work(&self.tick_of(&slot), self.node.tier.clock.latest_ms());
                if is_due && !slot.is_tended.swap(true, SeqCst) {
                    let this = self.clone();
                    self.node.spawn(Pool::Background, async move {
                        this.tend(&slot, || this.tick_of(&slot)).await.ok();
                        slot.is_tended.store(false, SeqCst);
                    });
                }
            }
            // One that is stuck could not record them as written.
            let is_free = |slot: &Arc<Slot>| !slot.is_stuck.load(SeqCst) && !slot.is_marking.swap(true, SeqCst);
            for slot in self.slots.deferring().into_iter().filter(is_free) {
                let this = self.clone();
                self.node.spawn(Pool::Background, async move {
                    this.mark_deferred(&slot).await.ok();
                    slot.is_marking.store(false, SeqCst);
                });
            }
            tokio::time::sleep_until(began + tick).await;
        }
    }

    fn tick_of(&self, slot: &Slot) -> Event {
        Event::Tick { elapsed_ms: slot.elapsed_ms(self.node.steady_ms()) }
    }

    async fn expire_transactional_ids(self: Arc<Self>) {
        let config = &self.node.config().transactions;
        let expiration_ms = config.id_expiration_ms;
        loop {
            let now_ms = self.node.steady_ms();
            let is_idle = move |slot: &Slot| slot.elapsed_ms(now_ms) >= expiration_ms;
            let mut slots = self.slots.all();
            slots.retain(|slot| {
                let machine = slot.machine.lock();
                machine.state().is_none_or(|state| !state.phase.is_open() && is_idle(slot))
            });
            let event = move |slot: &Slot| if is_idle(slot) { Event::Expire } else { Event::Settle };
            if let Err(reason) = self.tend_all(slots, event).await {
                tracing::warn!(%reason, "cannot expire transactional ids; will try again");
            }
            tokio::time::sleep(Duration::from_millis(config.expiry_interval_ms)).await;
        }
    }

    /// Tends every slot, whatever fails, and returns the first error.
    async fn tend_all(&self, slots: Vec<Arc<Slot>>, event: impl Fn(&Slot) -> Event + Copy) -> Result<(), ApiError> {
        let mut work = Vec::new();
        for slot in slots {
            work.push(async move { self.tend(&slot, || event(&slot)).await });
        }
        futures::stream::iter(work)
            .buffer_unordered(PARALLEL_IDS)
            .fold(Ok(()), |first, next| async { first.and(next) })
            .await
    }
}

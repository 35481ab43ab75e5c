//! Runs the transaction coordinator, whose contract is in [`crate::transaction`].
//!
//! Each transactional id has a gate. An event holds it alone, through all its syncs and markers, so the next request
//! waits instead of being told to retry. A write shares it from its admission to its append, so no marker can come
//! between them. Any future here may be dropped half way: the next event, or the timer, takes up the rest.

mod driver;
mod hanging;
mod hold;
mod markers;
mod slots;
mod upkeep;
mod writes;

use std::sync::Arc;

use hanging::WillMark;
use markers::WriteMarkers;
use slots::{Slot, Slots};
use tierlog_cluster::check_topic_name;
use tierlog_controller::Controller;
use tierlog_hot::ProducerInfo;
use tierlog_node::{ApiError, NodeContext, OFFSETS_TOPIC, SHARDS};
use tierlog_replication::ReplicaManager;
use tierlog_wire::ResponseError;
use writes::VerifyWrite;

use crate::group_service::Groups;
use crate::producer_ids::ProducerIds;
use crate::runtime::Runtime;
use crate::transaction::{Event, MAX_ID_BYTES, Partitions, Producer, Refused, Transaction, partition_of_id};

pub use hold::CommitHold;
pub use writes::Claim;

pub struct Transactions {
    node: Arc<NodeContext>,
    controller: Arc<Controller>,
    replicas: Arc<ReplicaManager>,
    groups: Arc<Groups>,
    producer_ids: Arc<ProducerIds>,
    runtime: Runtime<Self>,
    slots: Slots,
    pub commit_hold: CommitHold,
}

impl Transactions {
    pub fn new(
        replicas: Arc<ReplicaManager>,
        controller: Arc<Controller>,
        groups: Arc<Groups>,
        producer_ids: Arc<ProducerIds>,
    ) -> Arc<Self> {
        let (node, runtime) = (replicas.node.clone(), Runtime::new(replicas.clone(), controller.clone()));
        let (slots, commit_hold) = Default::default();
        let this = Arc::new(Self { node, controller, replicas, groups, producer_ids, runtime, slots, commit_hold });
        this.node.serve(&this, |this, write: VerifyWrite| async move { Ok(this.verify_here(&write).await?.1) });
        this.node.serve(&this, |this, markers: WriteMarkers| async move { Ok(this.write_markers(markers).await) });
        this.node.serve(&this, |this, question: WillMark| async move { this.will_mark(&question) });
        this
    }

    fn check_all_loaded(&self) -> Result<(), ApiError> {
        self.runtime.own_shards().into_iter().try_for_each(|shard| self.runtime.shard(shard).map(drop))
    }

    /// The partition of the transactions topic that holds the id.
    pub fn shard_of(&self, id: &str) -> usize {
        partition_of_id(id, SHARDS)
    }

    fn find_slot(&self, id: &str) -> Result<Option<Arc<Slot>>, ApiError> {
        check_id(id)?;
        self.runtime.shard(self.shard_of(id)).map(|_| self.slots.find(id))
    }

    /// Starts a producer and fences its predecessor, or gives the one that says what it `held` a new epoch.
    pub async fn init_transactions(
        &self,
        id: &str,
        timeout_ms: i32,
        held: Option<Producer>,
    ) -> Result<Producer, ApiError> {
        check_id(id)?;
        let for_good = |error| ApiError { code: ResponseError::TransactionalIdAuthorizationFailed, ..error };
        self.node.check_writable().map_err(for_good)?;
        let longest_ms = self.node.config().transactions.max_timeout_ms;
        if !(1..=longest_ms).contains(&timeout_ms) {
            let message = format!("transaction.timeout.ms is {timeout_ms}, but must be from 1 to {longest_ms}");
            return Err(ApiError::new(ResponseError::InvalidTransactionTimeout, message));
        }
        self.request(id, Event::Init { timeout_ms, held }).await
    }

    /// Opens a transaction if none is open. The partitions must exist.
    pub async fn add_partitions_to_transaction(
        &self,
        id: &str,
        producer: Producer,
        mut partitions: Partitions,
    ) -> Result<(), ApiError> {
        partitions.identify(|name| self.replicas.topic(name).map(|topic| topic.id));
        self.request(id, Event::Add { producer, partitions }).await.map(drop)
    }

    /// Adds the partition that holds the group's offsets.
    pub async fn add_group_to_transaction(&self, id: &str, producer: Producer, group: &str) -> Result<(), ApiError> {
        self.groups.ensure_topic().await?;
        let partitions = Partitions::from_iter([(OFFSETS_TOPIC, self.groups.shard_of(group) as i32)]);
        self.add_partitions_to_transaction(id, producer, partitions).await
    }

    /// Commits or aborts, and returns what the producer is from now on. The outcome is then durable, and visible in
    /// every partition that can be written to.
    pub async fn end_transaction(
        &self,
        id: &str,
        producer: Producer,
        commit: bool,
        bumps_epoch: bool,
    ) -> Result<Producer, ApiError> {
        self.request(id, Event::End { producer, commit, bumps: bumps_epoch }).await
    }

    /// Whether the producer may write to the partition at this moment.
    pub fn verify_transaction(&self, id: &str, producer: Producer, topic: &str, index: i32) -> Result<(), ApiError> {
        let slot = self.find_slot(id)?.ok_or(Refused::UnknownProducer)?;
        Ok(slot.machine.lock().admit(producer, topic, index)?)
    }

    /// The idempotent and transactional producers that a partition remembers.
    pub fn producers_of(&self, topic: &str, index: i32) -> Result<Vec<ProducerInfo>, ApiError> {
        check_topic_name(topic).map_err(|reason| ApiError::new(ResponseError::InvalidTopicException, reason))?;
        let partition = self.replicas.topic(topic)?.partition(index)?.clone();
        partition.log().check_usable()?;
        Ok(partition.producers())
    }

    pub fn describe_transaction(&self, id: &str) -> Result<Transaction, ApiError> {
        let state = self.find_slot(id)?.and_then(|slot| slot.machine.lock().state().cloned());
        state.ok_or_else(|| ApiError::new(ResponseError::TransactionalIdNotFound, "there is no such transactional id"))
    }

    /// What `view` makes of each transactional id, in their order.
    pub fn list_transactions<T>(
        &self,
        view: impl Fn(&str, &Transaction, i64) -> Option<T>,
    ) -> Result<Vec<T>, ApiError> {
        self.check_all_loaded()?;
        let view = |slot: &Arc<Slot>| {
            let machine = slot.machine.lock();
            let state = machine.state()?;
            view(&slot.id, state, state.started_ms.saturating_add(self.shown_age_ms(slot, state)))
        };
        Ok(self.slots.all().iter().filter_map(view).collect())
    }

    /// How long each transaction that is not complete has been open.
    pub fn open_transaction_ages_ms(&self) -> Vec<i64> {
        let slots = self.slots.open();
        slots.iter().filter_map(|slot| Some(self.shown_age_ms(slot, slot.machine.lock().state()?))).collect()
    }

    /// The transactional id that a producer id belongs to.
    pub fn transactional_id_of(&self, producer_id: i64) -> Option<String> {
        self.slots.of_producer(producer_id).map(|slot| slot.id.to_string())
    }
}

fn check_id(id: &str) -> Result<(), ApiError> {
    match id.len() {
        1..=MAX_ID_BYTES => Ok(()),
        _ => Err(ApiError::invalid_request(format!("a transactional id must have from 1 to {MAX_ID_BYTES} bytes"))),
    }
}

impl From<Refused> for ApiError {
    fn from(refused: Refused) -> Self {
        let code = match refused {
            Refused::UnknownProducer => ResponseError::InvalidProducerIdMapping,
            Refused::Fenced => ResponseError::ProducerFenced,
            Refused::NotOpen | Refused::EndedOtherwise => ResponseError::InvalidTxnState,
            Refused::NotAdded => ResponseError::TransactionAbortable,
            Refused::TooManyPartitions => ResponseError::PolicyViolation,
            Refused::Unfinished => ResponseError::ConcurrentTransactions,
        };
        Self::new(code, refused)
    }
}

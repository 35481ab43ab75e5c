//! Verifying that a write belongs to an open transaction (KIP-890).

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tierlog_hot::batch::Accepted;
use tierlog_hot::{AppendError, SequenceError};
use tierlog_node::{ApiError, PeerCall};
use tierlog_replication::{Acks, Produced, Replica, Stamp, Topic, VerificationGuard};
use tierlog_settings::{FlushPolicy, TopicConfig};
use tierlog_wire::ResponseError;
use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard};
use uuid::Uuid;

use super::Transactions;
use super::driver::is_final;
use crate::group::Commit;
use crate::group_service::Outcomes;
use crate::runtime::unavailable;
use crate::transaction::{Event, Partitions, Producer, Refused, Transaction};

const FIRST_VERSION_WITH_ABORTABLE: i16 = 11;
const FIRST_VERSION_THAT_ADDS: i16 = 12;
const COORDINATOR_TIMEOUT: Duration = Duration::from_secs(5);

/// What a Produce request says of its transaction.
#[derive(Debug, Clone, Copy, Default)]
pub struct Claim<'a> {
    pub transactional_id: Option<&'a str>,
    pub produce_version: i16,
}

impl Claim<'_> {
    /// Whether a write makes its partition part of the transaction.
    pub fn adds_implicitly(&self) -> bool {
        self.produce_version >= FIRST_VERSION_THAT_ADDS
    }

    /// The error in a code that such a client understands.
    fn translate(&self, error: ApiError) -> ApiError {
        use ResponseError::*;
        let code = match error.code {
            TransactionAbortable if self.produce_version < FIRST_VERSION_WITH_ABORTABLE => InvalidTxnState,
            ConcurrentTransactions if !self.adds_implicitly() => NotEnoughReplicas,
            CoordinatorNotAvailable | CoordinatorLoadInProgress | NotCoordinator => NotEnoughReplicas,
            code => code,
        };
        ApiError { code, ..error }
    }
}

/// A write that asks its coordinator whether it may go ahead.
#[derive(Serialize, Deserialize)]
pub(crate) struct VerifyWrite {
    transactional_id: String,
    producer: (i64, i16),
    topic: String,
    topic_id: Uuid,
    partition: i32,
    adds_implicitly: bool,
}

impl PeerCall for VerifyWrite {
    const NAME: &'static str = "verify-write";
    type Reply = Stamp;
}

impl Transactions {
    /// Commits offsets within the open transaction that `commit.transaction` names.
    pub async fn commit_offsets(
        &self,
        transactional_id: &str,
        adds_implicitly: bool,
        commit: Commit<'_>,
    ) -> Result<Outcomes, ApiError> {
        let (producer_id, epoch) =
            commit.transaction.ok_or_else(|| ApiError::invalid_request("there is no producer"))?;
        let (topic, replica) = self.groups.replica_of(commit.group).await?;
        let guard = self.verify_write(transactional_id, producer_id, epoch, &topic, &replica, adds_implicitly).await?;
        self.groups.commit_verified(commit, Some(guard)).await
    }

    /// Succeeds once the partition is durably part of the producer's open transaction.
    async fn verify_write(
        &self,
        transactional_id: &str,
        producer_id: i64,
        epoch: i16,
        topic: &Topic,
        partition: &Arc<Replica>,
        adds_implicitly: bool,
    ) -> Result<VerificationGuard, ApiError> {
        let mut guard = VerificationGuard::begin(partition, producer_id);
        let write = VerifyWrite {
            transactional_id: transactional_id.into(),
            producer: (producer_id, epoch),
            topic: topic.name.clone(),
            topic_id: topic.id,
            partition: partition.index,
            adds_implicitly,
        };
        let coordinator = self.runtime.coordinator_of(self.shard_of(transactional_id)).await;
        if coordinator == Ok(self.node.id()) {
            let (gate, stamp) = self.verify_here(&write).await?;
            // A marker that was written on the way belongs to the transaction before.
            guard = VerificationGuard::begin(partition, producer_id);
            (guard.gate, guard.stamp) = (Some(gate), Some(stamp));
            return Ok(guard);
        }
        let known = partition.producer(producer_id);
        // An earlier write of the same transaction has been verified.
        if !known.is_some_and(|known| known.epoch == epoch && known.transaction_start.is_some()) {
            let asked = self.node.ask(coordinator?, &write, COORDINATOR_TIMEOUT).await;
            guard.stamp =
                Some(asked.map_err(|error| if error.may_have_moved() { unavailable(error) } else { error.into() })?);
        }
        Ok(guard)
    }

    /// The coordinator's side. While the gate lives, no marker of the producer is written.
    pub(super) async fn verify_here(&self, write: &VerifyWrite) -> Result<(OwnedRwLockReadGuard<()>, Stamp), ApiError> {
        let VerifyWrite {
            ref transactional_id,
            producer: (id, epoch),
            ref topic,
            topic_id,
            partition,
            adds_implicitly,
        } = *write;
        let (producer, topic) = (Producer { id, epoch }, topic.as_str());
        let admitted = async {
            let slot = self.find_slot(transactional_id)?.ok_or(Refused::UnknownProducer)?;
            let is_named = || slot.machine.lock().admit(producer, topic, partition);
            let has_id = |state: &Transaction| state.partitions.ids_of(topic).any(|id| id == topic_id);
            let admit = || {
                is_named().and_then(|()| {
                    slot.machine.lock().state().filter(|it| has_id(it)).map(drop).ok_or(Refused::NotAdded)
                })
            };
            let gate = slot.gate.clone().read_owned().await;
            match admit() {
                Ok(()) => return Ok((gate, slot.stamp())),
                Err(Refused::Unfinished | Refused::NotAdded) => drop(gate),
                Err(refused) => return Err(refused.into()),
            }
            let gate = slot.gate.clone().write_owned().await;
            // The name that the producer added may since have passed to this topic.
            let event = match adds_implicitly || is_named().is_ok() {
                true => {
                    let mut partitions = Partitions::from_iter([(topic, partition)]);
                    partitions.insert_id(topic, topic_id);
                    Event::Add { producer, partitions }
                }
                false => Event::Settle,
            };
            match self.slots.holds(&slot) {
                true => drop(self.drive(&slot, event).await?),
                false => slot.log.replica().map(drop)?,
            }
            admit()?;
            Ok::<_, ApiError>((OwnedRwLockWriteGuard::downgrade(gate), slot.stamp()))
        };
        let coordinator_epoch = self.runtime.epoch(self.shard_of(transactional_id));
        let outcome = admitted.await;
        if outcome.as_ref().is_err_and(is_final) {
            self.runtime.confirm_epoch(self.shard_of(transactional_id), coordinator_epoch).await?;
        }
        match outcome {
            Err(error) if error.code == ResponseError::ProducerFenced => {
                Err(ApiError { code: ResponseError::InvalidProducerEpoch, ..error })
            }
            outcome => outcome,
        }
    }

    /// The batch is acknowledged only when it is durable, whatever `acks` and the flush policy say. Otherwise a power
    /// cut could take it from a transaction that its producer then commits.
    pub async fn append(
        &self,
        topic: &Topic,
        partition: &Arc<Replica>,
        batch: &Accepted,
        acks: Acks,
        claim: Claim<'_>,
    ) -> Result<Produced, ApiError> {
        let Some(id) = claim.transactional_id else {
            let message = "a transactional batch needs a request that names its transactional id";
            return Err(ApiError::new(ResponseError::TransactionalIdAuthorizationFailed, message));
        };
        partition.wait_for_disk(Some(batch)).await?;
        let (header, adds) = (batch.header(), claim.adds_implicitly());
        let (producer_id, epoch) = (header.producer_id, header.producer_epoch);
        let admission = self.verify_write(id, producer_id, epoch, topic, partition, adds);
        let refused = |error| {
            let error = claim.translate(error);
            // The producer will send it again, and the batches behind it must not get in first.
            if matches!(error.code, ResponseError::NotEnoughReplicas | ResponseError::ConcurrentTransactions) {
                partition.expect_again(batch);
            }
            error
        };
        let guard = admission.await.map_err(refused)?;
        // Such a producer starts every transaction at 0, so this batch has overtaken one that was refused.
        if adds && header.base_sequence != 0 && partition.producer(producer_id).is_none() {
            let error = SequenceError::OutOfOrder { sent: header.base_sequence, expected: 0 };
            return Err(AppendError::Sequence(error).into());
        }
        let append = || partition.append(&always_synced(&topic.config), batch, Acks::All);
        let produced = guard.write(append).map_err(refused)??;
        if acks == Acks::None {
            // No acknowledgement keeps the commit behind this batch, so the guard must.
            produced.durable().await?;
        }
        Ok(produced)
    }
}

/// `config`, such that `Acks::All` waits for a sync.
pub(super) fn always_synced(config: &TopicConfig) -> Cow<'_, TopicConfig> {
    match config.flush_policy {
        FlushPolicy::Never => Cow::Owned(TopicConfig { flush_policy: FlushPolicy::Always, ..config.clone() }),
        FlushPolicy::Auto | FlushPolicy::Always | FlushPolicy::Bucket => Cow::Borrowed(config),
    }
}

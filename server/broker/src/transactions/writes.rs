//! Letting a write into a transaction (KIP-890).

use std::borrow::Cow;
use std::sync::Arc;

use tierlog_coordinator::transaction::{Event, Partitions, Producer, Refused};
use tierlog_hot::batch::Accepted;
use tierlog_hot::{AppendError, SequenceError};
use tierlog_settings::{FlushPolicy, TopicConfig};
use tierlog_wire::ResponseError;
use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard};

use crate::{Acks, Broker, Partition, Produced, Refusal, Topic};

const FIRST_VERSION_WITH_ABORTABLE: i16 = 11;
const FIRST_VERSION_THAT_ADDS: i16 = 12;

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

    /// The refusal in a code that such a client understands.
    fn translate(&self, refusal: Refusal) -> Refusal {
        use ResponseError::*;
        let code = match refusal.code {
            TransactionAbortable if self.produce_version < FIRST_VERSION_WITH_ABORTABLE => InvalidTxnState,
            ConcurrentTransactions if !self.adds_implicitly() => NotEnoughReplicas,
            CoordinatorNotAvailable | CoordinatorLoadInProgress => NotEnoughReplicas,
            code => code,
        };
        Refusal { code, ..refusal }
    }
}

/// While it lives, no marker of its producer is written.
pub struct Guard {
    _gate: OwnedRwLockReadGuard<()>,
}

impl Broker {
    /// Succeeds once the partition is durably part of the producer's open transaction.
    pub async fn admit_transactional_write(
        self: &Arc<Self>,
        transactional_id: &str,
        producer_id: i64,
        epoch: i16,
        topic: &str,
        partition: i32,
        adds_implicitly: bool,
    ) -> Result<Guard, Refusal> {
        let producer = Producer { id: producer_id, epoch };
        let admitted = async {
            let slot = self.transactions.find(transactional_id)?.ok_or(Refused::UnknownProducer)?;
            let admit = || slot.machine.lock().admit(producer, topic, partition);
            let gate = slot.gate.clone().read_owned().await;
            match admit() {
                Ok(()) => return Ok(gate),
                Err(Refused::Unfinished | Refused::NotAdded) => drop(gate),
                Err(refused) => return Err(refused.into()),
            }
            let event = match adds_implicitly {
                true => Event::Add { producer, partitions: Partitions::from_iter([(topic, partition)]) },
                false => Event::Settle,
            };
            let gate = slot.gate.clone().write_owned().await;
            if self.transactions.holds(&slot) {
                self.drive(&slot, event).await?;
            }
            admit()?;
            Ok::<_, Refusal>(OwnedRwLockWriteGuard::downgrade(gate))
        };
        match admitted.await {
            Ok(gate) => Ok(Guard { _gate: gate }),
            Err(refusal) if refusal.code == ResponseError::ProducerFenced => {
                Err(Refusal { code: ResponseError::InvalidProducerEpoch, ..refusal })
            }
            Err(refusal) => Err(refusal),
        }
    }

    /// The batch is acknowledged only when it is durable, whatever `acks` and the flush policy say. Otherwise a power
    /// cut could take it from a transaction that its producer then commits.
    pub(crate) async fn append_transactional(
        self: &Arc<Self>,
        topic: &Topic,
        partition: &Arc<Partition>,
        batch: &Accepted,
        acks: Acks,
        claim: Claim<'_>,
    ) -> Result<Produced, Refusal> {
        let Some(id) = claim.transactional_id else {
            let message = "a transactional batch needs a request that names its transactional id";
            return Err(Refusal::new(ResponseError::TransactionalIdAuthorizationFailed, message));
        };
        self.wait_for_disk(partition, batch).await?;
        let (header, adds) = (batch.header(), claim.adds_implicitly());
        let (producer_id, epoch) = (header.producer_id, header.producer_epoch);
        let admission = self.admit_transactional_write(id, producer_id, epoch, &topic.name, partition.index, adds);
        let _guard = admission.await.map_err(|refusal| claim.translate(refusal)).inspect_err(|refusal| {
            // The producer will send it again, and the batches behind it must not get in first.
            if matches!(refusal.code, ResponseError::NotEnoughReplicas | ResponseError::ConcurrentTransactions) {
                partition.log.hot().expect(batch, self.now_ms());
            }
        })?;
        // Such a producer starts every transaction at 0, so this batch has overtaken one that was refused.
        if adds && header.base_sequence != 0 && partition.log.hot().producers().get(producer_id).is_none() {
            let error = SequenceError::OutOfOrder { sent: header.base_sequence, expected: 0 };
            return Err(AppendError::Sequence(error).into());
        }
        let produced = self.append_now(partition, &always_synced(&topic.config), batch, Acks::All)?;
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
        FlushPolicy::Auto | FlushPolicy::Always => Cow::Borrowed(config),
    }
}

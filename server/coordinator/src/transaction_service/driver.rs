//! Carries out the state machine's effects.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use tierlog_node::ApiError;

use super::Transactions;
use super::slots::Slot;
use crate::runtime::unavailable;
use crate::transaction::{Effect, Event, Phase, Producer, Refused, Transaction, encode_key};

/// Whether it ends the transaction or its producer.
pub(super) fn is_final(error: &ApiError) -> bool {
    use tierlog_wire::ResponseError::*;
    matches!(error.code, InvalidProducerIdMapping | ProducerFenced | InvalidTxnState | TransactionAbortable)
}

impl Transactions {
    /// Handles a client's event, and returns the id's holder after it.
    pub(super) async fn request(&self, id: &str, event: Event) -> Result<Producer, ApiError> {
        let coordinator_epoch = self.runtime.epoch(self.shard_of(id));
        let (outcome, has_written) = loop {
            let slot = match (self.find_slot(id)?, &event) {
                (Some(slot), _) => slot,
                (None, Event::Init { .. }) => self.slots.find_or_add(id, &self.runtime.shard(self.shard_of(id))?.0)?,
                (None, _) => break (Err(Refused::UnknownProducer.into()), false),
            };
            let _gate = slot.gate.write().await;
            if self.slots.holds(&slot) {
                let (before, outcome) = (slot.stamp(), self.drive(&slot, event).await);
                break (outcome.and_then(|it| Ok(it.ok_or(Refused::UnknownProducer)?)), slot.stamp() != before);
            }
        };
        if !has_written && outcome.as_ref().err().is_none_or(is_final) {
            self.runtime.confirm_epoch(self.shard_of(id), coordinator_epoch).await?;
        }
        outcome
    }

    /// Handles one of the coordinator's own events, which is chosen behind the gate.
    pub(super) async fn tend(&self, slot: &Arc<Slot>, event: impl FnOnce() -> Event) -> Result<(), ApiError> {
        let _gate = slot.gate.write().await;
        if self.slots.holds(slot) { self.drive(slot, event()).await.map(drop) } else { Ok(()) }
    }

    /// The caller holds the gate alone.
    pub(super) async fn drive(&self, slot: &Arc<Slot>, mut event: Event) -> Result<Option<Producer>, ApiError> {
        let answer = loop {
            let effect = slot.machine.lock().step(&event, self.node.tier.clock.latest_ms());
            let outcome = match effect {
                Effect::Answer(answer) => {
                    slot.is_stuck.store(false, SeqCst);
                    break answer.map_err(ApiError::from);
                }
                Effect::Append(state) => self.store(slot, state, &mut event).await,
                Effect::Sync => self.sync(slot).await,
                Effect::WriteMarkers { producer, commit, partitions } => {
                    self.mark_all(slot, producer, commit, &partitions).await
                }
                Effect::ReserveProducerId => self.producer_ids.next().await.map(|id| slot.machine.lock().reserved(id)),
            };
            if let Err(reason) = outcome {
                let Some(answer) = slot.machine.lock().answer_while_unfinished(&event) else {
                    break Err(unavailable(reason));
                };
                if !slot.is_stuck.swap(true, SeqCst) && !reason.is_not_leader() {
                    tracing::warn!(id = ?slot.id, %reason, "cannot finish a transaction; will try again");
                }
                break answer.map_err(|refused| ApiError { message: reason.message, ..refused.into() });
            }
        };
        if slot.machine.lock().state().is_none() {
            self.slots.remove(slot);
        }
        answer
    }

    /// A failed append leaves the machine as it was. Should the record turn up after a crash all the same, it is the
    /// id's last, and nobody has been promised otherwise.
    async fn store(&self, slot: &Arc<Slot>, state: Option<Transaction>, event: &mut Event) -> Result<(), ApiError> {
        if state.as_ref().is_some_and(|state| state.phase == Phase::Ongoing) {
            self.slots.check_room()?;
        }
        self.runtime.ensure_topic().await?;
        let commits =
            |it: &Transaction| matches!(it.phase, Phase::Prepared { commit: true } | Phase::Complete { commit: true });
        if state.as_ref().is_some_and(commits) || matches!(event, Event::Marked(_)) {
            self.commit_hold.pass().await;
        }
        let record = (encode_key(&slot.id), state.as_ref().map(Transaction::encode));
        let produced = slot.log.append(&[record], None)?;
        slot.end_offset.store(produced.base_offset + 1, SeqCst);
        let mut machine = slot.machine.lock();
        let (was, is) = (machine.state().map(|old| old.phase), state.as_ref().map(|new| new.phase));
        if !(was.is_some_and(Phase::is_open) && is.is_some_and(Phase::is_open)) {
            slot.since_ms.store(self.node.steady_ms(), SeqCst);
        }
        if matches!(event, Event::Tick { .. }) && was == Some(Phase::Ongoing) && is != was {
            tracing::info!(id = ?slot.id, "aborting a transaction that has outlived its transaction.timeout.ms");
        }
        self.slots.track(slot, machine.state().map(|old| old.producer.id), state.as_ref());
        machine.appended(state, event);
        Ok(())
    }

    async fn sync(&self, slot: &Slot) -> Result<(), ApiError> {
        slot.log.replica()?.1.commit_to(slot.end_offset.load(SeqCst)).await?;
        slot.machine.lock().synced();
        Ok(())
    }
}

//! Plain and idempotent producers.

use std::sync::Arc;

use bytes::Bytes;
use futures::FutureExt;
use tierlog_hot::Clock;
use tierlog_hot::batch::Codec;
use tierlog_hot::testing::{OwnedRecord, builder_of};
use tierlog_wire::ResponseError;

use super::{Client, any_place, pause};
use crate::simulation::model::{PLACES, Sent, place_of};
use crate::simulation::process::Host;
use crate::transactions::Claim;
use crate::{Acks, Produced, Refusal};

#[derive(Clone)]
pub struct Outgoing {
    place: usize,
    serial: usize,
    pub records: i32,
    bytes: Bytes,
}

#[derive(Default, Clone)]
pub struct Idempotent {
    /// With the lineage that issued it.
    producer_id: Option<(i64, u32)>,
    sequences: [i32; PLACES.len()],
    unanswered: Option<Outgoing>,
}

impl Client {
    /// `producer` is an id, an epoch and a sequence number.
    pub(super) fn compose(
        &self,
        place: usize,
        producer: Option<(i64, i16, i32)>,
        transaction: Option<usize>,
    ) -> Outgoing {
        let (mut model, now_ms) = (self.host.model(), self.host.world.clock.now_ms());
        let serial = model.sent.len();
        let record = |number: usize| OwnedRecord {
            offset: 0,
            timestamp: now_ms - fastrand::i64(0..300),
            key: Some(vec![b'k', fastrand::u8(b'a'..b'm')]),
            value: (number == 0 || fastrand::bool())
                .then(|| format!("{serial}:{}", "x".repeat(fastrand::usize(..200))).into()),
        };
        let records: Vec<_> = (0..fastrand::usize(1..4)).map(record).collect();
        let mut builder = builder_of(&records, if fastrand::u8(..16) == 0 { Codec::Snappy } else { Codec::None });
        if let Some((id, epoch, sequence)) = producer {
            builder.set_producer(id, epoch, sequence);
        }
        if transaction.is_some() {
            builder.set_transactional();
        }
        let outgoing = Outgoing { place, serial, records: records.len() as i32, bytes: builder.finish().into() };
        model.sent.push(Sent { records, transaction });
        outgoing
    }

    async fn hand_in(&self, batch: &Outgoing, acks: Acks, claim: Claim<'_>) -> Result<Produced, Refusal> {
        let (topic, index) = PLACES[batch.place];
        self.broker.produce(&*self.broker.topic(topic)?, index, batch.bytes.clone(), acks, claim).await
    }

    pub(super) async fn send(&self, batch: &Outgoing, acks: Acks, claim: Claim<'_>) -> Result<(), Refusal> {
        let produced = self.hand_in(batch, acks, claim).await;
        self.await_answer(batch, acks, produced).await
    }

    async fn await_answer(&self, batch: &Outgoing, acks: Acks, sent: Result<Produced, Refusal>) -> Result<(), Refusal> {
        let answer =
            async { sent.as_ref().map_err(Refusal::clone)?.durable().await.and(sent.map(|it| it.base_offset)) };
        let answer = answer.await;
        self.heard("produced", answer.as_ref().copied());
        let is_full = answer.as_ref().is_err_and(|refusal| refusal.message.contains("disk.reserve.bytes"));
        self.host.world.log.count("writes refused for space", is_full.into());
        let (offset, model) = (answer?, &mut *self.host.model());
        let history = &mut model.histories[batch.place];
        let written = history.within(offset..offset + 1).next().map(|written| (written.offsets.start, written.serial));
        assert_eq!(written, Some((offset, Some(batch.serial))), "rule 1: {} acknowledges other offsets", history.name);
        if acks == Acks::All && (!history.never_syncs || model.sent[batch.serial].transaction.is_some()) {
            history.promise(offset + i64::from(batch.records));
        }
        self.host.world.log.count("acknowledged batches", 1);
        Ok(())
    }

    /// It does not wait for one answer before it sends on.
    pub async fn write_plainly(self) {
        loop {
            pause(200).await;
            let (client, batch) = (self.clone(), self.compose(any_place(), None, None));
            let acks = if fastrand::bool() { Acks::All } else { Acks::Leader };
            self.host.spawn_client(async move { drop(client.send(&batch, acks, Claim::default()).await) });
        }
    }

    /// For an owner that is being deposed, whose answers no longer mean anything.
    pub async fn write_unheard(self) {
        loop {
            pause(60).await;
            self.hand_in(&self.compose(any_place(), None, None), Acks::All, Claim::default()).await.ok();
        }
    }

    pub(super) async fn write_idempotently(self, number: usize) {
        loop {
            let mut writer = self.host.model().clients.writers[number].clone();
            match (writer.producer_id, writer.unanswered.clone()) {
                (None, _) => match self.broker.new_producer_id().await {
                    Ok(id) => {
                        assert!(self.host.model().producer_ids.insert(id), "the producer id {id} is issued twice");
                        writer = Idempotent { producer_id: Some((id, self.host.lineage)), ..Idempotent::default() };
                    }
                    Err(_) => pause(300).await,
                },
                (Some((id, _)), None) => {
                    pause(400).await;
                    let place = any_place();
                    let batch = self.compose(place, Some((id, 0, writer.sequences[place])), None);
                    writer.sequences[place] += batch.records;
                    writer.unanswered = Some(batch);
                }
                (Some((_, lineage)), Some(batch)) => {
                    let was_written = self.is_written(&batch);
                    match self.send(&batch, Acks::All, Claim::default()).await {
                        Ok(()) => {
                            self.host.world.log.count("retries answered as duplicates", was_written.into());
                            // Some answers get lost.
                            writer.unanswered.take_if(|_| fastrand::u8(..8) > 0);
                        }
                        Err(refusal) if refusal.code == ResponseError::OutOfOrderSequenceNumber => {
                            let never_syncs = self.host.model().histories[batch.place].never_syncs;
                            assert!(never_syncs || lineage < self.host.lineage, "rule 1: {refusal}");
                            writer = Idempotent::default();
                        }
                        Err(_) => pause(400).await,
                    }
                }
            }
            self.host.model().clients.writers[number] = writer;
        }
    }

    fn is_written(&self, batch: &Outgoing) -> bool {
        self.host.model().histories[batch.place].batches.iter().rev().any(|it| it.serial == Some(batch.serial))
    }

    /// Whatever the bucket does, a partition on a sound disk takes writes, unless that is full.
    pub async fn check_writes(&self) {
        for place in 0..PLACES.len() {
            let Err(refusal) = self.send(&self.compose(place, None, None), Acks::All, Claim::default()).await else {
                continue;
            };
            let is_offline = self.partition(place).map_or(true, |partition| partition.data_dir().failure().is_some());
            let is_full = self.host.capacity.is_some() && refusal.message.contains("disk.reserve.bytes");
            let is_failing = self.host.is_dead() || self.host.disk_faults.lock().failing_writes > 0.0;
            assert!(is_full || is_failing || (is_offline && self.has_excuse()), "rule 7: {refusal}");
        }
    }

    /// For an owner that knows itself deposed.
    pub async fn check_refusals(&self) {
        let produced = self.hand_in(&self.compose(any_place(), None, None), Acks::Leader, Claim::default()).await;
        assert!(produced.is_err(), "a deposed owner takes writes");
    }
}

/// Appends to a partition from within its sync.
pub fn write_during_sync(host: &Arc<Host>, topic: &str, index: i32) -> Option<()> {
    let (client, place) = (Client::of(host)?, place_of(topic, index)?);
    let batch = host.has_clients().then(|| client.compose(place, None, None))?;
    let produced = client.hand_in(&batch, Acks::All, Claim::default()).now_or_never()?;
    host.world.log.count("appends during a sync", produced.iter().len());
    host.spawn_client(async move { drop(client.await_answer(&batch, Acks::All, produced).await) });
    Some(())
}

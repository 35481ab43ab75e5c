//! Transactional producers: one adds partitions by request, the other by writing to them (KIP-890).

use std::time::Duration;

use tierlog_coordinator::transaction::{Partitions, Producer};

use super::{Client, any_place, pause};
use crate::simulation::model::{PLACES, Transaction};
use crate::transactions::Claim;
use crate::{Acks, Refusal};

const IDS: [&str; 2] = ["explicit", "implicit"];
const PRODUCE_VERSIONS: [i16; 2] = [11, 12];
const TIMEOUT_MS: u64 = 1000;

/// An EndTxn that has not been answered.
#[derive(Clone, Copy)]
pub struct Ending {
    producer: Producer,
    transaction: usize,
    commit: bool,
    /// The serial of its offset commit.
    offsets: Option<usize>,
}

impl Client {
    pub(super) async fn write_transactions(self, number: usize) {
        let unanswered = self.host.model().clients.endings[number];
        if let Some(ending) = unanswered.filter(|_| fastrand::bool()) {
            self.end(number, ending).await.ok();
        }
        let mut zombie = None;
        loop {
            pause(500).await;
            // Like a client that gives up at the first error, and is started again.
            let Ok(mut producer) = self.init(number).await else { continue };
            if let Some(zombie) = zombie.filter(|_| fastrand::bool()) {
                let written = self.write(number, zombie, self.begin(), &mut [0; PLACES.len()]).await;
                assert!(written.is_err(), "{zombie:?} still writes, although {producer:?} has followed it");
            }
            let mut sequences = [0; PLACES.len()];
            while let Ok(next) = self.transact(number, producer, &mut sequences).await {
                if std::mem::replace(&mut producer, next) != next {
                    sequences = [0; PLACES.len()];
                }
                pause(500).await;
            }
            zombie = Some(producer);
        }
    }

    async fn init(&self, number: usize) -> Result<Producer, Refusal> {
        self.host.model().clients.endings[number] = None;
        let producer = self.broker.init_transactions(IDS[number], TIMEOUT_MS as i32, None).await;
        self.heard("initialised", producer.as_ref().map(|producer| producer.id));
        producer
    }

    /// Whatever the bucket does, a coordinator on a sound disk works.
    pub async fn check_transactions(&self) {
        if let Err(refusal) = self.broker.init_transactions("probe", TIMEOUT_MS as i32, None).await {
            assert!(self.has_excuse(), "rule 7: {refusal}");
        }
    }

    fn begin(&self) -> usize {
        let transactions = &mut self.host.model().transactions;
        transactions.push(Transaction::default());
        transactions.len() - 1
    }

    async fn transact(&self, number: usize, producer: Producer, sequences: &mut [i32]) -> Result<Producer, Refusal> {
        let (transaction, mut offsets) = (self.begin(), None);
        for _ in 0..fastrand::u8(1..4) {
            self.write(number, producer, transaction, sequences).await?;
            pause(100).await;
        }
        if number == 0 && fastrand::bool() {
            offsets = Some(self.commit_offsets_in(IDS[number], producer, transaction).await?);
        }
        match fastrand::u8(..16) {
            0 => tokio::time::sleep(Duration::from_millis(fastrand::u64(TIMEOUT_MS..3 * TIMEOUT_MS))).await,
            1 => return Err(Refusal::invalid_request("the application has crashed")),
            _ => {}
        }
        self.end(number, Ending { producer, transaction, commit: fastrand::u8(..3) > 0, offsets }).await
    }

    async fn write(
        &self,
        number: usize,
        by: Producer,
        transaction: usize,
        sequences: &mut [i32],
    ) -> Result<(), Refusal> {
        let (place, id) = (any_place(), IDS[number]);
        let claim = Claim { transactional_id: Some(id), produce_version: PRODUCE_VERSIONS[number] };
        if !claim.adds_implicitly() {
            self.broker.add_partitions_to_transaction(id, by, Partitions::from_iter([PLACES[place]])).await?;
        }
        let batch = self.compose(place, Some((by.id, by.epoch, sequences[place])), Some(transaction));
        sequences[place] += batch.records;
        if fastrand::u8(..8) == 0 {
            self.send(&batch, Acks::All, claim).await.ok();
        }
        self.send(&batch, Acks::All, claim).await
    }

    async fn end(&self, number: usize, ending: Ending) -> Result<Producer, Refusal> {
        let Ending { producer, transaction, commit, offsets } = ending;
        self.host.model().transactions[transaction].has_asked_to_commit = commit;
        self.host.model().clients.endings[number] = Some(ending);
        let next = self.broker.end_transaction(IDS[number], producer, commit, number == 1).await;
        self.heard("ended", next.as_ref().map(|_| transaction as i64));
        if next.is_ok() {
            self.host.model().clients.endings[number] = None;
            self.host.model().decided(transaction, commit);
            offsets.into_iter().filter(|_| commit).for_each(|serial| self.offsets_committed(serial));
        }
        next
    }
}

//! Transactional producers: one adds partitions by request, the other by writing to them (KIP-890).

use std::time::Duration;

use tierlog_coordinator::transaction::Producer;
use tierlog_wire::ResponseError;

use super::writers::Outgoing;
use super::{Client, Session, any_place, leader_of, pause};
use crate::simulation::model::{PLACES, Transaction};
use crate::simulation::one_in;
use crate::simulation::server::{Acks, ApiError, Claim, Route};

pub const PROBE: &str = "probe";
pub const IDS: [&str; 2] = ["explicit", "implicit"];
const PRODUCE_VERSIONS: [i16; 2] = [11, 12];

/// A transaction that is under way.
#[derive(Clone, Copy)]
pub struct Open {
    /// Which of the two ids.
    number: usize,
    by: Producer,
    transaction: usize,
    /// The serial of its offset commit.
    offsets: Option<usize>,
}

impl Client {
    pub(super) async fn write_transactions(self, number: usize) {
        let mut zombie = None;
        loop {
            pause(500).await;
            // Like a client that gives up at the first error that it cannot retry, and is started again.
            let Ok(mut producer) = self.init(number, self.transaction_timeout_ms() as i32).await else { continue };
            if let Some(zombie) = zombie.filter(|_| fastrand::bool()) {
                let written = self.write_in(self.begin(number, zombie), any_place(), &mut 0).await;
                assert!(written.is_err(), "{zombie:?} still writes, although {producer:?} has followed it");
            }
            let mut sequences = [0; PLACES.len()];
            while let Ok(next) = self.transact(self.begin(number, producer), &mut sequences).await {
                if std::mem::replace(&mut producer, next) != next {
                    sequences = [0; PLACES.len()];
                }
                pause(500).await;
            }
            zombie = Some(producer);
        }
    }

    /// Some outlast a failover.
    fn transaction_timeout_ms(&self) -> u64 {
        if self.world.is_replicated() { 3000 } else { 1000 }
    }

    pub async fn init(&self, number: usize, timeout_ms: i32) -> Result<Producer, ApiError> {
        let init = move |at: Session| async move {
            let producer = at.server.init_transactions(IDS[number], timeout_ms).await;
            at.heard("initialised", producer.as_ref().map(|producer| producer.id));
            producer
        };
        self.call(Route::Transaction(IDS[number]), init).await
    }

    pub fn begin(&self, number: usize, by: Producer) -> Open {
        let transactions = &mut self.model().transactions;
        transactions.push(Transaction::default());
        Open { number, by, transaction: transactions.len() - 1, offsets: None }
    }

    async fn transact(&self, mut open: Open, sequences: &mut [i32]) -> Result<Producer, ApiError> {
        for _ in 0..fastrand::u8(1..4) {
            let place = any_place();
            self.write_in(open, place, &mut sequences[place]).await?;
            pause(100).await;
        }
        if open.number == 0 && fastrand::bool() {
            open.offsets = Some(self.commit_in(IDS[0], open.by, open.transaction).await?);
        }
        let timeout_ms = self.transaction_timeout_ms();
        match fastrand::u8(..16) {
            0 => tokio::time::sleep(Duration::from_millis(fastrand::u64(timeout_ms..3 * timeout_ms))).await,
            1 => return Err(ApiError::new(ResponseError::UnknownServerError, "the application has crashed")),
            _ => {}
        }
        self.end(open, !one_in(3)).await
    }

    pub async fn write_in(&self, open: Open, place: usize, sequence: &mut i32) -> Result<(), ApiError> {
        let (id, by) = (IDS[open.number], open.by);
        let claim = Claim { transactional_id: Some(id), produce_version: PRODUCE_VERSIONS[open.number] };
        if !claim.adds_implicitly() {
            let add = move |at: Session| async move { at.server.add_partition(id, by, PLACES[place]).await };
            self.call_with_retries(Route::Transaction(id), add).await?;
        }
        let batch = Outgoing::new(&self.world, place, Some((by.id, by.epoch, *sequence)), Some(open.transaction));
        *sequence += batch.records;
        let produce = move |at: Session| at.produce(batch, Acks::All, claim);
        if one_in(8) {
            self.call(leader_of(place), produce.clone()).await.ok();
        }
        self.call_with_retries(leader_of(place), produce).await
    }

    /// Returns what the producer is from now on.
    pub async fn end(&self, open: Open, commit: bool) -> Result<Producer, ApiError> {
        self.model().transactions[open.transaction].has_asked_to_commit = commit;
        self.call_with_retries(Route::Transaction(IDS[open.number]), move |at| at.end(open, commit)).await
    }
}

impl Session {
    async fn end(self, Open { number, by, transaction, offsets }: Open, commit: bool) -> Result<Producer, ApiError> {
        let next = self.server.end_transaction(IDS[number], by, commit, number == 1).await;
        self.heard("ended", next.as_ref().map(|_| transaction as i64));
        if next.is_ok() {
            self.host.model().decided(self.host.lineage, transaction, commit);
            offsets.into_iter().filter(|_| commit).for_each(|serial| self.acknowledge(1, serial));
        }
        next
    }

    pub(super) async fn check_transactions(self) -> Result<(), ApiError> {
        self.server.init_transactions(PROBE, 1000).await.map(drop)
    }
}

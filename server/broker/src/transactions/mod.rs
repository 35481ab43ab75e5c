//! Runs the transaction coordinator.

use std::sync::Arc;

use tierlog_hot::batch::Accepted;
use tierlog_wire::ResponseError;

use crate::{Acks, Broker, Partition, Produced, Refusal, Topic};

#[derive(Default)]
pub(crate) struct Transactions {}

/// What a Produce request says of its transaction.
#[derive(Debug, Clone, Copy, Default)]
pub struct Claim<'a> {
    pub transactional_id: Option<&'a str>,
    pub produce_version: i16,
}

impl Broker {
    pub(crate) async fn start_transactions(self: &Arc<Self>) {}

    /// The transactional id that a producer id belongs to.
    pub fn transactional_id_of(&self, _producer_id: i64) -> Option<String> {
        None
    }

    pub(crate) async fn append_transactional(
        self: &Arc<Self>,
        _topic: &Topic,
        _partition: &Arc<Partition>,
        _batch: &Accepted,
        _acks: Acks,
        _claim: Claim<'_>,
    ) -> Result<Produced, Refusal> {
        Err(Refusal::new(ResponseError::InvalidTxnState, "this server does not support transactions"))
    }
}

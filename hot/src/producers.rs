//! What a partition remembers of idempotent producers, so that a retried batch is written once.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use crate::batch::Header;

/// Kafka's producers keep at most five requests in flight.
const REMEMBERED_BATCHES: usize = 5;
/// Beyond this many producers in one partition, the half that has been idle longest is forgotten.
const MAX_PRODUCERS: usize = 100_000;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Producers(BTreeMap<i64, Producer>);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Producer {
    epoch: i16,
    /// By the server's clock, so that a producer of old events is not forgotten at once.
    last_append_ms: i64,
    /// What must come next while `batches` is empty.
    first_sequence: i32,
    batches: VecDeque<Written>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Written {
    first_sequence: i32,
    last_sequence: i32,
    pub base_offset: i64,
    pub max_timestamp: i64,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum SequenceError {
    #[error("the producer's epoch {sent} is older than its current epoch {current}")]
    StaleEpoch { sent: i16, current: i16 },
    #[error("the producer sent sequence {sent}, but {expected} comes next")]
    OutOfOrder { sent: i32, expected: i32 },
}

impl Producers {
    /// Whether the batch may follow; `Some` if it has been written already.
    pub(crate) fn check(&self, batch: &Header) -> Result<Option<Written>, SequenceError> {
        let Some(producer) = self.0.get(&batch.producer_id) else { return Ok(None) };
        if batch.producer_epoch < producer.epoch {
            return Err(SequenceError::StaleEpoch { sent: batch.producer_epoch, current: producer.epoch });
        }
        let mut expected = 0;
        if batch.producer_epoch == producer.epoch {
            let sequences = (batch.base_sequence, batch.last_sequence());
            if let Some(same) = producer.batches.iter().find(|old| (old.first_sequence, old.last_sequence) == sequences)
            {
                return Ok(Some(*same));
            }
            expected = producer
                .batches
                .back()
                .map_or(producer.first_sequence, |last| last.last_sequence.wrapping_add(1) & i32::MAX);
        }
        if batch.base_sequence != expected {
            return Err(SequenceError::OutOfOrder { sent: batch.base_sequence, expected });
        }
        Ok(None)
    }

    /// An unknown producer may start at any sequence, but from here on only at this batch's.
    pub(crate) fn meet(&mut self, batch: &Header, now_ms: i64) {
        self.entry(batch, now_ms);
    }

    fn entry(&mut self, batch: &Header, now_ms: i64) -> Option<&mut Producer> {
        if self.0.len() >= MAX_PRODUCERS {
            self.forget_idler_half();
        }
        let (epoch, first_sequence) = (batch.producer_epoch, batch.base_sequence);
        let unknown = Producer { epoch, last_append_ms: now_ms, first_sequence, batches: VecDeque::new() };
        (batch.producer_id >= 0).then(|| self.0.entry(batch.producer_id).or_insert(unknown))
    }

    pub(crate) fn record(&mut self, batch: &Header, now_ms: i64) {
        let Some(producer) = self.entry(batch, now_ms) else { return };
        if producer.epoch != batch.producer_epoch {
            producer.batches.clear();
        } else if producer.batches.len() >= REMEMBERED_BATCHES {
            producer.batches.pop_front();
        }
        (producer.epoch, producer.last_append_ms) = (batch.producer_epoch, now_ms);
        producer.batches.push_back(Written {
            first_sequence: batch.base_sequence,
            last_sequence: batch.last_sequence(),
            base_offset: batch.base_offset,
            max_timestamp: batch.max_timestamp,
        });
    }

    pub(crate) fn forget_idle_since(&mut self, cutoff_ms: i64) {
        self.0.retain(|_, producer| producer.last_append_ms > cutoff_ms);
    }

    fn forget_idler_half(&mut self) {
        let mut by_age: Vec<_> = self.0.iter().map(|(&id, producer)| (producer.last_append_ms, id)).collect();
        by_age.sort_unstable();
        for (_, id) in &by_age[..by_age.len() / 2] {
            self.0.remove(id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::batch::{BatchBuilder, Codec};

    fn batch(epoch: i16, base_sequence: i32, records: i32) -> Header {
        let empty = Header::parse(&BatchBuilder::new(Codec::None).finish()).unwrap();
        Header { producer_id: 7, producer_epoch: epoch, base_sequence, last_offset_delta: records - 1, ..empty }
    }

    #[test]
    fn only_the_last_five_batches_count_as_retries() {
        let mut producers = Producers::default();
        for index in 0..6 {
            let next = Header { base_offset: i64::from(index) * 100, ..batch(0, 40 + index * 2, 2) };
            assert_eq!(producers.check(&next), Ok(None));
            producers.record(&next, 0);
        }
        assert_eq!(producers.check(&batch(0, 42, 2)).unwrap().unwrap().base_offset, 100);
        for (sent, records) in [(40, 2), (42, 1), (53, 1)] {
            assert_eq!(
                producers.check(&batch(0, sent, records)),
                Err(SequenceError::OutOfOrder { sent, expected: 52 })
            );
        }
    }

    #[test]
    fn sequences_wrap_and_new_epochs_start_at_zero() {
        let mut producers = Producers::default();
        producers.record(&batch(3, i32::MAX - 1, 3), 0);
        assert_eq!(producers.check(&batch(3, 1, 1)), Ok(None));
        assert_eq!(producers.check(&batch(4, 0, 1)), Ok(None));
        assert_eq!(producers.check(&batch(4, 1, 1)), Err(SequenceError::OutOfOrder { sent: 1, expected: 0 }));
        assert_eq!(producers.check(&batch(2, 1, 1)), Err(SequenceError::StaleEpoch { sent: 2, current: 3 }));
    }
}

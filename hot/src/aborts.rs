//! Aborted transactions: what a reader needs to leave their records out.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::batch::Header;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Aborted {
    pub producer_id: i64,
    pub first_offset: i64,
    pub marker_offset: i64,
    /// Once this one had ended, no transaction that began below this offset was open.
    pub stable_offset: i64,
}

impl Aborted {
    pub fn is_plausible(&self) -> bool {
        crate::format::are_plausible([self.first_offset, self.marker_offset])
    }

    /// Whether `batch` is data of this transaction.
    pub fn holds(&self, batch: &Header) -> bool {
        let is_inside = (self.first_offset..self.marker_offset).contains(&batch.base_offset);
        is_inside && batch.producer_id == self.producer_id && batch.is_transactional()
    }

    /// Those of `aborts`, which are ordered by marker, that overlap `offsets`.
    pub fn overlapping(aborts: &[Self], offsets: Range<i64>) -> impl Iterator<Item = &Self> {
        let later = &aborts[aborts.partition_point(|abort| abort.marker_offset < offsets.start)..];
        let settling = later.partition_point(|abort| abort.stable_offset < offsets.end);
        later.iter().take(settling + 1).filter(move |abort| abort.first_offset < offsets.end)
    }

    /// The one of `aborts`, which are ordered by marker, that `batch` is data of.
    pub fn of<'a>(aborts: &'a [Self], batch: &Header) -> Option<&'a Self> {
        if !batch.is_transactional() {
            return None;
        }
        Self::overlapping(aborts, batch.base_offset..batch.end_offset()).find(|abort| abort.holds(batch))
    }

    /// An entry of Kafka's `.txnindex`.
    pub(crate) fn encode(&self) -> impl Iterator<Item = u8> {
        let fields = [self.producer_id, self.first_offset, self.marker_offset, self.stable_offset];
        [0, 0].into_iter().chain(fields.into_iter().flat_map(i64::to_be_bytes))
    }
}

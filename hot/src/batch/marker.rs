//! The control batch that ends a transaction in one partition.

use super::{Accepted, Batch, BatchBuilder, BatchError, Codec, Header};

const ABORT: u8 = 0;
const COMMIT: u8 = 1;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Marker {
    pub producer_id: i64,
    pub epoch: i16,
    pub commit: bool,
    pub coordinator_epoch: i32,
}

impl Marker {
    pub fn batch(&self, now_ms: i64) -> Accepted {
        Accepted { marker: Some(*self), ..self.builder(now_ms).accept() }
    }

    pub fn builder(&self, now_ms: i64) -> BatchBuilder {
        let mut builder = BatchBuilder::new(Codec::None);
        builder.set_producer(self.producer_id, self.epoch, -1);
        builder.set_transactional();
        builder.header.set_control();
        let key = [0, 0, 0, if self.commit { COMMIT } else { ABORT }];
        let value = [&[0, 0][..], &self.coordinator_epoch.to_be_bytes()].concat();
        builder.push(now_ms, Some(&key), Some(&value), &[]);
        builder
    }

    /// `None` for a batch of data, another kind of control batch, or a marker that Kafka's cleaner has emptied.
    pub fn read(batch: &Batch<'_>) -> Result<Option<Self>, BatchError> {
        if !batch.header.is_control() {
            return Ok(None);
        }
        let mut scratch = Vec::new();
        let Some(record) = batch.records(&mut scratch)?.next().transpose()? else { return Ok(None) };
        let Header { producer_id, producer_epoch: epoch, .. } = batch.header;
        match (record.key, record.value) {
            (Some(&[_, _, 0, kind @ (ABORT | COMMIT), ..]), Some(&[_, _, a, b, c, d, ..])) => {
                let coordinator_epoch = i32::from_be_bytes([a, b, c, d]);
                Ok(Some(Self { producer_id, epoch, commit: kind == COMMIT, coordinator_epoch }))
            }
            (Some([_, _, 0, ABORT | COMMIT, ..]), _) => Err(BatchError::Malformed("its marker is cut short")),
            _ => Ok(None),
        }
    }
}

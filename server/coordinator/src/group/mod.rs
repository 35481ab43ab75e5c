//! Consumer groups and their committed offsets.

mod offsets;
mod records;

pub use offsets::{Committed, OffsetKey, Offsets, partition_of_group};
pub use records::UnreadableRecord;

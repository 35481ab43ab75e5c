//! Internal to tierlog: consumers' committed offsets, and the records that they are stored as. No I/O.

mod offsets;
mod records;

pub use offsets::{Committed, OffsetKey, Offsets, partition_of_group};
pub use records::UnreadableRecord;

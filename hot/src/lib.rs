//! Internal to tierlog: record batches and the log on local disk.
//!
//! Everything here is synchronous, and knows no bucket and no socket. The clock and the disk are handed in.

mod aborts;
pub mod batch;
pub mod checksum;
mod clock;
pub mod delta;
pub mod disk;
mod epochs;
mod error;
pub mod format;
mod log;
mod producers;
mod segment;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
pub mod varint;
pub mod wal;

pub use aborts::Aborted;
pub use clock::{Clock, SystemClock, has_elapsed};
pub use epochs::Epochs;
pub use error::{AtPath, LogError};
pub use log::{
    Append, AppendError, Appended, Checkpoint, Copied, Log, LogConfig, LogState, Past, SyncJob, Truncation, Unsynced,
};
pub use producers::{ProducerInfo, Producers, SequenceError};
pub use segment::{Extent, Region, Scanner, Segment, Wait};

//! A segment in the bucket: two objects, which every writer and reader reaches through this module.
//!
//! The `.log` object is a run of independent zstd frames, one for each [`Chunk`], so `zstd -d` gives Kafka's segment
//! and any chunk costs one ranged GET. Without compression it is that segment itself.
//!
//! The `.index` object is three documents, each read by a ranged GET of those who need it: the [`SegmentIndex`] for
//! every read, the [`SegmentEnd`] for whoever carries on from the segment, and the key filters for a search.

mod chunk;
mod end;
mod index;
mod key_filter;
mod scan;
#[cfg(test)]
mod tests;
mod writer;

pub use chunk::Compression;
#[cfg(any(test, feature = "testing"))]
pub use chunk::decode_frame;
pub(crate) use chunk::{Chunk, Contents, compress_frame, decompress_frame};
pub use end::SegmentEnd;
pub(crate) use end::{LogEnd, ProducerSnapshot};
pub(crate) use index::IndexObject;
pub use index::SegmentIndex;
pub(crate) use key_filter::{KeyFilters, KeyHash};
pub use writer::{NewSegment, SegmentWriter};

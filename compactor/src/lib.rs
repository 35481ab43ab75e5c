//! Internal to tierlog: key compaction and Parquet export. Both read and publish through the bucket tier.

pub mod clean;
pub mod export;
pub mod table;

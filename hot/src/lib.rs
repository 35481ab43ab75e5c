//! Internal to tierlog: record batches and the log on local disk.

pub mod batch;

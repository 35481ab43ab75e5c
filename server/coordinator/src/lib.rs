//! Internal to tierlog: consumer groups and transactions, as state machines without I/O.

pub mod group;
pub mod transaction;

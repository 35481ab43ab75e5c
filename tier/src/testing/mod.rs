//! A bucket that misbehaves on demand and a partition over it, for this crate's tests and those of the crates above.

mod rig;
mod store;
pub mod threads;

pub use rig::Rig;
pub use store::{Change, Fault, FaultyStore, Operation, Request};

pub use crate::segment::decode_frame;

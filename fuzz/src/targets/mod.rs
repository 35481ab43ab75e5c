//! The fuzz targets. Each takes any bytes, and panics only on a bug.
//!
//! Nothing here knows libFuzzer: `server/tierlog/tests/fuzz_targets.rs` runs the same code under `cargo test`.

mod batches;
mod bundle;
mod frames;
mod indexes;
mod journals;
pub mod numbers;
mod partition;
mod records;
mod segments;
mod wal;

pub struct Target {
    pub name: &'static str,
    pub run: fn(&[u8]),
    /// Sound inputs, made by the code that writes the format.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub const TARGETS: &[Target] = &[
    Target { name: "frames", run: frames::run, seeds: frames::seeds },
    Target { name: "batches", run: batches::run, seeds: batches::seeds },
    Target { name: "indexes", run: indexes::run, seeds: indexes::seeds },
    Target { name: "segments", run: segments::run, seeds: segments::seeds },
    Target { name: "journals", run: journals::run, seeds: journals::seeds },
    Target { name: "records", run: records::run, seeds: records::seeds },
    Target { name: "wal", run: wal::run, seeds: wal::seeds },
];

//! Blocking work without threads: a task of its own, which starts and reports after seeded delays.

use std::cell::Cell;
use std::time::Duration;

thread_local!(static IS_ON: Cell<bool> = const { Cell::new(false) });

/// From now on this thread runs its blocking work itself. The delays come from `fastrand`, and need a paused clock.
pub fn turn_on() {
    IS_ON.set(true);
}

pub fn is_on() -> bool {
    IS_ON.get()
}

pub async fn run<T>(work: impl FnOnce() -> T) -> T {
    dawdle().await;
    let outcome = work();
    dawdle().await;
    outcome
}

async fn dawdle() {
    match fastrand::u8(..32) {
        0..16 => {}
        16..24 => tokio::task::yield_now().await,
        24..31 => tokio::time::sleep(Duration::from_millis(fastrand::u64(1..8))).await,
        _ => tokio::time::sleep(Duration::from_millis(fastrand::u64(8..300))).await,
    }
}

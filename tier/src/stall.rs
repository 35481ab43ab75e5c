//! Keeps a stalled disk from occupying the threads that serve everything else.
//!
//! An append only copies into the page cache, and `sendfile` out of it, so they run on the calling thread: a hand-over
//! would cost more. But the kernel may hold them up for as long as the disk likes. So one worker of the runtime is always
//! kept out of such calls, and whoever has to wait behind one first passes its worker's tasks to another thread.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::runtime::{Handle, RuntimeFlavor};

/// Longer than a healthy write holds a lock.
const BRIEF_WAIT: Duration = Duration::from_millis(5);

static INLINE_CALLS: AtomicUsize = AtomicUsize::new(0);

/// Runs a disk call that normally does not wait.
pub fn call_inline<T>(call: impl FnOnce() -> T) -> T {
    let others = INLINE_CALLS.fetch_add(1, Relaxed);
    let leaves_a_worker = others == 0 || Handle::try_current().is_ok_and(|it| others + 1 < it.metrics().num_workers());
    let outcome = if leaves_a_worker { call() } else { off_worker(call) };
    INLINE_CALLS.fetch_sub(1, Relaxed);
    outcome
}

/// Whether a worker may be stalled. It may have been the one that polls the sockets, and only a new task wakes another.
pub fn has_inline_calls() -> bool {
    INLINE_CALLS.load(Relaxed) > 0 && has_workers()
}

/// A lock that is held across disk calls, and so for as long as the disk likes.
#[derive(Debug, Default)]
pub struct DiskLock<T>(Mutex<T>);

impl<T> DiskLock<T> {
    pub fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.0.try_lock()
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        #[cfg(any(test, feature = "testing"))]
        if crate::testing::threads::is_on() {
            return crate::testing::threads::wait_for_lock(|| self.try_lock());
        }
        self.try_lock().or_else(|| self.0.try_lock_for(BRIEF_WAIT)).unwrap_or_else(|| off_worker(|| self.0.lock()))
    }
}

fn off_worker<T>(work: impl FnOnce() -> T) -> T {
    if has_workers() { tokio::task::block_in_place(work) } else { work() }
}

fn has_workers() -> bool {
    Handle::try_current().is_ok_and(|runtime| runtime.runtime_flavor() == RuntimeFlavor::MultiThread)
}

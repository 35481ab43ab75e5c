//! Work that may wait for the disk, or hog a core.

use tokio::runtime::Handle;
use tokio::task::JoinHandle;

/// Runs work that may wait for the disk away from the async threads. It carries on if the caller goes away.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    crate::joined(spawn_blocking(work)).await
}

/// Like tokio's, except that a simulation can keep the work on its own thread.
pub fn spawn_blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    #[cfg(any(test, feature = "testing"))]
    if crate::testing::threads::is_on() {
        return tokio::spawn(crate::testing::threads::run(work));
    }
    tokio::task::spawn_blocking(work)
}

/// For a task that may append or take a [`DiskLock`](crate::DiskLock), so that a simulation can stall it there.
pub fn spawn_on<T: Send + 'static>(runtime: &Handle, task: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
    #[cfg(any(test, feature = "testing"))]
    if crate::testing::threads::is_on() {
        return runtime.spawn(crate::testing::threads::preemptible(task));
    }
    runtime.spawn(task)
}

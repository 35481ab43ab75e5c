//! Hangs up on clients whose connection's task is stuck in a call to a disk that has been taken offline.
//!
//! Such a task can neither answer nor close its socket, and its client would wait for its own time-out before it looked
//! for the new leader.

use std::collections::HashMap;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tierlog_hot::disk::shut_down_socket;
use tierlog_node::NodeContext;

const SWEEP_PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct StuckConnections(Mutex<HashMap<RawFd, Activity>>);

#[derive(Default)]
struct Activity {
    /// Odd while the task is being polled.
    steps: Arc<AtomicU64>,
    seen_steps: u64,
}

struct Registration<'a>(&'a StuckConnections, RawFd);

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        self.0.0.lock().remove(&self.1);
    }
}

impl StuckConnections {
    /// Runs `work`, which must not close the socket.
    pub async fn watch<T>(&self, socket: RawFd, work: impl Future<Output = T>) -> T {
        let steps = self.0.lock().entry(socket).or_default().steps.clone();
        let (_registration, mut work) = (Registration(self, socket), std::pin::pin!(work));
        std::future::poll_fn(|context| {
            steps.fetch_add(1, Relaxed);
            let poll = work.as_mut().poll(context);
            steps.fetch_add(1, Relaxed);
            poll
        })
        .await
    }

    pub async fn sweep(self: Arc<Self>, node: Arc<NodeContext>) {
        loop {
            tokio::time::sleep(SWEEP_PAUSE).await;
            if !node.has_offline_dir() {
                continue;
            }
            for (socket, Activity { steps, seen_steps }) in self.0.lock().iter_mut() {
                let steps = steps.load(Relaxed);
                if std::mem::replace(seen_steps, steps) == steps && steps % 2 == 1 {
                    shut_down_socket(*socket);
                }
            }
        }
    }
}

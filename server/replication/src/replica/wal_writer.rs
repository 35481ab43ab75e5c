//! Group commit for a whole data directory.
//!
//! One commit runs at a time. It covers everything that was appended to the waiting replicas before it began; whatever
//! arrives meanwhile shares the next one. A replica that the write-ahead log cannot take is left to its own flush.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tierlog_hot::Unsynced;
use tierlog_hot::wal::{Frame, Trim, Wal};
use tierlog_node::{DataDir, NodeContext};
use tierlog_tier::spawn_blocking;
use tokio::time::Instant;

use super::Replica;

pub(crate) struct WalWriter {
    node: Arc<NodeContext>,
    pub dir: Arc<DataDir>,
    queue: Mutex<Queue>,
}

#[derive(Default)]
struct Queue {
    replicas: VecDeque<Weak<Replica>>,
    is_running: bool,
}

impl WalWriter {
    pub fn new(node: Arc<NodeContext>, dir: Arc<DataDir>) -> Arc<Self> {
        Arc::new(Self { node, dir, queue: Mutex::default() })
    }

    pub(super) fn push(self: &Arc<Self>, replica: &Arc<Replica>) {
        let mut queue = self.queue.lock();
        queue.replicas.push_back(Arc::downgrade(replica));
        if !std::mem::replace(&mut queue.is_running, true) {
            let this = self.clone();
            drop(queue);
            spawn_blocking(move || this.run());
        }
    }

    fn run(self: Arc<Self>) {
        let (mut waiting, mut frame) = (VecDeque::new(), Frame::default());
        loop {
            {
                let mut queue = self.queue.lock();
                waiting.append(&mut queue.replicas);
                if waiting.is_empty() {
                    return queue.is_running = false;
                }
            }
            // Under this lock, so that no entry comes after the release of its directory.
            let mut wal = self.dir.wal.lock();
            let members = fill(&wal, &mut frame, &mut waiting);
            let is_committed = !members.is_empty() && self.commit(&mut wal, &mut frame);
            if let Some(trim) = wal.plan_trim() {
                let this = self.clone();
                spawn_blocking(move || this.trim(trim));
            }
            drop(wal);
            for (replica, unsynced) in members {
                if is_committed { replica.finish_commit(&unsynced) } else { replica.request_flush(false) }
            }
        }
    }

    fn commit(&self, wal: &mut Wal, frame: &mut Frame) -> bool {
        let began = Instant::now();
        let is_committed = wal.commit(frame, self.node.steady_ms()).unwrap_or_else(|error| {
            tracing::debug!(%error, "cannot write to the write-ahead log; syncing segments instead");
            false
        });
        if is_committed {
            self.dir.count_sync(began.elapsed());
        }
        is_committed
    }

    fn trim(&self, mut trim: Trim) {
        let outcome = trim.run().inspect_err(|error| tracing::debug!(%error, "cannot trim the write-ahead log"));
        self.dir.wal.lock().finish_trim(trim, outcome.is_ok());
    }
}

/// Takes from `waiting` until the frame is full, and returns those whose bytes it holds.
fn fill(wal: &Wal, frame: &mut Frame, waiting: &mut VecDeque<Weak<Replica>>) -> Vec<(Arc<Replica>, Unsynced)> {
    frame.clear();
    let mut members = Vec::new();
    while let Some(replica) = waiting.pop_front() {
        let Some(replica) = replica.upgrade() else { continue };
        replica.group_commit.is_queued.store(false, SeqCst);
        match replica.log.unsynced() {
            // The previous commit has covered them, or the replica's predecessor.
            Some(unsynced) if unsynced.is_empty() => replica.finish_commit(&unsynced),
            Some(unsynced) if wal.takes(&unsynced) && frame.add(&unsynced).is_ok() => members.push((replica, unsynced)),
            _ => replica.request_flush(false),
        }
        if wal.is_full(frame) {
            break;
        }
    }
    members
}

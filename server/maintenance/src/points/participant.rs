//! A node's part in a point: it notes where its partitions end, uploads that much, and learns of the commit.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tierlog_coordinator::Transactions;
use tierlog_node::{ApiError, OFFSETS_TOPIC, Pool, SCHEMAS_TOPIC, Watched};
use tierlog_replication::{PARALLEL_PARTITIONS, Replica, ReplicaManager, Topic};
use tierlog_tier::blocking;
use tokio::time::{Instant, timeout};

use super::changes::Pending;
use super::protocol::{DoStep, Noted, Step, Upload, Uploaded};
use super::reach::unless_cut_off;
use super::uploader::{Failure, Note, Uploader, Written};
use super::{HOLD_TIMEOUT, POLL_TIMEOUT};

/// A segment that gains more between two points is closed and staged. Smaller ones would be merged, and so uploaded
/// twice after all.
const BULK_BYTES: u64 = 17 << 20;
const PREPARE_TIMEOUT: Duration = Duration::from_millis(300);

pub(super) struct Participant {
    pub replicas: Arc<ReplicaManager>,
    transactions: Arc<Transactions>,
    uploader: Uploader,
    pub pending: Arc<Mutex<Pending>>,
    /// The attempt under way. Its upload ends when another replaces it.
    attempt: Watched<Option<Arc<Attempt>>>,
    /// Of the last point that this node has heard of.
    last_number: Mutex<u64>,
}

struct Attempt {
    id: u64,
    began: Instant,
    /// Taken by the upload.
    notes: Mutex<Option<Vec<Note>>>,
    written: Watched<Option<Arc<Result<Written, Failure>>>>,
}

impl Participant {
    pub fn new(replicas: Arc<ReplicaManager>, transactions: Arc<Transactions>) -> Arc<Self> {
        let pending = Arc::new(Mutex::new(Pending::new()));
        let (uploader, attempt) = (Uploader::new(replicas.node.clone(), pending.clone()), Watched::new(None));
        let this = Arc::new(Self { replicas, transactions, uploader, pending, attempt, last_number: Mutex::new(0) });
        this.replicas.node.serve(&this, |this, call: DoStep| async move { this.step(call).await });
        this.replicas.node.serve(&this, Self::upload);
        this
    }

    fn current(&self, id: u64) -> Result<Arc<Attempt>, ApiError> {
        let attempt = self.attempt.get().filter(|attempt| attempt.id == id);
        attempt.ok_or_else(|| ApiError::not_leader("another restore point has been begun"))
    }

    async fn step(&self, DoStep { attempt: id, step }: DoStep) -> Result<Noted, ApiError> {
        let hold = &self.transactions.commit_hold;
        match step {
            Step::Prepare { closes_all: true } => {
                let topics = self.replicas.snapshot();
                let tiered = topics.all().filter(|topic| topic.config.remote_storage).flat_map(|topic| topic.leaders());
                let open = Vec::from_iter(tiered.filter(|replica| replica.active_segment().bytes > 0).cloned());
                let closings = stream::iter(open).map(close_segment).buffer_unordered(PARALLEL_PARTITIONS);
                self.replicas.node.spawn(Pool::Background, closings.for_each(|_| async {}));
            }
            Step::Prepare { closes_all: false } => {
                let due = self.pending.lock().select(&self.replicas, |topic| topic.config.remote_storage);
                let leaders = due.iter().filter_map(|led| led.topic.leading(led.id.1).ok());
                let bulk = leaders.filter(|replica| replica.uncovered_active_bytes() >= BULK_BYTES);
                timeout(PREPARE_TIMEOUT, join_all(bulk.cloned().map(close_segment))).await.ok();
            }
            Step::Hold => {
                let (began, notes, written) = (Instant::now(), Mutex::new(Some(Vec::new())), Watched::new(None));
                self.attempt.set(Some(Attempt { id, began, notes, written }.into()));
                hold.begin(id, began + HOLD_TIMEOUT);
            }
            Step::NoteOffsets => self.note(id, |topic| topic.name == OFFSETS_TOPIC)?,
            Step::NoteRecords => self.note(id, |topic| !topic.is_internal())?,
            Step::NoteRest => {
                self.note(id, |topic| topic.is_internal() && topic.name != OFFSETS_TOPIC)?;
                if !hold.release(id) {
                    return Err(ApiError::not_leader("transactions could not be held back for long enough"));
                }
                return Ok(summarize(self.current(id)?.notes.lock().as_deref().unwrap_or_default()));
            }
            Step::Committed(number) => self.note_commit(id, number),
            Step::Abandoned => {
                hold.release(id);
                self.attempt.update(|attempt| attempt.take_if(|attempt| attempt.id == id));
            }
        }
        Ok(Noted::default())
    }

    fn note(&self, id: u64, is_wanted: fn(&Topic) -> bool) -> Result<(), ApiError> {
        let (attempt, selected) = (self.current(id)?, self.pending.lock().select(&self.replicas, is_wanted));
        attempt.notes.lock().get_or_insert_default().extend(selected.into_iter().map(Note::take));
        Ok(())
    }

    async fn upload(self: Arc<Self>, call: Upload) -> Result<Option<Result<Uploaded, String>>, ApiError> {
        let attempt = self.current(call.attempt)?;
        if call.number <= *self.last_number.lock() {
            self.forget_points();
            return Ok(Some(Err("the bucket has lost its latest restore points".into())));
        }
        if let Some(notes) = attempt.notes.lock().take() {
            let (this, attempt) = (self.clone(), attempt.clone());
            self.replicas.node.spawn(Pool::Background, async move {
                let is_over = |now: &Option<Arc<Attempt>>| now.as_ref().is_none_or(|it| it.id != attempt.id);
                tokio::select! {
                    biased;
                    _ = this.attempt.until(is_over) => {}
                    written = unless_cut_off(&this.replicas.node, this.uploader.upload(notes, call)) => attempt.written.set(Some(written.into())),
                }
            });
        }
        let written = timeout(POLL_TIMEOUT, attempt.written.until(Option::is_some)).await.ok().flatten();
        match written.as_deref() {
            None => Ok(None),
            Some(Ok(written)) => Ok(Some(Ok(written.reply.clone()))),
            Some(Err(Failure::Void(reason))) => Ok(Some(Err(reason.clone()))),
            Some(Err(Failure::Bucket(error))) => Err(error.clone()),
        }
    }

    fn note_commit(&self, id: u64, number: u64) {
        let Some(attempt) = self.attempt.update(|it| it.take_if(|it| it.id == id)) else { return };
        let written = attempt.written.get();
        let Some(Ok(written)) = written.as_deref() else { return };
        *self.last_number.lock() = number;
        written.covered.iter().for_each(|(replica, coverage)| replica.set_coverage(Some(*coverage)));
        self.pending.lock().note_point(attempt.began, &written.reply.behind);
    }

    /// Has every partition take part in the next point.
    fn forget_points(&self) {
        let topics = self.replicas.snapshot();
        for replica in topics.all().flat_map(|topic| topic.leaders()) {
            replica.set_coverage(None);
            replica.note_change();
        }
        *self.last_number.lock() = 0;
    }
}

async fn close_segment(replica: Arc<Replica>) -> Option<()> {
    let rolled = replica.clone();
    let end_offset = blocking(move || rolled.roll()).await.ok()?;
    replica.seal_closed().await.ok()?;
    replica.committed_to(end_offset).await.ok()
}

fn summarize(notes: &[Note]) -> Noted {
    let tiered = || notes.iter().map(|note| &note.led).filter(|led| led.topic.config.remote_storage);
    Noted {
        partitions: notes.iter().map(|note| note.led.id).collect(),
        metadata_version: tiered().map(|led| led.topic.version).max().unwrap_or(0),
        has_new_schemas: tiered().any(|led| led.topic.name == SCHEMAS_TOPIC && led.is_due() == Some(true)),
    }
}

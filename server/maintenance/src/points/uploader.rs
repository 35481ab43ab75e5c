//! Puts the noted part of each partition into the bucket: bulk as staged segments, and the rest into tails.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tierlog_node::{ApiError, NodeContext};
use tierlog_replication::{Coverage, Replica, Topic};
use tierlog_settings::FlushPolicy;
use tierlog_tier::point::{POINTS_PREFIX, PartitionPoint, TailWriter};
use tierlog_tier::{Capture, TierError, blocking};
use tokio::time::{sleep, timeout};

use super::changes::{Led, Pending};
use super::protocol::{Upload, Uploaded};

/// Without an answer of the followers by then, bulk goes into tails too.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(2);
const STALL_CHECK: Duration = Duration::from_secs(2);

/// Where a partition ended at its step.
pub(super) struct Note {
    pub led: Led,
    extent: Result<(Arc<Replica>, Coverage), ApiError>,
    /// Whether that is beyond all that has been acknowledged.
    is_complete: bool,
}

impl Note {
    pub fn take(led: Led) -> Self {
        let replica = led.topic.leading(led.id.1).and_then(|it| Ok(it.log().check_usable().map(|()| it)?));
        let is_complete = replica.as_ref().is_ok_and(|replica| replica.has_committed_inheritance());
        Self { extent: replica.map(|replica| (replica.clone(), led.extent(replica))), is_complete, led }
    }
}

pub(super) struct Written {
    pub reply: Uploaded,
    /// What holds once the point is committed.
    pub covered: Vec<(Arc<Replica>, Coverage)>,
}

pub(super) enum Failure {
    Void(String),
    Bucket(ApiError),
}

impl From<TierError> for Failure {
    fn from(error: TierError) -> Self {
        Self::Bucket(error.into())
    }
}

pub(super) struct Uploader {
    node: Arc<NodeContext>,
    pending: Arc<Mutex<Pending>>,
    /// The data directories in which a read of an earlier point still hangs.
    stalled: Mutex<Vec<PathBuf>>,
}

impl Uploader {
    pub fn new(node: Arc<NodeContext>, pending: Arc<Mutex<Pending>>) -> Self {
        Self { node, pending, stalled: Mutex::default() }
    }

    pub async fn upload(&self, notes: Vec<Note>, call: Upload) -> Result<Written, Failure> {
        let earlier = BTreeMap::from_iter(call.earlier);
        let mut written = Written { reply: Uploaded::default(), covered: Vec::new() };
        // First, so that an attempt which is void uploads nothing.
        for note in notes.iter().filter(|note| !note.is_complete && note.led.topic.config.remote_storage) {
            let unsure = "its leader has yet to hear from its followers";
            let reason = note.extent.as_ref().err().map_or(unsure, |error| &error.message);
            self.leave_behind(&note.led, reason, false, &mut written)?;
        }
        let noted = Vec::from_iter(notes.iter().filter_map(|note| Some((note, note.extent.as_ref().ok()?))));
        let mut stagings = Vec::new();
        for (note, (replica, extent)) in &noted {
            let captured_offset = earlier.get(&note.led.id).map_or(0, |it| it.end_offset);
            stagings.extend(
                (replica.log().bulk_offset(captured_offset, extent.stable_offset))
                    .map(|end_offset| self.stage(replica, end_offset)),
            );
        }
        stream::iter(stagings).buffer_unordered(self.node.config().upload_concurrency).try_collect::<()>().await?;

        let mut tails = TailWriter::new(self.node.tier.clone(), call.number, call.epoch);
        for (note, (replica, extent)) in noted {
            self.capture(note, (replica, *extent), earlier.get(&note.led.id), &mut tails, &mut written).await?;
        }
        written.reply.tails = tails.finish().await?;
        Ok(written)
    }

    /// Only the bucket's failure counts. What is not staged goes into tails, which tell whatever else is wrong.
    async fn stage(&self, replica: &Arc<Replica>, end_offset: i64) -> Result<(), TierError> {
        let Ok(Ok(settled_offset)) = timeout(SETTLE_TIMEOUT, replica.settled_offset()).await else { return Ok(()) };
        match self.unless_stalled(replica, replica.log().stage(end_offset.min(settled_offset))).await {
            Some(Err(error)) if error.is_outage() => Err(error),
            _ => Ok(()),
        }
    }

    async fn capture(
        &self,
        Note { led, is_complete, .. }: &Note,
        (replica, extent): (&Arc<Replica>, Coverage),
        earlier: Option<&PartitionPoint>,
        tails: &mut TailWriter,
        written: &mut Written,
    ) -> Result<(), Failure> {
        if !led.topic.config.remote_storage {
            written.reply.partitions.push((led.id, None));
            written.covered.push((replica.clone(), extent));
            return Ok(());
        }
        if !is_complete && earlier.is_some_and(|it| it.end_offset > extent.end_offset) {
            return Ok(());
        }
        // A disk that is an older copy must not put its records in the place of the bucket's.
        if replica.coverage().is_none()
            && extent.end_offset > extent.uploaded_offset
            && let Err(error) = led.topic.pass_write_gate(replica).await
        {
            return self.leave_behind(led, &error.message, false, written);
        }
        if let Some(lacked) = earlier.filter(|it| replica.coverage().is_none() && replica.log().lacks(it)) {
            if let Err(error) = check_may_lack(&self.node, &led.topic, replica, lacked) {
                replica.fail(error.clone());
                if !self.node.is_cluster() {
                    self.node.self_fence(&error);
                }
                return self.leave_behind(led, &error.to_string(), true, written);
            }
            let (topic, partition) = (&led.topic.name, replica.index);
            tracing::warn!(topic, partition, "the last restore point has records that this leader has lost");
        }
        let mut capture = replica.log().capture(earlier, extent.end_offset);
        let filled = self.fill(&mut capture, led, replica, tails).await?;
        match &filled {
            Ok(()) if *is_complete => self.pending.lock().clear_trouble(led.id),
            Ok(()) => {}
            // The point takes what is sound, and an upload cannot get past the rest either.
            Err(error) if error.is_damage() => {
                replica.note_read_error(error);
                self.leave_behind(led, &error.to_string(), true, written)?;
            }
            Err(error) => self.leave_behind(led, &error.to_string(), false, written)?,
        }
        let end_offset = capture.end_offset();
        let is_damaged = filled.is_err_and(|error| error.is_damage());
        let stable_offset = if is_damaged { extent.stable_offset } else { extent.stable_offset.min(end_offset) };
        written.covered.push((replica.clone(), Coverage { end_offset, stable_offset, ..extent }));
        written.reply.partitions.push((led.id, capture.finish(led.topic.config.flush_policy != FlushPolicy::Never)));
        Ok(())
    }

    /// The outer error is the bucket's, and the inner one the partition's.
    async fn fill(
        &self,
        capture: &mut Capture,
        led: &Led,
        replica: &Replica,
        tails: &mut TailWriter,
    ) -> Result<Result<(), TierError>, TierError> {
        loop {
            let piece = match capture.next_piece() {
                Ok(Some(piece)) => piece,
                ended => return Ok(ended.map(drop)),
            };
            let stall = || TierError::Unavailable(format!("{} does not answer", replica.data_dir().path.display()));
            let read = self.unless_stalled(replica, async { blocking(move || piece.read()).await }).await;
            // The files of a log that has been succeeded may have changed under the read.
            match replica.log().check_usable().and(read.ok_or_else(stall).flatten()) {
                Ok(batches) => capture.add(led.id, batches, tails).await?,
                Err(error) => return Ok(Err(error)),
            }
        }
    }

    /// `None` if the replica's disk hangs, which must not hold up the partitions on others.
    async fn unless_stalled<T>(&self, replica: &Replica, work: impl Future<Output = T>) -> Option<T> {
        let dir = replica.data_dir();
        if self.stalled.lock().contains(&dir.path) {
            if dir.health.is_stalled() {
                return None;
            }
            self.stalled.lock().retain(|path| *path != dir.path);
        }
        let stall = async {
            sleep(STALL_CHECK).await;
            while !dir.health.is_stalled() {
                sleep(STALL_CHECK).await;
            }
            self.stalled.lock().push(dir.path.clone());
        };
        tokio::select! {
            biased;
            outcome = work => Some(outcome),
            () = stall => None,
        }
    }

    /// Fails while the trouble may still pass, unless it `is_final`.
    fn leave_behind(&self, led: &Led, reason: &str, is_final: bool, written: &mut Written) -> Result<(), Failure> {
        let reason = format!("no restore point can take {}-{}: {reason}", led.topic.shown_name(), led.id.1);
        written.reply.behind.push(led.id);
        if self.pending.lock().note_trouble(led.id, &reason) || is_final { Ok(()) } else { Err(Failure::Void(reason)) }
    }
}

/// For a leader that lacks records of the last point. Only an older copy of a disk lacks synced ones, unless it has been
/// elected regardless.
pub(super) fn check_may_lack(
    node: &NodeContext,
    topic: &Topic,
    replica: &Replica,
    lacked: &PartitionPoint,
) -> Result<(), TierError> {
    if lacked.is_unsynced || replica.was_elected_uncleanly() {
        return Ok(());
    }
    Err(TierError::Superseded(format!(
        "{} is an older copy: the last restore point in {} has {}-{} up to offset {}, which this disk lacks; use the current \
         disk, or an empty --data-dir with --restore, or remove {POINTS_PREFIX}/ to give those records up",
        replica.data_dir().path.display(),
        node.tier.bucket.url(),
        topic.shown_name(),
        replica.index,
        lacked.end_offset
    )))
}

//! Appending a producer's batch on a leader, and the leader's batches on a follower.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use tierlog_hot::batch::Accepted;
use tierlog_hot::{Append, AppendError, Copied, LogError};
use tierlog_node::ApiError;
use tierlog_settings::{FlushPolicy, TopicConfig};
use tierlog_wire::ResponseError;

use super::Replica;
use crate::topic::log_config;
use crate::write_gate::{Comparison, WriteGate};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Acks {
    None,
    Leader,
    All,
}

/// A batch that is in the log. It must not be acknowledged before [`durable`](Self::durable) succeeds.
pub struct Produced {
    pub base_offset: i64,
    pub log_append_time: Option<i64>,
    pub log_start_offset: i64,
    end_offset: i64,
    /// `None` if there is nothing to wait for.
    replica: Option<Arc<Replica>>,
    awaits_sync: bool,
    awaits_commit: bool,
    awaits_point: bool,
    /// The replica has yet to be compared with the bucket. The coordinators append without waiting for that.
    awaits_comparison: bool,
}

impl Produced {
    /// Waits for the sync and the copies that `acks` and the flush policy demand. It may be cancelled and called again.
    pub async fn durable(&self) -> Result<(), ApiError> {
        let Some(replica) = &self.replica else { return Ok(()) };
        if self.awaits_comparison {
            Box::pin(replica.pass_write_gate()).await?;
        }
        if self.awaits_sync {
            replica.synced_to(self.end_offset).await?;
        }
        if self.awaits_commit {
            replica.committed_to(self.end_offset).await?;
        }
        if self.awaits_point { Box::pin(replica.covered_to(self.end_offset)).await } else { Ok(()) }
    }

    /// Whether [`durable`](Self::durable) waits for the bucket, which may never answer.
    pub fn awaits_point(&self) -> bool {
        self.awaits_point
    }

    /// Whether [`durable`](Self::durable) waits for other nodes, which may never answer.
    pub fn awaits_followers(&self) -> bool {
        self.awaits_commit && self.replica.as_ref().is_some_and(|replica| replica.has_followers())
    }
}

/// Whether `flush.messages` or `flush.ms` ask for a sync at once.
fn is_sync_due(config: &TopicConfig, unsynced_records: i64) -> bool {
    config.flush_messages.is_some_and(|most| unsynced_records as u64 >= most) || config.flush_ms == Some(0)
}

impl Replica {
    /// `Some` if a write must [pass the gate](Self::pass_write_gate).
    pub(crate) fn pending_comparison(&self) -> Option<&Arc<Comparison>> {
        // A partition in its first leader epoch was created while this process ran.
        let is_due = !self.comparison.has_passed() && self.leader_epoch > 0 && !self.log.has_claimed();
        (is_due && !self.shared.node.is_read_replica()).then_some(&self.comparison)
    }

    pub(crate) fn write_gate(&self) -> &Arc<WriteGate> {
        &self.shared.write_gate
    }

    /// For a log that has just been built from the bucket.
    pub(crate) fn waive_comparison(&self) {
        self.comparison.waive();
    }

    /// Fails if the bucket shows that this node must not write here.
    pub(crate) async fn pass_write_gate(&self) -> Result<(), ApiError> {
        Ok(self.shared.write_gate.pass(&self.comparison).await.inspect_err(|_| self.note_change())?)
    }

    /// Keeps a new producer's later batches from overtaking this one, which is refused and will be sent again.
    pub fn expect_again(&self, batch: &Accepted) {
        self.log.hot().expect(batch, self.shared.node.steady_ms());
    }

    /// Accounts for a client's records, unless the directory is short of space.
    pub fn admit(&self, bytes: usize) -> Result<(), ApiError> {
        let dir = self.data_dir();
        dir.admit_records(bytes, self.shared.node.config().disk_reserve_bytes)?;
        if dir.shortage_bytes() > 0 {
            self.wake_maintenance();
        }
        Ok(())
    }

    /// Waits while rolls are outrunning the disk. A producer's `batch` keeps its place meanwhile.
    pub async fn wait_for_disk(self: &Arc<Self>, batch: Option<&Accepted>) -> Result<(), ApiError> {
        while self.log.hot().is_backlogged() {
            batch.into_iter().for_each(|batch| self.expect_again(batch));
            self.seal_closed().await?;
        }
        Ok(())
    }

    /// Appends without waiting, so the caller may hold a lock.
    pub fn append(self: &Arc<Self>, config: &TopicConfig, batch: &Accepted, acks: Acks) -> Result<Produced, ApiError> {
        if self.shared.is_handing_over.load(SeqCst) && self.has_followers() {
            self.expect_again(batch);
            return Err(ApiError::not_leader(format!("this node is handing {}-{} over", self.topic, self.index)));
        }
        if acks == Acks::All || config.flush_policy == FlushPolicy::Bucket {
            self.check_min_isr(ResponseError::NotEnoughReplicas).inspect_err(|_| self.expect_again(batch))?;
        }
        let written = self.log.write(|hot| {
            let appended = hot.append(batch, &log_config(config), self.shared.node.steady_ms())?;
            if batch.header().is_control() {
                self.marker_end_offset.store(appended.end_offset, SeqCst);
            }
            Ok((appended, hot.end_offset() - hot.synced_offset(), hot.needs_sealing()))
        });
        let (appended, unsynced_records, needs_sealing) = written?.inspect_err(|error: &AppendError| {
            if let AppendError::Storage(error) = error {
                self.log_error("cannot append", error);
            }
        })?;
        if !appended.is_duplicate {
            self.shared.counters.produced_bytes.fetch_add(batch.header().len as u64, Relaxed);
            self.shared.counters.produced_records.fetch_add(batch.header().record_count as u64, Relaxed);
        }
        let is_due = is_sync_due(config, unsynced_records);
        let never_syncs = config.flush_policy == FlushPolicy::Never && !is_due;
        let syncs = self.note_append(appended.end_offset, never_syncs) || !never_syncs;
        let awaits_sync = is_due || config.flush_policy == FlushPolicy::Always || (acks == Acks::All && !never_syncs);
        let awaits_point = config.flush_policy == FlushPolicy::Bucket && acks != Acks::None;
        let awaits_commit = (acks == Acks::All || awaits_point) && self.high_watermark() < appended.end_offset;
        self.schedule_flush(config, syncs, needs_sealing);
        Ok(Produced {
            base_offset: appended.base_offset,
            log_append_time: config.log_append_time.then_some(appended.max_timestamp),
            log_start_offset: self.log.start_offset(),
            end_offset: appended.end_offset,
            replica: (awaits_sync || awaits_commit || awaits_point).then(|| self.clone()),
            awaits_sync,
            awaits_commit,
            awaits_point,
            awaits_comparison: self.pending_comparison().is_some(),
        })
    }

    pub(crate) fn append_copied(self: &Arc<Self>, config: &TopicConfig, copied: &Copied<'_>) -> Result<(), ApiError> {
        let flushes = self.log.write(|hot| {
            hot.append_copied(copied, &log_config(config), self.shared.node.steady_ms())?;
            Ok::<_, LogError>((is_sync_due(config, hot.end_offset() - hot.synced_offset()), hot.needs_sealing()))
        });
        let (syncs, needs_sealing) = flushes??;
        self.schedule_flush(config, syncs, needs_sealing);
        Ok(())
    }

    fn schedule_flush(self: &Arc<Self>, config: &TopicConfig, syncs: bool, needs_sealing: bool) {
        self.note_change();
        match config.flush_ms {
            _ if needs_sealing => self.request_flush(false),
            _ if syncs => self.request_sync(),
            Some(ms) => self.request_flush_within(Duration::from_millis(ms.unsigned_abs())),
            None => {}
        }
    }
}

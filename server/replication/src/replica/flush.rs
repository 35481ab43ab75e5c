//! Making a replica durable: by its directory's `wal_writer`, or by a flush of its own segments.
//!
//! Bulk writes, rolls and checkpoints need a flush. At most one runs per replica. It covers everything appended before
//! it began; whatever arrives meanwhile shares the next one.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use parking_lot::Mutex;
use tierlog_hot::Unsynced;
use tierlog_tier::{TierError, TieredLog, blocking};
use tokio::sync::Notify;

use super::Replica;

pub(super) struct GroupCommit {
    flush_requests: Mutex<FlushRequests>,
    flushed: Mutex<Flushed>,
    flush_news: Notify,
    has_flush_timer: AtomicBool,
    /// For the write-ahead log.
    pub is_queued: AtomicBool,
}

#[derive(Default)]
struct FlushRequests {
    is_running: bool,
    /// `Some(true)` asks for a checkpoint as well.
    next: Option<bool>,
}

struct Flushed {
    synced_offset: i64,
    sealed_offset: i64,
    /// The failure of the latest flush.
    error: Option<TierError>,
}

impl GroupCommit {
    pub fn new(log: &TieredLog) -> Self {
        let hot = log.hot();
        let flushed = Flushed { synced_offset: hot.synced_offset(), sealed_offset: hot.sealed_offset(), error: None };
        Self {
            flush_requests: Mutex::default(),
            flushed: flushed.into(),
            flush_news: Notify::new(),
            has_flush_timer: false.into(),
            is_queued: false.into(),
        }
    }

    pub fn wake_waiters(&self) {
        self.flush_news.notify_waiters();
    }
}

impl Replica {
    /// Asks for the flush that is due, if one is. With `may_sync` false, that is only to seal a segment.
    pub fn flush_if_due(self: &Arc<Self>, may_sync: bool, wants_checkpoint: bool) {
        let hot = self.log.hot();
        // A checkpoint implies a sync.
        let checkpoint = wants_checkpoint && (may_sync || !hot.needs_sync()) && hot.needs_checkpoint();
        let (needs_flush, needs_sync) = (checkpoint || hot.needs_sealing(), may_sync && hot.needs_sync());
        drop(hot);
        if needs_flush {
            self.request_flush(checkpoint);
        } else if needs_sync {
            self.request_sync();
        }
    }

    pub fn is_synced(&self) -> bool {
        !self.log.hot().needs_sync()
    }

    /// Has everything appended so far made durable, in the background.
    pub fn request_sync(self: &Arc<Self>) {
        if self.group_commit.is_queued.load(SeqCst) {
            return;
        }
        // Only a flush clears the error of a flush.
        let is_small = self.flush_error().is_none() && self.log.hot().unsynced().is_some_and(|it| !it.is_bulk());
        let dir = self.data_dir();
        match self.shared.wal_writers.iter().find(|writer| is_small && Arc::ptr_eq(&writer.dir, &dir)) {
            Some(_) if self.group_commit.is_queued.swap(true, SeqCst) => {}
            Some(writer) => writer.push(self),
            None => self.request_flush(false),
        }
    }

    pub(super) fn finish_commit(&self, unsynced: &Unsynced) {
        self.log.hot().finish_commit(unsynced);
        self.announce_sync();
        self.note_change();
    }

    /// Has everything appended so far synced in its segments, and closed segments sealed, in the background.
    pub fn request_flush(self: &Arc<Self>, checkpoint: bool) {
        let mut requests = self.group_commit.flush_requests.lock();
        requests.next = Some(checkpoint || requests.next == Some(true));
        if !std::mem::replace(&mut requests.is_running, true) {
            self.group_commit.flushed.lock().error = None;
            tokio::spawn(self.clone().run_flushes());
        }
    }

    pub(super) fn request_flush_within(self: &Arc<Self>, delay: Duration) {
        if !self.group_commit.has_flush_timer.swap(true, SeqCst) {
            let replica = Arc::downgrade(self);
            tokio::spawn(async move {
                tokio::time::sleep(delay).await;
                if let Some(replica) = replica.upgrade() {
                    replica.group_commit.has_flush_timer.store(false, SeqCst);
                    replica.request_sync();
                }
            });
        }
    }

    /// Waits for a sync that has been requested.
    pub(crate) async fn synced_to(&self, offset: i64) -> Result<(), TierError> {
        self.flushed_until(|flushed| flushed.synced_offset >= offset).await
    }

    /// Makes the records below `offset` durable.
    pub async fn sync_to(self: &Arc<Self>, offset: i64) -> Result<(), TierError> {
        if self.group_commit.flushed.lock().synced_offset < offset {
            self.request_sync();
        }
        self.synced_to(offset).await
    }

    /// Waits until every segment that is closed now is sealed.
    pub async fn seal_closed(self: &Arc<Self>) -> Result<i64, TierError> {
        let offset = self.log.hot().active().base_offset();
        if self.group_commit.flushed.lock().sealed_offset < offset {
            self.request_flush(false);
        }
        self.flushed_until(|flushed| flushed.sealed_offset >= offset).await.map(|()| offset)
    }

    async fn flushed_until(&self, is_done: impl Fn(&Flushed) -> bool) -> Result<(), TierError> {
        loop {
            let news = self.group_commit.flush_news.notified();
            match &*self.group_commit.flushed.lock() {
                flushed if is_done(flushed) => return Ok(()),
                Flushed { error: Some(error), .. } => return Err(error.clone()),
                _ => self.log.check_usable()?,
            }
            news.await;
        }
    }

    async fn run_flushes(self: Arc<Self>) {
        loop {
            let dir = self.data_dir();
            let _permit = dir.flush_permits.acquire().await;
            let replica = self.clone();
            if !blocking(move || replica.flush_while_asked()).await {
                return;
            }
        }
    }

    /// Returns true if it stopped only to let other partitions of the disk have their turn. Blocks.
    fn flush_while_asked(&self) -> bool {
        loop {
            let checkpoint = {
                let mut requests = self.group_commit.flush_requests.lock();
                requests.is_running = requests.next.is_some();
                let Some(checkpoint) = requests.next.take() else { return false };
                checkpoint
            };
            self.flush(checkpoint);
            if self.data_dir().flush_permits.available_permits() == 0 {
                return true;
            }
        }
    }

    /// Takes no more writes, and lets those be acknowledged that wait only for a sync. Blocks.
    pub(crate) fn finish_writes(&self) {
        self.log.refuse_writes();
        if self.lead(|leadership| leadership.needs_own_sync()) == Some(true) && !self.is_synced() {
            self.flush(false);
        }
    }

    fn flush(&self, checkpoint: bool) {
        let began = tokio::time::Instant::now();
        let on_synced = || {
            self.data_dir().count_sync(began.elapsed());
            self.announce_sync();
        };
        let error = self.log.flush(checkpoint, on_synced).err();
        if let Some(error @ TierError::Local(_)) = &error {
            self.log_error("cannot flush a partition", error);
        }
        let sealed_offset = {
            let (high_watermark, mut hot) = (self.high_watermark(), self.log.hot());
            // Lets go of the transactions that have ended, which nobody asks a follower about.
            hot.stable_offset(high_watermark);
            hot.sealed_offset()
        };
        let has_failed = error.is_some();
        let has_sealed = {
            let mut flushed = self.group_commit.flushed.lock();
            flushed.error = error;
            std::mem::replace(&mut flushed.sealed_offset, sealed_offset) < sealed_offset
        };
        if has_sealed || (has_failed && self.data_dir().failure().is_some()) {
            self.wake_maintenance();
        } else {
            self.note_change();
        }
        if has_sealed || has_failed {
            self.group_commit.flush_news.notify_waiters();
            self.watermark.wake_waiters();
        }
    }

    pub(super) fn flush_error(&self) -> Option<TierError> {
        self.group_commit.flushed.lock().error.clone()
    }

    fn announce_sync(&self) {
        let synced_offset = self.log.hot().synced_offset();
        // In this order, a producer that has its acknowledgement can read what it wrote.
        self.lead(|leadership| leadership.note_sync(synced_offset));
        let mut flushed = self.group_commit.flushed.lock();
        flushed.synced_offset = flushed.synced_offset.max(synced_offset);
        drop(flushed);
        self.group_commit.flush_news.notify_waiters();
    }
}

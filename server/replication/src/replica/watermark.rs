//! A partition's high watermark, and all who wait for it or for the followers.
//!
//! It never falls. On a leader, [`Leadership`] decides it; any other replica is told.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI64, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tierlog_cluster::{Leadership, Position};
use tierlog_node::ApiError;
use tierlog_tier::TierError;
use tierlog_wire::ResponseError;
use tokio::sync::Notify;

use super::Replica;

/// Followers that take longer have normally left the ISR.
const FOLLOWER_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct Watermark {
    offset: AtomicI64,
    consumers: Parked,
    followers: Parked,
    /// Counts the times that there was something new for followers.
    news: AtomicU64,
    /// Told of every change of the leadership that may end a wait.
    progress: Notify,
}

#[derive(Default)]
struct Parked(Mutex<Vec<Weak<Notify>>>);

impl Parked {
    fn add(&self, fetch: &Arc<Notify>) {
        let mut parked = self.0.lock();
        if parked.len() == parked.capacity() {
            parked.retain(|other| other.strong_count() > 0);
        }
        parked.push(Arc::downgrade(fetch));
    }

    fn wake(&self) {
        self.0.lock().retain(|fetch| fetch.upgrade().inspect(|fetch| fetch.notify_one()).is_some());
    }
}

impl Watermark {
    pub fn new(offset: i64) -> Self {
        Self {
            offset: offset.into(),
            consumers: Parked::default(),
            followers: Parked::default(),
            news: AtomicU64::new(0),
            progress: Notify::new(),
        }
    }

    pub fn wake_waiters(&self) {
        self.progress.notify_waiters();
    }
}

impl Replica {
    /// Consumers see the records below this offset.
    pub fn high_watermark(&self) -> i64 {
        self.watermark.offset.load(SeqCst)
    }

    /// Every transaction that has a record below this offset has a visible marker. Takes the local log's lock.
    pub fn last_stable_offset(&self) -> i64 {
        // DeleteRecords may pass an open transaction.
        self.decided_offset().max(self.log.start_offset())
    }

    /// The same with the recoverable records, which is as far as uploads may go.
    pub fn decided_offset(&self) -> i64 {
        let high_watermark = self.high_watermark();
        let stable_offset = self.log.hot().stable_offset(high_watermark);
        // Just after a restart, only the bucket says that anything is decided.
        stable_offset.max(if high_watermark < self.inherited_offset() {
            self.log.upload_offset()
        } else {
            self.log.retained_offset()
        })
    }

    /// The last stable offset, once the markers that decide it are synced: the bucket learns how transactions ended,
    /// and with `flush.policy=never` a visible marker may not be durable yet. It goes no further than the sealed
    /// segments, and every replica that could come to lead has synced that far.
    pub async fn settled_offset(self: &Arc<Self>) -> Result<i64, TierError> {
        let synced = self.decided_offset().min(self.log.hot().sealed_offset());
        self.sync_to(self.marker_end_offset.load(SeqCst)).await?;
        self.await_followers(Position { synced, ..Position::default() }).await.map(|()| synced)
    }

    /// Whether an earlier leader may have shown consumers more than this one does yet (KIP-207). A sole replica is
    /// behind too, from the end of a move until the controller has heard that it is synced.
    pub fn is_behind_predecessor(&self) -> bool {
        self.high_watermark() < self.inherited_offset() && self.lead(|it| it.needs_tending()) == Some(true)
    }

    /// Where the log ended when this replica took the lead; 0 unless it leads.
    pub(super) fn inherited_offset(&self) -> i64 {
        self.leader().map_or(0, |leader| leader.inherited_offset)
    }

    pub(crate) fn position(&self) -> Position {
        self.position_and_epoch().0
    }

    /// With the leader epoch of the very record that the position ends with.
    pub(crate) fn position_and_epoch(&self) -> (Position, Option<i32>) {
        let (hot, start) = (self.log.hot(), self.log.start_offset());
        let rewritten = self.log.manifest().cleaning.rewritten_offset;
        (Position { end: hot.end_offset(), synced: hot.synced_offset(), start, rewritten }, hot.last_epoch())
    }

    /// Looks at or changes the leadership, if this replica has it, and follows it with the high watermark.
    pub(crate) fn lead<T>(&self, work: impl FnOnce(&mut Leadership) -> T) -> Option<T> {
        let mut leadership = self.leader()?.leadership.lock();
        let (outcome, offset) = (work(&mut leadership), leadership.high_watermark());
        drop(leadership);
        self.raise_high_watermark(offset);
        Some(outcome)
    }

    pub(crate) fn has_followers(&self) -> bool {
        self.lead(|leadership| leadership.has_followers()).unwrap_or(false)
    }

    pub fn raise_high_watermark(&self, offset: i64) {
        if self.high_watermark() >= offset {
            return;
        }
        let _raising = self.shared.raising.read();
        if self.watermark.offset.fetch_max(offset, SeqCst) < offset {
            // Followers are told with their next response, and need not be woken for it.
            self.watermark.news.fetch_add(1, SeqCst);
            self.note_change();
            self.wake_fetches();
        }
    }

    /// Returns whether the records are committed only once this node has synced them.
    pub(super) fn note_append(&self, end_offset: i64, counts_as_durable: bool) -> bool {
        let noted = self.lead(|leadership| {
            leadership.note_own(end_offset, if counts_as_durable { end_offset } else { 0 });
            (leadership.awaits_own_sync(), leadership.has_followers())
        });
        let (needs_own_sync, has_followers) = noted.unwrap_or((true, false));
        if has_followers {
            self.wake_followers();
        }
        needs_own_sync
    }

    /// Has whoever waits on this replica look again.
    pub fn wake_fetches(&self) {
        self.watermark.consumers.wake();
        self.watermark.wake_waiters();
    }

    /// The same, and whoever waits for a sync.
    pub(crate) fn wake_all(&self) {
        self.wake_fetches();
        self.group_commit.wake_waiters();
    }

    /// Completes at the next change that may end a wait.
    pub(super) fn progress(&self) -> tokio::sync::futures::Notified<'_> {
        self.watermark.progress.notified()
    }

    pub(crate) fn wake_commits(&self) {
        self.watermark.wake_waiters();
    }

    pub(crate) fn wake_followers(&self) {
        self.watermark.news.fetch_add(1, SeqCst);
        self.watermark.followers.wake();
    }

    /// Notifies `fetch` of every change for as long as it lives.
    pub fn park(&self, fetch: &Arc<Notify>) {
        self.watermark.consumers.add(fetch);
    }

    /// The same for a follower, which reads beyond the high watermark.
    pub(crate) fn park_follower(&self, fetch: &Arc<Notify>) {
        self.watermark.followers.add(fetch);
    }

    /// Changes whenever there is something new for followers.
    pub(crate) fn news(&self) -> u64 {
        self.watermark.news.load(SeqCst)
    }

    /// Fails with `code` while the ISR is smaller than `min.insync.replicas`.
    pub fn check_min_isr(&self, code: ResponseError) -> Result<(), ApiError> {
        self.lead(|leadership| leadership.shortfall()).flatten().map_or(Ok(()), |(copies, needed)| {
            Err(ApiError::new(code, format!("{copies} replica(s) are in sync, but min.insync.replicas is {needed}")))
        })
    }

    /// Fails with `code` while a replica that is not in sync may come to lead, since that would undo a deletion.
    pub fn check_no_eligible_replicas(&self, code: ResponseError) -> Result<(), ApiError> {
        match self.lead(|leadership| leadership.has_eligible_replicas()) {
            Some(true) => Err(ApiError::new(code, "too few replicas are in sync for a deletion to last")),
            _ => Ok(()),
        }
    }

    /// Waits until the records below `offset` are committed. Any sync that this needs must have been requested.
    pub async fn committed_to(&self, offset: i64) -> Result<(), ApiError> {
        loop {
            let progress = self.progress();
            if self.high_watermark() >= offset {
                return Ok(());
            }
            self.log.check_usable()?;
            self.check_not_fenced()?;
            self.check_min_isr(ResponseError::NotEnoughReplicasAfterAppend)?;
            if let Some(error) = self.flush_error().filter(|_| !self.has_followers()) {
                return Err(error.into());
            }
            progress.await;
        }
    }

    /// Makes the records below `offset` as safe as an acknowledged one is.
    pub async fn commit_to(self: &Arc<Self>, offset: i64) -> Result<(), ApiError> {
        if self.lead(|leadership| leadership.needs_own_sync()).unwrap_or(true) {
            self.sync_to(offset).await?;
        }
        self.committed_to(offset).await
    }

    /// Waits until every follower that could come to lead has reached `required`, apart from its end.
    pub async fn await_followers(&self, required: Position) -> Result<(), TierError> {
        let is_reached = || {
            self.lead(|leadership| {
                leadership.require(required);
                leadership.least(|it| it.synced) >= required.synced
                    && leadership.least(|it| it.start) >= required.start
                    && leadership.least(|it| it.rewritten) >= required.rewritten
            })
        };
        if is_reached().unwrap_or(true) {
            return Ok(());
        }
        self.wake_followers();
        self.note_change();
        let late =
            || TierError::Unavailable("a follower in the ISR does not answer; see tierlog cluster status".into());
        let waiting = async {
            loop {
                let progress = self.progress();
                self.log.check_usable()?;
                if is_reached() == Some(true) {
                    return Ok(());
                } else if self.is_fenced() {
                    return Err(late());
                }
                progress.await;
            }
        };
        tokio::time::timeout(FOLLOWER_TIMEOUT, waiting).await.map_err(|_| late())?
    }
}

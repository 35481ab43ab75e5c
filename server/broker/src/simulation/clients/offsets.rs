//! Offset commits: of one group by themselves, and of another in transactions. The note on each is its serial.

use tierlog_coordinator::transaction::Producer;

use super::{Client, Session, pause};
use crate::simulation::model::PLACES;
use crate::simulation::server::{ApiError, OFFSETS_TOPIC, Route};

pub const GROUPS: [&str; 2] = ["plain", "transactional"];

/// A serial counts from 1; 0 stands for no commit.
#[derive(Default)]
pub struct Commits {
    /// The offset of each, and its transaction.
    sent: Vec<(i64, Option<usize>)>,
    pub acknowledged: usize,
    pub flushed: usize,
}

impl Client {
    pub(super) async fn commit_offsets(self) {
        loop {
            pause(400).await;
            self.clone().commit_offset().await.ok();
            self.check_group(fastrand::usize(..2), false).await.ok();
        }
    }

    pub async fn commit_offset(self) -> Result<(), ApiError> {
        let commit = |at: Session| async move { at.commit(0, None).await.map(|serial| at.acknowledge(0, serial)) };
        self.call(Route::Group(GROUPS[0]), commit).await
    }

    /// Returns the commit's serial.
    pub(super) async fn commit_in(
        &self,
        id: &'static str,
        by: Producer,
        transaction: usize,
    ) -> Result<usize, ApiError> {
        let add = move |at: Session| async move { at.server.add_group(id, by, GROUPS[1]).await };
        self.call_with_retries(Route::Transaction(id), add).await?;
        let commit = move |at: Session| async move { at.commit(1, Some((id, by, transaction))).await };
        self.call(Route::Group(GROUPS[1]), commit).await
    }

    /// With `is_restored`, no client may have committed since the restore.
    pub async fn check_offsets(self, is_restored: bool) -> Result<(), ApiError> {
        self.check_group(0, is_restored).await?;
        self.check_group(1, is_restored).await
    }

    async fn check_group(&self, group: usize, is_restored: bool) -> Result<(), ApiError> {
        self.call(Route::Group(GROUPS[group]), move |at| async move { at.check_group(group, is_restored).await }).await
    }
}

impl Session {
    async fn commit(&self, group: usize, within: Option<(&str, Producer, usize)>) -> Result<usize, ApiError> {
        let (offset, serial) = {
            let model = &mut *self.host.model();
            let (offset, sent) = (model.histories[0].promised.end, &mut model.clients.groups[group].sent);
            sent.push((offset, within.map(|(.., transaction)| transaction)));
            (offset, sent.len())
        };
        let by = within.map(|(id, by, _)| (id, by));
        let outcome = self.server.commit_offset(GROUPS[group], PLACES[0], (offset, serial.to_string()), by).await;
        self.heard("committed", outcome.as_ref().map(|()| serial as i64));
        outcome.map(|()| serial)
    }

    pub(super) fn acknowledge(&self, group: usize, serial: usize) {
        let acknowledged = &mut self.host.model().clients.groups[group].acknowledged;
        *acknowledged = serial.max(*acknowledged);
        self.host.world.log.count("offset commits", 1);
    }

    /// The group's coordinator knows what was committed, unless it has been replaced unawares.
    pub(super) async fn check_group(&self, group: usize, is_restored: bool) -> Result<(), ApiError> {
        let (name, index) = (GROUPS[group], self.server.offsets_partition(GROUPS[group]));
        let leader = self.server.leader(OFFSETS_TOPIC, index).ok();
        let is_stale =
            leader.is_some_and(|leader| self.host.model().is_superseded((OFFSETS_TOPIC, index), leader.term));
        let acknowledged = self.host.model().clients.groups[group].acknowledged;
        // A transaction is acknowledged even if a partition refuses its marker; until then consumers are told to wait.
        let (committed, is_pending) = self.server.committed_offset(name).await?;
        let least = if is_stale || is_pending { 0 } else { acknowledged };
        let (offset, serial) = committed.map_or((0, 0), |(offset, note)| (offset, note.parse().expect("a serial")));
        assert!(serial >= least, "the group {name} is back at commit {serial}, although {least} was acknowledged");
        let model = &mut *self.host.model();
        let commit = model.clients.groups[group].sent.get(serial.wrapping_sub(1)).copied();
        commit.and_then(|it| it.1).inspect(|&transaction| model.decided(self.host.lineage, transaction, true));
        if is_restored && group == 1 && !is_pending {
            let later = model.clients.groups[group].sent.iter().skip(serial);
            model.check_transactions_are_whole(&Vec::from_iter(later.filter_map(|(_, transaction)| *transaction)));
        }
        let Some((sent, _)) = commit else {
            assert_eq!(serial, 0, "the group {name} has a commit that nobody sent");
            return Ok(());
        };
        let may_be_clamped = model.points.has_been_torn || (self.host.lineage > 0 && model.histories[0].never_syncs);
        assert!(offset == sent || (offset < sent && may_be_clamped), "{name} has {offset}, not {sent}");
        let end = model.histories[0].end_offset();
        assert!(!is_restored || offset <= end, "the group {name} is restored at {offset}, beyond the end at {end}");
        Ok(())
    }
}

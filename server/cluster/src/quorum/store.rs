//! One member's vote, log and state. All of it is in memory, and gets there only after it is on disk.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use openraft::type_config::alias::{EntryOf, LeaderIdOf, LogIdOf};
use openraft::vote::RaftLeaderId;
use openraft::{EntryPayload, LogId, Membership, StoredMembership, Vote};
use parking_lot::Mutex;
use tierlog_hot::LogError;
use tierlog_hot::disk::Disk;
use tierlog_tier::DiskLock;
use tokio::sync::Notify;
use uuid::Uuid;

use super::file::{Image, LogFile, Record};
use super::{Member, Outcome, Types};
use crate::Metadata;

#[derive(Clone)]
pub struct Store(pub(super) Arc<Shared>);

pub(super) struct Shared {
    /// Held through a write, and taken before `memory`.
    file: DiskLock<LogFile>,
    pub memory: Mutex<Memory>,
    /// The state, for readers who must not wait while a command is applied.
    shown: Mutex<Arc<Metadata>>,
    news: Notify,
    failure: Mutex<Option<String>>,
}

#[derive(Default)]
pub(super) struct Memory {
    pub image: Image,
    pub entries: BTreeMap<u64, EntryOf<Types>>,
    pub purged: Option<LogIdOf<Types>>,
}

impl Memory {
    fn note(&mut self, record: Record) {
        match record {
            Record::Vote(vote) => self.image.vote = Some(vote),
            Record::Append { entries, .. } => self.entries.extend(entries.into_iter().map(|it| (it.log_id.index, it))),
            Record::Truncate(from) => drop(self.entries.split_off(&from)),
            Record::Stopped(incarnation) => self.image.stopped_after = Some(incarnation),
        }
    }

    pub fn apply(&mut self, entry: EntryOf<Types>) -> Outcome {
        let mut is_applied = true;
        match entry.payload {
            EntryPayload::Blank => {}
            EntryPayload::Normal(command) => is_applied = Arc::make_mut(&mut self.image.state).apply(command),
            EntryPayload::Membership(members) => {
                self.image.membership = StoredMembership::new(Some(entry.log_id), members);
            }
        }
        self.image.applied = Some(entry.log_id);
        Outcome { version: self.image.state.version, is_applied }
    }

    fn unapplied(&self, image: &Image) -> impl Iterator<Item = &EntryOf<Types>> {
        let from = image.applied.as_ref().map_or(0, |applied| applied.index.saturating_add(1));
        self.entries.range(from..).map(|(_, entry)| entry)
    }

    /// The latest, committed or not.
    fn membership(&self) -> &Membership<Member, openraft::EmptyNode> {
        let changes = self.unapplied(&self.image).filter_map(|entry| match &entry.payload {
            EntryPayload::Membership(members) => Some(members),
            _ => None,
        });
        changes.last().unwrap_or(self.image.membership.membership())
    }

    fn is_sole_voter(&self) -> bool {
        self.membership().voter_ids().eq([self.image.member])
    }
}

impl Store {
    /// The only member of a new log that begins with `state`. It reaches the disk with the first write.
    pub fn new(disk: Arc<dyn Disk>, dir: &Path, member: Member, state: Arc<Metadata>) -> Self {
        let store = Self::assemble(LogFile::new(disk, dir), Memory::default());
        store.found(member, state);
        store
    }

    /// The store in `dir`, if there is one. Writes nothing.
    pub fn open(disk: Arc<dyn Disk>, dir: &Path) -> Result<Option<Self>, LogError> {
        let file = LogFile::new(disk, dir);
        let Some((image, records)) = file.read()? else { return Ok(None) };
        let (mut memory, mut committed) = (Memory { purged: image.applied, image, ..Memory::default() }, None);
        for record in records {
            if let Record::Append { committed: known, .. } = &record {
                committed = committed.max(*known);
            }
            memory.note(record);
        }
        let first = memory.purged.map_or(0, |purged| purged.index.saturating_add(1));
        memory.entries = memory.entries.split_off(&first);
        if !memory.entries.keys().zip(first..=u64::MAX).all(|(index, expected)| *index == expected) {
            return Err(LogError::damaged(dir, "entries are missing from its metadata.log"));
        }
        // What a sole voter has written, a majority has.
        let committed = if memory.is_sole_voter() { Some(u64::MAX) } else { committed };
        let entries = Vec::from_iter(memory.entries.values().filter(|it| Some(it.log_id.index) <= committed).cloned());
        entries.into_iter().for_each(|entry| _ = memory.apply(entry));
        Ok(Some(Self::assemble(file, memory)))
    }

    pub(super) fn assemble(file: LogFile, memory: Memory) -> Self {
        let (shown, news) = (memory.image.state.clone().into(), Notify::new());
        Self(Arc::new(Shared {
            file: DiskLock::new(file),
            memory: memory.into(),
            shown,
            news,
            failure: Mutex::default(),
        }))
    }

    /// Resets it to the only member of a log that begins with `state`. No quorum may be running on the store.
    ///
    /// The state is a snapshot from the first, since no log leads up to it that a later member could replay.
    pub fn found(&self, member: Member, state: Arc<Metadata>) {
        let applied = Some(LogId::new(LeaderIdOf::<Types>::new(1, member).to_committed(), 1));
        let members = Membership::new_with_defaults(vec![BTreeSet::from([member])], []);
        let (vote, membership) = (Some(Vote::new_committed(1, member)), StoredMembership::new(applied, members));
        self.start_over(Image { member, vote, stopped_after: self.stopped_after(), applied, membership, state });
    }

    /// Resets it to a member that waits to be added to a log. `hint` stands in for the state until a snapshot arrives.
    pub fn join(&self, member: Member, hint: Arc<Metadata>) {
        self.start_over(Image { member, state: hint, ..Image::default() });
    }

    fn start_over(&self, image: Image) {
        self.0.file.lock().invalidate();
        *self.0.memory.lock() = Memory { purged: image.applied, image, ..Memory::default() };
        self.announce();
    }

    pub fn member(&self) -> Member {
        self.0.memory.lock().image.member
    }

    pub fn state(&self) -> Arc<Metadata> {
        self.0.shown.lock().clone()
    }

    /// The state after every entry in the log. The disk learns that an entry is committed only with the next one, so a
    /// stopped member may have acted on this state.
    pub fn latest_state(&self) -> Arc<Metadata> {
        let memory = self.0.memory.lock();
        let mut ahead = Memory { image: memory.image.clone(), ..Memory::default() };
        memory.unapplied(&memory.image).for_each(|entry| _ = ahead.apply(entry.clone()));
        ahead.image.state
    }

    /// The first state from now on for which `is_wanted` holds.
    pub async fn until(&self, is_wanted: impl Fn(&Metadata) -> bool) -> Arc<Metadata> {
        loop {
            let (news, state) = (self.0.news.notified(), self.state());
            if is_wanted(&state) {
                return state;
            }
            news.await;
        }
    }

    /// Whether it has been added to a log, as opposed to waiting for that.
    pub fn has_log(&self) -> bool {
        self.0.memory.lock().image.applied.is_some()
    }

    /// Writes all of it now. Blocks.
    pub fn save(&self) -> Result<(), LogError> {
        self.install(|_| {})
    }

    pub(super) fn announce(&self) {
        let memory = self.0.memory.lock();
        *self.0.shown.lock() = memory.image.state.clone();
        self.0.news.notify_waiters();
    }

    /// Whether this member needs no other to commit.
    pub fn is_sole_voter(&self) -> bool {
        self.0.memory.lock().is_sole_voter()
    }

    pub(super) fn has_own_vote(&self) -> bool {
        let image = &self.0.memory.lock().image;
        image.vote.as_ref().is_some_and(|vote| vote.committed && vote.leader_id.node_id == image.member)
    }

    pub fn stopped_after(&self) -> Option<Uuid> {
        self.0.memory.lock().image.stopped_after
    }

    /// Notes that the process has synced and closed all its logs. Blocks.
    pub fn note_clean_stop(&self, incarnation: Uuid) -> Result<(), LogError> {
        self.write(Record::Stopped(incarnation))
    }

    /// Why the latest write failed, unless a new Raft instance has begun since.
    pub fn failure(&self) -> Option<String> {
        self.0.failure.lock().clone()
    }

    pub(super) fn forget_failure(&self) {
        *self.0.failure.lock() = None;
    }

    fn noting_failure(&self, outcome: Result<(), LogError>) -> Result<(), LogError> {
        outcome.inspect_err(|error| *self.0.failure.lock() = Some(error.to_string()))
    }

    /// Blocks.
    pub(super) fn write(&self, record: Record) -> Result<(), LogError> {
        let mut file = self.0.file.lock();
        self.noting_failure(match file.needs_rewrite() {
            true => {
                let (image, tail) = self.image_and_tail(|_| {});
                file.rewrite(&image, &[tail, record.clone()])
            }
            false => file.append(&record),
        })?;
        self.0.memory.lock().note(record);
        Ok(())
    }

    /// Replaces the state by a leader's. Blocks.
    pub(super) fn install(&self, replace: impl Fn(&mut Image)) -> Result<(), LogError> {
        let mut file = self.0.file.lock();
        let (image, tail) = self.image_and_tail(&replace);
        self.noting_failure(file.rewrite(&image, &[tail]))?;
        replace(&mut self.0.memory.lock().image);
        self.announce();
        Ok(())
    }

    fn image_and_tail(&self, change: impl FnOnce(&mut Image)) -> (Image, Record) {
        let memory = self.0.memory.lock();
        let mut image = memory.image.clone();
        change(&mut image);
        let tail = Record::Append { entries: memory.unapplied(&image).cloned().collect(), committed: None };
        (image, tail)
    }
}

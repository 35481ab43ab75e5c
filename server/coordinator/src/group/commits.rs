//! Committing, fetching and removing offsets.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::SyncGroupRequest;
use uuid::Uuid;

use super::classic::Phase;
use super::coordinator::Group;
use super::offsets::Entry;
use super::{Committed, Coordinator, OffsetKey, Step, embedded, limits};

/// The member that a request claims to come from.
#[derive(Debug, Clone, Copy)]
pub struct Committer<'a> {
    pub member_id: &'a str,
    pub instance_id: Option<&'a str>,
    /// Or the member epoch.
    pub generation: i32,
}

impl Committer<'_> {
    /// A tool, or a consumer that assigns its own partitions.
    pub const NOBODY: Self = Self { member_id: "", instance_id: None, generation: -1 };

    pub(super) fn is_anonymous(&self) -> bool {
        self.generation < 0 && self.member_id.is_empty() && self.instance_id.is_none()
    }
}

impl<'a> From<&'a SyncGroupRequest> for Committer<'a> {
    fn from(request: &'a SyncGroupRequest) -> Self {
        let instance_id = request.group_instance_id.as_deref();
        Self { member_id: &request.member_id, instance_id, generation: request.generation_id }
    }
}

#[derive(Debug, Clone)]
pub struct Commit<'a> {
    pub group: &'a str,
    pub by: Committer<'a>,
    /// Whether the request is recent enough for the errors of the consumer protocol: OffsetCommit 9.
    pub knows_epochs: bool,
    /// The producer id and epoch, if the offsets wait for that producer's marker.
    pub transaction: Option<(i64, i16)>,
    pub retention_ms: Option<i64>,
    /// Whether the client had closed its connection. It may have committed again over another one since.
    pub is_abandoned: bool,
    /// Each with its topic and partition.
    pub offsets: Vec<(String, i32, Committed)>,
}

impl<'a> Commit<'a> {
    /// As a recent client sends it outside of a transaction.
    pub fn new(group: &'a str, by: Committer<'a>, offsets: Vec<(String, i32, Committed)>) -> Self {
        Self { group, by, knows_epochs: true, transaction: None, retention_ms: None, is_abandoned: false, offsets }
    }
}

/// By topic and partition; `None` where nothing is committed.
pub type Fetched = BTreeMap<String, BTreeMap<i32, Result<Option<Committed>, ResponseError>>>;

impl Coordinator {
    /// The outcome for each offset. The records of a transactional commit must be appended in that transaction.
    pub fn commit(&mut self, step: &mut Step, commit: Commit<'_>) -> Vec<Result<(), ResponseError>> {
        let expires_ms = commit.retention_ms.map(|ms| step.wall_ms.saturating_add(ms));
        // Despite the setting's name, Kafka counts as Java does.
        let max_units = self.config.offset_metadata_max_bytes;
        let is_too_long = |text: &str| text.len() > i16::MAX as usize || text.encode_utf16().count() > max_units;
        let rows = commit.offsets.iter().map(|(topic, partition, committed)| {
            let topic_id = self.catalog.find(topic, *partition).ok_or(ResponseError::UnknownTopicOrPartition)?;
            Ok((topic_id, OffsetKey::new(commit.group, topic, *partition), committed))
        });
        // Before the rows are built, as each repeats the name.
        if commit.group.len() > limits::NAME_BYTES {
            return vec![Err(ResponseError::InvalidGroupId); commit.offsets.len()];
        }
        let rows: Vec<Result<_, ResponseError>> = rows.collect();
        let partitions: Vec<_> = rows.iter().flatten().map(|(topic_id, key, _)| (*topic_id, key.partition)).collect();
        let admitted = if partitions.is_empty() { Ok(()) } else { self.admit_commit(step, &commit, &partitions) };

        let mut accepted = BTreeMap::new();
        let outcomes = rows.into_iter().map(|row| {
            let (topic_id, key, committed) = row.and_then(|row| admitted.map(|()| row))?;
            if is_too_long(&committed.metadata) {
                return Err(ResponseError::OffsetMetadataTooLarge);
            }
            if commit.is_abandoned && self.offsets.get(&key).is_some_and(|it| it.committed.offset > committed.offset) {
                return Err(ResponseError::RequestTimedOut);
            }
            let topic_id = expires_ms.is_none().then_some(topic_id);
            accepted.insert(key, Entry { committed: committed.clone(), topic_id, expires_ms });
            Ok(())
        });
        let outcomes: Vec<_> = outcomes.collect();
        if !self.has_room_for(&accepted, commit.transaction.is_some()) {
            return outcomes.into_iter().map(|row| row.and(Err(ResponseError::InvalidCommitOffsetSize))).collect();
        }
        for (key, entry) in accepted {
            self.put_offset(step, key, entry, commit.transaction.map(|(producer, _)| producer));
        }
        outcomes
    }

    fn admit_commit(
        &mut self,
        step: &mut Step,
        commit: &Commit<'_>,
        partitions: &[(Uuid, i32)],
    ) -> Result<(), ResponseError> {
        let is_transactional = commit.transaction.is_some();
        if commit.by.generation < 0 && !self.ensure(commit.group) {
            return Err(ResponseError::InvalidCommitOffsetSize);
        }
        let outcome = self.visit(step, commit.group, |group, transition| match group {
            Group::Classic(group) => group.admit_commit(transition, commit.by, is_transactional),
            Group::Consumer(group) => group.admit_commit(commit, partitions),
        });
        match outcome.unwrap_or(Err(ResponseError::GroupIdNotFound)) {
            Err(ResponseError::GroupIdNotFound | ResponseError::StaleMemberEpoch) if !commit.knows_epochs => {
                Err(ResponseError::IllegalGeneration)
            }
            outcome => outcome,
        }
    }

    /// A full coordinator still takes new values for the offsets that it has, in transactions too.
    fn has_room_for(&self, entries: &BTreeMap<OffsetKey, Entry>, is_transactional: bool) -> bool {
        let bytes: usize = entries.iter().map(|(key, entry)| entry.weight(key)).sum();
        let replaced: usize = entries.keys().filter_map(|key| Some(self.offsets.get(key)?.weight(key))).sum();
        let after = self.offsets.bytes() + bytes;
        let is_update = bytes <= replaced && (!is_transactional || after <= 2 * limits::OFFSET_BYTES);
        bytes <= limits::COMMIT_BYTES && (is_update || after - replaced <= limits::OFFSET_BYTES)
    }

    pub(super) fn put_offset(&mut self, step: &mut Step, key: OffsetKey, entry: Entry, producer: Option<i64>) {
        step.records.push((key.encode(), Some(entry.encode())));
        self.offsets.put(key, entry, producer);
    }

    pub(super) fn remove_offsets(&mut self, step: &mut Step, keys: BTreeSet<OffsetKey>) {
        for key in keys {
            step.records.push((key.encode(), None));
            self.offsets.remove(&key);
        }
    }

    /// Takes in a marker that the caller has appended.
    pub fn end_transaction(&mut self, producer: i64, commit: bool) {
        self.offsets.end_transaction(producer, commit);
        self.deleted_offsets.end_transaction(producer, commit);
    }

    /// The wanted partitions, or all that have an offset. `member` is an id and an epoch, if the request has either.
    pub fn fetch(
        &self,
        group: &str,
        member: Option<(&str, i32)>,
        wanted: Option<Vec<(String, Vec<i32>)>>,
        require_stable: bool,
    ) -> Result<Fetched, ResponseError> {
        if let (Some(Group::Consumer(consumer)), Some((id, epoch))) = (self.group(group), member) {
            consumer.admit_fetch(id, epoch)?;
        }
        let look_up = |key: &OffsetKey| match require_stable && self.offsets.is_pending(key) {
            true => Err(ResponseError::UnstableOffsetCommit),
            false => Ok(self.offsets.get(key).map(|entry| entry.committed.clone())),
        };
        let mut fetched = Fetched::new();
        if wanted.is_none() {
            for (key, _) in self.offsets.committed_of(group) {
                fetched.entry(key.topic.clone()).or_default().insert(key.partition, look_up(key));
            }
        }
        let mut key = OffsetKey::new(group, "", 0);
        for (topic, partitions) in wanted.unwrap_or_default() {
            key.topic.clone_from(&topic);
            fetched.entry(topic).or_default().extend(partitions.into_iter().map(|partition| {
                key.partition = partition;
                (partition, look_up(&key))
            }));
        }
        Ok(fetched)
    }

    /// Of every group, ordered by key.
    pub fn committed(&self) -> impl Iterator<Item = (&OffsetKey, &Committed)> {
        self.offsets.committed().map(|(key, entry)| (key, &entry.committed))
    }

    pub fn committed_of<'a>(&'a self, group: &'a str) -> impl Iterator<Item = (&'a OffsetKey, &'a Committed)> {
        self.offsets.committed_of(group).map(|(key, entry)| (key, &entry.committed))
    }

    /// The outcome for each topic and partition.
    pub fn delete_offsets(
        &mut self,
        step: &mut Step,
        id: &str,
        partitions: &[(&str, i32)],
    ) -> Result<Vec<Result<(), ResponseError>>, ResponseError> {
        let subscribed = match self.group(id) {
            _ if id.is_empty() => return Err(ResponseError::InvalidGroupId),
            None => return Err(ResponseError::GroupIdNotFound),
            Some(Group::Classic(group)) if group.phase == Phase::Empty => Some(BTreeSet::new()),
            Some(Group::Classic(group)) if group.protocol_type == embedded::PROTOCOL_TYPE => group.subscribed_topics(),
            Some(Group::Classic(_)) => return Err(ResponseError::NonEmptyGroup),
            Some(Group::Consumer(group)) => Some(group.subscribed_topics(&self.catalog)),
        };
        let mut keys = BTreeSet::new();
        let outcomes = partitions.iter().map(|&(topic, partition)| {
            self.catalog.find(topic, partition).ok_or(ResponseError::UnknownTopicOrPartition)?;
            if subscribed.as_ref().is_none_or(|topics| topics.contains(topic)) {
                return Err(ResponseError::GroupSubscribedToTopic);
            }
            let key = OffsetKey::new(id, topic, partition);
            if self.offsets.get(&key).is_some() || self.offsets.is_pending(&key) {
                keys.insert(key);
            }
            Ok(())
        });
        let outcomes = outcomes.collect();
        self.remove_offsets(step, keys);
        Ok(outcomes)
    }

    /// Tells the coordinator of every topic, with its id and partition count, and of those that can be undeleted. This
    /// must precede all other calls. Offsets go and come back with their topic; a consumer group takes in the change at
    /// its next heartbeat.
    pub fn set_topics(
        &mut self,
        step: &mut Step,
        topics: impl IntoIterator<Item = (String, Uuid, i32)>,
        deleted: &BTreeSet<Uuid>,
    ) {
        let mut before = self.catalog.by_name.clone();
        if self.catalog.update(topics) {
            before.retain(|name, known| self.catalog.by_name.get(name).is_none_or(|topic| topic.id != known.id));
            let is_orphan = |(key, entry): &(&OffsetKey, &Entry)| {
                let topic = self.catalog.by_name.get(&key.topic);
                before.contains_key(&key.topic)
                    || topic.is_none_or(|topic| entry.topic_id.is_some_and(|id| id != topic.id))
            };
            for (key, entry, producer) in self.offsets.effective().filter(|(key, entry, _)| is_orphan(&(key, entry))) {
                let id = entry.topic_id.or_else(|| Some(before.get(&key.topic)?.id));
                if let Some(id) = id.filter(|id| deleted.contains(id) || self.catalog.name_of(*id).is_some()) {
                    self.deleted_offsets.keep(step, id, key, entry, producer);
                }
            }
            let orphans = self.offsets.committed().chain(self.offsets.pending()).filter(is_orphan);
            self.remove_offsets(step, orphans.map(|(key, _)| key.clone()).collect());
        }
        self.settle_deleted(step, deleted);
    }

    /// Moves each offset that lies beyond its partition's end back to it, or the records to come would be skipped.
    pub fn clamp(&mut self, step: &mut Step, end_offset: impl Fn(&str, i32) -> Option<i64>) {
        let beyond = self.offsets.committed().filter_map(|(key, entry)| {
            let end = end_offset(&key.topic, key.partition).filter(|end| *end < entry.committed.offset)?;
            Some((key.clone(), entry.clone(), end))
        });
        for (key, mut entry, end) in beyond.collect::<Vec<_>>() {
            let OffsetKey { group, topic, partition } = &key;
            let was = entry.committed.offset;
            step.notes.push(format!("the group {group:?} goes back from {was} to {end} in {topic}-{partition}"));
            (entry.committed.offset, entry.committed.leader_epoch) = (end, -1);
            self.put_offset(step, key, entry, None);
        }
    }

    /// Removes the offsets that are past their retention, and the groups that are left with nothing.
    pub(super) fn expire(&mut self, step: &mut Step) {
        let (mut expired, mut idle) = (BTreeSet::new(), Vec::new());
        for (id, slot) in &self.groups {
            // The topics in use, whose offsets stay, and since when the others count as unused.
            let (in_use, unused_ms) = match &slot.group {
                Group::Classic(group) if group.phase == Phase::Empty => {
                    idle.extend(group.pending.is_empty().then(|| id.clone()));
                    (Some(BTreeSet::new()), group.since_ms)
                }
                Group::Classic(group) if group.phase == Phase::Stable => (group.subscribed_topics(), 0),
                Group::Classic(_) => (None, 0),
                Group::Consumer(group) if group.members.is_empty() => {
                    idle.push(id.clone());
                    (Some(BTreeSet::new()), group.target_ms)
                }
                Group::Consumer(group) => (Some(group.subscribed_topics(&self.catalog)), 0),
            };
            let Some(in_use) = in_use else { continue };
            let is_expired = |(key, entry): &(&OffsetKey, &Entry)| {
                let usual_ms = entry.committed.at_ms.max(unused_ms).saturating_add(self.config.offsets_retention_ms);
                entry.expires_ms.unwrap_or(usual_ms) <= step.wall_ms.saturating_sub(step.wall_doubt_ms)
                    && !in_use.contains(&key.topic)
                    && !self.offsets.is_pending(key)
            };
            expired.extend(self.offsets.committed_of(id).filter(is_expired).map(|(key, _)| key.clone()));
        }
        if !expired.is_empty() {
            step.notes.push(format!("{} committed offsets have expired", expired.len()));
        }
        self.remove_offsets(step, expired);
        for id in idle {
            if self.offsets.keys_of(&id).next().is_none() {
                self.remove(step, &id);
            }
        }
    }
}

//! One round of applying the metadata: from what has changed in it to renames, removals, creations and new roles.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use tierlog_cluster::{Metadata, PartitionMeta, TopicIdPartition, TopicMeta};
use tierlog_node::{ApiError, Applied, DataDir};
use tierlog_settings::FlushPolicy;
use tierlog_tier::journal::Epoch;
use tierlog_wire::ResponseError;
use uuid::Uuid;

use super::opening::{DirLoads, discard, folder_of, offline};
use super::{Held, ReplicaManager, Slot, in_parallel};
use crate::directories::interim_name;
use crate::replica::Replica;
use crate::topic::{Topic, Topics};

impl ReplicaManager {
    /// Applies the latest metadata that this node has. Returns how many partitions it has looked at.
    pub(super) async fn apply(&self, held: &mut Held, affects_all: bool) -> usize {
        let (before, metadata) = (self.snapshot(), self.node.store.state());
        let (mut next, mut changed) = (Topics { metadata: metadata.clone(), ..Topics::clone(&before) }, Vec::new());
        // Otherwise the node's partitions are another process's, and this one is about to end.
        let is_registered = metadata.incarnation(self.node.id(), self.node.incarnation).is_some();
        if held.is_open && is_registered && self.node.failure().is_none() {
            let affects_all = affects_all
                || self.node.dynamic(&before.metadata) != self.node.dynamic(&metadata)
                || before.metadata.defaults != metadata.defaults;
            changed = self.apply_to_topics(held, &before, &mut next, affects_all).await;
        }
        let visited = changed.iter().filter_map(|id| next.get(*id)).map(|topic| topic.partitions.len()).sum();
        (self.on_metadata)(&metadata);
        self.publish(next, changed);
        self.node.applied.set(Applied { version: metadata.version, has_replicas: held.is_open });
        visited
    }

    /// Returns the topics that it has replaced in `next`, or removed.
    async fn apply_to_topics(
        &self,
        held: &mut Held,
        before: &Topics,
        next: &mut Topics,
        affects_all: bool,
    ) -> Vec<Uuid> {
        let (metadata, stale) = (next.metadata.clone(), std::mem::take(&mut held.stale));
        let is_current = |meta: &Arc<TopicMeta>| {
            !affects_all
                && !stale.contains(&meta.id)
                && before.get(meta.id).is_some_and(|it| Arc::ptr_eq(&it.meta, meta))
        };
        let changed = metadata.topics.iter().filter(|(_, meta)| !is_current(meta));
        let topics = Vec::from_iter(changed.map(|(name, meta)| self.assemble_topic(&metadata, name, meta.clone())));
        let mut ids = Vec::from_iter(topics.iter().map(|topic| topic.id));

        let opened_under = held.opened_under.take();
        let previous = opened_under.as_ref().unwrap_or(&before.metadata);
        let added = ids.iter().filter(|id| before.get(**id).is_none()).count();
        if previous.topics.len() + added > metadata.topics.len() {
            let remaining = HashSet::<_>::from_iter(metadata.topics.values().map(|meta| meta.id));
            let mut removals = Vec::new();
            for (name, meta) in previous.topics.iter().filter(|(_, meta)| !remaining.contains(&meta.id)) {
                ids.extend(next.remove(meta.id).map(|topic| topic.id));
                meta.partitions_by_id().for_each(|(id, _)| removals.push(self.remove_replica(name, id, held.take(id))));
            }
            in_parallel(removals).await;
        }

        let opened = opened_under.iter().flat_map(|metadata| &metadata.topics);
        let opened_as = HashMap::<_, _>::from_iter(opened.map(|(name, meta)| (meta.id, name)));
        let old_name = |id| before.get(id).map(|old| &old.name).or_else(|| opened_as.get(&id).copied());
        let renamed = topics.iter().filter_map(|new| Some((new, old_name(new.id).filter(|old| **old != new.name)?)));
        let renamed = Vec::from_iter(renamed.map(|(new, old)| (new, old.as_str(), interim_name(old, new.id))));
        self.rename_replicas(held, renamed.iter().map(|(new, old, interim)| (*new, *old, &**interim)).collect()).await;
        self.rename_replicas(held, renamed.iter().map(|(new, _, interim)| (*new, &**interim, &*new.name)).collect())
            .await;

        self.create_missing(held, &topics).await;
        self.assign_roles(held, &metadata, &topics).await;
        for topic in topics {
            next.put(self.with_replicas(held, &metadata, before.get(topic.id), topic));
        }
        ids
    }

    async fn remove_replica(&self, topic: &str, id: TopicIdPartition, slot: Option<Slot>) {
        match slot {
            Some(Ok(replica)) => discard(replica).await,
            Some(Err(_)) => {
                for dir in &self.node.data_dirs {
                    let (own, path) = (dir.clone(), dir.partition_path(topic, id.1));
                    let removal = move || Ok(own.belongs_to(&path, id.0).then(|| own.remove_partition(&path)));
                    dir.run(removal).await.ok();
                }
            }
            None => {}
        }
    }

    /// From one name to another. Each is left as a follower without an epoch, to be given its role.
    async fn rename_replicas(&self, held: &mut Held, renames: Vec<(&Topic, &str, &str)>) {
        let mut work = Vec::new();
        for (topic, from, to) in renames.into_iter().filter(|(_, from, to)| from != to) {
            for (id, placed) in topic.meta.partitions_by_id() {
                let Some(slot) = held.replicas.get(&id).cloned() else { continue };
                let leads = placed.leader == Some(self.node.id());
                work.push(async move { (id, self.rename_replica(id, slot, leads, from, to).await) });
            }
        }
        self.hold_synced(held, in_parallel(work).await).await;
    }

    async fn hold_synced(&self, held: &mut Held, slots: Vec<(TopicIdPartition, Slot)>) {
        let synced = self.sync_names(&Vec::from_iter(slots.iter().flat_map(|(_, slot)| slot))).await;
        let keep = |replica: Arc<Replica>| match synced(&replica) {
            Ok(()) => Ok(replica),
            Err(error) => Err(offline(replica.topic_name(), replica.index, error)),
        };
        held.replicas.extend(slots.into_iter().map(|(id, slot)| (id, slot.and_then(keep))));
    }

    async fn rename_replica(&self, id: TopicIdPartition, slot: Slot, leads: bool, from: &str, to: &str) -> Slot {
        let next = match slot {
            Ok(current) => {
                // Or a producer would be told of a failure, although its records stay in the log.
                if leads {
                    let replica = current.clone();
                    current
                        .data_dir()
                        .run(move || {
                            replica.finish_writes();
                            Ok(())
                        })
                        .await
                        .ok();
                }
                succeed(current, to, -1, None, false, 0).await
            }
            unusable => unusable,
        };
        let mut renamed = Ok(None);
        let is_candidate = |dir: &&Arc<DataDir>| next.as_ref().map_or(true, |it| Arc::ptr_eq(&it.data_dir(), dir));
        for dir in Vec::from_iter(self.node.data_dirs.iter().filter(is_candidate)) {
            let (own, from, to) = (dir.clone(), from.to_owned(), to.to_owned());
            renamed = dir.run(move || Ok(own.rename_partition(id, &from, &to)?)).await;
        }
        match (next?, renamed) {
            (next, Ok(Some(path))) => {
                next.log().renamed(&path);
                Ok(next)
            }
            (_, Ok(None)) => Err(offline(to, id.1, "its directory is missing")),
            (_, Err(error)) => Err(offline(to, id.1, error)),
        }
    }

    async fn create_missing(&self, held: &mut Held, topics: &[Topic]) {
        let (node, mut loads, mut creations) = (self.node.id(), DirLoads::default(), Vec::new());
        for topic in topics {
            for (id, placed) in topic.meta.partitions_by_id() {
                let is_wanted =
                    placed.replicas.contains(&node) && !placed.offline.contains(&node) && !placed.awaits_history;
                if !is_wanted || held.replicas.contains_key(&id) {
                    continue;
                }
                if let Some(prepared) = held.prepared.remove(&id) {
                    held.replicas.insert(id, Ok(prepared));
                    continue;
                }
                let folder = folder_of(&topic.name, &topic.meta, id.1);
                let creation = self.create_replica(&topic.name, id, folder, self.choose_dir(&mut loads));
                creations.push(async move { (id, creation.await.map_err(|error| offline(&topic.name, id.1, error))) });
            }
        }
        self.hold_synced(held, in_parallel(creations).await).await;
    }

    /// Gives each replica whose role or leader epoch has changed a successor, and removes those that have moved away.
    async fn assign_roles(&self, held: &mut Held, metadata: &Metadata, topics: &[Topic]) {
        let (mut successions, mut removals) = (Vec::new(), Vec::new());
        for topic in topics {
            for (id, placed) in topic.meta.partitions_by_id() {
                if !placed.replicas.contains(&self.node.id()) {
                    removals.extend(held.take(id).map(|slot| self.remove_replica(&topic.name, id, Some(slot))));
                }
                let Some(Ok(current)) = held.replicas.get(&id) else { continue };
                let (epoch, is_same_epoch) = (placed.leader_epoch, current.leader_epoch == placed.leader_epoch);
                // After an unclean election it leads only once it has been to the bucket.
                let leads = placed.leader == Some(self.node.id())
                    && (!placed.is_unclean || (is_same_epoch && current.is_leader()));
                if !is_same_epoch || current.is_leader() != leads {
                    let takes_over = leads && metadata.is_cluster() && epoch > 0 && topic.config.remote_storage;
                    let writer = leads.then(|| Epoch {
                        generation: metadata.generation,
                        leader: epoch,
                        start: metadata.start_number(),
                    });
                    let next = succeed(current.clone(), &topic.name, epoch, writer, takes_over, topic.meta.undeletes);
                    successions.push(async move { (id, next.await) });
                }
            }
        }
        held.replicas.extend(in_parallel(successions).await);
        in_parallel(removals).await;
    }

    /// `topic` with this node's replicas, each of which is told what has changed for it since `earlier`.
    fn with_replicas(
        &self,
        held: &mut Held,
        metadata: &Metadata,
        earlier: Option<&Arc<Topic>>,
        mut topic: Topic,
    ) -> Topic {
        let (name, meta, own) = (topic.name.clone(), topic.meta.clone(), self.node.id());
        let earlier = earlier.filter(|earlier| {
            (&earlier.name, &earlier.overrides, &earlier.config) == (&name, &topic.overrides, &topic.config)
                && (earlier.meta.undeletes, earlier.partitions.len()) == (meta.undeletes, meta.partitions.len())
        });
        // What is uploaded, compacted or exported under new settings must be restored with them.
        topic.version = earlier.map_or(topic.version, |earlier| earlier.version);
        let (min_isr, syncs) = (metadata.min_isr(&meta), topic.config.flush_policy != FlushPolicy::Never);
        for (id @ (_, index), placed) in meta.partitions_by_id() {
            let not_leader = || {
                ApiError::not_leader(match placed.leader {
                    Some(leader) if leader == own => {
                        format!("{name}-{index} waits for the bucket after an unclean election")
                    }
                    Some(leader) => format!("node {leader} leads {name}-{index}"),
                    None => format!("{name}-{index} has no leader; see tierlog cluster status"),
                })
            };
            let slot = placed.replicas.contains(&own).then(|| held.get(&name, id, placed));
            if let Some(Ok(replica)) = &slot {
                replica.log().undelete(meta.undeletes);
                let start_offset = replica.log().start_offset();
                replica.lead(|leadership| leadership.note_start(start_offset));
                replica.lead(|leadership| leadership.update(placed, min_isr, syncs));
                replica.wake_commits();
                if earlier.and_then(|earlier| earlier.meta.partition(index)) != Some(placed) {
                    replica.note_change();
                }
            }
            topic.partitions.push(match slot {
                Some(Ok(replica)) if replica.is_leader() => Ok(replica),
                Some(Ok(follower)) => {
                    topic.followers.push(follower);
                    Err(not_leader())
                }
                Some(Err(error)) => {
                    topic.broken.push((index, error.clone()));
                    Err(if placed.leader.is_some_and(|leader| leader != own) { not_leader() } else { error })
                }
                None => Err(not_leader()),
            });
        }
        topic
    }
}

impl Held {
    fn take(&mut self, id: TopicIdPartition) -> Option<Slot> {
        self.missed.remove(&id);
        self.replicas.remove(&id)
    }

    /// A replica that this node is to have.
    fn get(&mut self, topic: &str, id: TopicIdPartition, placed: &PartitionMeta) -> Slot {
        let reason = match self.replicas.get(&id) {
            Some(slot) => return slot.clone(),
            None if placed.awaits_history => "it awaits its history",
            None => "its directory is in none of the data directories; pass the missing --data-dir",
        };
        Err(match !placed.awaits_history && self.missed.insert(id) {
            true => offline(topic, id.1, reason),
            false => ApiError::new(ResponseError::KafkaStorageError, format!("{topic}-{} is offline: {reason}", id.1)),
        })
    }
}

/// Closes `current`. Its successor leads as `writer` if there is one, and else follows.
async fn succeed(
    current: Arc<Replica>,
    topic: &str,
    leader_epoch: i32,
    writer: Option<Epoch>,
    takes_over: bool,
    undeletes: u32,
) -> Slot {
    let log = current.log().clone();
    let log =
        current.data_dir().run(move || log.succeed(writer, takes_over).inspect(|log| log.undelete(undeletes))).await;
    current.wake_all();
    let next = current.successor(topic, leader_epoch, log.map_err(|error| offline(topic, current.index, error))?);
    Ok(Arc::new(if writer.is_some() { next.leading() } else { next }))
}

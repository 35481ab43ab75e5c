//! Finding this node's replicas on disk at a start, and creating their directories later.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use tierlog_cluster::{Metadata, TopicIdPartition, TopicMeta};
use tierlog_hot::{LogConfig, LogError};
use tierlog_node::{ApiError, DataDir};
use tierlog_tier::point::PartitionPoint;
use tierlog_tier::{Folder, History, Rebuild, TierError, TieredLog, blocking};
use tierlog_wire::ResponseError;
use uuid::Uuid;

use super::{ReplicaManager, Slot, in_parallel};
use crate::directories::{finish_moves, follow_renames};
use crate::replica::Replica;
use crate::topic::log_config;

/// For a partition that stays offline, the reason.
pub type Opened = BTreeMap<TopicIdPartition, Result<Arc<Replica>, ApiError>>;

/// The data directories that hold a directory for each topic name and partition number.
type Found = BTreeMap<(String, i32), Vec<Arc<DataDir>>>;

/// How many replicas each data directory holds, once that has been needed.
#[derive(Default)]
pub(super) struct DirLoads(Option<Vec<usize>>);

pub fn offline(topic: &str, index: i32, reason: impl std::fmt::Display) -> ApiError {
    tracing::error!(topic, partition = index, reason = reason.to_string(), "a partition is offline");
    ApiError::new(ResponseError::KafkaStorageError, format!("{topic}-{index} is offline: {reason}"))
}

impl ReplicaManager {
    /// Recovers the replicas that have a directory, none of which leads yet. `before` is the metadata that the disk had.
    pub async fn open_replicas(self: &Arc<Self>, before: Arc<Metadata>) -> Result<Opened, LogError> {
        let (this, metadata) = (self.clone(), self.metadata());
        let current = self.held.lock().await.opened_under.insert(metadata.clone()).clone();
        let found = blocking(move || {
            this.node.data_dirs.iter().try_for_each(|dir| dir.adopt(&current.cluster_id))?;
            this.node.data_dirs.iter().for_each(|dir| dir.start_wal(this.node.config().wal_bytes));
            this.find_partition_dirs(&before, &current)
        });
        let (mut recoveries, mut configs) = (Vec::new(), HashMap::new());
        for ((name, index), dirs) in found.await? {
            let topic = &metadata.topics[&name];
            if topic.partition(index).is_some_and(|partition| !partition.awaits_history) {
                let config =
                    *configs.entry(topic.id).or_insert_with(|| log_config(&self.topic_config(&name, &topic.config)));
                let (this, id, folder) = (self.clone(), (topic.id, index), folder_of(&name, topic, index));
                recoveries.push(blocking(move || {
                    this.recover_replica(&name, id, folder, &config, dirs).map(|opened| (id, opened))
                }));
            }
        }
        Ok(in_parallel(recoveries).await.into_iter().flatten().collect())
    }

    /// Also finishes interrupted creations and deletions. Directories that are nobody's are left alone.
    fn find_partition_dirs(&self, before: &Metadata, metadata: &Metadata) -> Result<Found, LogError> {
        finish_moves(&self.node)?;
        let mut found = Found::new();
        // The others may have purged and forgotten a topic while this node was down.
        let mut gone = HashSet::<_>::from_iter(metadata.deleted.keys().chain(before.deleted.keys()).copied());
        gone.extend(before.topics.values().map(|topic| topic.id));
        metadata.topics.values().for_each(|topic| _ = gone.remove(&topic.id));
        for dir in &self.node.data_dirs {
            for (topic, index) in if gone.is_empty() { Vec::new() } else { dir.list_partitions()? } {
                let path = dir.partition_path(&topic, index);
                if dir.topic_id_of(&path).is_some_and(|id| gone.contains(&id)) {
                    dir.remove_partition(&path);
                }
            }
            follow_renames(dir, metadata)?;
            // Also for what a killed process has created or renamed.
            dir.sync().or_else(|error| dir.failure().map(drop).ok_or(error))?;
            for (topic, index) in dir.list_partitions()? {
                let path = dir.partition_path(&topic, index);
                let live = metadata.topics.get(&topic).filter(|meta| dir.belongs_to(&path, meta.id));
                match live.and_then(|meta| meta.partition(index)) {
                    Some(partition) if partition.replicas.contains(&self.node.id()) => {
                        found.entry((topic, index)).or_default().push(dir.clone());
                    }
                    Some(_) => dir.remove_partition(&path),
                    None if dir.is_vacant(&path) => dir.remove_partition(&path),
                    None => {
                        tracing::warn!(directory = ?path, "ignoring a directory that belongs to no topic of this service")
                    }
                }
            }
        }
        Ok(found)
    }

    /// `None` for a directory whose creation was interrupted.
    fn recover_replica(
        &self,
        topic: &str,
        id: TopicIdPartition,
        folder: Folder,
        config: &LogConfig,
        mut dirs: Vec<Arc<DataDir>>,
    ) -> Option<Slot> {
        // An empty copy stays behind if its disk fails while it is removed.
        while let Some(at) =
            dirs.iter().position(|dir| dirs.len() > 1 && dir.is_vacant(&dir.partition_path(topic, id.1)))
        {
            let dir = dirs.remove(at);
            dir.remove_partition(&dir.partition_path(topic, id.1));
        }
        let [dir] = &dirs[..] else {
            return Some(Err(offline(
                topic,
                id.1,
                "its directory is in several data directories; remove the stale copy",
            )));
        };
        let path = dir.partition_path(topic, id.1);
        match TieredLog::open(self.node.tier.clone(), &path, folder, None, config) {
            Ok(log) => Some(Ok(Replica::new(self.shared.clone(), topic, id, -1, log, dir.clone()).into())),
            Err(_) if self.node.is_cluster() && dir.is_vacant(&path) => {
                dir.remove_partition(&path);
                None
            }
            Err(error) => Some(Err(offline(topic, id.1, error))),
        }
    }

    /// The sound directory with the fewest replicas, which is counted as having one more.
    pub(super) fn choose_dir(&self, loads: &mut DirLoads) -> Arc<DataDir> {
        let dirs = &self.node.data_dirs;
        let count = |dir: &Arc<DataDir>| {
            self.snapshot()
                .all()
                .flat_map(|topic| topic.replicas())
                .filter(|it| Arc::ptr_eq(&it.data_dir(), dir))
                .count()
        };
        let loads =
            loads.0.get_or_insert_with(|| if dirs.len() > 1 { dirs.iter().map(count).collect() } else { vec![0] });
        let best = (0..dirs.len())
            .min_by_key(|&at| {
                (dirs[at].failure().is_some(), dirs[at].health.is_stalled(), dirs[at].is_full(), loads[at])
            })
            .unwrap_or(0);
        loads[best] += 1;
        dirs[best].clone()
    }

    /// Creates an empty replica. The caller [syncs](Self::sync_names) its name.
    pub(super) async fn create_replica(
        &self,
        topic: &str,
        id: TopicIdPartition,
        folder: Folder,
        dir: Arc<DataDir>,
    ) -> Result<Arc<Replica>, TierError> {
        let (shared, topic) = (self.shared.clone(), topic.to_owned());
        dir.clone()
            .run(move || {
                let path = dir.partition_path(&topic, id.1);
                dir.create_partition(&path, id.0)?;
                let log = TieredLog::create(shared.node.tier.clone(), &path, folder, None)?;
                Ok(Replica::new(shared, &topic, id, -1, log, dir).into())
            })
            .await
    }

    /// Makes the names of these replicas' directories durable, since the write-ahead log knows them by those. Returns
    /// how that went for any one of them.
    pub(super) async fn sync_names(
        &self,
        replicas: &[&Arc<Replica>],
    ) -> impl Fn(&Replica) -> Result<(), TierError> + use<> {
        let mut failures = Vec::new();
        for dir in &self.node.data_dirs {
            if replicas.iter().any(|replica| Arc::ptr_eq(&replica.data_dir(), dir)) {
                let synced = dir.clone();
                failures.extend(dir.run(move || Ok(synced.sync()?)).await.err().map(|error| (dir.clone(), error)));
            }
        }
        move |replica| {
            let failure = failures.iter().find(|(dir, _)| Arc::ptr_eq(dir, &replica.data_dir()));
            failure.map_or(Ok(()), |(_, error)| Err(error.clone()))
        }
    }

    /// Creates these partitions of each topic, which is given with the name in its objects' keys, and says how that went.
    ///
    /// A single node does so before the command that needs them. So it can refuse a change that its disk does not allow,
    /// and a partition without a directory always means lost data.
    pub async fn prepare_replicas(&self, topics: &[(&str, &str, Uuid, Range<usize>)]) -> Vec<Result<(), ApiError>> {
        if self.node.is_cluster() || topics.is_empty() {
            return vec![Ok(()); topics.len()];
        }
        // A command that the metadata's disk has left in doubt may yet take effect, and then needs its directories.
        let dir = &self.node.data_dirs[0];
        if let Some(reason) = dir.failure().or(dir.health.is_stalled().then_some("the metadata's disk is stalled")) {
            return vec![Err(ApiError::new(ResponseError::KafkaStorageError, reason)); topics.len()];
        }
        let (mut creations, mut loads) = (Vec::new(), DirLoads::default());
        for (name, stored_name, id, indexes) in topics {
            for index in indexes.clone().map(|index| index as i32) {
                let folder = Folder::new(stored_name, id.as_u128(), index);
                creations.push(self.create_replica(name, (*id, index), folder, self.choose_dir(&mut loads)));
            }
        }
        let created = in_parallel(creations).await;
        let synced = self.sync_names(&Vec::from_iter(created.iter().flatten())).await;
        let mut created = created.into_iter();
        let (mut prepared, mut outcomes) = (BTreeMap::new(), Vec::new());
        for (.., indexes) in topics {
            let own = Vec::from_iter(created.by_ref().take(indexes.len()));
            let outcome = own.iter().try_for_each(|it| it.clone().and_then(|replica| synced(&replica)));
            for replica in own.into_iter().flatten() {
                match outcome {
                    Ok(()) => drop(prepared.insert(replica.id, replica)),
                    Err(_) => discard(replica).await,
                }
            }
            outcomes.push(outcome.map_err(|error| ApiError::new(ResponseError::KafkaStorageError, error)));
        }
        // If the command then fails it may be on disk all the same, so the directories stay.
        self.held.lock().await.prepared = prepared;
        outcomes
    }

    /// Begins a partition anew in `dir` where `history` ends, in place of whatever an earlier attempt has left.
    pub async fn begin_rebuild(
        &self,
        topic: &str,
        id: TopicIdPartition,
        (history, point): (History, Option<PartitionPoint>),
        dir: Arc<DataDir>,
    ) -> Result<Rebuild, TierError> {
        let (node, topic) = (self.node.clone(), topic.to_owned());
        let begin = move || {
            for dir in &node.data_dirs {
                let path = dir.partition_path(&topic, id.1);
                if dir.belongs_to(&path, id.0) {
                    dir.remove_partition(&path);
                    dir.sync()?;
                }
            }
            let path = dir.partition_path(&topic, id.1);
            dir.create_partition(&path, id.0)?;
            Rebuild::begin(node.tier.clone(), &path, history, point.as_ref())
        };
        blocking(begin).await?.add_staged().await
    }

    /// The leader that it has become.
    pub async fn finish_rebuild(
        &self,
        topic: &str,
        (id, leader_epoch): (TopicIdPartition, i32),
        rebuild: Rebuild,
        dir: Arc<DataDir>,
    ) -> Result<Arc<Replica>, TierError> {
        let (shared, topic) = (self.shared.clone(), topic.to_owned());
        blocking(move || {
            let log = rebuild.finish()?;
            dir.sync()?;
            let replica = Replica::new(shared, &topic, id, leader_epoch, log, dir).leading();
            replica.waive_comparison();
            Ok(replica.into())
        })
        .await
    }
}

/// The partition's place in the bucket, which stays whatever the topic is called.
pub(super) fn folder_of(name: &str, topic: &TopicMeta, index: i32) -> Folder {
    Folder::new(topic.stored_name(name), topic.id.as_u128(), index)
}

/// Closes the replica, and removes its directory.
pub(super) async fn discard(replica: Arc<Replica>) {
    replica.fail(TierError::Closed);
    let removal = replica
        .data_dir()
        .run(move || {
            replica.log().close();
            replica.data_dir().remove_partition(&replica.path());
            Ok(())
        })
        .await;
    // The next start removes what an offline directory has kept.
    removal.ok();
}

//! Moves live partitions between data directories, one at a time and in the background.
//!
//! The partition is mirrored into the target while it goes on serving. With its appends held, the copy is then completed,
//! and takes the place of the original as `directories` describes.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use tierlog_hot::{AtPath, LogError};
use tierlog_node::{ApiError, DataDir, NodeContext, Pool, random_id};
use tierlog_tier::{LogCopy, TierError, blocking};
use tierlog_wire::ResponseError;
use uuid::Uuid;

use crate::directories::{INCOMING, MoveId, OUTGOING, install_copy, remove_copy};
use crate::manager::ReplicaManager;
use crate::replica::Replica;

/// A move switches over once a step of this size has caught up.
const STEP_BYTES: u64 = 8 << 20;

/// At most one move for each partition.
pub struct Relocations {
    node: Arc<NodeContext>,
    replicas: Arc<ReplicaManager>,
    queue: Mutex<Queue>,
}

#[derive(Default)]
struct Queue {
    moves: BTreeMap<(Uuid, i32), Move>,
    has_worker: bool,
}

/// A move that is under way or waits for its turn.
#[derive(Clone)]
pub struct Move {
    id: MoveId,
    pub topic: String,
    pub partition: Arc<Replica>,
    pub target: Arc<DataDir>,
    pub copied_bytes: u64,
    pub copied_offset: i64,
}

impl Relocations {
    pub fn new(replicas: Arc<ReplicaManager>) -> Arc<Self> {
        Arc::new(Self { node: replicas.node.clone(), replicas, queue: Mutex::default() })
    }

    /// Begins to move a partition to the data directory `target`, in place of any earlier move of it.
    pub fn move_partition(self: &Arc<Self>, topic: &str, index: i32, target: &Path) -> Result<(), ApiError> {
        self.node.check_writable()?;
        let target = self.node.data_dirs.iter().find(|dir| dir.path == target).ok_or_else(|| {
            ApiError::new(ResponseError::LogDirNotFound, format!("{target:?} is not one of the data directories"))
        })?;
        let topic = self.replicas.topic(topic)?;
        let partition = topic.replica(index)?;
        partition.log().check_usable()?;
        if !Arc::ptr_eq(&partition.data_dir(), target) {
            self.check_target(target, &topic.name, index)?;
        }
        let id = MoveId { topic: topic.id, index, unique: random_id() };
        let copied_offset = partition.segments_after(-1)[0].base_offset;
        let (topic, partition, target) = (topic.name.clone(), partition.clone(), target.clone());

        let mut queue = self.queue.lock();
        if queue.moves.get(&(id.topic, id.index)).is_some_and(|earlier| Arc::ptr_eq(&earlier.target, &target)) {
            return Ok(());
        }
        // A move to where the partition is now is queued too: the move that it replaces may be about to switch.
        queue.moves.insert((id.topic, id.index), Move { id, topic, partition, target, copied_bytes: 0, copied_offset });
        if !std::mem::replace(&mut queue.has_worker, true) {
            self.node.spawn(Pool::Background, self.clone().work_through_moves());
        }
        Ok(())
    }

    pub fn moves(&self) -> Vec<Move> {
        self.queue.lock().moves.values().filter(|it| !it.has_arrived()).cloned().collect()
    }

    fn check_target(&self, target: &DataDir, topic: &str, index: i32) -> Result<(), LogError> {
        let home = target.partition_path(topic, index);
        let refuse = |kind, reason: &str, path| Err(std::io::Error::new(kind, reason)).at(path);
        match target.failure() {
            Some(failure) => refuse(ErrorKind::Other, failure, &target.path),
            None if target.is_full() => refuse(ErrorKind::StorageFull, "it is down to its reserve", &target.path),
            None if self.node.tier.disk.list(&home).is_ok() => {
                refuse(ErrorKind::AlreadyExists, "it exists already; move it away", &home)
            }
            None => Ok(()),
        }
    }

    async fn work_through_moves(self: Arc<Self>) {
        while let Some(next) = self.next() {
            let (topic, partition, to) = (&next.topic, next.id.index, &next.target.path);
            match self.relocate(&next).await {
                Ok(true) => tracing::info!(topic, partition, ?to, "moved a partition"),
                Ok(false) | Err(TierError::Closed) => {}
                Err(error) => tracing::error!(topic, partition, ?to, %error, "gave up moving a partition"),
            }
            self.queue.lock().moves.retain(|_, other| other.id != next.id);
        }
    }

    /// Returns false if the move is not needed, or no longer wanted.
    async fn relocate(self: &Arc<Self>, this: &Move) -> Result<bool, TierError> {
        if this.has_arrived() {
            return Ok(false);
        }
        let source = this.partition.data_dir();
        let outcome = self.mirror_and_switch(this).await;
        let (incoming, outgoing) = (this.id.path(&this.target, INCOMING), this.id.path(&source, OUTGOING));
        let (relocations, has_arrived) = (self.clone(), this.has_arrived());
        blocking(move || match relocations.node.tier.disk.list(&outgoing) {
            _ if has_arrived => remove_copy(&relocations.node, &outgoing),
            Err(error) if error.kind() == ErrorKind::NotFound => remove_copy(&relocations.node, &incoming),
            // After a failure between the renames, the next start needs both copies.
            _ => {}
        })
        .await;
        outcome
    }

    async fn mirror_and_switch(self: &Arc<Self>, this: &Move) -> Result<bool, TierError> {
        let mut log_copy = LogCopy::new(this.partition.log().clone(), this.id.path(&this.target, INCOMING));
        let mut has_caught_up = false;
        while !has_caught_up {
            let (relocations, step) = (self.clone(), this.clone());
            (has_caught_up, log_copy) = blocking(move || {
                step.target.measure(relocations.node.config().disk_reserve_bytes);
                relocations.check_target(&step.target, &step.topic, step.id.index)?;
                log_copy.advance(STEP_BYTES).map(|has_caught_up| (has_caught_up, log_copy))
            })
            .await?;
            if !self.note_progress(this.id, &log_copy) {
                return Ok(false);
            }
        }
        let checkpoint = this.partition.checkpoint.lock.lock().await;
        let (relocations, step) = (self.clone(), this.clone());
        let home = this.target.partition_path(&this.topic, this.id.index);
        log_copy.switch(home, move || relocations.swap_copies(&step)).await?;
        drop(checkpoint);
        // Another directory's fetcher takes it over.
        self.replicas.publish_again(this.id.topic).await;
        Ok(true)
    }

    fn swap_copies(&self, Move { id, topic, partition, target, .. }: &Move) -> Result<(), TierError> {
        let source = partition.data_dir();
        let original = source.partition_path(topic, id.index);
        self.check_target(target, topic, id.index)?;
        target.sync()?;
        source.release_partition(&original)?;
        let retired = self.node.tier.disk.rename(&original, &id.path(&source, OUTGOING)).at(&original);
        if retired.is_err() && source.belongs_to(&original, id.topic) {
            return Ok(retired?);
        }
        let swapped = retired.and_then(|()| source.sync()).and_then(|()| install_copy(&self.node, *id, topic, target));
        swapped.map_err(|error| partition.log().fail(error.into()))?;
        partition.set_data_dir(target.clone());
        Ok(())
    }
}

impl Move {
    fn has_arrived(&self) -> bool {
        Arc::ptr_eq(&self.partition.data_dir(), &self.target)
    }
}

impl Relocations {
    /// With `None`, the worker ends.
    fn next(&self) -> Option<Move> {
        let mut queue = self.queue.lock();
        queue.has_worker = !queue.moves.is_empty();
        queue.moves.values().next().cloned()
    }

    /// Returns false if the move has been replaced.
    fn note_progress(&self, id: MoveId, log_copy: &LogCopy) -> bool {
        let mut queue = self.queue.lock();
        let Some(this) = queue.moves.get_mut(&(id.topic, id.index)).filter(|this| this.id == id) else { return false };
        (this.copied_bytes, this.copied_offset) = (log_copy.bytes(), log_copy.end_offset());
        true
    }
}

//! Renaming and replacing partitions' directories, such that a crash leaves one whole. Everything here blocks.
//!
//! A topic changes its name when it is deleted or undeleted. A directory also holds its topic's id, so a start finishes
//! what a crash has interrupted. Two topics can swap names. So all directories first go to the names that they would have
//! if deleted, which no other topic can want.
//!
//! A replacement is built as `<move>.incoming`. The original is renamed to `<move>.outgoing`, the replacement gets the
//! partition's name, and the original is removed. Each rename is synced before the next step. So the partition never has
//! its name in two directories, and when it has it in none, both copies of one move exist: the next start then installs
//! the replacement. A move that had not got so far is given up, and its copy removed.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tierlog_cluster::{Metadata, TopicIdPartition, deleted_name};
use tierlog_hot::disk::allow_missing;
use tierlog_hot::{AtPath, LogError};
use tierlog_node::{DataDir, NodeContext, random_id};
use tierlog_tier::TierError;
use uuid::Uuid;

/// The topics that may have had another name, with the ones that they have now.
pub(crate) fn renamed_topics(metadata: &Metadata) -> HashMap<Uuid, &str> {
    let renamed = metadata.topics.iter().filter(|(_, topic)| topic.created_as.is_some());
    renamed.map(|(name, topic)| (topic.id, name.as_str())).collect()
}

/// Where a directory waits between two names. It is a deleted topic's own.
pub(crate) fn interim_name(name: &str, id: Uuid) -> String {
    deleted_name(name.split('~').next().unwrap_or(name), id)
}

/// For a start, before any log is open.
pub(crate) fn follow_renames(dir: &DataDir, metadata: &Metadata) -> Result<(), LogError> {
    let (names, mut waiting) = (renamed_topics(metadata), Vec::new());
    for (name, index) in if names.is_empty() { Vec::new() } else { dir.list_partitions()? } {
        let Some(id) = dir.topic_id_of(&dir.partition_path(&name, index)) else { continue };
        if let Some(wanted) = names.get(&id).filter(|wanted| **wanted != name) {
            let interim = interim_name(&name, id);
            dir.rename_partition((id, index), &name, &interim)?;
            waiting.push(((id, index), interim, wanted));
        }
    }
    waiting.into_iter().try_for_each(|(place, interim, wanted)| dir.rename_partition(place, &interim, wanted).map(drop))
}

pub(crate) const INCOMING: &str = "incoming";

pub(crate) const OUTGOING: &str = "outgoing";

/// Names a move's two copies. A topic's name could make a file name too long.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct MoveId {
    pub topic: Uuid,
    pub index: i32,
    pub unique: Uuid,
}

impl MoveId {
    pub(crate) fn path(self, dir: &DataDir, role: &str) -> PathBuf {
        dir.path.join(format!("{}.{}.{}.{role}", self.topic.simple(), self.index, self.unique.simple()))
    }

    fn parse(name: &str) -> Option<(Self, &'static str)> {
        let [topic, index, unique, role] = name.split('.').collect::<Vec<_>>()[..] else { return None };
        let id = Self { topic: topic.parse().ok()?, index: index.parse().ok()?, unique: unique.parse().ok()? };
        Some((id, [INCOMING, OUTGOING].into_iter().find(|known| *known == role)?))
    }
}

/// A directory that is built beside a partition's, and then takes its place such that a crash leaves one of them.
#[derive(Clone)]
pub(crate) struct Replacement {
    id: MoveId,
    dir: Arc<DataDir>,
}

impl Replacement {
    pub fn new(dir: Arc<DataDir>, (topic, index): TopicIdPartition) -> Self {
        Self { id: MoveId { topic, index, unique: random_id() }, dir }
    }

    /// Returns the directory to fill.
    pub fn create(&self) -> Result<PathBuf, LogError> {
        let incoming = self.id.path(&self.dir, INCOMING);
        self.dir.create_partition(&incoming, self.id.topic).map(|()| incoming)
    }

    pub fn abandon(&self, node: &NodeContext) {
        remove_copy(node, &self.id.path(&self.dir, INCOMING));
    }

    pub fn install(&self, node: &NodeContext, topic: &str) -> Result<(), TierError> {
        let Self { id, dir } = self;
        let (outgoing, home) = (id.path(dir, OUTGOING), dir.partition_path(topic, id.index));
        dir.sync_partition(&id.path(dir, INCOMING))?;
        dir.release_partition(&home)?;
        node.tier.disk.rename(&home, &outgoing).at(&home)?;
        dir.sync()?;
        install_copy(node, *id, topic, dir)?;
        remove_copy(node, &outgoing);
        Ok(())
    }
}

pub(crate) fn install_copy(node: &NodeContext, id: MoveId, topic: &str, target: &DataDir) -> Result<(), LogError> {
    let home = target.partition_path(topic, id.index);
    node.tier.disk.rename(&id.path(target, INCOMING), &home).at(&home)?;
    target.sync()
}

pub(crate) fn remove_copy(node: &NodeContext, path: &Path) {
    if let Err(error) = allow_missing(node.tier.disk.remove_dir_all(path)).at(path) {
        tracing::warn!(%error, "cannot remove the spare copy of a partition");
    }
}

/// Completes or gives up the moves that a stop interrupted. Call it before partitions are looked for. Blocks.
pub(crate) fn finish_moves(node: &NodeContext) -> Result<(), LogError> {
    let mut copies = Vec::new();
    for dir in &node.data_dirs {
        let names = node.tier.disk.list(&dir.path).at(&dir.path)?;
        copies.extend(names.iter().filter_map(|name| MoveId::parse(name)).map(|(id, role)| (id, role, dir)));
    }
    if copies.is_empty() {
        return Ok(());
    }
    // A killed process may have left a rename that a power cut would still undo.
    let synced = node.data_dirs.iter().try_for_each(|dir| dir.sync());
    if let Err(error) = synced.and_then(|()| settle_copies(node, copies)) {
        tracing::error!(%error, "cannot complete the move of a partition");
    }
    Ok(())
}

fn settle_copies(node: &NodeContext, copies: Vec<(MoveId, &str, &Arc<DataDir>)>) -> Result<(), LogError> {
    let metadata = node.store.state();
    let name_of = |id: MoveId| metadata.topics.iter().find(|(_, meta)| meta.id == id.topic).map(|(name, _)| name);
    let is_in_place = |id: MoveId, topic| {
        node.data_dirs.iter().any(|dir| dir.belongs_to(&dir.partition_path(topic, id.index), id.topic))
    };
    for &(id, role, dir) in &copies {
        let was_switching = role == INCOMING && copies.iter().any(|other| (other.0, other.1) == (id, OUTGOING));
        if let Some(topic) = name_of(id).filter(|topic| was_switching && !is_in_place(id, topic)) {
            install_copy(node, id, topic, dir)?;
        }
    }
    for (id, role, dir) in copies {
        // While a data directory is missing, this copy may be the only one.
        if name_of(id).is_none_or(|topic| is_in_place(id, topic)) {
            remove_copy(node, &id.path(dir, role));
        }
    }
    Ok(())
}

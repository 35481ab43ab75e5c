use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tierlog_hot::format::Document;
use uuid::Uuid;

type Overrides = BTreeMap<String, String>;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Metadata {
    pub cluster_id: String,
    /// How many commands have been applied.
    pub version: u64,
    /// Raised when the service is rebuilt from its bucket.
    pub generation: u32,
    /// Each start since the last that reached the bucket, by number. They tell this disk's past from that of a
    /// copy which went its own way.
    starts: BTreeMap<u64, Start>,
    /// The bucket that this service has been published to.
    pub bucket_url: Option<String>,
    pub topics: BTreeMap<String, TopicMeta>,
    /// Topics whose objects may still be in the bucket.
    pub deleted: BTreeMap<Uuid, DeletedTopic>,
    pub cluster_config: Overrides,
    pub node_configs: BTreeMap<i32, Overrides>,
    /// The first producer id that has never been reserved.
    pub next_producer_id: i64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct Start {
    id: Uuid,
    /// The version that this start created.
    version: u64,
}

impl Document for Metadata {
    const KIND: &'static str = "metadata";
    const VERSION: u32 = 1;
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopicMeta {
    pub id: Uuid,
    pub partitions: Vec<PartitionMeta>,
    pub config: Overrides,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartitionMeta {
    pub leader_epoch: i32,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeletedTopic {
    pub name: String,
    pub at_ms: i64,
}

/// A change. It carries every id and time that it needs, and one that no longer fits the state does nothing.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Command {
    /// The process has started, and leads every partition under a new epoch.
    Start {
        id: Uuid,
    },
    /// This start's metadata is in the bucket.
    Published {
        bucket_url: String,
    },
    CreateTopic {
        name: String,
        id: Uuid,
        partitions: usize,
        config: Overrides,
    },
    GrowTopic {
        name: String,
        partitions: usize,
    },
    ConfigureTopic {
        name: String,
        config: Overrides,
    },
    DeleteTopic {
        name: String,
        at_ms: i64,
    },
    /// Nothing of a deleted topic remains in the bucket.
    ForgetTopic {
        id: Uuid,
    },
    /// Replaces one node's overrides, or with no node those of the cluster.
    ConfigureBroker {
        node: Option<i32>,
        config: Overrides,
    },
    ReserveProducerIds {
        count: i64,
    },
}

impl Document for Command {
    const KIND: &'static str = "metadata-command";
    const VERSION: u32 = 1;
}

impl Metadata {
    pub fn new(cluster_id: String) -> Self {
        Self { cluster_id, ..Self::default() }
    }

    /// How often the service has started.
    pub fn start_number(&self) -> u64 {
        self.starts.last_key_value().map_or(0, |(&number, _)| number)
    }

    /// Whether `earlier` is a state that this one passed through.
    pub fn descends_from(&self, earlier: &Self) -> bool {
        earlier.starts.last_key_value().is_some_and(|(&number, start)| {
            let next_start = self.starts.get(&number.saturating_add(1));
            let reached = next_start.map_or(self.version, |next| next.version - 1);
            self.starts.get(&number) == Some(start) && earlier.version <= reached
        })
    }

    pub fn apply(&mut self, command: Command) {
        self.version += 1;
        match command {
            Command::Start { id } => {
                self.starts.insert(self.start_number() + 1, Start { id, version: self.version });
                for partition in self.topics.values_mut().flat_map(|topic| &mut topic.partitions) {
                    partition.leader_epoch = partition.leader_epoch.saturating_add(1);
                }
            }
            Command::Published { bucket_url } => {
                self.starts = self.starts.split_off(&self.start_number());
                self.bucket_url = Some(bucket_url);
            }
            Command::CreateTopic { name, id, partitions, config } => {
                let partitions = vec![PartitionMeta::default(); partitions];
                self.topics.entry(name).or_insert(TopicMeta { id, partitions, config });
            }
            Command::GrowTopic { name, partitions } => {
                if let Some(topic) = self.topics.get_mut(&name).filter(|topic| topic.partitions.len() < partitions) {
                    topic.partitions.resize(partitions, PartitionMeta::default());
                }
            }
            Command::ConfigureTopic { name, config } => {
                self.topics.entry(name).and_modify(|topic| topic.config = config);
            }
            Command::DeleteTopic { name, at_ms } => {
                if let Some(topic) = self.topics.remove(&name) {
                    self.deleted.insert(topic.id, DeletedTopic { name, at_ms });
                }
            }
            Command::ForgetTopic { id } => drop(self.deleted.remove(&id)),
            Command::ConfigureBroker { node: None, config } => self.cluster_config = config,
            Command::ConfigureBroker { node: Some(node), config } => drop(self.node_configs.insert(node, config)),
            Command::ReserveProducerIds { count } => self.next_producer_id += count,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn restarted(mut metadata: Metadata) -> Metadata {
        metadata.apply(Command::Start { id: Uuid::new_v4() });
        metadata
    }

    #[test]
    fn an_old_copy_never_catches_up_by_restarting() {
        let mut copy = restarted(Metadata::new("c".into()));
        let mut changed = copy.clone();
        changed.apply(Command::ReserveProducerIds { count: 1 });
        let newer = [restarted(copy.clone()), changed];
        assert!(newer.iter().all(|in_bucket| restarted(restarted(in_bucket.clone())).descends_from(in_bucket)));
        for _ in 0..5 {
            copy = restarted(copy);
            assert!(!newer.iter().any(|in_bucket| copy.descends_from(in_bucket)));
        }
    }
}

//! Which of the partitions that this node leads differ from the last restore point.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tierlog_cluster::{NodeId, TopicIdPartition};
use tierlog_replication::{Changes, Coverage, Replica, ReplicaManager, Topic, Topics};
use tokio::time::Instant;

/// A partition that cannot take part voids the points for this long, which covers a change of leader.
const GRACE: Duration = Duration::from_secs(3);

pub(super) struct Pending {
    /// A restore would lose something of these.
    due: BTreeSet<TopicIdPartition>,
    /// These only have to be mentioned in the next point, whenever that comes.
    idle: BTreeSet<TopicIdPartition>,
    /// Since when each has been unable to take part, and why.
    troubles: BTreeMap<TopicIdPartition, (Instant, String)>,
    /// A restore would have all that this node had committed by then.
    current_at: Instant,
}

/// A partition that this node is to lead.
#[derive(Clone)]
pub(super) struct Led {
    pub id: TopicIdPartition,
    pub topic: Arc<Topic>,
}

impl Led {
    fn find(topics: &Topics, id: TopicIdPartition, node: NodeId) -> Option<Self> {
        let is_led = |topic: &&Arc<Topic>| {
            topic.meta.partition(id.1).is_some_and(|placed| placed.leader == Some(node) && !placed.awaits_history)
        };
        topics.get(id.0).filter(is_led).map(|topic| Self { id, topic: topic.clone() })
    }

    /// A point takes nothing of an untiered topic.
    pub fn extent(&self, replica: &Replica) -> Coverage {
        if self.topic.config.remote_storage { replica.committed_extent() } else { Coverage::default() }
    }

    /// `None` if the last point has it as it is.
    pub fn is_due(&self) -> Option<bool> {
        let Ok(replica) = self.topic.leading(self.id.1) else { return Some(false) };
        let (now, is_usable) = (self.extent(replica), replica.log().check_usable().is_ok());
        match replica.coverage() {
            None => {
                let has_new_start = now.start_offset > replica.log().manifest().served_offset();
                Some(is_usable && (now.end_offset > now.uploaded_offset || has_new_start))
            }
            Some(known) if known == now && replica.has_committed_inheritance() => None,
            Some(known) => Some(is_usable && now != Coverage { uploaded_offset: now.uploaded_offset, ..known }),
        }
    }
}

impl Pending {
    pub fn new() -> Self {
        let (due, idle, troubles) = Default::default();
        Self { due, idle, troubles, current_at: Instant::now() }
    }

    /// Takes in what has changed, and returns whether a point is due.
    pub fn refresh(&mut self, replicas: &ReplicaManager) -> bool {
        let (now, Changes { topics: changed, mut partitions }) = (Instant::now(), replicas.take_point_changes());
        let (topics, node) = (replicas.snapshot(), replicas.node.id());
        for topic in changed.into_iter().filter_map(|id| topics.get(id)) {
            partitions.extend(topic.meta.partitions_by_id().map(|(id, _)| id));
        }
        partitions.append(&mut self.due);
        for id in partitions {
            self.idle.remove(&id);
            match Led::find(&topics, id, node).and_then(|led| led.is_due()) {
                Some(true) => self.due.insert(id),
                Some(false) => self.idle.insert(id),
                None => self.troubles.remove(&id).is_some(),
            };
        }
        if self.due.is_empty() {
            self.current_at = now;
        }
        !self.due.is_empty()
    }

    /// Those of the topics that `is_wanted` picks.
    pub fn select(&mut self, replicas: &ReplicaManager, is_wanted: impl Fn(&Topic) -> bool) -> Vec<Led> {
        self.refresh(replicas);
        let (topics, node) = (replicas.snapshot(), replicas.node.id());
        self.idle.retain(|id| Led::find(&topics, *id, node).is_some_and(|led| led.is_due().is_some()));
        self.troubles.retain(|id, _| self.idle.contains(id) || self.due.contains(id));
        let all = self.due.iter().chain(&self.idle).filter_map(|id| Led::find(&topics, *id, node));
        all.filter(|led| is_wanted(&led.topic)).collect()
    }

    /// Returns whether it has lasted so long that points go on without the partition.
    pub fn note_trouble(&mut self, id: TopicIdPartition, reason: &str) -> bool {
        let trouble = self.troubles.entry(id).or_insert_with(|| (Instant::now(), String::new()));
        trouble.1 = reason.into();
        trouble.0.elapsed() >= GRACE
    }

    pub fn clear_trouble(&mut self, id: TopicIdPartition) {
        self.troubles.remove(&id);
    }

    pub fn trouble(&self, id: TopicIdPartition) -> Option<String> {
        self.troubles.get(&id).map(|(_, reason)| reason.clone())
    }

    /// A point has all that this node had committed `at` that time, unless a partition that is due took no part.
    pub fn note_point(&mut self, at: Instant, behind: &[TopicIdPartition]) {
        if !behind.iter().any(|id| self.due.contains(id)) {
            self.current_at = self.current_at.max(at);
        }
    }

    /// As of the last refresh.
    pub fn age(&self) -> Duration {
        if self.due.is_empty() { Duration::ZERO } else { self.current_at.elapsed() }
    }
}

//! `min.insync.replicas`, and its default.

use crate::metadata::Overrides;

pub const MIN_ISR: &str = "min.insync.replicas";

/// What a controller that was given no count records as its default. The rule is in the log, not only in the code,
/// because applying a command depends on it: commands from before the rule must replay as they ran, with a count of 1.
const BY_REPLICAS: &str = "by-replicas";

/// A topic's `min.insync.replicas`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MinIsr {
    Count(usize),
    /// 2 with three or more replicas, else 1: a second copy wherever one node can be spared without stopping writes.
    ByReplicas,
}

impl MinIsr {
    pub(crate) fn parse(value: Option<&str>) -> Self {
        match value {
            Some(BY_REPLICAS) => Self::ByReplicas,
            _ => Self::Count(value.and_then(|count| count.parse().ok()).unwrap_or(1)),
        }
    }

    /// Completes the start-up settings that a controller begins its term with.
    pub fn fill_default(mut defaults: Overrides) -> Overrides {
        defaults.entry(MIN_ISR.into()).or_insert_with(|| BY_REPLICAS.into());
        defaults
    }

    /// The value for a partition with that many replicas, before it is capped at their number.
    pub fn count(self, replicas: usize) -> usize {
        match self {
            Self::Count(count) => count,
            Self::ByReplicas if replicas >= 3 => 2,
            Self::ByReplicas => 1,
        }
    }
}

#[cfg(test)]
mod tests {
    use uuid::Uuid;

    use super::*;
    use crate::{Command, IsrChange, Metadata, NodeId, PartitionMeta, Profile};

    const PLACE: (Uuid, i32) = (Uuid::nil(), 0);

    struct Fixture(Metadata);

    impl Fixture {
        /// Four live nodes, and a partition whose replicas are in sync.
        fn new(defaults: Overrides, replicas: &[NodeId]) -> Self {
            let mut metadata = Metadata::new("c".into());
            metadata.apply(Command::BeginTerm { id: Uuid::nil(), defaults });
            for node in 1..=4 {
                let profile = Profile { disk: Uuid::from_u128(node as u128), ..Profile::default() };
                metadata.apply(Command::Register {
                    node,
                    profile,
                    stopped_after: None,
                    seen_version: None,
                    peer_key: None,
                });
                metadata.apply(Command::Admit { node, incarnation: Uuid::nil(), missing: vec![], damaged: vec![] });
            }
            let (name, id, config, lists) = ("t".into(), PLACE.0, [].into(), vec![replicas.to_vec()]);
            metadata.apply(Command::CreateTopic {
                name,
                id,
                partitions: 1,
                config,
                replicas: lists,
                wanted_replicas: 0,
            });
            let mut fixture = Self(metadata);
            fixture.set_isr(replicas);
            fixture
        }

        fn by_default(replicas: &[NodeId]) -> Self {
            Self::new(MinIsr::fill_default([].into()), replicas)
        }

        fn partition(&self) -> &PartitionMeta {
            &self.0.topics["t"].partitions[0]
        }

        /// Returns whether the partition then commits.
        fn set_isr(&mut self, isr: &[NodeId]) -> bool {
            let (version, joiners) = (self.partition().version, isr.iter().map(|&node| (node, Uuid::nil())).collect());
            self.0.apply(Command::AlterIsr(vec![IsrChange {
                place: PLACE,
                version,
                isr: isr.to_vec(),
                joiners,
                is_synced: false,
            }]));
            self.partition().can_commit(self.0.min_isr(&self.0.topics["t"]))
        }

        fn move_to(&mut self, replicas: &[NodeId]) {
            self.0.apply(Command::Reassign(vec![(PLACE, Some(replicas.to_vec()))]));
        }
    }

    #[test]
    fn one_copy_commits_only_with_fewer_than_three_replicas() {
        let commits_alone =
            [&[1][..], &[1, 2], &[1, 2, 3], &[1, 2, 3, 4]].map(|it| Fixture::by_default(it).set_isr(&[1]));
        assert_eq!(commits_alone, [true, true, false, false]);
        assert!(Fixture::by_default(&[1, 2, 3, 4]).set_isr(&[1, 2]));
        assert!(Fixture::new(MinIsr::fill_default([(MIN_ISR.into(), "1".into())].into()), &[1, 2, 3]).set_isr(&[1]));
    }

    #[test]
    fn commands_from_before_the_rule_replay_as_they_ran() {
        let mut fixture = Fixture::new([].into(), &[1, 2, 3]);
        assert!(fixture.set_isr(&[1]) && fixture.partition().eligible.is_empty());
        fixture.0.apply(Command::BeginTerm { id: Uuid::max(), defaults: MinIsr::fill_default([].into()) });
        assert!(!fixture.set_isr(&[1]) && fixture.partition().eligible.is_empty());
    }

    #[test]
    fn replicas_that_are_being_added_hold_no_write_back() {
        let mut fixture = Fixture::by_default(&[1]);
        fixture.move_to(&[1, 2, 3]);
        assert!(fixture.set_isr(&[1]) && fixture.set_isr(&[1, 2, 3]) && fixture.partition().moving.is_none());
        assert!(!fixture.set_isr(&[1]));
    }

    #[test]
    fn going_from_three_replicas_to_two_leaves_no_record_with_one_copy() {
        let mut fixture = Fixture::by_default(&[1, 2, 3]);
        fixture.set_isr(&[1, 3]);
        fixture.move_to(&[1, 2]);
        assert_eq!(fixture.partition().isr, [1, 3]);
        fixture.set_isr(&[1, 2, 3]);
        assert!(fixture.partition().replicas == [1, 2] && fixture.set_isr(&[1]));
    }
}

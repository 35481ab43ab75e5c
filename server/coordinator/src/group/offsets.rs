use std::collections::BTreeMap;

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct OffsetKey {
    pub group: String,
    pub topic: String,
    pub partition: i32,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Committed {
    pub offset: i64,
    pub leader_epoch: i32,
    pub metadata: String,
    pub at_ms: i64,
}

/// The offsets of the groups that share one partition of the offsets topic.
#[derive(Debug, Default)]
pub struct Offsets(BTreeMap<OffsetKey, Committed>);

impl Offsets {
    /// `None` removes the offset.
    pub fn apply(&mut self, key: OffsetKey, committed: Option<Committed>) {
        match committed {
            Some(committed) => self.0.insert(key, committed),
            None => self.0.remove(&key),
        };
    }

    pub fn get(&self, key: &OffsetKey) -> Option<&Committed> {
        self.0.get(key)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&OffsetKey, &Committed)> {
        self.0.iter()
    }

    /// Ordered by topic and partition.
    pub fn of_group<'a>(&'a self, group: &'a str) -> impl Iterator<Item = (&'a OffsetKey, &'a Committed)> {
        let first = OffsetKey { group: group.into(), topic: String::new(), partition: i32::MIN };
        self.0.range(first..).take_while(move |(key, _)| key.group == group)
    }
}

/// The partition of the offsets topic that Kafka would choose: by Java's hash of the name.
pub fn partition_of_group(group: &str, partitions: usize) -> usize {
    let hash = group.encode_utf16().fold(0i32, |hash, unit| hash.wrapping_mul(31).wrapping_add(unit.into()));
    hash.checked_abs().unwrap_or(0) as usize % partitions
}

use tierlog_settings::{Overrides, TopicConfig};

pub const OFFSETS_TOPIC: &str = "__consumer_offsets";
pub const TRANSACTIONS_TOPIC: &str = "__transaction_state";
/// The partitions of each internal topic.
pub const SHARDS: usize = 4;

pub fn is_internal(topic: &str) -> bool {
    [OFFSETS_TOPIC, TRANSACTIONS_TOPIC].contains(&topic)
}

pub(crate) fn topic_shape() -> (usize, Overrides) {
    let settings = [("cleanup.policy", "compact"), ("segment.bytes", "16777216"), ("flush.policy", "auto")];
    (SHARDS, settings.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
}

pub(crate) fn kept_on_disk(config: TopicConfig) -> TopicConfig {
    TopicConfig { local_retention_ms: None, local_retention_bytes: None, export_enable: false, ..config }
}

impl crate::Broker {
    pub(crate) fn tend_state_topic(self: &std::sync::Arc<Self>, _topic: &std::sync::Arc<crate::Topic>) {}
}

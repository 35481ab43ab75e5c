//! What a topic's settings would refuse, found out here so that the line at fault can be named.

use anyhow::{Result, ensure};

use super::record::Record;
use crate::cluster::Settings;
use crate::time;

#[derive(Debug, Clone)]
pub struct Limits {
    pub max_batch_bytes: usize,
    /// The setting that `max_batch_bytes` comes from.
    batch_setting: &'static str,
    needs_keys: bool,
    max_age_ms: i64,
    max_lead_ms: i64,
}

impl Limits {
    pub fn of(settings: &Settings) -> Self {
        let number = |name| settings.value(name).and_then(|value| value.parse().ok()).unwrap_or(i64::MAX);
        let batch_setting = std::cmp::min_by_key("max.message.bytes", "segment.bytes", |name| number(name));
        let keeps_timestamps = settings.value("message.timestamp.type") != Some("LogAppendTime");
        let timestamp_limit = |name| if keeps_timestamps { number(name) } else { i64::MAX };
        Self {
            max_batch_bytes: number(batch_setting).try_into().unwrap_or(usize::MAX),
            batch_setting,
            needs_keys: settings.value("cleanup.policy").is_some_and(|policy| policy.contains("compact")),
            max_age_ms: timestamp_limit("message.timestamp.before.max.ms"),
            max_lead_ms: timestamp_limit("message.timestamp.after.max.ms"),
        }
    }

    /// Like `check_size`, its error completes a sentence that begins "line N".
    pub fn check(&self, record: &Record, now: i64) -> Result<()> {
        ensure!(
            record.key.is_some() || !self.needs_keys,
            "has no key, which a compacted topic needs; give --key-field or --key-separator"
        );
        let timestamp = record.timestamp.unwrap_or(now);
        for (distance, limit, side) in
            [(now - timestamp, self.max_age_ms, "before"), (timestamp - now, self.max_lead_ms, "after")]
        {
            ensure!(
                distance <= limit,
                "is dated {}, further from now than the topic's message.timestamp.{side}.max.ms allows; \
                 correct the line or raise that with `tierlog topic alter`",
                time::format(timestamp)
            );
        }
        Ok(())
    }

    pub fn check_size(&self, batch_bytes: usize) -> Result<()> {
        let Self { max_batch_bytes, batch_setting, .. } = self;
        ensure!(
            batch_bytes <= *max_batch_bytes,
            "takes {batch_bytes} bytes, and the topic's {batch_setting} is {max_batch_bytes}; \
             raise that with `tierlog topic alter`, or try --compression zstd"
        );
        Ok(())
    }
}

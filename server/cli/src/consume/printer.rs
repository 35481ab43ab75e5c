//! Writes records to standard output.

use std::ops::{ControlFlow, Range};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use indicatif::ProgressBar;
use serde::ser::{Serialize, SerializeMap, Serializer};
use tierlog_hot::batch::Record;
use tokio::sync::mpsc::Receiver;

use super::decode::Fetched;
use crate::output;

const WRITE_BYTES: usize = 256 << 10;

pub struct Printer {
    pub topic: String,
    pub as_json: bool,
    pub is_terminal: bool,
    pub timestamps: Range<i64>,
    pub remaining: u64,
    pub progress: ProgressBar,
}

impl Printer {
    /// Blocks until the fetches end or the limit is reached.
    pub fn run(mut self, mut fetches: Receiver<Fetched>) -> Result<()> {
        let (mut scratch, mut out, timestamps) = (Vec::new(), Vec::new(), self.timestamps.clone());
        while self.remaining > 0
            && let Some(fetched) = fetches.blocking_recv()
        {
            let (partition, covered) = (fetched.partition, fetched.backlog_covered);
            let mut written = Ok(());
            let decoded = fetched.records(&timestamps, &mut scratch, |record| {
                self.format(partition, record, &mut out);
                self.remaining -= 1;
                if out.len() >= WRITE_BYTES {
                    written = self.write(&mut out);
                }
                if self.remaining == 0 || written.is_err() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            });
            let decoded =
                decoded.map_err(|damage| anyhow::anyhow!("{damage}; skip past it with --partition and --from"));
            written.and_then(|()| self.write(&mut out)).and(decoded)?;
            self.progress.inc(covered);
            if Some(self.progress.position()) >= self.progress.length() {
                self.progress.finish_and_clear();
            }
        }
        Ok(())
    }

    fn write(&self, out: &mut Vec<u8>) -> Result<()> {
        let shares_the_screen = self.is_terminal && !out.is_empty();
        let result = if shares_the_screen { self.progress.suspend(|| output::write(out)) } else { output::write(out) };
        out.clear();
        result
    }

    fn format(&self, partition: i32, record: Record, out: &mut Vec<u8>) {
        const INFALLIBLE: &str = "strings and numbers can always be written to memory";
        let (json, value) = (Json { topic: &self.topic, partition, record }, record.value.unwrap_or_default());
        match (self.as_json, self.is_terminal) {
            (false, false) => out.extend_from_slice(value),
            (false, true) => out.extend(output::escape(value).into_bytes()),
            (true, false) => serde_json::to_writer(&mut *out, &json).expect(INFALLIBLE),
            (true, true) => {
                out.extend(output::escape_json(&serde_json::to_string(&json).expect(INFALLIBLE)).into_bytes())
            }
        }
        out.push(b'\n');
    }
}

struct Json<'a> {
    topic: &'a str,
    partition: i32,
    record: Record<'a>,
}

impl Serialize for Json<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Record { offset, timestamp, key, value, headers } = self.record;
        let mut fields = serializer.serialize_map(None)?;
        fields.serialize_entry("topic", self.topic)?;
        fields.serialize_entry("partition", &self.partition)?;
        fields.serialize_entry("offset", &offset)?;
        fields.serialize_entry("timestamp", &timestamp)?;
        Pair(key, value).add_to(&mut fields)?;
        fields.serialize_entry("headers", &headers.map(|(key, value)| Pair(Some(key), value)).collect::<Vec<_>>())?;
        fields.end()
    }
}

/// A key and a value. One that is not UTF-8 goes under another name, so that it is never taken for text.
struct Pair<'a>(Option<&'a [u8]>, Option<&'a [u8]>);

impl Pair<'_> {
    fn add_to<M: SerializeMap>(&self, fields: &mut M) -> Result<(), M::Error> {
        for (name, binary_name, bytes) in [("key", "key_base64", self.0), ("value", "value_base64", self.1)] {
            match bytes.map(str::from_utf8).transpose() {
                Ok(text) => fields.serialize_entry(name, &text)?,
                Err(_) => fields.serialize_entry(binary_name, &BASE64_STANDARD.encode(bytes.unwrap_or_default()))?,
            }
        }
        Ok(())
    }
}

impl Serialize for Pair<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_map(None)?;
        self.add_to(&mut fields)?;
        fields.end()
    }
}

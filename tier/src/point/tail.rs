//! A tail: the latest batches of many partitions in one object.
//!
//! It is one zstd frame of runs. A run is a topic's id, a partition's number, a length and that many bytes of batches.

use std::sync::Arc;
use std::time::Duration;

use backon::Retryable;
use bytes::{Buf, BufMut, Bytes};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use serde::{Deserialize, Serialize};
use tierlog_hot::format::{self, Document};
use tokio::task::JoinHandle;
use uuid::Uuid;

use super::PartitionId;
use crate::bucket::{Bucket, decode_document};
use crate::journal::Epoch;
use crate::segment::{compress_frame, decompress_frame};
use crate::{Tier, TierError, blocking, joined};

pub const TAILS_PREFIX: &str = "tails";
/// A tail is full at this size, before compression.
const FULL_BYTES: usize = 8 << 20;
/// A full one, and the largest batch that Kafka's protocol allows.
const MAX_BYTES: u64 = 2 * FULL_BYTES as u64 + i32::MAX as u64;
const PARALLEL_TAILS: usize = 2;
/// One request that fails for good voids the whole point.
const RETRY_PAUSES_MS: [u64; 3] = [20, 100, 300];

#[derive(Debug, Serialize, Deserialize)]
struct Stored(Vec<u8>);

impl Document for Stored {
    const KIND: &'static str = TailObject::KIND;
    const VERSION: u32 = 1;

    fn to_binary(&self) -> Option<Vec<u8>> {
        Some(self.0.clone())
    }

    fn from_binary(body: &[u8]) -> Option<Self> {
        Some(Self(body.to_vec()))
    }
}

#[derive(Debug)]
pub struct TailObject {
    pub runs: Vec<(PartitionId, Bytes)>,
}

impl TailObject {
    pub const KIND: &str = "tail";

    pub fn key(name: &str) -> String {
        format!("{TAILS_PREFIX}/{name}.tail")
    }

    /// The name and the epoch of the point's writer, if `key` is a tail's.
    pub fn parse(key: &str) -> Option<(&str, Epoch)> {
        let name = key.strip_prefix(TAILS_PREFIX)?.strip_prefix('/')?.strip_suffix(".tail")?;
        Some((name, epoch_of(name)?))
    }

    pub async fn load(bucket: &Bucket, name: &str) -> Result<Self, TierError> {
        crate::reread(|| async {
            let key = Self::key(name);
            let bytes = bucket.get(&key, MAX_BYTES).await?;
            blocking(move || Self::decode(&key, &bytes)).await
        })
        .await
    }

    /// Blocks.
    pub fn decode(key: &str, bytes: &[u8]) -> Result<Self, TierError> {
        let Stored(frame) = decode_document(key, bytes)?;
        let (mut rest, mut runs) = (Bytes::from(decompress_frame(key, &frame, MAX_BYTES)?), Vec::new());
        while !rest.is_empty() {
            runs.push(take_run(&mut rest).ok_or_else(|| TierError::damaged(key, "a run of batches breaks off"))?);
        }
        Ok(Self { runs })
    }
}

fn take_run(rest: &mut Bytes) -> Option<(PartitionId, Bytes)> {
    let partition = (Uuid::from_u128(rest.try_get_u128().ok()?), rest.try_get_i32().ok()?);
    let len = rest.try_get_u32().ok()? as usize;
    (len <= rest.len()).then(|| (partition, rest.split_to(len)))
}

/// A name is the point's number, its writer's epoch and a random part.
pub(super) fn epoch_of(name: &str) -> Option<Epoch> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_hexdigit() || b"-_".contains(&byte));
    Epoch::parse(name.split('-').nth(1)?).filter(|_| is_plain)
}

/// Writes one node's tails for one point, in bounded memory.
pub struct TailWriter {
    tier: Arc<Tier>,
    pub(crate) number: u64,
    epoch: Epoch,
    open: Vec<u8>,
    names: Vec<String>,
    uploads: FuturesUnordered<JoinHandle<Result<(), TierError>>>,
}

impl TailWriter {
    pub fn new(tier: Arc<Tier>, number: u64, epoch: Epoch) -> Self {
        Self { tier, number, epoch, open: Vec::new(), names: Vec::new(), uploads: FuturesUnordered::new() }
    }

    pub(crate) async fn write(&mut self, (topic, index): PartitionId, batches: &[u8]) -> Result<(), TierError> {
        self.open.put_u128(topic.as_u128());
        self.open.put_i32(index);
        self.open.put_u32(batches.len() as u32);
        self.open.extend_from_slice(batches);
        if self.open.len() >= FULL_BYTES { self.send().await } else { Ok(()) }
    }

    /// Returns the tails' names, in order.
    pub async fn finish(mut self) -> Result<Vec<String>, TierError> {
        if !self.open.is_empty() {
            self.send().await?;
        }
        self.await_uploads(0).await.map(|()| std::mem::take(&mut self.names))
    }

    async fn send(&mut self) -> Result<(), TierError> {
        self.await_uploads(PARALLEL_TAILS - 1).await?;
        let name = format!("{:020}-{}-{:016x}", self.number, self.epoch, fastrand::u64(..));
        let runs = std::mem::take(&mut self.open).into();
        self.uploads.push(tokio::spawn(upload(self.tier.clone(), TailObject::key(&name), runs)));
        self.names.push(name);
        Ok(())
    }

    async fn await_uploads(&mut self, may_remain: usize) -> Result<(), TierError> {
        while self.uploads.len() > may_remain
            && let Some(ended) = self.uploads.next().await
        {
            joined(std::future::ready(ended)).await?;
        }
        Ok(())
    }
}

impl Drop for TailWriter {
    fn drop(&mut self) {
        self.uploads.iter().for_each(JoinHandle::abort);
    }
}

async fn upload(tier: Arc<Tier>, key: String, runs: Bytes) -> Result<(), TierError> {
    let compression = tier.config.compression;
    let encoded =
        blocking(move || compress_frame(&runs, compression).map(|frame| format::encode(&Stored(frame)))).await;
    let bytes =
        Bytes::from(encoded.map_err(|error| TierError::Unavailable(format!("cannot compress {key}: {error}")))?);
    tier.bucket.upload_limiter().acquire(bytes.len() as u64).await;
    let pauses = RETRY_PAUSES_MS.map(Duration::from_millis).into_iter();
    (|| tier.bucket.put_unique(&key, bytes.clone())).retry(pauses).when(TierError::is_retriable).await
}

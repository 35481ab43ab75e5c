//! Cuts a connection's bytes into request frames, in bounded memory.
//!
//! Every connection may buffer `FREE_BYTES`. A larger request takes its further memory from a shared pool piece by
//! piece, as its bytes really arrive, so that a lying length costs the other clients next to nothing.

use std::io;
use std::time::Duration;

use anyhow::{Context, bail};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, SemaphorePermit};

const PREFIX_LEN: usize = 4;
const FREE_BYTES: usize = 2 << 20;
/// A read may go this far beyond the current frame, which batches small requests and keeps leftovers cheap to move.
const READ_BEYOND: usize = 16 << 10;
/// A request that holds shared memory must deliver each further `FREE_BYTES` within this time.
const LARGE_FRAME_PATIENCE: Duration = Duration::from_secs(30);

/// `queued.max.request.bytes`, shared by all connections.
pub struct RequestMemory {
    /// One permit per `FREE_BYTES`.
    pieces: Semaphore,
    /// Room for one whole request, so that half-read ones that have emptied the pool cannot wait for each other.
    reserve: Semaphore,
}

impl RequestMemory {
    pub fn new(total_bytes: usize, max_frame_bytes: usize) -> Self {
        let pieces = Semaphore::new(total_bytes.saturating_sub(max_frame_bytes) / FREE_BYTES);
        Self { pieces, reserve: Semaphore::new(1) }
    }
}

pub struct Frames {
    buffer: BytesMut,
    max_frame_bytes: usize,
}

pub enum Next {
    Frame(Bytes),
    /// Call `read_large`.
    Large,
    /// Call `fill`.
    Incomplete,
}

impl Frames {
    pub fn new(max_frame_bytes: usize) -> Self {
        Self { buffer: BytesMut::new(), max_frame_bytes }
    }

    fn stated_len(&self) -> Option<usize> {
        self.buffer.first_chunk().map(|prefix| u32::from_be_bytes(*prefix) as usize)
    }

    pub fn next(&mut self) -> anyhow::Result<Next> {
        let Some(len) = self.stated_len() else { return Ok(Next::Incomplete) };
        if len > self.max_frame_bytes {
            bail!(
                "a request of {len} bytes is above socket.request.max.bytes, or this is not a plaintext Kafka client"
            );
        }
        Ok(match self.buffer.len() - PREFIX_LEN {
            held if held >= len => {
                self.buffer.advance(PREFIX_LEN);
                Next::Frame(self.buffer.split_to(len).freeze())
            }
            held if held >= FREE_BYTES => Next::Large,
            _ => Next::Incomplete,
        })
    }

    /// Reads once. Returns false at the end of the stream. It may be cancelled.
    pub async fn fill(&mut self, socket: &mut TcpStream) -> io::Result<bool> {
        let frame_end = PREFIX_LEN + self.stated_len().unwrap_or(0).min(FREE_BYTES);
        let wanted = frame_end.saturating_sub(self.buffer.len()) + READ_BEYOND;
        if !self.buffer.try_reclaim(wanted) {
            let mut larger = BytesMut::with_capacity((self.buffer.len() + wanted).next_multiple_of(4 * READ_BEYOND));
            larger.extend_from_slice(&self.buffer);
            self.buffer = larger;
        }
        Ok(socket.read_buf(&mut (&mut self.buffer).limit(wanted)).await? > 0)
    }

    /// The rest of a large frame, and the permits to hold while it is in use.
    pub async fn read_large<'a>(
        &mut self,
        socket: &mut TcpStream,
        memory: &'a RequestMemory,
    ) -> anyhow::Result<(Bytes, Vec<SemaphorePermit<'a>>)> {
        let len = self.buffer.get_u32() as usize;
        // Capacity that is never written to costs no memory.
        let mut frame = Vec::with_capacity(len);
        frame.extend_from_slice(&std::mem::take(&mut self.buffer));
        let (mut permits, mut has_reserve) = (Vec::new(), false);
        while frame.len() < len {
            if !has_reserve {
                permits.push(tokio::select! {
                    biased;
                    piece = memory.pieces.acquire() => piece?,
                    reserve = memory.reserve.acquire() => reserve.inspect(|_| has_reserve = true)?,
                });
            }
            let start = frame.len();
            frame.resize((start + FREE_BYTES).min(len), 0);
            let read = tokio::time::timeout(LARGE_FRAME_PATIENCE, socket.read_exact(&mut frame[start..]));
            read.await.context("a large request stalled")??;
        }
        Ok((frame.into(), permits))
    }

    /// Gives back the memory of an idle connection.
    pub fn shrink(&mut self) {
        if self.buffer.is_empty() {
            self.buffer = BytesMut::new();
        }
    }
}

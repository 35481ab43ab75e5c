//! Writes responses. Records are never copied into one: hot ones go out by `sendfile`, cold ones from the cache. Under
//! TLS, hot ones pass through a small buffer.

use std::io::{self, IoSlice};
use std::os::fd::AsFd;
use std::time::Duration;

use bytes::BytesMut;
use tierlog_hot::Region;
use tierlog_hot::disk::set_corked;
use tierlog_tier::{Records, call_inline};
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::net::Stream;

const KEPT_CAPACITY: usize = 64 << 10;
const COPY_BYTES: usize = 64 << 10;
const LARGE_REGION_BYTES: usize = 128 << 10;

#[derive(Default)]
pub struct Output {
    pub bytes: BytesMut,
    /// Records, each with the position in `bytes` at which it belongs, in order.
    pub holes: Vec<(usize, Records)>,
}

impl Output {
    pub fn len(&self) -> usize {
        self.bytes.len() + self.holes.iter().map(|(_, records)| records.len()).sum::<usize>()
    }

    /// Without a cork, the few bytes around each file region travel, and wake the client, as packets of their own. Beside
    /// large regions that costs little, while a cork halves their rate under BBR.
    fn has_small_regions(&self) -> bool {
        let regions = self.holes.iter().filter(|(_, records)| matches!(records, Records::Hot(_)));
        let (count, bytes) = regions.fold((0, 0), |(count, bytes), (_, records)| (count + 1, bytes + records.len()));
        bytes < count * LARGE_REGION_BYTES
    }

    /// A client that takes nothing for `stall_timeout` gets an error, which frees the records that it holds.
    pub async fn send(&mut self, stream: &mut Stream, stall_timeout: Duration) -> io::Result<()> {
        let corks = self.has_small_regions();
        if let (true, Stream::Plain(socket)) = (corks, &*stream) {
            set_corked(socket.as_fd(), true)?;
        }
        let (mut slices, mut sent, mut writer) = (Vec::new(), 0, Writer { stream, stall_timeout });
        for (position, records) in &self.holes {
            slices.push(IoSlice::new(&self.bytes[sent..*position]));
            sent = *position;
            match records {
                Records::None => {}
                Records::Cold(pieces) => slices.extend(pieces.iter().map(|piece| IoSlice::new(piece))),
                Records::Hot(region) => {
                    writer.send_slices(&mut slices).await?;
                    slices.clear();
                    writer.send_region(region).await?;
                }
            }
        }
        slices.push(IoSlice::new(&self.bytes[sent..]));
        writer.send_slices(&mut slices).await?;
        match stream {
            Stream::Tls(tls) => timeout(stall_timeout, tls.flush()).await??,
            Stream::Plain(socket) if corks => set_corked(socket.as_fd(), false)?,
            Stream::Plain(_) => {}
        }

        self.holes.clear();
        self.bytes.clear();
        if self.bytes.capacity() > KEPT_CAPACITY {
            self.bytes = BytesMut::new();
        }
        Ok(())
    }
}

struct Writer<'a> {
    stream: &'a mut Stream,
    stall_timeout: Duration,
}

impl Writer<'_> {
    async fn send_slices(&mut self, mut slices: &mut [IoSlice<'_>]) -> io::Result<()> {
        IoSlice::advance_slices(&mut slices, 0);
        while !slices.is_empty() {
            let sent = match &mut *self.stream {
                Stream::Plain(socket) => {
                    when_writable(socket, self.stall_timeout, || socket.try_write_vectored(slices)).await?
                }
                Stream::Tls(tls) => match timeout(self.stall_timeout, tls.write_vectored(slices)).await?? {
                    0 => return Err(io::ErrorKind::WriteZero.into()),
                    sent => sent,
                },
            };
            IoSlice::advance_slices(&mut slices, sent);
        }
        Ok(())
    }

    async fn send_region(&mut self, region: &Region) -> io::Result<()> {
        let Stream::Plain(socket) = &*self.stream else { return Box::pin(self.copy_region(region)).await };
        let mut rest = region.range.clone();
        while !rest.is_empty() {
            // The pages were cached a moment ago, but may have to come from the disk now.
            let send_file = || call_inline(|| region.file.send_to(socket.as_fd(), rest.clone()));
            let send = || socket.try_io(Interest::WRITABLE, send_file);
            rest.start += when_writable(socket, self.stall_timeout, send).await? as u64;
        }
        Ok(())
    }

    async fn copy_region(&mut self, region: &Region) -> io::Result<()> {
        let mut buffer = vec![0; region.len().min(COPY_BYTES)];
        for position in region.range.clone().step_by(COPY_BYTES) {
            buffer.truncate((region.range.end - position) as usize);
            if !region.file.read_cached_at(&mut buffer, position) {
                let file = region.file.clone();
                let read = move || file.read_at(&mut buffer, position).map(|()| buffer);
                buffer = tokio::task::spawn_blocking(read).await??;
            }
            self.send_slices(&mut [IoSlice::new(&buffer)]).await?;
        }
        Ok(())
    }
}

/// Repeats a non-blocking write until it moves at least one byte.
async fn when_writable(
    socket: &TcpStream,
    stall_timeout: Duration,
    write: impl Fn() -> io::Result<usize>,
) -> io::Result<usize> {
    loop {
        match write() {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                timeout(stall_timeout, socket.writable()).await??
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            outcome => return outcome,
        }
    }
}

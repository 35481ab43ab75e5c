//! Writes responses. Records are never copied into one: hot ones go out by `sendfile`, cold ones from the cache.

use std::io::{self, IoSlice};
use std::os::fd::AsFd;
use std::time::Duration;

use bytes::BytesMut;
use tierlog_hot::Region;
use tierlog_hot::disk::send_file;
use tierlog_tier::Records;
use tokio::io::Interest;
use tokio::net::TcpStream;

/// A client that takes nothing for this long loses its connection, which frees the records that it holds.
const WRITE_PATIENCE: Duration = Duration::from_secs(30);
const KEPT_CAPACITY: usize = 64 << 10;

#[derive(Default)]
pub struct Output {
    pub bytes: BytesMut,
    /// Records, each with the position in `bytes` at which it belongs, in order.
    pub holes: Vec<(usize, Records)>,
}

impl Output {
    pub async fn send(&mut self, socket: &TcpStream) -> io::Result<()> {
        let (mut slices, mut sent) = (Vec::new(), 0);
        for (position, records) in &self.holes {
            slices.push(IoSlice::new(&self.bytes[sent..*position]));
            sent = *position;
            match records {
                Records::None => {}
                Records::Cold(pieces) => slices.extend(pieces.iter().map(|piece| IoSlice::new(piece))),
                Records::Hot(region) => {
                    send_slices(socket, &mut slices).await?;
                    slices.clear();
                    send_region(socket, region).await?;
                }
            }
        }
        slices.push(IoSlice::new(&self.bytes[sent..]));
        send_slices(socket, &mut slices).await?;

        self.holes.clear();
        self.bytes.clear();
        if self.bytes.capacity() > KEPT_CAPACITY {
            self.bytes = BytesMut::new();
        }
        Ok(())
    }
}

async fn send_slices(socket: &TcpStream, mut slices: &mut [IoSlice<'_>]) -> io::Result<()> {
    IoSlice::advance_slices(&mut slices, 0);
    while !slices.is_empty() {
        let sent = when_writable(socket, || socket.try_write_vectored(slices)).await?;
        IoSlice::advance_slices(&mut slices, sent);
    }
    Ok(())
}

async fn send_region(socket: &TcpStream, region: &Region) -> io::Result<()> {
    let file = region.file.os_file().ok_or(io::ErrorKind::Unsupported)?;
    let mut rest = region.range.clone();
    while !rest.is_empty() {
        let send = || socket.try_io(Interest::WRITABLE, || send_file(socket.as_fd(), file, rest.clone()));
        rest.start += when_writable(socket, send).await? as u64;
    }
    Ok(())
}

/// Repeats a non-blocking write until it moves at least one byte.
async fn when_writable(socket: &TcpStream, write: impl Fn() -> io::Result<usize>) -> io::Result<usize> {
    loop {
        match write() {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                tokio::time::timeout(WRITE_PATIENCE, socket.writable()).await??;
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            outcome => return outcome,
        }
    }
}

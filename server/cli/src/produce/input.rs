//! A file or standard input, read on a thread of its own so that a pause in it holds nothing up.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

const PIECE_BYTES: usize = 256 << 10;
const PIECES_AHEAD: usize = 8;

pub struct Input {
    file: File,
    name: String,
    /// Of a regular file. Every pass reads just this, though the file may grow.
    extent: Option<Range<u64>>,
}

impl Input {
    pub fn open(path: Option<&Path>) -> Result<Self> {
        let (name, file) = match path.filter(|path| *path != "-") {
            Some(path) => (path.display().to_string(), File::open(path)),
            None => ("standard input".to_owned(), io::stdin().as_fd().try_clone_to_owned().map(File::from)),
        };
        let mut file = file.with_context(|| format!("cannot open {name}"))?;
        let metadata = file.metadata()?;
        ensure!(!metadata.is_dir(), "{name} is a directory; name a file");
        // Files such as those in /proc claim to be empty.
        let extent =
            if metadata.is_file() && metadata.len() > 0 { Some(file.stream_position()?..metadata.len()) } else { None };
        Ok(Self { file, name, extent })
    }

    /// Known only of input that can be read more than once.
    pub fn length(&self) -> Option<u64> {
        self.extent.as_ref().map(|extent| extent.end.saturating_sub(extent.start))
    }

    /// Starts a pass over the input. The pass before it must have ended.
    pub fn read(&self) -> Result<Pieces> {
        let mut file = self.file.try_clone()?;
        if let Some(extent) = &self.extent {
            file.seek(SeekFrom::Start(extent.start))?;
        }
        let mut reader = file.take(self.length().unwrap_or(u64::MAX));
        let (sender, pieces) = sync_channel(PIECES_AHEAD);
        std::thread::spawn(move || {
            let mut buffer = vec![0; PIECE_BYTES];
            loop {
                let piece = match reader.read(&mut buffer) {
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                    result => result.map(|length| buffer[..length].to_vec()),
                };
                let is_last = !piece.as_ref().is_ok_and(|piece| !piece.is_empty());
                if sender.send(piece).is_err() || is_last {
                    return;
                }
            }
        });
        Ok(Pieces { pieces, name: self.name.clone() })
    }
}

pub struct Pieces {
    pieces: Receiver<io::Result<Vec<u8>>>,
    name: String,
}

impl Pieces {
    /// The next piece, which is empty at the end of the input, or `None` if the deadline passes while waiting.
    pub fn next(&self, deadline: Option<Instant>) -> Result<Option<Vec<u8>>> {
        let received = match deadline {
            Some(deadline) => self.pieces.recv_timeout(deadline.saturating_duration_since(Instant::now())),
            None => self.pieces.recv().map_err(RecvTimeoutError::from),
        };
        match received {
            Err(RecvTimeoutError::Timeout) => Ok(None),
            piece => piece?.map(Some).with_context(|| format!("cannot read {}", self.name)),
        }
    }
}

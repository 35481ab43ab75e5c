//! The metadata on local disk: one file that holds a snapshot, then the commands since.
//!
//! A command is synced before it is applied, so only the last one can be torn, and that one was never acknowledged.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tierlog_hot::disk::{self, Disk, DiskFile};
use tierlog_hot::format::{self, FormatError, MAX_DOCUMENT_BYTES};
use tierlog_hot::{AtPath, LogError};

use crate::{Command, Metadata};

const FILE_NAME: &str = "metadata.log";
const MAX_COMMANDS: usize = 1000;

#[derive(Debug)]
pub struct CommandLog {
    disk: Arc<dyn Disk>,
    path: PathBuf,
    /// `None` while the file's end cannot be trusted; the next command starts it afresh.
    file: Option<Arc<dyn DiskFile>>,
    commands: usize,
    state: Arc<Metadata>,
}

impl CommandLog {
    /// A log that begins with `state`. It reaches the disk with its first command.
    pub fn new(disk: Arc<dyn Disk>, dir: &Path, state: Metadata) -> Self {
        Self { disk, path: dir.join(FILE_NAME), file: None, commands: 0, state: state.into() }
    }

    /// The log in `dir`, if there is one. Writes nothing.
    pub fn open(disk: Arc<dyn Disk>, dir: &Path) -> Result<Option<Self>, LogError> {
        let path = dir.join(FILE_NAME);
        let bytes = match disk::read(&*disk, &path, MAX_DOCUMENT_BYTES).at(&path) {
            Err(error) if error.is_not_found() => return Ok(None),
            bytes => bytes?,
        };
        let mut rest = &bytes[..];
        let mut state: Metadata = format::decode(take_document(&mut rest)).map_err(|error| error.at(&path))?;
        while !rest.is_empty() {
            let document = take_document(&mut rest);
            match format::decode(document) {
                Ok(command) => state.apply(command),
                Err(FormatError::Damaged(_)) if rest.is_empty() && is_torn(document) => {
                    tracing::warn!(file = %path.display(), "cutting a torn tail");
                }
                Err(error) => return Err(error.at(&path)),
            }
        }
        Ok(Some(Self::new(disk, dir, state)))
    }

    /// Goes on from `state` instead. The next command replaces the file.
    pub fn start_over(&mut self, state: Arc<Metadata>) {
        (self.file, self.state) = (None, state);
    }

    pub fn state(&self) -> &Arc<Metadata> {
        &self.state
    }

    /// Makes the command durable, then applies it. After an error it may yet be found by the next start. Blocks.
    pub fn commit(&mut self, command: Command) -> Result<(), LogError> {
        let file = match self.file.take() {
            Some(file) if self.commands < MAX_COMMANDS => file,
            _ => {
                format::store(&*self.disk, &self.path, &*self.state)?;
                self.commands = 0;
                self.disk.open(&self.path).at(&self.path)?
            }
        };
        file.append(&format::encode(&command), &[]).and_then(|()| file.sync()).at(&self.path)?;
        (self.file, self.commands) = (Some(file), self.commands + 1);
        Arc::make_mut(&mut self.state).apply(command);
        Ok(())
    }
}

/// An interrupted write leaves a document short, or partly zeroed.
fn is_torn(document: &[u8]) -> bool {
    document.contains(&0) || document.iter().filter(|&&byte| byte == b'\n').count() < 2
}

/// A document is two lines.
fn take_document<'a>(rest: &mut &'a [u8]) -> &'a [u8] {
    let len = rest.split_inclusive(|&byte| byte == b'\n').take(2).map(<[u8]>::len).sum();
    rest.split_off(..len).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use tierlog_hot::testing::MemoryDisk;

    use super::*;

    fn log_of_three() -> (Arc<MemoryDisk>, &'static Path, CommandLog) {
        let (disk, dir) = (Arc::new(MemoryDisk::default()), Path::new("/data"));
        disk.create_dir_all(dir).unwrap();
        let mut log = CommandLog::new(disk.clone(), dir, Metadata::new("c".into()));
        (0..3).for_each(|_| log.commit(Command::ReserveProducerIds { count: 1 }).unwrap());
        (disk, dir, log)
    }

    #[test]
    fn a_failed_write_costs_only_its_own_command() {
        let (disk, dir, mut log) = log_of_three();
        disk.set_full(true);
        log.commit(Command::ReserveProducerIds { count: 100 }).unwrap_err();
        assert_eq!(CommandLog::open(disk.clone(), dir).unwrap().unwrap().state().next_producer_id, 3);
        disk.set_full(false);
        (0..MAX_COMMANDS + 5).for_each(|_| log.commit(Command::ReserveProducerIds { count: 1 }).unwrap());
        assert_eq!(CommandLog::open(disk, dir).unwrap().unwrap().state(), log.state());
    }

    #[test]
    fn damage_is_not_taken_for_a_torn_tail() {
        for distance_from_end in [5, 100] {
            let (disk, dir, _) = log_of_three();
            disk.tamper(&dir.join(FILE_NAME), |bytes| *bytes.iter_mut().nth_back(distance_from_end).unwrap() ^= 1);
            assert!(matches!(CommandLog::open(disk, dir), Err(LogError::Damaged { .. })));
        }
    }
}

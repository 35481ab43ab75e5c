//! Puts back what a power cut has taken from the segments.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use super::Segments;
use super::file::{FILE_NAMES, WalFile};
use super::frame::{self, Entry};
use crate::disk::{Disk, DiskFile};
use crate::{AtPath, LogError, segment};

const MAX_OPEN_FILES: usize = 256;

#[derive(Debug, Default)]
pub(super) struct Replayed {
    /// The older first, each with whether it has frames.
    pub files: Vec<(WalFile, bool)>,
    pub segments: Segments,
}

pub(super) fn replay(disk: &dyn Disk, dir: &Path) -> Result<Replayed, LogError> {
    replay_files(disk, dir).map_err(|error| match error {
        LogError::Damaged { path, reason } => {
            let fix = "remove both tierlog.wal files to go on with what the segments hold, which after a power cut may \
                       lack acknowledged records; in a cluster, empty the data directory instead";
            LogError::damaged(path, format!("{reason}; {fix}"))
        }
        error => error,
    })
}

fn replay_files(disk: &dyn Disk, dir: &Path) -> Result<Replayed, LogError> {
    let opened = FILE_NAMES.iter().map(|name| WalFile::open(disk, &dir.join(name)));
    let mut files =
        opened.filter(|it| !it.as_ref().is_err_and(LogError::is_not_found)).collect::<Result<Vec<_>, _>>()?;
    files.sort_by_key(WalFile::generation);

    // Entries are known by their number among all.
    let (mut voided, mut replayed) = (HashMap::new(), Replayed::default());
    let read = for_each_entry(&files, |number, entry| {
        voided.extend(entry.bytes.is_empty().then(|| (entry.name.to_owned(), number)));
        Ok(())
    })?;
    for (file, read) in files.iter().zip(read) {
        read.check_end()?;
        replayed.files.push((file.clone(), read.end() > file.end()));
    }

    let mut patcher = Patcher { disk, open: HashMap::new(), found: Vec::new(), bytes: 0 };
    for_each_entry(&files, |number, entry| {
        if voided.get(entry.name).is_some_and(|&last| number <= last) {
            return Ok(());
        }
        let partition: Arc<Path> = dir.join(entry.name).into();
        patcher.patch(&segment::file_path(&partition, entry.base_offset, segment::LOG), &entry)?;
        replayed.segments.entry(partition).or_default().insert(entry.base_offset);
        Ok(())
    })?;
    if patcher.bytes > 0 {
        tracing::info!(directory = %dir.display(), bytes = patcher.bytes, "restored records from the write-ahead log");
    }
    Ok(replayed)
}

/// Shows the entries of one file, void ones too, and then fails if it is damaged.
pub fn read_entries(file: Arc<dyn DiskFile>, path: &Path, mut show: impl FnMut(Entry<'_>)) -> Result<(), LogError> {
    let read = for_each_entry(&[WalFile::over(file, path)?], |_, entry| {
        show(entry);
        Ok(())
    });
    read?.iter().try_for_each(WalFile::check_end)
}

/// Returns the files as they are after their last frames.
fn for_each_entry(
    files: &[WalFile],
    mut visit: impl FnMut(u64, Entry<'_>) -> Result<(), LogError>,
) -> Result<Vec<WalFile>, LogError> {
    let (mut files, mut entries, mut number) = (files.to_vec(), Vec::new(), 0);
    for file in &mut files {
        while file.next_frame(&mut entries)? {
            let mut rest = &entries[..];
            while !rest.is_empty() {
                let malformed = || LogError::damaged(file.path(), "an entry is malformed");
                visit(number, frame::take_entry(&mut rest).ok_or_else(malformed)?)?;
                number += 1;
            }
        }
    }
    Ok(files)
}

struct Patcher<'a> {
    disk: &'a dyn Disk,
    /// `None` for a segment that has been evicted, or cannot be mended.
    open: HashMap<Arc<Path>, Option<Arc<dyn DiskFile>>>,
    found: Vec<u8>,
    bytes: u64,
}

impl Patcher<'_> {
    fn patch(&mut self, path: &Path, entry: &Entry<'_>) -> Result<(), LogError> {
        if !self.open.contains_key(path) {
            if self.open.len() >= MAX_OPEN_FILES {
                self.open.clear();
            }
            let file = match self.disk.open_in_place(path).at(path) {
                Err(error) if error.is_not_found() => None,
                file => Some(file?),
            };
            self.open.insert(path.into(), file);
        }
        let Some(Some(file)) = self.open.get(path) else { return Ok(()) };
        self.found.resize(entry.bytes.len(), 0);
        if file.read_at(&mut self.found, entry.position).is_ok() && self.found == entry.bytes {
            return Ok(());
        }
        let size = file.size().at(path)?;
        if size < entry.position {
            tracing::error!(segment = %path.display(), size, synced = entry.position, "a segment has lost synced records");
            self.open.insert(path.into(), None);
            return Ok(());
        }
        self.bytes += entry.bytes.len() as u64;
        file.write_at(entry.bytes, entry.position).at(path)
    }
}

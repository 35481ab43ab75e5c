//! Where a follower's empty local log lives: every file is empty, segments refuse records, and the rest is dropped.

use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use tierlog_hot::disk::{Disk, DiskFile, Space};

#[derive(Debug)]
pub(super) struct NoDisk;

#[derive(Debug)]
struct NoFile {
    is_segment: bool,
}

impl Disk for NoDisk {
    fn open(&self, path: &Path) -> io::Result<Arc<dyn DiskFile>> {
        Ok(Arc::new(NoFile { is_segment: path.extension().is_some_and(|extension| extension == "log") }))
    }

    fn open_or_create(&self, path: &Path) -> io::Result<Arc<dyn DiskFile>> {
        self.open(path)
    }

    fn open_in_place(&self, path: &Path) -> io::Result<Arc<dyn DiskFile>> {
        self.open(path)
    }

    fn rename(&self, _: &Path, _: &Path) -> io::Result<()> {
        Ok(())
    }

    fn remove_file(&self, _: &Path) -> io::Result<()> {
        Ok(())
    }

    fn create_dir_all(&self, _: &Path) -> io::Result<()> {
        Ok(())
    }

    fn remove_dir_all(&self, _: &Path) -> io::Result<()> {
        Ok(())
    }

    fn list(&self, _: &Path) -> io::Result<Vec<String>> {
        Ok(Vec::new())
    }

    fn sync_dir(&self, _: &Path) -> io::Result<()> {
        Ok(())
    }

    fn space(&self, _: &Path) -> io::Result<Space> {
        Ok(Space { total_bytes: 0, usable_bytes: 0 })
    }
}

impl DiskFile for NoFile {
    fn size(&self) -> io::Result<u64> {
        Ok(0)
    }

    fn read_at(&self, buffer: &mut [u8], _: u64) -> io::Result<()> {
        if buffer.is_empty() { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
    }

    fn read_cached_at(&self, buffer: &mut [u8], _: u64) -> bool {
        buffer.is_empty()
    }

    fn prefetch(&self, _: Range<u64>) {}

    fn append(&self, _: &[u8], _: &[u8]) -> io::Result<()> {
        if self.is_segment { Err(io::ErrorKind::ReadOnlyFilesystem.into()) } else { Ok(()) }
    }

    fn write_at(&self, bytes: &[u8], _: u64) -> io::Result<()> {
        self.append(bytes, &[])
    }

    fn truncate(&self, _: u64) -> io::Result<()> {
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }

    fn try_lock(&self) -> io::Result<bool> {
        Ok(true)
    }
}

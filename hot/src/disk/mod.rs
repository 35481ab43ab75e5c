//! The disk as tierlog sees it. Nothing is durable until the file, and for a new name its directory, is synced.

mod os;
mod real;
mod watched;

use std::fmt::Debug;
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::Arc;

pub use os::{
    exit_at_once, lower_thread_priority, raise_open_file_limit, set_corked, shut_down_socket, tune_allocator,
};
pub use real::RealDisk;
pub use watched::{Health, WatchedDisk};

/// Marks a file that [`replace`] has not finished.
pub const TEMPORARY_SUFFIX: &str = ".tmp";

pub trait Disk: Debug + Send + Sync {
    /// Opens an existing file for reading and appending.
    fn open(&self, path: &Path) -> io::Result<Arc<dyn DiskFile>>;
    /// Like `open`, but creates the file if it is missing.
    fn open_or_create(&self, path: &Path) -> io::Result<Arc<dyn DiskFile>>;
    /// Opens an existing file for reading and [overwriting](DiskFile::write_at).
    fn open_in_place(&self, path: &Path) -> io::Result<Arc<dyn DiskFile>>;
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    fn remove_file(&self, path: &Path) -> io::Result<()>;
    fn create_dir_all(&self, path: &Path) -> io::Result<()>;
    fn remove_dir_all(&self, path: &Path) -> io::Result<()>;
    /// The names in a directory, in any order.
    fn list(&self, dir: &Path) -> io::Result<Vec<String>>;
    fn sync_dir(&self, dir: &Path) -> io::Result<()>;
    fn space(&self, dir: &Path) -> io::Result<Space>;
}

pub trait DiskFile: Debug + Send + Sync {
    fn size(&self) -> io::Result<u64>;
    /// Fills all of `buffer`.
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()>;
    /// Fills all of `buffer` from the page cache, or returns false.
    fn read_cached_at(&self, buffer: &mut [u8], position: u64) -> bool;
    /// Asks for a range to be read into the page cache.
    fn prefetch(&self, range: Range<u64>);
    /// Appends both parts. After an error any prefix of them may have been written.
    fn append(&self, head: &[u8], body: &[u8]) -> io::Result<()>;
    /// `position` is at most the size. A power cut leaves each unsynced sector of 512 bytes old or new.
    fn write_at(&self, bytes: &[u8], position: u64) -> io::Result<()>;
    fn truncate(&self, size: u64) -> io::Result<()>;
    /// Begins the work of a sync, and promises nothing.
    fn begin_writeback(&self) {}
    fn sync(&self) -> io::Result<()>;
    /// Takes an exclusive lock that lasts as long as this handle, or returns false.
    fn try_lock(&self) -> io::Result<bool>;
    /// Sends part of `range` to a socket, and returns how much.
    fn send_to(&self, _socket: BorrowedFd<'_>, _range: Range<u64>) -> io::Result<usize> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Space {
    pub total_bytes: u64,
    pub usable_bytes: u64,
}

/// A whole file of at most `limit` bytes.
pub fn read(disk: &dyn Disk, path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let file = disk.open(path)?;
    let size = file.size()?;
    if size > limit {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    let mut bytes = vec![0; size as usize];
    file.read_at(&mut bytes, 0)?;
    Ok(bytes)
}

/// Replaces a file so that a crash leaves the old contents or the new. Sync the directory to be sure of the new.
pub fn replace(disk: &dyn Disk, path: &Path, bytes: &[u8]) -> io::Result<()> {
    let temporary = path.with_added_extension(&TEMPORARY_SUFFIX[1..]);
    let file = disk.open_or_create(&temporary)?;
    file.truncate(0)?;
    file.append(bytes, &[])?;
    file.sync()?;
    disk.rename(&temporary, path)
}

/// Treats the absence of what was to be removed as success.
pub fn allow_missing(removal: io::Result<()>) -> io::Result<()> {
    removal.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

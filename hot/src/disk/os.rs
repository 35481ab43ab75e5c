//! Every call that differs between operating systems, and all of the server's `unsafe`.
//!
//! Linux gets the fast calls. Other Unix systems get `portable`, which is compiled and tested on Linux too.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, RawFd};

#[cfg(target_os = "linux")]
pub use linux::*;
#[cfg(not(target_os = "linux"))]
pub use portable::*;

use super::Space;

/// Ends the process as a kill would: no destructor or exit handler runs beside the threads that are still at work.
pub fn exit_at_once(status: u8) -> ! {
    // SAFETY: it has no preconditions.
    unsafe { libc::_exit(status.into()) }
}

/// Ends a connection whose owner cannot. The caller sees to it that the descriptor is still that socket's.
pub fn shut_down_socket(socket: RawFd) {
    // SAFETY: the call takes no pointer, and leaves the descriptor open.
    unsafe { libc::shutdown(socket, libc::SHUT_RDWR) };
}

#[allow(clippy::unnecessary_cast, reason = "the fields' widths differ between systems")]
pub fn space(file: &File) -> io::Result<Space> {
    let mut stats = MaybeUninit::<libc::statvfs>::uninit();
    // SAFETY: the descriptor is open, and `stats` is read only after the call has filled it.
    let stats = unsafe {
        if libc::fstatvfs(file.as_raw_fd(), stats.as_mut_ptr()) != 0 {
            return Err(io::Error::last_os_error());
        }
        stats.assume_init()
    };
    let bytes = |blocks: u64| blocks.saturating_mul(stats.f_frsize as u64);
    Ok(Space { total_bytes: bytes(stats.f_blocks as u64), usable_bytes: bytes(stats.f_bavail as u64) })
}

/// Lifts the soft limit on open files as far as the system allows.
pub fn raise_open_file_limit() {
    // macOS reports an infinite hard limit, and refuses to grant it.
    const CEILINGS: [libc::rlim_t; 2] = [1 << 20, 10_240];
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls get a pointer to a live `rlimit`.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &raw mut limit) != 0 {
            return;
        }
        for ceiling in CEILINGS {
            let raised = libc::rlimit { rlim_cur: limit.rlim_max.min(ceiling).max(limit.rlim_cur), ..limit };
            if libc::setrlimit(libc::RLIMIT_NOFILE, &raw const raised) == 0 {
                return;
            }
        }
    }
}

/// Sets up glibc's malloc for buffers of megabytes that come and go. Call it before starting threads.
///
/// - One arena per core, and at most eight. Left alone it keeps up to eight per core, each holding on to what its
///   threads freed, which triples peak memory under compaction.
/// - An arena keeps some freed memory instead of returning it at once: a page that comes back from the kernel costs a
///   fault and a clearing, which is more than filling it does.
pub fn tune_allocator() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        let arenas = std::thread::available_parallelism().map_or(1, |cores| cores.get().min(8));
        let options = [
            (libc::M_ARENA_MAX, arenas as libc::c_int),
            (libc::M_MMAP_THRESHOLD, 16 << 20),
            (libc::M_TRIM_THRESHOLD, 32 << 20),
            (libc::M_TOP_PAD, 16 << 20),
        ];
        for (option, value) in options {
            // SAFETY: the call takes no pointer, and only sets a limit inside the allocator, under its own lock.
            unsafe { libc::mallopt(option, value) };
        }
    }
}

#[cfg(target_os = "linux")]
mod linux {
    use std::fs::File;
    use std::io;
    use std::ops::Range;
    use std::os::fd::{AsRawFd, BorrowedFd};

    /// Sends part of `range` to a socket without copying it through this process. Returns how much was sent.
    pub fn send_file(socket: BorrowedFd<'_>, file: &File, range: Range<u64>) -> io::Result<usize> {
        let mut position = range.start as libc::off_t;
        let len = (range.end - range.start) as usize;
        // SAFETY: both descriptors are borrowed for the call, and `position` outlives it.
        let sent = unsafe { libc::sendfile(socket.as_raw_fd(), file.as_raw_fd(), &raw mut position, len) };
        usize::try_from(sent).map_err(|_| io::Error::last_os_error())
    }

    /// While a TCP socket is corked, it sends only full packets. Uncorking sends the rest.
    pub fn set_corked(socket: BorrowedFd<'_>, is_corked: bool) -> io::Result<()> {
        let value = libc::c_int::from(is_corked);
        let (pointer, len) = ((&raw const value).cast(), size_of_val(&value) as libc::socklen_t);
        // SAFETY: the descriptor is borrowed for the call, and `value` outlives it.
        match unsafe { libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_CORK, pointer, len) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    pub fn read_cached_at(file: &File, buffer: &mut [u8], position: u64) -> bool {
        let target = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
        // SAFETY: `target` describes `buffer`, which is exclusively borrowed for the call.
        let read =
            unsafe { libc::preadv2(file.as_raw_fd(), &raw const target, 1, position as libc::off_t, libc::RWF_NOWAIT) };
        usize::try_from(read) == Ok(buffer.len())
    }

    pub fn prefetch(file: &File, range: Range<u64>) {
        advise(file, range, libc::POSIX_FADV_WILLNEED);
    }

    /// Without a wait, so it consumes no error that a sync must report.
    pub fn begin_writeback(file: &File) {
        // SAFETY: the call takes no pointer.
        unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
    }

    /// Drops the file's clean pages from the page cache.
    pub fn forget_cached(file: &File) {
        advise(file, 0..0, libc::POSIX_FADV_DONTNEED);
    }

    /// An empty range reaches to the end of the file.
    fn advise(file: &File, range: Range<u64>, advice: libc::c_int) {
        let (start, len) = (range.start as libc::off_t, (range.end - range.start) as libc::off_t);
        // SAFETY: the call takes no pointer, and is only advice.
        unsafe { libc::posix_fadvise(file.as_raw_fd(), start, len, advice) };
    }

    /// Makes the calling thread give way to all others, without starving it.
    ///
    /// Niceness only shrinks its share. A long time slice (Linux 6.12 on) lets a thread that wakes up take the core at
    /// once, where it would wait for the running slice to end.
    pub fn lower_thread_priority() {
        let attributes = libc::sched_attr {
            size: size_of::<libc::sched_attr>() as u32,
            sched_policy: libc::SCHED_BATCH as u32,
            sched_flags: 0,
            sched_nice: 10,
            sched_priority: 0,
            sched_runtime: 20_000_000,
            sched_deadline: 0,
            sched_period: 0,
        };
        // SAFETY: `attributes` is whole and outlives the call. Both calls affect the calling thread alone.
        unsafe {
            if libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) != 0 {
                libc::setpriority(libc::PRIO_PROCESS, 0, attributes.sched_nice);
            }
        }
    }
}

#[cfg(any(test, not(target_os = "linux")))]
mod portable {
    use std::fs::File;
    use std::io::{self, Write};
    use std::ops::Range;
    use std::os::fd::BorrowedFd;
    use std::os::unix::fs::FileExt;

    const COPY_BYTES: u64 = 256 << 10;

    /// Sends part of `range` to a socket. Returns how much was sent.
    pub fn send_file(socket: BorrowedFd<'_>, file: &File, range: Range<u64>) -> io::Result<usize> {
        let mut buffer = vec![0; (range.end - range.start).min(COPY_BYTES) as usize];
        file.read_exact_at(&mut buffer, range.start)?;
        File::from(socket.try_clone_to_owned()?).write(&buffer)
    }

    pub fn set_corked(_: BorrowedFd<'_>, _: bool) -> io::Result<()> {
        Ok(())
    }

    /// With no way to ask, every read is taken to block.
    pub fn read_cached_at(_: &File, _: &mut [u8], _: u64) -> bool {
        false
    }

    pub fn prefetch(_: &File, _: Range<u64>) {}

    pub fn begin_writeback(_: &File) {}

    pub fn forget_cached(_: &File) {}

    /// Priorities are per process here, so there is nothing to lower.
    pub fn lower_thread_priority() {}
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn corking_loses_nothing() {
        for set_corked in [set_corked, portable::set_corked] {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let mut sender = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            set_corked(sender.as_fd(), true).unwrap();
            sender.write_all(b"short").unwrap();
            set_corked(sender.as_fd(), false).unwrap();
            let mut received = [0; 5];
            listener.accept().unwrap().0.read_exact(&mut received).unwrap();
            assert_eq!(&received, b"short");
        }
    }

    /// A cork that stays on only delays, so no read would show it.
    #[cfg(target_os = "linux")]
    #[test]
    fn the_cork_goes_on_and_comes_off() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        for is_corked in [true, false] {
            set_corked(socket.as_fd(), is_corked).unwrap();
            assert_eq!(socket2::SockRef::from(&socket).tcp_cork().unwrap(), is_corked);
        }
    }

    #[test]
    fn native_and_portable_calls_agree() {
        let contents: Vec<u8> = (0..1_000_000u32).map(|n| (n % 251) as u8).collect();
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&contents).unwrap();

        for send in [send_file, portable::send_file] {
            let (sender, mut receiver) = UnixStream::pair().unwrap();
            let reader = std::thread::spawn(move || {
                portable::lower_thread_priority();
                let mut received = Vec::new();
                receiver.read_to_end(&mut received).map(|_| received)
            });
            let mut range = 17..900_000;
            while !range.is_empty() {
                range.start += send(sender.as_fd(), &file, range.clone()).unwrap() as u64;
            }
            drop(sender);
            assert!(reader.join().unwrap().unwrap() == contents[17..900_000]);
        }

        portable::prefetch(&file, 0..100);
        portable::begin_writeback(&file);
        portable::forget_cached(&file);
        for read in [read_cached_at, portable::read_cached_at] {
            let mut buffer = [0; 8];
            assert!(!read(&file, &mut buffer, 300) || buffer == contents[300..308]);
            assert!(!read(&file, &mut buffer, 999_999));
        }
    }
}

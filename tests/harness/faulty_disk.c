/* Preloaded into a server, makes the directory $FAULTY_DISK_DIR look like a disk in trouble, without root:
 * a file system of $FAULTY_DISK_BYTES, on which syncs fail while the file $FAULTY_DISK_BROKEN exists.
 * While the file $FAULTY_DISK_ABSURD exists, reads claim more bytes than were asked for.
 * While the file $FAULTY_DISK_HANGING.write, .sync, .send or .rename exists, such calls do not return;
 * the last is for directories, which do get their new name. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>
#include <sys/uio.h>
#include <unistd.h>

enum { BLOCK = 4096 };

static __thread unsigned long used_blocks;

static int is_ours(int fd) {
    char link[64], path[PATH_MAX] = {0};
    const char *dir = getenv("FAULTY_DISK_DIR");
    size_t length = strlen(dir);
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return readlink(link, path, sizeof path - 1) > 0 && !strncmp(path, dir, length) &&
           (path[length] == '/' || !path[length]);
}

static int count(const char *path, const struct stat *status, int kind, struct FTW *place) {
    if (kind == FTW_F) used_blocks += (status->st_size + BLOCK - 1) / BLOCK;
    return 0;
}

int fstatvfs(int fd, struct statvfs *space) {
    int (*real)(int, struct statvfs *) = dlsym(RTLD_NEXT, "fstatvfs");
    int outcome = real(fd, space);
    if (outcome || !is_ours(fd)) return outcome;
    unsigned long blocks = strtoul(getenv("FAULTY_DISK_BYTES"), NULL, 10) / BLOCK;
    /* A directory that vanishes during the walk ends it early. */
    do used_blocks = 0;
    while (nftw(getenv("FAULTY_DISK_DIR"), count, 8, FTW_PHYS) && errno == ENOENT);
    space->f_frsize = BLOCK;
    space->f_blocks = blocks;
    space->f_bavail = used_blocks < blocks ? blocks - used_blocks : 0;
    return 0;
}

static void hang(const char *call, int fd) {
    char flag[PATH_MAX];
    snprintf(flag, sizeof flag, "%s.%s", getenv("FAULTY_DISK_HANGING"), call);
    while (!access(flag, F_OK) && is_ours(fd)) usleep(10000);
}

ssize_t writev(int fd, const struct iovec *parts, int count) {
    hang("write", fd);
    ssize_t (*real)(int, const struct iovec *, int) = dlsym(RTLD_NEXT, "writev");
    return real(fd, parts, count);
}

ssize_t sendfile(int socket, int fd, off_t *position, size_t length) {
    hang("send", fd);
    ssize_t (*real)(int, int, off_t *, size_t) = dlsym(RTLD_NEXT, "sendfile");
    return real(socket, fd, position, length);
}

int rename(const char *from, const char *to) {
    int (*real)(const char *, const char *) = dlsym(RTLD_NEXT, "rename");
    if (real(from, to)) return -1;
    int fd = open(to, O_RDONLY | O_DIRECTORY);
    if (fd >= 0) {
        hang("rename", fd);
        close(fd);
    }
    return 0;
}

static int sync_unless_broken(const char *name, int fd) {
    hang("sync", fd);
    if (!access(getenv("FAULTY_DISK_BROKEN"), F_OK) && is_ours(fd)) {
        errno = EIO;
        return -1;
    }
    int (*real)(int) = dlsym(RTLD_NEXT, name);
    return real(fd);
}

ssize_t pread64(int fd, void *buffer, size_t length, off64_t position) {
    if (!access(getenv("FAULTY_DISK_ABSURD"), F_OK) && is_ours(fd)) return length + 1;
    ssize_t (*real)(int, void *, size_t, off64_t) = dlsym(RTLD_NEXT, "pread64");
    return real(fd, buffer, length, position);
}

int fsync(int fd) { return sync_unless_broken("fsync", fd); }

int fdatasync(int fd) { return sync_unless_broken("fdatasync", fd); }

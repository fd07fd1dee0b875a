/* Preloaded into a node, to spoil the disk under $HOME/data for as long as $HOME/full or $HOME/failing exists. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define REAL(function) ((__typeof__(function) *)dlsym(RTLD_NEXT, #function))

static int is_set(const char *flag) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", getenv("HOME"), flag);
    return access(path, F_OK) == 0;
}

static int fails(int descriptor, const char *flag, int error) {
    char link[64], path[PATH_MAX] = "", data[PATH_MAX];
    if (!is_set(flag))
        return 0;
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    snprintf(data, sizeof data, "%s/data", getenv("HOME"));
    if (readlink(link, path, sizeof path - 1) < 0 || strncmp(path, data, strlen(data)) != 0)
        return 0;
    errno = error;
    return 1;
}

ssize_t write(int descriptor, const void *bytes, size_t count) {
    return fails(descriptor, "full", ENOSPC) ? -1 : REAL(write)(descriptor, bytes, count);
}

/* Half of it gets there first, as when the last free block is taken. */
ssize_t pwrite64(int descriptor, const void *bytes, size_t count, off64_t offset) {
    if (!fails(descriptor, "full", ENOSPC))
        return REAL(pwrite64)(descriptor, bytes, count, offset);
    REAL(pwrite64)(descriptor, bytes, count / 2, offset);
    errno = ENOSPC;
    return -1;
}

int statvfs(const char *path, struct statvfs *disk) {
    int outcome = REAL(statvfs)(path, disk);
    if (is_set("full"))
        disk->f_bavail = 0;
    return outcome;
}

int fsync(int descriptor) { return fails(descriptor, "failing", EIO) ? -1 : REAL(fsync)(descriptor); }

int fdatasync(int descriptor) { return fails(descriptor, "failing", EIO) ? -1 : REAL(fdatasync)(descriptor); }

/* Mounting a volume, and telling the agent which blocks of a drive are free. */
#include <errno.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <linux/fsmap.h>
#include <linux/mount.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tools.h"

#define EXT4_IOC_RESIZE_FS _IOW('f', 16, uint64_t)
#define SIZE_POLLS 3000
#define RECORDS_AT_ONCE 1024
#define RANGE_LIMIT 16000
#define SMALLEST_RANGE (64 << 10)
/* guest/drives.py relies on this. */
#define FROZEN_MILLISECONDS 30000

/* Returns a mount that has no path yet. If the filesystem is mounted already, the two share everything. */
static int new_mount(const char *device)
{
    int context = syscall(SYS_fsopen, "ext4", 0), mount;

    require(context >= 0 && syscall(SYS_fsconfig, context, FSCONFIG_SET_STRING, "source", device, 0) == 0 &&
            syscall(SYS_fsconfig, context, FSCONFIG_SET_FLAG, "noinit_itable", NULL, 0) == 0 &&
            syscall(SYS_fsconfig, context, FSCONFIG_CMD_CREATE, NULL, NULL, 0) == 0);
    require((mount = syscall(SYS_fsmount, context, 0, MOUNT_ATTR_NOATIME)) >= 0);
    return mount;
}

static int root_of(int mount)
{
    int root = openat(mount, ".", O_RDONLY | O_DIRECTORY);

    require(root >= 0);
    return root;
}

/* The kernel learns of a drive's new file a moment after Firecracker has it. */
static dev_t wait_for_size(const char *device, uint64_t bytes)
{
    struct stat about;
    uint64_t size = 0;
    int fd = open(device, O_RDONLY);

    require(fd >= 0 && fstat(fd, &about) == 0);
    for (int polls = 0; ioctl(fd, BLKGETSIZE64, &size) == 0 && size != bytes && polls < SIZE_POLLS; polls++)
        usleep(10000);
    close(fd);
    errno = ENXIO;
    require(size == bytes);
    return about.st_rdev;
}

/* Safe to repeat. */
void mount_volume(const char *device, uint64_t bytes, char *path, bool read_only)
{
    struct stat present;
    struct statfs info;

    push_path(path);
    dev_t number = wait_for_size(device, bytes);
    close(open_parent(path, 0, 0));
    require((mkdir(path, 0755) == 0 || errno == EEXIST) && stat(path, &present) == 0);
    if (present.st_dev == number)
        return;
    int mount = new_mount(device), root = root_of(mount);
    require(fstatfs(root, &info) == 0 && ioctl(root, EXT4_IOC_RESIZE_FS, &(uint64_t){bytes / info.f_bsize}) == 0);
    /* Only a new volume has this. Holders differ in their users, so anyone may write to it. */
    if (unlinkat(root, "lost+found", AT_REMOVEDIR) == 0)
        require(fchmod(root, 0777) == 0);
    close(root);
    struct mount_attr attributes = {.attr_set = read_only ? MOUNT_ATTR_RDONLY : 0};
    require(syscall(SYS_mount_setattr, mount, "", AT_EMPTY_PATH, &attributes, sizeof attributes) == 0 &&
            syscall(SYS_move_mount, mount, "", AT_FDCWD, path, MOVE_MOUNT_F_EMPTY_PATH | MOVE_MOUNT_T_SYMLINKS) == 0);
}

static void put_range(uint64_t start, uint64_t length)
{
    fwrite((uint64_t[]){start, length}, sizeof(uint64_t), 2, stdout);
}

static void put_free_ranges(int root)
{
    struct fsmap_head *map = calloc(1, fsmap_sizeof(RECORDS_AT_ONCE));
    size_t left = RANGE_LIMIT;

    if (!map)
        return;
    map->fmh_count = RECORDS_AT_ONCE;
    map->fmh_keys[1] = (struct fsmap){.fmr_device = -1, .fmr_flags = -1, .fmr_physical = -1, .fmr_owner = -1, .fmr_offset = -1};
    while (ioctl(root, FS_IOC_GETFSMAP, map) == 0 && map->fmh_entries) {
        for (struct fsmap *each = map->fmh_recs; each < map->fmh_recs + map->fmh_entries; each++) {
            bool is_free = each->fmr_flags & FMR_OF_SPECIAL_OWNER && each->fmr_owner == FMR_OWN_FREE;
            if (is_free && each->fmr_length >= SMALLEST_RANGE && left) {
                put_range(each->fmr_physical, each->fmr_length);
                left--;
            }
            if (each->fmr_flags & FMR_OF_LAST)
                return;
        }
        fsmap_advance(map);
    }
}

/* Does nothing unless fewer bytes than `threshold` are in use. Otherwise it prints the start and length of each
 * free range, and last 0 and the bytes in use. The filesystem stays frozen until stdin ends, so they stay free. */
void hold_free_ranges(const char *device, uint64_t threshold)
{
    struct statfs info;
    sigset_t all;

    push_path(device);
    int root = root_of(new_mount(device));
    require(fstatfs(root, &info) == 0);
    uint64_t used = (info.f_blocks - info.f_bfree) * info.f_bsize;
    if (used >= threshold)
        return;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    require(ioctl(root, FIFREEZE, 0) == 0);
    put_free_ranges(root);
    put_range(0, used);
    fflush(stdout);
    poll(&(struct pollfd){.fd = 0, .events = POLLIN}, 1, FROZEN_MILLISECONDS);
    require(ioctl(root, FITHAW, 0) == 0);
}

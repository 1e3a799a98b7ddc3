/* Replacing a file's content, while keeping its owner, attributes and hard links.
 *
 * The content is staged under a temporary name, so the old file stays until the new one is complete. The
 * staged file then gets the old one's attributes, and is renamed over it. If the old file has hard links or
 * is a mount point, the content is copied into it instead.
 */
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <time.h>
#include <unistd.h>

#include "tools.h"

#define SYMLINK_LIMIT 40
#define INHERITED_ACL "system.posix_acl_access"

/* One thing is staged at a time. */
static char partial[64], name[PATH_MAX];
static int parent = -1;
static bool followed_symlink;

static void remove_partial(void)
{
    unlinkat(parent, partial, 0);
}

static void refuse_if(bool condition, int cause)
{
    errno = cause;
    require(!condition);
}

static void set_target(int directory, const char *path)
{
    if (!*partial)
        atexit(remove_partial);
    /* The name tells a watcher whether the rename creates a file. */
    const char *suffix = faccessat(directory, path, F_OK, 0) == 0 ? REPLACES_SUFFIX : "";
    snprintf(partial, sizeof partial, PARTIAL_PREFIX "%x-%lx%s", (unsigned)getpid(), (unsigned long)time(NULL), suffix);
    close(parent);
    require((parent = dup(directory)) >= 0);
    snprintf(name, sizeof name, "%s", path);
    followed_symlink = false;
}

/* Returns whether the target exists. Refuses what a rename must not replace, such as /dev/null. */
static bool stat_target(struct stat *info)
{
    if (fstatat(parent, name, info, AT_SYMLINK_NOFOLLOW) != 0) {
        require(errno == ENOENT);
        return false;
    }
    refuse_if(S_ISDIR(info->st_mode), EISDIR);
    refuse_if(!S_ISREG(info->st_mode) && !S_ISLNK(info->st_mode), EOPNOTSUPP);
    return true;
}

/* We run as root, so do as fs.protected_symlinks does: refuse another user's link in a place like /tmp. */
static void follow_symlink(const struct stat *link, uid_t writer)
{
    struct stat directory;
    require(fstat(parent, &directory) == 0);
    bool is_shared = directory.st_mode & S_ISVTX && directory.st_mode & S_IWOTH;
    refuse_if(is_shared && link->st_uid && link->st_uid != writer && link->st_uid != directory.st_uid, EACCES);

    char target[PATH_MAX] = "";
    require(readlinkat(parent, name, target, sizeof target - 1) > 0);
    char *slash = strrchr(target, '/');
    strcpy(name, slash ? slash + 1 : target);
    refuse_if(!*name, EISDIR);
    int next = openat(parent, dirname(target), O_RDONLY | O_DIRECTORY);
    require(next >= 0);
    close(parent);
    parent = next;
    followed_symlink = true;
}

int stage_file(int directory, const char *path, uid_t writer)
{
    set_target(directory, path);
    struct stat info;
    for (int hops = 0; stat_target(&info) && S_ISLNK(info.st_mode); hops++) {
        refuse_if(hops == SYMLINK_LIMIT, ELOOP);
        follow_symlink(&info, writer);
    }
    int staged = openat(parent, partial, O_RDWR | O_CREAT | O_EXCL, 0600);
    require(staged >= 0);
    return staged;
}

static void copy_xattrs(int source, int target)
{
    static char names[XATTR_LIST_MAX], value[XATTR_SIZE_MAX];
    ssize_t length = flistxattr(source, names, sizeof names);
    require(length >= 0 || errno == ENOTSUP);
    for (ssize_t at = 0; at < length; at += strlen(names + at) + 1) {
        /* That describes the old content. */
        if (is_metadata(names + at))
            continue;
        ssize_t size = fgetxattr(source, names + at, value, sizeof value);
        require(size >= 0 && fsetxattr(target, names + at, value, size, 0) == 0);
    }
}

/* In this order, since a new owner clears capabilities and setuid bits, and an ACL sets the mode. */
static void set_attributes(int fd, const struct attributes *wanted, int xattr_source)
{
    require(fchown(fd, wanted->uid, wanted->gid) == 0);
    if (xattr_source >= 0) {
        fremovexattr(fd, INHERITED_ACL);
        copy_xattrs(xattr_source, fd);
    }
    struct timespec times[2] = {{.tv_nsec = UTIME_NOW}, wanted->modified};
    require(fchmod(fd, wanted->mode) == 0 && futimens(fd, times) == 0);
}

/* Space is allocated first, so that a full disk leaves the old content. */
static void copy_into_place(int staged, const struct attributes *wanted)
{
    off_t size = lseek(staged, 0, SEEK_END);
    int fd = openat(parent, name, O_WRONLY | O_NOFOLLOW | O_NONBLOCK);
    require(fd >= 0 && lseek(staged, 0, SEEK_SET) == 0);
    require(!size || fallocate(fd, FALLOC_FL_KEEP_SIZE, 0, size) == 0 || errno == EOPNOTSUPP);
    require(copy(staged, fd) && ftruncate(fd, size) == 0);
    set_attributes(fd, wanted, staged);
    flush(fd);
    close(fd);
    remove_partial();
}

static void replace(int staged, struct attributes wanted, const struct stat *old)
{
    int fd = openat(parent, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK);
    require(fd >= 0);
    if (wanted.mode == KEEP_MODE)
        wanted.mode = old->st_mode & 07777;
    if (wanted.keeps_owner) {
        wanted.uid = old->st_uid;
        wanted.gid = old->st_gid;
    }
    set_attributes(staged, &wanted, fd);
    close(fd);
    /* Otherwise a crash could leave neither content. */
    flush(staged);
    if (old->st_nlink <= 1) {
        if (renameat(parent, partial, parent, name) == 0)
            return;
        require(errno == EBUSY); /* It is a mount point. */
    }
    copy_into_place(staged, &wanted);
}

/* The caller flushes the directory that it named. */
void commit_file(int staged, struct attributes wanted)
{
    struct stat old;
    if (stat_target(&old)) {
        replace(staged, wanted, &old);
    } else {
        wanted.mode = wanted.mode == KEEP_MODE ? 0644 : wanted.mode;
        set_attributes(staged, &wanted, -1);
        require(renameat(parent, partial, parent, name) == 0);
        flush_later(staged);
    }
    require(close(staged) == 0);
    if (followed_symlink)
        flush_later(parent);
}

void put_symlink(int directory, const char *path, const char *target, uid_t uid, gid_t gid)
{
    struct stat old;
    set_target(directory, path);
    stat_target(&old);
    require(symlinkat(target, parent, partial) == 0 && fchownat(parent, partial, uid, gid, AT_SYMLINK_NOFOLLOW) == 0 &&
            renameat(parent, partial, parent, name) == 0);
}

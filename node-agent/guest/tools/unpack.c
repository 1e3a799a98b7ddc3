/* A file or a tree, from stdin. Each file gets its name only when it is whole. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "tools.h"

static uid_t owner;
static gid_t group;
static char piece[PIECE_LIMIT + 1];
static char partial[40];
static int partial_parent = -1;

static void remove_partial(void)
{
    unlinkat(partial_parent, partial, 0);
}

static void require_well_formed(bool is)
{
    errno = EPROTO;
    require(is);
}

static void get(void *data, size_t length)
{
    require_well_formed(fread(data, 1, length, stdin) == length);
}

static struct entry get_entry(char name[NAME_MAX + 1])
{
    struct entry entry;
    get(&entry, sizeof entry);
    require_well_formed(entry.name_length <= NAME_MAX);
    get(name, entry.name_length);
    name[entry.name_length] = '\0';
    require_well_formed(strcspn(name, "/") == entry.name_length && strcmp(name, ".."));
    return entry;
}

static size_t get_piece(void)
{
    uint32_t length;
    get(&length, sizeof length);
    require_well_formed(length <= PIECE_LIMIT);
    get(piece, length);
    return length;
}

/* The owner comes first, since changing it clears a setuid bit. */
static void describe(int fd, const struct entry *entry)
{
    struct timespec times[2] = {{.tv_nsec = UTIME_NOW}, {.tv_sec = entry->modified}};
    require(fchown(fd, owner, group) == 0 && fchmod(fd, entry->mode) == 0 && futimens(fd, times) == 0);
}

static void unpack_file(int parent, const char *path, struct entry entry)
{
    struct stat old;
    if (entry.mode == KEEP_MODE)
        entry.mode = fstatat(parent, path, &old, 0) == 0 ? old.st_mode & 0777 : 0644;
    int fd = openat(parent, partial, O_WRONLY | O_CREAT | O_EXCL, 0600);
    require(fd >= 0);
    for (size_t length; (length = get_piece());)
        require(write_all(fd, piece, length));
    describe(fd, &entry);
    require(close(fd) == 0);
}

static void unpack_symlink(int parent)
{
    piece[get_piece()] = '\0';
    require(symlinkat(piece, parent, partial) == 0 &&
            fchownat(parent, partial, owner, group, AT_SYMLINK_NOFOLLOW) == 0);
    require_well_formed(!get_piece());
}

static void unpack_entry(int parent, const char *path, const struct entry *entry)
{
    if (entry->kind == KIND_DIRECTORY) {
        bool is_new = mkdirat(parent, path, 0700) == 0;
        require(is_new || errno == EEXIST);
        int fd = openat(parent, path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW);
        require(fd >= 0);
        /* Now, since a second try would leave it as it is. And at the end, for its time. */
        if (is_new)
            describe(fd, entry);
        char name[NAME_MAX + 1];
        for (struct entry child; (child = get_entry(name)).kind != KIND_END; leave()) {
            enter(name);
            unpack_entry(fd, name, &child);
        }
        if (is_new)
            describe(fd, entry);
        close(fd);
        return;
    }
    require_well_formed(entry->kind == KIND_FILE || entry->kind == KIND_SYMLINK);
    /* Such as /dev/null, which the rename would replace. */
    struct stat old;
    bool is_special = fstatat(parent, path, &old, AT_SYMLINK_NOFOLLOW) == 0 && !S_ISREG(old.st_mode) &&
                      !S_ISLNK(old.st_mode) && !S_ISDIR(old.st_mode);
    errno = EOPNOTSUPP;
    require(!is_special);
    partial_parent = parent;
    if (entry->kind == KIND_FILE)
        unpack_file(parent, path, *entry);
    else
        unpack_symlink(parent);
    require(renameat(parent, partial, parent, path) == 0);
}

/* Opens the directory that `path` names up to its last slash, and makes what is missing of it. */
int open_parent(char *path, uid_t uid, gid_t gid)
{
    int parent = open(*path == '/' ? "/" : ".", O_PATH);
    for (char *slash; (slash = strchr(path, '/')); path = slash + 1) {
        if (slash == path)
            continue;
        *slash = '\0';
        bool is_new = mkdirat(parent, path, 0755) == 0;
        bool ready = is_new ? fchownat(parent, path, uid, gid, AT_SYMLINK_NOFOLLOW) == 0 : errno == EEXIST;
        int next = ready ? openat(parent, path, O_PATH | O_DIRECTORY) : -1;
        *slash = '/';
        require(next >= 0);
        close(parent);
        parent = next;
    }
    return parent;
}

/* As `cp -r` does: into the destination if that is a directory, and otherwise under its name. */
void unpack(char *destination, uid_t uid, gid_t gid)
{
    static char buffer[2 * PIECE_LIMIT];
    setvbuf(stdin, buffer, _IOFBF, sizeof buffer);
    fcntl(STDIN_FILENO, F_SETPIPE_SZ, sizeof buffer);
    /* An abandoned upload ends with its input, so that it can clear up. */
    signal(SIGHUP, SIG_IGN);
    owner = uid;
    group = gid;
    snprintf(partial, sizeof partial, PARTIAL_PREFIX "%x-%lx", (unsigned)getpid(), (unsigned long)time(NULL));
    atexit(remove_partial);

    enter(destination);
    char name[NAME_MAX + 1];
    struct entry top = get_entry(name);
    int parent = open_parent(destination, uid, gid);
    int directory = open(destination, O_PATH | O_DIRECTORY);
    if (directory < 0) {
        unpack_entry(parent, basename(destination), &top);
        return;
    }
    errno = EISDIR;
    require(*name);
    enter(name);
    unpack_entry(directory, name, &top);
}

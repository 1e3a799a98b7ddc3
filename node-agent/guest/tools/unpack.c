/* Reads a file or a tree from stdin, and writes it to the filesystem. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tools.h"

static uid_t owner;
static gid_t group;
static char piece[PIECE_LIMIT + 1];

static void require_well_formed(bool condition)
{
    errno = EPROTO;
    require(condition);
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

static void set_directory_attributes(int fd, const struct entry *entry)
{
    struct timespec times[2] = {{.tv_nsec = UTIME_NOW}, {.tv_sec = entry->modified}};
    require(fchown(fd, owner, group) == 0 && fchmod(fd, entry->mode) == 0 && futimens(fd, times) == 0);
}

static void unpack_file(int parent, const char *path, const struct entry *entry)
{
    int staged = stage_file(parent, path, owner);
    for (size_t length; (length = get_piece());)
        require(write_all(staged, piece, length));
    /* Unnamed content has no source file, so it gets our time. The client's could hide the edit from make. */
    struct timespec modified = {entry->modified, entry->name_length ? 0 : UTIME_NOW};
    commit_file(staged, (struct attributes){entry->mode, owner, group, .keeps_owner = true, modified});
}

static void unpack_symlink(int parent, const char *path)
{
    piece[get_piece()] = '\0';
    put_symlink(parent, path, piece, owner, group);
    require_well_formed(!get_piece());
}

static void unpack_entry(int parent, const char *path, const struct entry *entry)
{
    if (entry->kind == KIND_DIRECTORY) {
        bool is_new = mkdirat(parent, path, 0700) == 0;
        require(is_new || errno == EEXIST);
        int fd = openat(parent, path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW);
        require(fd >= 0);
        /* Set them now, since a retry would find that it exists, and again at the end for its mtime. */
        if (is_new)
            set_directory_attributes(fd, entry);
        char name[NAME_MAX + 1];
        for (struct entry child; (child = get_entry(name)).kind != KIND_END; pop_path()) {
            push_path(name);
            unpack_entry(fd, name, &child);
        }
        if (is_new)
            set_directory_attributes(fd, entry);
        flush_later(fd);
        close(fd);
    } else if (entry->kind == KIND_FILE) {
        unpack_file(parent, path, entry);
    } else {
        require_well_formed(entry->kind == KIND_SYMLINK);
        unpack_symlink(parent, path);
    }
}

/* Opens the directory that `path` names up to its last slash, and makes what is missing of it. */
int open_parent(char *path, uid_t uid, gid_t gid)
{
    int parent = open(*path == '/' ? "/" : ".", O_RDONLY);
    for (char *slash; (slash = strchr(path, '/')); path = slash + 1) {
        if (slash == path)
            continue;
        *slash = '\0';
        bool is_new = mkdirat(parent, path, 0755) == 0;
        bool ready = is_new ? fchownat(parent, path, uid, gid, AT_SYMLINK_NOFOLLOW) == 0 : errno == EEXIST;
        int next = ready ? openat(parent, path, O_RDONLY | O_DIRECTORY) : -1;
        *slash = '/';
        require(next >= 0);
        if (is_new)
            flush_later(parent);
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
    /* Let an abandoned upload end at the end of its input, so that it removes its staged file. */
    signal(SIGHUP, SIG_IGN);
    owner = uid;
    group = gid;

    push_path(destination);
    char name[NAME_MAX + 1];
    struct entry top = get_entry(name);
    int parent = open_parent(destination, uid, gid);
    int directory = open(destination, O_RDONLY | O_DIRECTORY);
    if (directory < 0) {
        unpack_entry(parent, basename(destination), &top);
        flush_later(parent);
        return;
    }
    errno = EISDIR;
    require(*name);
    push_path(name);
    unpack_entry(directory, name, &top);
    flush_later(directory);
}

/* Writes a file from a sandbox's spec, with the owner that the spec gives. Stdin has only the content. */
void install_file(char *path, size_t length, mode_t mode, uid_t uid, gid_t gid)
{
    signal(SIGHUP, SIG_IGN);
    push_path(path);
    int parent = open_parent(path, uid, gid), staged = stage_file(parent, basename(path), uid);
    for (size_t part; (part = MIN(length, PIECE_LIMIT)); length -= part) {
        get(piece, part);
        require(write_all(staged, piece, part));
    }
    commit_file(staged, (struct attributes){mode, uid, gid, .keeps_owner = false, {.tv_nsec = UTIME_NOW}});
    flush_later(parent);
}

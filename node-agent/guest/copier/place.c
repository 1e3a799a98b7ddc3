/* Reads entries from stdin, and writes each at its absolute path. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

#include "copier.h"

/* A directory with this mode is only made if it is missing. */
#define IF_MISSING KEEP_MODE

static char piece[PIECE_LIMIT + 1], xattrs[XATTRS_LIMIT];
/* For files that come with no time. They all get the same, so that make sees none as newer. */
static time_t began;

static void get(void *data, size_t length, size_t limit)
{
    errno = EPROTO;
    require(length <= limit && fread(data, 1, length, stdin) == length);
}

static void make_directories(char *path, const struct record *record)
{
    for (char *slash = path + 1;; slash++) {
        char was = *(slash = strchrnul(slash, '/'));
        *slash = '\0';
        require(mkdir(path, 0755) == 0 ? lchown(path, record->uid, record->gid) == 0 : errno == EEXIST);
        if (!(*slash = was))
            return;
    }
}

static void make_parents(char *path, const struct record *record)
{
    char *slash = strrchr(path, '/');
    *slash = '\0';
    if (*path && access(path, F_OK) != 0)
        make_directories(path, record);
    *slash = '/';
}

/* One that is a symlink to a directory stays so, as /bin does in most images. */
static void place_directory(char *path, const struct record *record)
{
    struct stat info;
    if (record->mode != IF_MISSING && (stat(path, &info) != 0 || !S_ISDIR(info.st_mode)))
        unlink(path);
    make_directories(path, record);
    require(stat(path, &info) == 0);
    errno = ENOTDIR;
    require(S_ISDIR(info.st_mode) && lstat(path, &info) == 0);
    if (record->mode != IF_MISSING && S_ISDIR(info.st_mode)) {
        require(chown(path, record->uid, record->gid) == 0 && chmod(path, record->mode) == 0);
        set_xattrs(path, xattrs, record->xattrs_length);
    }
}

static void place_file(const char *path, const struct record *record)
{
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL, 0600);
    require(fd >= 0);
    for (uint64_t left = record->size, length; (length = MIN(left, PIECE_LIMIT)); left -= length) {
        get(piece, length, PIECE_LIMIT);
        require(write_all(fd, piece, length));
    }
    struct timespec times[2] = {{.tv_nsec = UTIME_NOW}, {.tv_sec = record->modified ?: began}};
    /* In this order, since a new owner clears the setuid bit. */
    require(fchown(fd, record->uid, record->gid) == 0 && fchmod(fd, record->mode) == 0);
    require(futimens(fd, times) == 0 && close(fd) == 0);
}

static void place_symlink(const char *path, const struct record *record)
{
    get(piece, record->size, PATH_MAX);
    piece[record->size] = '\0';
    require(symlink(piece, path) == 0 && lchown(path, record->uid, record->gid) == 0);
}

void place_entries(void)
{
    static char buffer[2 * PIECE_LIMIT], path[PATH_MAX + 1];
    began = time(NULL);
    setvbuf(stdin, buffer, _IOFBF, sizeof buffer);
    fcntl(STDIN_FILENO, F_SETPIPE_SZ, sizeof buffer);
    for (struct record record; fread(&record, sizeof record, 1, stdin); pop_path()) {
        get(path, record.path_length, PATH_MAX);
        path[record.path_length] = '\0';
        push_path(path);
        get(xattrs, record.xattrs_length, XATTRS_LIMIT);
        errno = EPROTO;
        require(*path == '/');
        if (record.kind == KIND_DIRECTORY) {
            place_directory(path, &record);
            continue;
        }
        make_parents(path, &record);
        require(unlink(path) == 0 || errno == ENOENT);
        (record.kind == KIND_FILE ? place_file : place_symlink)(path, &record);
        /* Last, since a write or a new owner clears a file's capabilities. */
        set_xattrs(path, xattrs, record.xattrs_length);
    }
}

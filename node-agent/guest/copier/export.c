/* Writes what matches a pattern to stdout, with all that is below it. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

#include "copier.h"

static dev_t root_device;
static char piece[PIECE_LIMIT];

static void put_record(const char *path, enum kind kind, const struct stat *info, uint64_t size)
{
    static char xattrs[XATTRS_LIMIT];
    uint32_t length = get_xattrs(*path ? path : "/", kind != KIND_SYMLINK, xattrs);
    struct record record = {
        kind, info->st_mode & 07777, strlen(path), length, info->st_uid, info->st_gid, info->st_mtime, size,
    };
    fwrite(&record, sizeof record, 1, stdout);
    fputs(path, stdout);
    fwrite(xattrs, 1, length, stdout);
}

static void put_file(const char *path, const struct stat *info)
{
    int fd = open(path, O_RDONLY);
    require(fd >= 0);
    put_record(path, KIND_FILE, info, info->st_size);
    for (ssize_t left = info->st_size, length; left; left -= length) {
        require((length = read(fd, piece, MIN(left, PIECE_LIMIT))) > 0);
        fwrite(piece, 1, length, stdout);
    }
    close(fd);
}

/* Calls `visit` for each entry whose name matches. In order of name, so that the stream is the same each time. */
static void each_child(const char *path, const char *pattern, void (*visit)(const char *, const char *), const char *rest)
{
    struct dirent **children;
    int count = scandir(*path ? path : "/", &children, NULL, alphasort);
    for (int i = 0; i < count; free(children[i++])) {
        char *name = children[i]->d_name, *child;
        if (!strcmp(name, ".") || !strcmp(name, "..") || fnmatch(pattern, name, FNM_NOESCAPE))
            continue;
        require(asprintf(&child, "%s/%s", path, name) > 0);
        visit(child, rest);
        free(child);
    }
    if (count >= 0)
        free(children);
}

/* A symlink is followed only at the top. Devices, sockets and the content of other mounts are left out. */
static void put_tree(const char *path, const char *is_top)
{
    struct stat info;
    const char *whole = *path ? path : "/";
    push_path(whole);
    require((is_top ? stat : lstat)(whole, &info) == 0);
    if (S_ISREG(info.st_mode))
        put_file(path, &info);
    if (S_ISLNK(info.st_mode)) {
        ssize_t length = readlink(path, piece, PATH_MAX);
        require(length > 0);
        put_record(path, KIND_SYMLINK, &info, length);
        fwrite(piece, 1, length, stdout);
    }
    bool is_entered = S_ISDIR(info.st_mode) && info.st_dev == root_device;
    if (is_entered)
        put_record(path, KIND_DIRECTORY, &info, 0);
    pop_path();
    if (is_entered)
        each_child(path, "*", put_tree, NULL);
}

/* Unlike glob(3), this needs no NSS. */
static void descend(const char *path, const char *pattern)
{
    pattern += strspn(pattern, "/");
    if (!*pattern)
        return put_tree(path, pattern);
    char *first = strndup(pattern, strcspn(pattern, "/"));
    require(first);
    each_child(path, first, descend, pattern + strlen(first));
    free(first);
}

void export_matches(const char *pattern)
{
    static char buffer[2 * PIECE_LIMIT];
    struct stat root;
    setvbuf(stdout, buffer, _IOFBF, sizeof buffer);
    fcntl(STDOUT_FILENO, F_SETPIPE_SZ, sizeof buffer);
    require(stat("/", &root) == 0);
    root_device = root.st_dev;
    descend("", pattern);
}

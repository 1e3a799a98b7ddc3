/* Writes a file or a tree to stdout. */
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tools.h"

static char piece[PIECE_LIMIT];

static void put(const void *data, size_t length)
{
    require(fwrite(data, 1, length, stdout) == length);
}

static void put_entry(enum kind kind, const char *name, const struct stat *info)
{
    struct entry entry = {kind, info->st_mode & 07777, strlen(name), info->st_mtime};
    put(&entry, sizeof entry);
    put(name, entry.name_length);
}

static bool put_piece(ssize_t length)
{
    require(length >= 0);
    put(&(uint32_t){length}, sizeof(uint32_t));
    put(piece, length);
    return length > 0;
}

/* Returns false for a device, a socket or a FIFO, which is left out. */
static bool pack_entry(int parent, const char *path, const char *name, bool follow)
{
    struct stat info;
    require(fstatat(parent, path, &info, follow ? 0 : AT_SYMLINK_NOFOLLOW) == 0);
    if (S_ISLNK(info.st_mode)) {
        put_entry(KIND_SYMLINK, name, &info);
        if (put_piece(readlinkat(parent, path, piece, sizeof piece)))
            put_piece(0);
        return true;
    }
    if (!S_ISREG(info.st_mode) && !S_ISDIR(info.st_mode)) {
        print_error("left out: not a file, a directory or a symlink");
        return false;
    }
    int fd = openat(parent, path, O_RDONLY | O_NONBLOCK | (follow ? 0 : O_NOFOLLOW));
    require(fd >= 0);
    if (S_ISREG(info.st_mode)) {
        put_entry(KIND_FILE, name, &info);
        while (put_piece(read(fd, piece, sizeof piece)))
            ;
        close(fd);
        return true;
    }
    put_entry(KIND_DIRECTORY, name, &info);
    struct dirent **children;
    int count = scandirat(fd, ".", &children, NULL, NULL);
    require(count >= 0);
    for (int i = 0; i < count; free(children[i++])) {
        const char *child = children[i]->d_name;
        if (strcmp(child, ".") && strcmp(child, "..")) {
            push_path(child);
            pack_entry(fd, child, child, false);
            pop_path();
        }
    }
    free(children);
    close(fd);
    put_entry(KIND_END, "", &info);
    return true;
}

void pack(const char *path)
{
    static char buffer[2 * PIECE_LIMIT];
    setvbuf(stdout, buffer, _IOFBF, sizeof buffer);
    fcntl(STDOUT_FILENO, F_SETPIPE_SZ, sizeof buffer);
    push_path(path);
    if (!pack_entry(AT_FDCWD, path, "", true))
        exit(1);
    require(fflush(stdout) == 0);
}

/* An SFTP server for scp and editors, since few images have one. A handle is a file descriptor. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "packet.h"
#include "tools.h"

enum request {
    INIT = 1, OPEN = 3, CLOSE, READ, WRITE, LSTAT, FSTAT, SETSTAT, FSETSTAT, OPENDIR, READDIR, REMOVE, MKDIR, RMDIR,
    REALPATH, STAT, RENAME, READLINK, SYMLINK, EXTENDED = 200
};
enum reply { VERSION = 2, STATUS = 101, HANDLE, DATA, NAME, ATTRS };
enum status { OK, END_OF_FILE, NO_SUCH_FILE, PERMISSION_DENIED, FAILURE, UNSUPPORTED = 8 };
enum { TO_READ = 1, TO_WRITE = 2, TO_APPEND = 4, TO_CREATE = 8, TO_TRUNCATE = 16, ONLY_NEW = 32 };

#define REPLACING_RENAME "posix-rename@openssh.com"

static uint32_t id;

static void reply_status(enum status status, const char *message)
{
    begin_reply(STATUS, id);
    put_u32(status);
    put_text(message);
    put_text("en");
}

static void reply_outcome(bool succeeded)
{
    int cause = succeeded ? 0 : errno;
    bool is_missing = cause == ENOENT || cause == ENOTDIR, is_denied = cause == EACCES || cause == EPERM;
    reply_status(succeeded ? OK : is_missing ? NO_SUCH_FILE : is_denied ? PERMISSION_DENIED : FAILURE, strerror(cause));
}

static void reply_handle(int fd)
{
    if (fd < 0)
        return reply_outcome(false);
    begin_reply(HANDLE, id);
    put_bytes(&fd, sizeof fd);
}

static int take_handle(void)
{
    int fd = -1;
    uint32_t length;
    const char *bytes = take_bytes(&length);
    if (length == sizeof fd)
        memcpy(&fd, bytes, sizeof fd);
    return fd > STDERR_FILENO ? fd : -1;
}

static const char *take_handle_as_path(void)
{
    static char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", take_handle());
    return path;
}

static void reply_attributes(const char *path, int flags)
{
    struct stat info;
    if (fstatat(AT_FDCWD, path, &info, flags) != 0)
        return reply_outcome(false);
    begin_reply(ATTRS, id);
    put_attributes(&info);
}

static void reply_name(const char *name)
{
    if (!name)
        return reply_outcome(false);
    begin_reply(NAME, id);
    put_u32(1);
    put_text(name);
    put_text(name);
    put_u32(0);
}

static void open_file(const char *path)
{
    uint32_t wish = take_u32();
    struct changes initial = take_changes();
    int flags = !(wish & TO_WRITE) ? O_RDONLY : wish & TO_READ ? O_RDWR : O_WRONLY;
    flags |= (wish & TO_APPEND ? O_APPEND : 0) | (wish & TO_CREATE ? O_CREAT : 0) | (wish & TO_TRUNCATE ? O_TRUNC : 0) |
             (wish & ONLY_NEW ? O_EXCL : 0);
    reply_handle(open(path, flags | O_NOCTTY, initial.flags & HAS_MODE ? initial.mode : 0666));
}

static void read_file(int fd)
{
    static char data[SFTP_DATA_LIMIT];
    uint64_t offset = take_u64();
    uint32_t wanted = take_u32();
    ssize_t length = pread(fd, data, MIN(wanted, sizeof data), offset);
    if (length <= 0)
        return length ? reply_outcome(false) : reply_status(END_OF_FILE, "");
    begin_reply(DATA, id);
    put_bytes(data, length);
}

static void write_file(int fd)
{
    uint32_t length;
    uint64_t offset = take_u64();
    const char *data = take_bytes(&length);
    reply_outcome((lseek(fd, offset, SEEK_SET) >= 0 || errno == ESPIPE) && write_all(fd, data, length));
}

static void change(const char *path)
{
    struct changes to = take_changes();
    const struct timespec times[] = {{.tv_sec = to.accessed}, {.tv_sec = to.modified}};
    reply_outcome((!(to.flags & HAS_SIZE) || truncate(path, to.size) == 0) &&
                  (!(to.flags & HAS_OWNER) || chown(path, to.uid, to.gid) == 0) &&
                  (!(to.flags & HAS_MODE) || chmod(path, to.mode) == 0) &&
                  (!(to.flags & HAS_TIMES) || utimensat(AT_FDCWD, path, times, 0) == 0));
}

/* Each name comes with a line as `ls -l` prints it, which clients show. */
static void put_entry(int directory, const char *name)
{
    char mode[] = "-rwxrwxrwx", day[16], line[NAME_MAX + 128];
    struct stat info = {0};
    fstatat(directory, name, &info, AT_SYMLINK_NOFOLLOW);
    mode[0] = "?pc?d?b?-?l?s???"[info.st_mode >> 12 & 15];
    for (int bit = 0; bit < 9; bit++)
        if (!(info.st_mode >> bit & 1))
            mode[9 - bit] = '-';
    strftime(day, sizeof day, "%b %e %H:%M", gmtime(&info.st_mtime) ?: &(struct tm){0});
    snprintf(line, sizeof line, "%s %3lu %-8u %-8u %8ld %s %s", mode, info.st_nlink, info.st_uid, info.st_gid,
             info.st_size, day, name);
    put_text(name);
    put_text(line);
    put_attributes(&info);
}

static void read_directory(int fd)
{
    static _Alignas(struct dirent64) char entries[16 << 10];
    ssize_t length = getdents64(fd, entries, sizeof entries);
    if (length <= 0)
        return length ? reply_outcome(false) : reply_status(END_OF_FILE, "");
    uint32_t count = 0;
    for (ssize_t at = 0; at < length; at += ((struct dirent64 *)(entries + at))->d_reclen)
        count++;
    begin_reply(NAME, id);
    put_u32(count);
    for (ssize_t at = 0; at < length; at += ((struct dirent64 *)(entries + at))->d_reclen)
        put_entry(fd, ((struct dirent64 *)(entries + at))->d_name);
}

/* Clients also ask about a file that they are about to make. */
static const char *resolved(const char *path)
{
    static char result[2 * PATH_MAX];
    char parent[PATH_MAX];
    if (realpath(*path ? path : ".", result))
        return result;
    if (errno != ENOENT || !realpath(dirname(strdupa(path)), parent))
        return NULL;
    snprintf(result, sizeof result, "%s/%s", parent[1] ? parent : "", basename(strdupa(path)));
    return result;
}

static void answer_about_path(enum request request, const char *path)
{
    char target[PATH_MAX] = "";
    struct changes initial;
    switch (request) {
    case OPEN: return open_file(path);
    case OPENDIR: return reply_handle(open(path, O_RDONLY | O_DIRECTORY));
    case STAT: return reply_attributes(path, 0);
    case LSTAT: return reply_attributes(path, AT_SYMLINK_NOFOLLOW);
    case SETSTAT: return change(path);
    case REMOVE: return reply_outcome(unlink(path) == 0);
    case RMDIR: return reply_outcome(rmdir(path) == 0);
    case REALPATH: return reply_name(resolved(path));
    case READLINK: return reply_name(readlink(path, target, sizeof target - 1) > 0 ? target : NULL);
    case RENAME: return reply_outcome(renameat2(AT_FDCWD, path, AT_FDCWD, take_text(), RENAME_NOREPLACE) == 0);
    /* In OpenSSH's order, which is the reverse of the draft's. */
    case SYMLINK: return reply_outcome(symlink(path, take_text()) == 0);
    case MKDIR:
        initial = take_changes();
        return reply_outcome(mkdir(path, initial.flags & HAS_MODE ? initial.mode : 0777) == 0);
    default: return reply_status(UNSUPPORTED, "");
    }
}

static void answer_extended(const char *name)
{
    if (strcmp(name, REPLACING_RENAME))
        return reply_status(UNSUPPORTED, "");
    const char *source = take_text();
    reply_outcome(rename(source, take_text()) == 0);
}

static void answer(enum request request)
{
    switch (request) {
    case INIT:
        begin_reply(VERSION, 3);
        put_text(REPLACING_RENAME);
        return put_text("1");
    case CLOSE: return reply_outcome(close(take_handle()) == 0);
    case READ: return read_file(take_handle());
    case WRITE: return write_file(take_handle());
    case READDIR: return read_directory(take_handle());
    case FSTAT: return reply_attributes(take_handle_as_path(), 0);
    case FSETSTAT: return change(take_handle_as_path());
    case EXTENDED: return answer_extended(take_text());
    default: return answer_about_path(request, take_text());
    }
}

void serve_sftp(void)
{
    push_path("sftp");
    require(chdir(getenv("HOME") ?: "/") == 0 || chdir("/") == 0);
    for (enum request request; (request = receive_request()); send_reply()) {
        id = take_u32();
        answer(request);
    }
}

/* Small wrappers around system calls. */
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "init.h"

/* Exits on failure. That ends the VM, and the agent then reports the console's last lines. */
void must(bool succeeded, const char *what)
{
    if (!succeeded)
        err(1, "cannot %s", what);
}

void close_if_open(int *fd)
{
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
}

/* Writes a control file. It may be missing, since the guest's user can unmount /proc or /sys. */
void write_text(const char *path, const char *text)
{
    int fd = open(path, O_WRONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd >= 0 && write(fd, text, strlen(text)) < 0)
        warn("cannot write %s", path);
    close_if_open(&fd);
}

void make_parents(char *path, uid_t uid, gid_t gid)
{
    for (char *slash = strchr(path, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(path, 0755) == 0 && lchown(path, uid, gid) != 0)
            warn("cannot give %s its owner", path);
        *slash = '/';
    }
}

bool mount_at(const char *target, const char *source, const char *type, unsigned long flags, const char *options)
{
    char directory[64];
    snprintf(directory, sizeof directory, "%s/", target);
    make_parents(directory, 0, 0);
    return mount(source, target, type, flags, options) == 0;
}

/* For a source that has no path any more. */
void bind_at(const char *target, int directory, const char *name)
{
    char source[64];
    snprintf(source, sizeof source, "/proc/self/fd/%d/%s", directory, name);
    if (!mount_at(target, source, NULL, MS_BIND | MS_REC, NULL))
        warn("cannot mount %s", target);
}

int64_t now_milliseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

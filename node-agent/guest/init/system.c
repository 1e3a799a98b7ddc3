/* Small wrappers around system calls. */
#include <err.h>
#include <fcntl.h>
#include <string.h>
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

int64_t now_milliseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

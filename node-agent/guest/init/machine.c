/* Requests about the machine as a whole: its clock, randomness, name and files. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/random.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <termios.h>
#include <time.h>
#include <unistd.h>

#include "init.h"

/* Opened once, at the first boot, so that nothing done to /dev later can leave two forks alike. */
static int random_device = -1;

static bool reseed(const struct renew_request *renew)
{
    struct {
        int bits, bytes;
        uint8_t data[sizeof renew->entropy];
    } pool = {.bits = 8 * sizeof pool.data, .bytes = sizeof pool.data};
    memcpy(pool.data, renew->entropy, sizeof pool.data);
    if (random_device < 0)
        random_device = open("/dev/urandom", O_RDONLY | O_CLOEXEC);
    return ioctl(random_device, RNDADDENTROPY, &pool) == 0 && ioctl(random_device, RNDRESEEDCRNG) == 0;
}

/* A snapshot in the middle of a write can lose the serial port's interrupt, and the console would then
 * block its writers for ever. Starting the output anew needs no interrupt. */
static void restart_console(void)
{
    int unsent;
    if (ioctl(STDERR_FILENO, TIOCOUTQ, &unsent) == 0 && unsent) {
        tcflow(STDERR_FILENO, TCOOFF);
        tcflow(STDERR_FILENO, TCOON);
    }
}

int handle_renew(struct request *request, struct reply *reply)
{
    (void)reply;
    struct renew_request renew;
    const char *hostname;
    if (!TAKE(request, renew) || !(hostname = take_string(request)))
        return EINVAL;
    struct timespec now = {renew.unix_nanoseconds / 1000000000, renew.unix_nanoseconds % 1000000000};
    if (clock_settime(CLOCK_REALTIME, &now) != 0 || !reseed(&renew) ||
        sethostname(hostname, strlen(hostname)) != 0)
        return errno;
    restart_console();
    return 0;
}

int handle_read_file(struct request *request, struct reply *reply)
{
    uint64_t offset;
    const char *path;
    if (!TAKE(request, offset) || !(path = take_string(request)))
        return EINVAL;
    int fd = open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    if (fd < 0)
        return errno;
    ssize_t length = pread(fd, reply->data, CHUNK_LIMIT, offset);
    int error = length < 0 ? errno : 0;
    reply->length = length < 0 ? 0 : length;
    close(fd);
    return error;
}

int handle_write_file(struct request *request, struct reply *reply)
{
    (void)reply;
    struct write_file_request file;
    char *path, temporary[PATH_MAX];
    if (!TAKE(request, file) || !(path = take_string(request)))
        return EINVAL;
    if (snprintf(temporary, sizeof temporary, "%s.XXXXXX", path) >= (int)sizeof temporary)
        return ENAMETOOLONG;
    make_parents(path, file.uid, file.gid);
    int fd = mkostemp(temporary, O_CLOEXEC);
    if (fd < 0)
        return errno;
    errno = ENOSPC; /* A short write sets no errno. */
    bool written = write(fd, request->next, request->left) == (ssize_t)request->left &&
                   fchown(fd, file.uid, file.gid) == 0 && fchmod(fd, file.mode) == 0 &&
                   (!file.durable || fsync(fd) == 0) && /* syncfs on overlayfs misses write errors. */
                   rename(temporary, path) == 0 && (!file.durable || syncfs(fd) == 0);
    int error = written ? 0 : errno;
    close(fd);
    if (!written)
        unlink(temporary);
    return error;
}

/* A ring buffer with the latest output of one stream of a command.
 *
 * While a command is held, a ring that is full of unacknowledged output leaves its pipe unread, and the
 * command waits. Otherwise the oldest output is overwritten.
 */
#include <errno.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

#include "init.h"

/* The most that a pipe can still hold when its command exits. Anything later is a background child's. */
#define PIPE_LIMIT (1 << 20)

/* Mapped, so that a ring costs only the pages that it has used, and gives them back. */
struct output open_output(void)
{
    char *ring = mmap(NULL, KEPT_OUTPUT, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return (struct output){.fd = -1, .ring = ring == MAP_FAILED ? NULL : ring, .end = UINT64_MAX};
}

void free_output(struct output *output)
{
    if (output->ring)
        munmap(output->ring, KEPT_OUTPUT);
    output->ring = NULL;
}

uint64_t oldest_kept(const struct output *output)
{
    return output->written - MIN(output->written, KEPT_OUTPUT);
}

bool is_complete(const struct output *output)
{
    return output->fd < 0 || output->written >= output->end;
}

static size_t room(const struct output *output, bool held)
{
    return held ? KEPT_OUTPUT - (output->written - output->acknowledged) : KEPT_OUTPUT;
}

bool wants_reading(const struct output *output, bool held)
{
    return output->fd >= 0 && (!output->ring || is_complete(output) || room(output, held));
}

static void discard(struct output *output)
{
    static char discarded[64 << 10];
    ssize_t length = read(output->fd, discarded, sizeof discarded);
    if (length == 0 || (length < 0 && errno != EAGAIN))
        close_if_open(&output->fd);
}

void collect(struct output *output, bool held, bool exited)
{
    if (output->fd >= 0 && (!output->ring || is_complete(output))) {
        discard(output);
        return;
    }
    for (size_t left = room(output, held); output->fd >= 0 && left;) {
        size_t at = output->written % KEPT_OUTPUT;
        ssize_t length = read(output->fd, output->ring + at, MIN(left, KEPT_OUTPUT - at));
        if (length <= 0) {
            if (length == 0 || errno != EAGAIN)
                close_if_open(&output->fd);
            if (exited)
                output->end = output->written;
            return;
        }
        output->written += length;
        left -= length;
    }
}

void expect_end(struct output *output)
{
    output->end = output->written + PIPE_LIMIT;
}

void append_output(struct reply *reply, const struct output *output, uint64_t offset, size_t length)
{
    size_t at = offset % KEPT_OUTPUT, before_wrap = MIN(length, KEPT_OUTPUT - at);
    append(reply, output->ring + at, before_wrap);
    append(reply, output->ring, length - before_wrap);
}

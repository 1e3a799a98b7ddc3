/* Serves an image that is still arriving to the kernel's nbd driver. Usage: reader DATA PRESENT WANTS ARRIVALS
 *
 * The arguments are descriptors, and stdin is the socket. A read waits until PRESENT says that the agent has put
 * its chunks into DATA. This program only copies, so it can outlive the agent. If it ends, the kernel waits for
 * a successor, and asks that one again.
 */
#include <endian.h>
#include <err.h>
#include <grp.h>
#include <linux/nbd.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <unistd.h>

#define CHUNK (64 << 10)
#define WAITING_LIMIT 1024 /* more than the kernel's queue holds */
#define ASK_AGAIN_MILLISECONDS 1000
#define NOBODY 65534

static int data, wants;
static const volatile char *present;
static struct nbd_request waiting[WAITING_LIMIT];
static size_t waiting_count;

static bool has_chunks(const struct nbd_request *request, bool to_ask)
{
    bool has_all = true;
    uint64_t start = be64toh(request->from), end = start + be32toh(request->len);
    for (uint32_t index = start / CHUNK; (uint64_t)index * CHUNK < end; index++)
        if (!present[index]) {
            has_all = false;
            /* The FIFO is full only while the agent is away, and we will ask again. */
            to_ask = to_ask && write(wants, &index, sizeof index) > 0;
        }
    return has_all;
}

static void answer(const struct nbd_request *request)
{
    struct nbd_reply reply = {.magic = htobe32(NBD_REPLY_MAGIC)};
    __builtin_memcpy(reply.handle, request->handle, sizeof reply.handle);
    if (write(STDIN_FILENO, &reply, sizeof reply) != sizeof reply)
        err(1, "cannot answer");
    off_t offset = be64toh(request->from), end = offset + be32toh(request->len);
    while (offset < end)
        if (sendfile(STDIN_FILENO, data, &offset, end - offset) <= 0)
            err(1, "cannot send the image");
}

static void answer_waiting(bool to_ask)
{
    for (size_t i = waiting_count; i-- > 0;)
        if (has_chunks(&waiting[i], to_ask)) {
            answer(&waiting[i]);
            waiting[i] = waiting[--waiting_count];
        }
}

/* Returns false when the kernel has let go of us. */
static bool take_request(void)
{
    struct nbd_request request;
    if (recv(STDIN_FILENO, &request, sizeof request, MSG_WAITALL) != sizeof request ||
        (be32toh(request.type) & 0xFFFF) != NBD_CMD_READ || waiting_count == WAITING_LIMIT)
        return false;
    if (has_chunks(&request, true))
        answer(&request);
    else
        waiting[waiting_count++] = request;
    return true;
}

int main(int count, char **arguments)
{
    if (count != 5)
        errx(2, "usage: reader DATA PRESENT WANTS ARRIVALS");
    int marks = atoi(arguments[2]), arrivals = atoi(arguments[4]);
    data = atoi(arguments[1]);
    wants = atoi(arguments[3]);
    present = mmap(NULL, lseek(marks, 0, SEEK_END), PROT_READ, MAP_SHARED, marks, 0);
    if (present == MAP_FAILED || (!getuid() && (setgroups(0, NULL) || setgid(NOBODY) || setuid(NOBODY))))
        err(1, "cannot start");
    signal(SIGPIPE, SIG_IGN);

    for (char news[4096];;) {
        struct pollfd watched[] = {{.fd = STDIN_FILENO, .events = POLLIN}, {.fd = arrivals, .events = POLLIN}};
        bool is_quiet = poll(watched, 2, waiting_count ? ASK_AGAIN_MILLISECONDS : -1) == 0;
        if (watched[0].revents && !take_request())
            return 0;
        if (is_quiet || (watched[1].revents && read(arrivals, news, sizeof news) > 0))
            answer_waiting(is_quiet);
    }
}

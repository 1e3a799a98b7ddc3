/* One thread and one poll loop serve the agent. No request waits in a system call for a command. */
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/reboot.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <linux/vm_sockets.h>

#include "init.h"

#define CONNECTION_LIMIT 1024
/* A larger write becomes a packet of several buffers, parts of which Firecracker before 1.14 can send twice. */
#define WRITE_LIMIT (16 << 10)
#define OWN_SHUTDOWN_GRACE_MILLISECONDS 10000

struct connection {
    int fd;
    enum { RECEIVING, HANDLING, SENDING } state;
    struct header header;
    char *buffer; /* a request's payload, or a whole reply */
    size_t done;  /* bytes of the message moved so far, with its header */
};

static struct connection connections[CONNECTION_LIMIT];
static size_t connection_count;
static int64_t shutdown_deadline = INT64_MAX;
static bool is_dismissed; /* by systemd, which has stopped its services and waits for all other processes */

bool is_shutting_down(void)
{
    return shutdown_deadline != INT64_MAX;
}

static void begin_shutdown(uint32_t grace_milliseconds)
{
    if (is_shutting_down())
        return;
    shutdown_deadline = now_milliseconds() + grace_milliseconds;
    if (!is_under_systemd()) {
        kill(-1, SIGTERM);
        kill(-1, SIGCONT);
    } else if (!is_dismissed) {
        ask_systemd_to_power_off();
    }
    hang_up_terminals();
}

static int handle_shutdown(struct request *request, struct reply *reply)
{
    (void)reply;
    uint32_t grace_milliseconds;
    if (!TAKE(request, grace_milliseconds))
        return EINVAL;
    begin_shutdown(grace_milliseconds);
    return 0;
}

static int handle_hello(struct request *request, struct reply *reply)
{
    (void)request;
    append(reply, &(uint32_t){PROTOCOL_VERSION}, sizeof(uint32_t));
    return 0;
}

static int handle_has(struct request *request, struct reply *reply)
{
    (void)reply;
    uint32_t feature;
    if (!TAKE(request, feature))
        return EINVAL;
    return feature == FEATURE_NULL_INPUT ? 0 : ENOSYS;
}

static handler *const handlers[] = {
    [OP_HELLO] = handle_hello,
    [OP_RENEW] = handle_renew,
    [OP_READ_FILE] = handle_read_file,
    [OP_WRITE_FILE] = handle_write_file,
    [OP_SPAWN] = handle_spawn,
    [OP_READ] = handle_read,
    [OP_WRITE] = handle_write,
    [OP_SIGNAL] = handle_signal,
    [OP_RESIZE] = handle_resize,
    [OP_RELEASE] = handle_release,
    [OP_LIST] = handle_list,
    [OP_SHUTDOWN] = handle_shutdown,
    [OP_HOLD] = handle_hold,
    [OP_HAS] = handle_has,
};

/* Each of the next three steps returns false if the connection should be closed. */

static bool receive(struct connection *connection)
{
    const size_t head = sizeof connection->header;
    while (connection->done < head || connection->done < head + connection->header.length) {
        ssize_t length;
        if (connection->done < head) {
            length = read(connection->fd, (char *)&connection->header + connection->done, head - connection->done);
        } else {
            if (connection->header.length > PAYLOAD_LIMIT)
                return false;
            if (!connection->buffer && !(connection->buffer = malloc(connection->header.length)))
                return false;
            size_t have = connection->done - head;
            length = read(connection->fd, connection->buffer + have, connection->header.length - have);
        }
        if (length <= 0)
            return length < 0 && errno == EAGAIN;
        connection->done += length;
    }
    connection->state = HANDLING;
    return true;
}

static bool handle(struct connection *connection)
{
    static struct reply reply;
    struct request request = {connection->buffer ? connection->buffer : "", connection->header.length};
    uint32_t operation = connection->header.code;
    bool known = operation < sizeof handlers / sizeof *handlers && handlers[operation];
    reply.length = 0;
    int result = known ? handlers[operation](&request, &reply) : ENOSYS;
    if (result == NOT_YET)
        return true;

    free(connection->buffer);
    connection->header = (struct header){result, reply.length};
    if (!(connection->buffer = malloc(sizeof connection->header + reply.length)))
        return false;
    memcpy(mempcpy(connection->buffer, &connection->header, sizeof connection->header), reply.data, reply.length);
    connection->done = 0;
    connection->state = SENDING;
    return true;
}

static bool respond(struct connection *connection)
{
    size_t total = sizeof connection->header + connection->header.length;
    while (connection->done < total) {
        size_t piece = MIN(total - connection->done, WRITE_LIMIT);
        ssize_t length = write(connection->fd, connection->buffer + connection->done, piece);
        if (length < 0)
            return errno == EAGAIN;
        connection->done += length;
    }
    free(connection->buffer);
    *connection = (struct connection){.fd = connection->fd};
    return true;
}

static bool advance(struct connection *connection, short events)
{
    /* The agent sends nothing after a request that waits, so this is a hang-up or a reset. */
    if (connection->state == HANDLING && events)
        return false;
    if (connection->state == RECEIVING && events && !receive(connection))
        return false;
    if (connection->state == HANDLING && !handle(connection))
        return false;
    return connection->state != SENDING || respond(connection);
}

static void accept_connections(int listener)
{
    struct sockaddr_vm peer;
    socklen_t size = sizeof peer;
    for (int fd; (fd = accept4(listener, (struct sockaddr *)&peer, &size, SOCK_NONBLOCK | SOCK_CLOEXEC)) >= 0;) {
        /* A user inside the guest must not get root by calling us. */
        if (peer.svm_cid == VMADDR_CID_HOST && connection_count < CONNECTION_LIMIT)
            connections[connection_count++] = (struct connection){.fd = fd};
        else
            close(fd);
    }
}

static int listen_to_agent(void)
{
    struct sockaddr_vm address = {.svm_family = AF_VSOCK, .svm_cid = VMADDR_CID_ANY, .svm_port = VSOCK_PORT};
    int fd = socket(AF_VSOCK, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    must(bind(fd, (struct sockaddr *)&address, sizeof address) == 0 && listen(fd, CONNECTION_LIMIT) == 0,
         "listen on vsock");
    return fd;
}

/* Besides SIGCHLD, these are what `halt`, `poweroff` and `reboot` send to PID 1. */
static int listen_to_signals(void)
{
    static const int numbers[] = {SIGCHLD, SIGTERM, SIGUSR1, SIGUSR2};
    sigset_t set;
    sigemptyset(&set);
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++)
        sigaddset(&set, numbers[i]);
    sigprocmask(SIG_BLOCK, &set, NULL);
    signal(SIGPIPE, SIG_IGN);
    return signalfd(-1, &set, SFD_NONBLOCK | SFD_CLOEXEC);
}

static int milliseconds_until(int64_t deadline)
{
    int64_t left = deadline - now_milliseconds();
    return left < 0 ? 0 : left > INT32_MAX ? INT32_MAX : left;
}

static void take_signals(int signals, enum ending *ending)
{
    for (struct signalfd_siginfo received; read(signals, &received, sizeof received) > 0;) {
        if (received.ssi_signo == SIGCHLD || (is_under_systemd() && received.ssi_pid != 1))
            continue;
        is_dismissed = is_under_systemd();
        if (!is_shutting_down())
            *ending = received.ssi_signo == SIGTERM ? ENDING_REBOOT : ENDING_POWER_OFF;
        begin_shutdown(OWN_SHUTDOWN_GRACE_MILLISECONDS);
    }
}

static bool has_shut_down(void)
{
    bool is_last = is_dismissed || !is_under_systemd();
    return is_shutting_down() && ((is_last && !reap_children()) || now_milliseconds() >= shutdown_deadline);
}

/* Returns when the guest should go down. */
enum ending serve(void)
{
    enum ending ending = ENDING_OTHER;
    static struct pollfd watched[CONNECTION_LIMIT + 2 + 3 * PROCESS_LIMIT];
    int signals = listen_to_signals(), listener = listen_to_agent();

    while (!has_shut_down()) {
        size_t count = 0;
        for (; count < connection_count; count++) {
            short events = connections[count].state == SENDING ? POLLOUT : POLLIN;
            watched[count] = (struct pollfd){.fd = connections[count].fd, .events = events};
        }
        struct pollfd *incoming = &watched[count];
        watched[count++] = (struct pollfd){.fd = listener, .events = POLLIN};
        watched[count++] = (struct pollfd){.fd = signals, .events = POLLIN};
        int64_t deadline = shutdown_deadline;
        count += add_process_fds(watched + count, &deadline);
        poll(watched, count, milliseconds_until(deadline));

        take_signals(signals, &ending);
        reap_children();
        advance_processes();
        for (size_t i = connection_count; i-- > 0;)
            if (!advance(&connections[i], watched[i].revents)) {
                close(connections[i].fd);
                free(connections[i].buffer);
                connections[i] = connections[--connection_count];
            }
        if (incoming->revents)
            accept_connections(listener);
    }
    /* Without systemd, our exit ends every other process. */
    if (is_dismissed)
        kill_commands();
    else if (is_under_systemd())
        reboot(RB_POWER_OFF);
    return ending;
}

/* TCP to a server in this guest. */
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "tools.h"

static int try_address(const void *address, socklen_t size)
{
    int fd = socket(((const struct sockaddr *)address)->sa_family, SOCK_STREAM, 0);
    if (fd >= 0 && connect(fd, address, size) == 0)
        return fd;
    close(fd);
    return -1;
}

/* Tries both loopback addresses, and then each of `own_addresses`, which ends with NULL. */
int dial(int port, char **own_addresses)
{
    struct sockaddr_in loopback = {.sin_family = AF_INET, .sin_port = htons(port)}, own = loopback;
    struct sockaddr_in6 loopback6 = {.sin6_family = AF_INET6, .sin6_port = htons(port), .sin6_addr = in6addr_loopback};
    loopback.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    int fd = try_address(&loopback, sizeof loopback);
    if (fd < 0)
        fd = try_address(&loopback6, sizeof loopback6);
    for (; fd < 0 && *own_addresses; own_addresses++) {
        own.sin_addr.s_addr = inet_addr(*own_addresses);
        fd = try_address(&own, sizeof own);
    }
    if (fd < 0) {
        fprintf(stderr, "nothing in the sandbox accepts connections on port %d\n", port);
        exit(1);
    }
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    return fd;
}

/* Returns when the server has finished. The end of stdin only closes our half. */
void relay(int connection)
{
    push_path("connection");
    pid_t sender = fork();
    require(sender >= 0);
    if (sender == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        copy(STDIN_FILENO, connection);
        shutdown(connection, SHUT_WR);
        _exit(0);
    }
    require(copy(connection, STDOUT_FILENO));
    kill(sender, SIGKILL);
}

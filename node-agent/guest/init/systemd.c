/* systemd works only as PID 1. So this process becomes it, and a child goes on serving the agent. */
#include <err.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "init.h"

bool is_systemd(char **arguments)
{
    char path[PATH_MAX];
    bool is_for_a_user = arguments[1] && !strcmp(arguments[1], "--user");
    return !is_for_a_user && *arguments[0] == '/' && realpath(arguments[0], path) &&
           !strcmp(basename(path), "systemd");
}

bool is_under_systemd(void)
{
    return getpid() != 1;
}

/* systemd would do this itself, and hide our directory. */
static void mount_run(void)
{
    int own = open(OWN_DIRECTORY, O_PATH);
    if (!mount_at("/run", "tmpfs", "tmpfs", MS_NOSUID | MS_NODEV, "mode=0755"))
        warn("cannot mount /run");
    bind_at(OWN_DIRECTORY, own, ".");
    close(own);
}

/* Returns 0 in the process that is to become systemd, and that one's PID in the other. */
pid_t fork_for_systemd(void)
{
    mount_run();
    pid_t child = fork();
    if (child)
        return child < 0 ? child : 0;
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    return 1;
}

void ask_systemd_to_power_off(void)
{
    kill(1, SIGRTMIN + 4);
}

/* Starting a command: its streams, its cgroup, its user. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <inttypes.h>
#include <linux/sched.h>
#include <pty.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "init.h"

#define CGROUPS "/sys/fs/cgroup/emberbox"
#define NOT_EXECUTABLE 126
#define NOT_FOUND 127

static char *cgroup_path(uint64_t id, const char *file)
{
    static char path[128];
    snprintf(path, sizeof path, CGROUPS "/%016" PRIx64 "/%s", id, file);
    return path;
}

/* Uses the cgroup, since daemons leave their process group and session. */
void kill_descendants(uint64_t id)
{
    write_text(cgroup_path(id, "cgroup.kill"), "1");
}

void kill_commands(void)
{
    write_text(CGROUPS "/cgroup.kill", "1");
}

void remove_empty_cgroups(void)
{
    DIR *directory = opendir(CGROUPS);
    if (!directory)
        return;
    for (struct dirent *entry; (entry = readdir(directory));)
        if (entry->d_type == DT_DIR)
            unlinkat(dirfd(directory), entry->d_name, AT_REMOVEDIR);
    closedir(directory);
}

static pid_t fork_into_cgroup(uint64_t id)
{
    char *path = cgroup_path(id, "");
    make_parents(path, 0, 0);
    int cgroup = open(path, O_PATH | O_CLOEXEC);
    struct clone_args into = {.flags = CLONE_INTO_CGROUP, .exit_signal = SIGCHLD, .cgroup = cgroup};
    pid_t pid = syscall(SYS_clone3, &into, sizeof into);
    close_if_open(&cgroup);
    return pid < 0 ? fork() : pid;
}

/* Opened once, so that a command that replaces /dev/null cannot change what later ones read. */
static int open_null(void)
{
    static int null_device = -1;
    if (null_device < 0)
        null_device = open("/dev/null", O_RDONLY | O_CLOEXEC);
    return dup(null_device);
}

static bool has_input(const struct spawn_request *spawn)
{
    return spawn->flags & (SPAWN_STDIN | SPAWN_TERMINAL);
}

/* `ours` and `theirs` are the two ends of stdin, stdout and stderr. */
static bool open_streams(const struct spawn_request *spawn, int ours[3], int theirs[3])
{
    if (spawn->flags & SPAWN_TERMINAL) {
        struct winsize size = {.ws_row = spawn->rows, .ws_col = spawn->columns};
        return openpty(&ours[0], &theirs[0], NULL, NULL, &size) == 0 && (ours[1] = dup(ours[0])) >= 0 &&
               (theirs[1] = dup(theirs[0])) >= 0 && (theirs[2] = dup(theirs[0])) >= 0;
    }
    if (!has_input(spawn) && (theirs[0] = open_null()) < 0)
        return false;
    for (int stream = !has_input(spawn); stream < 3; stream++) {
        int ends[2];
        if (pipe(ends) != 0)
            return false;
        ours[stream] = ends[stream == STDIN_FILENO];
        theirs[stream] = ends[stream != STDIN_FILENO];
    }
    return !(spawn->flags & SPAWN_MERGED) || dup2(theirs[1], theirs[2]) >= 0;
}

static _Noreturn void fail(int status, const char *what, const char *subject)
{
    dprintf(STDERR_FILENO, "emberbox: cannot %s %s: %s\n", what, subject, strerror(errno));
    _exit(status);
}

static _Noreturn void exec_command(const struct spawn_request *spawn, const int streams[3],
                                   const gid_t *groups, char *directory, char **arguments)
{
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    signal(SIGPIPE, SIG_DFL);
    write_text("/proc/self/oom_score_adj", "0");
    setsid();
    for (int stream = 0; stream < 3; stream++) {
        /* The owner matters to programs that reopen /dev/stdout. /dev/null is everyone's. */
        bool needs_chown = stream != STDIN_FILENO || has_input(spawn);
        if (dup2(streams[stream], stream) < 0 || (needs_chown && fchown(stream, spawn->uid, -1) != 0))
            fail(NOT_EXECUTABLE, "connect", arguments[0]);
    }
    syscall(SYS_close_range, 3, ~0U, 0);
    if (spawn->flags & SPAWN_TERMINAL)
        ioctl(STDIN_FILENO, TIOCSCTTY, 0);
    if (spawn->flags & SPAWN_MAKE_DIRECTORY && access(directory, F_OK) != 0) {
        make_parents(directory, spawn->uid, spawn->gid);
        if (mkdir(directory, 0755) == 0 && lchown(directory, spawn->uid, spawn->gid) != 0)
            fail(NOT_EXECUTABLE, "make", directory);
    }
    if (setgroups(spawn->group_count, groups) != 0 || setgid(spawn->gid) != 0 || setuid(spawn->uid) != 0)
        fail(NOT_EXECUTABLE, "change user for", arguments[0]);
    if (chdir(directory) != 0)
        fail(NOT_EXECUTABLE, "enter", directory);
    environ = arguments + spawn->argument_count + 1;
    /* It then leaves the clock, the devices and the disks to us. */
    if (getpid() == 1)
        setenv("container", "emberbox", false);
    execvp(arguments[0], arguments);
    fail(errno == ENOENT ? NOT_FOUND : NOT_EXECUTABLE, "run", arguments[0]);
}

/* Returns one array: the arguments, NULL, the environment, NULL. */
static char **take_argv_and_env(const struct spawn_request *spawn, struct request *rest)
{
    size_t count = (size_t)spawn->argument_count + spawn->environment_count;
    char **strings = spawn->argument_count && count <= rest->left ? calloc(count + 2, sizeof *strings) : NULL;
    for (size_t i = 0; strings && i < count; i++)
        if (!(strings[i + (i >= spawn->argument_count)] = take_string(rest))) {
            free(strings);
            return NULL;
        }
    return strings;
}

int start_child(const struct spawn_request *spawn, struct request *rest, bool is_alone, struct child *child)
{
    const gid_t *groups = take(rest, (size_t)spawn->group_count * sizeof *groups);
    char *directory = take_string(rest);
    char **arguments = groups && directory ? take_argv_and_env(spawn, rest) : NULL;
    if (!arguments)
        return EINVAL;

    int ours[3] = {-1, -1, -1}, theirs[3] = {-1, -1, -1};
    /* Only their parent could learn how running commands end. */
    bool is_init = spawn->flags & SPAWN_MAY_BE_INIT && is_alone && !spawn->uid && !is_under_systemd() &&
                   is_systemd(arguments);
    pid_t pid = !open_streams(spawn, ours, theirs) ? -1 : is_init ? fork_for_systemd() : fork_into_cgroup(spawn->id);
    if (pid == 0)
        exec_command(spawn, theirs, groups, directory, arguments);
    int error = pid < 0 ? errno : 0;
    free(arguments);
    for (int stream = 0; stream < 3; stream++) {
        close_if_open(&theirs[stream]);
        if (error)
            close_if_open(&ours[stream]);
        else if (ours[stream] >= 0)
            fcntl(ours[stream], F_SETFL, O_NONBLOCK);
    }
    *child = (struct child){pid, ours[0], {ours[1], ours[2]}};
    return error;
}

/* The guest's own processes: whether any has run, and stopping them all. Our parent serves the agent. */
#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tools.h"

static unsigned long activity_of(int pid)
{
    char path[64];
    unsigned long sum = 0, nanoseconds;

    snprintf(path, sizeof path, "/proc/%d/task", pid);
    DIR *threads = opendir(path);
    for (struct dirent *each; threads && (each = readdir(threads));) {
        snprintf(path, sizeof path, "/proc/%d/task/%d/schedstat", pid, atoi(each->d_name));
        FILE *file = fopen(path, "r");
        if (file && fscanf(file, "%lu", &nanoseconds) == 1)
            sum += nanoseconds + pid;
        if (file)
            fclose(file);
    }
    if (threads)
        closedir(threads);
    return sum;
}

/* A number that stays the same only while none of them runs. */
void put_activity(void)
{
    unsigned long sum = 0;
    DIR *processes = opendir("/proc");

    /* A kernel without these figures must not look idle. */
    require(processes && access("/proc/self/schedstat", R_OK) == 0);
    for (struct dirent *each; (each = readdir(processes));)
        if (atoi(each->d_name) > 1 && atoi(each->d_name) != getpid() && atoi(each->d_name) != getppid())
            sum += activity_of(atoi(each->d_name));
    printf("%lu", sum);
}

static void put_one(const char *path)
{
    FILE *file = fopen(path, "w");
    require(file && fputc('1', file) != EOF && fclose(file) == 0);
}

void stop_others(void)
{
    /* Then PID 1 is systemd, which no signal stops. */
    if (getppid() != 1) {
        mkdir("/sys/fs/cgroup/stopped", 0755);
        put_one("/sys/fs/cgroup/stopped/cgroup.procs");
        put_one("/sys/fs/cgroup/stopped/cgroup.freeze");
    }
    kill(-1, SIGSTOP);
    kill(getppid(), SIGCONT);
}

/* A number that stays the same only while no process of the guest runs. */
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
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

void put_activity(void)
{
    unsigned long sum = 0;
    DIR *processes = opendir("/proc");

    /* A kernel without these figures must not look idle. */
    require(processes && access("/proc/self/schedstat", R_OK) == 0);
    for (struct dirent *each; (each = readdir(processes));)
        if (atoi(each->d_name) > 1 && atoi(each->d_name) != getpid())
            sum += activity_of(atoi(each->d_name));
    printf("%lu", sum);
}

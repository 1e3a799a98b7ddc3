/* What the guest uses, as it sees it. */
#include <stdio.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "tools.h"

#define SAMPLE_MICROSECONDS 100000

static void read_ticks(long *busy, long *all)
{
    long user, nice, system, idle, waiting;
    FILE *file = fopen("/proc/stat", "r");
    require(file && fscanf(file, "cpu %ld %ld %ld %ld %ld", &user, &nice, &system, &idle, &waiting) == 5);
    fclose(file);
    *busy = user + nice + system;
    *all = *busy + idle + waiting;
}

/* One record: per cent of the CPUs; bytes of memory in all, used and cached; bytes of disk in all and used. */
void put_usage(void)
{
    long busy[2], all[2], total, available, cached;
    struct statvfs disk;
    push_path("/proc");
    read_ticks(&busy[0], &all[0]);
    usleep(SAMPLE_MICROSECONDS);
    read_ticks(&busy[1], &all[1]);
    const char *format = "MemTotal: %ld kB MemFree: %*d kB MemAvailable: %ld kB Buffers: %*d kB Cached: %ld";
    FILE *memory = fopen("/proc/meminfo", "r");
    require(memory && fscanf(memory, format, &total, &available, &cached) == 3 && statvfs("/", &disk) == 0);
    long fields[] = {
        all[1] > all[0] ? 100 * (busy[1] - busy[0]) / (all[1] - all[0]) : 0,
        total << 10, (total - available) << 10, cached << 10,
        disk.f_blocks * disk.f_frsize, (disk.f_blocks - disk.f_bfree) * disk.f_frsize,
    };
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++)
        printf("%ld%c", fields[i], 0);
}

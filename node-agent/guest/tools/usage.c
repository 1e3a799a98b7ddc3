/* What the guest uses, as it sees it. A first request starts a sampler, which ends an hour after the last. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "tools.h"

#define FIRST_MICROSECONDS 100000
#define PERIOD 5
#define SLOTS 720
#define FIELDS 7

struct history {
    time_t asked_at;
    /* The time; per cent of the CPUs; bytes of memory in all, used and cached; bytes of disk in all and used. */
    long samples[SLOTS][FIELDS];
};

static void read_ticks(long *busy, long *all)
{
    long user, nice, system, idle, waiting;
    FILE *file = fopen("/proc/stat", "r");
    require(file && fscanf(file, "cpu %ld %ld %ld %ld %ld", &user, &nice, &system, &idle, &waiting) == 5);
    fclose(file);
    *busy = user + nice + system;
    *all = *busy + idle + waiting;
}

/* Returns the slot that it has filled. */
static int take_sample(struct history *history, useconds_t span)
{
    long busy[2], all[2], total, available, cached;
    struct statvfs disk;
    read_ticks(&busy[0], &all[0]);
    usleep(span);
    read_ticks(&busy[1], &all[1]);
    const char *format = "MemTotal: %ld kB MemFree: %*d kB MemAvailable: %ld kB Buffers: %*d kB Cached: %ld";
    FILE *memory = fopen("/proc/meminfo", "r");
    require(memory && fscanf(memory, format, &total, &available, &cached) == 3 && statvfs("/", &disk) == 0);
    fclose(memory);
    long fields[FIELDS] = {
        time(NULL), all[1] > all[0] ? 100 * (busy[1] - busy[0]) / (all[1] - all[0]) : 0,
        total << 10, (total - available) << 10, cached << 10,
        disk.f_blocks * disk.f_frsize, (disk.f_blocks - disk.f_bfree) * disk.f_frsize,
    };
    int slot = fields[0] / PERIOD % SLOTS;
    for (int i = 0; i < FIELDS; i++)
        history->samples[slot][i] = fields[i];
    return slot;
}

/* One record for each sample of the last hour, the oldest first. */
void put_samples(void)
{
    push_path("the samples");
    int fd = open("/run/emberbox/samples", O_RDWR | O_CREAT, 0600);
    require(fd >= 0 && ftruncate(fd, sizeof(struct history)) == 0);
    struct history *history = mmap(NULL, sizeof *history, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    require(history != MAP_FAILED);
    history->asked_at = time(NULL);
    int newest = take_sample(history, FIRST_MICROSECONDS);
    for (int age = 1; age <= SLOTS; age++) {
        long *sample = history->samples[(newest + age) % SLOTS];
        for (int i = 0; sample[0] > history->asked_at - (SLOTS - 1) * PERIOD && i < FIELDS; i++)
            printf("%ld%c", sample[i], 0);
    }
    signal(SIGHUP, SIG_IGN);
    if (fflush(stdout) == 0 && flock(fd, LOCK_EX | LOCK_NB) == 0 && daemon(false, false) == 0)
        while (time(NULL) < history->asked_at + SLOTS * PERIOD)
            take_sample(history, PERIOD * 1000000);
}

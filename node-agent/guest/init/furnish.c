/* What Docker or a distribution would set up: mounts, devices, links and kernel settings.
 *
 * No failure is fatal. An odd image should still boot, so that someone can look at it.
 */
#include <err.h>
#include <glob.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "init.h"

#define EACH(item, array) for (__auto_type item = &(array)[0]; item < (array) + sizeof(array) / sizeof *(array); item++)
#define NO_PROGRAMS (MS_NOSUID | MS_NODEV | MS_NOEXEC)
#define MISC_DEVICES 10

static void mount_system_directories(void)
{
    static const struct {
        const char *target, *type;
        unsigned long flags;
        const char *options;
    } mounts[] = {
        {"/proc", "proc", NO_PROGRAMS, NULL},
        {"/sys", "sysfs", NO_PROGRAMS, NULL},
        {"/sys/fs/cgroup", "cgroup2", NO_PROGRAMS, NULL},
        {"/dev", "devtmpfs", MS_NOSUID, NULL},
        {"/dev/pts", "devpts", MS_NOSUID | MS_NOEXEC, "gid=5,mode=0620,ptmxmode=0666"},
        {"/dev/shm", "tmpfs", MS_NOSUID | MS_NODEV, "mode=1777"},
        {"/dev/mqueue", "mqueue", NO_PROGRAMS, NULL},
        {OWN_DIRECTORY, "tmpfs", MS_NOSUID | MS_NODEV, "mode=0755"},
    };
    EACH(each, mounts)
        if (!mount_at(each->target, each->type, each->type, each->flags, each->options))
            warn("cannot mount %s", each->target);
}

/* Opening one loads its module. */
static void make_devices(void)
{
    static const struct {
        const char *path;
        unsigned minor, mode;
    } devices[] = {{"/dev/fuse", 229, 0666}, {"/dev/net/tun", 200, 0666}, {"/dev/loop-control", 237, 0660}};
    mkdir("/dev/net", 0755);
    EACH(each, devices) {
        mknod(each->path, S_IFCHR, makedev(MISC_DEVICES, each->minor));
        chmod(each->path, each->mode);
    }
}

/* What the image has is left as it is. */
static void link_if_missing(const char *target, const char *path)
{
    char parents[128];
    struct stat info;
    if (lstat(path, &info) == 0)
        return;
    snprintf(parents, sizeof parents, "%s", path);
    make_parents(parents, 0, 0);
    if (symlink(target, path) != 0)
        warn("cannot link %s", path);
}

static void make_files(void)
{
    static const char *const links[][2] = {
        {"/proc/self/fd", "/dev/fd"},       {"/proc/self/fd/0", "/dev/stdin"}, {"/proc/self/fd/1", "/dev/stdout"},
        {"/proc/self/fd/2", "/dev/stderr"}, {"/proc/mounts", "/etc/mtab"},     {"../run", "/var/run"},
    };
    static const char *const for_everyone[] = {"/tmp", "/var/tmp", "/run/lock"};
    EACH(each, links)
        link_if_missing((*each)[0], (*each)[1]);
    EACH(each, for_everyone)
        if (mkdir(*each, 0) == 0)
            chmod(*each, 01777);
}

static void offer_modules(int modules)
{
    char path[128];
    struct utsname kernel;
    bind_at(MODULES, modules, ".");
    write_text("/proc/sys/kernel/modprobe", MODULES "/modprobe");
    /* For the image's own modprobe. */
    uname(&kernel);
    snprintf(path, sizeof path, "/lib/modules/%s", kernel.release);
    link_if_missing(MODULES, path);
}

/* An overlay cannot be written to another, so containers get directories of the disk itself. */
static void make_room_for_containers(int disk)
{
    static const char *const stores[][2] = {
        {"docker", "/var/lib/docker"},
        {"containerd", "/var/lib/containerd"},
        {"containers", "/var/lib/containers/storage"},
    };
    EACH(each, stores) {
        char pattern[64];
        glob_t content;
        snprintf(pattern, sizeof pattern, "%s/*", (*each)[1]);
        mkdirat(disk, (*each)[0], 0755);
        /* What the image or an earlier release has put there must not be hidden. */
        if (glob(pattern, 0, NULL, &content) == GLOB_NOMATCH)
            bind_at((*each)[1], disk, (*each)[0]);
        globfree(&content);
    }
}

static void set_kernel_parameters(void)
{
    static const char *const parameters[][2] = {
        {"/proc/sys/net/ipv4/ip_unprivileged_port_start", "0"},
        {"/proc/sys/net/ipv4/ping_group_range", "0 2147483647"},
        {"/proc/sys/vm/max_map_count", "1048576"},
        {"/proc/sys/fs/inotify/max_user_watches", "524288"},
        {"/proc/sys/fs/inotify/max_user_instances", "1024"},
    };
    EACH(each, parameters)
        write_text((*each)[0], (*each)[1]);
}

void furnish(int disk, int modules)
{
    mount_system_directories();
    make_devices();
    make_files();
    offer_modules(modules);
    make_room_for_containers(disk);
    set_kernel_parameters();
    if (mount(NULL, "/", NULL, MS_REC | MS_SHARED, NULL) != 0)
        warn("cannot share the mounts");
}

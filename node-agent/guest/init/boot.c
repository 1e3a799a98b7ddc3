/* Boot: the root filesystem and the network. */
#include <arpa/inet.h>
#include <err.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <net/if.h>
#include <net/route.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <unistd.h>

#include "init.h"

/* <sys/mount.h> and <linux/fs.h> cannot both be included with some versions of glibc. */
int mount(const char *source, const char *target, const char *type, unsigned long flags, const void *data);

#define EXT4_IOC_RESIZE_FS _IOW('f', 16, uint64_t)
#define IMAGE_DEVICE "/dev/vda"
#define DISK_DEVICE "/dev/vdb"
#define NETMASK "255.255.255.252"

static int disk_device = -1;

/* Done here, so that no program on the node ever parses a filesystem that a guest has written. */
static void grow_to_fill_device(int filesystem)
{
    uint64_t bytes;
    struct statfs info;
    int device = open(DISK_DEVICE, O_RDONLY);
    must(ioctl(device, BLKGETSIZE64, &bytes) == 0 && fstatfs(filesystem, &info) == 0, "measure the disk");
    close(device);
    uint64_t blocks = bytes / info.f_bsize;
    if (ioctl(filesystem, EXT4_IOC_RESIZE_FS, &blocks) != 0)
        warn("cannot grow the disk");
}

/* Switches to an overlay of the disk on the image. Returns a descriptor of the disk, which then has no path. */
int enter_root(void)
{
    must(mount_at("/dev", "devtmpfs", "devtmpfs", 0, NULL), "mount /dev");
    must(mount_at("/image", IMAGE_DEVICE, "erofs", MS_RDONLY, NULL), "mount the image");
    /* The disk starts as a hole, so its inode tables are zero already. */
    must(mount_at("/disk", DISK_DEVICE, "ext4", MS_NOATIME, "noinit_itable"), "mount the writable disk");
    int disk = open("/disk", O_RDONLY | O_DIRECTORY);
    grow_to_fill_device(disk);
    disk_device = open(DISK_DEVICE, O_WRONLY | O_CLOEXEC);
    mkdir("/disk/upper", 0755);
    mkdir("/disk/work", 0755);
    const char *layers = "lowerdir=/image,upperdir=/disk/upper,workdir=/disk/work,redirect_dir=on";
    must(mount_at("/merged", "overlay", "overlay", 0, layers), "mount the overlay");
    must(chdir("/merged") == 0 && mount(".", "/", NULL, MS_MOVE, NULL) == 0 && chroot(".") == 0,
         "switch to the overlay");
    return disk;
}

/* ext4 leaves the first sector unused. The agent finds the note there even if it is away when the VM ends. */
void leave_note(const char *text)
{
    if (pwrite(disk_device, text, strlen(text), 0) < 0 || fsync(disk_device) != 0)
        warn("cannot say why the guest has ended");
}

static struct sockaddr ipv4(const char *text)
{
    union {
        struct sockaddr any;
        struct sockaddr_in in;
    } address = {.in = {.sin_family = AF_INET, .sin_addr.s_addr = inet_addr(text)}};
    return address.any;
}

void configure_network(const char *address, const char *gateway)
{
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    struct ifreq loopback = {.ifr_name = "lo", .ifr_flags = IFF_UP};
    struct ifreq own = {.ifr_name = "eth0", .ifr_addr = ipv4(address)};
    struct ifreq mask = {.ifr_name = "eth0", .ifr_netmask = ipv4(NETMASK)};
    struct ifreq up = {.ifr_name = "eth0", .ifr_flags = IFF_UP | IFF_BROADCAST | IFF_MULTICAST};
    struct rtentry route = {
        .rt_dst = ipv4("0.0.0.0"),
        .rt_genmask = ipv4("0.0.0.0"),
        .rt_gateway = ipv4(gateway),
        .rt_flags = RTF_UP | RTF_GATEWAY,
    };
    must(ioctl(fd, SIOCSIFFLAGS, &loopback) == 0 && ioctl(fd, SIOCSIFADDR, &own) == 0 &&
             ioctl(fd, SIOCSIFNETMASK, &mask) == 0 && ioctl(fd, SIOCSIFFLAGS, &up) == 0 &&
             ioctl(fd, SIOCADDRT, &route) == 0,
         "configure the network");
    close(fd);
}

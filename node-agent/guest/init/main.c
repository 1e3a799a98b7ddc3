/* The guest's init. Usage: init ADDRESS GATEWAY
 *
 * Firecracker cannot power off: a guest that halts would keep its VM for ever. So the sandbox lives in a
 * PID namespace, where a halt or reboot only ends that namespace's PID 1. The real PID 1 then closes the
 * disk cleanly and resets the machine, which ends the VM.
 */
#include <errno.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <sched.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/reboot.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "init.h"

#define OPEN_FILES ((struct rlimit){.rlim_cur = 65536, .rlim_max = 1048576})
#define ON_DEMAND "/modules/on-demand"

int main(int count, char **arguments)
{
    if (!strcmp(basename(arguments[0]), "modprobe"))
        return modprobe(arguments[count - 1]);
    errno = EINVAL;
    must(count == 3, "find an address and a gateway on the command line");
    load_modules();
    mkdir(ON_DEMAND, 0755);
    must(link("/init", ON_DEMAND "/modprobe") == 0, "become modprobe");
    int modules = open(ON_DEMAND, O_PATH), disk = enter_root();
    configure_network(arguments[1], arguments[2]);
    setrlimit(RLIMIT_NOFILE, &OPEN_FILES);

    must(unshare(CLONE_NEWPID) == 0, "make a PID namespace");
    pid_t server = fork();
    must(server >= 0, "fork");
    if (server == 0) {
        furnish(disk, modules);
        close(disk);
        close(modules);
        write_text("/proc/self/oom_score_adj", "-1000");
        return serve();
    }

    int status = 0;
    while (waitpid(server, &status, 0) < 0 && errno == EINTR)
        ;
    sync();
    /* The overlay keeps the disk busy, and a freeze empties its journal as an unmount would. */
    ioctl(disk, FIFREEZE, 0);
    /* The kernel turns reboot(2) in a PID namespace into one of these signals. */
    if (status == SIGHUP || status == W_EXITCODE(ENDING_REBOOT, 0))
        leave_note("emberbox reboot");
    if (status == SIGINT || status == W_EXITCODE(ENDING_POWER_OFF, 0))
        leave_note("emberbox poweroff");
    return reboot(RB_AUTOBOOT);
}

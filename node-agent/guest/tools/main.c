/* File and port operations for the agent, which work whatever the image contains.
 *
 * The agent sends this program when it first needs it. So unlike init, it is frozen into no checkpoint,
 * and can change from one release to the next.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tools.h"

/* The verbs of `FileOp` in emberbox_api/streams.py. Each gets all the arguments, and takes what it needs. */
static bool run_file_op(const char *verb, char *path, char *other, int depth, uid_t uid, gid_t gid)
{
    if (!strcmp(verb, "describe"))
        describe_path(path, depth);
    else if (!strcmp(verb, "set-attributes"))
        change_attributes(path, other, depth);
    else if (!strcmp(verb, "make-directory"))
        make_directory(path, uid, gid);
    else if (!strcmp(verb, "move"))
        move_path(path, other, uid, gid);
    else if (!strcmp(verb, "remove"))
        remove_path(path);
    else if (!strcmp(verb, "samples"))
        put_samples();
    else if (!strcmp(verb, "set-metadata"))
        set_metadata(path, other);
    else if (!strcmp(verb, "watch"))
        watch(path, depth);
    else if (!strcmp(verb, "start-watcher"))
        start_watcher(path, depth, other);
    else if (!strcmp(verb, "drain-watcher") || !strcmp(verb, "end-watcher"))
        ask_watcher(other, *verb == 'e');
    else
        return false;
    return true;
}

static unsigned number(const char *text)
{
    return strtoul(text, NULL, 10);
}

int main(int count, char **arguments)
{
    const char *verb = count > 1 ? arguments[1] : "";
    if (count > 2 && !strcmp(verb, "exec"))
        return exec_without_input(arguments + 2);
    umask(022);
    if (count == 2 && !strcmp(verb, "sync"))
        sync();
    else if (count == 2 && !strcmp(verb, "sftp"))
        serve_sftp();
    else if (count == 2 && !strcmp(verb, "stop-others"))
        stop_others();
    else if (count > 2 && !strcmp(verb, "resolve"))
        put_resolved(arguments + 2);
    else if (count % 2 == 0 && !strcmp(verb, "lend"))
        lend(arguments + 2);
    else if (count % 2 == 0 && !strcmp(verb, "take-back"))
        take_back(arguments + 2);
    else if (count == 2 && !strcmp(verb, "activity"))
        put_activity();
    else if (count == 4 && !strcmp(verb, "free-ranges"))
        hold_free_ranges(arguments[2], strtoull(arguments[3], NULL, 10));
    else if (count == 6 && !strcmp(verb, "mount"))
        mount_volume(arguments[2], strtoull(arguments[3], NULL, 10), arguments[4], number(arguments[5]));
    else if (count == 3 && !strcmp(verb, "pack"))
        pack(arguments[2]);
    else if (count == 5 && !strcmp(verb, "unpack"))
        unpack(arguments[2], number(arguments[3]), number(arguments[4]));
    else if (count == 7 && !strcmp(verb, "install"))
        install_file(arguments[2], number(arguments[3]), number(arguments[4]), number(arguments[5]),
                     number(arguments[6]));
    else if (count > 2 && !strcmp(verb, "knock"))
        dial(atoi(arguments[2]), arguments + 3);
    else if (count > 2 && !strcmp(verb, "connect"))
        relay(dial(atoi(arguments[2]), arguments + 3));
    else if (count != 7 || !run_file_op(verb, arguments[2], arguments[3], number(arguments[4]),
                                       number(arguments[5]), number(arguments[6]))) {
        fputs("usage: sync | pack PATH | unpack PATH UID GID | install PATH LENGTH MODE UID GID | exec COMMAND...\n"
              "     | sftp | stop-others | resolve PATH... | lend [FILE PATH]... | take-back [FILE PATH]...\n"
              "     | activity | free-ranges DEVICE THRESHOLD | mount DEVICE BYTES PATH READ_ONLY\n"
              "     | knock PORT ADDRESS... | connect PORT ADDRESS... | FILE_OP PATH OTHER DEPTH UID GID\n", stderr);
        return 2;
    }
    flush_batch();
    return 0;
}

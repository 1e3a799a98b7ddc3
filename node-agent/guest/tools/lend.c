/* Lending a file that is only in memory to one step of a build, at a path on the disk. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tools.h"

static bool is_lent(const char *file, const char *path)
{
    char target[256] = "";
    return readlink(path, target, sizeof target - 1) > 0 && !strcmp(target, file);
}

/* Where a file that is in the way waits. */
static char *aside(const char *path)
{
    char *name;
    require(asprintf(&name, "%s" PARTIAL_PREFIX "aside", path) > 0);
    return name;
}

/* Both take pairs of a file and its path, and are safe to repeat. */
void lend(char **pairs)
{
    for (; *pairs; pairs += 2, pop_path()) {
        struct stat info;
        push_path(pairs[1]);
        require(stat(pairs[0], &info) == 0);
        close(open_parent(pairs[1], info.st_uid, info.st_gid));
        if (!is_lent(pairs[0], pairs[1]))
            require((rename(pairs[1], aside(pairs[1])) == 0 || errno == ENOENT) && symlink(pairs[0], pairs[1]) == 0);
    }
}

void take_back(char **pairs)
{
    for (; *pairs; pairs += 2, pop_path()) {
        push_path(pairs[1]);
        require(!is_lent(pairs[0], pairs[1]) || unlink(pairs[1]) == 0);
        require(rename(aside(pairs[1]), pairs[1]) == 0 || errno == ENOENT);
        unlink(pairs[0]);
    }
}

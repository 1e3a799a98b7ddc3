/* A file's metadata as E2B has it: extended attributes, which come and go as lines of NAME=VALUE. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/xattr.h>

#include "tools.h"

#define PREFIX "user.e2b."
#define LIST_LIMIT 8192
#define VALUE_LIMIT 4096
#define TOTAL_LIMIT (32 << 10)

bool is_metadata(const char *xattr)
{
    return !strncmp(xattr, PREFIX, strlen(PREFIX));
}

/* Each line begins with its newline. */
void put_metadata(const char *path)
{
    static char names[LIST_LIMIT], value[VALUE_LIMIT + 1];
    ssize_t length = listxattr(path, names, sizeof names), total = 0;
    for (char *name = names; name < names + length && total < TOTAL_LIMIT; name += strlen(name) + 1) {
        ssize_t size = is_metadata(name) && !strpbrk(name, "=\n") ? getxattr(path, name, value, VALUE_LIMIT) : -1;
        if (size < 0)
            continue;
        value[size] = '\0';
        total += printf("\n%s=%.*s", name + strlen(PREFIX), (int)strcspn(value, "\n"), value);
    }
}

void set_metadata(const char *path, char *lines)
{
    push_path(path);
    int fd = open(path, O_RDONLY | O_NONBLOCK);
    require(fd >= 0);
    for (char *line = strtok(lines, "\n"), name[XATTR_NAME_MAX + 1]; line; line = strtok(NULL, "\n")) {
        const char *key = strsep(&line, "=");
        snprintf(name, sizeof name, PREFIX "%s", key);
        errno = EINVAL;
        require(line && fsetxattr(fd, name, line, strlen(line), 0) == 0);
    }
    flush(fd);
}

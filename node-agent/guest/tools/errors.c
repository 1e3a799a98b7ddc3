/* Error messages that say where in a tree something went wrong. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tools.h"

static const char *names[DEPTH_LIMIT + 1];
static int depth;

void push_path(const char *name)
{
    errno = ENAMETOOLONG;
    require(depth <= DEPTH_LIMIT);
    names[depth++] = name;
}

void pop_path(void)
{
    depth--;
}

void print_error(const char *why)
{
    for (int i = 0; i < depth; i++)
        fprintf(stderr, i ? "/%s" : "%s", names[i]);
    fprintf(stderr, ": %s\n", why);
}

void require(bool succeeded)
{
    if (!succeeded) {
        int cause = errno ?: EIO;
        print_error(strerror(cause));
        exit(cause);
    }
}

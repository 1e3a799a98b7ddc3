/* /dev/null as a command's input, for a guest whose init would give it an empty pipe. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "tools.h"

#define NOT_EXECUTABLE 126
#define NOT_FOUND 127

/* Returns only on failure, with the status and the message that init would give. */
int exec_without_input(char **arguments)
{
    int null = open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (null >= 0)
        dup2(null, STDIN_FILENO);
    execvp(arguments[0], arguments);
    int cause = errno;
    fprintf(stderr, "emberbox: cannot run %s: %s\n", arguments[0], strerror(cause));
    return cause == ENOENT ? NOT_FOUND : NOT_EXECUTABLE;
}

/* Copies files out of one stage of a build, and into another. The agent sends it only to builders. */
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "copier.h"

int main(int count, char **arguments)
{
    umask(022);
    if (count == 3 && !strcmp(arguments[1], "export"))
        export_matches(arguments[2]);
    else if (count == 2 && !strcmp(arguments[1], "place"))
        place_entries();
    else {
        fputs("usage: export PATTERN | place\n", stderr);
        return 2;
    }
    require(fflush(stdout) == 0);
    return 0;
}

/* Kernel modules: those that a boot needs, and those that the kernel asks for later. */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <glob.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "init.h"

#define MODULE_INIT_COMPRESSED_FILE 4

static bool load(const char *path, int flags)
{
    int fd = open(path, O_RDONLY);
    bool is_loaded = syscall(SYS_finit_module, fd, "", flags) == 0 || errno == EEXIST;
    if (!is_loaded)
        warn("cannot load %s", path);
    close(fd);
    return is_loaded;
}

/* The files are numbered so that each comes after those it needs. */
void load_modules(void)
{
    glob_t found;
    if (glob("/modules/*.ko", 0, NULL, &found) != 0)
        return;
    for (size_t i = 0; i < found.gl_pathc; i++) {
        load(found.gl_pathv[i], 0);
        unlink(found.gl_pathv[i]);
    }
    globfree(&found);
}

/* In a line of modules.dep, each file needs those after it. */
static bool load_from_last(char *files)
{
    char *rest, *file = strtok_r(files, ": \n", &rest);
    return !file || (load_from_last(rest) && load(file, MODULE_INIT_COMPRESSED_FILE));
}

static bool load_named(const char *name)
{
    char line[1024], start[128];
    int length = snprintf(start, sizeof start, "%s.ko.xz:", name);
    FILE *lines = fopen("modules.dep", "r");
    while (lines && fgets(line, sizeof line, lines))
        if (!strncmp(line, start, length))
            return load_from_last(line);
    return false;
}

/* The kernel runs this program under the name modprobe, which an image may lack. */
int modprobe(const char *wanted)
{
    char line[256], pattern[sizeof line], name[sizeof line];
    must(chdir(MODULES) == 0, "find the modules");
    bool is_loaded = load_named(wanted);
    FILE *lines = fopen("modules.alias", "r");
    while (lines && fgets(line, sizeof line, lines))
        if (sscanf(line, "alias %s %s", pattern, name) == 2 && fnmatch(pattern, wanted, 0) == 0)
            is_loaded |= load_named(name);
    return !is_loaded;
}

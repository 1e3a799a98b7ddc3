/* Describing, making, moving and removing files. A record is fields that each end in NUL. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <grp.h>
#include <limits.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tools.h"

/* From the files themselves, since a static program has no name service. */
static void put_owner(const struct stat *about)
{
    FILE *users = fopen("/etc/passwd", "r"), *groups = fopen("/etc/group", "r");
    struct passwd *user = NULL;
    struct group *group = NULL;
    while (users && (user = fgetpwent(users)) && user->pw_uid != about->st_uid)
        ;
    while (groups && (group = fgetgrent(groups)) && group->gr_gid != about->st_gid)
        ;
    user ? printf("%s%c", user->pw_name, 0) : printf("%u%c", about->st_uid, 0);
    group ? printf("%s%c", group->gr_name, 0) : printf("%u%c", about->st_gid, 0);
    if (users)
        fclose(users);
    if (groups)
        fclose(groups);
}

/* Path, mode, mode of what a symlink leads to, size, time in nanoseconds, target, owner, group. */
static bool put_record(const char *path)
{
    struct stat about, beyond = {0};
    char target[PATH_MAX] = "";
    if (lstat(path, &about) != 0)
        return false;
    if (S_ISLNK(about.st_mode) && readlink(path, target, sizeof target - 1) > 0)
        stat(path, &beyond);
    printf("%s%c%u%c%u%c%ld%c", path, 0, about.st_mode, 0, beyond.st_mode, 0, about.st_size, 0);
    printf("%ld%09ld%c%s%c", about.st_mtim.tv_sec, about.st_mtim.tv_nsec, 0, target, 0);
    put_owner(&about);
    return true;
}

/* What vanishes meanwhile is left out. */
static bool put_children(const char *path, int depth)
{
    struct dirent **children;
    int count = scandir(path, &children, NULL, alphasort);
    if (count < 0)
        return false;
    for (int i = 0; i < count; free(children[i++])) {
        const char *name = children[i]->d_name;
        char *child;
        require(asprintf(&child, "%s/%s", strcmp(path, "/") ? path : "", name) > 0);
        bool is_there = strcmp(name, ".") && strcmp(name, "..") && put_record(child);
        if (is_there && depth > 1 && children[i]->d_type == DT_DIR)
            put_children(child, depth - 1);
        free(child);
    }
    free(children);
    return true;
}

void describe_path(const char *path, int depth)
{
    enter(path);
    require(depth ? put_children(path, depth) : put_record(path));
}

void make_directory(char *path, uid_t uid, gid_t gid)
{
    enter(path);
    int parent = open_parent(path, uid, gid);
    require(mkdir(path, 0755) == 0 && lchown(path, uid, gid) == 0 && put_record(path));
    flush_later(parent);
}

void move_path(const char *path, char *destination, uid_t uid, gid_t gid)
{
    enter(path);
    require(faccessat(AT_FDCWD, path, F_OK, AT_SYMLINK_NOFOLLOW) == 0);
    leave();
    enter(destination);
    int parent = open_parent(destination, uid, gid);
    require(rename(path, destination) == 0 && put_record(destination));
    flush_later(parent);
    flush_parent_later(path);
}

static int remove_one(const char *path, const struct stat *about, int type, struct FTW *place)
{
    (void)about, (void)type, (void)place;
    return remove(path) != 0 && errno != ENOENT;
}

void remove_path(const char *path)
{
    enter(path);
    require(nftw(path, remove_one, 64, FTW_DEPTH | FTW_PHYS) == 0 || errno == ENOENT);
    flush_parent_later(path);
}

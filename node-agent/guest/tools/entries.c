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

static bool owners_as_numbers;

/* Reads passwd and group directly, since a static program has no NSS. */
static void put_owner(const char *path, const struct stat *info)
{
    FILE *users = owners_as_numbers ? NULL : fopen("/etc/passwd", "r");
    FILE *groups = owners_as_numbers ? NULL : fopen("/etc/group", "r");
    struct passwd *user = NULL;
    struct group *group = NULL;
    while (users && (user = fgetpwent(users)) && user->pw_uid != info->st_uid)
        ;
    while (groups && (group = fgetgrent(groups)) && group->gr_gid != info->st_gid)
        ;
    user ? printf("%s%c", user->pw_name, 0) : printf("%u%c", info->st_uid, 0);
    group ? printf("%s", group->gr_name) : printf("%u", info->st_gid);
    if (!owners_as_numbers)
        put_metadata(path);
    putchar(0);
    if (users)
        fclose(users);
    if (groups)
        fclose(groups);
}

/* Path, mode, mode of what a symlink leads to, size, time in nanoseconds, target, owner, group and metadata. */
static bool put_record(const char *path)
{
    struct stat info, target_info = {0};
    char target[PATH_MAX] = "";
    if (lstat(path, &info) != 0)
        return false;
    if (S_ISLNK(info.st_mode) && readlink(path, target, sizeof target - 1) > 0)
        stat(path, &target_info);
    printf("%s%c%u%c%u%c%ld%c", path, 0, info.st_mode, 0, target_info.st_mode, 0, info.st_size, 0);
    printf("%ld%09ld%c%s%c", info.st_mtim.tv_sec, info.st_mtim.tv_nsec, 0, target, 0);
    put_owner(path, &info);
    return true;
}

/* Entries that vanish during the listing are left out. */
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
        bool listed = strcmp(name, ".") && strcmp(name, "..") && put_record(child);
        if (listed && depth > 1 && children[i]->d_type == DT_DIR)
            put_children(child, depth - 1);
        free(child);
    }
    free(children);
    return true;
}

void describe_path(const char *path, int depth)
{
    push_path(path);
    require(depth ? put_children(path, depth) : put_record(path));
}

/* `attributes` is a uid, a gid and a mode, where -1 keeps one. Then it describes the path, with owners as numbers. */
void change_attributes(const char *path, const char *attributes, int depth)
{
    long uid, gid, mode;

    push_path(path);
    require(sscanf(attributes, "%ld %ld %ld", &uid, &gid, &mode) == 3);
    require(((uid < 0 && gid < 0) || lchown(path, uid, gid) == 0) && (mode < 0 || chmod(path, mode) == 0));
    if (uid >= 0 || gid >= 0 || mode >= 0)
        flush_parent_later(path);
    pop_path();
    owners_as_numbers = true;
    describe_path(path, depth);
}

void make_directory(char *path, uid_t uid, gid_t gid)
{
    push_path(path);
    int parent = open_parent(path, uid, gid);
    require(mkdir(path, 0755) == 0 && lchown(path, uid, gid) == 0 && put_record(path));
    flush_later(parent);
}

void move_path(const char *path, char *destination, uid_t uid, gid_t gid)
{
    push_path(path);
    require(faccessat(AT_FDCWD, path, F_OK, AT_SYMLINK_NOFOLLOW) == 0);
    pop_path();
    push_path(destination);
    int parent = open_parent(destination, uid, gid);
    require(rename(path, destination) == 0 && put_record(destination));
    flush_later(parent);
    flush_parent_later(path);
}

static int remove_one(const char *path, const struct stat *info, int type, struct FTW *place)
{
    (void)info, (void)type, (void)place;
    return remove(path) != 0 && errno != ENOENT;
}

void remove_path(const char *path)
{
    push_path(path);
    require(nftw(path, remove_one, 64, FTW_DEPTH | FTW_PHYS) == 0 || errno == ENOENT);
    flush_parent_later(path);
}

/* Prints each path with no symlink in it. What follows the last part that exists stays as it is. */
void put_resolved(char **paths)
{
    for (; *paths; paths++) {
        char known[PATH_MAX], resolved[PATH_MAX] = "";
        snprintf(known, sizeof known, "%s", *paths);
        for (char *slash; !realpath(known, resolved) && (slash = strrchr(known, '/')); *resolved = '\0')
            *slash = '\0';
        printf("%s%s%c", resolved, *paths + strlen(known), 0);
    }
}

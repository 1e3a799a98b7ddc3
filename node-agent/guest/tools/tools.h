#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* The stream of a file tree, as client/emberbox/_tree.py describes it. */
enum kind { KIND_FILE = 1, KIND_DIRECTORY, KIND_SYMLINK, KIND_END };

struct __attribute__((packed)) entry {
    uint8_t kind;
    uint16_t mode, name_length;
    int64_t modified;
};

#define PIECE_LIMIT (128 << 10)
#define DEPTH_LIMIT 128
#define KEEP_MODE 0xFFFF
#define PARTIAL_PREFIX ".emberbox-"

/* trail.c: the path of the entry at hand, which only messages need. */
void enter(const char *name);
void leave(void);
void complain(const char *why);
void require(bool succeeded); /* or else exit, with errno as the status */

bool write_all(int fd, const void *data, size_t length);
bool copy(int source, int target);

void pack(const char *path);
void unpack(char *destination, uid_t, gid_t);
int open_parent(char *path, uid_t, gid_t);

void describe_path(const char *path, int depth);
void make_directory(char *path, uid_t, gid_t);
void move_path(const char *path, char *destination, uid_t, gid_t);
void remove_path(const char *path);
void put_usage(void);

void watch(const char *path, bool recursive);
void start_watcher(const char *path, bool recursive, const char *watcher);
void ask_watcher(const char *watcher, bool to_end);

int dial(int port, const char *own_address);
void relay(int connection);

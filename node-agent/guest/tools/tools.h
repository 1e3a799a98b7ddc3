#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>
#include <time.h>

/* The stream of a file tree, as client/emberbox/streams/tree.py describes it. */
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
#define REPLACES_SUFFIX "-replaces"

/* errors.c: error messages, which begin with the path of the current entry. */
void push_path(const char *name);
void pop_path(void);
void print_error(const char *why);
void require(bool succeeded); /* or else exit, with errno as the status */

bool write_all(int fd, const void *data, size_t length);
bool copy(int source, int target);

/* flush.c: `main` flushes the last batch. */
void flush(int fd);
void flush_later(int fd);
void flush_parent_later(const char *path);
void flush_batch(void);

/* stage.c */
struct attributes {
    mode_t mode; /* or KEEP_MODE */
    uid_t uid;
    gid_t gid;
    bool keeps_owner; /* of a file that exists */
    struct timespec modified;
};
int stage_file(int directory, const char *path, uid_t writer);
void commit_file(int staged, struct attributes);
void put_symlink(int directory, const char *path, const char *target, uid_t, gid_t);

void pack(const char *path);
void unpack(char *destination, uid_t, gid_t);
void install_file(char *path, size_t length, mode_t, uid_t, gid_t);
int open_parent(char *path, uid_t, gid_t);

void describe_path(const char *path, int depth);
void change_attributes(const char *path, const char *attributes, int depth);
void make_directory(char *path, uid_t, gid_t);
void move_path(const char *path, char *destination, uid_t, gid_t);
void remove_path(const char *path);
void put_resolved(char **paths);
void put_samples(void);
void put_activity(void);
void stop_others(void);
void mount_volume(const char *device, uint64_t bytes, char *path, bool read_only);
void hold_free_ranges(const char *device, uint64_t threshold);

/* metadata.c */
bool is_metadata(const char *xattr);
void put_metadata(const char *path);
void set_metadata(const char *path, char *lines);

void watch(const char *path, bool recursive);
void start_watcher(const char *path, bool recursive, const char *watcher);
void ask_watcher(const char *watcher, bool to_end);

void lend(char **pairs);
void take_back(char **pairs);

int dial(int port, char **own_addresses);
void relay(int connection);

void serve_sftp(void);

int exec_without_input(char **arguments);

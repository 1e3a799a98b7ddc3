#pragma once

#include <poll.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

#include "protocol.h"

/* A handler returns 0, an errno, or NOT_YET to be called again after the next event. */
#define NOT_YET (-1)
#define PROCESS_LIMIT 1024
#define OWN_DIRECTORY "/run/emberbox"
#define MODULES OWN_DIRECTORY "/modules"

/* What is left to read of a request. */
struct request {
    char *next;
    size_t left;
};

struct reply {
    char data[PAYLOAD_LIMIT];
    size_t length;
};

typedef int handler(struct request *, struct reply *);

/* message.c */
void *take(struct request *, size_t length);
bool take_into(struct request *, void *target, size_t length);
char *take_string(struct request *);
void append(struct reply *, const void *data, size_t length);
#define TAKE(request, target) take_into(request, &(target), sizeof(target))

/* system.c */
void must(bool succeeded, const char *what);
void close_if_open(int *fd);
void write_text(const char *path, const char *text);
void make_parents(char *path, uid_t, gid_t);
bool mount_at(const char *target, const char *source, const char *type, unsigned long flags, const char *options);
void bind_at(const char *target, int directory, const char *name);
int64_t now_milliseconds(void);

/* modules.c */
void load_modules(void);
int modprobe(const char *wanted);

/* boot.c */
int enter_root(void);
void leave_note(const char *text);
void configure_network(const char *address, const char *gateway);

/* furnish.c */
void furnish(int disk, int modules);

/* systemd.c */
bool is_systemd(char **arguments);
bool is_under_systemd(void);
pid_t fork_for_systemd(void);
void ask_systemd_to_power_off(void);

/* machine.c */
handler handle_renew, handle_read_file, handle_write_file;

/* spawn.c */
struct child {
    int pid, input, outputs[2];
};
int start_child(const struct spawn_request *, struct request *rest, bool is_alone, struct child *);
void kill_descendants(uint64_t id);
void kill_commands(void);
void remove_empty_cgroups(void);

/* output.c */
struct output {
    int fd;
    char *ring;                     /* NULL when nobody will read any more */
    uint64_t written, acknowledged; /* offsets */
    uint64_t end;                   /* no output counts beyond this offset */
};
struct output open_output(void);
void free_output(struct output *);
uint64_t oldest_kept(const struct output *);
bool is_complete(const struct output *);
bool wants_reading(const struct output *, bool held);
void collect(struct output *, bool held, bool exited);
void expect_end(struct output *);
void append_output(struct reply *, const struct output *, uint64_t offset, size_t length);

/* process.c */
handler handle_spawn, handle_read, handle_write, handle_signal, handle_resize, handle_release, handle_list,
    handle_hold;
size_t add_process_fds(struct pollfd *, int64_t *deadline);
void advance_processes(void);
bool reap_children(void);
void hang_up_terminals(void);

/* server.c */
/* As an exit status, so it leaves out the 1 of a failure. */
enum ending { ENDING_OTHER, ENDING_REBOOT = 2, ENDING_POWER_OFF };
enum ending serve(void);
bool is_shutting_down(void);

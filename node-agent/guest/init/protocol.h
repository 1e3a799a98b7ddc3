/* The protocol between the agent and the guest's init, over vsock.
 *
 * Every checkpoint has an init frozen into it, so what a version means never changes.
 *
 * A message is a `struct header` and then `length` bytes. Numbers are little-endian and strings end in
 * NUL. A connection's requests are answered in order, and none may follow one that waits. A reply's code is 0 or an
 * errno.
 *
 * A capture drops all connections, so every request is safe to send again: processes are named by the
 * agent, and their input and output are addressed by byte offset.
 */
#pragma once

#include <stdint.h>

#define PROTOCOL_VERSION 1
#define VSOCK_PORT 1024
#define PAYLOAD_LIMIT (1 << 20)
#define CHUNK_LIMIT (256 << 10)
#define KEPT_OUTPUT (2 * CHUNK_LIMIT) /* of each stream */

#define WIRE __attribute__((packed))

struct WIRE header {
    uint32_t code, length;
};

enum operation {
    OP_HELLO = 1,  /* -> u32 version */
    OP_RENEW,      /* renew_request, hostname */
    OP_READ_FILE,  /* u64 offset, path -> up to CHUNK_LIMIT bytes */
    OP_WRITE_FILE, /* write_file_request, path, content; replaces the file atomically. New parents get its owner */
    OP_SPAWN,      /* spawn_request, u32 groups, directory, arguments, environment */
    OP_READ,       /* read_request -> read_reply, stdout, stderr */
    OP_WRITE,      /* write_request, data; waits until it is written, or stdin is closed */
    OP_SIGNAL,     /* signal_request; to the process group, or for SIGKILL to all descendants */
    OP_RESIZE,     /* resize_request */
    OP_RELEASE,    /* u64 id; the process runs on, its output is discarded, and its id is forgotten */
    OP_LIST,       /* -> list_entry of each process not yet released, oldest first */
    OP_SHUTDOWN,   /* u32 milliseconds between SIGTERM and SIGKILL */
    OP_HOLD,       /* hold_request */
    OP_HAS,        /* u32 feature; ENOSYS if this init lacks it, or predates this request */
};

/* Features added since the first init of this version. */
enum feature {
    FEATURE_NULL_INPUT = 1, /* with no SPAWN_STDIN and no terminal, stdin is /dev/null and not an empty pipe */
};

struct WIRE renew_request {
    uint64_t unix_nanoseconds;
    uint8_t entropy[64];
};

struct WIRE write_file_request {
    uint32_t mode, uid, gid, durable;
};

enum spawn_flag {
    SPAWN_STDIN = 1,
    SPAWN_TERMINAL = 2,
    SPAWN_HELD = 4,            /* see hold_request */
    SPAWN_MERGED = 8,          /* stderr goes to stdout */
    SPAWN_MAKE_DIRECTORY = 16, /* a working directory that is missing is made, and given to the user */
    SPAWN_MAY_BE_INIT = 32,    /* if the program is systemd, it becomes PID 1. An init that predates this ignores it */
};

/* The agent's note on a process. Init only stores it. */
struct WIRE label {
    char text[128];
};

struct WIRE spawn_request {
    uint64_t id, timeout_milliseconds;
    uint32_t flags, uid, gid;
    uint16_t rows, columns;
    uint32_t group_count, argument_count, environment_count;
    struct label label;
};

/* A process that is held waits rather than overwrite output that has not been acknowledged. */
struct WIRE hold_request {
    uint64_t id;
    uint32_t held;
};

enum read_until { UNTIL_NOW, UNTIL_OUTPUT_OR_END, UNTIL_EXIT /* and send no output */ };

struct WIRE read_request {
    uint64_t id, offsets[2], acknowledged[2];
    uint32_t until;
};

/* In a reply with output, ENDED also says that there is no more of it.
 * SHUT_DOWN says that it ended after the guest had begun to shut down. */
enum state_flag { STATE_ENDED = 1, STATE_TIMED_OUT = 2, STATE_TERMINAL = 4, STATE_SHUT_DOWN = 8 };

struct WIRE state {
    uint32_t flags, wait_status;
};

/* An offset is later than the one asked for if that output has been overwritten. */
struct WIRE read_reply {
    struct state state;
    uint64_t offsets[2];
    uint32_t lengths[2];
};

struct WIRE list_entry {
    uint64_t id, input_offset;
    uint32_t pid;
    struct state state;
    struct label label;
};

struct WIRE write_request {
    uint64_t id, offset;
    uint32_t then_close;
};

struct WIRE signal_request {
    uint64_t id;
    uint32_t signal;
};

struct WIRE resize_request {
    uint64_t id;
    uint16_t rows, columns;
};

/* The packets of SFTP version 3, on stdin and stdout. One request and one reply are open at a time. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/stat.h>

#define SFTP_DATA_LIMIT (128 << 10)

enum { HAS_SIZE = 1, HAS_OWNER = 2, HAS_MODE = 4, HAS_TIMES = 8 };

struct changes {
    uint32_t flags, uid, gid, mode, accessed, modified;
    uint64_t size;
};

/* Returns the request's type, or 0 at the end of the input. One that is malformed ends the program. */
uint8_t receive_request(void);
uint32_t take_u32(void);
uint64_t take_u64(void);
const char *take_bytes(uint32_t *length);
const char *take_text(void); /* The last two stay valid. */
struct changes take_changes(void);

void begin_reply(uint8_t type, uint32_t id);
void put_u32(uint32_t);
void put_bytes(const void *, uint32_t length);
void put_text(const char *);
void put_attributes(const struct stat *);
void send_reply(void);

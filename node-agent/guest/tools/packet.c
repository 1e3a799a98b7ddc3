#include <endian.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "packet.h"
#include "tools.h"

#define PACKET_LIMIT (2 * SFTP_DATA_LIMIT + 1024)

static char request[PACKET_LIMIT], reply[PACKET_LIMIT];
static uint32_t request_length, taken, reply_length;

static void require_well_formed(bool is_so)
{
    errno = EBADMSG;
    require(is_so);
}

static const void *take(uint32_t length)
{
    require_well_formed(length <= request_length - taken);
    taken += length;
    return request + taken - length;
}

uint8_t receive_request(void)
{
    if (fread(&request_length, sizeof request_length, 1, stdin) != 1)
        return 0;
    request_length = be32toh(request_length);
    require_well_formed(request_length <= PACKET_LIMIT && fread(request, request_length, 1, stdin) == 1);
    taken = 0;
    return *(const uint8_t *)take(1);
}

uint32_t take_u32(void)
{
    uint32_t number;
    memcpy(&number, take(sizeof number), sizeof number);
    return be32toh(number);
}

uint64_t take_u64(void)
{
    uint64_t high = take_u32();
    return high << 32 | take_u32();
}

const char *take_bytes(uint32_t *length)
{
    return take(*length = take_u32());
}

const char *take_text(void)
{
    /* One more than a path can have, so that a longer one fails and is not cut into another. */
    static char texts[2][PATH_MAX + 1];
    static int turn;
    uint32_t length;
    const char *bytes = take_bytes(&length);
    snprintf(texts[turn ^= 1], sizeof *texts, "%.*s", (int)length, bytes);
    return texts[turn];
}

struct changes take_changes(void)
{
    struct changes changes = {.flags = take_u32()};
    if (changes.flags & HAS_SIZE)
        changes.size = take_u64();
    if (changes.flags & HAS_OWNER) {
        changes.uid = take_u32();
        changes.gid = take_u32();
    }
    if (changes.flags & HAS_MODE)
        changes.mode = take_u32() & 07777;
    if (changes.flags & HAS_TIMES) {
        changes.accessed = take_u32();
        changes.modified = take_u32();
    }
    return changes;
}

static void put(const void *data, uint32_t length)
{
    require_well_formed(length <= PACKET_LIMIT - reply_length);
    memcpy(reply + reply_length, data, length);
    reply_length += length;
}

void begin_reply(uint8_t type, uint32_t id)
{
    reply_length = sizeof reply_length;
    put(&type, 1);
    put_u32(id);
}

void put_u32(uint32_t number)
{
    put(&(uint32_t){htobe32(number)}, sizeof number);
}

void put_bytes(const void *data, uint32_t length)
{
    put_u32(length);
    put(data, length);
}

void put_text(const char *text)
{
    put_bytes(text, strlen(text));
}

void put_attributes(const struct stat *info)
{
    const uint32_t fields[] = {HAS_SIZE | HAS_OWNER | HAS_MODE | HAS_TIMES, info->st_size >> 32, info->st_size,
                               info->st_uid, info->st_gid, info->st_mode, info->st_atime, info->st_mtime};
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++)
        put_u32(fields[i]);
}

void send_reply(void)
{
    memcpy(reply, &(uint32_t){htobe32(reply_length - sizeof reply_length)}, sizeof reply_length);
    require(write_all(STDOUT_FILENO, reply, reply_length));
}

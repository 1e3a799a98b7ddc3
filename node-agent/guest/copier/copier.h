/* A stream of entries, as emberbox_agent/builds/entries.py describes it. */
#pragma once

#include "../tools/tools.h"

#define XATTRS_LIMIT (128 << 10)

struct __attribute__((packed)) record {
    uint8_t kind;
    uint16_t mode, path_length;
    uint32_t xattrs_length, uid, gid;
    int64_t modified;
    uint64_t size;
};

void export_matches(const char *pattern);
void place_entries(void);

uint32_t get_xattrs(const char *path, bool follow, char packed[XATTRS_LIMIT]); /* returns their length */
void set_xattrs(const char *path, const char *packed, size_t length);

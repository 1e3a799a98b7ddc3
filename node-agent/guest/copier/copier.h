/* A stream of entries, as emberbox_agent/builds/entries.py describes it. */
#pragma once

#include "../tools/tools.h"

struct __attribute__((packed)) record {
    uint8_t kind;
    uint16_t mode, path_length;
    uint32_t uid, gid;
    int64_t modified;
    uint64_t size;
};

void export_matches(const char *pattern);
void place_entries(void);

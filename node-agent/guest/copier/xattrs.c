/* An entry's extended attributes. Each is its name, a zero byte, the 32-bit length of its value, and the value. */
#include <errno.h>
#include <limits.h>
#include <string.h>
#include <sys/xattr.h>

#include "copier.h"

uint32_t get_xattrs(const char *path, bool follow, char packed[XATTRS_LIMIT])
{
    static char names[XATTR_LIST_MAX], value[XATTR_SIZE_MAX];
    ssize_t listed = (follow ? listxattr : llistxattr)(path, names, sizeof names);
    require(listed >= 0 || errno == ENOTSUP);
    char *end = packed;
    for (ssize_t at = 0; at < listed; at += strlen(names + at) + 1) {
        const char *name = names + at;
        int32_t size = (follow ? getxattr : lgetxattr)(path, name, value, sizeof value);
        require(size >= 0);
        errno = E2BIG;
        require(end - packed + strlen(name) + 1 + sizeof size + size <= XATTRS_LIMIT);
        end = mempcpy(mempcpy(stpcpy(end, name) + 1, &size, sizeof size), value, size);
    }
    return end - packed;
}

void set_xattrs(const char *path, const char *packed, size_t length)
{
    for (size_t at = 0; at < length;) {
        const char *name = packed + at;
        uint32_t size;
        errno = EPROTO;
        require((at += strnlen(name, length - at) + 1 + sizeof size) <= length);
        memcpy(&size, packed + at - sizeof size, sizeof size);
        require(size <= length - at && lsetxattr(path, name, packed + at, size, 0) == 0);
        at += size;
    }
}

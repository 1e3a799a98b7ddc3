/* Writing and copying, despite short writes. */
#include <unistd.h>

#include "tools.h"

bool write_all(int fd, const void *data, size_t length)
{
    for (ssize_t done = 0, written; (size_t)done < length; done += written)
        if ((written = write(fd, (const char *)data + done, length - done)) < 0)
            return false;
    return true;
}

bool copy(int source, int target)
{
    static char buffer[PIECE_LIMIT];
    ssize_t length;
    while ((length = read(source, buffer, sizeof buffer)) > 0)
        if (!write_all(target, buffer, length))
            return false;
    return length == 0;
}

/* Getting changes onto the disk before we report success.
 *
 * Each file needs its own fsync, since syncfs on overlayfs misses write errors. But one syncfs beforehand
 * commits the journal once for a whole batch.
 */
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tools.h"

#define BATCH_LIMIT 512
/* For fewer files, syncfs is not worth it: it also waits for other programs' writes. */
#define SYNCFS_FROM 16

static int batch[BATCH_LIMIT];
static int batch_size;

/* Some filesystems have nothing to flush, and say so with EINVAL. */
void flush(int fd)
{
    require(fsync(fd) == 0 || errno == EINVAL);
}

void flush_batch(void)
{
    if (batch_size >= SYNCFS_FROM)
        require(syncfs(batch[0]) == 0);
    for (; batch_size; close(batch[--batch_size]))
        flush(batch[batch_size - 1]);
}

void flush_later(int fd)
{
    require((batch[batch_size++] = dup(fd)) >= 0);
    if (batch_size == BATCH_LIMIT)
        flush_batch();
}

/* It does nothing if there is no such directory. */
void flush_parent_later(const char *path)
{
    char *copy = strdup(path);
    require(copy);
    int parent = open(dirname(copy), O_RDONLY | O_DIRECTORY);
    require(parent >= 0 || errno == ENOENT);
    if (parent >= 0) {
        flush_later(parent);
        close(parent);
    }
    free(copy);
}

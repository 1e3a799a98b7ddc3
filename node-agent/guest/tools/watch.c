/* Watching a directory. A record is an event's name and a path below the directory, each ending in NUL.
 *
 * Records go to stdout, or a background watcher buffers them until a client connects to its socket.
 */
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "tools.h"

#define CHANGES (IN_CREATE | IN_MODIFY | IN_DELETE | IN_MOVED_FROM | IN_MOVED_TO | IN_ATTRIB)
#define BUFFER_LIMIT (1 << 20)

static int inotify;
static bool is_recursive, reports_existing, has_overflowed;
static char **directories; /* by watch descriptor, each beginning with "." */
static int directory_count;
static char buffered[BUFFER_LIMIT];
static size_t buffered_length;

static void buffer_event(const char *event_name, const char *path)
{
    size_t room = sizeof buffered - buffered_length;
    size_t length = snprintf(buffered + buffered_length, room, "%s%c%s", event_name, 0, path + strlen("./")) + 1;
    has_overflowed |= length > room;
    buffered_length += has_overflowed ? 0 : length;
}

static void send_events(int fd)
{
    static const char overflow[] = "overflow\0";
    if (write_all(fd, buffered, buffered_length) && has_overflowed)
        write_all(fd, overflow, sizeof overflow);
    buffered_length = has_overflowed = 0;
}

static int add_directory(const char *path, const struct stat *info, int type, struct FTW *place)
{
    (void)info;
    /* Report what was created in a new directory before its watch began. */
    if (reports_existing && place->level && strncmp(path + place->base, PARTIAL_PREFIX, strlen(PARTIAL_PREFIX)))
        buffer_event("create", path);
    if (type != FTW_D)
        return FTW_CONTINUE;
    int watch = inotify_add_watch(inotify, path, CHANGES | IN_ONLYDIR | IN_DONT_FOLLOW);
    require(watch >= 0 || errno == ENOENT || errno == ENOTDIR);
    for (; directory_count <= watch; directories[directory_count++] = NULL)
        require((directories = reallocarray(directories, directory_count + 1, sizeof *directories)));
    if (watch >= 0) {
        free(directories[watch]);
        directories[watch] = strdup(path);
    }
    return is_recursive ? FTW_CONTINUE : FTW_STOP;
}

static void add_tree(const char *path)
{
    nftw(path, add_directory, 64, FTW_PHYS | FTW_MOUNT | FTW_ACTIONRETVAL);
}

/* A watch would follow a directory out of the tree. If it stays inside, its new name is added anew. */
static void drop_tree(const char *path)
{
    size_t length = strlen(path);
    for (int watch = 0; watch < directory_count; watch++) {
        char *directory = directories[watch];
        if (directory && !strncmp(directory, path, length) && strchr("/", directory[length])) {
            inotify_rm_watch(inotify, watch);
            free(directory);
            directories[watch] = NULL;
        }
    }
}

static void handle_event(const struct inotify_event *event)
{
    static uint32_t upload;
    static bool upload_replaces;
    has_overflowed |= event->mask & IN_Q_OVERFLOW;
    if (!event->len || !directories[event->wd])
        return;
    /* An upload is written under another name. It should look as on E2B: an open, a chown and a write. */
    if (!strncmp(event->name, PARTIAL_PREFIX, strlen(PARTIAL_PREFIX))) {
        if (event->cookie) {
            upload = event->cookie;
            upload_replaces = strstr(event->name, REPLACES_SUFFIX);
        }
        return;
    }
    char *path;
    require(asprintf(&path, "%s/%s", directories[event->wd], event->name) > 0);
    bool is_new = event->mask & (IN_CREATE | IN_MOVED_TO), is_upload = event->cookie && event->cookie == upload;
    buffer_event(is_upload && upload_replaces  ? "write"
                 : is_new                      ? "create"
                 : event->mask & IN_MODIFY     ? "write"
                 : event->mask & IN_DELETE     ? "remove"
                 : event->mask & IN_MOVED_FROM ? "rename"
                                               : "chmod",
                 path);
    if (is_upload) {
        buffer_event("chmod", path);
        buffer_event("write", path);
    }
    if (is_new && is_recursive && event->mask & IN_ISDIR)
        add_tree(path);
    if (event->mask & IN_MOVED_FROM && event->mask & IN_ISDIR)
        drop_tree(path);
    free(path);
}

static void read_events(void)
{
    static _Alignas(struct inotify_event) char events[64 << 10];
    for (ssize_t length; (length = read(inotify, events, sizeof events)) > 0;)
        for (char *at = events; at < events + length;) {
            struct inotify_event *event = (struct inotify_event *)at;
            handle_event(event);
            at += sizeof *event + event->len;
        }
}

static void start_watching(const char *path, bool recursive)
{
    push_path(path);
    is_recursive = recursive;
    require(chdir(path) == 0 && (inotify = inotify_init1(IN_NONBLOCK)) >= 0);
    add_tree(".");
    reports_existing = true;
}

void watch(const char *path, bool recursive)
{
    start_watching(path, recursive);
    buffer_event("ready", "./");
    do {
        read_events();
        send_events(STDOUT_FILENO);
    } while (poll(&(struct pollfd){.fd = inotify, .events = POLLIN}, 1, -1) > 0);
}

static struct sockaddr_un address_of(const char *watcher)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "/run/emberbox/watcher-%s", watcher);
    return address;
}

void start_watcher(const char *path, bool recursive, const char *watcher)
{
    start_watching(path, recursive);
    struct sockaddr_un address = address_of(watcher);
    int listener = socket(AF_UNIX, SOCK_STREAM, 0);
    require(bind(listener, (struct sockaddr *)&address, sizeof address) == 0 && listen(listener, 8) == 0);
    signal(SIGHUP, SIG_IGN);
    signal(SIGPIPE, SIG_IGN);
    require(daemon(true, false) == 0);
    struct pollfd watched[] = {{.fd = inotify, .events = POLLIN}, {.fd = listener, .events = POLLIN}};
    for (char ends = false; !ends && poll(watched, 2, -1) > 0;) {
        read_events();
        int client = watched[1].revents ? accept(listener, NULL, NULL) : -1;
        if (client >= 0 && read(client, &ends, 1) == 1)
            ends ? (void)unlink(address.sun_path) : send_events(client);
        close(client);
    }
}

void ask_watcher(const char *watcher, bool to_end)
{
    struct sockaddr_un address = address_of(watcher);
    int fd = socket(AF_UNIX, SOCK_STREAM, 0);
    push_path("the watcher");
    require(connect(fd, (struct sockaddr *)&address, sizeof address) == 0);
    require(write_all(fd, &to_end, 1) && copy(fd, STDOUT_FILENO));
}

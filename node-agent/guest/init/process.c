/* The table of commands. They belong to init and not to a connection, so they outlast every capture. */
#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/param.h>
#include <sys/wait.h>
#include <unistd.h>

#include "init.h"

struct process {
    uint64_t id;
    struct label label;
    int pid, input;
    struct output outputs[2];
    uint64_t input_offset;
    int64_t deadline;
    int wait_status;
    bool terminal, held, input_blocked, exited, timed_out, shut_down, released;
};

static struct process processes[PROCESS_LIMIT];
static size_t process_count;

#define EACH(process) for (struct process *process = processes; process < processes + process_count; process++)

static struct process *find(uint64_t id)
{
    EACH(process)
        if (process->id == id && !process->released)
            return process;
    return NULL;
}

static struct state state_of(const struct process *process, bool ended)
{
    uint32_t flags = ended * STATE_ENDED | process->timed_out * STATE_TIMED_OUT | process->terminal * STATE_TERMINAL |
                     process->shut_down * STATE_SHUT_DOWN;
    return (struct state){flags, process->wait_status};
}

static void signal_command(struct process *process, int signal)
{
    if (signal == SIGKILL)
        kill_descendants(process->id);
    /* The second call covers the moment before the child has made its group. The group -1 would be everyone. */
    if (!process->exited && (process->pid == 1 || kill(-process->pid, signal) != 0))
        kill(process->pid, signal);
}

size_t add_process_fds(struct pollfd *watched, int64_t *deadline)
{
    size_t count = 0;
    EACH(process) {
        for (int stream = 0; stream < 2; stream++)
            if (wants_reading(&process->outputs[stream], process->held))
                watched[count++] = (struct pollfd){.fd = process->outputs[stream].fd, .events = POLLIN};
        if (process->input_blocked)
            watched[count++] = (struct pollfd){.fd = process->input, .events = POLLOUT};
        if (process->deadline < *deadline)
            *deadline = process->deadline;
    }
    return count;
}

void advance_processes(void)
{
    int64_t now = now_milliseconds();
    for (size_t i = process_count; i-- > 0;) {
        struct process *process = &processes[i];
        process->input_blocked = false; /* A write that is still blocked sets it again. */
        if (now >= process->deadline) {
            process->deadline = INT64_MAX;
            process->timed_out = true;
            signal_command(process, SIGKILL);
        }
        for (int stream = 0; stream < 2; stream++)
            collect(&process->outputs[stream], process->held, process->exited);
        if (process->released && process->exited && process->outputs[0].fd < 0 && process->outputs[1].fd < 0) {
            close_if_open(&process->input);
            memmove(process, process + 1, (--process_count - i) * sizeof *process);
            remove_empty_cgroups();
        }
    }
}

/* Orphans are reaped too. Returns whether any child is left. */
bool reap_children(void)
{
    pid_t pid;
    int status;
    while ((pid = waitpid(-1, &status, WNOHANG)) > 0)
        EACH(process) {
            if (process->exited || process->pid != pid)
                continue;
            process->exited = true;
            process->shut_down = is_shutting_down();
            process->wait_status = status;
            process->deadline = INT64_MAX;
            for (int stream = 0; stream < 2; stream++)
                expect_end(&process->outputs[stream]);
        }
    return pid == 0;
}

/* Interactive shells ignore SIGTERM. */
void hang_up_terminals(void)
{
    EACH(process)
        if (process->terminal)
            signal_command(process, SIGHUP);
}

int handle_spawn(struct request *request, struct reply *reply)
{
    (void)reply;
    struct spawn_request spawn;
    if (!TAKE(request, spawn))
        return EINVAL;
    if (find(spawn.id))
        return 0;
    if (process_count == PROCESS_LIMIT)
        return EAGAIN;
    struct output out = open_output(), err = open_output();
    struct child child;
    bool is_alone = true;
    EACH(process)
        is_alone &= process->exited;
    int error = out.ring && err.ring ? start_child(&spawn, request, is_alone, &child) : ENOMEM;
    if (error) {
        free_output(&out);
        free_output(&err);
        return error;
    }
    out.fd = child.outputs[0];
    err.fd = child.outputs[1];
    processes[process_count++] = (struct process){
        .id = spawn.id,
        .label = spawn.label,
        .pid = child.pid,
        .input = child.input,
        .outputs = {out, err},
        .terminal = spawn.flags & SPAWN_TERMINAL,
        .held = spawn.flags & SPAWN_HELD,
        .deadline = spawn.timeout_milliseconds ? now_milliseconds() + spawn.timeout_milliseconds : INT64_MAX,
    };
    return 0;
}

int handle_hold(struct request *request, struct reply *reply)
{
    (void)reply;
    struct hold_request hold;
    if (!TAKE(request, hold))
        return EINVAL;
    struct process *process = find(hold.id);
    if (!process)
        return ESRCH;
    process->held = hold.held;
    for (int stream = 0; stream < 2; stream++)
        process->outputs[stream].acknowledged = oldest_kept(&process->outputs[stream]);
    return 0;
}

int handle_read(struct request *request, struct reply *reply)
{
    struct read_request from;
    if (!TAKE(request, from))
        return EINVAL;
    struct process *process = find(from.id);
    if (!process)
        return ESRCH;
    struct read_reply result = {0};
    bool ended = process->exited;
    for (int stream = 0; from.until != UNTIL_EXIT && stream < 2; stream++) {
        struct output *output = &process->outputs[stream];
        if (from.offsets[stream] > output->written || from.acknowledged[stream] > from.offsets[stream])
            return ERANGE;
        output->acknowledged = MAX(output->acknowledged, from.acknowledged[stream]);
        collect(output, process->held, process->exited);
        uint64_t offset = result.offsets[stream] = MAX(from.offsets[stream], oldest_kept(output));
        result.lengths[stream] = MIN(output->written - offset, CHUNK_LIMIT);
        ended = ended && is_complete(output) && output->written - offset <= CHUNK_LIMIT;
    }
    if (from.until != UNTIL_NOW && !ended && !result.lengths[0] && !result.lengths[1])
        return NOT_YET;
    result.state = state_of(process, ended);
    append(reply, &result, sizeof result);
    for (int stream = 0; stream < 2; stream++)
        append_output(reply, &process->outputs[stream], result.offsets[stream], result.lengths[stream]);
    return 0;
}

int handle_write(struct request *request, struct reply *reply)
{
    (void)reply;
    struct write_request to;
    if (!TAKE(request, to))
        return EINVAL;
    struct process *process = find(to.id);
    if (!process)
        return ESRCH;
    if (to.offset > process->input_offset)
        return ERANGE;
    for (uint64_t done; (done = process->input_offset - to.offset) < request->left;) {
        errno = EPIPE;
        ssize_t length = process->exited ? -1 : write(process->input, request->next + done, request->left - done);
        if (length < 0 && errno == EAGAIN) {
            process->input_blocked = true;
            return NOT_YET;
        }
        /* What nobody will ever read is dropped, as a shell's pipe would drop it. */
        process->input_offset += length < 0 ? request->left - done : (size_t)length;
    }
    if (to.then_close && !process->terminal)
        close_if_open(&process->input);
    return 0;
}

int handle_signal(struct request *request, struct reply *reply)
{
    (void)reply;
    struct signal_request sent;
    if (!TAKE(request, sent))
        return EINVAL;
    struct process *process = find(sent.id);
    if (!process)
        return ESRCH;
    signal_command(process, sent.signal);
    return 0;
}

int handle_resize(struct request *request, struct reply *reply)
{
    (void)reply;
    struct resize_request resize;
    if (!TAKE(request, resize))
        return EINVAL;
    struct process *process = find(resize.id);
    if (!process)
        return ESRCH;
    struct winsize size = {.ws_row = resize.rows, .ws_col = resize.columns};
    return ioctl(process->input, TIOCSWINSZ, &size) == 0 ? 0 : errno;
}

int handle_release(struct request *request, struct reply *reply)
{
    (void)reply;
    uint64_t id;
    if (!TAKE(request, id))
        return EINVAL;
    struct process *process = find(id);
    if (!process)
        return 0;
    process->released = true;
    process->input_blocked = false;
    if (!process->terminal)
        close_if_open(&process->input);
    for (int stream = 0; stream < 2; stream++)
        free_output(&process->outputs[stream]);
    return 0;
}

int handle_list(struct request *request, struct reply *reply)
{
    (void)request;
    EACH(process) {
        struct list_entry entry = {
            process->id, process->input_offset, process->pid, state_of(process, process->exited), process->label,
        };
        if (!process->released)
            append(reply, &entry, sizeof entry);
    }
    return 0;
}

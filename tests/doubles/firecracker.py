"""A double of the jailer, Firecracker and the guest's init, for tests that need no VM.

It accepts exactly the request fields of the version that it plays, keeps a dirty-page log that every
snapshot clears, leaves vsock connections silent after a snapshot, and as 1.16.1 has that version's vsock
bug. Its guest has RAM under /dev/shm and a disk everywhere else, and knows a few commands.

Usage: firecracker.py VERSION jailer|firecracker ARGUMENTS...
"""

import itertools
import json
import os
import socket
import struct
import sys
import threading
import time
import zlib

PAGE = 4096
LISTED = 16
"""It never forgets a process, so it lists only the latest."""
VERSION = sys.argv[1] if __name__ == "__main__" else None
SNAPSHOT_FORMATS = {"1.12.1": "6.0.0", "1.16.1": "10.0.0"}

LOAD_FIELDS = {"snapshot_path", "mem_file_path", "mem_backend", "resume_vm", "network_overrides"}
FIELDS = {
    "/machine-config": {
        "vcpu_count",
        "mem_size_mib",
        "smt",
        "cpu_template",
        "track_dirty_pages",
        "huge_pages",
    },
    "/boot-source": {"kernel_image_path", "initrd_path", "boot_args"},
    "/drives": {"drive_id", "path_on_host", "is_root_device", "is_read_only", "cache_type", "rate_limiter"},
    "/network-interfaces": {"iface_id", "host_dev_name", "guest_mac", "rx_rate_limiter", "tx_rate_limiter"},
    "/vsock": {"guest_cid", "uds_path"},
    "/actions": {"action_type"},
    "/vm": {"state"},
    "/snapshot/create": {"snapshot_type", "snapshot_path", "mem_file_path"},
    # 1.16.1 still takes the old name for tracking, as deprecated. Here it does not, so that we never send it.
    "/snapshot/load": LOAD_FIELDS
    | (
        {"enable_diff_snapshots"}
        if VERSION == "1.12.1"
        else {"track_dirty_pages", "clock_realtime", "vsock_override"}
    ),
    "/balloon": {"amount_mib", "deflate_on_oom", *["free_page_reporting"] * (VERSION != "1.12.1")},
}


class RefusedError(Exception):
    pass


class Slots:
    """Named values, each in the first free page from one that its name's first word picks.

    A process's id is random, and must not decide which chunks a pause has to hash."""

    def __init__(self, read, write, pages):
        self.read, self.write, self.pages = read, write, pages

    def find(self, name):
        page = zlib.crc32(name.partition(" ")[0].encode())
        while True:
            page = self.pages[page % len(self.pages)]
            found, _, value = self.read(page).rstrip(b"\0").decode().partition("\0")
            if found in ("", name):
                return page, value if found else None
            page = page - self.pages[0] + 1

    def get(self, name):
        return self.find(name)[1]

    def names(self, first_word):
        """Oldest first."""
        start = zlib.crc32(first_word.encode())
        for step in itertools.count():
            if not (name := self.read(self.pages[(start + step) % len(self.pages)]).partition(b"\0")[0]):
                return
            if name.startswith(f"{first_word} ".encode()):
                yield name.decode()

    def set(self, name, value):
        self.write(self.find(name)[0], f"{name}\0{value}".encode().ljust(PAGE, b"\0"))


class Machine:
    def __init__(self, faults):
        self.faults = faults
        self.config = {}
        self.state = "Not started"
        self.running = threading.Event()
        self.lock = threading.Lock()
        self.private_pages, self.dirty = {}, set()
        self.memory_file = None
        self.tracks_dirty_pages = False
        self.vsock_epoch, self.reset_sent, self.vsock_stuck = 0, False, False
        self.lingering = set()
        """Scripts that begin with `linger`. They end only in the next VM."""

    def has_fault(self, name):
        return os.access(f"{self.faults}/{name}", os.F_OK)

    def handle(self, path, body):
        route = next((route for route in FIELDS if f"{path}/".startswith(f"{route}/")), None)
        if unknown := set(body) - FIELDS.get(route, set()):
            raise RefusedError(f"unknown field `{unknown.pop()}`")
        if action := {
            "/actions": self.boot,
            "/vm": self.set_state,
            "/snapshot/create": self.snapshot,
            "/snapshot/load": self.load,
        }.get(route):
            return action(body)
        if self.state != "Not started" and "path_on_host" in body:
            self.config[path] |= body
            return self.open_drives()
        if self.state != "Not started" and any(name.endswith("rate_limiter") for name in body):
            self.config[path] |= body
            return None
        if self.state != "Not started":
            raise RefusedError("not supported after starting the microVM")
        self.config[path] = body
        return None

    def boot(self, _):
        for key in ("kernel_image_path", "initrd_path"):
            os.stat(self.config["/boot-source"][key])
        self.tracks_dirty_pages = self.config["/machine-config"].get("track_dirty_pages", False)
        self.attach_devices()
        self.ram.set("kernel", "booted")
        self.state = "Running"
        self.running.set()

    def load(self, body):
        with open(body["snapshot_path"]) as file:
            saved = json.load(file)
        if saved["version"] != VERSION:
            raise RefusedError(f"snapshot of version {saved['version']}")
        self.config = saved["config"]
        self.memory_file = os.open(body["mem_backend"]["backend_path"], os.O_RDONLY)
        self.tracks_dirty_pages = body.get("track_dirty_pages") or body.get("enable_diff_snapshots")
        self.attach_devices()
        if self.ram.get("kernel") != "booted":
            os._exit(1)
        self.state, self.reset_sent = "Paused", True
        if body.get("resume_vm"):
            self.set_state({"state": "Resumed"})

    def attach_devices(self):
        os.stat(self.config["/drives/image"]["path_on_host"])
        self.page_count = self.config["/machine-config"]["mem_size_mib"] * 256
        self.ram = Slots(self.read_page, self.write_page, range(self.page_count))
        self.open_drives()
        serve(self.config["/vsock"]["uds_path"], self.serve_guest)

    def open_drives(self):
        """By their devices in the guest."""
        drives = [each for path, each in self.config.items() if path.startswith("/drives/")]
        self.drives = {
            f"/dev/vd{letter}": os.open(each["path_on_host"], os.O_RDWR)
            for letter, each in zip("bcdef", drives[1:], strict=False)
        }

    def read_page(self, page):
        if page in self.private_pages:
            return self.private_pages[page]
        return bytes(PAGE) if self.memory_file is None else os.pread(self.memory_file, PAGE, page * PAGE)

    def write_page(self, page, data):
        self.private_pages[page] = data
        self.dirty.add(page)

    def set_state(self, body):
        if body["state"] == "Paused":
            self.state = "Paused"
            self.running.clear()
            return
        if self.has_fault("resume"):
            raise RefusedError("cannot resume")
        self.vsock_stuck = VERSION == "1.16.1" and not self.reset_sent
        self.state, self.reset_sent = "Running", False
        self.running.set()

    def snapshot(self, body):
        if self.state != "Paused":
            raise RefusedError("the microVM is not paused")
        self.vsock_epoch += 1
        self.reset_sent = True
        with open(body["snapshot_path"], "w") as file:
            json.dump({"version": VERSION, "config": self.config}, file)
        is_diff = body["snapshot_type"] == "Diff"
        if is_diff and not self.tracks_dirty_pages:
            raise RefusedError("dirty page tracking is off")
        memory = os.open(body["mem_file_path"], os.O_WRONLY | os.O_CREAT)
        os.ftruncate(memory, self.page_count * PAGE)
        for page in sorted(self.dirty) if is_diff else range(self.page_count):
            os.pwrite(memory, self.read_page(page), page * PAGE)
        os.close(memory)
        self.dirty.clear()
        while self.has_fault("slow-snapshot"):
            time.sleep(0.01)
        if self.has_fault("snapshot"):
            raise RefusedError("Cannot perform sync_all on the memory backing file: No space left on device")

    def serve_api(self, stream):
        request = stream.readline().split()
        headers = dict(line.lower().split(b":", 1) for line in iter(lambda: stream.readline().strip(), b""))
        if not request:
            return
        body = json.loads(stream.read(int(headers.get(b"content-length", 0))) or "{}")
        with self.lock:
            try:
                answer = (
                    {"state": self.state} if request[0] == b"GET" else self.handle(request[1].decode(), body)
                )
                status = 200 if answer else 204
            except (RefusedError, OSError) as error:
                status, answer = 400, {"fault_message": str(error)}
        content = json.dumps(answer).encode() if answer else b""
        stream.write(b"HTTP/1.1 %d \r\nContent-Length: %d\r\n\r\n%s" % (status, len(content), content))
        if body == {"state": "Resumed"} and self.has_fault("exit-after-resume"):
            stream.flush()
            os._exit(1)

    def serve_guest(self, stream):
        epoch, silent = self.vsock_epoch, self.vsock_stuck
        stream.readline()
        self.running.wait()
        if silent or self.ram.get("hung"):
            stream.read()
            return
        stream.write(b"OK 1073741824\n")
        while not stream.flush() and (head := stream.read(8)):
            operation, length = struct.unpack("<II", head)
            payload = stream.read(length)
            self.running.wait()
            with self.lock:
                is_waiting = operation == 6 and payload[:8] in self.lingering
                if epoch != self.vsock_epoch or self.state != "Running" or is_waiting:
                    continue
                code, reply = self.answer(operation, payload)
            stream.write(struct.pack("<II", code, len(reply)) + reply)

    def answer(self, operation, payload):
        process = f"process {payload[:8].hex()}"
        if operation == 1:
            return 0, struct.pack("<I", 1)
        if operation == 2:
            self.ram.set("/proc/sys/kernel/hostname", payload[72:-1].decode() + "\n")
            if self.ram.get("churns"):
                os.pwrite(self.drives["/dev/vdb"], bytes(65 << 20), 64 << 20)
        elif operation == 3:
            return (0, b"user:x:1000:1000::/home/user:\n") if payload[8:] == b"/etc/passwd\0" else (2, b"")
        elif operation == 4:
            path, _, content = payload[16:].partition(b"\0")
            if not path.startswith((b"/etc/", b"/run/")) or path.endswith(b"/identity"):
                self.place(path.decode()).set(path.decode(), content.decode())
        elif operation == 5 and not self.ram.get(process):
            groups, count = struct.unpack_from("<II", payload, 32)
            words = payload[172 + 4 * groups :].decode().split("\0")[1:-1]
            if words[count - 1].startswith("linger "):
                words[count - 1] = words[count - 1].removeprefix("linger ")
                self.lingering.add(payload[:8])
            status, output = self.run(words[:count], dict(each.split("=", 1) for each in words[count:]))
            self.ram.set(process, json.dumps([status, output.decode()]))
        elif operation == 6:
            if not self.ram.get(process):
                return 3, b""
            status, text = json.loads(self.ram.get(process))
            offset, until = struct.unpack_from("<8xQ24xI", payload)
            output = b"" if until == 2 else text.encode()[offset:]
            return 0, struct.pack("<IIQQII", 1, status << 8, offset, 0, len(output), 0) + output
        elif operation == 11:
            return 0, b"".join(map(self.list_entry, list(self.ram.names("process"))[-LISTED:]))
        elif operation == 12:
            os._exit(0)
        return 0, b""

    def list_entry(self, process):
        """Only a client's commands are listed, since a client is the only one that attaches again."""
        id, status = bytes.fromhex(process.split()[1]), json.loads(self.ram.get(process))[0]
        return struct.pack("<8sQIII128s", id, 0, 2, 1, status << 8, b"") if id[-1] == 1 else b""

    def place(self, path):
        if path.startswith(("/dev/shm/", "/proc/", "/run/")):
            return self.ram
        drive = self.drives[self.ram.get(f"mount {os.path.dirname(path)}") or "/dev/vdb"]
        # A stretch of the smallest disk that mkfs leaves empty.
        return Slots(
            lambda page: os.pread(drive, PAGE, page * PAGE),
            lambda page, data: os.pwrite(drive, data, page * PAGE),
            range(12288, 16000),
        )

    def run(self, command, env):
        if command[:2] == ["sh", "-c"] and command[3:4] == ["sh"]:
            # One of the scripts that E2B's templates begin with.
            return 0, b""
        is_script, place = command[:2] in (["sh", "-c"], ["/bin/sh", "-c"]), self.place
        words = command[-1].split() if is_script else command
        match words:
            case ["cat", *paths]:
                values = [place(path).get(path) for path in paths]
                return int(None in values), "".join(filter(None, values)).encode()
            case ["echo", "c", ">", "/proc/sysrq-trigger"]:
                os._exit(0)
            case ["echo", value, ">", path]:
                place(path).set(path, value + "\n")
            case ["echo", value, ">>", path]:
                place(path).set(path, (place(path).get(path) or "") + value + "\n")
            case ["printenv", name]:
                return (0, f"{env[name]}\n".encode()) if name in env else (1, b"")
            case ["printenv", name, "&&", "exit", status]:
                return int(status), f"{env[name]}\n".encode()
            case ["exit", status]:
                return int(status), b""
            case ["poweroff" | "reboot" as how, *_]:
                os.pwrite(self.drives["/dev/vdb"], f"emberbox {how}".encode(), 0)
                os._exit(0)
            case [_, "mount", device, size, path, _]:
                self.ram.set(f"mount {path}", device)
                return int(os.fstat(self.drives[device]).st_size != int(size)), b""
            case [_, "resolve", *paths]:
                return 0, "".join(f"{path}\0" for path in paths).encode()
            case (
                [_, "activity" | "stop-others" | "place"]
                | [_, "lend" | "take-back" | "export", *_]
                | [_, "free-ranges", _, _]
            ):
                pass
            case ["random", ">", path]:
                place(path).set(path, os.urandom(8).hex())
            case ["hang"]:
                self.ram.set("hung", "yes")
            case ["churn"]:
                self.ram.set("churns", "yes")
            case ["fill", mebibytes]:
                empty = (page for page in range(self.page_count) if not self.read_page(page)[0])
                for page in itertools.islice(empty, int(mebibytes) * 256):
                    self.write_page(
                        page, f"fill {page}\0{os.urandom(2000).hex()}".encode().ljust(PAGE, b"\0")
                    )
            case ["sync"] | ["true"] | [_, "sync"]:
                pass
            case _:
                return 127, b""
        return 0, b""


def serve(path, handler):
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen(128)

    def converse(connection):
        try:
            with connection, connection.makefile("rwb") as stream:
                handler(stream)
        except OSError:
            return

    def accept():
        while True:
            threading.Thread(target=converse, args=(listener.accept()[0],)).start()

    threading.Thread(target=accept).start()


def jailer(arguments):
    def option(name):
        return arguments[arguments.index(name) + 1]

    jails = option("--chroot-base-dir")
    os.chdir(f"{jails}/firecracker/{option('--id')}/root")
    if pid := os.fork():
        with open("firecracker.pid", "x") as file:
            file.write(str(pid))
        os._exit(0)
    serve(option("--api-sock"), Machine(faults=f"{jails}/../../../vmm-faults").serve_api)
    threading.Event().wait()


if __name__ == "__main__":
    if sys.argv[2] == "jailer":
        jailer(sys.argv[3:])
    print(f"Firecracker v{VERSION}" if sys.argv[3] == "--version" else f"v{SNAPSHOT_FORMATS[VERSION]}")

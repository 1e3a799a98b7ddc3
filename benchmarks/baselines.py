"""The two designs that Emberbox is measured against. This runs on the node, with nothing of the product.

bare: the least that starts the jailer, loads a snapshot and runs a command. It has no cgroup, firewall, check
or record, and does not reseed the guest. Its guest's one tap device is made once, and leads nowhere.

full-copy: the same, with a Full snapshot, a copy of the disk, and SHA-256 of both at pause and at restore.

Usage: baselines.py STORE HANDSHAKE, with the agent's time-out for a handshake. It reads each call from the
FIFO `calls`, and writes its stages' seconds to `answers`.
"""

import hashlib
import itertools
import json
import os
import select
import shutil
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

UID = 1_800_000_000
DISK_MIB = 256
FILES = ("state", "memory", "disk")
HELLO, SPAWN, READ = 1, 5, 6
UNTIL_EXIT = 2

stages: dict[str, float] = {}
numbers = itertools.count(1)


@contextmanager
def stage(name: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    stages[name] = time.perf_counter() - began


def dial(path: Path) -> socket.socket:
    """Ever more slowly, since on one CPU each try is taken from the jailer."""
    began, connection, address = time.monotonic(), socket.socket(socket.AF_UNIX), str(path)
    while connection.connect_ex(address):
        time.sleep(max((time.monotonic() - began) / 30, 0.0005))
    return connection


class Vm:
    def __init__(self, files: dict[str, Path], handshake: float) -> None:
        self._handshake = handshake
        self.root = Path("firecracker", id := f"vm{next(numbers)}", "root")
        self.root.mkdir(parents=True)
        for name, path in files.items():
            os.link(path, self.root / name)
        jail = ["--id", id, "--uid", str(UID), "--gid", str(UID), "--chroot-base-dir", str(Path.cwd())]
        command = ["bin/jailer", "--exec-file", "bin/firecracker", *jail, "--", "--api-sock", "api"]
        self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
        self.api, self.guest = dial(self.root / "api"), None

    def ask(self, method: str, path: str, **body: object) -> None:
        text = json.dumps(body)
        self.api.sendall(f"{method} {path} HTTP/1.1\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode())
        assert (answer := self.api.recv(4096)).startswith(b"HTTP/1.1 204"), answer

    def snapshot(self, kind: str) -> None:
        self.guest = None
        self.ask("PATCH", "/vm", state="Paused")
        self.ask(
            "PUT",
            "/snapshot/create",
            snapshot_type=kind,
            snapshot_path="new-state",
            mem_file_path="new-memory",
        )

    def run(self, *argv: str) -> None:
        timeout = self._handshake
        while not self.guest:
            self.guest = dial(self.root / "vsock")
            try:
                # As the agent does, since a request can be lost just after a restore.
                self.guest.settimeout(timeout / 8)
                self.guest.sendall(b"CONNECT 1024\n")
                self.guest.recv(64)
                self.guest.settimeout(None)
                self.greet()
            except (OSError, struct.error) as error:
                self.guest = None
                timeout *= 2 if isinstance(error, TimeoutError) else 1
                time.sleep(0.005)
        spawn = struct.pack("<QQIIIHHIII128s", id := next(numbers), 0, 0, 0, 0, 0, 0, 0, len(argv), 1, b"")
        self.call(SPAWN, spawn + "\0".join(("/", *argv, "PATH=/usr/bin:/bin", "")).encode())
        ending = self.call(READ, struct.pack("<QQQQQI", id, 0, 0, 0, 0, UNTIL_EXIT))
        assert struct.unpack_from("<II", ending) == (1, 0), argv

    def greet(self) -> None:
        """A guest that has reset the connection says so only when more comes. So ping, as the agent does."""
        assert self.guest
        for pings in itertools.count():
            self.send(HELLO, b"")
            if select.select([self.guest], [], [], self._handshake / 8 * 2**pings)[0]:
                break
        for _ in range(pings + 1):
            self.reply()

    def call(self, operation: int, payload: bytes) -> bytes:
        self.send(operation, payload)
        return self.reply()

    def send(self, operation: int, payload: bytes) -> None:
        assert self.guest
        self.guest.sendall(struct.pack("<II", operation, len(payload)) + payload)

    def reply(self) -> bytes:
        assert self.guest
        code, length = struct.unpack("<II", self.guest.recv(8, socket.MSG_WAITALL))
        assert not code, os.strerror(code)
        return self.guest.recv(length, socket.MSG_WAITALL)

    def end(self) -> None:
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self.root.parent)


def digests(directory: Path) -> list[bytes]:
    found = []
    for name in FILES:
        with (directory / name).open("rb") as file:
            found.append(hashlib.file_digest(file, "sha256").digest())
    return found


class Baselines:
    """Each public method is a call."""

    vm: Vm

    def __init__(self, store: Path, handshake: float) -> None:
        self._handshake = handshake
        # Copies, since a link would make the agent hash its own again.
        Path("bin").mkdir()
        for name in ("firecracker", "jailer", "vmlinux", "rootfs"):
            shutil.copy(next(store.glob(f"blobs/*/{name}")), Path("bin", name.replace("rootfs", "image")))
        shutil.copy(store / "scratch/initramfs", "bin")
        version = subprocess.check_output(["bin/firecracker", "--version"], text=True).split()[1]
        self._is_old = version.startswith("v1.12")
        self._tracking = "enable_diff_snapshots" if self._is_old else "track_dirty_pages"
        subprocess.run(["ip", "tuntap", "add", "tap0", "mode", "tap", "user", str(UID)], check=True)
        self._saved, self._digests = Path("saved"), list[bytes]()

    def boot(self, memory_mib: int, arguments: str) -> None:
        self._new_disk()
        subprocess.run(
            ["mkfs.ext4", "-q", "-E", "lazy_journal_init=1", "-b4096", "disk", f"{DISK_MIB}M"], check=True
        )
        files = {name: Path("bin", name) for name in ("vmlinux", "initramfs", "image")}
        vm = self.vm = Vm(files | {"disk": Path("disk")}, self._handshake)
        vm.ask("PUT", "/machine-config", vcpu_count=1, mem_size_mib=memory_mib, track_dirty_pages=True)
        vm.ask(
            "PUT", "/boot-source", kernel_image_path="vmlinux", initrd_path="initramfs", boot_args=arguments
        )
        for id in ("image", "disk"):
            vm.ask(
                "PUT",
                f"/drives/{id}",
                drive_id=id,
                path_on_host=id,
                is_root_device=False,
                is_read_only=id == "image",
            )
        vm.ask("PUT", "/network-interfaces/eth0", iface_id="eth0", host_dev_name="tap0")
        vm.ask("PUT", "/vsock", guest_cid=3, uds_path="vsock")
        if not self._is_old:
            vm.ask("PUT", "/balloon", amount_mib=0, deflate_on_oom=False, free_page_reporting=True)
        vm.ask("PUT", "/actions", action_type="InstanceStart")
        vm.run("true")

    def run(self, script: str) -> None:
        self.vm.run("sh", "-c", script)

    def end(self) -> None:
        self.vm.end()

    def freeze(self) -> None:
        with stage("freeze"):
            self.vm.snapshot("Diff")
            self.vm.ask("PATCH", "/vm", state="Resumed")
        (self.vm.root / "new-memory").unlink()

    def bare_pause(self) -> None:
        self._snapshot()
        subprocess.run(["cp", "--reflink=auto", "disk", self._saved], check=True)
        self._flush_and_end()

    def full_copy_pause(self) -> None:
        self._snapshot()
        with stage("disk"):
            shutil.copyfile("disk", self._saved / "disk")
        with stage("hash"):
            self._digests = digests(self._saved)
        self._flush_and_end()

    def full_copy_restore(self) -> None:
        with stage("hash"):
            assert digests(self._saved) == self._digests
        with stage("disk"):
            shutil.copyfile(self._saved / "disk", self._new_disk())
        self._load()

    def bare_restore(self) -> None:
        """Off the clock, the disk is put back as the snapshot knew it."""
        subprocess.run(["cp", "--reflink=auto", self._saved / "disk", self._new_disk()], check=True)
        self._load()

    def _snapshot(self) -> None:
        shutil.rmtree(self._saved, ignore_errors=True)
        self._saved.mkdir()
        with stage("snapshot"):
            self.vm.snapshot("Full")
            for name in ("state", "memory"):
                (self.vm.root / f"new-{name}").rename(self._saved / name)

    def _flush_and_end(self) -> None:
        with stage("flush"):
            for path in (*self._saved.iterdir(), self._saved):
                os.fsync(fd := os.open(path, os.O_RDONLY))
                os.close(fd)
        self.vm.end()

    def _new_disk(self) -> Path:
        (disk := Path("disk")).unlink(missing_ok=True)
        disk.touch()
        os.chown(disk, UID, UID)
        return disk

    def _load(self) -> None:
        with stage("jail"):
            files = {name: self._saved / name for name in ("state", "memory")}
            self.vm = Vm(files | {"disk": Path("disk"), "image": Path("bin/image")}, self._handshake)
        with stage("load"):
            memory = {"backend_type": "File", "backend_path": "memory"}
            options = {"resume_vm": True, self._tracking: True}
            self.vm.ask("PUT", "/snapshot/load", snapshot_path="state", mem_backend=memory, **options)
        with stage("command"):
            self.vm.run("true")


def main() -> None:
    baselines = Baselines(Path(sys.argv[1]), float(sys.argv[2]))
    Path("answers").write_text("{}\n")
    while True:
        call = json.loads(Path("calls").read_text())
        stages.clear()
        # Until the shell that made the call has come to rest.
        time.sleep(0.1)
        getattr(baselines, call[0])(*call[1:])
        Path("answers").write_text(json.dumps(stages) + "\n")


if __name__ == "__main__":
    main()

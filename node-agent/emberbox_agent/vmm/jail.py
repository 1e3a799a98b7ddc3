"""The directory and the cgroup that confine one VMM.

The VMM owns the directory, so nothing in it is trusted: no path there is followed, and files that it must
write are made by the agent and read back through the agent's own descriptors.
"""

import errno
import os
import socket
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from tenacity import retry, retry_if_exception, stop_after_delay, wait_fixed

from emberbox_agent.store import durable
from emberbox_agent.store.manifest import VOLUMES
from emberbox_agent.store.verified import VerifiedFiles
from emberbox_node.requirements import CGROUPS

# Checkpoints have the first four names frozen into them.
IMAGE = "image.erofs"
DISK = "disk.ext4"
NO_VOLUME = "no-volume"
VSOCK = "vsock.sock"
API = "api.sock"
SPARE = "spare-"
"""Begins the name of a jail that no sandbox has yet. Its owner's id is then put before that."""

_WEIGHT_OF_A_CPU, _USUAL_WEIGHT, _MOST_WEIGHT = 39, 100, 10_000


class Jail:
    def __init__(self, jails: Path, cgroup_parent: str, id: str) -> None:
        self._place(jails / "firecracker" / id)
        self.vmm_id = id[max(id.find(SPARE), 0) :]
        """What the jailer was told, which names the process and the cgroup for good."""
        self._cgroup = CGROUPS / cgroup_parent / self.vmm_id

    def create(self) -> None:
        self.root.mkdir(mode=0o700, parents=True)

    def claim(self, owner: str, limits: Mapping[str, str]) -> None:
        """For a spare."""
        self._place(self.directory.rename(self.directory.with_name(f"{owner}-{self.id}")))
        self.limit(limits)

    def limit(self, limits: Mapping[str, str]) -> None:
        for name, value in limits.items():
            with durable.opened(self._cgroup / name, os.O_WRONLY) as fd:
                os.write(fd, value.encode())

    def set_parent_weight(self, cpus: int) -> None:
        """Have all VMs together compete for CPU as a pod does that requests that many."""
        with durable.opened(self._cgroup.parent / "cpu.weight", os.O_WRONLY) as fd:
            os.write(fd, b"%d" % min(max(cpus * _WEIGHT_OF_A_CPU, _USUAL_WEIGHT), _MOST_WEIGHT))

    def link_files(
        self, drives: Mapping[str, Path], uid: int, files: Mapping[str, Path], verified: VerifiedFiles
    ) -> None:
        """Give the VMM `drives` to write and `files` to read. Only hard links share a page cache."""
        for name, path in drives.items():
            with durable.opened(path) as fd:
                os.fchown(fd, uid, uid)
            os.link(path, self.root / (name if name in VOLUMES else DISK))
        with durable.opened(self.root / NO_VOLUME, os.O_RDWR | os.O_CREAT | os.O_EXCL) as fd:
            os.fchown(fd, uid, uid)
        for name, path in files.items():
            verified.link(path, self.root / name)

    def unlink_files(self, files: Mapping[str, Path], verified: VerifiedFiles) -> None:
        for name, path in files.items():
            verified.unlink(path, self.root / name)

    @contextmanager
    def empty_file(self, name: str, uid: int) -> Iterator[int]:
        path = self.root / name
        path.unlink(missing_ok=True)
        with durable.opened(path, os.O_RDWR | os.O_CREAT | os.O_EXCL) as fd:
            try:
                os.fchown(fd, uid, uid)
                yield fd
            finally:
                with suppress(OSError):
                    path.unlink()

    def dial(self, name: str) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            with durable.opened(self.root / name, os.O_PATH) as fd:
                if not stat.S_ISSOCK(os.fstat(fd).st_mode):
                    raise ConnectionRefusedError(f"{name} is not a socket")
                # This path is short enough, and the VMM cannot point it elsewhere.
                connection.connect(f"/proc/self/fd/{fd}")
        except OSError:
            connection.close()
            raise
        return connection

    def usage(self) -> tuple[float, int]:
        """Seconds of CPU so far, and bytes of memory now."""
        times = dict(line.split() for line in (self._cgroup / "cpu.stat").read_text().splitlines())
        return int(times["usage_usec"]) / 1e6, int((self._cgroup / "memory.current").read_text())

    def remove(self) -> None:
        """The directory goes last, since it is how a later agent would learn of the cgroup."""
        self._remove_cgroup()
        durable.remove(self.directory)

    def _place(self, directory: Path) -> None:
        self.id, self.directory, self.root = directory.name, directory, directory / "root"

    # A cgroup stays busy for a moment after its last process has exited.
    @retry(
        retry=retry_if_exception(lambda error: getattr(error, "errno", None) == errno.EBUSY),
        wait=wait_fixed(0.01),
        stop=stop_after_delay(5),
        reraise=True,
    )
    def _remove_cgroup(self) -> None:
        with suppress(FileNotFoundError):
            self._cgroup.rmdir()

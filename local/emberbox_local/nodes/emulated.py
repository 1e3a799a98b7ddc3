"""A node for a machine without hardware virtualisation.

QEMU's software CPU emulates AMD-V, so a Linux booted on it has a real /dev/kvm, and the unchanged agent,
jailer and Firecracker run there. It needs no root. It sees this machine's /usr and Python, read-only.
"""

import base64
import fcntl
import itertools
import json
import os
import secrets
import shlex
import shutil
import socket
import sys
from pathlib import Path

from emberbox_local import bucket, registry
from emberbox_local.cluster_dir import ClusterDir
from emberbox_local.downloads import images, kernels
from emberbox_local.downloads.cache import location
from emberbox_local.downloads.firecracker import FALLBACK_PROGRAMS
from emberbox_local.nodes import proxy
from emberbox_local.nodes.node import CAPACITY, Node, agent_command, peer_port_name, python_path
from emberbox_local.pki import LOOPBACK
from emberbox_local.shell import LocalError, run
from emberbox_local.system import QEMU
from emberbox_node.wire import DEFAULT_PEER_PORT, DEFAULT_PORT

_MEMORY_MIB = 4096
_DISK_GIB = 64
_SCRIPT_SECONDS = 300
_MODULES = (
    *("kvm_amd", "virtio_blk", "virtio_net", "virtio_rng", "9pnet_virtio", "9p", "xfs", "tun", "loop"),
    *("nft_chain_nat", "nft_connlimit", "nft_ct", "nft_limit", "nft_masq", "nft_redir", "nft_reject_inet"),
    *("nf_conntrack_netlink", "veth", "nbd"),
)
# QEMU can overlook a timer interrupt that comes just as the node enters a guest. The timer is set again only
# by its own handler, so the node then stands still until some device interrupts it. `init.sh` keeps reading
# this device, whose rate limit turns that into one interrupt every 250 ms.
_PACEMAKER = "virtio-rng-pci,max-bytes=64,period=250"
_COMMAND_LINE = "console=ttyS0 quiet possible_cpus=1 panic=-1 cryptomgr.notests"
# QEMU translates each branch into its own code, so a kernel's defences against speculation only cost time.
_NO_MITIGATIONS = "mitigations=off"
# After a cmpxchg16b, QEMU 7.2 can leave part of an operand in EFLAGS. If the guest exits just then, as a
# restored one often does, its kernel dies of a double fault. The node keeps the instruction, or KVM would
# hide it from the guests' programs too.
GUEST_KERNEL_ARGUMENTS = [_NO_MITIGATIONS, "clearcpuid=cx16"]
_CONFIG = Path("/etc/emberbox")
_DATA = Path("/var/lib/emberbox")
# An address inside QEMU's own network, which it forwards to the registry on our loopback.
REGISTRY = "10.0.2.100:5000"
BUCKET = "10.0.2.100:8333"
# Where a node that is not offline finds our loopback.
_THIS_MACHINE = "10.0.2.2"
TIMEOUTS = {
    "vmm": 120,
    "snapshot": 1800,
    "boot": 240,
    "handshake": 2,
    "guest": 120,
    "reattach": 20,
    "shutdown": 30,
    "pull": 3600,
    "peer": 120,
}


class EmulatedNode(Node):
    modules: tuple[str, ...] = _MODULES

    def __init__(self, cluster_dir: ClusterDir, number: int, offline: bool) -> None:
        super().__init__(cluster_dir, number)
        self._offline = offline

    @property
    def store(self) -> Path:
        return _DATA / "store"

    @property
    def peer_address(self) -> str:
        return peer_address(self.number)

    def start(self, firecracker: Path, debian: Path) -> None:
        self.directory.mkdir(exist_ok=True)
        self._create_disk()
        command = agent_command(_CONFIG / "agent.json")
        python = [Path(sys.base_prefix).resolve(), *python_path(), location("bytecode")]
        shares = _outermost(
            [Path("/usr"), Path("/etc/ssl/certs"), *python, firecracker, debian, *_preloaded()]
        )
        self._build_initramfs(firecracker, debian, command, shares)
        network = [
            f"user,id=net,ipv6=off,restrict={'on' if self._offline else 'off'}",
            *(f"hostfwd=tcp:{LOOPBACK}:{ours}-:{its}" for ours, its in self.inward_ports().items()),
            *(
                f"guestfwd=tcp:{its}-cmd:boot/busybox nc {LOOPBACK} {ours}"
                for its, ours in self.outward_ports().items()
            ),
        ]
        self.daemon.start(
            # With more than one emulated CPU, nested guests crash. With room for only one, QEMU leaves out
            # the memory barriers that virtio needs to be sure of its interrupts.
            *(QEMU, "-machine", "q35", "-accel", "tcg", "-cpu", "EPYC,+svm,+npt", "-smp", "1,maxcpus=2"),
            *("-m", str(_MEMORY_MIB), "-nodefaults", "-display", "none", "-no-reboot"),
            *("-kernel", debian / "node/vmlinuz", "-initrd", "initramfs"),
            *("-append", f"{_COMMAND_LINE} {_NO_MITIGATIONS}"),
            *("-serial", "stdio", "-serial", "unix:shell.sock,server=on,wait=off"),
            *("-drive", "file=data.xfs,format=raw,if=virtio,discard=unmap", "-device", _PACEMAKER),
            *("-netdev", ",".join(network), "-device", "virtio-net-pci,netdev=net,romfile="),
            *(option for number, path in enumerate(shares) for option in _share_options(number, path)),
            cwd=self.directory,
        )

    def inward_ports(self) -> dict[int, int]:
        ports = self._cluster_dir.ports
        return {
            ports.claim(self.name): DEFAULT_PORT,
            ports.claim(peer_port_name(self.number)): DEFAULT_PEER_PORT,
        }

    def outward_ports(self) -> dict[str, int]:
        ports = self._cluster_dir.ports
        numbers = itertools.takewhile(lambda number: peer_port_name(number) in ports, itertools.count(1))
        peers = {peer_address(number): ports[peer_port_name(number)] for number in numbers}
        return {REGISTRY: ports["registry"], **peers} | (
            {BUCKET: ports[bucket.PORT]} if bucket.PORT in ports else {}
        )

    def run(self, script: str) -> str:
        """Run a script over the node's second serial port, which `init.sh` serves."""
        id = secrets.token_hex(8).encode()
        directory = os.open(self.directory, os.O_RDONLY)
        try:
            fcntl.flock(directory, fcntl.LOCK_EX)
            with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as replies:
                connection.settimeout(_SCRIPT_SECONDS)
                connection.connect(f"/proc/self/fd/{directory}/shell.sock")
                connection.sendall(b"%s %s\n" % (id, base64.b64encode(script.encode())))
                reply = next((line for line in replies if line.startswith(id)), None)
        finally:
            os.close(directory)
        if not reply:
            raise LocalError(f"{self.name} went down while it ran a script")
        _, status, encoded = reply.split(b" ")
        output = base64.b64decode(encoded).decode(errors="replace")
        if int(status):
            raise LocalError(f"a script on {self.name} exited with status {int(status)}: {output}")
        return output

    def _create_disk(self) -> None:
        if not (disk := self.directory / "data.xfs").exists():
            staged = disk.with_suffix(".new")
            with staged.open("wb") as file:
                file.truncate(_DISK_GIB << 30)
            run("mkfs.xfs", "-q", "-m", "reflink=1", staged)
            staged.rename(disk)

    def _build_initramfs(
        self, firecracker: Path, debian: Path, command: list[str], shares: list[Path]
    ) -> None:
        boot = self.directory / "boot"
        shutil.rmtree(boot, ignore_errors=True)
        kernels.copy_modules(debian / "node", self.modules, boot / "modules")
        shutil.copy(debian / "busybox", boot)
        shutil.copy(Path(__file__).with_name("init.sh"), boot / "init")
        (boot / "init").chmod(0o755)
        shutil.copytree(self.identity(), boot / _CONFIG.relative_to("/"))
        settings = {
            "data": _DATA,
            "identity": _CONFIG,
            "firecracker": firecracker,
            "guestKernel": debian / "guest",
            "guestKernelArguments": GUEST_KERNEL_ARGUMENTS,
            "registriesConf": _CONFIG / "registries.conf",
            "cgroupParent": self.cgroup,
            "address": "0.0.0.0",
            "timeouts": TIMEOUTS,
            "spares": {"delay": 3},
            "capacity": CAPACITY,
            "images": {"preloaded": _preloaded(), "fillAfter": 30},
            # A cluster may have begun with these, before the pinned release came within reach.
            "transfers": {"trustedPrograms": FALLBACK_PROGRAMS},
        }
        if self._bucket.exists:
            shutil.copytree(self._bucket.credentials, boot / _CONFIG.relative_to("/") / "bucket")
            settings["bucket"] = self._bucket.settings(BUCKET, _CONFIG / "bucket")
        exports = (
            "" if self._offline else proxy.exports(_THIS_MACHINE, f"{REGISTRY},{BUCKET.partition(':')[0]}")
        )
        for name, text in {
            "emberbox/agent.json": json.dumps(settings | self._cluster_dir.agent_settings, default=str),
            "emberbox/agent.sh": f"{exports}exec {shlex.join(command)}\n",
            "emberbox/registries.conf": registry.registries_conf(REGISTRY),
            "emberbox/shares": "".join(f"{path}\n" for path in shares),
            "machine-id": self.machine_id().read_text(),
            "hostname": self.name,
            "hosts": f"{LOOPBACK} localhost {self.name}\n",
            "resolv.conf": "nameserver 10.0.2.3\n",
            "passwd": "root:x:0:0::/root:/bin/sh\n",
        }.items():
            (boot / "etc" / name).write_text(text)
        names = "\n".join(str(path.relative_to(boot)) for path in sorted(boot.rglob("*"))).encode()
        archive = run(boot / "busybox", "cpio", "-o", "-H", "newc", "-R", "0:0", input=names, cwd=boot)
        (self.directory / "initramfs").write_bytes(archive)


def peer_address(number: int) -> str:
    """Inside QEMU's own network, like the registry's."""
    return f"10.0.2.101:{DEFAULT_PEER_PORT + number}"


def _preloaded() -> list[Path]:
    return [path] if (path := location(images.BASE)).exists() else []


def _outermost(directories: list[Path]) -> list[Path]:
    return sorted({path for path in directories if not any(other in path.parents for other in directories)})


def _share_options(number: int, path: Path) -> tuple[str, str]:
    escaped = str(path).replace(",", ",,")
    return (
        "-virtfs",
        f"local,path={escaped},mount_tag=share{number},security_model=none,readonly=on,multidevs=remap",
    )

"""What this node is, and whether a checkpoint can be restored on it exactly."""

import hashlib
import hmac
import os
import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from emberbox_agent.errors import SetupError, UnusableCheckpointError
from emberbox_agent.guest import protocol
from emberbox_agent.settings import Settings
from emberbox_agent.store.manifest import Runtime
from emberbox_api.status import Reason
from emberbox_api.stored import Compatibility, node_class
from emberbox_node import requirements

_CPU_FIELDS = ("vendor_id", "cpu family", "model", "stepping", "microcode", "flags")
_OF_PROGRAMS = {"firecracker", "snapshot_format", "guest_kernel"}


def require_virtualisation() -> None:
    if os.geteuid() != 0:
        raise SetupError("the agent must run as root, to jail VMs")
    if fault := next((fault for _, fault in requirements.check() if fault), None):
        raise SetupError(fault)


def _cpu() -> dict[str, str]:
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    return {
        key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first.splitlines())
    }


@dataclass(frozen=True)
class Host:
    architecture: str
    kernel: str
    identity: str
    cpu: str
    class_pairs: frozenset[tuple[str, str]] = frozenset()
    """From and to: where the administrator has found that memory restores although the classes differ."""

    @classmethod
    def read(cls, settings: Settings) -> Self:
        machine_id = settings.machine_id
        if not machine_id.is_file() or not (secret := machine_id.read_bytes().strip()):
            raise SetupError(f"{machine_id} is missing or empty: create it, or set machineId to another file")
        cpu = _cpu()
        fingerprint = "\n".join(" ".join(sorted(cpu.get(field, "").split())) for field in _CPU_FIELDS)
        return cls(
            architecture=platform.machine(),
            kernel=platform.release(),
            identity=hmac.new(secret, b"emberbox host", "sha256").hexdigest()[:32],
            cpu=hashlib.sha256(fingerprint.encode()).hexdigest()[:32],
            class_pairs=frozenset((each.source, each.target) for each in settings.transfers.class_pairs),
        )

    @property
    def classes(self) -> list[str]:
        """Its own class, and then the others whose memory it restores."""
        own = node_class(self.architecture, self.kernel, self.cpu)
        return [own, *sorted(source for source, target in self.class_pairs if target == own)]

    def compatibility(self, runtime: Runtime) -> Compatibility:
        return Compatibility(
            firecracker=runtime.firecracker_version,
            snapshot_format=runtime.snapshot_format,
            architecture=self.architecture,
            host_kernel=self.kernel,
            host=self.identity,
            cpu=self.cpu,
            guest_kernel=f"sha256:{runtime.kernel.sha256}",
            guest_protocol=runtime.guest_protocol,
        )

    def differences(self, needed: Compatibility | None) -> list[str]:
        """Leaves out Firecracker and the guest kernel, of which a checkpoint holds its own."""
        return _differences(needed, self._offered(needed)) if needed else []

    def require_match(self, needed: Compatibility, runtime: Runtime, any_class: bool) -> None:
        """Firecracker itself only logs a CPU that differs."""
        of_programs = self.compatibility(runtime).model_dump(include=_OF_PROGRAMS)
        if differences := _differences(needed, of_programs | self._offered(needed, any_class)):
            message = f"The checkpoint does not fit this node: {'; '.join(differences)}"
            raise UnusableCheckpointError(Reason.CHECKPOINT_INCOMPATIBLE, message)

    def _offered(self, needed: Compatibility, any_class: bool = False) -> dict[str, object]:
        always = {"architecture": self.architecture, "guestProtocol": protocol.VERSION}
        if any_class or needed.node_class in self.classes:
            return always
        return {"hostKernel": self.kernel, "cpu": self.cpu, **always}


def _differences(needed: Compatibility, offered: dict[str, object]) -> list[str]:
    wanted = needed.to_json()
    return [
        f"{field} was {wanted[field]} and is now {value}"
        for field, value in offered.items()
        if value != wanted[field]
    ]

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
from emberbox_agent.store.manifest import Runtime
from emberbox_api.status import Reason
from emberbox_api.stored import Compatibility
from emberbox_node import requirements

_CPU_FIELDS = ("vendor_id", "cpu family", "model", "stepping", "microcode", "flags")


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

    @classmethod
    def read(cls, machine_id: Path) -> Self:
        if not machine_id.is_file() or not (secret := machine_id.read_bytes().strip()):
            raise SetupError(f"{machine_id} is missing or empty: create it, or set machineId to another file")
        cpu = _cpu()
        fingerprint = "\n".join(" ".join(sorted(cpu.get(field, "").split())) for field in _CPU_FIELDS)
        return cls(
            architecture=platform.machine(),
            kernel=platform.release(),
            identity=hmac.new(secret, b"emberbox host", "sha256").hexdigest()[:32],
            cpu=hashlib.sha256(fingerprint.encode()).hexdigest()[:32],
        )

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

    def differences(self, needed: Compatibility) -> list[str]:
        """Leaves out Firecracker and the guest kernel, of which a checkpoint holds its own."""
        return _differences(needed, self._offered())

    def require_match(self, needed: Compatibility, runtime: Runtime) -> None:
        """Firecracker itself only logs a CPU that differs."""
        if differences := _differences(needed, self.compatibility(runtime).to_json() | self._offered()):
            message = f"The checkpoint does not fit this node: {'; '.join(differences)}"
            raise UnusableCheckpointError(Reason.CHECKPOINT_INCOMPATIBLE, message)

    def _offered(self) -> dict[str, object]:
        return {
            "architecture": self.architecture,
            "hostKernel": self.kernel,
            "host": self.identity,
            "cpu": self.cpu,
            "guestProtocol": protocol.VERSION,
        }


def _differences(needed: Compatibility, offered: dict[str, object]) -> list[str]:
    wanted = needed.to_json()
    return [
        f"{field} was {wanted[field]} and is now {value}"
        for field, value in offered.items()
        if value != wanted[field]
    ]

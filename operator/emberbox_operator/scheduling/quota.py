"""What the sandboxes of a namespace are charged against its max-cpu, max-memory and max-disk.

A sandbox is charged, and its status shows that, before its node is told to start it. So two starts never
share the same free quota, and a new operator can rebuild the charges from the statuses.
"""

from collections.abc import Callable
from contextlib import suppress

from pydantic import ValidationError

from emberbox_api.names import Kind
from emberbox_api.sandbox import Phase, PostMortem, Sandbox, State
from emberbox_api.sizes import from_mib, to_mib
from emberbox_node.wire import Size
from emberbox_operator.runtime.cache import Cache
from emberbox_operator.runtime.keys import quota_key
from emberbox_operator.scheduling.limits import Limits
from emberbox_operator.scheduling.sizes import clones_mib, largest_size

_WITH_VM = (Phase.CREATING, Phase.RUNNING, Phase.PAUSING, Phase.RESUMING, Phase.STOPPING)


class Ledger:
    """How much of one resource each sandbox is charged, by UID."""

    def __init__(self, on_freed: Callable[[], None]) -> None:
        self._charges: dict[str, int] = {}
        self._total = 0
        self._on_freed = on_freed

    def charge_of(self, uid: str) -> int:
        return self._charges.get(uid, 0)

    def fits(self, uid: str, amount: int, limit: int | None) -> bool:
        """What a sandbox is already charged always fits, even if the limit has been lowered."""
        increase = amount - self.charge_of(uid)
        return limit is None or increase <= 0 or self._total + increase <= limit

    def set(self, uid: str, amount: int) -> None:
        before = self._charges.pop(uid, 0)
        self._total += amount - before
        if amount:
            self._charges[uid] = amount
        if amount < before:
            self._on_freed()


class Quota:
    """One namespace's ledgers. CPU and memory count while a VM runs, a disk from placement to deletion."""

    def __init__(self, on_freed: Callable[[], None]) -> None:
        self.cpu, self.memory, self.disk = Ledger(on_freed), Ledger(on_freed), Ledger(on_freed)

    def why_no_vm(self, uid: str, size: Size, limits: Limits) -> str | None:
        if not (need := self._lack(uid, size, limits)):
            return None
        return f"It needs {need} that this namespace may run, and less is free. It starts when there is room."

    def why_no_post_mortem(self, uid: str, size: Size, limits: Limits) -> str | None:
        if not (need := self._lack(_post_mortem_of(uid), size, limits)):
            return None
        return (
            f"a VM to read it in needs {need} that this namespace may run, and less is free. Pause or stop a"
            " sandbox that runs or has failed"
        )

    def why_no_disk(self, uid: str, size: Size, limits: Limits, clones: int = 0) -> str | None:
        """`clones` is the size of its private clones of volumes, in MiB."""
        more_clones = max(clones - self.disk.charge_of(_clones_of(uid)), 0)
        amount = max(size.disk_mib, self.disk.charge_of(uid)) + more_clones
        if limits.max_disk is None or self.disk.fits(uid, amount, limits.max_disk):
            return None
        need, limit = from_mib(size.disk_mib + clones), from_mib(limits.max_disk)
        if size.disk_mib + clones > limits.max_disk:
            what = "Its disk and its clones of volumes are" if clones else "Its disk is"
            return f"{what} {need}, and this namespace's max-disk is {limit} in all."
        return (
            f"It needs {need} of the {limit} of disk that this namespace may have, and less is free."
            " It starts when other sandboxes are deleted."
        )

    def charge_vm(self, uid: str, size: Size | None) -> None:
        self.cpu.set(uid, size.cpu if size else 0)
        self.memory.set(uid, size.memory_mib if size else 0)

    def charge_post_mortem(self, uid: str, vm: PostMortem | None) -> None:
        self.cpu.set(_post_mortem_of(uid), vm.cpu if vm else 0)
        self.memory.set(_post_mortem_of(uid), to_mib(vm.memory) if vm else 0)

    def charge_clones(self, uid: str, size_mib: int) -> None:
        self.disk.set(_clones_of(uid), size_mib)

    def release(self, uid: str) -> None:
        self.charge_vm(uid, None)
        self.charge_post_mortem(uid, None)
        self.charge_clones(uid, 0)
        self.disk.set(uid, 0)

    def recover(self, sandbox: Sandbox) -> None:
        """Charge a sandbox what its status says that it was charged."""
        uid, status = sandbox.metadata.uid, sandbox.status
        size = largest_size(sandbox, status.resources)
        if _was_admitted(sandbox):
            self.charge_vm(uid, size)
        self.charge_post_mortem(uid, status.post_mortem)
        if status.node_name or status.parked:
            # A spec that no operator has seen may ask for a larger disk than was granted.
            is_unseen = status.observed_generation != sandbox.metadata.generation
            granted = status.disk_capped_at or (status.resources and is_unseen and status.resources.disk)
            self.disk.set(uid, to_mib(granted) if granted else size.disk_mib)
            self.charge_clones(uid, clones_mib(sandbox, status.resources))

    def _lack(self, uid: str, size: Size, limits: Limits) -> str | None:
        if not self.cpu.fits(uid, size.cpu, limits.max_cpu):
            return f"{size.cpu} of the {limits.max_cpu} CPUs"
        if not self.memory.fits(uid, size.memory_mib, limits.max_memory):
            return f"{from_mib(size.memory_mib)} of the {from_mib(limits.max_memory or 0)} of memory"
        return None


class Quotas:
    """The Quota of each namespace that has limits. Each is rebuilt from the cache when first needed."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._quotas: dict[str, Quota] = {}

    def of(self, namespace: str) -> Quota:
        if namespace not in self._quotas:
            quota = self._quotas[namespace] = Quota(lambda: self._cache.notify(quota_key(namespace)))
            for body in self._cache.all_of(Kind.SANDBOX, namespace):
                with suppress(ValidationError):
                    quota.recover(Sandbox.model_validate(body))
            for body in self._cache.all_of(Kind.VOLUME, namespace):
                if size := body["status"].get("size"):
                    quota.disk.set(body["metadata"]["uid"], to_mib(size))
        return self._quotas[namespace]

    def release(self, namespace: str, uid: str) -> None:
        if quota := self._quotas.get(namespace):
            quota.release(uid)

    def stop_counting(self, namespace: str) -> None:
        self._quotas.pop(namespace, None)


def _post_mortem_of(uid: str) -> str:
    """It has an entry of its own, since its sandbox can start while it is being read."""
    return f"{uid}/post-mortem"


def _clones_of(uid: str) -> str:
    """They have an entry of their own, since a rewind can take them away and a disk only grows."""
    return f"{uid}/clones"


def _was_admitted(sandbox: Sandbox) -> bool:
    """Whether the status shows a VM, or shows that the node may have been told to start one."""
    spec, status = sandbox.spec, sandbox.status
    if status.phase in _WITH_VM and not (status.hold and status.phase is Phase.CREATING):
        return True
    wants_vm = spec.state is State.RUNNING or (spec.state is State.PAUSED and not status.checkpoint)
    is_seen = status.observed_generation == sandbox.metadata.generation
    return bool(wants_vm and is_seen and status.node_name and not status.hold)

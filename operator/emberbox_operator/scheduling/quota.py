"""What the sandboxes of each capped namespace are charged, so that two starts never share one gap.

A sandbox is charged before its node is told to start it, and its status shows that first. So a new operator
finds the same charges.
"""

from collections.abc import Iterator
from contextlib import suppress

from pydantic import ValidationError

from emberbox_api.names import Kind
from emberbox_api.sandbox import Phase, Sandbox, State
from emberbox_api.sizes import from_mib
from emberbox_node.wire import Size
from emberbox_operator.objects import key_of, largest_size
from emberbox_operator.runtime.cache import View
from emberbox_operator.runtime.index import Key
from emberbox_operator.scheduling.limits import Limits

_BUSY = (Phase.CREATING, Phase.RUNNING, Phase.PAUSING, Phase.RESUMING, Phase.STOPPING)


class Caps:
    def __init__(self, view: View) -> None:
        self._view = view
        self._charges: dict[str, dict[str, Size]] = {}

    def why_not(self, sandbox: Sandbox, size: Size, limits: Limits) -> str | None:
        """Why it cannot be charged that. It is reconciled again when that may have changed."""
        namespace, uid = sandbox.metadata.namespace, sandbox.metadata.uid
        charges = self._charges_in(namespace)
        others = [each for other, each in charges.items() if other != uid]
        own = charges.get(uid) or Size(cpu=0, memory_mib=0, disk_mib=0)
        if _exceeds(limits.max_cpu, size.cpu, own.cpu, sum(each.cpu for each in others)):
            lack = f"{size.cpu} of the {limits.max_cpu} CPUs"
        elif _exceeds(
            limits.max_memory, size.memory_mib, own.memory_mib, sum(each.memory_mib for each in others)
        ):
            lack = f"{from_mib(size.memory_mib)} of the {from_mib(limits.max_memory or 0)} of memory"
        else:
            return None
        self._view.depend(key_of(sandbox), on=caps_key(namespace))
        return f"It needs {lack} that this namespace may run, and less is free. It starts when there is room."

    def charge(self, sandbox: Sandbox, size: Size) -> None:
        charges = self._charges_in(sandbox.metadata.namespace)
        before, charges[sandbox.metadata.uid] = charges.get(sandbox.metadata.uid), size
        if before and before != size:
            self._view.changed(caps_key(sandbox.metadata.namespace))

    def lower(self, sandbox: Sandbox, size: Size) -> None:
        """One that was never let in gains nothing by having a VM."""
        if sandbox.metadata.uid in self._charges_in(sandbox.metadata.namespace):
            self.charge(sandbox, size)

    def release(self, namespace: str, uid: str) -> None:
        if self._charges.get(namespace, {}).pop(uid, None):
            self._view.changed(caps_key(namespace))

    def stop_counting(self, namespace: str) -> None:
        self._charges.pop(namespace, None)

    def _charges_in(self, namespace: str) -> dict[str, Size]:
        if namespace not in self._charges:
            self._charges[namespace] = {
                each.metadata.uid: largest_size(each, each.status.resources)
                for each in sandboxes_in(self._view, namespace)
                if _was_charged(each)
            }
        return self._charges[namespace]


def sandboxes_in(view: View, namespace: str) -> Iterator[Sandbox]:
    for key in view.index.names():
        if key[:2] == (Kind.SANDBOX, namespace) and (body := view.get(key)):
            with suppress(ValidationError):
                yield Sandbox.model_validate(body)


def _exceeds(cap: int | None, wanted: int, own: int, others: int) -> bool:
    """What it has already is never taken away, even if the cap has come down."""
    return cap is not None and wanted > own and wanted + others > cap


def _was_charged(sandbox: Sandbox) -> bool:
    spec, status = sandbox.spec, sandbox.status
    is_let_in = (
        status.node_name and not status.hold and status.observed_generation == sandbox.metadata.generation
    )
    wants_vm = spec.state is State.RUNNING or (spec.state is State.PAUSED and not status.checkpoint)
    return bool(is_let_in and wants_vm) or (
        status.phase in _BUSY and not (status.hold and status.phase is Phase.CREATING)
    )


def caps_key(namespace: str) -> Key:
    return Key("Caps", namespace, "")

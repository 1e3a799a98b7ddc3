"""What the disks of each capped namespace are charged. A disk counts in full, from placement to deletion."""

from emberbox_api.sandbox import Sandbox
from emberbox_api.sizes import to_mib
from emberbox_operator.objects import key_of, largest_size
from emberbox_operator.runtime.cache import View
from emberbox_operator.scheduling.quota import caps_key, sandboxes_in


class DiskCaps:
    def __init__(self, view: View) -> None:
        self._view = view
        self._charges: dict[str, dict[str, int]] = {}

    def charge(self, sandbox: Sandbox, mib: int, cap: int) -> int:
        """Raise its charge to `mib` if that fits, and return the charge. With no room, it is tried again."""
        namespace, uid = sandbox.metadata.namespace, sandbox.metadata.uid
        charges = self._charges_in(namespace)
        if mib > (own := charges.get(uid, 0)):
            if sum(charges.values()) - own + mib <= cap:
                charges[uid] = mib
            else:
                self._view.depend(key_of(sandbox), on=caps_key(namespace))
        return charges.get(uid, 0)

    def release(self, namespace: str, uid: str) -> None:
        if self._charges.get(namespace, {}).pop(uid, None):
            self._view.changed(caps_key(namespace))

    def stop_counting(self, namespace: str) -> None:
        self._charges.pop(namespace, None)

    def _charges_in(self, namespace: str) -> dict[str, int]:
        if namespace not in self._charges:
            placed = (each for each in sandboxes_in(self._view, namespace) if each.status.node_name)
            self._charges[namespace] = {each.metadata.uid: _was_charged(each) for each in placed}
        return self._charges[namespace]


def _was_charged(sandbox: Sandbox) -> int:
    status = sandbox.status
    if status.disk_capped_at:
        return to_mib(status.disk_capped_at)
    if status.resources and status.observed_generation != sandbox.metadata.generation:
        return to_mib(status.resources.disk)
    return largest_size(sandbox, status.resources).disk_mib

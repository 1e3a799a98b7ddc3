"""What `usage` and `nodes/usage` in `connect.emberbox.dev` give."""

from emberbox_api.schema import Model


class Usage(Model):
    """As the node measures it. Memory that sandboxes share is counted for one of them."""

    milli_cpu: int
    memory_bytes: int


class SandboxUsage(Usage):
    uid: str
    disk_bytes: int
    """With the blocks that it shares."""


class NamespaceUsage(Model):
    """Of the namespace's VMs on one node."""

    sandboxes: list[SandboxUsage]


class NodeUsage(Usage):
    vms: int
    warm_guests: int
    claimed_cpu: int
    total_cpu: int
    claimed_memory_mib: int
    total_memory_mib: int
    free_store_bytes: int

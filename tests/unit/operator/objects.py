"""Small objects and reports for the operator's table tests. Each takes only what differs from the usual."""

from datetime import UTC, datetime

from emberbox_api.checkpoint import Checkpoint
from emberbox_api.sandbox import Sandbox
from emberbox_node.wire import ObservedCheckpoint, ObservedSandbox, Size
from emberbox_operator.runtime.errors import ReconcileError

NOW = datetime(2030, 1, 1, tzinfo=UTC)
SMALL = {"cpu": 1, "memory": "128Mi", "disk": "64Mi"}
DIGESTS = {"state": "a", "memory": "b", "disk": "c"}
HOST = ("firecracker", "snapshotFormat", "architecture", "hostKernel", "host", "cpu", "guestKernel")
STORED = {
    "id": "1",
    "bytes": 7,
    "digests": DIGESTS,
    "compatibility": dict.fromkeys(HOST, "x") | {"guestProtocol": 1},
}
DELETED = {"deletionTimestamp": NOW}


def uid(number):
    return f"{number:08x}-0000-0000-0000-000000000000"


def size(cpu=1, memory=128, disk=64):
    return Size(cpu=cpu, memory_mib=memory, disk_mib=disk)


def body(kind, spec, status=None, metadata=None):
    metadata = {"name": "dev", "namespace": "team", "uid": uid(1), "generation": 1} | (metadata or {})
    return {
        "kind": kind,
        "metadata": metadata,
        "spec": spec,
        "status": {"observedGeneration": 1} | (status or {}),
    }


def sandbox(status=None, metadata=None, **spec):
    spec = spec if "source" in spec else {"source": {"image": "busybox"}, "resources": SMALL} | spec
    return Sandbox.model_validate(body("Sandbox", spec, status, metadata))


def checkpoint(status=None, metadata=None, source=None):
    spec = {"source": source or {"sandbox": "origin"}}
    return Checkpoint.model_validate(body("Checkpoint", spec, status, {"name": "base"} | (metadata or {})))


def template(status=None, **fields):
    return checkpoint(status, source={"template": {"image": "busybox"} | fields})


def conditions(reason, is_ready=False, is_stalled=False, message=""):
    """The part of a status that has this Ready condition."""
    common = {"reason": reason, "message": message, "observedGeneration": 1, "lastTransitionTime": NOW}
    ready = common | {"type": "Ready", "status": str(is_ready)}
    return {"conditions": [ready, *[common | {"type": "Stalled", "status": "True"}] * is_stalled]}


_REPORTED = {"uid": uid(1), "namespace": "team", "name": "dev", "revision": 1, "source": {}}


def observed(phase="Running", **fields):
    """A report of a sandbox that has settled in that phase."""
    usual = {"settled": True, "has_content": True, "has_vm": phase == "Running", "size": size()}
    return ObservedSandbox(**_REPORTED | usual | {"phase": phase, "image_digest": "sha256:0"} | fields)


def observed_checkpoint(phase="Ready", **fields):
    return ObservedCheckpoint(**_REPORTED | {"phase": phase} | fields)


def summary(status):
    """Ready's status and reason, and Reconciling or Stalled if either holds."""
    ready = status.condition("Ready")
    return " ".join([ready.status, ready.reason, *filter(status.holds, ("Reconciling", "Stalled"))])


def outcome(function, *arguments):
    """What a step returns, or else its error's type, reason and message in one line."""
    try:
        return function(*arguments)
    except ReconcileError as error:
        return f"{type(error).__name__} {error.problem.reason}: {error.problem.message}"

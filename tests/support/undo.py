"""What tests of rewinds, history and volumes share."""

from tests.support.tenant import manifest
from tests.support.waiting import eventually

HISTORY = {"every": "5s", "keep": 2}
NO_POINTS = {"beforeCapture": ["true"]}
"""With these hooks, a sandbox's history gets no new point."""
DATA = [{"name": "data", "path": "/data"}]
READ_ONLY = [DATA[0] | {"readOnly": True}]


def mark(guest, value):
    """In RAM and on the disk."""
    guest.remember("value", value)
    guest.write("value", value)


def marks(guest):
    return guest.run("cat", "/dev/shm/value", "/value").stdout.split()


def points(tenant, name, cause="Interval"):
    return [each for each in tenant.get(name)["status"].get("history", []) if each["cause"] == cause]


def point_after_now(tenant, name, **fields):
    """Wait for a point that was begun after this call, for a guest that has just been used."""

    def taken():
        return {each["id"] for each in points(tenant, name) if each.items() >= fields.items()}

    before = {each["metadata"]["name"] for each in tenant.list("checkpoint")}
    return eventually(lambda: taken() - before, tenant.timeout).pop()


def volume(tenant, name="data", **spec):
    tenant.apply(manifest("SandboxVolume", name, **{"size": "64Mi"} | spec))
    return tenant.wait(name, "Available", kind="sandboxvolume")["status"]

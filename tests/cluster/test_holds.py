"""Every kind of hold, with every kind of value that a start can need."""

import base64
from contextlib import contextmanager
from datetime import UTC, datetime

import pytest

from emberbox_api.names import MAINTENANCE_ANNOTATION, MAX_CPU_ANNOTATION
from tests.support.tenant import BUSYBOX, SMALL, manifest
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

VALUE = {"valueFrom": {"secretKeyRef": {"name": "late", "key": "value"}}}
NEEDS = {
    "env": {"env": [{"name": "VALUE", **VALUE}]},
    "files": {"files": [{"path": "/value", **VALUE}]},
    "logins": {"imagePullSecrets": [{"name": "late"}]},
}


@contextmanager
def expiry(tenant):
    tenant.kubectl("annotate", "sandbox", "--all", f"emberbox.dev/expires-at={datetime.now(UTC).isoformat()}")
    yield
    tenant.kubectl("annotate", "sandbox", "--all", "emberbox.dev/woken-at=now")


def maintenance(mode):
    @contextmanager
    def hold(tenant):
        tenant.kubectl("annotate", "node", "--all", f"{MAINTENANCE_ANNOTATION}={mode}")
        try:
            yield
        finally:
            tenant.kubectl("annotate", "node", "--all", f"{MAINTENANCE_ANNOTATION}-")

    return hold


@contextmanager
def cap(tenant):
    tenant.kubectl("annotate", "namespace", tenant.namespace, f"{MAX_CPU_ANNOTATION}=0")
    for name in NEEDS:
        tenant.patch(name, resources={"cpu": 2})
    yield
    tenant.kubectl("annotate", "namespace", tenant.namespace, f"{MAX_CPU_ANNOTATION}-")


@pytest.mark.parametrize(
    ("hold", "action"),
    [
        pytest.param(expiry, "Pause", id="expired to a pause"),
        pytest.param(expiry, "Stop", id="expired to a stop"),
        pytest.param(maintenance("Pause"), "Pause", id="maintenance Pause"),
        pytest.param(maintenance("Stop"), "Pause", id="maintenance Stop"),
        pytest.param(cap, "Pause", id="cap"),
    ],
)
def test_values_reach_a_sandbox_that_has_been_held(tenant, hold, action):
    common = {"source": BUSYBOX, "resources": SMALL, "ttl": {"duration": "1h", "action": action}}
    tenant.apply(*(manifest("Sandbox", name, **common, **need) for name, need in NEEDS.items()))
    for name in NEEDS:
        tenant.wait(name, "SecretNotFound")
    with hold(tenant):
        eventually(lambda: all("hold" in each["status"] for each in tenant.list()))
        data = {"value": b"given", ".dockerconfigjson": b'{"auths": {}}'}
        encoded = {key: base64.b64encode(value).decode() for key, value in data.items()}
        tenant.apply({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "late"}, "data": encoded})
    for name in NEEDS:
        tenant.wait(name, "Running")
    assert (tenant.guest("env").sh("printenv VALUE"), tenant.guest("files").read("value")) == (
        "given",
        "given",
    )

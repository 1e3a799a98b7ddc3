import pytest

from emberbox_api.names import MAX_DISK_ANNOTATION
from tests.support.tenant import BUSYBOX, SMALL, condition, manifest
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def test_a_namespace_s_disks_are_capped_in_every_state_and_however_they_grow(cluster, tenant):
    refused = tenant.attempt("annotate", "namespace", tenant.namespace, f"{MAX_DISK_ANNOTATION}=lots")
    assert "give a number and a unit" in refused.stderr
    tenant.kubectl("annotate", "namespace", tenant.namespace, f"{MAX_DISK_ANNOTATION}=160Mi")
    tenant.sandbox("dev")
    tenant.sandbox("stopped", state="Stopped")
    waiting = {"new": {"source": BUSYBOX, "resources": SMALL}, "fork": {"source": {"sandbox": "dev"}}}
    tenant.apply(*(manifest("Sandbox", name, state="Stopped", **spec) for name, spec in waiting.items()))
    for name in waiting:
        status = (body := tenant.wait(name, "QuotaExceeded"))["status"]
        assert "64Mi of the 160Mi of disk" in condition(body, "Ready")["message"]
        assert "nodeName" not in status
    tenant.kubectl("delete", "sandbox", "new")

    tenant.patch("dev", state="Stopped", resources={"disk": "128Mi"})
    tenant.wait("dev", "Stopped")
    cluster.control_plane.operator.stop()
    cluster.control_plane.start_operator()
    capped = tenant.set_state("dev", "Running")
    assert capped["status"]["resources"]["disk"] == "64Mi"
    assert "cannot grow past 64Mi" in condition(capped, "Ready")["message"]
    tenant.kubectl("delete", "sandbox", "fork", "stopped")
    eventually(lambda: "next cold boot" in condition(tenant.get("dev"), "Ready")["message"])
    tenant.set_state("dev", "Stopped")
    assert tenant.set_state("dev", "Running")["status"]["resources"]["disk"] == "128Mi"

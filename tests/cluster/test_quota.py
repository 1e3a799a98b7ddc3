"""A namespace's caps. `test_placement.py` has the race for the last of a quota."""

import pytest

from emberbox import EmberboxError, NotReadyError
from emberbox_api.names import MAX_CPU_ANNOTATION, MAX_DISK_ANNOTATION, MAX_MEMORY_ANNOTATION
from tests.support.tenant import BUSYBOX, CRASH, SMALL, condition, manifest
from tests.support.undo import DATA, volume
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def test_a_cap_holds_for_forks_resumes_and_cold_boots(tenant):
    def cap(cpus):
        tenant.kubectl(
            "annotate", "namespace", tenant.namespace, "--overwrite", f"{MAX_CPU_ANNOTATION}={cpus}"
        )

    tenant.sandbox("dev", onMemoryLoss="ColdBoot")
    tenant.sandbox("rested", state="Paused")
    cap(1)
    tenant.apply(manifest("Sandbox", "fork", source={"sandbox": "dev"}))
    assert "1 of the 1 CPUs" in condition(tenant.wait("fork", "QuotaExceeded"), "Ready")["message"]
    tenant.patch("rested", state="Running")
    tenant.wait("rested", "QuotaExceeded")
    tenant.patch("rested", state="Stopped")
    eventually(lambda: tenant.get("rested")["status"]["phase"] != "Paused")
    tenant.patch("rested", state="Running")
    eventually(lambda: tenant.wait("rested", "QuotaExceeded")["status"]["phase"] == "Stopped")
    tenant.set_state("rested", "Stopped")

    tenant.patch("dev", resources={"cpu": 4})
    tenant.wait("dev", "Running")
    tenant.attempt("sandbox", "exec", "dev", "--", *CRASH)
    tenant.wait("dev", "QuotaExceeded")
    tenant.wait("fork", "Running")
    cap(5)
    assert tenant.wait("dev", "Running")["status"]["resources"]["cpu"] == 4


def test_the_vm_that_reads_a_paused_sandbox_needs_room_and_takes_it(cluster, tenant):
    tenant.kubectl("annotate", "namespace", tenant.namespace, f"{MAX_MEMORY_ANNOTATION}=300Mi")
    large = SMALL | {"memory": "256Mi"}
    tenant.sandbox("dev", resources=large, command=["printenv", "HOME"], state="Paused")
    tenant.sandbox("other")
    with pytest.raises(EmberboxError, match="a VM to read it in needs 256Mi of the 300Mi of memory"):
        tenant.sdk("dev").logs().wait()
    tenant.set_state("other", "Paused")
    with tenant.sdk("dev").logs() as reading:
        assert tenant.get("dev")["status"]["postMortem"] == {"cpu": 1, "memory": "256Mi"}
        cluster.control_plane.operator.stop()
        tenant.patch("other", state="Running")
        cluster.control_plane.start_operator()
        tenant.wait("other", "QuotaExceeded")
        assert reading.wait().stdout == "/root\n"
    tenant.wait("other", "Running")
    assert "postMortem" not in tenant.wait("dev", "Paused")["status"]


def test_private_clones_of_volumes_count_as_disk(cluster, tenant):
    def cap(size):
        tenant.kubectl(
            "annotate", "namespace", tenant.namespace, "--overwrite", f"{MAX_DISK_ANNOTATION}={size}"
        )

    def refusal(name, **spec):
        tenant.apply(manifest("Sandbox", name, **spec))
        return condition(tenant.wait(name, "QuotaExceeded"), "Ready")["message"]

    volume(tenant, size="128Mi")
    tenant.sandbox("dev", volumes=DATA)
    tenant.sandbox("plain")
    tenant.checkpoint("kept", "dev")
    cap("383Mi")
    assert "192Mi of the 383Mi" in refusal("fork", source={"sandbox": "dev"})
    with pytest.raises(NotReadyError, match="larger than this namespace has room for"):
        tenant.sdk("plain").rewind("kept")
    tenant.sdk("dev").rewind("kept")
    cap("511Mi")
    tenant.wait("fork", "Running")

    cluster.control_plane.operator.stop()
    cluster.control_plane.start_operator()
    assert "64Mi of the 511Mi" in refusal("new", source=BUSYBOX, resources=SMALL)
    tenant.kubectl("delete", "sandbox", "new")
    assert "192Mi of the 511Mi" in refusal("copy", source={"checkpoint": "kept"})
    tenant.kubectl("delete", "sandbox", "fork")
    tenant.wait("copy", "Running")


def test_disks_count_in_every_state_and_a_new_operator_knows_the_charges(cluster, tenant):
    refused = tenant.attempt("annotate", "namespace", tenant.namespace, f"{MAX_DISK_ANNOTATION}=lots")
    assert "give a number and a unit" in refused.stderr
    limits = f"{MAX_DISK_ANNOTATION}=160Mi", f"{MAX_CPU_ANNOTATION}=1"
    tenant.kubectl("annotate", "namespace", tenant.namespace, *limits)
    tenant.sandbox("running")
    tenant.sandbox("dev", state="Stopped")
    waiting = {"new": {"source": BUSYBOX, "resources": SMALL}, "fork": {"source": {"sandbox": "running"}}}
    tenant.apply(*(manifest("Sandbox", name, state="Stopped", **spec) for name, spec in waiting.items()))
    for name in waiting:
        status = (body := tenant.wait(name, "QuotaExceeded"))["status"]
        assert "64Mi of the 160Mi of disk" in condition(body, "Ready")["message"]
        assert "nodeName" not in status
    tenant.kubectl("delete", "sandbox", *waiting)

    cluster.control_plane.operator.stop()
    tenant.patch("dev", state="Running", resources={"disk": "128Mi"})
    cluster.control_plane.start_operator()
    assert "1 of the 1 CPUs" in condition(tenant.wait("dev", "QuotaExceeded"), "Ready")["message"]
    assert tenant.get("running")["status"]["phase"] == "Running"
    tenant.patch("running", state="Stopped")
    capped = tenant.wait("dev", "Running")
    assert capped["status"]["resources"]["disk"] == "64Mi"
    assert "cannot grow past 64Mi" in condition(capped, "Ready")["message"]
    tenant.kubectl("delete", "sandbox", "running")
    eventually(lambda: "next cold boot" in condition(tenant.get("dev"), "Ready")["message"])
    tenant.set_state("dev", "Stopped")
    assert tenant.set_state("dev", "Running")["status"]["resources"]["disk"] == "128Mi"

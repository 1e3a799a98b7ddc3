"""An etcd that is restored from a backup is older than the nodes."""

import time
from datetime import UTC, datetime, timedelta

import pytest

from tests.support import etcd
from tests.support.tenant import BUSYBOX, SMALL, condition, manifest
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

DELETES = {"duration": "1h", "action": "Delete"}


def test_an_older_etcd_destroys_nothing_and_shows_nothing_untrue(cluster, tenant):
    guests = {name: tenant.sandbox(name, ttl=DELETES) for name in ("paused", "extended")}
    guests |= {name: tenant.sandbox(name) for name in ("diverged", "untouched")}
    tenant.sandbox("started", state="Stopped")
    tenant.checkpoint("kept", "untouched")
    tenant.apply(manifest("Sandbox", "placed", source=BUSYBOX, resources=SMALL, nodeSelector={"late": "yes"}))
    tenant.wait("placed", "Unschedulable")
    only_denies = {"egress": {"denyOut": ["192.0.2.1"]}}
    tenant.apply(manifest("Sandbox", "copied", source={"sandbox": "closed"}, network=only_denies))
    tenant.wait("copied", "SourceNotFound")
    tenant.patch("kept", "checkpoint", deleteAfter="1h")
    tenant.wait("kept", "Ready", "checkpoint")

    # With no operator, so that the backup alone has deadlines that have passed.
    cluster.control_plane.operator.stop()
    soon = f"{datetime.now(UTC) + timedelta(seconds=2):%Y-%m-%dT%H:%M:%SZ}"
    tenant.kubectl("annotate", "sandbox", "paused", "extended", f"emberbox.dev/expires-at={soon}")
    etcd.back_up(cluster)
    later = f"{datetime.now(UTC) + timedelta(hours=2):%Y-%m-%dT%H:%M:%SZ}"
    tenant.kubectl(
        "annotate", "--overwrite", "sandbox", "paused", "extended", f"emberbox.dev/expires-at={later}"
    )
    cluster.control_plane.start_operator()

    tenant.kubectl("label", "node", "node-2", "late=yes")
    tenant.wait("placed", "Running")
    tenant.sandbox("closed", network={"egress": {"allowInternetAccess": False}})
    rules = tenant.wait("copied", "Running")["status"]["network"]
    tenant.kubectl("delete", "sandbox", "closed")
    tenant.set_state("started", "Running")
    guests |= {name: tenant.guest(name) for name in ("started", "placed")}
    for name, guest in guests.items():
        guest.remember("value", name)
    tenant.set_state("paused", "Paused")
    tenant.set_state("diverged", "Paused")
    tenant.patch("kept", "checkpoint", deleteAfter="2h")
    tenant.wait("kept", "Ready", "checkpoint")
    time.sleep(2)

    # This edit gets the generation that the pause had.
    etcd.restore(cluster, before_operator=lambda: tenant.patch("diverged", onMemoryLoss="ColdBoot"))
    ahead = {"paused": "Paused", "extended": "Running", "diverged": "Paused", "started": "Running"}
    for name, phase in ahead.items():
        stalled = tenant.wait(name, "NodeAhead")
        assert f"It is {phase} there" in condition(stalled, "Stalled")["message"]
    tenant.wait("kept", "NodeAhead", "checkpoint")
    tenant.wait("untouched", "Running")
    assert tenant.wait("copied", "Running")["status"]["network"] == rules
    assert tenant.wait("placed", "Running")["status"]["nodeName"] == "node-2"

    for state in ("Paused", "Stopped", "Running"):
        tenant.patch("started", state=state)
        tenant.wait("started", "NodeAhead")
    for name in ahead:
        etcd.overrule(tenant, name)
    etcd.overrule(tenant, "kept", "checkpoint")
    tenant.wait("kept", "Ready", "checkpoint")
    for name, guest in guests.items():
        tenant.wait(name, "Running")
        assert guest.recall("value") == name
    assert eventually(lambda: tenant.get("extended")["status"].get("expiresAt")) > soon
    tenant.set_state("paused", "Paused")

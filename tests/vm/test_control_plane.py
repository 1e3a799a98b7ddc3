"""Real guests under a control plane that holds them, and that goes back in time."""

from datetime import UTC, datetime, timedelta

import pytest

from tests.support import etcd
from tests.support.tenant import condition, manifest
from tests.support.waiting import eventually


@pytest.mark.long
def test_an_older_etcd_does_not_delete_a_sandbox_that_was_paused_since(cluster, tenant, source):
    guest = tenant.sandbox("dev", source, ttl={"duration": "1h", "action": "Delete"})
    guest.remember("value", "kept")
    # With no operator, so that the backup alone has a deadline that has passed.
    cluster.control_plane.operator.stop()
    past = f"{datetime.now(UTC) - timedelta(seconds=1):%Y-%m-%dT%H:%M:%SZ}"
    tenant.kubectl("annotate", "sandbox", "dev", f"emberbox.dev/expires-at={past}")
    etcd.back_up(cluster)
    tenant.kubectl("annotate", "sandbox", "dev", "emberbox.dev/expires-at-")
    cluster.control_plane.start_operator("--lease-seconds=600")
    tenant.set_state("dev", "Paused")

    etcd.restore(cluster, "--lease-seconds=600")
    assert tenant.wait("dev", "NodeAhead")["status"]["phase"] == "Paused"
    etcd.overrule(tenant, "dev")
    tenant.wait("dev", "Running")
    assert guest.recall("value") == "kept"


@pytest.mark.long
def test_a_sandbox_that_expired_to_a_stop_gets_its_values_again(tenant, source):
    tenant.kubectl("create", "configmap", "settings", "--from-literal=key=value")
    env = [{"name": "SETTING", "valueFrom": {"configMapKeyRef": {"name": "settings", "key": "key"}}}]
    guest = tenant.sandbox("dev", source, env=env, ttl={"duration": "1h", "action": "Stop"})
    tenant.sdk("dev").set_timeout(0)
    assert tenant.get("dev")["status"]["phase"] == "Stopped"
    tenant.sdk("dev").resume()
    assert guest.sh("echo $SETTING") == "value"
    tenant.kubectl("delete", "configmap", "settings")


@pytest.mark.long
def test_a_slow_after_restore_runs_once_whatever_changes_and_is_named_meanwhile(tenant, source):
    hook = "echo ran >> /runs; sleep 15"
    hooks = {"afterRestore": ["sh", "-c", hook], "timeoutSeconds": 300}
    tenant.apply(manifest("Sandbox", "dev", source=source, hooks=hooks))
    eventually(lambda: "hooks.afterRestore" in condition(tenant.get("dev"), "Ready").get("message", ""), 300)
    tenant.patch("dev", onMemoryLoss="ColdBoot")
    tenant.wait("dev", "Running")
    assert tenant.guest("dev").read("runs") == "ran"

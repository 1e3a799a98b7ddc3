"""Today's operator and gateway with an earlier release's agent. `tests/vm/test_upgrade.py` goes further."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

CLOSED = {"allowInternetAccess": False}


def test_a_sandbox_works_on_an_old_agent_and_outlives_it(tenant, old_node):
    def agent_is_old():
        pid = (old_node.control / "pid").read_text()
        return bytes(release.root / "node-agent") in Path(f"/proc/{pid}/environ").read_bytes()

    release = old_node.release
    there, listed = {"kubernetes.io/hostname": old_node.name}, {"allowOut": ["192.0.2.1"]}
    guest = tenant.sandbox("dev", nodeSelector=there, network={"egress": listed})
    # An old agent cannot lay a copy's rules over its source's, so it is sent the result.
    tenant.sandbox("fork", {"sandbox": "dev"}, network={"egress": (denied := {"denyOut": ["192.0.2.9"]})})
    rules = [tenant.get(name)["status"]["network"]["egress"] for name in ("dev", "fork")]
    assert rules == [CLOSED | listed, CLOSED | listed | denied]
    guest.remember("value", "kept")
    tenant.set_state("dev", "Paused")
    tenant.set_state("dev", "Running")
    vmms = old_node.vmm_pids()
    assert agent_is_old()

    old_node.upgrade()
    assert not agent_is_old()
    assert old_node.vmm_pids() == vmms
    tenant.set_state("dev", "Paused")
    tenant.set_state("dev", "Running")
    assert guest.recall("value") == "kept"

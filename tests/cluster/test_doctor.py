import subprocess
import sys

import pytest

from emberbox_api.names import NODE_LABEL
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def to_mend(tenant):
    command = [sys.executable, "-c", "from emberbox_local.cli import main; main()", "doctor"]
    ended = subprocess.run(command, env=tenant.environment, capture_output=True, text=True)
    found = [line for line in ended.stdout.splitlines() if line.startswith("MEND")]
    assert (ended.returncode, ended.stderr) == (bool(found), "")
    return found


def test_it_finds_nothing_until_a_node_with_sandboxes_loses_its_label(tenant):
    tenant.sandbox("dev")
    node = tenant.get("dev")["status"]["nodeName"]
    assert to_mend(tenant) == []
    tenant.kubectl("label", "node", node, f"{NODE_LABEL}-")
    try:
        (line,) = eventually(lambda: to_mend(tenant))
        assert line.startswith(f"MEND node {node}: it holds sandboxes")
    finally:
        tenant.kubectl("label", "node", node, f"{NODE_LABEL}=true")

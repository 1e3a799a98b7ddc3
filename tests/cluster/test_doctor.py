import pytest
from typer.testing import CliRunner

from emberbox_api.names import NODE_LABEL
from emberbox_local.cli import app
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def problems(tenant):
    ended = CliRunner().invoke(app, ["doctor", f"--kubeconfig={tenant.kubeconfig}"], catch_exceptions=False)
    found = [line for line in ended.stdout.splitlines() if line.startswith("FAIL")]
    assert (ended.exit_code, ended.stderr) == (bool(found), "")
    return found


def test_it_finds_nothing_until_a_node_with_sandboxes_loses_its_label(tenant):
    tenant.sandbox("dev")
    node = tenant.get("dev")["status"]["nodeName"]
    assert problems(tenant) == []
    tenant.kubectl("label", "node", node, f"{NODE_LABEL}-")
    try:
        (line,) = eventually(lambda: problems(tenant))
        assert line.startswith(f"FAIL node {node}: it holds sandboxes")
    finally:
        tenant.kubectl("label", "node", node, f"{NODE_LABEL}=true")

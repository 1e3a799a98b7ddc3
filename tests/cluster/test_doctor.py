import pytest

from emberbox_api.names import NODE_LABEL
from tests.support.doctor import problems
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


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

"""The tutorial's commands print what it says. Its `sh` blocks are commands, and its `text` blocks output."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

TUTORIAL = Path(__file__).parents[2] / "docs/tutorial.md"
# The cluster is shared with other tests. test_local_cluster.py covers these two.
NOT_RUN = ("emberbox up", "emberbox down")


def lines_in(language):
    blocks = re.findall(rf"^```{language}\n(.*?)^```", TUTORIAL.read_text(), re.MULTILINE | re.DOTALL)
    return "".join(blocks).splitlines()


@pytest.fixture
def environment(node, new_tenant, tmp_path):
    """A reader's shell, in which `emberbox env` leads to the shared cluster and a namespace of its own."""
    tenant = new_tenant()
    kubeconfig = json.loads(Path(tenant.kubeconfig).read_text())
    kubeconfig["contexts"][0]["context"]["namespace"] = tenant.namespace
    (tmp_path / "cluster").mkdir()
    (tmp_path / "cluster/kubeconfig").write_text(json.dumps(kubeconfig))
    (tmp_path / "cluster/bin").symlink_to(Path(tenant.kubeconfig).with_name("bin"))
    yield {
        "HOME": str(tmp_path),
        "EMBERBOX_HOME": str(tmp_path),
        "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
        "LANG": "C.UTF-8",
    }
    tenant.clear()


def test_the_commands_print_what_the_tutorial_shows(environment, tmp_path):
    script = "\n".join(line for line in lines_in("sh") if line not in NOT_RUN)
    printed = subprocess.check_output(["bash", "-exc", script], env=environment, cwd=tmp_path, text=True)
    assert "sandbox.emberbox.dev/workspace paused" in printed
    assert printed.splitlines() == lines_in("text")

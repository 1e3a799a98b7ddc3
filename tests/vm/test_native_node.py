"""The code that runs a native node, tried on a machine with KVM that we always have: an emulated node."""

import shlex
import sys
from pathlib import Path
from unittest import mock

import pytest

from emberbox_local.downloads import debian, firecracker
from emberbox_local.downloads.cache import location
from emberbox_local.nodes import emulated, node
from tests.support.supervised import real_agent

ROOT = Path(__file__).resolve().parents[2]


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_a_native_node_survives_its_agent_and_leaves_no_mount_or_cgroup(workspace, request):
    if request.config.getoption("--require-kvm"):
        pytest.skip("every other VM test has just run on a native node")
    path = [*node.python_path(), ROOT, ROOT / "local", ROOT / "client"]
    with (
        mock.patch.object(emulated, "_SCRIPT_SECONDS", 1500),
        real_agent(workspace / "outer", emulate=True, also_share=path) as outer,
    ):
        variables = [f"EMBERBOX_HOME={location('').parent}", f"PYTHONPATH={':'.join(map(str, path))}"]
        python = [Path(sys.executable).resolve(), "-SB", ROOT / "tests/vm/native_trial.py"]
        command = ["env", *variables, *python, firecracker.find().directory, debian.files(), outer.image]
        output = outer.node.run(f"""
            mkdir /trial && mount -t tmpfs -o size=100g scratch /trial
            /busybox nc -ll -p 5000 -e /busybox nc 10.0.2.100 5000 >/dev/null 2>&1 &
            {shlex.join(map(str, command))}""")
    assert "the trial passed" in output

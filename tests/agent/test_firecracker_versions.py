"""Releases of Firecracker that have known faults."""

import asyncio
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from emberbox_agent.errors import SetupError
from emberbox_agent.store.blobs import Blobs
from emberbox_agent.store.layout import Layout
from emberbox_agent.store.verified import VerifiedFiles
from emberbox_agent.vmm import runtime
from emberbox_api.sandbox import State
from emberbox_local.shell import SEARCH_PATH
from tests.agent.test_capture import snapshot_type
from tests.doubles.node import HERE, write_script

SUPERVISOR_THAT_REFUSES_NOTHING = f"""
import runpy
from emberbox_agent.vmm import runtime
runtime._FAULTS = {{}}
runpy.run_path({str(HERE / "supervisor.py")!r})
"""


@pytest.mark.parametrize(
    ("version", "fault"),
    [("1.14.0", "corrupt Diff"), ("1.14.1", "corrupt Diff"), ("1.16.0", "jailer"), ("1.14.2", None)],
)
def test_a_faulty_release_is_refused_for_new_vms(tmp_path, version, fault):
    for name in ("firecracker", "jailer", "vmlinux"):
        write_script(tmp_path / name, f"echo Firecracker v{version}")
    (layout := Layout(tmp_path / "store")).root.mkdir()
    layout.create()
    settings = SimpleNamespace(firecracker=tmp_path, guest_kernel=tmp_path)
    installing = runtime.install(settings, Blobs(layout, VerifiedFiles()))
    if fault:
        with pytest.raises(SetupError, match=f"Firecracker {version} is refused, because .*{fault}"):
            asyncio.run(installing)
    else:
        assert asyncio.run(installing).firecracker_version == version


@contextmanager
def earlier_agent(agent, node, version):
    double = (node.programs / "firecracker").read_text().splitlines()[1]
    node.stop()
    try:
        write_script(node.programs / "firecracker", f'[ "$1" = --version ] && exec echo v{version}\n{double}')
        arguments = (node.control, node.directory / "agent.json", "--unprivileged")
        path = {"PATH": f"{node.programs}:{SEARCH_PATH}"}
        node.daemon.start(sys.executable, "-Pc", SUPERVISOR_THAT_REFUSES_NOTHING, *arguments, env=path)
        agent.wait_until_up()
        yield
    finally:
        node.stop()
        node.install_firecracker("1.16.1")
        node.start()
        agent.wait_until_up()


@pytest.mark.slow
def test_a_checkpoint_that_holds_one_restores_and_gets_no_more_diffs(agent, node):
    with earlier_agent(agent, node, "1.14.1"):
        uid = agent.sandbox()
        agent.guest(uid).remember("value", "kept")
        agent.change(uid, State.PAUSED)
    agent.change(uid, State.RUNNING)
    assert agent.guest(uid).recall("value") == "kept"
    paused = agent.change(uid, State.PAUSED)
    assert (paused.checkpoint.compatibility.firecracker, snapshot_type(node, paused)) == ("1.14.1", "Full")

"""`emberbox up`, `down` and `demo`, as commands."""

import os
import signal
import subprocess
import sys
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest

from emberbox_local.cluster import Cluster
from tests.support.local import BIN, emberbox, environment, new_home
from tests.support.tenant import Tenant
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
# What `emberbox demo` does between starting a cluster and deleting it.
DEMO_STEPS = """
from emberbox_local import cluster, demo, home
demo.Demo(cluster.Cluster(home.home() / "cluster")).run()
"""


@pytest.fixture
def home(workspace):
    with new_home(workspace) as home:
        yield home


def processes_of(home):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if bytes(home) in (process / "environ").read_bytes():
                found.append(process.name)
    return found


def surroundings():
    return Path("/proc/mounts").read_text(), sorted(path.name for path in Path("/sys/class/net").iterdir())


def listening_addresses(pids):
    sockets = {
        str(fd.readlink()) for pid in pids for fd in Path(f"/proc/{pid}/fd").iterdir() if fd.is_symlink()
    }
    rows = (
        row.split()
        for table in ("tcp", "tcp6")
        for row in Path(f"/proc/net/{table}").read_text().splitlines()[1:]
    )
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}


@pytest.fixture
def installed(home):
    """The `bin` of a new virtual environment, with a wheel of this checkout."""

    def uv(*arguments):
        subprocess.run([BIN / "uv", "--quiet", *arguments], check=True, cwd=home)

    # By way of the source archive, which proves that it is complete too.
    uv("build", "--no-build-isolation", "--python", sys.executable, "--out-dir", "dist", ROOT)
    (wheel,) = (home / "dist").glob("*.whl")
    assert "emberbox_agent/guest/bin/init" in zipfile.ZipFile(wheel).namelist()
    uv("venv", "--python", sys.executable, "venv")
    uv(
        "pip",
        "install",
        "--python",
        "venv",
        "--compile-bytecode",
        "--constraint",
        ROOT / "requirements.lock",
        wheel,
    )
    return home / "venv/bin"


def test_down_pauses_and_leaves_nothing_and_up_resumes(home, installed):
    """From a wheel outside the checkout, with the sandboxes that the demo makes."""

    def run(*arguments, program="emberbox"):
        return emberbox(home, *arguments, program=installed / program)

    def shell(script):
        return emberbox(home, "-ec", f'eval "$("{installed}/emberbox" env)"; {script}', program="sh")

    before = surroundings()
    assert "Nodes are " in run("up", "--offline", "--no-e2b")
    assert listening_addresses(processes_of(home)) == {"0100007F"}
    assert "Every check passed" in run("-c", DEMO_STEPS, program="python")
    shell("kubectl sandbox pause again; kubectl sandbox exec dev -- sh -c 'echo kept > /dev/shm/value'")

    run("down")
    assert (processes_of(home), surroundings()) == ([], before)

    run("up", "--offline", "--no-e2b")
    assert shell("kubectl sandbox exec dev -- cat /dev/shm/value") == "kept\n"
    columns = "custom-columns=:.metadata.name,:.status.phase,:.metadata.generation"
    assert shell(f"kubectl get sandboxes -o {columns}").split() == [
        "again",
        "Paused",
        "2",
        "dev",
        "Running",
        "3",
    ]
    assert "already up" in run("up", "--offline", "--no-e2b")

    run("down", "--purge")
    assert (processes_of(home), surroundings(), (home / "cluster").exists()) == ([], before, False)


@pytest.mark.long
def test_the_demo_passes_from_a_wheel_outside_the_checkout(home, installed):
    assert "Every check passed" in emberbox(home, "demo", program=installed / "emberbox")
    assert processes_of(home) == []


@pytest.mark.long
def test_an_interrupted_up_loses_nothing_and_the_next_can_add_a_node(home):
    emberbox(home, "up", "--offline", "--no-e2b")
    cluster = Cluster(home / "cluster")
    tenant = Tenant(cluster.dir, cluster.control_plane, timeout=300)
    tenant.sandbox("running").remember("value", "kept")
    emberbox(home, "down")

    # Interrupted when the node may have resumed the sandbox already.
    with subprocess.Popen([BIN / "emberbox", "up", "--offline", "--no-e2b"], env=environment(home)) as up:
        eventually(lambda: cluster.control_plane.gateway.pid, 300)
        up.send_signal(signal.SIGINT)
    assert (up.returncode, processes_of(home)) == (130, [])

    emberbox(home, "up", "--offline", "--no-e2b", "--nodes=2")
    assert tenant.kubectl("get", "nodes", "-o", "name").split() == ["node/node-1", "node/node-2"]
    assert tenant.guest("running").recall("value") == "kept"


@pytest.mark.parametrize(
    "started",
    [
        "kube-apiserver",
        *(pytest.param(each, marks=pytest.mark.long) for each in ("registry", "kube-controller-manager")),
    ],
)
def test_ctrl_c_halfway_leaves_nothing(home, started):
    before = surroundings()
    with subprocess.Popen(
        [BIN / "emberbox", "up", "--offline", "--no-e2b"], env=environment(home), process_group=0
    ) as up:
        eventually(lambda: Cluster(home / "cluster").dir.daemon(started).pid, 300)
        os.killpg(up.pid, signal.SIGINT)
    assert (up.returncode, processes_of(home), surroundings()) == (130, [], before)

"""The cluster on kind. It needs Docker, kind and KVM, and builds with the Dockerfile's defaults."""

import secrets
import shutil
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from emberbox_local import system
from emberbox_local.cluster_dir import ClusterDir
from emberbox_local.control_plane import ControlPlane
from emberbox_local.downloads import control_plane, debian
from emberbox_local.shell import run
from tests.chart.image import ROOT

VALUES = {
    "image": {"repository": "emberbox", "tag": "test"},
    "operator": {"replicas": 1},
    "gateway": {"replicas": 1, "hostNetwork": True, "publicUrl": "http://localhost:18080"},
    "agent": {
        "sandboxes": {"cpu": 3, "memoryMiB": 1024},
        "requests": {"cpu": "100m"},
        "settings": {"poolGib": 12, "quotas": {"keepFree": "1Gi"}},
    },
}


@contextmanager
def cluster(directory):
    missing = [f"there is no {name}" for name in ("docker", "kind") if not shutil.which(name)]
    if why := system.why_not_native() or " and ".join(missing):
        pytest.exit(f"cannot test on kind: {why}", returncode=1)
    system.require_tools()
    cluster_dir, name = ClusterDir(directory), f"emberbox-{secrets.token_hex(3)}"
    cluster_dir.create()
    (plane := ControlPlane(cluster_dir)).link_commands(control_plane.programs())
    run("docker", "build", "--tag=emberbox:test", ROOT)
    ours, node = (f"--name={name}", f"--kubeconfig={cluster_dir.kubeconfig}"), f"{name}-control-plane"
    try:
        run(
            "kind",
            "create",
            "cluster",
            *ours,
            "--wait=5m",
            f"--config={Path(__file__).with_name('kind.yaml')}",
        )
        run("kind", "load", "docker-image", ours[0], "emberbox:test")
        run("docker", "cp", debian.files() / "busybox", f"{node}:/busybox")
        yield SimpleNamespace(
            dir=cluster_dir,
            control_plane=plane,
            run=lambda script: run("docker", "exec", node, "sh", "-c", script).decode(),
            busybox="busybox:1.37",
            values=VALUES,
        )
    finally:
        run("kind", "delete", "cluster", *ours)

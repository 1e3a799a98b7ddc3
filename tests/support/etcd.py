"""Backing up and restoring the real etcd."""

import os
import shutil
import signal

from emberbox_local import manifests
from emberbox_local.downloads import control_plane


def back_up(cluster):
    etcd, directory = cluster.dir.daemon("etcd"), cluster.dir.path
    os.kill(etcd.pid, signal.SIGSTOP)
    try:
        shutil.copytree(directory / "etcd", directory / "etcd-backup")
    finally:
        os.kill(etcd.pid, signal.SIGCONT)


def restore(cluster, *options, before_operator=lambda: None):
    """`options` are the operator's."""
    plane, directory = cluster.control_plane, cluster.dir.path
    plane.stop()
    shutil.rmtree(directory / "etcd")
    (directory / "etcd-backup").rename(directory / "etcd")
    plane.start(control_plane.programs())
    plane.kubectl("delete", "leases", "--all", f"--namespace={manifests.NAMESPACE}")
    before_operator()
    plane.start_operator(*options)


def overrule(tenant, name, kind="sandbox"):
    """By the command that the message gives."""
    stalled = next(
        each for each in tenant.get(name, kind)["status"]["conditions"] if each["type"] == "Stalled"
    )
    tenant.kubectl(*stalled["message"].partition("kubectl -n ")[2].split()[1:])


def wipe(cluster, *options):
    """A new cluster, which has the same nodes. `options` are the operator's."""
    plane = cluster.control_plane
    plane.stop()
    shutil.rmtree(cluster.dir.path / "etcd")
    plane.start(control_plane.programs())
    plane.apply(node.manifest() for node in cluster.nodes)
    plane.start_operator(*options)

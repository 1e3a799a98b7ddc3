"""Who may use the local cluster's registry."""

import os
import signal
import socket
from pathlib import Path

import pytest

from emberbox_local.cluster_dir import ClusterDir
from emberbox_local.downloads import debian
from emberbox_local.registry import Registry
from tests.support.waiting import eventually

OWNER, STRANGER = 0, 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can play another user")


def connect(cluster_dir, uid, host="127.0.0.1"):
    port = cluster_dir.ports["registry"]
    os.seteuid(uid)
    try:
        connection = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    finally:
        os.seteuid(0)
    connection.connect((host, port))
    return connection


def status(connection, request):
    with connection, connection.makefile("rb") as answer:
        connection.sendall(f"{request} HTTP/1.0\r\n\r\n".encode())
        return int(answer.readline().split()[1])


@as_root
@pytest.mark.parametrize("host", ["127.0.0.1", "::ffff:127.0.0.1"])
def test_another_user_can_neither_push_nor_pull(cluster_dir, image, host):
    requests = ("POST /v2/busybox/blobs/uploads/", "GET /v2/busybox/tags/list")
    assert [status(connect(cluster_dir, STRANGER, host), each) for each in requests] == [403, 403]
    assert [status(connect(cluster_dir, OWNER, host), each) for each in requests] == [202, 200]


@as_root
def test_a_user_who_hangs_up_at_once_is_not_taken_for_root(cluster_dir, registry, image):
    os.kill(registry.daemon.pid, signal.SIGSTOP)
    try:
        with connect(cluster_dir, STRANGER) as connection:
            connection.sendall(b"POST /v2/hasty/blobs/uploads/ HTTP/1.0\r\n\r\n")
            connection.shutdown(socket.SHUT_WR)
            eventually(lambda: connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1) == b"\5")
    finally:
        os.kill(registry.daemon.pid, signal.SIGCONT)
    for _ in range(5):
        assert status(connect(cluster_dir, OWNER), "POST /v2/patient/blobs/uploads/") == 202
    names = {each.name for each in (cluster_dir.path / "registry/docker/registry/v2/repositories").iterdir()}
    assert names & {"hasty", "patient"} == {"patient"}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_stopping_it_leaves_no_process(tmp_path, number):
    (cluster_dir := ClusterDir(tmp_path / ("long" * 30))).create()
    (registry := Registry(cluster_dir)).start(debian.files() / "registry")
    try:
        child = Path(f"/proc/{registry.daemon.pid}/task/{registry.daemon.pid}/children").read_text().strip()
    finally:
        registry.daemon.stop(number)
    eventually(lambda: not Path(f"/proc/{int(child)}/exe").exists())

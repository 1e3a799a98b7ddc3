"""Files and ports of a real guest, which these tests share."""

import filecmp
import os
import random
import re
import socket
import subprocess
import time
from pathlib import Path

import pytest

from emberbox import TransferError
from emberbox_api.sizes import MIB
from tests.support import nodes
from tests.support.terminal import Terminal
from tests.support.waiting import eventually

ODD_NAMES = ["with space", "-dash", "new\nline", "🔥", "$(id)", os.fsdecode(b"\xff\xfe"), "n" * 255]

pytestmark = pytest.mark.shares_guest


def described(root):
    def about(path):
        found = path.lstat()
        if path.is_symlink():
            return path.readlink()
        return found.st_mode, int(found.st_mtime), path.is_file() and path.read_bytes()

    return {path.relative_to(root): about(path) for path in (root, *root.rglob("*"))}


def test_a_tree_comes_back_as_it_went_in_one_stream_each_way(cluster, guest, tenant, tmp_path):
    (tree := tmp_path / "tree").mkdir()
    for name in ("empty", "many", "locked"):
        (tree / name).mkdir()
    for name in (*ODD_NAMES, *(f"many/{number}" for number in range(100)), "locked/file"):
        (tree / name).write_bytes(os.fsencode(name))
    for name, size in (("zero", 0), ("small", 19_000), ("large", MIB + 1)):
        (tree / name).write_bytes(random.Random(size).randbytes(size))
    for name, mode in (("zero", 0o400), ("small", 0o751), ("locked", 0o500)):
        (tree / name).chmod(mode)
    (tree / "link").symlink_to("small")
    (tree / "dangling").symlink_to("/absent")
    os.utime(tree / "large", (0, 1_000_000_000))

    log = cluster.dir.path / "logs/gateway.log"
    before = log.read_text().count("opens files")
    with Terminal(tenant, "upload", "dev", str(tree), "/tmp") as terminal:
        assert "MiB" in terminal.finish()
    tenant.kubectl("sandbox", "download", "dev", "/tmp/tree", str(tmp_path / "back"))
    assert log.read_text().count("opens files") == before + 2
    assert described(tmp_path / "back") == described(tree)
    assert guest.sh("stat -c %a /tmp/tree/small; readlink /tmp/tree/link").split() == ["751", "small"]

    again = ("sandbox", "download", "dev", "/tmp/tree/small", str(tmp_path / "back/large"))
    assert "exists" in tenant.attempt(*again).stderr
    tenant.kubectl(*again, "--force")
    assert filecmp.cmp(tmp_path / "back/large", tree / "small", shallow=False)


def test_users_paths_and_failures(guest, tenant, tmp_path):
    sandbox = tenant.sdk("dev")
    guest.sh("""
        echo app:x:2345:2346::/home/app:/bin/sh >> /etc/passwd; mkfifo /tmp/fifo
        set -- $(df -k / | tail -n 1); fallocate -l $(($4 - 1024))K /most""")
    (tmp_path / "file").write_text("old")
    tenant.kubectl("sandbox", "upload", "dev", str(tmp_path / "file"), "notes/", "--user=app")
    assert guest.sh("stat -c %u:%g /home/app/notes /home/app/notes/file").split() == ["2345:2346"] * 2
    assert sandbox.read_file("notes/file", user="app") == b"old"

    for attempt, cause in (
        (
            lambda: sandbox.write_file("/home/app/notes/file", bytes(4 * MIB)),
            "file: No space left on device",
        ),
        (lambda: sandbox.write_file("/etc", "x"), "/etc: Is a directory"),
        (lambda: sandbox.read_file("/absent"), "/absent: No such file or directory"),
        (lambda: sandbox.read_file("/etc"), "/etc is a directory"),
        (lambda: sandbox.read_file("/bin/busybox", limit=1000), "more than 1000 bytes"),
        (lambda: sandbox.download("/tmp/fifo", tmp_path), "not a file, a directory or a symlink"),
    ):
        with pytest.raises(TransferError, match=cause):
            attempt()
    assert guest.sh("cd /home/app/notes; ls -A; cat file").split() == ["file", "old"]
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
    (tmp_path / "big/sub").mkdir(parents=True)
    (tmp_path / "big/sub/file").write_bytes(bytes(4 * MIB))
    with pytest.raises(TransferError, match="No space left"):
        sandbox.upload(tmp_path / "big", "/tmp", user="app")
    assert guest.sh("stat -c %u /tmp/big /tmp/big/sub").split() == ["2345"] * 2
    assert sandbox.read_file("/proc/sys/kernel/hostname") == b"dev\n"
    guest.sh("rm /most")


def test_a_forwarded_port_reaches_the_guest_s_loopback(guest, tenant):
    tenant.sdk("dev").spawn("echo hello > /tmp/index.html; exec httpd -f -p 127.0.0.1:8000 -h /tmp")
    tenant.sdk("dev").spawn(["nc", "-l", "-p", "8001", "-e", "wc", "-c"])
    eventually(lambda: guest.sh("netstat -ltn").count(":800") == 2)
    command = tenant.command("sandbox", "port-forward", "dev", ":8000", ":8001", ":8002")
    with subprocess.Popen(command, env=tenant.environment, stdout=-1, stderr=-1, text=True) as plugin:
        try:
            web, counter, closed = (
                int(plugin.stdout.readline().split()[2].partition(":")[2]) for _ in range(3)
            )

            def converse(port, request):
                with socket.create_connection(("127.0.0.1", port), tenant.timeout) as connection:
                    connection.sendall(request)
                    connection.shutdown(socket.SHUT_WR)
                    return connection.makefile("rb").read()

            assert converse(closed, b"") == b""
            assert "nothing in the sandbox accepts connections on port 8002" in plugin.stderr.readline()
            assert converse(counter, bytes(1_000_000)) == b"1000000\n"
            for _ in range(2):
                assert converse(web, b"GET / HTTP/1.0\r\n\r\n").endswith(b"\r\n\r\nhello\n")
        finally:
            plugin.kill()


@pytest.mark.timeout(1800)
@pytest.mark.long
def test_a_large_transfer_takes_little_memory_anywhere(cluster, node, tenant, tmp_path, record_property):
    # An emulated node moves about 1 MiB a second. Twice the allowed rise still shows any hoarding.
    mib = int(os.environ.get("TRANSFER_MIB", 256 if cluster.config.native else 64))
    guest = tenant.sandbox("large", resources={"memory": "128Mi", "disk": "512Mi"})
    (tmp_path / "tiny").write_text("x")
    with (tmp_path / "large").open("wb") as file:
        for number in range(mib):
            file.write(random.Random(number).randbytes(MIB))
    parts = {
        "gateway": (
            lambda script: subprocess.check_output(script, shell=True, text=True),
            cluster.control_plane.gateway.pid,
        ),
        "agent": (node.run, nodes.agent_pid(node)),
        "init": (guest.sh, 1),
    }

    def peak_of_plugin(*arguments):
        plugin = subprocess.Popen(tenant.command("sandbox", *arguments), env=tenant.environment, cwd=tmp_path)
        # Not from its resource usage, which would count our own memory up to its exec.
        peak = 0
        while plugin.poll() is None:
            if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{plugin.pid}/status").read_text()):
                peak = int(found[1])
            time.sleep(0.05)
        assert plugin.returncode == 0
        return peak

    def peaks_of_round_trip(name):
        for run, pid in parts.values():
            run(f"echo 5 > /proc/{pid}/clear_refs")
        plugin = max(
            peak_of_plugin("upload", "large", name, "/"),
            peak_of_plugin("download", "large", f"/{name}", f"{name}.back"),
        )
        peaks = {
            part: int(run(f"grep VmHWM /proc/{pid}/status").split()[1]) for part, (run, pid) in parts.items()
        }
        return peaks | {"plugin": plugin}

    at_rest, busy = peaks_of_round_trip("tiny"), peaks_of_round_trip("large")
    rises = {part: round((busy[part] - at_rest[part]) / 1024, 1) for part in busy}
    record_property(f"Rise of peak memory in MiB, moving {mib} MiB each way:", str(rises))
    assert max(rises.values()) <= 32, rises
    assert filecmp.cmp(tmp_path / "large", tmp_path / "large.back", shallow=False)

"""How a command starts in a real guest, and how its server is found."""

import socket

import pytest

from emberbox_agent.guest import initramfs
from emberbox_local.downloads.cache import location
from tests.support.release import RELEASES
from tests.support.waiting import eventually
from tests.vm.test_ingress import curl


def check_input(guest):
    assert guest.run("readlink", "/proc/self/fd/0", user="nobody").stdout == "/dev/null\n"
    assert guest.run("sh", "-c", "cat; readlink /proc/self/fd/0", input="").stdout.startswith("pipe:")
    assert guest.sh("cat; stat -c '%u %a' /dev/null; ls /proc/self/fd").split() == ["0", "666", *"0123"]
    missing = guest.run("absent")
    assert (missing.exit_code, missing.stderr) == (
        127,
        "emberbox: cannot run absent: No such file or directory\n",
    )
    assert guest.run("/etc/passwd").exit_code == 126


@pytest.fixture
def guest(tenant, source):
    return tenant.sandbox("dev", source)


def test_a_command_without_input_reads_dev_null(guest):
    check_input(guest)


def test_so_it_does_under_the_first_release_s_init(node, tenant, tmp_path, monkeypatch):
    monkeypatch.setattr(initramfs, "INIT", RELEASES[0].root / "node-agent/emberbox_agent/guest/bin/init")
    # An emulated node sees few of this machine's directories.
    addition = location("bytecode") / f"{tenant.namespace}.cpio"
    addition.write_bytes(initramfs.build(tmp_path))
    # The kernel unpacks one archive over the other.
    used = node.store / "scratch/initramfs"
    node.run(f"mv {used} {used}.own; cat {used}.own {addition} > {used}; chmod 444 {used}")
    try:
        guest = tenant.sandbox("dev", command=["readlink", "/proc/self/fd/0"])
    finally:
        node.run(f"mv {used}.own {used}")
        addition.unlink()

    assert int(guest.sh("wc -c < /proc/1/exe")) == initramfs.INIT.stat().st_size
    assert tenant.kubectl("sandbox", "logs", "dev", "-f") == "/dev/null\n"
    check_input(guest)
    sleeper = tenant.sdk("dev").spawn(["sleep", "99"])
    assert {each.id: each.command for each in tenant.sdk("dev").processes()}[sleeper.id] == "sleep 99"
    guest.sh("rm /run/emberbox/tools-*; mount -o remount,ro /run/emberbox")
    assert guest.sh("cat; echo still runs") == "still runs"


def test_a_script_can_be_longer_than_one_argument(guest, tenant):
    text = "é '$x' \\ " * 14_000
    result = tenant.sdk("dev").run(f"wc -c <<'END'\n{text}\nEND\necho $0 $#; cat; exit 3", input="input")
    assert (result.exit_code, result.stdout) == (3, f"{len(text.encode()) + 1}\nsh 0\ninput")


def test_a_server_on_the_guest_s_hostname_is_reached(tenant, source):
    serve = "echo hello > /tmp/index.html; exec httpd -f -p $(hostname -i):8000 -h /tmp"
    guest = tenant.sandbox("dev", source, command=["sh", "-c", serve])
    eventually(lambda: "127.0.1.1:8000" in guest.sh("netstat -ltn"))
    with (
        tenant.sdk("dev").forward(8000) as forwarding,
        socket.create_connection(("127.0.0.1", forwarding.port), tenant.timeout) as connection,
    ):
        connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
        assert connection.makefile("rb").read().endswith(b"hello\n")
    assert curl(tenant.kubectl("sandbox", "url", "dev", "8000").strip()) == "hello\n"
    for probe in ({"tcpSocket": {"port": 8000}}, {"tcpSocket": None, "httpGet": {"port": 8000}}):
        tenant.patch("dev", readinessProbe=probe)
        tenant.wait("dev", "Running")

"""Commands in a real guest, which these tests share."""

import random
import socket
import subprocess
import time

import pytest

from emberbox import StreamError
from emberbox_agent.guest import initramfs
from emberbox_local.downloads.cache import location
from tests.support.curl import curl
from tests.support.release import RELEASES
from tests.support.waiting import eventually

pytestmark = pytest.mark.shares_guest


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
def sandbox(tenant, guest):
    return tenant.sdk("dev")


def test_a_command_without_input_reads_dev_null(guest):
    check_input(guest)


def test_only_an_emulated_node_s_guests_do_without_mitigations_and_cmpxchg16b(cluster, guest):
    state = guest.cat("/sys/devices/system/cpu/vulnerabilities/spectre_v1")
    assert state.startswith("Vulnerable") != cluster.config.native, state
    assert ("cx16" in guest.cat("/proc/cpuinfo").split()) == cluster.config.native


def test_a_script_can_be_longer_than_one_argument(guest, tenant):
    text = "é '$x' \\ " * 14_000
    result = tenant.sdk("dev").run(f"wc -c <<'END'\n{text}\nEND\necho $0 $#; cat; exit 3", input="input")
    assert (result.exit_code, result.stdout) == (3, f"{len(text.encode()) + 1}\nsh 0\ninput")


def test_exit_codes_arguments_and_options(guest):
    assert guest.run("sh", "-c", "exit 7").exit_code == 7
    assert guest.run("sh", "-c", "kill -TERM $$").exit_code == 143
    assert guest.run("/etc/passwd").exit_code == 126
    arguments = ["two words", "$(id)", "", "-n", "🔥\n;"]
    assert guest.run("printf", "%s|", *arguments).stdout == "".join(f"{each}|" for each in arguments)
    options = {"user": "nobody", "cwd": "/tmp", "env": {"A": "$b\n"}}
    assert guest.run("sh", "-c", 'id -u; pwd; printf %s "$A"', **options).stdout == "65534\n/tmp\n$b\n"
    assert "cannot enter /absent" in guest.run("true", cwd="/absent").stderr
    with pytest.raises(StreamError, match="'nosuch' is not in the guest's /etc/passwd"):
        guest.run("true", user="nosuch")


@pytest.mark.parametrize("times", [20, pytest.param(200, marks=pytest.mark.long)])
def test_a_missing_program_is_127_every_time(guest, sandbox, times):
    for _ in range(times):
        missing = guest.run("no-such-program")
        assert (missing.exit_code, missing.stdout) == (127, "")
        assert "no-such-program: No such file or directory" in missing.stderr
    eventually(lambda: sandbox.processes() == [])


def test_every_byte_passes_each_way_through_the_plugin(guest, tenant):
    data = bytes(range(256)) + b"x" + "🔥".encode() * 200_000 + random.Random(1).randbytes(1 << 20)
    result = tenant.attempt(
        "sandbox", "exec", "dev", "-i", "--", "sh", "-c", "tee /dev/stderr; exit 3", input=data
    )
    assert result.returncode == 3
    assert result.stdout == result.stderr == data


@pytest.mark.long
def test_what_a_command_leaves_behind(guest, tenant):
    timed_out = guest.run("sh", "-c", "setsid sleep 901 & sleep 902 | sleep 903", timeout=2)
    assert (timed_out.exit_code, timed_out.timed_out) == (124, True)
    eventually(lambda: "sleep 90" not in guest.sh("ps"))

    guest.sh("(sleep 1; head -c 1000000 /dev/zero; echo yes > /dev/shm/survived) &")
    eventually(lambda: guest.recall("survived") == "yes")
    assert "Z" not in guest.sh("ps -o stat")

    command = tenant.command("sandbox", "exec", "dev", "--", "sh", "-c", "echo started; exec sleep 904")
    with subprocess.Popen(command, env=tenant.environment, stdout=subprocess.PIPE) as client:
        assert client.stdout.readline() == b"started\n"
        client.kill()
    eventually(lambda: "sleep 904" not in guest.sh("ps"))


def test_a_reader_that_does_not_read_holds_its_command_up(guest, sandbox):
    with sandbox.exec("head -c 4000000 /dev/zero; echo yes > /dev/shm/done") as process:
        eventually(lambda: "pipe" in guest.sh("cat /proc/$(pidof head)/wchan"))
        time.sleep(2)
        assert guest.recall("done") is None
        assert process.wait().stdout_bytes == bytes(4_000_000)


def test_a_guest_feels_like_a_machine(guest, tenant):
    mounts = {line.split()[1]: line.split()[2] for line in guest.cat("/proc/mounts").splitlines()}
    usual = {
        "/proc": "proc",
        "/sys": "sysfs",
        "/sys/fs/cgroup": "cgroup2",
        "/dev/pts": "devpts",
        "/dev/shm": "tmpfs",
    }
    assert usual.items() <= mounts.items()
    assert guest.cat("/etc/resolv.conf").endswith("nameserver 169.254.0.1")
    guest.sh("ping -c 1 localhost; echo from-the-guest > /dev/console")
    assert "from-the-guest" in tenant.kubectl("sandbox", "logs", "dev", "--console")
    assert "has no command" in tenant.attempt("sandbox", "logs", "dev").stderr


def test_a_process_that_eats_all_memory_is_the_only_one_killed(guest, tenant):
    bystander = tenant.sdk("dev").spawn(["sleep", "999"])
    nearly_all = int(guest.sh("grep MemTotal /proc/meminfo").split()[1]) - 1024
    assert (
        guest.run("dd", "if=/dev/zero", "of=/dev/null", f"bs={nearly_all}k", "count=1", timeout=240).exit_code
        == 137
    )
    assert [each.exit_code for each in tenant.sdk("dev").processes() if each.id == bystander.id] == [None]
    bystander.kill()
    bystander.wait()


def test_a_server_on_the_guest_s_hostname_is_reached(tenant, source):
    serve = "echo hello > /tmp/index.html; exec httpd -f -p $(hostname -i):8000 -h /tmp"
    guest = tenant.sandbox("web", source, command=["sh", "-c", serve])
    eventually(lambda: "127.0.1.1:8000" in guest.sh("netstat -ltn"))
    with (
        tenant.sdk("web").forward(8000) as forwarding,
        socket.create_connection(("127.0.0.1", forwarding.port), tenant.timeout) as connection,
    ):
        connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
        assert connection.makefile("rb").read().endswith(b"hello\n")
    assert curl(tenant.kubectl("sandbox", "url", "web", "8000").strip()) == "hello\n"
    for probe in ({"tcpSocket": {"port": 8000}}, {"tcpSocket": None, "httpGet": {"port": 8000}}):
        tenant.patch("web", readinessProbe=probe)
        tenant.wait("web", "Running")


def test_a_command_reads_dev_null_under_the_first_release_s_init(node, tenant, tmp_path, monkeypatch):
    monkeypatch.setattr(initramfs, "INIT", RELEASES[0].root / "node-agent/emberbox_agent/guest/bin/init")
    # An emulated node sees few of this machine's directories.
    addition = location("bytecode") / f"{tenant.namespace}.cpio"
    addition.write_bytes(initramfs.build(tmp_path))
    # The kernel unpacks one archive over the other.
    used = node.store / "scratch/initramfs"
    node.run(f"mv {used} {used}.own; cat {used}.own {addition} > {used}; chmod 444 {used}")
    try:
        guest = tenant.sandbox("old", command=["readlink", "/proc/self/fd/0"])
    finally:
        node.run(f"mv {used}.own {used}")
        addition.unlink()

    assert int(guest.sh("wc -c < /proc/1/exe")) == initramfs.INIT.stat().st_size
    assert tenant.kubectl("sandbox", "logs", "old", "-f") == "/dev/null\n"
    check_input(guest)
    sleeper = tenant.sdk("old").spawn(["sleep", "99"])
    assert {each.id: each.command for each in tenant.sdk("old").processes()}[sleeper.id] == "sleep 99"
    guest.sh("rm /run/emberbox/tools-*; mount -o remount,ro /run/emberbox")
    assert guest.sh("cat; echo still runs") == "still runs"

"""A guest as a Linux machine: what it has set up, a command that restarts, and ssh."""

import ast
import filecmp
import os
import socket
import subprocess
from pathlib import Path

import pytest

from emberbox_local import system
from tests.support import plugin
from tests.support.builds import write_tree
from tests.support.tenant import condition, manifest
from tests.support.waiting import eventually
from tests.support.world import PYTHON

TIMEOUT = 300
NODE_AGENT = Path(__file__).parents[2] / "node-agent"

pytestmark = pytest.mark.shares_guest


def test_an_ordinary_user_has_what_docker_would_give(guest):
    script = """set -e
        httpd -p 80 -h /etc; wget -qO /dev/null localhost/passwd
        : <> /dev/fuse; : <> /dev/net/tun
        touch /var/tmp/a /run/lock/a /dev/mqueue/a; test -e /etc/mtab -a -d /var/run
        ulimit -Hn; cd /proc/sys; cat net/ipv4/ping_group_range vm/max_map_count"""
    said = guest.run("sh", "-c", script, user="nobody", check=True).stdout
    assert said.split() == ["1048576", "0", "2147483647", "1048576"]


def test_modules_load_when_they_are_needed_and_containers_have_room(guest):
    assert "bridge" not in guest.cat("/proc/modules")
    said = guest.sh("""set -e
        ip link add hub type bridge; ip link add wire type veth; ip link set wire master hub
        modprobe br_netfilter
        cd /var/lib/docker; mkdir lower upper work all
        mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay all; echo written > all/file
        cat upper/file /proc/sys/net/bridge/bridge-nf-call-iptables; ls /sys/class/net/hub/brif""")
    assert said.split() == ["written", "1", "wire"]


def test_top_and_version(tenant, guest):
    with tenant.sdk("dev").spawn("while :; do :; done") as busy:
        (name, cpu, *_) = plugin.run(tenant, "top").splitlines()[1].split()
        node = plugin.run(tenant, "top", "--nodes").splitlines()[1].split()
        busy.kill()
    assert (name, int(cpu.removesuffix("m")) > 100, node[1], node[3][:2]) == ("dev", True, "1", "1/")
    client, server = (each.split()[-1] for each in plugin.run(tenant, "version").splitlines())
    assert client == server != "unknown"


@pytest.fixture
def ssh(tenant, guest, tmp_path):
    """Run a program of OpenSSH, with no variable that leads to the cluster."""
    system._require({"ssh": "openssh-client"})
    (config := tmp_path / "config").write_text(plugin.ssh_config(tenant, "dev"))

    def run(program, *arguments, start=subprocess.run, **options):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": tmp_path}
        return start([program, "-F", config, *arguments], env={"PATH": os.defpath}, **streams | options)

    return run


def test_ssh_runs_commands_as_any_user(tenant, ssh):
    ran = ssh("ssh", "dev.emberbox", "cat; pwd; echo wrong >&2; exit 3", input="a" * 3_000_000)
    assert (ran.returncode, ran.stdout, ran.stderr) == (3, "a" * 3_000_000 + "/root\n", "wrong\n")
    assert ssh("ssh", "nobody@dev.emberbox", "id -un; echo $USER", input="").stdout == "nobody\n" * 2
    assert "is not in the guest's /etc/passwd" in ssh("ssh", "absent@dev.emberbox", "id", input="").stderr
    assert ssh("ssh", "-tt", "dev.emberbox", input="tty; exit 4\n").returncode == 4
    assert tenant.kubectl("sandbox", "ssh", "dev", "--", "echo", "$((6 * 7))") == "42\n"


def test_scp_and_sftp_copy_trees(ssh, guest, tmp_path):
    write_tree(tmp_path / "tree", {f"many/{n} é": str(n) for n in range(40)} | {"run": "#!/bin/sh\necho ran"})
    (tmp_path / "tree/large").write_bytes(os.urandom(2 << 20))
    (tmp_path / "tree/run").chmod(0o755)
    for copy in (("tree", "dev.emberbox:"), ("dev.emberbox:tree", "back")):
        assert ssh("scp", "-rp", *copy).stderr == ""
    compared = filecmp.dircmp(tmp_path / "tree", tmp_path / "back")
    assert (sorted(compared.same_files), len(compared.subdirs["many"].same_files)) == (["large", "run"], 40)
    assert filecmp.cmp(tmp_path / "tree/large", tmp_path / "back/large", shallow=False)
    script = "cd tree\nrename run large\nsymlink large link\nmkdir d\nrmdir d\nls -l\nrm absent\n"
    ran = ssh("sftp", "-b-", "dev.emberbox", input=script)
    assert ("lrwxrwxrwx" in ran.stdout, "No such file" in ran.stderr) == (True, True)
    assert guest.sh("/root/tree/link") == "ran"
    assert "Permission denied" in ssh("scp", "tree/run", "nobody@dev.emberbox:/etc/passwd").stderr


def test_ssh_forwards_only_the_sandbox_s_ports_and_hangs_up_when_it_ends(tenant, ssh, guest, tmp_path):
    tenant.sdk("dev").spawn("nc -ll -p 7000 -e cat")
    with ssh(
        "ssh", f"-L{tmp_path}/s:localhost:7000", "dev.emberbox", "echo; sleep 777", start=subprocess.Popen
    ) as held:
        held.stdout.readline()
        with socket.socket(socket.AF_UNIX) as forwarded:
            forwarded.connect(f"{tmp_path}/s")
            forwarded.sendall(b"echo")
            assert forwarded.recv(4) == b"echo"
        held.terminate()
    eventually(lambda: "sleep 777" not in guest.sh("ps"), 15)
    assert ssh("ssh", "-Wexample.com:80", "dev.emberbox", input="").returncode == 255


def test_a_command_is_restarted_as_its_policy_says(tenant, source):
    script = "sleep 888 & echo run >> /runs; echo run $(wc -l < /runs); [ $(wc -l < /runs) -gt 2 ]"
    guest = tenant.sandbox("job", source, command=["sh", "-c", script], restartPolicy="OnFailure")
    done = eventually(
        lambda: condition(body := tenant.get("job"), "Completed")["status"] == "True" and body, TIMEOUT
    )
    assert (done["status"]["exitCode"], done["status"]["commandRestarts"]) == (0, 2)
    left_behind = guest.sh("cat /sys/fs/cgroup/emberbox/04*/cgroup.procs").split()
    assert (tenant.sdk("job").logs().wait().stdout, len(left_behind)) == ("run 3\n", 1)
    assert tenant.kubectl("sandbox", "logs", "job", "--previous") == "run 2\n"

    tenant.patch("job", restartPolicy="Always")
    tenant.wait("job", "Restarting")
    tenant.apply(manifest("Sandbox", "fork", source={"sandbox": "job"}))
    eventually(lambda: tenant.get("fork")["status"].get("commandRestarts"), TIMEOUT)
    runs = tenant.set_state("job", "Paused")["status"]["commandRestarts"]
    tenant.patch("job", state="Running")
    eventually(lambda: tenant.get("job")["status"]["commandRestarts"] > runs, TIMEOUT)
    tenant.patch("job", restartPolicy="Never")
    status = eventually(lambda: "exitCode" in (status := tenant.wait("job", "Running")["status"]) and status)
    assert len(guest.read("runs").split()) == status["commandRestarts"] + 1


def test_doctor_tries_what_the_node_s_kernel_must_have(node, cluster):
    def faults():
        script = (
            "from emberbox_node import requirements as r; print(dict([*r.check(), *r.check_for_a_pool()]))"
        )
        found = ast.literal_eval(node.run(f'PYTHONPATH={NODE_AGENT} {PYTHON} -S -c "{script}"'))
        assert {"veth devices", "loop devices", "XFS"} < found.keys()
        return [name for name, fault in found.items() if fault]

    assert faults() == []
    if not cluster.config.native:
        node.run("mv /dev/loop-control /dev/away")
        try:
            assert faults() == ["loop devices"]
        finally:
            node.run("mv /dev/away /dev/loop-control")

"""What a real guest is like after a boot, a resume and a fork."""

import subprocess
import sys
import time
from pathlib import Path

from tests.support.tenant import condition, manifest
from tests.support.waiting import eventually

EXAMPLES = Path(__file__).parents[2] / "examples"


def assert_clock_is_the_node_s(node, guest):
    before, now, after = int(node.run("date +%s")), int(guest.sh("date +%s")), int(node.run("date +%s"))
    assert before - 2 <= now <= after + 2


def test_the_clock_is_right_after_a_boot_and_after_a_long_pause(cluster, node, tenant):
    guest = tenant.sandbox("dev")
    assert_clock_is_the_node_s(node, guest)
    began, uptime = time.monotonic(), float(guest.cat("/proc/uptime").split()[0])
    tenant.set_state("dev", "Paused")
    time.sleep(30)
    tenant.set_state("dev", "Running")
    assert_clock_is_the_node_s(node, guest)
    # Time-outs go by this clock. Firecracker 1.12.1 moves it on by the pause, and 1.16.1 does not.
    skipped = time.monotonic() - began - (float(guest.cat("/proc/uptime").split()[0]) - uptime)
    assert (skipped > 25) == ("v1.12." not in cluster.description)


def test_five_forks_differ_in_randomness_name_and_identity(tenant, source):
    names = [f"fork-{number}" for number in range(5)]
    tenant.apply(*(manifest("Sandbox", name, source=source) for name in names))
    ids = [tenant.wait(name, "Running")["status"]["id"] for name in names]
    guests = [tenant.guest(name) for name in names]
    assert len({guest.run("head", "-c", "16", "/dev/urandom").stdout_bytes for guest in guests}) == 5
    assert len(set(ids)) == 5
    for name, id, guest in zip(names, ids, guests, strict=True):
        assert guest.sh("hostname; cat /etc/hostname; hostname -i").split() == [name, name, "127.0.1.1"]
        assert guest.cat("/run/emberbox/identity") == f"name={name}\nid={id}\nindex=0"


def test_a_process_keeps_its_pid_and_its_variables(tenant, source):
    guest = tenant.sandbox("dev", source)
    pid = guest.sh(
        "mkfifo /ask; (secret=$RANDOM; while true; do echo $secret >/ask; sleep 1; done) >/dev/null & echo $!"
    )
    secret = guest.sh("head -n 1 /ask")
    tenant.set_state("dev", "Paused")
    tenant.set_state("dev", "Running")
    assert guest.sh(f"kill -0 {pid} && head -n 1 /ask") == secret


def test_a_stop_lets_processes_finish(tenant, source):
    guest = tenant.sandbox("dev", source)
    guest.sh("(trap 'sleep 1; echo bye >/farewell; exit' TERM; : >/ready; while true; do sleep 1; done) &")
    eventually(lambda: guest.read("ready") == "")
    tenant.set_state("dev", "Stopped")
    tenant.set_state("dev", "Running")
    assert guest.read("farewell") == "bye"


def test_a_cold_boot_brings_new_resources_even_to_a_full_disk(tenant, source):
    guest = tenant.sandbox("dev", source)
    assert "No space left" in guest.run("sh", "-c", "fallocate -l 40M /most; cat /dev/zero > /rest").stderr
    tenant.set_state("dev", "Stopped")
    tenant.patch("dev", resources={"memory": "256Mi", "disk": "1Gi"})
    tenant.set_state("dev", "Running")
    assert 900 < int(guest.sh("df -m / | tail -n 1").split()[3]) < 1024
    assert 192 < int(guest.sh("grep MemTotal /proc/meminfo").split()[1]) / 1024 < 256
    assert guest.sh("stat -c %s /most") == str(40 << 20)


def test_a_guest_feels_like_a_machine_and_outlives_a_process_that_eats_its_memory(tenant, source):
    guest = tenant.sandbox("dev", source)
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

    bystander = tenant.sdk("dev").spawn(["sleep", "999"])
    nearly_all = int(guest.sh("grep MemTotal /proc/meminfo").split()[1]) - 1024
    assert (
        guest.run("dd", "if=/dev/zero", "of=/dev/null", f"bs={nearly_all}k", "count=1", timeout=240).exit_code
        == 137
    )
    assert [each.exit_code for each in tenant.sdk("dev").processes() if each.id == bystander.id] == [None]


def test_a_server_from_a_manifest(cluster, tenant, source):
    tenant.kubectl("create", "secret", "generic", "site", "--from-literal=word=s3cr3t")
    secret = {"valueFrom": {"secretKeyRef": {"name": "site", "key": "word"}}}
    script = 'id -u; pwd; echo "$WORD" >&2; sleep 2; echo hi > index.html; httpd -f -p 127.0.0.1:8000; exit 9'
    guest = tenant.sandbox(
        "dev",
        source,
        command=["sh", "-c", script],
        user="nobody",
        workingDir="/srv/site",
        env=[{"name": "WORD", **secret}],
        files=[{"path": "/etc/app/key", "mode": 0o600, **secret}, {"path": "/srv/site/plain", "content": ""}],
        readinessProbe={"httpGet": {"port": 8000, "path": "/index.html"}, "timeoutSeconds": 60},
        hooks={
            "beforeCapture": ["touch", "captured"],
            "afterRestore": ["sh", "-c", "hostname >> /tmp/names"],
        },
    )
    assert tenant.kubectl("sandbox", "logs", "dev") == "65534\n/srv/site\ns3cr3t\n"
    assert guest.sh("stat -c '%U %a %s' /etc/app/key plain").splitlines() == ["nobody 600 6", "nobody 644 0"]
    assert "s3cr3t" not in guest.cat("/proc/cmdline") + tenant.kubectl("sandbox", "logs", "dev", "--console")

    probe = {"tcpSocket": {"port": 8000}, "timeoutSeconds": 60}
    fork = tenant.sandbox("fork", {"sandbox": "dev"}, readinessProbe=probe)
    assert fork.sh("ls; cat /tmp/names; pidof httpd | wc -w").split() == [
        "captured",
        "index.html",
        "plain",
        "dev",
        "fork",
        "1",
    ]
    following = tenant.sdk("fork").logs(follow=True)
    fork.sh("kill $(pidof httpd)")
    assert following.wait().exit_code == 9
    tenant.kubectl("wait", "--for=jsonpath={.status.exitCode}=9", "sandbox/fork")
    assert condition(tenant.get("dev"), "Completed")["status"] == "False"

    tenant.patch("fork", readinessProbe=probe | {"periodSeconds": 30})
    eventually(lambda: "port 8000" in condition(tenant.wait("fork", "ProbePending"), "Ready")["message"])
    tenant.patch(
        "dev",
        state="Paused",
        hooks={"beforeCapture": ["sh", "-c", "echo why; sleep 99"], "timeoutSeconds": 5},
    )
    assert "took more than 5 s" in condition(tenant.wait("dev", "HookFailed"), "Ready")["message"]
    assert tenant.sdk("dev").read_file("/run/emberbox/hook.log") == b"why\n"


def test_the_tree_search_example(tenant):
    printed = subprocess.check_output(
        [sys.executable, EXAMPLES / "tree_search.py", tenant.namespace], env=tenant.environment, text=True
    )
    *tries, kept = printed.splitlines()
    lengths = {line.split()[0]: float(line.split()[-1]) for line in tries}
    assert len(set(lengths.values())) == 4
    assert kept.startswith(f"Kept {min(lengths, key=lengths.get)}")
    assert kept.endswith(str(min(lengths.values())))


def test_every_example_becomes_ready(tenant):
    applied = tenant.kubectl("apply", "-f", str(EXAMPLES), "-o", "name").split()
    assert len(applied) >= len(list(EXAMPLES.glob("*.yaml"))) > 0
    tenant.kubectl("wait", "--for=condition=Ready", f"--timeout={tenant.timeout}s", *applied)
    for name in (each.partition("/")[2] for each in applied if each.startswith("sandbox.")):
        assert tenant.guest(name).hostname() == name

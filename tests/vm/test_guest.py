"""What a real guest is like after a pause and after a stop, and how it runs a workload."""

import time

import pytest

from tests.support.tenant import condition
from tests.support.waiting import eventually

PAUSE_SECONDS = 7


def assert_clock_is_the_node_s(node, guest):
    before, now, after = int(node.run("date +%s")), int(guest.sh("date +%s")), int(node.run("date +%s"))
    assert before - 2 <= now <= after + 2


def test_the_clock_is_right_after_a_pause(cluster, node, tenant, source):
    def host_time_less_uptime():
        return time.monotonic() - float(guest.cat("/proc/uptime").split()[0])

    guest = tenant.sandbox("dev", source)
    assert_clock_is_the_node_s(node, guest)
    before = host_time_less_uptime()
    tenant.set_state("dev", "Paused")
    time.sleep(PAUSE_SECONDS)
    tenant.set_state("dev", "Running")
    assert_clock_is_the_node_s(node, guest)
    # Time-outs go by this clock. Firecracker 1.12.1 moves it on by the pause, and 1.16.1 does not.
    skipped = host_time_less_uptime() - before
    assert (skipped > PAUSE_SECONDS - 2) == ("v1.12." not in cluster.description)


@pytest.mark.long
def test_a_stop_lets_processes_finish_and_the_next_boot_grows_even_a_full_disk(node, tenant, source):
    guest = tenant.sandbox("dev", source)
    guest.remember("value", "in-ram")
    guest.sh("(trap 'sleep 1; mv /busy /done; exit' TERM; : >/busy; while true; do sleep 1; done) &")
    eventually(lambda: guest.read("busy") == "")
    guest.write("file", "never-flushed")
    assert "No space left" in guest.run("sh", "-c", "fallocate -l 40M /most; cat /dev/zero > /rest").stderr

    # By way of a pause, from which the guest must first be restored to be stopped.
    tenant.set_state("dev", "Paused")
    tenant.set_state("dev", "Stopped")
    tenant.patch("dev", resources={"memory": "256Mi", "disk": "1Gi"})
    tenant.set_state("dev", "Running")

    assert (guest.recall("value"), guest.read("file"), guest.read("done")) == (None, "never-flushed", "")
    assert 900 < int(guest.sh("df -m / | tail -n 1").split()[3]) < 1024
    assert 192 < int(guest.sh("grep MemTotal /proc/meminfo").split()[1]) / 1024 < 256
    assert guest.sh("stat -c %s /most") == str(40 << 20)
    assert_clock_is_the_node_s(node, guest)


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

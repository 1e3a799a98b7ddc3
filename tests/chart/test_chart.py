"""The chart, installed with Helm, with each component in its pod. It is one story, told in order."""

import json
import subprocess
import sys
import urllib.request

import pytest

from emberbox_api.names import SYSTEM_NAMESPACE
from emberbox_local.shell import step
from tests.chart import emulated, kind
from tests.support import monitoring
from tests.support.tenant import Tenant, manifest
from tests.support.tools import helm
from tests.support.waiting import eventually

pytestmark = [pytest.mark.chart, pytest.mark.timeout(5400)]

TIMEOUT = 900
HOST = "203.0.113.10"
METRICS_TOKEN = "only-for-the-scraper"
MAKE_HOST = f"""
    unshare --net /busybox nc -ll -p 7000 -e /busybox cat </dev/null >/dev/null 2>&1 &
    until [ "$(readlink /proc/$!/ns/net)" != "$(readlink /proc/self/ns/net)" ]; do sleep 1; done
    set -e
    ip link add to-host type veth peer name to-node netns $!
    ip address add 203.0.113.9/30 dev to-host
    ip link set to-host up
    nsenter --net=/proc/$!/ns/net sh -ec 'ip address add {HOST}/30 dev to-node; ip link set to-node up'
"""


class Release:
    def __init__(self, cluster):
        self.cluster = cluster
        self.tenant = Tenant(cluster.dir, cluster.control_plane, TIMEOUT)
        self.values = cluster.dir.path / "values.json"
        self.values.write_text(json.dumps(cluster.values | {"monitoring": {"tokenSecretName": "scraper"}}))

    def helm(self, verb, *options):
        chart = (
            () if verb == "uninstall" else (monitoring.CHART, f"--values={self.values}", "--create-namespace")
        )
        options = ("-n", SYSTEM_NAMESPACE, "--wait", "--timeout=30m", *options)
        with step(f"helm {verb}"):
            ended = helm(self.tenant.environment, self.values.parent, verb, "emberbox", *chart, *options)
            assert ended.returncode == 0, ended.stderr + self.kubectl("describe", "pods")
            if chart:
                self.wait_until_well()

    def kubectl(self, *arguments):
        return self.cluster.control_plane.kubectl("-n", SYSTEM_NAMESPACE, *arguments)

    def pods(self):
        items = json.loads(self.kubectl("get", "pods", "--selector=app.kubernetes.io/component", "-o=json"))[
            "items"
        ]
        return {each["metadata"]["labels"]["app.kubernetes.io/component"]: each for each in items}

    def doctor(self):
        command = [sys.executable, "-c", "from emberbox_local.cli import main; main()", "doctor"]
        return subprocess.run(command, env=self.tenant.environment, capture_output=True, text=True)

    def wait_until_well(self):
        def is_well():
            seen = self.doctor()
            assert seen.returncode == 0, seen.stdout + seen.stderr
            return all(each["status"]["phase"] != "Unknown" for each in self.tenant.list())

        eventually(is_well, TIMEOUT)

    def vmms(self):
        """Less the spare ones, which have no vCPU thread."""
        script = "for pid in $(cat /sys/fs/cgroup/emberbox/*/cgroup.procs); do"
        script += " grep -qs fc_vcpu /proc/$pid/task/*/comm && echo $pid; done; true"
        pids = self.cluster.run(script).split()
        assert pids
        return pids


@pytest.fixture(scope="module")
def release(workspace, request):
    with (kind if request.config.getoption("--kind") else emulated).cluster(workspace / "chart") as cluster:
        cluster.run(MAKE_HOST)
        release = Release(cluster)
        cluster.control_plane.kubectl("create", "namespace", SYSTEM_NAMESPACE)
        release.kubectl("create", "secret", "generic", "scraper", f"--from-literal=token={METRICS_TOKEN}")
        release.helm("install")
        yield release


def assert_undisturbed(release, vmms):
    """`dev` has one connection open since it started, and echoes over it."""
    guest = release.tenant.guest("dev")
    assert release.vmms() == vmms
    assert guest.recall("value") == "kept"
    assert guest.sh("echo again > /dev/shm/to; head -n 1 /dev/shm/from") == "again"


def test_apply_exec_pause_resume_and_fork(release):
    tenant = release.tenant
    script = f"cd /dev/shm; mkfifo to from; httpd -p 8000; nc {HOST} 7000 <> to 1<> from"
    guest = tenant.sandbox("first", {"image": release.cluster.busybox})
    guest.remember("value", "kept")
    tenant.set_state("first", "Paused")
    tenant.set_state("first", "Running")
    assert guest.recall("value") == "kept"
    tenant.sandbox("dev", {"sandbox": "first"}, command=["sh", "-c", script])
    tenant.set_state("first", "Paused")
    eventually(lambda: tenant.sdk("dev").run("test -p /dev/shm/from").exit_code == 0)
    assert_undisturbed(release, release.vmms())

    admission = tenant.sdk("dev").admission()
    headers = {"Emberbox-Sandbox": admission.id, "Emberbox-Port": "8000", "Emberbox-Token": admission.token}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert (
        direct.open(urllib.request.Request(f"{admission.gateway}/value", headers=headers)).read() == b"kept\n"
    )


def test_each_component_has_only_what_it_needs(release):
    pods = release.pods()
    for component in ("operator", "gateway"):
        look = "id -u; grep CapEff /proc/self/status; touch /probe 2>&1; true"
        uid, capabilities, refusal = release.kubectl(
            "exec", pods[component]["metadata"]["name"], "--", "sh", "-c", look
        ).splitlines()
        assert (uid, int(capabilities.split()[1], 16)) == ("65532", 0)
        assert "Read-only file system" in refusal
    assert [release.cluster.run(f"cat /proc/{pid}/oom_score_adj").strip() for pid in release.vmms()] == ["0"]
    assert release.cluster.run("cat /sys/fs/cgroup/emberbox/cpu.weight").strip() == "117"
    assert not [each for each in pods["agent"]["spec"]["volumes"] if "projected" in each]
    assert [each["status"]["containerStatuses"][0]["restartCount"] for each in pods.values()] == [0] * 3


def test_metrics_and_logs_tell_of_the_sandbox(release):
    found = []
    for pod in release.pods().values():
        port = next(
            each["containerPort"]
            for each in pod["spec"]["containers"][0]["ports"]
            if each["name"] == "metrics"
        )
        get = f"/busybox wget -qO- http://{pod['status']['podIP']}:{port}/metrics"
        assert release.tenant.namespace not in release.cluster.run(get)
        found += monitoring.samples(
            release.cluster.run(f"{get} --header 'Authorization: Bearer {METRICS_TOKEN}'")
        )
    assert monitoring.wanted() - {each.name for each in found} == set()
    whose = {"namespace": release.tenant.namespace, "sandbox": "dev"}
    assert [each.value > 0 for each in found if each.labels == whose] == [True, True]
    lines = map(json.loads, release.kubectl("logs", "daemonset/emberbox-agent").splitlines())
    assert any(whose.items() <= line.items() for line in lines)


def test_sandboxes_outlast_the_agent_s_pod_and_an_upgrade(release):
    vmms, before = release.vmms(), release.pods()
    release.kubectl("delete", "pod", before["agent"]["metadata"]["name"])
    release.wait_until_well()
    assert_undisturbed(release, vmms)

    before = release.pods()
    release.helm("upgrade", "--set=logFormat=text")
    assert [
        name
        for name, pod in release.pods().items()
        if pod["metadata"]["uid"] == before[name]["metadata"]["uid"]
    ] == []
    assert_undisturbed(release, vmms)
    release.tenant.set_state("first", "Running")
    assert release.tenant.guest("first").recall("value") == "kept"
    release.tenant.set_state("first", "Paused")


def test_uninstalling_and_installing_again_loses_nothing(release):
    vmms, token = release.vmms(), release.tenant.sdk("dev").admission().token
    release.helm("uninstall")
    eventually(lambda: not release.pods(), TIMEOUT)
    assert "FAIL gateway" in release.doctor().stdout
    release.helm("install")
    assert_undisturbed(release, vmms)
    assert release.tenant.sdk("dev").admission().token == token
    release.tenant.set_state("first", "Running")
    assert release.tenant.guest("first").recall("value") == "kept"
    release.tenant.clear()


def test_a_node_without_kvm_says_so_and_gets_no_sandboxes(release):
    release.cluster.run("mv /dev/kvm /dev/kvm.away")
    try:
        release.kubectl("delete", "pod", release.pods()["agent"]["metadata"]["name"])
        eventually(lambda: "/dev/kvm is missing" in release.doctor().stdout, TIMEOUT)
        release.tenant.apply(manifest("Sandbox", "late", source={"image": release.cluster.busybox}))
        assert "nodeName" not in release.tenant.wait("late", "Unschedulable")["status"]
    finally:
        release.cluster.run("mv /dev/kvm.away /dev/kvm")

"""The chart, installed with Helm, with each component in its pod. It is one story, told in order."""

import json
import socket
import ssl
import subprocess
import sys
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import pytest

from emberbox import EmberboxError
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
RESPOND = r"""#!/bin/sh
read -r _ path _
while read -r name value && [ -n "$value" ]; do
    case $name in *-[Kk]ey:) key=${value%?} ;; esac
done
if [ $path = /socket ]; then
    accept=$(printf %s258EAFA5-E914-47DA-95CA-C5AB0DC85B11 $key | sha1sum | head -c 40 | xxd -r -p | base64)
    printf 'HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n'
    printf 'Sec-WebSocket-Accept: %s\r\n\r\n' $accept
    head -c 7 >/dev/null
    printf '\201\005pong\n'
    exec cat >/dev/null
fi
printf 'HTTP/1.1 200 OK\r\nConnection: close\r\n\r\nfirst\n'
until [ -e /go-on ]; do sleep 1; done
echo second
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
        return {
            each["metadata"]["labels"]["app.kubernetes.io/component"]: each
            for each in items
            if each["status"]["phase"] not in ("Succeeded", "Failed")
        }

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
        namespace = {"name": SYSTEM_NAMESPACE, "labels": {"pod-security.kubernetes.io/enforce": "privileged"}}
        cluster.control_plane.apply([{"apiVersion": "v1", "kind": "Namespace", "metadata": namespace}])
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


@pytest.fixture
def emulated_only(request):
    if request.config.getoption("--kind"):
        pytest.skip("kind's node has no Ingress controller, and cannot be shut down")


@pytest.mark.usefixtures("emulated_only")
def test_requests_streams_and_websockets_pass_the_ingress_controller(release):
    dev, ingress = release.tenant.sdk("dev"), release.cluster.ingress
    dev.write_file("/respond", RESPOND, mode=0o755)
    dev.spawn("nc -ll -p 8001 -e /respond")
    admission, tls = dev.admission(), ssl.create_default_context(cafile=ingress.authority)

    @contextmanager
    def asking(port, path, *headers):
        host = urlsplit(admission.url(port)).netloc
        with (
            socket.create_connection(("127.0.0.1", ingress.port), TIMEOUT) as plain,
            tls.wrap_socket(plain, server_hostname=host.partition(":")[0]) as secure,
            secure.makefile("rb") as lines,
        ):
            head = (f"GET {path} HTTP/1.1", f"Host: {host}", f"Emberbox-Token: {admission.token}", *headers)
            secure.sendall("\r\n".join([*head, "", ""]).encode())
            yield secure, lines

    def gets_the_value():
        with asking(8000, "/value", "Connection: close") as (_, lines):
            return b"kept\n" in lines

    eventually(gets_the_value, 300)
    with asking(8001, "/stream") as (_, lines):
        assert b"first\n" in lines
        dev.run("touch /go-on", check=True)
        assert b"second\n" in lines
    upgrade = ("Connection: Upgrade", "Upgrade: websocket", "Sec-WebSocket-Version: 13")
    with asking(8001, "/socket", *upgrade, f"Sec-WebSocket-Key: {'A' * 22}==") as (secure, lines):
        assert (b" 101 " in next(lines), b"\r\n" in lines) == (True, True)
        secure.sendall(b"\x81\x81\0\0\0\0!")
        assert next(lines) == b"\x81\x05pong\n"


@pytest.mark.usefixtures("emulated_only")
def test_a_guest_reaches_no_pod_service_or_node_and_kube_proxy_leaves_that_so(release):
    run, gateway = release.cluster.run, release.pods()["gateway"]["status"]
    service = release.kubectl("get", "service", "emberbox-gateway", "-o=jsonpath={.spec.clusterIP}")
    targets = [f"{gateway['podIP']} 8443", f"{service} 443", f"{emulated.KUBERNETES_SERVICE} 443"]
    targets += [f"{gateway['hostIP']} {port}" for port in (emulated.KUBELET_PORT, emulated.GATEWAY_PORT)]
    script = "; ".join(f"$NC -w 5 {each} -e $TRUE && echo {each}" for each in [*targets, f"{HOST} 7000"])

    def check():
        assert run(f"NC='/busybox nc' TRUE=/usr/bin/true; {script}").splitlines()[:-1] == targets
        assert release.tenant.guest("dev").sh(f"NC=nc TRUE=true; {script}") == f"{HOST} 7000"

    def tables():
        return run("nft list tables").splitlines()

    check()
    before = tables()
    assert "table ip nat" in before
    # The pods keep their way to the API server, or the operator may lose its Lease before kube-proxy is back.
    way_out = f"-s {emulated.PODS} -d {emulated.KUBERNETES_SERVICE} -p tcp -j DNAT --to {emulated.API_SERVER}"
    run(f"/run/bin/iptables -t nat -I PREROUTING {way_out}")
    run("/run/bin/iptables -t nat -F KUBE-SERVICES; kill -KILL $(/busybox pidof kube-proxy)")
    # Seldom, since whatever we run on the node outweighs its pods.
    run("until /run/bin/iptables -t nat -S KUBE-SERVICES | grep -q KUBE-SVC; do sleep 10; done")

    def is_back():
        # The API server reaches the gateway through those rules too.
        with suppress(EmberboxError):
            check()
            return True

    eventually(is_back, TIMEOUT)
    assert set(tables()) == set(before)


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
    lines = map(json.loads, release.kubectl("logs", release.pods()["agent"]["metadata"]["name"]).splitlines())
    assert any(whose.items() <= line.items() for line in lines)


def test_sandboxes_outlast_the_agent_s_pod_and_an_upgrade(release):
    vmms, before = release.vmms(), release.pods()
    release.kubectl("delete", "pod", before["agent"]["metadata"]["name"])
    release.wait_until_well()
    assert_undisturbed(release, vmms)

    def uids():
        return {pod["metadata"]["uid"] for pod in release.pods().values()}

    old = uids()
    release.helm("upgrade", "--set=logFormat=text")
    # Helm does not wait for the old pods to end.
    eventually(lambda: len(uids() - old) == len(old), TIMEOUT)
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


@pytest.mark.usefixtures("emulated_only")
def test_a_shutdown_of_the_node_pauses_its_sandboxes(release):
    release.tenant.guest("dev").remember("latest", "kept")
    release.cluster.node.shut_down()
    release.cluster.node.boot(release.cluster.control_plane)
    release.wait_until_well()

    def recalled():
        """Until the new operator has its Lease, the status is still that from before."""
        with suppress(EmberboxError):
            return [release.tenant.guest("dev").recall("latest")]

    assert eventually(recalled, TIMEOUT) == ["kept"]


def test_a_node_without_kvm_says_so_and_gets_no_sandboxes(release):
    release.tenant.clear()
    release.cluster.run("mv /dev/kvm /dev/kvm.away")
    try:
        release.kubectl("delete", "pod", release.pods()["agent"]["metadata"]["name"])
        eventually(lambda: "/dev/kvm is missing" in release.doctor().stdout, TIMEOUT)
        release.tenant.apply(manifest("Sandbox", "late", source={"image": release.cluster.busybox}))
        assert "nodeName" not in release.tenant.wait("late", "Unschedulable")["status"]
    finally:
        release.cluster.run("mv /dev/kvm.away /dev/kvm")

"""An upgrade from each earlier release, in the chart's order, under running, paused and stopped guests."""

import base64
import json
import re
import shlex
import subprocess
import sys
import urllib.request
from contextlib import closing

import pytest

from emberbox import NotReadyError
from emberbox_api import access, crd
from emberbox_local import manifests
from emberbox_local.cluster import Cluster
from emberbox_local.downloads import firecracker
from emberbox_local.nodes.emulated import EmulatedNode, peer_address
from emberbox_local.nodes.node import agent_command, peer_port_name, python_path
from emberbox_local.shell import run
from emberbox_node.wire import DEFAULT_PEER_PORT
from tests.support.clusters import NETWORK, leave_room_for_a_second_node, second_node
from tests.support.moves import drain
from tests.support.nodes import agent_pid, cgroup_of, leftovers, reconfigure_emulated
from tests.support.release import RELEASES
from tests.support.tenant import BUSYBOX, SMALL, Tenant, manifest, sandbox_set
from tests.support.waiting import eventually
from tests.support.world import World
from tests.vm.conftest import TIMEOUT
from tests.vm.test_network import OPEN

# The release's own `emberbox up`. The node is always emulated, since the test makes hosts in its network.
# It also gets what today's agent will need of it.
UP = """
import json, pathlib, sys
from emberbox_local import cluster, system
from emberbox_local.nodes import emulated
directory, folders, emulated.EmulatedNode.modules, inward, outward = json.loads(sys.argv[1])
node = emulated.EmulatedNode
node.inward_ports = lambda self, own=node.inward_ports: own(self) | inward
node.outward_ports = lambda self, own=node.outward_ports: own(self) | outward
folders = [*emulated.python_path(), *map(pathlib.Path, folders)]
emulated.python_path = lambda: folders
system.why_not_native = lambda: "the test makes hosts"
cluster.Cluster(pathlib.Path(directory)).up(offline=True)
"""

WORKLOAD = {
    "resources": SMALL,
    "command": ["httpd", "-f", "-p", "8000", "-h", "/srv"],
    "user": "root",
    "workingDir": "/srv",
    "env": [
        {"name": "MODE", "value": "plain"},
        {"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "login", "key": "token"}}},
    ],
    "files": [{"path": "/srv/index.html", "content": "hello\n", "mode": "0640"}],
    "readinessProbe": {"httpGet": {"port": 8000, "path": "/"}, "timeoutSeconds": 30},
    "hooks": {"beforeCapture": ["true"], "afterRestore": ["true"], "timeoutSeconds": 120},
    "rateLimits": {
        "networkBytesPerSecond": "100Mi",
        "diskBytesPerSecond": "1Gi",
        "diskOperationsPerSecond": 100_000,
    },
}
CLOSED = {
    "egress": {"allowInternetAccess": False, "allowOut": ["a.example.com"], "denyOut": ["192.0.2.0/24"]},
    "ingress": {"allowPublicTraffic": True},
}

# Nothing is flushed, so a paused guest has some of its disk's value only in memory.
FILL = """
    for place in /dev/shm ''; do head -c 300000 /dev/urandom > $place/value; done
    md5sum /dev/shm/value /value > /dev/shm/sums; cat /dev/shm/sums
"""
LOOK = f"""
    sync; echo 1 > /proc/sys/vm/drop_caches
    md5sum /dev/shm/value /value 2> /dev/null
    echo $MODE $TOKEN $(wget -qO- localhost:8000/)
    echo open | nc {OPEN} 7000 2>&1 | grep -o 'open\\|refused'
"""


class Upgrade:
    """A release's cluster, whose parts are replaced by today's."""

    def __init__(self, release, directory):
        self.release = release
        self.cluster = Cluster(directory)
        # Before the node boots, since this writes bytecode that the node will read.
        self._agent_command = agent_command("/etc/emberbox/agent.json")

    def install(self):
        cluster_dir = self.cluster.dir
        cluster_dir.create()
        (cluster_dir.path / "agent-settings.json").write_text(json.dumps({"network": NETWORK["network"]}))
        leave_room_for_a_second_node(self.cluster)
        first, second = (cluster_dir.ports[peer_port_name(number)] for number in (1, 2))
        forwards = {first: DEFAULT_PEER_PORT}, {peer_address(2): second}
        arguments = json.dumps(
            [cluster_dir.path, python_path(), EmulatedNode.modules, *forwards], default=str
        )
        run(sys.executable, "-Pc", UP, arguments, env=self.release.environment)
        (self.node,) = self.cluster.nodes

    def control_plane(self):
        plane = self.cluster.control_plane
        plane.apply([*crd.definitions(), *access.objects(), *manifests.roles()])
        plane.gateway.stop()
        plane.operator.stop()
        plane.start_gateway()
        plane.kubectl("delete", "leases", "--all", f"--namespace={manifests.NAMESPACE}")
        plane.start_operator("--lease-seconds=600")

    def agent(self):
        script = base64.b64encode(f"exec {shlex.join(self._agent_command)}\n".encode()).decode()
        old = agent_pid(self.node)
        self.node.run(f"""
            echo {script} | base64 -d > /etc/emberbox/agent.sh
            kill -TERM {old}
            while [ -e /proc/{old} ]; do sleep 0.2; done""")
        self.node.wait_for_agent()
        self.cluster.control_plane.apply([self.node.manifest()])

    def new_node(self):
        """Its programs are not the release's."""
        (programs := self.cluster.dir.path / "programs").mkdir()
        for name in firecracker.PROGRAMS:
            (programs / name).write_bytes(
                (firecracker.find().directory / name).read_bytes() + b"another build"
            )
            (programs / name).chmod(0o755)
        (self.cluster.dir.path / "agent-settings.json").write_text(json.dumps(NETWORK | {"transfers": {}}))
        return second_node(self.cluster, programs)

    def agent_is_old(self):
        return str(self.release.root) in self.node.run(f"cat /proc/{agent_pid(self.node)}/environ")


@pytest.fixture(params=RELEASES, ids=str)
def upgrade(request, workspace):
    upgrade = Upgrade(request.param, workspace / f"release-{request.param}")
    try:
        upgrade.install()
        yield upgrade
    finally:
        upgrade.cluster.down(purge=True)


class Guests:
    """What each guest should hold."""

    def __init__(self, tenant, release):
        self._tenant = tenant
        self._old_plugin = tenant.environment | release.environment
        self.sums = {}

    def with_old_plugin(self, name, script):
        command = self._tenant.command("sandbox", "exec", name, "--", "sh", "-c", script)
        return subprocess.check_output(
            command, env=self._old_plugin, stdin=subprocess.DEVNULL, text=True, timeout=TIMEOUT
        ).splitlines()

    def check(self, name, like=None, egress="open", ram=True):
        in_ram, on_disk = self.sums[like or name]
        expected = [*[in_ram] * ram, on_disk, "plain s3cr3t hello", egress]
        assert self._tenant.guest(name).sh(LOOK).splitlines() == expected, name


def populate(tenant, guests):
    tenant.kubectl("create", "secret", "generic", "login", "--from-literal=token=s3cr3t")
    template = BUSYBOX | WORKLOAD | {"setup": [FILL], "setupEgress": {"allowInternetAccess": False}}
    child = {"source": {"checkpoint": "template"}}
    tenant.apply(
        manifest("Checkpoint", "template", source={"template": template}),
        manifest("Sandbox", "running", source=BUSYBOX, **WORKLOAD),
        manifest("Sandbox", "closed", **child, network=CLOSED, ttl={"duration": "1h", "idle": "1h"}),
        *(manifest("Sandbox", name, **child) for name in ("paused", "stopped", "expired")),
        sandbox_set("set", 1, **child),
    )
    tenant.wait("set", "Ready", kind="sandboxset")
    guests.sums["template"] = guests.with_old_plugin("set-0", "cat /dev/shm/sums")
    for name in ("running", "closed", "paused", "stopped", "expired"):
        tenant.wait(name, "Running")
        guests.sums[name] = guests.with_old_plugin(name, FILL)
    tenant.patch("expired", ttl={"duration": "1s", "deleteAfter": "24h"})
    tenant.checkpoint("capture", "closed")
    for name, state in (("paused", "Paused"), ("stopped", "Stopped"), ("set-0", "Paused")):
        tenant.set_state(name, state)
    tenant.wait("expired", "Expired")


def summary(tenant):
    """What an upgrade must not change. A checkpoint's id does, and its digests do not."""
    kept = ("phase", "restarts", "rebuilds", "expiresAt", "capturedAt", "digests")
    return {
        (kind, body["metadata"]["name"]): {
            "uid": body["metadata"]["uid"],
            "id": body["status"]["id"] if kind == "sandbox" else None,
            "spec": body["spec"],
            "ready": [
                (each["status"], each["reason"], each["message"])
                for each in body["status"]["conditions"]
                if each["type"] == "Ready"
            ],
            "checkpoint": body["status"].get("checkpoint", {}) | {"id": None},
            **{field: body["status"].get(field) for field in kept},
        }
        for kind in ("sandbox", "checkpoint", "sandboxset")
        for body in tenant.list(kind)
    }


def is_unchanged(tenant, before):
    assert {key: value for key, value in summary(tenant).items() if key in before} == before
    return True


def use(tenant, name, directory):
    """Each kind of stream."""
    sandbox = tenant.sdk(name)
    assert sandbox.run(["sort"], input="b\na\n").stdout == "a\nb\n"
    assert sandbox.run("exit 3").exit_code == 3
    sandbox.write_file("/srv/written", text := directory.name)
    assert sandbox.read_file("/srv/written") == text.encode()
    (directory / "tree").mkdir(parents=True)
    (directory / "tree/leaf").write_text(text)
    sandbox.upload(directory / "tree", f"/{text}")
    assert (sandbox.download(f"/{text}", directory / "back") / "leaf").read_text() == text
    with sandbox.forward(8000) as forwarding:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{forwarding.port}/written", timeout=TIMEOUT) as response:
            assert response.read() == text.encode()


def cycle(tenant, name):
    tenant.set_state(name, "Paused")
    tenant.set_state(name, "Running")


@pytest.mark.timeout(1800)
def test_an_upgrade_keeps_every_value(upgrade, tmp_path):
    cluster, node = upgrade.cluster, upgrade.node
    tenant = Tenant(cluster.dir, cluster.control_plane, TIMEOUT)
    guests = Guests(tenant, upgrade.release)
    with closing(World(node)):
        populate(tenant, guests)
        boot = node.run("cat /proc/sys/kernel/random/boot_id")
        before, vmms = summary(tenant), node.vmm_pids()

        # The operator and the gateway come first, and work with the old agent.
        upgrade.control_plane()
        tenant.sandbox("early-child", {"checkpoint": "template"})
        eventually(lambda: is_unchanged(tenant, before), TIMEOUT)
        assert set(vmms) < set(node.vmm_pids())
        assert upgrade.agent_is_old()
        guests.check("early-child", like="template")
        guests.check("running")
        use(tenant, "running", tmp_path / "old-agent")
        cycle(tenant, "closed")
        guests.check("closed", egress="refused")

        # Then the agent, under the VMs.
        before, vmms = summary(tenant), node.vmm_pids()
        upgrade.agent()
        assert not upgrade.agent_is_old()
        tenant.sandbox("late-child", {"checkpoint": "template"})
        eventually(lambda: is_unchanged(tenant, before), TIMEOUT)
        assert set(vmms) < set(node.vmm_pids())
        limits = node.run(f"cd {cgroup_of(node, vmms[0])}; cat memory.high memory.max")
        assert limits.split() == [str(258 << 20), str((258 << 20) * 5 // 4)]
        eventually(lambda: len(tenant.get("paused")["status"]["checkpoint"]["id"]) == 64)
        guests.check("late-child", like="template")
        guests.check("running")
        guests.check("closed", egress="refused")
        use(tenant, "running", tmp_path / "new-agent")
        assert guests.with_old_plugin("running", "cat /srv/written") == ["new-agent"]

        # Today's agent captures a VM that the old one started, and restores what that one captured.
        cycle(tenant, "running")
        guests.check("running")
        tenant.sandbox("restored", {"checkpoint": "capture"})
        guests.check("restored", like="closed", egress="refused")
        for name, like in (("paused", None), ("set-0", "template")):
            tenant.set_state(name, "Running")
            guests.check(name, like)
        tenant.sdk("expired").resume(ttl=3600)
        guests.check("expired")
        tenant.set_state("stopped", "Running")
        guests.check("stopped", ram=False)

    # A VM that the release has started, and that has run ever since, is drained to a new node.
    names = [each["metadata"]["name"] for each in tenant.list()]
    tenant.kubectl("delete", "sandboxsets,checkpoints", "--all")
    tenant.kubectl("delete", "sandbox", "--ignore-not-found", *set(names) - {"early-child"})
    with upgrade.new_node() as new:
        with pytest.raises(NotReadyError, match="UntrustedProgram") as refusal:
            tenant.sdk("early-child").move()
        digests = re.findall(r"\w+@sha256:\w+", str(refusal.value))
        reconfigure_emulated(new, transfers={"trustedPrograms": digests})
        drain(tenant, node)
        in_guest = tenant.guest("early-child").sh("md5sum /dev/shm/value /value; wget -qO- localhost:8000/")
        assert in_guest.splitlines() == [*guests.sums["template"], "hello"]
        assert len(new.run(f"ls {new.store}/blobs/*/jailer").split()) == 2
        tenant.clear()
        assert leftovers(new) == []
    assert node.run("cat /proc/sys/kernel/random/boot_id") == boot

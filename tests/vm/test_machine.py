"""A guest with Debian, systemd and Docker, and a large one. They have a node of their own."""

import filecmp
import json
import subprocess
from unittest import mock

import pytest

from emberbox_local import system
from emberbox_local.nodes import emulated
from tests.support import debian, plugin
from tests.support.builds import write_tree
from tests.support.clusters import NETWORK, running_cluster
from tests.support.curl import curl
from tests.support.tenant import BUSYBOX, Tenant
from tests.support.waiting import eventually
from tests.support.world import World

pytestmark = [pytest.mark.xdist_group("machine"), pytest.mark.timeout(3600)]

TIMEOUT = 900
OPEN, CLOSED = "203.0.113.40", "203.0.113.20"
IMAGE = {"image": "emberbox.local/machine"}
UNITS = "/etc/systemd/system"
SERVICE = """[Service]
ExecStart=/bin/sleep infinity
ExecStop=/bin/sh -c "echo cleanly >> /stopped"
"""
STUBBORN_SERVICE = """[Service]
ExecStart=/bin/sleep infinity
ExecStop=/bin/sh -c "while date >> /stopping; do echo written; sleep 1; done"
StandardOutput=file:/dev/console
TimeoutStopSec=infinity
"""
COMPOSE = {
    "services": {
        "web": {"build": ".", "ports": ["8000:80"]},
        "client": {"build": ".", "entrypoint": ["/busybox", "sleep", "1d"], "command": []},
    }
}
DOCKERFILE = """FROM scratch
COPY busybox /
RUN ["/busybox", "sh", "-c", "/busybox mkdir /www && echo built > /www/index.html"]
CMD ["/busybox", "httpd", "-f", "-h", "/www"]
"""


@pytest.fixture(scope="module")
def own_cluster(workspace):
    layout = debian.layout()
    with (
        mock.patch.object(system, "why_not_native", return_value="the test makes hosts"),
        mock.patch.object(emulated, "_preloaded", return_value=[layout]),
        # On a slow and busy machine, systemd's own steps can take most of the usual time.
        mock.patch.dict(emulated.TIMEOUTS, shutdown=120),
        mock.patch.dict(NETWORK, capacity={"cpuOvercommit": 32, "memoryOvercommit": 2}),
        running_cluster(workspace / "machine") as cluster,
    ):
        cluster.registry.push("machine", layout)
        yield cluster


@pytest.fixture
def own_tenant(own_cluster):
    yield (tenant := Tenant(own_cluster.dir, own_cluster.control_plane, TIMEOUT))
    tenant.clear()


def boot_systemd(tenant, service):
    files = [
        {"path": f"{UNITS}/app.service", "content": service},
        {"path": f"{UNITS}/multi-user.target.d/app.conf", "content": "[Unit]\nWants=app.service\n"},
    ]
    command = ["/sbin/init", "systemd.mask=docker.service", "systemd.mask=containerd.service"]
    guest = tenant.sandbox("dev", IMAGE, resources={"memory": "384Mi"}, command=command, files=files)

    def has_booted():
        assert guest.run("systemctl", "is-system-running", "--wait").stdout == "running\n"
        return guest.sh("systemctl is-active default.target app; cat /proc/1/comm").split()

    assert eventually(has_booted, TIMEOUT) == ["active", "active", "systemd"]
    return guest


def test_systemd_boots_pauses_and_stops_cleanly(own_tenant):
    tenant, guest = own_tenant, boot_systemd(own_tenant, SERVICE)
    tenant.set_state("dev", "Paused")
    assert tenant.sdk("dev").read_file(f"{UNITS}/app.service").decode() == SERVICE
    tenant.set_state("dev", "Running")
    guest.sh("systemctl restart app")
    tenant.set_state("dev", "Stopped")
    assert tenant.sdk("dev").read_file("/stopped") == b"cleanly\n" * 2
    assert "Powering off" in tenant.sdk("dev").logs(console=True).wait().stdout


@pytest.mark.long
def test_a_service_that_outlasts_a_stop_loses_no_write(own_tenant):
    boot_systemd(own_tenant, STUBBORN_SERVICE)
    own_tenant.set_state("dev", "Stopped")
    console = own_tenant.sdk("dev").logs(console=True).wait().stdout
    assert "Powering off" not in console
    assert own_tenant.sdk("dev").read_file("/stopping").count(b"\n") >= console.count("written") > 0


@pytest.mark.long
def test_an_ordinary_user_pings_mounts_with_fuse_and_rsyncs(own_tenant, tmp_path):
    system._require({"ssh": "openssh-client", "rsync": "rsync"})
    guest = own_tenant.sandbox("dev", IMAGE, user="daemon")
    # A copy has no capabilities.
    guest.sh("cp /bin/ping /tmp && /tmp/ping -c1 127.0.0.1")
    assert guest.sh("cd /tmp && mkdir etc && bindfs --no-allow-other /etc etc && cat etc/hostname") == "dev"
    (tmp_path / "config").write_text(plugin.ssh_config(own_tenant, "dev"))
    write_tree(tmp_path / "tree", {"a": "a", "b/c": "c" * 1_000_000})
    for copy in (("tree", "dev.emberbox:/tmp"), ("dev.emberbox:/tmp/tree/", "back")):
        subprocess.run(["rsync", "-a", "-e", "ssh -F config", *copy], cwd=tmp_path, check=True)
    assert filecmp.cmpfiles(tmp_path / "tree", tmp_path / "back", ["a", "b/c"], False)[0] == ["a", "b/c"]


@pytest.mark.long
def test_containers_serve_after_a_pause_and_in_a_fork_and_keep_to_the_rules(own_cluster, own_tenant):
    tenant, world = own_tenant, World(own_cluster.nodes[0])
    files = [
        {"path": "/app/Dockerfile", "content": DOCKERFILE},
        {"path": "/app/compose.yaml", "content": json.dumps(COMPOSE)},
    ]
    guest = tenant.sandbox(
        "dev",
        IMAGE,
        resources={"memory": "1Gi"},
        command=["dockerd"],
        # On a slow node, its first wait for containerd can run out.
        restartPolicy="OnFailure",
        readinessProbe={"exec": {"command": ["docker", "info"]}, "timeoutSeconds": 60},
        files=files,
        workingDir="/app",
        network={"egress": {"allowOut": [OPEN]}},
    )
    assert guest.sh("docker info --format '{{.Driver}}'") == "overlay2"
    guest.sh("cp /bin/busybox . && docker compose up --detach")

    def check(name):
        admission = tenant.sdk(name).admission()
        assert curl(admission.url(8000), f"-HEmberbox-Token: {admission.token}") == "built\n"
        script = (
            f"/busybox wget -qO- web; for to in {OPEN} {CLOSED}; do echo $to | /busybox nc $to 7000; done"
        )
        inside = tenant.sdk(name).run(["docker", "exec", "app-client-1", "/busybox", "sh", "-c", script])
        assert inside.stdout.split() == ["built", OPEN], inside.stderr

    eventually(lambda: check("dev") or True, 120)
    tenant.set_state("dev", "Paused")
    tenant.set_state("dev", "Running")
    tenant.sandbox("fork", {"sandbox": "dev"})
    check("dev")
    check("fork")
    world.close()


@pytest.mark.long
@pytest.mark.parametrize(
    "resources", [{"memory": "3456Mi"}, {"cpu": 2, "memory": "128Mi"}], ids=["memory", "cpus"]
)
def test_a_large_guest_pauses_and_forks(own_tenant, resources):
    guest = own_tenant.sandbox("dev", BUSYBOX, resources=resources)
    # The kernel hands out the memory above the gap first.
    fill = "for n in $(seq $(nproc)); do taskset $n head -c 8m /dev/urandom > /dev/shm/$n; done"
    look = "sha256sum /dev/shm/*; nproc; grep -c '^1........-.* System RAM' /proc/iomem; true"
    before = guest.sh(f"{fill}; {look}")
    assert before.split()[-2:] == (["2", "0"] if "cpu" in resources else ["1", "1"])
    own_tenant.set_state("dev", "Paused")
    own_tenant.set_state("dev", "Running")
    assert guest.sh(look) == before
    changed = guest.sh(f"{fill}; {look}")
    own_tenant.set_state("dev", "Paused")
    assert own_tenant.sandbox("fork", {"sandbox": "dev"}).sh(look) == changed != before

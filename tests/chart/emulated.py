"""The local control plane, with all controllers and a scheduler, and an emulated node with a real kubelet."""

import json
import shutil
import socket
import socketserver
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from emberbox_local import registry, system
from emberbox_local.cluster_dir import ClusterDir
from emberbox_local.control_plane import ControlPlane
from emberbox_local.downloads import conda, control_plane, debian, images
from emberbox_local.downloads.cache import cached
from emberbox_local.nodes import emulated
from emberbox_local.shell import run, step
from tests.chart import image
from tests.support.registry import start_with_busybox
from tests.support.waiting import eventually

SERVICES, KUBERNETES_SERVICE = "198.51.100.0/24", "198.51.100.1"
API_SERVER = "10.0.2.101:6443"
KUBELET_PORT, GATEWAY_PORT, PUBLIC_PORT = 10250, 8443, 8080

ONE_ON_THE_HOST = {"replicas": 1, "hostNetwork": True}
VALUES = {
    "image": {"repository": "emberbox.local/emberbox", "tag": "latest"},
    "agentTimeoutSeconds": 120,
    "probes": {"timeoutSeconds": 60, "periodSeconds": 20, "patienceSeconds": 1200},
    "operator": ONE_ON_THE_HOST | {"leaseSeconds": 120},
    # The API server gives up on a gateway that is kept from the one CPU for five seconds.
    "gateway": ONE_ON_THE_HOST | {"resources": {"requests": {"cpu": "750m"}}},
    "agent": {
        "sandboxes": {"cpu": 3, "memoryMiB": 1024},
        "requests": {"cpu": "100m"},
        "dataPath": "/data",
        "registriesConf": registry.registries_conf(emulated.REGISTRY),
        "settings": {
            "timeouts": emulated.TIMEOUTS,
            "poolGib": 12,
            "spares": {"delay": 10},
            "quotas": {"keepFree": "1Gi"},
        },
    },
}


def programs():
    def fill(result, scratch):
        pins = (f"kubernetes-{part}=={control_plane.KUBERNETES}" for part in ("server", "node"))
        conda.install(scratch / "prefix", scratch, *pins)
        for name in ("kube-scheduler", "kubelet"):
            (scratch / "prefix/bin" / name).rename(result / name)
        # Those of this machine's release, since the node has its libraries. Installed, they would start.
        run("apt-get", "download", "containerd", "runc", cwd=scratch)
        for package in scratch.glob("*.deb"):
            run("dpkg", "--extract", package, scratch / "root")
        for name in ("containerd", "containerd-shim-runc-v2", "runc"):
            next(scratch.glob(f"root/usr/*bin/{name}")).rename(result / name)

    return cached(f"kubelet-{control_plane.KUBERNETES}", "Fetching a kubelet and containerd", fill)


class KubeletNode(emulated.EmulatedNode):
    modules = (*emulated.EmulatedNode.modules, "overlay", "ext4", "nft_nat")

    def inward_ports(self):
        return {
            self._cluster_dir.ports.claim(f"node-{port}"): port
            for port in (KUBELET_PORT, GATEWAY_PORT, PUBLIC_PORT)
        }

    def outward_ports(self):
        return super().outward_ports() | {API_SERVER: self._cluster_dir.ports["kube-apiserver"]}

    def boot(self, plane):
        (given := self._cluster_dir.path / "kubelet").mkdir()
        self._configure(given, plane)
        command = [
            "/bin/sh",
            str(shutil.copy(Path(__file__).with_name("kubelet.sh"), given)),
            str(given),
            str(programs()),
        ]
        with (
            mock.patch.object(emulated, "agent_command", return_value=command),
            mock.patch.object(emulated, "python_path", return_value=[given]),
        ):
            emulated.location("bytecode").mkdir(exist_ok=True)
            self.start(programs(), debian.files())

    def _configure(self, given, plane):
        kubeconfig = json.loads(plane.kubeconfig_for(f"system:node:{self.name}", "system:nodes").read_text())
        cluster, user = kubeconfig["clusters"][0]["cluster"], kubeconfig["users"][0]["user"]
        cluster |= {"server": f"https://{API_SERVER}", "tls-server-name": "localhost"}
        for entry, field in (
            (cluster, "certificate-authority"),
            (user, "client-certificate"),
            (user, "client-key"),
        ):
            entry[field] = str(shutil.copy(entry[field], given))
        kubelet = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"x509": {"clientCAFile": cluster["certificate-authority"]}},
            "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
            "runtimeRequestTimeout": "20m",
            "makeIPTablesUtilChains": False,
            # Measuring directories would take most of the one CPU.
            "localStorageCapacityIsolation": False,
        }
        network = {"cniVersion": "0.4.0", "name": "none", "plugins": [{"type": "loopback"}]}
        containerd = f"""
            version = 2
            root = "/var/lib/emberbox/containerd"
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "emberbox.local/pause"
            cni = {{ conf_dir = "{given}/cni" }}
            [plugins."io.containerd.grpc.v1.cri".registry.mirrors."emberbox.local"]
            endpoint = ["http://{emulated.REGISTRY}"]
        """
        (given / "cni").mkdir()
        (given / "containerd.toml").write_text(containerd)
        for name, content in (
            ("kubeconfig", kubeconfig),
            ("kubelet.json", kubelet),
            ("cni/none.conflist", network),
        ):
            (given / name).write_text(json.dumps(content))


@contextmanager
def way_into_the_cluster(cluster_dir):
    """The API server's egress proxy, which leads to the node's forwarded ports. Yield its settings' file."""

    def carry(source, target):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    class Tunnel(socketserver.StreamRequestHandler):
        rbufsize = 0

        def handle(self):
            request, *_ = iter(self.rfile.readline, b"\r\n")
            port = KUBELET_PORT if b":%d " % KUBELET_PORT in request else GATEWAY_PORT
            with socket.create_connection(("127.0.0.1", cluster_dir.ports[f"node-{port}"])) as node:
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                threading.Thread(target=carry, args=(node, self.request), daemon=True).start()
                carry(self.request, node)

    path, configuration = str(cluster_dir.path / "egress.sock"), cluster_dir.path / "egress.json"
    connection = {"proxyProtocol": "HTTPConnect", "transport": {"uds": {"udsName": path}}}
    about = {"apiVersion": "apiserver.k8s.io/v1beta1", "kind": "EgressSelectorConfiguration"}
    configuration.write_text(
        json.dumps(about | {"egressSelections": [{"name": "cluster", "connection": connection}]})
    )
    with socketserver.ThreadingUnixStreamServer(path, Tunnel) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield configuration
        finally:
            server.shutdown()


def start_kubernetes(cluster_dir, plane, egress):
    authority, binaries = cluster_dir.authority("kubernetes"), control_plane.programs()
    authority.server("kube-apiserver", ["127.0.0.1", "localhost", KUBERNETES_SERVICE])
    admin = authority.client("admin", "system:masters")
    options = {
        "authorization-mode": "Node,RBAC",
        "allow-privileged": "true",
        "disable-admission-plugins": "",
        "service-cluster-ip-range": SERVICES,
        "egress-selector-config-file": egress,
        "kubelet-client-certificate": admin / "tls.crt",
        "kubelet-client-key": admin / "tls.key",
        "kubelet-preferred-address-types": "InternalIP",
    }
    plane.start_kubernetes(binaries, options)
    plane.start_controllers(binaries, f"--root-ca-file={admin}/ca.crt", "--node-monitor-grace-period=10m")


@contextmanager
def cluster(directory):
    system.require_tools()
    system.require_emulator()
    cluster_dir = ClusterDir(directory)
    cluster_dir.create()
    plane, served, node = (
        ControlPlane(cluster_dir),
        registry.Registry(cluster_dir),
        KubeletNode(cluster_dir, 1, offline=True),
    )
    layout, scheduler = image.build(directory / "image"), cluster_dir.daemon("kube-scheduler")
    with ExitStack() as held:
        for stop in (served.daemon.stop, plane.stop, scheduler.stop, node.stop):
            held.callback(stop)
        with step("Starting Kubernetes, and a node with a kubelet"):
            busybox = start_with_busybox(served)
            (root := directory / "pause").mkdir()
            shutil.copy(debian.files() / "busybox", root / "sleep")
            images.write_layout(directory / "pause-layout", root, {"Entrypoint": ["/sleep", "100000d"]})
            served.push("pause", directory / "pause-layout")
            served.push("emberbox", layout)
            start_kubernetes(cluster_dir, plane, held.enter_context(way_into_the_cluster(cluster_dir)))
            options = (f"--kubeconfig={cluster_dir.kubeconfig}", "--secure-port=0", "--leader-elect=false")
            scheduler.start(programs() / "kube-scheduler", *options)
            node.boot(plane)
            eventually(lambda: not node.daemon.pid or " Ready " in plane.kubectl("get", "nodes"), 600)
            assert node.daemon.pid, node.daemon.log.read_text()[-3000:]
        public = {"publicUrl": f"http://localhost:{cluster_dir.ports[f'node-{PUBLIC_PORT}']}"}
        values = VALUES | {"gateway": VALUES["gateway"] | public}
        yield SimpleNamespace(
            dir=cluster_dir, control_plane=plane, run=node.run, busybox=busybox, values=values
        )

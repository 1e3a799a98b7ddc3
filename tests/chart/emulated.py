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

from emberbox_api.names import SYSTEM_NAMESPACE
from emberbox_local import registry, system
from emberbox_local.cluster_dir import ClusterDir
from emberbox_local.control_plane import ControlPlane
from emberbox_local.downloads import conda, control_plane, debian, images
from emberbox_local.downloads.cache import cached
from emberbox_local.nodes import emulated
from emberbox_local.shell import run, step
from tests.chart import image, traefik
from tests.support.registry import start_with_busybox
from tests.support.waiting import eventually

SERVICES, KUBERNETES_SERVICE = "198.51.100.0/24", "198.51.100.1"
API_SERVER = "10.0.2.101:6443"
PODS = "10.244.0.0/24"
KUBELET_PORT, GATEWAY_PORT = 10250, 30843

VALUES = {
    "image": {"repository": "emberbox.local/emberbox", "tag": "latest"},
    "agentTimeoutSeconds": 120,
    "probes": {"timeoutSeconds": 60, "periodSeconds": 20, "patienceSeconds": 1200},
    # With so small a share of the one CPU, it can get next to none for minutes.
    "operator": {"replicas": 1, "leaseSeconds": 360, "resources": {"requests": {"cpu": "40m"}}},
    # The API server gives up on a gateway that is kept from the one CPU for five seconds. Two of
    # it must fit, for an upgrade.
    "gateway": {"replicas": 1, "resources": {"requests": {"cpu": "400m"}}},
    "agent": {
        "sizes": {"shares": {"emulated": {"cpu": 3, "memoryMiB": 1024}}},
        "requests": {"cpu": "40m"},
        "dataPath": "/data",
        "registriesConf": registry.registries_conf(emulated.REGISTRY),
        "settings": {
            "timeouts": emulated.TIMEOUTS,
            "guestKernelArguments": emulated.GUEST_KERNEL_ARGUMENTS,
            "poolGib": 12,
            "spares": {"delay": 10},
            "quotas": {"keepFree": "1Gi"},
        },
    },
}


def programs():
    def fill(result, scratch):
        pins = (f"kubernetes-{part}=={control_plane.KUBERNETES}" for part in ("server", "node"))
        conda.install(scratch / "prefix", scratch, *pins, "cni-plugins==1.3.0", "traefik==3.7.1")
        for name in (
            "kube-scheduler",
            "kubelet",
            "kube-proxy",
            "traefik",
            "bridge",
            "host-local",
            "loopback",
        ):
            next(each for each in scratch.glob(f"prefix/**/{name}") if each.is_file()).rename(result / name)
        # Those of this machine's release, since the node has its libraries. Installed, they would start.
        run("apt-get", "download", "containerd", "runc", cwd=scratch)
        for package in scratch.glob("*.deb"):
            run("dpkg", "--extract", package, scratch / "root")
        for name in ("containerd", "containerd-shim-runc-v2", "runc"):
            next(scratch.glob(f"root/usr/*bin/{name}")).rename(result / name)

    return cached(f"node-{control_plane.KUBERNETES}", "Fetching what a node runs, and Traefik", fill)


class KubeletNode(emulated.EmulatedNode):
    modules = (
        *emulated.EmulatedNode.modules,
        *("overlay", "ext4", "br_netfilter", "nft_compat", "ipt_REJECT", "xt_addrtype", "xt_comment"),
        *("xt_conntrack", "xt_mark", "xt_MASQUERADE", "xt_nat", "xt_nfacct", "xt_statistic", "xt_tcpudp"),
    )

    def inward_ports(self):
        return {
            self._cluster_dir.ports.claim(f"node-{port}"): port
            for port in (KUBELET_PORT, GATEWAY_PORT, traefik.NODE_PORT)
        }

    def outward_ports(self):
        return super().outward_ports() | {API_SERVER: self._cluster_dir.ports["kube-apiserver"]}

    def boot(self, plane):
        shutil.rmtree(given := self._cluster_dir.path / "kubelet", ignore_errors=True)
        given.mkdir()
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
        eventually(lambda: not self.daemon.pid or " Ready " in plane.kubectl("get", "nodes"), 600)
        assert self.daemon.pid, self.daemon.log.read_text()[-3000:]

    def shut_down(self):
        """As its administrator would."""
        power_off = (
            "org.freedesktop.login1 /org/freedesktop/login1 org.freedesktop.login1.Manager PowerOff b false"
        )
        self.run(f"nsenter --pid --mount --target $(/busybox pidof systemd) busctl call {power_off}")
        eventually(lambda: not self.daemon.pid, 900)

    def _configure(self, given, plane):
        def login(name, user, group):
            kubeconfig = json.loads(plane.kubeconfig_for(user, group).read_text())
            cluster, user = kubeconfig["clusters"][0]["cluster"], kubeconfig["users"][0]["user"]
            cluster |= {"server": f"https://{API_SERVER}", "tls-server-name": "localhost"}
            for entry, field in (
                (cluster, "certificate-authority"),
                (user, "client-certificate"),
                (user, "client-key"),
            ):
                entry[field] = str(shutil.copy(entry[field], given / f"{name}-{field}"))
            (given / name).write_text(json.dumps(kubeconfig))

        login("kubeconfig", f"system:node:{self.name}", "system:nodes")
        login("admin", "kube-proxy", "system:masters")
        kubelet = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"x509": {"clientCAFile": f"{given}/kubeconfig-certificate-authority"}},
            "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
            "runtimeRequestTimeout": "20m",
            "shutdownGracePeriod": "460s",
            "shutdownGracePeriodCriticalPods": "400s",
            # Measuring directories would take most of the one CPU.
            "localStorageCapacityIsolation": False,
        }
        addresses = {"type": "host-local", "subnet": PODS, "routes": [{"dst": "0.0.0.0/0"}]}
        bridge = {"type": "bridge", "isGateway": True, "ipMasq": True, "hairpinMode": True, "ipam": addresses}
        network = {"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]}
        containerd = f"""
            version = 2
            root = "/var/lib/emberbox/containerd"
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "emberbox.local/pause"
            cni = {{ conf_dir = "{given}/cni", bin_dir = "{programs()}" }}
            [plugins."io.containerd.grpc.v1.cri".registry.mirrors."emberbox.local"]
            endpoint = ["http://{emulated.REGISTRY}"]
        """
        (given / "cni").mkdir()
        (given / "containerd.toml").write_text(containerd)
        for name, content in (
            ("kubelet.json", kubelet),
            ("cni/pods.conflist", network),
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
    system._require({"xtables-nft-multi": "iptables", "dbus-daemon": "dbus", "busctl": "systemd"})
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
            plane.apply(_ways_in_and_out())
            ingress = traefik.install(cluster_dir, plane, programs() / "traefik")
        yield SimpleNamespace(
            dir=cluster_dir,
            control_plane=plane,
            node=node,
            run=node.run,
            busybox=busybox,
            ingress=ingress,
            values=VALUES | {"gateway": VALUES["gateway"] | ingress.values},
        )


def _ways_in_and_out():
    """The API server is outside the node's network. kube-proxy carries the traffic both ways."""
    address, port = API_SERVER.split(":")
    yield {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": SYSTEM_NAMESPACE}}
    yield {
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {
            "name": "outside",
            "namespace": "default",
            "labels": {"kubernetes.io/service-name": "kubernetes"},
        },
        "addressType": "IPv4",
        "endpoints": [{"addresses": [address]}],
        "ports": [{"name": "https", "port": int(port)}],
    }
    yield {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": "way-in", "namespace": SYSTEM_NAMESPACE},
        "spec": {
            "type": "NodePort",
            "selector": {"app.kubernetes.io/component": "gateway"},
            "ports": [{"port": 443, "targetPort": "api", "nodePort": GATEWAY_PORT}],
        },
    }

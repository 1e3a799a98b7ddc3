"""etcd, Kubernetes, the operator and the gateway, all on loopback."""

import json
import secrets
import shlex
import shutil
import signal
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from emberbox_api import access, api_keys, crd
from emberbox_api.kube import Json
from emberbox_api.names import CONNECT_GROUP, GATEWAY, OPERATOR, VERSION
from emberbox_api.proxies import proxy_variable
from emberbox_local import manifests, pki
from emberbox_local.bucket import LocalBucket
from emberbox_local.cluster_dir import ClusterDir
from emberbox_local.daemons import Daemon
from emberbox_local.pki import LOOPBACK
from emberbox_local.ports import is_listening
from emberbox_local.shell import LocalError, run
from emberbox_node import certificates

_START_SECONDS = 120
_AGENT_TIMEOUT = "--agent-timeout=120"
_CONTROLLERS = "garbagecollector,namespace,resourcequota,serviceaccount,clusterrole-aggregation"
_FRONT_PROXY = "front-proxy"
_E2B_DOMAIN = "e2b.localhost"
"""No client accepts a certificate for `*.localhost`."""


class ControlPlane:
    def __init__(self, cluster_dir: ClusterDir) -> None:
        self._dir = cluster_dir
        self._etcd = cluster_dir.daemon("etcd")
        self._api_server = cluster_dir.daemon("kube-apiserver")
        self._controllers = cluster_dir.daemon("kube-controller-manager")
        self.gateway = cluster_dir.daemon("gateway")
        self.operator = cluster_dir.daemon("operator")
        self.daemons = [self._etcd, self._api_server, self._controllers, self.gateway, self.operator]

    def start(self, programs: Path, *gateway_options: str) -> None:
        """Start everything but the operator, which should start once the nodes answer."""
        self.start_kubernetes(programs)
        self.apply([*crd.definitions(), *access.objects(), *manifests.roles()])
        self.kubectl("wait", "--for=condition=Established", "crd", "--all")
        self.start_gateway(*gateway_options)
        self.start_controllers(programs, f"--controllers={_CONTROLLERS}")

    def start_kubernetes(self, programs: Path, options: Mapping[str, object] | None = None) -> None:
        """Start etcd and the API server. `options` override the API server's flags."""
        self.link_commands(programs)
        self._start_etcd(programs)
        self._start_api_server(programs, options or {})

    def start_controllers(self, programs: Path, *options: str) -> None:
        defaults = (f"--kubeconfig={self._dir.kubeconfig}", "--secure-port=0", "--leader-elect=false")
        self._controllers.start(programs / "kube-controller-manager", *defaults, *options)

    def start_operator(self, *options: str, daemon: Daemon | None = None) -> None:
        """Start the operator, or with another `daemon` a standby."""
        identity = self._dir.agents_authority.client(OPERATOR)
        flags = _flags({"identity": identity, "lease-namespace": manifests.NAMESPACE})
        environment = {"KUBECONFIG": str(self.kubeconfig_for(OPERATOR))}
        if (bucket := LocalBucket(self._dir)).exists:
            flags += _flags({"bucket": json.dumps(bucket.settings()), "root-key": bucket.root_key})
            environment["NO_PROXY"] = f"{proxy_variable('NO_PROXY')},{LOOPBACK}"
        command = (sys.executable, "-m", "emberbox_operator", *flags, _AGENT_TIMEOUT, *options)
        (daemon or self.operator).start(*command, env=environment)

    @property
    def public_url(self) -> str:
        """The gateway's URL. curl and browsers resolve any name under localhost to loopback."""
        return f"http://localhost:{self._dir.ports['public']}"

    @property
    def api_key_file(self) -> Path:
        return self._dir.path / "pki/api.key"

    @property
    def public_authority(self) -> Path:
        """The certificate that vouches for the gateway's public port."""
        return self._dir.path / "pki/public/ca.crt"

    def make_api_key(self) -> None:
        """Make an E2B key for the namespace `default`. It is made only once, so that a revocation lasts."""
        if not self.api_key_file.exists():
            namespace = json.loads(self.kubectl("get", "namespace", "default", "-o=json"))
            record = api_keys.record(
                key := api_keys.new_key(), namespace, manifests.NAMESPACE, "emberbox env"
            )
            self.apply([record, api_keys.opt_in("default", manifests.subjects(GATEWAY))])
            pki.write_secret(self.api_key_file, key.encode())

    def stop(self) -> None:
        for daemon in reversed(self.daemons):
            # The API server keeps nothing, and would spend a minute waiting for watches to end.
            daemon.stop(signal.SIGKILL if daemon is self._api_server else signal.SIGTERM)

    def kubectl(self, *arguments: str, input: bytes = b"") -> str:
        return run(self._dir.bin / "kubectl", *arguments, input=input, env=self.environment()).decode()

    def environment(self) -> dict[str, str]:
        directory = self._dir.path
        return {
            "KUBECONFIG": str(self._dir.kubeconfig),
            "KUBECACHEDIR": str(directory / "kubectl-cache"),
        }

    def apply(self, objects: Iterable[Json]) -> None:
        listing = json.dumps({"apiVersion": "v1", "kind": "List", "items": list(objects)}).encode()
        self.kubectl(
            "apply", "--server-side", "--force-conflicts", "--validate=false", "-f", "-", input=listing
        )

    def kubeconfig_for(self, user: str, group: str | None = None, path: Path | None = None) -> Path:
        identity = self._dir.authority("kubernetes").client(user, group)
        server = f"https://{LOOPBACK}:{self._dir.ports[self._api_server.name]}"
        cluster = {"server": server, "certificate-authority": str(identity / "ca.crt")}
        credentials = {
            "client-certificate": str(identity / "tls.crt"),
            "client-key": str(identity / "tls.key"),
        }
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "emberbox", "cluster": cluster}],
            "users": [{"name": user, "user": credentials}],
            "contexts": [{"name": "emberbox", "context": {"cluster": "emberbox", "user": user}}],
            "current-context": "emberbox",
        }
        path = path or identity / "kubeconfig"
        path.write_text(json.dumps(config, indent=2))
        return path

    def link_commands(self, programs: Path) -> None:
        kubectl = self._dir.bin / "kubectl"
        kubectl.unlink(missing_ok=True)
        kubectl.symlink_to(programs / "kubectl")
        for name, module in (("kubectl-sandbox", "cli"), ("kubectl_complete-sandbox", "cli.completion")):
            script = self._dir.bin / name
            script.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -P -m emberbox.{module} "$@"\n')
            script.chmod(0o755)

    def _start_etcd(self, programs: Path) -> None:
        """Start etcd with TLS, since any user of this machine can reach loopback."""
        port, peer_port = (self._dir.ports.claim(name) for name in ("etcd", "etcd-peer"))
        identity = self._dir.authority("etcd").server("etcd", [LOOPBACK])
        options = {
            "data-dir": self._dir.path / "etcd",
            "logger": "zap",
            "enable-grpc-gateway": "false",
            "listen-client-urls": f"https://{LOOPBACK}:{port}",
            "advertise-client-urls": f"https://{LOOPBACK}:{port}",
            "listen-peer-urls": f"https://{LOOPBACK}:{peer_port}",
        }
        for side in ("", "peer-"):
            options |= {
                f"{side}cert-file": identity / "tls.crt",
                f"{side}key-file": identity / "tls.key",
                f"{side}trusted-ca-file": identity / "ca.crt",
                f"{side}client-cert-auth": "true",
            }
        self._etcd.start(programs / "etcd", *_flags(options))
        self._etcd.wait_until_ready(lambda: is_listening(port), _START_SECONDS)

    def _start_api_server(self, programs: Path, overrides: Mapping[str, object]) -> None:
        cluster_dir = self._dir
        serving = cluster_dir.authority("kubernetes").server("kube-apiserver", [LOOPBACK, "localhost"])
        to_etcd = cluster_dir.authority("etcd").client("kube-apiserver")
        proxy = cluster_dir.authority(_FRONT_PROXY).client(_FRONT_PROXY)
        if not (token_key := cluster_dir.path / "pki/service-accounts.key").exists():
            pki.write_secret(token_key, certificates.key_text(certificates.new_key()))
        options = {
            "bind-address": LOOPBACK,
            "advertise-address": LOOPBACK,
            "secure-port": cluster_dir.ports.claim(self._api_server.name),
            "endpoint-reconciler-type": "none",
            "service-cluster-ip-range": "192.0.2.0/24",
            # No kubelet would ever take that taint off again.
            "disable-admission-plugins": "TaintNodesByCondition",
            "authorization-mode": "RBAC",
            "tls-cert-file": serving / "tls.crt",
            "tls-private-key-file": serving / "tls.key",
            "client-ca-file": serving / "ca.crt",
            "etcd-servers": f"https://{LOOPBACK}:{cluster_dir.ports['etcd']}",
            "etcd-cafile": to_etcd / "ca.crt",
            "etcd-certfile": to_etcd / "tls.crt",
            "etcd-keyfile": to_etcd / "tls.key",
            "service-account-key-file": token_key,
            "service-account-signing-key-file": token_key,
            "service-account-issuer": "https://kubernetes.default.svc",
            "requestheader-client-ca-file": proxy / "ca.crt",
            "requestheader-allowed-names": _FRONT_PROXY,
            "requestheader-username-headers": "X-Remote-User",
            "requestheader-group-headers": "X-Remote-Group",
            "requestheader-extra-headers-prefix": "X-Remote-Extra-",
            "proxy-client-cert-file": proxy / "tls.crt",
            "proxy-client-key-file": proxy / "tls.key",
        }
        self._api_server.start(programs / "kube-apiserver", *_flags({**options, **overrides}))
        self.kubeconfig_for("admin", "system:masters", cluster_dir.kubeconfig)
        front_proxy_settings = "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication"
        self._api_server.wait_until_ready(
            lambda: self._answers("/readyz") and self._answers(front_proxy_settings), _START_SECONDS
        )

    def start_gateway(self, *more_options: str) -> None:
        port = self._dir.ports.claim("gateway")
        serving = self._dir.authority("kubernetes").server("gateway-serving", [manifests.GATEWAY_HOSTNAME])
        identity = self._dir.agents_authority.client(GATEWAY)
        if not (token_key := self._dir.path / "pki/tokens.key").exists():
            pki.write_secret(token_key, secrets.token_hex(32).encode())
        public_port = self._dir.ports.claim("public")
        public = {"public-url": self.public_url, "public-port": public_port, "token-key": token_key}
        public |= {"key-namespace": manifests.NAMESPACE, "base-image": "emberbox.local/python"}
        public |= {"e2b-domain": _E2B_DOMAIN, "public-certificate": self._public_certificate()}
        # An emulated node takes minutes to unpack that image.
        public |= {"wake-timeout": 600}
        options = _flags(
            {"identity": identity, "serving": serving, "address": LOOPBACK, "port": port} | public
        )
        environment = {"KUBECONFIG": str(self.kubeconfig_for(GATEWAY))}
        self.gateway.start(
            sys.executable, "-m", "emberbox_gateway", *options, _AGENT_TIMEOUT, *more_options, env=environment
        )
        self.gateway.wait_until_ready(lambda: is_listening(port), _START_SECONDS)
        self.apply(manifests.gateway(port, (serving / "ca.crt").read_bytes()))
        self.gateway.wait_until_ready(
            lambda: self._answers(f"/apis/{CONNECT_GROUP}/{VERSION}"), _START_SECONDS
        )

    def _public_certificate(self) -> Path:
        """Its authority's key is thrown away, so that whoever trusts that trusts nothing else."""
        directory = self.public_authority.parent
        if not (directory / "gateway/tls.crt").exists():
            shutil.rmtree(directory, ignore_errors=True)
            pki.Authority(directory).server("gateway", ["localhost", f"*.{_E2B_DOMAIN}"])
        (directory / "ca.key").unlink(missing_ok=True)
        return directory / "gateway"

    def _answers(self, path: str) -> bool:
        try:
            self.kubectl("get", "--raw", path)
        except LocalError:
            return False
        return True


def _flags(options: Mapping[str, object]) -> list[str]:
    return [f"--{name}={value}" for name, value in options.items()]

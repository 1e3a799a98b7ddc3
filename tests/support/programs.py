"""Running a cluster's operator, or one more gateway, with a kubeconfig of the test's."""

import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from types import SimpleNamespace

from emberbox_api.names import GATEWAY, OPERATOR
from emberbox_local import manifests
from emberbox_local.ports import is_listening
from tests.support.monitoring import samples
from tests.support.waiting import eventually


@contextmanager
def _program(cluster, name, kubeconfig, *options):
    cluster_dir = cluster.dir
    port, log = cluster_dir.ports.claim(f"{name}-metrics"), cluster_dir.path / f"logs/{name}-of-test.log"
    command = [sys.executable, "-m", f"emberbox_{name}", f"--metrics-port={port}", *options]

    def metrics():
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{port}/metrics") as answer:
            return samples(answer.read().decode())

    with log.open("w") as output:
        process = subprocess.Popen(
            ["env", f"KUBECONFIG={kubeconfig}", *command], stdout=output, stderr=output
        )
    try:
        eventually(lambda: is_listening(port))
        yield SimpleNamespace(process=process, log=log, metrics=metrics)
    finally:
        process.kill()
        process.wait()


@contextmanager
def operator_with(cluster, kubeconfig, *options):
    """In place of the usual one, which is back afterwards."""
    plane, identity = cluster.control_plane, cluster.dir.agents_authority.client(OPERATOR)
    plane.operator.stop()
    usual = (f"--identity={identity}", f"--lease-namespace={manifests.NAMESPACE}")
    try:
        with _program(cluster, "operator", kubeconfig, *usual, *options) as operator:
            yield operator
    finally:
        plane.kubectl("delete", "leases", "--all", f"--namespace={manifests.NAMESPACE}")
        plane.start_operator()


@contextmanager
def gateway_with(cluster, kubeconfig):
    """Beside the usual one. Only its public port is of use."""
    cluster_dir = cluster.dir
    port = cluster_dir.ports.claim("second-public")
    options = {
        "identity": cluster_dir.agents_authority.client(GATEWAY),
        "serving": cluster_dir.authority("kubernetes").server(
            "gateway-serving", [manifests.GATEWAY_HOSTNAME]
        ),
        "port": cluster_dir.ports.claim("second-gateway"),
        "public-url": f"http://localhost:{port}",
        "public-port": port,
        "token-key": cluster_dir.path / "pki/tokens.key",
        "key-namespace": manifests.NAMESPACE,
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    with _program(cluster, "gateway", kubeconfig, *flags) as gateway:
        gateway.port, gateway.url = port, f"http://127.0.0.1:{port}"
        yield gateway

"""Our clients of the API server behave as kubectl does: with back-off, proxies, authorities and groups."""

import asyncio
import base64
import json
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from email.utils import formatdate

import pytest
from aiohttp import web
from cryptography import x509

from emberbox import ApiError, Sandbox
from emberbox_api.kube import Kube, KubeError
from emberbox_api.names import OPERATOR
from emberbox_gateway.auth import FrontProxy
from emberbox_node import certificates
from tests.doubles.middleboxes import ConnectProxy, Relay, edited_kubeconfig, running
from tests.support.programs import operator_with

pytestmark = pytest.mark.slow

NAMESPACES = "/api/v1/namespaces"


@pytest.fixture
def relay(tenant, tmp_path):
    with running(Relay(tenant.kubeconfig)) as relay:
        relay.kubeconfig = edited_kubeconfig(tenant.kubeconfig, tmp_path / "config", server=relay.url)
        yield relay


def refuse(relay, *refusals):
    """Return the list to which the time of each request is added."""
    times, left = [], list(refusals)

    def intercept(_):
        times.append(time.monotonic())
        if left:
            status, wait = left.pop(0)
            headers = {} if wait is None else {"Retry-After": wait}
            return web.json_response({"message": "not now"}, status=status, headers=headers)
        return None

    relay.intercept = intercept
    return times


def with_kube(kubeconfig, call):
    async def run():
        async with Kube.connect(kubeconfig) as kube:
            return await call(kube)

    return asyncio.run(run())


@pytest.mark.parametrize("kind", ["write", "list", "watch", "websocket"])
def test_a_throttled_request_is_repeated_when_the_server_says(tenant, relay, kind):
    maps = f"{NAMESPACES}/{tenant.namespace}/configmaps"
    version = tenant.request("POST", maps, {"metadata": {"name": "first"}})["metadata"]["resourceVersion"]
    tenant.request("DELETE", f"{maps}/first")
    calls = {
        "write": lambda kube: kube.request("POST", maps, {"metadata": {"name": "once"}}),
        "list": lambda kube: anext(kube.pages(maps)),
        "watch": lambda kube: anext(kube.changes(maps, version)),
        "websocket": lambda kube: kube.websocket("/", 1024),
    }
    times = refuse(relay, (429, "1"), (503, "0"), (429, formatdate(0, usegmt=True)))
    assert with_kube(relay.kubeconfig, calls[kind]) is not None
    assert (times[1] - times[0] >= 1, len(times) >= 4) == (True, True)


@pytest.mark.parametrize(
    ("refusal", "tries"), [((429, "0"), 11), ((429, "3600"), 1), ((503, None), 1), ((403, "0"), 1)]
)
def test_retries_have_a_limit(relay, refusal, tries):
    times = refuse(relay, *[refusal] * 20)
    with pytest.raises(KubeError, match="not now") as failure:
        with_kube(relay.kubeconfig, lambda kube: kube.request("GET", NAMESPACES))
    assert (failure.value.status, len(times)) == (refusal[0], tries)


def test_a_websocket_s_retries_have_the_same_limit(relay):
    times = refuse(relay, *[(429, "0")] * 20)
    with pytest.raises(KubeError, match="too busy"):
        with_kube(relay.kubeconfig, lambda kube: kube.websocket("/", 1024))
    assert len(times) == 11


@pytest.fixture
def proxy(cluster, monkeypatch):
    port = cluster.dir.ports["kube-apiserver"]
    with running(ConnectProxy(port)) as proxy:
        for name in ("https_proxy", "NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace("//", "//me:secret@"))
        # No proxy rule takes this name for loopback, yet a client that ignored the proxy would stay there.
        proxy.cluster = {"server": f"https://127.1:{port}", "tls_server_name": "localhost"}
        yield proxy


def test_the_sdk_and_all_of_the_operator_go_through_the_proxy(cluster, tenant, tmp_path, proxy):
    own = edited_kubeconfig(cluster.control_plane.kubeconfig_for(OPERATOR), tmp_path / "own", **proxy.cluster)
    tenant.sandbox("direct", state="Stopped")
    assert (len(Sandbox.find(config=tenant.config)), proxy.requests) == (1, [])

    with operator_with(cluster, own):
        tenant.sandbox("dev")
        # One for each watch, and one for the rest.
        assert len(proxy.requests) >= 6
    proxy.requests.clear()
    config = replace(
        tenant.config, kubeconfig=edited_kubeconfig(tenant.kubeconfig, tmp_path / "c", **proxy.cluster)
    )
    assert Sandbox("dev", config).run("true").exit_code == 0
    assert proxy.requests[0].startswith("CONNECT 127.1:")
    assert f"Basic {base64.b64encode(b'me:secret').decode()}" in proxy.requests[0]


def test_a_proxy_s_refusal_names_it_without_its_password(tenant, tmp_path, proxy):
    proxy.refuses = True
    kubeconfig = edited_kubeconfig(tenant.kubeconfig, tmp_path / "config", **proxy.cluster)
    with pytest.raises(ApiError, match=f"through the proxy {proxy.url}: 407 Who are you$"):
        Sandbox.find(config=replace(tenant.config, kubeconfig=kubeconfig))


def test_the_operator_s_watches_use_its_credential_plugin(cluster, tenant, tmp_path):
    identity = cluster.dir.authority("kubernetes").client(OPERATOR)
    status = {
        "clientCertificateData": (identity / "tls.crt").read_text(),
        "clientKeyData": (identity / "tls.key").read_text(),
        "expirationTimestamp": "2020-01-01T00:00:00Z",
    }
    (tmp_path / "answer").write_text(json.dumps({"status": status}))
    plugin = {
        "apiVersion": "client.authentication.k8s.io/v1",
        "command": "cat",
        "args": [f"{tmp_path}/answer"],
    }
    with operator_with(
        cluster, edited_kubeconfig(tenant.kubeconfig, tmp_path / "own", {"exec": plugin})
    ) as operator:
        tenant.sandbox("dev", state="Stopped")
        operator.process.terminate()
        assert operator.process.wait(30) == 0


def test_a_user_with_a_thousand_groups_can_exec(tenant, tmp_path):
    tenant.grant("joiner", "*", "*")
    tenant.sandbox("dev")
    admin = json.loads(tenant.kubectl("config", "view", "--raw", "-o=json"))["users"][0]["user"]
    groups = ["long" * 3000, *(f"group-{number}" for number in range(1000))]
    user = admin | {"as": "joiner", "as-groups": groups}
    config = replace(
        tenant.config, kubeconfig=edited_kubeconfig(tenant.kubeconfig, tmp_path / "config", user)
    )
    assert Sandbox("dev", config).run("true").exit_code == 0


def test_an_intermediate_can_be_the_authority_of_the_cluster_and_of_the_front_proxy(tmp_path):
    """Our client calls the gateway's TLS, so each end has to accept one."""
    now, day = datetime.now(UTC), timedelta(days=1)

    def authority(name, issuer):
        subject = x509.Name.from_rfc4514_string(f"CN={name}")
        return certificates._issue(issuer, subject, [x509.BasicConstraints(True, None)], now, day)

    root = authority("root", None)
    trusted, sibling = authority("trusted", root), authority("sibling", root)

    def save(directory, credential, *chain):
        (tmp_path / directory).mkdir(exist_ok=True)
        (tmp_path / directory / "tls.crt").write_bytes(b"".join(each.text for each in (credential, *chain)))
        (tmp_path / directory / "tls.key").write_bytes(certificates.key_text(credential.key))
        return tmp_path / directory

    async def call(servers, clients):
        serving = save("server", certificates.server(servers, "server", now, day, ["127.0.0.1"]), servers)
        save("client", certificates.client(clients, "front-proxy", now, day), clients)
        context = FrontProxy(trusted.text.decode(), [], [], [], []).server_context(serving)

        async def answer(_):
            return web.json_response({"served": True})

        async with await asyncio.get_running_loop().create_server(
            web.Server(answer), "127.0.0.1", 0, ssl=context
        ) as server:
            cluster = {
                "server": f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}",
                "certificate-authority-data": base64.b64encode(trusted.text).decode(),
            }
            user = {"client-certificate": "client/tls.crt", "client-key": "client/tls.key"}
            config = {
                "clusters": [{"name": "one", "cluster": cluster}],
                "users": [{"name": "one", "user": user}],
                "contexts": [{"name": "one", "context": {"cluster": "one", "user": "one"}}],
            }
            (tmp_path / "config").write_text(json.dumps(config))
            async with Kube.connect(str(tmp_path / "config"), "one") as kube:
                return await kube.request("GET", "/")

    assert asyncio.run(call(trusted, trusted)) == {"served": True}
    for pair in ((sibling, trusted), (trusted, sibling)):
        with pytest.raises(KubeError, match="no answer"):
            asyncio.run(call(*pair))

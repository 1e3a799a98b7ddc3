"""Who can reach into a sandbox."""

import json
import ssl
import urllib.error
import urllib.request
from dataclasses import replace

import pytest

from emberbox import ApiError, Sandbox, StreamError
from emberbox.blocking import _wait_for
from emberbox_api.kube import resource_path
from emberbox_api.names import CONNECT_GROUP, Kind
from tests.support import plugin


def as_user(cluster, tenant, user):
    return Sandbox("dev", replace(tenant.config, kubeconfig=str(cluster.control_plane.kubeconfig_for(user))))


@pytest.mark.parametrize(("user", "lacks"), [("reader", "create"), ("neighbour", "get")])
def test_reaching_in_needs_the_verb_create_in_that_namespace(cluster, tenant, new_tenant, user, lacks):
    tenant.grant("reader", "*", "get", "list")
    new_tenant().grant("neighbour", "*", "*")
    tenant.sandbox("dev")
    sandbox = as_user(cluster, tenant, user)
    for subresource, attempt in (
        ("exec", lambda: sandbox.run("true")),
        ("exec", sandbox.processes),
        ("files", lambda: sandbox.read_file("/etc/passwd")),
        ("files", lambda: sandbox.write_file("/file", "")),
        ("portforward", lambda: sandbox.forward(80)),
    ):
        with pytest.raises(
            ApiError, match=f'User "{user}" cannot {lacks} resource "sandboxes/{subresource}"'
        ):
            attempt()
    token = resource_path(Kind.SANDBOX, tenant.namespace, "dev", CONNECT_GROUP) + "/token"
    refusal = tenant.attempt("get", "--raw", token, f"--kubeconfig={sandbox.config.kubeconfig}").stderr
    assert f'cannot {lacks} resource "sandboxes/token"' in refusal


def test_each_subresource_gives_only_its_own_kind_of_stream(cluster, tenant):
    tenant.grant("runner", "sandboxes/exec", "get", "create")
    tenant.grant("watcher", "sandboxes/log", "get")
    tenant.grant("forwarder", "sandboxes/portforward", "get", "create")
    tenant.sandbox("dev", command=["cat", "/proc/sys/kernel/hostname"])
    assert as_user(cluster, tenant, "runner").run("true").exit_code == 0
    assert as_user(cluster, tenant, "watcher").logs().wait().stdout == "dev\n"
    for user, subresource in (("watcher", "log"), ("forwarder", "portforward")):
        with pytest.raises(StreamError, match=f"{subresource} takes one of"):
            _wait_for(as_user(cluster, tenant, user)._twin._connect(subresource, run={"command": ["true"]}))


def claim_to_be_admin(cluster, tenant, identity):
    context = ssl.create_default_context(cafile=cluster.dir.authority("kubernetes").certificate)
    context.check_hostname = False
    if identity:
        context.load_cert_chain(identity / "tls.crt", identity / "tls.key")
    path = resource_path(Kind.SANDBOX, tenant.namespace, "absent", CONNECT_GROUP)
    url = f"https://127.0.0.1:{cluster.dir.ports['gateway']}{path}/exec"
    request = urllib.request.Request(
        url, headers={"X-Remote-User": "admin", "X-Remote-Group": "system:masters"}
    )
    try:
        return urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        ).open(request)
    except urllib.error.HTTPError as error:
        return json.load(error)["code"]


def test_only_the_front_proxy_can_name_a_user(cluster, tenant):
    front_proxy = cluster.dir.authority("front-proxy")
    assert claim_to_be_admin(cluster, tenant, front_proxy.client("front-proxy")) == 404
    assert claim_to_be_admin(cluster, tenant, front_proxy.client("someone-else")) == 401
    for identity in (None, cluster.dir.authority("kubernetes").client("front-proxy")):
        with pytest.raises(OSError, match=r"(?i)ssl|reset|closed"):
            claim_to_be_admin(cluster, tenant, identity)


@pytest.mark.parametrize(("command", "verb"), [("gc", "create"), ("preflight", "get")])
def test_node_commands_are_for_administrators(cluster, tenant, command, verb):
    tenant.grant("owner", "*", "*")
    kubeconfig = cluster.control_plane.kubeconfig_for("owner")
    result = plugin.attempt(tenant, command, "--node=node-1", f"--kubeconfig={kubeconfig}")
    assert (result.returncode, f'cannot {verb} resource "nodes/{command}"' in result.stderr) == (1, True)

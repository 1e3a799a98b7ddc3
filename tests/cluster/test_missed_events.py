"""Nothing is missed for good: neither in a gap of a watch, nor because a background task has died."""

import json
import urllib.error
import urllib.request

import pytest
from aiohttp import web

from emberbox_api.names import CLASS_LABEL, GATEWAY, OPERATOR
from emberbox_local import manifests
from tests.doubles.middleboxes import Relay, edited_kubeconfig, running
from tests.support import e2b
from tests.support.programs import gateway_with, operator_with
from tests.support.tenant import manifest, sandbox_set
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

EXPIRED = {"type": "ERROR", "object": {"kind": "Status", "code": 410, "reason": "Expired"}}


def answer_watches(relay, text, status=200):
    relay.intercept = lambda request: (
        web.Response(text=text, status=status) if "watch" in request.query else None
    )


@pytest.fixture
def silent_node(cluster, tenant):
    """It has a class, as one that has answered before. Only a young cluster would wait for any other."""
    node = manifests.node("fleeting", *[f"127.0.0.1:{cluster.dir.ports.claim('no-agent')}"] * 2)
    node["metadata"]["labels"][CLASS_LABEL] = "any"
    cluster.control_plane.apply([node])
    yield
    tenant.kubectl("delete", "node/fleeting", "--ignore-not-found")


@pytest.mark.usefixtures("silent_node")
def test_what_is_deleted_during_a_gap_in_the_watches_is_forgotten(cluster, tenant, new_tenant, tmp_path):
    plane, absent, other = cluster.control_plane, {"checkpoint": "absent"}, new_tenant()
    tenant.apply(
        manifest("Sandbox", "dev", source=absent),
        manifest("Checkpoint", "saved", source={"sandbox": "absent"}),
        sandbox_set("workers", 0, source=absent),
    )
    with running(Relay(plane.kubeconfig_for(OPERATOR))) as relay:
        kubeconfig = edited_kubeconfig(tenant.kubeconfig, tmp_path / "config", server=relay.url)
        with operator_with(cluster, kubeconfig) as operator:

            def known():
                found = operator.metrics()
                sandboxes = sum(each.value for each in found if each.name == "emberbox_sandboxes")
                return sandboxes, any(each.labels.get("node") == "fleeting" for each in found)

            eventually(lambda: known() == (1, True))
            # A write that is still to come would tell the operator of the deletion.
            tenant.wait("dev", "SourceNotFound")
            tenant.wait("saved", "SourceNotFound", "checkpoint")
            answer_watches(relay, "")
            relay.end_watches()
            for name in ("sandbox/dev", "checkpoint/saved", "sandboxset/workers"):
                tenant.kubectl("patch", name, "--type=merge", "-p", '{"metadata":{"finalizers":null}}')
            tenant.kubectl("delete", "node/fleeting", "sandbox/dev", "checkpoint/saved", "sandboxset/workers")
            other.kubectl("delete", "namespace", other.namespace)
            assert known() == (1, True)

            answer_watches(relay, json.dumps(EXPIRED) + "\n")
            eventually(lambda: known() == (0, False), 20)
            for key in ("/saved", "/workers", f"Namespace/{other.namespace}"):
                eventually(lambda: f"{key} was deleted while" in operator.log.read_text(), 20)  # noqa: B023


def test_an_operator_whose_issuer_dies_exits(cluster, tenant, tmp_path):
    """Its certificates go into the test's own namespace, and it is shown no APIService."""
    with running(Relay(tenant.kubeconfig)) as relay:
        answers = {"apiservices": lambda: web.json_response({}, status=404)}
        relay.intercept = lambda request: next(
            (answer() for part, answer in list(answers.items()) if part in request.path), None
        )
        kubeconfig = edited_kubeconfig(tenant.kubeconfig, tmp_path / "config", server=relay.url)
        options = (
            "--issue-certificates=6s",
            f"--identity={tmp_path}",
            f"--lease-namespace={tenant.namespace}",
        )
        with operator_with(cluster, kubeconfig, *options) as operator:
            eventually((tmp_path / "tls.key").exists)
            answers["secrets"] = lambda: web.Response(text='{"cut": "sh', content_type="application/json")
            eventually(lambda: operator.log.read_text().count("cannot renew the certificates") >= 2, 20)
            answers["secrets"] = lambda: web.json_response(["not", "a", "Secret"])
            assert operator.process.wait(20) == 1
            assert "the certificate issuer has ended" in operator.log.read_text()


def test_the_gateway_outlives_a_cut_watch_and_exits_if_its_informer_dies(cluster, tenant, tmp_path):
    with running(Relay(cluster.control_plane.kubeconfig_for(GATEWAY))) as relay:
        kubeconfig = edited_kubeconfig(tenant.kubeconfig, tmp_path / "config", server=relay.url)
        with gateway_with(cluster, kubeconfig) as gateway:

            def is_let_in():
                request = urllib.request.Request(f"{gateway.url}/sandboxes", headers={"X-API-Key": key})
                try:
                    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read()
                except urllib.error.HTTPError:
                    return False

            answer_watches(relay, '{"type": "ADD')
            relay.end_watches()
            key = e2b.new_key(tenant)
            eventually(is_let_in, 20)

            answer_watches(relay, json.dumps({"not": "an event"}))
            assert gateway.process.wait(20) == 1
            assert "exiting, since the watch of" in gateway.log.read_text()

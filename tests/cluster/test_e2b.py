"""The E2B API: keys, namespaces and the translation to resources. `vm/test_e2b.py` has what needs a guest."""

import asyncio
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import partial
from types import SimpleNamespace

import pytest
from e2b import (
    AuthenticationException,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxQuery,
    SandboxState,
)

from emberbox_api import sandbox as resources
from emberbox_api.kube import Kube
from emberbox_api.names import E2B_ROLE, GATEWAY, SYSTEM_NAMESPACE
from emberbox_gateway.e2b import tenants
from emberbox_gateway.e2b.pausing import Pauser
from tests.support import e2b, plugin
from tests.support.nodes import agents_frozen
from tests.support.tenant import BUSYBOX, manifest
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

COLD = BUSYBOX | {"memoryMB": 128, "diskSizeMB": 64}


@pytest.fixture
def key(cluster, tenant, monkeypatch):
    e2b.point_at(monkeypatch, cluster, key := e2b.new_key(tenant))
    return key


@pytest.fixture
def call(cluster, key):
    return partial(e2b.call, cluster, key)


@pytest.fixture
def template(tenant):
    tenant.sandbox("origin", network={"egress": {"allowInternetAccess": False}})
    tenant.checkpoint("base", "origin")
    tenant.sdk("origin").delete()


@pytest.fixture
def auto_resuming(call):
    return Sandbox.connect(call("POST", "/sandboxes-cold", COLD | {"autoResume": True})[1]["sandboxID"])


def test_a_key_sees_nothing_of_another_namespace(cluster, tenant, new_tenant, call, template):
    ours = Sandbox.create()
    snapshot = ours.create_snapshot().snapshot_id
    other = partial(e2b.call, cluster, other_key := e2b.new_key(new_tenant()))
    assert [other("GET", path) for path in ("/v2/sandboxes", "/snapshots")] == [(200, [])] * 2
    for method, path, body in [
        *(
            ("POST", f"/{each}", {})
            for each in ("pause", "resume", "connect", "refreshes", "fork", "snapshots")
        ),
        *(("POST", "/timeout", {"timeout": 0}), ("PUT", "/network", {})),
        *(("GET", "", None), ("GET", "/metrics", None), ("DELETE", "", None)),
    ]:
        answer = other(method, f"/sandboxes/{ours.sandbox_id}{path}", body)
        assert answer == other(method, f"/sandboxes/{'0' * 32}{path}", body)
        assert answer[0] == 404
    assert other("DELETE", f"/templates/{snapshot}")[0] == 404
    for name in (snapshot, f"../../{tenant.namespace}/checkpoints/{snapshot}"):
        assert other("POST", "/sandboxes", {"templateID": name})[0] == 404
    address = {"E2b-Sandbox-Id": ours.sandbox_id, "E2b-Sandbox-Port": "49983"}
    for token in ("", other_key, ours.traffic_access_token):
        assert other("GET", "/files?path=/etc/passwd", **address, **{"X-Access-Token": token})[0] == 401
    assert ours.is_running()


def test_a_key_is_stored_hashed_and_ends_with_its_revocation_or_its_namespace(cluster, tenant, key, call):
    kubectl = cluster.control_plane.kubectl
    assert key.removeprefix("e2b_") not in kubectl("get", "configmaps", "-n", SYSTEM_NAMESPACE, "-o=json")
    _, (id, namespace, *_) = map(str.split, plugin.run(tenant, "api-key", "list").splitlines())
    assert (namespace, call("GET", "/sandboxes")) == (tenant.namespace, (200, []))
    assert "has no key with that id" in plugin.attempt(tenant, "api-key", "revoke", "../x").stderr
    plugin.run(tenant, "api-key", "revoke", id)
    eventually(lambda: call("GET", "/sandboxes")[0] == 401)
    assert tenant.kubectl("get", "rolebindings", "-o=name") == ""
    with pytest.raises(AuthenticationException):
        Sandbox.create()

    old = partial(e2b.call, cluster, e2b.new_key(tenant), "GET", "/sandboxes")
    kubectl("delete", "namespace", tenant.namespace)
    kubectl("create", "namespace", tenant.namespace)
    assert old()[0] == 403
    new = e2b.new_key(tenant)
    eventually(lambda: (old()[0], e2b.call(cluster, new, "GET", "/sandboxes")[0]) == (401, 200))


@pytest.mark.parametrize(("role", "user"), [(E2B_ROLE, "old-gateway"), ("view", GATEWAY)])
def test_no_key_is_made_while_the_opt_in_names_another_gateway_or_role(tenant, role, user):
    tenant.kubectl("create", "rolebinding", E2B_ROLE, f"--clusterrole={role}", f"--user={user}")
    refused = plugin.attempt(tenant, "api-key", "create")
    assert (refused.stdout, f"delete rolebinding {E2B_ROLE}" in refused.stderr) == ("", True)
    tenant.kubectl("delete", "rolebinding", E2B_ROLE)
    assert len({e2b.new_key(tenant) for _ in range(2)}) == 2


def test_the_gateway_writes_only_where_it_is_asked_in_and_gets_at_no_secret(tenant):
    def refusal(*arguments, input=None):
        return tenant.attempt(
            *arguments, f"--as={GATEWAY}", "--dry-run=server", input=json.dumps(input)
        ).stderr

    def creating(kind="Sandbox", **spec):
        return refusal(
            "create", "--validate=false", "-f-", input=manifest(kind, "new", **{"source": BUSYBOX} | spec)
        )

    def patching(**fields):
        return refusal("patch", "sandbox", "dev", "--type=merge", "-p", json.dumps(fields))

    tenant.sandbox("dev", state="Stopped")
    assert not patching(metadata={"annotations": {"emberbox.dev/woken-at": "now"}})
    changes = [{"spec": {"state": "Running"}}, {"metadata": {"finalizers": None}}]
    changes += [{"metadata": {each: {"any": "value"}}} for each in ("labels", "annotations")]
    assert all("may only move a deadline" in patching(**each) for each in changes)
    assert "forbidden" in creating()
    assert "forbidden" in refusal("delete", "sandbox", "dev")

    e2b.new_key(tenant)
    eventually(lambda: not creating() and not patching(**changes[0]))
    secret = {"valueFrom": {"secretKeyRef": {"name": "theirs", "key": "key"}}}
    reading = [{"env": [secret | {"name": "A"}]}, {"imagePullSecrets": [{"name": "theirs"}]}]
    refusals = [creating(**each) for each in (*reading, {"files": [secret | {"path": "/a"}]})]
    refusals += [patching(spec=each) for each in reading]
    assert [each for each in refusals if "nothing that reads a Secret" not in each] == []

    def building(**fields):
        return creating("Checkpoint", source={"template": BUSYBOX | fields})

    assert not building(steps=[{"run": "true"}])
    with_secret = [{"run": "true", "secrets": [{"env": "A"} | secret["valueFrom"]]}]
    beyond = [*reading, {"steps": with_secret}, {"setup": ["true"]}, {"nodeSelector": {"a": "b"}}]
    assert [each for each in beyond if "may write a template only of" not in building(**each)] == []
    assert "forbidden" in tenant.attempt("get", "secrets", f"--as={GATEWAY}").stderr


def test_metadata_round_trips_and_lists_are_filtered_and_paged(tenant, call, template):
    odd = {"": "", "a=b&c+d %25": 'é\n\0"😀', "emberbox.dev/x": " " * 5000}
    first = Sandbox.create(metadata=odd)
    rest = [Sandbox.create(metadata={"a=b&c+d %25": str(number)}) for number in range(2)]
    rest[0].pause()

    def ids(**query):
        pages, found = Sandbox.list(SandboxQuery(**query), limit=1), []
        while pages.has_next:
            found += [each.sandbox_id for each in pages.next_items()]
        return sorted(found)

    assert first.get_info().metadata == odd
    assert ids() == ids(template="base") == sorted(each["status"]["id"] for each in tenant.list())
    assert len(ids()) == 3
    assert ids(metadata={name: value for name, value in odd.items() if len(value) < 99}) == [first.sandbox_id]
    assert ids(state=[SandboxState.PAUSED]) == [rest[0].sandbox_id]
    assert ids(template="other") == ids(started_after=datetime.now(UTC) + timedelta(hours=1)) == []
    assert len(call("GET", "/sandboxes")[1]) == 2
    half = {"\ud83d": "\ude00"}
    assert call("POST", "/sandboxes", {"templateID": "base", "metadata": half})[1]["metadata"] == half


def test_fields_become_the_spec(tenant, call):
    asked = COLD | {
        "timeout": 900,
        "autoPause": True,
        "autoResume": {"enabled": True},
        "envVars": {"A": "$b"},
    }
    asked |= {
        "allowInternetAccess": False,
        "network": {"allowOut": ["example.com"], "denyOut": ["192.0.2.1"]},
    }
    status, made = call("POST", "/sandboxes-cold", asked, **{"Idempotency-Key": "once"})
    assert (status, made["diskSizeMB"], made["memoryMB"]) == (201, 64, 128)
    assert call("POST", "/sandboxes-cold", asked, **{"Idempotency-Key": "once"}) == (201, made)
    (spec,), path = [each["spec"] for each in tenant.list()], f"/sandboxes/{made['sandboxID']}"
    assert (spec["ttl"], spec["env"]) == (
        {"duration": "900s", "action": "Pause"},
        [{"name": "A", "value": "$b"}],
    )
    assert spec["network"] == {
        "egress": asked["network"] | {"allowInternetAccess": False},
        "ingress": {"allowPublicTraffic": False, "autoResume": True},
    }

    Sandbox.update_network(made["sandboxID"], {"allow_out": ["192.0.2.0/24"]})
    in_force = tenant.list()[0]["status"]["network"]["egress"]
    assert in_force == {"allowInternetAccess": False, "allowOut": ["192.0.2.0/24"]}

    def hours_left():
        return round((datetime.fromisoformat(call("GET", path)[1]["endAt"]).timestamp() - time.time()) / 3600)

    for step, body, answer, left in [
        ("refreshes", {"duration": 7200}, 204, 2),
        ("connect", {"timeout": 3600}, 200, 2),
        ("timeout", {"timeout": 3600}, 204, 1),
        ("resume", {}, 409, 1),
        ("pause", {}, 204, 0),
        ("pause", {}, 409, 0),
        ("timeout", {"timeout": 3600}, 404, 0),
        ("resume", {"timeout": 10800}, 201, 3),
        ("pause", {"memory": False}, 204, 0),
        ("connect", {"timeout": 3600}, 201, 1),
    ]:
        assert (call("POST", f"{path}/{step}", body)[0], hours_left()) == (answer, left), step


def test_use_undoes_a_pause_only_with_auto_resume_and_no_pause_leads_to_deletion(tenant, key, template):
    sandbox = Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    name = sandbox.get_info().name
    assert (sandbox.pause(), tenant.get(name)["status"]["phase"], sandbox.pause()) == (True, "Paused", False)
    assert tenant.sdk(name).run("true").exit_code == 0
    assert sandbox.pause()
    assert sandbox.connect().get_info().state == "running"
    assert (sandbox.pause(mode="filesystem"), tenant.get(name)["spec"]["state"]) == (True, "Stopped")
    sandbox.connect()

    tenant.patch(name, ttl={"action": "Delete"})
    assert (sandbox.pause(), tenant.get(name)["spec"]["state"]) == (True, "Paused")


def test_a_pause_with_auto_resume_waits_for_its_hook_and_resumes_nothing(tenant, auto_resuming):
    sandbox, name = auto_resuming, auto_resuming.get_info().name
    tenant.patch(name, hooks={"beforeCapture": ["exit", "4"]})
    with pytest.raises(SandboxException, match="HookFailed"):
        sandbox.pause()
    assert tenant.get(name)["status"]["phase"] == "Running"

    # A resume would fail on this one.
    tenant.patch(name, state="Running", hooks={"beforeCapture": None, "afterRestore": ["exit", "4"]})
    assert sandbox.pause()
    assert "checkpoint" in tenant.wait(name, "Expired")["status"]


def test_use_during_a_pause_does_not_keep_later_use_from_waking_it(auto_resuming):
    sandbox = auto_resuming
    with ThreadPoolExecutor() as pool:
        for _ in range(4):
            pausing = pool.submit(sandbox.pause)
            while not pausing.done():
                sandbox.is_running()
            assert (pausing.result(), sandbox.is_running()) == (True, True)


def test_a_pause_is_finished_for_a_client_that_has_hung_up(cluster, tenant, key, auto_resuming):
    sandbox, name = auto_resuming, auto_resuming.get_info().name
    request = f"POST /sandboxes/{sandbox.sandbox_id}/pause HTTP/1.1\r\nHost: a\r\nX-API-Key: {key}\r\n\r\n"
    address = "127.0.0.1", cluster.dir.ports["public"]
    with agents_frozen(cluster.nodes), socket.create_connection(address, 30) as connection:
        connection.sendall(request.encode())
        eventually(lambda: tenant.get(name)["spec"]["state"] == "Paused")
        connection.shutdown(socket.SHUT_WR)
        assert connection.recv(1) == b""
    tenant.wait(name, "Expired")
    assert sandbox.is_running()


@pytest.mark.parametrize(("ttl", "state"), [({"action": "Delete"}, "Paused"), ({"idle": "1h"}, "Running")])
def test_a_change_just_before_the_last_write_of_a_pause_is_judged_too(tenant, ttl, state):
    class Overtaken(tenants.Tenant):
        async def wait_until_ready(self, body):
            paused = await super().wait_until_ready(body)
            tenant.patch("dev", ttl=ttl)
            return paused

    async def pause():
        async with Kube.connect(tenant.kubeconfig) as kube:
            objects = Overtaken(
                kube, SimpleNamespace(namespace=tenant.namespace, namespace_uid=""), tenant.config
            )
            await Pauser().pause(objects, resources.Sandbox.model_validate(tenant.get("dev")), True)

    tenant.sandbox("dev", network={"ingress": {"autoResume": True}})
    asyncio.run(pause())
    body = tenant.get("dev")
    assert (body["spec"]["state"], body["status"]["phase"]) == (state, "Paused")


def test_an_allow_list_neither_closes_nor_opens(tenant, call):
    def is_open(made):
        (body,) = [each for each in tenant.list() if each["status"]["id"] == made["sandboxID"]]
        return [body[part]["network"]["egress"]["allowInternetAccess"] for part in ("spec", "status")]

    lists = {"allowOut": ["192.0.2.1"]}
    for name, expected in (("open", True), ("closed", False)):
        tenant.sandbox(name, network={"egress": {"allowInternetAccess": expected, "allowOut": ["192.0.2.9"]}})
        tenant.checkpoint(name, name)
        assert (
            is_open(call("POST", "/sandboxes", {"templateID": name, "network": lists})[1]) == [expected] * 2
        )
        _, plain = call("POST", "/sandboxes", {"templateID": name})
        for rules in (lists, {"denyOut": ["192.0.2.2"]}, {}):
            assert call("PUT", f"/sandboxes/{plain['sandboxID']}/network", rules)[0] == 204
            assert is_open(plain) == [expected] * 2
        assert call("GET", f"/sandboxes/{plain['sandboxID']}")[1]["network"]["allowOut"] == []


def test_each_fork_gets_a_time_out_and_succeeds_or_fails_alone(tenant, call, template):
    def ttl_of(sandbox):
        return tenant.get(sandbox.get_info().name)["spec"]["ttl"]

    parent = Sandbox.create(metadata={"job": "7"}, timeout=900)
    (child,) = parent.fork()
    assert ttl_of(child) == {"duration": "900s", "action": "Delete"}
    child.kill()
    assert parent.get_info().allow_internet_access is False
    tenant.kubectl("annotate", "namespace", tenant.namespace, "emberbox.dev/max-cpu=3")
    outcomes = parent.fork(count=3, timeout=600)
    (refused,) = [each for each in outcomes if isinstance(each, Exception)]
    assert "QuotaExceeded" in str(refused)
    started = [(each.get_info().metadata, ttl_of(each)) for each in outcomes if each is not refused]
    assert started == [({"job": "7"}, {"duration": "600s", "action": "Delete"})] * 2
    assert {each.template_id for each in Sandbox.list().next_items()} == {"base"}
    eventually(lambda: (len(tenant.list()), len(tenant.list("checkpoint"))) == (3, 1))
    assert call("DELETE", "/templates/base")[0] == 404


def test_what_cannot_be_done_is_refused_with_its_cause_and_leaves_nothing(cluster, tenant, key, call):
    for fields, status, cause in [
        ({"network": {"denyOutt": ["0.0.0.0/0"]}}, 400, "denyOutt"),
        ({"network": {"denyOut": ["example.com"]}}, 400, "a domain cannot be denied"),
        ({"network": {"egressProxy": {"address": "proxy:1080"}}}, 400, "does not support egressProxy"),
        ({"network": {"dnsServers": []}}, 400, "dnsServers"),
        ({"network": {"exposeLocalhostPorts": False}}, 400, "loopback"),
        ({"allowInternetAccess": "false"}, 400, "allowInternetAccess"),
        ({"allowInternetAccess": True, "allow_internet_access": False}, 400, "allow_internet_access"),
        ({"volumeMounts": [{"name": "v", "path": "/v"}]}, 404, "no volume 'v'"),
        ({"timeout": -1}, 400, "timeout"),
        ({"metadata": {"long": "x" * 70_000}}, 400, "metadata has more than"),
        ({"memoryMB": 200_000}, 503, "Unschedulable"),
    ]:
        answer = call("POST", "/sandboxes-cold", COLD | fields)
        assert (answer[0], cause in answer[1]["message"]) == (status, True), answer
    assert [call("POST", "/sandboxes", body)[0] for body in (b"{", b"[]", b"[" * 100_000)] == [400] * 3
    assert [call("POST", "/sandboxes/x/fork", {"count": count})[0] for count in (0, 101)] == [400] * 2
    assert call("GET", "/teams") == (
        501,
        {"code": 501, "message": "Emberbox does not support GET /teams."},
    )
    with pytest.raises(SandboxException, match="no Checkpoint 'absent'"):
        Sandbox.create("absent")
    with pytest.raises(SandboxNotFoundException):
        Sandbox.connect("absent")
    eventually(lambda: not tenant.list())

    # The body is never sent, so the answer cannot have waited for it.
    with socket.create_connection(("127.0.0.1", cluster.dir.ports["public"]), 30) as connection:
        head = f"POST /sandboxes HTTP/1.1\r\nHost: x\r\nX-API-Key: {key}\r\nContent-Length: {1 << 40}\r\n\r\n"
        connection.sendall(head.encode())
        assert connection.recv(12) == b"HTTP/1.1 413"

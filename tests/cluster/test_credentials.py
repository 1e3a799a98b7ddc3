"""Which values reach which node, and when. `vm/test_credentials.py` has the guest's side."""

import asyncio
import json
from functools import partial

import pytest
from e2b import Sandbox, SandboxException, Secret
from mcp import Client

from emberbox import Credential, mcp_server
from emberbox_api.names import E2B_SECRET, GATEWAY
from tests.cluster.test_recovery import lose_object, orphans
from tests.support import e2b, plugin
from tests.support.moves import on
from tests.support.nodes import restart_agent
from tests.support.tenant import BUSYBOX, SMALL, condition, manifest
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::emberbox.CopiedCredentialsWarning")]

HOST, PLACEHOLDER = "api.example.com", "emberbox-placeholder-KEY"
FLAG = f"env=KEY,secret=two,key=key,host={HOST}"


def credential(secret="one", **fields):
    return Credential(env="KEY", secret=secret, key="key", hosts=[HOST]).to_json() | fields


@pytest.fixture
def bound(cluster, tenant):
    """A function that gives the values that a sandbox's node was last sent for it."""
    tenant.secret("one", key="first-value\n")
    tenant.secret("two", key="other-value")
    logs = [node.control / "bound" for node in cluster.nodes]
    for log in logs:
        log.write_text("")

    def latest(name):
        lines = (line for log in logs for line in log.read_text().splitlines())
        return dict(map(json.loads, lines)).get(f"{tenant.namespace}/{name}")

    return latest


def printenv(tenant, name, variable="KEY"):
    return tenant.sdk(name).run(["printenv", variable]).stdout.strip()


def test_a_sandbox_waits_for_its_secret_and_follows_it(cluster, tenant, bound):
    tenant.sandbox("deleted", credentials=[credential("two")])
    tenant.apply(
        manifest("Sandbox", "dev", source=BUSYBOX, resources=SMALL, credentials=[credential("late")])
    )
    assert (
        "needs the key key of Secret late"
        in condition(tenant.wait("dev", "SecretNotFound"), "Ready")["message"]
    )
    tenant.sandbox("changed", credentials=[credential()])
    assert (bound("changed"), printenv(tenant, "changed")) == ({"key": "first-value"}, PLACEHOLDER)

    tenant.secret("late", key="a-late-value")
    tenant.secret("one", key="second-value")
    tenant.kubectl("delete", "secret", "two")
    tenant.wait("dev", "Running")
    tenant.wait("deleted", "SecretNotFound")
    eventually(lambda: (bound("changed"), bound("deleted")) == ({"key": "second-value"}, {}))
    tenant.set_state("deleted", "Paused")
    for node in cluster.nodes:
        assert node.run(f"grep -rlE -D skip '(first|second|other|late)-value' {node.store} || true") == ""


def test_a_node_has_values_only_while_it_has_the_vm(cluster, tenant, bound):
    def stamps():
        return [each.bindings for node in cluster.nodes for each in node.report().sandboxes]

    tenant.sandbox("dev", credentials=[credential()], **on("node-1"))
    before = stamps()
    assert all(before)
    restart_agent(cluster.nodes[0])
    eventually(lambda: stamps() == before)
    tenant.set_state("dev", "Paused")
    assert stamps() == [None]
    tenant.secret("one", key="second-value")
    tenant.patch("dev", nodeSelector=None)
    tenant.set_state("dev", "Running")
    assert bound("dev") == {"key": "second-value"}
    tenant.sdk("dev").move()
    eventually(lambda: cluster.nodes[1].report().sandboxes[0].bindings)
    tenant.patch("dev", credentials=None)
    tenant.wait("dev", "Running")
    eventually(lambda: stamps() == [None])
    assert printenv(tenant, "dev") == ""


def test_a_copy_inherits_or_names_another_secret_or_none(tenant, bound):
    tenant.sandbox("dev", credentials=[credential()])
    tenant.checkpoint("saved", "dev")
    tenant.sandbox("restored", {"checkpoint": "saved"})
    tenant.sandbox("same", {"sandbox": "restored"})
    plugin.run(tenant, "fork", "same", "--as=other", f"--credential={FLAG}")
    plugin.run(tenant, "start", "none", "--from=saved", "--no-credentials", "-d")
    shared = tenant.sdk("other").fork(2)
    assert [bound(each) for each in ("restored", "same", "other", "none", shared[1].name)] == [
        *[{"key": "first-value"}] * 2,
        {"key": "other-value"},
        None,
        {"key": "other-value"},
    ]
    assert [printenv(tenant, each) for each in ("other", "none")] == [PLACEHOLDER, ""]


def test_a_template_trusts_the_broker_and_a_plain_sandbox_only_once_it_must(tenant, bound):
    tenant.apply(manifest("Checkpoint", "base", source={"template": BUSYBOX | {"resources": SMALL}}))
    tenant.sandbox("plain")
    tenant.sandbox("copy", {"checkpoint": "base"})
    bundle = partial(printenv, tenant, variable="SSL_CERT_FILE")
    assert (bundle("plain"), bundle("copy")) == ("", "/etc/ssl/certs/ca-certificates.crt")
    tenant.patch("plain", credentials=[credential()])
    tenant.wait("plain", "Running")
    assert (bundle("plain"), bound("plain")) == (bundle("copy"), {"key": "first-value"})


def test_what_cannot_be_used_says_why(tenant, bound):
    def annotate(**rules):
        annotations = {f"emberbox.dev/credential-{name}": text for name, text in rules.items()}
        path = f"/api/v1/namespaces/{tenant.namespace}"
        return tenant.exchange(
            "PATCH", path, {"metadata": {"annotations": annotations}}, "application/merge-patch+json"
        )

    def why(name):
        return condition(tenant.wait(name, "CredentialUnusable"), "Stalled")["message"]

    tenant.sandbox("dev", credentials=[credential()])
    assert [annotate(**each)[0] for each in ({"hosts": "https://a.io"}, {"models": "small-*"})] == [422, 422]
    assert annotate(hosts="a.io,\n*.b.io", models="a.io/small-*")[0] == 200
    assert f"{HOST} is not in the namespace's annotation" in why("dev")
    annotate(hosts="*.example.com")
    tenant.wait("dev", "Running")
    tenant.secret("two", key="two\nlines of it")
    tenant.patch("dev", credentials=[credential("two")])
    assert ("printable ASCII" in why("dev"), bound("dev")) == (True, {})

    for fields, message in [
        ({"env": None}, "give env or setTo"),
        ({"setTo": "Bearer VALUE"}, "put $(VALUE) in any setTo"),
        ({"secretKeyRef": None}, "give secretKeyRef"),
        ({"header": "HOST"}, "HTTP itself needs"),
        ({"hosts": ["https://a.io"]}, "hosts[0]"),
    ]:
        wrong = manifest("Sandbox", "wrong", source=BUSYBOX, credentials=[credential(**fields)])
        assert message in tenant.exchange("POST", tenant.path(None), wrong)[1]["message"]


def test_an_old_agent_gets_no_sandbox_that_has_credentials(tenant, bound, old_node):
    tenant.apply(manifest("Sandbox", "new", source=BUSYBOX, credentials=[credential()], **on(old_node.name)))
    tenant.sandbox("dev", **on(old_node.name))
    tenant.patch("dev", credentials=[credential()])
    for name, reason in {"new": "Unschedulable", "dev": "NodeOutdated"}.items():
        assert "too old to broker credentials" in condition(tenant.wait(name, reason), "Ready")["message"]


def test_a_model_can_choose_only_among_what_its_server_offers(tenant, bound):
    async def create(**arguments):
        async with Client(mcp_server.server(tenant.config, [Credential.from_flag(FLAG)])) as client:
            return await client.call_tool("create_sandbox", BUSYBOX | {"memory": "128Mi"} | arguments)

    assert not asyncio.run(create(name="dev", credentials=["KEY"])).is_error
    assert bound("dev") == {"key": "other-value"}
    assert "This server offers: KEY" in asyncio.run(create(credentials=["one"])).content[0].text


@pytest.fixture
def call(cluster, tenant, monkeypatch):
    e2b.point_at(monkeypatch, cluster, key := e2b.new_key(tenant))
    tenant.sandbox("origin")
    tenant.checkpoint("base", "origin")
    return partial(e2b.call, cluster, key)


def rules(**headers):
    return {"rules": {HOST: [{"transform": {"headers": headers}}]}}


def test_e2b_s_secrets_and_rules(tenant, bound, call):
    made = Secret.create("My-Key", "named-value", {"team": "red"})
    assert (made.name, made.version, Secret.fill(made)) == ("my-key", 1, "${e2b.secrets.my-key}")
    assert Secret.update(made.secret_id, "newer-value").version == 2
    Secret.create("spare", "spare-value")
    pages = Secret.list(limit=1)
    assert {each.name for _ in range(2) for each in pages.next_items()} == {"my-key", "spare"}
    assert [Secret.destroy("spare"), Secret.destroy("spare"), Secret.exists("one")] == [True, False, False]
    assert Secret.get_info("my-key").metadata == {"team": "red"}

    network = rules(
        Authorization=f"Bearer {Secret.fill(made)}", Cookie="a=literal-value", Accept="text/plain"
    )
    name = (sandbox := Sandbox.create(network=network)).get_info().name
    assert sorted(bound(name).values()) == ["a=literal-value", "newer-value"]
    assert [each["setTo"] for each in tenant.get(name)["spec"]["credentials"]] == [
        "Bearer $(VALUE)",
        "$(VALUE)",
        "text/plain",
    ]
    assert "-value" not in json.dumps([tenant.list(), call("GET", "/secrets"), call("GET", "/v2/sandboxes")])
    sandbox.update_network(rules(Authorization="Bearer replaced-value"))
    eventually(lambda: list(bound(name).values()) == ["replaced-value"])
    sandbox.update_network({})
    assert tenant.get(name)["spec"]["credentials"] == []

    for text, message in {
        "${e2b.secrets.one}": "no secret named",
        "${e2b.identity.tokens.a}": "not support",
    }.items():
        with pytest.raises(SandboxException, match=message):
            Sandbox.create(network=rules(Authorization=text))
    assert [
        call("POST", "/secrets", {"name": each, "value": "long-enough"})[0] for each in ("my-key", "../one")
    ] == [
        409,
        400,
    ]


def test_the_gateway_can_reach_no_other_secret(tenant, bound, call):
    def as_gateway(*arguments, body=""):
        return tenant.attempt(*arguments, f"--as={GATEWAY}", input=json.dumps(body)).stderr

    tenant.sandbox("dev", credentials=[credential()])
    assert "Forbidden" in as_gateway("get", "secret", "one")
    assert "Forbidden" in as_gateway("get", "secrets")
    new = manifest("Sandbox", "new", source=BUSYBOX, credentials=[credential()])
    assert "may bind no Secret but" in as_gateway("create", "-f-", body=new)
    moved = json.dumps({"spec": {"credentials": [credential(hosts=["elsewhere.example.com"])]}})
    assert "may bind no Secret but" in as_gateway("patch", "sandbox", "dev", "--type=merge", f"-p={moved}")
    token = {"apiVersion": "v1", "kind": "Secret", "type": "kubernetes.io/service-account-token"}
    token["metadata"] = {"name": E2B_SECRET, "annotations": {"kubernetes.io/service-account.name": "default"}}
    assert "must be Opaque" in as_gateway("apply", "--server-side", "-f-", body=token)

    Sandbox.connect(tenant.get("dev")["status"]["id"]).update_network(rules(Accept="text/plain"))
    assert [each["name"] for each in tenant.get("dev")["spec"]["credentials"]] == ["key", "e2b-rule-1"]


def test_a_stall_does_not_put_off_the_revocation_of_the_last_credential(cluster, tenant, bound):
    tenant.sandbox("dev", credentials=[credential()])
    tenant.merge(f"{tenant.path('dev')}/status", {"status": {"nodeAhead": "abcdabcd"}})
    tenant.patch("dev", credentials=[])
    tenant.wait("dev", "NodeAhead")
    eventually(lambda: not any(each.bindings for node in cluster.nodes for each in node.report().sandboxes))


def test_inherited_credentials_outlast_a_lost_status_and_a_lost_object(cluster, tenant, bound):
    tenant.sandbox("dev", credentials=[credential()])
    tenant.checkpoint("saved", "dev")
    tenant.sandbox("copy", {"checkpoint": "saved"})
    tenant.sdk("dev").delete()
    tenant.merge(f"{tenant.path('copy')}/status", {"status": {"lineage": None}})
    eventually(lambda: tenant.get("copy")["status"].get("lineage", {}).get("credentials"))

    cluster.control_plane.operator.stop()
    lose_object(tenant, "copy")
    lose_object(tenant, "saved", "checkpoint")
    cluster.control_plane.start_operator()
    eventually(lambda: len(orphans(tenant)) == 2)
    plugin.run(tenant, "recover", "--all")
    assert tenant.wait("copy", "Running")["status"]["lineage"]["credentials"] == [credential()]
    assert tenant.get("saved", "checkpoint")["status"]["credentials"] == [credential()]
    assert printenv(tenant, "copy") == PLACEHOLDER


def test_no_credential_can_set_a_header_that_the_rules_rely_on(tenant):
    constant = {"name": "a", "hosts": [HOST], "header": "X_HTTP_Method_Override", "setTo": "x"}
    body = manifest("Sandbox", "dev", source=BUSYBOX, credentials=[constant])
    assert "HTTP itself needs" in tenant.attempt("apply", "-f-", input=json.dumps(body)).stderr

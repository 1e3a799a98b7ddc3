"""Steps, their cache and their contexts, through the API server, the gateway and the node agents."""

import asyncio

import pytest

from emberbox import Checkpoint, EmberboxError, NotReadyError
from emberbox.resources import builds
from emberbox.resources.client import ResourceClient
from emberbox_node.affinity import in_build_order
from tests.support import plugin
from tests.support.builds import build, config_of, context, steps_run, write_tree
from tests.support.images import entry
from tests.support.nodes import agent_away
from tests.support.tenant import BUSYBOX, SMALL, manifest
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

FROM = "FROM emberbox.local/busybox\n"
THREE = FROM + "RUN random > /first\nCOPY file /\nRUN random > /last\n"


def values(tenant, *names):
    guest = tenant.sandbox("look", {"checkpoint": "app"})
    found = [guest.read(each) for each in names]
    tenant.sdk("look").delete()
    return found


def upload(tenant, name, archive):
    async def send():
        await builds.upload(await ResourceClient.connect(config_of(tenant)), name, iter([archive]))

    asyncio.run(send())


def template(**fields):
    return manifest("Checkpoint", "app", source={"template": BUSYBOX | {"resources": SMALL, **fields}})


def test_only_what_has_changed_runs_again_and_a_failure_keeps_the_old_template(tenant, tmp_path):
    write_tree(tmp_path, {"file": "one"})
    assert steps_run(build(tenant, tmp_path, THREE)) == [2, 3, 4]
    first, last = values(tenant, "first", "last")
    assert build(tenant, tmp_path, THREE) == []

    tenant.patch("app", "checkpoint", prefetch={})
    write_tree(tmp_path, {"file": "two"})
    assert steps_run(build(tenant, tmp_path, THREE)) == [3, 4]
    now = values(tenant, "first", "last")
    assert (now[0], now[1] != last) == (first, True)
    (replaced,) = eventually(lambda: len(found := tenant.list("checkpoint")) == 1 and found)
    assert ("prefetch" in replaced["spec"], "rebuilds" in replaced["status"]) == (True, False)

    tenant.secret("login", token="hunter2")
    failing = THREE + "RUN --mount=type=secret,id=token,env=TOKEN printenv TOKEN && exit 3"
    with pytest.raises(NotReadyError, match=r"Step 4 of 4 \(line 5: RUN .*\) exited with 3. .*\n\[hidden\]$"):
        build(tenant, tmp_path, failing, secrets={"token": "login"})
    assert values(tenant, "first", "last") == now

    assert steps_run(build(tenant, tmp_path, THREE, cache=False)) == [2, 3, 4]
    (fresh,) = values(tenant, "first")
    assert steps_run(build(tenant, tmp_path, THREE + "RUN true")) == [5]
    assert values(tenant, "first") == [fresh] != [first]


def test_no_namespace_hits_another_s_cache_or_context(new_tenant, tenant, tmp_path):
    other, pinned = new_tenant(), {"template": {"nodeSelector": {"kubernetes.io/hostname": "node-1"}}}
    try:
        write_tree(tmp_path, {"file": "one"})
        assert [steps_run(build(each, tmp_path, THREE, **pinned)) for each in (tenant, other)] == [
            [2, 3, 4]
        ] * 2
        upload(other, *(theirs := context(entry("secret"))))
        Checkpoint("app", config_of(tenant)).delete()
        tenant.apply(template(steps=[{"copy": {"context": theirs[0], "from": ".", "to": "/"}}]))
        tenant.wait("app", "ContextNotFound", "checkpoint")
    finally:
        other.clear()


@pytest.mark.long
def test_a_context_follows_its_build_and_a_restarted_agent_goes_on(cluster, tenant):
    names = [each.name for each in cluster.nodes]
    node = cluster.nodes[names.index(in_build_order(tenant.namespace, names)[1])]
    name, archive = context(entry("file"))
    steps = [
        {"run": "echo once >> /log"},
        {"copy": {"context": name, "from": "file", "to": "/"}},
        {"run": "echo end >> /log"},
    ]
    tenant.apply(template(steps=steps, nodeSelector={"kubernetes.io/hostname": node.name}))
    tenant.wait("app", "ContextNotFound", "checkpoint")
    with agent_away(node):
        upload(tenant, name, archive)
    tenant.wait("app", "Ready", "checkpoint")
    assert values(tenant, "log") == ["once\nend"]
    assert "Booting the result" in [each.text for each in Checkpoint("app", config_of(tenant)).logs()]


def test_an_interrupted_build_leaves_nothing(tenant, tmp_path, is_clean):
    def interrupt(entry):
        if entry.text.startswith("Step"):
            raise EmberboxError("interrupted")

    with pytest.raises(EmberboxError, match="interrupted"):
        build(tenant, tmp_path, FROM + "RUN true\nHEALTHCHECK CMD cat /absent", on_log=interrupt)
    eventually(lambda: not tenant.list() and not tenant.list("checkpoint"))
    is_clean()


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (context(entry("../escaped")), "has `..`"),
        (context(entry("link", type=b"2", linkname="/etc/passwd")), "points outside"),
        ((context(entry("a"))[0], context(entry("b"))[1]), "does not match its digest"),
    ],
)
def test_a_node_stores_nothing_of_a_context_that_it_refuses(cluster, tenant, given, words):
    with pytest.raises(EmberboxError, match=words):
        upload(tenant, *given)
    for node in cluster.nodes:
        assert not [*node.store.glob(f"builds/{tenant.namespace}/*"), *node.store.glob("scratch/build-*")]


def test_the_plugin_builds_and_replaces_only_a_template(tenant, tmp_path):
    write_tree(tmp_path, {"other": FROM + "ARG A\nRUN printenv A"})
    words = [
        "build",
        "app",
        str(tmp_path),
        "-f",
        str(tmp_path / "other"),
        "--build-arg=A=seen",
        "--disk=64Mi",
        "--memory=128Mi",
    ]
    built = plugin.attempt(tenant, *words)
    assert (built.stdout, "    seen\n" in built.stderr) == ("checkpoint.emberbox.dev/app built\n", True)
    tenant.sandbox("dev", {"checkpoint": "app"})
    tenant.checkpoint("saved", "dev")
    assert "is no template" in plugin.attempt(tenant, "build", "saved", *words[2:]).stderr


def test_a_twin_with_another_template_is_not_taken(tenant):
    tenant.apply(template(steps=[{"run": "echo theirs > /value"}]) | {"metadata": {"name": "other"}})
    tenant.wait("other", "Ready", "checkpoint")
    own = template(steps=[{"run": "echo own > /value"}])
    own["metadata"]["annotations"] = {"emberbox.dev/twin": "other"}
    tenant.apply(own)
    tenant.wait("app", "Ready", "checkpoint")
    assert values(tenant, "value") == ["own"]


def test_steps_wait_for_an_agent_that_knows_them(tenant, old_node):
    tenant.apply(template(steps=[{"run": "true"}], nodeSelector={"kubernetes.io/hostname": old_node.name}))
    assert "too old to run a template's steps" in str(tenant.wait("app", "Unschedulable", "checkpoint"))

"""Checkpoints that are built from a template."""

import pytest

from tests.support.nodes import agent_away
from tests.support.tenant import BUSYBOX, SMALL, condition, manifest
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

NEVER = {"exec": {"command": ["cat", "/absent"]}}


def template(name="base", **fields):
    return manifest("Checkpoint", name, source={"template": BUSYBOX | {"resources": SMALL, **fields}})


def wait(tenant, reason):
    return tenant.wait("base", reason, kind="checkpoint")


def test_files_then_setup_then_the_command_and_each_only_once(tenant):
    tenant.apply(
        manifest("Sandbox", "dev", source={"checkpoint": "base"}),
        template(
            files=[{"path": "/log", "content": "files\n"}],
            setup=["echo first >> /log", "echo second >> /log"],
            command=["echo", "command", ">>", "/log"],
            readinessProbe={"exec": {"command": ["cat", "/log"]}},
        ),
    )
    tenant.wait("dev", "Running")
    assert tenant.guest("dev").read("log").split() == ["files", "first", "second", "command"]
    status = wait(tenant, "Ready")["status"]
    assert (status["source"], status["resources"]) == ("template/emberbox.local/busybox", {"cpu": 1, **SMALL})
    eventually(lambda: [each["metadata"]["name"] for each in tenant.list()] == ["dev"])
    assert "checkpoint/base (Ready, from template of emberbox" in tenant.kubectl("sandbox", "tree")
    tenant.set_state("dev", "Stopped")
    tenant.set_state("dev", "Running")
    assert tenant.guest("dev").read("log").split()[3:] == ["command", "command"]


@pytest.mark.parametrize(
    ("fields", "reason", "words"),
    [
        (
            {"setup": ["true", "printenv TOKEN && exit 3", "true"]},
            "SetupFailed",
            "Setup step 2 of 3 exited with 3. Its last lines:\n[hidden]\n",
        ),
        ({"command": ["exit", "7"], "readinessProbe": NEVER}, "SetupFailed", "The command exited with 7"),
        ({"readinessProbe": NEVER, "timeout": "2s"}, "BuildTimedOut", "probe has not passed"),
        ({"setup": ["poweroff -f"]}, "VMLost", "The VM ended"),
    ],
)
def test_a_failed_build_says_why_and_leaves_no_builder(cluster, tenant, is_clean, fields, reason, words):
    tenant.kubectl("create", "secret", "generic", "login", "--from-literal=token=hunter2")
    token = {"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "login", "key": "token"}}}
    tenant.apply(template(env=[token], **fields))
    failed = wait(tenant, reason)
    assert (failed["status"]["phase"], words in condition(failed, "Stalled")["message"]) == ("Failed", True)
    eventually(lambda: tenant.list() == [])
    is_clean()
    tenant.patch("base", kind="checkpoint", deleteAfter="1h")
    assert condition(wait(tenant, reason), "Stalled")["message"] == condition(failed, "Stalled")["message"]
    assert (tenant.list(), "hunter2" in str(tenant.events("base"))) == ([], False)


def test_a_build_waits_for_what_it_lacks_and_its_builder_goes_with_it(tenant):
    token = {"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "login", "key": "token"}}}
    tenant.apply(template(env=[token]))
    assert condition(wait(tenant, "SecretNotFound"), "Reconciling")
    tenant.kubectl("delete", "checkpoint", "base")
    eventually(lambda: tenant.list() == [])


def test_a_stranger_with_the_builder_s_name_is_left_alone(tenant):
    tenant.apply(template())
    name = f"base-build-{wait(tenant, 'Ready')['metadata']['uid'][:8]}"
    eventually(lambda: tenant.list() == [])
    tenant.sandbox(name)
    tenant.kubectl("delete", "checkpoint", "base")
    assert "deletionTimestamp" not in tenant.get(name)["metadata"]


def test_it_is_built_again_when_its_node_is_gone(cluster, tenant):
    tenant.apply(template(setup=["echo built > /file"]))
    (first,) = wait(tenant, "Ready")["status"]["nodes"]
    eventually(lambda: tenant.list() == [])
    node = next(each for each in cluster.nodes if each.name == first)
    with agent_away(node):
        wait(tenant, "NodeUnreachable")
        tenant.kubectl("delete", "node", first)
        try:
            rebuilt = wait(tenant, "Ready")
            assert condition(rebuilt, "Ready")["message"] == f"Built again, because {first} is gone."
            assert tenant.sandbox("dev", {"checkpoint": "base"}).read("file") == "built"
        finally:
            cluster.control_plane.apply([node.manifest()])
    eventually(lambda: "Removed 1 in all" in tenant.kubectl("sandbox", "gc", "--orphans", "--node", first))

"""SandboxSet."""

import hashlib
import json

import pytest

from emberbox_api.names import OPERATOR, SET_TEMPLATE_ANNOTATION
from tests.support.tenant import BUSYBOX, CRASH, SMALL, condition, manifest, sandbox_set
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def wait(tenant, reason="Ready"):
    return tenant.wait("workers", reason, kind="sandboxset")["status"]


def children(tenant):
    return {each["metadata"]["name"]: each for each in tenant.list() if each["metadata"]["name"] != "dev"}


def scale(tenant, replicas):
    tenant.kubectl("scale", "sandboxset", "workers", f"--replicas={replicas}")
    return wait(tenant)


def test_all_children_come_from_one_capture_even_later_ones(tenant):
    tenant.apply(sandbox_set("workers", 2, source={"sandbox": "dev"}))
    wait(tenant, "SourceNotFound")
    tenant.sandbox("dev", command=["echo", "captured", ">", "/dev/shm/value"])
    status = wait(tenant)
    assert (status["replicas"], status["readyReplicas"], status["failedReplicas"]) == (2, 2, 0)
    assert [each["metadata"]["name"] for each in tenant.list("checkpoint")] == [status["checkpoint"]]
    assert tenant.kubectl("get", "sbxset").split()[10:17] == ["workers", "2", "2", "2", "2", "0", "True"]
    tenant.guest("dev").remember("value", "too-late")

    assert (scale(tenant, 1)["replicas"], list(children(tenant))) == (1, ["workers-0"])
    scale(tenant, 2)
    replaced = tenant.get("workers-0")["metadata"]["uid"]
    tenant.kubectl("sandbox", "delete", "workers-0")
    eventually(
        lambda: children(tenant).get("workers-0", {}).get("metadata", {}).get("uid", replaced) != replaced
    )
    tenant.wait("workers-0", "Running")
    for index in range(2):
        guest = tenant.guest(f"workers-{index}")
        assert (guest.recall("value"), guest.cat("/run/emberbox/identity").split()[-1]) == (
            "captured",
            f"index={index}",
        )
    assert len(tenant.kubectl("get", "sandboxes", "-l", status["selector"], "-o", "name").split()) == 2

    tenant.kubectl("delete", "sandboxset", "workers", "--cascade=foreground")
    assert (children(tenant), tenant.list("checkpoint")) == ({}, [])


def patch_template(tenant, **template):
    tenant.patch("workers", "sandboxset", template=template)


def test_a_change_of_the_template_reaches_a_child_and_leaves_its_edits_in_other_fields(tenant):
    env = [{"name": "A", "value": "1"}]
    body = sandbox_set("workers", 1, source=BUSYBOX, resources=SMALL, env=env, ttl={"duration": "1h"})
    body["spec"]["template"]["metadata"] = {"labels": {"old": "yes"}}
    tenant.apply(body)
    wait(tenant)
    tenant.kubectl("label", "sandbox", "workers-0", "mine=yes")
    tenant.patch("workers-0", state="Paused", ttl={"idle": "3h"}, env=[*env, {"name": "MINE", "value": "x"}])
    edited = tenant.wait("workers-0", "Paused")

    patch_template(tenant, metadata={"labels": {"old": None, "new": "yes"}})
    status, child = wait(tenant), tenant.get("workers-0")
    assert {"old", "new", "mine"} & child["metadata"]["labels"].keys() == {"new", "mine"}
    assert (child["metadata"]["generation"], status["updatedReplicas"]) == (
        edited["metadata"]["generation"],
        1,
    )

    changes = {"state": "Stopped", "ttl": {"duration": "2h"}, "env": [{"name": "A", "value": "2"}]}
    patch_template(tenant, spec=changes | {"nodeSelector": {"too": "late"}})
    wait(tenant)
    assert tenant.wait("workers-0", "Stopped")["spec"] == edited["spec"] | {
        "state": "Stopped",
        "ttl": {"duration": "2h", "idle": "3h", "action": "Pause"},
        "env": [{"name": "A", "value": "2"}, {"name": "MINE", "value": "x"}],
    }


def test_a_child_whose_edit_conflicts_with_the_change_is_named_and_not_counted_as_updated(tenant):
    tenant.apply(sandbox_set("workers", 2, source=BUSYBOX, resources=SMALL, state="Stopped"))
    wait(tenant)
    tenant.patch("workers-1", runEntrypoint=True)
    patch_template(tenant, spec={"command": ["true"]})
    eventually(lambda: wait(tenant, "ChildrenFailed")["updatedReplicas"] == 1)
    (failure,) = wait(tenant, "ChildrenFailed")["failures"]
    assert (failure["name"], "not both" in failure["message"]) == ("workers-1", True)
    tenant.patch("workers-1", runEntrypoint=None)
    assert wait(tenant)["updatedReplicas"] == 2


def test_children_of_the_first_release_keep_their_edits(cluster, tenant):
    """Their annotation has one digest, of the whole template, which here changes during the upgrade."""
    env, change = [{"name": "A", "value": "1"}, {"name": "B", "value": "1"}], {"workingDir": "/new"}
    body = sandbox_set("workers", 1, source=BUSYBOX, resources=SMALL, env=env, user="root")
    body["spec"]["template"]["metadata"] = {"labels": {"old": "yes"}}
    tenant.apply(body)
    wait(tenant)
    tenant.patch("workers-0", state="Paused", env=[env[0], {"name": "B", "value": "mine"}])
    edited = tenant.wait("workers-0", "Paused")

    template = tenant.get("workers", "sandboxset")["spec"]["template"]
    digest = hashlib.sha256(json.dumps(template, sort_keys=True).encode()).hexdigest()[:16]
    note = json.dumps({"digest": digest, "labels": ["old"], "annotations": []})
    cluster.control_plane.operator.stop()
    try:
        annotation = f"{SET_TEMPLATE_ANNOTATION}={note}"
        tenant.kubectl("annotate", "sbx/workers-0", "--overwrite", f"--field-manager={OPERATOR}", annotation)
        patch_template(tenant, metadata={"labels": {"old": None, "new": "yes"}}, spec=change | {"user": None})
    finally:
        cluster.control_plane.start_operator()
    status, child = wait(tenant), tenant.get("workers-0")
    del edited["spec"]["user"]
    assert (child["spec"], status["updatedReplicas"]) == (edited["spec"] | change, 1)
    assert {"old", "new"} & child["metadata"]["labels"].keys() == {"new"}


def test_children_fail_alone_and_each_failure_is_named(tenant):
    tenant.sandbox("workers-1", state="Stopped")
    tenant.apply(sandbox_set("workers", 3, source=BUSYBOX, resources=SMALL))
    eventually(lambda: wait(tenant, "ChildrenFailed")["readyReplicas"] == 2)
    tenant.attempt("sandbox", "exec", "workers-2", "--", *CRASH)
    eventually(lambda: wait(tenant, "ChildrenFailed")["failedReplicas"] == 2)
    group = tenant.get("workers", "sandboxset")
    failures = [(each["name"], each["reason"]) for each in group["status"]["failures"]]
    assert (failures, group["status"]["readyReplicas"]) == (
        [("workers-1", "NameTaken"), ("workers-2", "VMLost")],
        1,
    )
    assert condition(group, "Stalled")["message"].startswith("1 of 3 are ready. Failed: 2.")
    assert tenant.get("workers-1")["spec"]["state"] == "Stopped"
    # Not `kubectl delete`, whose wait can take a child's replacement for the child, and never end.
    tenant.kubectl("sandbox", "delete", "workers-1", "workers-2")
    assert "failures" not in wait(tenant)


def test_a_child_that_the_api_server_refuses_is_a_failure(tenant):
    body = sandbox_set("workers", 1, source=BUSYBOX, state="Stopped")
    body["spec"]["template"]["metadata"] = {"labels": {"no spaces": "allowed"}}
    assert "give labels of letters" in tenant.attempt("apply", "-f", "-", input=json.dumps(body)).stderr
    body["spec"]["template"]["metadata"] = {"annotations": {"emberbox.dev/expires-at": "soon"}}
    tenant.apply(body)
    (failure,) = wait(tenant, "ChildrenFailed")["failures"]
    assert (failure["reason"], "RFC 3339" in failure["message"]) == ("Refused", True)


def test_a_set_never_captures_its_source_a_second_time(tenant):
    tenant.sandbox("dev")
    tenant.apply(sandbox_set("workers", 1, source={"sandbox": "dev"}))
    tenant.kubectl("delete", "checkpoint", wait(tenant)["checkpoint"])
    tenant.kubectl("scale", "sandboxset", "workers", "--replicas=2")
    assert (wait(tenant, "SourceNotFound")["readyReplicas"], tenant.list("checkpoint")) == (1, [])


def test_an_object_that_cannot_be_read_does_not_stop_the_others(tenant):
    def set_deadline(moment):
        patch = json.dumps({"status": {"expiresAt": moment}})
        tenant.kubectl("patch", "sandbox", "dev", "--subresource=status", "--type=merge", "-p", patch)

    tenant.sandbox("dev")
    set_deadline("0000-01-01T00:00:00Z")
    tenant.kubectl("annotate", "namespace", tenant.namespace, "emberbox.dev/max-cpu=5")
    tenant.apply(manifest("Sandbox", "fork", source={"sandbox": "dev"}))
    tenant.apply(sandbox_set("workers", 2, source=BUSYBOX, resources=SMALL))
    wait(tenant)
    assert "phase" not in tenant.get("fork")["status"]
    set_deadline(None)
    tenant.wait("fork", "Running")

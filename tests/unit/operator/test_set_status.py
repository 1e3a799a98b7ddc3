"""A SandboxSet's status, and what a change of its template does to a child."""

import hashlib
import json

import pytest

from emberbox_api.names import SET_TEMPLATE_ANNOTATION
from emberbox_api.sandbox_set import SandboxSet
from emberbox_node.wire import Problem
from emberbox_operator.controllers.sandboxset import status
from emberbox_operator.controllers.sandboxset.child_template import ChildTemplate
from tests.unit.operator.objects import DELETED, NOW, body, conditions, summary

IMAGE = {"source": {"image": "busybox"}}
NO_SOURCE = Problem(reason="SourceNotFound", message="")


def set_body(**spec):
    return body("SandboxSet", {"replicas": 2, "template": {"spec": IMAGE | spec}})


def child(reason, metadata=None, **how):
    return body("Sandbox", IMAGE, conditions(reason, **how), metadata)


READY = child("Running", is_ready=True)


@pytest.mark.parametrize(
    ("second", "fields", "ready", "ready_and_failed"),
    [
        (READY, {}, "True Ready", (2, 0)),
        (READY, {"existing": 3}, "False ChildrenPending Reconciling", (2, 0)),
        (body("Sandbox", IMAGE), {}, "False ChildrenPending Reconciling", (1, 0)),
        (child("Running", {"generation": 2}, is_ready=True), {}, "False ChildrenPending Reconciling", (1, 0)),
        (child("VMLost", DELETED, is_stalled=True), {}, "False ChildrenPending Reconciling", (1, 0)),
        (child("Unschedulable"), {}, "False ChildrenPending Reconciling", (1, 0)),
        (child("Creating"), {"source_problem": NO_SOURCE}, "False SourceNotFound Reconciling", (1, 0)),
        (child("ImagePullFailed"), {"source_problem": NO_SOURCE}, "False ChildrenFailed Reconciling", (1, 1)),
        (child("VMLost", is_stalled=True), {}, "False ChildrenFailed Stalled", (1, 1)),
    ],
)
def test_a_set_of_two_whose_first_child_is_ready(second, fields, ready, ready_and_failed):
    problems = {"dev-1": problem} if (problem := status.why_not_ready(second)) else {}
    children = status.Children(**{"existing": 2, "updated": 2, "problems": problems} | fields)
    new = status.next_status(SandboxSet.model_validate(set_body()), children, NOW)
    assert (summary(new), (new.ready_replicas, new.failed_replicas)) == (ready, ready_and_failed)
    assert [each.name for each in new.failures or ()] == ["dev-1"] * new.failed_replicas


def variables(**values):
    return {"env": [{"name": name, "value": value} for name, value in values.items()]}


@pytest.mark.parametrize(
    ("given", "by_hand", "wanted", "spec"),
    [
        ({"user": "a"}, {"state": "Paused"}, {"user": "b"}, {"user": "b", "state": "Paused"}),
        ({"user": "a"}, {"user": "mine"}, {"user": "b"}, {"user": "b"}),
        (
            {"user": "a"},
            {"user": "mine"},
            {"user": "a", "state": "Paused"},
            {"user": "mine", "state": "Paused"},
        ),
        ({"user": "a"}, {}, {}, {}),
        (
            {"ttl": {"duration": "1h"}},
            {"ttl": {"duration": "1h", "idle": "3h"}},
            {"ttl": {"duration": "2h"}},
            {"ttl": {"duration": "2h", "idle": "3h"}},
        ),
        (variables(A="1"), variables(A="1", MINE="x"), variables(A="2"), variables(A="2", MINE="x")),
        pytest.param({}, {}, {"user": "b", "nodeSelector": {"a": "b"}}, {"user": "b"}, id="it has a node"),
        pytest.param({}, {"user": "mine"}, {"files": [{"path": "/a"}]}, None, id="files are fixed"),
    ],
)
def test_a_change_reaches_a_child_only_in_the_fields_that_changed(given, by_hand, wanted, spec):
    before, after = ChildTemplate(set_body(**given), None), ChildTemplate(set_body(**wanted), None)
    edited = body("Sandbox", before.spec | by_hand, {"nodeName": "a"}, before.metadata(0))
    assert (before.needs_patch(edited), after.needs_patch(edited)) == (False, True)
    assert after.changes(edited, 0).get("/spec") == (None if spec is None else IMAGE | spec)


def test_a_child_of_the_first_release_is_only_annotated_while_the_template_is_unchanged():
    unchanged = set_body(user="a")
    digest = hashlib.sha256(json.dumps(unchanged["spec"]["template"], sort_keys=True).encode()).hexdigest()[
        :16
    ]
    annotations = {SET_TEMPLATE_ANNOTATION: json.dumps({"digest": digest, "labels": [], "annotations": []})}
    old = body("Sandbox", IMAGE | {"user": "mine"}, metadata={"annotations": annotations})
    template = ChildTemplate(unchanged, None)
    assert (template.needs_patch(old), template.is_applied_to(old)) == (True, True)
    assert template.changes(old, 0) == {
        f"/metadata/{name}": each for name, each in template.metadata(0).items()
    }

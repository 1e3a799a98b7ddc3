"""A Sandbox's hold, status and Events, from its object and its agent's report."""

from datetime import timedelta

import pytest

from emberbox_api.names import OVERRULE_NODE_ANNOTATION, Maintenance
from emberbox_node.wire import Source
from emberbox_operator.controllers.common import rollback
from emberbox_operator.controllers.common.conditions import ready_events
from emberbox_operator.controllers.common.desired import has_reached_node, with_stamp
from emberbox_operator.controllers.common.observation import Observation
from emberbox_operator.controllers.sandbox import run_policy, status
from emberbox_operator.controllers.sandbox.desired import desired_state
from emberbox_operator.runtime.errors import RetryError, StallError, WaitError
from emberbox_operator.scheduling.limits import Limits
from tests.unit.operator.objects import DELETED, NOW, SMALL, observed, sandbox, summary

HOUR = timedelta(hours=1)
FAILED_HOOK = {"reason": "HookFailed", "message": "It exited with 1."}


def reconciled(subject, report=None, error=None, maintenance=None, now=NOW):
    policy = run_policy.decide(subject, report, Limits(), maintenance and Maintenance(maintenance), now)
    new = status.next_status(subject, Observation("a", report, error=error), policy, now)
    return subject.model_copy(update={"status": new})


@pytest.mark.parametrize(
    ("report", "error", "phase", "ready", "running"),
    [
        (None, None, "Creating", "False Creating Reconciling", "False"),
        (None, WaitError("Unschedulable"), "Pending", "False Unschedulable Reconciling", "False"),
        (None, WaitError("NodeUnreachable"), "Unknown", "Unknown NodeUnreachable Reconciling", "Unknown"),
        (None, StallError("RecordUnreadable"), "Unknown", "False RecordUnreadable Stalled", "Unknown"),
        (None, StallError("VMLost"), "Failed", "False VMLost Stalled", "False"),
        (observed(), None, "Running", "True Running", "True"),
        (observed(is_being_captured=True), None, "Running", "True Capturing", "True"),
        (observed(revision=0), None, "Running", "False Updating Reconciling", "True"),
        (observed(), WaitError("NodeOutdated"), "Running", "False NodeOutdated Reconciling", "True"),
        (observed("Paused"), None, "Paused", "True Paused", "False"),
        (observed("Pausing", settled=False), None, "Pausing", "False Pausing Reconciling", "False"),
        (
            observed(settled=False, problem=FAILED_HOOK),
            None,
            "Running",
            "False HookFailed Reconciling",
            "True",
        ),
        (
            observed(settled=False, problem=FAILED_HOOK, frozen=True),
            None,
            "Running",
            "False HookFailed Reconciling",
            "False",
        ),
        (
            observed(settled=False, problem={"reason": "StoreFull", "message": ""}),
            None,
            "Running",
            "False StoreFull Reconciling",
            "False",
        ),
        (
            observed("Failed", settled=False, problem=FAILED_HOOK | {"stalled": True}),
            None,
            "Failed",
            "False HookFailed Stalled",
            "False",
        ),
        (
            observed("Creating", needs=["env"]),
            RetryError("SecretNotFound"),
            "Pending",
            "False SecretNotFound Reconciling",
            "False",
        ),
        (
            observed("Resuming", needs=["env"]),
            RetryError("SecretNotFound"),
            "Resuming",
            "False SecretNotFound Reconciling",
            "False",
        ),
    ],
)
def test_phase_and_conditions(report, error, phase, ready, running):
    new = reconciled(sandbox(), report, error).status
    assert (new.phase, summary(new), new.condition("Running").status) == (phase, ready, running)


def test_a_deleted_sandbox_is_terminating_whatever_its_node_says():
    new = status.next_status(sandbox(metadata=DELETED), Observation("a", observed()), None, NOW)
    assert (new.phase, summary(new)) == ("Terminating", "False Terminating Reconciling")


def test_a_status_at_rest_does_not_change_and_a_condition_keeps_its_time():
    running = reconciled(sandbox(), observed())
    assert reconciled(running, observed(), now=NOW + HOUR) == running
    paused = reconciled(running, observed("Paused"), now=NOW + HOUR).status
    assert [each.last_transition_time for each in paused.conditions] == [NOW, NOW + HOUR]


@pytest.mark.parametrize(
    ("report", "completed"),
    [
        ({}, None),
        ({"has_command": True}, ("False", "NotEnded")),
        ({"has_command": True, "exit_code": 0}, ("True", "Succeeded")),
        ({"has_command": True, "exit_code": 3}, ("True", "Failed")),
    ],
)
def test_completed_outlasts_the_node_s_silence(report, completed):
    heard = reconciled(sandbox(), observed(**report))
    for each in (heard, reconciled(heard, error=WaitError("NodeUnreachable"))):
        condition = each.status.condition("Completed")
        assert (condition and (condition.status, condition.reason)) == completed


@pytest.mark.parametrize(
    ("spec", "report", "words"),
    [
        (
            {"resources": SMALL | {"cpu": 2}},
            {"deferred": ["env"]},
            "next cold boot: spec.resources, spec.env.",
        ),
        ({"source": {"sandbox": "a"}, "resources": {"disk": "32Mi"}}, {}, "stays at its source's 64Mi"),
        ({}, {"restarts": 2}, "as onMemoryLoss allows: 2."),
        ({"source": {"sandbox": "a"}}, {}, ""),
    ],
)
def test_what_a_ready_sandbox_still_says(spec, report, words):
    message = reconciled(sandbox(**spec), observed(**report)).status.condition("Ready").message
    assert words in message if words else not message


def expired(action, **spec):
    running = reconciled(sandbox(ttl={"duration": "1h", "action": action}), observed(), now=NOW - 2 * HOUR)
    return running.model_copy(update={"spec": sandbox(ttl=running.spec.ttl, **spec).spec})


@pytest.mark.parametrize(
    ("subject", "maintenance", "hold"),
    [
        (sandbox(), None, None),
        (sandbox(), "Pause", ("NodeMaintenance", "Paused")),
        (sandbox(state="Paused"), "Stop", ("NodeMaintenance", "Stopped")),
        (sandbox(state="Stopped"), "Stop", None),
        (expired("Pause"), None, ("Expired", "Paused")),
        (expired("Stop"), None, ("Expired", "Stopped")),
        (expired("Stop", state="Paused"), None, ("Expired", "Paused")),
        (expired("Delete"), None, None),
        (expired("Stop"), "Pause", ("Expired", "Paused")),
        (expired("Pause"), "Stop", ("NodeMaintenance", "Stopped")),
    ],
)
def test_the_hold_is_written_first_and_raises_the_revision(subject, maintenance, hold):
    held = reconciled(subject, observed(), maintenance=maintenance)
    desired = desired_state(held, Source(), None)
    assert (desired.hold and (desired.hold.reason, desired.hold.state)) == hold
    assert (desired.revision, summary(held.status)) == (
        (2, "False Updating Reconciling") if hold else (1, "True Running")
    )
    assert desired.state == ("Stopped" if hold and hold[1] == "Stopped" else subject.spec.state)


@pytest.mark.parametrize(
    ("subject", "maintenance", "report", "ready"),
    [
        (expired("Pause"), None, {"phase": "Paused", "held_back": True}, "True Expired"),
        (sandbox(), "Pause", {"phase": "Paused", "held_back": True}, "False NodeMaintenance Reconciling"),
        (sandbox(), "Stop", {"phase": "Stopped"}, "False NodeMaintenance Reconciling"),
        (sandbox(state="Paused"), "Pause", {"phase": "Paused"}, "True Paused"),
    ],
)
def test_a_hold_shows_only_if_it_makes_a_difference(subject, maintenance, report, ready):
    held = reconciled(subject, observed(), maintenance=maintenance)
    assert summary(reconciled(held, observed(revision=2, **report), maintenance=maintenance).status) == ready


@pytest.mark.parametrize(("phase", "lost_at"), [("Running", NOW), ("Paused", NOW), ("Stopped", None)])
def test_maintenance_stop_notes_when_it_cost_memory(phase, lost_at):
    held = reconciled(reconciled(sandbox(), observed(phase)), observed(phase), maintenance="Stop")
    assert held.status.stopped_for_maintenance_at == lost_at


@pytest.mark.parametrize(("action", "is_due"), [("Delete", True), ("Stop", False)])
def test_a_deletion_waits_until_the_status_shows_the_expiry(action, is_due):
    assert not run_policy.is_due_for_deletion(before := expired(action), Limits(), NOW)
    assert run_policy.is_due_for_deletion(after := reconciled(before, observed()), Limits(), NOW) == is_due
    assert [each.message for each in status.events(before, after)] == [
        f"Its time is up. The action is {action}."
    ]


@pytest.mark.parametrize(
    ("report", "events"),
    [
        ({}, []),
        ({"phase": "Paused"}, [("Normal", "Paused")]),
        ({"phase": "Pausing", "settled": False}, []),
        ({"settled": False, "problem": FAILED_HOOK}, [("Warning", "HookFailed")]),
        ({"settled": False, "problem": {"reason": "ProbePending", "message": ""}}, []),
        ({"restarts": 1}, [("Warning", "MemoryLost")]),
        ({"exit_code": 1}, [("Warning", "CommandFailed")]),
        ({"exit_code": 0}, []),
    ],
)
def test_events_of_a_running_sandbox(report, events):
    after = reconciled(before := reconciled(sandbox(), observed()), observed(**report))
    assert [each[:2] for each in (*status.events(before, after), *ready_events(before, after))] == events


@pytest.mark.parametrize(
    ("generation", "maintenance", "has_quota", "writes_first"),
    [(2, None, False, False), (2, None, True, True), (1, None, True, False), (1, "Pause", False, True)],
)
def test_a_dispatch_costs_a_write_only_for_a_hold_or_a_charge(
    generation, maintenance, has_quota, writes_first
):
    subject = sandbox(metadata={"generation": generation})
    policy = run_policy.decide(subject, None, Limits(), maintenance and Maintenance(maintenance), NOW)
    assert status.must_precede_dispatch(subject, Observation("a"), policy, has_quota) == writes_first


@pytest.mark.parametrize(
    ("changes", "is_deferred"),
    [({"image_digest": "sha256:0"}, True), ({"node_name": "b"}, False), ({"hold_changes": 1}, False)],
)
def test_details_of_a_creation_wait_for_its_last_write(changes, is_deferred):
    creating = reconciled(sandbox()).status
    assert status.can_be_deferred(creating, creating.model_copy(update=changes)) == is_deferred


def request(subject, features=("stamps",)):
    return with_stamp(desired_state(subject, Source(), None), subject, features)


def echo(subject):
    desired = request(subject)
    return observed(revision=desired.revision, stamp=desired.stamp)


@pytest.mark.parametrize(
    ("on_node", "in_etcd", "has_reached", "is_ahead"),
    [
        pytest.param({}, {}, True, False, id="the same"),
        pytest.param({}, {"metadata": {"generation": 2}}, False, False, id="an edit"),
        pytest.param({}, {"status": {"holdChanges": 1}}, False, False, id="a hold"),
        pytest.param({"metadata": {"generation": 2}}, {}, False, True, id="a lost edit"),
        pytest.param({"state": "Paused"}, {}, False, True, id="another edit with the same generation"),
        pytest.param({"status": {"extensions": 1}}, {}, False, True, id="a lost extension"),
        pytest.param(
            {"status": {"holdChanges": 1}},
            {"metadata": {"generation": 2}},
            False,
            True,
            id="an edit hides a lost hold",
        ),
    ],
)
def test_whether_the_node_is_behind_level_or_ahead(on_node, in_etcd, has_reached, is_ahead):
    subject, report = sandbox(**in_etcd), echo(sandbox(**on_node))
    assert has_reached_node(request(subject), report, keeps_stamps=True) == has_reached
    assert rollback.is_node_ahead(subject, report) == is_ahead


@pytest.mark.parametrize("is_right", [True, False])
def test_only_the_node_s_own_token_overrules_it(is_right):
    report = echo(sandbox(metadata={"generation": 5}))
    token = rollback.next_status(sandbox(), report).node_ahead
    annotations = {OVERRULE_NODE_ANNOTATION: token if is_right else "other"}
    new = rollback.next_status(sandbox({"nodeAhead": token}, {"annotations": annotations}), report)
    assert (new.node_ahead, new.revision_offset) == ((None, 5) if is_right else (token, None))


def test_an_agent_that_has_gained_a_feature_is_sent_the_state_again():
    subject = sandbox()
    assert not has_reached_node(request(subject, ["stamps", "new"]), echo(subject), keeps_stamps=True)

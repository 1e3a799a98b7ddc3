"""When a sandbox moves, and how its status, epoch and revision go through a move."""

from datetime import timedelta
from unittest import mock

import pytest

from emberbox_api.move import MoveCause
from emberbox_api.names import MOVE_ANNOTATION
from emberbox_node.wire import Problem
from emberbox_operator.controllers.common.objects import revision_of
from emberbox_operator.controllers.sandbox import move_plan
from emberbox_operator.controllers.sandbox.move_plan import Progress
from emberbox_operator.scheduling.turns import Turns
from tests.unit.operator.objects import NOW, observed, sandbox

PATIENCE = timedelta(seconds=80)
COMPLETE, CUT = Progress(is_complete=True), Progress(problem=Problem(reason="TransferFailed", message="cut"))
FULL = Progress(problem=Problem(reason="QuotaExceeded", message="full"))
UNTRUSTED = Progress(problem=Problem(reason="UntrustedProgram", message="", stalled=True))
DONE = {"cause": "Request", "step": "Done", "fromNode": "a", "startedAt": NOW, "request": "1"}


def stuck(reason, **fields):
    return observed("Paused", problem={"reason": reason, "message": ""}, **fields)


@pytest.mark.parametrize(
    ("asked", "last", "report", "is_draining", "cause"),
    [
        (None, None, observed(), False, None),
        ("1", None, observed(), True, "Request"),
        ("1", DONE, observed(), False, None),
        ("2", DONE, observed(), False, "Request"),
        ("1", DONE, observed(), True, "Drain"),
        (None, None, None, True, "Drain"),
        (None, None, stuck("Unschedulable"), False, "CannotStart"),
        (None, None, stuck("CheckpointIncompatible"), False, "CannotStart"),
        (None, None, stuck("CheckpointCorrupt"), False, None),
        (None, None, stuck("StartFailed"), False, None),
        (None, DONE, stuck("StartFailed"), False, "CannotStart"),
        (None, DONE | {"cause": "CannotStart"}, stuck("StartFailed"), False, None),
        (None, None, stuck("TransferFailed", has_content=False), False, "CannotStart"),
        (None, None, stuck("ImagePullFailed", has_content=False), False, None),
    ],
)
def test_why_a_sandbox_moves(asked, last, report, is_draining, cause):
    subject = sandbox({"move": last}, {"annotations": {MOVE_ANNOTATION: asked} if asked else {}})
    assert move_plan.cause_to_move(subject, report, is_draining) == cause


@pytest.mark.parametrize(
    ("story", "outcome"),
    [
        ([COMPLETE], ("HandingOver", "a", None)),
        ([COMPLETE, COMPLETE], ("Starting", "b", 1)),
        ([COMPLETE, COMPLETE, COMPLETE], ("Done", "b", 1)),
        ([CUT, 79, CUT], ("Copying", "a", None)),
        ([CUT, 80, CUT], ("Failed", "a", 2)),
        ([CUT, 79, Progress(), 79, CUT], ("Copying", "a", None)),
        ([FULL], ("Failed", "a", 2)),
        ([UNTRUSTED], ("Failed", "a", 2)),
        ([COMPLETE, CUT, 9, CUT], ("HandingOver", "a", None)),
        ([COMPLETE, CUT, 10, CUT], ("Returning", "a", 2)),
        ([COMPLETE, FULL, COMPLETE], ("Failed", "a", 2)),
    ],
)
def test_only_a_complete_handover_changes_the_node_and_revisions_never_fall(story, outcome):
    subject, now = sandbox({"nodeName": "a"}), NOW
    status = move_plan.begin(subject, MoveCause.DRAIN, "b", False, now)
    for event in story:
        if isinstance(event, int):
            now += timedelta(seconds=event)
            continue
        before = subject.model_copy(update={"status": status})
        status = move_plan.advance(status, event, True, PATIENCE, now)
        rise = revision_of(subject.model_copy(update={"status": status})) - revision_of(before)
        is_handover = "HandingOver" in {before.status.move.step} ^ {status.move.step}
        assert rise >= is_handover
    assert (status.move.step, status.node_name, status.epoch) == outcome


@pytest.mark.parametrize(("failures", "seconds"), [(1, 10), (3, 40), (1000, 600)])
def test_a_drain_tries_again_ever_later(failures, seconds):
    last = sandbox({"move": DONE | {"step": "Failed", "failures": failures, "endedAt": NOW}}).status.move
    assert move_plan.next_try_at(last) == NOW + timedelta(seconds=seconds)


def test_sandboxes_leave_a_node_a_few_at_a_time_and_in_order():
    turns = Turns(2, wake := mock.Mock())
    assert [turns.ask(key, "a") for key in "vwxyv"] == [True, True, False, False, True]
    assert turns.ask("z", "b")
    turns.release("v")
    turns.release("x")
    assert wake.mock_calls == [mock.call("x"), mock.call("y")]

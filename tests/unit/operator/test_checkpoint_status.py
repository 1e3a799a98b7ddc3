"""A Checkpoint's status, and the course of a template's build."""

import pytest

from emberbox_operator.controllers.checkpoint import build, status
from emberbox_operator.controllers.common.objects import builder_key, uid_on_node
from emberbox_operator.controllers.common.observation import Observation
from emberbox_operator.runtime.errors import StallError, WaitError
from tests.unit.operator.objects import (
    DELETED,
    DIGESTS,
    NOW,
    STORED,
    checkpoint,
    conditions,
    observed_checkpoint,
    outcome,
    sandbox,
    summary,
    template,
)

CAPTURED = {"digests": DIGESTS}
CORRUPT = {"reason": "CheckpointCorrupt", "message": "", "stalled": True}
LOST = conditions("VMLost", is_stalled=True)


@pytest.mark.parametrize(
    ("subject", "report", "error", "phase", "ready"),
    [
        (checkpoint(), None, WaitError("SourceNotFound"), "Pending", "False SourceNotFound Reconciling"),
        (checkpoint(), None, None, "Capturing", "False Capturing Reconciling"),
        (checkpoint(), observed_checkpoint("Capturing"), None, "Capturing", "False Capturing Reconciling"),
        (checkpoint(), observed_checkpoint(stored=STORED), None, "Ready", "True Ready"),
        (
            checkpoint(CAPTURED),
            None,
            WaitError("NodeUnreachable"),
            "Ready",
            "Unknown NodeUnreachable Reconciling",
        ),
        (checkpoint(CAPTURED), None, StallError("VMLost"), "Failed", "False VMLost Stalled"),
        (
            checkpoint(CAPTURED),
            observed_checkpoint(problem=CORRUPT),
            None,
            "Failed",
            "False CheckpointCorrupt Stalled",
        ),
        (
            checkpoint(CAPTURED, DELETED),
            observed_checkpoint(),
            None,
            "Ready",
            "False Terminating Reconciling",
        ),
    ],
)
def test_phase_and_conditions(subject, report, error, phase, ready):
    new = status.next_status(subject, Observation("a", report, error=error), NOW)
    assert (new.phase, summary(new), new.nodes, new.build_failed) == (phase, ready, ["a"], None)


def test_the_time_of_capture_is_the_first_at_which_it_was_seen():
    seen = Observation("a", observed_checkpoint(stored=STORED))
    first = status.next_status(checkpoint(), seen, NOW)
    assert (first.captured_at, first.bytes) == (NOW, STORED["bytes"])
    assert status.next_status(checkpoint(first.to_json()), seen, NOW.replace(year=2031)) == first


def test_a_failed_build_stays_failed():
    failed = status.next_status(template(), Observation(error=build.BuildFailedError("SetupFailed")), NOW)
    assert status.next_status(template(failed.to_json()), Observation(), NOW).build_failed


@pytest.mark.parametrize(
    ("builder", "result"),
    [
        ({}, "WaitError Building: Building it in base-build-00000001."),
        (
            conditions("Creating", message="Setup step 1"),
            "WaitError Building: Building it in base-build-00000001. Setup",
        ),
        (conditions("ProbePending"), "WaitError Building"),
        (conditions("SecretNotFound", message="No login"), "WaitError SecretNotFound: No login"),
        (
            conditions("SetupFailed", is_stalled=True, message="Exit 3"),
            "BuildFailedError SetupFailed: Exit 3",
        ),
        (
            conditions("Expired", is_ready=True) | {"deadline": {"state": "Paused", "expiredAt": NOW}},
            "BuildFailedError BuildTimedOut",
        ),
        (conditions("Paused", is_ready=True), "None"),
    ],
)
def test_the_builder_s_status_tells_how_the_build_is_going(builder, result):
    assert str(outcome(build.require_built, template(), sandbox(builder))).startswith(result)


@pytest.mark.parametrize(
    ("lost_before", "builder", "why"),
    [
        (None, None, "its builder was deleted"),
        (None, sandbox(), None),
        (None, sandbox(conditions("SetupFailed", is_stalled=True)), None),
        (2, sandbox(LOST), build.VM_WAS_LOST),
        (3, sandbox(LOST), None),
    ],
)
def test_when_a_build_starts_over(lost_before, builder, why):
    assert build.why_builder_is_lost(template({"lostBuilds": lost_before}), builder) == why


@pytest.mark.parametrize(
    ("report", "why"),
    [
        (observed_checkpoint(), None),
        (None, "its data is missing on a"),
        (observed_checkpoint(differences=["x", "y"]), "on a, x; y"),
    ],
)
def test_when_a_captured_template_is_built_again(report, why):
    assert build.why_capture_is_unusable("a", report) == why


@pytest.mark.parametrize(("why", "lost_builds"), [(build.VM_WAS_LOST, 2), ("a is gone", None)])
def test_a_rebuild_has_a_new_builder_and_uid_and_nothing_of_the_last(why, lost_builds):
    before = template(CAPTURED | {"nodes": ["a"], "lostBuilds": 1})
    new = status.status_for_rebuild(before, why, NOW)
    assert (summary(new), new.nodes, new.digests, new.lost_builds) == (
        "False Rebuilding Reconciling",
        None,
        None,
        lost_builds,
    )
    after = template(new.to_json())
    assert uid_on_node(after) != uid_on_node(before)
    assert builder_key(after) != builder_key(before)


def test_the_builder_pauses_times_out_and_shows_no_setup():
    spec = build.builder_spec(template(setup=["make"], timeout="5m", user="me").spec.source.template)
    assert (
        spec.items()
        >= {
            "source": {"image": "busybox"},
            "ttl": {"duration": "5m"},
            "state": "Paused",
            "user": "me",
        }.items()
    )
    assert not {"setup", "image", "timeout"} & spec.keys()

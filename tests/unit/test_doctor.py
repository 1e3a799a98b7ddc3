from datetime import UTC, datetime, timedelta

import pytest

from emberbox_local.doctor import why_stuck

NOW = datetime(2030, 1, 1, tzinfo=UTC)


def body(minutes, *conditions):
    since = (NOW - timedelta(minutes=minutes)).isoformat()
    common = {"observedGeneration": 1, "lastTransitionTime": since}
    names = ("type", "status", "reason", "message")
    listed = [dict(zip(names, each, strict=True)) | common for each in conditions]
    return {"metadata": {"creationTimestamp": since}, "status": {"conditions": listed}}


RUNNING = ("Ready", "True", "Running", "")
WAITING = ("Ready", "False", "Resuming", "It is waiting for hooks.afterRestore.")


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (body(60, RUNNING), None),
        (body(4, WAITING), None),
        (body(6, WAITING), "for 6 min, Resuming: It is waiting for hooks.afterRestore."),
        (body(0, ("Ready", "False", "VMLost", "Gone."), ("Stalled", "True", "VMLost", "")), "VMLost: Gone."),
        (body(0, ("Ready", "False", "StoreFull", "")), "StoreFull"),
        (body(0, RUNNING, ("Moving", "False", "Unschedulable", "No room.")), "cannot move: No room."),
        (body(0, RUNNING, ("Moving", "False", "Queued", "")), None),
        (body(4), None),
        (body(6), "the operator has not seen it"),
    ],
)
def test_what_is_reported(found, expected):
    assert why_stuck(found, NOW) == expected

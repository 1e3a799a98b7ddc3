"""What a loss may take a sandbox back to once it has been rewound, and which points stay for that."""

from datetime import timedelta

import pytest

from emberbox_api.names import POINT_LABEL
from emberbox_operator.controllers.sandbox import branch, history, rewind_plan
from tests.unit.operator.objects import NOW, checkpoint, sandbox, uid

OWNER = {"kind": "Sandbox", "name": "dev", "uid": uid(1), "controller": True}


def point(name, cause="Interval", is_durable=False):
    """The name is a digit, and says when it was taken."""
    moment = NOW + timedelta(hours=int(name))
    metadata = {"name": name, "uid": uid(int(name) + 10), "labels": {POINT_LABEL: cause}}
    status = {"capturedAt": moment, "durableAt": moment if is_durable else None}
    return checkpoint(status, metadata | {"ownerReferences": [OWNER]}, {"sandbox": "dev"})


def rewound(subject, known, name, after_loss=False):
    rewind = {"request": "1", "step": "Rewinding", "target": name, "afterLoss": after_loss}
    status = subject.status.to_json() | {"rewind": rewind | {"targetUid": uid(int(name) + 10)}}
    done = branch.after_rewind(sandbox(status), known, NOW)
    return sandbox({"branch": done.to_json()}, history={"every": "1h", "keep": 1})


def names(points):
    return "".join(each.metadata.name for each in points)


@pytest.mark.parametrize(
    ("events", "fallbacks"),
    [
        ("1 2 3", "123"),
        ("1 2 3 to2", "12"),
        ("1 2 3 to2 4", "124"),
        ("1 2 to1 3 4 to3", "13"),
        ("1 2 to1 3 to2", "2"),
        ("1 2 to1 3 4 lost3", "13"),
        ("1 undo2 to2", "2"),
        ("1 undo2 to2 3 lost3", "23"),
        ("1 undo2 to2 lost2 3", "23"),
        ("1 2 3 lost1", "1"),
        ("1 undo2 to2 lost1", "1"),
    ],
)
def test_a_loss_goes_back_only_to_what_the_present_state_comes_from(events, fallbacks):
    subject, known = sandbox(), []
    for verb, name in ((each[:-1], each[-1]) for each in events.split()):
        if verb in ("to", "lost"):
            subject = rewound(subject, known, name, after_loss=verb == "lost")
        else:
            known.append(point(name, "Rewind" if verb else "Interval"))
    assert names(branch.fallbacks(subject, known)) == fallbacks


@pytest.mark.parametrize(
    ("later", "surplus"), [([], "2"), ([point("4")], "23"), ([point("4", is_durable=True)], "123")]
)
def test_a_target_stays_until_the_bucket_has_a_later_point(later, surplus):
    known = [point(name, is_durable=True) for name in "123"]
    assert names(history.surplus(rewound(sandbox(), known, "1"), known + later, True)) == surplus


def test_a_request_that_a_lost_node_has_cut_short_counts_again():
    rewind = {"request": "b", "step": "Rewinding", "target": "1", "counted": ["a", "b"]}
    assert rewind_plan.after_lost_node(sandbox({"rewind": rewind}).status, point("2")).rewind.counted == ["a"]

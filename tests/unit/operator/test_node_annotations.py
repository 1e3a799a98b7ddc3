from unittest import mock

import pytest

from emberbox_api.names import (
    CANNOT_DRAIN_ANNOTATION,
    IN_USE_ANNOTATION,
    MAINTENANCE_REACHED_ANNOTATION,
    Maintenance,
)
from emberbox_node.wire import Report
from emberbox_operator.controllers.node.reconciler import wanted_annotations
from emberbox_operator.scheduling.inventory import Inventory
from tests.unit.operator.objects import observed, observed_checkpoint, size, uid

KARPENTER = "karpenter.sh/do-not-disrupt"
STUCK = {
    IN_USE_ANNOTATION,
    CANNOT_DRAIN_ANNOTATION,
    KARPENTER,
    "cluster-autoscaler.kubernetes.io/scale-down-disabled",
}


def inventory(**report):
    result = Inventory(mock.Mock())
    result.apply(Report(capacity=size(), **report), is_complete=True, now=0)
    return result


@pytest.mark.parametrize(
    ("report", "why_stuck", "present", "wanted"),
    [
        ({}, None, {}, set()),
        ({"sandboxes": [observed("Stopped")]}, None, {}, {IN_USE_ANNOTATION}),
        ({"checkpoints": [observed_checkpoint()]}, None, {}, {IN_USE_ANNOTATION}),
        ({"unreadable": {uid(1): {"reason": "RecordUnreadable", "message": ""}}}, "why", {}, STUCK),
        ({"sandboxes": [observed()]}, "why", {KARPENTER: "false"}, STUCK - {KARPENTER}),
    ],
)
def test_autoscalers_must_leave_only_a_node_that_cannot_be_emptied(report, why_stuck, present, wanted):
    assert wanted_annotations(present, inventory(**report), None, why_stuck).keys() == wanted


@pytest.mark.parametrize(
    ("sandbox", "reached"),
    [
        (observed(), []),
        (observed("Resuming"), []),
        (observed("Creating", has_content=False), []),
        (observed("Paused"), ["Pause"]),
        (observed("Paused", orphaned=True), ["Pause", "Stop"]),
        (observed("Stopped"), ["Pause", "Stop"]),
        (observed("Failed"), ["Pause", "Stop"]),
    ],
)
def test_when_maintenance_is_reached(sandbox, reached):
    wanted = (wanted_annotations({}, inventory(sandboxes=[sandbox]), mode, None) for mode in Maintenance)
    assert [mode for each in wanted if (mode := each.get(MAINTENANCE_REACHED_ANNOTATION))] == reached

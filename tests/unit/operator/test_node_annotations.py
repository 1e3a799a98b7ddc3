from unittest import mock

import pytest

from emberbox_api.names import IN_USE_ANNOTATION, MAINTENANCE_REACHED_ANNOTATION, Maintenance
from emberbox_node.wire import Report
from emberbox_operator.controllers.node.reconciler import wanted_annotations
from emberbox_operator.scheduling.inventory import Inventory
from tests.unit.operator.objects import observed, observed_checkpoint, size, uid

KARPENTER = "karpenter.sh/do-not-disrupt"
IN_USE = {IN_USE_ANNOTATION, KARPENTER, "cluster-autoscaler.kubernetes.io/scale-down-disabled"}


def inventory(**report):
    result = Inventory(mock.Mock())
    result.apply(Report(capacity=size(), **report), is_complete=True, now=0)
    return result


@pytest.mark.parametrize(
    ("report", "present", "wanted"),
    [
        ({}, {}, set()),
        ({"sandboxes": [observed("Stopped")]}, {}, IN_USE),
        ({"checkpoints": [observed_checkpoint()]}, {}, IN_USE),
        ({"unreadable": {uid(1): {"reason": "RecordUnreadable", "message": ""}}}, {}, IN_USE),
        ({"sandboxes": [observed()]}, {KARPENTER: "false"}, IN_USE - {KARPENTER}),
    ],
)
def test_autoscalers_must_leave_a_node_that_has_anything(report, present, wanted):
    assert wanted_annotations(present, inventory(**report), None) == dict.fromkeys(wanted, "true")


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
    wanted = (wanted_annotations({}, inventory(sandboxes=[sandbox]), mode) for mode in Maintenance)
    assert [mode for each in wanted if (mode := each.get(MAINTENANCE_REACHED_ANNOTATION))] == reached

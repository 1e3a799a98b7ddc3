"""Which node a sandbox gets, and how the room on a node is counted."""

from dataclasses import replace
from unittest import mock

import pytest

from emberbox_api.names import MAINTENANCE_ANNOTATION, NODE_LABEL
from emberbox_api.network import CLOSED, OPEN, Egress, Network
from emberbox_api.sandbox import SandboxSpec
from emberbox_node.wire import ClusterAddresses, Feature, Report
from emberbox_operator.scheduling import features, placement
from emberbox_operator.scheduling.inventory import Inventory
from emberbox_operator.scheduling.placement import NodeInfo, Request
from emberbox_operator.scheduling.sizes import largest_size
from tests.unit.operator.objects import SMALL, observed, observed_checkpoint, outcome, sandbox, size, uid

CAPACITY = size(16, 16384, 16384)
RED = {"key": "team", "value": "red", "effect": "NoSchedule"}
IN_MAINTENANCE = {"annotations": {MAINTENANCE_ANNOTATION: "Pause"}}


def report(*sandboxes, **fields):
    return Report(sandboxes=list(sandboxes), capacity=CAPACITY, **fields)


def node(name="a", used=(0, 0, 0), objects=0, has_image=False, up=True, metadata=None, classes=(), **spec):
    metadata = {"name": name, "labels": {NODE_LABEL: "true", "name": name}} | (metadata or {})
    inventory, source = Inventory(mock.Mock()), {"image": "busybox" if has_image else "other"}
    about = {"classes": classes, "features": [Feature.TRAVEL] * bool(classes)}
    others = [observed_checkpoint(uid=uid(2 + number)) for number in range(objects)]
    inventory.apply(
        report(observed(load=size(*used), source=source), checkpoints=others, **about), True, now=0
    )
    return NodeInfo.of({"metadata": metadata, "spec": spec}), inventory if up else None


def choose(nodes, request):
    reachable = {info.name: inventory for info, inventory in nodes if inventory}
    return placement.choose([info for info, _ in nodes], reachable, request, now=0)


def request(needs=(), **spec):
    new = sandbox(**spec)
    return Request(new.spec, largest_size(new, None), list(needs))


@pytest.mark.parametrize(
    ("a", "b", "chosen"),
    [
        pytest.param({}, {}, "a", id="a tie goes by name"),
        pytest.param({"objects": 1}, {}, "b", id="fewer objects"),
        pytest.param({"used": (2, 0, 0)}, {"used": (1, 0, 0), "objects": 9}, "b", id="emptier"),
        pytest.param(
            {"used": (0, 0, 9000)}, {"used": (4, 4096, 4096)}, "b", id="the scarcest resource counts"
        ),
        pytest.param(
            {"used": (0, 2048, 0)}, {"used": (0, 2560, 0), "has_image": True}, "b", id="has the image"
        ),
        pytest.param(
            {"used": (0, 2048, 0)}, {"used": (0, 3072, 0), "has_image": True}, "a", id="too full for that"
        ),
        pytest.param(
            {"taints": [RED | {"effect": "PreferNoSchedule"}]}, {"used": (15, 0, 0)}, "b", id="soft taint"
        ),
        pytest.param(
            {"taints": [RED | {"effect": "PreferNoSchedule"}]}, {"up": False}, "a", id="last resort"
        ),
    ],
)
def test_the_best_node(a, b, chosen):
    assert choose([node("b", **b), node("a", **a)], request()) == chosen


@pytest.mark.parametrize(
    ("only", "spec", "cause"),
    [
        ({"unschedulable": True}, {}, "cordoned"),
        ({"metadata": IN_MAINTENANCE}, {}, "in maintenance"),
        ({"metadata": {"annotations": {MAINTENANCE_ANNOTATION: "soon"}}}, {}, None),
        ({}, {"nodeSelector": {"name": "b"}}, "not matched by nodeSelector"),
        ({}, {"nodeSelector": {"name": "a"}}, None),
        ({"up": False}, {}, "unreachable"),
        ({}, {"needs": [Feature.CLUSTER_DENY]}, "running a node agent that is too old"),
        ({"used": (15, 16256, 16320)}, {}, None),
        ({"used": (16, 0, 0)}, {}, "short of CPU"),
        ({"used": (0, 16257, 0)}, {}, "short of memory"),
        ({"used": (0, 0, 16321)}, {}, "short of disk"),
        ({"used": (16, 16384, 0)}, {"state": "Stopped"}, None),
        ({"used": (16, 0, 0)}, {"state": "Paused"}, "short of CPU"),
        ({"used": (0, 0, 16321)}, {"state": "Stopped"}, "short of disk"),
        ({}, {"state": "Stopped", "resources": SMALL | {"cpu": 17}}, "short of CPU"),
        ({"taints": [RED]}, {}, "tainted with team"),
        ({"taints": [RED | {"effect": "NoExecute"}]}, {}, "tainted with team"),
        ({"taints": [RED]}, {"tolerations": [{"key": "team", "value": "blue"}]}, "tainted with team"),
        ({"taints": [RED]}, {"tolerations": [RED | {"effect": "NoExecute"}]}, "tainted with team"),
        ({"taints": [RED]}, {"tolerations": [{"key": "other", "operator": "Exists"}]}, "tainted with team"),
        ({"taints": [RED]}, {"tolerations": [{"key": "team", "value": "red"}]}, None),
        ({"taints": [RED]}, {"tolerations": [{"key": "team", "operator": "Exists"}]}, None),
        ({"taints": [RED]}, {"tolerations": [{"operator": "Exists"}]}, None),
    ],
)
def test_what_rules_a_node_out(only, spec, cause):
    result = outcome(choose, [node(**only)], request(**spec))
    assert f"Nodes: 1 {cause}" in result if cause else result == "a"


X, Y = {"classes": ["x"]}, {"classes": ["y"]}


@pytest.mark.parametrize(
    ("home", "other", "chosen"),
    [
        pytest.param(X | {"used": (3, 0, 0)}, X, "home", id="it has the data"),
        pytest.param(X | {"used": (5, 0, 0)}, X, "other", id="too full for that"),
        pytest.param(X | {"unschedulable": True}, X, "other", id="cordoned"),
        pytest.param(
            X | {"taints": [RED | {"key": "karpenter.sh/disrupted"}]}, X, "other", id="being removed"
        ),
        pytest.param(X | {"taints": [RED]}, X | {"taints": [RED]}, "home", id="its taints do not count"),
        pytest.param(X | {"used": (15, 0, 0)}, Y, "home", id="another class"),
        pytest.param(X | {"used": (15, 0, 0)}, {"classes": ["y", "x"]}, "other", id="an allowed pair"),
        pytest.param(X | {"used": (15, 0, 0)}, {}, "home", id="an old agent"),
        pytest.param(Y, X | {"used": (15, 0, 0)}, "other", id="its kernel has changed"),
        pytest.param(Y, Y, "home", id="no node has the class any more"),
    ],
)
def test_the_best_node_for_a_copy(home, other, chosen):
    copy = replace(request(), node_class="x", home="home", with_data=["home"], is_travelling=True)
    assert choose([node("home", **home), node("other", **other)], copy) == chosen


@pytest.mark.parametrize(
    ("other", "is_hopeful"),
    [
        (X, True),
        (X | {"used": (16, 0, 0)}, True),
        (Y | {"up": False}, True),
        (Y, False),
        (X | {"unschedulable": True}, False),
    ],
)
def test_memory_is_not_given_up_while_a_node_might_take_it(other, is_hopeful):
    info, inventory = node(**other)
    moving = replace(request(), node_class="x", is_travelling=True)
    assert placement.may_have_class([info], {"a": inventory} if inventory else {}, moving) == is_hopeful


def test_the_message_counts_the_causes_among_labelled_nodes():
    unlabelled = node("d", metadata={"labels": {}})
    nodes = [node("a", up=False), node("b", used=(16, 0, 0)), node("c", used=(16, 0, 0)), unlabelled]
    assert outcome(choose, nodes, request()) == (
        "WaitError Unschedulable: It needs a node with 1 CPU, 128Mi of memory and 64Mi of disk free, and"
        " starts when there is one. Nodes: 2 short of CPU, 1 unreachable."
    )
    assert f"label it {NODE_LABEL}=true" in outcome(choose, [unlabelled], request())


@pytest.mark.parametrize(
    ("source_node", "spec", "cause"),
    [
        ({"taints": [RED], "used": (16, 0, 0)}, {}, None),
        ({"up": False}, {}, None),
        ({"unschedulable": True}, {}, "cordoned"),
        ({"metadata": IN_MAINTENANCE}, {}, "in maintenance"),
        ({"metadata": {"labels": {}}}, {}, "not labelled"),
        ({}, {"nodeSelector": {"name": "b"}}, "not matched"),
        ({}, {"needs": [Feature.CLUSTER_DENY]}, "running a node agent that is too old"),
        ({"up": False}, {"needs": [Feature.CLUSTER_DENY]}, "unreachable"),
    ],
)
def test_what_keeps_a_copy_off_its_source_s_node(source_node, spec, cause):
    result = outcome(placement.check_source_node, *node(**source_node), request(**spec))
    assert f"while that node is {cause}" in result if cause else result is None


@pytest.mark.parametrize(
    ("egress", "public", "needs"),
    [
        (None, ["203.0.113.7"], True),
        (OPEN, ["203.0.113.7"], True),
        (Egress(allow_internet_access=False, allow_out=["192.0.2.1"]), ["203.0.113.7"], True),
        (CLOSED, ["203.0.113.7"], False),
        (OPEN, [], False),
    ],
)
def test_only_a_way_out_to_a_public_cluster_needs_a_newer_agent(egress, public, needs):
    guest = SandboxSpec(source={"image": "busybox"}, network=Network(egress=egress))
    assert features.needed(guest, ClusterAddresses(ranges=public)) == [Feature.CLUSTER_DENY] * needs


def test_a_stopped_sandbox_reserves_only_its_disk():
    assert (request().load, request(state="Stopped").load) == (size(), size(0, 0, 64))


def test_a_reservation_counts_until_the_agent_reports_the_real_load():
    inventory = Inventory(on_room := mock.Mock())
    inventory.apply(report(), is_complete=True, now=0)
    on_room.reset_mock()
    inventory.reserve(uid(1), size(4))
    inventory.reserve(uid(2), size(2))
    inventory.apply(report(observed(load=size(4))), is_complete=False, now=0)
    inventory.unreserve(uid(1))
    assert (inventory.used.cpu, inventory.count, on_room.called) == (6, 2, False)
    inventory.unreserve(uid(2))
    assert (inventory.used.cpu, inventory.count, on_room.called) == (4, 1, True)


@pytest.mark.parametrize(
    ("later", "is_complete", "left"),
    [({}, False, 2), ({}, True, 0), ({"removed": [uid(1)]}, False, 1), ({"removed": [uid(2)]}, False, 1)],
)
def test_what_a_complete_report_leaves_out_is_gone_but_its_image_stays_a_while(later, is_complete, left):
    inventory = Inventory(mock.Mock())
    first = report(
        observed(load=size(), source={"image": "busybox"}), checkpoints=[observed_checkpoint(uid=uid(2))]
    )
    inventory.apply(first, is_complete=True, now=0)
    changed = inventory.apply(report(**later), is_complete, now=0)
    assert (inventory.count, len(changed)) == (left, 2 - left)
    assert inventory.used.cpu == len(inventory.sandboxes)
    assert (inventory.has_image("busybox", now=60), inventory.has_image("other", now=60)) == (True, False)
    assert inventory.has_image("busybox", now=7200) == bool(inventory.sandboxes)


def test_a_large_cluster_is_sampled_and_no_node_that_matters_is_missed():
    many = [node(f"n{number:03}") for number in range(500)]
    with mock.patch.object(placement, "why_unfit", wraps=placement.why_unfit) as looks:
        assert choose([*many, node("last", has_image=True)], request()) == "last"
    assert looks.call_count == 32
    closed = [(replace(info, cordoned=True), inventory) for info, inventory in many]
    assert choose([*closed, node("last")], request()) == "last"

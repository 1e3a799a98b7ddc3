"""When a source can be copied, and what the copy takes from it."""

import pytest

from emberbox_api.checkpoint import Contents
from emberbox_api.names import SOURCE_UID_ANNOTATION
from emberbox_api.network import ENTRY_LIMIT
from emberbox_operator.controllers.common import inheritance, source
from emberbox_operator.controllers.common.desired import source_of
from emberbox_operator.controllers.common.objects import uid_on_node
from emberbox_operator.controllers.common.observation import Observation
from emberbox_operator.controllers.sandbox import run_policy, status
from emberbox_operator.controllers.sandbox.desired import desired_state
from emberbox_operator.scheduling.limits import Limits
from emberbox_operator.scheduling.sizes import largest_size
from tests.unit.operator.objects import (
    DELETED,
    NOW,
    checkpoint,
    conditions,
    observed,
    outcome,
    sandbox,
    size,
    summary,
    template,
    uid,
)

FORK = {"sandbox": "dev"}
OPEN, CLOSED = {"allowInternetAccess": True}, {"allowInternetAccess": False}
LARGE = {"cpu": 4, "memory": "1Gi", "disk": "2Gi"}


def running(egress=OPEN, **spec):
    network = {"egress": egress, "ingress": {}}
    known = {"phase": "Running", "nodeName": "a", "resources": LARGE, "network": network}
    return sandbox(known, **{"network": {"egress": egress}} | spec)


def with_status(subject, seen):
    policy = run_policy.decide(subject, seen.observed, Limits(), None, NOW)
    return subject.model_copy(update={"status": status.next_status(subject, seen, policy, NOW)})


def fork_of(parent, **spec):
    return with_status(sandbox(source=FORK, **spec), Observation("a", parent=parent))


@pytest.mark.parametrize(
    ("parent", "error"),
    [
        (running(), None),
        (sandbox({"phase": "Pausing"}), None),
        (sandbox({"phase": "Paused"}), None),
        (checkpoint({"phase": "Ready"}), None),
        (None, "WaitError SourceNotFound: There is no Sandbox dev"),
        (sandbox({"phase": "Running"}, DELETED), "WaitError SourceNotFound: There is no"),
        (sandbox({"phase": "Running"}, {"uid": uid(2)}), "WaitError SourceNotFound: Sandbox dev was deleted"),
        (sandbox(), "WaitError SourceNotReady: Sandbox dev is new"),
        (sandbox({"phase": "Stopped"}), "WaitError SourceNotReady: Sandbox dev is Stopped"),
        (checkpoint({"phase": "Capturing"}), "WaitError SourceNotReady"),
        (sandbox({"phase": "Failed"} | conditions("VMLost", is_stalled=True)), "StallError SourceNotReady"),
        (
            running(network={"egress": CLOSED}),
            "WaitError SourceNotReady: Sandbox dev is changing its network",
        ),
        (running(CLOSED, network=None), "WaitError SourceNotReady: Sandbox dev is changing its network"),
    ],
)
def test_when_a_source_can_be_copied(parent, error):
    copy = sandbox(metadata={"annotations": {SOURCE_UID_ANNOTATION: uid(1)}}, source=FORK)
    result = outcome(source.require_ready, copy, source.key_of(copy), parent)
    assert result.startswith(error) if error else result is parent


@pytest.mark.parametrize(
    ("phase", "state", "copied"),
    [
        ("Running", "Running", ["fork", "Full", "Disk"]),
        ("Paused", "Paused", ["fork", "Full"]),
        ("Stopped", "Stopped", ["fork", "Disk"]),
        ("Stopped", "Running", []),
    ],
)
def test_what_each_kind_of_copy_needs_of_a_sandbox(phase, state, copied):
    parent, full = sandbox({"phase": phase}, state=state), checkpoint(source=FORK)
    disk = full.model_copy(update={"spec": full.spec.model_copy(update={"contents": Contents.DISK})})
    copies = {"fork": sandbox(source=FORK), "Full": full, "Disk": disk}
    results = {
        name: outcome(source.require_ready, each, source.key_of(each), parent)
        for name, each in copies.items()
    }
    assert [name for name, result in results.items() if result is parent] == copied


@pytest.mark.parametrize(
    ("parent", "memory_from", "field"),
    [
        (running(), "dev", "sandbox"),
        (checkpoint(), "origin", "checkpoint"),
        (template({"rebuilds": 1}), None, "checkpoint"),
    ],
)
def test_the_lineage_names_the_object_and_the_agent_gets_the_uid_that_it_knows(parent, memory_from, field):
    copy = fork_of(parent)
    assert (copy.status.lineage.parent.uid, copy.status.lineage.sandbox) == (uid(1), memory_from)
    assert desired_state(copy, source_of(parent), None).source.to_json() == {field: uid_on_node(parent)}


@pytest.mark.parametrize(
    ("own", "counts_as"),
    [
        (None, size(4, 1024, 2048)),
        ({"cpu": 8}, size(8, 1024, 2048)),
        ({"cpu": 1, "memory": "128Mi", "disk": "64Mi"}, size(4, 1024, 2048)),
        ({"disk": "4Gi"}, size(4, 1024, 4096)),
    ],
)
def test_a_copy_starts_at_its_source_s_size_and_counts_as_the_larger(own, counts_as):
    copy = fork_of(running(), resources=own)
    assert (copy.status.resources.to_json(), largest_size(copy, copy.status.resources)) == (LARGE, counts_as)


DENY_ONE, DENY_TWO = {"denyOut": ["192.0.2.1"]}, {"denyOut": ["192.0.2.2"]}
LISTED = CLOSED | {"allowOut": ["192.0.2.1", "192.0.2.2"]}


@pytest.mark.parametrize(
    ("inherited", "own", "rules"),
    [
        (CLOSED, None, CLOSED),
        (CLOSED, OPEN, OPEN),
        (CLOSED, DENY_ONE, CLOSED | DENY_ONE),
        (OPEN, {"allowOut": ["192.0.2.1"]}, CLOSED | {"allowOut": ["192.0.2.1"]}),
        (OPEN | DENY_ONE, DENY_TWO, OPEN | {"denyOut": ["192.0.2.1", "192.0.2.2"]}),
        (LISTED, DENY_ONE, CLOSED | DENY_ONE | {"allowOut": ["192.0.2.2"]}),
    ],
)
def test_a_copy_s_rules_are_laid_over_its_source_s_even_once_that_is_gone(inherited, own, rules):
    parent, spec = running(inherited), {"network": {"egress": own}}
    new = sandbox(source=FORK, **spec)
    assert inheritance.egress_as_copy_of(new, parent).to_json() == rules
    assert status.must_precede_dispatch(new, Observation("a", parent=parent), None, has_quota=False)
    sent = desired_state(fork_of(parent, **spec), source_of(None), None).guest.network.egress
    assert sent.to_json() == rules if own else sent is None


def test_too_many_rules_close_the_network_and_stall():
    full = OPEN | {"denyOut": [f"192.0.2.{number}" for number in range(ENTRY_LIMIT)]}
    copy = fork_of(running(full), network={"egress": {"denyOut": ["198.51.100.1"]}})
    assert desired_state(copy, source_of(None), None).guest.network.egress.to_json() == CLOSED
    assert summary(with_status(copy, Observation("a", observed())).status) == "False NetworkInvalid Stalled"


@pytest.mark.parametrize(
    ("copy", "revision", "inherited"),
    [
        pytest.param(
            sandbox(source=FORK, network={"egress": DENY_ONE}), 1, CLOSED, id="etcd lost the lineage"
        ),
        pytest.param(fork_of(running()), 1, CLOSED, id="it has no rules of its own"),
        pytest.param(fork_of(running()), 0, OPEN, id="the report is old"),
        pytest.param(fork_of(running(), network={"egress": CLOSED}), 1, OPEN, id="the rules are its own"),
    ],
)
def test_the_rules_in_force_repair_a_lineage(copy, revision, inherited):
    report = observed(revision=revision, network={"egress": CLOSED}, source={"sandbox": uid(1)})
    assert with_status(copy, Observation("a", report)).status.lineage.egress.to_json() == inherited

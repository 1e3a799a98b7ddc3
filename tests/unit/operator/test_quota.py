"""What a sandbox is charged against its namespace's limits, and when it is held for lack of room."""

from dataclasses import replace
from unittest import mock

import pytest

from emberbox_api.names import MAX_CPU_ANNOTATION, MAX_MEMORY_ANNOTATION
from emberbox_api.sandbox import Hold
from emberbox_operator.controllers.common.observation import Observation
from emberbox_operator.controllers.sandbox import admission, run_policy
from emberbox_operator.scheduling.limits import Limits
from emberbox_operator.scheduling.quota import Ledger, Quota
from tests.unit.operator.objects import NOW, SMALL, STORED, observed, sandbox, size, uid

LIMITS = Limits(max_cpu=4, max_memory=1024, max_disk=256)
PLACED = {"nodeName": "a", "resources": SMALL}
OVER_QUOTA = {"reason": "QuotaExceeded"}


@pytest.mark.parametrize(
    ("amount", "limit", "fits"),
    [(7, 10, True), (8, 10, False), (99, None, True), (2, 0, True), (3, 5, False)],
)
def test_a_ledger_counts_only_the_increase_and_takes_nothing_away(amount, limit, fits):
    ledger = Ledger(mock.Mock())
    ledger.set("own", 2)
    ledger.set("other", 3)
    assert ledger.fits("own", amount, limit) == fits


def test_waiters_are_woken_only_when_something_is_freed():
    ledger, woken = Ledger(on_freed := mock.Mock()), []
    for amount in (0, 2, 2, 3, 1, 0):
        ledger.set("own", amount)
        woken.append(on_freed.call_count)
    assert woken == [0, 0, 0, 0, 1, 2]


@pytest.mark.parametrize(
    ("wanted", "words"),
    [
        (size(3, 896, 192), None),
        (size(cpu=4), "4 of the 4 CPUs"),
        (size(memory=897), "897Mi of the 1Gi of memory"),
        (size(disk=193), "193Mi of the 256Mi of disk"),
        (size(disk=257), "max-disk is 256Mi in all"),
    ],
)
def test_the_message_names_what_is_short(wanted, words):
    quota = Quota(mock.Mock())
    quota.recover(sandbox(PLACED))
    why = quota.why_no_vm("new", wanted, LIMITS) or quota.why_no_disk("new", wanted, LIMITS)
    assert words in why if words else why is None


def charges(quota):
    return quota.cpu.charge_of(uid(1)), quota.disk.charge_of(uid(1))


@pytest.mark.parametrize(
    ("status", "spec", "cpu_and_disk"),
    [
        pytest.param({"phase": "Pending"}, {}, (0, 0), id="not placed"),
        pytest.param(PLACED | {"phase": "Running"}, {}, (1, 64), id="running"),
        pytest.param(PLACED | {"phase": "Pausing"}, {"state": "Paused"}, (1, 64), id="pausing"),
        pytest.param(
            PLACED | {"phase": "Paused", "checkpoint": STORED}, {"state": "Paused"}, (0, 64), id="paused"
        ),
        pytest.param(PLACED | {"phase": "Stopped"}, {"state": "Paused"}, (1, 64), id="must boot to pause"),
        pytest.param(PLACED | {"phase": "Stopped"}, {"state": "Stopped"}, (0, 64), id="stopped"),
        pytest.param(PLACED | {"phase": "Paused"}, {}, (1, 64), id="a resume was admitted"),
        pytest.param(
            PLACED | {"phase": "Paused", "observedGeneration": 0}, {}, (0, 64), id="a resume is unseen"
        ),
        pytest.param(PLACED | {"phase": "Creating", "hold": OVER_QUOTA}, {}, (0, 64), id="a held copy"),
        pytest.param(PLACED | {"phase": "Running", "hold": OVER_QUOTA}, {}, (1, 64), id="held with a VM"),
        pytest.param(PLACED, {"resources": {"cpu": 2, "disk": "1Gi"}}, (2, 1024), id="growth was granted"),
        pytest.param(
            PLACED | {"diskCappedAt": "96Mi"}, {"resources": {"disk": "1Gi"}}, (1, 96), id="refused"
        ),
        pytest.param(
            PLACED | {"observedGeneration": 0}, {"resources": {"disk": "1Gi"}}, (0, 64), id="unseen"
        ),
    ],
)
def test_a_new_operator_recovers_the_charges_from_the_status(status, spec, cpu_and_disk):
    quota = Quota(mock.Mock())
    quota.recover(sandbox(status, **spec))
    assert charges(quota) == cpu_and_disk


@pytest.mark.parametrize(
    ("present", "target", "charged"),
    [
        ([{"name": "own"}], [], 0),
        ([{"name": "own"}, {"name": "own", "private": True}], [], 100),
        ([{"name": "own"}], [{"name": "own"}], 0),
        ([{"name": "a", "private": True}], [{"name": "b"}, {"name": "c"}], 200),
    ],
)
def test_private_clones_are_charged_and_volumes_that_it_holds_are_not(present, target, charged):
    has, gets = (SMALL | {"volumes": [e | {"size": "100Mi"} for e in each]} for each in (present, target))
    rewind = {"request": "1", "step": "Rewinding", "target": "good", "resources": gets}
    status = PLACED | {"resources": has, "rewind": rewind}
    (quota := Quota(mock.Mock())).recover(sandbox(status, volumes=[{"name": "own", "path": "/own"}]))
    assert [quota.disk.fits("new", 1, 64 + charged + free) for free in (0, 1)] == [False, True]
    quota.release(uid(1))
    assert quota.disk.fits("new", 1, 1)


def case(id, after, before=(1, 64), others=(0, 0), report=None, status=None, node="a", hold=None, **spec):
    return pytest.param(
        before, others, sandbox(status, **spec), Observation(node, report), hold, after, id=id
    )


EXPIRED = {"reason": "Expired", "state": "Paused"}
PAUSED = observed("Paused")


@pytest.mark.parametrize(
    ("before", "others", "subject", "seen", "hold", "after"),
    [
        case("a start takes the last room", (1, 64, None, None), before=(0, 0), others=(3, 192)),
        case(
            "a resume finds none",
            (0, 64, "QuotaExceeded", None),
            before=(0, 64),
            others=(4, 0),
            report=PAUSED,
        ),
        case("a lower limit stops nothing", (1, 64, None, None), others=(9, 999), report=observed()),
        case("an unplaced one pays nothing", (0, 0, None, None), node=None),
        case(
            "a pause pays until the VM ends", (1, 64, None, None), state="Paused", report=observed("Pausing")
        ),
        case("a pause frees the CPU", (0, 64, None, None), state="Paused", report=PAUSED),
        case("a stop pays until the VM ends", (1, 64, None, None), state="Stopped", report=observed()),
        case(
            "an old report frees nothing",
            (1, 64, None, None),
            state="Stopped",
            report=observed("Paused", revision=0),
        ),
        case("nor does a hold that is not sent yet", (1, 64, "Expired", None), hold=EXPIRED, report=PAUSED),
        case(
            "an expiry frees the CPU",
            (0, 64, "Expired", None),
            hold=EXPIRED,
            report=PAUSED,
            status={"hold": EXPIRED},
        ),
        case(
            "a stop may run with no room",
            (0, 64, None, None),
            before=(0, 64),
            others=(4, 0),
            state="Stopped",
            report=observed(),
        ),
        case(
            "more CPUs are charged at once",
            (3, 64, None, None),
            resources=SMALL | {"cpu": 3},
            report=observed(),
        ),
        case(
            "or hold the next boot",
            (1, 64, "QuotaExceeded", None),
            resources=SMALL | {"cpu": 5},
            report=observed(),
        ),
        case("a disk grows", (1, 256, None, None), resources=SMALL | {"disk": "256Mi"}),
        case("or stays", (1, 64, None, "64Mi"), others=(0, 1), resources=SMALL | {"disk": "256Mi"}),
        case(
            "a disk found on a node counts, even over the limit",
            (1, 64, None, None),
            before=(0, 0),
            others=(0, 256),
        ),
    ],
)
def test_charges_follow_the_sandbox(before, others, subject, seen, hold, after):
    """`before` and `others` are CPUs and disk. `after` adds the hold and `diskCappedAt`."""
    quota = Quota(mock.Mock())
    for owner, (cpu, disk) in ((uid(1), before), (uid(2), others)):
        quota.cpu.set(owner, cpu)
        quota.disk.set(owner, disk)
    policy = replace(run_policy.decide(subject, None, LIMITS, None, NOW), hold=hold and Hold(**hold))
    policy = admission.charge(quota, LIMITS, subject, seen, policy)
    assert (*charges(quota), policy.hold and policy.hold.reason, policy.disk_capped_at) == after


def test_a_namespace_s_annotations_override_the_flags_unless_they_are_bad():
    namespace = {"metadata": {"annotations": {MAX_CPU_ANNOTATION: "0", MAX_MEMORY_ANNOTATION: "lots"}}}
    assert LIMITS.within(namespace) == replace(LIMITS, max_cpu=0)
    assert (Limits().within(namespace).has_quota, Limits().within(None).has_quota) == (True, False)

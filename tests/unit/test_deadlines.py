"""The rules of a deadline, on a clock that the test moves."""

import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from emberbox_api.deadline import expiry
from emberbox_api.deadline.renewal import Usage
from emberbox_api.deadline.requests import DeadlineRequest, NotRunningError, expire_paused, patch_for
from emberbox_api.durations import to_timedelta
from emberbox_api.sandbox import Sandbox
from emberbox_operator.scheduling.limits import Limits

START = datetime(2030, 1, 1, tzinfo=UTC)
MINUTE = {"duration": "60s"}
DEFAULT_MINUTE = {"defaultDuration": "60s"}
AUTO_RESUME = {"ingress": {"autoResume": True}}


def moment(seconds):
    return START + timedelta(seconds=seconds)


class Life:
    """One Sandbox, as the operator and the gateway change it."""

    def __init__(self, ttl=None, network=None, **limits):
        self.spec = {"source": {"image": "a"}, "ttl": ttl, "network": network}
        self.status, self.annotations = {"phase": "Running"}, {}
        self.limits = Limits(**{name: timedelta(seconds=value) for name, value in limits.items()})

    @property
    def sandbox(self):
        metadata = {"name": "dev", "annotations": self.annotations}
        return Sandbox.model_validate({"metadata": metadata, "spec": self.spec, "status": self.status})

    def annotate(self, patch):
        self.annotations = {name: value for name, value in (self.annotations | patch).items() if value}

    def request(self, second, **fields):
        self.annotate(patch := patch_for(DeadlineRequest(**fields), self.sandbox, moment(second)))
        return patch

    def at(self, seconds, has_vm=True, is_idle=False, asked=None, woken=None, renewed=None, **spec):
        """Reconcile it. Return the deadline in seconds, and whether it has expired."""
        self.spec |= spec
        if asked is not None:
            text = asked if isinstance(asked, str) else moment(asked).isoformat()
            self.annotations["emberbox.dev/expires-at"] = text
        if renewed is not None:
            self.annotations["emberbox.dev/renewed-until"] = moment(renewed).isoformat()
        if woken:
            self.annotations["emberbox.dev/woken-at"] = woken
        clock = expiry.advance(sandbox := self.sandbox, self.limits, moment(seconds), has_vm, is_idle)
        self.status |= {"expiresAt": clock.expires_at, "deadline": clock.deadline}
        deletion = expiry.deletion_time(sandbox, clock)
        self.deletion = deletion and (deletion - START).total_seconds()
        return clock.expires_at and (clock.expires_at - START).total_seconds(), bool(clock.expired_at)


def test_the_clock_starts_with_the_vm_and_again_at_each_resume_or_change():
    life = Life(MINUTE)
    assert life.at(0, has_vm=False) == life.at(500, has_vm=None) == (None, False)
    assert life.at(600.2) == life.at(660) == (661, False)
    assert life.at(661) == life.at(9000, has_vm=False) == (661, True)
    assert life.at(9001, has_vm=False, state="Paused") == (None, False)
    assert life.at(9100, state="Running") == (9160, False)
    assert life.at(9110, ttl={"duration": "1h30m"}) == (9110 + 5400, False)
    assert life.at(9120, ttl=None) == (None, False)


def test_each_new_value_of_the_annotation_counts_once():
    life = Life(MINUTE)
    assert life.at(0, asked=500) == (500, False)
    assert life.at(1, asked=10) == (10, False)
    assert life.at(10) == life.at(11, asked=9) == (10, True)
    assert life.at(20, has_vm=False, asked=90) == (90, False)
    life.at(30, has_vm=False, state="Paused")
    assert life.at(40, state="Running") == (100, False)


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        (-301, (60, False)),
        (-5, (-5, True)),
        ("tomorrow", (60, False)),
        ("2030-02-30T00:00:00Z", (60, False)),
        ("2030-01-01T02:10:00+02:00", (600, False)),
        ("9999-12-31T23:59:59-23:00", (87600 * 3600, False)),
    ],
)
def test_values_of_the_annotation(asked, expected):
    assert Life(MINUTE).at(0, asked=asked) == expected


def test_waking_starts_the_ttl_anew_and_does_nothing_to_one_that_is_awake():
    life = Life({"idle": "5m"})
    assert life.at(0, woken="a") == (None, False)
    assert life.at(300, is_idle=True) == life.at(400, has_vm=False) == (300, True)
    assert life.at(500, has_vm=False, woken="b") == (None, False)


def test_only_a_change_of_spec_wakes_one_that_is_paused_by_its_spec():
    life = Life(MINUTE)
    assert life.at(0, has_vm=False, state="Paused", asked=500, woken="a") == (None, False)


def test_a_pause_that_was_asked_for_is_enforced_and_never_ends_in_deletion():
    life = Life(MINUTE | {"action": "Delete"})
    life.at(0)
    assert life.at(59, state="Paused") == (60, False)
    assert (life.at(61), life.deletion) == ((60, True), None)


@pytest.mark.parametrize(
    ("more", "has_expired"),
    [
        ({"idle": "5m"}, True),
        *(({"action": each}, False) for each in ("Stop", "Delete")),
        ({"deleteAfter": "1s"}, False),
    ],
)
def test_a_pause_that_turns_into_an_expiry_loses_nothing_to_a_ttl_that_changes_then(more, has_expired):
    life = Life(MINUTE)
    life.at(0, has_vm=False, state="Paused")
    assert life.at(70, has_vm=False, state="Running", asked=10, ttl=MINUTE | more)[1] is has_expired
    assert (life.at(71, has_vm=False)[1], life.deletion) == (has_expired, None)


@pytest.mark.parametrize(
    ("more", "when"), [({}, None), ({"action": "Delete"}, 60), ({"deleteAfter": "1h"}, 3660)]
)
def test_deletion(more, when):
    life = Life(MINUTE | more)
    assert (life.at(0), life.deletion) == ((60, False), None)
    assert (life.at(70), life.deletion) == ((60, True), when)


def test_an_administrator_s_default_and_maximum():
    assert Life(default_ttl=10).at(0) == (10, False)
    assert Life(MINUTE, default_ttl=10).at(0) == (60, False)
    assert Life({"idle": "1m"}, default_ttl=10).at(0) == (None, False)
    for ttl in (None, MINUTE, {"idle": "1m"}):
        life = Life(ttl, max_ttl=30)
        assert life.at(0) == life.at(10) == (30, False)
        assert life.at(20, asked=9000) == (50, False)


@pytest.mark.parametrize("ttl", [None, {}, {"action": "Stop"}, {"deleteAfter": "1h"}])
def test_a_ttl_that_gives_no_time_gets_the_namespace_s_default(ttl):
    assert Life(ttl, default_ttl=10).at(0) == (10, False)


@pytest.mark.parametrize(
    ("ttl", "limits", "first", "renewed"),
    [
        (None, {"default_ttl": 60}, 60, 90),
        (DEFAULT_MINUTE, {"default_ttl": 10}, 60, 90),
        (DEFAULT_MINUTE, {"max_ttl": 40}, 40, 70),
        (DEFAULT_MINUTE | {"duration": "50s"}, {}, 50, 50),
        (DEFAULT_MINUTE | {"idle": "1h"}, {}, None, None),
        (MINUTE, {"default_ttl": 10}, 60, 60),
        (None, {"max_ttl": 60}, 60, 60),
        (None, {}, None, None),
    ],
)
def test_only_a_default_deadline_is_renewed(ttl, limits, first, renewed):
    life = Life(ttl, **limits)
    assert life.at(0) == (first, False)
    assert life.at(30, renewed=90) == life.at(31, renewed=35) == (renewed, False)
    assert life.status["deadline"].renews_for == (f"{first}s" if first != renewed else None)


def test_a_requested_deadline_is_not_renewed_and_the_next_start_has_the_default_again():
    life = Life(DEFAULT_MINUTE)
    life.at(0)
    assert life.at(1, asked=20, renewed=61) == life.at(2, renewed=62) == (20, False)
    assert life.at(20) == life.at(21, renewed=81) == (20, True)
    assert life.at(30, woken="a") == (90, False)
    assert life.at(50, renewed=110) == (110, False)
    assert life.at(51, renewed=200, ttl=MINUTE) == (111, False)


def test_a_renewal_that_crosses_the_expiry_undoes_it_unless_it_is_past():
    life = Life(DEFAULT_MINUTE)
    life.at(0)
    assert life.at(60) == life.at(70, renewed=65) == (60, True)
    assert life.at(71, has_vm=False, renewed=130) == (130, False)


@pytest.mark.parametrize(
    ("annotations", "deadline"),
    [(["woken-for"], 40), (["woken-for-default"], 50), (["woken-for", "woken-for-default"], 40)],
)
def test_the_duration_of_a_wake_is_renewed_if_it_is_a_default(annotations, deadline):
    life = Life(DEFAULT_MINUTE)
    life.at(0)
    life.annotations |= {f"emberbox.dev/{each}": "30s" for each in annotations}
    assert life.at(5, has_vm=False, woken="a") == (None, False)
    assert life.at(10) == (40, False)
    assert life.at(20, renewed=50) == (deadline, False)


def test_a_change_of_limits_wakes_nothing():
    life = Life(default_ttl=10)
    life.at(0)
    life.at(10)
    life.limits = Limits()
    assert life.at(20, has_vm=False) == (10, True)


def test_a_restart_drops_the_deadline_and_a_pending_request():
    life = Life(MINUTE)
    life.at(0)
    life.at(60)
    life.request(61, seconds=5)
    clock = expiry.restart(life.sandbox)
    life.status |= {"expiresAt": clock.expires_at, "deadline": clock.deadline}
    assert life.at(62) == (122, False)


@pytest.mark.parametrize(
    ("ttl", "requests", "deadline", "is_default"),
    [
        (MINUTE, [{"seconds": 5}], 15, False),
        (MINUTE, [{"at_least_seconds": 5}], 60, False),
        (MINUTE, [{"at_least_seconds": 90}], 100, False),
        (MINUTE, [{"wake": True}], 60, False),
        (MINUTE, [{"wake_for_seconds": 4.5}], 15, False),
        (MINUTE, [{"wake_for_seconds": 5}, {"wake_for_seconds": 9, "is_default": True}], 19, True),
        (None, [{"at_least_seconds": 90}], None, False),
        (DEFAULT_MINUTE, [{"seconds": 90}], 100, False),
        (DEFAULT_MINUTE, [{"at_least_seconds": 90}], 100, True),
        # The second request comes before the operator has seen the first.
        (MINUTE, [{"seconds": 900}, {"at_least_seconds": 90}], 910, False),
        (DEFAULT_MINUTE, [{"at_least_seconds": 900}, {"at_least_seconds": 90}], 910, True),
        (DEFAULT_MINUTE, [{"seconds": 5}, {"at_least_seconds": 20}], 30, False),
        (DEFAULT_MINUTE, [{"wake_for_seconds": 5}, {"at_least_seconds": 90}], 100, False),
    ],
)
def test_requests_for_a_running_sandbox(ttl, requests, deadline, is_default):
    life = Life(ttl)
    life.at(0)
    for fields in requests:
        life.request(10, **fields)
    assert (life.at(10), life.sandbox.status.has_default_deadline) == ((deadline, False), is_default)


def test_many_requests_to_wake_write_once_and_forget_an_earlier_duration():
    life = Life(MINUTE)
    life.request(0, wake_for_seconds=5)
    life.at(0)
    assert life.at(5) == (5, True)
    assert [bool(life.request(seconds, wake=True)) for seconds in (6, 7)] == [True, False]
    assert life.at(10) == (70, False)


@pytest.mark.parametrize(
    ("state", "phase", "age", "fields", "cause"),
    [
        ("Paused", "Paused", 0, {"seconds": 5}, "is Paused, so it has no deadline"),
        ("Stopped", "Stopped", 0, {"wake": True}, "is Stopped, so it has no deadline"),
        ("Running", "Running", 60, {"at_least_seconds": 5}, "has expired, and only a running one"),
        ("Running", "Resuming", 0, {"at_least_seconds": 5}, "is Resuming, and only a running one"),
    ],
)
def test_requests_that_are_refused(state, phase, age, fields, cause):
    life = Life(MINUTE)
    life.at(0)
    life.at(age, state=state)
    life.status["phase"] = phase
    with pytest.raises(NotRunningError, match=cause):
        life.request(age, **fields)


@pytest.mark.parametrize(
    ("ttl", "network", "expires"),
    [
        (None, AUTO_RESUME, True),
        (MINUTE, AUTO_RESUME, True),
        (MINUTE, None, False),
        ({"action": "Stop"}, AUTO_RESUME, False),
        ({"action": "Delete"}, AUTO_RESUME, False),
        ({"deleteAfter": "1h"}, AUTO_RESUME, False),
    ],
)
def test_a_pause_becomes_an_expiry_only_if_use_would_wake_it_with_its_memory(ttl, network, expires):
    life = Life(ttl, network)
    assert not expire_paused(life.sandbox, START)
    life.at(0, has_vm=False, state="Paused")
    life.annotate(expire_paused(life.sandbox, START))
    # The operator's clock is behind.
    assert life.at(-30, has_vm=False, state="Running")[1] is expires


def run_until_expiry(life, uses, changes=None):
    """Play the gateway and the operator. Return when it expires, and how many renewals were written."""
    usage, writes = None, 0
    for second in range(2000):
        now = moment(second)
        if change := (changes or {}).get(second):
            change()
        if life.at(second)[1]:
            return second, writes
        for begin, end in uses:
            if second == begin:
                usage = usage or Usage(life.sandbox, now)
                usage.begin(life.sandbox, now)
            if second == end:
                usage.end(now)
        if usage and usage.check_at <= now:
            if usage.is_settled(now):
                usage = None
                continue
            life.annotate(patch := usage.patch(life.sandbox, now))
            usage.checked(life.sandbox, now)
            writes += bool(patch)
    raise AssertionError("it never expires")


EACH_SECOND = [(second, second) for second in range(1, 101)]


@pytest.mark.parametrize(
    ("life", "uses", "expires", "writes"),
    [
        (Life(DEFAULT_MINUTE), [], 60, 0),
        (Life(DEFAULT_MINUTE), [(5, 6)], 66, 1),
        (Life(DEFAULT_MINUTE), [(59, 59)], 119, 1),
        (Life(DEFAULT_MINUTE), [(1, 150)], 210, 8),
        (Life(DEFAULT_MINUTE), [(1, 30), (20, 50), (100, 101)], 161, 5),
        (Life(DEFAULT_MINUTE), EACH_SECOND, 160, 5),
        (Life(default_ttl=60), [(1, 100)], 160, 5),
        (Life(DEFAULT_MINUTE, max_ttl=30), [(1, 100)], 130, 10),
        (Life(MINUTE), [(1, 100)], 60, 0),
        (Life(max_ttl=60), [(1, 100)], 60, 0),
        (Life(MINUTE, AUTO_RESUME), [(5, 6)], 66, 2),
        (Life(MINUTE, AUTO_RESUME), [(1, 100)], 160, 8),
        (Life(MINUTE, AUTO_RESUME), EACH_SECOND, 160, 8),
        (Life(DEFAULT_MINUTE, AUTO_RESUME), [(5, 6)], 306, 2),
        (Life({"defaultDuration": "10m"}, AUTO_RESUME), [(5, 6)], 606, 1),
    ],
)
def test_a_renewed_deadline_ends_one_duration_after_the_last_use(life, uses, expires, writes):
    assert run_until_expiry(life, uses) == (expires, writes)


@pytest.mark.parametrize("ttl", [{"duration": "1h"}, DEFAULT_MINUTE])
def test_auto_resume_outlasts_a_maximum_that_is_shorter_than_its_duration(ttl):
    expires, writes = run_until_expiry(Life(ttl, AUTO_RESUME, max_ttl=30), [(1, 100)])
    assert 130 <= expires <= 140
    assert writes < 20


@pytest.mark.parametrize(
    ("ttl", "uses", "expires"),
    [
        ({"defaultDuration": "300s"}, [(1, 2)], 70),
        ({"duration": "300s"}, [(1, 2)], 70),
        ({"duration": "300s"}, [(1, 2), (30, 31)], 331),
    ],
)
def test_with_auto_resume_a_short_timeout_holds_until_the_next_use(ttl, uses, expires):
    life = Life(ttl, AUTO_RESUME)
    assert run_until_expiry(life, uses, {10: lambda: life.request(10, seconds=60)})[0] == expires


def test_a_long_use_notices_a_default_that_comes_later():
    life = Life()
    assert run_until_expiry(life, [(1, 200)], {50: lambda: life.at(50, ttl=DEFAULT_MINUTE)})[0] == 260


def test_one_module_knows_the_names_of_the_annotations():
    root = Path(__file__).parents[2]
    names = re.compile(r"/(expires-at|renewed-until|woken-(at|for|for-default))[\"']")
    knowing = [path.name for path in root.glob("*/emberbox*/**/*.py") if names.search(path.read_text())]
    assert knowing == ["annotations.py"]


@pytest.mark.parametrize("text", ["", "0s", "90", "1d", "1m1h", "87601h", "-1s", "1s\n"])
def test_what_is_not_a_duration(text):
    with pytest.raises(ValueError, match="such as 90s"):
        to_timedelta(text)


@pytest.mark.parametrize(("ttl", "is_retried"), [(None, False), (MINUTE, False), (DEFAULT_MINUTE, True)])
def test_a_failed_check_is_retried_only_if_a_renewal_is_owed(ttl, is_retried):
    life = Life(ttl)
    life.at(0)
    usage = Usage(life.sandbox, moment(5))
    usage.begin(life.sandbox, moment(5))
    usage.end(moment(6))
    assert usage.needs_renewal(moment(30)) is is_retried

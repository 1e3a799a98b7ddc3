"""The rules of a deadline, on a clock that the test moves."""

from datetime import UTC, datetime, timedelta

import pytest

from emberbox_api.durations import to_timedelta
from emberbox_api.sandbox import Sandbox
from emberbox_operator import deadlines
from emberbox_operator.limits import Limits

START = datetime(2030, 1, 1, tzinfo=UTC)
MINUTE = {"duration": "60s"}


class Life:
    def __init__(self, ttl=None, **limits):
        self.spec, self.status, self.annotations = {"source": {"image": "a"}, "ttl": ttl}, {}, {}
        self.limits = Limits(**{name: timedelta(seconds=value) for name, value in limits.items()})

    def at(self, seconds, has_vm=True, is_idle=False, asked=None, woken=None, **spec):
        """Return the deadline in seconds, and whether it has expired."""
        self.spec |= spec
        if asked is not None:
            moment = asked if isinstance(asked, str) else (START + timedelta(seconds=asked)).isoformat()
            self.annotations["emberbox.dev/expires-at"] = moment
        if woken:
            self.annotations["emberbox.dev/woken-at"] = woken
        metadata = {"name": "dev", "annotations": self.annotations}
        sandbox = Sandbox.model_validate({"metadata": metadata, "spec": self.spec, "status": self.status})
        clock = deadlines.advance(sandbox, self.limits, START + timedelta(seconds=seconds), has_vm, is_idle)
        self.status = {"expiresAt": clock.expires_at, "deadline": clock.deadline}
        deletion = deadlines.deletion_time(sandbox, clock)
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


def test_a_change_of_limits_wakes_nothing():
    life = Life(default_ttl=10)
    life.at(0)
    life.at(10)
    life.limits = Limits()
    assert life.at(20, has_vm=False) == (10, True)


@pytest.mark.parametrize("text", ["", "0s", "90", "1d", "1m1h", "87601h", "-1s", "1s\n"])
def test_what_is_not_a_duration(text):
    with pytest.raises(ValueError, match="such as 90s"):
        to_timedelta(text)

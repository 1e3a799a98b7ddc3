"""What a spec's egress comes to, alone and over a source's."""

import pytest

from emberbox_api.network import Egress

A, B, RANGE, ALL = "192.0.2.1", "203.0.113.1", "192.0.2.0/24", "0.0.0.0/0"


def rules(is_open=None, allow=None, deny=None):
    return Egress(allow_internet_access=is_open, allow_out=allow, deny_out=deny)


@pytest.mark.parametrize(
    ("own", "is_open"),
    [
        (rules(), True),
        (rules(deny=[A]), True),
        (rules(allow=[A]), False),
        (rules(allow=[]), False),
        (rules(allow=["example.com"]), False),
        (rules(True, allow=[A]), True),
        (rules(allow=[A], deny=[RANGE]), True),
        (rules(allow=[RANGE], deny=["192.0.2.0/25", "192.0.2.128/25"]), True),
        (rules(allow=[A, B], deny=[RANGE]), False),
        (rules(allow=[RANGE], deny=[A]), False),
        (rules(allow=[A, "example.com"], deny=[RANGE]), False),
        (rules(allow=[A], deny=["::/0"]), False),
        (rules(False, allow=[A], deny=[RANGE]), False),
    ],
)
def test_an_allow_list_closes_the_rest(own, is_open):
    assert own.resolved() == rules(is_open, own.allow_out, own.deny_out)


@pytest.mark.parametrize(
    ("source", "own", "expected"),
    [
        (rules(False), rules(), rules(False)),
        (rules(False), rules(deny=[A]), rules(False, deny=[A])),
        (rules(True, deny=[ALL]), rules(deny=[A]), rules(True, deny=[ALL, A])),
        (rules(True, deny=[ALL]), rules(True, deny=[]), rules(True, deny=[ALL])),
        (rules(False, [A]), rules(deny=[B]), rules(False, [A], [B])),
        (rules(False, [A]), rules(allow=[B]), rules(False, [B])),
        (rules(False, [A]), rules(allow=[]), rules(False, [])),
        (rules(False, deny=[RANGE]), rules(allow=[A]), rules(False, [A], [RANGE])),
        (rules(True, deny=[RANGE]), rules(allow=[A]), rules(False, [A], [RANGE])),
        (rules(True, deny=[RANGE]), rules(True, [A]), rules(True, [A], [RANGE])),
        (rules(False, [RANGE, "example.com"]), rules(deny=[ALL]), rules(False, [], [ALL])),
        (rules(False, [A, B, "example.com"]), rules(deny=[RANGE]), rules(False, [B, "example.com"], [RANGE])),
        (
            rules(False, ["192.0.2.0/30"]),
            rules(True, deny=[A]),
            rules(True, ["192.0.2.0/32", "192.0.2.2/31"], [A]),
        ),
        (rules(True), rules(allow=[A]), rules(False, [A])),
        (rules(True, deny=[A]), rules(deny=[A]), rules(True, deny=[A])),
        (rules(False, ["example.com"]), rules(True), rules(True)),
    ],
)
def test_a_copy_opens_only_what_it_names(source, own, expected):
    assert own.resolved(source) == expected

import pytest
from hypothesis import given
from hypothesis import strategies as st

from emberbox_operator.controllers.sandboxset.three_way import digests, merged

TTL = {"ttl": {"duration": "1h", "action": "Stop"}}


@pytest.mark.parametrize(
    ("before", "wanted", "present", "result"),
    [
        ({"a": 1, "b": 1}, {"a": 2, "b": 1}, {"a": 1, "b": 9, "c": 9}, {"a": 2, "b": 9, "c": 9}),
        ({"a": 1}, {"a": 2}, {"a": 9}, {"a": 2}),
        ({"a": 1, "b": 1}, {"b": 1}, {"a": 9}, {}),
        ({"a": [1]}, {"a": [2]}, {"a": [1, 9]}, {"a": [2]}),
        # A section that the template gains or loses keeps what was put there by hand.
        ({}, {"net": {"in": 1}}, {"net": {"out": 9}}, {"net": {"in": 1, "out": 9}}),
        ({"net": {"in": 1}}, {}, {"net": {"in": 1, "out": 9}}, {"net": {"out": 9}}),
        # One that was removed by hand comes back whole, and only for a new value.
        (
            TTL,
            {"ttl": {"duration": "2h", "action": "Stop"}},
            {},
            {"ttl": {"duration": "2h", "action": "Stop"}},
        ),
        (TTL, {"ttl": {"duration": "1h"}}, {}, {}),
        (TTL, TTL | {"a": 1}, {}, {"a": 1}),
    ],
)
def test_only_what_changed_is_changed(before, wanted, present, result):
    assert merged(present, digests(before), wanted) == result


SECTIONS = st.fixed_dictionaries(
    {}, optional={"x": st.booleans(), "y": st.lists(st.integers(0, 1), max_size=2)}
)
SPECS = st.fixed_dictionaries(
    {},
    optional={
        "a": st.integers(0, 1),
        "b": SECTIONS,
        "c": st.fixed_dictionaries({}, optional={"d": SECTIONS}),
    },
)


@given(SPECS, SPECS)
def test_an_unedited_child_becomes_the_template_and_an_unchanged_template_changes_nothing(one, other):
    assert merged(one, digests(one), other) == other
    assert merged(other, digests(one), one) == other

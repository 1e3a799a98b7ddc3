"""What the SDK writes into a copy."""

import pytest

from emberbox.resources import copies


@pytest.mark.parametrize(
    ("source", "given", "expected"),
    [
        (None, None, {"defaultDuration": "300s"}),
        (None, 0, None),
        (None, 5, {"duration": "5s"}),
        ({"duration": "1h"}, None, {"duration": "1h"}),
        ({"defaultDuration": "1m", "action": "Stop"}, 5, {"duration": "5s", "action": "Stop"}),
    ],
)
def test_a_fork_has_a_deadline_unless_it_is_told_not_to(source, given, expected):
    (child,) = copies.fork_manifests({"spec": {"ttl": source}}, "dev", [None], {"ttl": given})
    assert child["spec"].get("ttl") == expected

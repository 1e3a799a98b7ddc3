"""What the SDK and E2B's API write into a copy."""

import pytest

from emberbox.resources import copies
from emberbox_gateway.e2b.requests import FromTemplate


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


def test_closing_an_e2b_sandbox_drops_its_template_s_allow_list():
    asked = FromTemplate.model_validate({"templateID": "base", "allow_internet_access": False})
    egress = asked.spec({"checkpoint": "base"})["network"]["egress"]
    assert egress == {"allowInternetAccess": False, "allowOut": []}

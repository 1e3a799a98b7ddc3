"""What a request to E2B's API becomes in a Sandbox's spec."""

import pytest

from emberbox_api.streams import OpenRequest
from emberbox_gateway.e2b.requests import FromImage, FromTemplate

TEMPLATE, IMAGE = {"checkpoint": "base"}, {"image": "busybox"}
ALLOW, DENY = {"allowOut": ["192.0.2.1"]}, {"denyOut": ["192.0.2.1"]}


def spec(source, fields, source_is_open=True):
    if source is IMAGE:
        return FromImage.model_validate(IMAGE | fields).spec(source)
    return FromTemplate.model_validate({"templateID": "base"} | fields).spec(source, source_is_open)


@pytest.mark.parametrize(
    ("source", "fields", "duration", "action"),
    [
        (TEMPLATE, {}, "300s", "Delete"),
        (TEMPLATE, {"timeout": 9, "autoPause": True}, "9s", "Pause"),
        (TEMPLATE, {"autoPause": True, "autoPauseMemory": False}, "300s", "Stop"),
        (IMAGE, {}, "300s", "Pause"),
        (IMAGE, {"autoPause": False}, "300s", "Delete"),
    ],
)
def test_what_happens_at_the_time_out(source, fields, duration, action):
    assert spec(source, fields)["ttl"] == {"duration": duration, "action": action}


@pytest.mark.parametrize(
    ("source", "source_is_open", "fields", "egress"),
    [
        (TEMPLATE, True, {}, None),
        (TEMPLATE, True, {"network": ALLOW}, ALLOW | {"allowInternetAccess": True}),
        (TEMPLATE, False, {"network": ALLOW}, ALLOW | {"allowInternetAccess": False}),
        (TEMPLATE, False, {"network": DENY}, DENY | {"allowInternetAccess": False}),
        (TEMPLATE, True, {"allow_internet_access": False}, {"allowInternetAccess": False, "allowOut": []}),
        (IMAGE, True, {"network": ALLOW}, ALLOW | {"allowInternetAccess": True}),
        (IMAGE, True, {"allowInternetAccess": False}, {"allowInternetAccess": False}),
    ],
)
def test_only_allow_internet_access_opens_or_closes_the_network(source, source_is_open, fields, egress):
    assert spec(source, fields, source_is_open)["network"].get("egress") == egress


def test_released_agents_still_understand_process_controls_and_file_operations():
    request = OpenRequest(id="0" * 12, control={"pid": 1}, file_op={"verb": "describe", "path": "/"})
    assert {"nudge", "errand"} <= request.to_json().keys()

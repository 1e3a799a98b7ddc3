"""How many warm guests a Checkpoint asks its nodes for."""

import pytest

from emberbox_api.checkpoint import Checkpoint
from emberbox_operator.controllers.common.desired import warm_guests_of

SERVER = {"image": "busybox", "command": ["httpd", "-f"]}


@pytest.mark.parametrize(
    ("source", "warm", "expected"),
    [
        ({"sandbox": "dev"}, None, 0),
        ({"sandbox": "dev"}, 3, 3),
        ({"template": {"image": "busybox"}}, None, "ByUse"),
        ({"template": {"image": "busybox"}}, 0, 0),
        ({"template": {"image": "busybox", "runEntrypoint": True}}, None, 0),
        ({"template": SERVER}, None, 0),
        ({"template": SERVER}, 3, 3),
        ({"template": SERVER | {"waitFor": "true"}}, None, "ByUse"),
        ({"template": SERVER | {"readinessProbe": {"httpGet": {"port": 80}}}}, None, "ByUse"),
    ],
)
def test_the_default_is_for_templates_that_have_finished_starting(source, warm, expected):
    metadata = {"name": "base", "namespace": "default", "uid": "0" * 32}
    checkpoint = Checkpoint.model_validate({"metadata": metadata, "spec": {"source": source, "warm": warm}})
    assert warm_guests_of(checkpoint) == expected

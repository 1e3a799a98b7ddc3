"""What `emberbox up` does when a default template of E2B's has stalled."""

from unittest import mock

import pytest

from emberbox import Config, e2b_templates
from emberbox.resources.client import ResourceClient
from emberbox_local import templates
from emberbox_local.shell import LocalError

NAMES = (e2b_templates.BASE, e2b_templates.INTERPRETER)


def build_with_stall(reason, tmp_path):
    async def create(manifest):
        about = {"reason": reason, "message": "Why.", "lastTransitionTime": "2026-01-01T00:00:00Z"}
        conditions = [
            {"type": type, "status": status, "observedGeneration": 1, **about}
            for type, status in (("Ready", "False"), ("Stalled", "True"))
        ]
        metadata = manifest["metadata"] | {"uid": "uid", "generation": 1}
        status = {"observedGeneration": 1, "conditions": conditions}
        return manifest | {"metadata": metadata, "status": status}

    client = ResourceClient(mock.Mock(), "default", Config())
    with (
        mock.patch.object(client, "list", return_value=[]),
        mock.patch.object(client, "create", create),
        mock.patch.object(ResourceClient, "connect", return_value=client),
        mock.patch.object(templates, "say") as say,
    ):
        templates.build(tmp_path / "kubeconfig", "image")
    return [call.args[0] for call in say.call_args_list]


def test_it_goes_on_past_a_predecessor_and_says_so(tmp_path):
    said = build_with_stall("PredecessorFound", tmp_path)
    assert said == [f"Checkpoint {name}: PredecessorFound: Why." for name in NAMES]


def test_any_other_stall_is_an_error(tmp_path):
    with pytest.raises(LocalError, match="lacks E2B's default templates: Checkpoint base: SetupFailed"):
        build_with_stall("SetupFailed", tmp_path)

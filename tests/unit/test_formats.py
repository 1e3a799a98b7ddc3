"""What a release stored must open whole in every later one.

The samples are never edited. Those of format 1 were written by the agent and the operator of dc4a29c, on the
Firecracker double.
"""

import json
from pathlib import Path

import pytest

from emberbox_agent.images.store import ImageRecord
from emberbox_agent.lifecycle.checkpoint import CheckpointRecord
from emberbox_agent.lifecycle.sandbox.record import SandboxRecord
from emberbox_agent.store import chunks, records
from emberbox_agent.store.manifest import Manifest
from emberbox_api.checkpoint import Checkpoint
from emberbox_api.sandbox import Sandbox
from emberbox_api.sandbox_set import SandboxSet
from emberbox_node.wire import Desired, DesiredSandbox

SAMPLES = Path(__file__).parents[1] / "formats/1"
RECORDS = {
    "sandbox-desired": DesiredSandbox,
    "builder-desired": DesiredSandbox,
    "sandbox-record": SandboxRecord,
    "pin-desired": Desired,
    "pin-record": CheckpointRecord,
    "image": ImageRecord,
    "manifest": Manifest,
}
OBJECTS = {"object-sandbox": Sandbox, "object-checkpoint": Checkpoint, "object-sandboxset": SandboxSet}


def leaves(value, path=""):
    if isinstance(value, dict | list) and value:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {leaf for key, each in items for leaf in leaves(each, f"{path}.{key}")}
    return {(path, json.dumps(value))}


def test_each_sample_is_tested():
    assert {path.stem for path in SAMPLES.iterdir()} == {*RECORDS, *OBJECTS}


@pytest.mark.parametrize("name", RECORDS)
def test_a_record_of_format_1_loses_nothing(name):
    path = SAMPLES / f"{name}.json"
    written_again = json.loads(records.encode(records.load(RECORDS[name], path)))
    # That counter named checkpoints, whose ids now come from their content.
    assert leaves(json.loads(path.read_text())) - leaves(written_again) <= {(".captures", "0")}


@pytest.mark.parametrize("name", OBJECTS)
def test_a_stored_object_loses_nothing(name):
    stored = json.loads((SAMPLES / f"{name}.json").read_text())
    read = OBJECTS[name].model_validate(stored).to_json()
    for part in ("spec", "status"):
        assert leaves(stored[part]) - leaves(read[part]) == set()


def test_a_table_of_format_1():
    assert json.loads((SAMPLES / "manifest.json").read_text())["chunkBytes"] == chunks.CHUNK
    assert chunks.decode(b"\x01\x02\0\0" + b"d" * 32) == {0x201: b"d" * 32}

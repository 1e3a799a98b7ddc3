"""What a released agent stored must open whole in every later one. The samples are never edited."""

import json
from pathlib import Path

import pytest

from emberbox_agent.images.shelf import ImageRecord
from emberbox_agent.lifecycle.pin import PinRecord
from emberbox_agent.lifecycle.plan import SandboxRecord
from emberbox_agent.store import chunks, records
from emberbox_agent.store.manifest import Manifest
from emberbox_node.wire import Desired, DesiredSandbox

SAMPLES = Path(__file__).parents[1] / "formats/1"
MODELS = {
    "sandbox-desired": DesiredSandbox,
    "sandbox-record": SandboxRecord,
    "pin-desired": Desired,
    "pin-record": PinRecord,
    "image": ImageRecord,
    "manifest": Manifest,
}


def leaves(value, path=""):
    if isinstance(value, dict):
        return {leaf for key, each in value.items() for leaf in leaves(each, f"{path}.{key}")}
    return {(path, json.dumps(value))}


@pytest.mark.parametrize("name", MODELS)
def test_a_record_of_format_1_loses_nothing(name):
    path = SAMPLES / f"{name}.json"
    written_again = json.loads(records.encode(records.load(MODELS[name], path)))
    assert leaves(json.loads(path.read_text())) - leaves(written_again) == set()


def test_a_table_of_format_1():
    assert json.loads((SAMPLES / "manifest.json").read_text())["chunkBytes"] == chunks.CHUNK
    assert chunks.decode(b"\x01\x02\0\0" + b"d" * 32) == {0x201: b"d" * 32}

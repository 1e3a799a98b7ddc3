"""When a sandbox's logs reach the disk. `vm/test_undo.py` cuts a real node's power."""

import asyncio
import os
from pathlib import Path
from unittest import mock

import pytest

from emberbox_agent.guest.process import Output
from emberbox_agent.lifecycle.sandbox import last_words
from emberbox_agent.lifecycle.sandbox.last_words import LastWords


class Command:
    async def read(self, _, offsets):
        return mock.Mock(Output, offsets=offsets, data=(b"output"[offsets[0] :], b""), ended=None)


@pytest.fixture
def flushed(monkeypatch):
    """The content of each file at the moment that it was flushed."""
    contents = []

    def note(fd):
        path = Path(f"/proc/self/fd/{fd}")
        contents.append("directory" if path.is_dir() else path.read_text())

    monkeypatch.setattr(os, "fsync", note)
    return contents


@pytest.mark.parametrize(
    ("is_wanted", "expected"), [(True, ["console", "directory", "directory", "output"]), (False, [])]
)
def test_the_end_of_a_vm_flushes_both_logs_unless_it_is_deleted(tmp_path, flushed, is_wanted, expected):
    async def run():
        await (words := LastWords(tmp_path)).catch_up(Command())
        await words.end(b"console", is_wanted)

    asyncio.run(run())
    assert sorted(flushed) == expected


def test_output_is_saved_once_while_it_runs_and_a_dead_vm_erases_nothing(tmp_path, flushed, monkeypatch):
    async def run():
        await LastWords(tmp_path).catch_up(Command())
        while len(flushed) < 2:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.1)
        await (after_power_cut := LastWords(tmp_path)).end(b"", True)
        return after_power_cut.saved(is_console=False)

    monkeypatch.setattr(last_words, "_SAVE_SECONDS", 0.01)
    assert (asyncio.run(asyncio.wait_for(run(), 10)), flushed) == (b"output", ["output", "directory"])

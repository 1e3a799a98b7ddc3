"""Laying Diffs over one another, against a plain array of bytes."""

import hashlib
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from emberbox_agent.errors import AgentError, CorruptError
from emberbox_agent.store import assembly, chunks, extents
from emberbox_agent.store.extents import PAGE
from emberbox_api.sizes import MIB

LENGTH = 4 * chunks.CHUNK
diffs = st.dictionaries(st.integers(0, LENGTH // PAGE - 1), st.sampled_from([b"\0", b"a", b"b"]), max_size=40)


def lay(directory, name, pages, base, length=LENGTH, size=LENGTH):
    with tempfile.TemporaryFile(dir=directory) as diff:
        diff.truncate(length)
        for page, byte in pages.items():
            os.pwrite(diff.fileno(), byte * PAGE, page * PAGE)
        os.fsync(diff.fileno())
        path = Path(directory, name)
        assembly._merge_memory(assembly.Snapshot(-1, diff.fileno(), is_diff=True), base, path, size)
    return assembly.Base(path, chunks.decode(path.with_name(f"{name}.sums").read_bytes()))


@settings(max_examples=50)
@given(st.lists(diffs, min_size=1, max_size=4))
def test_each_generation_is_complete_and_has_the_digests_of_its_bytes(workspace, generations):
    expected, base = bytearray(LENGTH), None
    with tempfile.TemporaryDirectory(dir=workspace) as directory:
        for number, pages in enumerate(generations):
            for page, byte in pages.items():
                expected[page * PAGE : (page + 1) * PAGE] = byte * PAGE
            base = lay(directory, str(number), pages, base)
            assert base.path.read_bytes() == expected
            pieces = [expected[start : start + chunks.CHUNK] for start in range(0, LENGTH, chunks.CHUNK)]
            assert base.table == {
                index: hashlib.sha256(piece).digest() for index, piece in enumerate(pieces) if any(piece)
            }


def test_memory_that_comes_as_zeros_takes_no_room(tmp_path):
    sizes = {"length": 4 * MIB, "size": 4 * MIB}
    base = lay(tmp_path, "old", dict.fromkeys(range(1024), b"a"), None, **sizes)
    new = lay(tmp_path, "new", dict.fromkeys(range(256, 768), b"\0"), base, **sizes)
    with new.path.open("rb") as file:
        assert file.read() == b"a" * MIB + bytes(2 * MIB) + b"a" * MIB
        assert list(extents.data_ranges(file.fileno(), 4 * MIB)) == [(0, MIB), (3 * MIB, 4 * MIB)]


def test_rot_beside_a_changed_page_gets_no_fresh_digest(tmp_path):
    base = lay(tmp_path, "old", {0: b"a", 1: b"a"}, None)
    base.path.chmod(0o600)
    with base.path.open("r+b") as file:
        file.write(b"?")
    with pytest.raises(CorruptError, match="chunk at byte 0"):
        lay(tmp_path, "new", {1: b"b"}, base)


def test_a_memory_file_of_the_wrong_size_is_refused(tmp_path):
    with pytest.raises(AgentError, match=f"wrote {PAGE} bytes of memory"):
        lay(tmp_path, "new", {}, None, length=PAGE)

"""Downloading from a guest that chooses every byte."""

import asyncio
import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from emberbox import Output, TransferError
from emberbox.streams import transfer
from emberbox.streams.tree import Entry, Kind, pack_pieces
from emberbox_api.streams import Ended, Stream

END = Entry(Kind.END, b"").pack()


class Playback:
    def __init__(self, stdout, stderr=b"", exit_code=0):
        self.pieces = [Output(Stream.STDOUT, stdout), Output(Stream.STDERR, stderr)]
        self.ended = Ended(exit_code=exit_code)

    async def read(self):
        return self.pieces.pop(0) if self.pieces else None

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        pass


def download(target, *script, force=False, remote="/tree"):
    async def connect():
        return Playback(*script)

    return asyncio.run(transfer.download(connect, remote, str(target), force, lambda _: None, print))


def leaf(name, content=b"x", kind=Kind.FILE, mode=0o644):
    return Entry(kind, name, mode).pack() + b"".join(pack_pieces([content], lambda _: None))


def directory(name, *children, mode=0o755):
    return Entry(Kind.DIRECTORY, name, mode).pack() + b"".join(children) + END


NAMES = st.sampled_from(
    [b"a", b"a", b"b", b"link", b"..", b".", b"", b"../victim", b"a/b", b"link/x", b"a\0"]
)
TARGETS = st.sampled_from([b"..", b"../..", b"../../outside", b"../../outside/victim", b"\0"])
TREES = st.recursive(
    st.builds(leaf, NAMES) | st.builds(leaf, NAMES, TARGETS, st.just(Kind.SYMLINK)) | st.binary(max_size=20),
    lambda entries: st.builds(
        lambda name, children: directory(name, *children), NAMES, st.lists(entries, max_size=4)
    ),
)


@settings(max_examples=400)
@given(st.lists(TREES, min_size=1, max_size=3))
def test_nothing_lands_outside_the_target_even_through_what_an_earlier_download_left(trees):
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        for each in ("inside/tree", "outside"):
            (root / each).mkdir(parents=True)
        (root / "outside/victim").write_text("safe")
        (root / "inside/tree/link").symlink_to(root / "outside")
        for tree in trees:
            with suppress(TransferError):
                download(root / "inside", tree, force=True)
        around = {str(path.relative_to(root)) for path in (*root.iterdir(), *root.glob("*/*"))}
        assert around == {"inside", "inside/tree", "outside", "outside/victim"}
        assert (root / "outside/victim").read_text() == "safe"


@pytest.mark.parametrize(
    "tree", [leaf(b"", b"x" * 100), directory(b"", directory(b"a", leaf(b"b"), mode=0o500))]
)
def test_a_download_that_breaks_off_leaves_nothing_and_replaces_nothing(tmp_path, tree):
    (tmp_path / "old").write_text("kept")
    for length in range(len(tree)):
        with pytest.raises(TransferError, match="broke off"):
            download(tmp_path / "old", tree[:length], force=True)
    with pytest.raises(TransferError, match=r"in the sandbox, \\x1b\[2J/tree: Input/output error"):
        download(tmp_path / "new", tree, b"\x1b[2J/tree: Input/output error\n", 1)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old": "kept"}


def test_only_force_overwrites_and_it_merges_directories(tmp_path):
    download(tmp_path, directory(b"", leaf(b"old"), leaf(b"both", b"1")))
    second = directory(b"", leaf(b"new", mode=0o6755), leaf(b"both", b"2"))
    with pytest.raises(TransferError, match="exists"):
        download(tmp_path, second)
    tree = download(tmp_path, second, force=True)
    assert {path.name: path.read_text() for path in tree.iterdir()} == {"old": "x", "new": "x", "both": "2"}
    assert stat.S_IMODE((tree / "new").stat().st_mode) == 0o755


def test_a_directory_s_contents_need_force_only_for_what_is_in_the_way(tmp_path):
    download(tmp_path, directory(b"", leaf(b"one")), remote="/tree/.")
    with pytest.raises(TransferError, match="one exists"):
        download(tmp_path, directory(b"", leaf(b"two"), leaf(b"one")), remote="/tree/.")
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(TransferError, match="special file"):
        download(tmp_path / "fifo", leaf(b""), force=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fifo", "one"]


def test_a_tree_has_a_depth_limit(tmp_path):
    with pytest.raises(TransferError, match="malformed"):
        download(tmp_path, Entry(Kind.DIRECTORY, b"a", 0o755).pack() * 5000)
    assert list(tmp_path.iterdir()) == []


def read_file(*script):
    async def read():
        return [piece async for piece in await transfer.read_file(Playback(*script), "/path", print)]

    return asyncio.run(read())


def test_a_file_is_read_only_if_it_is_one_and_all_of_it_comes():
    assert read_file(leaf(b"", b"content")) == [b"content"]
    for script, cause in [
        ([directory(b"")], "/path is a directory"),
        ([leaf(b"", b"content")[:-6]], "broke off"),
        ([leaf(b""), b"/path: Input/output error", 5], "Input/output error"),
    ]:
        with pytest.raises(TransferError, match=cause):
            read_file(*script)

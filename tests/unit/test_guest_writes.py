"""The guest's program for uploads, run on this machine's files."""

import ctypes
import errno
import os
import stat
import struct
import subprocess

import pytest

from emberbox.streams.tree import Entry, Kind, pack, pack_piece
from emberbox_agent.guest import initramfs
from emberbox_api.streams import KEEP_MODE

TOOLS = initramfs.INIT.with_name("tools")
WHOLE = Entry(Kind.FILE, b"", KEEP_MODE).pack() + pack_piece(b"new") + pack_piece(b"")
NAMES = ["file", "link", "sub/link-to-link", "absolute", "shared", "twin"]


def tools(*arguments, stream=b"", **options):
    """Return the errno."""
    command = [TOOLS, *map(str, (*arguments, os.getuid(), os.getgid()))]
    return subprocess.run(command, input=stream, capture_output=True, **options).returncode


def acl(uid):
    entries = [(1, 6, -1), (2, 4, uid), (4, 4, -1), (16, 4, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def fail_every_fsync():
    """With EIO, by a seccomp filter on this process."""
    load_call, if_equal, give, fsync, an_errno, allow = 0x20, 0x15, 0x06, 74, 0x50000, 0x7FFF0000
    steps = [
        (load_call, 0, 0, 0),
        (if_equal, 0, 1, fsync),
        (give, 0, 0, an_errno | errno.EIO),
        (give, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl, no_new_privileges, seccomp = ctypes.CDLL(None).prctl, 38, 22
    assert prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert prctl(seccomp, ctypes.c_ulong(2), struct.pack("HP", len(steps), ctypes.addressof(code))) == 0


def all_but_content(root):
    def about(path):
        found = path.lstat()
        if path.is_symlink():
            return path.readlink()
        return found.st_mode, found.st_nlink, {name: os.getxattr(path, name) for name in os.listxattr(path)}

    return {path: about(path) for path in root.rglob("*")}


@pytest.fixture
def root(workspace, request):
    """Not in /tmp, which may have no extended attributes."""
    (root := workspace / request.node.name.replace("/", "-")).mkdir()
    (root / "sub").mkdir()
    for name in ("file", "shared"):
        (root / name).write_text("older")
        (root / name).chmod(0o4751)
        os.setxattr(root / name, "user.note", b"kept")
    os.setxattr(root / "shared", "system.posix_acl_access", acl(12))
    os.setxattr(root, "system.posix_acl_default", acl(34))
    (root / "link").symlink_to("file")
    (root / "sub/link-to-link").symlink_to("../link")
    (root / "absolute").symlink_to(root / "shared")
    (root / "twin").hardlink_to(root / "shared")
    return root


@pytest.mark.parametrize("name", NAMES)
def test_a_write_changes_only_the_content(root, name):
    before, written = all_but_content(root), (root / name).stat()
    same = [each for each in NAMES if (root / each).samefile(root / name)]
    assert tools("unpack", root / name, stream=WHOLE) == 0
    assert all_but_content(root) == before
    assert [each for each in NAMES if (root / each).read_text() == "new"] == same
    assert (root / name).stat().st_mtime_ns >= written.st_mtime_ns


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("options", "cause"),
    [({"stream": WHOLE[:-1]}, errno.EPROTO), ({"stream": WHOLE, "preexec_fn": fail_every_fsync}, errno.EIO)],
    ids=["cut", "disk error"],
)
def test_one_that_fails_changes_nothing(root, name, options, cause):
    before = all_but_content(root)
    assert tools("unpack", root / name, **options) == cause
    assert (all_but_content(root), (root / name).read_text()) == (before, "older")


def test_nothing_succeeds_unless_it_is_flushed(root):
    for arguments in (
        ("unpack", root / "new"),
        ("make-directory", root / "made", "", 0),
        ("move", root / "file", root / "moved", 0),
        ("remove", root / "sub", "", 0),
    ):
        assert tools(*arguments, stream=WHOLE, preexec_fn=fail_every_fsync) == errno.EIO


def test_a_file_of_a_tree_brings_its_mode_and_goes_through_a_symlink(root, tmp_path):
    (tmp_path / "link").write_text("new")
    (tmp_path / "link").chmod(0o600)
    assert tools("unpack", root, stream=b"".join(pack(bytes(tmp_path), b".", lambda _: None, print))) == 0
    assert (root / "link").is_symlink()
    assert ((root / "file").read_text(), stat.S_IMODE((root / "file").stat().st_mode)) == ("new", 0o600)


@pytest.mark.parametrize(
    ("target", "cause"),
    [("made", 0), ("odd", errno.ELOOP), ("absent/file", errno.ENOENT), ("fifo", errno.EOPNOTSUPP)],
)
def test_a_symlink_that_leads_to_no_file_stays_too(tmp_path, target, cause):
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "odd").symlink_to(target)
    assert tools("unpack", tmp_path / "odd", stream=WHOLE) == cause
    assert (tmp_path / "odd").is_symlink()
    assert {path.name for path in tmp_path.iterdir()} == {"fifo", "odd", *["made"] * (not cause)}

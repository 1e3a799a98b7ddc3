"""How much a node promises of its store, when it holds guests, and what a pool needs of the kernel."""

import asyncio
import os
import shutil
import struct
import subprocess
import sys
from unittest import mock

import pytest

from emberbox_agent.admission.capacity import Capacity
from emberbox_agent.maintenance import store_guard
from emberbox_agent.settings import Settings
from emberbox_agent.store import usage, volume
from emberbox_local import system
from emberbox_local.shell import SEARCH_PATH
from tests.doubles.node import write_script

GIB, MIB = 1 << 30, 1 << 20
PATHS = dict.fromkeys(("data", "identity", "firecracker", "guestKernel"), "/nowhere")


@pytest.mark.parametrize(
    ("given", "size", "promised"),
    [
        ({}, 12 * GIB + 5, 80 * GIB),
        ({}, GIB, 0),
        ({"capacity": {"diskOvercommit": 1, "reservedDisk": "4Gi"}}, 12 * GIB, 8 * GIB),
        ({"quotas": {"writableDisks": "1Ti"}}, 12 * GIB, 1024 * GIB),
    ],
)
def test_what_is_promised_follows_the_store(given, size, promised):
    capacity = Capacity(Settings.model_validate(PATHS | given), list)
    capacity.follow_store(size)
    assert capacity.total.disk_mib * MIB == promised


def test_a_pool_has_no_more_than_the_filesystem_under_it(tmp_path):
    disks = {tmp_path / "store": mock.Mock(used=GIB, free=255 * GIB), tmp_path: mock.Mock(free=20 * GIB)}
    (tmp_path / usage.POOL).touch()
    with (
        mock.patch("shutil.disk_usage", disks.get),
        mock.patch.object(usage, "_unflushed", return_value=3 * GIB),
    ):
        assert usage.free(tmp_path / "store", tmp_path) == 17 * GIB
        assert usage.size(tmp_path / "store", tmp_path, held=50 * GIB) == 18 * GIB


@pytest.mark.parametrize(
    ("free", "was_short", "expected"),
    [(1000, False, False), (999, False, True), (1249, True, True), (1250, True, False)],
)
def test_a_shortage_ends_above_where_it_began(free, was_short, expected):
    assert store_guard.is_short(free, 1000, was_short) is expected


@pytest.mark.parametrize(
    ("free", "written", "guests", "expected"),
    [(900, 250, 1, False), (900, 251, 1, True), (900, 26, 10, True), (500, 0, 10, False), (499, 0, 10, True)],
)
def test_who_is_frozen_in_a_shortage(free, written, guests, expected):
    assert store_guard.must_freeze(free, 1000, written, guests) is expected


def test_a_new_pool_has_only_features_that_linux_5_10_can_mount(tmp_path, monkeypatch):
    system.require_tools()
    # As in the image, whose version turns this on unless it is told otherwise.
    real = shutil.which("mkfs.xfs", path=SEARCH_PATH)
    newer = f'case "$*" in *nrext64*) ;; *) set -- -i nrext64=1 "$@";; esac; exec {real} "$@"'
    write_script(tmp_path / "bin/mkfs.xfs", newer)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    with mock.patch.object(volume, "_mount"):
        asyncio.run(volume._try_new_pool(tmp_path / "pool", 1, tmp_path))
    with (tmp_path / "pool").open("rb") as pool:
        (incompatible,) = struct.unpack_from(">I", pool.read(512), 216)
    assert incompatible == 0b1011, "ftype, sparse inodes and bigtime"


@pytest.mark.parametrize("flag", ["nodev", "noexec"])
def test_a_store_that_cannot_hold_a_jail_is_refused_at_the_start(tmp_path, flag):
    program = (
        "import asyncio, pathlib, sys; from emberbox_agent.store import volume;"
        " asyncio.run(volume.mount_store(pathlib.Path(sys.argv[1]), 0))"
    )
    script = 'mount -t tmpfs -o "$1" tmpfs "$2" && exec "$3" -c "$4" "$2"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    ended = subprocess.run(
        [*command, flag, tmp_path, sys.executable, program], capture_output=True, text=True
    )
    assert f"is mounted {flag}, so it cannot hold a VM's jail" in ended.stderr

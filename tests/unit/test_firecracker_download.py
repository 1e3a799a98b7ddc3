"""Fetching upstream's release, from a file laid out as upstream's archive is."""

import hashlib
import io
import tarfile

import pytest

from emberbox_local.downloads import firecracker
from emberbox_local.shell import LocalError


@pytest.fixture
def archive(tmp_path, monkeypatch):
    path = tmp_path / "release.tgz"
    with tarfile.open(path, "w:gz") as tar:
        for name in ("firecracker", "jailer"):
            member = tarfile.TarInfo(f"release-v1.16.1-x86_64/{name}-v1.16.1-x86_64")
            member.size = len(name)
            tar.addfile(member, io.BytesIO(name.encode()))
    monkeypatch.setenv("EMBERBOX_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("EMBERBOX_FIRECRACKER_DIR", raising=False)
    monkeypatch.setattr(firecracker, "_RELEASE_URL", path.as_uri())
    return path


def test_the_release_is_unpacked_once(archive, monkeypatch):
    monkeypatch.setattr(firecracker, "_RELEASE_SHA256", hashlib.sha256(archive.read_bytes()).hexdigest())
    binaries = firecracker.find()
    archive.unlink()
    assert (firecracker.find(), binaries.may_run_natively) == (binaries, True)
    assert {path.name: path.read_text() for path in binaries.directory.iterdir()} == {
        "firecracker": "firecracker",
        "jailer": "jailer",
    }


def test_a_wrong_digest_is_an_error_and_no_reason_to_fall_back(archive):
    with pytest.raises(LocalError, match="it was not used"):
        firecracker.find()
    assert not list((archive.parent / "home/downloads").glob("firecracker*"))


def test_the_user_s_own_pair_comes_first_and_must_be_complete(archive, monkeypatch):
    monkeypatch.setenv("EMBERBOX_FIRECRACKER_DIR", str(archive.parent))
    (archive.parent / "firecracker").touch()
    with pytest.raises(LocalError, match="has no jailer"):
        firecracker.find()
    (archive.parent / "jailer").touch()
    assert firecracker.find().directory == archive.parent

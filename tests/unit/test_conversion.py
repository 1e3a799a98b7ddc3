"""What layers become, as erofs-utils reads it. `tests/vm/test_images.py` asks Linux about the rest."""

import gzip
import hashlib
import os
import random
import stat
import subprocess
import tarfile

import pytest

from emberbox_agent.images import rootfs
from emberbox_agent.images.conversion import reflinks
from emberbox_agent.images.conversion.__main__ import convert
from emberbox_agent.images.conversion.errors import ConversionError
from emberbox_agent.store import extents
from emberbox_local import system
from emberbox_local.shell import run
from tests.support.images import entry, layer, xattrs

MIB = 1 << 20


def symlink(name, target):
    return entry(name, type=tarfile.SYMTYPE, linkname=target)


def hard_link(name, target):
    return entry(name, type=tarfile.LNKTYPE, linkname=target)


def stored(directory, *layers):
    """Each is a list of entries, or a packed layer. Equal layers are one file, as in an OCI layout."""
    paths = []
    for each in layers:
        packed = each if isinstance(each, bytes) else gzip.compress(layer(*each), 1, mtime=0)
        paths.append(directory / hashlib.sha256(packed).hexdigest())
        paths[-1].write_bytes(packed)
    return paths


@pytest.fixture
def converted(tmp_path):
    def make(*layers, max_size=64 * MIB, max_files=2000):
        convert(tmp_path / "rootfs", max_size, max_files, stored(tmp_path, *layers))
        return tmp_path / "rootfs"

    return make


def files_in(image):
    """The content of each file, the target of each symlink, and None for each empty directory."""
    system._require({"fsck.erofs": "erofs-utils"})
    run("fsck.erofs", f"--extract={(root := image.with_name('extracted'))}", "--no-preserve", image)
    found = {}
    for name in filter(None, run("find", root, "-printf", r"%P\0").decode().split("\0")):
        if (path := root / name).is_symlink():
            found[name] = str(path.readlink())
        elif path.is_file():
            found[name] = path.read_bytes()
        elif not any(path.iterdir()):
            found[name] = None
    return found


A, B = entry("d/a", b"a"), entry("d/b", b"b")
OVERLAYS = {
    "no layer": ([], {}),
    "replaced": ([[A, B], [entry("./d/a", b"new")]], {"d/a": b"new", "d/b": b"b"}),
    "directories merge": ([[A], [entry("d/"), B]], {"d/a": b"a", "d/b": b"b"}),
    "a file over a directory": ([[A], [entry("d", b"d")]], {"d": b"d"}),
    "a directory over a symlink": (
        [[A, symlink("l", "d")], [entry("l/"), entry("l/.wh..wh..opq")]],
        {"d/a": b"a", "l": None},
    ),
    "whiteout": ([[A, B], [entry("d/.wh.a"), entry("absent/.wh.a")]], {"d/b": b"b"}),
    "whiteout of a tree": ([[A], [entry(".wh.d")]], {}),
    "whiteout of its own layer": ([[A], [B, entry(".wh.d")]], {"d/b": b"b"}),
    "whiteout of dots": ([[A], [entry("d/.wh."), entry("d/.wh.."), entry("d/.wh...")]], {"d/a": b"a"}),
    "opaque, first": ([[A], [entry("d/.wh..wh..opq"), B]], {"d/b": b"b"}),
    "opaque, last and above": ([[A], [B, entry(".wh..wh..opq")]], {"d/b": b"b"}),
    "a hard link outlives its original": ([[A], [hard_link("h", "d/a"), entry(".wh.d")]], {"h": b"a"}),
    "a hard link keeps the old content": (
        [[A, hard_link("h", "/d/a")], [entry("d/a", b"new")]],
        {"d/a": b"new", "h": b"a"},
    ),
    "through symlinks": (
        [[symlink("x/up", "../y"), symlink("y", "/d")], [entry("x/up/a", b"a")]],
        {"x/up": "../y", "y": "/d", "d/a": b"a"},
    ),
    "nothing is above the root": (
        [[symlink("l", "../../d"), entry("l/a", b"a"), entry("../../b", b"b"), entry("//c", b"c")]],
        {"l": "../../d", "d/a": b"a", "b": b"b", "c": b"c"},
    ),
    "a symlink is replaced, not followed": (
        [[A, symlink("l", "d/a")], [entry("l")]],
        {"d/a": b"a", "l": b""},
    ),
    "an empty archive": ([gzip.compress(b"")], {}),
    "no padding": ([gzip.compress(layer(A)[:513])], {"d/a": b"a"}),
    "several gzip members": (
        [gzip.compress(layer(A, B)[:700]) + gzip.compress(layer(A, B)[700:])],
        {"d/a": b"a", "d/b": b"b"},
    ),
}


@pytest.mark.parametrize(("layers", "expected"), OVERLAYS.values(), ids=OVERLAYS)
def test_what_remains(converted, layers, expected):
    assert files_in(converted(*layers)) == expected


def test_content_and_names_at_the_edges_of_blocks(converted):
    sizes = (0, 1, 4031, 4032, 4033, 4095, 4096, 4097, 8192 + 4032, MIB + 1)
    files = {f"sizes/{size}": random.Random(size).randbytes(size) for size in sizes}
    files |= {f"many/{'!n~'[number % 3] * (number % 250)}{number}": b"%d" % number for number in range(600)}
    large = entry("large", b"x", pax_headers=xattrs({"user.a": bytes(5000)}))
    image = converted([large, *(entry(*each) for each in files.items()), symlink("far", "x" * 4095)])
    assert files_in(image) == files | {"large": b"x", "far": "x" * 4095}


@pytest.mark.parametrize("form", ["gnu", "posix"])
def test_a_sparse_file(converted, tmp_path, form):
    with (tmp_path / "sparse").open("wb") as file:
        for at in (MIB, 3 * MIB):
            os.pwrite(file.fileno(), b"data", at)
    archive = run("tar", "-czS", f"--format={form}", "-C", tmp_path, "sparse")
    assert files_in(converted(archive)) == {"sparse": (tmp_path / "sparse").read_bytes()}


def test_the_bytes_depend_on_nothing_but_the_layers(tmp_path):
    """Nodes replace each other's conversions, also across releases, so think twice before a new digest."""
    dated = {"mtime": "4102444800.123456789"} | xattrs({"user.b": b"", "user.a": b"1"})
    lower = [
        entry("implied/file", b"x" * 5000, uid=70_000, gid=5, mode=0o755 | stat.S_ISUID, mtime=1_700_000_000),
        entry("dated/", pax_headers=dated),
        entry("null", type=tarfile.CHRTYPE, devmajor=1, devminor=3),
        A,
    ]
    upper = [hard_link("same", "implied/file"), symlink("link", "same"), entry("d/.wh.a"), B]
    digests = set()
    for level, env in ((1, {"TZ": "UTC"}), (9, {"TZ": "Asia/Tokyo", "LC_ALL": "C", "PYTHONUTF8": "0"})):
        layers = stored(tmp_path, *(gzip.compress(layer(*each), level) for each in (lower, upper)))
        command = [*rootfs.COMMAND, image := tmp_path / f"rootfs-{level}", tmp_path, str(MIB), "100", *layers]
        subprocess.run(command, env=os.environ | env, umask=level, check=True)
        digests.add(hashlib.sha256(image.read_bytes()).hexdigest())
    assert digests == {"f5d164b44f412ce1c81f2246ab0cb77351da33746e0b02e084ce85ddd8cb37e8"}


def test_layers_are_freed_as_they_are_read_and_what_is_removed_is_never_written(tmp_path):
    content = random.Random(0).randbytes(17 * MIB)
    twice = gzip.compress(layer(entry("a", content)), 0)
    layers = stored(
        tmp_path, twice, [hard_link("b", "a"), entry("gone", b"secret")], twice, [entry(".wh.gone")]
    )
    (watched := tmp_path / "watched").hardlink_to(layers[0])
    convert(image := tmp_path / "rootfs", 35 * MIB, 10, layers)
    assert watched.stat().st_blocks * 512 < 2 * MIB
    assert not any(path.exists() for path in layers)
    assert b"secret" not in image.read_bytes()
    assert files_in(image) == {"a": content, "b": content}


def test_images_offer_the_kernel_the_blocks_that_they_have_from_one_layer(tmp_path, monkeypatch):
    sizes = {"first": 9000, "small": 10, "removed": 8192, "no room for its tail": 8191, "last": 12288}
    base = [entry(name, random.Random(name).randbytes(size)) for name, size in sizes.items()]
    images = {
        "less": [base, [entry(".wh.first")]],
        "whole": [base],
        "other": [base[1:]],
        "new": [[entry("below", bytes(5000))], base, [entry(".wh.removed")]],
    }
    for name, layers in images.items():
        convert(tmp_path / name, MIB, 10, stored(tmp_path, *layers))
    (tmp_path / "no table").write_bytes(bytes(4096))
    offered = []

    def deduplicate(source, target, source_at, target_at, length):
        assert os.pread(source, length, source_at) == os.pread(target, length, target_at)
        offered.append(length)

    monkeypatch.setattr(extents, "deduplicate", deduplicate)
    reflinks.share(
        tmp_path / "new", [tmp_path / name for name in ("gone", "no table", "less", "whole", "other")]
    )
    assert sum(offered) == (2 + 1 + 3) * 4096


def test_only_what_remains_counts_towards_the_limits(converted):
    full = [entry("d/a", bytes(MIB)), hard_link("d/b", "d/a")]
    assert converted(full, [entry(".wh.d")], full, max_size=MIB + 4096, max_files=3)


REFUSALS = [
    ([entry("a", bytes(MIB + 1))], "too large"),
    ([entry(str(number), bytes(MIB // 8 - 1)) for number in range(8)], "too large"),
    ([entry("d/" * 101 + "a")], "too many files"),
    ([A, *(hard_link(str(number), "d/a") for number in range(100))], "too many files"),
    ([A, entry("d/a/b")], "below something that is not a directory"),
    ([entry(".")], "is not a directory"),
    ([symlink("l", "l"), entry("l/a")], "too many symlinks"),
    ([hard_link("h", "../../etc/passwd")], "hard link to a directory, or to nothing"),
    ([A, hard_link("d/h", "d")], "hard link to a directory, or to nothing"),
    ([symlink("l", "")], "symlink to nothing"),
    ([entry("n" * 256)], "too long for a name"),
    ([symlink("l", "n" * 4096)], "too long for a path"),
    ([entry("a", pax_headers={"path": "a\0b"})], "zero byte"),
    ([entry("a", uid=1 << 32)], "invalid owner"),
    ([entry("a", pax_headers={"mtime": "9" * 19})], "invalid time"),
    ([entry("a", type=tarfile.BLKTYPE, devmajor=4096)], "invalid device"),
    ([entry("a", type=b"V")], "unknown type"),
    ([entry("a", pax_headers={"GNU.sparse.map": "5,1", "GNU.sparse.size": "1"})], "invalid size"),
    ([entry("a", pax_headers=xattrs({"user.a": bytes(1 << 16)}))], "too large for an extended attribute"),
    ([entry("a", pax_headers={"comment": "x" * MIB})], "oversized header"),
    (gzip.compress(layer(A)[:1024] + b"x" * 512), "damaged header"),
    (gzip.compress(layer(entry("a", b"x" * 5000))[:2000]), "cut short"),
    (gzip.compress(layer(A))[:40], "cut short"),
    (gzip.compress(b"x" * 512), "not a valid tar archive"),
    (layer(A), "not valid gzip"),
]


@pytest.mark.parametrize(("given", "words"), REFUSALS, ids=[words for _, words in REFUSALS])
def test_a_layer_that_is_refused(converted, given, words):
    with pytest.raises(ConversionError, match=words):
        converted(given, max_size=MIB, max_files=100)


def test_attributes_cannot_fill_the_node_s_memory(tmp_path):
    heavy = xattrs({"user.a": b"x" * (MIB - 100)})
    member = gzip.compress(entry("a", pax_headers=heavy)[0].tobuf(), 1)
    kept = (gzip.compress(hard_link(str(number), "a")[0].tobuf()) for number in range(300))
    layers = stored(tmp_path, b"".join(member + each for each in kept))
    ended = subprocess.run(
        [*rootfs.COMMAND, tmp_path / "rootfs", tmp_path, str(MIB), "400", *layers], capture_output=True
    )
    assert b"more memory than images.maxFiles allows" in ended.stderr

"""What steps mean on a node: their variables, their keys in the cache, and what they copy."""

import os
import subprocess
import tarfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

import emberbox_agent
from emberbox_agent.builds import copying, entries, plan
from emberbox_agent.builds.cache import BuildCache
from emberbox_agent.builds.copying import Destination
from emberbox_agent.builds.entries import ArchiveError, Kind, parts_of
from emberbox_agent.errors import NoRoomError, StalledError
from emberbox_agent.lifecycle.sandbox.actions import _stream
from emberbox_agent.settings import Quotas, Upkeep
from emberbox_agent.store.layout import Layout
from emberbox_agent.store.manifest import Image
from emberbox_node.wire import Build
from tests.support.builds import write_tree
from tests.support.images import entry, layer

COPIER = Path(emberbox_agent.__file__).with_name("guest") / "bin/copier"
ROOTFS = {"name": "rootfs", "length": 1, "sha256": "0" * 64}
IMAGE = Image(digest="d", rootfs=ROOTFS, env=["PATH=/bin"], working_dir="/w")
SECRET = {"secretKeyRef": {"name": "a", "key": "b"}, "env": "TOKEN"}


def planned(*steps, secrets=None):
    build = Build(
        log="0" * 8 + "-0000" * 3 + "-" + "0" * 12,
        scope="s",
        stages=[{"name": "t", "image": "i", "steps": steps}],
    )
    image, position = IMAGE, plan.Position()
    for _ in steps:
        last = plan.next_step(build, position, image, secrets or {})
        image, position = last.image, last.position.model_copy(update={"layer": last.key or position.layer})
    return last


def assign(kind, name, value):
    return {kind: {"name": name, "value": value}, "expand": True}


def test_variables_users_and_directories_follow_the_steps():
    last = planned(
        assign("arg", "A", "x"),
        assign("env", "PATH", "/$A:$PATH${B:+never}"),
        {"env": {"name": "RAW", "value": "'$A'"}},
        {"workingDir": "../$A/.", "expand": True},
        {"user": "app"},
        {"run": "true", "user": "root"},
    )
    assert last.env == {"A": "x", "PATH": "/x:/bin", "RAW": "'$A'"}
    assert (last.image.env, last.image.working_dir, last.image.user) == (
        ["PATH=/x:/bin", "RAW='$A'"],
        "/x",
        "app",
    )
    assert last.title == "Step 6 of 6 (run true)"


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ([assign("env", "A", "${PATH//*a*a*a/b}")], "with a pattern"),
        ([assign("env", "A", "a" * 30000), assign("env", "B", "$A" * 10000)], "expands to more than"),
        ([assign("env", "A", "${A:-" * 5000)], "is invalid"),
        ([{"copy": {"stage": "later", "from": "a", "to": "b"}}], "no earlier stage later"),
    ],
)
def test_a_step_that_is_invalid_or_would_tie_up_the_node(steps, words):
    with pytest.raises(StalledError, match=words):
        planned(*steps)


def test_a_key_follows_all_that_the_result_can_depend_on_and_no_more():
    run = {"run": "make"}
    keys = [
        planned(run).key,
        planned(run | {"user": "app"}).key,
        planned(run | {"shell": ["bash", "-c"]}).key,
        *(planned(before, run).key for before in (run, {"user": "app"}, {"workingDir": "/x"})),
        *(planned(assign(kind, "A", value), run).key for kind in ("env", "arg") for value in "12"),
        *(
            planned(run | {"secrets": [SECRET]}, secrets=each).key
            for each in ({}, {"a/b": b""}, {"a/b": b"1"})
        ),
    ]
    assert len(set(keys)) == len(keys)
    assert planned({"cmd": ["a"]}, run | {"name": "other", "cache": False}).key == keys[0]


@pytest.fixture
def archive(tmp_path):
    """A function from entries, or an archive's bytes, to a function that reads them."""
    with (tmp_path / "archive").open("w+b", buffering=0) as file:

        def reader(*given):
            file.write(content := given[0] if isinstance(given[0], bytes) else layer(*given))
            return partial(entries.of_tar, file.fileno(), 0, len(content))

        yield reader


def link(name, target, type=tarfile.SYMTYPE):
    return entry(name, type=type, linkname=target)


TREE = [entry("./"), entry("a.txt"), entry("src/"), entry("src/b.py"), entry("src/deep/c.py"), entry("[x]")]


@pytest.mark.parametrize(
    ("source", "is_directory", "paths"),
    [
        ("a.txt", False, ["to"]),
        ("./a.txt", True, ["to/a.txt"]),
        ("[x]", True, ["to/[x]"]),
        ("src/", False, ["to", "to/b.py", "to/deep/c.py"]),
        ("src/deep", False, ["to/c.py"]),
        ("src/*", True, ["to/b.py", "to/c.py"]),
        ("**/*.py", False, ["to/b.py", "to/c.py"]),
        (".", False, ["to", "to/a.txt", "to/src", "to/src/b.py", "to/src/deep/c.py", "to/[x]"]),
    ],
)
def test_what_goes_where(archive, source, is_directory, paths):
    assert [
        each.path for each in copying.placed(archive(*TREE), source, Destination(("to",), is_directory))
    ] == paths


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ([entry("a/../../b")], "has `..`"),
        ([link("a", "/etc")], "points outside"),
        ([link("a/b", "../..")], "points outside"),
        ([link("a/up", ".."), link("b", "a/up/..")], "points outside"),
        ([link("a", "b"), entry("a/c")], "below a symlink"),
        ([link("a", "absent", tarfile.LNKTYPE)], "a file that it lacks"),
        ([entry("a", pax_headers={"comment": "x" * 100_000})], "oversized headers"),
        ([layer(entry("a", b"x" * 5000))[:2000]], "cut short"),
        ([b"\x1f\x8b" + bytes(range(256)) * 4], "not a plain tar archive"),
    ],
)
def test_a_context_that_is_refused(archive, given, words):
    with pytest.raises(ArchiveError, match=words):
        copying.require_contained(archive(*given)())


def test_symlinks_may_stay_inside_and_even_go_round(archive):
    found = list(
        archive(link("a/b", "../c"), link("c", "c"), entry("d", b"text"), link("e", "d", tarfile.LNKTYPE))()
    )
    copying.require_contained(found)
    assert (found[3].kind, found[3].offset, found[3].size) == (Kind.FILE, found[2].offset, 4)


def test_an_archive_keeps_its_capabilities_and_no_label_of_another_machine(archive):
    fields = {"security.capability": "\x01\udcff", "security.selinux": "label", "user.a": ""}
    (found,) = archive(
        entry("a", pax_headers={f"SCHILY.xattr.{name}": each for name, each in fields.items()})
    )()
    assert found.xattrs == b"security.capability\0\2\0\0\0\x01\xffuser.a\0\0\0\0\0"


def test_the_copier_exports_a_tree_and_places_it_elsewhere(tmp_path):
    source = write_tree(tmp_path / "out-1", {"bin/tool": "x" * 700_000, "empty": ""})
    (source / "bin/tool").chmod(0o4750)
    os.utime(source / "empty", (5, 5))
    xattrs = {"user.empty": b"", "user.binary": b"\0\xff"}
    for name, value in xattrs.items():
        os.setxattr(source / "empty", name, value)
    (source / "sub").mkdir()
    os.setxattr(source / "sub", "user.note", b"of a directory")
    (source / "link").symlink_to("/absent")
    target = write_tree(tmp_path / "target", {"usr/bin/old": "kept", "empty": "replaced"})
    (target / "bin").symlink_to("usr/bin")
    if tmp_path.stat().st_dev != Path("/").stat().st_dev:
        pytest.skip("the copier exports only from the root filesystem")
    with (tmp_path / "export").open("w+b") as export:
        subprocess.run([COPIER, "export", f"{tmp_path}/out-*"], stdout=export, check=True)
        to = Destination(parts_of(str(target)), True)
        chosen = copying.placed(partial(entries.of_export, export.fileno()), f"{tmp_path}/out-*", to)
        subprocess.run([COPIER, "place"], input=b"".join(_stream(export.fileno(), chosen)), check=True)
    tool, empty = (target / "usr/bin/tool").stat(), (target / "empty").stat()
    assert (tool.st_size, tool.st_mode & 0o7777, empty.st_size, empty.st_mtime) == (700_000, 0o4750, 0, 5)
    assert ((target / "bin/old").read_text(), (target / "link").readlink()) == ("kept", Path("/absent"))
    assert {name: os.getxattr(target / "empty", name) for name in xattrs} == xattrs
    assert os.getxattr(target / "sub", "user.note") == b"of a directory"


def test_the_cache_drops_what_was_used_least_recently_and_never_what_is_needed(tmp_path):
    (layout := Layout(tmp_path / "store")).create()
    settings = SimpleNamespace(quotas=Quotas(namespace_builds="3Mi", keep_free="1Mi"), upkeep=Upkeep())
    cache = BuildCache(settings, SimpleNamespace(layout=layout, free_bytes=lambda: 1 << 30))
    for age, (namespace, name) in enumerate(
        [("other", "oldest"), ("ours", "needed"), ("ours", "used"), ("ours", "idle")]
    ):
        with cache.adding(namespace, name) as path:
            path.write_bytes(os.urandom(1 << 20))
        os.utime(cache.directory(namespace, name), (age, age))
    cache.use("ours", "used")
    needed = {cache.directory("ours", "needed")}
    cache.make_room("ours", 1 << 20, needed)
    assert {each.name for each in layout.builds.glob("*/*")} == {"oldest", "needed", "used"}
    assert [each.name for each in cache.collect(needed, dry_run=False)] == ["other/oldest"]
    with pytest.raises(NoRoomError, match="namespace's 3Mi"):
        cache.make_room("ours", 3 << 20, needed)
    assert [each.name for each in layout.builds.glob("*/*")] == ["needed"]


def test_tangled_symlinks_take_bounded_work():
    detour = "a/" * 800 + "../" * 800
    links = [
        entries.Entry(Kind.SYMLINK, (f"l{n}",), 0o777, 0, 0, target=f"{detour}l{n}") for n in range(1000)
    ]
    with pytest.raises(ArchiveError, match="too tangled"):
        copying.require_contained(links)

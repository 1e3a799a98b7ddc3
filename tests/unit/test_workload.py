"""What runs in a guest, given what it inherited and its own spec."""

import pytest

from emberbox_agent.errors import StalledError
from emberbox_agent.store.blobs import Blob
from emberbox_agent.store.manifest import Image, Launch, Workload
from emberbox_agent.workload import spec
from emberbox_api.workload import GuestSpec, Hooks

IMAGE = Image(
    digest="sha256:0",
    rootfs=Blob(name="rootfs", length=0, sha256="0" * 64),
    user="app",
    env=["A=1=2", "B=image"],
    entrypoint=["serve"],
    cmd=["--quiet"],
)
INHERITED = spec.of_image(IMAGE)
FROM_SECRET = {"env": [{"name": "B", "valueFrom": {"secretKeyRef": {"name": "login", "key": "token"}}}]}


def start(fields, values=None, inherited=INHERITED, image=IMAGE):
    return spec.at_start(inherited, GuestSpec.model_validate(fields), image, values or {})


@pytest.mark.parametrize(
    ("fields", "values", "env"),
    [
        ({}, {}, {"A": "1=2", "B": "image"}),
        ({"env": [{"name": "B", "value": "own"}, {"name": "C"}]}, {}, {"A": "1=2", "B": "own", "C": ""}),
        (FROM_SECRET, {"B": b"secret"}, {"A": "1=2", "B": "secret"}),
        (FROM_SECRET, {}, {"A": "1=2", "B": "image"}),
    ],
)
def test_its_own_variables_are_laid_over_those_it_inherited(fields, values, env):
    assert start(fields, values).env == env


def test_a_copy_keeps_its_ancestors_commands_as_they_were_started():
    parent = start({"runEntrypoint": True})
    child = start({"command": ["test"], "user": "root", "workingDir": "/srv"}, inherited=parent)
    assert child.commands == [
        Launch(argv=["serve", "--quiet"], user="app", working_dir=""),
        Launch(argv=["test"], user="root", working_dir="/srv"),
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((FROM_SECRET, {"B": b"\xff"}), "not UTF-8 text"),
        ((FROM_SECRET, {"B": b"a\0b"}), "not UTF-8 text"),
        ((FROM_SECRET, {"B": b"x" * (128 << 10)}), "longer than"),
        (({"command": ["a"]}, {}, Workload(commands=start({"command": ["a"]}).commands * 64)), "the limit"),
        (({"runEntrypoint": True}, {}, INHERITED, Image(digest="", rootfs=IMAGE.rootfs)), "no entrypoint"),
    ],
)
def test_what_cannot_start_stalls(arguments, message):
    with pytest.raises(StalledError, match=message):
        start(*arguments)


@pytest.mark.parametrize(
    ("edit", "deferred"),
    [
        ({}, []),
        ({"hooks": {"afterRestore": ["true"]}}, []),
        ({"user": None, "command": ["a"]}, ["command", "user"]),
    ],
)
def test_some_edits_wait_for_a_cold_boot(edit, deferred):
    applied = spec.fixed_part(GuestSpec(user="app"))
    assert spec.deferred(GuestSpec.model_validate({"user": "app"} | edit), applied) == deferred


def test_hooks_follow_the_spec_at_once_and_are_otherwise_inherited():
    inherited, own = Workload(hooks=Hooks(after_restore=["old"])), Hooks(after_restore=["new"])
    assert spec.with_live_fields(INHERITED, inherited, GuestSpec()).hooks == inherited.hooks
    assert spec.with_live_fields(INHERITED, inherited, GuestSpec(hooks=own)).hooks == own

"""E2B's `Template`, its names and tags, and its default templates."""

from concurrent.futures import ThreadPoolExecutor

import e2b
import pytest
from e2b import Sandbox, Template

from tests.support.builds import write_tree
from tests.support.e2b import call, new_key, point_at
from tests.support.tenant import BUSYBOX, manifest
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def key(cluster, tenant, monkeypatch):
    point_at(monkeypatch, cluster, key := new_key(tenant))
    return key


def saying(word, **options):
    return Template(**options).from_image(BUSYBOX["image"]).run_cmd(f"echo {word} > /value")


def build(template, name, **options):
    said = []
    info = Template.build(
        template, name, memory_mb=128, on_build_logs=lambda each: said.append(each.message), **options
    )
    return info, said


def value_in(tenant, template):
    with Sandbox.create(template) as sandbox:
        return tenant.guest(sandbox.get_info().name).read("value")


def test_builds_take_over_their_tags_once_they_are_ready(tenant):
    one, said = build(saying("one"), "My_App", tags=["default", "v1"])
    assert "Step 5 of 5 (RUN echo one > /value)" in said
    two, _ = build(saying("two"), "my_app")
    with pytest.raises(e2b.BuildException, match=r"\(RUN exit 3\) exited with 3") as failure:
        build(saying("three").run_cmd("exit 3"), "my_app")
    assert "exit 3" in str(failure.traceback[-1].statement)
    assert [value_in(tenant, each) for each in ("my_app", "my_app:v1", f"my_app:{one.build_id}")] == [
        "two",
        "one",
        "one",
    ]

    assert Template.assign_tags("my_app:v1", "default").build_id == one.build_id
    Template.remove_tags("my_app", "v1")
    assert [(each.tag, each.build_id) for each in Template.get_tags("my_app")] == [("default", one.build_id)]
    builds = {each.build_id: each.status.value for each in Template.list_builds("my_app").next_items()}
    assert (builds.pop(one.build_id), builds.pop(two.build_id), *builds.values()) == (
        "ready",
        "ready",
        "error",
    )
    assert Template.get_info("my_app").default_build.memory_mb == 128
    assert [each.names for each in Template.list().next_items()] == [["my_app"]]

    _, said = build(saying("one"), "my_app")
    assert not [each for each in said if each.startswith("Step")]
    eventually(lambda: len(tenant.list("checkpoint")) == 2)
    build(Template().from_template("my_app").run_cmd("echo more >> /value"), "child")
    assert value_in(tenant, "child") == "one\nmore"
    assert [Template.delete("my_app"), Template.exists("my_app"), Template.exists("child")] == [
        True,
        False,
        True,
    ]


def test_files_are_uploaded_once_and_only_with_a_signature(cluster, tenant, key, tmp_path):
    write_tree(tmp_path, {"src/a": "a"})
    template = saying("one", file_context_path=tmp_path).copy("src", "/app", user="0")
    assert ["Uploaded 'src'" in build(template, name)[1] for name in ("a", "b")] == [True, False]
    (tmp_path / "src/link").symlink_to("/etc/passwd")
    with pytest.raises(e2b.FileUploadException, match="400"):
        build(template, "c")

    path = call(cluster, key, "GET", "/templates/a/files/00")[1]["url"].removeprefix(
        cluster.control_plane.public_url
    )
    assert call(cluster, "", "PUT", path.replace(tenant.namespace, "default"), b"data")[0] == 401
    status, answer = call(cluster, "", "PUT", path, b"\x1f\x8b broken")
    assert (status, "malformed" in answer["message"]) == (400, True)


def test_what_cannot_be_built_says_why(tenant):
    tenant.apply(manifest("Checkpoint", "applied", source={"sandbox": "absent"}))
    for template, name, words in [
        (saying("a"), "applied", "was not made through this API"),
        (saying("a"), "a b", "A name has"),
        (Template().from_image("emberbox.local/absent"), "a", "Cannot pull"),
        (Template().from_image("private", "user", "password"), "a", "does not support fromImageRegistry"),
        (Template().from_template("absent"), "a", "There is no Checkpoint"),
    ]:
        with pytest.raises(e2b.BuildException, match=words):
            build(template, name)
    eventually(lambda: len(tenant.list("checkpoint")) == 1)


def test_a_snapshot_s_name_can_have_a_tag_and_be_used_again(cluster, tenant, key):
    build(saying("zero"), "app")
    sandbox = Sandbox.create("app")
    for word, name in (("one", "Saved"), ("two", "saved:v_2"), ("three", "saved")):
        tenant.guest(sandbox.get_info().name).write("value", word)
        assert sandbox.create_snapshot(name).snapshot_id == name.lower()
    assert sorted(each.snapshot_id for each in sandbox.list_snapshots().next_items()) == [
        "saved",
        "saved:v_2",
    ]
    assert [value_in(tenant, each) for each in ("saved", "saved:v_2")] == ["three", "two"]
    for what in ("snapshots", "fork"):
        assert "every password and key" in str(
            call(cluster, key, "POST", f"/sandboxes/{sandbox.sandbox_id}/{what}", {})[1]
        )
    assert [Sandbox.delete_snapshot("saved") for _ in range(2)] == [True, False]
    assert value_in(tenant, "saved:v_2") == "two"


def test_a_namespace_gets_base_once_and_in_any_size(cluster, tenant, busybox_layout):
    cluster.registry.push("python", busybox_layout)
    with ThreadPoolExecutor() as threads:
        sandboxes = list(threads.map(lambda _: Sandbox.create(memory_mb=128), range(2)))
    assert [each["metadata"]["name"] for each in tenant.list("checkpoint")] == ["base-1x128"]
    assert [each.get_info().memory_mb for each in sandboxes] == [128, 128]
    build(saying("mine"), "base")
    assert value_in(tenant, None) == "mine"


def test_asking_about_a_build_deletes_nothing_that_was_applied(cluster, tenant, key):
    login = {"imagePullSecrets": [{"name": "absent"}]}
    tenant.apply(manifest("Checkpoint", "mine", source={"template": BUSYBOX | login}))
    uid = tenant.wait("mine", "SecretNotFound", kind="checkpoint")["metadata"]["uid"]
    assert call(cluster, key, "GET", f"/templates/mine/builds/{uid}/status")[1]["status"] == "error"
    assert "deletionTimestamp" not in tenant.get("mine", "checkpoint")["metadata"]


def test_a_build_in_the_background_and_the_rarer_methods(tenant):
    info = Template.build_in_background(saying("one"), "app", memory_mb=128)
    eventually(lambda: Template.get_build_status(info).status.value == "ready")
    guest = tenant.guest((sandbox := Sandbox.create("app")).get_info().name)
    guest.remember("value", "volatile")
    assert sandbox.beta_pause()
    Sandbox.connect(sandbox.sandbox_id, on_resume="reboot")
    assert (guest.recall("value"), guest.read("value")) == (None, "one")
    with pytest.raises(e2b.SandboxException, match="does not support"):
        sandbox.set_paused_retention(3600)

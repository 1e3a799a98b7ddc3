"""What users can rely on, said once and run twice: on the Firecracker double, and on real Firecracker.

`source` is where a test's first sandbox comes from. Where a test does not need a cold boot, the VM tests
restore it from one checkpoint.
"""

import pytest

from emberbox.errors import EmberboxError
from tests.support import nodes
from tests.support.tenant import BUSYBOX, CRASH, SMALL, condition, manifest
from tests.support.waiting import eventually


def vmm_count(cluster):
    return sum(len(node.vmm_pids()) for node in cluster.nodes)


def node_of(cluster, body):
    return next(node for node in cluster.nodes if node.name == body["status"]["nodeName"])


class States:
    def test_five_pauses_keep_every_file_and_every_value_in_ram(self, cluster, tenant, source):
        guest = tenant.sandbox("dev", source)
        for cycle in range(5):
            guest.remember(f"value{cycle}", cycle)
            guest.write(f"file{cycle}", cycle)
            paused = tenant.set_state("dev", "Paused")
            assert vmm_count(cluster) == 0
            assert condition(paused, "Running")["status"] == "False"
            stored = nodes.manifest(node_of(cluster, paused), paused["status"]["checkpoint"]["id"])
            assert stored["snapshotType"] == "Diff"
            assert "checkpoint" not in tenant.set_state("dev", "Running")["status"]
            for earlier in range(cycle + 1):
                assert (guest.recall(f"value{earlier}"), guest.read(f"file{earlier}")) == (str(earlier),) * 2

    def test_stopping_keeps_the_disk_and_gives_up_the_memory(self, cluster, tenant, source):
        guest = tenant.sandbox("dev", source)
        guest.remember("value", "in-ram")
        guest.write("file", "never-flushed")
        tenant.set_state("dev", "Stopped")
        assert vmm_count(cluster) == 0
        tenant.set_state("dev", "Running")
        assert (guest.recall("value"), guest.read("file")) == (None, "never-flushed")

    def test_paused_to_stopped_and_stopped_to_paused(self, cluster, tenant, source):
        guest = tenant.sandbox("dev", source)
        guest.write("file", "never-flushed")
        tenant.set_state("dev", "Paused")
        assert "checkpoint" not in tenant.set_state("dev", "Stopped")["status"]
        assert tenant.set_state("dev", "Paused")["status"]["checkpoint"]["bytes"] > 0
        assert vmm_count(cluster) == 0
        tenant.set_state("dev", "Running")
        assert guest.read("file") == "never-flushed"

    @pytest.mark.parametrize("state", ["Paused", "Stopped"])
    def test_a_new_sandbox_can_begin_at_rest(self, cluster, tenant, state):
        guest = tenant.sandbox("dev", state=state)
        status = tenant.get("dev")["status"]
        assert vmm_count(cluster) == 0
        assert status["imageDigest"].startswith("sha256:")
        assert ("checkpoint" in status) == (state == "Paused")
        tenant.set_state("dev", "Running")
        assert guest.hostname() == "dev"

    @pytest.mark.parametrize(("state", "recalled"), [("Paused", "in-ram"), ("Stopped", None)])
    def test_a_fork_can_begin_at_rest(self, cluster, tenant, source, state, recalled):
        parent = tenant.sandbox("parent", source)
        parent.remember("value", "in-ram")
        parent.write("file", "never-flushed")
        child = tenant.sandbox("child", {"sandbox": "parent"}, state=state)
        assert vmm_count(cluster) == 1
        tenant.set_state("child", "Running")
        assert (child.recall("value"), child.read("file")) == (recalled, "never-flushed")

    def test_the_last_of_twenty_hasty_changes_wins(self, cluster, tenant, source):
        guest = tenant.sandbox("dev", source)
        guest.remember("value", "kept")
        for _ in range(10):
            tenant.patch("dev", state="Paused")
            tenant.patch("dev", state="Running")
        tenant.wait("dev", "Running")
        assert (guest.recall("value"), vmm_count(cluster)) == ("kept", 1)

    def test_new_resources_wait_for_a_cold_boot_and_say_so(self, tenant):
        tenant.sandbox("dev")
        tenant.patch("dev", resources={"memory": "192Mi", "disk": "128Mi"})
        waiting = tenant.wait("dev", "Running")
        assert waiting["status"]["resources"] == {"cpu": 1, **SMALL}
        assert "next cold boot" in condition(waiting, "Ready")["message"]
        tenant.set_state("dev", "Stopped")
        booted = tenant.set_state("dev", "Running")
        assert booted["status"]["resources"] == {"cpu": 1, "memory": "192Mi", "disk": "128Mi"}
        assert condition(booted, "Ready")["message"] == ""

    @pytest.mark.parametrize("way_out", ["Stopped", "ColdBoot"])
    def test_a_guest_that_crashes_fails_and_keeps_its_disk(self, cluster, tenant, source, way_out):
        guest = tenant.sandbox("dev", source)
        guest.write("file", "kept")
        guest.run("sync")
        with pytest.raises(EmberboxError, match="the VM has ended"):
            guest.run(*CRASH)
        failed = tenant.wait("dev", "VMLost")
        assert (failed["status"]["phase"], condition(failed, "Stalled")["status"]) == ("Failed", "True")
        assert not condition(failed, "Reconciling")
        if way_out == "Stopped":
            tenant.set_state("dev", "Stopped")
            running = tenant.set_state("dev", "Running")
        else:
            tenant.patch("dev", onMemoryLoss="ColdBoot")
            running = tenant.wait("dev", "Running")
            eventually(lambda: "MemoryLost" in dict(tenant.events("dev")))
        assert (guest.read("file"), running["status"]["restarts"]) == ("kept", int(way_out == "ColdBoot"))


class Copies:
    @pytest.mark.parametrize("state", ["Running", "Paused"])
    def test_forks_start_alike_and_then_go_their_own_ways(self, tenant, source, state):
        parent = tenant.sandbox("parent", source)
        parent.remember("value", "inherited")
        tenant.set_state("parent", state)
        tenant.apply(*(manifest("Sandbox", name, source={"sandbox": "parent"}) for name in ("left", "right")))
        for name in ("left", "right"):
            lineage = tenant.wait(name, "Running")["status"]["lineage"]
            assert lineage["parent"] == {
                "kind": "Sandbox",
                "name": "parent",
                "uid": tenant.get("parent")["metadata"]["uid"],
            }
            assert (tenant.guest(name).recall("value"), tenant.guest(name).hostname()) == ("inherited", name)
            tenant.guest(name).remember("value", name)
            tenant.guest(name).write("file", name)
        assert tenant.get("parent")["status"]["phase"] == state
        tenant.set_state("parent", "Running")
        seen = [
            (tenant.guest(name).recall("value"), tenant.guest(name).read("file"))
            for name in ("parent", "left", "right")
        ]
        assert seen == [("inherited", None), ("left", "left"), ("right", "right")]
        assert "every password" in eventually(lambda: dict(tenant.events("left")).get("Copied"))

    def test_a_copy_needs_no_ancestor(self, tenant, source):
        tenant.sandbox("parent", source).remember("value", "captured")
        tenant.checkpoint("kept", "parent")
        tenant.guest("parent").remember("value", "too-late")
        tenant.kubectl("delete", "sandbox", "parent")
        tenant.sandbox("child", {"checkpoint": "kept"})
        tenant.kubectl("delete", "checkpoint", "kept")
        grandchild = tenant.sandbox("grandchild", {"sandbox": "child"})
        tenant.kubectl("delete", "sandbox", "child")
        tenant.set_state("grandchild", "Paused")
        tenant.set_state("grandchild", "Running")
        assert grandchild.recall("value") == "captured"

    def test_objects_applied_in_the_wrong_order_wait_and_then_converge(self, tenant, source):
        tenant.apply(manifest("Sandbox", "last", source={"checkpoint": "middle"}))
        waiting = tenant.wait("last", "SourceNotFound")
        assert waiting["status"]["phase"] == "Pending"
        assert "no Checkpoint middle" in condition(waiting, "Reconciling")["message"]
        tenant.apply(manifest("Checkpoint", "middle", source={"sandbox": "first"}))
        tenant.wait("middle", "SourceNotFound", kind="checkpoint")
        tenant.wait("last", "SourceNotReady")
        tenant.apply(manifest("Sandbox", "first", source=source))
        tenant.wait("last", "Running")
        assert tenant.guest("last").hostname() == "last"

    def test_a_stopped_sandbox_can_be_forked_and_its_memory_is_waited_for(self, tenant):
        tenant.sandbox("parent", state="Stopped")
        assert tenant.sandbox("child", {"sandbox": "parent"}).hostname() == "child"
        tenant.apply(manifest("Checkpoint", "full", source={"sandbox": "parent"}))
        message = condition(tenant.wait("full", "SourceNotReady", "checkpoint"), "Ready")["message"]
        assert "parent is Stopped" in message
        tenant.set_state("parent", "Running")
        tenant.wait("full", "Ready", "checkpoint")


class Deletion:
    """The `tenant` fixture checks, after every test, that deleting everything leaves nothing on any node."""

    @pytest.mark.parametrize(
        ("state", "then"),
        [
            ("Running", None),
            ("Running", "Paused"),
            ("Running", "Stopped"),
            ("Paused", None),
            ("Paused", "Running"),
            ("Stopped", None),
        ],
        ids=["Running", "Pausing", "Stopping", "Paused", "Resuming", "Stopped"],
    )
    def test_in_any_phase(self, tenant, source, state, then, is_clean):
        tenant.sandbox("dev", source, state=state)
        if then:
            tenant.patch("dev", state=then)
        tenant.kubectl("delete", "sandbox", "dev")
        is_clean()

    def test_while_creating(self, tenant, is_clean):
        tenant.apply(manifest("Sandbox", "dev", source=BUSYBOX, resources=SMALL))
        eventually(lambda: tenant.get("dev")["status"].get("nodeName"))
        tenant.kubectl("delete", "sandbox", "dev")
        is_clean()

    def test_with_a_damaged_checkpoint(self, cluster, tenant, source, is_clean):
        tenant.sandbox("dev", source)
        paused = tenant.set_state("dev", "Paused")
        node = node_of(cluster, paused)
        directory = nodes.checkpoint_directory(node, paused["status"]["checkpoint"]["id"])
        node.run(f"rm -f {directory}/manifest.json {directory}/memory")
        tenant.patch("dev", state="Running")
        assert condition(tenant.wait("dev", "CheckpointCorrupt"), "Stalled")["status"] == "True"
        tenant.kubectl("delete", "sandbox", "dev")
        is_clean()

    @pytest.mark.slow
    def test_of_a_whole_namespace(self, new_tenant, is_clean):
        tenant = new_tenant()
        tenant.sandbox("dev")
        tenant.checkpoint("kept", "dev")
        tenant.sandbox("fork", {"sandbox": "dev"}, state="Paused")
        tenant.apply(manifest("Sandbox", "waiting", source={"sandbox": "absent"}))
        tenant.kubectl("delete", "namespace", tenant.namespace)
        is_clean()


class Pulls:
    def test_a_failed_pull_shows_the_answer_and_is_tried_again(self, cluster, tenant, busybox_layout):
        name = f"{tenant.namespace}/late"
        tenant.apply(
            manifest(
                "Sandbox", "dev", source={"image": f"emberbox.local/{name}"}, resources=SMALL, state="Stopped"
            )
        )
        failing = tenant.wait("dev", "ImagePullFailed")
        message = condition(failing, "Ready")["message"]
        assert ("manifest unknown" in message, "parsing" in message) == (True, False)
        assert (failing["status"]["phase"], condition(failing, "Reconciling")["status"]) == (
            "Pending",
            "True",
        )
        eventually(lambda: "ImagePullFailed" in dict(tenant.events("dev")))
        cluster.registry.push(name, busybox_layout)
        tenant.wait("dev", "Stopped")

"""Commands, variables, files, hooks and probes over a sandbox's life."""

import pytest

from tests.support.tenant import BUSYBOX, SMALL, condition, manifest
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

SECRET = "s3cr3t-b4c0ffee"


def noting(word, name="notes"):
    return ["sh", "-c", f"echo {word} >> /{name}"]


def from_key(kind, name, key, **more):
    return {"valueFrom": {f"{kind}KeyRef": {"name": name, "key": key, **more}}}


def ready_message(body):
    return condition(body, "Ready")["message"]


def test_a_command_runs_at_each_cold_boot_and_its_exit_code_shows(tenant):
    guest = tenant.sandbox("dev", command=noting("ran"))
    tenant.kubectl("wait", "--for=condition=Completed", "sandbox/dev")
    assert tenant.set_state("dev", "Paused")["status"]["exitCode"] == 0
    tenant.set_state("dev", "Running")
    assert guest.read("notes") == "ran"
    tenant.set_state("dev", "Stopped")
    tenant.set_state("dev", "Running")
    assert guest.read("notes").split() == ["ran", "ran"]

    tenant.patch("dev", command=["exit", "3"], env=[{"name": "A", "value": "b"}], user=7)
    waiting = tenant.wait("dev", "Running")
    assert "next cold boot: spec.command, spec.env, spec.user." in ready_message(waiting)
    assert guest.run("printenv", "A").exit_code == 1
    tenant.set_state("dev", "Stopped")
    assert ready_message(tenant.set_state("dev", "Running")) == ""
    eventually(lambda: tenant.get("dev")["status"].get("exitCode") == 3)
    assert (condition(tenant.get("dev"), "Completed")["reason"], guest.sh("printenv A")) == ("Failed", "b")
    eventually(lambda: ("CommandFailed", "The command exited with 3.") in tenant.events("dev"))


def test_a_copy_adds_to_what_it_inherits_and_needs_no_ancestor_for_it(tenant):
    env = [{"name": "KEPT", "value": "old"}, {"name": "CHANGED", "value": "old"}]
    hooks = {"afterRestore": noting("restored", "hooks")}
    files = [{"path": "/first", "content": "1"}]
    tenant.sandbox("parent", command=noting("parent"), env=env, files=files, hooks=hooks).write(
        "first", "edited"
    )
    own = {"env": [{"name": "CHANGED", "value": "new"}], "files": [{"path": "/second", "content": "2"}]}
    child = tenant.sandbox("child", {"sandbox": "parent"}, command=noting("child"), **own)
    assert tenant.sandbox("plain", {"sandbox": "parent"}, hooks={}).read("hooks") is None
    tenant.sandbox("patched", {"sandbox": "parent"}, state="Paused")
    tenant.patch("patched", hooks={"afterRestore": None})
    tenant.set_state("patched", "Running")
    assert tenant.guest("patched").read("hooks") == "restored"
    tenant.kubectl("delete", "sandbox", "parent")
    assert (child.read("notes").split(), child.read("hooks")) == (["parent", "child"], "restored")

    child.write("second", "edited")
    tenant.set_state("child", "Stopped")
    tenant.set_state("child", "Running")
    assert child.read("notes").split() == ["parent", "child", "parent", "child"]
    assert [child.sh(f"printenv {name}") for name in ("KEPT", "CHANGED")] == ["old", "new"]
    assert [child.read(name) for name in ("first", "second", "hooks")] == ["edited", "edited", "restored"]


def test_values_are_waited_for_read_only_at_a_start_and_shown_nowhere(cluster, tenant):
    env = [
        {"name": "TOKEN", **from_key("secret", "login", "token")},
        {"name": "EXTRA", **from_key("secret", "absent", "key", optional=True)},
    ]
    files = [{"path": "/settings", **from_key("configMap", "app", "settings")}]
    files += [{"path": "/key", **from_key("secret", "login", "token")}]
    hooks = {"beforeCapture": ["printenv", "TOKEN"]}
    tenant.apply(
        manifest("Sandbox", "dev", source=BUSYBOX, resources=SMALL, env=env, files=files, hooks=hooks)
    )
    waiting = tenant.wait("dev", "SecretNotFound")
    assert (waiting["status"]["phase"], "no Secret login" in ready_message(waiting)) == ("Pending", True)
    assert [node.vmm_pids() for node in cluster.nodes] == [[], []]
    tenant.kubectl("create", "configmap", "app", "--from-literal=other=1")
    tenant.kubectl("create", "secret", "generic", "login", f"--from-literal=token={SECRET}")
    assert "ConfigMap app has no key settings" in ready_message(tenant.wait("dev", "ConfigMapNotFound"))
    tenant.kubectl("patch", "configmap", "app", "-p", '{"data": {"settings": "x=1"}}')
    tenant.wait("dev", "Running")

    tenant.kubectl("delete", "secret/login", "configmap/app")
    tenant.set_state("dev", "Paused")
    fork = tenant.sandbox("fork", {"sandbox": "dev"})
    tenant.set_state("dev", "Running")
    for guest in (tenant.guest("dev"), fork):
        assert [guest.sh("printenv TOKEN"), guest.read("key"), guest.read("settings")] == [
            SECRET,
            SECRET,
            "x=1",
        ]
        assert guest.run("printenv", "EXTRA").exit_code == 1
    tenant.set_state("dev", "Stopped")
    tenant.patch("dev", state="Running")
    tenant.wait("dev", "SecretNotFound")
    tenant.kubectl("create", "secret", "generic", "login", "--from-literal=token=rotated")
    tenant.wait("dev", "Running")
    assert (tenant.guest("dev").sh("printenv TOKEN"), tenant.guest("dev").read("key")) == ("rotated", SECRET)

    logs = "".join(log.read_text() for log in (cluster.dir.path / "logs").iterdir())
    assert "opens exec" in logs
    assert SECRET not in logs + tenant.kubectl("get", "sandboxes,events", "-o", "json")


def test_a_value_that_cannot_be_a_variable_is_named_and_not_shown(tenant):
    tenant.apply({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "raw"}, "data": {"key": "/wBh"}})
    tenant.apply(
        manifest("Sandbox", "dev", source=BUSYBOX, env=[{"name": "RAW", **from_key("secret", "raw", "key")}])
    )
    assert ready_message(tenant.wait("dev", "SetupFailed")).startswith("The variable RAW is not UTF-8")


def test_a_user_that_the_guest_lacks_stalls_it_until_the_spec_is_mended(tenant):
    tenant.apply(manifest("Sandbox", "dev", source=BUSYBOX, resources=SMALL, user="nosuch"))
    stalled = tenant.wait("dev", "SetupFailed")
    assert "'nosuch' is not in the guest's /etc/passwd" in condition(stalled, "Stalled")["message"]
    tenant.patch("dev", user=None)
    tenant.set_state("dev", "Stopped")
    tenant.set_state("dev", "Running")


def test_a_failing_hook_holds_up_its_own_step_and_nothing_else(tenant):
    guest = tenant.sandbox("dev", hooks={"beforeCapture": ["exit", "4"], "afterRestore": ["exit", "5"]})
    tenant.patch("dev", state="Paused")
    refused = tenant.wait("dev", "HookFailed")
    assert "beforeCapture failed: it exited with 4" in ready_message(refused)
    guest.remember("value", "kept")
    tenant.patch("dev", hooks={"beforeCapture": noting("captured")})
    tenant.wait("dev", "Paused")

    tenant.patch("dev", state="Running")
    gated = tenant.wait("dev", "HookFailed")
    assert (gated["status"]["phase"], condition(gated, "Running")["status"]) == ("Resuming", "False")
    assert "afterRestore failed" in tenant.attempt("sandbox", "exec", "dev", "--", "true").stderr
    tenant.set_state("dev", "Paused")
    tenant.patch("dev", hooks={"afterRestore": noting("restored")})
    tenant.set_state("dev", "Running")
    assert (guest.read("notes").split(), guest.recall("value")) == (["captured", "restored"], "kept")


def test_a_probe_gates_ready_and_a_first_pause_but_not_commands(tenant):
    probe = {"exec": {"command": ["cat", "/warm"]}}
    for name, state in (("running", "Running"), ("paused", "Paused")):
        tenant.apply(
            manifest("Sandbox", name, source=BUSYBOX, resources=SMALL, state=state, readinessProbe=probe)
        )
        eventually(lambda name=name: "it exited with 1" in ready_message(tenant.wait(name, "ProbePending")))
        assert condition(tenant.get(name), "Running")["status"] == "True"
        tenant.guest(name).write("warm", "yes")
        tenant.wait(name, state)
    tenant.patch("running", readinessProbe={"exec": {"command": ["exit", "1"]}})
    tenant.wait("running", "ProbePending")
    tenant.set_state("running", "Paused")
    assert "Warning" not in tenant.kubectl("get", "events")

"""`kubectl sandbox`. A few commands go through kubectl, and the rest run in the test's own process."""

import json
import subprocess

import pytest
import yaml

from tests.support import plugin
from tests.support.tenant import BUSYBOX, manifest
from tests.support.terminal import Terminal
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def test_each_command_returns_when_it_is_done(tenant):
    tenant.sandbox("dev").remember("value", "kept")
    for command, phase in (("pause", "Paused"), ("resume", "Running")):
        assert tenant.kubectl("sandbox", command, "dev") == f"sandbox.emberbox.dev/dev {phase.lower()}\n"
        assert tenant.get("dev")["status"]["phase"] == phase

    forked = plugin.attempt(tenant, "fork", "dev", "--as", "child")
    assert (forked.stdout, "every password and key" in forked.stderr) == (
        "sandbox.emberbox.dev/child forked from dev\n",
        True,
    )
    assert tenant.kubectl("sandbox", "exec", "child", "--", "cat", "/dev/shm/value") == "kept\n"
    assert "ownerReferences" not in tenant.get("child")["metadata"]

    checkpoint = plugin.run(tenant, "checkpoint", "dev").split()[0].partition("/")[2]
    assert checkpoint.startswith("dev-")
    assert tenant.get(checkpoint, "checkpoint")["status"]["phase"] == "Ready"

    plugin.run(tenant, "stop", "sandbox.emberbox.dev/child")
    assert tenant.get("child")["status"]["phase"] == "Stopped"
    plugin.run(tenant, "delete", "sandbox/dev", "child")
    assert tenant.kubectl("get", "sandboxes", "-o", "name") == ""


MISTAKES = [
    (["pause", "absent"], '"absent" not found'),
    (["exec", "absent", "--", "true"], '"absent" not found'),
    (["delete", ".."], "'..' is not a name"),
    (["delete"], "give either names, or -l"),
    (["exec", "dev", "--", "true"], "dev is Stopped, not Running"),
    (["exec", "dev", "--timeout=-1", "--", "true"], "greater than 0"),
    (["exec", "dev", "-e", "A", "--", "true"], "needs the form NAME=VALUE"),
    (["checkpoint", "dev"], "dev is Stopped and has no memory to copy"),
    (["connect", "dev"], "`kubectl sandbox start dev` boots it"),
    (["start", "absent"], "give --image or --from"),
    (["start", "new", "--image=busybox", "--memory=512"], "give a number and a unit"),
    (["upload", "dev", "/absent", "/"], "/absent: No such file or directory"),
    (["download", "dev", "/file", "/absent/file"], "/absent: No such file or directory"),
    (["port-forward", "dev", "80:http"], "is not PORT or LOCAL:PORT"),
    (["port-forward", "dev", "8080"], "dev is Stopped, not Running"),
    (["kill", "dev", "123"], "id: String should match"),
    (["pause", "dev", "--kubeconfig=/absent"], "cannot use the kubeconfig"),
    (["pause", "dev", "--context=absent"], "cannot use the kubeconfig"),
]


def test_a_mistake_gets_one_line_that_names_it(tenant):
    tenant.sandbox("dev", state="Stopped")
    for arguments, cause in MISTAKES:
        result = plugin.attempt(tenant, *arguments)
        assert (result.returncode, result.stderr[:7], result.stderr.count("\n")) == (1, "error: ", 1), result
        assert cause in result.stderr
    through_kubectl = tenant.attempt("sandbox", *arguments)
    assert (through_kubectl.returncode, through_kubectl.stderr) == (1, result.stderr)


def test_a_wait_shows_the_reason_and_has_an_end(cluster, tenant, busybox_layout):
    tenant.apply(
        manifest("Sandbox", "dev", source=BUSYBOX, readinessProbe={"exec": {"command": ["exit", "3"]}})
    )
    tenant.wait("dev", "ProbePending")
    result = plugin.attempt(tenant, "resume", "dev", "--wait=1")
    assert result.returncode == 1
    assert result.stderr.startswith("dev: ProbePending: ")
    assert "stopped waiting for Sandbox dev after 1 s (ProbePending" in result.stderr

    result = plugin.attempt(tenant, "start", "other", f"--image=emberbox.local/{tenant.namespace}")
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("error: Sandbox other: ImagePullFailed: Cannot pull")
    cluster.registry.push(tenant.namespace, busybox_layout)
    plugin.run(tenant, "start", "other", "-d")


def test_start_creates_a_sandbox_or_starts_the_one_that_exists(tenant):
    flags = ("--image=emberbox.local/busybox", "--memory=128Mi", "--disk=64Mi", "-e", "A=b=c")
    assert plugin.run(tenant, "start", "dev", *flags, "-d") == "sandbox.emberbox.dev/dev running\n"
    plugin.run(tenant, "stop", "dev")
    started = json.loads(plugin.run(tenant, "start", "dev", "-e", "B=2", "-o", "json"))
    assert (started["status"]["phase"], started["status"]["resources"]["memory"]) == ("Running", "128Mi")
    assert [tenant.guest("dev").sh(f"printenv {name}") for name in "AB"] == ["b=c", "2"]
    assert "with another source" in plugin.attempt(tenant, "start", "dev", "--from=base").stderr


def test_a_dry_run_changes_nothing_and_its_manifest_can_be_applied(tenant):
    flags = ("--image=emberbox.local/busybox", "--cpu=2", "--label=a=b", "--dry-run=client", "-o", "yaml")
    text = plugin.run(tenant, "start", "dev", *flags, "--kubeconfig=/absent", "--", "exit", "0")
    assert yaml.safe_load(text)["spec"] == {
        "source": BUSYBOX,
        "resources": {"cpu": 2},
        "command": ["exit", "0"],
        "ttl": {"defaultDuration": "300s"},
    }
    tenant.kubectl("apply", "-f", "-", input=text)
    tenant.wait("dev", "Running")
    for verb, *rest in (["pause"], ["rm"], ["fork", "--as=child"], ["checkpoint"]):
        for side in ("client", "server"):
            assert "dry run)" in plugin.run(tenant, verb, "dev", *rest, f"--dry-run={side}")
    assert tenant.kubectl("get", "emberbox", "-o", "name") == "sandbox.emberbox.dev/dev\n"
    assert tenant.get("dev")["metadata"]["generation"] == 1


def test_list_is_a_table_on_a_terminal_and_json_in_a_pipe(tenant, new_tenant):
    neighbour, label = new_tenant(), f"run={tenant.namespace}"
    for owner, name in ((tenant, "one"), (tenant, "two"), (neighbour, "three")):
        owner.sandbox(name)
    tenant.kubectl("label", "sandbox", "one", label)
    neighbour.kubectl("label", "sandbox", "three", label)
    assert [each["metadata"]["name"] for each in json.loads(plugin.run(tenant, "list"))["items"]] == [
        "one",
        "two",
    ]
    assert plugin.run(tenant, "ls", "-l", label, "-o", "name") == "sandbox.emberbox.dev/one\n"

    assert plugin.run(tenant, "suspend", "-A", "-l", label).count(" paused\n") == 2
    assert json.loads(plugin.run(tenant, "get", "sandbox/one"))["metadata"]["name"] == "one"
    with Terminal(tenant, "ls", "-A", "-l", label) as terminal:
        header, *rows = (line.split() for line in terminal.finish().splitlines())
    assert header[:3] == ["NAMESPACE", "NAME", "PHASE"]
    assert sorted(row[1:3] for row in rows) == [["one", "Paused"], ["three", "Paused"]]
    plugin.run(tenant, "rm", "-A", "-l", label)
    assert tenant.kubectl("get", "sandboxes", "-o", "name") == "sandbox.emberbox.dev/two\n"


def test_tree_draws_who_was_forked_from_whom(tenant):
    tenant.sandbox("root")
    tenant.checkpoint("base", "root")
    tenant.sandbox("restored", {"checkpoint": "base"})
    tenant.sandbox("leaf", {"sandbox": "restored"}, state="Paused")
    twins = plugin.run(tenant, "fork", "leaf", "--count=2", "-o", "name").split()
    eventually(lambda: tenant.kubectl("get", "checkpoints", "-o", "name").count("\n") == 1)
    tenant.apply(*(manifest("Sandbox", a, source={"sandbox": b}) for a, b in ("xy", "yx")))
    lines = plugin.run(tenant, "tree").splitlines()
    assert lines[:4] == [
        "root (Running, from image emberbox.local/busybox)",
        "└── checkpoint/base (Ready)",
        "    └── restored (Running)",
        "        └── leaf (Paused)",
    ]
    assert [line[:16] for line in lines[4:6]] == [" " * 12 + "├── ", " " * 12 + "└── "]
    assert {line.split()[1] for line in lines[4:6]} == {each.partition("/")[2] for each in twins}
    assert lines[6:] == ["y (Pending, from sandbox x)", "└── x (Pending)"]


def test_kubectl_completes_commands_flags_and_names(tenant):
    tenant.sandbox("dev", state="Stopped")

    def offers(*words):
        command = ["kubectl", "__complete", "sandbox", *words]
        return subprocess.check_output(command, env=tenant.environment, text=True).split()[:-1]

    assert offers("po") == ["port-forward"]
    assert offers("logs", "--con") == ["--console", "--context"]
    assert offers("list", "-o", "") == ["json", "yaml", "name"]
    assert offers("exec", "-it", "-n", tenant.namespace, "d") == ["dev"]


def test_preflight_lists_all_memory_that_depends_on_a_node(tenant):
    tenant.sandbox("running")
    tenant.checkpoint("kept", "running")
    tenant.sandbox("paused", {"sandbox": "running"}, state="Paused")
    tenant.sandbox("stopped", {"sandbox": "running"}, state="Stopped")
    node = tenant.get("running")["status"]["nodeName"]
    version = {"node-1": "1.12.1", "node-2": "1.16.1"}[node]
    lines = plugin.run(tenant, "preflight").splitlines()
    assert [line.split() for line in lines[1:-2]] == [
        [node, "Checkpoint", tenant.namespace, "kept", "Ready", version],
        [node, "Sandbox", tenant.namespace, "paused", "Paused", version],
        [node, "Sandbox", tenant.namespace, "running", "Running", version],
    ]
    assert any(line.startswith(f"{node} ") and "CPU: 3. On another Firecracker: 0." in line for line in lines)


def test_kubectl_s_habits_for_restarts_and_deletion(tenant):
    plugin.run(tenant, "start", "one", "--image", BUSYBOX["image"], "--restart=OnFailure", "-d")
    assert tenant.get("one")["spec"]["restartPolicy"] == "OnFailure"
    tenant.sandbox("two", state="Stopped")
    assert plugin.run(tenant, "delete", "absent", "--ignore-not-found") == ""
    assert "two deleted" in plugin.run(tenant, "delete", "absent", "two", "--ignore-not-found")
    assert "one deleted" in plugin.run(tenant, "delete", "--all")
    assert plugin.run(tenant, "get", "-o", "name") == ""

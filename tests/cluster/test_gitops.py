"""What Argo CD, Flux and Helm rely on."""

import json
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

from tests.doubles.node import write_script
from tests.support import drift, tools
from tests.support.nodes import agent_away
from tests.support.tenant import BUSYBOX, CRASH, SMALL, manifest, sandbox_set

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"


def fleet(replicas=2, **template):
    return [
        sandbox_set("workers", replicas, source={"checkpoint": "base"}),
        manifest("Checkpoint", "base", source={"template": BUSYBOX | {"resources": SMALL, **template}}),
    ]


@pytest.mark.parametrize("side", ["false", "true"], ids=["client-side", "server-side"])
def test_git_stays_in_sync_through_start_expiry_waking_and_scaling(tenant, side, tmp_path):
    write_script(tmp_path / "drift", f'exec {shlex.join([sys.executable, "-P", drift.__file__])} "$@"')
    tenant.environment["KUBECTL_EXTERNAL_DIFF"] = str(tmp_path / "drift")
    dev = manifest(
        "Sandbox", "dev", source=BUSYBOX, resources=SMALL | {"cpu": "1000m"}, ttl={"duration": "1h"}
    )
    objects = [dev, *fleet(replicas=None)]

    def through(verb):
        text = "\n".join(map(json.dumps, objects))
        result = tenant.attempt(verb, f"--server-side={side}", "-f", "-", input=text)
        assert result.returncode == 0 or result.stdout, result.stderr
        return result.stdout

    assert through("apply").count("\n") == len(objects)
    for change in (
        lambda: None,
        lambda: tenant.kubectl("wait", "--for=condition=Ready", "sandbox/dev", "sandboxset/workers"),
        lambda: (tenant.sdk("dev").set_timeout(0), tenant.wait("dev", "Expired")),
        tenant.sdk("dev").resume,
        lambda: tenant.kubectl("scale", "sandboxset/workers", "--replicas=3"),
        lambda: tenant.wait("workers", "Ready", kind="sandboxset"),
    ):
        change()
        assert through("diff") == ""
    for body in objects:
        managers = tenant.get(body["metadata"]["name"], body["kind"])["metadata"]["managedFields"]
        ours = [each for each in managers if each["manager"].startswith("emberbox-")]
        assert ours
        assert [each["manager"] for each in ours if "f:spec" in each["fieldsV1"]] == []
    assert tenant.get("dev")["metadata"]["generation"] == 1
    dev["spec"]["ttl"]["duration"] = "2h"
    assert "+      duration: 2h" in through("diff")


def test_helm_waits_until_ready_and_gives_up_at_once_on_what_has_stalled(tenant, new_tenant, tmp_path):
    installed = tools.helm_install(tenant, tmp_path, "good", yaml.safe_dump_all(fleet()))
    assert installed.returncode == 0, installed.stderr
    assert [tenant.get(f"workers-{index}")["status"]["phase"] for index in range(2)] == ["Running"] * 2

    other, began = new_tenant(), time.monotonic()
    failed = tools.helm_install(other, tmp_path, "bad", yaml.safe_dump_all(fleet(setup=["exit 3"])))
    took = time.monotonic() - began
    other.clear()
    assert (failed.returncode, "Failed" in failed.stderr, took < other.timeout / 2) == (1, True, True), failed


def as_lua(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"[{as_lua(key)}]={as_lua(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "{" + ",".join(map(as_lua, value)) + "}"
    if isinstance(value, str):
        return '"' + "".join(f"\\{byte:03}" for byte in value.encode()) + '"'
    return "nil" if value is None else json.dumps(value)


@pytest.fixture
def health(tenant, tmp_path):
    """The checks as the component puts them into Argo CD's settings, run with no library, as there."""
    shutil.copytree(EXAMPLES / "gitops/argocd-health", tmp_path / "health")
    settings = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "argocd-cm"}}
    (tmp_path / "argocd.yaml").write_text(json.dumps(settings))
    (tmp_path / "kustomization.yaml").write_text("{resources: [argocd.yaml], components: [health]}")
    built = yaml.safe_load(tenant.kubectl("kustomize", str(tmp_path)))
    assert built["metadata"]["name"] == "argocd-cm"

    def check(body):
        script = built["data"][f"resource.customizations.health.emberbox.dev_{body['kind']}"]
        program = f"""
            local check = assert(loadstring({as_lua(script)}))
            local health = setfenv(check, {{obj = {as_lua(body)}, ipairs = ipairs}})()
            io.write(health.status, " ", health.message)"""
        return subprocess.check_output([tools.program("lua"), "-"], input=program, text=True)

    return check


def test_argo_cd_s_health_of_statuses_that_the_operator_wrote(cluster, tenant, health):
    def created(body):
        return json.loads(tenant.kubectl("create", "-f", "-", "-o", "json", input=json.dumps(body)))

    waiting = "Progressing Waiting for the Emberbox operator"
    group, template = fleet()
    assert health(created(group)) == waiting
    assert health(tenant.wait("workers", "SourceNotFound", "sandboxset")).startswith(
        "Progressing SourceNotFound"
    )
    assert health(created(template)) == waiting
    assert health(tenant.wait("workers", "Ready", "sandboxset")) == "Healthy Ready: 2 of 2 are ready."
    assert health(tenant.get("base", "checkpoint")) == "Healthy Ready"

    running = tenant.get("workers-0")
    assert health(running) == "Healthy Running"
    edit = (
        "patch",
        "sandbox",
        "workers-0",
        "--type=merge",
        "-o",
        "json",
        "-p",
        '{"spec":{"state":"Paused"}}',
    )
    assert health(json.loads(tenant.kubectl(*edit))) == waiting
    assert health(tenant.wait("workers-0", "Paused")) == "Healthy Paused"
    with agent_away(next(each for each in cluster.nodes if each.name == running["status"]["nodeName"])):
        assert health(tenant.wait("workers-0", "NodeUnreachable")).startswith("Unknown NodeUnreachable")
    tenant.wait("workers-1", "Running")
    tenant.sdk("workers-1").set_timeout(0)
    assert health(tenant.wait("workers-1", "Expired")).startswith("Healthy Expired")

    tenant.sdk("workers-1").resume()
    tenant.attempt("sandbox", "exec", "workers-1", "--", *CRASH)
    assert health(tenant.wait("workers-1", "VMLost")).startswith("Degraded VMLost")
    assert health(tenant.wait("workers", "ChildrenFailed", "sandboxset")).startswith(
        "Degraded ChildrenFailed"
    )
    tenant.apply(manifest("Checkpoint", "bad", source={"template": BUSYBOX | {"setup": ["exit 3"]}}))
    assert health(tenant.wait("bad", "SetupFailed", "checkpoint")).startswith("Degraded SetupFailed")


def test_the_component_rolls_a_set_when_its_template_changes(tenant, tmp_path):
    def names():
        built = {each["kind"]: each for each in yaml.safe_load_all(tenant.kubectl("kustomize", str(example)))}
        source = built["SandboxSet"]["spec"]["template"]["spec"]["source"]["checkpoint"]
        tenant.kubectl("apply", "--dry-run=server", "-k", str(example))
        return {source, *(each["metadata"]["name"] for each in built.values())}

    example = shutil.copytree(EXAMPLES / "rolling", tmp_path / "rolling")
    (before,) = names()
    (example / "template.yaml").write_text((example / "template.yaml").read_text().replace("hello", "again"))
    (after,) = names()
    assert before != after

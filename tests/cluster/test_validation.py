"""What the API server refuses at apply, and what it says."""

import json
import textwrap
from datetime import UTC, datetime, timedelta, timezone

import pytest

from emberbox_api.durations import to_timedelta
from emberbox_api.sandbox import Sandbox
from tests.support.tenant import BUSYBOX, condition, manifest, sandbox_set

WAITING = {"sandbox": "absent"}


def refusal(tenant, body):
    result = tenant.attempt("apply", "-f", "-", input=json.dumps(body))
    assert result.returncode != 0, result.stdout
    return result.stderr


@pytest.mark.parametrize(
    ("spec", "field", "fix"),
    [
        (
            {"source": {"image": "a", "sandbox": "b"}},
            "spec.source",
            "exactly one of image, checkpoint and sandbox",
        ),
        ({"source": {}}, "spec.source", "exactly one of image, checkpoint and sandbox"),
        ({"source": {"image": "https://example.com/a"}}, "spec.source.image", "with no scheme"),
        ({"source": {"image": "--help"}}, "spec.source.image", "such as python:3.12-slim"),
        ({"source": {"image": "a\n"}}, "spec.source.image", "such as python:3.12-slim"),
        ({"source": {"sandbox": "other/dev"}}, "spec.source.sandbox", "should match"),
        ({"source": {"sandbox": "dev"}}, "spec.source.sandbox", "cannot be a fork of itself"),
        ({"state": "paused"}, "spec.state", '"Running", "Paused", "Stopped"'),
        ({"resources": {"memory": 512}}, "spec.resources.memory", "a number and a unit, such as 512Mi"),
        ({"resources": {"memory": "512"}}, "spec.resources.memory", "a number and a unit, such as 512Mi"),
        ({"resources": {"memory": "512m"}}, "spec.resources.memory", "a number and a unit, such as 512Mi"),
        ({"resources": {"memory": "512MB"}}, "spec.resources.memory", "a number and a unit, such as 512Mi"),
        ({"resources": {"memory": "64Mi"}}, "spec.resources.memory", "from 128Mi to 256Gi"),
        ({"resources": {"disk": "2Ti"}}, "spec.resources.disk", "from 64Mi to 1Ti"),
        ({"resources": {"disk": 4}}, "spec.resources.disk", "a number and a unit"),
        ({"resources": {"cpu": 0}}, "spec.resources.cpu", "whole CPUs from 1 to 32"),
        ({"resources": {"cpu": "500m"}}, "spec.resources.cpu", "whole CPUs from 1 to 32"),
        ({"resources": {"cpu": "33"}}, "spec.resources.cpu", "whole CPUs from 1 to 32"),
        ({"ttl": {"duration": 300}}, "spec.ttl.duration", "such as 90s, 1h30m or 48h"),
        ({"ttl": {"idle": "1d"}}, "spec.ttl.idle", "such as 90s, 1h30m or 48h"),
        ({"ttl": {"deleteAfter": "0s"}}, "spec.ttl.deleteAfter", "from 1s to 87600h"),
        ({"ttl": {"duration": ""}}, "spec.ttl.duration", "from 1s to 87600h"),
        ({"ttl": {"action": "Delete", "deleteAfter": "1h"}}, "spec.ttl.deleteAfter", "leave out one"),
        ({"tolerations": [{"value": "a"}]}, "spec.tolerations[0]", "give a key"),
        ({"resources": {"memroy": "1Gi"}}, "spec.resources.memroy", "unknown field"),
        ({"command": []}, "spec.command", "at least 1 items"),
        ({"command": "sleep 1"}, "spec.command", "must be of type array"),
        ({"command": ["a\0"]}, "spec.command[0]", "should match"),
        ({"command": ["a"], "runEntrypoint": True}, "spec.command", "command or runEntrypoint, and not both"),
        ({"env": [{"name": "A=b"}]}, "spec.env[0].name", "should match"),
        ({"env": [{"name": "A"}, {"name": "A"}]}, "spec.env[1]", "Duplicate value"),
        ({"env": [{"name": "A", "valueFrom": {}}]}, "spec.env[0].valueFrom", "exactly one of secretKeyRef"),
        ({"files": [{"path": "a", "content": ""}]}, "spec.files[0].path", "the absolute path of a file"),
        ({"files": [{"path": "/a"}]}, "spec.files[0]", "exactly one of content and valueFrom"),
        (
            {"files": [{"path": "/a", "content": "", "mode": 644}]},
            "spec.files[0].mode",
            "octal mode in quotes",
        ),
        (
            {"files": [{"path": "/a", "content": "", "mode": 400}]},
            "spec.files[0].mode",
            "octal mode in quotes",
        ),
        ({"user": -1}, "spec.user", "a name or a number"),
        ({"user": "a b"}, "spec.user", "a name or a number"),
        ({"workingDir": "srv"}, "spec.workingDir", "should match '^/"),
        ({"readinessProbe": {}}, "spec.readinessProbe", "exactly one of exec, httpGet and tcpSocket"),
        ({"readinessProbe": {"httpGet": {"port": 80, "path": "/\r\nA: b"}}}, "httpGet.path", "should match"),
    ],
)
def test_a_bad_manifest_is_refused_with_its_field_and_fix(tenant, spec, field, fix):
    message = refusal(tenant, manifest("Sandbox", "dev", **{"source": BUSYBOX, **spec}))
    assert field in message
    assert fix in message


def test_files_cannot_change(tenant):
    file = {"path": "/a", "content": "1"}
    tenant.apply(manifest("Sandbox", "dev", source=WAITING, files=[file]))
    for files in ([file | {"content": "2"}], [file, file | {"path": "/b"}], None):
        assert "written once" in refusal(tenant, manifest("Sandbox", "dev", source=WAITING, files=files))


def test_a_name_must_fit_a_hostname(tenant):
    assert "63 characters or fewer" in refusal(tenant, manifest("Sandbox", "a" * 64, source=BUSYBOX))


@pytest.mark.parametrize(
    ("kind", "changed"),
    [("Sandbox", {"sandbox": "other"}), ("Sandbox", BUSYBOX), ("Checkpoint", {"sandbox": "other"})],
)
def test_the_source_cannot_change(tenant, kind, changed):
    tenant.apply(manifest(kind, "dev", source=WAITING))
    message = refusal(tenant, manifest(kind, "dev", source=changed))
    assert "spec.source" in message
    assert "put it back, or create another" in message


def test_the_limits_of_sets_and_templates(tenant):
    group, template = sandbox_set("dev", 0, source=WAITING), {"image": "a", "nodeSelector": {"a": "b"}}
    tenant.apply(group, manifest("Checkpoint", "dev", source={"template": template}))
    for body, words in [
        (sandbox_set("dev", 1001, source=WAITING), "less than or equal to 1000"),
        (sandbox_set("a" * 60, 1, source=WAITING), "59 characters or fewer"),
        (sandbox_set("dev", 1, source=BUSYBOX), "source cannot change"),
        (
            manifest("Checkpoint", "dev", source={"template": template | {"setup": ["a"]}}),
            "source cannot change",
        ),
        (
            manifest("Checkpoint", "new", source={"template": template, **WAITING}),
            "exactly one of sandbox, template and",
        ),
        (manifest("Checkpoint", "new", source={"sandbox": "a"}, contents="Disk", warm=1), "needs memory"),
        (manifest("Checkpoint", "new", source={"template": {"setup": ["a"]}}), "image: Required value"),
        (manifest("Checkpoint", "new", source={"template": template | {"setup": ["a"] * 65}}), "at most 64"),
    ]:
        assert words in refusal(tenant, body)


@pytest.mark.parametrize(
    ("target", "annotation", "fix"),
    [
        ("sandbox/dev", "expires-at=2030-01-01T10:00:00", "an RFC 3339 time with its offset"),
        ("sandbox/dev", "expires-at=2030-02-30T10:00:00Z", "an RFC 3339 time with its offset"),
        ("node/node-1", "maintenance=stop", "give Pause or Stop"),
        ("namespace/default", "max-ttl=1d", "such as 90s"),
        ("namespace/default", "max-cpu=500m", "whole CPUs"),
        ("namespace/default", "max-memory=512", "a number and a unit"),
    ],
)
def test_a_bad_annotation_is_refused(tenant, target, annotation, fix):
    tenant.apply(manifest("Sandbox", "dev", source=WAITING))
    assert fix in tenant.attempt("annotate", "--dry-run=server", target, f"emberbox.dev/{annotation}").stderr


def test_the_ways_that_people_type_a_manifest_mean_the_same(tenant):
    text = """
        apiVersion: emberbox.dev/v1alpha1
        kind: Sandbox
        metadata: {{name: {}, annotations: {{emberbox.dev/expires-at: {}}}}}
        spec:
          source: {{image: emberbox.local/busybox}}
          resources: {{cpu: {}, memory: {}, disk: 64Mi}}
          ttl: {{idle: {}}}
          files: [{{path: /a, content: b, mode: {}}}]
    """
    soon = (datetime.now(UTC) + timedelta(days=1)).replace(microsecond=0)
    there = soon.astimezone(timezone(timedelta(hours=5, minutes=30))).isoformat()
    ways = [
        ("a", f"{soon:%FT%TZ}", "2", "1Gi", "1h30m", "0644"),
        ("b", there, '"2"', "1024Mi", "90m", '"0644"'),
        ("c", f'"{there}"', "2000m", "1.0Gi", "1.5h", '"644"'),
    ]
    manifests = "\n---\n".join(textwrap.dedent(text.format(*way)) for way in ways)
    tenant.kubectl("apply", "-f", "-", input=manifests.replace("\n", "\r\n").encode())
    for name in "abc":
        sandbox = Sandbox.model_validate(tenant.wait(name, "Running"))
        spec, status = sandbox.spec, sandbox.status
        assert (status.resources.cpu, status.resources.memory, status.expires_at) == (2, "1Gi", soon)
        assert (to_timedelta(spec.ttl.idle).seconds, int(spec.files[0].mode, 8)) == (5400, 0o644)


@pytest.mark.parametrize(
    ("source", "before", "after", "allowed"),
    [
        (BUSYBOX, "2Gi", "1Gi", False),
        (BUSYBOX, None, "1Gi", False),
        (BUSYBOX, "8Gi", None, False),
        (BUSYBOX, "1Gi", "1G", False),
        (BUSYBOX, "1Gi", "1024Mi", True),
        (BUSYBOX, "1Gi", None, True),
        (WAITING, "2Gi", "1Gi", False),
        (WAITING, None, "1Gi", True),
    ],
)
def test_a_disk_only_grows(tenant, source, before, after, allowed):
    def with_disk(disk):
        return manifest(
            "Sandbox", "dev", source=source, state="Stopped", resources={"disk": disk} if disk else {}
        )

    tenant.apply(with_disk(before))
    if allowed:
        tenant.apply(with_disk(after))
        assert tenant.get("dev")["spec"]["resources"].get("disk") == after
    else:
        message = refusal(tenant, with_disk(after))
        assert "spec.resources.disk" in message
        assert "can only grow" in message


def test_a_copy_cannot_shrink_the_disk_that_it_inherited(tenant):
    tenant.sandbox("parent", resources={"memory": "128Mi", "disk": "1Gi"})
    tenant.sandbox("child", {"sandbox": "parent"})
    assert "can only grow" in refusal(
        tenant, manifest("Sandbox", "child", source={"sandbox": "parent"}, resources={"disk": "64Mi"})
    )

    tenant.sandbox("modest", {"sandbox": "parent"}, resources={"disk": "64Mi"})
    assert "stays at its source's 1Gi" in condition(tenant.set_state("modest", "Paused"), "Ready")["message"]


def test_sizes_are_rounded_up_to_mebibytes_and_have_defaults(tenant):
    tenant.sandbox("decimal", state="Stopped", resources={"memory": "1G", "disk": "1.5Gi"})
    tenant.sandbox("default", state="Stopped", resources={})
    assert tenant.get("decimal")["status"]["resources"] == {"cpu": 1, "memory": "954Mi", "disk": "1536Mi"}
    assert tenant.get("default")["status"]["resources"] == {"cpu": 1, "memory": "512Mi", "disk": "4Gi"}


def test_the_table_has_the_promised_columns(tenant):
    tenant.sandbox("dev")
    header, row = (line.split() for line in tenant.kubectl("get", "sandboxes").splitlines())
    assert header == ["NAME", "PHASE", "READY", "REASON", "SOURCE", "NODE", "EXPIRES", "AGE"]
    node = tenant.get("dev")["status"]["nodeName"]
    assert row[:6] == ["dev", "Running", "True", "Running", "image/emberbox.local/busybox", node]

"""The verb `fork`, and the roles that add to Kubernetes' own."""

import json

import pytest

from tests.support.tenant import BUSYBOX, manifest, sandbox_set
from tests.support.waiting import eventually

COPIES = [
    ("sandboxes", manifest("Sandbox", "copy", source={"sandbox": "dev"})),
    ("sandboxes", manifest("Checkpoint", "copy", source={"sandbox": "dev"})),
    ("sandboxes", sandbox_set("copy", 1, source={"sandbox": "dev"})),
    ("checkpoints", manifest("Sandbox", "copy", source={"checkpoint": "dev"})),
    ("checkpoints", sandbox_set("copy", 1, source={"checkpoint": "dev"})),
]


def refusal(tenant, user, body):
    command = ("create", f"--as={user}", "--dry-run=server", "--validate=false", "-f", "-")
    return tenant.attempt(*command, input=json.dumps(body)).stderr


def test_a_copy_needs_the_verb_fork_on_its_source(tenant):
    tenant.grant("maker", "*", "create")
    eventually(lambda: not refusal(tenant, "maker", manifest("Sandbox", "own", source=BUSYBOX)))
    assert not refusal(tenant, "maker", manifest("Checkpoint", "own", source={"template": BUSYBOX}))
    for plural in ("sandboxes", "checkpoints"):
        tenant.grant("maker", plural, "fork", names=["other"])
        copies = [body for needed, body in COPIES if needed == plural]
        for body in copies:
            assert f"needs the verb fork on {plural}" in refusal(tenant, "maker", body)
        tenant.grant("maker", plural, "fork", names=["dev"])
        eventually(lambda copies=copies: not any(refusal(tenant, "maker", body) for body in copies))


@pytest.mark.parametrize("role", ["view", "edit", "admin"])
def test_kubernetes_own_roles_cover_sandboxes(tenant, role):
    tenant.kubectl("create", "rolebinding", role, f"--clusterrole={role}", "--user=member")

    def may(verb, group, resource):
        resource, _, subresource = resource.partition("/")
        asked = {"namespace": tenant.namespace, "verb": verb, "group": group, "resource": resource}
        spec = {"user": "member", "resourceAttributes": asked | {"subresource": subresource}}
        review = tenant.request("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", {"spec": spec})
        return review["status"]["allowed"]

    ours, connect = "emberbox.dev", "connect.emberbox.dev"
    reading = [("list", ours, each) for each in ("sandboxes", "checkpoints", "sandboxsets", "sandboxvolumes")]
    reading.append(("get", connect, "sandboxes/log"))
    writing = [
        ("create", connect, f"sandboxes/{each}") for each in ("exec", "files", "portforward", "deadline")
    ]
    writing += [
        ("fork", ours, "sandboxes"),
        ("delete", ours, "checkpoints"),
        ("patch", ours, "sandboxsets/scale"),
    ]
    never = [("patch", ours, "sandboxes/status"), ("create", connect, "nodes/gc")]
    allowed = reading if role == "view" else reading + writing
    eventually(lambda: [each for each in reading + writing + never if may(*each)] == allowed)

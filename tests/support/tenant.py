"""One namespace of a real API server, used as its owner would use it."""

import asyncio
import http.client
import itertools
import json
import os
import subprocess
import uuid
from contextlib import closing
from urllib.parse import urlsplit

from emberbox import Config, Sandbox
from emberbox_api.kube import MERGE_PATCH, resource_path
from emberbox_api.login import log_in
from emberbox_api.names import Kind
from tests.support.guest import Guest
from tests.support.waiting import eventually

CRASH = ("sh", "-c", "echo c > /proc/sysrq-trigger")
BUSYBOX = {"image": "emberbox.local/busybox"}
SMALL = {"memory": "128Mi", "disk": "64Mi"}
LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
KINDS = {kind.lower(): kind for kind in Kind}


def manifest(kind, name, **spec):
    return {"apiVersion": "emberbox.dev/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def sandbox_set(name, replicas, **spec):
    count = {} if replicas is None else {"replicas": replicas}
    return manifest("SandboxSet", name, **count, template={"spec": spec})


def condition(body, type):
    return next((each for each in body["status"].get("conditions", []) if each["type"] == type), {})


class Tenant:
    def __init__(self, cluster_dir, control_plane, timeout):
        self.namespace = f"test-{uuid.uuid4().hex[:8]}"
        self.timeout = timeout
        self.control_plane, self.ports = control_plane, cluster_dir.ports
        self.kubeconfig = str(cluster_dir.kubeconfig)
        self.config = Config(kubeconfig=self.kubeconfig, namespace=self.namespace, wait=timeout)
        self.environment = (
            os.environ | control_plane.environment() | {"PATH": f"{cluster_dir.bin}:{os.environ['PATH']}"}
        )
        login = asyncio.run(log_in(self.kubeconfig, None))
        self._server, self._tls = urlsplit(login.host).netloc, login.tls
        self.request("POST", "/api/v1/namespaces", {"metadata": {"name": self.namespace}})

    def command(self, verb, *arguments):
        """A plugin's flags must follow its name."""
        if verb == "sandbox" and arguments[0] == "gc":
            return ["kubectl", verb, *arguments]
        if verb == "sandbox":
            return ["kubectl", verb, arguments[0], "-n", self.namespace, *arguments[1:]]
        return ["kubectl", "-n", self.namespace, verb, *arguments]

    def attempt(self, *arguments, input=""):
        options = {"input": input, "text": isinstance(input, str), "env": self.environment}
        return subprocess.run(self.command(*arguments), capture_output=True, timeout=self.timeout, **options)

    def kubectl(self, *arguments, input=""):
        result = self.attempt(*arguments, input=input)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def apply(self, *manifests):
        if rest := list(itertools.dropwhile(self._create_as_kubectl_would, manifests)):
            self.kubectl("apply", "-f", "-", input="\n".join(map(json.dumps, rest)))

    def _create_as_kubectl_would(self, body):
        """Return whether that worked. Starting kubectl takes far longer than the request."""
        if not (kind := KINDS.get(body["kind"].lower())):
            return False
        annotations = body["metadata"].get("annotations", {}) | {LAST_APPLIED: json.dumps(body)}
        path = f"{resource_path(kind, self.namespace)}?fieldManager=kubectl-client-side-apply"
        body = body | {"metadata": body["metadata"] | {"annotations": annotations}}
        return self.exchange("POST", f"{path}&fieldValidation=Strict", body)[0] == 201

    def sandbox(self, name, source=BUSYBOX, **spec):
        """Apply one, and wait until it is where its spec says."""
        if "image" in source:
            spec.setdefault("resources", SMALL)
        self.apply(manifest("Sandbox", name, source=source, **spec))
        self.wait(name, spec.get("state", "Running"))
        return self.guest(name)

    def secret(self, name, **values):
        """Create it, or replace its values."""
        path, body = f"/api/v1/namespaces/{self.namespace}/secrets", {"metadata": {"name": name}}
        if self.exchange("POST", path, body | {"stringData": values})[0] != 201:
            self.request("PUT", f"{path}/{name}", body | {"stringData": values})

    def checkpoint(self, name, source):
        self.apply(manifest("Checkpoint", name, source={"sandbox": source}))
        return self.wait(name, "Ready", kind="checkpoint")

    def request(self, *arguments):
        status, answer = self.exchange(*arguments)
        assert status < 300, answer
        return answer

    def merge(self, path, patch):
        return self.request("PATCH", path, patch, MERGE_PATCH)

    def exchange(self, method, path, body=None, content_type="application/json"):
        """Not through kubectl, which in a wait would take much of a core from the node."""
        with closing(http.client.HTTPSConnection(self._server, context=self._tls)) as connection:
            connection.request(method, path, body and json.dumps(body), {"Content-Type": content_type})
            response = connection.getresponse()
            return response.status, json.load(response)

    def path(self, name, kind="sandbox"):
        return resource_path(KINDS[kind.lower()], self.namespace, name)

    def get(self, name, kind="sandbox"):
        return self.request("GET", self.path(name, kind))

    def list(self, kind="sandbox"):
        return self.request("GET", resource_path(KINDS[kind], self.namespace))["items"]

    def patch(self, name, kind="sandbox", **spec):
        self.merge(f"{self.path(name, kind)}?fieldValidation=Strict", {"spec": spec})

    def set_state(self, name, state):
        self.patch(name, state=state)
        return self.wait(name, state)

    def wait(self, name, reason, kind="sandbox"):
        """Until the Ready condition gives this reason for the present spec. Return the object."""

        def has_reason():
            body = self.get(name, kind)
            ready = condition(body, "Ready")
            assert (ready.get("reason"), ready.get("observedGeneration")) == (
                reason,
                body["metadata"]["generation"],
            ), ready
            # A sandbox can pass through the phase that it is wanted in, on the way back to it.
            assert ready["status"] == "True" or reason not in ("Running", "Paused", "Stopped"), ready
            return body

        return eventually(has_reason, self.timeout)

    def events(self, name):
        listing = self.kubectl("get", "events", f"--field-selector=involvedObject.name={name}", "-o", "json")
        return [(event["reason"], event["message"]) for event in json.loads(listing)["items"]]

    def grant(self, user, resource, *verbs, names=()):
        rule = {
            "apiGroups": ["emberbox.dev", "connect.emberbox.dev"],
            "resources": [resource],
            "verbs": verbs,
        }
        rbac, name = "rbac.authorization.k8s.io", f"{user}-{uuid.uuid4().hex[:8]}"
        common = {"apiVersion": f"{rbac}/v1", "metadata": {"name": name}}
        binding = {
            "roleRef": {"apiGroup": rbac, "kind": "Role", "name": name},
            "subjects": [{"apiGroup": rbac, "kind": "User", "name": user}],
        }
        self.apply(
            common | {"kind": "Role", "rules": [rule | {"resourceNames": names}]},
            common | {"kind": "RoleBinding", **binding},
        )

    def sdk(self, name):
        return Sandbox(name, self.config)

    def guest(self, name):
        return Guest(self.sdk(name).run)

    def clear(self, keeping=""):
        """Over and over, since an owner may make an object just as it is deleted itself."""

        def is_clear():
            found = [(kind, each["metadata"]) for kind in reversed(KINDS) for each in self.list(kind)]
            found = [
                (kind, about) for kind, about in found if (kind, about["name"]) != ("checkpoint", keeping)
            ]
            for kind, about in found:
                if "deletionTimestamp" not in about:
                    self.exchange("DELETE", self.path(about["name"], kind))
            return not found

        eventually(is_clear, self.timeout)

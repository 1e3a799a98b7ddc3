"""Random combinations of features, and a judge of what each object then says of itself.

`Story` draws what users and administrators do. It never looks at the cluster, so a seed always gives the same
requests, and only their timing varies. `Scene` is the namespace at one moment.
"""

import json
import random
import time
from datetime import UTC, datetime, timedelta

from tests.support.tenant import BUSYBOX, KINDS, SMALL, condition, manifest, sandbox_set

MAINTENANCE, MAX_CPU = "emberbox.dev/maintenance", "emberbox.dev/max-cpu"
HOSTNAME = "kubernetes.io/hostname"
PASSES, FAILS = ["true"], ["exit", "1"]
STATES = ("Running", "Running", "Paused", "Stopped")
VALUES = ("secret-1", "secret-2", "configmap-1", "configmap-2")
LOGIN = "secret-login"


def holder(name):
    """A Secret or ConfigMap, whose value is its own name."""
    body = {"apiVersion": "v1", "metadata": {"name": name}}
    if name == LOGIN:
        logins = {"auths": {"registry.example.com": {"username": "a", "password": "b"}}}
        data = {".dockerconfigjson": json.dumps(logins)}
        return body | {"kind": "Secret", "type": "kubernetes.io/dockerconfigjson", "stringData": data}
    if name.startswith("secret"):
        return body | {"kind": "Secret", "stringData": {"key": name}}
    return body | {"kind": "ConfigMap", "data": {"key": name}}


def value_from(name):
    kind = "secret" if name.startswith("secret") else "configMap"
    return {"valueFrom": {f"{kind}KeyRef": {"name": name, "key": "key"}}}


def holder_of(entry):
    (reference,) = entry["valueFrom"].values()
    return reference["name"]


class Story:
    def __init__(self, seed, tenant, nodes):
        self.tenant, self.nodes = tenant, nodes
        self.holders, self.maintenance, self.cap = set(), {}, None
        self.may_fail = {"hooks": set(), "readinessProbe": set()}
        """The names of those that have had a failing one, or may have inherited one."""
        self._dice = random.Random(seed)
        self._names = {kind: [] for kind in KINDS}
        self._sources = {}

    def begin(self):
        for name in (*VALUES, LOGIN):
            if self._chance(0.7):
                self.add_holder(name)
        for _ in range(3):
            self._sandbox(BUSYBOX)

    def go_on(self, steps):
        weights = {
            self._new_sandbox: 4,
            self._new_checkpoint: 2,
            self._new_set: 1,
            self._change_state: 4,
            self._change_ttl: 2,
            self._change_checks: 1,
            self._wake: 3,
            self._scale: 1,
            self._delete: 1,
            self._toggle_holder: 2,
            self._toggle_maintenance: 2,
            self._change_cap: 2,
        }
        for step in self._dice.choices(list(weights), list(weights.values()), k=steps):
            step()
            time.sleep(self._dice.choice((0, 0, 0.05, 0.3)))

    def add_holder(self, name):
        self.create(holder(name))
        self.holders.add(name)

    def set_maintenance(self, node, mode):
        self.do(
            "annotate", "--overwrite", "node", node, f"{MAINTENANCE}={mode}" if mode else f"{MAINTENANCE}-"
        )
        self.maintenance[node] = mode

    def set_cap(self, cpus):
        change = f"{MAX_CPU}={cpus}" if cpus else f"{MAX_CPU}-"
        self.do("annotate", "--overwrite", "namespace", self.tenant.namespace, change)
        self.cap = cpus

    def wake(self, *names):
        marks = (f"emberbox.dev/woken-at={self._dice.random()}", "emberbox.dev/woken-for=1h")
        self.do("annotate", "--overwrite", "sandbox", *names, *marks)

    def patch(self, kind, name, **spec):
        self.do("patch", kind, name, "--type=merge", "-p", json.dumps({"spec": spec}))

    def create(self, body):
        self.do("create", "-f", "-", input=json.dumps(body))

    def do(self, *arguments, input=""):
        print(f"{datetime.now():%T.%f}"[:-3], *arguments, input)  # noqa: DTZ005
        result = self.tenant.attempt(*arguments, input=input)
        # It may have been deleted, by the story or by its deadline.
        assert result.returncode == 0 or "(NotFound)" in result.stderr, result.stderr

    def line_of(self, name):
        """It, and all that it descends from."""
        name = name.rpartition("-")[0] if name.startswith("sandboxset-") and name.count("-") > 1 else name
        return {name} | (self.line_of(self._sources[name]) if name in self._sources else set())

    def _chance(self, probability):
        return self._dice.random() < probability

    def _pick(self, kind):
        return self._dice.choice(self._names[kind] or [f"{kind}-0"])

    def _name(self, kind, source):
        self._names[kind].append(name := f"{kind}-{len(self._names[kind])}")
        if parent := source.get("sandbox") or source.get("checkpoint"):
            self._sources[name] = parent
        return name

    def _source(self):
        kinds = [kind for kind in ("sandbox", "sandbox", "checkpoint") if self._names[kind]]
        kind = self._dice.choice([None, *kinds])
        return {kind: self._pick(kind)} if kind else BUSYBOX

    def _ttl(self, may_delete):
        ttl = {self._dice.choice(("duration", "duration", "idle")): self._dice.choice(("1s", "1s", "1h"))}
        ttl["action"] = self._dice.choice(("Pause", "Pause", "Stop", "Stop", *["Delete"] * may_delete))
        if may_delete and ttl["action"] != "Delete" and self._chance(0.1):
            ttl["deleteAfter"] = "1s"
        return ttl

    def _checks(self, name, may_fail=True):
        def command(field):
            if may_fail and self._chance(0.25):
                self.may_fail[field].add(name)
                return FAILS
            return PASSES

        spec = {}
        if self._chance(0.4):
            spec["hooks"] = {"beforeCapture": command("hooks"), "afterRestore": command("hooks")}
        if self._chance(0.3):
            spec["readinessProbe"] = {"exec": {"command": command("readinessProbe")}}
        return spec

    def _machine(self, name, source, may_fail=True):
        spec = self._checks(name, may_fail)
        if self._chance(0.6):
            spec["env"] = [{"name": name.replace("-", "_"), **value_from(self._dice.choice(VALUES))}]
        if self._chance(0.3):
            spec["files"] = [{"path": f"/{name}", **value_from(self._dice.choice(VALUES))}]
        if self._chance(0.3):
            spec["command"] = PASSES
        if "image" in source:
            spec["resources"] = SMALL
            if self._chance(0.3):
                spec["imagePullSecrets"] = [{"name": LOGIN}]
            if self._chance(0.5):
                spec["nodeSelector"] = {HOSTNAME: self._dice.choice(self.nodes)}
        return spec

    def _spec(self, name, source, may_delete):
        spec = {"source": source, "state": self._dice.choice(("Running", *STATES))}
        if self._chance(0.4):
            spec["ttl"] = self._ttl(may_delete)
        return spec | self._machine(name, source)

    def _sandbox(self, source):
        name = self._name("sandbox", source)
        self.create(manifest("Sandbox", name, **self._spec(name, source, may_delete=True)))

    def _new_sandbox(self):
        self._sandbox(self._source())

    def _new_checkpoint(self):
        source = {"sandbox": self._pick("sandbox")} if self._chance(0.5) else {}
        name = self._name("checkpoint", source)
        # A template cannot be edited, so it gets no fault that only an edit would fix.
        source = source or {"template": BUSYBOX | self._machine(name, BUSYBOX, may_fail=False)}
        self.create(manifest("Checkpoint", name, source=source))

    def _new_set(self):
        name = self._name("sandboxset", source := self._source())
        # Children that delete themselves would be replaced for ever.
        self.create(sandbox_set(name, self._dice.randint(1, 2), **self._spec(name, source, may_delete=False)))

    def _change_state(self):
        state = self._dice.choice(STATES)
        if self._names["sandboxset"] and self._chance(0.2):
            self.patch("sandboxset", self._pick("sandboxset"), template={"spec": {"state": state}})
        else:
            self.patch("sandbox", self._pick("sandbox"), state=state)

    def _change_ttl(self):
        ttl = dict.fromkeys(("duration", "idle", "deleteAfter")) | self._ttl(may_delete=True)
        self.patch("sandbox", self._pick("sandbox"), ttl=ttl if self._chance(0.7) else None)

    def _change_checks(self):
        self.patch("sandbox", name := self._pick("sandbox"), **self._checks(name))

    def _wake(self):
        self.wake(self._pick("sandbox"))

    def _scale(self):
        self.patch("sandboxset", self._pick("sandboxset"), replicas=self._dice.randint(0, 3))

    def _delete(self):
        kind = self._dice.choice(list(KINDS))
        self.do("delete", "--wait=false", kind, self._pick(kind))

    def _toggle_holder(self):
        if (name := self._dice.choice((*VALUES, LOGIN))) in self.holders:
            self.do("delete", holder(name)["kind"], name)
            self.holders.remove(name)
        else:
            self.add_holder(name)

    def _toggle_maintenance(self):
        node = self._dice.choice(self.nodes)
        self.set_maintenance(
            node, None if self.maintenance.get(node) else self._dice.choice(("Pause", "Stop"))
        )

    def _change_cap(self):
        self.set_cap(self._dice.choice((None, 1, 2, 4)))


def name_of(body):
    return body["metadata"]["name"]


def is_ready(body):
    return condition(body, "Ready").get("status") == "True"


def source_of(body):
    """Its kind and name, or None for an image or a template."""
    source = body["spec"].get("template", {"spec": body["spec"]})["spec"]["source"]
    return next(((kind, source[kind]) for kind in ("sandbox", "checkpoint") if kind in source), None)


class Scene:
    def __init__(self, story):
        self._story = story
        self.objects = {(kind, name_of(body)): body for kind in KINDS for body in story.tenant.list(kind)}
        self._now = datetime.now(UTC)

    def of_kind(self, kind):
        return [body for (each, _), body in self.objects.items() if each == kind]

    def untruths(self):
        """A line for each object that is neither where its spec says, nor held up by what it names."""
        return [
            f"{name}: {_summary(body)}"
            for (kind, name), body in self.objects.items()
            if not self._tells_the_truth(kind, body)
        ]

    def _tells_the_truth(self, kind, body):
        ready, metadata = condition(body, "Ready"), body["metadata"]
        if ready.get("observedGeneration") != metadata["generation"] or "deletionTimestamp" in metadata:
            return False
        if any(self._is_gone(owner) for owner in metadata.get("ownerReferences", ())):
            return False
        if not (is_ready(body) or ready["message"]):
            return False
        judge = {"sandbox": self._sandbox, "checkpoint": self._checkpoint, "sandboxset": self._set}[kind]
        return judge(body, ready["reason"], ready["message"])

    def _sandbox(self, body, reason, message):
        spec, status, story = body["spec"], body["status"], self._story
        maintenance = story.maintenance.get(status.get("nodeName"))
        if maintenance and status["phase"] in ("Running", "Resuming"):
            return False
        match reason:
            case "Running":
                return is_ready(body) and spec["state"] == status["phase"] == reason and self._will_last(body)
            case "Paused" | "Stopped":
                return is_ready(body) and spec["state"] == status["phase"] == reason
            case "Expired":
                return self._has_expired(body)
            case "NodeMaintenance":
                return bool(maintenance)
            case "Unschedulable":
                source = self.objects.get(source_of(body), {"status": {}})["status"]
                node = source.get("nodeName") or source.get("nodes", [None])[0]
                node = node or spec.get("nodeSelector", {}).get(HOSTNAME)
                return all(story.maintenance.get(each) for each in ([node] if node else story.nodes))
            case "QuotaExceeded":
                others = [each for each in self.of_kind("sandbox") if each is not body]
                return bool(story.cap) and sum(map(_takes_a_cpu, others)) >= story.cap
            case "SecretNotFound" | "ConfigMapNotFound":
                named = {holder_of(each) for each in (*spec.get("env", ()), *spec.get("files", ()))}
                named |= {each["name"] for each in spec.get("imagePullSecrets", ())}
                return any(name in message for name in named - story.holders)
            case "HookFailed":
                return self._can_fail(body, "hooks") or self._source_can_fail(body)
            case "ProbePending":
                return self._can_fail(body, "readinessProbe")
        return self._waits_for_source(body, reason)

    def _checkpoint(self, body, reason, _):
        builders = self._owned_by(body)
        if is_ready(body):
            return not builders
        if source_of(body):
            return (
                self._source_can_fail(body)
                if reason == "HookFailed"
                else self._waits_for_source(body, reason)
            )
        # Its builder is judged like any other sandbox.
        return any(
            condition(each, "Ready").get("reason") == reason and not is_ready(each) for each in builders
        )

    def _set(self, body, reason, _):
        owned = self._owned_by(body)
        children = [each for each in owned if each["kind"] == "Sandbox"]
        status, wanted = body["status"], body["spec"]["replicas"]
        ready = sum(map(is_ready, children))
        if (status.get("replicas", 0), status.get("readyReplicas", 0)) != (len(children), ready):
            return False
        if any(each["spec"]["state"] != body["spec"]["template"]["spec"]["state"] for each in children):
            return False
        if is_ready(body):
            return ready == len(children) == wanted
        if reason in ("ChildrenPending", "ChildrenFailed"):
            return ready < len(children) <= wanted
        if captures := [each for each in owned if each["kind"] == "Checkpoint"]:
            return reason in ("SourceNotFound", "SourceNotReady") and not is_ready(captures[0])
        return self._waits_for_source(body, reason)

    def _waits_for_source(self, body, reason):
        if not (key := source_of(body)):
            return False
        if not (source := self.objects.get(key)):
            return reason == "SourceNotFound"
        can_be_copied = is_ready(source) and (
            body["kind"] == "Sandbox" or source["status"]["phase"] != "Stopped"
        )
        if body["kind"] == "SandboxSet" and reason == "SourceNotFound":
            return condition(source, "Ready").get("reason") == reason
        return reason == "SourceNotReady" and not can_be_copied

    def _will_last(self, body):
        ttl, expires_at = body["spec"].get("ttl", {}), body["status"].get("expiresAt")
        if not expires_at:
            return "duration" not in ttl and ttl.get("idle") != "1s"
        return (
            datetime.fromisoformat(expires_at) > self._now + timedelta(minutes=5) and ttl.get("idle") != "1s"
        )

    def _has_expired(self, body):
        ttl, status = body["spec"].get("ttl", {}), body["status"]
        deletes = body["spec"]["state"] == "Running" and (
            ttl.get("action") == "Delete" or "deleteAfter" in ttl
        )
        woken = body["metadata"].get("annotations", {}).get("emberbox.dev/woken-at")
        return (
            is_ready(body)
            and "1s" in (ttl.get("duration"), ttl.get("idle"))
            and not deletes
            and status["phase"] in ("Paused", "Stopped")
            and status["deadline"].get("woken") == woken
        )

    def _can_fail(self, body, field):
        if field in body["spec"]:
            return json.dumps(FAILS) in json.dumps(body["spec"][field])
        return bool(self._story.line_of(name_of(body)) & self._story.may_fail[field])

    def _source_can_fail(self, body):
        """A copy waits for its source's `beforeCapture`."""
        source = self.objects.get(source_of(body))
        return bool(source) and source["kind"] == "Sandbox" and self._can_fail(source, "hooks")

    def _owned_by(self, owner):
        return [
            body
            for body in self.objects.values()
            if any(
                each["uid"] == owner["metadata"]["uid"]
                for each in body["metadata"].get("ownerReferences", ())
            )
        ]

    def _is_gone(self, owner):
        return all(body["metadata"]["uid"] != owner["uid"] for body in self.objects.values())


def _node_of(body):
    return body["status"].get("nodeName") or body["status"].get("nodes", [None])[0]


def _takes_a_cpu(body):
    """From when it has a node and is meant to run, as docs/guides/administration.md says."""
    status = body["status"]
    is_at_rest = body["spec"]["state"] != "Running" and is_ready(body)
    return bool(status.get("nodeName")) and not status.get("hold") and not is_at_rest


def _summary(body):
    status = body["status"] | {"conditions": condition(body, "Ready")}
    shown = ("conditions", "phase", "nodeName", "hold", "deadline", "expiresAt", "replicas", "readyReplicas")
    return json.dumps({field: status[field] for field in shown if field in status} | {"spec": body["spec"]})

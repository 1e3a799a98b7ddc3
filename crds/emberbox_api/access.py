"""Who may do what: the roles that add to Kubernetes' own, and the admission policies."""

from collections.abc import Iterator
from typing import Any

from pydantic.alias_generators import to_camel

from emberbox_api import names
from emberbox_api.checkpoint import Template
from emberbox_api.credentials import HOST_LIST_PATTERN, MODEL_LIST_PATTERN
from emberbox_api.deadline import annotations as deadline_annotations
from emberbox_api.durations import DURATION_ADVICE, MOMENT_PATTERN, cel_is_duration
from emberbox_api.names import CONNECT_GROUP, FORK_VERB, GROUP, Kind, Maintenance
from emberbox_api.network import Egress, Ingress, Network
from emberbox_api.schema import Model
from emberbox_api.sizes import CPUS_PATTERN, cel_is_size

Json = dict[str, Any]

_PLURALS = [kind.plural for kind in Kind]
_WITH_GUESTS = [kind.plural for kind in Kind if kind is not Kind.VOLUME]
_GUARDED_METADATA = ("labels", "finalizers", "ownerReferences")
_NOT_IN_A_GUARD = ("env", "envFrom", "ports", "lifecycle", "livenessProbe", "readinessProbe", "startupProbe")
_OPEN_TO_THE_GATEWAY = ("image", "steps", "resources", "command", "hooks", "wait_for", "timeout")
_SCALE = f"{Kind.SANDBOX_SET.plural}/scale"


def objects() -> Iterator[Json]:
    yield _role(
        "view",
        granting(GROUP, [*_PLURALS, names.ORPHANS], "get", "list", "watch"),
        granting(GROUP, [_SCALE], "get"),
        granting(CONNECT_GROUP, ["sandboxes/log", "checkpoints/log", "usage"], "get"),
    )
    # Kubernetes adds `view` to `edit`, and `edit` to `admin`.
    yield _role(
        "edit",
        granting(GROUP, _PLURALS, "create", "update", "patch", "delete", "deletecollection"),
        granting(GROUP, [_SCALE], "update", "patch"),
        granting(GROUP, [names.ORPHANS], "patch"),
        granting(GROUP, [Kind.SANDBOX.plural, Kind.CHECKPOINT.plural], FORK_VERB),
        granting(
            CONNECT_GROUP, ["sandboxes/exec", "sandboxes/files", "sandboxes/portforward"], "get", "create"
        ),
        granting(CONNECT_GROUP, ["contexts"], "get", "create"),
        granting(CONNECT_GROUP, ["sandboxes/deadline", "sandboxes/token"], "create"),
    )
    yield from _confined_gateway()
    yield from _confined_operator()
    yield from _policy(
        "fork",
        _matching(GROUP, _WITH_GUESTS, "CREATE"),
        [_may_fork(Kind.SANDBOX), _may_fork(Kind.CHECKPOINT)],
        source=f"request.kind.kind == '{Kind.SANDBOX_SET}'"
        " ? object.spec.template.spec.source : object.spec.source",
    )
    yield from _recovery_policy()
    yield from _rewind_policy()
    yield from _policy(
        "network",
        _matching(GROUP, _WITH_GUESTS, "CREATE", "UPDATE"),
        [
            _only_fields_of(Network, "network"),
            _only_fields_of(Egress, "network.egress"),
            _only_fields_of(Ingress, "network.ingress"),
            _only_fields_of(Egress, "setupEgress"),
        ],
        # An old mistake passes, so that it does not keep a finalizer from being removed.
        guest="oldObject != null && oldObject.spec == object.spec ? dyn({})"
        f" : request.kind.kind == '{Kind.SANDBOX}' ? object.spec"
        f" : request.kind.kind == '{Kind.SANDBOX_SET}' ? object.spec.template.spec"
        " : object.spec.source.?template.orValue({})",
    )
    is_moment = f"VALUE.matches('{MOMENT_PATTERN}') && !format.datetime().validate(VALUE).hasValue()"
    moment_advice = "give an RFC 3339 time with its offset, such as 2030-01-31T18:00:00Z"
    yield from _annotation_policy(
        GROUP,
        Kind.SANDBOX.plural,
        dict.fromkeys(deadline_annotations.TIMES, (is_moment, moment_advice))
        | dict.fromkeys(deadline_annotations.DURATIONS, (cel_is_duration("VALUE"), DURATION_ADVICE)),
    )
    is_maintenance = f"VALUE in {[mode.value for mode in Maintenance]}"
    yield from _annotation_policy(
        "", "nodes", {names.MAINTENANCE_ANNOTATION: (is_maintenance, "give Pause or Stop")}
    )
    yield from _annotation_policy(
        "",
        "namespaces",
        {
            names.DEFAULT_TTL_ANNOTATION: (cel_is_duration("VALUE"), DURATION_ADVICE),
            names.MAX_TTL_ANNOTATION: (cel_is_duration("VALUE"), DURATION_ADVICE),
            names.MAX_CPU_ANNOTATION: (f"VALUE.matches('{CPUS_PATTERN}')", "give whole CPUs, such as 16"),
            names.MAX_MEMORY_ANNOTATION: (cel_is_size("VALUE"), "give a number and a unit, such as 32Gi"),
            names.MAX_DISK_ANNOTATION: (cel_is_size("VALUE"), "give a number and a unit, such as 500Gi"),
            names.CREDENTIAL_HOSTS_ANNOTATION: (
                f"VALUE.matches('{HOST_LIST_PATTERN}')",
                "give hosts in lower case, such as api.example.com, *.example.org",
            ),
            names.CREDENTIAL_MODELS_ANNOTATION: (
                f"VALUE.matches('{MODEL_LIST_PATTERN}')",
                "give a list of HOST/MODEL, such as api.example.com/small-*, api.example.com/large",
            ),
        },
    )


def granting(group: str, resources: list[str], *verbs: str) -> Json:
    return {"apiGroups": [group], "resources": list(resources), "verbs": list(verbs)}


def _role(part_of: str, *rules: Json) -> Json:
    labels = {f"rbac.authorization.k8s.io/aggregate-to-{part_of}": "true"}
    return {
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRole",
        "metadata": {"name": f"emberbox-{part_of}", "labels": labels},
        "rules": list(rules),
    }


def _confined_gateway() -> Iterator[Json]:
    """Confine the gateway by a policy, since RBAC cannot limit it to deadlines or keep it from Secrets."""
    copies = [Kind.SANDBOX.plural, Kind.CHECKPOINT.plural]
    yield {
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRole",
        "metadata": {"name": names.E2B_ROLE},
        "rules": [
            granting(GROUP, copies, "get", "list", "watch", "create", "delete", FORK_VERB),
            granting(GROUP, [Kind.CHECKPOINT.plural], "patch"),
            granting(GROUP, [Kind.VOLUME.plural], "get", "list", "watch", "create", "delete"),
            granting("", ["namespaces"], "get"),
            granting("", ["secrets"], "get", "create", "patch", "update")
            | {"resourceNames": [names.E2B_SECRET]},
        ],
    }
    same = [f"object.metadata.?{each} == oldObject.metadata.?{each}" for each in _GUARDED_METADATA]
    same += [
        f"{one}.metadata.?annotations.orValue({{}}).all(name, name in {list(deadline_annotations.ALL)}"
        f" || {one}.metadata.annotations[?name] == {other}.metadata.?annotations[?name])"
        for one, other in (("object", "oldObject"), ("oldObject", "object"))
    ]
    may_create = (
        f"authorizer.group('{GROUP}').resource('sandboxes').namespace(request.namespace).check('create')"
    )
    only_deadline = {
        "expression": f"oldObject == null || (object.spec == oldObject.spec && {' && '.join(same)})"
        f" || {may_create}.allowed()",
        "message": f"without the RoleBinding {names.E2B_ROLE}, the gateway may only move a deadline",
    }
    no_secrets = {
        "expression": "oldObject == null ? !has(object.spec.files) && !has(object.spec.imagePullSecrets)"
        " && object.spec.?env.orValue([]).all(each, !has(each.valueFrom))"
        " : object.spec.?env == oldObject.spec.?env"
        " && object.spec.?imagePullSecrets == oldObject.spec.?imagePullSecrets",
        "message": "the gateway may write nothing that reads a Secret",
    }
    closed = [to_camel(name) for name in Template.model_fields if name not in _OPEN_TO_THE_GATEWAY]
    template = "object.spec.source.template"
    only_steps = {
        "expression": f"oldObject != null || !has({template}) || ({template}.?steps.orValue([])"
        f".all(each, !has(each.secrets)){''.join(f' && !has({template}.{name})' for name in closed)})",
        "message": "the gateway may write a template only of an image, steps with no secrets, and a command",
    }
    only_its_own = {
        "expression": "object.spec.?credentials.orValue([]).all(each, !has(each.secretKeyRef)"
        f" || each.secretKeyRef.name == '{names.E2B_SECRET}'"
        " || (oldObject != null && each in oldObject.spec.?credentials.orValue([])))",
        "message": f"the gateway may bind no Secret but {names.E2B_SECRET}",
    }
    matching = _matching(GROUP, copies, "CREATE", "UPDATE")
    yield from _policy_for(
        names.GATEWAY, "gateway", matching, [only_deadline, no_secrets, only_steps, only_its_own]
    )
    # Kubernetes would fill a Secret of another type with a service account's token.
    only_opaque = {"expression": "object.type == 'Opaque'", "message": "the gateway's Secret must be Opaque"}
    matching = _matching("", ["secrets"], "CREATE", "UPDATE")
    yield from _policy_for(names.GATEWAY, "gateway-secret", matching, [only_opaque])


def _confined_operator() -> Iterator[Json]:
    """The right to write pods beside the privileged node agents would otherwise be root on every node."""
    only_guards = {
        "expression": f"'{names.GUARD_LABEL}' in (oldObject == null ? object : oldObject).metadata.?labels"
        ".orValue({})",
        "message": "the operator may write only guard pods",
    }
    harmless = (
        "!has(object.spec.volumes)",
        "!has(object.spec.initContainers)",
        *(f"!object.spec.?{each}.orValue(false)" for each in ("hostNetwork", "hostPID", "hostIPC")),
        "!object.spec.?automountServiceAccountToken.orValue(true)",
        "object.spec.?securityContext.?runAsNonRoot.orValue(false)",
        "object.spec.containers.all(each, each.?command.orValue([]) == ['sleep', 'infinity']"
        + "".join(f" && !has(each.{field})" for field in _NOT_IN_A_GUARD)
        + " && each.?securityContext.?runAsNonRoot.orValue(true)"
        " && !each.?securityContext.?allowPrivilegeEscalation.orValue(true)"
        " && !has(each.securityContext.capabilities.add))",
    )
    no_privileges = {
        "expression": "request.operation == 'DELETE' || (oldObject != null ? object.spec == oldObject.spec"
        f" : {' && '.join(harmless)})",
        "message": "a guard pod runs `sleep`, with no privileges, volumes or credentials",
    }
    matching = _matching("", ["pods"], "CREATE", "UPDATE", "DELETE")
    yield from _policy_for(names.OPERATOR, "operator", matching, [only_guards, no_privileges])


def _policy_for(user: str, name: str, matching: Json, validations: list[Json]) -> Iterator[Json]:
    policy, binding = _policy(name, matching, [each | {"reason": "Forbidden"} for each in validations])
    is_user = f"request.userInfo.username.matches('^(system:serviceaccount:[^:]+:)?{user}$')"
    policy["spec"]["matchConditions"] = [{"name": name, "expression": is_user}]
    yield from (policy, binding)


def _may_fork(kind: Kind) -> Json:
    source = f"variables.source.{kind.lower()}"
    resource = f"authorizer.group('{GROUP}').resource('{kind.plural}').namespace(request.namespace)"
    return {
        "expression": f"!has({source}) || {resource}.name({source}).check('{FORK_VERB}').allowed()",
        "messageExpression": f"'a copy of {kind} ' + string({source}) + ' has all its memory, so it needs"
        f" the verb {FORK_VERB} on {kind.plural}.{GROUP}'",
        "reason": "Forbidden",
    }


def _recovery_policy() -> Iterator[Json]:
    """To recover data is to read all of it, as a fork does."""
    request = f"metadata.?annotations[?'{names.RECOVER_ANNOTATION}']"
    resource = f"authorizer.group('{GROUP}').resource(request.resource.resource).namespace(request.namespace)"
    may_recover = {
        "expression": f"!object.{request}.hasValue() || (oldObject != null && object.{request} =="
        f" oldObject.{request}) || {resource}.name(object.metadata.name).check('{FORK_VERB}').allowed()",
        "message": f"to recover data takes the verb {FORK_VERB} on the object that gets it",
        "reason": "Forbidden",
    }
    matching = _matching(GROUP, [Kind.SANDBOX.plural, Kind.CHECKPOINT.plural], "CREATE", "UPDATE")
    yield from _policy("recover", matching, [may_recover])
    # The operator would copy it to the children, with its own rights.
    not_in_a_set = {
        "expression": f"!object.spec.template.?{request}.hasValue()",
        "message": f"a set's template cannot have {names.RECOVER_ANNOTATION}: use `kubectl sandbox recover`",
    }
    matching = _matching(GROUP, [Kind.SANDBOX_SET.plural], "CREATE", "UPDATE")
    yield from _policy("recover-in-sets", matching, [not_in_a_set])


def _rewind_policy() -> Iterator[Json]:
    """A rewind copies its target. The points of a history count as their sandbox."""
    objects = f"authorizer.group('{GROUP}').resource(variables.plural).namespace(request.namespace)"
    may_rewind = {
        "expression": "!has(object.spec.rewind) || object.spec.?rewind == oldObject.spec.?rewind"
        f" || {objects}.name(variables.target).check('{FORK_VERB}').allowed()",
        "messageExpression": f"'this rewind needs the verb {FORK_VERB} on ' + variables.plural + '.{GROUP} '"
        " + string(variables.target)",
        "reason": "Forbidden",
    }
    yield from _policy(
        "rewind",
        _matching(GROUP, [Kind.SANDBOX.plural], "UPDATE"),
        [may_rewind],
        plural="object.spec.?rewind.?checkpoint.hasValue() ? 'checkpoints' : 'sandboxes'",
        target="object.spec.?rewind.?checkpoint.orValue(object.metadata.name)",
    )


def _only_fields_of(model: type[Model], path: str) -> Json:
    """A schema's rules cannot see unknown fields, and not every client asks for strict validation."""
    known = list(map(to_camel, model.model_fields))
    unknown = f"variables.guest.?{path.replace('.', '.?')}.orValue({{}}).filter(name, !(name in {known}))"
    return {
        "expression": f"size({unknown}) == 0",
        "messageExpression": f"'{path} has no field ' + string({unknown}[0]) + ': it has {', '.join(known)}'",
        "message": f"{path} has only the fields {', '.join(known)}",
    }


def _annotation_policy(group: str, plural: str, checks: dict[str, tuple[str, str]]) -> Iterator[Json]:
    """A schema cannot see annotations. An old value passes, so that it blocks no other change."""
    validations = [
        {
            "expression": f"!('{name}' in variables.given) || variables.before[?'{name}'].orValue(null) =="
            f" variables.given['{name}'] || " + check.replace("VALUE", f"string(variables.given['{name}'])"),
            "message": f"metadata.annotations[{name}]: {advice}",
        }
        for name, (check, advice) in checks.items()
    ]
    return _policy(
        f"annotations-of-{plural}",
        _matching(group, [plural], "CREATE", "UPDATE"),
        validations,
        given="object.metadata.?annotations.orValue({})",
        before="oldObject == null ? {} : oldObject.metadata.?annotations.orValue({})",
    )


def _matching(group: str, resources: list[str], *operations: str) -> Json:
    rule = {"apiGroups": [group], "apiVersions": ["*"], "resources": list(resources)}
    return {"resourceRules": [rule | {"operations": list(operations)}]}


def _policy(name: str, matching: Json, validations: list[Json], **variables: str) -> Iterator[Json]:
    name = f"{name}.{GROUP}"
    specs: dict[str, Json] = {
        "ValidatingAdmissionPolicy": {
            "failurePolicy": "Fail",
            "matchConstraints": matching,
            "variables": [{"name": each, "expression": value} for each, value in variables.items()],
            "validations": validations,
        },
        "ValidatingAdmissionPolicyBinding": {"policyName": name, "validationActions": ["Deny"]},
    }
    for kind, spec in specs.items():
        yield {
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": kind,
            "metadata": {"name": name},
            "spec": spec,
        }

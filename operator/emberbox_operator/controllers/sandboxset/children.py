"""What a SandboxSet's children should be, and how each is faring. They stay plain JSON, as there are many."""

import json
from contextlib import suppress

from emberbox_api.kube import Json
from emberbox_api.names import INDEX_LABEL, OPERATOR, SET_LABEL, SET_TEMPLATE_ANNOTATION
from emberbox_api.status import ConditionType, Reason
from emberbox_node.wire import Problem
from emberbox_operator.controllers.sandboxset import three_way
from emberbox_operator.objects import digest

_MARKS = ("labels", "annotations")
_FIXED = ("source", "files")
_FAILURES = {
    Reason.IMAGE_PULL_FAILED,
    Reason.START_FAILED,
    Reason.HOOK_FAILED,
    Reason.CAPTURE_FAILED,
    Reason.GUEST_UNRESPONSIVE,
    Reason.NODE_ERROR,
}
"""Those that are retried, and so do not stall."""


class Mould:
    """A set's template. A child notes a digest of each field that it was given, so a change of the template
    reaches it in the fields that changed, and edits by hand last in all others.
    """

    def __init__(self, set_body: Json, source: Json) -> None:
        template = set_body["spec"]["template"]
        self.spec: Json = template["spec"] | {"source": source}
        self._set = set_body["metadata"]["name"]
        self._fields = _fields(template)
        self._digest = digest(template)
        note = {"digest": self._digest, "fields": three_way.digests(self._fields)}
        self._note = json.dumps(note, sort_keys=True, separators=(",", ":"))

    def marks(self, index: int) -> dict[str, Json]:
        return self._marked(self._fields, index)

    def fits(self, child: Json) -> bool:
        """Whether there is nothing to write."""
        return bool(child["metadata"].get("annotations", {}).get(SET_TEMPLATE_ANNOTATION) == self._note)

    def has_reached(self, child: Json) -> bool:
        """Also true of a child whose note has only the digest of the whole template."""
        return self.fits(child) or _note_of(child).get("digest") == self._digest

    def needs_managed_fields(self, child: Json) -> bool:
        """If its note does not say what it was given, only they can tell edits by hand from the rest."""
        return not self.has_reached(child) and not isinstance(_note_of(child).get("fields"), dict)

    def changes(self, child: Json, index: int) -> Json:
        """By JSON pointer."""
        present = _fields(child)
        if self.has_reached(child):
            fields = present
        elif self.needs_managed_fields(child):
            fields = three_way.merged(present, three_way.digests(self._guess_given(child)), self._fields)
        else:
            fields = three_way.merged(present, _note_of(child)["fields"], self._fields)
        changes = {f"/metadata/{kind}": marks for kind, marks in self._marked(fields, index).items()}
        if fields["spec"] != present["spec"]:
            kept = (*_FIXED, "nodeSelector") if child["status"].get("nodeName") else _FIXED
            spec = {name: value for name, value in fields["spec"].items() if name not in kept}
            if "env" in spec:
                spec["env"] = [variable for (variable,) in spec["env"].values()]
            changes["/spec"] = spec | {name: child["spec"][name] for name in kept if name in child["spec"]}
        return changes

    def _marked(self, fields: Json, index: int) -> dict[str, Json]:
        return {
            "labels": fields["labels"] | {SET_LABEL: self._set, INDEX_LABEL: str(index)},
            "annotations": fields["annotations"] | {SET_TEMPLATE_ANNOTATION: self._note},
        }

    def _guess_given(self, child: Json) -> Json:
        """What the child has, except that a field which someone else wrote is taken not to have changed."""
        entries = child["metadata"].get("managedFields", ())
        theirs = [each.get("fieldsV1", {}) for each in entries if each.get("manager") != OPERATOR]
        present, note = _fields(child), _note_of(child)
        given = {"spec": _unedited(present["spec"], self._fields["spec"], _within(theirs, "spec"))}
        for kind in _MARKS:
            names = listed if isinstance(listed := note.get(kind), list) else []
            marks = {name: value for name, value in present[kind].items() if name in names}
            given[kind] = _unedited(marks, self._fields[kind], _within(_within(theirs, "metadata"), kind))
        return given


def _fields(body: Json) -> Json:
    """What can change in a template or a child, in the shape in which it is merged."""
    spec = {name: value for name, value in body["spec"].items() if name not in _FIXED}
    if "env" in spec:
        # By name, and each in a list, so that it is taken whole.
        spec["env"] = {variable["name"]: [variable] for variable in spec["env"]}
    return {"spec": spec} | {kind: body.get("metadata", {}).get(kind, {}) for kind in _MARKS}


def _note_of(child: Json) -> Json:
    with suppress(KeyError, ValueError, RecursionError):
        if isinstance(note := json.loads(child["metadata"]["annotations"][SET_TEMPLATE_ANNOTATION]), dict):
            return note
    return {}


def _within(managed: list[Json], name: str) -> list[Json]:
    """Step into a field, or into a list's item of that name, in the format of `managedFields`."""
    keys = f"f:{name}", "k:" + json.dumps({"name": name}, separators=(",", ":"))
    return [each[key] for each in managed for key in keys if key in each]


def _unedited(present: Json, wanted: Json, theirs: list[Json]) -> Json:
    result = {}
    for name, value in present.items():
        if not (edits := _within(theirs, name)):
            result[name] = value
        elif isinstance(value, dict):
            if rest := _unedited(value, wanted.get(name, {}), edits):
                result[name] = rest
        elif name in wanted:
            result[name] = wanted[name]
    return result


def why_not_ready(body: Json) -> Problem | None:
    """Of a Sandbox or a Checkpoint."""
    metadata, status = body["metadata"], body["status"]
    if "deletionTimestamp" in metadata:
        return Problem(reason="Terminating", message="")
    conditions = {each["type"]: each for each in status.get("conditions", ())}
    if status["observedGeneration"] != metadata["generation"] or ConditionType.READY not in conditions:
        return Problem(reason="Pending", message="")
    if (ready := conditions[ConditionType.READY])["status"] == "True":
        return None
    return Problem(
        reason=ready["reason"], message=ready["message"], stalled=ConditionType.STALLED in conditions
    )


def is_failure(problem: Problem) -> bool:
    return problem.stalled or problem.reason in (*_FAILURES, Reason.REFUSED)

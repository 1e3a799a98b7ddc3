"""What a SandboxSet's children should be. They stay plain JSON, since there are many.

Each child has an annotation with a digest of every field that it was given. So a change of the template
reaches it in the fields that changed, and edits by hand last in all others.
"""

import json
from contextlib import suppress

from emberbox_api.kube import Json
from emberbox_api.names import INDEX_LABEL, OPERATOR, SET_LABEL, SET_TEMPLATE_ANNOTATION
from emberbox_operator.controllers.common.desired import digest
from emberbox_operator.controllers.sandboxset import three_way

_METADATA = ("labels", "annotations")
_FIXED = ("source", "files")


class ChildTemplate:
    def __init__(self, set_body: Json, checkpoint: str | None) -> None:
        """`checkpoint` takes the place of the template's source."""
        template = set_body["spec"]["template"]
        self.spec: Json = template["spec"] | ({"source": {"checkpoint": checkpoint}} if checkpoint else {})
        self._set = set_body["metadata"]["name"]
        self._fields = _fields(template)
        self._digest = digest(template)
        applied = {"digest": self._digest, "fields": three_way.digests(self._fields)}
        self._annotation = json.dumps(applied, sort_keys=True, separators=(",", ":"))

    def metadata(self, index: int) -> dict[str, Json]:
        return self._metadata(self._fields, index)

    def needs_patch(self, child: Json) -> bool:
        return bool(child["metadata"].get("annotations", {}).get(SET_TEMPLATE_ANNOTATION) != self._annotation)

    def is_applied_to(self, child: Json) -> bool:
        """Also true of a child from an earlier release, which recorded only the whole template's digest."""
        return not self.needs_patch(child) or _last_applied(child).get("digest") == self._digest

    def needs_managed_fields(self, child: Json) -> bool:
        """If its annotation has no digests of fields, only `managedFields` can show the edits by hand."""
        return not self.is_applied_to(child) and not isinstance(_last_applied(child).get("fields"), dict)

    def changes(self, child: Json, index: int) -> Json:
        """Return the values that bring the child up to date, by JSON pointer."""
        present = _fields(child)
        if self.is_applied_to(child):
            fields = present
        elif self.needs_managed_fields(child):
            fields = three_way.merged(present, three_way.digests(self._guess_given(child)), self._fields)
        else:
            fields = three_way.merged(present, _last_applied(child)["fields"], self._fields)
        changes = {f"/metadata/{kind}": entries for kind, entries in self._metadata(fields, index).items()}
        if fields["spec"] != present["spec"]:
            kept = (*_FIXED, "nodeSelector") if child["status"].get("nodeName") else _FIXED
            spec = {name: value for name, value in fields["spec"].items() if name not in kept}
            if "env" in spec:
                spec["env"] = [variable for (variable,) in spec["env"].values()]
            changes["/spec"] = spec | {name: child["spec"][name] for name in kept if name in child["spec"]}
        return changes

    def _metadata(self, fields: Json, index: int) -> dict[str, Json]:
        return {
            "labels": fields["labels"] | {SET_LABEL: self._set, INDEX_LABEL: str(index)},
            "annotations": fields["annotations"] | {SET_TEMPLATE_ANNOTATION: self._annotation},
        }

    def _guess_given(self, child: Json) -> Json:
        """What the child has, except that a field which someone else wrote is taken not to have changed."""
        managed = child["metadata"].get("managedFields", ())
        theirs = [each.get("fieldsV1", {}) for each in managed if each.get("manager") != OPERATOR]
        present, applied = _fields(child), _last_applied(child)
        given = {"spec": _unedited(present["spec"], self._fields["spec"], _within(theirs, "spec"))}
        for kind in _METADATA:
            names = listed if isinstance(listed := applied.get(kind), list) else []
            entries = {name: value for name, value in present[kind].items() if name in names}
            given[kind] = _unedited(entries, self._fields[kind], _within(_within(theirs, "metadata"), kind))
        return given


def _fields(body: Json) -> Json:
    """What can change in a template or a child, in the shape in which it is merged."""
    spec = {name: value for name, value in body["spec"].items() if name not in _FIXED}
    if "env" in spec:
        # By name, and each in a list, so that it is taken whole.
        spec["env"] = {variable["name"]: [variable] for variable in spec["env"]}
    return {"spec": spec} | {kind: body.get("metadata", {}).get(kind, {}) for kind in _METADATA}


def _last_applied(child: Json) -> Json:
    with suppress(KeyError, ValueError, RecursionError):
        if isinstance(applied := json.loads(child["metadata"]["annotations"][SET_TEMPLATE_ANNOTATION]), dict):
            return applied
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

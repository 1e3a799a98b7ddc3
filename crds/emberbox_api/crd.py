"""Turn the models into CustomResourceDefinitions."""

import ast
import inspect
from itertools import pairwise
from typing import Any

from pydantic.json_schema import GenerateJsonSchema
from pydantic_core.core_schema import ModelSchema

from emberbox_api.checkpoint import Checkpoint
from emberbox_api.names import GROUP, ORPHANS, VERSION, Kind
from emberbox_api.orphan import Orphan
from emberbox_api.sandbox import DISK_ONLY_GROWS, Sandbox, cel_has_disk
from emberbox_api.sandbox_set import SET_NAME_LIMIT, SandboxSet
from emberbox_api.schema import NAME_LIMIT, Model, rule, rules
from emberbox_api.sizes import cel_at_least
from emberbox_api.volume import SandboxVolume

Json = dict[str, Any]

_READY = '.status.conditions[?(@.type=="Ready")]'
_READY_AND_WHY = {"Ready": f"{_READY}.status", "Reason": f"{_READY}.reason"}
_READINESS = _READY_AND_WHY | {"Source": ".status.source"}
_ORPHAN_COLUMNS = {
    "Kind": ".spec.kind",
    "Object": ".spec.name",
    "Phase": ".spec.phase",
    "Node": ".spec.node",
    "Saved": ".spec.savedAt",
}
_SCALE = {
    "specReplicasPath": ".spec.replicas",
    "statusReplicasPath": ".status.replicas",
    "labelSelectorPath": ".status.selector",
}

# A copy's disk comes from its source, so only the status knows how large it is.
_DISK_FITS_STATUS = rule(
    f"!{cel_has_disk('self.spec')} || !has(oldSelf.status) || !has(oldSelf.status.resources)"
    " || has(self.spec.source.image)"
    f" || ({cel_has_disk('oldSelf.spec')} && self.spec.resources.disk == oldSelf.spec.resources.disk)"
    f" || {cel_at_least('self.spec.resources.disk', 'oldSelf.status.resources.disk')}",
    DISK_ONLY_GROWS,
    ".spec.resources.disk",
)
_NOT_ITS_OWN_FORK = rule(
    "!has(self.spec.source.sandbox) || self.spec.source.sandbox != self.metadata.name",
    "a sandbox cannot be a fork of itself: name another",
    ".spec.source.sandbox",
)
# The operator would copy it to the children, with its own rights.
_NO_REWIND_IN_A_SET = rule(
    "!has(self.spec.template.spec.rewind)", "rewind each child by itself", ".spec.template.spec.rewind"
)
_PLACED_ONCE = rule(
    "!has(oldSelf.status) || !has(oldSelf.status.nodeName) || !has(self.spec.nodeSelector)"
    " || size(self.spec.nodeSelector) == 0"
    " || (has(oldSelf.spec.nodeSelector) && self.spec.nodeSelector == oldSelf.spec.nodeSelector)",
    "once the sandbox has a node, nodeSelector can only be removed. Use `kubectl sandbox move`",
    ".spec.nodeSelector",
)


def definitions() -> list[Json]:
    placed = {"Phase": ".status.phase", **_READINESS}
    counts = {
        "Desired": ".spec.replicas",
        "Current": ".status.replicas",
        "Up-To-Date": ".status.updatedReplicas",
        "Available": ".status.readyReplicas",
        "Failed": ".status.failedReplicas",
    }
    return [
        _definition(
            Sandbox,
            "sbx",
            _columns(placed | {"Node": ".status.nodeName", "Expires": ".status.expiresAt"}),
            [_name_within(NAME_LIMIT), _DISK_FITS_STATUS, _NOT_ITS_OWN_FORK, _PLACED_ONCE],
        ),
        _definition(
            Checkpoint, "ckpt", _columns(placed | {"Node": ".status.nodes[0]"}), [_name_within(NAME_LIMIT)]
        ),
        _definition(
            SandboxSet,
            "sbxset",
            _columns(counts, "integer") + _columns(_READINESS),
            [_name_within(SET_NAME_LIMIT), _NO_REWIND_IN_A_SET],
            scale=_SCALE,
        ),
        _definition(
            SandboxVolume,
            "sbxvol",
            _columns(_READY_AND_WHY | {"Size": ".status.size", "Writer": ".status.writer.name"}),
            [_name_within(NAME_LIMIT)],
        ),
        _crd(Orphan, _schema(Orphan), {"plural": ORPHANS}, _columns(_ORPHAN_COLUMNS)),
    ]


class _WithFieldDocstrings(GenerateJsonSchema):
    """Describes each field by the docstring under it.

    Pydantic's `use_attribute_docstrings` would do this on import, and so slow the start of every program."""

    def model_schema(self, schema: ModelSchema) -> Json:
        result, model = super().model_schema(schema), schema["cls"]
        for parent in model.__mro__[: model.__mro__.index(Model)]:
            (definition,) = ast.parse(inspect.getsource(parent)).body
            for pair in pairwise(ast.iter_child_nodes(definition)):
                match pair:
                    case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        if field := model.model_fields.get(name):
                            result["properties"][field.alias].setdefault(
                                "description", inspect.cleandoc(text)
                            )
        return result


def _name_within(limit: int) -> Json:
    return rule(f"size(self.metadata.name) <= {limit}", f"give a name of {limit} characters or fewer")


def _columns(paths: dict[str, str], type: str = "string") -> list[Json]:
    return [{"name": name, "type": type, "jsonPath": path} for name, path in paths.items()]


def _definition(
    model: type[Model], short_name: str, columns: list[Json], root_rules: list[Json], **subresources: Json
) -> Json:
    schema: Json = _schema(model) | rules(*root_rules)
    # kstatus counts an object with no status as healthy.
    schema["properties"]["status"]["default"] = {"observedGeneration": -1}
    names = {"plural": Kind(model.__name__).plural, "shortNames": [short_name], "categories": ["emberbox"]}
    return _crd(model, schema, names, columns, subresources={"status": {}, **subresources})


def _schema(model: type[Model]) -> Json:
    schema = model.model_json_schema(schema_generator=_WithFieldDocstrings)
    schema = _structural(schema, schema.pop("$defs"))
    schema["properties"] |= {
        "apiVersion": {"type": "string"},
        "kind": {"type": "string"},
        "metadata": {"type": "object"},
    }
    return schema | {"required": ["spec"]}


def _crd(model: type[Model], schema: Json, names: Json, columns: list[Json], **version: Json) -> Json:
    printed = columns + _columns({"Age": ".metadata.creationTimestamp"}, "date")
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{names['plural']}.{GROUP}"},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": model.__name__, "singular": model.__name__.lower(), **names},
            "versions": [
                {
                    "name": VERSION,
                    "served": True,
                    "storage": True,
                    **version,
                    "additionalPrinterColumns": printed,
                    "schema": {"openAPIV3Schema": schema},
                }
            ],
        },
    }


def _structural(node: Json, named: Json) -> Json:
    """Kubernetes allows no references and no unions, and says "optional" by leaving a field out."""
    node = dict(node)
    if "anyOf" in node:
        (present,) = (option for option in node.pop("anyOf") if option != {"type": "null"})
        node = present | node
    if "$ref" in node:
        node = named[node.pop("$ref").rpartition("/")[2]] | node
    node.pop("title", None)
    if node.get("default") is None:
        node.pop("default", None)
    if "items" in node:
        node["items"] = _structural(node["items"], named)
    if node.get("additionalProperties") is True:
        node["x-kubernetes-preserve-unknown-fields"] = node.pop("additionalProperties")
    if "additionalProperties" in node:
        node["additionalProperties"] = _structural(node["additionalProperties"], named)
    if "properties" in node:
        node["properties"] = {
            name: _structural(value, named) for name, value in node.pop("properties").items()
        }
    if "description" in node:
        return {"description": " ".join(node.pop("description").split()), **node}
    return node

"""The part of an agent's desired state that Sandboxes and Checkpoints have in common."""

import hashlib
import json
from collections.abc import Collection
from typing import Literal

from emberbox_api.checkpoint import Checkpoint
from emberbox_api.kube import Json
from emberbox_api.names import METADATA_ANNOTATION, TEMPLATE_ANNOTATION
from emberbox_api.orphan import Original
from emberbox_api.sandbox import Sandbox
from emberbox_node.wire import Desired, Observed, Source, Stamp
from emberbox_operator.controllers.common.objects import (
    Placed,
    epoch_of,
    extensions_of,
    revision_of,
    uid_on_node,
)

_DESCRIBING = (METADATA_ANNOTATION, TEMPLATE_ANNOTATION)


def digest(content: Json) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def spec_digest(obj: Placed) -> str:
    """Defaults are left out, so that a release that adds a field changes no digest."""
    return digest(obj.spec.model_dump(mode="json", exclude_defaults=True))


def source_of(parent: Placed | None) -> Source:
    """How an agent is told to copy an object on its own node."""
    return Source(
        sandbox=parent.metadata.uid if isinstance(parent, Sandbox) else None,
        checkpoint=uid_on_node(parent) if isinstance(parent, Checkpoint) else None,
    )


def common_state(obj: Placed, source: Source) -> Desired:
    return Desired(
        uid=uid_on_node(obj),
        namespace=obj.metadata.namespace,
        name=obj.metadata.name,
        revision=revision_of(obj),
        source=source,
        epoch=epoch_of(obj),
    )


def warm_guests_of(checkpoint: Checkpoint) -> int | Literal["ByUse"]:
    spec, template = checkpoint.spec, checkpoint.spec.source.template
    # A command that is still starting would do so in the warm-up, with no network and its builder's name.
    is_harmless = template and not template.is_captured_starting
    return "ByUse" if is_harmless and spec.warm is None else spec.warm or 0


def original_of(obj: Placed) -> Original:
    metadata, owner = obj.metadata, obj.metadata.controller
    describing = {name: text for name in _DESCRIBING if (text := metadata.annotations.get(name))}
    inherited = {"durability": obj.status.inherited_durability} if obj.status.inherited_durability else {}
    return Original(
        spec=inherited | obj.spec.to_json(),
        labels=metadata.labels or None,
        annotations=describing or None,
        owner=f"{owner.kind}/{owner.name}" if owner else None,
    )


def stamp_of(obj: Placed, request: str = "") -> Stamp:
    generation, extensions = obj.metadata.generation, extensions_of(obj)
    return Stamp(generation=generation, spec=spec_digest(obj), extensions=extensions, request=request)


def with_stamp(desired: Desired, obj: Placed, features: Collection[str]) -> Desired:
    """Add digests of what the state was made from. The agent echoes them, so content can be compared.

    An agent drops the fields that it does not know. So its `features` count too, and an upgraded one is sent
    the state again.
    """
    request = digest(desired.to_json() | {"source": None, "features": sorted(features)})
    return desired.model_copy(update={"stamp": stamp_of(obj, request)})


def has_reached_node(desired: Desired, observed: Observed, keeps_stamps: bool) -> bool:
    same_source = observed.has_content or observed.source == desired.source
    same_content = observed.stamp == desired.stamp or not keeps_stamps
    is_own = not (observed.orphaned or observed.replica or observed.is_fenced)
    return observed.revision == desired.revision and same_content and same_source and is_own

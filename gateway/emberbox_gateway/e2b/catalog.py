"""E2B's names and tags. Each build or named snapshot is a Checkpoint, with its template's name as a label.

A tag means the Ready build that was given it last. So a build takes over its tags by becoming Ready.
"""

import re
import uuid
from dataclasses import dataclass
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Self

from pydantic import AwareDatetime, Field, ValidationError

from emberbox.resources import manifests
from emberbox_api.checkpoint import CheckpointPhase
from emberbox_api.kube import Json
from emberbox_api.names import BUILD_ANNOTATION, TEMPLATE_LABEL, Kind
from emberbox_api.schema import NAME_LIMIT, Model
from emberbox_gateway.e2b.tenants import Tenant
from emberbox_gateway.errors import HttpError

DEFAULT_TAG = "default"

_NAME = re.compile("[a-z0-9]([-._a-z0-9]{0,61}[a-z0-9])?")
_TAG = re.compile("[-._a-z0-9]{1,128}")
_TAG_LIMIT = 64


class Marks(Model):
    """What the gateway notes on a Checkpoint."""

    id: uuid.UUID
    tags: dict[str, AwareDatetime] = Field(default_factory=dict)
    origins: list[int] = Field(default_factory=list)
    """For each of the template's steps, which of E2B's it stands for. 0 is the base."""

    def with_tags(self, tags: list[str]) -> Self:
        if len(merged := self.tags | dict.fromkeys(tags, datetime.now(UTC))) > _TAG_LIMIT:
            raise HttpError(HTTPStatus.BAD_REQUEST, f"A build can have {_TAG_LIMIT} tags.")
        return self.model_copy(update={"tags": merged})

    def annotation(self) -> Json:
        return {BUILD_ANNOTATION: self.model_dump_json()}


@dataclass(frozen=True)
class Build:
    body: Json
    marks: Marks

    @classmethod
    def of(cls, body: Json) -> Self:
        """A Checkpoint that someone has applied counts as a template with one build."""
        metadata = body["metadata"]
        try:
            return cls(
                body, Marks.model_validate_json(metadata.get("annotations", {}).get(BUILD_ANNOTATION, ""))
            )
        except ValidationError:
            return cls(body, Marks(id=metadata["uid"], tags={DEFAULT_TAG: metadata["creationTimestamp"]}))

    @property
    def name(self) -> str:
        return str(self.body["metadata"]["name"])

    @property
    def template_name(self) -> str:
        return str(self.body["metadata"].get("labels", {}).get(TEMPLATE_LABEL, self.name))

    @property
    def is_ours(self) -> bool:
        return TEMPLATE_LABEL in self.body["metadata"].get("labels", {})

    @property
    def is_ready(self) -> bool:
        return "digests" in self.body["status"] or bool(self.body["status"].get("rebuilds"))


@dataclass(frozen=True)
class Named:
    """All that has one name, the oldest first."""

    name: str
    builds: list[Build]

    @classmethod
    async def read(cls, tenant: Tenant, name: str) -> Self:
        found = (
            await tenant.present(Kind.CHECKPOINT, f"{TEMPLATE_LABEL}={name}") if _NAME.fullmatch(name) else []
        )
        if not found and (applied := await tenant.find(Kind.CHECKPOINT, name)):
            found = [applied]
        return cls.of(name, found)

    @classmethod
    def of(cls, name: str, bodies: list[Json]) -> Self:
        return cls(
            name, list(map(Build.of, sorted(bodies, key=lambda each: each["metadata"]["creationTimestamp"])))
        )

    @property
    def tags(self) -> dict[str, Build]:
        given = [
            (at, tag, each)
            for each in self.builds
            for tag, at in each.marks.tags.items()
            if each.is_ready or not each.is_ours
        ]
        return {tag: build for _, tag, build in sorted(given, key=lambda each: each[0])}

    def tags_of(self, build: Build) -> list[str]:
        return sorted(tag for tag, holder in self.tags.items() if holder is build)

    def find(self, tag: str | None) -> Build | None:
        """By a tag, or by a build's id."""
        return self.tags.get(tag or DEFAULT_TAG) or next(
            (each for each in self.builds if str(each.marks.id) == tag), None
        )

    def require_ours(self) -> None:
        if not all(each.is_ours for each in self.builds):
            message = f"The Checkpoint {self.name} was not made through this API. Choose another name."
            raise HttpError(HTTPStatus.CONFLICT, message)

    def manifest(self, marks: Marks, spec: Json, labels: Json, may_take_name: bool) -> Json:
        """For a further build."""
        stem = re.sub("[._]", "-", self.name)[: NAME_LIMIT - 9]
        is_plain = may_take_name and not self.builds and "_" not in self.name
        name = self.name if is_plain else f"{stem}-{marks.id.hex[:8]}"
        body = manifests.manifest(Kind.CHECKPOINT, name, name, spec, labels | {TEMPLATE_LABEL: self.name})
        body["metadata"]["annotations"] = marks.annotation()
        return body

    async def prune(self, tenant: Tenant) -> None:
        """Delete the finished builds that no tag means any more."""
        for each in self.builds:
            is_over = each.is_ready or each.body["status"].get("phase") == CheckpointPhase.FAILED
            if each.is_ours and is_over and not self.tags_of(each):
                await tenant.discard(each.body)


def split(reference: str) -> tuple[str, str | None]:
    """E2B's names ignore case, and may begin with a team's name."""
    name, _, tag = reference.lower().rpartition("/")[2].partition(":")
    return name, tag or None


def new_name(reference: str, tags: list[str]) -> tuple[str, list[str]]:
    name, tag = split(reference)
    if not _NAME.fullmatch(name):
        message = "A name has up to 63 letters and digits, which can have '-', '_' and '.' between them."
        raise HttpError(HTTPStatus.BAD_REQUEST, message)
    return name, valid_tags([*filter(None, [tag]), *tags]) or [DEFAULT_TAG]


def valid_tags(tags: list[str]) -> list[str]:
    if len(tags) > _TAG_LIMIT or not all(_TAG.fullmatch(each.lower()) for each in tags):
        raise HttpError(
            HTTPStatus.BAD_REQUEST, f"Give up to {_TAG_LIMIT} tags of letters, digits, '-', '_' and '.'."
        )
    return list(dict.fromkeys(each.lower() for each in tags))


def not_found(tenant: Tenant, reference: str) -> HttpError:
    return HttpError(
        HTTPStatus.NOT_FOUND, f"There is no Checkpoint {reference!r} in the namespace {tenant.namespace}."
    )

"""Creating, changing and waiting for the objects of one namespace."""

import asyncio
import math
from collections.abc import Callable
from contextlib import aclosing
from http import HTTPStatus
from typing import Any, Self

from emberbox._api import connect, list_objects, sdk_errors
from emberbox.config import Config
from emberbox.errors import ApiError, NotReadyError
from emberbox_api.deadline import annotations
from emberbox_api.durability import Durability
from emberbox_api.kube import MERGE_PATCH, Json, Kube, orphan_path, resource_path
from emberbox_api.names import CONNECT_GROUP, Kind
from emberbox_api.status import Condition, ConditionType, PlacedStatus, Reason, Status
from emberbox_api.ttl import Deadline

_AT_REST = (Reason.EXPIRED, Reason.POWERED_OFF)
_RETRY_SECONDS = 75
"""Within this time, a step that has failed is tried again."""


class ResourceClient:
    field_manager = "kubectl-sandbox"
    fatal_reasons: tuple[Reason, ...] = (
        Reason.SOURCE_NOT_FOUND,
        Reason.SECRET_NOT_FOUND,
        Reason.CONFIG_MAP_NOT_FOUND,
        Reason.IMAGE_PULL_FAILED,
        Reason.CAPTURE_FAILED,
        Reason.HOOK_FAILED,
    )
    """These end a wait. The operator keeps retrying, but a user who is waiting would rather be told."""

    def __init__(self, kube: Kube, namespace: str, config: Config) -> None:
        self.kube = kube
        self.namespace = namespace
        self.waits = config.wait > 0
        self._config = config

    @classmethod
    async def connect(cls, config: Config) -> Self:
        return cls(*await connect(config), config)

    async def get(self, kind: Kind, name: str) -> Json:
        with sdk_errors():
            return await self.kube.request("GET", self._path(kind, name))

    async def list(self, kind: Kind, selector: str | None = None, all_namespaces: bool = False) -> list[Json]:
        return await list_objects(self.kube, kind, None if all_namespaces else self.namespace, selector)

    async def create(self, manifest: Json, dry_run: bool = False) -> Json:
        with sdk_errors():
            path = self._path(Kind(manifest["kind"])) + self._write_options(dry_run)
            return await self.kube.request("POST", path, manifest)

    async def patch(self, name: str, patch: Json, dry_run: bool = False, kind: Kind = Kind.SANDBOX) -> Json:
        with sdk_errors():
            path = self._path(kind, name) + self._write_options(dry_run)
            return await self.kube.request("PATCH", path, patch, MERGE_PATCH)

    async def patch_spec(
        self, name: str, uid: str | None = None, dry_run: bool = False, **spec: object
    ) -> Json:
        """Change fields of a Sandbox's spec. With a `uid`, a later Sandbox of that name refuses the patch."""
        return await self.patch(name, {"metadata": {"uid": uid} if uid else {}, "spec": spec}, dry_run)

    async def move_deadline(self, name: str, **request: Any) -> Json:
        """Send a `DeadlineRequest`, and return the Sandbox as it is afterwards."""
        with sdk_errors():
            path = resource_path(Kind.SANDBOX, self.namespace, name, CONNECT_GROUP)
            await self.kube.request("POST", f"{path}/deadline", request)
        return await self.get(Kind.SANDBOX, name)

    async def delete(self, kind: Kind, name: str, uid: str | None = None, dry_run: bool = False) -> str:
        """Ask for the deletion, and return the UID of the object."""
        options = {"preconditions": {"uid": uid}, "dryRun": ["All"] if dry_run else []}
        with sdk_errors():
            answer = await self.kube.request("DELETE", self._path(kind, name), options)
        return str(answer["details"]["uid"] if answer["kind"] == "Status" else answer["metadata"]["uid"])

    async def wait_until_ready(self, written: Json, condition: ConditionType = ConditionType.READY) -> Json:
        """Wait until the condition holds for the version that was just written. Return the object then."""
        kind, name, uid = Kind(written["kind"]), written["metadata"]["name"], written["metadata"]["uid"]

        def is_ready(body: Json | None) -> bool:
            if not body or body["metadata"]["uid"] != uid or "deletionTimestamp" in body["metadata"]:
                raise NotReadyError(None, f"{kind} {name} was deleted meanwhile")
            if (state := body["spec"].get("state")) != written["spec"].get("state"):
                raise NotReadyError(None, f"someone else set the state of {name} to {state} meanwhile")
            status, ready = Status.model_validate(body["status"]), _ready_condition(body)
            if not ready or status.holds(condition):
                return bool(ready)
            if status.holds(ConditionType.STALLED) or ready.reason in (*self.fatal_reasons, *_AT_REST):
                raise NotReadyError(ready.reason, f"{kind} {name}: {ready.reason}: {ready.message}")
            return False

        if not self.waits:
            return written
        if (old := _ready_condition(written)) and old.reason in self.fatal_reasons:
            # The write changed nothing, so this failure is an old one. Its cause may have been fixed since.
            await self.watch(
                kind, name, lambda body: not body or _ready_condition(body) != old, _RETRY_SECONDS
            )
        elif is_ready(written):
            return written
        return await self.watch(kind, name, is_ready) or written

    async def wait_until_gone(self, kind: Kind, name: str, uid: str) -> None:
        if self.waits:
            await self.watch(kind, name, lambda body: not body or body["metadata"]["uid"] != uid)

    async def wait_until_durable(self, ready: Json) -> Json:
        """For an object that is Ready and at rest. Return it once the bucket has it as it is."""
        kind, name, metadata = Kind(ready["kind"]), ready["metadata"]["name"], ready["metadata"]

        def is_durable(body: Json | None) -> bool:
            if (
                not body
                or body["metadata"]["uid"] != metadata["uid"]
                or "deletionTimestamp" in body["metadata"]
            ):
                raise NotReadyError(None, f"{kind} {name} was deleted meanwhile")
            if body["spec"].get("state") != ready["spec"].get("state"):
                raise NotReadyError(None, f"someone else changed the state of {name} meanwhile")
            status = PlacedStatus.model_validate(body["status"])
            durable = status.condition(ConditionType.DURABLE)
            if not durable or durable.reason == Reason.NO_BUCKET:
                is_chosen = (body["spec"].get("durability") or status.inherited_durability) == Durability.NODE
                why = "its durability is Node" if is_chosen else "the cluster has no bucket"
                raise NotReadyError(Reason.NO_BUCKET, f"{kind} {name} is only on its node: {why}")
            return durable.status == "True"

        if not self.waits or is_durable(ready):
            return ready
        return await self.watch(kind, name, is_durable) or ready

    async def wait_until_discarded(self, orphan: str) -> None:
        try:
            with sdk_errors():
                versions = self.kube.follow(orphan_path(self.namespace), orphan)
                async with asyncio.timeout(self._config.wait), aclosing(versions):
                    while await anext(versions):
                        pass
        except TimeoutError:
            message = f"stopped waiting for orphan {orphan} to go: its node or the bucket may not answer"
            raise NotReadyError(None, message) from None

    async def watch(
        self, kind: Kind, name: str, until: Callable[[Json | None], bool], timeout: float = math.inf
    ) -> Json | None:
        reason, progress, timeout = (
            None,
            "the operator has not reported on it",
            min(self._config.wait, timeout),
        )
        try:
            with sdk_errors():
                versions = self.kube.follow(self._path(kind), name)
                async with asyncio.timeout(timeout), aclosing(versions):
                    while not until(body := await anext(versions)):
                        if body and (ready := _telling_condition(body)):
                            latest = f"{ready.reason}: {ready.message}".removesuffix(": ")
                            if latest != progress and self._config.on_progress:
                                self._config.on_progress(f"{name}: {latest}")
                            reason, progress = ready.reason, latest
                    return body
        except TimeoutError:
            message = f"stopped waiting for {kind} {name} after {timeout:g} s ({progress})"
            raise NotReadyError(reason, message) from None

    def _path(self, kind: Kind, name: str | None = None) -> str:
        return resource_path(kind, self.namespace, name)

    def _write_options(self, dry_run: bool) -> str:
        return f"?fieldManager={self.field_manager}&fieldValidation=Strict" + "&dryRun=All" * dry_run


def require_same_uid(name: str, expected: str, found: str) -> None:
    if found != expected:
        raise ApiError(HTTPStatus.CONFLICT, f"Sandbox {name} was deleted, and another has its name")


def _telling_condition(body: Json) -> Condition | None:
    """Return the condition that says what the object is waiting for."""
    ready = _ready_condition(body)
    if ready and ready.status != "True" and ready.reason != Reason.MOVING:
        return ready
    status = Status.model_validate(body.get("status", {}))
    durable = status.condition(ConditionType.DURABLE)
    is_behind = durable and durable.status != "True" and durable.reason != Reason.CHANGING and durable.message
    return status.condition(ConditionType.MOVING) or (durable if is_behind else None)


def _ready_condition(body: Json) -> Condition | None:
    """Return the Ready condition, or None until the operator has seen the latest spec and annotations."""
    status = body.get("status", {})
    applied = Deadline.model_validate(status["deadline"]) if "deadline" in status else None
    if body["kind"] == Kind.SANDBOX and any(
        annotations.pending(body["metadata"].get("annotations", {}), applied)
    ):
        return None
    ready = Status.model_validate(status).condition(ConditionType.READY)
    return ready if ready and ready.observed_generation == body["metadata"]["generation"] else None

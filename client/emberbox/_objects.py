"""Creating, changing and waiting for Sandboxes and Checkpoints."""

import asyncio
import math
from collections.abc import Callable
from contextlib import aclosing
from http import HTTPStatus
from typing import Any, Self

from emberbox import _api
from emberbox.config import Config
from emberbox.errors import ApiError, NotReadyError
from emberbox_api.deadline import annotations
from emberbox_api.kube import MERGE_PATCH, Json, Kube, resource_path
from emberbox_api.names import CONNECT_GROUP, Kind
from emberbox_api.status import Condition, ConditionType, Reason, Status
from emberbox_api.ttl import Deadline

# Waiting would be right for a manifest. Someone who is waiting would rather be told.
_NOT_WORTH_WAITING = (
    Reason.SOURCE_NOT_FOUND,
    Reason.SECRET_NOT_FOUND,
    Reason.CONFIG_MAP_NOT_FOUND,
    Reason.IMAGE_PULL_FAILED,
    Reason.CAPTURE_FAILED,
    Reason.HOOK_FAILED,
)
_RETRY_SECONDS = 75
"""By then, whatever failed has been tried again."""


class Objects:
    """Those of one namespace."""

    field_manager = "kubectl-sandbox"
    not_worth_waiting: tuple[Reason, ...] = _NOT_WORTH_WAITING

    def __init__(self, kube: Kube, namespace: str, config: Config) -> None:
        self.kube = kube
        self.namespace = namespace
        self.waits = config.wait > 0
        self._config = config

    @classmethod
    async def of(cls, config: Config) -> Self:
        return cls(*await _api.connect(config), config)

    async def get(self, kind: Kind, name: str) -> Json:
        with _api.translated():
            return await self.kube.request("GET", self._path(kind, name))

    async def list(self, kind: Kind, selector: str | None = None, everywhere: bool = False) -> list[Json]:
        return await _api.listed(self.kube, kind, None if everywhere else self.namespace, selector)

    async def create(self, manifest: Json, dry_run: bool = False) -> Json:
        with _api.translated():
            return await self.kube.request(
                "POST", self._path(Kind(manifest["kind"])) + self._as_us(dry_run), manifest
            )

    async def patch(self, name: str, patch: Json, dry_run: bool = False) -> Json:
        with _api.translated():
            return await self.kube.request(
                "PATCH", self._path(Kind.SANDBOX, name) + self._as_us(dry_run), patch, MERGE_PATCH
            )

    async def move_deadline(self, name: str, **request: Any) -> Json:
        """Return the Sandbox as it is afterwards."""
        path = resource_path(Kind.SANDBOX, self.namespace, name, CONNECT_GROUP)
        with _api.translated():
            await self.kube.request("POST", f"{path}/deadline", request)
        return await self.get(Kind.SANDBOX, name)

    async def delete(self, kind: Kind, name: str, uid: str | None = None, dry_run: bool = False) -> str:
        """Return the UID of what is being deleted."""
        options = {"preconditions": {"uid": uid}, "dryRun": ["All"] if dry_run else []}
        with _api.translated():
            answer = await self.kube.request("DELETE", self._path(kind, name), options)
        return str(answer["details"]["uid"] if answer["kind"] == "Status" else answer["metadata"]["uid"])

    async def wait_until_ready(self, written: Json, condition: ConditionType = ConditionType.READY) -> Json:
        """Wait for the version of the object that was just written, and return it as it is then."""
        kind, ours = Kind(written["kind"]), written["metadata"]

        def is_there(body: Json | None) -> bool:
            if not body or body["metadata"]["uid"] != ours["uid"] or "deletionTimestamp" in body["metadata"]:
                raise NotReadyError(None, f"{kind} {ours['name']} was deleted meanwhile")
            if (state := body["spec"].get("state")) != written["spec"].get("state"):
                raise NotReadyError(
                    None, f"someone else set the state of {ours['name']} to {state} meanwhile"
                )
            status, ready = Status.model_validate(body["status"]), _current_readiness(body)
            if not ready or status.holds(condition):
                return bool(ready)
            if status.holds(ConditionType.STALLED) or ready.reason in (
                *self.not_worth_waiting,
                Reason.EXPIRED,
            ):
                raise NotReadyError(ready.reason, f"{kind} {ours['name']}: {ready.reason}: {ready.message}")
            return False

        if not self.waits:
            return written
        if (old := _current_readiness(written)) and old.reason in self.not_worth_waiting:
            # We changed nothing, so this failure is from before. Its cause may have been mended since.
            await self._follow(
                kind, ours["name"], lambda body: not body or _current_readiness(body) != old, _RETRY_SECONDS
            )
        elif is_there(written):
            return written
        return await self._follow(kind, ours["name"], is_there) or written

    async def wait_until_gone(self, kind: Kind, name: str, uid: str) -> None:
        if self.waits:
            await self._follow(kind, name, lambda body: not body or body["metadata"]["uid"] != uid)

    async def _follow(
        self, kind: Kind, name: str, is_there: Callable[[Json | None], bool], at_most: float = math.inf
    ) -> Json | None:
        reason, progress, limit = None, "no word from the operator", min(self._config.wait, at_most)
        try:
            with _api.translated():
                async with (
                    asyncio.timeout(limit),
                    aclosing(self.kube.follow(self._path(kind), name)) as versions,
                ):
                    while not is_there(body := await anext(versions)):
                        if body and (ready := _current_readiness(body)) and ready.status != "True":
                            news = f"{ready.reason}: {ready.message}".removesuffix(": ")
                            if news != progress and self._config.on_progress:
                                self._config.on_progress(f"{name}: {news}")
                            reason, progress = ready.reason, news
                    return body
        except TimeoutError:
            message = f"stopped waiting for {kind} {name} after {limit:g} s ({progress})"
            raise NotReadyError(reason, message) from None

    def _path(self, kind: Kind, name: str | None = None) -> str:
        return resource_path(kind, self.namespace, name)

    def _as_us(self, dry_run: bool) -> str:
        return f"?fieldManager={self.field_manager}&fieldValidation=Strict" + "&dryRun=All" * dry_run


def require_same(name: str, uid: str, found: str) -> None:
    if found != uid:
        raise ApiError(HTTPStatus.CONFLICT, f"Sandbox {name} was deleted, and another has its name")


def _current_readiness(body: Json) -> Condition | None:
    status = body.get("status", {})
    applied = Deadline.model_validate(status["deadline"]) if "deadline" in status else None
    pending = annotations.pending(body["metadata"].get("annotations", {}), applied)
    if body["kind"] == Kind.SANDBOX and any(pending):
        return None
    ready = Status.model_validate(status).condition(ConditionType.READY)
    return ready if ready and ready.observed_generation == body["metadata"]["generation"] else None

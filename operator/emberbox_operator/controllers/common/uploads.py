"""Keeps the bucket up with an object that is on a node: asks its agent for uploads, and commits them."""

import time
from collections.abc import Iterator
from datetime import UTC, datetime

from emberbox_api.durability import Durability
from emberbox_api.kube import Json
from emberbox_api.sandbox import Sandbox
from emberbox_api.status import ConditionType, Reason
from emberbox_node.tickets import BucketCopy, UploadTicket
from emberbox_node.wire import Feature, Observed, UploadState
from emberbox_operator.agents.connection import AgentConnection
from emberbox_operator.bucket.catalog import Catalog
from emberbox_operator.bucket.heads import Head
from emberbox_operator.controllers.common import source
from emberbox_operator.controllers.common.conditions import ConditionUpdate
from emberbox_operator.controllers.common.context import Context
from emberbox_operator.controllers.common.desired import original_of, stamp_of
from emberbox_operator.controllers.common.objects import (
    Placed,
    durability_of,
    epoch_of,
    has_data,
    node_of,
    revision_of,
    uid_on_node,
)
from emberbox_operator.controllers.common.observation import InBucket
from emberbox_operator.runtime.keys import BUCKET, key_of
from emberbox_operator.scheduling.features import why_too_old

_DATA_FIELDS = {
    *("resources", "network", "image_digest", "restarts", "command_restarts", "exit_code"),
    *("lineage", "credentials"),
    *("bytes", "digests", "compatibility", "captured_at"),
}
"""Those of either kind's status that describe its data."""
_NO_BUCKET = "This cluster has no bucket, so its data is only on its node."
_NOT_AT_REST = "The bucket gets its state each time that it is paused or stopped."


def not_durable(reason: str, message: str, durable_at: datetime | None) -> InBucket:
    return InBucket(ConditionUpdate(ConditionType.DURABLE, "False", reason, message), durable_at)


def durable(head: Head) -> InBucket:
    return InBucket(ConditionUpdate(ConditionType.DURABLE, "True", Reason.UPLOADED), head.rested_at)


def changing(durable_at: datetime | None) -> InBucket:
    return not_durable(Reason.CHANGING, _NOT_AT_REST, durable_at)


def identity(obj: Placed) -> Json:
    """The fields of a head that say whose it is, and where that object is."""
    return {
        **key_of(obj)._asdict(),
        "uid": uid_on_node(obj),
        "node": node_of(obj),
        "epoch": epoch_of(obj),
        "revision": revision_of(obj),
        "stamp": stamp_of(obj),
    }


def refresh(catalog: Catalog, obj: Placed, head: Head, status: Json | None = None) -> bool:
    """Have the head say what the object does, for a cluster that has lost that. Return whether it does."""
    fields = identity(obj) | {"status": status or head.status}
    if not (is_current := all(getattr(head, name) == value for name, value in fields.items())):
        catalog.commit(Head.model_validate(dict(head) | fields | {"original": original_of(obj)}))
    return is_current


async def tend(
    ctx: Context, obj: Placed, agent: AgentConnection, observed: Observed | None
) -> InBucket | None:
    wanted, key = durability_of(obj), key_of(obj)
    waiting_since = ctx.backlog.pop(key, time.time())
    if not (catalog := ctx.catalog):
        return not_durable(Reason.NO_BUCKET, _NO_BUCKET, None) if wanted is Durability.BUCKET else InBucket()
    if obj.status.parked and not (observed and observed.has_content):
        return None
    if wanted is Durability.NODE:
        if not catalog.forget(key, uid_on_node(obj)):
            ctx.cache.subscribe(key, to=BUCKET)
        return InBucket()
    if not observed or observed.replica or not observed.has_content:
        return changing(obj.status.durable_at)
    found = await _Uploads(ctx, catalog, obj, agent, observed).tend()
    if not catalog.is_usable or not (found and found.is_current):
        ctx.cache.subscribe(key, to=BUCKET)
    if found and found.condition and found.condition.reason not in (Reason.UPLOADED, Reason.CHANGING):
        ctx.backlog[key] = waiting_since
    return found


class _Uploads:
    def __init__(
        self, ctx: Context, catalog: Catalog, obj: Placed, agent: AgentConnection, observed: Observed
    ) -> None:
        self._ctx, self._catalog, self._obj, self._agent, self._observed = ctx, catalog, obj, agent, observed
        self._uid, self._key = uid_on_node(obj), key_of(obj)

    async def tend(self) -> InBucket | None:
        catalog, observed, moment = self._catalog, self._observed, self._observed.rested_at
        if not catalog.is_loaded:
            return self._while_unread()
        head, finished = catalog.sound_head(self._uid), self._uncommitted()
        durable_at = head.rested_at if head else None
        is_there = bool(head and durable_at == moment and not self._lacks_image(head.stored))
        if finished:
            self._commit(finished)
        elif head and (is_there or head.epoch != epoch_of(self._obj)):
            refresh(catalog, self._obj, head, self._data_fields() if is_there else None)
        if head and is_there and self._will_stay():
            return durable(head)
        if why := why_too_old([Feature.BUCKET], self._agent.inventory.features):
            return not_durable(Reason.NODE_OUTDATED, f"{self._agent.client.node} is {why}.", durable_at)
        if not moment or is_there:
            return self._not_at_rest(durable_at)
        asked = (each for each in observed.uploads if each is finished or not each.result)
        if not (upload := next((each for each in asked if each.rested_at == moment), None)):
            await self._ask(moment)
        if problem := (upload and upload.problem) or catalog.problem:
            return not_durable(problem.reason, problem.message, durable_at)
        return not_durable(Reason.UPLOADING, upload.progress if upload else "", durable_at)

    def _while_unread(self) -> InBucket | None:
        status, moment, problem = self._obj.status, self._observed.rested_at, self._catalog.problem
        if not moment or not self._will_stay():
            return self._not_at_rest(status.durable_at)
        if moment == status.durable_at:
            return None
        reason, message = (problem.reason, problem.message) if problem else (Reason.UPLOADING, "")
        return not_durable(reason, message, status.durable_at)

    def _not_at_rest(self, durable_at: datetime | None) -> InBucket:
        if isinstance(self._obj, Sandbox):
            return changing(durable_at)
        return not_durable(Reason.UPLOADING, "", durable_at)

    def _will_stay(self) -> bool:
        """Whether nothing but a new request can change it."""
        observed = self._observed
        is_suspended = observed.problem and observed.problem.reason == Reason.NODE_SUSPENDED
        return observed.revision == revision_of(self._obj) and not (is_suspended or observed.is_fenced)

    def _uncommitted(self) -> UploadState | None:
        """The upload that has finished, unless the collector may have been at it."""
        catalog, head = self._catalog, self._catalog.head(self._uid)
        for upload in self._observed.uploads:
            is_timely = abs(datetime.now(UTC) - upload.issued_at) < catalog.upload_limit
            is_new = upload.result and not (head and head.stored == upload.result.stored)
            is_sound = upload.result and not self._lacks_image(upload.result.stored)
            if is_timely and is_new and is_sound and catalog.keyring.has(self._key.namespace, upload.key_id):
                return upload
        return None

    def _lacks_image(self, stored: BucketCopy) -> bool:
        return self._catalog.has_damaged_image(self._key.namespace, stored)

    def _commit(self, upload: UploadState) -> None:
        if upload.result and has_data(self._obj):
            fields = {"rested_at": upload.rested_at, "key_id": upload.key_id, "status": self._data_fields()}
            fields |= identity(self._obj) | dict(upload.result) | {"original": original_of(self._obj)}
            self._catalog.commit(Head.model_validate(fields))

    def _data_fields(self) -> Json:
        return self._obj.status.model_dump(mode="json", exclude_none=True, include=_DATA_FIELDS)

    async def _ask(self, moment: datetime) -> None:
        catalog, namespace = self._catalog, self._key.namespace
        if not (key_id := catalog.key_id(self._key, self._uid)):
            return
        needed = (await self._agent.client.details(self._uid)).blobs
        # The first blob is the image. Another sandbox of that is likely to be a relative.
        relatives = [*self._relatives(), *(catalog.newest_with(namespace, each) for each in needed[:1])]
        ticket = UploadTicket(
            **dict(catalog.blob_terms(namespace, key_id, needed)),
            rested_at=moment,
            issued_at=datetime.now(UTC),
            bases=list(
                dict.fromkeys(each.stored.index for each in relatives if each and each.key_id == key_id)
            ),
        )
        await self._agent.client.upload(self._uid, ticket)

    def _relatives(self) -> Iterator[Head | None]:
        yield self._catalog.head(self._uid)
        if parent := source.key_of(self._obj):
            yield next(map(self._catalog.head, self._catalog.uids_named(parent)), None)

"""The HTTP API: sandboxes, and snapshots of them."""

import asyncio
import hashlib
import json
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler

from emberbox import _copies, _deadlines, _specs
from emberbox.errors import ApiError, EmberboxError
from emberbox_api.kube import Json
from emberbox_api.names import (
    METADATA_ANNOTATION,
    SNAPSHOT_OF_LABEL,
    TEMPLATE_ANNOTATION,
    Kind,
)
from emberbox_api.network import Egress
from emberbox_api.sandbox import Phase, Sandbox, State
from emberbox_api.sizes import to_mib
from emberbox_api.status import ConditionType
from emberbox_api.streams import Verb
from emberbox_gateway.e2b import asked, bodies, errors, shown
from emberbox_gateway.e2b.listing import SandboxQuery, SnapshotQuery
from emberbox_gateway.e2b.pausing import Pausing
from emberbox_gateway.e2b.tenancy import Keys, Tenant
from emberbox_gateway.e2b.visit import Visit
from emberbox_gateway.entrance import Entrance
from emberbox_gateway.refusals import RefusalError
from emberbox_node.wire import sandbox_id

log = logging.getLogger(__name__)

BASE_TEMPLATE = "base"
"""What SDKs ask for when they are given no template."""
_DELETION_SECONDS = 20
_USAGE = ("cpuUsedPct", "memTotal", "memUsed", "memCache", "diskTotal", "diskUsed")

_Route = Callable[[web.Request, Tenant], Awaitable[web.Response]]


class Api:
    def __init__(self, entrance: Entrance, keys: Keys, base_image: str | None) -> None:
        self._entrance = entrance
        self._keys = keys
        self._base_image = base_image
        self._pausing = Pausing()

    def routes(self) -> list[web.RouteDef]:
        one = "/sandboxes/{id}"
        table: list[tuple[str, str, _Route]] = [
            ("POST", "/sandboxes", self._create),
            ("POST", "/sandboxes-cold", self._create_cold),
            ("GET", "/sandboxes", self._list),
            ("GET", one, self._get),
            ("DELETE", one, self._kill),
            ("POST", f"{one}/pause", self._pause),
            ("POST", f"{one}/resume", self._connect),
            ("POST", f"{one}/connect", self._connect),
            ("POST", f"{one}/timeout", self._set_timeout),
            ("POST", f"{one}/refreshes", self._refresh),
            ("PUT", f"{one}/network", self._set_network),
            ("GET", f"{one}/metrics", self._metrics),
            ("POST", f"{one}/fork", self._fork),
            ("POST", f"{one}/snapshots", self._snapshot),
            ("GET", "/snapshots", self._list_snapshots),
            ("DELETE", "/templates/{name}", self._delete_snapshot),
        ]
        return [
            web.route(method, version + path, self._guarded(route))
            for method, path, route in table
            for version in ("", "/v2")
        ]

    def _guarded(self, route: _Route) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            try:
                tenant = await self._keys.tenant(request)
                if request.method != "GET":
                    log.info("a key of %s asks %s %r", tenant.namespace, request.method, request.path)
                return await route(request, tenant)
            except errors.FAILURES as error:
                return errors.response(error)

        return handle

    async def _named(self, request: web.Request, tenant: Tenant) -> tuple[Json, Sandbox]:
        body = await tenant.sandbox(self._entrance.directory, request.match_info["id"])
        return body, Sandbox.model_validate(body)

    async def _running(self, request: web.Request, tenant: Tenant) -> tuple[Json, Sandbox]:
        body, sandbox = await self._named(request, tenant)
        if shown.state(sandbox) == shown.PAUSED:
            raise RefusalError(HTTPStatus.NOT_FOUND, "The sandbox is paused: connect to it first.")
        return body, sandbox

    def _show(self, body: Json, status: HTTPStatus) -> web.Response:
        return web.json_response(shown.whole(body, self._entrance), status=status)

    async def _create(self, request: web.Request, tenant: Tenant) -> web.Response:
        new = await bodies.read(request, asked.FromTemplate)
        is_open = True
        if template := await tenant.find(Kind.CHECKPOINT, new.template_id):
            size = template["status"].get("resources", {})
            fixed = (None, size.get("cpu")), (None, size and to_mib(size["memory"]))
            if new.cpu_count not in fixed[0] or new.memory_mb not in fixed[1]:
                raise errors.unsupported("a size that differs from the template's")
            source = {"checkpoint": new.template_id}
            if new.allow_internet_access is None and new.has_lists:
                # A list must not open a closed template.
                status = (await tenant.wait_until_ready(template))["status"]
                is_open = status.get("network", {}).get("egress", {}).get("allowInternetAccess", True)
        elif new.template_id == BASE_TEMPLATE and self._base_image:
            source = {"image": self._base_image}
        else:
            message = f"There is no Checkpoint {new.template_id!r} in the namespace {tenant.namespace}."
            raise RefusalError(HTTPStatus.NOT_FOUND, message)
        return await self._start(request, tenant, new.spec(source, is_open), new.metadata)

    async def _create_cold(self, request: web.Request, tenant: Tenant) -> web.Response:
        new = await bodies.read(request, asked.FromImage)
        return await self._start(request, tenant, new.spec({"image": new.image}), new.metadata)

    async def _start(
        self, request: web.Request, tenant: Tenant, spec: Json, metadata: dict[str, str]
    ) -> web.Response:
        name = None
        if key := request.headers.get("Idempotency-Key"):
            name = "e2b-" + hashlib.sha256(json.dumps([key, spec, metadata]).encode()).hexdigest()[:16]
        manifest = _specs.manifest(Kind.SANDBOX, name, "e2b", spec)
        if metadata:
            manifest["metadata"]["annotations"] = {METADATA_ANNOTATION: json.dumps(metadata)}
        if name and (earlier := await tenant.find(Kind.SANDBOX, name)):
            return self._show(await tenant.wait_until_ready(earlier), HTTPStatus.CREATED)
        try:
            created = await tenant.create(manifest)
        except ApiError as error:
            if name and error.status == HTTPStatus.CONFLICT:
                message = "An earlier request with this Idempotency-Key is starting, or being cleared away."
                raise RefusalError(HTTPStatus.SERVICE_UNAVAILABLE, message) from error
            raise
        try:
            return self._show(await tenant.wait_until_ready(created), HTTPStatus.CREATED)
        except BaseException as error:
            # A client that has hung up may come back with the same key.
            if not (name and isinstance(error, asyncio.CancelledError)):
                await _discard(tenant, created)
            raise

    async def _list(self, request: web.Request, tenant: Tenant) -> web.Response:
        defaults = {} if request.path.startswith("/v2") else {"state": shown.RUNNING}
        query = SandboxQuery.model_validate(defaults | dict(request.query))
        found = [each for each in await tenant.present(Kind.SANDBOX) if query.matches(shown.listed(each))]
        return query.page(found, shown.listed)

    async def _get(self, request: web.Request, tenant: Tenant) -> web.Response:
        return self._show((await self._named(request, tenant))[0], HTTPStatus.OK)

    async def _kill(self, request: web.Request, tenant: Tenant) -> web.Response:
        about = (await self._named(request, tenant))[1].metadata
        await tenant.delete(Kind.SANDBOX, about.name, about.uid)
        # So that its room is free for the next. It goes in any case.
        with suppress(TimeoutError, EmberboxError):
            async with asyncio.timeout(_DELETION_SECONDS):
                await tenant.wait_until_gone(Kind.SANDBOX, about.name, about.uid)
        return _done()

    async def _pause(self, request: web.Request, tenant: Tenant) -> web.Response:
        pause = await bodies.read(request, asked.Pause)
        _, sandbox = await self._named(request, tenant)
        if shown.state(sandbox) == shown.PAUSED and sandbox.status.phase is not Phase.RUNNING:
            raise RefusalError(HTTPStatus.CONFLICT, "The sandbox is paused already.")
        if pause.memory:
            await self._pausing.pause(tenant, sandbox)
        else:
            await tenant.change(sandbox, state=State.STOPPED)
        return _done()

    async def _connect(self, request: web.Request, tenant: Tenant) -> web.Response:
        connect = await bodies.read(request, asked.Connect)
        body, sandbox = await self._named(request, tenant)
        if shown.state(sandbox) == shown.RUNNING:
            if request.path.endswith("/resume"):
                raise RefusalError(HTTPStatus.CONFLICT, "The sandbox is running already.")
            await tenant.wait_until_ready(body, ConditionType.RUNNING)
            return self._show(await _deadlines.extend(tenant, body, connect.timeout), HTTPStatus.OK)
        if not connect.memory:
            body = await tenant.change(sandbox, state=State.STOPPED)
        return self._show(await _deadlines.resume(tenant, body, connect.timeout), HTTPStatus.CREATED)

    async def _set_timeout(self, request: web.Request, tenant: Tenant) -> web.Response:
        seconds = (await bodies.read(request, asked.SetTimeout)).timeout
        await _deadlines.replace(tenant, (await self._running(request, tenant))[0], seconds)
        return _done()

    async def _refresh(self, request: web.Request, tenant: Tenant) -> web.Response:
        seconds = (await bodies.read(request, asked.Refresh)).duration
        await _deadlines.extend(tenant, (await self._running(request, tenant))[0], seconds)
        return _done()

    async def _set_network(self, request: web.Request, tenant: Tenant) -> web.Response:
        rules = await bodies.read(request, asked.NetworkUpdate)
        _, sandbox = await self._running(request, tenant)
        is_open = rules.allow_internet_access
        if is_open is None:
            # It stays as it is. The spec comes first, since the status may be behind a change.
            written = (sandbox.spec.network and sandbox.spec.network.egress) or Egress()
            is_open = written.resolved(shown.egress(sandbox)).allow_internet_access
        # An empty allowOut, since a copy would inherit one that is left out.
        egress = {
            "allowInternetAccess": is_open,
            "allowOut": rules.allow_out or [],
            "denyOut": rules.deny_out,
        }
        await tenant.change(sandbox, network={"egress": egress})
        return _done()

    async def _metrics(self, request: web.Request, tenant: Tenant) -> web.Response:
        """No history is kept, so it is one sample, taken now."""
        _, sandbox = await self._named(request, tenant)
        now, end = int(time.time()), request.query.get("end", "")
        is_past = end.isdecimal() and float(end) < now - 1
        if is_past or not sandbox.status.holds(ConditionType.RUNNING) or not sandbox.status.resources:
            return web.json_response([])
        visit = Visit(await self._entrance.agents.guest(sandbox), None)
        moment = {"timestamp": datetime.fromtimestamp(now, UTC).isoformat(), "timestampUnix": now}
        common = moment | {"cpuCount": sandbox.status.resources.cpu}
        samples = await visit.errand(Verb.USAGE, lambda *fields: list(map(int, fields)), len(_USAGE))
        return web.json_response([common | dict(zip(_USAGE, each, strict=True)) for each in samples[:1]])

    async def _fork(self, request: web.Request, tenant: Tenant) -> web.Response:
        fork = await bodies.read(request, asked.Fork)
        body, sandbox = await self._named(request, tenant)
        parent = _copies.source(body)
        children = _copies.forks(parent, sandbox.metadata.name, [None] * fork.count, {"ttl": fork.timeout})
        handed_down = {TEMPLATE_ANNOTATION: shown.template(sandbox)}
        if metadata := sandbox.metadata.annotations.get(METADATA_ANNOTATION):
            handed_down[METADATA_ANNOTATION] = metadata
        for child in children:
            child["metadata"]["annotations"] = handed_down
        created: list[Json] = []
        started: set[str] = set()
        try:
            outcomes = await _copies.fork(tenant, parent, children, created.append)
            started = {each["metadata"]["uid"] for each in outcomes if isinstance(each, dict)}
        finally:
            await asyncio.gather(
                *(_discard(tenant, each) for each in created if each["metadata"]["uid"] not in started)
            )
        entries = [
            {"sandbox": shown.whole(each, self._entrance)}
            if isinstance(each, dict)
            else {"error": errors.as_json(each)}
            for each in outcomes
        ]
        return web.json_response(entries, status=HTTPStatus.CREATED)

    async def _snapshot(self, request: web.Request, tenant: Tenant) -> web.Response:
        snapshot = await bodies.read(request, asked.Snapshot)
        if not snapshot.memory:
            raise errors.unsupported("a snapshot without memory")
        body, sandbox = await self._named(request, tenant)
        labels = {SNAPSHOT_OF_LABEL: sandbox_id(sandbox.metadata.uid)}
        manifest = _specs.copy(Kind.CHECKPOINT, snapshot.name, sandbox.metadata.name, labels)
        created = await tenant.create(_specs.copying(manifest, _copies.source(body)))
        try:
            await tenant.wait_until_ready(created)
        except BaseException:
            await _discard(tenant, created)
            raise
        return web.json_response(shown.snapshot(created), status=HTTPStatus.CREATED)

    async def _list_snapshots(self, request: web.Request, tenant: Tenant) -> web.Response:
        query = SnapshotQuery.model_validate(dict(request.query))
        found = [
            each
            for each in await tenant.present(Kind.CHECKPOINT, SNAPSHOT_OF_LABEL)
            if query.sandbox_id in (None, each["metadata"]["labels"][SNAPSHOT_OF_LABEL])
            and query.name in (None, each["metadata"]["name"])
        ]
        return query.page(found, shown.snapshot)

    async def _delete_snapshot(self, request: web.Request, tenant: Tenant) -> web.Response:
        """Only a snapshot. A template belongs to whoever applied it."""
        found = await tenant.find(Kind.CHECKPOINT, request.match_info["name"])
        if not found or SNAPSHOT_OF_LABEL not in found["metadata"].get("labels", {}):
            raise RefusalError(HTTPStatus.NOT_FOUND, "There is no snapshot with this id.")
        await tenant.delete(Kind.CHECKPOINT, found["metadata"]["name"], found["metadata"]["uid"])
        return _done()


def _done() -> web.Response:
    return web.Response(status=HTTPStatus.NO_CONTENT)


async def _discard(tenant: Tenant, body: Json) -> None:
    with suppress(ApiError):
        await tenant.delete(Kind(body["kind"]), body["metadata"]["name"], body["metadata"]["uid"])

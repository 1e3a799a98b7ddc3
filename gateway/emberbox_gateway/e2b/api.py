"""The HTTP API: sandboxes, and snapshots of them. It also routes to `secrets.py` and `volumes.py`."""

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

from emberbox.errors import ApiError, EmberboxError
from emberbox.resources import copies, deadlines, manifests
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
from emberbox_gateway.context import PublicContext
from emberbox_gateway.e2b import bodies, errors, requests, responses, rules, secrets
from emberbox_gateway.e2b.listing import SandboxQuery, SnapshotQuery
from emberbox_gateway.e2b.pausing import Pauser
from emberbox_gateway.e2b.session import GuestSession
from emberbox_gateway.e2b.tenants import Keys, Tenant
from emberbox_gateway.e2b.volumes import Volumes, make_way
from emberbox_gateway.errors import HttpError
from emberbox_node.wire import sandbox_id

log = logging.getLogger(__name__)

BASE_TEMPLATE = "base"
"""What E2B's SDKs ask for when they are given no template."""
_DELETION_SECONDS = 20
_USAGE = ("cpuUsedPct", "memTotal", "memUsed", "memCache", "diskTotal", "diskUsed")

_Route = Callable[[web.Request, Tenant], Awaitable[web.StreamResponse]]


class Api:
    def __init__(self, context: PublicContext, keys: Keys, base_image: str | None) -> None:
        self._context = context
        self._keys = keys
        self._base_image = base_image
        self._pauser = Pauser()

    def routes(self) -> list[web.RouteDef]:
        one, content = "/sandboxes/{id}", "/volumecontent/{volume}"
        volumes = Volumes(self._context, self._base_image)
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
            ("POST", "/secrets", secrets.create),
            ("GET", "/secrets", secrets.list_all),
            ("GET", "/secrets/{secret}", secrets.get),
            ("POST", "/secrets/{secret}", secrets.update),
            ("DELETE", "/secrets/{secret}", secrets.destroy),
            ("POST", "/volumes", volumes.create),
            ("GET", "/volumes", volumes.list_all),
            ("GET", "/volumes/{volume}", volumes.get),
            ("DELETE", "/volumes/{volume}", volumes.destroy),
            ("GET", f"{content}/path", volumes.describe),
            ("PATCH", f"{content}/path", volumes.set_attributes),
            ("DELETE", f"{content}/path", volumes.remove),
            ("GET", f"{content}/dir", volumes.list_directory),
            ("POST", f"{content}/dir", volumes.make_directory),
            ("GET", f"{content}/file", volumes.read),
            ("PUT", f"{content}/file", volumes.write),
        ]
        return [
            web.route(method, version + path, self._authenticated(route))
            for method, path, route in table
            for version in ("", "/v2")
        ]

    def _authenticated(self, route: _Route) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            try:
                tenant = await self._keys.tenant(request)
                if request.method != "GET":
                    log.info("a key of %s requests %s %r", tenant.namespace, request.method, request.path)
                return await route(request, tenant)
            except errors.FAILURES as error:
                return errors.response(error)

        return handle

    async def _sandbox(self, request: web.Request, tenant: Tenant) -> tuple[Json, Sandbox]:
        body = await tenant.sandbox(self._context.sandboxes, request.match_info["id"])
        return body, Sandbox.model_validate(body)

    async def _running_sandbox(self, request: web.Request, tenant: Tenant) -> tuple[Json, Sandbox]:
        body, sandbox = await self._sandbox(request, tenant)
        if responses.state(sandbox) == responses.PAUSED:
            raise HttpError(HTTPStatus.NOT_FOUND, "The sandbox is paused: connect to it first.")
        return body, sandbox

    def _respond(self, body: Json, status: HTTPStatus) -> web.Response:
        return web.json_response(responses.detail(body, self._context), status=status)

    async def _create(self, request: web.Request, tenant: Tenant) -> web.Response:
        new = await bodies.read(request, requests.FromTemplate)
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
            raise HttpError(HTTPStatus.NOT_FOUND, message)
        return await self._start(request, tenant, new, new.spec(source, is_open))

    async def _create_cold(self, request: web.Request, tenant: Tenant) -> web.Response:
        new = await bodies.read(request, requests.FromImage)
        return await self._start(request, tenant, new, new.spec({"image": new.image}))

    async def _start(
        self, request: web.Request, tenant: Tenant, new: requests.NewSandbox, spec: Json
    ) -> web.Response:
        name, metadata = None, new.metadata
        for mount in new.volume_mounts or ():
            await make_way(tenant, mount.name)
        if credentials := await rules.credentials_for(tenant, new.network.rules):
            spec = spec | {"credentials": credentials}
        if key := request.headers.get("Idempotency-Key"):
            name = "e2b-" + hashlib.sha256(json.dumps([key, spec, metadata]).encode()).hexdigest()[:16]
        manifest = manifests.manifest(Kind.SANDBOX, name, "e2b", spec)
        if metadata:
            manifest["metadata"]["annotations"] = {METADATA_ANNOTATION: json.dumps(metadata)}
        if name and (earlier := await tenant.find(Kind.SANDBOX, name)):
            return self._respond(await tenant.wait_until_ready(earlier), HTTPStatus.CREATED)
        try:
            created = await tenant.create(manifest)
        except ApiError as error:
            if name and error.status == HTTPStatus.CONFLICT:
                message = "An earlier request with this Idempotency-Key is still starting or being deleted."
                raise HttpError(HTTPStatus.SERVICE_UNAVAILABLE, message) from error
            raise
        try:
            return self._respond(await tenant.wait_until_ready(created), HTTPStatus.CREATED)
        except BaseException as error:
            # A client that has hung up may come back with the same key.
            if not (name and isinstance(error, asyncio.CancelledError)):
                await _discard(tenant, created)
            raise

    async def _list(self, request: web.Request, tenant: Tenant) -> web.Response:
        defaults = {} if request.path.startswith("/v2") else {"state": responses.RUNNING}
        query = SandboxQuery.model_validate(defaults | dict(request.query))
        found = [
            each for each in await tenant.present(Kind.SANDBOX) if query.matches(responses.summary(each))
        ]
        return query.page(found, responses.summary)

    async def _get(self, request: web.Request, tenant: Tenant) -> web.Response:
        return self._respond((await self._sandbox(request, tenant))[0], HTTPStatus.OK)

    async def _kill(self, request: web.Request, tenant: Tenant) -> web.Response:
        metadata = (await self._sandbox(request, tenant))[1].metadata
        await tenant.delete(Kind.SANDBOX, metadata.name, metadata.uid)
        # Wait a while, so that the next sandbox finds the room free. The deletion goes on in any case.
        with suppress(TimeoutError, EmberboxError):
            async with asyncio.timeout(_DELETION_SECONDS):
                await tenant.wait_until_gone(Kind.SANDBOX, metadata.name, metadata.uid)
        return _no_content()

    async def _pause(self, request: web.Request, tenant: Tenant) -> web.Response:
        pause = await bodies.read(request, requests.Pause)
        _, sandbox = await self._sandbox(request, tenant)
        if responses.state(sandbox) == responses.PAUSED and sandbox.status.phase is not Phase.RUNNING:
            raise HttpError(HTTPStatus.CONFLICT, "The sandbox is paused already.")
        if pause.memory:
            await self._pauser.pause(tenant, sandbox)
        else:
            await tenant.change(sandbox, state=State.STOPPED)
        return _no_content()

    async def _connect(self, request: web.Request, tenant: Tenant) -> web.Response:
        connect = await bodies.read(request, requests.Connect)
        body, sandbox = await self._sandbox(request, tenant)
        if responses.state(sandbox) == responses.RUNNING:
            if request.path.endswith("/resume"):
                raise HttpError(HTTPStatus.CONFLICT, "The sandbox is running already.")
            await tenant.wait_until_ready(body, ConditionType.RUNNING)
            return self._respond(await deadlines.refresh(tenant, body, connect.timeout), HTTPStatus.OK)
        if not connect.memory:
            body = await tenant.change(sandbox, state=State.STOPPED)
        return self._respond(await deadlines.resume(tenant, body, connect.timeout), HTTPStatus.CREATED)

    async def _set_timeout(self, request: web.Request, tenant: Tenant) -> web.Response:
        seconds = (await bodies.read(request, requests.SetTimeout)).timeout
        await deadlines.set_timeout(tenant, (await self._running_sandbox(request, tenant))[0], seconds)
        return _no_content()

    async def _refresh(self, request: web.Request, tenant: Tenant) -> web.Response:
        seconds = (await bodies.read(request, requests.Refresh)).duration
        await deadlines.refresh(tenant, (await self._running_sandbox(request, tenant))[0], seconds)
        return _no_content()

    async def _set_network(self, request: web.Request, tenant: Tenant) -> web.Response:
        update = await bodies.read(request, requests.NetworkUpdate)
        _, sandbox = await self._running_sandbox(request, tenant)
        is_open = update.allow_internet_access
        if is_open is None:
            # Keep the present value. The spec comes first, since the status may lag behind it.
            written = (sandbox.spec.network and sandbox.spec.network.egress) or Egress()
            is_open = written.resolved(responses.egress(sandbox)).allow_internet_access
        # An empty allowOut, since a copy would inherit one that is left out.
        egress = {
            "allowInternetAccess": is_open,
            "allowOut": update.allow_out or [],
            "denyOut": update.deny_out,
        }
        changes: Json = {"network": {"egress": egress}}
        if update.rules or any(map(rules.is_from_a_rule, sandbox.credentials)):
            kept = [
                each.to_json() for each in sandbox.spec.credentials or () if not rules.is_from_a_rule(each)
            ]
            changes["credentials"] = kept + await rules.credentials_for(tenant, update.rules)
        await tenant.change(sandbox, **changes)
        return _no_content()

    async def _metrics(self, request: web.Request, tenant: Tenant) -> web.Response:
        """Return one sample, taken now. No history is kept."""
        _, sandbox = await self._sandbox(request, tenant)
        now, end = int(time.time()), request.query.get("end", "")
        is_past = end.isdecimal() and float(end) < now - 1
        if is_past or not sandbox.status.holds(ConditionType.RUNNING) or not sandbox.status.resources:
            return web.json_response([])
        session = GuestSession(await self._context.agents.guest(sandbox), None)
        moment = {"timestamp": datetime.fromtimestamp(now, UTC).isoformat(), "timestampUnix": now}
        common = moment | {"cpuCount": sandbox.status.resources.cpu}
        samples = await session.file_op(Verb.USAGE, lambda *fields: list(map(int, fields)), len(_USAGE))
        return web.json_response([common | dict(zip(_USAGE, each, strict=True)) for each in samples[:1]])

    async def _fork(self, request: web.Request, tenant: Tenant) -> web.Response:
        fork = await bodies.read(request, requests.Fork)
        parent, sandbox = await self._sandbox(request, tenant)
        children = copies.fork_manifests(
            parent, sandbox.metadata.name, [None] * fork.count, {"ttl": fork.timeout}
        )
        inherited = {TEMPLATE_ANNOTATION: responses.template(sandbox)}
        if metadata := sandbox.metadata.annotations.get(METADATA_ANNOTATION):
            inherited[METADATA_ANNOTATION] = metadata
        for child in children:
            child["metadata"]["annotations"] = inherited
        created: list[Json] = []
        started: set[str] = set()
        try:
            outcomes = await copies.fork(tenant, parent, children, created.append)
            started = {each["metadata"]["uid"] for each in outcomes if isinstance(each, dict)}
        finally:
            await asyncio.gather(
                *(_discard(tenant, each) for each in created if each["metadata"]["uid"] not in started)
            )
        entries = [
            {"sandbox": responses.detail(each, self._context)}
            if isinstance(each, dict)
            else {"error": errors.as_json(each)}
            for each in outcomes
        ]
        return web.json_response(entries, status=HTTPStatus.CREATED)

    async def _snapshot(self, request: web.Request, tenant: Tenant) -> web.Response:
        snapshot = await bodies.read(request, requests.Snapshot)
        body, sandbox = await self._sandbox(request, tenant)
        labels = {SNAPSHOT_OF_LABEL: sandbox_id(sandbox.metadata.uid)}
        manifest = manifests.checkpoint(snapshot.name, sandbox.metadata.name, not snapshot.memory, labels)
        created = await copies.create(tenant, manifest, copies.require_contents(body, not snapshot.memory))
        try:
            await tenant.wait_until_ready(created)
        except BaseException:
            await _discard(tenant, created)
            raise
        return web.json_response(responses.snapshot(created), status=HTTPStatus.CREATED)

    async def _list_snapshots(self, request: web.Request, tenant: Tenant) -> web.Response:
        query = SnapshotQuery.model_validate(dict(request.query))
        found = [
            each
            for each in await tenant.present(Kind.CHECKPOINT, SNAPSHOT_OF_LABEL)
            if query.sandbox_id in (None, each["metadata"]["labels"][SNAPSHOT_OF_LABEL])
            and query.name in (None, each["metadata"]["name"])
        ]
        return query.page(found, responses.snapshot)

    async def _delete_snapshot(self, request: web.Request, tenant: Tenant) -> web.Response:
        """Delete a snapshot, but never a template, which belongs to whoever applied it."""
        found = await tenant.find(Kind.CHECKPOINT, request.match_info["name"])
        if not found or SNAPSHOT_OF_LABEL not in found["metadata"].get("labels", {}):
            raise HttpError(HTTPStatus.NOT_FOUND, "There is no snapshot with this id.")
        await tenant.delete(Kind.CHECKPOINT, found["metadata"]["name"], found["metadata"]["uid"])
        return _no_content()


def _no_content() -> web.Response:
    return web.Response(status=HTTPStatus.NO_CONTENT)


async def _discard(tenant: Tenant, body: Json) -> None:
    with suppress(ApiError):
        await tenant.delete(Kind(body["kind"]), body["metadata"]["name"], body["metadata"]["uid"])

"""The HTTP API: its routes, and the requests about sandboxes."""

import asyncio
import hashlib
import json
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime
from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler

from emberbox.errors import ApiError, EmberboxError
from emberbox.resources import copies, deadlines, manifests
from emberbox_api.kube import Json
from emberbox_api.names import (
    MASKED_HOST_ANNOTATION,
    METADATA_ANNOTATION,
    TEMPLATE_ANNOTATION,
    Kind,
)
from emberbox_api.network import Egress
from emberbox_api.sandbox import COPIED_CREDENTIALS, Sandbox, State
from emberbox_api.sizes import to_mib
from emberbox_api.status import ConditionType
from emberbox_api.streams import Verb
from emberbox_gateway.context import PublicContext
from emberbox_gateway.e2b import bodies, catalog, errors, requests, responses, rules, secrets, templates
from emberbox_gateway.e2b.building import UPLOAD_PATH, Building
from emberbox_gateway.e2b.defaults import Defaults
from emberbox_gateway.e2b.listing import MetricsQuery, SandboxQuery
from emberbox_gateway.e2b.pausing import Pauser
from emberbox_gateway.e2b.session import GuestSession
from emberbox_gateway.e2b.tenants import Keys, Tenant
from emberbox_gateway.e2b.volumes import Volumes, make_way
from emberbox_gateway.errors import HttpError

log = logging.getLogger(__name__)

_DELETION_SECONDS = 20

_Route = Callable[[web.Request, Tenant], Awaitable[web.StreamResponse]]


class Api:
    def __init__(self, context: PublicContext, keys: Keys, base_image: str | None) -> None:
        self._context = context
        self._keys = keys
        self._base_image = base_image
        self._defaults = Defaults(base_image)
        self._pauser = Pauser()

    def routes(self) -> list[web.RouteDef]:
        one, content = "/sandboxes/{id}", "/volumecontent/{volume}"
        volumes = Volumes(self._context, self._base_image)
        building, template = Building(self._context, self._defaults), "/templates/{name}"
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
            ("GET", "/snapshots", templates.list_snapshots),
            ("POST", "/templates", building.request),
            ("GET", "/templates", templates.list_all),
            ("POST", "/templates/tags", templates.assign_tags),
            ("DELETE", "/templates/tags", templates.remove_tags),
            ("GET", "/templates/aliases/{name}", templates.get_alias),
            ("GET", template, templates.get),
            ("DELETE", template, templates.delete),
            ("GET", f"{template}/tags", templates.list_tags),
            ("GET", f"{template}/files/{{hash}}", building.link),
            ("GET", f"{template}/builds", templates.list_builds),
            ("POST", f"{template}/builds/{{build}}", building.start),
            ("GET", f"{template}/builds/{{build}}/status", building.status),
            ("GET", f"{template}/builds/{{build}}/logs", building.logs),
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
            for version in ("", "/v2", "/v3")
        ] + [web.put(UPLOAD_PATH, building.upload)]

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
        template = await self._defaults.resolve(tenant, new.template_id, new.cpu_count, new.memory_mb)
        size, is_open = template["status"].get("resources", {}), True
        fixed = (None, size.get("cpu")), (None, size and to_mib(size["memory"]))
        if new.cpu_count not in fixed[0] or new.memory_mb not in fixed[1]:
            raise errors.unsupported("a size that differs from the template's")
        if new.allow_internet_access is None and new.has_lists:
            # A list must not open a closed template.
            status = (await tenant.wait_until_ready(template))["status"]
            is_open = status.get("network", {}).get("egress", {}).get("allowInternetAccess", True)
        spec = new.spec({"checkpoint": template["metadata"]["name"]}, is_open)
        return await self._start(request, tenant, new, spec, catalog.split(new.template_id)[0])

    async def _create_cold(self, request: web.Request, tenant: Tenant) -> web.Response:
        new = await bodies.read(request, requests.FromImage)
        return await self._start(request, tenant, new, new.spec({"image": new.image}))

    async def _start(
        self,
        request: web.Request,
        tenant: Tenant,
        new: requests.NewSandbox,
        spec: Json,
        template: str | None = None,
    ) -> web.Response:
        name, metadata = None, new.metadata
        for mount in new.volume_mounts or ():
            await make_way(tenant, mount.name)
        if credentials := await rules.credentials_for(tenant, new.network.rules):
            spec = spec | {"credentials": credentials}
        if key := request.headers.get("Idempotency-Key"):
            name = "e2b-" + hashlib.sha256(json.dumps([key, spec, metadata]).encode()).hexdigest()[:16]
        manifest = manifests.manifest(Kind.SANDBOX, name, "e2b", spec)
        annotations = {
            METADATA_ANNOTATION: json.dumps(metadata) if metadata else None,
            TEMPLATE_ANNOTATION: template,
            MASKED_HOST_ANNOTATION: new.network.mask_request_host,
        }
        manifest["metadata"]["annotations"] = manifests.without_empty(**annotations)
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
                await tenant.discard(created)
            raise

    async def _list(self, request: web.Request, tenant: Tenant) -> web.Response:
        defaults = {} if request.path.startswith("/v") else {"state": responses.RUNNING}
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
        await self._pauser.pause(tenant, sandbox, pause.memory)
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
        """The guest keeps the samples, from the first request on."""
        body, sandbox = await self._sandbox(request, tenant)
        if not sandbox.status.holds(ConditionType.RUNNING) or not sandbox.status.resources:
            return web.json_response([])
        span, cpus = MetricsQuery.model_validate(dict(request.query)), sandbox.status.resources.cpu
        # A copy has its source's samples too.
        start = max(span.start, datetime.fromisoformat(body["metadata"]["creationTimestamp"]).timestamp())
        session = GuestSession(await self._context.agents.guest(sandbox), None)
        samples = await session.file_op(Verb.SAMPLES, responses.sample, responses.SAMPLE_WIDTH)
        return web.json_response(
            [each | {"cpuCount": cpus} for each in samples if start <= each["timestampUnix"] <= span.end]
        )

    async def _fork(self, request: web.Request, tenant: Tenant) -> web.Response:
        fork = await bodies.read(request, requests.Fork)
        parent, sandbox = await self._sandbox(request, tenant)
        children = copies.fork_manifests(
            parent, sandbox.metadata.name, [None] * fork.count, {"ttl": fork.timeout}
        )
        inherited = {TEMPLATE_ANNOTATION: responses.template(sandbox)}
        for name in sandbox.metadata.annotations.keys() & {METADATA_ANNOTATION, MASKED_HOST_ANNOTATION}:
            inherited[name] = sandbox.metadata.annotations[name]
        for child in children:
            child["metadata"]["annotations"] = inherited
        created: list[Json] = []
        started: set[str] = set()
        try:
            outcomes = await copies.fork(tenant, parent, children, created.append)
            started = {each["metadata"]["uid"] for each in outcomes if isinstance(each, dict)}
        finally:
            await asyncio.gather(
                *(tenant.discard(each) for each in created if each["metadata"]["uid"] not in started)
            )
        entries = [
            {"sandbox": responses.detail(each, self._context), "warning": COPIED_CREDENTIALS}
            if isinstance(each, dict)
            else {"error": errors.as_json(each)}
            for each in outcomes
        ]
        return web.json_response(entries, status=HTTPStatus.CREATED, headers=responses.COPY_WARNING)

    async def _snapshot(self, request: web.Request, tenant: Tenant) -> web.Response:
        return await templates.create_snapshot(request, tenant, (await self._sandbox(request, tenant))[0])


def _no_content() -> web.Response:
    return web.Response(status=HTTPStatus.NO_CONTENT)

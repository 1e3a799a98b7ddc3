"""E2B's builds: requesting one, uploading its files, starting it, and following it."""

import re
import tarfile
import time
import uuid
import zlib
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Annotated

from aiohttp import web
from pydantic import Field, NonNegativeInt, TypeAdapter

from emberbox import e2b_templates
from emberbox.resources import builds
from emberbox.resources.manifests import without_empty
from emberbox_api.checkpoint import TRY_AGAIN, Checkpoint
from emberbox_api.kube import Json, KubeError
from emberbox_api.machine import DEFAULT_DISK
from emberbox_api.names import TWIN_ANNOTATION
from emberbox_api.sizes import to_mib
from emberbox_api.status import ConditionType
from emberbox_api.steps import LogEntry
from emberbox_gateway import tokens
from emberbox_gateway.context import PublicContext
from emberbox_gateway.e2b import bodies, catalog, errors, files, steps
from emberbox_gateway.e2b.catalog import Build, Marks, Named
from emberbox_gateway.e2b.defaults import Defaults
from emberbox_gateway.e2b.requests import Request
from emberbox_gateway.e2b.tenants import Tenant
from emberbox_gateway.errors import HttpError
from emberbox_node.client import AgentCallError

UPLOAD_PATH = "/template-files/{namespace}/{context}"

_E2B_BASE_IMAGE = re.compile("(docker.io/)?e2bdev/base(:latest)?")
_UPLOAD_SECONDS = 3600
_REQUEST_LIMIT = 64 << 10
_GZIP = b"\x1f\x8b"
_ONLY_STEPS = {"image", "steps", "resources", "command", "hooks", "waitFor", "timeout"}

_Count = Annotated[int, Field(ge=1, le=1 << 20)]


class _BuildRequest(Request):
    unsupported = ("maxCpuCount", "maxMemoryMB")

    name: Annotated[str, Field(max_length=256)] = ""
    alias: Annotated[str, Field(max_length=256)] = ""
    tags: list[str] = Field(default_factory=list)
    team_id: Annotated[str | None, Field(alias="teamID", exclude=True)] = None
    cpu_count: _Count | None = None
    memory_mb: Annotated[_Count | None, Field(alias="memoryMB")] = None
    min_free_disk_mb: Annotated[int, Field(ge=0, le=1 << 20)] = 0

    def resources(self) -> Json:
        disk = self.min_free_disk_mb and f"{to_mib(DEFAULT_DISK) + self.min_free_disk_mb}Mi"
        return without_empty(
            cpu=self.cpu_count, memory=self.memory_mb and f"{self.memory_mb}Mi", disk=disk or None
        )


class Building:
    def __init__(self, context: PublicContext, defaults: Defaults) -> None:
        self._context, self._builds, self._defaults = context, context.builds, defaults

    async def request(self, request: web.Request, tenant: Tenant) -> web.Response:
        """The steps come in a later request. Until then this one waits on a node, as a small context."""
        wanted, id = await bodies.read(request, _BuildRequest), uuid.uuid4()
        name, tags = catalog.new_name(wanted.name or wanted.alias, wanted.tags)
        (await self._defaults.replaceable(tenant, name)).require_ours()
        content = wanted.model_copy(update={"name": name, "tags": tags}).model_dump_json().encode()
        header = tarfile.TarInfo("request.json")
        header.size = len(content)
        context = steps.context_name(tenant.namespace_uid, name, str(id))
        agent, _ = await self._builds.home(tenant.namespace, context)
        await agent.put_context(
            tenant.namespace, context, _once(header.tobuf() + content + bytes(3 * tarfile.BLOCKSIZE))
        )
        answer = {"templateID": name, "buildID": str(id), "public": False, "names": [name], "aliases": [name]}
        return web.json_response(answer | {"tags": tags}, status=HTTPStatus.ACCEPTED)

    async def link(self, request: web.Request, tenant: Tenant) -> web.Response:
        context = steps.context_name(tenant.namespace_uid, request.match_info["hash"])
        path, until = (
            UPLOAD_PATH.format(namespace=tenant.namespace, context=context),
            int(time.time()) + _UPLOAD_SECONDS,
        )
        url = self._context.url.with_path(path).with_query(
            until=until, signature=self._signature(path, str(until))
        )
        _, is_present = await self._builds.home(tenant.namespace, context)
        return web.json_response({"present": is_present, "url": str(url)}, status=HTTPStatus.CREATED)

    async def upload(self, request: web.Request) -> web.Response:
        """It has a signature in place of a key."""
        namespace, context = request.match_info["namespace"], request.match_info["context"]
        until = request.query.get("until", "")
        faults: list[Exception] = []
        try:
            is_signed = tokens.same(request.query.get("signature", ""), self._signature(request.path, until))
            if not is_signed or int(until) < time.time():
                raise HttpError(HTTPStatus.UNAUTHORIZED, "The signature is not valid, or has expired.")
            agent, _ = await self._builds.home(namespace, context)
            await agent.put_context(namespace, context, _plain(request, faults))
        except errors.FAILURES as error:
            is_malformed = isinstance(error, AgentCallError) and faults
            return errors.response(
                HttpError(HTTPStatus.BAD_REQUEST, f"The upload is malformed: {faults[0]}")
                if is_malformed
                else error
            )
        return web.Response()

    async def start(self, request: web.Request, tenant: Tenant) -> web.Response:
        definition = await bodies.read(request, steps.Definition)
        wanted, named = (
            await self._requested(request, tenant),
            await self._defaults.replaceable(tenant, request.match_info["name"]),
        )
        named.require_ours()
        template, origins = steps.to_template(
            definition, await self._parent(tenant, definition), tenant.namespace_uid
        )
        template |= without_empty(resources=template.get("resources", {}) | wanted.resources())
        marks = Marks(id=uuid.UUID(request.match_info["build"]), origins=origins).with_tags(wanted.tags)
        manifest = named.manifest(marks, {"source": {"template": template}}, {}, may_take_name=False)
        for each in named.tags.values():
            if builds.is_built_from(Checkpoint.model_validate(each.body), template):
                manifest["metadata"]["annotations"][TWIN_ANNOTATION] = each.name
        # The SDK may send a request twice.
        if not named.find(str(marks.id)):
            await named.prune(tenant)
            await tenant.create(manifest)
        return web.Response(status=HTTPStatus.ACCEPTED)

    async def status(self, request: web.Request, tenant: Tenant) -> web.Response:
        name, id = request.match_info["name"], request.match_info["build"]
        answer: Json = {"templateID": name, "buildID": id, "logs": [], "logEntries": []}
        if not (build := (await Named.read(tenant, name)).find(id)):
            await self._requested(request, tenant)
            return web.json_response(
                answer
                | {"status": "error", "reason": {"message": "The build was deleted, or never started."}}
            )
        status, why = status_of(build)
        entries = await self._log(build, request.query.get("logsOffset"), wait=status == "building")
        if (
            why
            and build.is_ours
            and not Checkpoint.model_validate(build.body).status.holds(ConditionType.STALLED)
        ):
            # The operator would go on trying, and the build could take its tags long after it has failed.
            await tenant.discard(build.body)
        reason = {"reason": {"message": why, "step": _failed_step(build, why)}} if why else {}
        return web.json_response(answer | {"status": status, "logEntries": entries} | reason)

    async def logs(self, request: web.Request, tenant: Tenant) -> web.Response:
        if not (
            build := (await Named.read(tenant, request.match_info["name"])).find(request.match_info["build"])
        ):
            raise _no_build()
        return web.json_response({"logs": await self._log(build, None, wait=False)})

    async def _log(self, build: Build, offset: str | None, wait: bool) -> list[Json]:
        start = TypeAdapter(NonNegativeInt).validate_python(offset or 0)
        try:
            page = await self._builds.log(Checkpoint.model_validate(build.body), start, wait)
        except (AgentCallError, KubeError):
            # The build goes on while its node agent is away.
            return []
        return list(map(_entry, page.entries))

    async def _requested(self, request: web.Request, tenant: Tenant) -> _BuildRequest:
        context = steps.context_name(
            tenant.namespace_uid, request.match_info["name"], request.match_info["build"]
        )
        if not (archive := await self._builds.read(tenant.namespace, context, _REQUEST_LIMIT)):
            raise _no_build()
        return bodies.parse(archive[tarfile.BLOCKSIZE :].rstrip(b"\0"), _BuildRequest)

    async def _parent(self, tenant: Tenant, definition: steps.Definition) -> Json:
        """A template is built on another by repeating its steps, which the cache has."""
        if image := definition.from_image:
            if _E2B_BASE_IMAGE.fullmatch(image):
                return self._defaults.template(e2b_templates.BASE) or {
                    "image": image,
                    "steps": e2b_templates.first_steps(False),
                }
            return {"image": image, "steps": e2b_templates.first_steps(with_languages=False)}
        name, tag = catalog.split(reference := definition.from_template or "")
        build = (await Named.read(tenant, name)).find(tag) if name else None
        if not (
            template := build.body["spec"]["source"].get("template")
            if build
            else self._defaults.template(name)
        ):
            raise (
                errors.unsupported("building on a snapshot")
                if build
                else catalog.not_found(tenant, reference)
            )
        if template.keys() - _ONLY_STEPS:
            raise errors.unsupported(f"building on a template that has {min(template.keys() - _ONLY_STEPS)}")
        return {"steps": e2b_templates.first_steps(with_languages=False), **template}

    def _signature(self, path: str, until: str) -> str:
        return self._context.tokens.sign(f"{path} {until}")


def status_of(build: Build) -> tuple[str, str | None]:
    """Return E2B's word for it, and why it has failed."""
    status = Checkpoint.model_validate(build.body).status
    if build.is_ready or not (ready := status.condition(ConditionType.READY)):
        return "ready" if build.is_ready else "waiting", None
    if status.holds(ConditionType.STALLED) or ready.reason in Tenant.fatal_reasons:
        return "error", ready.message.removesuffix(f"\n{TRY_AGAIN}")
    return "building", None


def _failed_step(build: Build, why: str) -> str:
    if not (step := re.match(r"Step (\d{1,3}) of", why)):
        return "base" if why.startswith("Cannot pull") else "finalize"
    return str(next(iter(build.marks.origins[int(step[1]) - 1 :]), 0) or "base")


def _entry(entry: LogEntry) -> Json:
    return {
        "timestamp": entry.time.isoformat(),
        "level": "info",
        "message": "    " * entry.is_output + entry.text,
    }


def _no_build() -> HttpError:
    return HttpError(HTTPStatus.NOT_FOUND, "There is no such build.")


async def _once(content: bytes) -> AsyncIterator[bytes]:
    yield content


async def _plain(request: web.Request, faults: list[Exception]) -> AsyncIterator[bytes]:
    """No header says whether it is compressed. The HTTP client would hide our errors, so they are noted."""

    async def pieces() -> AsyncIterator[bytes]:
        yield first
        async for piece in request.content.iter_any():
            yield piece

    try:
        first = await request.content.readexactly(len(_GZIP))
        async for piece in files.unzipped(pieces()) if first == _GZIP else pieces():
            yield piece
    except (ValueError, EOFError, zlib.error) as error:
        faults.append(error)
        raise

"""E2B's `Volume` API. A volume's id is its name.

Only a guest reads a filesystem. So files go through the sandbox that holds the volume, or else through a
small one that is made for that, and that makes way for any other.
"""

import posixpath
import stat
from contextlib import suppress
from datetime import UTC, datetime
from http import HTTPStatus

from aiohttp import web
from pydantic import ConfigDict

from emberbox.errors import ApiError, NotReadyError, TransferError
from emberbox.resources import manifests
from emberbox.streams import tree
from emberbox_api.kube import Json
from emberbox_api.machine import DEFAULT_DISK
from emberbox_api.names import Kind
from emberbox_api.network import CLOSED
from emberbox_api.sandbox import Sandbox
from emberbox_api.status import ConditionType
from emberbox_api.streams import Verb
from emberbox_api.volume import SandboxVolume
from emberbox_gateway.context import PublicContext
from emberbox_gateway.e2b import bodies, files, requests
from emberbox_gateway.e2b.session import GuestSession, malformed_output
from emberbox_gateway.e2b.tenants import Tenant, given_key
from emberbox_gateway.errors import HttpError

_HELPER_PATH = "/volume"
_ENTRY_WIDTH = 8
_TYPES = {stat.S_IFDIR: "directory", stat.S_IFREG: "file", stat.S_IFLNK: "symlink"}


class _Query(requests.VolumeAttributes):
    model_config = ConfigDict(strict=False)

    path: str
    depth: int = 1
    force: bool | None = None


class _Files:
    """A volume's files, where a guest has them mounted."""

    def __init__(self, session: GuestSession, root: str, query: _Query) -> None:
        self.session, self._root = session, root
        self.path = root + posixpath.normpath(f"/{query.path.lstrip('/')}").rstrip("/")

    async def entries(self, depth: int, wanted: requests.VolumeAttributes | None = None) -> list[Json]:
        attributes = (wanted.uid, wanted.gid, wanted.mode) if wanted else (-1, -1, -1)
        fields = {"path": self.path, "depth": depth, "attributes": attributes}
        return await self.session.file_op(Verb.SET_ATTRIBUTES, self._entry, _ENTRY_WIDTH, **fields)

    async def described(self, wanted: requests.VolumeAttributes | None, status: HTTPStatus) -> web.Response:
        if not (entries := await self.entries(0, wanted)):
            raise malformed_output()
        return web.json_response(entries[0], status=status)

    async def exists(self, path: str) -> bool:
        try:
            await self.change(Verb.DESCRIBE, path)
        except TransferError:
            return False
        return True

    async def change(self, verb: Verb, path: str) -> None:
        await self.session.file_op(verb, lambda *_: None, _ENTRY_WIDTH, path=path)

    def _entry(self, path: str, mode: str, _: str, size: str, time: str, target: str, *owners: str) -> Json:
        moment = f"{datetime.fromtimestamp(int(time) / 1e9, UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
        return {
            "name": posixpath.basename(path := path.removeprefix(self._root) or "/"),
            "path": path,
            "type": _TYPES.get(stat.S_IFMT(int(mode)), "unknown"),
            "size": int(size),
            "mode": stat.S_IMODE(int(mode)),
            **dict(zip(("uid", "gid"), map(int, owners), strict=True)),
            **dict.fromkeys(("atime", "mtime", "ctime"), moment),
        } | ({"target": target} if target else {})


class Volumes:
    def __init__(self, context: PublicContext, base_image: str | None) -> None:
        self._context = context
        self._base_image = base_image

    async def create(self, request: web.Request, tenant: Tenant) -> web.Response:
        name = (await bodies.read(request, requests.NewVolume)).name.lower()
        created = await tenant.create(manifests.manifest(Kind.VOLUME, name, "e2b", {"size": DEFAULT_DISK}))
        try:
            await tenant.wait_until_ready(created)
        except BaseException:
            with suppress(ApiError):
                await tenant.delete(Kind.VOLUME, name, created["metadata"]["uid"])
            raise
        return web.json_response(_about(name) | {"token": given_key(request)}, status=HTTPStatus.CREATED)

    async def list_all(self, request: web.Request, tenant: Tenant) -> web.Response:
        present = await tenant.present(Kind.VOLUME)
        return web.json_response([_about(each["metadata"]["name"]) for each in present])

    async def get(self, request: web.Request, tenant: Tenant) -> web.Response:
        volume = await _find(tenant, request.match_info["volume"])
        return web.json_response(_about(volume.metadata.name) | {"token": given_key(request)})

    async def destroy(self, request: web.Request, tenant: Tenant) -> web.Response:
        volume = await make_way(tenant, request.match_info["volume"])
        if holders := volume.status.holders:
            raise HttpError(HTTPStatus.CONFLICT, f"Sandbox {holders[0].name} holds the volume.")
        await tenant.delete(Kind.VOLUME, volume.metadata.name, volume.metadata.uid)
        return web.Response(status=HTTPStatus.NO_CONTENT)

    async def describe(self, request: web.Request, tenant: Tenant) -> web.Response:
        return await (await self._open(request, tenant))[0].described(None, HTTPStatus.OK)

    async def set_attributes(self, request: web.Request, tenant: Tenant) -> web.Response:
        wanted = await bodies.read(request, requests.VolumeAttributes)
        return await (await self._open(request, tenant))[0].described(wanted, HTTPStatus.OK)

    async def remove(self, request: web.Request, tenant: Tenant) -> web.Response:
        content, query = await self._open(request, tenant)
        if not posixpath.normpath(f"/{query.path}").strip("/"):
            raise HttpError(HTTPStatus.BAD_REQUEST, "The volume's root cannot be removed.")
        await content.entries(0)
        await content.change(Verb.REMOVE, content.path)
        return web.Response(status=HTTPStatus.NO_CONTENT)

    async def list_directory(self, request: web.Request, tenant: Tenant) -> web.Response:
        content, query = await self._open(request, tenant)
        return web.json_response(await content.entries(query.depth or 1))

    async def make_directory(self, request: web.Request, tenant: Tenant) -> web.Response:
        content, query = await self._open(request, tenant)
        if not (query.force or await content.exists(posixpath.dirname(content.path))):
            raise HttpError(HTTPStatus.NOT_FOUND, "Its parent does not exist. Give force to make that too.")
        if not (query.force and await content.exists(content.path)):
            await content.change(Verb.MAKE_DIRECTORY, content.path)
        return await content.described(query, HTTPStatus.CREATED)

    async def read(self, request: web.Request, tenant: Tenant) -> web.StreamResponse:
        content, _ = await self._open(request, tenant)
        return await files.download(content.session, request, content.path)

    async def write(self, request: web.Request, tenant: Tenant) -> web.Response:
        content, query = await self._open(request, tenant)
        if query.force is False and await content.exists(content.path):
            raise HttpError(HTTPStatus.CONFLICT, "The file exists. Give force to replace it.")
        await files.write(content.session, content.path, request.content.iter_chunked(tree.PIECE_LIMIT))
        return await content.described(query, HTTPStatus.CREATED)

    async def _open(self, request: web.Request, tenant: Tenant) -> tuple[_Files, _Query]:
        query = _Query.model_validate(dict(request.query))
        volume = await _find(tenant, request.match_info["volume"])
        writer = volume.status.writer
        holder = writer and writer.name != _helper_of(volume) and await tenant.find(Kind.SANDBOX, writer.name)
        sandbox = Sandbox.model_validate(holder or await self._helper(tenant, volume))
        if not sandbox.status.holds(ConditionType.RUNNING):
            raise HttpError(
                HTTPStatus.CONFLICT, f"Sandbox {sandbox.metadata.name} holds it, and is not running."
            )
        root = next(each.path for each in sandbox.spec.volumes or () if each.name == volume.metadata.name)
        return _Files(GuestSession(await self._context.agents.guest(sandbox), "0"), root, query), query

    async def _helper(self, tenant: Tenant, volume: SandboxVolume) -> Json:
        name = _helper_of(volume)
        if (found := await tenant.find(Kind.SANDBOX, name)) and "expiredAt" not in found["status"].get(
            "deadline", {}
        ):
            return await tenant.wait_until_ready(found, ConditionType.RUNNING)
        if not self._base_image:
            raise HttpError(
                HTTPStatus.NOT_IMPLEMENTED, "This gateway has no base image to open a volume with."
            )
        await make_way(tenant, volume.metadata.name)
        spec = {
            "source": {"image": self._base_image},
            "resources": {"memory": "128Mi", "disk": "64Mi"},
            "volumes": [{"name": volume.metadata.name, "path": _HELPER_PATH}],
            "network": {"egress": CLOSED.to_json()},
            "ttl": {"idle": "30s", "duration": "24h", "action": "Delete"},
        }
        try:
            created = await tenant.create(manifests.manifest(Kind.SANDBOX, name, name, spec))
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
            created = await tenant.get(Kind.SANDBOX, name)
        try:
            return await tenant.wait_until_ready(created, ConditionType.RUNNING)
        except NotReadyError:
            await make_way(tenant, volume.metadata.name)
            raise


async def make_way(tenant: Tenant, name: str) -> SandboxVolume:
    """Delete the volume's own sandbox, which saves what was written. Return the volume as it is then."""
    helper = _helper_of(await _find(tenant, name))
    try:
        await tenant.wait_until_gone(Kind.SANDBOX, helper, await tenant.delete(Kind.SANDBOX, helper))
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
    return await _find(tenant, name)


async def _find(tenant: Tenant, name: str) -> SandboxVolume:
    if not (body := await tenant.find(Kind.VOLUME, name.lower())):
        raise HttpError(HTTPStatus.NOT_FOUND, f"There is no volume {name!r}.")
    return SandboxVolume.model_validate(body)


def _helper_of(volume: SandboxVolume) -> str:
    return f"e2b-volume-{volume.metadata.uid}"


def _about(name: str) -> Json:
    return {"volumeID": name, "name": name}

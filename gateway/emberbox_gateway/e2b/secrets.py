"""E2B's `Secret` API. A value can be written and bound, and is never returned."""

import secrets
from datetime import UTC, datetime
from http import HTTPStatus

from aiohttp import web

from emberbox_api.kube import Json
from emberbox_gateway.e2b import bodies, errors, requests
from emberbox_gateway.e2b.listing import Paging
from emberbox_gateway.e2b.tenants import Tenant
from emberbox_gateway.e2b.vault import NAMED, Contents
from emberbox_gateway.errors import HttpError


async def create(request: web.Request, tenant: Tenant) -> web.Response:
    new, now = await bodies.read(request, requests.NewSecret), _now()
    name = new.name.lower()
    if new.randomized_placeholder:
        raise errors.unsupported("randomized placeholders")
    about = {
        "secretID": f"sec_{secrets.token_hex(12)}",
        "name": name,
        "currentVersion": 1,
        "metadata": new.metadata or {},
        "createdAt": now,
        "updatedAt": now,
        "randomizedPlaceholder": False,
        "placeholder": f"${{e2b.secrets.{name}}}",
    }

    def add(contents: Contents) -> None:
        if contents.about(NAMED + name):
            raise HttpError(HTTPStatus.CONFLICT, f"There is a secret named {name} already.")
        contents.put(NAMED + name, new.value, about)

    await tenant.vault.change(add)
    return web.json_response(about, status=HTTPStatus.CREATED)


async def update(request: web.Request, tenant: Tenant) -> web.Response:
    new = await bodies.read(request, requests.SecretUpdate)

    def replace(contents: Contents) -> Json:
        about = _find(contents, request)
        about |= {"currentVersion": about["currentVersion"] + 1, "updatedAt": _now()}
        about |= {} if new.metadata is None else {"metadata": new.metadata}
        contents.put(NAMED + about["name"], new.value, about)
        return about

    return web.json_response(await tenant.vault.change(replace))


async def get(request: web.Request, tenant: Tenant) -> web.Response:
    about = _find(await tenant.vault.read(), request)
    if request.query.get("includePlaceholder") == "false":
        del about["placeholder"]
    return web.json_response(about)


async def list_all(request: web.Request, tenant: Tenant) -> web.Response:
    found = [
        {"metadata": {"creationTimestamp": each["createdAt"], "uid": each["secretID"][4:]}, "about": each}
        for each in _all(await tenant.vault.read())
    ]
    return Paging.model_validate(dict(request.query)).page(found, lambda each: each["about"])


async def destroy(request: web.Request, tenant: Tenant) -> web.Response:
    await tenant.vault.change(lambda contents: contents.remove(NAMED + _find(contents, request)["name"]))
    return web.Response(status=HTTPStatus.NO_CONTENT)


def _all(contents: Contents) -> list[Json]:
    return [about for key in contents.keys(NAMED) if (about := contents.about(key))]


def _find(contents: Contents, request: web.Request) -> Json:
    for about in _all(contents):
        if request.match_info["secret"].lower() in (about["secretID"], about["name"]):
            return about
    raise HttpError(HTTPStatus.NOT_FOUND, "There is no secret with this id or name.")


def _now() -> str:
    return f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"

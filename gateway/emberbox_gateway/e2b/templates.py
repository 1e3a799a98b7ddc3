"""E2B's templates, tags and snapshots: listing, naming and deleting them."""

import uuid
from collections import defaultdict
from collections.abc import Callable
from http import HTTPStatus
from typing import Annotated

from aiohttp import web
from multidict import MultiDict
from pydantic import Field

from emberbox.errors import ApiError
from emberbox.resources import copies, manifests
from emberbox_api.kube import Json
from emberbox_api.names import SNAPSHOT_OF_LABEL, Kind
from emberbox_api.sandbox import COPIED_CREDENTIALS
from emberbox_api.sizes import to_mib
from emberbox_gateway.e2b import bodies, catalog, requests, responses
from emberbox_gateway.e2b.building import status_of
from emberbox_gateway.e2b.catalog import DEFAULT_TAG, Build, Marks, Named
from emberbox_gateway.e2b.listing import Paging, SnapshotQuery
from emberbox_gateway.e2b.tenants import Tenant
from emberbox_gateway.errors import HttpError
from emberbox_node.wire import sandbox_id

_TRIES = 10
_Reference = Annotated[str, Field(max_length=256)]


class _Assignment(requests.Request):
    target: _Reference
    tags: list[str]


class _Removal(requests.Request):
    name: _Reference
    tags: list[str]


async def list_all(request: web.Request, tenant: Tenant) -> web.Response:
    templates = [each for each in await _all(tenant) if "template" in each.builds[-1].body["spec"]["source"]]
    by_uid = {each.builds[0].body["metadata"]["uid"]: each for each in templates}
    paging = Paging.model_validate({name: value for name, value in request.query.items() if name != "teamID"})
    return paging.page(
        [each.builds[0].body for each in templates], lambda body: _template(by_uid[body["metadata"]["uid"]])
    )


async def get(request: web.Request, tenant: Tenant) -> web.Response:
    named = await _named(tenant, request.match_info["name"])
    default = {"defaultBuild": _build(named, build)} if (build := named.find(None)) else {}
    return web.json_response(
        _template(named) | default | {"builds": [_build(named, each) for each in named.builds]}
    )


async def get_alias(request: web.Request, tenant: Tenant) -> web.Response:
    named, (_, tag) = (
        await _named(tenant, request.match_info["name"]),
        catalog.split(request.match_info["name"]),
    )
    if not (named.find(tag) if tag else named.tags):
        raise catalog.not_found(tenant, request.match_info["name"])
    return web.json_response({"templateID": named.name, "public": False})


async def list_builds(request: web.Request, tenant: Tenant) -> web.Response:
    named, query = await _named(tenant, request.match_info["name"]), MultiDict(request.query)
    tags, statuses = (
        {each for value in query.popall(name, []) for each in value.split(",")}
        for name in ("tags", "statuses")
    )
    builds = [
        each.body
        for each in named.builds
        if (not tags or tags & set(named.tags_of(each))) and (not statuses or status_of(each)[0] in statuses)
    ]
    by_name = {each.name: each for each in named.builds}
    return Paging.model_validate(dict(query)).page(
        builds, lambda body: _build(named, by_name[body["metadata"]["name"]])
    )


async def delete(request: web.Request, tenant: Tenant) -> web.Response:
    """It never deletes a Checkpoint that someone has applied."""
    name, tag = catalog.split(request.match_info["name"])
    named = await _named(tenant, name)
    if tag is None and any(map(_snapshot_of, named.builds)):
        # The bare name is one snapshot's id, and the others could not be made again.
        tag = DEFAULT_TAG
    chosen = [each for each in named.builds if tag is None or each is named.find(tag)]
    if not (chosen := [each for each in chosen if each.is_ours or _snapshot_of(each)]):
        raise HttpError(HTTPStatus.NOT_FOUND, "There is no snapshot or template that was made with this id.")
    if tag:
        # Otherwise the tag would go back to an older build.
        await named.prune(tenant)
    for each in chosen:
        await tenant.delete(Kind.CHECKPOINT, each.name, each.body["metadata"]["uid"])
    return web.Response(status=HTTPStatus.NO_CONTENT)


async def list_tags(request: web.Request, tenant: Tenant) -> web.Response:
    tags = (await _named(tenant, request.match_info["name"])).tags.items()
    return web.json_response(
        [
            {"tag": tag, "buildID": str(each.marks.id), "createdAt": each.marks.tags[tag].isoformat()}
            for tag, each in tags
        ]
    )


async def assign_tags(request: web.Request, tenant: Tenant) -> web.Response:
    assignment = await bodies.read(request, _Assignment)
    named, tags = await _named(tenant, assignment.target), catalog.valid_tags(assignment.tags)
    named.require_ours()
    if not (build := named.find(catalog.split(assignment.target)[1])):
        raise catalog.not_found(tenant, assignment.target)
    await _mark(tenant, build, lambda marks: marks.with_tags(tags))
    return web.json_response({"tags": tags, "buildID": str(build.marks.id)}, status=HTTPStatus.CREATED)


async def remove_tags(request: web.Request, tenant: Tenant) -> web.Response:
    removal = await bodies.read(request, _Removal)
    named, tags = await _named(tenant, removal.name), catalog.valid_tags(removal.tags)
    named.require_ours()

    def without(marks: Marks) -> Marks:
        return marks.model_copy(
            update={"tags": {tag: at for tag, at in marks.tags.items() if tag not in tags}}
        )

    for each in named.builds:
        if each.marks.tags.keys() & tags:
            await _mark(tenant, each, without)
    return web.Response(status=HTTPStatus.NO_CONTENT)


async def create_snapshot(request: web.Request, tenant: Tenant, sandbox: Json) -> web.Response:
    snapshot = await bodies.read(request, requests.Snapshot)
    labels = {SNAPSHOT_OF_LABEL: sandbox_id(sandbox["metadata"]["uid"])}
    manifest = manifests.checkpoint(None, sandbox["metadata"]["name"], not snapshot.memory, labels)
    source, tag = copies.require_contents(sandbox, not snapshot.memory), DEFAULT_TAG
    if snapshot.name:
        name, (tag,) = catalog.new_name(snapshot.name, [])
        (named := await Named.read(tenant, name)).require_ours()
        manifest = named.manifest(
            Marks(id=uuid.uuid4()).with_tags([tag]), manifest["spec"], labels, may_take_name=True
        )
        await named.prune(tenant)
    created = await copies.create(tenant, manifest, source)
    try:
        await tenant.wait_until_ready(created)
    except BaseException:
        await tenant.discard(created)
        raise
    answer = _snapshot(Build.of(created), [tag]) | {"warning": COPIED_CREDENTIALS}
    return web.json_response(answer, status=HTTPStatus.CREATED, headers=responses.COPY_WARNING)


async def list_snapshots(request: web.Request, tenant: Tenant) -> web.Response:
    query = SnapshotQuery.model_validate(dict(request.query))
    name, tag = catalog.split(query.name or "")
    found = {
        build.name: (build, tags)
        for named in await _all(tenant, SNAPSHOT_OF_LABEL)
        for build in named.builds
        if (tags := named.tags_of(build))
        and query.sandbox_id in (None, _snapshot_of(build))
        and name in ("", named.name)
        and tag in (None, *tags)
    }
    return query.page(
        [build.body for build, _ in found.values()], lambda body: _snapshot(*found[body["metadata"]["name"]])
    )


async def _named(tenant: Tenant, reference: str) -> Named:
    name, _ = catalog.split(reference)
    if not name or not (named := await Named.read(tenant, name)).builds:
        raise catalog.not_found(tenant, reference)
    return named


async def _all(tenant: Tenant, selector: str | None = None) -> list[Named]:
    by_name = defaultdict(list)
    for body in await tenant.present(Kind.CHECKPOINT, selector):
        by_name[Build.of(body).template_name].append(body)
    return [Named.of(name, each) for name, each in by_name.items()]


async def _mark(tenant: Tenant, build: Build, change: Callable[[Marks], Marks]) -> None:
    """By version, so that two changes at once lose no tag."""
    for tries_left in reversed(range(_TRIES)):
        metadata = {"resourceVersion": build.body["metadata"]["resourceVersion"]}
        try:
            await tenant.patch(
                build.name,
                {"metadata": metadata | {"annotations": change(build.marks).annotation()}},
                kind=Kind.CHECKPOINT,
            )
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT or not tries_left:
                raise
            build = Build.of(await tenant.get(Kind.CHECKPOINT, build.name))
        else:
            return


def _snapshot_of(build: Build) -> str | None:
    return build.body["metadata"].get("labels", {}).get(SNAPSHOT_OF_LABEL) or None


def _snapshot(build: Build, tags: list[str]) -> Json:
    names = [build.template_name + f":{tag}" * (tag != DEFAULT_TAG) for tag in tags]
    return {"snapshotID": min(names), "names": names}


def _build(named: Named, build: Build) -> Json:
    status, created = build.body["status"], build.body["metadata"]["creationTimestamp"]
    size = status.get("resources", {})
    return {
        "buildID": str(build.marks.id),
        "status": status_of(build)[0],
        "tags": named.tags_of(build),
        "createdAt": created,
        "updatedAt": status.get("capturedAt", created),
        "cpuCount": size.get("cpu", 0),
        "memoryMB": to_mib(size["memory"]) if size else 0,
        "diskSizeMB": to_mib(size["disk"]) if size else 0,
        "envdVersion": responses.ENVD_VERSION,
    } | ({"finishedAt": status["capturedAt"]} if "capturedAt" in status else {})


def _template(named: Named) -> Json:
    latest = _build(named, named.find(None) or named.builds[-1])
    return {name: value for name, value in latest.items() if name not in ("status", "tags", "finishedAt")} | {
        "templateID": named.name,
        "names": [named.name],
        "aliases": [named.name],
        "public": False,
        "isDefault": False,
        "buildStatus": latest["status"],
        "buildCount": len(named.builds),
        "createdAt": named.builds[0].body["metadata"]["creationTimestamp"],
        "createdBy": None,
        "lastSpawnedAt": None,
        "spawnCount": 0,
    }

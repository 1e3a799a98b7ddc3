"""The service `filesystem.Filesystem`: entries, and watching them."""

import errno
import posixpath
import secrets
import stat
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any

from emberbox.errors import TransferError
from emberbox_api.kube import Json
from emberbox_api.schema import Model
from emberbox_api.streams import Verb
from emberbox_gateway.e2b import visit as visiting
from emberbox_gateway.e2b.connect import Call
from emberbox_gateway.e2b.visit import Visit
from emberbox_gateway.refusals import RefusalError

_ENTRY_WIDTH, _EVENT_WIDTH = 8, 2
_EVENTS = ("create", "write", "remove", "rename", "chmod")
_DEPTH_LIMIT = 128
_DIRECTORY = "FILE_TYPE_DIRECTORY"


class _Path(Model):
    path: str = ""
    depth: int = 1
    recursive: bool = False

    @property
    def given(self) -> str:
        return self.path or "."


class _Move(Model):
    source: str
    destination: str


class _Watcher(Model):
    watcher_id: str


async def describe(visit: Visit, call: Call) -> Json:
    try:
        return await _one(visit, Verb.DESCRIBE, path=(await call.message(_Path)).given)
    except TransferError as error:
        # An SDK asks this way whether a path exists.
        if error.errno == errno.ENOTDIR:
            raise RefusalError(HTTPStatus.NOT_FOUND, str(error)) from error
        raise


async def list_directory(visit: Visit, call: Call) -> Json:
    asked = await call.message(_Path)
    depth = min(asked.depth or 1, _DEPTH_LIMIT)
    return {"entries": await visit.errand(Verb.DESCRIBE, _entry, _ENTRY_WIDTH, path=asked.given, depth=depth)}


async def make_directory(visit: Visit, call: Call) -> Json:
    path = (await call.message(_Path)).given
    try:
        return await _one(visit, Verb.MAKE_DIRECTORY, path=path)
    except TransferError as error:
        # To an SDK, that it exists means that the directory does.
        if (
            error.errno == errno.EEXIST
            and (await _one(visit, Verb.DESCRIBE, path=path))["entry"]["type"] != _DIRECTORY
        ):
            raise RefusalError(HTTPStatus.BAD_REQUEST, f"{path} exists, and is no directory.") from error
        raise


async def move(visit: Visit, call: Call) -> Json:
    asked = await call.message(_Move)
    return await _one(visit, Verb.MOVE, path=asked.source, destination=asked.destination)


async def remove(visit: Visit, call: Call) -> None:
    path = (await call.message(_Path)).path
    if path.rstrip("/").rpartition("/")[2] in ("", ".", ".."):
        raise RefusalError(HTTPStatus.BAD_REQUEST, f"Cannot remove {path!r}: it must end in a name.")
    await visit.errand(Verb.REMOVE, _entry, _ENTRY_WIDTH, path=path)


async def watch(visit: Visit, call: Call) -> None:
    asked = await call.message(_Path)
    opening = visit.files("errand", verb=Verb.WATCH, path=asked.given, depth=int(asked.recursive))
    async with await opening as connection:
        changes = visiting.records(connection, _EVENT_WIDTH)
        while change := await call.meanwhile({"keepalive": {}}, anext(changes, None)):
            await call.send({"start": {}} if change[0] == "ready" else {"filesystem": _event(*change)})


async def create_watcher(visit: Visit, call: Call) -> Json:
    asked, id = await call.message(_Path), secrets.token_hex(6)
    fields = {"path": asked.given, "depth": int(asked.recursive), "watcher": id}
    await visit.errand(Verb.START_WATCHER, _event, _EVENT_WIDTH, **fields)
    return {"watcherId": id}


async def drain_watcher(visit: Visit, call: Call) -> Json:
    id = (await call.message(_Watcher)).watcher_id
    return {"events": await visit.errand(Verb.DRAIN_WATCHER, _event, _EVENT_WIDTH, watcher=id)}


async def remove_watcher(visit: Visit, call: Call) -> None:
    id = (await call.message(_Watcher)).watcher_id
    await visit.errand(Verb.END_WATCHER, _event, _EVENT_WIDTH, watcher=id)


async def _one(visit: Visit, verb: Verb, **fields: Any) -> Json:
    if not (entries := await visit.errand(verb, _entry, _ENTRY_WIDTH, **fields)):
        raise visiting.malformed()
    return {"entry": entries[0]}


def _entry(
    path: str, mode: str, mode_beyond: str, size: str, nanoseconds: str, target: str, owner: str, group: str
) -> Json:
    path = posixpath.normpath(path)
    link = {
        "isSymlink": True,
        "symlinkTarget": posixpath.normpath(posixpath.join(posixpath.dirname(path), target)),
    }
    kind = _DIRECTORY if stat.S_ISDIR(int(mode_beyond) or int(mode)) else "FILE_TYPE_FILE"
    return {
        "name": posixpath.basename(path),
        "path": path,
        "type": "FILE_TYPE_SYMLINK" if target and not int(mode_beyond) else kind,
        "size": str(int(size)),
        "mode": int(mode) & 0o777,
        "permissions": stat.filemode(int(mode)),
        "owner": owner,
        "group": group,
        "modifiedTime": f"{datetime.fromtimestamp(int(nanoseconds) / 1e9, UTC):%Y-%m-%dT%H:%M:%S.%fZ}",
    } | (link if target else {})


def _event(word: str, name: str) -> Json:
    if word not in _EVENTS:
        raise RefusalError(HTTPStatus.PRECONDITION_FAILED, "Changes came too fast, and some were lost.")
    return {"name": name, "type": f"EVENT_TYPE_{word.upper()}"}

"""The service `filesystem.Filesystem`: entries, and watching them."""

import errno
import posixpath
import secrets
import stat
from contextlib import suppress
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any

from emberbox.errors import TransferError
from emberbox_api.kube import Json
from emberbox_api.schema import Model
from emberbox_api.streams import Verb
from emberbox_gateway.e2b.rpc import Call
from emberbox_gateway.e2b.session import GuestSession, malformed_output, read_records
from emberbox_gateway.errors import HttpError

_ENTRY_WIDTH, _EVENT_WIDTH = 8, 2
_EVENTS = ("create", "write", "remove", "rename", "chmod")
_GONE = ("EVENT_TYPE_REMOVE", "EVENT_TYPE_RENAME")
_DEPTH_LIMIT, _ENTRY_LIMIT = 128, 256
_DIRECTORY = "FILE_TYPE_DIRECTORY"


class _Path(Model):
    path: str = ""
    depth: int = 1
    recursive: bool = False
    include_entry: bool = False

    @property
    def or_default(self) -> str:
        return self.path or "."


class _Move(Model):
    source: str
    destination: str


class _Watcher(Model):
    watcher_id: str


async def describe(session: GuestSession, call: Call) -> Json:
    try:
        return await _one(session, Verb.DESCRIBE, path=(await call.message(_Path)).or_default)
    except TransferError as error:
        # An SDK asks this way whether a path exists.
        if error.errno == errno.ENOTDIR:
            raise HttpError(HTTPStatus.NOT_FOUND, str(error)) from error
        raise


async def list_directory(session: GuestSession, call: Call) -> Json:
    message = await call.message(_Path)
    depth = min(message.depth or 1, _DEPTH_LIMIT)
    return {
        "entries": await session.file_op(
            Verb.DESCRIBE, _entry, _ENTRY_WIDTH, path=message.or_default, depth=depth
        )
    }


async def make_directory(session: GuestSession, call: Call) -> Json:
    path = (await call.message(_Path)).or_default
    try:
        return await _one(session, Verb.MAKE_DIRECTORY, path=path)
    except TransferError as error:
        # An SDK would take EEXIST to mean that the directory is there.
        if (
            error.errno == errno.EEXIST
            and (await _one(session, Verb.DESCRIBE, path=path))["entry"]["type"] != _DIRECTORY
        ):
            raise HttpError(HTTPStatus.BAD_REQUEST, f"{path} exists, and is not a directory.") from error
        raise


async def move(session: GuestSession, call: Call) -> Json:
    message = await call.message(_Move)
    return await _one(session, Verb.MOVE, path=message.source, destination=message.destination)


async def remove(session: GuestSession, call: Call) -> None:
    path = (await call.message(_Path)).path
    if path.rstrip("/").rpartition("/")[2] in ("", ".", ".."):
        raise HttpError(HTTPStatus.BAD_REQUEST, f"Cannot remove {path!r}: it must end in a name.")
    await session.file_op(Verb.REMOVE, _entry, _ENTRY_WIDTH, path=path)


async def watch(session: GuestSession, call: Call) -> None:
    message = await call.message(_Path)
    opening = session.files("file_op", verb=Verb.WATCH, path=message.or_default, depth=int(message.recursive))
    async with await opening as connection:
        changes = read_records(connection, _EVENT_WIDTH)
        while change := await call.with_keepalive({"keepalive": {}}, anext(changes, None)):
            if change[0] == "ready":
                await call.send({"start": {}})
            else:
                (event,) = await _with_entries(
                    session, [_event(*change)], message.include_entry * message.or_default
                )
                await call.send({"filesystem": event})


async def create_watcher(session: GuestSession, call: Call) -> Json:
    message, id = await call.message(_Path), secrets.token_hex(6)
    fields = {"path": message.or_default, "depth": int(message.recursive), "watcher": id}
    await session.file_op(Verb.START_WATCHER, _event, _EVENT_WIDTH, **fields)
    if message.include_entry:
        # The gateway keeps nothing, so the id carries what later requests need.
        id += (await _one(session, Verb.DESCRIBE, path=message.or_default))["entry"]["path"]
    return {"watcherId": id}


async def drain_watcher(session: GuestSession, call: Call) -> Json:
    id, slash, directory = (await call.message(_Watcher)).watcher_id.partition("/")
    events = await session.file_op(Verb.DRAIN_WATCHER, _event, _EVENT_WIDTH, watcher=id)
    return {"events": await _with_entries(session, events, slash + directory)}


async def remove_watcher(session: GuestSession, call: Call) -> None:
    id = (await call.message(_Watcher)).watcher_id.partition("/")[0]
    await session.file_op(Verb.END_WATCHER, _event, _EVENT_WIDTH, watcher=id)


async def _with_entries(session: GuestSession, events: list[Json], directory: str) -> list[Json]:
    """With a directory, add the entry of each file that is still there."""
    present = [each for each in events if directory and each["type"] not in _GONE]
    entries = {}
    for name in list(dict.fromkeys(each["name"] for each in present))[:_ENTRY_LIMIT]:
        with suppress(TransferError):
            entries[name] = await _one(session, Verb.DESCRIBE, path=posixpath.join(directory, name))
    for each in present:
        each |= entries.get(each["name"], {})
    return events


async def _one(session: GuestSession, verb: Verb, **fields: Any) -> Json:
    if not (entries := await session.file_op(verb, _entry, _ENTRY_WIDTH, **fields)):
        raise malformed_output()
    return {"entry": entries[0]}


def _entry(
    path: str, mode: str, target_mode: str, size: str, nanoseconds: str, target: str, owner: str, group: str
) -> Json:
    path, (group, *metadata) = posixpath.normpath(path), group.split("\n")
    link = {
        "isSymlink": True,
        "symlinkTarget": posixpath.normpath(posixpath.join(posixpath.dirname(path), target)),
    }
    kind = _DIRECTORY if stat.S_ISDIR(int(target_mode) or int(mode)) else "FILE_TYPE_FILE"
    return {
        "name": posixpath.basename(path),
        "path": path,
        "type": "FILE_TYPE_SYMLINK" if target and not int(target_mode) else kind,
        "size": str(int(size)),
        "mode": int(mode) & 0o777,
        "permissions": stat.filemode(int(mode)),
        "owner": owner,
        "group": group,
        "metadata": dict(each.partition("=")[::2] for each in metadata),
        "modifiedTime": f"{datetime.fromtimestamp(int(nanoseconds) / 1e9, UTC):%Y-%m-%dT%H:%M:%S.%fZ}",
    } | (link if target else {})


def _event(word: str, name: str) -> Json:
    if word not in _EVENTS:
        raise HttpError(HTTPStatus.PRECONDITION_FAILED, "Changes came too fast, and some were lost.")
    return {"name": name, "type": f"EVENT_TYPE_{word.upper()}"}

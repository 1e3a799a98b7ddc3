"""A sandbox, for async code. `emberbox.blocking` has the same for plain code."""

import asyncio
import logging
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, Self, Unpack
from urllib.parse import urlencode

from aiohttp import ClientWebSocketResponse

from emberbox import _api, _copies, _deadlines, _specs, _stream, _transfer
from emberbox._copies import ForkOptions
from emberbox._objects import Objects, require_same
from emberbox._specs import Command, SandboxOptions
from emberbox._stream import Connection
from emberbox._tree import Count
from emberbox.config import DEFAULT_TTL, Config
from emberbox.errors import ApiError, CommandError, CopiedCredentialsWarning, EmberboxError
from emberbox.forwarding import AsyncForwarding
from emberbox.process import OUTPUT_LIMIT, AsyncProcess, Result, RunOptions, printable
from emberbox_api.ingress import Admission
from emberbox_api.kube import Json, resource_path
from emberbox_api.names import CONNECT_GROUP, Kind
from emberbox_api.sandbox import COPIED_CREDENTIALS, SandboxStatus, State
from emberbox_api.streams import MESSAGE_LIMIT, ProcessInfo, Subresource

log = logging.getLogger("emberbox")

LocalPath = str | os.PathLike[str]
Progress = Callable[[int], None]
"""Hears how many bytes of content have been moved so far."""

_COMPLAINT_LIMIT = 1000


class AsyncSandbox:
    """Naming one makes no request. From its first use on, it means that sandbox and never a namesake.

    As a context manager, it deletes the sandbox if it was what created it."""

    def __init__(self, name: str, config: Config | None = None) -> None:
        self.name = name
        self.config = config or Config()
        self._uid: str | None = None
        self._is_ours = False

    def __repr__(self) -> str:
        return f"<Sandbox {self.name}>"

    @classmethod
    async def create(
        cls, name: str | None = None, *, config: Config | None = None, **options: Unpack[SandboxOptions]
    ) -> Self:
        """Return when it is Ready. If it does not get there, it is deleted."""
        objects = await Objects.of(config := config or Config())
        created = await objects.create(_specs.sandbox(name, options))
        sandbox = cls._of(created, config, is_ours=True)
        try:
            await objects.wait_until_ready(created)
        except BaseException:
            await sandbox._discard()
            raise
        return sandbox

    @classmethod
    async def get(cls, name: str, *, config: Config | None = None) -> Self:
        return cls._of(await (await Objects.of(config := config or Config())).get(Kind.SANDBOX, name), config)

    @classmethod
    async def find(cls, selector: str | None = None, *, config: Config | None = None) -> list[Self]:
        """Those of the namespace whose labels match, as with `kubectl get -l`."""
        objects = await Objects.of(config := config or Config())
        return [cls._of(body, config) for body in await objects.list(Kind.SANDBOX, selector)]

    async def status(self) -> SandboxStatus:
        return SandboxStatus.model_validate((await self._read(await self._objects()))["status"])

    async def pause(self) -> None:
        await self._set_state(State.PAUSED)

    async def resume(self, ttl: float | None = None) -> None:
        """It also wakes an expired sandbox, and boots a stopped one. It then has `ttl` seconds, if given."""
        objects = await self._objects()
        await _deadlines.resume(objects, await self._read(objects), ttl)

    async def set_timeout(self, seconds: float) -> None:
        """Replace its deadline with one that far from now. It wakes an expired sandbox.

        Use does not renew the new deadline."""
        objects = await self._objects()
        await _deadlines.replace(objects, await self._read(objects), seconds)

    async def refresh(self, seconds: float = DEFAULT_TTL) -> None:
        """Leave a running sandbox at least that long."""
        objects = await self._objects()
        await _deadlines.extend(objects, await self._read(objects), seconds)

    async def stop(self) -> None:
        await self._set_state(State.STOPPED)

    async def delete(self) -> None:
        """It does nothing if the sandbox has gone already."""
        objects = await self._objects()
        try:
            uid = await objects.delete(Kind.SANDBOX, self.name, self._uid)
        except ApiError as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                raise
        else:
            self._bind(uid)
            await objects.wait_until_gone(Kind.SANDBOX, self.name, uid)

    async def fork(self, count: int = 1, **options: Unpack[ForkOptions]) -> list[Self]:
        """Copies of one moment, credentials included. If one does not start, all are deleted."""
        warnings.warn(COPIED_CREDENTIALS, CopiedCredentialsWarning, stacklevel=2)
        children: list[Self] = []
        parent = _copies.source(await self._read(objects := await self._objects()))
        manifests = _copies.forks(parent, self.name, [None] * min(count, _copies.FORK_LIMIT + 1), options)
        try:
            outcomes = await _copies.fork(
                objects,
                parent,
                manifests,
                lambda created: children.append(self._of(created, self.config, is_ours=True)),
            )
            for outcome in outcomes:
                if isinstance(outcome, EmberboxError):
                    raise outcome
        except BaseException:
            await asyncio.gather(*(child._discard() for child in children))
            raise
        return children

    async def checkpoint(self, name: str | None = None) -> str:
        """Return the name of the Checkpoint, which has the sandbox's credentials too."""
        warnings.warn(COPIED_CREDENTIALS, CopiedCredentialsWarning, stacklevel=2)
        parent = _copies.source(await self._read(objects := await self._objects()))
        created = await objects.create(_specs.copying(_specs.copy(Kind.CHECKPOINT, name, self.name), parent))
        return str((await objects.wait_until_ready(created))["metadata"]["name"])

    async def run(
        self,
        command: Command,
        *,
        input: bytes | str | None = None,
        check: bool = False,
        limit: int = OUTPUT_LIMIT,
        **options: Unpack[RunOptions],
    ) -> Result:
        """Run it to its end, and keep up to `limit` bytes of output."""

        async def feed(data: bytes | str) -> None:
            # Whatever goes wrong here, `wait` reports.
            with suppress(EmberboxError):
                await process.write(data)
                await process.close_stdin()

        async with await self.exec(command, stdin=input is not None, **options) as process:
            feeding = asyncio.create_task(feed(input)) if input is not None else None
            try:
                result = await process.wait(limit)
            finally:
                if feeding:
                    feeding.cancel()
        if check and result.exit_code:
            complaint = "\n".join(map(printable, result.stderr[-_COMPLAINT_LIMIT:].splitlines()))
            raise CommandError(result, f"the command exited with {result.exit_code}\n{complaint}".strip())
        return result

    async def exec(
        self, command: Command, *, stdin: bool = False, **options: Unpack[RunOptions]
    ) -> AsyncProcess:
        """Start it attached: no output is lost, and closing the process hangs up on it."""
        connection = await self._connect(Subresource.EXEC, run=_run(command, stdin, options), owned=True)
        return AsyncProcess(connection.id, partial(self._connect, Subresource.EXEC), connection)

    async def spawn(
        self, command: Command, *, stdin: bool = False, **options: Unpack[RunOptions]
    ) -> AsyncProcess:
        """Start it in the background: it outlives this program, and only its latest output is kept."""
        async with await self._connect(Subresource.EXEC, run=_run(command, stdin, options)) as connection:
            return self.process(connection.id)

    def process(self, id: str) -> AsyncProcess:
        return AsyncProcess(id, partial(self._connect, Subresource.EXEC))

    async def processes(self) -> list[ProcessInfo]:
        """Those that `exec` and `spawn` started, and that nobody has read to their end."""
        async with await self._connect(Subresource.EXEC, processes=True) as connection:
            return connection.processes

    async def logs(
        self, *, follow: bool = False, console: bool = False, network: bool = False
    ) -> AsyncProcess:
        """The output of the spec's command or the serial console, or what the network has refused."""
        wanted = {"follow": follow, "console": console, "network": network}
        connect = partial(self._connect, Subresource.LOG, log=wanted)
        connection = await connect()
        return AsyncProcess(connection.id, connect, connection)

    async def upload(
        self, local: LocalPath, remote: str, *, user: str | None = None, on_progress: Progress | None = None
    ) -> None:
        """A file or a tree, as `cp -r` would copy it."""
        connect = self._transfer("upload", remote, user)
        await _transfer.upload(connect, os.fspath(local), _adding_up(on_progress), self._warn)

    async def download(
        self,
        remote: str,
        local: LocalPath = ".",
        *,
        force: bool = False,
        user: str | None = None,
        on_progress: Progress | None = None,
    ) -> Path:
        """A file or a tree, as `cp -r` would copy it. Return where it is now."""
        connect, count = self._transfer("download", remote, user), _adding_up(on_progress)
        return await _transfer.download(connect, remote, os.fspath(local), force, count, self._warn)

    async def write_file(
        self, remote: str, content: bytes | str, *, mode: int | None = None, user: str | None = None
    ) -> None:
        """A file that exists keeps all but its content. With no `mode`, a new one gets 0644."""
        data = content.encode() if isinstance(content, str) else content
        await _transfer.write(self._transfer("upload", remote, user), data, mode, self._warn)

    async def read_file(self, remote: str, *, user: str | None = None, limit: int = OUTPUT_LIMIT) -> bytes:
        return await _transfer.read(self._transfer("download", remote, user), remote, limit, self._warn)

    async def forward(self, port: int, local_port: int = 0, *, address: str = "127.0.0.1") -> AsyncForwarding:
        """Listen here, on any free port by default, until the result is closed."""
        _stream.opening(port=port)
        await self._probe(Subresource.PORT_FORWARD)
        connect = partial(self._connect, Subresource.PORT_FORWARD, port=port, owned=True)
        return await AsyncForwarding(connect, self._warn)._listen(address, local_port)

    async def admission(self) -> Admission:
        """What an HTTP client needs to reach its ports through the gateway: `url(port)` and `token`."""
        await self._read(objects := await self._objects())
        with _api.translated():
            answer = await objects.kube.request("POST", self._path(objects, "token"), {})
            # If the name is still this sandbox's, it was so when the token was made.
            await self._read(objects)
            return Admission.model_validate(answer)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._is_ours:
            await self.delete()

    @classmethod
    def _of(cls, body: Json, config: Config, is_ours: bool = False) -> Self:
        sandbox = cls(body["metadata"]["name"], replace(config, namespace=body["metadata"]["namespace"]))
        sandbox._uid, sandbox._is_ours = body["metadata"]["uid"], is_ours
        return sandbox

    async def _objects(self) -> Objects:
        return await Objects.of(self.config)

    async def _read(self, objects: Objects) -> Json:
        body = await objects.get(Kind.SANDBOX, self.name)
        self._bind(body["metadata"]["uid"])
        return body

    def _bind(self, uid: str) -> None:
        self._uid = self._uid or uid
        require_same(self.name, self._uid, uid)

    async def _probe(self, subresource: Subresource) -> None:
        """Ask whether a stream would be let in. That tells the UID, and takes no right to read the object."""
        objects = await self._objects()
        with _api.translated():
            answer = await objects.kube.request("GET", self._path(objects, subresource))
        self._bind(answer["details"]["uid"])

    async def _discard(self) -> None:
        with suppress(EmberboxError):
            await (await self._objects()).delete(Kind.SANDBOX, self.name, self._uid)

    async def _set_state(self, state: State) -> None:
        objects, same = await self._objects(), {"uid": self._uid} if self._uid else {}
        try:
            written = await objects.patch(self.name, {"metadata": same, "spec": {"state": state}})
        except ApiError as error:
            # The API server only calls the UID immutable.
            if error.status == HTTPStatus.UNPROCESSABLE_ENTITY:
                await self._read(objects)
            raise
        self._bind(written["metadata"]["uid"])
        await objects.wait_until_ready(written)

    def _transfer(self, direction: str, path: str, user: str | None) -> _transfer.Connect:
        return partial(
            self._connect, Subresource.FILES, owned=True, **{direction: {"path": path, "user": user}}
        )

    def _path(self, objects: Objects, subresource: str) -> str:
        path = f"{resource_path(Kind.SANDBOX, objects.namespace, self.name, CONNECT_GROUP)}/{subresource}"
        return f"{path}?{urlencode({'uid': self._uid})}" if self._uid else path

    async def _dial(self, subresource: Subresource) -> ClientWebSocketResponse:
        objects = await self._objects()
        with _api.translated():
            return await objects.kube.websocket(self._path(objects, subresource), MESSAGE_LIMIT)

    async def _connect(self, subresource: Subresource, **fields: Any) -> Connection:
        first = _stream.opening(**fields)
        if not self._uid and (first.processes or first.signal):
            # The answers to these do not name their sandbox.
            await self._probe(subresource)
        first = first.model_copy(update={"uid": self._uid})
        connection = Connection(partial(self._dial, subresource), first, self.config.wait, self._warn)
        if opened := (await connection.start()).opened:
            self._uid = self._uid or opened.uid
        return connection

    def _warn(self, message: str) -> None:
        (self.config.on_progress or log.warning)(f"{self.name}: {message}")


def _run(command: Command, stdin: bool, options: RunOptions) -> Json:
    if unknown := options.keys() - RunOptions.__annotations__.keys():
        raise EmberboxError(f"a command has no option {', '.join(sorted(unknown))}")
    terminal = options.get("terminal")
    if terminal is not None and not (isinstance(terminal, tuple | list) and len(terminal) == 2):
        raise EmberboxError("give the terminal as its rows and columns, such as (24, 80)")
    return {
        "command": _specs.argv(command),
        "stdin": stdin,
        "terminal": terminal and dict(zip(("rows", "columns"), terminal, strict=True)),
        "timeoutSeconds": options.get("timeout"),
        "user": options.get("user"),
        "workingDir": options.get("cwd"),
        "env": options.get("env") or {},
    }


def _adding_up(on_progress: Progress | None) -> Count:
    total = 0

    def count(more: int) -> None:
        nonlocal total
        total += more
        if on_progress:
            on_progress(total)

    return count

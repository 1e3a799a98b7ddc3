"""A sandbox, for async code. `emberbox.blocking` has the same for synchronous code."""

import asyncio
import logging
import os
import time
import warnings
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, Self, Unpack
from urllib.parse import urlencode

from aiohttp import ClientWebSocketResponse

from emberbox._api import sdk_errors
from emberbox.config import DEFAULT_TTL, Config
from emberbox.errors import (
    ApiError,
    CommandError,
    CopiedCredentialsWarning,
    EmberboxError,
    NotReadyError,
    TransferError,
)
from emberbox.forwarding import AsyncForwarding
from emberbox.interpreter import client as interpreter
from emberbox.interpreter import launch
from emberbox.interpreter.client import Execution
from emberbox.output import Result, printable
from emberbox.process import OUTPUT_LIMIT, AsyncProcess, RunOptions
from emberbox.resources import copies, deadlines, manifests, moves, rewinds
from emberbox.resources.client import ResourceClient, require_same_uid
from emberbox.resources.copies import ForkOptions
from emberbox.resources.manifests import Command, SandboxOptions
from emberbox.streams import transfer
from emberbox.streams.connection import Connect, Connection, open_request
from emberbox.streams.tree import Count
from emberbox_api.history import Point
from emberbox_api.ingress import INTERPRETER_PORT, Admission
from emberbox_api.kube import Json, resource_path
from emberbox_api.names import CONNECT_GROUP, Kind
from emberbox_api.sandbox import COPIED_CREDENTIALS, SandboxStatus, State
from emberbox_api.streams import AT_REST, MESSAGE_LIMIT, ProcessInfo, Stream, Subresource

log = logging.getLogger("emberbox")

LocalPath = str | os.PathLike[str]
Progress = Callable[[int], None]
"""Called with the bytes of content that have been copied so far."""

_STDERR_LIMIT = 1000


class AsyncSandbox:
    """A handle to a sandbox. Its first use binds it to that object, so it never reaches a later namesake.

    As a context manager, it deletes the sandbox at the end if this handle created it."""

    def __init__(self, name: str, config: Config | None = None) -> None:
        self.name = name
        self.config = config or Config()
        self._uid: str | None = None
        self._owns = False

    def __repr__(self) -> str:
        return f"<Sandbox {self.name}>"

    @classmethod
    async def create(
        cls, name: str | None = None, *, config: Config | None = None, **options: Unpack[SandboxOptions]
    ) -> Self:
        """Create a sandbox and wait until it is Ready. If that fails, the sandbox is deleted."""
        client = await ResourceClient.connect(config := config or Config())
        created = await client.create(manifests.sandbox(name, options))
        sandbox = cls._from_object(created, config, owns=True)
        try:
            await client.wait_until_ready(created)
        except BaseException as error:
            await sandbox._discard()
            if isinstance(error, NotReadyError):
                error.args = (f"{error} This one was deleted, so create it again.",)
            raise
        return sandbox

    @classmethod
    async def get(cls, name: str, *, config: Config | None = None) -> Self:
        return cls._from_object(
            await (await ResourceClient.connect(config := config or Config())).get(Kind.SANDBOX, name), config
        )

    @classmethod
    async def find(cls, selector: str | None = None, *, config: Config | None = None) -> list[Self]:
        """Return the namespace's sandboxes whose labels match, as `kubectl get -l` does."""
        client = await ResourceClient.connect(config := config or Config())
        return [cls._from_object(body, config) for body in await client.list(Kind.SANDBOX, selector)]

    async def status(self) -> SandboxStatus:
        return SandboxStatus.model_validate((await self._read(await self._client()))["status"])

    async def pause(self, *, durable: bool = False) -> None:
        """With `durable`, also wait until the bucket has it."""
        await self._set_state(State.PAUSED, durable)

    async def resume(self, ttl: float | None = None) -> None:
        """Start a paused, expired or stopped sandbox. A `ttl` replaces the spec's duration this once."""
        client = await self._client()
        await deadlines.resume(client, await self._read(client), ttl)

    async def set_timeout(self, seconds: float) -> None:
        """Set the deadline that far from now, waking the sandbox if it has expired. Use does not renew it."""
        client = await self._client()
        await deadlines.set_timeout(client, await self._read(client), seconds)

    async def refresh(self, seconds: float = DEFAULT_TTL) -> None:
        """Put off a running sandbox's deadline to at least that far from now."""
        client = await self._client()
        await deadlines.refresh(client, await self._read(client), seconds)

    async def stop(self, *, durable: bool = False) -> None:
        await self._set_state(State.STOPPED, durable)

    async def move(self, to: str | None = None) -> None:
        """Move the sandbox to another node, by default the best one. If that fails, it stays as it was."""
        client = await self._client()
        await moves.move(client, await self._read(client), to)

    async def history(self) -> list[Point]:
        """Return the points that it can be rewound to, the oldest first."""
        return (await self.status()).history or []

    async def rewind(self, to: str | None = None, *, undo: bool = False) -> None:
        """Take the sandbox back to a Checkpoint or a point, or to before its last rewind.

        If that fails, it stays as it was."""
        client = await self._client()
        await rewinds.rewind(client, await self._read(client), to, undo)

    async def delete(self) -> None:
        """Delete the sandbox and wait until it is gone. It is no error if it has gone already."""
        client = await self._client()
        try:
            uid = await client.delete(Kind.SANDBOX, self.name, self._uid)
        except ApiError as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                raise
        else:
            self._bind(uid)
            await client.wait_until_gone(Kind.SANDBOX, self.name, uid)

    async def fork(self, count: int = 1, **options: Unpack[ForkOptions]) -> list[Self]:
        """Start copies of one moment, credentials included. If one does not start, all are deleted."""
        warnings.warn(COPIED_CREDENTIALS, CopiedCredentialsWarning, stacklevel=2)
        children: list[Self] = []
        parent = await self._read(client := await self._client())
        wanted = copies.fork_manifests(parent, self.name, [None] * min(count, copies.FORK_LIMIT + 1), options)
        try:
            outcomes = await copies.fork(
                client,
                parent,
                wanted,
                lambda created: children.append(self._from_object(created, self.config, owns=True)),
            )
            for outcome in outcomes:
                if isinstance(outcome, EmberboxError):
                    raise outcome
        except BaseException:
            await asyncio.gather(*(child._discard() for child in children))
            raise
        return children

    async def checkpoint(
        self, name: str | None = None, *, disk_only: bool = False, durable: bool = False
    ) -> str:
        """Save it as a Checkpoint, credentials included. Return that Checkpoint's name."""
        warnings.warn(COPIED_CREDENTIALS, CopiedCredentialsWarning, stacklevel=2)
        parent = copies.require_contents(await self._read(client := await self._client()), disk_only)
        created = await copies.create(client, manifests.checkpoint(name, self.name, disk_only), parent)
        ready = await client.wait_until_ready(created)
        if durable:
            await client.wait_until_durable(ready)
        return str(ready["metadata"]["name"])

    async def run(
        self,
        command: Command,
        *,
        input: bytes | str | None = None,
        check: bool = False,
        limit: int = OUTPUT_LIMIT,
        **options: Unpack[RunOptions],
    ) -> Result:
        """Run a command to its end, and keep up to `limit` bytes of output."""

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
            stderr = "\n".join(map(printable, result.stderr[-_STDERR_LIMIT:].splitlines()))
            raise CommandError(result, f"the command exited with {result.exit_code}\n{stderr}".strip())
        return result

    async def run_code(
        self,
        code: str,
        *,
        context: str | None = None,
        language: str = "python",
        env: Mapping[str, str] | None = None,
        timeout: float | None = 300,
        limit: int = OUTPUT_LIMIT,
        on_output: Callable[[Stream, str], None] | None = None,
    ) -> Execution:
        """Run code in a Jupyter kernel, which keeps its variables. Each `context` is a kernel of its own."""
        connect = partial(self._connect, Subresource.PORT_FORWARD, port=INTERPRETER_PORT, owned=True)
        request = {"code": code, "name": context, "language": language, "env_vars": dict(env or {})}
        return await interpreter.run(connect, self._start_interpreter, request, timeout, limit, on_output)

    async def exec(
        self, command: Command, *, stdin: bool = False, **options: Unpack[RunOptions]
    ) -> AsyncProcess:
        """Start a command attached: no output is lost, and closing the process hangs up on it."""
        connection = await self._connect(Subresource.EXEC, run=_run(command, stdin, options), owned=True)
        return AsyncProcess(connection.id, partial(self._connect, Subresource.EXEC), connection)

    async def spawn(
        self, command: Command, *, stdin: bool = False, **options: Unpack[RunOptions]
    ) -> AsyncProcess:
        """Start a command in the background. It outlives this program, and only recent output is kept."""
        async with await self._connect(Subresource.EXEC, run=_run(command, stdin, options)) as connection:
            return self.process(connection.id)

    def process(self, id: str) -> AsyncProcess:
        return AsyncProcess(id, partial(self._connect, Subresource.EXEC))

    async def processes(self) -> list[ProcessInfo]:
        """List the processes from `exec` and `spawn` whose output nobody has read to the end."""
        async with await self._connect(Subresource.EXEC, processes=True) as connection:
            return connection.processes

    async def logs(
        self, *, follow: bool = False, console: bool = False, network: bool = False, previous: bool = False
    ) -> AsyncProcess:
        """Read the output of the spec's command or the serial console, or the network's log."""
        wanted = {"follow": follow, "console": console, "network": network, "previous": previous}
        connect = partial(self._connect, Subresource.LOG, log=wanted)
        connection = await connect()
        return AsyncProcess(connection.id, connect, connection)

    async def upload(
        self, local: LocalPath, remote: str, *, user: str | None = None, on_progress: Progress | None = None
    ) -> None:
        """Copy a file or a tree into the sandbox, as `cp -r` would."""
        connect = self._transfer("upload", remote, user)
        await transfer.upload(connect, os.fspath(local), _running_total(on_progress), self._warn)

    async def download(
        self,
        remote: str,
        local: LocalPath = ".",
        *,
        force: bool = False,
        user: str | None = None,
        on_progress: Progress | None = None,
    ) -> Path:
        """Copy a file or a tree out of the sandbox, as `cp -r` would. Return its local path."""
        connect, count = self._transfer("download", remote, user), _running_total(on_progress)
        return await transfer.download(connect, remote, os.fspath(local), force, count, self._warn)

    async def write_file(
        self, remote: str, content: bytes | str, *, mode: int | None = None, user: str | None = None
    ) -> None:
        """Replace a file's content and nothing else, or create the file, by default with mode 0644."""
        data = content.encode() if isinstance(content, str) else content
        await transfer.write_file(self._transfer("upload", remote, user), data, mode, self._warn)

    async def read_file(self, remote: str, *, user: str | None = None, limit: int = OUTPUT_LIMIT) -> bytes:
        content = bytearray()
        async with await self._transfer("download", remote, user)() as connection:
            async for piece in await transfer.read_file(connection, remote, self._warn):
                content += piece
                if len(content) > limit:
                    raise TransferError(
                        f"{remote} has more than {limit} bytes: raise `limit`, or download it"
                    )
        return bytes(content)

    async def forward(self, port: int, local_port: int = 0, *, address: str = "127.0.0.1") -> AsyncForwarding:
        """Forward a local port, any free one by default, until the result is closed."""
        open_request(port=port)  # Refuse a bad port now, and not at the first connection.
        await self._probe(Subresource.PORT_FORWARD)
        connect = partial(self._connect, Subresource.PORT_FORWARD, port=port, owned=True)
        return await AsyncForwarding(connect, self._warn)._listen(address, local_port)

    async def admission(self) -> Admission:
        """Return what an HTTP client needs to reach the sandbox's ports: `url(port)` and `token`."""
        await self._read(client := await self._client())
        with sdk_errors():
            answer = await client.kube.request("POST", self._path(client, "token"), {})
            # If the name is still this sandbox's, it was so when the token was made.
            await self._read(client)
            return Admission.model_validate(answer)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._owns:
            await self.delete()

    @classmethod
    def _from_object(cls, body: Json, config: Config, owns: bool = False) -> Self:
        sandbox = cls(body["metadata"]["name"], replace(config, namespace=body["metadata"]["namespace"]))
        sandbox._uid, sandbox._owns = body["metadata"]["uid"], owns
        return sandbox

    async def _client(self) -> ResourceClient:
        return await ResourceClient.connect(self.config)

    async def _read(self, client: ResourceClient) -> Json:
        body = await client.get(Kind.SANDBOX, self.name)
        self._bind(body["metadata"]["uid"])
        return body

    def _bind(self, uid: str) -> None:
        self._uid = self._uid or uid
        require_same_uid(self.name, self._uid, uid)

    async def _probe(self, subresource: Subresource) -> None:
        """Ask whether a stream would be allowed. This gives the UID without the right to read the object."""
        client = await self._client()
        with sdk_errors():
            answer = await client.kube.request("GET", self._path(client, subresource))
        self._bind(answer["details"]["uid"])

    async def _start_interpreter(self) -> Callable[[], Awaitable[None]]:
        server, deadline = (
            await self.spawn(launch.command(INTERPRETER_PORT)),
            time.monotonic() + self.config.wait,
        )

        async def require_no_failure() -> None:
            if time.monotonic() > deadline:
                raise EmberboxError(f"the server for run_code has not started within {self.config.wait:g} s")
            if any(each.id == server.id and each.exit_code for each in await self.processes()):
                cause = printable(((await server.wait()).stderr.splitlines() or [""])[-1][:_STDERR_LIMIT])
                # Another client may have started one at the same moment.
                if "Address already in use" not in cause:
                    raise EmberboxError(f"run_code needs python3 with ipykernel in the sandbox: {cause}")

        return require_no_failure

    async def _discard(self) -> None:
        with suppress(EmberboxError):
            await (await self._client()).delete(Kind.SANDBOX, self.name, self._uid)

    async def _set_state(self, state: State, durable: bool) -> None:
        client = await self._client()
        try:
            written = await client.patch_spec(self.name, self._uid, state=state)
        except ApiError as error:
            # For a namesake, the API server only says that the UID is immutable. A read explains it.
            if error.status == HTTPStatus.UNPROCESSABLE_ENTITY:
                await self._read(client)
            raise
        self._bind(written["metadata"]["uid"])
        ready = await client.wait_until_ready(written)
        if durable:
            await client.wait_until_durable(ready)

    def _transfer(self, direction: str, path: str, user: str | None) -> Connect:
        return partial(
            self._connect, Subresource.FILES, owned=True, **{direction: {"path": path, "user": user}}
        )

    def _path(self, client: ResourceClient, subresource: str, at_rest: bool = False) -> str:
        path = f"{resource_path(Kind.SANDBOX, client.namespace, self.name, CONNECT_GROUP)}/{subresource}"
        query = manifests.without_empty(**{"uid": self._uid, AT_REST: "true" if at_rest else None})
        return f"{path}?{urlencode(query)}" if query else path

    async def _dial(self, subresource: Subresource, at_rest: bool) -> ClientWebSocketResponse:
        client = await self._client()
        with sdk_errors():
            return await client.kube.websocket(self._path(client, subresource, at_rest), MESSAGE_LIMIT)

    async def _connect(self, subresource: Subresource, **fields: Any) -> Connection:
        request = open_request(**fields)
        if not self._uid and (request.processes or request.signal):
            # The answers to these do not name their sandbox.
            await self._probe(subresource)
        request = request.model_copy(update={"uid": self._uid})

        async def dial() -> ClientWebSocketResponse:
            # A stream that a pause has cut goes on only in the guest itself.
            return await self._dial(
                subresource, bool(request.download or request.log) and not connection.opened
            )

        connection: Connection = Connection(dial, request, self.config.wait, self._warn)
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
        "command": manifests.argv(command),
        "stdin": stdin,
        "terminal": terminal and dict(zip(("rows", "columns"), terminal, strict=True)),
        "timeoutSeconds": options.get("timeout"),
        "user": options.get("user"),
        "workingDir": options.get("cwd"),
        "env": options.get("env") or {},
    }


def _running_total(on_progress: Progress | None) -> Count:
    total = 0

    def count(more: int) -> None:
        nonlocal total
        total += more
        if on_progress:
            on_progress(total)

    return count

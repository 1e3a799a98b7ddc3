"""The SDK for synchronous code. Each call runs its async twin on one event loop, in a thread of its own.

Callbacks are called in that thread, so they must be quick and must not call the SDK.
"""

import asyncio
import atexit
import functools
import os
import threading
from collections.abc import Callable, Coroutine, Iterator, Mapping
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack

from emberbox.checkpoint import AsyncCheckpoint, BuildOptions
from emberbox.config import Config
from emberbox.errors import EmberboxError
from emberbox.forwarding import AsyncForwarding
from emberbox.output import Output
from emberbox.process import AsyncProcess
from emberbox.resources.copies import ForkOptions
from emberbox.resources.manifests import SandboxOptions
from emberbox.sandbox import AsyncSandbox
from emberbox.volume import AsyncVolume

P = ParamSpec("P")
T = TypeVar("T")
W = TypeVar("W")
Twin = TypeVar("Twin", bound=AsyncSandbox | AsyncVolume | AsyncCheckpoint)

_THREAD = "emberbox"
_CLEAN_UP_SECONDS = 10
_loops: dict[int, asyncio.AbstractEventLoop] = {}
_starting = threading.Lock()


def _loop() -> asyncio.AbstractEventLoop:
    """Return this process's event loop. A child of `os.fork` gets a new one, as it has lost the thread."""
    with _starting:
        if (pid := os.getpid()) not in _loops:
            loop = _loops[pid] = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name=_THREAD, daemon=True).start()
            atexit.register(lambda: pid == os.getpid() and _wait_for(loop.shutdown_asyncgens()))
        return _loops[pid]


def _wait_for(work: Coroutine[Any, Any, T]) -> T:
    if threading.current_thread().name == _THREAD:
        work.close()
        raise EmberboxError("a callback cannot call the SDK")
    finished = threading.Event()

    async def run() -> T:
        try:
            return await work
        finally:
            finished.set()

    future = asyncio.run_coroutine_threadsafe(run(), _loop())
    try:
        return future.result()
    finally:
        # After Ctrl-C, let the call clean up before the program exits.
        if future.cancel():
            finished.wait(_CLEAN_UP_SECONDS)


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    return _blocking_as(lambda result: result, method)


def _blocking_as(
    wrap: Callable[[T], W], method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]
) -> Callable[Concatenate[Any, P], W]:
    @functools.wraps(method)
    def call(self: Any, /, *arguments: P.args, **options: P.kwargs) -> W:
        return wrap(_wait_for(method(self._twin, *arguments, **options)))

    return call


class Process:
    """A process in a sandbox. The first read or write attaches, and then a slow reader slows the process."""

    def __init__(self, twin: AsyncProcess) -> None:
        self._twin = twin
        self.id = twin.id

    read = _blocking(AsyncProcess.read)
    write = _blocking(AsyncProcess.write)
    close_stdin = _blocking(AsyncProcess.close_stdin)
    has_terminal = _blocking(AsyncProcess.has_terminal)
    is_connected = _blocking(AsyncProcess.is_connected)
    resize = _blocking(AsyncProcess.resize)
    kill = _blocking(AsyncProcess.kill)
    wait = _blocking(AsyncProcess.wait)
    close = _blocking(AsyncProcess.close)

    def __iter__(self) -> Iterator[Output]:
        while output := self.read():
            yield output

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Forwarding:
    """Listens on the local `port`, and opens a stream to the sandbox for each connection."""

    def __init__(self, twin: AsyncForwarding) -> None:
        self._twin = twin
        self.port = twin.port

    close = _blocking(AsyncForwarding.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Handle(Generic[Twin]):
    _twin_class: type[Twin]

    def __init__(self, name: str, config: Config | None = None) -> None:
        self._twin: Twin = self._twin_class(name, config)
        self.name = name
        self.config: Config = self._twin.config

    def __repr__(self) -> str:
        return repr(self._twin)


class Sandbox(_Handle[AsyncSandbox]):
    """A handle to a sandbox. Its first use binds it to that object, so it never reaches a later namesake.

    As a context manager, it deletes the sandbox at the end if this handle created it."""

    _twin_class = AsyncSandbox

    @classmethod
    def create(
        cls, name: str | None = None, *, config: Config | None = None, **options: Unpack[SandboxOptions]
    ) -> Self:
        """Create a sandbox and wait until it is Ready. If that fails, the sandbox is deleted."""
        return cls._wrap(_wait_for(AsyncSandbox.create(name, config=config, **options)))

    @classmethod
    def get(cls, name: str, *, config: Config | None = None) -> Self:
        return cls._wrap(_wait_for(AsyncSandbox.get(name, config=config)))

    @classmethod
    def find(cls, selector: str | None = None, *, config: Config | None = None) -> list[Self]:
        """Return the namespace's sandboxes whose labels match, as `kubectl get -l` does."""
        return list(map(cls._wrap, _wait_for(AsyncSandbox.find(selector, config=config))))

    def fork(self, count: int = 1, **options: Unpack[ForkOptions]) -> list[Self]:
        """Start copies of one moment, credentials included. If one does not start, all are deleted."""
        return list(map(self._wrap, _wait_for(self._twin.fork(count, **options))))

    def process(self, id: str) -> Process:
        return Process(self._twin.process(id))

    status = _blocking(AsyncSandbox.status)
    pause = _blocking(AsyncSandbox.pause)
    resume = _blocking(AsyncSandbox.resume)
    set_timeout = _blocking(AsyncSandbox.set_timeout)
    refresh = _blocking(AsyncSandbox.refresh)
    stop = _blocking(AsyncSandbox.stop)
    move = _blocking(AsyncSandbox.move)
    history = _blocking(AsyncSandbox.history)
    rewind = _blocking(AsyncSandbox.rewind)
    delete = _blocking(AsyncSandbox.delete)
    checkpoint = _blocking(AsyncSandbox.checkpoint)
    run = _blocking(AsyncSandbox.run)
    run_code = _blocking(AsyncSandbox.run_code)
    exec = _blocking_as(Process, AsyncSandbox.exec)
    spawn = _blocking_as(Process, AsyncSandbox.spawn)
    processes = _blocking(AsyncSandbox.processes)
    logs = _blocking_as(Process, AsyncSandbox.logs)
    upload = _blocking(AsyncSandbox.upload)
    download = _blocking(AsyncSandbox.download)
    write_file = _blocking(AsyncSandbox.write_file)
    read_file = _blocking(AsyncSandbox.read_file)
    admission = _blocking(AsyncSandbox.admission)
    forward = _blocking_as(Forwarding, AsyncSandbox.forward)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        _wait_for(self._twin.__aexit__())

    @classmethod
    def _wrap(cls, twin: AsyncSandbox) -> Self:
        sandbox = cls(twin.name, twin.config)
        sandbox._twin = twin
        return sandbox


class Volume(_Handle[AsyncVolume]):
    """A handle to a volume. `Sandbox.create(volumes={PATH: NAME})` mounts one."""

    _twin_class = AsyncVolume

    @classmethod
    def create(
        cls,
        name: str | None = None,
        *,
        size: str,
        source: str | None = None,
        labels: Mapping[str, str] | None = None,
        config: Config | None = None,
    ) -> Self:
        """Create an empty volume or a clone of `source`, and wait until it is Ready."""
        twin = _wait_for(AsyncVolume.create(name, size=size, source=source, labels=labels, config=config))
        return cls(twin.name, twin.config)

    @classmethod
    def find(cls, selector: str | None = None, *, config: Config | None = None) -> list[Self]:
        """Return the namespace's volumes whose labels match, as `kubectl get -l` does."""
        return [cls(each.name, each.config) for each in _wait_for(AsyncVolume.find(selector, config=config))]

    status = _blocking(AsyncVolume.status)
    grow = _blocking(AsyncVolume.grow)
    delete = _blocking(AsyncVolume.delete)


class Checkpoint(_Handle[AsyncCheckpoint]):
    """A handle to a Checkpoint. `Sandbox.create(checkpoint=NAME)` starts from one."""

    _twin_class = AsyncCheckpoint

    @classmethod
    def build(
        cls,
        name: str,
        directory: str | os.PathLike[str] = ".",
        *,
        config: Config | None = None,
        **options: Unpack[BuildOptions],
    ) -> Self:
        """Build a Dockerfile into a warm template. If that succeeds, it replaces any of this name."""
        return cls(name, _wait_for(AsyncCheckpoint.build(name, directory, config=config, **options)).config)

    @classmethod
    def find(cls, selector: str | None = None, *, config: Config | None = None) -> list[Self]:
        """Return the namespace's Checkpoints whose labels match, as `kubectl get -l` does."""
        return [
            cls(each.name, each.config) for each in _wait_for(AsyncCheckpoint.find(selector, config=config))
        ]

    status = _blocking(AsyncCheckpoint.status)
    logs = _blocking(AsyncCheckpoint.logs)
    delete = _blocking(AsyncCheckpoint.delete)

"""Uploads and downloads. Each is one stream, and holds a bounded part of it in memory."""

import os
import posixpath
import secrets
import shutil
import stat
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

from emberbox.errors import TransferError
from emberbox.output import printable
from emberbox.streams import tree
from emberbox.streams.connection import Connect, Connection, Warn
from emberbox.streams.tree import Count, Entry, Kind, Unpacker
from emberbox_api.streams import KEEP_MODE, Stream

_STDERR_LIMIT = 2000


async def upload(connect: Connect, local: str, count: Count, warn: Warn) -> None:
    name = os.path.basename(local.rstrip(os.sep))
    with _local_errors():
        os.stat(local)
        parts = tree.pack(os.fsencode(local), b"." if name in ("", "..") else os.fsencode(name), count, warn)
        await _send(connect, parts, warn)


def file_header(mode: int | None = None) -> bytes:
    """Begin the upload of one file. With no mode, an existing file keeps its own and a new one gets 0644."""
    return Entry(Kind.FILE, b"", KEEP_MODE if mode is None else stat.S_IMODE(mode), int(time.time())).pack()


async def write_file(connect: Connect, content: bytes, mode: int | None, warn: Warn) -> None:
    pieces = (content[at : at + tree.PIECE_LIMIT] for at in range(0, len(content), tree.PIECE_LIMIT))
    await _send(connect, chain([file_header(mode)], tree.pack_pieces(pieces, lambda _: None)), warn)


async def read_file(connection: Connection, remote: str, warn: Warn) -> AsyncIterator[bytes]:
    """Check that a download is a file, and return an iterator over its content."""
    unpacker = Unpacker((output := ToolOutput(connection)).read)
    if (await unpacker.top()).kind != Kind.FILE:
        raise TransferError(f"{remote} is a directory")

    async def pieces() -> AsyncIterator[bytes]:
        while piece := await unpacker.piece():
            yield piece
        await output.finish(warn)

    return pieces()


async def download(connect: Connect, remote: str, local: str, force: bool, count: Count, warn: Warn) -> Path:
    """Unpack under a hidden name, and move the result into place only when it is complete."""
    with _local_errors():
        target, is_contents = _target_of(remote, local)
        if not is_contents:
            _require_free(target, force)
        staged = (target if _is_directory(target) else target.parent) / f".emberbox-{secrets.token_hex(8)}"
        parent = os.open(staged.parent, os.O_RDONLY | os.O_DIRECTORY)
        try:
            async with await connect() as connection:
                output = ToolOutput(connection)
                unpacker = Unpacker(output.read, count)
                await unpacker.unpack(await unpacker.top(), parent, os.fsencode(staged.name))
                await output.finish(warn)
            for place in (target / each.name for each in staged.iterdir()) if is_contents else (target,):
                _require_free(place, force)
            _move(staged, target)
        finally:
            os.close(parent)
            _discard(staged)
    return target


async def _send(connect: Connect, parts: Iterator[bytes], warn: Warn) -> None:
    async with await connect() as connection:
        for part in parts:
            await connection.write(part)
            if connection.ended:
                break
        await connection.close_stdin()
        await ToolOutput(connection).finish(warn)


class ToolOutput:
    """Reads the guest's tools program, which prints data on stdout and errors on stderr."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._buffer = bytearray()
        self._stderr = b""

    async def read(self, length: int) -> bytes:
        while len(self._buffer) < length:
            if not await self._fill():
                raise self._failure()
        data = bytes(self._buffer[:length])
        del self._buffer[:length]
        return data

    async def field(self, limit: int) -> bytes | None:
        """Read up to the next NUL. Return None if the program has ended successfully."""
        while (end := self._buffer.find(0)) < 0:
            if len(self._buffer) > limit or not await self._fill():
                await self.finish()
                return None
        return (await self.read(end + 1))[:-1]

    async def finish(self, warn: Warn = lambda _: None) -> None:
        """Wait for the exit, and raise if the program failed or printed more than was read."""
        while not self._buffer and await self._fill():
            pass
        if self._buffer or not self._connection.ended or self._connection.ended.exit_code:
            raise self._failure()
        for line in self._stderr.decode(errors="replace").splitlines():
            warn(printable(line))

    async def _fill(self) -> bool:
        if not (output := await self._connection.read()):
            return False
        if output.stream is Stream.STDOUT:
            self._buffer += output.data
        else:
            self._stderr = (self._stderr + output.data)[-_STDERR_LIMIT:]
        return True

    def _failure(self) -> TransferError:
        lines = self._stderr.decode(errors="replace").splitlines()
        cause, ended = printable(lines[-1]) if lines else "the transfer broke off", self._connection.ended
        return TransferError(f"in the sandbox, {cause}", ended.exit_code if ended else None)


def _target_of(remote: str, local: str) -> tuple[Path, bool]:
    """Return where `cp -r` would put it, and whether only a directory's contents go there.

    The name comes from the user's arguments, and never from the guest."""
    name = posixpath.basename(remote.rstrip("/"))
    if not Path(local).is_dir() and not local.endswith(os.sep):
        return Path(local).absolute(), False
    if name in ("", ".", ".."):
        return Path(local).resolve(), Path(local).is_dir()
    return Path(local, name).absolute(), False


def _require_free(target: Path, force: bool) -> None:
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise TransferError(f"{printable(str(target))} is a special file, which a download would replace")
    if not force and os.path.lexists(target):
        raise TransferError(f"{printable(str(target))} exists: give another name, or force it")


def _is_directory(path: Path) -> bool:
    return not path.is_symlink() and path.is_dir()


def _move(source: Path, target: Path) -> None:
    """Merge directories and replace anything else, without following a symlink."""
    if not _is_directory(source):
        if _is_directory(target):
            raise TransferError(f"{printable(str(target))} is a directory, and a file would take its place")
        source.replace(target)
        return
    mode = stat.S_IMODE(source.stat().st_mode)
    # Only a writable directory can be emptied, or moved to another parent.
    source.chmod(mode | stat.S_IRWXU)
    if _is_directory(target):
        for child in list(source.iterdir()):
            _move(child, target / child.name)
    else:
        target.unlink(missing_ok=True)
        source.rename(target)
        target.chmod(mode)


def _discard(staged: Path) -> None:
    if not _is_directory(staged):
        with suppress(OSError):
            staged.unlink()
        return
    unopened = [staged]
    while unopened:
        with suppress(OSError):
            (directory := unopened.pop()).chmod(stat.S_IRWXU)
            unopened += filter(_is_directory, directory.iterdir())
    shutil.rmtree(staged, ignore_errors=True)


@contextmanager
def _local_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        has_path = isinstance(error.filename, str | bytes | Path)
        prefix = f"{printable(os.fsdecode(error.filename))}: " if has_path else ""
        raise TransferError(f"{prefix}{error.strerror}") from error

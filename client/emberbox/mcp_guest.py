"""The MCP tools that act inside a sandbox: commands, files and ports."""

import asyncio
import codecs
import logging
import re
import stat
from contextlib import suppress
from typing import Annotated

from mcp.types import ImageContent, TextContent
from pydantic import BaseModel, Field

from emberbox.config import Config
from emberbox.errors import EmberboxError, TransferError
from emberbox.process import AsyncProcess
from emberbox.resources import deadlines
from emberbox.resources.client import ResourceClient
from emberbox.sandbox import AsyncSandbox
from emberbox.streams import transfer
from emberbox_api.ingress import TOKEN_HEADER
from emberbox_api.streams import Stream, Subresource, Verb

log = logging.getLogger(__name__)

SHOWN_LIMIT = 32 << 10
_PLOT_LIMIT, _PLOT_BYTES = 4, 2 << 20
_EDIT_LIMIT, _ENTRY_LIMIT = 8 << 20, 500
_ENTRY_FIELDS = 8
"""As `put_record` in the guest's tools prints them."""

_MORE = (
    "\n[The file goes on: call read_file with offset={}. Writing back only this part would lose the rest.]"
)
_ENDS_IN_MORE = re.compile(re.escape(_MORE).replace(r"\{\}", r"\d+") + r"\s*\Z")
_NOT_TEXT = "\n[Bytes that are not UTF-8 are shown as \ufffd. Writing this back would change them.]"

Name = Annotated[str, Field(description="The sandbox's name.")]
_Id = Annotated[str, Field(description="As start_command has returned it.")]


class CommandResult(BaseModel):
    exit_code: int
    stdout: str
    stderr: str
    timed_out: bool


class CommandOutput(BaseModel):
    exit_code: Annotated[int | None, Field(description="Null while it runs.")]
    output: str


class PortUrl(BaseModel):
    url: str
    headers: Annotated[dict[str, str], Field(description="Send these with each request. They are secret.")]


class _HeadAndTail:
    """Keeps the beginning and the end of an output of any length."""

    def __init__(self) -> None:
        self._kept = bytearray()
        self._left_out = 0

    def add(self, data: bytes) -> None:
        self._kept += data
        excess = max(len(self._kept) - SHOWN_LIMIT, 0)
        del self._kept[SHOWN_LIMIT // 2 : SHOWN_LIMIT // 2 + excess]
        self._left_out += excess

    def __str__(self) -> str:
        notice = b"\n[%d bytes are left out here]\n" % self._left_out if self._left_out else b""
        half = SHOWN_LIMIT // 2
        return (self._kept[:half] + notice + self._kept[half:]).decode(errors="replace")


class GuestTools:
    """Each public method is a tool, and its docstring is what the model reads."""

    def __init__(self, config: Config) -> None:
        self._config = config

    async def run_command(
        self,
        sandbox: Name,
        command: str,
        cwd: str | None = None,
        timeout: Annotated[float, Field(gt=0, le=3600, description="Seconds until it is killed.")] = 60,
    ) -> CommandResult:
        """Run a command with `sh -c`, which keeps the sandbox awake. Long output is cut in the middle."""
        outputs = {Stream.STDOUT: _HeadAndTail(), Stream.STDERR: _HeadAndTail()}
        async with (
            deadlines.keep_awake(await ResourceClient.connect(self._config), sandbox, log.warning),
            await self._sandbox(sandbox).exec(command, cwd=cwd, timeout=timeout) as process,
        ):
            async for stream, data in process:
                outputs[stream].add(data)
            result = await process.wait()
        stdout, stderr = map(str, outputs.values())
        return CommandResult(
            exit_code=result.exit_code, stdout=stdout, stderr=stderr, timed_out=result.timed_out
        )

    async def start_command(self, sandbox: Name, command: str, cwd: str | None = None) -> str:
        """Start a server or another long command in the background, with `sh -c`. Return its id."""
        return (await self._sandbox(sandbox).spawn(command, cwd=cwd)).id

    async def read_command(
        self,
        sandbox: Name,
        id: _Id,
        wait: Annotated[float, Field(ge=1, le=600, description="Seconds to wait for its end.")] = 2,
    ) -> CommandOutput:
        """Read a background command's recent output. Once its end has been read, it is forgotten."""
        shown, exit_code = _HeadAndTail(), None
        async with self._sandbox(sandbox).process(id) as process:
            # Attach first, so that the wait is all for the command.
            await process.is_connected()
            with suppress(TimeoutError):
                async with asyncio.timeout(wait):
                    async for _, data in process:
                        shown.add(data)
                    exit_code = (await process.wait()).exit_code
        return CommandOutput(exit_code=exit_code, output=str(shown))

    async def stop_command(self, sandbox: Name, id: _Id) -> str:
        """Kill a background command, and all that it has started."""
        await self._sandbox(sandbox).process(id).kill()
        return "Killed."

    async def run_code(
        self,
        sandbox: Name,
        code: str,
        timeout: Annotated[float, Field(gt=0, le=3600, description="Seconds until it is interrupted.")] = 60,
    ) -> list[TextContent | ImageContent]:
        """Run Python as a notebook's cell: variables stay, and plots come back. It needs ipykernel."""
        async with deadlines.keep_awake(await ResourceClient.connect(self._config), sandbox, log.warning):
            execution = await self._sandbox(sandbox).run_code(code, timeout=timeout)
        error, shown = execution.error, _HeadAndTail()
        texts = [execution.stdout, execution.stderr, *(each.text for each in execution.results)]
        texts += [error.traceback or f"{error.name}: {error.value}"] if error else []
        shown.add("\n".join(filter(None, texts)).encode(errors="replace"))
        plots = [
            each.formats["png"] for each in execution.results if each.png and len(each.png) <= _PLOT_BYTES
        ]
        images = [
            ImageContent(type="image", data=each, mime_type="image/png") for each in plots[:_PLOT_LIMIT]
        ]
        return [TextContent(type="text", text=str(shown)), *images]

    async def read_file(
        self,
        sandbox: Name,
        path: str,
        offset: Annotated[int, Field(ge=0, description="The byte to begin at.")] = 0,
    ) -> str:
        """Read a file as text, 32 KiB at a time. If there is more, the last line gives the next offset."""
        async with await self._sandbox(sandbox)._transfer("download", path, None)() as connection:
            pieces, content, size = await transfer.read_file(connection, path, log.warning), b"", 0
            while len(content) <= SHOWN_LIMIT and (piece := await anext(pieces, b"")):
                content += piece[max(offset - size, 0) :]
                size += len(piece)
        if offset > size:
            raise TransferError(f"{path} has only {size} bytes")
        return _page(content, offset)

    async def write_file(self, sandbox: Name, path: str, content: str) -> str:
        """Replace a text file's whole content, or make it and its directories. `~` is not expanded."""
        if _ENDS_IN_MORE.search(content):
            raise EmberboxError("This is only a part of a file. Read the rest, or call edit_file.")
        await self._sandbox(sandbox).write_file(path, data := content.encode(errors="replace"))
        return f"Wrote {len(data)} bytes."

    async def edit_file(
        self, sandbox: Name, path: str, old: Annotated[str, Field(min_length=1)], new: str
    ) -> str:
        """Replace a piece of text, which must be in the file exactly once. The rest stays byte for byte."""
        handle, piece = self._sandbox(sandbox), old.encode(errors="replace")
        content = await handle.read_file(path, limit=_EDIT_LIMIT)
        if (first := content.find(piece)) < 0:
            raise EmberboxError(f"{path} does not have that text. Read it again.")
        if first != content.rfind(piece):
            raise EmberboxError(f"{path} has that text more than once. Give more of what is around it.")
        await handle.write_file(path, content.replace(piece, new.encode(errors="replace")))
        return "Edited."

    async def list_files(self, sandbox: Name, path: str = ".") -> list[str]:
        """List a directory, up to 500 entries. Each has its mode, its size in bytes and its name."""
        listing = {"verb": Verb.DESCRIBE, "path": path, "depth": 1}
        connection = await self._sandbox(sandbox)._connect(Subresource.FILES, errand=listing, owned=True)
        async with AsyncProcess(connection.id, self._sandbox(sandbox)._connect, connection) as process:
            result = await process.wait()
        if result.exit_code:
            raise TransferError(result.stderr.strip()[:1000])
        try:
            entries = list(zip(*[iter(result.stdout.split("\0"))] * _ENTRY_FIELDS, strict=False))
            lines = [
                f"{stat.filemode(int(mode))} {int(size)} {name.rpartition('/')[2][:255]}"
                for name, mode, _, size, *_ in entries[:_ENTRY_LIMIT]
            ]
        except (ValueError, OverflowError) as error:
            raise TransferError("the sandbox sent a malformed listing") from error
        return lines + [f"[{len(entries) - len(lines)} more]"] * (len(entries) > len(lines))

    async def get_port_url(self, sandbox: Name, port: Annotated[int, Field(ge=1, le=65535)]) -> PortUrl:
        """Get the URL at which a server in the sandbox can be reached from outside."""
        admission = await self._sandbox(sandbox).admission()
        return PortUrl(
            url=admission.url(port), headers={} if admission.public else {TOKEN_HEADER: admission.token}
        )

    def _sandbox(self, name: str) -> AsyncSandbox:
        return AsyncSandbox(name, self._config)


def _page(content: bytes, offset: int) -> str:
    """Return the first page of `content`, which begins at `offset` in its file. No character is split."""
    has_more = len(content) > SHOWN_LIMIT
    text, length = codecs.utf_8_decode(content[:SHOWN_LIMIT], "replace", not has_more)
    is_exact = text.encode() == content[:length]
    return text + _NOT_TEXT * (not is_exact) + _MORE.format(offset + length) * has_more

"""One process in a guest. Its streams are addressed by offset, so any request about it can be sent twice."""

import logging
import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NoReturn

from emberbox_agent.guest import protocol, tools
from emberbox_agent.guest.channel import Channel, GuestError, RefusedError
from emberbox_agent.guest.program import Program, split_long_script
from emberbox_agent.guest.protocol import InitFeature, Op, SpawnFlag, StateFlag, Until
from emberbox_api.streams import OFFSET_LIMIT, TIMED_OUT, Ended, TerminalSize

log = logging.getLogger(__name__)

_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_SIGNALLED = 128
_PURPOSE_SHIFT = 56
_OWNED_MARK = b"\x01"
"""Begins the label of an owned process, so that a later agent can tell. No quoted command begins with it."""


class Purpose(IntEnum):
    """The top byte of a process id, so that access to one kind of stream never reaches another kind.

    Paused guests contain such ids, so the numbers cannot change."""

    EXEC = 1
    FILES = 2
    FORWARD = 3
    COMMAND = 4
    """The spec's command. Its number is its position among the commands of the sandbox and its ancestors."""
    AGENT = 5
    """A hook, a probe, or a template's setup step."""

    def id(self, number: int) -> int:
        return self << _PURPOSE_SHIFT | number

    def number_of(self, id: int) -> int | None:
        """Return the rest of the id, or None for a process with another purpose."""
        return id - self.id(0) if id >> _PURPOSE_SHIFT == self else None


@dataclass(frozen=True)
class Output:
    offsets: tuple[int, int]
    data: tuple[bytes, bytes]
    ended: Ended | None
    was_shut_down: bool
    """It ended after its guest had begun to shut down."""


@dataclass(frozen=True)
class ProcessEntry:
    """One entry of the init's process table."""

    id: int
    pid: int
    input_offset: int
    terminal: bool
    command: str
    owned: bool
    ended: Ended | None


class Process:
    def __init__(self, channel: Channel, id: int) -> None:
        self._channel = channel
        self.id = id

    async def start(self, program: Program, flags: SpawnFlag, owned: bool = False) -> None:
        """Start the program, unless this id is already in use. `owned` is only stored, for `list_all`."""
        argv = split_long_script(program.argv)
        if not (program.stdin or program.terminal or await self._channel.has(InitFeature.NULL_INPUT)):
            argv = await self._with_null_input(argv)
        account, size = program.account, program.terminal or TerminalSize(rows=0, columns=0)
        variables = {"PATH": _DEFAULT_PATH, "HOME": account.home}
        if program.terminal:
            variables["TERM"] = "xterm"
        variables.update(program.env)
        payload = protocol.SPAWN.pack(
            self.id,
            math.ceil((program.timeout_seconds or 0) * 1000),
            flags
            | SpawnFlag.STDIN * program.stdin
            | SpawnFlag.TERMINAL * bool(program.terminal)
            | SpawnFlag.MAKE_DIRECTORY * program.make_directory,
            *(account.uid, account.gid, size.rows, size.columns),
            *(len(account.groups), len(argv), len(variables)),
            _OWNED_MARK * owned + shlex.join(program.argv).encode(),
        )
        payload += b"".join(map(protocol.U32.pack, account.groups))
        payload += protocol.strings(program.directory, *argv, *map("=".join, variables.items()))
        if len(payload) > protocol.PAYLOAD_LIMIT:
            raise GuestError(f"the command and its environment exceed {protocol.PAYLOAD_LIMIT} bytes")
        await self._channel.call(Op.SPAWN, payload)

    async def _with_null_input(self, argv: Sequence[str]) -> Sequence[str]:
        try:
            return (await tools.program(self._channel, "exec", *argv)).argv
        except RefusedError as refusal:
            # A guest whose /run is full must still run commands, or nobody could free the space.
            log.warning("a command gets an empty pipe in place of /dev/null: %s", refusal)
            return argv

    async def fail_when_vm_ends(self) -> NoReturn:
        await self._channel.fail_when_closed()

    async def read(
        self, until: Until, offsets: Sequence[int] = (0, 0), acknowledged: Sequence[int] = (0, 0)
    ) -> Output:
        request = protocol.READ.pack(self.id, *offsets, *acknowledged, until)
        output = parse_output(await self._channel.call(Op.READ, request, may_wait=until is not Until.NOW))
        went_back = until is not Until.EXIT and any(map(int.__lt__, output.offsets, offsets))
        has_progress = output.ended or (any(output.data) and until is Until.OUTPUT_OR_END)
        if went_back or not (has_progress or until is Until.NOW):
            raise GuestError("the guest sent malformed output")
        return output

    async def write(self, offset: int, data: bytes, then_close: bool = False) -> None:
        request = protocol.WRITE.pack(self.id, offset, then_close) + data
        await self._channel.call(Op.WRITE, request, may_wait=True)

    async def set_backpressure(self, held: bool) -> None:
        """A held process blocks until its output is read. Otherwise its oldest output is overwritten."""
        await self._channel.call(Op.HOLD, protocol.HOLD.pack(self.id, held))

    async def resize(self, size: TerminalSize) -> None:
        await self._channel.call(Op.RESIZE, protocol.RESIZE.pack(self.id, size.rows, size.columns))

    async def signal(self, number: int) -> None:
        await self._channel.call(Op.SIGNAL, protocol.SIGNAL.pack(self.id, number))

    async def release(self) -> None:
        await self._channel.call(Op.RELEASE, protocol.U64.pack(self.id))


async def list_all(channel: Channel) -> list[ProcessEntry]:
    return parse_list(await channel.call(Op.LIST))


def parse_output(reply: bytes) -> Output:
    head, data = reply[: protocol.READ_REPLY.size], reply[protocol.READ_REPLY.size :]
    if len(head) == protocol.READ_REPLY.size:
        flags, wait_status, out_at, err_at, out, err = protocol.READ_REPLY.unpack(head)
        is_bounded = max(out, err) <= protocol.CHUNK_LIMIT and max(out_at + out, err_at + err) <= OFFSET_LIMIT
        if out + err == len(data) and is_bounded:
            ended, was_shut_down = _exit_status(flags, wait_status), bool(flags & StateFlag.SHUT_DOWN)
            return Output((out_at, err_at), (data[:out], data[out:]), ended, was_shut_down)
    raise GuestError("the guest sent malformed output")


def parse_list(reply: bytes) -> list[ProcessEntry]:
    count, rest = divmod(len(reply), protocol.LIST_ENTRY.size)
    if rest or count > protocol.PROCESS_LIMIT:
        raise GuestError("the guest sent a malformed list of processes")
    return [
        ProcessEntry(
            id=id,
            pid=pid,
            input_offset=min(input_offset, OFFSET_LIMIT),
            terminal=bool(flags & StateFlag.TERMINAL),
            command=label.removeprefix(_OWNED_MARK).rstrip(b"\0").decode(errors="replace"),
            owned=label.startswith(_OWNED_MARK),
            ended=_exit_status(flags, wait_status),
        )
        for id, input_offset, pid, flags, wait_status, label in protocol.LIST_ENTRY.iter_unpack(reply)
    ]


def _exit_status(flags: int, wait_status: int) -> Ended | None:
    if not flags & StateFlag.ENDED:
        return None
    if flags & StateFlag.TIMED_OUT:
        return Ended(exit_code=TIMED_OUT, timed_out=True)
    signal = wait_status & 0x7F
    return Ended(exit_code=_SIGNALLED + signal if signal else wait_status >> 8 & 0xFF)

"""What a build says: in its log, and in its status when a script fails."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress

from emberbox_agent.errors import StalledError
from emberbox_agent.guest.channel import GuestTimeoutError
from emberbox_agent.guest.process import Process
from emberbox_agent.guest.protocol import Until
from emberbox_agent.lifecycle.sandbox.worker import SandboxWorker
from emberbox_agent.workload.redact import Redactor
from emberbox_api.status import Reason

_REST_SECONDS = 0.1


async def say(sandbox: SandboxWorker, *lines: str, is_output: bool = False) -> None:
    """A step begins again at each change of the spec, so what was said last is not repeated."""
    if (build := sandbox.desired.build) and (is_output or lines != sandbox.last_said):
        sandbox.last_said = sandbox.last_said if is_output else lines
        await sandbox.deps.build_logs.add(sandbox.namespace, build.log, lines, is_output)


async def require_success(
    sandbox: SandboxWorker, title: str, process: Process, secrets: Iterable[bytes]
) -> None:
    """Log a process's output until it ends. Only here does a guest's output reach a status."""
    redactor, ended = sandbox.redactors.setdefault(process.id, Redactor(secrets)), None
    while not ended:
        with suppress(GuestTimeoutError):
            offsets = (redactor.offset, 0)
            output = await sandbox.unless_woken(process.read(Until.OUTPUT_OR_END, offsets, offsets))
            ended = output.ended
            lines = await asyncio.to_thread(redactor.lines, output.offsets[0], output.data[0], bool(ended))
            await say(sandbox, *lines, is_output=True)
            await asyncio.sleep(0 if ended else _REST_SECONDS)
    if ended.exit_code:
        ending = f"Its last lines:\n{last}" if (last := redactor.last_lines) else "It printed nothing."
        raise StalledError(Reason.SETUP_FAILED, f"{title} exited with {ended.exit_code}. {ending}")

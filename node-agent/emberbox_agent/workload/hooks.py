"""Running `beforeCapture` and `afterRestore`."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from emberbox_agent.errors import AgentError
from emberbox_agent.guest import files
from emberbox_agent.guest.channel import GuestError, RefusedError
from emberbox_agent.guest.protocol import Until
from emberbox_agent.workload.runner import Runner, why_failed
from emberbox_api.status import Reason

_LOG = "/run/emberbox/hook.log"


async def run(runner: Runner, name: str, argv: Sequence[str], timeout: int) -> None:
    try:
        async with runner.running(await runner.program(argv), timeout) as hook:
            if why := await why_failed(hook, timeout):
                with suppress(RefusedError):
                    await files.write(runner.channel, _LOG, (await hook.read(Until.NOW)).data[0], 0o600)
                why += f". Its output is in {_LOG}, which can be read while the sandbox is Running"
    except GuestError as error:
        why = str(error)
    if why:
        raise AgentError(Reason.HOOK_FAILED, f"hooks.{name} failed: {why}. Fix it, or change spec.hooks.")


class AfterRestore:
    """One VM's run of `afterRestore`. It outlasts its step, which begins again at each change of the spec."""

    def __init__(self) -> None:
        self._task: asyncio.Task[None] | None = None
        self._argv: Sequence[str] = ()

    def start(self, runner: Runner, argv: Sequence[str], timeout: int) -> asyncio.Task[None]:
        """Run it again only if it has failed, or if it is still running and its command has changed."""
        task = self._task
        if not task or (task.exception() if task.done() else argv != self._argv):
            self.cancel()
            task = self._task = asyncio.create_task(run(runner, "afterRestore", argv, timeout))
            self._argv = argv
        return task

    def cancel(self) -> None:
        if self._task and self._task.cancel():
            self._task = None

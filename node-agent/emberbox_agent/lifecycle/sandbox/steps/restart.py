"""Restart: start the command again, as `restartPolicy` asks."""

from emberbox_agent.errors import AgentError
from emberbox_agent.lifecycle.sandbox.observe import restarting
from emberbox_agent.lifecycle.sandbox.worker import SandboxWorker
from emberbox_agent.workload import provision
from emberbox_api.status import Reason


async def restart(sandbox: SandboxWorker) -> None:
    # It waits between steps, so that the sandbox can be captured meanwhile.
    if seconds := sandbox.backoff.seconds_left():
        waiting = AgentError(Reason.RESTARTING, restarting(sandbox.record).message)
        waiting.retry_after = seconds
        raise waiting
    if command := sandbox.runner.last_command:
        await sandbox.last_words.catch_up(command)
    await provision.restart_last_command(sandbox.runner)
    sandbox.command_restarted()
    await sandbox.commit(sandbox.record.with_command_restarted())

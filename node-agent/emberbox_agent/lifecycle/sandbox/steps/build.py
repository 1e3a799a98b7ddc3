"""Build: set up a sandbox that exists only to be captured as a template, and run its setup scripts."""

import asyncio

from emberbox_agent.errors import StalledError
from emberbox_agent.guest.process import Process
from emberbox_agent.guest.protocol import Until
from emberbox_agent.lifecycle.sandbox import plan
from emberbox_agent.lifecycle.sandbox.build_output import require_success, say
from emberbox_agent.lifecycle.sandbox.plan import Step
from emberbox_agent.lifecycle.sandbox.record import Stage
from emberbox_agent.lifecycle.sandbox.steps import setup
from emberbox_agent.lifecycle.sandbox.worker import SandboxWorker
from emberbox_agent.workload import provision, spec
from emberbox_agent.workload.runner import exit_code_of
from emberbox_api.status import Reason

_ATTEMPT_SECONDS = 3600


async def build(sandbox: SandboxWorker) -> None:
    scripts, template = sandbox.desired.setup or [], sandbox.desired.build
    with setup.stalling_on_failure():
        await setup.write_files(sandbox)
        for number in range(sandbox.record.scripts_done, len(scripts)):
            if plan.lacks_trust(sandbox.desired, sandbox.record):
                await setup.trust_broker(sandbox)
            await _run_script(sandbox, number, scripts)
        # A script may have replaced the bundle.
        await setup.trust_broker(sandbox)
        if sandbox.workload.commands:
            await say(sandbox, "Starting the command")
        if template and template.wait_for:
            await _wait_for(sandbox, template.wait_for)
        await setup.start_workload(sandbox)


async def require_viable(sandbox: SandboxWorker, step: Step) -> None:
    """Fail a build that can no longer succeed, where an ordinary sandbox would take this step."""
    if step is Step.BOOT and sandbox.record.stage is not Stage.PREPARED:
        raise StalledError(Reason.VM_LOST, "The build was stopped, and what it had set up in memory is gone.")
    if step is Step.PROBE and sandbox.record.exit_code and (command := sandbox.runner.last_command):
        await _require_success(sandbox, "The command", command)


async def _run_script(sandbox: SandboxWorker, number: int, scripts: list[str]) -> None:
    name = f"Setup step {number + 1} of {len(scripts)}"
    await say(sandbox, name)
    with sandbox.progress.showing(f"{name} is running."):
        script = await provision.start_script(sandbox.runner, number, scripts[number])
        await _require_success(sandbox, name, script)
    await sandbox.commit(sandbox.record.with_script_done())
    await script.release()


async def _wait_for(sandbox: SandboxWorker, script: str) -> None:
    runner = sandbox.runner

    async def succeeds() -> bool:
        async with runner.running(await runner.program(["sh", "-c", script]), _ATTEMPT_SECONDS) as attempt:
            return not await exit_code_of(attempt)

    await sandbox.running_vm.apply_limits(sandbox.limits)
    await provision.start_commands(runner)
    await say(sandbox, "Waiting until it is ready")
    with sandbox.progress.showing("waitFor has not succeeded yet."):
        while not await sandbox.unless_woken(succeeds()):
            command = runner.last_command
            if command and (await command.read(Until.NOW)).ended and await exit_code_of(command):
                await _require_success(sandbox, "The command", command)
            await asyncio.sleep(1)


async def _require_success(sandbox: SandboxWorker, name: str, process: Process) -> None:
    guest, env = sandbox.desired.guest, sandbox.workload.env
    files = (await sandbox.secrets.ask(spec.needs(guest, with_env=False, with_files=True))).files
    values = [env.get(each.name, "").encode() for each in guest.env or () if each.value_from]
    await require_success(sandbox, name, process, [*values, *files.values()])

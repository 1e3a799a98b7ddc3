"""Build: set up a sandbox that exists only to be captured as a template, and run its setup scripts."""

from emberbox_agent.errors import StalledError
from emberbox_agent.guest.process import Process
from emberbox_agent.lifecycle.sandbox import plan
from emberbox_agent.lifecycle.sandbox.plan import Step
from emberbox_agent.lifecycle.sandbox.record import Stage
from emberbox_agent.lifecycle.sandbox.steps import setup
from emberbox_agent.lifecycle.sandbox.worker import SandboxWorker
from emberbox_agent.workload import provision, redact, spec
from emberbox_agent.workload.runner import exit_code_of, kept_output
from emberbox_api.status import Reason


async def build(sandbox: SandboxWorker) -> None:
    scripts = sandbox.desired.setup or []
    with setup.stalling_on_failure():
        await setup.write_files(sandbox)
        for number in range(sandbox.record.scripts_done, len(scripts)):
            if plan.lacks_trust(sandbox.desired, sandbox.record):
                await setup.trust_broker(sandbox)
            await _run_script(sandbox, number, scripts)
        # A script may have replaced the bundle.
        await setup.trust_broker(sandbox)
        await setup.start_workload(sandbox)


async def require_viable(sandbox: SandboxWorker, step: Step) -> None:
    """Fail a build that can no longer succeed, where an ordinary sandbox would take this step."""
    if step is Step.BOOT and sandbox.record.stage is not Stage.PREPARED:
        raise StalledError(Reason.VM_LOST, "The build was stopped, and what it had set up in memory is gone.")
    exit_code = sandbox.record.exit_code
    if step is Step.PROBE and exit_code and (command := sandbox.runner.last_command):
        raise await _failure(sandbox, "The command", command, exit_code)


async def _run_script(sandbox: SandboxWorker, number: int, scripts: list[str]) -> None:
    name = f"Setup step {number + 1} of {len(scripts)}"
    sandbox.progress.show(f"{name} is running.")
    try:
        script = await provision.start_script(sandbox.runner, number, scripts[number])
        if exit_code := await sandbox.unless_woken(exit_code_of(script)):
            raise await _failure(sandbox, name, script, exit_code)
    finally:
        sandbox.progress.show("")
    await sandbox.commit(sandbox.record.with_script_done())
    await script.release()


async def _failure(sandbox: SandboxWorker, name: str, process: Process, exit_code: int) -> StalledError:
    """This is the one place where a guest's output goes into a status."""
    guest, env = sandbox.desired.guest, sandbox.workload.env
    files = (await sandbox.secrets.ask(spec.needs(guest, with_env=False, with_files=True))).files
    values = [env.get(each.name, "").encode() for each in guest.env or () if each.value_from]
    lines = redact.last_lines(await kept_output(process), [*values, *files.values()])
    ending = f"Its last lines:\n{lines}" if lines else "It printed nothing."
    return StalledError(Reason.SETUP_FAILED, f"{name} exited with {exit_code}. {ending}")

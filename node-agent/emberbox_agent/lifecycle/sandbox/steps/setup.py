"""Set up and probe: write a new guest's files, run its hook, start its command, and see it become ready."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from emberbox_agent.errors import StalledError
from emberbox_agent.guest.channel import GuestError, GuestTimeoutError
from emberbox_agent.lifecycle.sandbox import plan
from emberbox_agent.lifecycle.sandbox.record import Start
from emberbox_agent.lifecycle.sandbox.worker import SandboxWorker
from emberbox_agent.workload import drives, probes, provision, spec, trust
from emberbox_api.status import Reason


async def set_up(sandbox: SandboxWorker) -> None:
    """After a crash the hook may run twice. No command does, and no file is written after one has started."""
    with stalling_on_failure(advice="Fix the spec, and set spec.state to Stopped and then Running."):
        for volume in sandbox.record.volumes:
            if not volume.is_mounted:
                await drives.mount(sandbox.running_vm, sandbox.runner, volume)
                await sandbox.commit(sandbox.record.with_volume(volume.file, is_mounted=True))
        await write_files(sandbox)
        if plan.needs_trust_at(sandbox.record.pending_setup, sandbox.desired, sandbox.record):
            await trust_broker(sandbox)
        await start_workload(sandbox)


async def trust_broker(sandbox: SandboxWorker) -> None:
    if not (authority := sandbox.desired.authority):
        return
    try:
        with stalling_on_failure(advice="It needs the broker's certificate to use its credentials."):
            roots = await asyncio.to_thread(sandbox.deps.settings.broker.trusted)
            installed = await trust.install(sandbox.runner, authority, roots)
    except StalledError:
        # A template has it only for its copies' sake. One that gets a credential tries again.
        if sandbox.desired.guest.credentials:
            raise
    else:
        await sandbox.commit(sandbox.record.with_trust(installed))


async def probe(sandbox: SandboxWorker) -> None:
    wanted = sandbox.workload.readiness_probe
    assert wanted
    await sandbox.unless_woken(probes.require_ready(sandbox.runner, wanted))
    await sandbox.commit(sandbox.record.with_probe_passed(wanted))


async def write_files(sandbox: SandboxWorker) -> None:
    if sandbox.record.pending_setup is Start.RESUME:
        return
    guest = sandbox.desired.guest
    unwritten = [] if sandbox.record.files_written else guest.files or []
    secrets = await sandbox.secrets.ask(spec.needs(guest, with_env=False, with_files=bool(unwritten)))
    await provision.write_files(sandbox.runner, unwritten, secrets.files)
    if unwritten:
        await sandbox.commit(sandbox.record.with_files_written())


async def start_workload(sandbox: SandboxWorker) -> None:
    # The rules may have changed since the step began, as they do when a template's last script ends.
    await sandbox.running_vm.apply_limits(sandbox.limits)
    start, hooks = sandbox.record.pending_setup, sandbox.workload.hooks
    if hooks and hooks.after_restore and start in (Start.COPY, Start.RESUME):
        hook = sandbox.after_restore.start(sandbox.runner, hooks.after_restore, hooks.timeout_seconds)
        with sandbox.progress.waiting_for("hooks.afterRestore"):
            await sandbox.unless_woken(asyncio.wait([hook]))
        hook.result()
    else:
        sandbox.after_restore.cancel()
    if start is not Start.RESUME:
        await provision.start_commands(sandbox.runner)
    await sandbox.commit(sandbox.record.with_setup_finished())


@contextmanager
def stalling_on_failure(advice: str = "") -> Iterator[None]:
    """A guest that is only silent is tried again. One that refuses needs a person."""
    try:
        yield
    except GuestTimeoutError:
        raise
    except GuestError as error:
        raise StalledError(
            Reason.SETUP_FAILED, f"Cannot set the guest up: {error}. {advice}".strip()
        ) from error

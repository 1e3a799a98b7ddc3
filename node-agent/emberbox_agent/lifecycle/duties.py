"""When a sandbox's chores are done, and what its record keeps of them. All run under the sandbox's lock."""

import asyncio
from typing import Any, NamedTuple

from emberbox_agent.errors import AgentError, StalledError
from emberbox_agent.guest.channel import GuestError, SilenceError
from emberbox_agent.guest.process import Process
from emberbox_agent.lifecycle import excerpts, workload
from emberbox_agent.lifecycle.chores import Chores, exit_code_of, kept_output
from emberbox_agent.lifecycle.plan import SandboxRecord, Start
from emberbox_agent.lifecycle.resident import Resident
from emberbox_agent.lifecycle.secrets import Mailbox
from emberbox_agent.lifecycle.workload import Rules
from emberbox_agent.store.manifest import Workload
from emberbox_agent.vmm.vm import Vm
from emberbox_api.network import Ingress, Network
from emberbox_api.sandbox import State
from emberbox_api.status import Reason
from emberbox_api.workload import Hooks
from emberbox_node.wire import DesiredSandbox

_MEND = "Mend the spec, and set spec.state to Stopped and then Running."


class _HookRun(NamedTuple):
    vm: Vm
    hooks: Hooks
    task: asyncio.Task[None]


class Duties:
    def __init__(self, sandbox: Resident[DesiredSandbox, SandboxRecord], mailbox: Mailbox) -> None:
        self._sandbox = sandbox
        self._mailbox = mailbox
        self._after_restore: _HookRun | None = None
        self._followed: tuple[Vm, asyncio.Task[int | None]] | None = None

    @property
    def workload(self) -> Workload:
        record = self._sandbox.record
        started = record.machine.workload if record.machine else Workload()
        return workload.at_present(started, record.inherited, self._sandbox.desired.guest)

    @property
    def rules(self) -> Rules:
        return workload.rules(self.workload, self._sandbox.desired, self._sandbox.record.setup_done)

    @property
    def network(self) -> Network:
        """As its owner is told of it."""
        ingress = (self.workload.network or Network()).ingress
        is_unclear = workload.unknown_network_fields(self.workload, self._sandbox.desired)
        return Network(egress=self.rules.egress, ingress=Ingress() if is_unclear else ingress)

    def require_clear_rules(self) -> None:
        """The admission policy refuses these, if it is installed."""
        if unknown := workload.unknown_network_fields(self.workload, self._sandbox.desired):
            message = f"Its network is closed, since this node knows no field {unknown[0]}. Mend the spec."
            raise StalledError(Reason.NETWORK_INVALID, message)

    def chores(self, vm: Vm) -> Chores:
        return Chores(vm, self.workload, self._sandbox.services.settings.timeouts.guest)

    async def plan_start(self, start: Start) -> dict[str, Any]:
        """What the record must say once the VM is up."""
        desired, record = self._sandbox.desired, self._sandbox.record
        has_hook = start in (Start.COPY, Start.RESUME) and self._hooks.after_restore
        if start is Start.RESUME:
            return {"due": record.due or (start if has_hook else None)}
        assert record.machine
        spec = desired.guest
        # Files are asked for too, so that no VM is started only to wait for one.
        secrets = await self._mailbox.ask(
            workload.needs(spec, with_env=True, with_files=not record.files_written)
        )
        started = workload.at_start(record.inherited, spec, record.machine.image, secrets.env)
        return {
            "machine": record.machine.model_copy(update={"workload": started}),
            "applied": workload.fixed_part(spec),
            "due": start
            if has_hook or started.commands or spec.files or spec.user or desired.setup
            else None,
            "passed_probe": None,
            "pause_when_ready": desired.state is State.PAUSED,
            "exit_code": None,
        }

    async def set_up(self, vm: Vm) -> None:
        """After a crash the hook may run twice. No command does, nor is a file written after one."""
        due, hooks, chores = self._sandbox.record.due, self._hooks, self.chores(vm)
        try:
            if due is not Start.RESUME:
                await self._write_files(chores)
                await self._run_setup(chores)
                await vm.apply_limits(*self.rules)
            if hooks.after_restore and due in (Start.COPY, Start.RESUME):
                await self._run_after_restore(vm, hooks)
            else:
                self.abandon_hook()
            if due is not Start.RESUME:
                await chores.start_commands()
        except SilenceError:
            raise
        except GuestError as error:
            advice = _MEND if self._sandbox.desired.setup is None else ""
            message = f"Cannot set the guest up: {error}. {advice}".strip()
            raise StalledError(Reason.SETUP_FAILED, message) from error
        await self._sandbox.save(due=None)

    async def probe(self, vm: Vm) -> None:
        probe = self.workload.readiness_probe
        assert probe
        command, exit_code = self.chores(vm).last_command, self._sandbox.record.exit_code
        if self._sandbox.desired.setup is not None and command and exit_code:
            raise await self._failure("The command", command, exit_code)
        await self._sandbox.unless_woken(self.chores(vm).probe(probe))
        await self._sandbox.save(passed_probe=probe)

    async def prepare_capture(self, vm: Vm) -> None:
        hooks = self._hooks
        if hooks.before_capture and not self._sandbox.record.due:
            if vm.frozen_for_space:
                raise AgentError(Reason.STORE_FULL, "Its hook cannot run while its node's store is full.")
            hook = self.chores(vm).run_hook("beforeCapture", hooks.before_capture, hooks.timeout_seconds)
            with self._sandbox.waiting_for("hooks.beforeCapture"):
                await self._sandbox.unless_deleted(hook)

    def abandon_hook(self) -> None:
        """End an afterRestore that is still going, when it is no longer wanted."""
        if self._after_restore and self._after_restore.task.cancel():
            self._after_restore = None

    async def follow_command(self, vm: Vm) -> None:
        if self._sandbox.record.exit_code is not None or not self.workload.commands:
            return
        if not self._followed or self._followed[0] is not vm:
            self._followed = vm, asyncio.create_task(self.chores(vm).exit_code())
            self._followed[1].add_done_callback(lambda _: self._sandbox.wake())
        if (ending := self._followed[1]).done() and ending.result() is not None:
            await self._sandbox.save(exit_code=ending.result())

    @property
    def _hooks(self) -> Hooks:
        return self.workload.hooks or Hooks()

    async def _run_after_restore(self, vm: Vm, hooks: Hooks) -> None:
        """The run outlasts the step, which begins again at each change. It is repeated only if it failed."""
        assert hooks.after_restore
        run = self._after_restore
        if not run or run.vm is not vm or _must_repeat(run, hooks):
            if run:
                run.task.cancel()
            hook = self.chores(vm).run_hook("afterRestore", hooks.after_restore, hooks.timeout_seconds)
            run = self._after_restore = _HookRun(vm, hooks, asyncio.create_task(hook))
        with self._sandbox.waiting_for("hooks.afterRestore"):
            await self._sandbox.unless_woken(asyncio.wait([run.task]))
        run.task.result()

    async def _write_files(self, chores: Chores) -> None:
        spec = self._sandbox.desired.guest
        unwritten = [] if self._sandbox.record.files_written else spec.files or []
        secrets = await self._mailbox.ask(workload.needs(spec, with_env=False, with_files=bool(unwritten)))
        await chores.write_files(unwritten, secrets.files)
        if unwritten:
            await self._sandbox.save(files_written=True)

    async def _run_setup(self, chores: Chores) -> None:
        scripts = self._sandbox.desired.setup or []
        for number in range(self._sandbox.record.setup_done, len(scripts)):
            which = f"Setup step {number + 1} of {len(scripts)}"
            self._sandbox.show(f"{which} is running.")
            try:
                step = await chores.start_setup_step(number, scripts[number])
                if exit_code := await self._sandbox.unless_woken(exit_code_of(step)):
                    raise await self._failure(which, step, exit_code)
            finally:
                self._sandbox.show("")
            await self._sandbox.save(setup_done=number + 1)
            await step.release()

    async def _failure(self, what: str, process: Process, exit_code: int) -> StalledError:
        """The one place where what a guest printed goes into a status."""
        spec, env = self._sandbox.desired.guest, self.workload.env
        files = (await self._mailbox.ask(workload.needs(spec, with_env=False, with_files=True))).files
        values = [env.get(each.name, "").encode() for each in spec.env or () if each.value_from]
        lines = excerpts.last_lines(await kept_output(process), [*values, *files.values()])
        ending = f"Its last lines:\n{lines}" if lines else "It printed nothing."
        return StalledError(Reason.SETUP_FAILED, f"{what} exited with {exit_code}. {ending}")


def _must_repeat(run: _HookRun, hooks: Hooks) -> bool:
    """If it has failed, or if it is still going and the spec now has another command."""
    return bool(run.task.exception()) if run.task.done() else run.hooks.after_restore != hooks.after_restore

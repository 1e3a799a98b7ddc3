"""Open a stage and run its steps: how a template's `stages` and `steps` become a builder's image and disk.

Each stage has a VM of its own, unless the cache has all of it. After the last one, the builder boots afresh.
"""

import asyncio
import secrets
from collections.abc import Mapping
from contextlib import suppress

from emberbox_agent.builds import plan as steps
from emberbox_agent.builds.plan import Planned
from emberbox_agent.errors import AgentError, NoRoomError
from emberbox_agent.lifecycle.sandbox import actions, plan
from emberbox_agent.lifecycle.sandbox.build_output import say
from emberbox_agent.lifecycle.sandbox.steps import fetch, setup
from emberbox_agent.lifecycle.sandbox.worker import SandboxWorker
from emberbox_agent.store import disks
from emberbox_agent.store.manifest import Machine
from emberbox_agent.workload import spec
from emberbox_api.status import Reason
from emberbox_node.wire import Build, Need


async def open_stage(sandbox: SandboxWorker) -> None:
    """Pull the stage's image, and take as many of its steps from the cache as are there."""
    build, cache, namespace = _build_of(sandbox), sandbox.deps.builds, sandbox.namespace
    stage = build.stages[sandbox.record.position.stage]
    machine, values = await fetch.pull(sandbox, stage.image), await _secrets(sandbox)
    said = [f"From {stage.image} ({machine.image.digest})"]
    changes = {"is_open": True, "layer": _first_layer(sandbox, build, machine)}
    image, position, disk = machine.image, sandbox.record.position.model_copy(update=changes), None
    while planned := steps.next_step(build, position, image, values):
        layer: str | None = position.layer
        if planned.key:
            if planned.position.skips_cache or not (layer := cache.layer_id(namespace, planned.key)):
                break
            disk = cache.use(namespace, planned.key)
        said.append(planned.title + ": cached" * bool(planned.key))
        image, position = planned.image, planned.position.model_copy(update={"layer": layer})
    await fetch.allow_disk(sandbox)
    # Crash: the record has yet to say that the stage is open, so the disk is replaced again.
    await asyncio.to_thread(sandbox.disk.unlink, missing_ok=True)
    if disk:
        await asyncio.to_thread(disks.replace_with_clone, sandbox.disk, disk)
    await sandbox.commit(sandbox.record.stage_opened(machine.model_copy(update={"image": image}), position))
    await say(sandbox, *said)
    if not planned and not _missing_exports(sandbox, build):
        await _close(sandbox, build)


async def run_steps(sandbox: SandboxWorker) -> None:
    """After a crash, a step that was under way goes on in the guest, and its output is logged again."""
    build, values = _build_of(sandbox), await _secrets(sandbox)
    with setup.stalling_on_failure():
        if sandbox.desired.guest.credentials and plan.lacks_trust(sandbox.desired, sandbox.record):
            await setup.trust_broker(sandbox)
        while planned := steps.next_step(build, sandbox.record.position, sandbox.machine.image, values):
            _require_context(sandbox, planned)
            await say(sandbox, planned.title)
            if planned.key:
                with sandbox.progress.showing(f"{planned.title} is running."):
                    await _make_layer(sandbox, planned, planned.key, values)
            else:
                await sandbox.commit(sandbox.record.with_step_done(planned.image, planned.position))
        for path, key in _missing_exports(sandbox, build).items():
            await actions.export(sandbox, path, key)
        await sandbox.unless_deleted(sandbox.runner.flush_disk())
    await _close(sandbox, build)


async def _make_layer(
    sandbox: SandboxWorker, planned: Planned, key: str, values: Mapping[str, bytes]
) -> None:
    vm, layer = sandbox.running_vm, secrets.token_hex(16)
    process = await actions.perform(sandbox, planned, values)
    await sandbox.unless_deleted(sandbox.runner.flush_disk())
    vm.look_for_disk_errors()
    if sandbox.has_disk_errors:
        raise actions.failure(planned, "has met an error on its disk")
    # A step that cannot be cached only has to run again.
    with suppress(NoRoomError):
        await sandbox.node.make_room_for_build(sandbox.namespace, 0)
        await vm.freeze()
        await asyncio.to_thread(sandbox.deps.builds.add_layer, sandbox.namespace, key, layer, sandbox.disk)
        await vm.thaw()
    position = planned.position.model_copy(update={"layer": layer})
    await sandbox.commit(sandbox.record.with_step_done(planned.image, position))
    await process.release()


async def _close(sandbox: SandboxWorker, build: Build) -> None:
    position = sandbox.record.position.at_next_stage(build)
    await sandbox.commit(sandbox.record.stage_closed(position, spec.of_image(sandbox.machine.image)))
    if not steps.has_steps_left(build, position):
        await say(sandbox, "Booting the result")


def _first_layer(sandbox: SandboxWorker, build: Build, machine: Machine) -> str:
    """All that a step's result depends on, apart from the steps themselves."""
    desired, egress = sandbox.desired, sandbox.limits.egress.to_json()
    credentials = [[each.to_json(), desired.authority] for each in desired.guest.credentials or ()]
    return steps.digest(build.scope, machine.image.digest, machine.size.disk_mib, egress, credentials)


def _missing_exports(sandbox: SandboxWorker, build: Build) -> dict[str, str]:
    position = sandbox.record.position
    keys = {path: steps.export_key(position.layer, path) for path in steps.exports_of(build, position.stage)}
    return {path: key for path, key in keys.items() if not sandbox.deps.builds.use(sandbox.namespace, key)}


def _require_context(sandbox: SandboxWorker, planned: Planned) -> None:
    if (copy := planned.step.copy_files) and copy.context in sandbox.lacks_contexts:
        message = (
            f"{planned.title} waits for its context, {copy.context}. `kubectl sandbox build` uploads it."
        )
        raise AgentError(Reason.CONTEXT_NOT_FOUND, message)


async def _secrets(sandbox: SandboxWorker) -> dict[str, bytes]:
    stage = _build_of(sandbox).stages[sandbox.record.position.stage]
    return (await sandbox.secrets.ask([Need.STEPS] * any(each.secrets for each in stage.steps or ()))).steps


def _build_of(sandbox: SandboxWorker) -> Build:
    assert sandbox.desired.build
    return sandbox.desired.build

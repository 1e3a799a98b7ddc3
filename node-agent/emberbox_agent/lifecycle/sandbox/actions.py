"""What a template's steps do in the guest. Each can be started again, and then goes on where it was."""

import asyncio
import errno
import os
import signal
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial

from emberbox_agent.builds import contexts, copying, entries
from emberbox_agent.builds.copying import Destination
from emberbox_agent.builds.entries import ArchiveError, Entry, Kind, parts_of
from emberbox_agent.builds.plan import Planned, export_key
from emberbox_agent.errors import StalledError
from emberbox_agent.guest import accounts, files, tools
from emberbox_agent.guest.channel import Channel, GuestError, GuestTimeoutError, RefusedError
from emberbox_agent.guest.process import Process, Purpose
from emberbox_agent.guest.protocol import CHUNK_LIMIT, SpawnFlag, Until
from emberbox_agent.lifecycle.sandbox.build_output import require_success
from emberbox_agent.lifecycle.sandbox.worker import SandboxWorker
from emberbox_agent.store import durable
from emberbox_agent.workload import spec
from emberbox_agent.workload.runner import Runner
from emberbox_api.sizes import MIB
from emberbox_api.status import Reason
from emberbox_api.steps import Copy
from emberbox_node.wire import step_secret_key

_SECRETS = "/run/emberbox/secrets"
_TOOL_SECONDS = 3600


async def perform(sandbox: SandboxWorker, planned: Planned, secrets: Mapping[str, bytes]) -> Process:
    """Return the step's process, which has succeeded. Its id keeps the step from running twice."""
    step, channel = planned.step, sandbox.running_vm.channel
    process = Process(channel, Purpose.AGENT.id(planned.position.step))
    try:
        if step.run is not None:
            await _run(sandbox, planned, process, secrets)
        elif step.copy_files:
            await _copy(sandbox, planned, process, step.copy_files)
        else:
            owner = await accounts.look_up(channel, planned.image.user)
            made = Destination(parts_of(planned.image.working_dir), True, (owner.uid, owner.gid)).made()
            await _place(sandbox, planned, process, iter([made.pack()]))
    except ArchiveError as error:
        raise failure(planned, f"failed: its source {error}") from error
    except GuestError as error:
        if isinstance(error, GuestTimeoutError) or not sandbox.running_vm.alive:
            raise
        raise failure(planned, f"failed: {error}") from error
    return process


async def export(sandbox: SandboxWorker, path: str, key: str) -> None:
    """Store what a later stage copies from this one."""
    runner, namespace = sandbox.runner, sandbox.namespace

    async def pieces(process: Process) -> AsyncIterator[bytes]:
        offsets, ended, complaint = (0, 0), None, b""
        while not ended:
            with suppress(GuestTimeoutError):
                output = await sandbox.unless_deleted(process.read(Until.OUTPUT_OR_END, offsets, offsets))
                offsets = (offsets[0] + len(output.data[0]), offsets[1] + len(output.data[1]))
                ended, complaint = output.ended, output.data[1] or complaint
                yield output.data[0]
        if ended.exit_code:
            raise ArchiveError(f"cannot be read: {complaint[:200].decode(errors='replace').strip()!r}")

    machine, program = sandbox.machine, await tools.program(runner.channel, "export", path, name="copier")
    limit = machine.size.disk_mib * MIB + machine.image.rootfs.length
    try:
        async with runner.running(program, _TOOL_SECONDS, SpawnFlag.HELD) as process:
            with sandbox.deps.builds.adding(namespace, key) as file:
                await contexts.write(
                    file, pieces(process), limit, partial(sandbox.node.make_room_for_build, namespace)
                )
    except ArchiveError as error:
        raise StalledError(Reason.SETUP_FAILED, f"{path}, which a later stage copies, {error}.") from error


def failure(planned: Planned, what: str) -> StalledError:
    return StalledError(Reason.SETUP_FAILED, f"{planned.title} {what}.")


async def _run(
    sandbox: SandboxWorker, planned: Planned, process: Process, secrets: Mapping[str, bytes]
) -> None:
    step, vm, env, links = planned.step, sandbox.running_vm, planned.env, []
    owner = await accounts.look_up(vm.channel, user := step.user or planned.image.user)
    for number, secret in enumerate(step.secrets or ()):
        if (value := secrets.get(step_secret_key(secret))) is None:
            continue
        if secret.env:
            env[secret.env] = spec.text_of(secret.env, value)
        if secret.path:
            # The value is only in memory. The disk has a symlink to it while the script runs.
            await files.write(vm.channel, f"{_SECRETS}-{number}", value, 0o400, (owner.uid, owner.gid))
            links += [f"{_SECRETS}-{number}", secret.path]
    fields = {"user": user, "working_dir": planned.image.working_dir, "env": env}
    workload = spec.with_credentials(sandbox.workload.model_copy(update=fields), sandbox.desired.guest)
    runner = Runner(vm, workload, sandbox.deps.settings.timeouts.guest)
    if links:
        await runner.tool_output(_TOOL_SECONDS, "lend", *links)
    await process.start(await runner.program(step.command), SpawnFlag.MERGED | SpawnFlag.HELD)
    await require_success(sandbox, planned.title, process, secrets.values())
    await process.signal(signal.SIGKILL)
    if links:
        await runner.tool_output(_TOOL_SECONDS, "take-back", *links)


async def _copy(sandbox: SandboxWorker, planned: Planned, process: Process, copy: Copy) -> None:
    channel, results = sandbox.running_vm.channel, planned.position.results
    name = copy.context or export_key(results[copy.stage or ""], copy.source)
    if not (path := sandbox.deps.builds.use(sandbox.namespace, name)):
        raise StalledError(Reason.VM_LOST, f"What stage {copy.stage} has built is not on this node.")
    to = Destination(
        parts_of(copy.to),
        copy.to.endswith("/") or await _is_directory(channel, copy.to),
        await _owner(channel, copy.owner) if copy.owner else None,
        int(copy.mode, 8) if copy.mode else None,
    )
    with durable.opened(path) as fd:
        size = os.fstat(fd).st_size
        source = partial(entries.of_tar, fd, 0, size) if copy.context else partial(entries.of_export, fd)
        chosen = copying.placed(source, copy.source, to)
        await _place(
            sandbox, planned, process, _stream(fd, _extracted(fd, chosen, to) if copy.extract else chosen)
        )


def _extracted(fd: int, archives: Iterable[Entry], to: Destination) -> Iterator[Entry]:
    yield to.made()
    for archive in archives:
        yield from (
            to.of(each, each.parts) for each in entries.of_tar(fd, archive.offset, archive.size) if each.parts
        )


def _stream(fd: int, chosen: Iterable[Entry]) -> Iterator[bytes]:
    """In pieces that each fit one request."""
    pending = bytearray()
    for entry in chosen:
        pending += entry.pack()
        at, end = entry.offset, entry.offset + entry.size * (entry.kind is Kind.FILE)
        while at < end or len(pending) >= CHUNK_LIMIT:
            if len(pending) >= CHUNK_LIMIT:
                yield bytes(pending)
                pending.clear()
            pending += os.pread(fd, length := min(end - at, CHUNK_LIMIT), at)
            at += length
    yield bytes(pending)


async def _place(sandbox: SandboxWorker, planned: Planned, process: Process, pieces: Iterator[bytes]) -> None:
    await process.start(
        await tools.program(sandbox.running_vm.channel, "place", name="copier"), SpawnFlag.MERGED
    )
    offset = 0
    while (piece := await asyncio.to_thread(next, pieces, None)) is not None:
        await sandbox.unless_deleted(process.write(offset, piece))
        offset += len(piece)
        if (await process.read(Until.NOW)).ended:
            break
    await process.write(offset, b"", then_close=True)
    await require_success(sandbox, planned.title, process, ())


async def _is_directory(channel: Channel, path: str) -> bool:
    try:
        await files.exists(channel, path)
    except RefusedError as refusal:
        return refusal.errno == errno.EISDIR
    return False


async def _owner(channel: Channel, name: str) -> tuple[int, int]:
    """As in a Dockerfile, a number alone is the group too."""
    account = await accounts.look_up(channel, f"{name}:{name}" if name.isdecimal() else name)
    return account.uid, account.gid

"""The Checkpoints that have a volume's content. Their names say whose they are, even if etcd is lost."""

import re

from emberbox_api.checkpoint import Checkpoint
from emberbox_api.names import Kind
from emberbox_api.volume import SandboxVolume
from emberbox_operator.controllers.common.context import Context
from emberbox_operator.controllers.common.desired import digest
from emberbox_operator.runtime.keys import Key, key_of


def watch(ctx: Context, subscriber: Key, name: str) -> SandboxVolume | None:
    body = ctx.watch(subscriber, Key(Kind.VOLUME, subscriber.namespace, name))
    return SandboxVolume.model_validate(body) if body else None


def waiting_clone(ctx: Context, subscriber: Key, volume: SandboxVolume) -> str | None:
    """The name of a volume that has yet to get its content from this one."""
    for each in map(SandboxVolume.model_validate, ctx.cache.all_of(Kind.VOLUME, volume.metadata.namespace)):
        is_clone = each.spec.source and each.spec.source.volume == volume.metadata.name
        if is_clone and volume.status.size and not (each.status.size or each.metadata.deletion_timestamp):
            ctx.cache.subscribe(subscriber, to=key_of(each))
            return each.metadata.name
    return None


def name_of(volume: SandboxVolume, version: int, salt: str) -> str:
    return f"{_prefix(volume)}{version}-{digest({volume.metadata.uid: salt})[:6]}"


def number_in(volume: SandboxVolume, name: str) -> int | None:
    """None unless the name is that of a version of a volume of this name."""
    found = re.fullmatch(rf"{re.escape(_prefix(volume))}(\d+)-[0-9a-f]{{6}}", name)
    return int(found[1]) if found else None


def needed(volume: SandboxVolume) -> set[str | None]:
    status = volume.status
    return {status.checkpoint, status.writer.saving_to if status.writer else None}


def key_for(volume: SandboxVolume, name: str) -> Key:
    return key_of(volume)._replace(kind=Kind.CHECKPOINT, name=name)


def find(ctx: Context, subscriber: Key, volume: SandboxVolume, name: str) -> Checkpoint | None:
    body = ctx.watch(subscriber, key_for(volume, name))
    return Checkpoint.model_validate(body) if body else None


async def create(ctx: Context, volume: SandboxVolume, name: str, **source: str) -> None:
    durability = {"durability": volume.spec.durability} if volume.spec.durability else {}
    spec = {"source": source, "volume": volume.metadata.name, **durability}
    await ctx.writer.create(key_for(volume, name), volume, spec)


def _prefix(volume: SandboxVolume) -> str:
    name = volume.metadata.name
    return f"{name[:36].rstrip('.')}-{digest({'name': name})[:6]}-v"

"""A Checkpoint, for async code. `emberbox.blocking` has the same for synchronous code."""

import asyncio
import logging
import os
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path
from typing import Self, TypedDict, Unpack

from emberbox.building import dockerfile
from emberbox.building.contexts import Directory
from emberbox.building.sources import Sources
from emberbox.config import Config
from emberbox.errors import ApiError, EmberboxError, NotReadyError
from emberbox.resources import builds, manifests
from emberbox.resources.client import ResourceClient
from emberbox_api.checkpoint import TRY_AGAIN, CheckpointStatus
from emberbox_api.kube import Json
from emberbox_api.names import Kind
from emberbox_api.steps import LogEntry

log = logging.getLogger("emberbox")

_LONGEST_WAIT = 86400


class BuildOptions(TypedDict, total=False):
    file: str | os.PathLike[str] | None
    """The Dockerfile, if it is not the one in the directory."""
    args: Mapping[str, str] | None
    secrets: Mapping[str, str] | None
    """A Secret's `NAME/KEY` for each id that `RUN --mount=type=secret` names."""
    target: str | None
    cache: bool
    cpu: int | None
    memory: str | None
    disk: str | None
    template: Json | None
    """Any other fields of the template, as a manifest has them."""
    on_log: builds.OnLog | None


class AsyncCheckpoint:
    """A handle to a Checkpoint. `Sandbox.create(checkpoint=NAME)` starts from one."""

    def __init__(self, name: str, config: Config | None = None) -> None:
        self.name = name
        self.config = config or Config()

    def __repr__(self) -> str:
        return f"<Checkpoint {self.name}>"

    @classmethod
    async def build(
        cls,
        name: str,
        directory: str | os.PathLike[str] = ".",
        *,
        config: Config | None = None,
        **options: Unpack[BuildOptions],
    ) -> Self:
        """Build a Dockerfile into a warm template. If that succeeds, it replaces any of this name."""
        if unknown := options.keys() - BuildOptions.__annotations__.keys():
            raise EmberboxError(f"a build has no option {', '.join(sorted(unknown))}")
        config = config or Config()
        # A build has a time limit of its own.
        client = await ResourceClient.connect(replace(config, wait=max(config.wait, _LONGEST_WAIT)))
        with tempfile.TemporaryDirectory(prefix="emberbox-") as scratch:
            template, sources = await asyncio.to_thread(_read, Path(directory), Path(scratch), options)
            present = await builds.replaceable(client, name)
            if present and builds.is_built_from(present, template):
                return cls(name, replace(config, namespace=client.namespace))
            for each in sources.contexts.values():
                await builds.upload(client, each.name, each.pieces())
        try:
            await builds.build(client, name, template, present, options.get("on_log") or _to_logger)
        except NotReadyError as error:
            error.args = (str(error).removesuffix(f"\n{TRY_AGAIN}"),)
            raise
        return cls(name, replace(config, namespace=client.namespace))

    @classmethod
    async def find(cls, selector: str | None = None, *, config: Config | None = None) -> list[Self]:
        """Return the namespace's Checkpoints whose labels match, as `kubectl get -l` does."""
        client = await ResourceClient.connect(config := config or Config())
        found = await client.list(Kind.CHECKPOINT, selector)
        return [cls(each["metadata"]["name"], replace(config, namespace=client.namespace)) for each in found]

    async def status(self) -> CheckpointStatus:
        client = await ResourceClient.connect(self.config)
        return CheckpointStatus.model_validate((await client.get(Kind.CHECKPOINT, self.name))["status"])

    async def logs(self) -> list[LogEntry]:
        """Return the log of a template's build, so far."""
        client, entries = await ResourceClient.connect(self.config), list[LogEntry]()
        while more := await builds.read_log(client, self.name, len(entries), wait=False):
            entries += more
        return entries

    async def delete(self) -> None:
        """Delete it and wait until it is gone. That cancels a build. Sandboxes that started from it go on."""
        client = await ResourceClient.connect(self.config)
        try:
            uid = await client.delete(Kind.CHECKPOINT, self.name)
            await client.wait_until_gone(Kind.CHECKPOINT, self.name, uid)
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise


def _read(directory: Path, scratch: Path, options: BuildOptions) -> tuple[Json, Sources]:
    file = Path(options.get("file") or directory / "Dockerfile")
    try:
        if not directory.is_dir():
            raise EmberboxError(f"{directory} is not a directory")
        text, sources = file.read_text("utf-8-sig"), Sources(Directory(directory, file), scratch)
    except (OSError, UnicodeError) as error:
        raise EmberboxError(f"cannot read {file}: {getattr(error, 'strerror', None) or error}") from None
    args, secrets = options.get("args") or {}, options.get("secrets") or {}
    template = dockerfile.to_template(text, sources, args, secrets, options.get("target"))
    for stage in () if options.get("cache", True) else (template, *template.get("stages", ())):
        if steps := stage.get("steps"):
            stage["steps"] = [steps[0] | {"cache": False}, *steps[1:]]
    size = manifests.without_empty(
        cpu=options.get("cpu"), memory=options.get("memory"), disk=options.get("disk")
    )
    return template | manifests.without_empty(resources=size) | (options.get("template") or {}), sources


def _to_logger(entry: LogEntry) -> None:
    log.info("%s", entry.text)

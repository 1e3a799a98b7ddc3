"""From keyword arguments to manifests."""

import math
from collections.abc import Mapping, Sequence
from typing import TypedDict

from emberbox.config import DEFAULT_TTL, DefaultSeconds
from emberbox.credentials import Credential
from emberbox.errors import EmberboxError
from emberbox_api.checkpoint import Contents
from emberbox_api.durations import LONGEST
from emberbox_api.kube import Json
from emberbox_api.names import API_VERSION, Kind
from emberbox_api.schema import NAME_LIMIT

Command = str | Sequence[str]
"""A string is run by `sh -c`. A list is a program and its arguments."""

_SUFFIX_LENGTH = 6


class SandboxOptions(TypedDict, total=False):
    image: str | None
    checkpoint: str | None
    cpu: int | None
    memory: str | None
    disk: str | None
    command: Command | None
    env: Mapping[str, str] | None
    credentials: Sequence[Credential] | None
    """In place of the Checkpoint's. An empty list leaves it with none."""
    user: str | None
    working_dir: str | None
    ttl: float | None
    """Seconds from each start until it is paused, even while in use. With 0 or None it never is.
    If this is left out, it is paused once it has not been used for 300 s."""
    volumes: Mapping[str, str] | None
    """The name of a SandboxVolume for each path. After `:ro`, it is read-only."""
    labels: Mapping[str, str] | None
    spec: Json | None
    """Any other fields, as a manifest has them."""


def argv(command: Command) -> list[str]:
    return ["sh", "-c", command] if isinstance(command, str) else list(command)


def manifest(
    kind: Kind, name: str | None, prefix: str, spec: Json, labels: Mapping[str, str] | None = None
) -> Json:
    """Build a manifest. With no `name`, the API server makes one that begins with `prefix`."""
    prefix = prefix[: NAME_LIMIT - _SUFFIX_LENGTH].rstrip(".")
    naming = {"name": name} if name else {"generateName": f"{prefix}-"}
    metadata = without_empty(**naming, labels=dict(labels or {}))
    return {"apiVersion": API_VERSION, "kind": kind.value, "metadata": metadata, "spec": spec}


def sandbox(name: str | None, options: SandboxOptions) -> Json:
    if unknown := options.keys() - SandboxOptions.__annotations__.keys():
        raise EmberboxError(f"a sandbox has no option {', '.join(sorted(unknown))}")
    spec = without_empty(
        source=without_empty(image=options.get("image"), checkpoint=options.get("checkpoint")),
        resources=without_empty(
            cpu=options.get("cpu"), memory=options.get("memory"), disk=options.get("disk")
        ),
        command=argv(options.get("command") or ()),
        env=[{"name": name, "value": value} for name, value in (options.get("env") or {}).items()],
        user=options.get("user"),
        workingDir=options.get("working_dir"),
        ttl=ttl(options.get("ttl", DEFAULT_TTL)),
        volumes=[
            without_empty(name=volume.removesuffix(":ro"), path=path, readOnly=volume.endswith(":ro") or None)
            for path, volume in (options.get("volumes") or {}).items()
        ],
    )
    spec |= credentials(options.get("credentials"))
    return manifest(Kind.SANDBOX, name, "sandbox", spec | (options.get("spec") or {}), options.get("labels"))


def copy(kind: Kind, name: str | None, source: str, labels: Mapping[str, str] | None = None) -> Json:
    return manifest(kind, name, source, {"source": {"sandbox": source}}, labels)


def checkpoint(
    name: str | None, source: str, disk_only: bool, labels: Mapping[str, str] | None = None
) -> Json:
    body = copy(Kind.CHECKPOINT, name, source, labels)
    body["spec"] |= {"contents": Contents.DISK.value} if disk_only else {}
    return body


def credentials(given: Sequence[Credential] | None) -> Json:
    if not all(isinstance(each, Credential) for each in given or ()):
        raise EmberboxError("credentials is a list of emberbox.Credential")
    return {} if given is None else {"credentials": [each.to_json() for each in given]}


def ttl(seconds: float | None) -> Json | None:
    field = "defaultDuration" if isinstance(seconds, DefaultSeconds) else "duration"
    return {field: f"{math.ceil(valid_seconds(seconds))}s"} if seconds else None


def valid_seconds(seconds: float) -> float:
    if not 0 <= seconds <= LONGEST.total_seconds():
        raise EmberboxError(f"give a number of seconds from 0 to {LONGEST.total_seconds():.0f}")
    return seconds


def without_empty(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value not in (None, {}, [])}

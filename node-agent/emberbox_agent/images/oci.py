"""The fields that we read from an image's manifest and configuration. Their content is untrusted."""

from pathlib import Path
from typing import Annotated, Self, TypeVar

from pydantic import ConfigDict, Field, NonNegativeInt, ValidationError
from pydantic.alias_generators import to_pascal

from emberbox_agent.images.errors import PullError
from emberbox_api.schema import Model, describe

PLATFORM = "linux/amd64"
LAYOUT_TAG = "image"
_LAYER_LIMIT = 1000

M = TypeVar("M", bound=Model)


class _Platform(Model):
    os: str = "unknown"
    architecture: str = "unknown"

    @property
    def name(self) -> str:
        return f"{self.os}/{self.architecture}"


class _Descriptor(Model):
    digest: Annotated[str, Field(pattern=r"^sha(256|512):[0-9a-f]+$")]
    size: NonNegativeInt = 0
    platform: _Platform | None = None


class Manifest(Model):
    """The manifest of one image, or an index of several."""

    schema_version: int = 2
    manifests: list[_Descriptor] | None = None
    config: _Descriptor | None = None
    layers: Annotated[list[_Descriptor], Field(max_length=_LAYER_LIMIT)] | None = None

    @classmethod
    def parse(cls, content: bytes) -> Self:
        manifest = _parse(cls, content, "manifest")
        if manifest.schema_version != 2:
            raise PullError("its manifest has Docker's obsolete schema 1: push it again with a current tool")
        return manifest

    @property
    def download_bytes(self) -> int:
        return sum(layer.size for layer in self.layers or ())

    def digest_for_platform(self) -> str:
        """Return the digest of the image in this index that a node can run."""
        platforms = {each.digest: each.platform for each in self.manifests or ()}
        for digest, platform in platforms.items():
            if not platform or platform.name == PLATFORM:
                return digest
        raise _wrong_platform(
            ", ".join(sorted({each.name for each in platforms.values() if each})) or "nothing"
        )


class _Process(Model):
    model_config = ConfigDict(alias_generator=to_pascal)

    user: str | None = None
    working_dir: str | None = None
    env: list[str] | None = None
    entrypoint: list[str] | None = None
    cmd: list[str] | None = None


class _Rootfs(Model):
    diff_ids: list[str] | None = None


class Configuration(_Platform):
    config: _Process | None = None
    rootfs: _Rootfs

    @classmethod
    def read(cls, layout: Path) -> Self:
        """Read it from an OCI layout, and refuse an image that a node cannot unpack or run."""
        manifest = _manifest_in(layout)
        if not manifest.config:
            raise PullError("it has no configuration, so it is not a container image")
        configuration = _parse(cls, _blob(layout, manifest.config.digest).read_bytes(), "configuration")
        if configuration.name != PLATFORM:
            raise _wrong_platform(configuration.name)
        if len(configuration.rootfs.diff_ids or ()) != len(manifest.layers or ()):
            raise PullError("its configuration and its manifest list different layers")
        return configuration


def digest_in(layout: Path) -> str:
    return Manifest.parse((layout / "index.json").read_bytes()).digest_for_platform()


def layers_in(layout: Path) -> list[Path]:
    """The lowest comes first."""
    return [_blob(layout, layer.digest) for layer in _manifest_in(layout).layers or ()]


def _manifest_in(layout: Path) -> Manifest:
    return Manifest.parse(_blob(layout, digest_in(layout)).read_bytes())


def _blob(layout: Path, digest: str) -> Path:
    return layout.joinpath("blobs", *digest.split(":"))


def _parse(model: type[M], content: bytes, what: str) -> M:
    try:
        return model.model_validate_json(content)
    except ValidationError as error:
        raise PullError(f"its {what} is malformed: {describe(error).removeprefix(': ')}") from error


def _wrong_platform(platforms: str) -> PullError:
    return PullError(f"it is for {platforms}, and nodes are {PLATFORM}")

"""The local image registry, which nodes know as `emberbox.local`."""

import json
import lzma
import re
import sys
import tarfile
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path

from emberbox_api.machine import IMAGE_PATTERN
from emberbox_api.sizes import MIB
from emberbox_local import owner_only
from emberbox_local.cluster_dir import ClusterDir
from emberbox_local.pki import LOOPBACK
from emberbox_local.ports import is_listening
from emberbox_local.shell import LocalError, run

HOST = "emberbox.local"
# Relative, since a socket's path can have only 107 bytes.
_SOCKET = "run/registry.sock"


def registries_conf(address: str) -> str:
    """Return the registries.conf of a node that reaches the registry at this address."""
    return f'[[registry]]\nprefix = "{HOST}"\nlocation = "{address}"\ninsecure = true\n'


class Registry:
    def __init__(self, cluster_dir: ClusterDir) -> None:
        self.daemon = cluster_dir.daemon("registry")
        self._dir = cluster_dir

    def start(self, program: Path, env: Mapping[str, str] | None = None) -> None:
        port = self._dir.ports.claim("registry")
        config = {
            "version": "0.1",
            "log": {"level": "warn", "accesslog": {"disabled": True}},
            "storage": {"filesystem": {"rootdirectory": str(self._dir.path / "registry")}},
            "http": {"net": "unix", "addr": _SOCKET, "relativeurls": True},
        }
        path = self._dir.path / "registry.json"
        path.write_text(json.dumps(config))
        front = (sys.executable, "-IS", owner_only.__file__, str(port), _SOCKET)
        self.daemon.start(*front, program, "serve", path, cwd=self._dir.path, env=env)
        self.daemon.wait_until_ready(lambda: is_listening(port), 30)

    def push(self, name: str, layout: Path) -> None:
        # From inside the layout, because skopeo would split a path at a colon.
        self._copy("oci:.", name, layout)

    def load(self, archive: Path, name: str) -> str:
        """Push an image archive, and return the reference that a Sandbox can use."""
        name = name.removeprefix(f"{HOST}/")
        reference = f"{HOST}/{name}"
        if "@" in name or not re.fullmatch(IMAGE_PATTERN, reference):
            raise LocalError(f"{name!r} is not an image name: give one in lower case, such as app or app:v1")
        transport = _transport_for(archive)
        if not self.daemon.pid:
            raise LocalError("the cluster is not up: run `emberbox up`")
        with tempfile.TemporaryDirectory(dir=self._dir.path) as directory:
            # skopeo cannot read a compressed docker archive.
            with tarfile.open(archive) as tar, Path(directory, "archive").open("wb") as plain:
                assert tar.fileobj
                tar.fileobj.seek(0)
                while piece := tar.fileobj.read(MIB):
                    plain.write(piece)
            try:
                self._copy(f"{transport}:archive", name, Path(directory))
            except LocalError as error:
                answer = re.search(r'level=fatal msg="(.*)"', str(error))
                why = answer[1].replace('\\"', '"') if answer else error
                raise LocalError(f"cannot load {archive}: {why}") from error
        return reference

    def _copy(self, source: str, name: str, cwd: Path) -> None:
        target = f"docker://{LOOPBACK}:{self._dir.ports['registry']}/{name}"
        options = ("--quiet", "--dest-tls-verify=false")
        run("skopeo", "--insecure-policy", "copy", *options, source, target, cwd=cwd)


def _transport_for(archive: Path) -> str:
    advice = "make one with `docker save` or `podman save`"
    if not archive.is_file():
        raise LocalError(f"{archive} is not a file: {advice}")
    try:
        with tarfile.open(archive) as tar:
            members = {member.name.removeprefix("./"): member for member in tar}
            # Docker 25 and later write both kinds of index. Only its own is sure to list what is there.
            if "manifest.json" in members and (listing := tar.extractfile(members["manifest.json"])):
                if (count := len(json.load(listing))) != 1:
                    raise LocalError(f"{archive} holds {count} images: save one at a time")
                return "docker-archive"
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, ValueError, TypeError) as error:
        raise LocalError(f"{archive} is damaged, or is not a tar archive: {advice}") from error
    if "index.json" not in members:
        raise LocalError(f"{archive} has neither a manifest.json nor an index.json, so no image: {advice}")
    return "oci-archive"

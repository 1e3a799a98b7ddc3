"""The images that the local registry serves, built from Debian's packages."""

import gzip
import hashlib
import json
import shutil
import tarfile
import tempfile
from pathlib import Path
from typing import Any

from emberbox_local import system
from emberbox_local.downloads import debian
from emberbox_local.downloads.cache import cached
from emberbox_local.shell import run

BASE = f"image-base-{debian.RELEASE}"

_MEDIA = "application/vnd.oci.image"
_BASE_PACKAGES = [
    *("sudo", "ca-certificates", "curl", "git", "procps", "iproute2", "passwd", "nodejs", "npm"),
    *("python-is-python3", "python3-pip", "python3-venv"),
    *("python3-ipykernel", "python3-matplotlib", "python3-pandas"),
]


def layouts() -> dict[str, Path]:
    """OCI layouts, by image name."""
    busybox = debian.files() / "busybox"

    def fill_busybox(result: Path, root: Path) -> None:
        (root / "bin").mkdir()
        _add_basics(root, busybox)
        write_layout(result, root, {"Cmd": ["sh"]})

    def fill_python(result: Path, root: Path) -> None:
        debian.unpack(["base-files", "python3"], root)
        for unneeded in ("dev", "usr/share/doc", "usr/share/man", "usr/share/locale", "usr/share/lintian"):
            shutil.rmtree(root / unneeded, ignore_errors=True)
        (root / "usr/bin/python").symlink_to("python3")
        _add_basics(root, busybox)
        _compile_standard_library(root)
        write_layout(result, root, {"Cmd": ["python"], "Env": ["LANG=C.UTF-8"]})

    return {
        name: cached(f"image-{name}-{debian.RELEASE}", f"Building emberbox.local/{name}", fill)
        for name, fill in (("busybox", fill_busybox), ("python", fill_python))
    }


def base() -> Path:
    """The image of E2B's default templates."""
    title = "Building emberbox.local/base from Debian's packages (about 300 MB, once)"
    return installed(BASE, title, _BASE_PACKAGES, "LANG=C.UTF-8", "PIP_BREAK_SYSTEM_PACKAGES=1")


def installed(name: str, title: str, packages: list[str], *env: str) -> Path:
    """An OCI layout of a Debian system. An emulated node would take an hour to convert it, so we do."""

    def fill(result: Path, scratch: Path) -> None:
        system.require_image_tools()
        debian.install(packages, layer := scratch / "layer.tar")
        _write_layer(result, layer, {"Cmd": ["bash"], "Env": env})
        convert = 'mkdir tree && tar -xpf layer.tar -C tree && mkfs.erofs --quiet -zlz4 "$0" tree'
        run("fakeroot", "sh", "-c", convert, result / "rootfs.erofs", cwd=scratch)

    return cached(name, title, fill)


def write_layout(layout: Path, root: Path, config: dict[str, Any]) -> None:
    """Write an image of one layer, in which root owns everything."""
    with tempfile.NamedTemporaryFile(dir=root.parent) as layer:
        with tarfile.open(layer.name, mode="w") as archive:
            archive.add(root, ".", filter=_owned_by_root)
        _write_layer(layout, Path(layer.name), config)


def _write_layer(layout: Path, layer: Path, config: dict[str, Any]) -> None:
    (blobs := layout / "blobs/sha256").mkdir(parents=True)
    staged = blobs / "staged"

    def add(kind: str, content: object = None) -> dict[str, Any]:
        if content:
            staged.write_text(json.dumps(content))
        size, digest = staged.stat().st_size, _digest(staged)
        staged.rename(blobs / digest.removeprefix("sha256:"))
        return {"mediaType": f"{_MEDIA}.{kind}", "digest": digest, "size": size}

    with layer.open("rb") as plain, gzip.GzipFile(staged, "wb", compresslevel=1, mtime=0) as packed:
        shutil.copyfileobj(plain, packed)
    about = {
        "architecture": "amd64",
        "os": "linux",
        "config": config,
        "rootfs": {"type": "layers", "diff_ids": [_digest(layer)]},
    }
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{_MEDIA}.manifest.v1+json",
        "layers": [add("layer.v1.tar+gzip")],
        "config": add("config.v1+json", about),
    }
    (layout / "index.json").write_text(
        json.dumps({"schemaVersion": 2, "manifests": [add("manifest.v1+json", manifest)]})
    )
    (layout / "oci-layout").write_text(json.dumps({"imageLayoutVersion": "1.0.0"}))


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"


def _owned_by_root(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid = entry.gid = 0
    entry.uname = entry.gname = ""
    # Whatever the umask was here, every user in the guest can read the image.
    entry.mode |= 0o555 if entry.mode & 0o100 else 0o444
    return entry


def _add_basics(root: Path, busybox: Path) -> None:
    shutil.copy(busybox, root / "bin/busybox")
    for applet in run(busybox, "--list").decode().split():
        if not (link := root / "bin" / applet).exists() and not link.is_symlink():
            link.symlink_to("busybox")
    for directory in ("etc", "root"):
        (root / directory).mkdir(exist_ok=True)
    (root / "etc/passwd").write_text(
        "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n"
    )
    (root / "etc/group").write_text("root:x:0:\nnogroup:x:65534:\n")


def _compile_standard_library(root: Path) -> None:
    """Compile as Debian does on installation. Otherwise each start of Python in a guest would."""
    libraries = root / "usr/lib/x86_64-linux-gnu"
    python = (libraries / "ld-linux-x86-64.so.2", "--library-path", libraries, root / "usr/bin/python3", "-I")
    options = ("-q", "--invalidation-mode", "unchecked-hash", "-s", root, "-p", "/")
    run(*python, "-m", "compileall", *options, *(root / "usr/lib").glob("python3.*"))

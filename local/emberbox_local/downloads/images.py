"""The images that the local registry serves, built from Debian's packages."""

import gzip
import hashlib
import io
import json
import shutil
import tarfile
from pathlib import Path
from typing import Any

from emberbox_local.downloads import debian
from emberbox_local.downloads.cache import cached
from emberbox_local.shell import run

_MEDIA = "application/vnd.oci.image"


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


def write_layout(layout: Path, root: Path, config: dict[str, Any]) -> None:
    """Write an image of one layer, in which root owns everything."""
    blobs = layout / "blobs/sha256"
    blobs.mkdir(parents=True)

    def add(kind: str, content: bytes) -> dict[str, Any]:
        sha256 = hashlib.sha256(content).hexdigest()
        (blobs / sha256).write_bytes(content)
        return {"mediaType": f"{_MEDIA}.{kind}", "digest": f"sha256:{sha256}", "size": len(content)}

    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as archive:
        archive.add(root, ".", filter=_owned_by_root)
    rootfs = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer.getvalue()).hexdigest()}"]}
    about = {"architecture": "amd64", "os": "linux", "config": config, "rootfs": rootfs}
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{_MEDIA}.manifest.v1+json",
        "config": add("config.v1+json", json.dumps(about).encode()),
        "layers": [add("layer.v1.tar+gzip", gzip.compress(layer.getvalue(), compresslevel=1, mtime=0))],
    }
    index = {"schemaVersion": 2, "manifests": [add("manifest.v1+json", json.dumps(manifest).encode())]}
    (layout / "index.json").write_text(json.dumps(index))
    (layout / "oci-layout").write_text(json.dumps({"imageLayoutVersion": "1.0.0"}))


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

"""A real registry that serves BusyBox."""

import hashlib

from emberbox_local import system
from emberbox_local.downloads import debian, images
from emberbox_local.shell import run


def start_with_busybox(registry):
    """Return the image's reference by digest, which a node that has it does not look up again."""
    system.require_tools()
    registry.start(debian.files() / "registry")
    registry.push("busybox", images.layouts()["busybox"])
    return busybox_by_digest()


def busybox_by_digest():
    manifest = run("skopeo", "inspect", "--raw", "oci:.", cwd=images.layouts()["busybox"])
    return f"emberbox.local/busybox@sha256:{hashlib.sha256(manifest).hexdigest()}"

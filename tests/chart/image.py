"""The real Dockerfile, built with no registry and no GitHub."""

import hashlib
import os
import ssl
import tarfile
import threading
from contextlib import contextmanager
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

from emberbox_local import system
from emberbox_local.downloads import debian, firecracker
from emberbox_local.downloads.cache import cached
from emberbox_local.shell import run, step

ROOT = Path(__file__).parents[2]


@contextmanager
def firecracker_archive(directory):
    """This machine's pair, on loopback in the form of upstream's release. Yield the build's arguments."""
    (served := directory / "served").mkdir()
    with tarfile.open(served / "release.tgz", "w:gz", compresslevel=1) as archive:
        for name in firecracker.PROGRAMS:
            archive.add(firecracker.find().directory / name, f"release/{name}-v0-x86_64")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {
            "FIRECRACKER_URL": f"http://127.0.0.1:{server.server_port}/release.tgz",
            "FIRECRACKER_SHA256": hashlib.sha256((served / "release.tgz").read_bytes()).hexdigest(),
        }
        server.shutdown()


def build(directory):
    """Return an OCI layout."""
    system._require({"buildah": "buildah"})

    def fill(result, _):
        slim = [f"--dpkgopt=path-exclude=/usr/share/{each}/*" for each in ("doc", "man", "locale")]
        run("mmdebstrap", "--variant=minbase", *slim, debian.RELEASE, result / "root.tar")

    def buildah(*arguments):
        places = (f"--root={directory}/storage", f"--runroot={directory}/state", "--storage-driver=vfs")
        return run("buildah", *places, *arguments).decode().strip()

    base = cached(f"base-{debian.RELEASE}", "Making a Debian base image", fill) / "root.tar"
    directory.mkdir()
    with step("Building the Dockerfile"), firecracker_archive(directory) as arguments:
        buildah("add", container := buildah("from", "scratch"), base, "/")
        buildah("commit", "--rm", container, "localhost/base")
        arguments |= {"BASE": "localhost/base", "PIP_CERT": "/run/trusted.pem"}
        arguments |= {name: os.environ[name] for name in ["PIP_INDEX_URL"] if name in os.environ}
        trusted = ssl.get_default_verify_paths().cafile
        options = [f"--build-arg={name}={value}" for name, value in arguments.items()]
        options += ["--isolation=chroot", "--pull-never", f"--volume={trusted}:/run/trusted.pem:ro"]
        buildah("bud", *options, "--tag=localhost/emberbox", ROOT)
        buildah("push", "localhost/emberbox", f"oci:{directory}/layout")
    return directory / "layout"

"""Images made to order, put into a real registry byte for byte."""

import gzip
import hashlib
import io
import json
import secrets
import tarfile
import urllib.request
from contextlib import contextmanager

from emberbox_local.downloads import debian
from emberbox_local.shell import run

MEDIA = "application/vnd.oci.image"
USER, PASSWORD = "builder", "open-sesame"
PASSWORD_HASH = "$2b$04$PmwkmN2YiBsLr8RfhLByf.VYrPOaKEeHjfikHKbxCj0t09aXuij0u"
LOGIN = {
    "apiVersion": "v1",
    "kind": "Secret",
    "metadata": {"name": "login"},
    "type": "kubernetes.io/dockerconfigjson",
    "stringData": {
        ".dockerconfigjson": json.dumps(
            {"auths": {"emberbox.local": {"username": USER, "password": PASSWORD}}}
        )
    },
}


def entry(name, content=b"", **fields):
    """A name that ends in a slash is a directory."""
    about = tarfile.TarInfo(name)
    about.size = len(content)
    about.type, about.mode = (tarfile.DIRTYPE, 0o755) if name.endswith("/") else (tarfile.REGTYPE, 0o644)
    for field, value in fields.items():
        setattr(about, field, value)
    return about, content


def xattrs(values):
    """As an entry's `pax_headers`."""
    return {f"SCHILY.xattr.{name}": value.decode(errors="surrogateescape") for name, value in values.items()}


def layer(*entries):
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        for about, content in entries:
            tar.addfile(about, io.BytesIO(content))
    return archive.getvalue()


def digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


class Repository:
    def __init__(self, cluster_dir, name):
        self.reference = f"emberbox.local/{name}"
        self._origin = f"http://127.0.0.1:{cluster_dir.ports['registry']}"
        self._path = f"/v2/{name}"

    def image(self, *layers, config=None, architecture="amd64", zstd=False):
        platform = {"os": "linux", "architecture": architecture}
        rootfs = {"type": "layers", "diff_ids": list(map(digest, layers))}
        about = json.dumps({**platform, "config": config or {}, "rootfs": rootfs}).encode()
        packed = [
            self._blob("layer.v1.tar+zstd", run("zstd", "-c", input=each))
            if zstd
            else self._blob("layer.v1.tar+gzip", gzip.compress(each, 1))
            for each in layers
        ]
        manifest = self._manifest("manifest", config=self._blob("config.v1+json", about), layers=packed)
        return manifest | {"platform": platform}

    def index(self, *images):
        return self._manifest("index", manifests=images)

    def _blob(self, kind, content):
        upload = self._send("POST", f"{self._path}/blobs/uploads/").headers["Location"]
        self._send("PUT", f"{upload}&digest={digest(content)}", content)
        return {"mediaType": f"{MEDIA}.{kind}", "digest": digest(content), "size": len(content)}

    def _manifest(self, kind, **fields):
        """It becomes `latest`."""
        media = f"{MEDIA}.{kind}.v1+json"
        content = json.dumps({"schemaVersion": 2, "mediaType": media, **fields}).encode()
        self._send("PUT", f"{self._path}/manifests/latest", content, media)
        return {"mediaType": media, "digest": digest(content), "size": len(content)}

    def _send(self, method, path, content=b"", media="application/octet-stream"):
        request = urllib.request.Request(self._origin + path, content, {"Content-Type": media}, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return response


@contextmanager
def behind_a_password(cluster_dir, registry):
    program, passwords = debian.files() / "registry", cluster_dir.path / "htpasswd"
    passwords.write_text(f"{USER}:{PASSWORD_HASH}\n")
    settings = {"REGISTRY_AUTH_HTPASSWD_REALM": "test", "REGISTRY_AUTH_HTPASSWD_PATH": str(passwords)}
    registry.daemon.stop()
    try:
        registry.start(program, settings)
        yield
    finally:
        registry.daemon.stop()
        registry.start(program)


@contextmanager
def registry_stopped(cluster):
    cluster.registry.daemon.stop()
    try:
        yield
    finally:
        cluster.registry.start(debian.files() / "registry")


def large_image(cluster):
    """A source, for nodes that share from 1 MiB on."""
    repository = Repository(cluster.dir, f"large-{secrets.token_hex(4)}")
    pushed = repository.image(layer(entry("file", secrets.token_bytes(3 << 20))))
    return {"image": f"{repository.reference}@{pushed['digest']}"}


def conversions(nodes, source):
    return sum(node.daemon.log.read_text().count(f"converted {source['image']}") for node in nodes)


def tables(nodes):
    return {each.name for node in nodes for each in node.store.glob("shared/*")}

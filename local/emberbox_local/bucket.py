"""The local cluster's bucket: a real S3 server on loopback, its credentials and the root key."""

import json
import secrets
import signal
from contextlib import suppress
from pathlib import Path

from emberbox_api.kube import Json
from emberbox_local.cluster_dir import ClusterDir
from emberbox_local.pki import LOOPBACK, write_secret
from emberbox_node.bucket.client import Bucket, BucketError, BucketSettings

NAME = "emberbox"
PORT = "bucket"
_PARTS = ("master", "volume", "filer", "s3")
_START_SECONDS = 120


class LocalBucket:
    def __init__(self, cluster_dir: ClusterDir) -> None:
        self.daemon = cluster_dir.daemon("seaweedfs")
        self.directory = cluster_dir.path / "bucket"
        self.credentials = self.directory / "credentials"
        self.root_key = cluster_dir.path / "pki/root.key"
        self._dir = cluster_dir

    @property
    def exists(self) -> bool:
        return self.directory.exists()

    def settings(self, address: str | None = None, credentials: Path | None = None) -> Json:
        """For a program on this machine, unless the arguments say how a node finds them."""
        return {
            "url": f"s3://{NAME}",
            "endpoint": f"http://{address or f'{LOOPBACK}:{self._dir.ports[PORT]}'}",
            "credentials": str(credentials or self.credentials),
        }

    def start(self, program: Path) -> None:
        """Return without waiting for it."""
        self._configure()
        ports = {
            part: self._dir.ports.claim(PORT if part == "s3" else f"seaweedfs-{part}") for part in _PARTS
        }
        options = {
            **{f"{part}.port": port for part, port in ports.items()},
            **{f"{part}.port.grpc": self._dir.ports.claim(f"seaweedfs-{part}-grpc") for part in _PARTS},
            "ip": LOOPBACK,
            "dir": "data",
            "s3.config": "identities.json",
            "s3.port.iceberg": 0,
            "s3.localSocket": "s3.sock",
            "filer.localSocket": "filer.sock",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 1024,
            "master.peers": "none",
            "volume.max": 256,
            "volume.preStopSeconds": 0,
        }
        flags = (f"-{name}={value}" for name, value in options.items())
        self.daemon.start(program, "server", "-s3", "-disableHttp", *flags, cwd=self.directory)

    def wait_until_ready(self) -> None:
        """The server makes the bucket when its administrator first writes to it."""
        bucket = Bucket(BucketSettings(**self.settings(), patience=1))

        def takes_writes() -> bool:
            with suppress(BucketError):
                # A new server takes one write, and then none until it has warmed up.
                for _ in range(2):
                    bucket.probe()
                return True
            return False

        self.daemon.wait_until_ready(takes_writes, _START_SECONDS)

    def stop(self) -> None:
        was_running = self.daemon.pid
        # It has written all that it has acknowledged, and would spend long waiting for its own clients.
        self.daemon.stop(signal.SIGKILL)
        # It leaves these behind, and has no option for their place.
        for part in _PARTS if was_running else ():
            port = self._dir.ports[f"seaweedfs-{part}-grpc"]
            Path(f"/tmp/seaweedfs-{part}-grpc-{port}.sock").unlink(missing_ok=True)

    def _configure(self) -> None:
        """Any user of this machine can reach loopback, so the server's inner ports need keys too."""
        for directory in (self.directory / "data", self.credentials, self.root_key.parent):
            directory.mkdir(parents=True, exist_ok=True)
        access_key, secret_key = (
            _secret(self.credentials / name) for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
        )
        _secret(self.root_key)
        login = {"accessKey": access_key, "secretKey": secret_key}
        identities = [{"name": NAME, "credentials": [login], "actions": ["Admin"]}]
        write_secret(self.directory / "identities.json", json.dumps({"identities": identities}).encode())

        authority = self._dir.authority("seaweedfs")
        identity = authority.server("seaweedfs", [LOOPBACK], is_client_too=True)
        tables = {"grpc": {"ca": str(authority.certificate)}}
        for part in (*_PARTS, "client"):
            tables[f"grpc.{part}"] = {"cert": str(identity / "tls.crt"), "key": str(identity / "tls.key")}
        for name in ("signing", "signing.read", "filer_signing", "filer_signing.read"):
            tables[f"jwt.{name}"] = {"key": secrets.token_hex(32)}
        lines = (
            f"{table}.{name} = {json.dumps(value)}\n"
            for table, values in tables.items()
            for name, value in values.items()
        )
        write_secret(self.directory / "security.toml", "".join(lines).encode())


def _secret(path: Path) -> str:
    if not path.exists():
        write_secret(path, f"{secrets.token_hex(32)}\n".encode())
    return path.read_text().strip()

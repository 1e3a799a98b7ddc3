"""The S3 client. Its calls block, so its users run them in threads. Its errors say what to fix."""

import html
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, NamedTuple

from obstore import exceptions
from obstore.store import S3Store
from pydantic import ConfigDict, Field, PositiveFloat

from emberbox_api.schema import Model, shortened
from emberbox_api.status import Reason
from emberbox_node.bucket import layout

if TYPE_CHECKING:
    from obstore.store import ClientConfig, S3Config, S3Credential

_REREAD_CREDENTIALS = timedelta(minutes=5, seconds=3)
"""The client asks again five minutes before credentials expire."""
_REQUEST_LIMIT = timedelta(minutes=10)


class BucketSettings(Model):
    model_config = ConfigDict(extra="forbid")

    url: Annotated[str, Field(pattern=r"^s3://[a-z0-9][-.a-z0-9]{1,62}(/[-_a-zA-Z0-9][-._a-zA-Z0-9]*)*$")]
    endpoint: Annotated[str, Field(pattern=r"^https?://[^/@\s]+$")] | None = None
    region: str | None = None
    credentials: Path | None = None
    """A directory with the files AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or else workload identity."""
    authority: str | None = None
    """A certificate authority to trust, as PEM."""
    patience: PositiveFloat = 20
    """The seconds for which a request is tried again. One try may be silent three times as long."""


class BucketError(Exception):
    reason = Reason.BUCKET_UNAVAILABLE


class DamageError(BucketError):
    reason = Reason.BUCKET_CORRUPT

    def __init__(self, path: str, how: str) -> None:
        super().__init__(f"{path} in the bucket {how}.")


class Entry(NamedTuple):
    path: str
    size: int
    written_at: datetime


class Bucket:
    def __init__(self, settings: BucketSettings) -> None:
        self.url = settings.url
        patience = timedelta(seconds=settings.patience)
        config: S3Config = {"endpoint": settings.endpoint} if settings.endpoint else {}
        options: ClientConfig = {"timeout": _REQUEST_LIMIT, "read_timeout": 3 * patience}
        options["allow_http"] = (settings.endpoint or "").startswith("http:")
        if settings.region:
            config["region"] = settings.region
        if settings.authority:
            options["root_certificate"] = settings.authority
        directory = settings.credentials
        with self._translated_errors(""):
            self._store = S3Store.from_url(
                settings.url,
                config=config,
                client_options=options,
                retry_config={"retry_timeout": patience, "backoff": {"max_backoff": patience / 4}},
                credential_provider=(lambda: _credentials_in(directory)) if directory else None,
            )

    def put(self, path: str, content: bytes | bytearray | IO[bytes]) -> None:
        """A file goes in parts, so that its size costs no memory."""
        is_small = isinstance(content, bytes | bytearray)
        with self._translated_errors(path):
            self._store.put(path, content, use_multipart=False if is_small else None, max_concurrency=2)

    def probe(self) -> datetime:
        """Write an object and find it again. Return the time by the bucket's own clock."""
        self.put(layout.PROBE, b"probe")
        return self.stat(layout.PROBE).written_at

    def get(self, path: str) -> bytes:
        return b"".join(self.stream(path))

    def stream(self, path: str) -> Iterator[bytes]:
        with self._translated_errors(path):
            yield from map(bytes, self._store.get(path).stream(min_chunk_size=1 << 20))

    def get_range(self, path: str, start: int, length: int) -> memoryview:
        with self._translated_errors(path):
            if len(found := self._store.get_range(path, start=start, length=length)) != length:
                raise DamageError(path, "is truncated")
        return memoryview(found)

    def stat(self, path: str) -> Entry:
        with self._translated_errors(path):
            found = self._store.head(path)
        return Entry(path, found["size"], found["last_modified"])

    def entries(self, prefix: str) -> Iterator[Entry]:
        with self._translated_errors(prefix):
            for page in self._store.list(prefix, chunk_size=1000):
                yield from (Entry(each["path"], each["size"], each["last_modified"]) for each in page)

    def directories(self, prefix: str) -> list[str]:
        with self._translated_errors(prefix):
            found = self._store.list_with_delimiter(prefix)["common_prefixes"]
        return [each.rpartition("/")[2] for each in found]

    def delete(self, paths: Sequence[str]) -> None:
        if paths:
            with self._translated_errors(paths[0]):
                self._store.delete(paths)

    @contextmanager
    def _translated_errors(self, path: str) -> Iterator[None]:
        try:
            yield
        except (exceptions.BaseError, OSError) as error:
            raise _explained(self.url, path, error) from error


def _credentials_in(directory: Path) -> "S3Credential":
    """They are read again every few seconds, so a new Secret needs no restart."""
    return {
        "access_key_id": (directory / "AWS_ACCESS_KEY_ID").read_text().strip(),
        "secret_access_key": (directory / "AWS_SECRET_ACCESS_KEY").read_text().strip(),
        "token": None,
        "expires_at": datetime.now(UTC) + _REREAD_CREDENTIALS,
    }


def _explained(url: str, path: str, error: Exception) -> BucketError:
    """The client's own message has times and request ids, which would change a status at every try."""
    text = str(error).partition("\n\nDebug source:")[0]
    code = re.search("<Code>([A-Za-z]+)</Code>", text)
    if code and code[1] == "NoSuchBucket":
        return BucketError(f"The bucket {url} does not exist. Create it, or correct its URL.")
    if isinstance(error, FileNotFoundError | exceptions.NotFoundError):
        return DamageError(path, "is missing")
    if not (status := re.search("status code: ([0-9]{3}[ A-Za-z]*)", text)):
        inner = re.search(r"Connection[A-Z]\w+|TimedOut|dns error|InvalidCertificate\(\s*\w+", str(error))
        why = (
            "".join(inner[0].split()).replace("(", ", ")
            if inner
            else shortened(text.rpartition(" - ")[2], 300)
        )
        return BucketError(f"Cannot reach the bucket {url}: {why}.")
    if status[1].startswith("416"):
        return DamageError(path, "is truncated")
    message = re.search("<Message>(.{1,300}?)</Message>", text)
    answer = ": ".join([status[1], *(html.unescape(each[1]).rstrip(".") for each in (code, message) if each)])
    advice = " Check its credentials, and their rights." * status[1].startswith(("401", "403"))
    return BucketError(f"The bucket {url} answered {answer}.{advice}")

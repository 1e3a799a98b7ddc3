"""Asking registries for manifests over HTTP, since skopeo can neither send a HEAD nor tell us of Retry-After.

This only ever says yes, or wait. Whatever else a registry answers, skopeo gets to ask too, and to explain.
"""

import asyncio
import base64
import hashlib
import re
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple, Self

import aiohttp
from aiohttp.client_proto import ResponseHandler
from pydantic import BaseModel, Field
from yarl import URL

from emberbox_agent.images import dialer
from emberbox_agent.images.errors import PullError, RateLimitedError
from emberbox_agent.images.expiring import Expiring
from emberbox_agent.images.logins import Login, fingerprint
from emberbox_agent.images.proxy import Proxy
from emberbox_agent.images.rate_limits import Method, RateLimits
from emberbox_agent.images.reference import Reference, api_host
from emberbox_agent.images.routes import Source

PROOF_SECONDS = 60
_REQUEST_SECONDS = 30
_BODY_LIMIT = 4 << 20
_NO_ANSWER = (aiohttp.ClientError, OSError, PullError)
_MEDIA_TYPES = (
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)

_HeaderText = Annotated[str, Field(pattern=r"^[!-~]*$", max_length=16384)]


class _Token(BaseModel, defer_build=True):
    token: _HeaderText = ""
    access_token: _HeaderText = ""


class Shown(NamedTuple):
    digest: str
    content: bytes | None
    """None after a HEAD."""


class _Answer(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes
    url: URL


class _Access(NamedTuple):
    scheme: str
    bearer: str | None


@dataclass(frozen=True)
class Memory:
    """What the node's pulls have learned of registries. A login is in it only as a fingerprint."""

    limits: RateLimits = field(default_factory=RateLimits)
    access: Expiring[tuple[Source, bytes], _Access] = field(default_factory=lambda: Expiring(1024))
    proofs: Expiring[tuple[str, str, bytes], bool] = field(default_factory=lambda: Expiring(1024))
    contents: Expiring[tuple[str, str], bytes] = field(default_factory=lambda: Expiring(256))


class _UnclearError(Exception):
    """skopeo may get the manifest from this source, so no later one may answer in its place."""


class _Connector(aiohttp.BaseConnector):
    """Goes the same way as skopeo, and so meets the same checks."""

    def __init__(self, proxy: Proxy) -> None:
        super().__init__(force_close=True)
        self._proxy = proxy

    async def _create_connection(self, req: aiohttp.ClientRequest, *_: Any, **__: Any) -> ResponseHandler:
        host, loop = req.url.raw_host or "", asyncio.get_running_loop()
        context = await asyncio.to_thread(dialer.tls_context, verify=bool(req.ssl)) if req.is_ssl() else None
        _transport, protocol = await loop.create_connection(
            lambda: ResponseHandler(loop),
            sock=await self._proxy.open((host, req.port or 0)),
            ssl=context,
            server_hostname=host if context else None,
        )
        return protocol


class Manifests:
    def __init__(self, session: aiohttp.ClientSession, memory: Memory) -> None:
        self._session = session
        self._memory = memory
        self._unreachable: set[Source] = set()

    @classmethod
    @asynccontextmanager
    async def through(cls, proxy: Proxy, memory: Memory) -> AsyncIterator[Self]:
        async with aiohttp.ClientSession(
            connector=_Connector(proxy),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=_REQUEST_SECONDS),
            headers={"Accept-Encoding": "identity", "User-Agent": "emberbox"},
            auto_decompress=False,
        ) as session:
            yield cls(session, memory)

    async def ask(
        self, sources: list[Source], reference: Reference, login: Login | None, method: Method
    ) -> Shown | None:
        """Each source in turn. It raises if none shows the manifest and one has said to wait."""
        waits = []
        for source in (each for each in sources if each not in self._unreachable):
            try:
                if shown := await self._ask(source, reference, source.own(login), method):
                    return shown
            except RateLimitedError as error:
                waits.append(error)
            except (_UnclearError, ValueError):
                return None
            except _NO_ANSWER as error:
                # skopeo also trusts what is in /etc/containers/certs.d.
                if isinstance(error.__cause__, ssl.SSLError):
                    return None
                self._unreachable.add(source)
        if waits:
            raise min(waits, key=lambda each: each.until)
        return None

    async def _ask(
        self, source: Source, reference: Reference, login: Login | None, method: Method
    ) -> Shown | None:
        if wait := self._memory.limits.in_force(source.repository, login, method):
            raise wait
        answer = await self._request(source, reference.digest or reference.tag, login, method)
        if answer.status == 429:
            raise self._memory.limits.note(
                source.repository, login, method, answer.headers.get("Retry-After", "")
            )
        if answer.status in (401, 403, 404) or (answer.status >= 500 and answer.status != 501):
            return None
        if method == "HEAD":
            digest = answer.headers.get("Docker-Content-Digest", "")
        else:
            algorithm = (reference.digest or "sha256").partition(":")[0]
            digest = f"{algorithm}:{hashlib.new(algorithm, answer.body).hexdigest()}"
        is_manifest = answer.headers.get("Content-Type", "").partition(";")[0] in _MEDIA_TYPES
        is_wanted = (
            digest == reference.digest if reference.digest else re.fullmatch("sha256:[0-9a-f]{64}", digest)
        )
        if answer.status == 200 and is_manifest and is_wanted:
            return Shown(digest, answer.body if method == "GET" else None)
        if method == "HEAD":
            return await self._ask(source, reference, login, "GET")
        raise _UnclearError

    async def _request(self, source: Source, version: str, login: Login | None, method: Method) -> _Answer:
        key, (host, _, name) = (source, fingerprint(login)), source.repository.partition("/")

        async def send(scheme: str, authorization: str | None) -> _Answer:
            headers = {"Accept": ", ".join(_MEDIA_TYPES)} | _authorized(authorization)
            url = URL(f"{scheme}://{api_host(host)}/v2/{name}/manifests/{version}")
            return await self._send(source, method, url, headers=headers)

        scheme, bearer = known = self._memory.access.get(key) or _Access("https", None)
        try:
            answer = await send(scheme, bearer)
        except _NO_ANSWER:
            if not source.insecure or scheme == "http":
                raise
            answer = await send(scheme := "http", bearer)
        kind, _, challenge = answer.headers.get("WWW-Authenticate", "").partition(" ")
        # A host that we were redirected to may not ask for the login.
        if answer.status == 401 and answer.url.origin() == URL(f"{scheme}://{api_host(host)}"):
            if kind.lower() == "basic" and login:
                answer = await send(scheme, _basic(login))
            elif kind.lower() == "bearer":
                answer = await self._request_token(source, challenge, login)
                if answer.status == 200:
                    token = _Token.model_validate_json(answer.body)
                    answer = await send(scheme, bearer := f"Bearer {token.token or token.access_token}")
        if answer.status == 200 and (scheme, bearer) != known:
            self._memory.access.put(key, _Access(scheme, bearer), PROOF_SECONDS)
        return answer

    async def _request_token(self, source: Source, challenge: str, login: Login | None) -> _Answer:
        given = {name.lower(): value for name, value in re.findall(r'(\w+)="([^"]*)"', challenge)}
        realm = URL(given.get("realm", ""))
        fields = {"scope": f"repository:{source.repository.partition('/')[2]}:pull"}
        fields |= {"service": given["service"]} if "service" in given else {}
        if login and login.identity_token:
            fields |= {"grant_type": "refresh_token", "refresh_token": login.identity_token}
            return await self._send(source, "POST", realm, data=fields | {"client_id": "emberbox"})
        headers = _authorized(_basic(login) if login else None)
        return await self._send(source, "GET", realm.update_query(fields), headers=headers)

    async def _send(self, source: Source, method: str, url: URL, **options: Any) -> _Answer:
        async with self._session.request(method, url, ssl=not source.insecure, **options) as response:
            body = bytearray()
            async for piece in response.content.iter_any():
                body += piece
                if len(body) > _BODY_LIMIT:
                    raise _UnclearError
            return _Answer(response.status, response.headers, bytes(body), response.url)


def _basic(login: Login) -> str:
    return f"Basic {base64.b64encode(login.pair).decode()}"


def _authorized(authorization: str | None) -> dict[str, str]:
    return {"Authorization": authorization} if authorization else {}

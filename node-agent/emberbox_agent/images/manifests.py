"""Requests manifests over HTTP, since skopeo can neither send a HEAD nor report Retry-After.

Only a manifest or a rate limit is final. After any other response, skopeo tries too, and explains a failure.
"""

import asyncio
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
from emberbox_agent.images.logins import Login, fingerprint
from emberbox_agent.images.proxy import Proxy
from emberbox_agent.images.rate_limits import Method, RateLimits
from emberbox_agent.images.reference import Reference, api_host
from emberbox_agent.images.registries_conf import PullSource
from emberbox_agent.ttl_cache import TtlCache

AUTH_SECONDS = 60
_REQUEST_SECONDS = 30
_BODY_LIMIT = 4 << 20
_CONNECTION_ERRORS = (aiohttp.ClientError, OSError, PullError)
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


class RawManifest(NamedTuple):
    digest: str
    content: bytes | None
    """None after a HEAD."""


class _Response(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes
    url: URL


class _Auth(NamedTuple):
    scheme: str
    bearer: str | None


@dataclass(frozen=True)
class RegistryCache:
    """What the node's pulls have learned from registries. Logins appear only as fingerprints."""

    limits: RateLimits = field(default_factory=RateLimits)
    auth: TtlCache[tuple[PullSource, bytes], _Auth] = field(default_factory=lambda: TtlCache(1024))
    authorized: TtlCache[tuple[str, str, bytes], bool] = field(default_factory=lambda: TtlCache(1024))
    """The repositories and digests whose manifest a login could read a moment ago."""
    manifests: TtlCache[tuple[str, str], bytes] = field(default_factory=lambda: TtlCache(256))


class _InconclusiveError(Exception):
    """skopeo might still get the manifest from this source, so later sources must not be tried."""


class _Connector(aiohttp.BaseConnector):
    """Connects through the pull's proxy, so that it meets the same checks as skopeo."""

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


class ManifestClient:
    def __init__(self, session: aiohttp.ClientSession, cache: RegistryCache) -> None:
        self._session = session
        self._cache = cache
        self._unreachable: set[PullSource] = set()

    @classmethod
    @asynccontextmanager
    async def through(cls, proxy: Proxy, cache: RegistryCache) -> AsyncIterator[Self]:
        async with aiohttp.ClientSession(
            connector=_Connector(proxy),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=_REQUEST_SECONDS),
            headers={"Accept-Encoding": "identity", "User-Agent": "emberbox"},
            auto_decompress=False,
        ) as session:
            yield cls(session, cache)

    async def fetch(
        self, sources: list[PullSource], reference: Reference, login: Login | None, method: Method
    ) -> RawManifest | None:
        """Try each source in turn. Raise if none returns the manifest and one is rate limited."""
        rate_limited = []
        for source in (each for each in sources if each not in self._unreachable):
            try:
                if raw := await self._fetch_from(source, reference, source.filter_login(login), method):
                    return raw
            except RateLimitedError as error:
                rate_limited.append(error)
            except (_InconclusiveError, ValueError):
                return None
            except _CONNECTION_ERRORS as error:
                # skopeo also trusts what is in /etc/containers/certs.d.
                if isinstance(error.__cause__, ssl.SSLError):
                    return None
                self._unreachable.add(source)
        if rate_limited:
            raise min(rate_limited, key=lambda each: each.until)
        return None

    async def _fetch_from(
        self, source: PullSource, reference: Reference, login: Login | None, method: Method
    ) -> RawManifest | None:
        if limit := self._cache.limits.current(source.repository, login, method):
            raise limit
        response = await self._request(source, reference.digest or reference.tag, login, method)
        if response.status == 429:
            raise self._cache.limits.record(
                source.repository, login, method, response.headers.get("Retry-After", "")
            )
        if response.status in (401, 403, 404) or (response.status >= 500 and response.status != 501):
            return None
        if method == "HEAD":
            digest = response.headers.get("Docker-Content-Digest", "")
        else:
            digest = reference.digest_of(response.body)
        is_manifest = response.headers.get("Content-Type", "").partition(";")[0] in _MEDIA_TYPES
        is_wanted = (
            digest == reference.digest if reference.digest else re.fullmatch("sha256:[0-9a-f]{64}", digest)
        )
        if response.status == 200 and is_manifest and is_wanted:
            return RawManifest(digest, response.body if method == "GET" else None)
        if method == "HEAD":
            return await self._fetch_from(source, reference, login, "GET")
        raise _InconclusiveError

    async def _request(
        self, source: PullSource, version: str, login: Login | None, method: Method
    ) -> _Response:
        key, (host, _, name) = (source, fingerprint(login)), source.repository.partition("/")

        async def send(scheme: str, authorization: str | None) -> _Response:
            headers = {"Accept": ", ".join(_MEDIA_TYPES)} | _auth_header(authorization)
            url = URL(f"{scheme}://{api_host(host)}/v2/{name}/manifests/{version}")
            return await self._send(source, method, url, headers=headers)

        scheme, bearer = cached = self._cache.auth.get(key) or _Auth("https", None)
        try:
            response = await send(scheme, bearer)
        except _CONNECTION_ERRORS:
            if not source.insecure or scheme == "http":
                raise
            response = await send(scheme := "http", bearer)
        kind, _, challenge = response.headers.get("WWW-Authenticate", "").partition(" ")
        # Never send the login to a host that we were redirected to.
        if response.status == 401 and response.url.origin() == URL(f"{scheme}://{api_host(host)}"):
            if kind.lower() == "basic" and login:
                response = await send(scheme, f"Basic {login.auth}")
            elif kind.lower() == "bearer":
                response = await self._request_token(source, challenge, login)
                if response.status == 200:
                    token = _Token.model_validate_json(response.body)
                    response = await send(scheme, bearer := f"Bearer {token.token or token.access_token}")
        if response.status == 200 and (scheme, bearer) != cached:
            self._cache.auth.put(key, _Auth(scheme, bearer), AUTH_SECONDS)
        return response

    async def _request_token(self, source: PullSource, challenge: str, login: Login | None) -> _Response:
        parameters = {name.lower(): value for name, value in re.findall(r'(\w+)="([^"]*)"', challenge)}
        realm = URL(parameters.get("realm", ""))
        fields = {"scope": f"repository:{source.repository.partition('/')[2]}:pull"}
        fields |= {"service": parameters["service"]} if "service" in parameters else {}
        if login and login.identity_token:
            fields |= {"grant_type": "refresh_token", "refresh_token": login.identity_token}
            return await self._send(source, "POST", realm, data=fields | {"client_id": "emberbox"})
        headers = _auth_header(f"Basic {login.auth}" if login else None)
        return await self._send(source, "GET", realm.update_query(fields), headers=headers)

    async def _send(self, source: PullSource, method: str, url: URL, **options: Any) -> _Response:
        async with self._session.request(method, url, ssl=not source.insecure, **options) as response:
            body = bytearray()
            async for chunk in response.content.iter_any():
                body += chunk
                if len(body) > _BODY_LIMIT:
                    raise _InconclusiveError
            return _Response(response.status, response.headers, bytes(body), response.url)


def _auth_header(authorization: str | None) -> dict[str, str]:
    return {"Authorization": authorization} if authorization else {}

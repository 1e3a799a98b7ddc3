"""A small client for the API server.

Requests go over aiohttp as plain JSON, which is faster than the official library's generated models and also
carries WebSockets.
"""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any, Self
from urllib.parse import quote, urlencode

import aiohttp

from emberbox_api import retry_after
from emberbox_api.login import Login, LoginError, log_in, renew
from emberbox_api.names import GROUP, ORPHANS, VERSION, Kind

Json = dict[str, Any]

APPLY_PATCH = "application/apply-patch+yaml"
MERGE_PATCH = "application/merge-patch+json"
METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
_REQUEST_TIMEOUT = aiohttp.ClientTimeout(total=30)
_PAGE = 500
_WATCH_SECONDS = 60
_HEARTBEAT_SECONDS = 60
_HANDSHAKE_SECONDS = 150
_HANDSHAKE_TRIES = 2
_RETRIES = 10
"""How often a request is repeated when the server asks for that. client-go does the same."""
_LONGEST_WAIT = 60
"""A server that asks for a longer wait gets no retry, and the caller gets its refusal."""


class KubeError(Exception):
    """A request failed. `status` is the HTTP status, or 0 if there was no answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def resource_path(kind: Kind, namespace: str, name: str | None = None, group: str = GROUP) -> str:
    path = f"/apis/{group}/{VERSION}/namespaces/{segment(namespace)}/{kind.plural}"
    return path if name is None else f"{path}/{segment(name)}"


def orphan_path(namespace: str, name: str | None = None) -> str:
    path = f"/apis/{GROUP}/{VERSION}/namespaces/{segment(namespace)}/{ORPHANS}"
    return path if name is None else f"{path}/{segment(name)}"


def segment(name: str) -> str:
    if name in ("", ".", "..") or "/" in name:
        raise KubeError(400, f"{name!r} is not a name")
    return quote(name, safe="")


class Kube:
    def __init__(self, login: Login) -> None:
        self.namespace, self.host = login.namespace, login.host
        self._login = login
        self._rejected = False
        self._renewal = asyncio.Lock()
        self._has_streamed = False
        self._warming: asyncio.Task[None] | None = None
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), read_bufsize=2 << 20)

    @classmethod
    async def open(cls, kubeconfig: str | None = None, context: str | None = None) -> Self:
        return cls(await _logged_in(log_in(kubeconfig, context)))

    async def close(self) -> None:
        if self._warming:
            self._warming.cancel()
        await self._session.close()

    @classmethod
    @asynccontextmanager
    async def connect(cls, kubeconfig: str | None = None, context: str | None = None) -> AsyncIterator[Self]:
        kube = await cls.open(kubeconfig, context)
        try:
            yield kube
        finally:
            await kube.close()

    async def request(
        self, method: str, path: str, body: object = None, content_type: str = "application/json"
    ) -> Json:
        data = None if body is None else json.dumps(body)
        async with self._respond(method, path, content_type, data=data, timeout=_REQUEST_TIMEOUT) as response:
            answer: Json = await response.json()
            return answer

    async def find(self, path: str) -> Json | None:
        try:
            return await self.request("GET", path)
        except KubeError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return None

    async def follow(self, collection: str, name: str) -> AsyncGenerator[Json | None]:
        """Yield an object as it is now and after each change, or None when it does not exist."""
        selector = {"fieldSelector": f"metadata.name={name}"}
        while True:
            listing = await self.request("GET", f"{collection}?{urlencode(selector)}")
            yield next(iter(listing["items"]), None)
            version = listing["metadata"]["resourceVersion"]
            async with aclosing(self.changes(collection, version, **selector)) as changes:
                async for type, body in changes:
                    yield None if type == "DELETED" else body

    async def pages(self, collection: str, accept: str = "*/*", **query: str) -> AsyncGenerator[Json]:
        token = ""
        while True:
            path = f"{collection}?{urlencode({**query, 'limit': _PAGE, 'continue': token})}"
            async with self._respond("GET", path, accept=accept, timeout=_REQUEST_TIMEOUT) as response:
                page = await response.json()
            yield page
            if not (token := page["metadata"].get("continue")):
                return

    async def changes(self, collection: str, version: str, **query: str) -> AsyncGenerator[tuple[str, Json]]:
        """Yield the type and object of each event after that version, until a new list is needed."""
        timeout = aiohttp.ClientTimeout(connect=30, sock_read=_WATCH_SECONDS + 30)
        query |= {"watch": "true", "timeoutSeconds": str(_WATCH_SECONDS), "allowWatchBookmarks": "true"}
        while True:
            watch = query | {"resourceVersion": version}
            async with self._respond("GET", collection, params=watch, timeout=timeout) as response:
                async for line in response.content:
                    event = json.loads(line)
                    if event["type"] == "ERROR":
                        wait = (event["object"].get("details") or {}).get("retryAfterSeconds", 0)
                        await asyncio.sleep(min(wait, _LONGEST_WAIT))
                        return
                    version = event["object"]["metadata"]["resourceVersion"]
                    if event["type"] != "BOOKMARK":
                        yield event["type"], event["object"]

    async def websocket(self, path: str, message_limit: int) -> aiohttp.ClientWebSocketResponse:
        for _ in range(_HANDSHAKE_TRIES):
            try:
                socket = await self._handshake(path, message_limit)
            except aiohttp.WSServerHandshakeError as error:
                if _retry_after(error.status, error.headers or {}) is not None:
                    raise KubeError(error.status, "the API server is too busy: try again later") from error
                refusal = KubeError(error.status, error.message)
            except (aiohttp.ClientError, TimeoutError) as error:
                raise self._unreachable(error) from error
            else:
                self._keep_warm()
                return socket
            # aiohttp drops the body of a refused handshake. A plain request gets the same refusal, whole,
            # unless its cause has just passed.
            await self.request("GET", path)
        raise refusal

    async def send(
        self, method: str, path: str, headers: Mapping[str, str], **options: Any
    ) -> aiohttp.ClientResponse:
        """Send a request, again if the server asks for that. The caller checks the status, and closes it."""
        retries = _RETRIES
        while True:
            options |= await self._credentials()
            options["headers"] += headers.items()
            try:
                response = await self._session.request(method, self._login.host + path, **options)
            except (aiohttp.ClientError, TimeoutError) as error:
                raise self._unreachable(error) from error
            self._rejected = response.status == HTTPStatus.UNAUTHORIZED
            wait = _retry_after(response.status, response.headers)
            if wait is None or wait > _LONGEST_WAIT or not retries:
                return response
            response.release()
            retries -= 1
            await asyncio.sleep(wait)

    def _keep_warm(self) -> None:
        """A WebSocket uses up its connection. For a client that opens several, the next is made meanwhile."""

        async def connect() -> None:
            with suppress(KubeError):
                await self.request("GET", "/version")

        if self._has_streamed and (not self._warming or self._warming.done()):
            self._warming = asyncio.create_task(connect())
        self._has_streamed = True

    async def _handshake(self, path: str, message_limit: int) -> aiohttp.ClientWebSocketResponse:
        retries = _RETRIES
        while True:
            options = await self._credentials()
            try:
                async with asyncio.timeout(_HANDSHAKE_SECONDS):
                    return await self._session.ws_connect(
                        self._login.host + path,
                        max_msg_size=message_limit,
                        heartbeat=_HEARTBEAT_SECONDS,
                        **options,
                    )
            except aiohttp.WSServerHandshakeError as error:
                wait = _retry_after(error.status, error.headers or {})
                if wait is None or wait > _LONGEST_WAIT or not retries:
                    raise
            retries -= 1
            await asyncio.sleep(wait)

    @asynccontextmanager
    async def _respond(
        self,
        method: str,
        path: str,
        content_type: str = "application/json",
        accept: str = "*/*",
        **options: Any,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        headers = {"Content-Type": content_type, "Accept": accept}
        try:
            async with await self.send(method, path, headers, **options) as response:
                if not response.ok:
                    raise KubeError(response.status, _message(await response.text(errors="replace")))
                yield response
        # A proxy may cut an answer short, and end it as if it were whole.
        except (aiohttp.ClientError, TimeoutError, json.JSONDecodeError, UnicodeDecodeError) as error:
            raise self._unreachable(error) from error

    async def _credentials(self) -> Json:
        async with self._renewal:
            if self._rejected or time.time() >= self._login.renew_at:
                self._login, self._rejected = await _logged_in(renew(self._login)), False
        login = self._login
        return {
            "headers": list(login.headers),
            "ssl": login.tls,
            "proxy": login.proxy,
            "server_hostname": login.server_name,
        }

    def _unreachable(self, error: Exception) -> KubeError:
        host, proxy = self._login.host, self._login.proxy
        route = f" through the proxy {proxy.with_user(None)}" if proxy else ""
        # The text of a proxy's refusal would show its password.
        why = (
            f"{error.status} {error.message}"
            if isinstance(error, aiohttp.ClientHttpProxyError)
            else str(error)
        )
        return KubeError(0, f"no answer from the API server at {host}{route}: {why or 'timed out'}")


def _retry_after(status: int, headers: Mapping[str, str]) -> float | None:
    """The seconds after which the server wants the request again, or None if it does not."""
    is_throttled = status == HTTPStatus.TOO_MANY_REQUESTS
    if not is_throttled and status < HTTPStatus.INTERNAL_SERVER_ERROR:
        return None
    wait = retry_after.seconds(headers.get("Retry-After", ""), datetime.now(UTC))
    return 1 if wait is None and is_throttled else wait


def _message(body: str) -> str:
    try:
        return str(json.loads(body)["message"])
    except (ValueError, KeyError, TypeError):
        return body.strip()


async def _logged_in(attempt: Awaitable[Login]) -> Login:
    try:
        return await attempt
    except LoginError as error:
        raise KubeError(HTTPStatus.UNAUTHORIZED, str(error)) from error

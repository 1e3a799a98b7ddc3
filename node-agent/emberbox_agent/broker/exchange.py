"""One request, from the guest to the server and back. `Session.handle` has the steps.

Every request is parsed and written anew as HTTP/1.1, so the server sees only what was checked.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import ExitStack, suppress
from dataclasses import asdict
from http import HTTPStatus

import h11

from emberbox_agent.broker import masking, models, responses, rules
from emberbox_agent.broker.budget import Budget
from emberbox_agent.broker.channel import TEXT_LIMIT, Binding, Channel, Entry, Terms
from emberbox_agent.broker.errors import RefusedError
from emberbox_agent.broker.rules import Headers
from emberbox_agent.broker.stream import CHUNK, Http1, first_of
from emberbox_agent.broker.upstreams import Upstreams

JSON_LIMIT = 32 << 20
"""Of a body that must be read whole, to check its models."""
_AUDITED_JSON_LIMIT = 1 << 20
"""Of one that is read whole only to note its model."""

_NOT_TO_SERVERS = {b"expect", b"http2-settings", b"sec-websocket-extensions"}
_NOT_WITH_A_VALUE = {b"accept-encoding", *rules.ROUTING}
_SWITCHING = HTTPStatus.SWITCHING_PROTOCOLS
_TAKE_A_BODY = (b"POST", b"PUT", b"PATCH")
_UPGRADE = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]


class Guest(ABC):
    """The guest's side of one request, in either version of HTTP."""

    def __init__(self, head: h11.Request) -> None:
        self.head = head
        self.has_response = False

    @property
    def has_body(self) -> bool:
        fields = dict(self.head.headers)
        return b"transfer-encoding" in fields or int(fields.get(b"content-length", 0)) > 0

    @property
    def wants_websocket(self) -> bool:
        return dict(self.head.headers).get(b"upgrade", b"").lower() == b"websocket" and not self.has_body

    @abstractmethod
    def body(self) -> AsyncIterator[bytes]: ...

    @abstractmethod
    async def respond(self, status: int, headers: Headers) -> None: ...

    @abstractmethod
    async def send(self, data: bytes, is_last: bool = False) -> None: ...

    async def relay_websocket(self, server: Http1, headers: Headers, values: set[bytes]) -> None:
        """Only HTTP/1.1 can ask for one."""
        raise NotImplementedError


class Session:
    """One connection of a guest. It has no `terms` if it is plain HTTP."""

    def __init__(self, channel: Channel, upstreams: Upstreams, budget: Budget, terms: Terms | None) -> None:
        self.terms = terms
        self.has_websocket = False
        self._channel = channel
        self._upstreams = upstreams
        self._budget = budget

    async def handle(self, guest: Guest) -> None:
        # So that no request goes out whose entry could not be delivered.
        await self._channel.wait_for_room()
        entry = Entry(guest.head.method.decode(), rules.path_of(guest.head))
        try:
            with ExitStack() as held:
                held.enter_context(self._budget.request())
                await self._forward(guest, entry, held)
        except RefusedError as refusal:
            if guest.has_response:
                raise ConnectionError from refusal
            self.refused(entry, refusal)
            headers, text = refusal.page(as_json=b"json" in dict(guest.head.headers).get(b"accept", b""))
            await guest.respond(refusal.status, headers)
            await guest.send(b"" if guest.head.method == b"HEAD" else text, is_last=True)
        finally:
            if not entry.status:
                self._audit(entry)

    def refused(self, entry: Entry, refusal: RefusedError) -> None:
        entry.status, entry.refusal = int(refusal.status), str(refusal)
        self._audit(entry)

    async def _forward(self, guest: Guest, entry: Entry, held: ExitStack) -> None:
        head, terms, body = guest.head, self.terms, guest.body()
        host = rules.host_of(head, 443 if terms else 80)
        headers, values = rules.without(head.headers.raw_items(), _NOT_TO_SERVERS), set[bytes]()
        if terms:
            used, judging = rules.authorize(head, headers, terms)
            entry.credentials = ",".join(each.name for each in used)
            body = await self._check_models(guest, body, _model_limits(terms, judging), entry, held)
            headers, encoded = rules.inject(rules.without(headers, _NOT_WITH_A_VALUE), used)
            headers.append((b"Accept-Encoding", b"identity"))
            values.update(encoded, (each.value.encode() for each in terms.bindings if each.value))
        if guest.wants_websocket:
            headers, self.has_websocket = headers + _UPGRADE, True
        # A server that ignores such a body would take it for another request, which nothing has checked.
        elif guest.has_body and head.method not in _TAKE_A_BODY:
            headers.append((b"Connection", b"close"))

        async with self._upstreams.lease(host) as server:
            request = h11.Request(method=head.method, target=head.target, headers=headers)
            await first_of(_upload(server, request, body), self._answer(server, guest, entry, values))

    async def _check_models(
        self,
        guest: Guest,
        body: AsyncIterator[bytes],
        limits: dict[str, list[str]],
        entry: Entry,
        held: ExitStack,
    ) -> AsyncIterator[bytes]:
        """Note the request's model, and refuse any that a limit leaves out. Return the body, unread."""
        fields = dict(guest.head.headers)
        length = int(fields.get(b"content-length", JSON_LIMIT if guest.has_body else 0))
        is_json = fields.get(b"content-type", b"").startswith(b"application/json")
        if not limits and not (is_json and length <= _AUDITED_JSON_LIMIT):
            return body
        rule = next(iter(limits), "")
        if limits and guest.wants_websocket:
            raise RefusedError(f"{rule} cannot check a WebSocket's messages")
        too_large = RefusedError(f"{rule} can check a body of up to {JSON_LIMIT >> 20} MiB")
        if length > JSON_LIMIT:
            raise too_large
        content, take = bytearray(), held.enter_context(self._budget.memory())
        async for chunk in body:
            take(len(chunk))
            content += chunk
            if len(content) > JSON_LIMIT:
                raise too_large
        try:
            named = models.named(guest.head, content)
        except ValueError as error:
            if limits:
                raise RefusedError(f"{rule} cannot check the request, since {error}") from error
            named = []
        entry.model = ",".join(dict.fromkeys(named))
        for rule, patterns in limits.items():
            models.require_allowed(named, patterns, rule)
        return _in_chunks(content)

    async def _answer(self, server: Http1, guest: Guest, entry: Entry, values: set[bytes]) -> None:
        try:
            response = await server.receive()
            while isinstance(response, h11.InformationalResponse) and response.status_code != _SWITCHING:
                response = await server.receive()
        except (OSError, h11.ProtocolError):
            response = None
        if not isinstance(response, h11.Response | h11.InformationalResponse):
            raise RefusedError("the server gave no valid answer", HTTPStatus.BAD_GATEWAY)
        headers, is_compressed = responses.head_for_guest(response, guest.head, values)
        entry.status = response.status_code
        self._audit(entry)
        if response.status_code == _SWITCHING:
            return await guest.relay_websocket(server, headers + _UPGRADE, values)
        await guest.respond(response.status_code, headers)
        masker = masking.Masker(values)
        async for data in responses.body(server, is_compressed):
            await guest.send(masker.feed(data))
        # A server that has turned a request down may not have read its body, and would take it for the next.
        if guest.has_body and response.status_code >= HTTPStatus.MULTIPLE_CHOICES:
            server.state.send_failed()
        return await guest.send(masker.feed(b"", is_last=True), is_last=True)

    def _audit(self, entry: Entry) -> None:
        fields = {name: v[:TEXT_LIMIT] if isinstance(v, str) else v for name, v in asdict(entry).items()}
        if self.terms or entry.refusal:
            self._channel.send({"entry": fields})


def _model_limits(terms: Terms, judging: list[Binding]) -> dict[str, list[str]]:
    limits = {f"credentials[{each.name}].models": each.models for each in judging}
    limits["the namespace's annotation emberbox.dev/credential-models"] = terms.models
    return {rule: patterns for rule, patterns in limits.items() if patterns is not None}


async def _upload(server: Http1, request: h11.Request, body: AsyncIterator[bytes]) -> None:
    """Ends only if the guest fails. A server may answer without reading all, and that answer must count."""

    async def send(event: h11.Event) -> bool:
        with suppress(OSError):
            await server.send(event)
            return True
        server.state.send_failed()
        return False

    if await send(request):
        async for chunk in body:
            if not await send(h11.Data(chunk)):
                break
        else:
            await send(h11.EndOfMessage())
    await asyncio.Event().wait()


async def _in_chunks(content: bytearray) -> AsyncIterator[bytes]:
    for at in range(0, len(content), CHUNK):
        yield bytes(content[at : at + CHUNK])

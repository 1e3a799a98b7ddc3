"""One sandbox's credentials, as its node has them. The values are only ever in memory."""

import asyncio
import zlib
from collections.abc import Callable
from datetime import UTC, datetime
from ipaddress import IPv4Address

from emberbox_agent.broker.channel import Binding, Route, Terms
from emberbox_agent.network.audit import Audit
from emberbox_agent.network.rulesets import STAND_INS
from emberbox_api.credentials import VALUE, Credential
from emberbox_node.wire import Bindings

_RESOLVED_LIMIT = 256


class Credentials:
    def __init__(self, namespace: str, audit: Audit) -> None:
        self.namespace = namespace
        self.audit = audit
        self.watchers: set[Callable[[], None]] = set()
        """Called after each change."""
        self._wanted: list[Credential] = []
        self._bindings: Bindings | None = None
        self._expiry: asyncio.TimerHandle | None = None
        self._resolved: dict[IPv4Address, str] = {}

    @property
    def stamp(self) -> str | None:
        return self._bindings.stamp if self._bindings else None

    def want(self, wanted: list[Credential]) -> None:
        """Follow the spec. One that it no longer has is revoked at once."""
        self._wanted = wanted
        self.bind(self._bindings if wanted else None)

    def bind(self, bindings: Bindings | None) -> None:
        if self._expiry:
            self._expiry.cancel()
        self._bindings = bindings if bindings and bindings.credentials else None
        if self._bindings:
            left = self._bindings.expires_at - datetime.now(UTC)
            self._expiry = asyncio.get_running_loop().call_later(left.total_seconds(), self.bind, None)
        for watcher in list(self.watchers):
            watcher()

    def covers(self, host: str) -> bool:
        return "*" not in host and any(each.covers(host) for each in self._wanted)

    def terms(self, host: str) -> Terms | None:
        """None until the operator has sent the values."""
        bindings, names = self._bindings, {each.name for each in self._wanted}
        if not bindings or bindings.expires_at < datetime.now(UTC) or not self.covers(host):
            return None
        if not (bound := [each for each in bindings.credentials if each.name in names and each.covers(host)]):
            return None
        if why := bindings.namespace_rules.why_not(host):
            return Terms(host, bindings.identity, [], refusal=why)
        usable = [_binding(each, bindings.values.get(each.name)) for each in bound]
        return Terms(host, bindings.identity, usable, models=bindings.namespace_rules.models_at(host))

    async def wait_for_terms(self, host: str) -> Terms:
        changed = asyncio.Event()
        self.watchers.add(changed.set)
        try:
            while not (terms := self.terms(host)):
                changed.clear()
                await changed.wait()
            return terms
        finally:
            self.watchers.remove(changed.set)

    def resolve(self, host: str) -> IPv4Address:
        """Return the address that the guest gets for a covered host."""
        self._resolved[address := _stand_in(host)] = host
        if len(self._resolved) > _RESOLVED_LIMIT:
            del self._resolved[next(iter(self._resolved))]
        return address

    def host_at(self, address: IPv4Address) -> str | None:
        named = (host for each in self._wanted for host in each.hosts if _stand_in(host) == address)
        return self._resolved.get(address) or next(named, None)


def _stand_in(host: str) -> IPv4Address:
    """The same on every node, so that what a guest has cached is still right after a move or in a fork."""
    return STAND_INS[zlib.crc32(host.encode()) % STAND_INS.num_addresses]


def _binding(credential: Credential, value: str | None) -> Binding:
    return Binding(
        name=credential.name,
        header=credential.header,
        placeholder=credential.placeholder,
        value=value,
        set_to=credential.set_to.split(VALUE) if credential.set_to else None,
        allow=None if credential.allow is None else [Route(**dict(each)) for each in credential.allow],
        models=credential.models,
    )

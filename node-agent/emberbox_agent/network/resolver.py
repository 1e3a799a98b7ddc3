"""A guest's DNS server. It forwards nothing: it makes its own queries, and builds its own answers.

An answer has only records of the name and type that were asked for: no aliases, and no other section.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

import dns.asyncresolver
import dns.exception
import dns.flags
import dns.message
import dns.name
import dns.nameserver
import dns.opcode
import dns.rdatatype
import dns.resolver
import dns.rrset
from dns.rcode import Rcode
from dns.rdataclass import RdataClass
from dns.rdatatype import RdataType

from emberbox_agent.network.credentials import Credentials
from emberbox_agent.network.policy import Policy
from emberbox_agent.network.refusals import ABSENT_OR_INTERNAL, NOT_ALLOWED, Refusals
from emberbox_agent.network.rulesets import DNS_PORT
from emberbox_agent.network.visibility import TYPES, Visibility

QUERY_LIMIT = 1232
_LOOKUP_SECONDS = 8
_LOOKUPS_AT_ONCE = 64
_PLAIN_UDP_LIMIT = 512


class UnresolvedError(Exception):
    def __init__(self, code: Rcode, why: str) -> None:
        super().__init__(why)
        self.code = code


def upstream(servers: Sequence[str]) -> dns.asyncresolver.Resolver:
    """A resolver for these servers, or else the node's. It has no cache, which would leak between tenants."""
    try:
        resolver = dns.asyncresolver.Resolver(configure=not servers)
    except dns.resolver.NoResolverConfiguration:
        resolver = dns.asyncresolver.Resolver(configure=False)
    if servers:
        parts = (each.partition(":") for each in servers)
        resolver.nameservers = [
            dns.nameserver.Do53Nameserver(address, int(port or DNS_PORT)) for address, _, port in parts
        ]
    resolver.lifetime = _LOOKUP_SECONDS
    return resolver


class Resolver:
    def __init__(
        self,
        policy: Callable[[], Policy],
        credentials: Callable[[], Credentials],
        upstream: Callable[[], dns.asyncresolver.Resolver],
        refusals: Refusals,
    ) -> None:
        self._policy = policy
        self._credentials = credentials
        self._upstream = upstream
        self._refusals = refusals
        self._lookups = asyncio.Semaphore(_LOOKUPS_AT_ONCE)

    async def answer(self, wire: bytes, over_udp: bool) -> bytes | None:
        """Return the response to a DNS message, or None if it is not a query."""
        try:
            query = dns.message.from_wire(wire, question_only=True, ignore_trailing=True)
            response = dns.message.make_response(query, recursion_available=True)
        except dns.exception.DNSException:
            return None
        classes = [each.rdclass for each in query.question]
        try:
            if query.opcode() != dns.opcode.QUERY or classes != [RdataClass.IN]:
                raise UnresolvedError(Rcode.NOTIMP, "not a plain query")
            response.answer = await self._records(query.question[0].name, query.question[0].rdtype)
        except UnresolvedError as error:
            response.set_rcode(error.code)
        return response.to_wire(max_size=_PLAIN_UDP_LIMIT if over_udp else 0xFFFF, prefer_truncation=True)

    async def addresses(self, host: str, protocol: str) -> tuple[list[str], int]:
        """Return the host's addresses that are not on the node's deny list, and their TTL."""
        async with self._lookup(host) as visible:
            usable, ttl = await visible.addresses(dns.name.from_text(host))
        if not usable:
            raise self._absent(host, protocol)
        return list(map(str, usable)), ttl

    async def _records(self, name: dns.name.Name, type: RdataType) -> list[dns.rrset.RRset]:
        policy, host = self._policy(), name.to_text(omit_final_dot=True).lower()
        if policy.is_closed and not policy.allows_host(host):
            self._refusals.record("dns", host, NOT_ALLOWED)
            # Not REFUSED, which musl treats as no answer and waits out.
            raise UnresolvedError(Rcode.NXDOMAIN, "not allowed")
        # These types would lead a client to the host's own address, past the broker.
        if self._credentials().covers(host) and type in (RdataType.A, RdataType.HTTPS, RdataType.SVCB):
            if type is not RdataType.A:
                return []
            _, ttl = await self.addresses(host, "dns")
            stand_in = str(self._credentials().resolve(host))
            return [dns.rrset.from_text(name, ttl, RdataClass.IN, type, stand_in)]
        # Look up only A records, or a closed sandbox could leak data in its choice of types.
        if policy.is_closed:
            if type is not RdataType.A:
                return []
            addresses, ttl = await self.addresses(host, "dns")
            return [dns.rrset.from_text_list(name, ttl, RdataClass.IN, type, addresses)]
        if dns.rdatatype.is_metatype(type):
            raise UnresolvedError(Rcode.SERVFAIL, "not a type of record")
        # This includes AAAA, since guests have no IPv6.
        if type is not RdataType.A and type not in TYPES:
            return []
        async with self._lookup(host) as visible:
            found = await visible.records(name.canonicalize(), type)
        if not found:
            raise self._absent(host, "dns")
        records, ttl = found
        return [dns.rrset.from_rdata_list(name, ttl, records)] if records else []

    def _absent(self, host: str, protocol: str) -> UnresolvedError:
        """Refuse a missing name and an internal one alike, so that no tenant learns which names exist."""
        self._refusals.record(protocol, host, ABSENT_OR_INTERNAL)
        return UnresolvedError(Rcode.NXDOMAIN, f"{host} has no address outside the node's deny list")

    @asynccontextmanager
    async def _lookup(self, host: str) -> AsyncIterator[Visibility]:
        if self._lookups.locked():
            # Leave out the name, or a flood of lookups would fill the list.
            self._refusals.record("dns", "lookup", f"the limit of {_LOOKUPS_AT_ONCE} at once")
            raise UnresolvedError(Rcode.SERVFAIL, f"{_LOOKUPS_AT_ONCE} lookups are under way")
        try:
            async with self._lookups, asyncio.timeout(_LOOKUP_SECONDS):
                yield Visibility(self._upstream(), self._policy())
        except (dns.exception.DNSException, TimeoutError) as error:
            if self._credentials().covers(host):
                self._refusals.record("dns", host, "the node's own resolver, which gives no answer")
            raise UnresolvedError(Rcode.SERVFAIL, f"the node cannot resolve {host}") from error

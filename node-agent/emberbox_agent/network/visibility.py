"""Decides which DNS names and records a guest may see, of all that the node's resolvers know.

A name is public if it has an address outside the node's deny list. A name with no address, such as
`_dmarc.example.com`, is public if its zone has a name server with such an address. Every other name must
appear not to exist, even as the target of a public record, since a tenant can publish records too.
"""

from collections.abc import Iterator
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network, IPv6Address
from itertools import count, takewhile

import dns.asyncresolver
import dns.exception
import dns.name
import dns.resolver
from dns.name import Name
from dns.rdata import Rdata
from dns.rdatatype import RdataType
from dns.rdtypes.svcbbase import ParamKey, SVCBBase
from dns.resolver import Answer
from dns.reversename import ipv4_reverse_domain, ipv6_reverse_domain

from emberbox_agent.network.policy import Policy

_LOOKUP_LIMIT = 100
_TARGET_FIELDS = {
    **dict.fromkeys(("CNAME", "DNAME", "HTTPS", "NS", "PTR", "SRV", "SVCB"), "target"),
    "MX": "exchange",
    "NAPTR": "replacement",
    "SOA": "mname",
}
TYPES = {
    RdataType[each]
    for each in (
        *_TARGET_FIELDS,
        *("CAA", "CERT", "DNSKEY", "DS", "LOC", "OPENPGPKEY", "SMIMEA", "SPF", "SSHFP", "TLSA", "TXT", "URI"),
    )
}
"""The types that are served besides A. Others could leak names, as NSEC lists a name's neighbours."""
# Never public, although a cloud's private zone can list public name servers.
_PRIVATE_DOMAINS = [
    dns.name.from_text(each)
    for each in (
        *("corp", "home", "home.arpa", "internal", "intranet"),
        *("lan", "local", "localdomain", "private"),
    )
]


class Visibility:
    """The lookups behind one query from a guest. Its methods raise dnspython's errors."""

    def __init__(self, upstream: dns.asyncresolver.Resolver, policy: Policy) -> None:
        self._upstream = upstream
        self._policy = policy
        self._lookups = count(1)
        self._answers: dict[tuple[Name, RdataType], Answer | None] = {}

    async def addresses(self, name: Name) -> tuple[list[Rdata], int]:
        """Return the name's addresses that are not on the node's deny list, and their TTL."""
        if (found := await self._query(name, RdataType.A)) is None:
            return [], 0
        usable = [each for each in found if not self._policy.forbids(IPv4Address(str(each)))]
        return usable, found.chaining_result.minimum_ttl

    async def records(self, name: Name, type: RdataType) -> tuple[list[Rdata], int] | None:
        """Return the visible records and their TTL, or None if the name must appear not to exist."""
        if await self._is_absent_or_internal(name):
            return None
        is_public = await self._is_public(name)
        if type is RdataType.A:
            return await self.addresses(name) if is_public else None
        if not is_public and type not in (RdataType.MX, RdataType.SRV):
            return None
        if (found := await self._query(name, type)) is None:
            return None
        if is_public:
            visible = [kept for each in found if (kept := await self._filtered(each))]
        else:
            # Like an alias, these only lead to a host that the guest may reach.
            visible = [each for each in found if await self._is_reachable(_target(each) or dns.name.root)]
        return (visible, found.chaining_result.minimum_ttl) if visible or is_public else None

    async def _filtered(self, record: Rdata) -> Rdata | None:
        """Return the record as the guest may see it, or None if it would reveal something internal."""
        if isinstance(record, SVCBBase) and not all(map(self._is_public_address, _hints(record))):
            return None
        if (target := _target(record)) is None:
            return record
        with suppress(dns.resolver.NoNameservers):
            if not await self._is_absent_or_internal(target) and await self._is_public(target):
                return record
        # Public zones often have a hidden primary, and programs find a name's zone by its SOA.
        is_soa = record.rdtype is RdataType.SOA
        return record.replace(mname=dns.name.root, rname=dns.name.root) if is_soa else None

    async def _is_absent_or_internal(self, name: Name) -> bool:
        if self._is_internal_reverse(name) or (found := await self._query(name, RdataType.A)) is None:
            return True
        if any(map(self._is_internal_reverse, _aliases(found))):
            return True
        addresses = list(found) or list(await self._query(name, RdataType.AAAA) or ())
        return bool(addresses) and not any(self._is_public_address(str(each)) for each in addresses)

    async def _is_public(self, name: Name) -> bool:
        """Whether a name that exists is public."""
        if (found := await self._query(name, RdataType.A)) is None or found.rrset:
            return await self._is_reachable(name)
        for each in _aliases(found):
            if not await self._is_in_public_zone(each):
                return False
        return True

    async def _is_in_public_zone(self, name: Name) -> bool:
        if name == dns.name.root or ((network := _reverse_network(name)) and network.num_addresses == 1):
            return True
        if any(map(name.is_subdomain, _PRIVATE_DOMAINS)):
            return False
        with suppress(dns.resolver.NoNameservers):
            for zone in (name.split(depth)[1] for depth in range(len(name), 1, -1)):
                if (servers := await self._query(zone, RdataType.NS)) is None:
                    continue
                if servers.canonical_name == zone and (servers.rrset or _is_apex(servers)):
                    for server in servers:
                        if await self._is_reachable(server.target):
                            return True
                    return False
                if await self._is_absent_or_internal(zone):
                    return False
        return False

    async def _is_reachable(self, name: Name) -> bool:
        with suppress(dns.resolver.NoNameservers):
            return bool((await self.addresses(name))[0])
        return False

    def _is_public_address(self, text: str) -> bool:
        return IPv6Address(text).is_global if ":" in text else not self._policy.forbids(IPv4Address(text))

    def _is_internal_reverse(self, name: Name) -> bool:
        """Whether it is the reverse name of a denied address. All of IPv6 counts, since guests have none."""
        network = _reverse_network(name)
        return name.is_subdomain(ipv6_reverse_domain) or bool(
            network and any(map(network.subnet_of, self._policy.forbidden))
        )

    async def _query(self, name: Name, type: RdataType) -> Answer | None:
        """Query upstream, once for each name and type. Return None if there is no such name."""
        if (name, type) not in self._answers:
            if next(self._lookups) > _LOOKUP_LIMIT:
                raise dns.exception.TooBig
            try:
                self._answers[name, type] = await self._upstream.resolve(name, type, raise_on_no_answer=False)
            except dns.resolver.NXDOMAIN:
                self._answers[name, type] = None
        return self._answers[name, type]


def _target(record: Rdata) -> Name | None:
    field = _TARGET_FIELDS.get(record.rdtype.name)
    return name if field and (name := getattr(record, field)) != dns.name.root else None


def _hints(record: SVCBBase) -> Iterator[str]:
    for key in (ParamKey.IPV4HINT, ParamKey.IPV6HINT):
        yield from getattr(record.params.get(key), "addresses", ())


def _aliases(answer: Answer) -> list[Name]:
    """Each name on the way to the answer, from the one that was asked for."""
    return [*(each.name for each in answer.chaining_result.cnames), answer.canonical_name]


def _is_apex(empty: Answer) -> bool:
    return any((each.rdtype, each.name) == (RdataType.SOA, empty.qname) for each in empty.response.authority)


def _reverse_network(name: Name) -> IPv4Network | None:
    """The addresses that a name under in-addr.arpa stands for."""
    if not name.is_subdomain(ipv4_reverse_domain):
        return None
    labels = name.relativize(ipv4_reverse_domain).labels[::-1][:4]
    octets = bytes(map(int, takewhile(lambda label: label.isdigit() and int(label) < 256, labels)))
    return IPv4Network((octets.ljust(4, b"\0"), 8 * len(octets)))

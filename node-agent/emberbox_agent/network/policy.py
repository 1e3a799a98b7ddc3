"""A sandbox's egress rules combined with its node's deny list, as the ruleset and the proxy use them."""

import re
from ipaddress import IPv4Address, IPv4Network, collapse_addresses

from emberbox_api.network import DOMAIN_PATTERN, EVERYTHING, Egress, ranges_of

_NAME_LIMIT = 253


class Policy:
    def __init__(self, egress: Egress, forbidden: list[IPv4Network]) -> None:
        """`forbidden` is the node's deny list."""
        self.egress = egress
        self.forbidden = forbidden
        # Only parsed addresses reach a ruleset, so a spec cannot inject nft commands.
        self.allowed = ranges_of(egress.allow_out or ())
        self.denied = ranges_of(egress.deny_out or ()) if egress.allow_internet_access else [EVERYTHING]
        self.domains = {each.lower() for each in egress.allow_out or () if re.fullmatch(DOMAIN_PATTERN, each)}
        self.is_closed = list(collapse_addresses(self.denied + forbidden)) == [EVERYTHING]

    def forbids(self, address: IPv4Address) -> bool:
        return _contains(self.forbidden, address)

    def permits(self, address: IPv4Address) -> bool:
        return not self.forbids(address) and (
            _contains(self.allowed, address) or not _contains(self.denied, address)
        )

    def may_look_up(self, host: str) -> bool:
        return self.allows_host(host) if self.is_closed else _is_name(host)

    def allows_host(self, host: str) -> bool:
        """Whether this lower-case name matches a domain in `allowOut`."""
        if not _is_name(host):
            return False
        labels = host.split(".")
        wildcards = (".".join(("*", *labels[start:])) for start in range(1, len(labels)))
        return not self.domains.isdisjoint((host, *wildcards))


def _is_name(host: str) -> bool:
    return len(host) <= _NAME_LIMIT and not host.startswith("*") and bool(re.fullmatch(DOMAIN_PATTERN, host))


def _contains(ranges: list[IPv4Network], address: IPv4Address) -> bool:
    return any(address in each for each in ranges)

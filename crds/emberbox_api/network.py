"""What a sandbox may reach, who may reach it, and how fast its devices go."""

import re
from collections.abc import Iterable, Iterator
from ipaddress import IPv4Network, collapse_addresses
from typing import Annotated

from pydantic import ConfigDict, Field
from pydantic.config import JsonDict

from emberbox_api.schema import Model, rule, rules
from emberbox_api.sizes import size_schema

ENTRY_LIMIT = 256
EVERYTHING = IPv4Network("0.0.0.0/0")
INTERNAL_RANGES = [
    IPv4Network(each)
    for each in (
        *("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16"),
        # Clouds keep metadata and host services in these too.
        *("192.0.0.0/24", "198.18.0.0/15", "168.63.129.16/32"),
    )
]
"""A node's default deny list."""

_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_LABEL_END = "([-_a-zA-Z0-9]{0,61}[a-zA-Z0-9])?"
ADDRESS_PATTERN = f"^({_OCTET}[.]){{3}}{_OCTET}(/(3[0-2]|[12]?[0-9]))?$"
# The last label begins with a letter, so that a mistyped address is never taken for a name.
DOMAIN_PATTERN = f"^([*][.])?([_a-zA-Z0-9]{_LABEL_END}[.])*[a-zA-Z]{_LABEL_END}$"


def ranges_of(entries: Iterable[str]) -> list[IPv4Network]:
    """The IPv4 addresses and ranges among the entries, merged."""
    given = (IPv4Network(each, strict=False) for each in entries if re.fullmatch(ADDRESS_PATTERN, each))
    return list(collapse_addresses(given))


def _cel_is_address(value: str) -> str:
    return f"{value}.matches('{ADDRESS_PATTERN}')"


def _cel_is_domain(value: str) -> str:
    return f"{value}.matches('{DOMAIN_PATTERN}')"


def _entry(*validations: JsonDict) -> object:
    return Field(max_length=253, json_schema_extra=rules(*validations))


_Allowed = Annotated[
    str,
    _entry(
        rule(
            f"{_cel_is_address('self')} || {_cel_is_domain('self')}",
            "give an IPv4 address, a range such as 192.0.2.0/24, or a domain such as example.com or"
            " *.example.com, with no scheme, port or path. IPv6 cannot be allowed",
        )
    ),
]
_Denied = Annotated[
    str,
    _entry(
        rule(
            f"!{_cel_is_domain('self')}",
            "a domain cannot be denied, since its addresses would stay open: deny 0.0.0.0/0, and list what"
            " is wanted in allowOut",
        ),
        rule(
            f"{_cel_is_address('self')} || {_cel_is_domain('self')}"
            " || (self.contains(':') && (isIP(self) || isCIDR(self)))",
            "give an address, or a range such as 192.0.2.0/24",
        ),
    ),
]
_DOMAINS_RESTRICT = rule(
    f"!has(self.allowOut) || !self.allowOut.exists(each, {_cel_is_domain('each')})"
    " || !has(self.allowInternetAccess) || !self.allowInternetAccess"
    " || (has(self.denyOut) && self.denyOut.exists(each, !each.contains(':')))",
    "domains restrict nothing while all else is allowed: set allowInternetAccess to false, or add 0.0.0.0/0"
    " to denyOut",
    ".allowOut",
)


class _Section(Model):
    """Keeps unknown fields, so that they can be refused. Dropping a misspelled rule could open access."""

    model_config = ConfigDict(extra="allow")

    def unknown_fields(self) -> Iterator[str]:
        yield from self.model_extra or ()
        for name, value in self:
            if isinstance(value, _Section):
                yield from (f"{name}.{each}" for each in value.unknown_fields())


class Egress(_Section):
    """What the guest may reach. The first that applies decides: the node's deny list, allowOut, denyOut,
    allowInternetAccess. A fork or restore inherits each field that it leaves out."""

    model_config = ConfigDict(json_schema_extra=rules(_DOMAINS_RESTRICT))

    allow_internet_access: bool | None = None
    """Whether an address that no list names may be reached. Left out, it is false if allowOut does more
    than make exceptions to denyOut, and otherwise the source's, or true."""
    allow_out: Annotated[list[_Allowed], Field(max_length=ENTRY_LIMIT)] | None = None
    """IPv4 addresses and ranges, on any port. Domains, exact or as *.example.com, on ports 80 and 443."""
    deny_out: Annotated[list[_Denied], Field(max_length=ENTRY_LIMIT)] | None = None
    """Addresses and ranges. In a fork or restore they add to the source's."""

    def resolved(self, inherited: "Egress | None" = None) -> "Egress":
        """Return these rules merged over a source's, with allowInternetAccess made explicit."""
        base = inherited or OPEN
        deny_out = list(dict.fromkeys([*(base.deny_out or ()), *(self.deny_out or ())]))
        denied = ranges_of(self.deny_out or ())
        is_open, allow_out = self.allow_internet_access, self.allow_out
        if is_open is None:
            closes = allow_out is not None and not _are_exceptions(allow_out, denied)
            is_open = bool(base.allow_internet_access) and not closes
        # With nothing denied a source's list has no effect, and the schema would refuse its domains.
        if allow_out is None and base.allow_out is not None and (ranges_of(deny_out) or not is_open):
            allow_out = _without(base.allow_out, denied)
        return self.model_copy(
            update={
                "allow_internet_access": is_open,
                "allow_out": allow_out,
                "deny_out": deny_out or self.deny_out,
            }
        )


OPEN = Egress.model_construct(allow_internet_access=True)
CLOSED = Egress.model_construct(allow_internet_access=False)


def _without(allow_out: list[str], denied: list[IPv4Network]) -> list[str]:
    """allowOut comes before denyOut, so what a copy denies must be cut out of the list that it inherits."""
    if denied == [EVERYTHING]:
        return []
    kept = []
    for entry in allow_out:
        whole = parts = ranges_of([entry])
        for cut in denied:
            left = (part for part in parts if not part.subnet_of(cut))
            parts = [
                each
                for part in left
                for each in (part.address_exclude(cut) if cut.subnet_of(part) else [part])
            ]
        kept += [entry] if parts == whole else list(map(str, sorted(parts)))
    return kept


def _are_exceptions(allow_out: list[str], denied: list[IPv4Network]) -> bool:
    """Whether the list only opens parts of what is denied. A domain's addresses could be anywhere."""
    return (
        bool(allow_out)
        and all(re.fullmatch(ADDRESS_PATTERN, entry) for entry in allow_out)
        and all(any(each.subnet_of(other) for other in denied) for each in ranges_of(allow_out))
    )


class Ingress(_Section):
    """Requests that come through the gateway."""

    allow_public_traffic: bool = False
    """Serve requests that do not have the sandbox's token."""
    auto_resume: bool = False
    """Let requests and commands wake the sandbox when it has expired, and keep it awake."""


class Network(_Section):
    """A change applies at once. A fork or restore has its source's ingress, unless it gives its own."""

    egress: Egress | None = None
    ingress: Ingress | None = None

    def over(self, inherited: "Network | None") -> "Network":
        base = inherited or Network()
        return self.model_copy(
            update={
                "egress": self.egress or base.egress or OPEN,
                "ingress": self.ingress or base.ingress or Ingress(),
            }
        )


_Rate = Annotated[str, size_schema("64Ki", "100Gi")]


class RateLimits(Model):
    """A change applies at once. A fork or restore that leaves this out has its source's."""

    network_bytes_per_second: _Rate | None = None
    """Through the guest's network interface, in each direction."""
    disk_bytes_per_second: _Rate | None = None
    """To and from the writable disk, and separately from the image."""
    disk_operations_per_second: Annotated[int, Field(ge=10, le=10_000_000)] | None = None
    """Requests to the writable disk, and separately to the image."""

"""The cluster's public addresses, which agents must deny to guests. They know the private ranges already."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from contextlib import aclosing
from http import HTTPStatus
from ipaddress import IPv4Network, collapse_addresses

from emberbox_api.kube import Json, Kube, KubeError
from emberbox_api.network import INTERNAL_RANGES, ranges_of
from emberbox_node.wire import ClusterAddresses

log = logging.getLogger(__name__)

_ENDPOINT_SLICES = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices"
_API_SERVER = "/kubernetes"
"""The owner of the API server's addresses. The other owners are nodes, whose names have no slash."""
_RETRY_SECONDS = 1
_REFUSAL_LIMIT = 30
"""How many 403s are retried at the start, since an installation may still be creating the roles."""


def of_node(node: Json) -> list[str]:
    own = [each["address"] for each in node.get("status", {}).get("addresses", ())]
    return [*own, *node.get("spec", {}).get("podCIDRs", ())]


def _public(entries: Iterable[str]) -> list[IPv4Network]:
    return [each for each in ranges_of(entries) if not any(map(each.subnet_of, INTERNAL_RANGES))]


class Addresses:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self.is_complete = asyncio.Event()
        """Set once the API server's addresses are known."""
        self._on_change = on_change
        self._by_owner: dict[str, list[IPv4Network]] = {}
        self._merged: ClusterAddresses | None = None

    @property
    def public(self) -> ClusterAddresses:
        if not self._merged:
            ranges = (each for owned in self._by_owner.values() for each in owned)
            self._merged = ClusterAddresses(ranges=list(collapse_addresses(ranges)))
        return self._merged

    def set(self, owner: str, entries: Iterable[str]) -> None:
        before = self._by_owner.pop(owner, [])
        if after := _public(entries):
            self._by_owner[owner] = after
        if after != before:
            self._merged = None
            self._on_change()

    async def follow_api_server(self, kube: Kube) -> None:
        """Watch the API server's endpoints. Raise if they can never be read, since all reconciles wait."""
        refusals = 0
        while True:
            try:
                async with aclosing(kube.follow(_ENDPOINT_SLICES, "kubernetes")) as versions:
                    async for body in versions:
                        endpoints = (body or {}).get("endpoints") or ()
                        self.set(
                            _API_SERVER, (address for each in endpoints for address in each["addresses"])
                        )
                        self.is_complete.set()
            except KubeError as error:
                refusals += error.status == HTTPStatus.FORBIDDEN
                if refusals > _REFUSAL_LIMIT and not self.is_complete.is_set():
                    raise
                log.warning("cannot read the API server's endpoints: %s", error)
                await asyncio.sleep(_RETRY_SECONDS)

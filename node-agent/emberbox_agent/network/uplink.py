"""Each VM's way out: a veth pair from its namespace to the node's, and the policy that guards it.

An interface on the node is named after its address. So the kernel keeps the record of which are taken, for
this agent, the next, and any other on the same machine.
"""

import asyncio
import os
import threading
from contextlib import suppress
from ipaddress import IPv4Interface, IPv4Network, collapse_addresses

from emberbox_agent.errors import AgentError
from emberbox_agent.network import firewall, flows, links, listeners, namespace, refusals, resolver, rulesets
from emberbox_agent.network.listeners import Listeners
from emberbox_agent.network.policy import Policy
from emberbox_agent.network.proxy import Proxy
from emberbox_agent.network.refusals import Refusal, Refusals
from emberbox_agent.network.rulesets import NODE_PREFIX, UPLINK
from emberbox_agent.programs import ProgramError, run_here
from emberbox_agent.settings import Settings
from emberbox_api.network import CLOSED, Egress
from emberbox_api.status import Reason

_NEVER = [*map(IPv4Network, ("0.0.0.0/8", "127.0.0.0/8", "224.0.0.0/3")), namespace.TAP_INTERFACE.network]
# A new namespace starts with the node's values.
_SETTINGS = {
    "ipv4/ip_forward": 1,
    "ipv4/conf/all/accept_source_route": 0,
    "ipv4/conf/all/route_localnet": 0,
    # Otherwise only the first few refusals of UDP would be answered.
    "ipv4/icmp_ratemask": 0,
}


class Network:
    """The node's side."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings.network
        self._owner = settings.cgroup_parent
        self._turn = 0
        self._choosing = threading.Lock()
        self.cluster: list[IPv4Network] = []
        """The cluster's public addresses, as the operator last gave them."""
        self.forbidden: list[IPv4Network] = []
        self.upstream = resolver.upstream(self._settings.resolvers)

    def install(self) -> None:
        """Again and again, since other programs reload firewalls, and the node's addresses change."""
        given, own = self._settings, map(IPv4Network, links.addresses())
        listed = [*_NEVER, given.pool, *given.deny, *given.also_deny]
        forbidden = list(collapse_addresses([*listed, *own, *self.cluster]))
        firewall.install(self._owner, forbidden)
        self.forbidden, self.upstream = forbidden, resolver.upstream(given.resolvers)

    async def create(self, owner: int) -> "Uplink":
        """Nothing leads out of it until it is given a policy."""
        return Uplink(self, await asyncio.to_thread(namespace.create, owner))

    def adopt(self, inside: int) -> "Uplink":
        """Its rules and its way out stay as they are until it is given a policy."""
        return Uplink(self, inside)

    def connect(self, inside: int) -> None:
        pool = self._settings.pool
        pairs = pool.num_addresses // 2
        for _ in range(pairs):
            # In turn, so that an address rests before it is used again.
            with self._choosing:
                ours, self._turn = pool[2 * self._turn], (self._turn + 1) % pairs
            with suppress(FileExistsError):
                links.add_pair(name := f"{NODE_PREFIX}{ours.packed.hex()}", UPLINK, inside)
                break
        else:
            raise OSError(f"all {pairs} pairs of addresses in {pool} are taken: enlarge network.pool")
        namespace.disable_ipv6(name)
        links.bring_up(name, IPv4Interface((ours, 31)))
        with namespace.entered(inside):
            for setting, value in _SETTINGS.items():
                namespace.configure(setting, value)
            links.bring_up(UPLINK, IPv4Interface((ours + 1, 31)))
            links.add_default_route(ours)


class Uplink:
    def __init__(self, network: Network, inside: int) -> None:
        self.inside = inside
        """A descriptor of the namespace."""
        self._network = network
        self._policy = Policy(CLOSED, network.forbidden)
        self._in_force: Policy | None = None
        self._refusals = Refusals()
        self._resolver = resolver.Resolver(lambda: self._policy, lambda: network.upstream, self._refusals)
        self._proxy = Proxy(
            lambda: self._policy, self._resolver, self._refusals, lambda: listeners.new_socket(inside)
        )
        self._listeners: Listeners | None = None
        self._changing = asyncio.Lock()

    @property
    def egress(self) -> Egress | None:
        """The sandbox's own rules that are in force."""
        return self._in_force.egress if self._in_force else None

    def enforces(self, egress: Egress) -> bool:
        policy = self._in_force
        return policy is not None and (policy.egress, policy.forbidden) == (egress, self._network.forbidden)

    async def enforce(self, egress: Egress) -> None:
        """If that fails, nothing leads out."""
        async with self._changing:
            if self.enforces(egress):
                return
            policy = self._policy = Policy(egress, self._network.forbidden)
            self._proxy.cut_forbidden()
            try:
                await asyncio.to_thread(self._apply, policy)
                self._listeners = self._listeners or Listeners(
                    self.inside, self._resolver, self._proxy, self._refusals
                )
            except (OSError, ProgramError) as error:
                await self._disconnect()
                message = f"It has no network, since the node cannot set its rules: {error}"
                raise AgentError(Reason.NODE_ERROR, message) from error
            self._in_force = policy

    async def refusals(self) -> list[Refusal]:
        def of_packets() -> list[Refusal]:
            with namespace.entered(self.inside):
                return refusals.of_packets()

        async with self._changing:
            packets = await asyncio.to_thread(of_packets) if self._in_force else []
        return sorted(packets + self._refusals.recent())

    async def close(self) -> None:
        async with self._changing:
            if self.inside >= 0:
                await self._disconnect()
                os.close(self.inside)
                self.inside = -1

    def _apply(self, policy: Policy) -> None:
        """The rules come before the way out."""
        with namespace.entered(self.inside):
            run_here("nft", "--file", "-", input=rulesets.of_sandbox(policy))
            if links.has_default_route():
                flows.prod_forbidden(policy)
                return
            # An earlier agent may have got halfway.
            links.remove(UPLINK)
        self._network.connect(self.inside)

    async def _disconnect(self) -> None:
        """The namespace would take its interfaces with it, but not until its last socket has timed out."""

        def remove() -> None:
            left: list[flows.Flow] = []
            with namespace.entered(self.inside):
                # The link must go whatever happens.
                with suppress(OSError):
                    left += flows.direct()
                links.remove(UPLINK)
            for flow in left:
                flows.forget(flow)

        self._in_force = None
        if self._listeners:
            await self._listeners.close()
            self._listeners = None
        await asyncio.to_thread(remove)

"""Each VM's uplink: a veth pair from its namespace to the node's, and the egress policy on it.

The node's end is named after its address. So the kernel's interface names record which addresses are taken,
for this agent, the next, and any other on the same machine.
"""

import asyncio
import os
import threading
from contextlib import suppress
from ipaddress import IPv4Interface, IPv4Network, collapse_addresses

from emberbox_agent.errors import AgentError
from emberbox_agent.network import firewall, flows, links, listeners, namespace, refusals, resolver, rulesets
from emberbox_agent.network.brokers import Brokers
from emberbox_agent.network.credentials import Credentials
from emberbox_agent.network.listeners import Listeners
from emberbox_agent.network.policy import Policy
from emberbox_agent.network.proxy import Proxy
from emberbox_agent.network.refusals import Refusal, Refusals
from emberbox_agent.network.rulesets import NODE_PREFIX, UPLINK
from emberbox_agent.programs import ProgramError, run_blocking
from emberbox_agent.settings import Settings
from emberbox_api.network import CLOSED, Egress
from emberbox_api.status import Reason

_RESERVED = [*map(IPv4Network, ("0.0.0.0/8", "127.0.0.0/8", "224.0.0.0/3")), namespace.TAP_INTERFACE.network]
# Set explicitly, since a new namespace inherits the node's values.
_SYSCTLS = {
    "ipv4/ip_forward": 1,
    "ipv4/conf/all/accept_source_route": 0,
    "ipv4/conf/all/route_localnet": 0,
    # Otherwise only the first few refusals of UDP would be answered.
    "ipv4/icmp_ratemask": 0,
}


class Network:
    """The node's side: the firewall, the deny list and the pool of addresses."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings.network
        self._owner = settings.cgroup_parent
        self._next_pair = 0
        self._pool_lock = threading.Lock()
        self.cluster: list[IPv4Network] = []
        """The cluster's public addresses, as the operator last gave them."""
        self.forbidden: list[IPv4Network] = []
        self.upstream = resolver.upstream(self._settings.resolvers)
        self.brokers = Brokers(settings)

    def install(self) -> None:
        """Install the firewall. Called periodically, since firewalls get reloaded and addresses change."""
        settings, own = self._settings, map(IPv4Network, links.addresses())
        configured = [*_RESERVED, settings.pool, *settings.deny, *settings.also_deny]
        forbidden = list(collapse_addresses([*configured, *own, *self.cluster]))
        firewall.install(self._owner, forbidden)
        self.forbidden, self.upstream = forbidden, resolver.upstream(settings.resolvers)

    async def create(self, owner: int) -> "Uplink":
        """Create a namespace for a new VM. It has no connectivity until `enforce`."""
        return Uplink(self, await asyncio.to_thread(namespace.create, owner))

    def adopt(self, netns: int) -> "Uplink":
        """Take over a running VM's namespace. Its rules and veth pair stay as they are until `enforce`."""
        return Uplink(self, netns)

    def connect(self, netns: int) -> None:
        """Join a namespace to the node's with a veth pair, on the next free addresses."""
        pool = self._settings.pool
        pairs = pool.num_addresses // 2
        for _ in range(pairs):
            # Round robin, so that an address is not reused soon after it is freed.
            with self._pool_lock:
                ours, self._next_pair = pool[2 * self._next_pair], (self._next_pair + 1) % pairs
            with suppress(FileExistsError):
                links.add_veth(name := f"{NODE_PREFIX}{ours.packed.hex()}", UPLINK, netns)
                break
        else:
            raise OSError(f"all {pairs} pairs of addresses in {pool} are taken: enlarge network.pool")
        namespace.disable_ipv6(name)
        links.bring_up(name, IPv4Interface((ours, 31)))
        with namespace.entered(netns):
            for setting, value in _SYSCTLS.items():
                namespace.set_sysctl(setting, value)
            links.bring_up(UPLINK, IPv4Interface((ours + 1, 31)))
            links.add_default_route(ours)


class Uplink:
    credentials: Credentials
    """Its sandbox's. They are set before a guest can send anything."""

    def __init__(self, network: Network, netns: int) -> None:
        self.inside = netns
        """A descriptor of the namespace."""
        self._network = network
        self._policy = Policy(CLOSED, network.forbidden)
        self._applied: Policy | None = None
        self._refusals = Refusals()
        policy, credentials = lambda: self._policy, lambda: self.credentials
        self._resolver = resolver.Resolver(policy, credentials, lambda: network.upstream, self._refusals)
        self._proxy = Proxy(
            policy,
            credentials,
            self._resolver,
            self._refusals,
            network.brokers,
            lambda: listeners.new_socket(netns),
        )
        self._listeners: Listeners | None = None
        self._lock = asyncio.Lock()

    @property
    def egress(self) -> Egress | None:
        """The sandbox's own rules that are in force."""
        return self._applied.egress if self._applied else None

    def enforces(self, egress: Egress) -> bool:
        policy = self._applied
        return policy is not None and (policy.egress, policy.forbidden) == (egress, self._network.forbidden)

    async def enforce(self, egress: Egress) -> None:
        """Apply these egress rules. If that fails, the VM is disconnected."""
        async with self._lock:
            if self.enforces(egress):
                return
            policy = self._policy = Policy(egress, self._network.forbidden)
            self._proxy.close_forbidden()
            try:
                await asyncio.to_thread(self._apply, policy)
                self._listeners = self._listeners or Listeners(
                    self.inside, self._resolver, self._proxy, self._refusals
                )
            except (OSError, ProgramError) as error:
                await self._disconnect()
                message = f"The sandbox has no network, because the node cannot apply its rules: {error}"
                raise AgentError(Reason.NODE_ERROR, message) from error
            self._applied = policy

    def start_broker(self) -> None:
        """Ahead of the first request, which would otherwise wait for it."""
        self._network.brokers.start(self.credentials.namespace)

    async def refusals(self) -> list[Refusal]:
        def refused_packets() -> list[Refusal]:
            with namespace.entered(self.inside):
                return refusals.refused_packets()

        async with self._lock:
            packets = await asyncio.to_thread(refused_packets) if self._applied else []
        return sorted(packets + self._refusals.recent())

    async def close(self) -> None:
        async with self._lock:
            if self.inside >= 0:
                await self._disconnect()
                os.close(self.inside)
                self.inside = -1

    def _apply(self, policy: Policy) -> None:
        """Load the rules first, and only then connect, so that no packet leaves unchecked."""
        with namespace.entered(self.inside):
            run_blocking("nft", "--file", "-", input=rulesets.for_sandbox(policy))
            if links.has_default_route():
                flows.reset_forbidden(policy)
                return
            # An earlier agent may have left a half-configured link.
            links.remove(UPLINK)
        self._network.connect(self.inside)

    async def _disconnect(self) -> None:
        """Remove the veth pair now. The kernel would keep it until the namespace's last socket timed out."""

        def remove() -> None:
            open_flows: list[flows.Flow] = []
            with namespace.entered(self.inside):
                # Remove the link even if conntrack cannot be read.
                with suppress(OSError):
                    open_flows += flows.direct()
                links.remove(UPLINK)
            for flow in open_flows:
                flows.forget(flow)

        self._applied = None
        if self._listeners:
            await self._listeners.close()
            self._listeners = None
        await asyncio.to_thread(remove)

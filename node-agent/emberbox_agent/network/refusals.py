"""The traffic that a guest was refused in the last hour. Packets are counted by nftables, and names here."""

import time
from dataclasses import dataclass
from datetime import UTC, datetime

from emberbox_agent.network import firewall
from emberbox_agent.network.rulesets import BY_LIMIT, BY_NODE, BY_POLICY, REFUSAL_SECONDS

ON_DENY_LIST = "the node's deny list"
ABSENT_OR_INTERNAL = f"{ON_DENY_LIST}, or there is no such name"
NOT_ALLOWED = "spec.network.egress"

_NAMES_PER_CAUSE = 256
_NAME_LENGTH_LIMIT = 300


@dataclass(frozen=True, order=True)
class Refusal:
    last: float
    count: int
    what: str
    by: str

    def __str__(self) -> str:
        moment = datetime.fromtimestamp(self.last, UTC)
        return f"{moment:%Y-%m-%dT%H:%M:%SZ} {self.what} refused by {self.by} (x{self.count})"


class Refusals:
    def __init__(self) -> None:
        self._by_cause: dict[str, dict[str, Refusal]] = {}
        """Kept by cause, so that a flood of one kind cannot evict the others."""

    def record(self, protocol: str, name: str, by: str) -> None:
        """Count one refusal. The name is escaped, since the guest chose it and a terminal will show it."""
        what = f"{protocol} {ascii(name)[1:-1][:_NAME_LENGTH_LIMIT]}"
        names = self._by_cause.setdefault(by, {})
        before = names.pop(what, None)
        names[what] = Refusal(time.time(), before.count + 1 if before else 1, what, by)
        if len(names) > _NAMES_PER_CAUSE:
            del names[next(iter(names))]

    def recent(self) -> list[Refusal]:
        since = time.time() - REFUSAL_SECONDS
        return [each for names in self._by_cause.values() for each in names.values() if each.last > since]


def refused_packets() -> list[Refusal]:
    """Read the refused packets from nftables, in the calling thread's namespace."""
    found, causes = [], {BY_NODE: ON_DENY_LIST, BY_POLICY: NOT_ALLOWED, BY_LIMIT: "a limit"}
    for counted in firewall.list_objects("set", {"table": {"family": "inet", "name": "emberbox"}}):
        for entry in (each["elem"] for each in counted.get("elem", ())):
            address, protocol, port = entry["val"]["concat"]
            protocol = {1: "icmp", 6: "tcp", 17: "udp"}.get(protocol, protocol)
            what = f"{protocol} {address}:{port}" if port else f"{protocol} {address}"
            last = time.time() - REFUSAL_SECONDS + entry.get("expires", 0)
            found.append(Refusal(last, entry["counter"]["packets"], what, causes[counted["name"]]))
    return found

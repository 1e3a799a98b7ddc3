"""What a fork or restore takes from its source: a lineage, with its credentials and its egress rules."""

from emberbox_api.network import CLOSED, ENTRY_LIMIT, OPEN, Egress, Network
from emberbox_api.sandbox import Lineage, Parent, Sandbox
from emberbox_node.wire import ObservedSandbox
from emberbox_operator.controllers.common.objects import Placed, revision_of
from emberbox_operator.runtime.keys import Key


def lineage_from(parent: Placed) -> Lineage:
    return Lineage(
        parent=Parent(kind=parent.kind, name=parent.metadata.name, uid=parent.metadata.uid),
        sandbox=parent.metadata.name if isinstance(parent, Sandbox) else parent.spec.source.sandbox,
        egress=parent.status.network.egress if parent.status.network else None,
        credentials=parent.credentials or None,
    )


def repaired_lineage(sandbox: Sandbox, source: Key, observed: ObservedSandbox | None) -> Lineage | None:
    """Return a copy's lineage, with what its status lacks taken from the agent's report."""
    lineage = sandbox.status.lineage
    if not observed or not observed.network:
        return lineage
    if not lineage:
        # A restore of etcd has lost it. The rules in force take its place, so that nothing opens.
        uid = observed.source.sandbox or observed.source.checkpoint or ""
        parent = Parent.model_validate({"kind": source.kind, "name": source.name, "uid": uid})
        return Lineage(parent=parent, egress=observed.network.egress)
    if observed.revision == revision_of(sandbox) and not own_egress(sandbox):
        # With no rules of its own it has exactly its source's, even if the status never had them.
        return lineage.model_copy(update={"egress": observed.network.egress})
    return lineage


def own_egress(sandbox: Sandbox) -> Egress | None:
    """Return the spec's rules laid over the source's. None if the spec has none."""
    network, lineage = sandbox.spec.network, sandbox.status.lineage
    inherited = lineage.egress if lineage else None
    return network.egress.resolved(inherited) if network and network.egress else None


def egress_as_copy_of(sandbox: Sandbox, parent: Placed) -> Egress | None:
    """Return the rules that a sandbox will have once it has been copied from `parent`."""
    inherited, own = lineage_from(parent).egress, sandbox.spec.network and sandbox.spec.network.egress
    return own.resolved(inherited) if own else inherited


def has_too_many_rules(egress: Egress | None) -> bool:
    return bool(egress and max(len(egress.allow_out or ()), len(egress.deny_out or ())) > ENTRY_LIMIT)


def desired_network(sandbox: Sandbox) -> Network | None:
    """Return the network that the agent is sent. It is closed if the combined rules are too many."""
    egress, network = own_egress(sandbox), sandbox.spec.network
    return network and network.model_copy(update={"egress": CLOSED if has_too_many_rules(egress) else egress})


def inherited_network(sandbox: Sandbox) -> Network:
    """Return what the spec's rules are laid over, as far as the status tells. The rest are defaults."""
    own, present, lineage = sandbox.spec.network or Network(), sandbox.status.network, sandbox.status.lineage
    egress = (lineage.egress or CLOSED) if lineage else OPEN
    return Network(egress=egress, ingress=present.ingress if present and not own.ingress else None)


def has_network_pending(sandbox: Sandbox) -> bool:
    """Whether the agent has yet to apply a change of the network, which a copy must inherit."""
    if not (present := sandbox.status.network):
        return False
    egress = (sandbox.status.lineage.egress or present.egress) if sandbox.status.lineage else OPEN
    return (desired_network(sandbox) or Network()).over(
        Network(egress=egress, ingress=present.ingress)
    ) != present

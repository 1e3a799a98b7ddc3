"""Gets data to a node: it asks for replicas there, and gives them tickets to read from a peer."""

import random

from emberbox_api.names import Kind
from emberbox_api.sandbox import Sandbox
from emberbox_api.status import Reason
from emberbox_node import tls
from emberbox_node.client import AgentCallError
from emberbox_node.tickets import Grant, Ticket
from emberbox_node.wire import Desired, Observed, ObservedCheckpoint, Problem, Source
from emberbox_operator.agents.connection import AgentConnection
from emberbox_operator.controllers.common.context import Context
from emberbox_operator.controllers.common.objects import transit_uid

RETRY_SECONDS = 1
"""After a call to another node than an object's own has failed."""


def agent_on(ctx: Context, node: str) -> AgentConnection:
    if not (agent := ctx.nodes.reachable(node)):
        raise AgentCallError(f"the node agent on {node} does not answer")
    return agent


def pins(ctx: Context, uid: str) -> dict[str, ObservedCheckpoint]:
    """What the reachable nodes have of a checkpoint, by node."""
    return {
        node: each for node, each in ctx.nodes.copies(uid).items() if isinstance(each, ObservedCheckpoint)
    }


def is_sound(pin: ObservedCheckpoint) -> bool:
    return pin.has_content and not pin.problem


async def ask_for_replica(ctx: Context, original: Desired, node: str) -> None:
    agent = agent_on(ctx, node)
    if not agent.inventory.get(original.uid):
        await agent.send(Kind.CHECKPOINT, original.model_copy(update={"replica": True}))


async def send_ticket(ctx: Context, replica: Observed, node: str, peer: str, **vouched: object) -> None:
    """Let the replica on `node` read the same object on `peer`. What is `vouched` overrules that node."""
    grant = await agent_on(ctx, peer).client.grant(replica.uid)
    ticket = ticket_for(ctx, peer, grant, **{"epoch": replica.epoch} | vouched)
    await agent_on(ctx, node).client.put_ticket(replica.uid, ticket)


def ticket_for(ctx: Context, peer: str, grant: Grant, **vouched: object) -> Ticket:
    fields = dict(grant) | {
        "node": peer,
        "address": ctx.nodes.known[peer].peer_address,
        "server_name": tls.ANY_AGENT if ctx.options.agents_share_certificate else tls.agent_hostname(peer),
    }
    return Ticket.model_validate(fields | vouched)


async def feed_replicas(ctx: Context, original: ObservedCheckpoint) -> None:
    """Any node that has finished may serve. The original says what it must serve, so none can swap it."""
    assert original.stored
    copies, id = pins(ctx, original.uid), original.stored.id
    peers = [node for node, each in copies.items() if is_sound(each) and each.stored and each.stored.id == id]
    for node, each in copies.items():
        if each.needs_ticket and peers:
            await send_ticket(ctx, each, node, random.choice(peers), checkpoint=id, network=original.network)


async def carry(ctx: Context, sandbox: Sandbox, captured: Sandbox, to: str) -> ObservedCheckpoint | None:
    """Capture one sandbox, and bring that to the node where another needs it. In a move both are the same.

    Return the pin to watch: the original until it has been captured, and then the replica."""
    uid, metadata, home = transit_uid(sandbox), sandbox.metadata, captured.status.node_name
    assert uid
    assert home
    desired = Desired(
        uid=uid,
        namespace=metadata.namespace,
        name=metadata.name,
        revision=0,
        source=Source(sandbox=captured.metadata.uid),
        serves=metadata.uid,
    )
    await ask_for_replica(ctx, desired, to)
    copies = pins(ctx, uid)
    if (replica := copies.get(to)) and replica.has_content:
        return replica
    if (original := copies.get(home)) and original.has_content:
        await feed_replicas(ctx, original)
        return original if original.problem else replica
    if not original:
        await agent_on(ctx, home).send(Kind.CHECKPOINT, desired)
    return original


def unreachable(error: AgentCallError) -> Problem:
    return Problem(reason=Reason.TRANSFER_FAILED, message=f"Cannot go on: {error}.")

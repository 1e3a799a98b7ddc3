"""Moving a guest between two nodes, with the requests that the operator would send."""

import asyncio
import shlex
from pathlib import Path
from unittest import mock

from benchmarks.contenders import Agent, new
from benchmarks.gauges import DIRTY_16_MIB, chunks_script, memory_of, reset_peak, traffic_of
from benchmarks.results import Results
from emberbox_api.sandbox import State
from emberbox_local.cluster import Cluster
from emberbox_local.downloads import debian
from emberbox_local.nodes import emulated
from emberbox_local.nodes.node import Node, peer_port_name
from emberbox_node import tls
from emberbox_node.tickets import Ticket
from emberbox_node.wire import Desired, Leaving

ROUNDS = 3
_SPARE_NODE = 3
"""The baseline listens on the first node, at the address that a third would have."""


def measure(directory: Path, results: Results) -> None:
    cluster = Cluster(directory / "pair")
    cluster.dir.create()
    port = [cluster.dir.ports.claim(peer_port_name(number)) for number in (1, 2, _SPARE_NODE)][-1]
    usual = emulated.EmulatedNode.inward_ports

    def inward_ports(node: emulated.EmulatedNode) -> dict[int, int]:
        return usual(node) | ({port: port} if node.number == 1 else {})

    async def move() -> None:
        async with Agent.of(cluster, 0) as first, Agent.of(cluster, 1) as second:
            await _rounds(first, second, port, results)

    try:
        with mock.patch.object(emulated.EmulatedNode, "inward_ports", inward_ports):
            cluster.up(nodes=2, offline=True)
        cluster.control_plane.operator.stop()
        asyncio.run(move())
    finally:
        cluster.down(purge=True)


async def _rounds(first: Agent, second: Agent, port: int, results: Results) -> None:
    uid = await first.boot(1024)
    await first.run(uid, DIRTY_16_MIB)
    # The image and the programs go once, off the clock.
    await _drop(await _first_pass(first, second, uid, Results()), first, second)
    for _ in range(ROUNDS):
        await first.change(uid, State.PAUSED)
        await first.change(uid, State.RUNNING)
        await first.run(uid, DIRTY_16_MIB)
        with results.timing("pause and resume s"):
            await first.change(uid, State.PAUSED)
            await first.change(uid, State.RUNNING)

        resident = [reset_peak(each.node) for each in (first, second)]
        pin = await _first_pass(first, second, uid, results)
        await first.run(uid, DIRTY_16_MIB)
        await _hand_over(first, second, uid, pin, results)
        rises = (
            memory_of(each.node, "VmHWM") - was for each, was in zip((first, second), resident, strict=True)
        )
        results.add("extra agent memory MiB", max(rises))
        await _zstd(first.node, second.node, await _directory(first, pin), port, results)

        await first.evict(uid)
        await _drop(pin, first, second)
        await _hand_over(second, first, uid, None, Results())
        await second.evict(uid)


async def _first_pass(source: Agent, target: Agent, uid: str, results: Results) -> str:
    pin = Desired(**new(sandbox=uid), serves=uid)
    await source.put(pin)
    await target.send(pin.model_copy(update={"replica": True}))
    with results.timing("transfer s"):
        await _import(source, target, pin.uid)
    return pin.uid


async def _hand_over(source: Agent, target: Agent, uid: str, pin: str | None, results: Results) -> None:
    before = source.desired[uid]
    arriving = before.model_copy(update={"replica": True, "epoch": before.epoch + 1})
    await target.send(arriving)
    await target.wait(uid, lambda seen: seen.needs_ticket)
    await asyncio.sleep(5)
    traffic = traffic_of(target.node)
    with results.timing("downtime s"):
        with results.timing("downtime: pause s"):
            changes = {"leaving": Leaving.WITH_MEMORY, "revision": before.revision + 1}
            await source.put(before.model_copy(update=changes))
        with results.timing("downtime: import s"):
            await _import(source, target, uid)
        await target.put(arriving.model_copy(update={"replica": False, "revision": before.revision + 2}))
    results.add("handover sent MiB", traffic_of(target.node) - traffic)
    if pin:
        changed = source.node.run(chunks_script(await _directory(source, pin), await _directory(source, uid)))
        results.add("handover changed MiB", float(changed))


async def _import(source: Agent, target: Agent, uid: str) -> None:
    await target.wait(uid, lambda seen: seen.needs_ticket)
    node = source.node
    ticket = Ticket(
        **dict(await source.operator.grant(uid)),
        node=node.name,
        address=node.peer_address,
        server_name=tls.agent_hostname(node.name),
        epoch=target.desired[uid].epoch,
    )
    await target.operator.put_ticket(uid, ticket)
    await target.wait(uid, lambda seen: seen.has_content)


async def _zstd(source: Node, target: Node, checkpoint: Path, port: int, results: Results) -> None:
    """The chunks of the first pass, without its holes, through `nc` and onto the target's disk."""
    nc = f"{shlex.quote(str(debian.files() / 'busybox'))} nc"
    sent, received = (shlex.quote(str(each.store / "scratch/dense")) for each in (source, target))
    is_emulated = isinstance(source, emulated.EmulatedNode)
    address = emulated.peer_address(_SPARE_NODE) if is_emulated else f"127.0.0.1:{port}"
    results.add(
        "transfer MiB",
        int(source.run(f"{chunks_script(checkpoint)} > {sent}; stat -c %s {sent}")) / (1 << 20),
    )
    source.run(f"{nc} -l -p {port} -e zstd -1 -c {sent} > /dev/null 2>&1 & sleep 1")
    with results.timing("zstd -1 s"):
        # Its input stays open, since this nc hangs up when that ends.
        target.run(
            f"mkfifo {received}.in; {nc} {address.replace(':', ' ')} <> {received}.in"
            f" | zstd -d > {received}; sync {received}"
        )
    assert target.run(f"stat -c %s {received}; rm {received}*") == source.run(f"stat -c %s {sent}; rm {sent}")


async def _drop(pin: str, *agents: Agent) -> None:
    for agent in agents:
        await agent.evict(pin)


async def _directory(agent: Agent, uid: str) -> Path:
    return agent.node.store / "checkpoints" / (await agent.operator.grant(uid)).checkpoint

"""Starting, pausing and forking real VMs. The contenders take turns, and each finds the node at rest."""

import asyncio
import re
import shlex
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from pathlib import Path

from benchmarks.contenders import Agent, Baselines, new
from benchmarks.results import Results
from benchmarks.stages import stages, timed_cluster
from emberbox_agent.vmm.api import command_line
from emberbox_api.sandbox import State
from emberbox_local.cluster import Cluster
from emberbox_local.downloads import firecracker
from emberbox_local.nodes import emulated
from emberbox_node.wire import Desired

ROUNDS = 10
TRUE = ["true"]
SMALL_MIB = 256
CHILDREN = 20
# Not zeros, which Emberbox would not have to hash.
SEED = "head -c 1048576 /dev/urandom > /dev/shm/s"
_LARGEST_VM = "cat /sys/fs/cgroup/emberbox*/spare-*/memory.current | sort -n | tail -1"
_MAPPING = re.compile(r"(?ms)^\w+-\w+ (.*?)$.*?^Pss: +(\d+).*?^Private_Dirty: +(\d+)")
DIRTY_16_MIB = f"cd /dev/shm; cat {'s ' * 16} 1<> dirty"


class Rig:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.is_native = bool(cluster.config and cluster.config.native)
        self.command_line = command_line([] if self.is_native else emulated.GUEST_KERNEL_ARGUMENTS)
        self.baselines: Baselines | None = None

    @asynccontextmanager
    async def agent(self) -> AsyncIterator[Agent]:
        """Without the operator, which would take these sandboxes for orphans."""
        self.cluster.control_plane.operator.stop()
        async with Agent.of(self.cluster) as agent:
            yield agent

    def others(self) -> Baselines:
        """Only once the agent has pulled the image."""
        self.baselines = self.baselines or Baselines(self.cluster.nodes[0])
        return self.baselines

    async def rest(self) -> None:
        """Long enough for the agent to have made its next spare VMM, which is off the clock."""
        await asyncio.sleep(1.5 if self.is_native else 5)

    def close(self) -> None:
        if self.baselines:
            self.baselines.close()


@contextmanager
def rig(directory: Path, results: Results) -> Iterator[Rig]:
    cluster = timed_cluster(directory)
    try:
        cluster.up(offline=True)
        with closing(Rig(cluster)) as ready:
            program = shlex.quote(str(firecracker.find().directory / "firecracker"))
            version = cluster.nodes[0].run(f"{program} --version").splitlines()[0]
            kind = "native KVM" if ready.is_native else "an EMULATED node, whose times are not a real one's"
            results.setting["node"] = f"{version} on {kind}"
            yield ready
    finally:
        cluster.down(purge=True)


async def start(rig: Rig, results: Results) -> None:
    """A resume loads a snapshot for the first time, and a start loads one again. So bare does both."""
    async with rig.agent() as agent:
        await agent.run(sandbox := await agent.boot(SMALL_MIB), TRUE)
        await agent.change(sandbox, State.PAUSED)
        template, others = await agent.checkpoint(sandbox), rig.others()
        await others("boot", SMALL_MIB, rig.command_line)
        await others("full_copy_pause")
        results.add_whole("full-copy restore", await others("full_copy_restore"))

        async def to_first_result(name: str, uid: str | None, source: str = template) -> str:
            with stages(rig.cluster, "fetch", "restore") as taken:
                await rig.rest()
                with results.timing(f"{name} s"):
                    if uid:
                        await agent.change(uid, State.RUNNING)
                    uid = uid or await agent.copy(checkpoint=source)
                    with results.timing(f"{name}: its command s"):
                        await agent.run(uid, TRUE)
            if source != template and taken.get("load"):
                raise RuntimeError("a warm start found no warm guest")
            results.add_stages(name, taken)
            return uid

        for _ in range(ROUNDS):
            await others("bare_pause")
            await agent.change(await to_first_result("resume", sandbox), State.PAUSED)
            await rig.rest()
            results.add_whole("bare resume", await others("bare_restore"))
            await others("end")
            await agent.delete(await to_first_result("start", None))
            await rig.rest()
            results.add_whole("bare start", await others("bare_restore"))
        await others("end")
        warmer = await agent.put(Desired(**new(checkpoint=template), warm=1))
        for _ in range(ROUNDS):
            await rig.rest()
            await agent.delete(await to_first_result("warm start", None, warmer))
        await rig.rest()
        results.add("memory of a warm guest MiB", int(rig.cluster.nodes[0].run(_LARGEST_VM)) / (1 << 20))
        await agent.delete(warmer)


async def pause(rig: Rig, results: Results) -> None:
    """The first pause after a boot stores all that the boot touched, so it is off the clock."""
    async with rig.agent() as agent:
        sandboxes = {mib: await agent.boot(mib) for mib in (SMALL_MIB, 1024, 2048)}
        for uid in sandboxes.values():
            await agent.run(uid, f"{SEED}; {DIRTY_16_MIB}")
            await agent.change(uid, State.PAUSED)
        others = rig.others()
        await others("boot", 1024, rig.command_line)
        await others("run", SEED)
        for round in range(5):
            for mib, uid in sandboxes.items():
                await agent.change(uid, State.RUNNING)
                await agent.run(uid, DIRTY_16_MIB)
                with stages(rig.cluster, "pause") as taken:
                    await rig.rest()
                    with results.timing(f"pause {mib} MiB s"):
                        await agent.change(uid, State.PAUSED)
                results.add_stages(f"pause {mib} MiB", taken)
            # On an emulated node each takes a minute.
            if rig.is_native or round in (1, 3):
                await others("run", DIRTY_16_MIB)
                results.add_whole("full-copy pause 1024 MiB", await others("full_copy_pause"))
                await others("bare_restore")
        await others("end")


async def cycles(rig: Rig, results: Results) -> None:
    """An old sandbox and a new one take turns, so that a change in the machine's speed hits both."""
    async with rig.agent() as agent:

        async def cycle(uid: str, name: str) -> None:
            await agent.run(uid, "date >> /log; date >> /dev/shm/log")
            with results.timing(name):
                await agent.change(uid, State.PAUSED)
                await agent.change(uid, State.RUNNING)

        old = await agent.boot(SMALL_MIB)
        for _ in range(45):
            await cycle(old, "cycles 1-45 s")
        await cycle(new := await agent.boot(SMALL_MIB), "cycle 1 s")
        for _ in range(5):
            for uid, name in ((new, "cycles 2-6 s"), (old, "cycles 46-50 s")):
                await rig.rest()
                await cycle(uid, name)


async def fork(rig: Rig, results: Results) -> None:
    async with rig.agent() as agent:
        parent, others = await agent.boot(SMALL_MIB), rig.others()
        await agent.run(parent, f"{SEED}; {DIRTY_16_MIB}")
        await agent.delete(await agent.checkpoint(parent))
        await others("boot", SMALL_MIB, rig.command_line)
        await others("run", f"{SEED}; {DIRTY_16_MIB}")
        await others("freeze")
        for round in range(15):
            await others("run", DIRTY_16_MIB)
            await rig.rest()
            results.add_whole("bare freeze", await others("freeze"))
            await agent.run(parent, DIRTY_16_MIB)
            count = CHILDREN if round % 5 == 4 else 1
            with stages(rig.cluster, "capture") as taken:
                await rig.rest()
                made = (
                    await _fork_many(rig, agent, parent, results)
                    if count > 1
                    else [await agent.copy(sandbox=parent)]
                )
            results.add(f"freeze for {count} s", taken["frozen"])
            results.add_stages("live fork", taken)
            await agent.delete(*made)
        await others("end")

        await agent.run(parent, DIRTY_16_MIB)
        with stages(rig.cluster, "capture") as taken:
            await asyncio.gather(*(agent.copy(sandbox=parent) for _ in range(CHILDREN)))
        results.add(f"freezes for {CHILDREN} separate forks s", taken["frozen"])


async def _fork_many(rig: Rig, agent: Agent, parent: str, results: Results) -> list[str]:
    """Through a Checkpoint, as the plugin, the SDKs and sets do."""
    node, shared = agent.node, await agent.checkpoint(parent)

    def free_mib() -> float:
        blocks, size = node.run(f"sync; stat -fc '%f %S' {shlex.quote(str(node.store))}").split()
        return int(blocks) * int(size) / (1 << 20)

    def available_mib() -> float:
        return int(node.run("grep MemAvailable /proc/meminfo").split()[1]) / 1024

    before, available, earlier = free_mib(), available_mib(), set(node.vmm_pids())
    with results.timing(f"starting {CHILDREN} forks s"):
        children = await asyncio.gather(*(agent.copy(checkpoint=shared) for _ in range(CHILDREN)))
    for child in children:
        await agent.run(child, TRUE)
    await rig.rest()
    results.add("fork disk MiB", (before - free_mib()) / CHILDREN)
    pids = set(node.vmm_pids()) - earlier
    results.add("fork MemAvailable MiB", (available - available_mib()) / CHILDREN)
    for pid in pids:
        for name, kib in _memory_kib(node.run(f"cat /proc/{pid}/smaps")).items():
            results.add(f"fork {name} MiB", kib / 1024)
    return [shared, *children]


def _memory_kib(smaps: str) -> Counter[str]:
    found = Counter[str]()
    for path, pss, private in _MAPPING.findall(smaps):
        part = "private, in the guest" if "/memory" in path else "private, in the VMM"
        found.update({"PSS": int(pss), "private": int(private), part: int(private)})
    return found

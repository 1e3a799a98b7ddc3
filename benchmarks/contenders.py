"""Emberbox at its agent's API, used as the operator and the gateway use it, and the baselines beside it."""

import asyncio
import base64
import json
import shlex
import sys
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, Self

from aiohttp import ClientWebSocketResponse

from benchmarks import baselines
from emberbox import AsyncSandbox
from emberbox_agent.settings import Timeouts
from emberbox_api.names import GATEWAY, OPERATOR, Kind
from emberbox_api.sandbox import State
from emberbox_api.streams import Subresource
from emberbox_local.cluster import Cluster
from emberbox_local.nodes import emulated
from emberbox_local.nodes.node import Node
from emberbox_node import tls
from emberbox_node.client import AgentClient, agent_session
from emberbox_node.wire import Desired, DesiredSandbox, Observed, RequestedSize, Source

IMAGE = "emberbox.local/busybox"
_TIMEOUT = 900


class Direct(AsyncSandbox):
    def __init__(self, agent: AgentClient, uid: str) -> None:
        super().__init__(uid)
        self._agent = agent

    async def _dial(self, subresource: Subresource, at_rest: bool) -> ClientWebSocketResponse:
        return await self._agent.stream(self.name, subresource, at_rest)


class Agent:
    def __init__(self, node: Node, operator: AgentClient, gateway: AgentClient) -> None:
        self.node, self.operator, self.gateway = node, operator, gateway
        self.desired: dict[str, Desired] = {}
        self._observed: dict[str, Observed] = {}
        self._reported = asyncio.Condition()

    @classmethod
    @asynccontextmanager
    async def of(cls, cluster: Cluster, index: int = 0) -> AsyncIterator[Self]:
        node, clients = cluster.nodes[index], []
        async with AsyncExitStack() as held:
            for name in (OPERATOR, GATEWAY):
                context = tls.client_context(cluster.dir.agents_authority.client(name))
                session = await held.enter_async_context(agent_session(context, _TIMEOUT))
                clients.append(AgentClient(session, node.name, node.address))
            agent = cls(node, *clients)
            held.callback(asyncio.create_task(agent._follow()).cancel)
            yield agent
            await agent.delete(*agent.desired)

    async def boot(self, memory_mib: int) -> str:
        size = RequestedSize(memory_mib=memory_mib, disk_mib=baselines.DISK_MIB)
        return await self.put(DesiredSandbox(**new(image=IMAGE), state=State.RUNNING, size=size))

    async def copy(self, **source: str) -> str:
        return await self.put(DesiredSandbox(**new(**source), state=State.RUNNING))

    async def checkpoint(self, sandbox: str) -> str:
        return await self.put(Desired(**new(sandbox=sandbox)))

    async def change(self, uid: str, state: State) -> None:
        before = self.desired[uid]
        await self.put(before.model_copy(update={"revision": before.revision + 1, "state": state}))

    async def run(self, uid: str, command: str | list[str]) -> None:
        await Direct(self.gateway, uid).run(command, check=True)

    async def delete(self, *uids: str) -> None:
        for uid in uids:
            await self.operator.delete(uid)
            del self.desired[uid]
        async with self._reported:
            await self._reported.wait_for(lambda: self._observed.keys().isdisjoint(uids))

    async def put(self, desired: Desired) -> str:
        await self.send(desired)
        await self.wait(desired.uid, lambda seen: getattr(seen, "settled", seen.has_content))
        return desired.uid

    async def send(self, desired: Desired) -> None:
        self.desired[desired.uid] = desired
        await self.operator.put(
            Kind.SANDBOX if isinstance(desired, DesiredSandbox) else Kind.CHECKPOINT, desired
        )

    async def wait(self, uid: str, wanted: Callable[[Observed], bool]) -> None:
        def is_there() -> bool:
            if not (seen := self._observed.get(uid)) or seen.revision != self.desired[uid].revision:
                return False
            assert not seen.problem, seen.problem
            return wanted(seen)

        async with asyncio.timeout(_TIMEOUT), self._reported:
            await self._reported.wait_for(is_there)

    async def evict(self, uid: str) -> None:
        await self.operator.evict(uid, self.desired.pop(uid).epoch)
        async with self._reported:
            await self._reported.wait_for(lambda: uid not in self._observed)

    async def _follow(self) -> None:
        async for report in self.operator.watch():
            self._observed |= {each.uid: each for each in (*report.sandboxes, *report.checkpoints)}
            for uid in report.removed:
                self._observed.pop(uid, None)
            async with self._reported:
                self._reported.notify_all()


def new(**source: str) -> dict[str, Any]:
    uid = str(uuid.uuid4())
    return {
        "uid": uid,
        "namespace": "bench",
        "name": f"n-{uid[:8]}",
        "revision": 1,
        "source": Source(**source),
    }


class Baselines:
    """`baselines.py`, in a network namespace and a PID namespace of its own, so that all ends with it."""

    def __init__(self, node: Node) -> None:
        self._node, self._directory = node, shlex.quote(str(node.store / "scratch/baselines"))
        source = base64.b64encode(Path(baselines.__file__).read_bytes()).decode()
        timeouts = Timeouts(**emulated.TIMEOUTS) if isinstance(node, emulated.EmulatedNode) else Timeouts()
        arguments = ("-IS", "baselines.py", str(node.store), str(timeouts.handshake))
        python = shlex.join([str(Path(sys.executable).resolve()), *arguments])
        answer = node.run(f"""
            set -e; umask 022
            mkdir {self._directory}; cd {self._directory}; mkfifo calls answers
            echo {source} | base64 -d > baselines.py
            (
                unshare --net --pid --kill-child {python} & echo $! > pid
                wait $! || (rm pid; timeout 10 sh -c 'cat log > answers')
            ) > log 2>&1 < /dev/null &
            cat answers""")
        assert answer.startswith("{"), answer

    async def __call__(self, *call: object) -> dict[str, float]:
        script = f"cd {self._directory}; echo {shlex.quote(json.dumps(call))} > calls; exec cat answers"
        answer = await asyncio.to_thread(self._node.run, script)
        assert answer.startswith("{"), answer
        return dict(json.loads(answer))

    def close(self) -> None:
        self._node.run(f"cd {self._directory}; kill -KILL $(cat pid) && timeout 10 cat answers; true")

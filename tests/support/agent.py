"""An agent's own API, used as the operator and the gateway use it, under `doubles/supervisor.py`."""

import asyncio
import time
import uuid
from contextlib import aclosing, contextmanager, suppress

from emberbox import AsyncSandbox, Config
from emberbox_api.maintenance import GcRequest
from emberbox_api.names import GATEWAY, OPERATOR, Kind
from emberbox_api.sandbox import State
from emberbox_api.workload import GuestSpec
from emberbox_node import tls
from emberbox_node.client import AgentCallError, AgentClient, agent_session
from emberbox_node.wire import Desired, DesiredSandbox, RequestedSize, Source
from tests.support import faults
from tests.support.guest import Guest
from tests.support.waiting import eventually


class _DirectSandbox(AsyncSandbox):
    def __init__(self, gateway, uid):
        super().__init__(uid, Config(wait=0))
        self._gateway = gateway

    async def _dial(self, subresource, at_rest):
        return await self._gateway.stream(self.name, subresource, at_rest)


class Agent:
    def __init__(self, cluster_dir, node, image, memory_mib, timeout):
        self.node = node
        self.image = image
        self.size = RequestedSize(memory_mib=memory_mib, disk_mib=64)
        self.timeout = timeout
        self.desired = {}
        self._runner = asyncio.Runner()

        async def connect(name):
            context = tls.client_context(cluster_dir.agents_authority.client(name))
            return AgentClient(agent_session(context, timeout), node.name, node.address)

        self.operator, self.gateway = (self.call(connect(name)) for name in (OPERATOR, GATEWAY))

    def close(self):
        for client in (self.operator, self.gateway):
            self.call(client._session.close())
        self._runner.close()

    def call(self, coroutine):
        return self._runner.run(coroutine)

    def retry(self, request):
        """Repeat a request until the agent takes it, as the operator does."""
        deadline = time.monotonic() + self.timeout
        while True:
            try:
                return self.call(request())
            except AgentCallError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def put(self, desired):
        self.desired[desired.uid] = desired
        kind = Kind.SANDBOX if isinstance(desired, DesiredSandbox) else Kind.CHECKPOINT
        self.retry(lambda: self.operator.put(kind, desired))
        return desired.uid

    def request_sandbox(self, state=State.RUNNING, namespace="default", guest=None, **source):
        fields = self._new(namespace, Source(**source or {"image": self.image}))
        fields["guest"] = GuestSpec.model_validate(guest or {})
        return self.put(DesiredSandbox(**fields, state=state, size=RequestedSize() if source else self.size))

    def request_pin(self, sandbox):
        return self.put(Desired(**self._new(self.desired[sandbox].namespace, Source(sandbox=sandbox))))

    def request_change(self, uid, **changes):
        return self.put(self._changed(uid, **changes))

    def sandbox(self, *arguments, **options):
        return self.settle(self.request_sandbox(*arguments, **options)).uid

    def pin(self, sandbox):
        return self.settle(self.request_pin(sandbox)).uid

    def change(self, uid, state):
        return self.settle(self.request_change(uid, state=state))

    def delete(self, *uids):
        for uid in uids:
            eventually(lambda uid=uid: self.retry(lambda: self.operator.delete(uid)), self.timeout)
            del self.desired[uid]

    def settle(self, uid):
        return self.wait(uid, lambda seen: getattr(seen, "settled", seen.has_content and not seen.problem))

    def problem(self, uid, reason):
        return self.wait(uid, lambda seen: seen.problem and seen.problem.reason == reason)

    def wait(self, uid, wanted=lambda seen: True):
        return self.retry(lambda: self._follow(uid, wanted))

    def guest(self, uid):
        sandbox = _DirectSandbox(self.gateway, uid)
        return Guest(
            lambda *command, **options: self.call(
                asyncio.wait_for(sandbox.run(*command, **options), self.timeout)
            )
        )

    def pid(self):
        return int(self.node.run(f"cat {self.node.control}/pid"))

    @contextmanager
    def stopped(self, signal="KILL"):
        """The agent is dead within the block, and a new one answers after it."""
        pid = self.pid()
        self.node.run(f"touch {self.node.control}/hold; kill -{signal} {pid}")
        eventually(lambda: self.node.run(f"test -e /proc/{pid} || echo gone"), self.timeout)
        try:
            yield
        finally:
            self.node.run(f"rm {self.node.control}/hold")
        self.wait_until_up()

    def restart(self, **settings):
        with self.stopped():
            if settings:
                self.node.configure(**settings)

    def collect(self, **request):
        return self.call(self.gateway.collect(GcRequest(**request)))

    def wait_until_up(self):
        async def first_report():
            async with aclosing(self.operator.watch()) as reports:
                return await anext(reports)

        return self.retry(first_report)

    @contextmanager
    def fault(self, mode, number):
        with faults.fault(self.node, mode, number) as steps:
            yield steps
        self.wait_until_up()

    def send_and_die_at(self, step, uid, state):
        """Return when the agent has died at that step of the change, or has finished in fewer."""
        desired = self.desired[uid] = self._changed(uid, state=state)
        faults.arm(self.node, "kill", step)
        with suppress(AgentCallError):
            self.call(self.operator.put(Kind.SANDBOX, desired))
            self.call(self._follow(uid, lambda seen: seen.settled))
        self.node.run(f"rm {self.node.control}/fault")

    def _changed(self, uid, **changes):
        return self.desired[uid].model_copy(update={"revision": self.desired[uid].revision + 1, **changes})

    async def _follow(self, uid, wanted):
        latest = None
        with suppress(TimeoutError):
            async with asyncio.timeout(self.timeout), aclosing(self.operator.watch()) as reports:
                async for report in reports:
                    for seen in (*report.sandboxes, *report.checkpoints):
                        if seen.uid == uid:
                            latest = seen
                            if seen.revision == self.desired[uid].revision and wanted(seen):
                                return seen
        raise AssertionError(f"gave up waiting; the agent last said {latest}")

    @staticmethod
    def _new(namespace, source):
        uid = str(uuid.uuid4())
        return {"uid": uid, "namespace": namespace, "name": f"n-{uid[:8]}", "revision": 1, "source": source}

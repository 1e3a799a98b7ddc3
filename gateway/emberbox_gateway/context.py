"""What the handlers of the public port share: finding a sandbox by its id, and waking it."""

from dataclasses import dataclass, field
from http import HTTPStatus

from yarl import URL

from emberbox_api import telemetry
from emberbox_api.kube import Kube
from emberbox_api.sandbox import Sandbox
from emberbox_api.status import ConditionType
from emberbox_gateway.agents import Agents, is_running
from emberbox_gateway.builds import Builds
from emberbox_gateway.errors import HttpError
from emberbox_gateway.renewal import Renewer
from emberbox_gateway.sandbox_cache import SandboxCache
from emberbox_gateway.throttle import TokenBucket
from emberbox_gateway.tokens import Purpose, Tokens
from emberbox_gateway.waking import Waker
from emberbox_node.wire import sandbox_id

_READ_RATE, _READ_BURST = 10, 50
"""Limits the reads from the API server that anonymous requests can cause."""


@dataclass(frozen=True)
class PublicContext:
    url: URL
    kube: Kube
    sandboxes: SandboxCache
    tokens: Tokens
    agents: Agents
    builds: Builds
    waker: Waker
    renewer: Renewer
    e2b_domain: str | None
    _reads: TokenBucket = field(default_factory=lambda: TokenBucket(_READ_RATE, _READ_BURST), init=False)

    @property
    def domains(self) -> list[str]:
        """Those of sandboxes' hosts. The last is for E2B's SDKs."""
        return list(filter(None, (self.url.host, self.e2b_domain)))

    async def find(self, id: str, token: str, purpose: Purpose) -> Sandbox | None:
        """Look a sandbox up. The caller must still check the token, which here only earns a short wait."""
        sandbox = await self.sandboxes.find(id, self.tokens.is_initial(token, id, purpose))
        if not sandbox or sandbox.metadata.deletion_timestamp:
            return None
        telemetry.set_log_subject(sandbox.kind, sandbox.metadata.namespace, sandbox.metadata.name)
        return sandbox

    async def is_anonymous(self, id: str, token: str, purpose: Purpose) -> bool:
        """Whether the token is neither this sandbox's current one nor its initial one."""
        if self.tokens.is_initial(token, id, purpose):
            return False
        sandbox = await self.sandboxes.find(id) if token else None
        return not sandbox or not self.tokens.is_valid(token, sandbox, purpose)

    async def wake(
        self, known: Sandbox, condition: ConditionType, reread: bool = False, is_anonymous: bool = False
    ) -> Sandbox:
        """Wake the sandbox if it allows that. One that the cache shows at rest is read again first."""
        sandbox: Sandbox | None = known
        if reread or not is_running(known):
            if not is_anonymous or self._reads.take():
                sandbox = await self.sandboxes.read_latest(known)
            else:
                sandbox = await self.sandboxes.find(sandbox_id(known.metadata.uid))
        if not sandbox:
            raise HttpError(HTTPStatus.NOT_FOUND, "There is no sandbox with this id.")
        return await self.waker.wake(sandbox, condition)

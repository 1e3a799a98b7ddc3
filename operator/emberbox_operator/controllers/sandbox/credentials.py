"""Keeps a running sandbox's node supplied with the values of its credentials.

The API server's objects alone say which Secrets those are. Nothing that an agent reports can name one.
"""

import hmac
import json
import re
import time
import zlib
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from emberbox_api.credentials import VALUE_PATTERN, NamespaceRules
from emberbox_api.kube import KubeError
from emberbox_api.sandbox import Sandbox
from emberbox_api.status import Reason
from emberbox_node import certificates
from emberbox_node.wire import Bindings, ObservedSandbox
from emberbox_operator.agents.authorities import Authority
from emberbox_operator.agents.connection import AgentConnection
from emberbox_operator.controllers.common.context import Context
from emberbox_operator.runtime.errors import ReconcileError, RetryError, StallError, WaitError
from emberbox_operator.runtime.keys import key_of, namespace_key
from emberbox_operator.runtime.secrets import POLL_SECONDS

LIFETIME = timedelta(hours=24)
"""How long a node goes on with bindings that no operator renews."""
_RENEWAL_SECONDS = LIFETIME.total_seconds() / 2


class Resolved(NamedTuple):
    values: dict[str, str]
    rules: NamespaceRules
    error: ReconcileError | None
    """Why a credential cannot be used. The others still can."""


async def resolve(ctx: Context, sandbox: Sandbox, is_fresh: bool) -> Resolved:
    key, values, errors = key_of(sandbox), {}, list[ReconcileError]()
    namespace = ctx.watch(key, namespace_key(key.namespace))
    # Until the cache has the namespace, its rules are not known.
    rules = (
        NamespaceRules.of(namespace["metadata"].get("annotations", {}))
        if namespace
        else NamespaceRules(hosts=[])
    )
    for credential in sandbox.credentials:
        subject = f"The credential {credential.name}"
        if why := next(filter(None, map(rules.why_not, credential.hosts)), None):
            kind = StallError if namespace else WaitError
            errors.append(kind(Reason.CREDENTIAL_UNUSABLE, f"{subject} is refused: {why}."))
        if not (selector := credential.secret_key_ref):
            continue
        where = f"the key {selector.key} of Secret {selector.name}"
        try:
            value = await ctx.secrets.get(key, selector.name, selector.key, is_fresh)
        except KubeError as error:
            ctx.queue.add_within(key, POLL_SECONDS)
            errors.append(WaitError(Reason.SECRET_NOT_FOUND, f"{subject} cannot read {where}: {error}"))
            continue
        if value is None:
            if not selector.optional:
                message = f"{subject} needs {where}. Create it, and the sandbox will go on by itself."
                errors.append(WaitError(Reason.SECRET_NOT_FOUND, message))
        elif re.fullmatch(VALUE_PATTERN, text := value.strip().decode("latin-1")):
            values[credential.name] = text
        else:
            message = f"{subject} needs 8 to 8,192 printable ASCII characters in {where}."
            errors.append(StallError(Reason.CREDENTIAL_UNUSABLE, message))
    return Resolved(values, rules, next(iter(errors), None))


async def bind(
    ctx: Context, sandbox: Sandbox, agent: AgentConnection, observed: ObservedSandbox
) -> ReconcileError | None:
    """Send the bindings unless the node has them. Return why the sandbox is not Ready, if it is not.

    A Secret that cannot be read raises nothing, since it must not keep the sandbox from pausing."""
    # Each sandbox has its own turn, so that they do not all renew at once.
    period, elapsed = divmod(time.time() + zlib.crc32(observed.uid.encode()), _RENEWAL_SECONDS)
    ctx.queue.add_within(key_of(sandbox), _RENEWAL_SECONDS - elapsed + 1)
    try:
        authority = await ctx.authorities.of(sandbox.metadata.namespace)
    except RetryError as error:
        ctx.queue.add_within(key_of(sandbox), POLL_SECONDS)
        return error
    resolved = await resolve(ctx, sandbox, is_fresh=False)
    if observed.bindings == _stamp(authority, sandbox, resolved, period):
        return resolved.error
    resolved = await resolve(ctx, sandbox, is_fresh=True)
    now, hosts = datetime.now(UTC), sorted({host for each in sandbox.credentials for host in each.hosts})
    leaf = certificates.server(authority.issuer, "Emberbox broker", now, LIFETIME, hosts) if hosts else None
    bindings = Bindings(
        stamp=_stamp(authority, sandbox, resolved, period),
        credentials=sandbox.credentials,
        values=resolved.values,
        namespace_rules=resolved.rules,
        identity=(leaf.text + certificates.key_text(leaf.key)).decode() if leaf else "",
        expires_at=now + LIFETIME,
    )
    await agent.client.put_bindings(observed.uid, bindings)
    return resolved.error


def _stamp(authority: Authority, sandbox: Sandbox, resolved: Resolved, period: float) -> str:
    parts = [each.to_json() for each in (*sandbox.credentials, resolved.rules)]
    content = json.dumps([sandbox.metadata.uid, parts, resolved.values, period])
    return hmac.digest(authority.stamp_key, content.encode(), "sha256").hex()[:32]

"""Asking for a sandbox to be rewound, and waiting until it has been."""

import secrets
from contextlib import suppress

from emberbox.errors import EmberboxError, NotReadyError
from emberbox.resources.client import ResourceClient
from emberbox_api.history import ONE_TIME_PREFIX, RewindStep
from emberbox_api.kube import Json
from emberbox_api.names import Kind
from emberbox_api.sandbox import SandboxStatus
from emberbox_api.status import Reason


async def rewind(client: ResourceClient, sandbox: Json, to: str | None, undo: bool) -> Json:
    """Return the Sandbox once it is again what its spec says. A request that has ended is withdrawn."""
    name, uid = sandbox["metadata"]["name"], sandbox["metadata"]["uid"]
    status, request = SandboxStatus.model_validate(sandbox["status"]), ONE_TIME_PREFIX + secrets.token_hex(8)
    if bool(to) == undo:
        raise EmberboxError("give either a target to rewind to, or undo")
    if not (target := to or (status.rewind and status.rewind.undo)):
        raise EmberboxError(f"Sandbox {name} has no rewind to undo")
    is_point = undo or any(each.id == target for each in status.history or ())
    fields = {"point": target if is_point else None, "checkpoint": None if is_point else target}
    written = await client.patch_spec(name, uid, rewind=fields | {"request": request})

    def has_ended(body: Json | None) -> bool:
        if not body or body["metadata"]["uid"] != uid or "deletionTimestamp" in body["metadata"]:
            raise NotReadyError(None, f"Sandbox {name} was deleted meanwhile")
        latest = SandboxStatus.model_validate(body["status"]).rewind
        if not latest or latest.request != request:
            if body["spec"].get("rewind", {}).get("request") != request:
                raise NotReadyError(None, f"someone else changed the rewind of {name} meanwhile")
            return False
        if latest.reason == Reason.SOURCE_NOT_FOUND:
            raise NotReadyError(
                latest.reason, f"there is no Checkpoint {target}, and no such point of {name}"
            )
        if latest.step in (RewindStep.FAILED, RewindStep.SKIPPED):
            why = ": ".join(filter(None, (latest.reason, latest.message)))
            raise NotReadyError(latest.reason, f"Sandbox {name} was not rewound, and is as it was: {why}")
        return latest.step is RewindStep.DONE

    if not client.waits:
        return written
    try:
        rewound = await client.watch(Kind.SANDBOX, name, has_ended) or written
    except NotReadyError:
        await _withdraw(client, name, request)
        raise
    # Or a manifest's own request would be merged with this one.
    await _withdraw(client, name, request)
    return await client.wait_until_ready(rewound)


async def _withdraw(client: ResourceClient, name: str, request: str) -> None:
    with suppress(EmberboxError):
        body = await client.get(Kind.SANDBOX, name)
        if body["spec"].get("rewind", {}).get("request") == request:
            await client.patch_spec(name, body["metadata"]["uid"], rewind=None)

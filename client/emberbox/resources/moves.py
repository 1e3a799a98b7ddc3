"""Asking for a sandbox to be moved, and waiting until it has been."""

import secrets

from emberbox.errors import NotReadyError
from emberbox.resources.client import ResourceClient
from emberbox_api.kube import Json
from emberbox_api.move import MoveCause, MoveStep
from emberbox_api.names import MOVE_ANNOTATION, Kind
from emberbox_api.sandbox import SandboxStatus
from emberbox_api.status import ConditionType, Reason


async def move(client: ResourceClient, sandbox: Json, to: str | None) -> Json:
    """Return the Sandbox once it is on its new node, and is again what its spec says."""
    name, uid = sandbox["metadata"]["name"], sandbox["metadata"]["uid"]
    request = secrets.token_hex(8) + (f"@{to}" if to else "")
    written = await client.patch(name, {"metadata": {"uid": uid, "annotations": {MOVE_ANNOTATION: request}}})

    def has_ended(body: Json | None) -> bool:
        if not body or body["metadata"]["uid"] != uid or "deletionTimestamp" in body["metadata"]:
            raise NotReadyError(None, f"Sandbox {name} was deleted meanwhile")
        status = SandboxStatus.model_validate(body["status"])
        latest = status.move
        if not latest or latest.request != request:
            if body["metadata"].get("annotations", {}).get(MOVE_ANNOTATION) != request:
                raise NotReadyError(None, f"someone else asked for a move of {name} meanwhile")
            return False
        if latest.step is MoveStep.FAILED:
            message = f"Sandbox {name} stays on {latest.from_node}: {latest.reason}: {latest.message}"
            raise NotReadyError(latest.reason, message)
        return latest.step is MoveStep.DONE and not status.holds(ConditionType.MOVING)

    if not client.waits:
        return written
    moved = await client.watch(Kind.SANDBOX, name, has_ended) or written
    # One that had failed or expired before is moved as it is.
    if SandboxStatus.model_validate(sandbox["status"]).holds(ConditionType.READY):
        moved = await client.wait_until_ready(moved)
    if (
        latest := SandboxStatus.model_validate(moved["status"]).move
    ) and latest.cause is MoveCause.CANNOT_START:
        message = (
            f"Sandbox {name} could not start on {latest.from_node}, and is on {moved['status']['nodeName']}"
        )
        raise NotReadyError(Reason.START_FAILED, message)
    return moved

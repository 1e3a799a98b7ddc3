"""`sandboxes/deadline`: moving a deadline, for someone who may not edit the Sandbox.

It only writes annotations. The operator acts on them, and applies the administrator's limits.
"""

import math
from datetime import UTC, datetime, timedelta
from http import HTTPStatus

from emberbox_api.deadline import DeadlineRequest
from emberbox_api.durations import to_moment
from emberbox_api.kube import MERGE_PATCH, Kube, KubeError, resource_path
from emberbox_api.names import EXPIRES_AT_ANNOTATION, WOKEN_AT_ANNOTATION, WOKEN_FOR_ANNOTATION, Kind
from emberbox_api.sandbox import Phase, Sandbox, State
from emberbox_gateway.refusals import RefusalError

_TRIES = 20


async def move(kube: Kube, namespace: str, name: str, asked: DeadlineRequest) -> Sandbox:
    """Return the object as it was before."""
    path = resource_path(Kind.SANDBOX, namespace, name)
    for _ in range(_TRIES):
        sandbox = Sandbox.model_validate(await kube.request("GET", path))
        if not (annotations := _annotations(sandbox, asked, datetime.now(UTC))):
            return sandbox
        patch = {
            "metadata": {"resourceVersion": sandbox.metadata.resource_version, "annotations": annotations}
        }
        try:
            await kube.request("PATCH", f"{path}?fieldManager=emberbox-gateway", patch, MERGE_PATCH)
            return sandbox
        except KubeError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
    raise RefusalError(HTTPStatus.SERVICE_UNAVAILABLE, f"Sandbox {name} keeps changing. Try again.")


def _annotations(sandbox: Sandbox, asked: DeadlineRequest, now: datetime) -> dict[str, str | None]:
    name, status, seen = sandbox.metadata.name, sandbox.status, sandbox.status.deadline
    if sandbox.spec.state is not State.RUNNING:
        message = (
            f"The spec of Sandbox {name} says {sandbox.spec.state}, so it has no deadline: resume it first."
        )
        raise RefusalError(HTTPStatus.CONFLICT, message)
    has_expired = bool(seen and seen.expired_at)
    if asked.wake:
        is_asked = seen and sandbox.metadata.annotations.get(WOKEN_AT_ANNOTATION) not in (
            None,
            "",
            seen.woken,
        )
        is_due = has_expired and not is_asked
        return {WOKEN_AT_ANNOTATION: written(now), WOKEN_FOR_ANNOTATION: None} if is_due else {}
    if asked.wake_for_seconds:
        return {
            WOKEN_AT_ANNOTATION: written(now),
            WOKEN_FOR_ANNOTATION: f"{math.ceil(asked.wake_for_seconds)}s",
        }
    if asked.seconds is not None:
        return {EXPIRES_AT_ANNOTATION: written(now + timedelta(seconds=asked.seconds))}

    if has_expired or status.phase is not Phase.RUNNING:
        state = "has expired" if has_expired else f"is {status.phase or Phase.PENDING}"
        raise RefusalError(
            HTTPStatus.CONFLICT, f"Sandbox {name} {state}, and only a running one can be refreshed."
        )
    requested = sandbox.metadata.annotations.get(EXPIRES_AT_ANNOTATION, "")
    unseen = to_moment(requested) if requested != (seen and seen.requested) else None
    present, wanted = unseen or status.expires_at, now + timedelta(seconds=asked.at_least_seconds or 0)
    return {EXPIRES_AT_ANNOTATION: written(wanted)} if present and present < wanted else {}


def written(moment: datetime) -> str:
    """To the microsecond, since only a new value counts."""
    return moment.strftime("%Y-%m-%dT%H:%M:%S.%fZ")

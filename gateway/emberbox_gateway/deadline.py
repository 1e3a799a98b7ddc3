"""`sandboxes/deadline`: moving a deadline, for someone who may not edit the Sandbox.

It only writes annotations. The operator acts on them, and applies the administrator's limits.
"""

import math
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from http import HTTPStatus

from emberbox_api.deadline import RENEWED_UNTIL_ANNOTATION, WOKEN_FOR_DEFAULT_ANNOTATION, DeadlineRequest
from emberbox_api.durations import to_moment
from emberbox_api.kube import MERGE_PATCH, Kube, KubeError, resource_path
from emberbox_api.names import EXPIRES_AT_ANNOTATION, WOKEN_AT_ANNOTATION, WOKEN_FOR_ANNOTATION, Kind
from emberbox_api.sandbox import Phase, Sandbox, State
from emberbox_gateway.refusals import RefusalError, require_uid

_TRIES = 20

Annotations = dict[str, str | None]


async def move(kube: Kube, namespace: str, name: str, asked: DeadlineRequest) -> Sandbox:
    return await annotate(
        kube, namespace, name, asked.uid, lambda sandbox: _annotations(sandbox, asked, datetime.now(UTC))
    )


async def annotate(
    kube: Kube, namespace: str, name: str, uid: str | None, decide: Callable[[Sandbox], Annotations]
) -> Sandbox:
    """Write what `decide` makes of the latest version. Return the object before the operator has seen it."""
    path = resource_path(Kind.SANDBOX, namespace, name)
    for _ in range(_TRIES):
        sandbox = Sandbox.model_validate(await kube.request("GET", path))
        require_uid(sandbox, uid)
        if not (annotations := decide(sandbox)):
            return sandbox
        patch = {
            "metadata": {"resourceVersion": sandbox.metadata.resource_version, "annotations": annotations}
        }
        try:
            body = await kube.request("PATCH", f"{path}?fieldManager=emberbox-gateway", patch, MERGE_PATCH)
            return Sandbox.model_validate(body)
        except KubeError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
    raise RefusalError(HTTPStatus.SERVICE_UNAVAILABLE, f"Sandbox {name} keeps changing. Try again.")


def _annotations(sandbox: Sandbox, asked: DeadlineRequest, now: datetime) -> Annotations:
    name, status, seen = sandbox.metadata.name, sandbox.status, sandbox.status.deadline
    if sandbox.spec.state is not State.RUNNING:
        message = (
            f"The spec of Sandbox {name} says {sandbox.spec.state}, so it has no deadline: resume it first."
        )
        raise RefusalError(HTTPStatus.CONFLICT, message)
    has_expired = bool(seen and seen.expired_at)
    woken = {
        WOKEN_AT_ANNOTATION: written(now),
        WOKEN_FOR_ANNOTATION: None,
        WOKEN_FOR_DEFAULT_ANNOTATION: None,
    }
    if asked.wake:
        is_asked = seen and sandbox.metadata.annotations.get(WOKEN_AT_ANNOTATION) not in (
            None,
            "",
            seen.woken,
        )
        is_due = has_expired and not is_asked
        return woken if is_due else {}
    if asked.wake_for_seconds:
        annotation = WOKEN_FOR_DEFAULT_ANNOTATION if asked.is_default else WOKEN_FOR_ANNOTATION
        return woken | {annotation: f"{math.ceil(asked.wake_for_seconds)}s"}
    if asked.seconds is not None:
        return {EXPIRES_AT_ANNOTATION: written(now + timedelta(seconds=asked.seconds))}

    if has_expired or status.phase is not Phase.RUNNING:
        state = "has expired" if has_expired else f"is {status.phase or Phase.PENDING}"
        raise RefusalError(
            HTTPStatus.CONFLICT, f"Sandbox {name} {state}, and only a running one can be refreshed."
        )
    requested = sandbox.metadata.annotations.get(EXPIRES_AT_ANNOTATION, "")
    unseen = to_moment(requested) if requested != (seen and seen.requested) else None
    present, wanted = unseen or with_renewal(sandbox), now + timedelta(seconds=asked.at_least_seconds or 0)
    # Putting a default deadline off does not make it a chosen one.
    annotation = RENEWED_UNTIL_ANNOTATION if _stays_a_default(sandbox) else EXPIRES_AT_ANNOTATION
    return {annotation: written(wanted)} if present and present < wanted else {}


def _stays_a_default(sandbox: Sandbox) -> bool:
    """Whether its deadline is one, with no change on its way to the operator that may replace it."""
    seen, requests = sandbox.status.deadline, sandbox.metadata.annotations | {RENEWED_UNTIL_ANNOTATION: ""}
    return bool(seen and seen.renews_for and seen.ttl == sandbox.spec.ttl and seen.has_seen(requests))


def with_renewal(sandbox: Sandbox) -> datetime | None:
    """The deadline, counting a renewal that the operator has yet to see."""
    present, seen = sandbox.status.expires_at, sandbox.status.deadline
    renewed = sandbox.metadata.annotations.get(RENEWED_UNTIL_ANNOTATION, "")
    if present and seen and seen.renews_for and renewed != seen.renewed:
        return max(present, to_moment(renewed) or present)
    return present


def written(moment: datetime) -> str:
    """To the microsecond, since only a new value counts."""
    return moment.strftime("%Y-%m-%dT%H:%M:%S.%fZ")

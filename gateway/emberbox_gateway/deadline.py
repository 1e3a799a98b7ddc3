"""Writing a deadline's annotations, for users who may not edit the Sandbox. The operator applies them."""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from http import HTTPStatus

from emberbox_api.deadline.annotations import Patch
from emberbox_api.deadline.requests import DeadlineRequest, NotRunningError, patch_for
from emberbox_api.kube import MERGE_PATCH, Kube, KubeError, resource_path
from emberbox_api.names import GATEWAY, Kind
from emberbox_api.sandbox import Sandbox
from emberbox_gateway.errors import HttpError, require_uid

_TRIES = 20


async def move(kube: Kube, namespace: str, name: str, request: DeadlineRequest) -> None:
    try:
        await annotate(kube, namespace, name, request.uid, partial(patch_for, request))
    except NotRunningError as error:
        raise HttpError(HTTPStatus.CONFLICT, str(error)) from None


async def annotate(
    kube: Kube, namespace: str, name: str, uid: str | None, decide: Callable[[Sandbox, datetime], Patch]
) -> Sandbox:
    """Write the annotations that `decide` gives for the latest version, and return the object as written."""
    path = resource_path(Kind.SANDBOX, namespace, name)
    for _ in range(_TRIES):
        sandbox = Sandbox.model_validate(await kube.request("GET", path))
        require_uid(sandbox, uid)
        if not (annotations := decide(sandbox, datetime.now(UTC))):
            return sandbox
        metadata = {"resourceVersion": sandbox.metadata.resource_version, "annotations": annotations}
        try:
            body = await kube.request(
                "PATCH", f"{path}?fieldManager={GATEWAY}", {"metadata": metadata}, MERGE_PATCH
            )
            return Sandbox.model_validate(body)
        except KubeError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
    raise HttpError(HTTPStatus.SERVICE_UNAVAILABLE, f"Sandbox {name} keeps changing. Try again.")

"""Sandboxes and Checkpoints in the JSON of E2B's API."""

import json
from contextlib import suppress
from datetime import UTC, datetime

from pydantic import TypeAdapter

from emberbox_api.kube import Json
from emberbox_api.names import MASKED_HOST_ANNOTATION, METADATA_ANNOTATION, TEMPLATE_ANNOTATION
from emberbox_api.network import OPEN, Egress
from emberbox_api.sandbox import COPIED_CREDENTIALS, Phase, Sandbox, State
from emberbox_api.sizes import to_mib
from emberbox_api.ttl import ExpiryAction
from emberbox_gateway.context import PublicContext
from emberbox_gateway.tokens import Purpose
from emberbox_node.wire import sandbox_id

ENVD_VERSION = "0.6.4"
"""SDKs ask only for what this version had."""
COPY_WARNING = {"Warning": f'299 - "{COPIED_CREDENTIALS}"'}
RUNNING, PAUSED = "running", "paused"

_AT_REST = (Phase.PAUSING, Phase.PAUSED, Phase.STOPPING, Phase.STOPPED, Phase.FAILED)
_USAGE = ("cpuUsedPct", "memTotal", "memUsed", "memCache", "diskTotal", "diskUsed")
SAMPLE_WIDTH = 1 + len(_USAGE)
_NEVER = "9999-01-01T00:00:00Z"
_METADATA = TypeAdapter(dict[str, str])


def state(sandbox: Sandbox) -> str:
    is_at_rest = sandbox.spec.state is not State.RUNNING or sandbox.status.phase in _AT_REST
    return PAUSED if is_at_rest or sandbox.status.hold else RUNNING


def egress(sandbox: Sandbox) -> Egress:
    """Return the rules. The status comes first, since it has what is inherited and the defaults."""
    sections = (each.egress for each in (sandbox.status.network, sandbox.spec.network) if each)
    return next(filter(None, sections), OPEN)


def template(sandbox: Sandbox) -> str | None:
    """Return what the sandbox was made from. A fork reports its parent's template."""
    source, inherited = sandbox.spec.source, sandbox.metadata.annotations.get(TEMPLATE_ANNOTATION)
    return inherited or source.checkpoint or source.image or source.sandbox


def summary(body: Json) -> Json:
    sandbox, started = Sandbox.model_validate(body), body["metadata"]["creationTimestamp"]
    size = sandbox.status.resources
    last_change = max(
        (each["lastTransitionTime"] for each in body["status"].get("conditions", ())), default=started
    )
    return {
        "sandboxID": sandbox_id(sandbox.metadata.uid),
        "templateID": template(sandbox),
        "alias": sandbox.metadata.name,
        "clientID": "emberbox",
        "envdVersion": ENVD_VERSION,
        "state": state(sandbox),
        "startedAt": started,
        "endAt": body["status"].get("expiresAt", _NEVER if state(sandbox) == RUNNING else last_change),
        "cpuCount": size.cpu if size else 0,
        "memoryMB": to_mib(size.memory) if size else 0,
        "diskSizeMB": to_mib(size.disk) if size else 0,
        "metadata": _metadata(sandbox),
        "pausedRetentionSeconds": None,
        "expiresAt": None,
    }


def detail(body: Json, context: PublicContext) -> Json:
    sandbox = Sandbox.model_validate(body)
    rules, ingress, ttl = egress(sandbox), sandbox.ingress, sandbox.spec.ttl
    lists = {"allowOut": rules.allow_out or [], "denyOut": rules.deny_out or []}
    mask = sandbox.metadata.annotations.get(MASKED_HOST_ANNOTATION)
    return summary(body) | {
        "domain": context.url.with_host(context.domains[-1]).host_port_subcomponent,
        "envdAccessToken": context.tokens.of(sandbox, Purpose.CONTROL),
        "trafficAccessToken": context.tokens.of(sandbox, Purpose.TRAFFIC),
        "allowInternetAccess": rules.allow_internet_access,
        "network": lists
        | {"allowPublicTraffic": ingress.allow_public_traffic}
        | ({"maskRequestHost": mask} if mask else {}),
        "lifecycle": {
            "autoResume": ingress.auto_resume,
            "onTimeout": "kill" if ttl and ttl.action is ExpiryAction.DELETE else "pause",
        },
    }


def sample(seconds: str, *figures: str) -> Json:
    moment = {
        "timestamp": datetime.fromtimestamp(int(seconds), UTC).isoformat(),
        "timestampUnix": int(seconds),
    }
    return moment | dict(zip(_USAGE, map(int, figures), strict=True))


def _metadata(sandbox: Sandbox) -> dict[str, str]:
    """Return the metadata, or none if someone has made its annotation invalid."""
    with suppress(ValueError, RecursionError):
        return _METADATA.validate_python(
            json.loads(sandbox.metadata.annotations.get(METADATA_ANNOTATION, ""))
        )
    return {}

"""`emberbox doctor`: what is wrong with a cluster, and how to fix it. It only reads."""

import asyncio
import re
import textwrap
from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta
from functools import partial

from emberbox_api import access, crd
from emberbox_api.kube import Json, Kube, KubeError
from emberbox_api.names import (
    API_SERVICE,
    BUCKET_CONFIG_MAP,
    CONNECT_GROUP,
    GROUP,
    IN_USE_ANNOTATION,
    NODE_LABEL,
    OPERATOR,
    ORPHANS,
    VERSION,
    Kind,
)
from emberbox_api.status import ConditionType, Reason, Status

Finding = tuple[str, str | None]
"""What was checked, and the problem if there is one."""

_OLDEST_KUBERNETES = (1, 32)
_INSTALL = "install or upgrade the chart"
_NAMED_LIMIT = 5
_MESSAGE_LIMIT = 160
_LONG_WAIT = timedelta(minutes=5)
_URGENT = (Reason.NODE_UNREACHABLE, Reason.NODE_OUTDATED, Reason.STORE_FULL)
_AGENTS = "app.kubernetes.io/component=agent"


async def check_cluster(kube: Kube, namespace: str) -> AsyncIterator[Finding]:
    has_gateway = False
    for what, check in (
        ("Kubernetes", _version),
        ("resources", _resources),
        ("admission policies", _policies),
        ("operator", _operator),
        ("gateway", _gateway),
        ("sandboxes", _sandboxes),
        ("orphans", _orphans),
    ):
        try:
            yield what, (problem := await check(kube, namespace))
            has_gateway |= check is _gateway and not problem
        except KubeError as error:
            yield what, f"cannot be checked: {error}"
            if not error.status:
                return
    try:
        nodes = await _list(kube, "/api/v1/nodes")
        bucket = (
            await kube.find(f"/api/v1/namespaces/{namespace}/configmaps/{BUCKET_CONFIG_MAP}") or {}
        ).get("data", {})
    except KubeError as error:
        yield "nodes", f"cannot be checked: {error}"
        return
    if bucket:
        yield (
            f"bucket {bucket['url']} (useless without its root key: keep a copy outside the cluster)",
            why_bucket_fails(bucket),
        )
    metadata = {each["metadata"]["name"]: each["metadata"] for each in nodes}
    labelled = [name for name in metadata if metadata[name].get("labels", {}).get(NODE_LABEL) == "true"]
    if not labelled:
        yield "nodes", f"no node accepts sandboxes: run kubectl label node NODE {NODE_LABEL}=true"
    for name in metadata:
        if name not in labelled and IN_USE_ANNOTATION in metadata[name].get("annotations", {}):
            yield (
                f"node {name}",
                f"it holds sandboxes and lacks {NODE_LABEL}=true: label it, and cordon it",
            )
    problems = await asyncio.gather(
        *(_node(kube, namespace, name, has_gateway, bucket.get("url")) for name in labelled)
    )
    for name, problem in zip(labelled, problems, strict=True):
        yield f"node {name}", problem


async def _version(kube: Kube, _: str) -> str | None:
    version = (await kube.request("GET", "/version"))["gitVersion"]
    is_old = tuple(map(int, re.findall("[0-9]+", version)[:2])) < _OLDEST_KUBERNETES
    return (
        f"it is {version}: upgrade it to {'.'.join(map(str, _OLDEST_KUBERNETES))} or later"
        if is_old
        else None
    )


async def _resources(kube: Kube, _: str) -> str | None:
    return await _missing(kube, crd.definitions(), "customresourcedefinitions")


async def _policies(kube: Kube, _: str) -> str | None:
    for kind, plural in (("Policy", "policies"), ("PolicyBinding", "policybindings")):
        wanted = [each for each in access.objects() if each["kind"] == f"ValidatingAdmission{kind}"]
        if missing := await _missing(kube, wanted, f"validatingadmission{plural}"):
            return missing
    return None


async def _missing(kube: Kube, wanted: list[Json], plural: str) -> str | None:
    paths = {each["metadata"]["name"]: f"/apis/{each['apiVersion']}/{plural}" for each in wanted}
    missing = [name for name, path in paths.items() if not await kube.find(f"{path}/{name}")]
    return f"there is no {', no '.join(missing)}: {_INSTALL}" if missing else None


async def _operator(kube: Kube, namespace: str) -> str | None:
    lease = await kube.find(f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/{OPERATOR}")
    if not lease:
        return f"no operator has run in {namespace}: {_INSTALL}, or give its namespace with -n"
    spec = lease["spec"]
    until = datetime.fromisoformat(spec["renewTime"]) + 2 * timedelta(seconds=spec["leaseDurationSeconds"])
    if spec.get("holderIdentity") and until > datetime.now(UTC):
        return None
    return f"no operator holds the Lease: see kubectl -n {namespace} logs deployment/{OPERATOR}"


async def _gateway(kube: Kube, namespace: str) -> str | None:
    if not (service := await kube.find(f"/apis/apiregistration.k8s.io/v1/apiservices/{API_SERVICE}")):
        return f"there is no APIService {API_SERVICE}: {_INSTALL}"
    try:
        await kube.request("GET", f"/apis/{CONNECT_GROUP}/{VERSION}")
    except KubeError as error:
        why = next(
            (each["message"] for each in service["status"].get("conditions", ()) if each["status"] != "True"),
            error,
        )
        return f"the API server cannot reach it ({why}): check its pods in {namespace}, and any firewall"
    return None


async def _sandboxes(kube: Kube, _: str) -> str | None:
    now = datetime.now(UTC)
    stuck = [
        f"{kind} {body['metadata']['namespace']}/{body['metadata']['name']} ({why})"
        for kind in Kind
        for body in await _list(kube, f"/apis/{GROUP}/{VERSION}/{kind.plural}")
        if (why := why_stuck(body, now))
    ]
    named = "; ".join(stuck[:_NAMED_LIMIT])
    return f"{len(stuck)} need attention, such as {named}. `kubectl describe` has the rest" if stuck else None


async def _orphans(kube: Kube, _: str) -> str | None:
    count = len(await _list(kube, f"/apis/{GROUP}/{VERSION}/{ORPHANS}"))
    return f"{count} have data and no object: see kubectl sandbox recover -A" if count else None


def why_bucket_fails(report: Json) -> str | None:
    """`report` is what the operator has written."""
    if not (report.get("problem") or report.get("rootKeys")):
        return "the operator has yet to read it"
    prefixes = {"problem": "", "damage": "Damaged: ", "notCollected": "The collector has stopped: "}
    return " ".join(prefix + report[name] for name, prefix in prefixes.items() if name in report) or None


def why_stuck(body: Json, now: datetime) -> str | None:
    """Return why an object needs attention, or what it has long been waiting for."""
    status = Status.model_validate(body["status"])
    if not (ready := status.condition(ConditionType.READY)):
        is_old = now - datetime.fromisoformat(body["metadata"]["creationTimestamp"]) > _LONG_WAIT
        return "the operator has not seen it" if is_old else None
    why = textwrap.shorten(f"{ready.reason}: {ready.message}".removesuffix(": "), _MESSAGE_LIMIT)
    if status.holds(ConditionType.STALLED) or ready.reason in _URGENT:
        return why
    moving = status.condition(ConditionType.MOVING)
    if moving and moving.status == "False" and moving.reason != Reason.QUEUED:
        return textwrap.shorten(f"cannot move: {moving.message}", _MESSAGE_LIMIT)
    durable = status.condition(ConditionType.DURABLE)
    if durable and durable.reason not in (Reason.UPLOADED, Reason.UPLOADING, Reason.CHANGING):
        return textwrap.shorten(f"not in the bucket: {durable.message}", _MESSAGE_LIMIT)
    waited = now - ready.last_transition_time
    is_long = ready.status != "True" and waited > _LONG_WAIT
    return f"for {waited // timedelta(minutes=1)} min, {why}" if is_long else None


async def _node(kube: Kube, namespace: str, name: str, has_gateway: bool, bucket: str | None) -> str | None:
    if not has_gateway:
        return await _why_no_agent(kube, namespace, name) or "cannot be checked without the gateway"
    try:
        report = await kube.request("GET", f"/apis/{CONNECT_GROUP}/{VERSION}/nodes/{name}/preflight")
    except KubeError as error:
        return await _why_no_agent(kube, namespace, name) or str(error)
    if bucket and report.get("bucket") != bucket:
        return f"its node agent has {report.get('bucket', 'no bucket')}, and the operator has {bucket}"
    return report.get("bucketProblem")


async def _why_no_agent(kube: Kube, namespace: str, node: str) -> str | None:
    find = partial(_list, kube, f"/api/v1/namespaces/{namespace}/pods", labelSelector=_AGENTS)
    try:
        pods = await find(fieldSelector=f"spec.nodeName={node}")
        unplaced = [] if pods else await find(fieldSelector="spec.nodeName=")
    except KubeError:
        return None
    for condition in (each for pod in unplaced for each in pod["status"].get("conditions", ())):
        return f"a node agent's pod is Pending: {condition.get('message')}"
    for container in (each for pod in pods for each in pod["status"].get("containerStatuses", ())):
        states = (*container["lastState"].values(), *container["state"].values())
        if not container["ready"] and (
            message := next(filter(None, (each.get("message") for each in states)), None)
        ):
            return str(message).strip().splitlines()[-1]
    return None


async def _list(kube: Kube, collection: str, **query: str) -> list[Json]:
    return [item async for page in kube.pages(collection, **query) for item in page["items"]]

"""Guard pods. Sandboxes are not pods, so each occupied node has one pod that stands for them in a drain.

A drain evicts it, which tells the operator to empty the node. Its finalizer keeps the drain waiting. A
PodDisruptionBudget would do that too, but would stop autoscalers from ever trying.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import aclosing
from http import HTTPStatus

from emberbox_api.kube import MERGE_PATCH, Json, Kube, KubeError, segment
from emberbox_api.names import FINALIZER, GUARD_LABEL
from emberbox_operator.options import Options

log = logging.getLogger(__name__)

_NAME_LIMIT = 253
_RETRY_SECONDS = 1
_GRACE_SECONDS = 24 * 3600
"""Karpenter stops waiting for a pod soon after its grace period."""


class Guards:
    def __init__(self, kube: Kube, options: Options, on_change: Callable[[str], None]) -> None:
        self.pods: dict[str, Json] | None = None
        """By node. None until they have been listed."""
        self._kube = kube
        self._image = options.guard_image
        self._path = f"/api/v1/namespaces/{segment(options.namespace)}/pods"
        self._on_change = on_change

    def is_evicted(self, node: str) -> bool:
        metadata = self.pods[node]["metadata"] if self.pods and node in self.pods else {}
        return "deletionTimestamp" in metadata and FINALIZER in metadata.get("finalizers", ())

    async def follow(self) -> None:
        while True:
            try:
                await self._list_and_watch()
            except KubeError as error:
                log.warning("cannot watch the guard pods: %s", error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def create(self, node: str, namespace: Json) -> None:
        await self._write("POST", self._path, _manifest(node, self._image, namespace))

    async def remove(self, pod: Json) -> None:
        """The finalizer goes first, so that our own deletion never looks like an eviction."""
        metadata = pod["metadata"]
        path, uid = f"{self._path}/{metadata['name']}", {"uid": metadata["uid"]}
        if FINALIZER in (finalizers := metadata.get("finalizers", ())):
            others = [each for each in finalizers if each != FINALIZER]
            await self._write("PATCH", path, {"metadata": uid | {"finalizers": others}}, MERGE_PATCH)
        await self._write("DELETE", path, {"gracePeriodSeconds": 0, "preconditions": uid})

    async def _list_and_watch(self) -> None:
        listing = await self._kube.request("GET", f"{self._path}?labelSelector={GUARD_LABEL}")
        before, pods = self.pods or {}, {each["spec"].get("nodeName", ""): each for each in listing["items"]}
        self.pods = pods
        for node in before | pods:
            self._on_change(node)
        version = listing["metadata"]["resourceVersion"]
        async with aclosing(self._kube.changes(self._path, version, labelSelector=GUARD_LABEL)) as changes:
            async for type, pod in changes:
                pods[node := pod["spec"].get("nodeName", "")] = pod
                if type == "DELETED":
                    del pods[node]
                self._on_change(node)

    async def _write(self, method: str, path: str, body: Json, *content_type: str) -> None:
        """If the pod has come or gone meanwhile, the watch will show that."""
        try:
            await self._kube.request(method, path, body, *content_type)
        except KubeError as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                raise


def _manifest(node: str, image: str, namespace: Json) -> Json:
    # `kubectl drain` asks for --force if a pod has no controller, and skips one that a DaemonSet controls.
    owner = {"apiVersion": "v1", "kind": "Namespace", "controller": True}
    owner |= {name: namespace["metadata"][name] for name in ("name", "uid")}
    container = {
        "name": "guard",
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        # As a pod's first process it ignores SIGTERM.
        "command": ["sleep", "infinity"],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    return {
        "metadata": {
            "name": f"emberbox-guard-{node}"[:_NAME_LIMIT].rstrip("-."),
            "labels": {GUARD_LABEL: "true"},
            "annotations": {"cluster-autoscaler.kubernetes.io/safe-to-evict": "true"},
            "ownerReferences": [owner],
            "finalizers": [FINALIZER],
        },
        "spec": {
            "nodeName": node,
            "containers": [container],
            "terminationGracePeriodSeconds": _GRACE_SECONDS,
            # Karpenter would not evict a pod that tolerated its NoSchedule taint.
            "tolerations": [{"operator": "Exists", "effect": "NoExecute"}],
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": 65532,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
        },
    }

"""Finds out whether memory from one node works on another, by moving a small sandbox between them."""

from emberbox._api import sdk_errors
from emberbox.config import Config
from emberbox.errors import EmberboxError
from emberbox.resources import manifests
from emberbox.resources.client import ResourceClient
from emberbox.sandbox import AsyncSandbox
from emberbox_api.kube import segment
from emberbox_api.names import CANARY_ANNOTATION, CLASS_LABEL, Kind

_HOSTNAME_LABEL = "kubernetes.io/hostname"
_FILL = "head -c 4194304 /dev/urandom > /dev/shm/canary && md5sum /dev/shm/canary"
# Memory, timers, the scheduler and the disk all have to work.
_CHECK = (
    "sleep 1 && cp /dev/shm/canary /canary && sync && cmp /canary /dev/shm/canary && md5sum /dev/shm/canary"
)


async def try_pair(config: Config, source: str, target: str, image: str) -> tuple[str, str]:
    """Raise unless the canary survives. Return the classes of the two nodes."""
    client = await ResourceClient.connect(config)
    with sdk_errors():
        nodes = [
            await client.kube.request("GET", f"/api/v1/nodes/{segment(each)}") for each in (source, target)
        ]
    labels = [each["metadata"].get("labels", {}) for each in nodes]
    if source == target or not all(CLASS_LABEL in each for each in labels):
        raise EmberboxError(f"give two different nodes that have the label {CLASS_LABEL}")
    spec = {
        "source": {"image": image},
        "resources": {"memory": "128Mi", "disk": "64Mi"},
        "nodeSelector": {_HOSTNAME_LABEL: labels[0].get(_HOSTNAME_LABEL, source)},
        "tolerations": [{"operator": "Exists"}],
        "ttl": {"duration": "30m", "action": "Delete"},
    }
    manifest = manifests.manifest(Kind.SANDBOX, None, "canary", spec)
    manifest["metadata"]["annotations"] = {CANARY_ANNOTATION: "true"}
    created = await client.create(manifest)
    canary = AsyncSandbox(created["metadata"]["name"], config)
    try:
        await client.wait_until_ready(created)
        before = await canary.run(_FILL, check=True)
        await client.wait_until_ready(await client.patch_spec(canary.name, nodeSelector=None))
        await canary.move(target)
        if (await canary.run(_CHECK, check=True)).stdout != before.stdout:
            raise EmberboxError(f"the canary's memory changed on its way from {source} to {target}")
    finally:
        await canary.delete()
    return labels[0][CLASS_LABEL], labels[1][CLASS_LABEL]

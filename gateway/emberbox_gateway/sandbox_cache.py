"""All Sandboxes of the cluster, by the id in their URLs."""

import json

from emberbox_api.kube import Json, Kube, resource_path
from emberbox_api.names import GROUP, MASKED_HOST_ANNOTATION, TOKEN_VERSION_ANNOTATION, VERSION, Kind
from emberbox_api.sandbox import Sandbox
from emberbox_gateway.informer import Informer
from emberbox_node.wire import sandbox_id


class SandboxCache(Informer):
    def __init__(self, kube: Kube) -> None:
        super().__init__(kube, f"/apis/{GROUP}/{VERSION}/{Kind.SANDBOX.plural}", _entry)

    async def find(self, id: str, is_expected: bool = False) -> Sandbox | None:
        """Return the cached Sandbox, which has only the fields that routing needs."""
        return Sandbox.model_validate_json(entry) if (entry := await self.get(id, is_expected)) else None

    def token_versions(self) -> list[tuple[str, str]]:
        """Each sandbox's id and the version of its tokens. Few have one, so few entries are parsed."""
        return [
            (
                id,
                json.loads(entry)["metadata"]["annotations"].get(TOKEN_VERSION_ANNOTATION, "")
                if TOKEN_VERSION_ANNOTATION in entry
                else "",
            )
            for id, entry in self._entries.items()
        ]

    async def read_latest(self, sandbox: Sandbox) -> Sandbox | None:
        metadata = sandbox.metadata
        body = await self._kube.find(resource_path(Kind.SANDBOX, metadata.namespace, metadata.name))
        return Sandbox.model_validate(body) if body and body["metadata"]["uid"] == metadata.uid else None


def _entry(body: Json) -> tuple[str, str]:
    metadata = _only(body["metadata"], "name", "namespace", "uid", "generation", "deletionTimestamp")
    metadata["annotations"] = _only(
        body["metadata"].get("annotations", {}), TOKEN_VERSION_ANNOTATION, MASKED_HOST_ANNOTATION
    )
    spec = _only(body["spec"], "source", "state", "ttl")
    spec["network"] = _only(body["spec"].get("network", {}), "ingress")
    status = _only(body["status"], "phase", "nodeName", "conditions", "expiresAt", "deadline", "hold", "move")
    status["network"] = _only(body["status"].get("network", {}), "ingress")
    return sandbox_id(metadata["uid"]), json.dumps({"metadata": metadata, "spec": spec, "status": status})


def _only(fields: Json, *names: str) -> Json:
    return {name: fields[name] for name in names if name in fields}

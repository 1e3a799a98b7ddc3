"""Sandboxes by id."""

import json

from emberbox_api.kube import Json, Kube, resource_path
from emberbox_api.names import GROUP, TOKEN_VERSION_ANNOTATION, VERSION, Kind
from emberbox_api.sandbox import Sandbox
from emberbox_gateway.mirror import Mirror
from emberbox_node.wire import sandbox_id


class Directory(Mirror):
    def __init__(self, kube: Kube) -> None:
        super().__init__(kube, f"/apis/{GROUP}/{VERSION}/{Kind.SANDBOX.plural}", _entry)

    async def find(self, id: str, is_expected: bool = False) -> Sandbox | None:
        """With only the fields that routing needs."""
        return Sandbox.model_validate_json(entry) if (entry := await self.get(id, is_expected)) else None

    async def afresh(self, sandbox: Sandbox) -> Sandbox | None:
        about = sandbox.metadata
        body = await self._kube.find(resource_path(Kind.SANDBOX, about.namespace, about.name))
        return Sandbox.model_validate(body) if body and body["metadata"]["uid"] == about.uid else None


def _entry(body: Json) -> tuple[str, str]:
    about = _only(body["metadata"], "name", "namespace", "uid", "generation", "deletionTimestamp")
    about["annotations"] = _only(body["metadata"].get("annotations", {}), TOKEN_VERSION_ANNOTATION)
    spec = _only(body["spec"], "source", "state", "ttl")
    spec["network"] = _only(body["spec"].get("network", {}), "ingress")
    status = _only(body["status"], "phase", "nodeName", "conditions", "expiresAt", "deadline", "hold")
    status["network"] = _only(body["status"].get("network", {}), "ingress")
    return sandbox_id(about["uid"]), json.dumps({"metadata": about, "spec": spec, "status": status})


def _only(fields: Json, *names: str) -> Json:
    return {name: fields[name] for name in names if name in fields}

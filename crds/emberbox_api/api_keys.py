"""Keys to the E2B API. Each is a ConfigMap in Emberbox's namespace, which holds only its hash."""

import hashlib
import secrets
from typing import Literal

from emberbox_api.kube import Json
from emberbox_api.names import API_KEY_LABEL, E2B_ROLE
from emberbox_api.schema import Model

NAME_PREFIX = "api-key-"
RBAC = "rbac.authorization.k8s.io"

_ID_LENGTH = 12


class ApiKey(Model):
    format: Literal["1"] = "1"
    sha256: str
    namespace: str
    namespace_uid: str
    """Keeps the key from working in a later namespace of the same name."""
    description: str = ""


def new_key() -> str:
    return f"e2b_{secrets.token_hex(20)}"


def digest(key: str) -> str:
    """A key is 160 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


def id_of(sha256: str) -> str:
    return sha256[:_ID_LENGTH]


def record(key: str, namespace: Json, own_namespace: str, description: str) -> Json:
    name, uid = namespace["metadata"]["name"], namespace["metadata"]["uid"]
    stored = ApiKey(sha256=digest(key), namespace=name, namespace_uid=uid, description=description)
    metadata = {
        "name": NAME_PREFIX + id_of(stored.sha256),
        "namespace": own_namespace,
        "labels": {API_KEY_LABEL: name},
    }
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": stored.to_json()}


def opt_in(namespace: str, gateway: list[Json]) -> Json:
    """Return the RoleBinding that lets the gateway write in a namespace. `gateway` is its RBAC subjects."""
    return {
        "apiVersion": f"{RBAC}/v1",
        "kind": "RoleBinding",
        "metadata": {"name": E2B_ROLE, "namespace": namespace},
        "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": E2B_ROLE},
        "subjects": gateway,
    }

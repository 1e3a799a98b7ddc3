"""The objects that make an API server an Emberbox cluster."""

import base64
from collections.abc import Iterator

from emberbox_api.kube import Json
from emberbox_api.names import (
    AGENT_ADDRESS_ANNOTATION,
    API_SERVICE,
    CONNECT_GROUP,
    GATEWAY,
    NODE_LABEL,
    PEER_ADDRESS_ANNOTATION,
    SYSTEM_NAMESPACE,
    VERSION,
)
from emberbox_api.roles import rules

NAMESPACE = SYSTEM_NAMESPACE
GATEWAY_HOSTNAME = f"{GATEWAY}.{NAMESPACE}.svc"

_RBAC = "rbac.authorization.k8s.io"


def _object(api_version: str, kind: str, name: str, namespace: str | None = None, **fields: object) -> Json:
    metadata = {"name": name, "namespace": namespace} if namespace else {"name": name}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}


def subjects(user: str) -> list[Json]:
    return [{"apiGroup": _RBAC, "kind": "User", "name": user}]


def _binding(kind: str, role: str, user: str, namespace: str | None = None) -> Json:
    reference = {"apiGroup": _RBAC, "kind": kind, "name": role}
    return _object(
        f"{_RBAC}/v1", f"{kind}Binding", user, namespace, roleRef=reference, subjects=subjects(user)
    )


def roles() -> Iterator[Json]:
    yield _object("v1", "Namespace", NAMESPACE)
    for user, granted in rules().items():
        for kind, namespace in (("ClusterRole", None), ("Role", NAMESPACE)):
            yield _object(f"{_RBAC}/v1", kind, user, namespace, rules=granted[kind])
            yield _binding(kind, user, user, namespace)
    yield _binding("Role", "extension-apiserver-authentication-reader", GATEWAY, "kube-system")


def gateway(port: int, authority: bytes) -> Iterator[Json]:
    yield _object(
        "v1", "Service", GATEWAY, NAMESPACE, spec={"type": "ExternalName", "externalName": "localhost"}
    )
    spec = {
        "group": CONNECT_GROUP,
        "version": VERSION,
        "groupPriorityMinimum": 100,
        "versionPriority": 100,
        "service": {"namespace": NAMESPACE, "name": GATEWAY, "port": port},
        "caBundle": base64.b64encode(authority).decode(),
    }
    yield _object("apiregistration.k8s.io/v1", "APIService", API_SERVICE, spec=spec)


def node(name: str, agent_address: str, peer_address: str) -> Json:
    manifest = _object("v1", "Node", name)
    manifest["metadata"] |= {
        "labels": {NODE_LABEL: "true", "kubernetes.io/hostname": name},
        "annotations": {AGENT_ADDRESS_ANNOTATION: agent_address, PEER_ADDRESS_ANNOTATION: peer_address},
    }
    return manifest

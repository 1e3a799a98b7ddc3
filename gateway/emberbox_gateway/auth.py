"""Who is calling, and whether they may.

The API server authenticates the user and names them in headers. The gateway trusts those only from a client
that holds its front-proxy certificate.
"""

import json
import ssl
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Self
from urllib.parse import unquote

from aiohttp import web

from emberbox_api.kube import Json, Kube, KubeError
from emberbox_api.names import CONNECT_GROUP, VERSION
from emberbox_gateway.errors import HttpError
from emberbox_node.tls import common_name

HEADER_LIMIT = 10_000
"""The most headers in a request. It is high because each of a user's groups is a header."""

_SETTINGS = "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication"
_REVIEWS = "/apis/authorization.k8s.io/v1/subjectaccessreviews"


@dataclass(frozen=True)
class FrontProxy:
    authority: str
    names: list[str]
    user_headers: list[str]
    group_headers: list[str]
    extra_prefixes: list[str]

    @classmethod
    async def discover(cls, kube: Kube) -> Self:
        data = (await kube.request("GET", _SETTINGS))["data"]
        if "requestheader-client-ca-file" not in data:
            raise KubeError(0, "the API server has no front proxy: give it --requestheader-client-ca-file")
        lists = ("allowed-names", "username-headers", "group-headers", "extra-headers-prefix")
        values = (json.loads(data.get(f"requestheader-{name}", "null")) or [] for name in lists)
        return cls(data["requestheader-client-ca-file"], *values)

    def server_context(self, serving: Path) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(serving / "tls.crt", serving / "tls.key")
        context.load_verify_locations(cadata=self.authority)
        # The authority may be an intermediate, whose root we are not given.
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        context.verify_mode = ssl.CERT_REQUIRED
        return context

    def user_of(self, request: web.Request) -> Json:
        """Return the caller, as the fields of a SubjectAccessReview."""
        headers = request.headers
        user = next((headers[name] for name in self.user_headers if headers.get(name)), None)
        if not user or (self.names and common_name(request.get_extra_info("peercert")) not in self.names):
            raise HttpError(HTTPStatus.UNAUTHORIZED, "requests must come through the API server")
        extra: dict[str, list[str]] = {}
        for prefix in self.extra_prefixes:
            for name, value in headers.items():
                if name.lower().startswith(prefix.lower()):
                    extra.setdefault(unquote(name[len(prefix) :].lower()), []).append(value)
        groups = [group for name in self.group_headers for group in headers.getall(name, [])]
        return {"user": user, "groups": groups, "extra": extra}


async def require_create(kube: Kube, user: Json, namespace: str, name: str, resource: str) -> None:
    """Require the verb `create`. A WebSocket opens with GET, so the API server has checked only `get`."""
    plural, _, subresource = resource.partition("/")
    attributes = {"group": CONNECT_GROUP, "version": VERSION, "resource": plural, "verb": "create"}
    attributes |= {"namespace": namespace, "name": name, "subresource": subresource}
    review = await kube.request("POST", _REVIEWS, {"spec": {**user, "resourceAttributes": attributes}})
    if not review["status"]["allowed"]:
        raise HttpError(
            HTTPStatus.FORBIDDEN,
            f'User "{user["user"]}" cannot create resource "{resource}"'
            f' in API group "{CONNECT_GROUP}" in the namespace "{namespace}"',
        )

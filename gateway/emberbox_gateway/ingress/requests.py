"""Reading a request's target and token, and rewriting it so that the guest sees neither."""

import re
from dataclasses import dataclass
from typing import Self
from urllib.parse import unquote

from aiohttp import hdrs, web
from multidict import CIMultiDict, MultiMapping

from emberbox_api.ingress import ERROR_HEADER, PORT_HEADER, SANDBOX_HEADER, TOKEN_HEADER, TOKEN_PARAMETER
from emberbox_api.names import MASKED_HOST_ANNOTATION
from emberbox_api.sandbox import Sandbox
from emberbox_gateway.ingress.errors import Cause, IngressError

_ID_HEADERS = (SANDBOX_HEADER, "E2b-Sandbox-Id")
_PORT_HEADERS = (PORT_HEADER, "E2b-Sandbox-Port")
_TOKEN_HEADERS = (TOKEN_HEADER, "E2b-Traffic-Access-Token")
_HOP_BY_HOP = (
    *("Connection", "Keep-Alive", "Proxy-Authenticate", "Proxy-Authorization", "Proxy-Connection"),
    *("TE", "Trailer", "Transfer-Encoding", "Upgrade", "Expect"),
)
HOST_MASK_PATTERN = r"^(?:[-.:\[\]a-zA-Z0-9]|\$\{PORT\}){1,255}$"
_COOKIE_DOMAIN = re.compile(r";\s*domain\s*=[^;]*", re.IGNORECASE)


@dataclass(frozen=True)
class Target:
    id: str
    port: int
    by_host: bool

    @classmethod
    def of(cls, request: web.BaseRequest, domains: list[str]) -> Self | None:
        """The host name comes first: a page must not be able to lend its origin to another sandbox."""
        label, _, rest = request.headers.get(hdrs.HOST, "").lower().partition(":")[0].partition(".")
        port, _, id = label.partition("-")
        if not (by_host := rest.removesuffix(".") in domains and port.isdecimal()):
            id, port = _first(request, _ID_HEADERS), _first(request, _PORT_HEADERS)
            if not id:
                return None
        if not re.fullmatch("[0-9]{1,5}", port) or not 0 < int(port) <= 0xFFFF:
            raise IngressError(
                Cause.BAD_REQUEST, f"Give a port from 1 to 65535, in the host or in {PORT_HEADER}."
            )
        return cls(id, int(port), by_host)


def token_of(request: web.BaseRequest, target: Target) -> str:
    given = _first(request, _TOKEN_HEADERS) or request.query.get(TOKEN_PARAMETER, "")
    if given or not target.by_host or _is_from_another_page(request):
        return given
    return next((value for name, value in _cookies(request) if name == TOKEN_PARAMETER), "")


def is_opened_in_browser(request: web.BaseRequest, target: Target) -> bool:
    """Whether a browser has the token in its URL, where the guest's scripts could read it."""
    wants_page = request.method == hdrs.METH_GET and "text/html" in request.headers.get(hdrs.ACCEPT, "")
    return target.by_host and wants_page and TOKEN_PARAMETER in request.query


def path_for_guest(request: web.BaseRequest) -> str:
    """Return the path and query byte for byte, less the token."""
    if not request.raw_path.startswith("/"):
        raise IngressError(Cause.BAD_REQUEST, "The gateway is not a forward proxy: ask for a path.")
    if TOKEN_PARAMETER not in request.query:
        return request.raw_path
    path, _, query = request.raw_path.partition("?")
    kept = [part for part in query.split("&") if unquote(part.partition("=")[0]) != TOKEN_PARAMETER]
    return f"{path}?{'&'.join(kept)}" if kept else path


def headers_for_guest(request: web.BaseRequest, scheme: str, masked_host: str | None) -> CIMultiDict[str]:
    headers = _without(request.headers, *_ID_HEADERS, *_PORT_HEADERS, *_TOKEN_HEADERS)
    if any(name == TOKEN_PARAMETER for name, _ in _cookies(request)):
        del headers[hdrs.COOKIE]
        if others := [f"{name}={value}" for name, value in _cookies(request) if name != TOKEN_PARAMETER]:
            headers[hdrs.COOKIE] = "; ".join(others)
    if TOKEN_PARAMETER in headers.get(hdrs.REFERER, ""):
        del headers[hdrs.REFERER]
    earlier = headers.getall(hdrs.X_FORWARDED_FOR, [])
    headers[hdrs.X_FORWARDED_FOR] = ", ".join((*earlier, request.remote or "unknown"))
    headers[hdrs.X_FORWARDED_PROTO] = "https" if request.secure else scheme
    if masked_host:
        headers[hdrs.X_FORWARDED_HOST], headers[hdrs.HOST] = request.host, masked_host
    return headers


def headers_for_client(answered: MultiMapping[str]) -> CIMultiDict[str]:
    headers = _without(answered, ERROR_HEADER, hdrs.SET_COOKIE)
    # All sandboxes share a domain, and none may set cookies for the others.
    for cookie in answered.getall(hdrs.SET_COOKIE, []):
        headers.add(hdrs.SET_COOKIE, _COOKIE_DOMAIN.sub("", cookie))
    return headers


def _without(headers: MultiMapping[str], *names: str) -> CIMultiDict[str]:
    named = (each.strip() for value in headers.getall(hdrs.CONNECTION, []) for each in value.split(","))
    dropped = {name.lower() for name in (*names, *_HOP_BY_HOP, *named)}
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in dropped)


def _first(request: web.BaseRequest, names: tuple[str, ...]) -> str:
    return next((request.headers[name] for name in names if name in request.headers), "")


def _cookies(request: web.BaseRequest) -> list[tuple[str, str]]:
    parts = (part.strip() for line in request.headers.getall(hdrs.COOKIE, []) for part in line.split(";"))
    return [part.partition("=")[::2] for part in parts if part]


def _is_from_another_page(request: web.BaseRequest) -> bool:
    """To a browser all sandboxes are one site, so SameSite does not keep them apart."""
    headers = request.headers
    if hdrs.ORIGIN in headers:
        return headers[hdrs.ORIGIN].partition("://")[2].lower() != request.host.lower()
    follows_link = request.method == hdrs.METH_GET and headers.get("Sec-Fetch-Dest") == "document"
    return headers.get("Sec-Fetch-Site") in ("same-site", "cross-site") and not follows_link


def masked_host(sandbox: Sandbox, port: int) -> str | None:
    mask = sandbox.metadata.annotations.get(MASKED_HOST_ANNOTATION, "")
    return mask.replace("${PORT}", str(port)) if re.fullmatch(HOST_MASK_PATTERN, mask) else None

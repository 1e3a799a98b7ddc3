"""Which requests may go out with which credentials. All of it is pure."""

import base64
import binascii
import re
from collections.abc import Iterator
from contextlib import suppress
from http import HTTPStatus
from urllib.parse import parse_qsl, unquote

import h11

from emberbox_agent.broker.channel import Binding, Route, Terms
from emberbox_agent.broker.errors import RefusedError

Headers = list[tuple[bytes, bytes]]

# TRACE and TRACK echo the request, and CONNECT leads past every rule.
_NEVER = (b"CONNECT", b"TRACE", b"TRACK")
_LOGIN_LIMIT = 1024
_HOP_BY_HOP = {b"connection", b"keep-alive", b"proxy-connection", b"te", b"trailer", b"upgrade"}
_FRAMING = {b"content-encoding", b"content-length", b"content-type", b"host", b"transfer-encoding"}
"""What the checks rely on, so that `Connection` cannot have it removed afterwards."""
OVERRIDES = {
    *(b"x-http-method", b"x-http-method-override", b"x-method-override"),
    *(b"x-original-url", b"x-rewrite-url"),
}
ROUTING = {b"forwarded", b"x-forwarded-host", b"x-host"}
"""A server's own proxy may route by these, and so take a value to another site."""


def without(headers: Headers, names: set[bytes]) -> Headers:
    """Leave out these headers, and those that are about one connection only."""
    listed = (text.lower().split(b",") for name, text in headers if name.lower() == b"connection")
    named = {each.strip() for line in listed for each in line} - _FRAMING
    return [each for each in headers if each[0].lower() not in _HOP_BY_HOP | names | named]


def host_of(head: h11.Request, port: int) -> str:
    """Return the request's host, unless a server could read the request otherwise than we do."""
    fields = dict(head.headers)
    if head.method.upper() in _NEVER:
        raise RefusedError(f"the method {head.method.decode()} is never passed on")
    if b"host" not in fields or not (head.target.startswith(b"/") or head.target == b"*"):
        raise RefusedError("a request needs a Host, and a path that begins with /")
    if b"transfer-encoding" in fields and (b"content-length" in fields or head.http_version != b"1.1"):
        raise RefusedError("the length of the request's body is ambiguous", HTTPStatus.BAD_REQUEST)
    return fields[b"host"].decode("latin-1").lower().removesuffix(f":{port}").removesuffix(".")


def path_of(head: h11.Request) -> str:
    return head.target.decode().partition("?")[0]


def query_of(head: h11.Request) -> list[tuple[str, str]]:
    return parse_qsl(head.target.decode().partition("?")[2].replace(";", "&"), keep_blank_values=True)


def segments_of(path: str) -> list[str]:
    """As the most lenient server would see them: decoded twice, split at backslashes, without parameters."""
    return [each.partition(";")[0].strip() for each in re.split(r"[/\\]", unquote(unquote(path)))]


def authorize(head: h11.Request, headers: Headers, terms: Terms) -> tuple[list[Binding], list[Binding]]:
    """Return the credentials that the request uses, and those whose `models` apply to it.

    One that uses none must still be a request that one of them allows."""
    if terms.refusal:
        raise RefusedError(terms.refusal)
    if host_of(head, 443) != terms.host:
        raise RefusedError(f"the Host must be {terms.host}, which the TLS handshake named")
    if b"#" in head.target or not {".", ".."}.isdisjoint(segments_of(path_of(head))):
        raise RefusedError("a path cannot have the segment . or .., or a fragment")
    used = [each for each in terms.bindings if _is_used(each, headers)]
    if not used:
        _refuse_misplaced(terms.bindings, headers)
    allowing = (each for each in terms.bindings if not _why_not(each, head))
    judging = used or sorted(allowing, key=lambda each: each.models is not None)[:1] or terms.bindings
    if why := next(filter(None, (_why_not(each, head) for each in judging)), None):
        raise RefusedError(why)
    return used, judging


def inject(headers: Headers, used: list[Binding]) -> tuple[Headers, list[bytes]]:
    """Return the headers with the values in them, and any encoded forms that those values went out in."""
    encoded = []
    for binding in used:
        is_constant = binding.set_to and len(binding.set_to) == 1
        if binding.value is None and not is_constant:
            raise RefusedError(f"the credential {binding.name} has no value: see the sandbox's conditions")
        value = binding.value or ""
        text = value.join(binding.set_to) if binding.set_to else _with_value(binding, headers, value)
        if text[:6].lower() == "basic " and value and value not in text:
            encoded.append(text[6:].rstrip("=").encode())
        name = binding.header.encode()
        headers = [each for each in headers if each[0].lower() != name.lower()]
        headers.append((name, text.encode("latin-1")))
    return headers, encoded


def _texts(binding: Binding, headers: Headers) -> Iterator[str]:
    name = binding.header.lower().encode()
    return (text.decode("latin-1") for each, text in headers if each.lower() == name)


def _login(text: str) -> list[str]:
    """The user and the password of Basic authentication, if it is that."""
    scheme, _, token = text.partition(" ")
    with suppress(binascii.Error, ValueError):
        if scheme.lower() == "basic":
            return base64.b64decode(token.strip(), validate=True).decode("latin-1").split(":", 1)
    return []


def _is_used(binding: Binding, headers: Headers) -> bool:
    return bool(binding.set_to) or any(binding.placeholder in _words(t) for t in _texts(binding, headers))


def _words(text: str) -> list[str]:
    return re.split(r"[^-\w]", " ".join([text, *_login(text)]))


def _refuse_misplaced(bindings: list[Binding], headers: Headers) -> None:
    """Clients differ in the header that they use, and the server would only call the key invalid."""
    for name, text in headers:
        words = _words(text.decode("latin-1"))
        if binding := next((each for each in bindings if each.placeholder in words), None):
            why = f"credentials[{binding.name}].header is {binding.header}"
            raise RefusedError(f"the placeholder is in the header {name.decode()}, but {why}")


def _with_value(binding: Binding, headers: Headers, value: str) -> str:
    """The guest cannot pad the value, since a server's error may quote a token's ends."""
    text, *others = _texts(binding, headers)
    *scheme, token = text.split() or [""]
    if not others and token == binding.placeholder and re.fullmatch(r"[-\w]{0,32}", " ".join(scheme)):
        return " ".join([*scheme, value])
    if not others and binding.placeholder in (login := _login(text)) and len(text) <= _LOGIN_LIMIT:
        filled = ":".join(value if each == binding.placeholder else each for each in login)
        return f"Basic {base64.b64encode(filled.encode('latin-1')).decode()}"
    raise RefusedError(
        f"the credential {binding.name} needs one {binding.header} header, with its placeholder alone, after"
        " a scheme such as Bearer, or as the user or password of Basic"
    )


def _why_not(binding: Binding, head: h11.Request) -> str | None:
    if binding.allow is None:
        return None
    rule, method, path = f"credentials[{binding.name}].allow", head.method.decode(), path_of(head)
    overrides = [name.decode() for name, _ in head.headers if name.replace(b"_", b"-") in OVERRIDES]
    if overrides := overrides + [name for name, _ in query_of(head) if name == "_method"]:
        return f"{overrides[0]} would override what {rule} checks"
    if not any(_covers(each, method, path) for each in binding.allow):
        return f"{method} {path} is not in {rule}"
    return None


def _covers(route: Route, method: str, path: str) -> bool:
    prefix = (route.path_prefix or "").rstrip("/")
    return method in (route.methods or [method]) and f"{path}/".startswith(f"{prefix}/")

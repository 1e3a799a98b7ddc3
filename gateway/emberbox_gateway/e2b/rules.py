"""Turns E2B's network `rules` into a Sandbox's credentials."""

import re
from collections.abc import Mapping
from http import HTTPStatus

from emberbox_api.checkpoint import Checkpoint
from emberbox_api.credentials import CREDENTIAL_LIMIT, VALUE, VALUE_PATTERN, Credential, matches
from emberbox_api.kube import Json
from emberbox_api.names import E2B_SECRET, Kind
from emberbox_api.sandbox import Sandbox
from emberbox_gateway.e2b import errors
from emberbox_gateway.e2b.requests import Rule
from emberbox_gateway.e2b.tenants import Tenant
from emberbox_gateway.e2b.vault import NAMED, Contents
from emberbox_gateway.errors import HttpError

_PREFIX = "e2b-rule-"
_REFERENCE = re.compile(r"\$\{e2b\.secrets\.([^{}]*)\}")
# Other headers' text is not masked in responses, where it may well occur for other reasons.
_SECRET_HEADER = re.compile("auth|cookie|credential|key|password|secret|signature|token", re.IGNORECASE)
_SCHEME = re.compile("(basic|bearer|token) +", re.IGNORECASE)


def is_from_a_rule(credential: Credential) -> bool:
    return credential.name.startswith(_PREFIX)


async def credentials_for(tenant: Tenant, rules: Mapping[str, list[Rule]]) -> list[Json]:
    """Store the secret values that the rules have as text, and return credentials that name them."""
    if not rules:
        return []
    in_use = await _keys_in_use(tenant) if (await tenant.vault.read()).old_literals() else None

    def translate(contents: Contents) -> list[Json]:
        found = credentials(rules, contents)
        if in_use is not None:
            contents.remove_literals(keeping=in_use)
        return found

    return await tenant.vault.change(translate)


def credentials(rules: Mapping[str, list[Rule]], contents: Contents) -> list[Json]:
    hosts = {host.lower(): each for host, each in rules.items()}
    if covered := next((each for each in hosts if matches(hosts.keys() - {each}, each)), None):
        raise errors.unsupported(f"rules for {covered} beside rules for a wildcard that covers it")
    by_header: dict[tuple[str, str], list[str]] = {}
    for host, listed in hosts.items():
        pairs = (pair for rule in listed for pair in rule.transform.headers.items())
        # A later rule replaces an earlier one's header.
        for pair in {name.lower(): (name, text.strip()) for name, text in pairs}.values():
            by_header.setdefault(pair, []).append(host)
    if len(by_header) > CREDENTIAL_LIMIT:
        raise errors.unsupported(f"rules that set more than {CREDENTIAL_LIMIT} different headers")
    return [
        Credential.model_validate(
            {
                "name": f"{_PREFIX}{number}",
                "hosts": its_hosts,
                "header": header,
                **_source(header, text, contents),
            }
        ).to_json()
        for number, ((header, text), its_hosts) in enumerate(by_header.items(), 1)
    ]


def _source(header: str, text: str, contents: Contents) -> Json:
    names = {each.lower() for each in _REFERENCE.findall(text)}
    if len(names) > 1 or VALUE in text or "${e2b." in _REFERENCE.sub("", text):
        raise errors.unsupported(f"an identity token, several secrets or the text {VALUE} in one header")
    if names:
        if not contents.about(key := NAMED + (name := names.pop())):
            raise HttpError(HTTPStatus.BAD_REQUEST, f"There is no secret named {name!r}.")
        set_to = _REFERENCE.sub(VALUE, text)
    elif _SECRET_HEADER.search(header):
        scheme = found[0] if (found := _SCHEME.match(text)) else ""
        if not re.fullmatch(VALUE_PATTERN, value := text.removeprefix(scheme)):
            message = f"The value of {header} needs 8 to 8,192 printable ASCII characters."
            raise HttpError(HTTPStatus.BAD_REQUEST, message)
        key, set_to = contents.put_literal(value), scheme + VALUE
    else:
        return {"setTo": text}
    # Optional, so that a sandbox can still resume after its secret has been destroyed.
    return {"setTo": set_to, "secretKeyRef": {"name": E2B_SECRET, "key": key, "optional": True}}


async def _keys_in_use(tenant: Tenant) -> set[str]:
    holders: list[Sandbox | Checkpoint] = [*map(Sandbox.model_validate, await tenant.list(Kind.SANDBOX))]
    holders += map(Checkpoint.model_validate, await tenant.list(Kind.CHECKPOINT))
    return {
        each.secret_key_ref.key for holder in holders for each in holder.credentials if each.secret_key_ref
    }

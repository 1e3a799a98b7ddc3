"""The logins in a sandbox's `.dockerconfigjson` Secrets.

A Secret never reaches skopeo as it is, since it can name a program for skopeo to run as root.
"""

import base64
import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from pydantic import Field, ValidationError

from emberbox_agent.images.errors import PullError
from emberbox_agent.images.reference import host_of, is_within, usual_host
from emberbox_api.schema import Model

LOGIN_LIMIT = 8
_FIELD_LIMIT = 16384


class _Entry(Model):
    auth: str | None = None
    username: str | None = None
    password: str | None = None
    identitytoken: str | None = None


class _DockerConfig(Model):
    auths: dict[str, _Entry] = Field(default_factory=dict)


@dataclass(frozen=True)
class Login:
    host: str
    pair: bytes = field(repr=False)
    """USER:PASSWORD"""
    identity_token: str = field(repr=False)

    def auth_file(self) -> bytes:
        entry = {"auth": base64.b64encode(self.pair).decode(), "identitytoken": self.identity_token}
        return json.dumps({"auths": {self.host: entry}}).encode()

    def hidden_in(self, text: str) -> str:
        """A registry can repeat in an error what it was sent."""
        password = self.pair.partition(b":")[2].decode(errors="replace")
        for secret in filter(None, (base64.b64encode(self.pair).decode(), self.identity_token, password)):
            # Go quotes a message once for each layer that it passes through.
            text = re.sub(r"\\*".join(map(re.escape, secret.replace("\\", "") or secret)), "***", text)
        return text


def fingerprint(login: Login | None) -> bytes:
    """Stands for it in a cache, which must not keep it."""
    return hashlib.blake2b(login.auth_file()).digest() if login else b""


def matching(docker_configs: Sequence[bytes], repository: str, places: Sequence[str]) -> list[Login]:
    """In the order to try them. One for the image's own name goes to its location, and never to a mirror."""
    host_for = {place: host_of(place) for place in places} | {repository: host_of(places[0])}
    logins = dict.fromkeys(
        login
        for number, text in enumerate(docker_configs, 1)
        for login in _logins_in(text, f"image pull Secret {number}", host_for)
    )
    if len(logins) > LOGIN_LIMIT:
        raise PullError(f"{len(logins)} logins in its Secrets match it, and the limit is {LOGIN_LIMIT}")
    return list(logins)


def _logins_in(text: bytes, secret: str, host_for: dict[str, str]) -> Iterator[Login]:
    try:
        auths = _DockerConfig.model_validate_json(text).auths
    except ValidationError:
        raise PullError(
            f'{secret} is not JSON of the form {{"auths": {{REGISTRY: {{"auth": ...}}}}}}'
        ) from None
    for key in sorted(auths, key=len, reverse=True):
        for name, host in host_for.items():
            if _covers(key, name) and (pair := _pair(auths[key], secret)):
                yield Login(host, pair, auths[key].identitytoken or "")


def _covers(key: str, repository: str) -> bool:
    """As a kubelet reads a key: any scheme and API version are dropped, and `*` matches within a label."""
    pattern, _, path = re.sub(r"^https?://", "", key).partition("/")
    path = re.sub(r"^v[12](/|$)", "", path).strip("/")
    host, _, name = repository.partition("/")
    wanted, found = (re.split("[.:]", usual_host(each)) for each in (pattern, host))
    return (
        len(wanted) == len(found)
        and all(map(fnmatchcase, found, wanted))
        and (not path or is_within(name, path))
    )


def _pair(entry: _Entry, secret: str) -> bytes | None:
    """None for the empty entry that Docker writes when a helper keeps the login."""
    if any(len(value or "") > _FIELD_LIMIT for _, value in entry):
        raise PullError(f"a field in {secret} has more than {_FIELD_LIMIT} characters")
    if not entry.auth:
        has_login = entry.username or entry.password or entry.identitytoken
        return f"{entry.username or ''}:{entry.password or ''}".encode() if has_login else None
    try:
        pair = base64.b64decode(entry.auth.strip() + "==")
    except ValueError:
        pair = b""
    if b":" not in pair:
        raise PullError(f"an `auth` in {secret} is not USER:PASSWORD in base64")
    return pair

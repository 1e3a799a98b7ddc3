"""Finds an image's logins in a sandbox's `.dockerconfigjson` Secrets.

A Secret is never passed to skopeo whole: it can name a credential helper, which skopeo would run as root.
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
from emberbox_agent.images.reference import canonical_host, host_of, is_within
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

    @property
    def auth(self) -> str:
        return base64.b64encode(self.pair).decode()

    def auth_file(self) -> bytes:
        entry = {"auth": self.auth, "identitytoken": self.identity_token}
        return json.dumps({"auths": {self.host: entry}}).encode()

    def redact(self, text: str) -> str:
        """Remove this login from a text, since a registry's error can echo what it was sent."""
        password = self.pair.partition(b":")[2].decode(errors="replace")
        for secret in filter(None, (self.auth, self.identity_token, password)):
            # Go escapes a message again at each layer, so allow any backslashes between the characters.
            text = re.sub(r"\\*".join(map(re.escape, secret.replace("\\", "") or secret)), "***", text)
        return text


def fingerprint(login: Login | None) -> bytes:
    """A cache key for a login, so that no cache keeps the login itself."""
    return hashlib.blake2b(login.auth_file()).digest() if login else b""


def matching(docker_configs: Sequence[bytes], repository: str, locations: Sequence[str]) -> list[Login]:
    """Return the logins for a repository, in the order to try them.

    A login for the image's own name is sent to its primary location, and never to a mirror."""
    host_for = {location: host_of(location) for location in locations} | {repository: host_of(locations[0])}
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
            if _key_matches(key, name) and (pair := _pair(auths[key], secret)):
                yield Login(host, pair, auths[key].identitytoken or "")


def _key_matches(key: str, repository: str) -> bool:
    """Match a key as the kubelet does: ignore the scheme and API version, and expand `*` within a label."""
    pattern, _, path = re.sub(r"^https?://", "", key).partition("/")
    path = re.sub(r"^v[12](/|$)", "", path).strip("/")
    host, _, name = repository.partition("/")
    wanted, found = (re.split("[.:]", canonical_host(each)) for each in (pattern, host))
    return (
        len(wanted) == len(found)
        and all(map(fnmatchcase, found, wanted))
        and (not path or is_within(name, path))
    )


def _pair(entry: _Entry, secret: str) -> bytes | None:
    """Return USER:PASSWORD, or None for the empty entry that Docker writes for a credential helper."""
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

"""Reads the Secrets and ConfigMaps that a spec names, when its agent needs them. None is kept or watched.

Agents cannot ask for a Secret by name, so a compromised node gets only those that its own sandboxes use.
"""

import base64
from collections.abc import Mapping

from emberbox_api.checkpoint import Template
from emberbox_api.kube import Json, Kube, KubeError, segment
from emberbox_api.sandbox import Sandbox
from emberbox_api.status import Reason
from emberbox_api.workload import ValueFrom
from emberbox_node.wire import SECRETS_LIMIT, Need, ObservedSandbox, Secrets, step_secret_key
from emberbox_operator.controllers.sandbox.building import stages_of
from emberbox_operator.runtime.errors import RetryError, StallError

_DOCKER_CONFIG, _OLD_DOCKER_CONFIG = ".dockerconfigjson", ".dockercfg"
_MISSING = {"Secret": Reason.SECRET_NOT_FOUND, "ConfigMap": Reason.CONFIG_MAP_NOT_FOUND}


class _TooLargeError(StallError, RetryError):
    """A person has to shrink the values, and only a retry will notice that they have."""


async def resolve(
    kube: Kube, sandbox: Sandbox, template: Template | None, observed: ObservedSandbox
) -> Secrets:
    spec, needs, reader = sandbox.spec, observed.needs, _Reader(kube, sandbox.metadata.namespace)
    pull_secrets = spec.image_pull_secrets if Need.LOGINS in needs else None
    env = spec.env if Need.ENV in needs else None
    files = spec.files if Need.FILES in needs else None
    stages = stages_of(template) if template and Need.STEPS in needs else []
    of_steps = [each for stage in stages for step in stage.steps or () for each in step.secrets or ()]
    secrets = Secrets(
        revision=observed.revision,
        needs=needs,
        logins=[await reader.login(each.name) for each in pull_secrets or ()],
        env=await reader.values({each.name: each.value_from for each in env or ()}),
        files=await reader.values({each.path: each.value_from for each in files or ()}),
        steps=await reader.values(
            {step_secret_key(each): ValueFrom(secret_key_ref=each.secret_key_ref) for each in of_steps}
        ),
    )
    values = (*secrets.logins, *secrets.env.values(), *secrets.files.values(), *secrets.steps.values())
    if sum(map(len, values)) > SECRETS_LIMIT:
        message = f"Its values from Secrets and ConfigMaps exceed {SECRETS_LIMIT} bytes, which is the limit."
        raise _TooLargeError(Reason.SETUP_FAILED, message)
    return secrets


class _Reader:
    def __init__(self, kube: Kube, namespace: str) -> None:
        self._kube = kube
        self._namespace = namespace
        self._read: dict[tuple[str, str], dict[str, bytes] | None] = {}

    async def login(self, name: str) -> bytes:
        data = await self._data("Secret", name)
        if data and _DOCKER_CONFIG in data:
            return data[_DOCKER_CONFIG]
        if data and _OLD_DOCKER_CONFIG in data:
            return b'{"auths": %s}' % data[_OLD_DOCKER_CONFIG]
        raise _missing("Secret", name, _DOCKER_CONFIG, data)

    async def values(self, sources: Mapping[str, ValueFrom | None]) -> dict[str, bytes]:
        values = {}
        for target, source in sources.items():
            if source and (selector := source.secret_key_ref or source.config_map_key_ref):
                kind = "Secret" if source.secret_key_ref else "ConfigMap"
                data = await self._data(kind, selector.name)
                if data and selector.key in data:
                    values[target] = data[selector.key]
                elif not selector.optional:
                    raise _missing(kind, selector.name, selector.key, data)
        return values

    async def _data(self, kind: str, name: str) -> dict[str, bytes] | None:
        if (kind, name) not in self._read:
            path = f"/api/v1/namespaces/{segment(self._namespace)}/{kind.lower()}s/{segment(name)}"
            try:
                body = await self._kube.find(path)
            except KubeError as error:
                raise RetryError(_MISSING[kind], f"Cannot read {kind} {name}: {error}") from error
            self._read[kind, name] = _data_of(body) if body else None
        return self._read[kind, name]


def _data_of(body: Json) -> dict[str, bytes]:
    is_secret = body["kind"] == "Secret"
    texts = {} if is_secret else body.get("data", {})
    encoded = body.get("data" if is_secret else "binaryData", {})
    return {key: text.encode() for key, text in texts.items()} | {
        key: base64.b64decode(value or "") for key, value in encoded.items()
    }


def _missing(kind: str, name: str, key: str, data: dict[str, bytes] | None) -> RetryError:
    if data is None:
        what = f"There is no {kind} {name} in this namespace. Create it"
    else:
        what = f"{kind} {name} has no key {key}. Add it"
    return RetryError(_MISSING[kind], f"{what}, and the sandbox will start by itself.")

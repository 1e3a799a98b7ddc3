"""The bodies of the HTTP API's requests, and the Sandbox specs that they translate to."""

import json
import re
from typing import Annotated, Any, ClassVar, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from emberbox.resources.manifests import without_empty
from emberbox_api.credentials import VALUE_PATTERN
from emberbox_api.durations import LONGEST
from emberbox_api.kube import Json
from emberbox_api.schema import Model, Text
from emberbox_api.ttl import ExpiryAction
from emberbox_gateway.ingress.requests import HOST_MASK_PATTERN

METADATA_LIMIT = 64 << 10
_SECRET_METADATA_LIMIT = 8 << 10
_DEFAULT_TIMEOUT = 300
"""As on E2B, use does not renew it."""

_Seconds = Annotated[int, Field(ge=0, le=LONGEST.total_seconds(), strict=True)]
_Timeout = Annotated[_Seconds, Field(ge=1)]
_Count = Annotated[int, Field(ge=1, strict=True)]


class Request(Model):
    """An unknown field is refused, and never dropped."""

    model_config = ConfigDict(extra="forbid", strict=True)

    unsupported: ClassVar[tuple[str, ...]] = ()
    """E2B's fields for features that Emberbox lacks. They are accepted only when empty."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if used := [name for name in cls.unsupported if fields.get(name) not in (None, False, [], {})]:
            raise ValueError(f"Emberbox does not support {', '.join(used)}")
        known = {field.alias for field in cls.model_fields.values()}
        return {
            name: value
            for name, value in fields.items()
            if name not in cls.unsupported and (value is not None or name not in known)
        }


class _Transform(Request):
    headers: dict[str, str] = Field(default_factory=dict, repr=False)


class Rule(Request):
    transform: _Transform = Field(default_factory=_Transform)


class _EgressLists(Request):
    # An empty list of dnsServers asks for something too, so that one is refused as unknown.
    unsupported: ClassVar[tuple[str, ...]] = ("egressProxy", "httpsPorts")

    allow_out: list[str] | None = None
    deny_out: list[str] | None = None
    rules: Annotated[dict[str, list[Rule]], Field(max_length=256)] = Field(default_factory=dict)


class NetworkUpdate(_EgressLists):
    allow_internet_access: bool | None = None


class _NewNetwork(_EgressLists):
    allow_public_traffic: bool = False
    mask_request_host: Annotated[str, Field(pattern=HOST_MASK_PATTERN)] | None = None
    expose_localhost_ports: bool = True

    @field_validator("expose_localhost_ports")
    @classmethod
    def _is_on(cls, value: bool) -> bool:
        if not value:
            raise ValueError("Emberbox cannot hide the ports that listen on loopback")
        return value


class _AutoResume(Request):
    enabled: bool


class NewVolume(Request):
    name: str


class _VolumeMount(NewVolume):
    path: str


class VolumeAttributes(Request):
    uid: int = -1
    gid: int = -1
    mode: int = -1


class NewSandbox(Request):
    unsupported = ("mcp", "iam", "pausedRetentionSeconds")

    timeout: _Timeout = _DEFAULT_TIMEOUT
    cpu_count: _Count | None = None
    memory_mb: Annotated[_Count | None, Field(alias="memoryMB")] = None
    auto_pause: bool = False
    auto_pause_memory: bool = True
    auto_resume: _AutoResume | bool = False
    allow_internet_access: bool | None = None
    network: _NewNetwork = Field(default_factory=_NewNetwork)
    metadata: dict[str, str] = Field(default_factory=dict)
    env_vars: dict[Text, Text] = Field(default_factory=dict)
    volume_mounts: list[_VolumeMount] | None = None
    secure: bool = True
    """Ignored: every sandbox needs its token."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if len(json.dumps(self.metadata)) > METADATA_LIMIT:
            raise ValueError(f"metadata has more than {METADATA_LIMIT} bytes as JSON")
        if self._resumes and not self.auto_pause:
            raise ValueError("autoResume needs autoPause")
        return self

    @property
    def _resumes(self) -> bool:
        return self.auto_resume if isinstance(self.auto_resume, bool) else self.auto_resume.enabled

    @property
    def has_lists(self) -> bool:
        return bool(self.network.allow_out or self.network.deny_out)

    def resources(self) -> Json:
        return without_empty(cpu=self.cpu_count, memory=self.memory_mb and f"{self.memory_mb}Mi")

    def spec(self, source: Json, source_is_open: bool = True) -> Json:
        action = ExpiryAction.PAUSE if self.auto_pause_memory else ExpiryAction.STOP
        is_open = self.allow_internet_access
        if is_open is None and self.has_lists:
            # In E2B's API a list closes nothing, whereas in a spec allowOut alone does.
            is_open = source_is_open
        egress = without_empty(
            allowInternetAccess=is_open,
            allowOut=self.network.allow_out,
            denyOut=self.network.deny_out,
        )
        if self.allow_internet_access is False and "image" not in source:
            # In E2B's API that closes everything, whereas a copy would inherit its template's list.
            egress.setdefault("allowOut", [])
        ingress = {"allowPublicTraffic": self.network.allow_public_traffic, "autoResume": self._resumes}
        return without_empty(
            source=source,
            resources=self.resources(),
            env=[{"name": name, "value": value} for name, value in self.env_vars.items()],
            ttl={
                "duration": f"{self.timeout}s",
                "action": action if self.auto_pause else ExpiryAction.DELETE,
            },
            network=without_empty(egress=egress, ingress=ingress),
            volumes=[{"name": each.name.lower(), "path": each.path} for each in self.volume_mounts or ()],
        )


class FromTemplate(NewSandbox):
    template_id: Annotated[Text, Field(alias="templateID", min_length=1, max_length=253)]


class FromImage(NewSandbox):
    image: str
    auto_pause: bool = True
    """This route and this default come from AgentENV's API."""
    disk_size_mb: Annotated[_Count | None, Field(alias="diskSizeMB")] = None

    def resources(self) -> Json:
        return super().resources() | without_empty(disk=self.disk_size_mb and f"{self.disk_size_mb}Mi")


class Connect(Request):
    unsupported = ("cpuCount", "memoryMB", "autoPause")

    timeout: _Timeout = _DEFAULT_TIMEOUT
    memory: bool = True


class Pause(Request):
    memory: bool = True
    require_healthy_guest: bool = False


class SetTimeout(Request):
    timeout: _Seconds


class Refresh(Request):
    duration: _Seconds = _DEFAULT_TIMEOUT


class Fork(Request):
    timeout: _Timeout | None = None
    """By default, each copy has its source's `ttl`."""
    count: Annotated[int, Field(ge=1, le=100)] = 1


class Snapshot(Request):
    name: str | None = None
    memory: bool = True


class SecretUpdate(Request):
    value: Annotated[str, Field(repr=False)]
    metadata: dict[str, str] | None = None

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        if not re.fullmatch(VALUE_PATTERN, self.value.strip()):
            raise ValueError("a value needs 8 to 8,192 printable ASCII characters")
        if len(json.dumps(self.metadata)) > _SECRET_METADATA_LIMIT:
            raise ValueError(f"metadata has more than {_SECRET_METADATA_LIMIT} bytes as JSON")
        return self


class NewSecret(SecretUpdate):
    name: Annotated[str, Field(max_length=128, pattern="^[-_a-zA-Z0-9]+$")]
    randomized_placeholder: bool = False

    @field_validator("name")
    @classmethod
    def _is_no_id(cls, name: str) -> str:
        if name.lower().startswith("sec_"):
            raise ValueError("only an id can begin with sec_")
        return name

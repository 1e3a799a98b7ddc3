"""The fields that a Sandbox and a template share: the VM's size, its image's logins, and where it may run."""

from enum import StrEnum
from typing import Annotated, Self

from pydantic import BeforeValidator, ConfigDict, Field

from emberbox_api.references import ReferenceName
from emberbox_api.schema import Model, number_or_text, rule, rules
from emberbox_api.sizes import size_schema, to_cpus
from emberbox_api.workload import GuestSpec

DEFAULT_CPU = 1
DEFAULT_MEMORY = "512Mi"
DEFAULT_DISK = "4Gi"

_LABEL = "[a-zA-Z0-9]([-a-zA-Z0-9]*[a-zA-Z0-9])?"
_PATH_PART = "[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*"
IMAGE_PATTERN = (
    f"^({_LABEL}([.]{_LABEL})*(:[0-9]+)?/)?{_PATH_PART}(/{_PATH_PART})*"
    "(:[a-zA-Z0-9_][-.a-zA-Z0-9_]{0,127})?(@sha256:[a-f0-9]{64})?$"
)
_IS_IMAGE = rule(
    f"self.matches('{IMAGE_PATTERN}')",
    "give an image reference in lower case and with no scheme, such as python:3.12-slim",
)
_ARE_LABELS = rule(
    "self.all(key, !format.qualifiedName().validate(key).hasValue()"
    " && !format.labelValue().validate(self[key]).hasValue())",
    "give labels of letters, digits, '-', '_' and '.', such as example.com/team: red",
)

ImageReference = Annotated[str, Field(max_length=512, json_schema_extra=rules(_IS_IMAGE))]
Labels = Annotated[
    dict[str, Annotated[str, Field(max_length=63)]],
    Field(max_length=64, json_schema_extra=rules(_ARE_LABELS)),
]
_Cpus = Annotated[
    int,
    Field(ge=1, le=32),
    BeforeValidator(lambda cpu: to_cpus(str(cpu))),
    number_or_text(
        "self >= 1 && self <= 32",
        "^([1-9]|[12][0-9]|3[0-2])([.]0{1,3}|000m)?$",
        "give whole CPUs from 1 to 32, such as 2 or 2000m",
        8,
    ),
]


class Resources(Model):
    """The size of the VM. A change applies at the next cold boot. A fork or restore starts with its
    source's size, and keeps whatever it leaves out here."""

    cpu: _Cpus | None = None
    """Whole virtual CPUs, 1 to 32. For an image the default is 1."""
    memory: Annotated[str, size_schema("128Mi", "256Gi")] | None = None
    """RAM, 128Mi to 256Gi. For an image the default is 512Mi."""
    disk: Annotated[str, size_schema("64Mi", "1Ti")] | None = None
    """Writable space on top of the image, 64Mi to 1Ti. It can only grow. For an image the default is 4Gi."""


class AttachedVolume(Model):
    name: str
    """The SandboxVolume that it is, or is a clone of."""
    size: str
    """Its full size."""
    private: bool | None = None
    """True for a private clone."""


class EffectiveResources(Model):
    """The size that the VM has."""

    cpu: int
    """Virtual CPUs."""
    memory: str
    """RAM."""
    disk: Annotated[str, Field(max_length=24)]
    """Writable space."""
    volumes: list[AttachedVolume] | None = None
    """A copy gets a private clone of each."""

    def for_copy(self) -> Self:
        clones = [each.model_copy(update={"private": True}) for each in self.volumes or ()]
        return self.model_copy(update={"volumes": clones or None})


class PullSecret(Model):
    name: ReferenceName
    """A Secret in this namespace, such as `kubectl create secret docker-registry` makes."""


class TolerationOperator(StrEnum):
    EQUAL = "Equal"
    EXISTS = "Exists"


class TaintEffect(StrEnum):
    NO_SCHEDULE = "NoSchedule"
    PREFER_NO_SCHEDULE = "PreferNoSchedule"
    NO_EXECUTE = "NoExecute"


class Toleration(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            rule(
                "self.operator == 'Exists' ? !has(self.value) || self.value == ''"
                " : has(self.key) && self.key != ''",
                "give a key with operator Equal, and no value with operator Exists",
            )
        )
    )

    key: Annotated[str, Field(max_length=317)] | None = None
    """The taint's key. With none, and operator Exists, every taint is tolerated."""
    operator: TolerationOperator = TolerationOperator.EQUAL
    """Equal compares the value, and Exists takes any."""
    value: Annotated[str, Field(max_length=63)] | None = None
    """The taint's value."""
    effect: TaintEffect | None = None
    """The taint's effect. If it is left out, any effect matches."""


class MachineSpec(GuestSpec):
    resources: Resources | None = None
    image_pull_secrets: Annotated[list[PullSecret], Field(max_length=16)] | None = None
    """Secrets with logins for the image's registry. They are not read after the image has been pulled."""
    node_selector: Labels | None = None
    """Labels that the node must have. They count only at placement."""
    tolerations: Annotated[list[Toleration], Field(max_length=32)] | None = None
    """Taints that the node may have, as for a Pod. They count only at placement, and a copy needs none."""

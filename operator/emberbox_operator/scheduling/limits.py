"""A namespace's limits: the operator's flags, which the namespace's annotations override."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Self

from emberbox_api import names
from emberbox_api.durations import to_timedelta
from emberbox_api.kube import Json
from emberbox_api.sizes import to_cpus, to_mib

log = logging.getLogger(__name__)

SETTINGS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "default_ttl": (names.DEFAULT_TTL_ANNOTATION, to_timedelta),
    "max_ttl": (names.MAX_TTL_ANNOTATION, to_timedelta),
    "max_cpu": (names.MAX_CPU_ANNOTATION, to_cpus),
    "max_memory": (names.MAX_MEMORY_ANNOTATION, to_mib),
    "max_disk": (names.MAX_DISK_ANNOTATION, to_mib),
}


@dataclass(frozen=True)
class Limits:
    default_ttl: timedelta | None = None
    max_ttl: timedelta | None = None
    max_cpu: int | None = None
    max_memory: int | None = None
    max_disk: int | None = None
    """In MiB, as `max_memory` is."""

    @property
    def has_quota(self) -> bool:
        return (self.max_cpu, self.max_memory, self.max_disk) != (None, None, None)

    @property
    def caps_vms(self) -> bool:
        return (self.max_cpu, self.max_memory) != (None, None)

    def within(self, namespace: Json | None) -> Self:
        """Apply a namespace's annotations. A bad value that got past the admission policy is ignored."""
        annotations = namespace["metadata"].get("annotations", {}) if namespace else {}
        own = {}
        for field, (annotation, read) in SETTINGS.items():
            try:
                if annotation in annotations:
                    own[field] = read(annotations[annotation])
            except ValueError as error:
                log.warning("ignoring a namespace's annotation %s: %s", annotation, error)
        return replace(self, **own)

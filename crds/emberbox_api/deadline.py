"""A sandbox's `ttl`, what its status remembers of it, and what `sandboxes/deadline` takes."""

from collections.abc import Mapping
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Self

from pydantic import ConfigDict, Field, model_validator

from emberbox_api.durations import LONGEST, Duration
from emberbox_api.names import EXPIRES_AT_ANNOTATION, GROUP, WOKEN_AT_ANNOTATION
from emberbox_api.schema import Model, rule, rules

RENEWED_UNTIL_ANNOTATION = f"{GROUP}/renewed-until"
WOKEN_FOR_DEFAULT_ANNOTATION = f"{GROUP}/woken-for-default"

_Seconds = Annotated[float, Field(ge=0, le=LONGEST.total_seconds())]


class ExpiryAction(StrEnum):
    PAUSE = "Pause"
    STOP = "Stop"
    DELETE = "Delete"


class Ttl(Model):
    """When the sandbox expires, and what happens then. A change starts the clock anew."""

    model_config = ConfigDict(
        json_schema_extra=rules(
            rule(
                "!has(self.deleteAfter) || self.action != 'Delete'",
                "action Delete leaves nothing to delete later: leave out one of the two",
                ".deleteAfter",
            )
        )
    )

    duration: Duration | None = None
    """From each start or resume, such as 90s or 1h30m."""
    idle: Duration | None = None
    """Without an attached command, a transfer, a forwarded connection or a request."""
    default_duration: Duration | None = None
    """For a sandbox with neither duration nor idle, in place of its namespace's default-ttl. Use renews
    such a deadline."""
    action: ExpiryAction = ExpiryAction.PAUSE
    """Pause keeps memory and disk, and Stop the disk. Delete removes the object, which Git may create
    again."""
    delete_after: Duration | None = None
    """Delete the object once it has been expired for this long."""

    @property
    def loses_nothing(self) -> bool:
        return self.action is ExpiryAction.PAUSE and not self.delete_after


class Deadline(Model):
    """What the deadline was worked out from, so that only a change of these moves it."""

    ttl: Ttl | None = None
    state: str
    """The spec's."""
    requested: str | None = None
    """The last value of the annotation emberbox.dev/expires-at."""
    woken: str | None = None
    """The last value of the annotation emberbox.dev/woken-at."""
    woken_for: str | None = None
    """The duration that came with it, until the VM is up and that begins."""
    renewed: str | None = None
    """The last value of the annotation emberbox.dev/renewed-until."""
    renews_for: str | None = None
    """How far use puts the deadline off. Only a default deadline has this, and none that was chosen."""
    expired_at: datetime | None = None
    """When the sandbox expired, if it has."""

    def has_seen(self, annotations: Mapping[str, str]) -> bool:
        seen = {
            EXPIRES_AT_ANNOTATION: self.requested,
            WOKEN_AT_ANNOTATION: self.woken,
            RENEWED_UNTIL_ANNOTATION: self.renewed,
        }
        return all((annotations.get(name) or value) == value for name, value in seen.items())


class DeadlineRequest(Model):
    """Exactly one of the first four. Seconds count from now, by the gateway's clock."""

    model_config = ConfigDict(extra="forbid")

    seconds: _Seconds | None = None
    """Replace the deadline. A future one wakes an expired sandbox."""
    at_least_seconds: _Seconds | None = None
    """Put off the deadline of a running sandbox, if it is sooner."""
    wake: bool = False
    """Start the `ttl` of an expired sandbox anew."""
    wake_for_seconds: Annotated[_Seconds, Field(ge=1)] | None = None
    """Start the clock of any sandbox anew, with this duration. It runs from when the VM is up."""
    is_default: bool = False
    """Nobody chose `wakeForSeconds`, so use renews that deadline."""
    uid: str | None = None
    """Refuse if the sandbox of this name has another."""

    @model_validator(mode="after")
    def _has_one(self) -> Self:
        numbers = self.seconds, self.at_least_seconds, self.wake_for_seconds
        if sum(each is not None for each in numbers) + self.wake != 1:
            raise ValueError("give exactly one of seconds, atLeastSeconds, wake and wakeForSeconds")
        if self.is_default and not self.wake_for_seconds:
            raise ValueError("isDefault goes only with wakeForSeconds")
        return self

"""A Sandbox's `spec.ttl` and `status.deadline`. The package `deadline` has the rules."""

from datetime import datetime
from enum import StrEnum

from pydantic import ConfigDict

from emberbox_api.durations import Duration
from emberbox_api.schema import Model, rule, rules


class ExpiryAction(StrEnum):
    PAUSE = "Pause"
    STOP = "Stop"
    DELETE = "Delete"


class Ttl(Model):
    """When the sandbox expires, and what happens then. A change restarts the clock."""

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
    """The time that it runs after each start or resume, such as 90s or 1h30m."""
    idle: Duration | None = None
    """The time that it may go without an attached command, a transfer, a connection or a request."""
    default_duration: Duration | None = None
    """For a sandbox with neither duration nor idle, in place of its namespace's default-ttl. Use renews
    such a deadline."""
    action: ExpiryAction = ExpiryAction.PAUSE
    """Pause keeps memory and disk, and Stop the disk. Delete removes the object, which Git may create
    again."""
    delete_after: Duration | None = None
    """Delete the object once it has been expired for this long."""

    @property
    def is_destructive(self) -> bool:
        """Whether an expiry loses memory or more, at once or later."""
        return self.action is not ExpiryAction.PAUSE or bool(self.delete_after)


class Deadline(Model):
    """The inputs that the deadline was computed from. Only a change of these moves it."""

    ttl: Ttl | None = None
    state: str
    """The last value of spec.state."""
    requested: str | None = None
    """The last value of the annotation emberbox.dev/expires-at."""
    woken: str | None = None
    """The last value of the annotation emberbox.dev/woken-at."""
    woken_for: str | None = None
    """The duration of that wake. It is kept here until the VM is up and the clock starts."""
    renewed: str | None = None
    """The last value of the annotation emberbox.dev/renewed-until."""
    renews_for: str | None = None
    """How far ahead use keeps the deadline. Only a default deadline has this."""
    expired_at: datetime | None = None
    """When the sandbox expired, if it has."""

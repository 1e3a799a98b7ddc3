"""A sandbox's history, and its rewinds. A point of history is a Checkpoint that the sandbox owns."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated

from pydantic import ConfigDict, Field

from emberbox_api.durations import Duration, cel_is_duration
from emberbox_api.machine import EffectiveResources
from emberbox_api.references import ObjectName
from emberbox_api.schema import Model, exactly_one, rule, rules

ONE_TIME_PREFIX = "once-"
"""Begins a request that nothing will apply again, so that it need not be remembered."""
REQUESTS_REMEMBERED = 64


class History(Model):
    """Points that are taken by themselves while the sandbox runs. An idle guest gets none."""

    model_config = ConfigDict(
        json_schema_extra=rules(
            rule(
                f"!{cel_is_duration('self.every')} || duration(self.every) >= duration('5s')",
                "give 5s or more",
                ".every",
            )
        )
    )

    every: Duration
    """The time between two points, from 5s."""
    keep: Annotated[int, Field(ge=1, le=64)] = 6
    """How many are kept."""


class RewindRequest(Model):
    """Take the sandbox back, in place. The state before that is kept as a point of its history."""

    model_config = ConfigDict(json_schema_extra=rules(exactly_one("checkpoint", "point")))

    checkpoint: ObjectName | None = None
    """A Checkpoint in this namespace."""
    point: ObjectName | None = None
    """The id of a point in status.history."""
    request: Annotated[str, Field(min_length=1, max_length=64)]
    """Any text. Each new value counts once."""


class PointCause(StrEnum):
    INTERVAL = "Interval"
    REWIND = "Rewind"


class Point(Model):
    id: str
    """Also the name of the Checkpoint that has it."""
    cause: PointCause
    """Interval: it was due. Rewind: it is the state before the last rewind."""
    taken_at: datetime
    """When it was taken."""
    durable: bool | None = None
    """True once the bucket has it."""


class RewindStep(StrEnum):
    PREPARING = "Preparing"
    REWINDING = "Rewinding"
    DONE = "Done"
    FAILED = "Failed"
    SKIPPED = "Skipped"


class Rewind(Model):
    """The sandbox's latest rewind."""

    request: str
    """From the spec, unless the cause is a loss of memory."""
    after_loss: bool | None = None
    """True if `onMemoryLoss` has asked for it."""
    step: RewindStep
    """Preparing: the target is brought to its node. Rewinding: the node is at it. In the end, Done, Failed
    or Skipped. Only Done has changed anything."""
    target: str
    """The Checkpoint or the point."""
    target_uid: str | None = None
    """Its UID on the node."""
    resources: EffectiveResources | None = None
    undo_uid: str | None = None
    """The UID of the point that gets the present state."""
    undo: str | None = None
    """The point with the state before the last rewind that was done."""
    reason: str | None = None
    """A stable word for why it failed."""
    message: str | None = None
    """Why it failed, or was skipped."""
    failed_at: datetime | None = None
    """When it failed."""
    refused: list[str] | None = None
    """The points that a rewind after a loss has tried in vain."""
    counted: list[str] | None = None
    """The spec's latest requests, which do not count again."""

    @property
    def is_under_way(self) -> bool:
        return self.step in (RewindStep.PREPARING, RewindStep.REWINDING)


class Branch(Model):
    """What its rewinds have left behind, so that no loss takes it back there."""

    origin: str | None = None
    """The target of the last rewind that was asked for. It stands in until there is a later point."""
    origin_uid: str | None = None
    """Its UID on the node."""
    since: datetime | None = None
    """When that rewind was done. A pause or a stop from before then is left behind."""
    abandoned: list[str] | None = None
    """The points that its present state does not come from."""

"""A sandbox's move from one node to another, as its status shows it."""

from datetime import datetime
from enum import StrEnum

from emberbox_api.schema import Model


class MoveCause(StrEnum):
    REQUEST = "Request"
    DRAIN = "Drain"
    CANNOT_START = "CannotStart"


class MoveStep(StrEnum):
    COPYING = "Copying"
    HANDING_OVER = "HandingOver"
    STARTING = "Starting"
    RETURNING = "Returning"
    DONE = "Done"
    FAILED = "Failed"


class Move(Model):
    """The sandbox's latest move to another node."""

    cause: MoveCause
    """Request: someone asked. Drain: its node is being emptied. CannotStart: its node is full, does not
    match its memory, or cannot get its source."""
    step: MoveStep
    """Copying: the guest runs while most data goes. HandingOver: it is paused while the rest goes.
    Starting: it belongs to the new node. Returning: the handover has failed, and it starts where it was.
    In the end, Done or Failed."""
    from_node: str
    """The node that it leaves."""
    to_node: str | None = None
    """The node that it goes to, if one was found."""
    request: str | None = None
    """The last value of the annotation emberbox.dev/move that was acted on."""
    discards_memory: bool | None = None
    """True if no node matches its memory, so that it moves as a disk, as `onMemoryLoss` allows."""
    started_at: datetime
    """When the move began."""
    paused_at: datetime | None = None
    """When the handover began, if the guest was running then."""
    ended_at: datetime | None = None
    """When it was done, or given up."""
    troubled_since: datetime | None = None
    """Since when it has been failing, while it is still tried."""
    failures: int | None = None
    """How many moves in a row have failed."""
    reason: str | None = None
    """A stable word for why it failed."""
    message: str | None = None
    """Why it failed."""

    @property
    def is_under_way(self) -> bool:
        return self.step not in (MoveStep.DONE, MoveStep.FAILED)

    @property
    def is_between_nodes(self) -> bool:
        """Whether the sandbox may have no VM for the move's sake."""
        return self.step in (MoveStep.HANDING_OVER, MoveStep.STARTING, MoveStep.RETURNING)

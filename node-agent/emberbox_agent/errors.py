"""One family of errors. The reason and the message go unchanged to `kubectl describe`."""

from emberbox_api.status import Reason
from emberbox_node.bucket.client import BucketError, DamageError
from emberbox_node.wire import Problem, Room

_MESSAGE_LIMIT = 2000


class AgentError(Exception):
    """A step failed and will be tried again, with backoff."""

    stalled = False
    retry_after: float | None = None
    """In place of the backoff."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason

    def as_problem(self) -> Problem:
        return Problem(reason=self.reason, message=str(self)[:_MESSAGE_LIMIT], stalled=self.stalled)


class StalledError(AgentError):
    """It needs a person. It is still tried again, since they may fix it without telling us."""

    stalled = True


class UnusableCheckpointError(StalledError):
    """Memory cannot be restored exactly."""


class CorruptError(UnusableCheckpointError):
    def __init__(self, message: str) -> None:
        super().__init__(Reason.CHECKPOINT_CORRUPT, message)


class NoRoomError(AgentError):
    """It is tried again as soon as any room is freed."""

    def __init__(self, reason: Reason, message: str, lacks: Room | None) -> None:
        """`lacks` is None if no eviction would be enough."""
        super().__init__(reason, message)
        self.lacks = lacks


class SetupError(Exception):
    """The agent cannot start on this node."""


def as_agent_error(error: Exception) -> AgentError:
    if isinstance(error, AgentError):
        return error
    if isinstance(error, BucketError):
        return (StalledError if isinstance(error, DamageError) else AgentError)(error.reason, str(error))
    return AgentError(Reason.NODE_ERROR, f"On the node: {str(error) or repr(error)}")

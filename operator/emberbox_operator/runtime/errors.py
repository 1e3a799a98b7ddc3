"""How a step ends its reconcile early. The type says what happens next: wait, retry or stall."""

from emberbox_node.wire import Problem


class ReconcileError(Exception):
    """With a reason, the error goes into the object's conditions. With none, the status is left alone."""

    def __init__(self, reason: str | None = None, message: str = "") -> None:
        super().__init__(message)
        stalled = isinstance(self, StallError)
        self.problem = Problem(reason=reason, message=message, stalled=stalled) if reason else None


class WaitError(ReconcileError):
    """Nothing can be done until a watch event or an agent's report puts the key back on the queue."""


class RetryError(ReconcileError):
    """No event will tell when the cause has gone, so the queue tries again after a delay."""


class StallError(ReconcileError):
    """A person has to act. The object gets the Stalled condition."""


class ConflictError(WaitError):
    """A write failed because the object has changed or gone, as the watch is about to report."""

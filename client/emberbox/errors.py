"""The SDK's errors. Their messages can be shown to a user as they are."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from emberbox.output import Result


class EmberboxError(Exception):
    """The base of all the SDK's errors."""


class ApiError(EmberboxError):
    """The API server or the gateway refused. `status` is the HTTP status, or 0 if there was no answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class NotReadyError(EmberboxError):
    """A wait failed. `reason` is the last reason in the object's Ready condition, if it had one."""

    def __init__(self, reason: str | None, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class StreamError(EmberboxError):
    """A command, transfer or connection ended with no result."""


class TransferError(EmberboxError):
    """A file could not be read or written, on either side. `errno` is the guest's cause, if it gave one."""

    def __init__(self, message: str, errno: int | None = None) -> None:
        super().__init__(message)
        self.errno = errno


class CommandError(EmberboxError):
    """A command that was run with `check` did not exit with 0."""

    def __init__(self, result: "Result", message: str) -> None:
        super().__init__(message)
        self.result = result


class CopiedCredentialsWarning(UserWarning):
    """A fork or Checkpoint has all that was in its source's memory and on its disk."""

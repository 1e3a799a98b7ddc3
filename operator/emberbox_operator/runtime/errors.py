"""The two ways in which a reconcile ends early without having failed."""

from emberbox_node.wire import Problem


class BlockedError(Exception):
    """The object cannot move until something that it depends on changes."""

    def __init__(self, reason: str, message: str, stalled: bool = False) -> None:
        self.problem = Problem(reason=reason, message=message, stalled=stalled)


class BuildFailedError(BlockedError):
    """A template is given up for good."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(reason, message, stalled=True)


class SupersededError(Exception):
    """There is nothing to say yet. An event is on its way, and will bring the key back."""

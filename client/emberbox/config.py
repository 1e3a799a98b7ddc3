"""Which cluster to use, and how."""

from collections.abc import Callable
from dataclasses import dataclass

from emberbox_api.deadline import DEFAULT_SECONDS


class DefaultSeconds(int):
    """A `ttl` that the user did not choose. Use renews such a deadline, so it never ends work."""


DEFAULT_TTL: int = DefaultSeconds(DEFAULT_SECONDS)
"""For a sandbox that is not made from a manifest."""


@dataclass(frozen=True, kw_only=True)
class Config:
    """A field that is left out gets the value that kubectl would use."""

    namespace: str | None = None
    context: str | None = None
    kubeconfig: str | None = None
    wait: float = 600
    """Seconds to wait for a change of state, and for a broken stream to come back. With 0, nothing waits."""
    on_progress: Callable[[str], None] | None = None
    """Called with each new phase or reason during a wait."""

"""Which cluster to use, and how."""

from collections.abc import Callable
from dataclasses import dataclass


class DefaultSeconds(int):
    """A `ttl` that the user did not choose. Use renews such a deadline, so it never ends work."""


DEFAULT_TTL: int = DefaultSeconds(300)
"""For a sandbox that is not made from a manifest."""


@dataclass(frozen=True, kw_only=True)
class Config:
    """What is left out is found as kubectl finds it."""

    namespace: str | None = None
    context: str | None = None
    kubeconfig: str | None = None
    wait: float = 600
    """Seconds to wait for a change of state, and for a broken stream to come back. With 0, nothing waits."""
    on_progress: Callable[[str], None] | None = None
    """Hears each new phase or reason during a wait."""

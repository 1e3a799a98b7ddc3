"""The rate limit on anonymous requests: those with no valid key or token.

A request is counted only once it has been refused, so a valid one never meets the limit. One bucket therefore
serves all callers, whose addresses would be the same behind an Ingress controller anyway.
"""

import asyncio
import time

RETRY_SECONDS = 1

_RATE, _BURST = 20, 200
_DELAYED_LIMIT = 256
"""Well below the connections that a proxy in front of us allows, which valid requests need too."""


class TokenBucket:
    def __init__(self, per_second: float, burst: int) -> None:
        self._per_second, self._burst = per_second, burst
        self._tokens, self._counted_at = float(burst), time.monotonic()

    def take(self) -> bool:
        now = time.monotonic()
        self._tokens = min(self._tokens + (now - self._counted_at) * self._per_second, self._burst)
        self._counted_at = now
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True


class Throttle:
    def __init__(self) -> None:
        self._refusals = TokenBucket(_RATE, _BURST)
        self._delayed = asyncio.Semaphore(_DELAYED_LIMIT)

    async def is_over_limit(self) -> bool:
        """Count one refusal. One over the limit is delayed, to slow a sender that ignores `Retry-After`."""
        if self._refusals.take():
            return False
        if not self._delayed.locked():
            async with self._delayed:
                await asyncio.sleep(RETRY_SECONDS)
        return True

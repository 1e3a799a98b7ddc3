"""Remembers which registries have answered 429, and when they may be asked again.

A wait applies to one login in one repository, so one tenant's limit does not delay another's pulls.
"""

from datetime import UTC, datetime, timedelta
from typing import Literal

from emberbox_agent.images.errors import RateLimitedError
from emberbox_agent.images.logins import Login, fingerprint
from emberbox_agent.images.reference import host_of
from emberbox_agent.ttl_cache import TtlCache
from emberbox_api import retry_after

Method = Literal["HEAD", "GET"]

_DEFAULT_SECONDS = 60
_MAX_SECONDS = 6 * 3600


def wait_seconds(header: str, now: datetime) -> float:
    seconds = retry_after.seconds(header, now)
    return _DEFAULT_SECONDS if seconds is None else min(max(seconds, 1), _MAX_SECONDS)


class RateLimits:
    def __init__(self) -> None:
        self._until: TtlCache[tuple[str, bytes, Method], datetime] = TtlCache(1024)

    def record(self, repository: str, login: Login | None, method: Method, header: str) -> RateLimitedError:
        seconds = wait_seconds(header, now := datetime.now(UTC))
        until = now + timedelta(seconds=seconds)
        self._until.put((repository, fingerprint(login), method), until, seconds)
        return RateLimitedError(host_of(repository), until)

    def current(self, repository: str, login: Login | None, method: Method) -> RateLimitedError | None:
        """Return the wait that applies, if any. Docker Hub counts only GETs, so their limit stops no HEAD."""
        methods: tuple[Method, ...] = ("HEAD", method)
        ends = [end for each in methods if (end := self._until.get((repository, fingerprint(login), each)))]
        return RateLimitedError(host_of(repository), max(ends)) if ends else None

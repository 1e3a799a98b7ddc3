"""Which registries have answered 429, and until when they are left alone.

A wait is for one login in one repository, so that one tenant's limit does not hold up another's pulls.
"""

from datetime import UTC, datetime, timedelta
from typing import Literal

from emberbox_agent.images.errors import RateLimitedError
from emberbox_agent.images.expiring import Expiring
from emberbox_agent.images.logins import Login, fingerprint
from emberbox_agent.images.reference import host_of
from emberbox_api import retry_after

Method = Literal["HEAD", "GET"]

_DEFAULT_SECONDS = 60
_LONGEST_SECONDS = 6 * 3600


def wait_seconds(header: str, now: datetime) -> float:
    seconds = retry_after.seconds(header, now)
    return _DEFAULT_SECONDS if seconds is None else min(max(seconds, 1), _LONGEST_SECONDS)


class RateLimits:
    def __init__(self) -> None:
        self._until: Expiring[tuple[str, bytes, Method], datetime] = Expiring(1024)

    def note(self, repository: str, login: Login | None, method: Method, header: str) -> RateLimitedError:
        seconds = wait_seconds(header, now := datetime.now(UTC))
        until = now + timedelta(seconds=seconds)
        self._until.put((repository, fingerprint(login), method), until, seconds)
        return RateLimitedError(host_of(repository), until)

    def in_force(self, repository: str, login: Login | None, method: Method) -> RateLimitedError | None:
        """Docker Hub's quota counts only GETs, so running out of it must not stop a HEAD."""
        methods: tuple[Method, ...] = ("HEAD", method)
        ends = [end for each in methods if (end := self._until.get((repository, fingerprint(login), each)))]
        return RateLimitedError(host_of(repository), max(ends)) if ends else None

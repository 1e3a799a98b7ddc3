"""The errors of a pull."""

from datetime import datetime


class PullError(Exception):
    """Its message completes "Cannot pull IMAGE: ", and never contains a credential."""


class RateLimitedError(PullError):
    def __init__(self, host: str, until: datetime) -> None:
        super().__init__(
            f"{host} is limiting requests (HTTP 429), so the node asks again at {until:%Y-%m-%dT%H:%M:%SZ}."
            " A login in imagePullSecrets, or a mirror, may have a higher limit"
        )
        self.until = until

"""Polling until something is true."""

import time


def eventually(check, seconds=60):
    """Return the first true result of `check`. If it keeps failing an assertion, that is the error."""
    deadline, pause = time.monotonic() + seconds, 0.005
    while True:
        try:
            result = check()
            assert result, f"not true within {seconds} s"
            return result
        except AssertionError:
            if time.monotonic() > deadline:
                raise
        time.sleep(pause)
        pause = min(2 * pause, 0.25)

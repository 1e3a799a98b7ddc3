"""What the agent counts and times. `docs/guides/operations.md` explains it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

from prometheus_client import Counter, Histogram

from emberbox_api.telemetry import SECONDS

_STAGES = Histogram(
    "emberbox_operation_seconds", "Operations, whole and by stage", ["operation", "stage"], buckets=SECONDS
)
FAILURES = Counter("emberbox_operation_failures", "Steps that failed, and will be tried again", ["reason"])
QUOTA_REFUSALS = Counter("emberbox_quota_refusals", "Tries at a capture or a disk that a quota refused")
COLLECTIONS = Counter("emberbox_collections", "Passes of the collector", ["outcome"])
COLLECTED = Counter("emberbox_collected_bytes", "What the collector has removed")
TRANSFERRED = Counter("emberbox_transfer_bytes", "Sent to and received from peers, compressed", ["direction"])
BUCKET_BYTES = Counter("emberbox_bucket_bytes", "Sent to and received from the bucket", ["direction"])

for _direction in ("sent", "received"):
    TRANSFERRED.labels(_direction)
    BUCKET_BYTES.labels(_direction)
FAILURES.labels("NodeError")
COLLECTIONS.labels("done")
COLLECTIONS.labels("refused")

_operation = ContextVar("operation", default="other")


@contextmanager
def operation(name: str) -> Iterator[None]:
    before = _operation.set(name)
    try:
        with stage("total"):
            yield
    finally:
        _operation.reset(before)


def stage(name: str) -> AbstractContextManager[object]:
    return _STAGES.labels(_operation.get(), name).time()


def note(stage: str, seconds: float) -> None:
    _STAGES.labels(_operation.get(), stage).observe(seconds)

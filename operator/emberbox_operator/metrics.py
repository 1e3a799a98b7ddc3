"""The operator's metrics. `docs/guides/operations.md` explains them."""

from collections import Counter as Tally
from collections.abc import Callable, Iterable, Iterator, Mapping

from prometheus_client import Counter, Gauge, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from emberbox_api.kube import Json
from emberbox_api.sandbox import Phase
from emberbox_api.status import ConditionType
from emberbox_api.telemetry import SECONDS

LEADER = Gauge("emberbox_operator_leader", "1 in the operator that holds the Lease")
QUEUE_DEPTH = Gauge("emberbox_queue_depth", "Objects that wait to be reconciled")
RECONCILES = Histogram("emberbox_reconcile_seconds", "The length of one reconcile", buckets=SECONDS)
RECONCILE_ERRORS = Counter("emberbox_reconcile_errors", "Reconciles that failed, and will be tried again")
MOVES = Counter("emberbox_moves", "Moves that have ended", ["cause", "outcome"])
MOVE_SECONDS = Histogram("emberbox_move_seconds", "The length of a move that was done", buckets=SECONDS)
MOVE_DOWNTIME = Histogram(
    "emberbox_move_downtime_seconds", "How long a move has kept a guest from running", buckets=SECONDS
)
BUCKET_DOWN = Gauge("emberbox_bucket_down", "1 if the operator has a bucket and cannot use it")
BUCKET_BACKLOG = Gauge("emberbox_bucket_backlog", "Objects at rest whose state the bucket lacks")
BUCKET_BACKLOG_AGE = Gauge(
    "emberbox_bucket_backlog_oldest_seconds", "How long the oldest of those has waited"
)
BUCKET_DAMAGE = Gauge("emberbox_bucket_damaged", "Objects whose data in the bucket is known to be damaged")
BUCKET_COLLECTIONS = Counter("emberbox_bucket_collections", "Passes of the bucket's collector", ["outcome"])
BUCKET_COLLECTED = Counter("emberbox_bucket_collected_bytes", "What the bucket's collector has removed")
BUCKET_COLLECTIONS.labels("refused")
CERTIFICATE_EXPIRY = Gauge(
    "emberbox_certificate_expiry_timestamp_seconds", "When an issued certificate ends", ["secret"]
)


class StateCollector(Collector):
    """Counts the sandboxes and the reachable agents at each scrape."""

    def __init__(
        self, sandboxes: Callable[[], Iterable[Json]], nodes: Callable[[], Mapping[str, bool]]
    ) -> None:
        self._sandboxes = sandboxes
        self._nodes = nodes

    def collect(self) -> Iterator[GaugeMetricFamily]:
        statuses = [each["status"] for each in self._sandboxes()]
        phases = Tally(each.get("phase", Phase.PENDING) for each in statuses)
        by_phase = GaugeMetricFamily("emberbox_sandboxes", "Sandboxes", labels=["phase"])
        for phase in Phase:
            by_phase.add_metric([phase], phases[phase])
        yield by_phase
        types = (each["type"] for status in statuses for each in status.get("conditions", ()))
        stalled = sum(each == ConditionType.STALLED for each in types)
        yield GaugeMetricFamily("emberbox_sandboxes_stalled", "Sandboxes that need a person", stalled)
        agents = GaugeMetricFamily(
            "emberbox_agent_up", "1 if the operator reaches the agent", labels=["node"]
        )
        for node, is_up in self._nodes().items():
            agents.add_metric([node], is_up)
        yield agents

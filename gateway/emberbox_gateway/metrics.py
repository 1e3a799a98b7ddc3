"""The gateway's metrics. `docs/guides/operations.md` explains them."""

from prometheus_client import Counter, Gauge

STREAMS = Gauge("emberbox_gateway_streams", "Commands, transfers, forwards and logs that are attached")
REQUESTS = Counter("emberbox_ingress_requests", "Requests for guests' ports", ["outcome"])
REQUESTS.labels("Served")

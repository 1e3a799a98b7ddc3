"""A sandbox's brokered requests. Their text comes from the guest, so it is escaped."""

import logging
import time
from collections import Counter, deque
from datetime import UTC, datetime

from emberbox_agent.broker.channel import TEXT_LIMIT, Entry

log = logging.getLogger(__name__)

KEPT = 1000
LABELS = ("host", "method", "path", "status", "model")
_SERIES_LIMIT = 100


class Audit:
    def __init__(self, subject: str, logs_requests: bool) -> None:
        self.counts: Counter[tuple[str, ...]] = Counter()
        """By `LABELS`. Past the limit, the labels that a guest can choose freely say "other"."""
        self._subject = subject
        self._logs_requests = logs_requests
        self._lines: deque[tuple[float, str]] = deque(maxlen=KEPT)

    def record(self, host: str, entry: Entry) -> None:
        method, path, model, credentials, refusal = (
            ascii(each)[1:-1][:TEXT_LIMIT]
            for each in (entry.method, entry.path, entry.model, entry.credentials, entry.refusal)
        )
        status = str(entry.status) if 100 <= entry.status <= 999 else "-"
        labels = (host, method, path, status, model)
        if labels not in self.counts and len(self.counts) >= _SERIES_LIMIT:
            labels = ("other", "other", "other", status, "other")
        self.counts[labels] += 1
        details = {"credential=": credentials, "model=": model.replace(" ", r"\x20"), "refused: ": refusal}
        line = f"https {host} {method or '-'} {path or '-'} {status}"
        line += "".join(f" {name}{text}" for name, text in details.items() if text)
        self._lines.append((time.time(), line))
        if self._logs_requests:
            log.info("%s: %s", self._subject, line)

    def lines(self) -> list[str]:
        lines = [f"{datetime.fromtimestamp(at, UTC):%Y-%m-%dT%H:%M:%SZ} {line}" for at, line in self._lines]
        if dropped := self.counts.total() - len(lines):
            lines.insert(0, f"{lines[0].split()[0]} {dropped} earlier requests are no longer listed")
        return lines

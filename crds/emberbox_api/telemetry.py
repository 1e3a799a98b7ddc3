"""Logs, metrics and the health check, for the operator, the gateway and the node agent."""

import argparse
import hmac
import json
import logging
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, get_args

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.registry import Collector

LogFormat = Literal["text", "json"]
SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300)
_SHORTEST_TOKEN = 16

_subject: ContextVar[dict[str, str] | None] = ContextVar("subject", default=None)


def set_log_subject(kind: str, namespace: str, name: str) -> None:
    """Name this object in what the current task, and any task or thread that it starts, logs as JSON."""
    _subject.set({"namespace": namespace, kind.lower(): name} if namespace else {kind.lower(): name})


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **(_subject.get() or {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


def start_logging(format: LogFormat) -> None:
    handler = logging.StreamHandler()
    text = logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    handler.setFormatter(_JsonFormatter() if format == "json" else text)
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--log-format", choices=get_args(LogFormat), default="text")
    parser.add_argument("--metrics-port", type=int, help="port for /metrics and /healthz, in plain HTTP")
    parser.add_argument("--metrics-address", default="127.0.0.1", help="address for that port")


@dataclass(frozen=True)
class Private:
    """Metrics that name what tenants have. Only a request with the bearer token in this file gets them."""

    collector: Collector
    token_file: Path | None

    def metrics_for(self, authorization: str | None) -> bytes:
        if authorization is None or not self.token_file:
            return b""
        try:
            # Read it each time, so that a new token needs no restart.
            token = self.token_file.read_bytes().strip()
        except OSError as error:
            raise web.HTTPServiceUnavailable(text=f"cannot read the token: {error.strerror}\n") from error
        if len(token) < _SHORTEST_TOKEN:
            raise web.HTTPServiceUnavailable(text=f"the token must have {_SHORTEST_TOKEN} bytes or more\n")
        scheme, _, given = authorization.encode(errors="replace").partition(b" ")
        if scheme.lower() != b"bearer" or not hmac.compare_digest(given.strip(), token):
            raise web.HTTPUnauthorized(text="wrong token\n", headers={"WWW-Authenticate": "Bearer"})
        return generate_latest(self.collector)


async def serve(
    address: str,
    port: int | None,
    private: Private | None = None,
    is_ready: Callable[[], bool] = lambda: True,
) -> None:
    """Serve from the program's own event loop, so that a stuck loop fails the checks."""

    async def metrics(request: web.Request) -> web.Response:
        more = private.metrics_for(request.headers.get("Authorization")) if private else b""
        return web.Response(body=generate_latest() + more, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def health(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readiness(_: web.Request) -> web.Response:
        return web.Response(text="ok\n") if is_ready() else web.Response(status=503, text="starting\n")

    if port:
        app = web.Application()
        app.add_routes(
            [web.get("/metrics", metrics), web.get("/healthz", health), web.get("/readyz", readiness)]
        )
        await (runner := web.AppRunner(app, access_log=None)).setup()
        await web.TCPSite(runner, address, port).start()

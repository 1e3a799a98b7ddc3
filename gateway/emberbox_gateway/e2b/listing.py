"""Filters and pages. A page's token names the last item, so nothing is kept between requests."""

import math
from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Literal
from urllib.parse import parse_qsl, unquote

from aiohttp import web
from pydantic import AwareDatetime, BeforeValidator, ConfigDict, Field

from emberbox_api.kube import Json
from emberbox_api.schema import Model

_PAGE_LIMIT = 100


class Paging(Model):
    model_config = ConfigDict(extra="forbid")

    limit: Annotated[int, Field(ge=1, le=_PAGE_LIMIT)] = _PAGE_LIMIT
    next_token: Annotated[str, Field(pattern="^[-0-9T:]+Z[-0-9a-f]+$")] | None = None
    order: Literal["asc", "desc"] = "desc"

    def page(self, bodies: list[Json], render: Callable[[Json], Json]) -> web.Response:
        is_descending, last = self.order == "desc", self.next_token
        rest = [
            each
            for each in bodies
            if not last or (_cursor(each) != last and (_cursor(each) < last) == is_descending)
        ]
        rest.sort(key=_cursor, reverse=is_descending)
        headers = {"X-Next-Token": _cursor(rest[self.limit - 1])} if len(rest) > self.limit else {}
        return web.json_response(list(map(render, rest[: self.limit])), headers=headers)


class SnapshotQuery(Paging):
    sandbox_id: Annotated[str | None, Field(alias="sandboxID")] = None
    name: str | None = None


class MetricsQuery(Model):
    start: float = 0
    end: float = math.inf


def _pairs(text: str) -> dict[str, str]:
    """SDKs escape each key and value, and then the whole as a query."""
    return {unquote(key): unquote(value) for key, value in parse_qsl(text, keep_blank_values=True)}


class SandboxQuery(Paging):
    metadata: Annotated[dict[str, str], BeforeValidator(_pairs)] = Field(default_factory=dict)
    state: Annotated[set[Literal["running", "paused"]], BeforeValidator(lambda text: text.split(","))] = (
        Field(default_factory=set)
    )
    template: str | None = None
    started_after: AwareDatetime | None = None

    def matches(self, summary: Json) -> bool:
        return (
            self.metadata.items() <= summary["metadata"].items()
            and (not self.state or summary["state"] in self.state)
            and self.template in (None, summary["templateID"])
            and (not self.started_after or datetime.fromisoformat(summary["startedAt"]) >= self.started_after)
        )


def _cursor(body: Json) -> str:
    return str(body["metadata"]["creationTimestamp"] + body["metadata"]["uid"])

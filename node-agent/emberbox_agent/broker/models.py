"""Which models a request names, and whether it may. Servers look in different places, so all count."""

import json
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import pairwise

import h11

from emberbox_agent.broker import rules
from emberbox_agent.broker.errors import RefusedError

_BEFORE_A_MODEL = ("models", "model", "deployments", "engines")
ITEM_LIMIT = 500_000
"""Each item of a JSON body costs far more memory than its bytes."""


class _Object(list[tuple[str, object]]):
    """A JSON object that keeps its repeated keys, since decoders differ on which of them counts."""


def named(head: h11.Request, body: bytes | bytearray) -> list[str]:
    """Raises ValueError unless the body is empty, or a JSON object whose models are all text."""
    found = list(_in_body(head, body)) if body else []
    found += [model for name, model in rules.query_of(head) if name.casefold() == "model"]
    segments = filter(None, rules.segments_of(rules.path_of(head)))
    # Google puts the action after a colon.
    return found + [
        model.partition(":")[0] for kind, model in pairwise(segments) if kind.lower() in _BEFORE_A_MODEL
    ]


def require_allowed(models: list[str], patterns: list[str], rule: str) -> None:
    if not models:
        raise RefusedError(f"the request names no model, and {rule} needs one")
    for model in models:
        if not any(fnmatchcase(model, each) for each in patterns):
            raise RefusedError(f"the model {model[:128]} is not in {rule}")


def _in_body(head: h11.Request, body: bytes | bytearray) -> Iterator[str]:
    fields = [(name, text.lower()) for name, text in head.headers]
    types = [text.replace(b" ", b"").replace(b'"', b"") for name, text in fields if name == b"content-type"]
    # A body that is valid JSON can also be read as a form, or in another charset, and name another model.
    if types not in ([b"application/json"], [b"application/json;charset=utf-8"]):
        raise ValueError("its Content-Type is not application/json")
    if any(name == b"content-encoding" and text != b"identity" for name, text in fields):
        raise ValueError("its body is compressed")
    if _has_too_many_items(body):
        raise ValueError(f"its body has more than {ITEM_LIMIT:,} items")
    try:
        parsed = json.loads(body.decode(), object_pairs_hook=_Object)
    except (ValueError, RecursionError) as error:
        raise ValueError("its body is not valid JSON") from error
    yield from _in_object(parsed)
    # A batch.
    for request in _items(_values(parsed, "requests")):
        for params in _values(request, "params"):
            yield from _in_object(params)


def _has_too_many_items(body: bytes | bytearray) -> bool:
    if len(body) <= ITEM_LIMIT:
        return False
    pieces = body.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 2 * ITEM_LIMIT)
    outside_strings = b"".join(pieces[::2])
    return len(pieces) > 2 * ITEM_LIMIT or sum(map(outside_strings.count, b",[{")) > ITEM_LIMIT


def _in_object(parsed: object) -> Iterator[str]:
    if not isinstance(parsed, _Object):
        raise ValueError("its body is not a JSON object")
    # `models` lists fallbacks.
    for model in (*_values(parsed, "model"), *_items(_values(parsed, "models"))):
        if not isinstance(model, str):
            raise ValueError("its model is not text")
        yield model


def _values(parsed: object, key: str) -> list[object]:
    """In any case, as Go's decoder matches keys."""
    pairs = parsed if isinstance(parsed, _Object) else []
    return [value for name, value in pairs if name.casefold() == key]


def _items(values: list[object]) -> list[object]:
    return [item for each in values if each is not None for item in (each if type(each) is list else [each])]

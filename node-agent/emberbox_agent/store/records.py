"""JSON files that carry a format version. `docs/reference/storage.md` lists them."""

import json
from pathlib import Path
from typing import TypeVar

from emberbox_agent.errors import StalledError
from emberbox_agent.store import durable
from emberbox_api.schema import Model
from emberbox_api.status import Reason

FORMAT = 1

M = TypeVar("M", bound=Model)


class UnreadableError(StalledError):
    def __init__(self, path: Path, why: str) -> None:
        super().__init__(Reason.RECORD_UNREADABLE, f"{path} {why}. It is left as it is.")


def encode(record: Model) -> bytes:
    return json.dumps({"format": FORMAT, **record.to_json()}, indent=1).encode() + b"\n"


def decode(model: type[M], content: bytes, path: Path) -> M:
    try:
        fields = json.loads(content)
        if fields["format"] != FORMAT:
            raise UnreadableError(
                path, f"has format {fields['format']}, and this agent reads {FORMAT}: upgrade the agent"
            )
        return model.model_validate(fields)
    except (ValueError, KeyError, TypeError) as error:
        raise UnreadableError(
            path, f"is damaged ({type(error).__name__}): restore it from a backup"
        ) from error


def load(model: type[M], path: Path) -> M | None:
    try:
        return decode(model, durable.read(path), path)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise UnreadableError(path, f"cannot be read: {error.strerror}") from error


def save(record: Model, path: Path) -> None:
    durable.write(path, encode(record))

"""Runs in each Python kernel when it starts. It needs only Python 3.9 and IPython."""

import os
import random
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from IPython.core.formatters import BaseFormatter

_IDENTITY = Path("/run/emberbox/identity")


class _Formatter(BaseFormatter):
    """Adds what E2B's results have beyond Jupyter's: lists and dicts as `json`, and frames as `data`."""

    _return_type = (dict, list)

    def __call__(self, value: object) -> Any:
        pandas = sys.modules.get("pandas")
        if self.format_type == "e2b/data":
            return (
                _plain(value.to_dict(orient="list"))
                if pandas and isinstance(value, pandas.DataFrame)
                else None
            )
        return _plain(value) if isinstance(value, (dict, list)) else None


def _plain(value: object) -> Any:
    import json

    def other(each: Any) -> object:
        return each.tolist() if hasattr(each, "tolist") else str(each)

    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(json.dumps(value, default=other), parse_constant=lambda _: None)
    return None


class _Session:
    def __init__(self, shell: Any, environment_file: str) -> None:
        self._environment_file = Path(environment_file)
        self._identity, self._environment = _read(_IDENTITY), b""
        self._replaced: dict[str, Any] = {}
        self._shell = shell
        for kind in ("e2b/data", "e2b/json"):
            shell.display_formatter.formatters[kind] = _Formatter(format_type=kind)
            shell.display_formatter.active_types = [*shell.display_formatter.active_types, kind]
        shell.events.register("pre_run_cell", self._before)
        shell.events.register("post_run_cell", self._after)

    def _before(self, _: object) -> None:
        if (identity := _read(_IDENTITY)) != self._identity:
            # This is a copy, which must not draw the same numbers as its source and its siblings.
            self._identity = identity
            random.seed()
            if numpy := sys.modules.get("numpy"):
                numpy.random.seed()
        if (environment := _read(self._environment_file)) != self._environment:
            before, now = _variables(self._environment), _variables(environment)
            for name in before.keys() - now.keys():
                os.environ.pop(name, None)
            os.environ.update({name: value for name, value in now.items() if before.get(name) != value})
            self._environment = environment
        given = self._shell.parent_header["metadata"].get("env", {})
        self._replaced = {name: os.environ.get(name) for name in given}
        os.environ.update(given)

    def _after(self, _: object) -> None:
        for name, value in self._replaced.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
        self._replaced = {}


def _variables(block: bytes) -> dict[str, str]:
    pairs = (os.fsdecode(each).partition("=") for each in block.split(b"\0"))
    return {name: value for name, _, value in pairs if name and name != "PWD"}


def _read(path: Path) -> bytes:
    with suppress(OSError):
        return path.read_bytes()
    return b""


def install(shell: Any, environment_file: str, preloads: bool) -> None:
    _Session(shell, environment_file)
    shell.colors = "NoColor"
    if preloads:
        # A template is captured after this, so that no sandbox pays for these imports.
        with suppress(ImportError):
            import pandas  # noqa: F401
        with suppress(ImportError):
            import io

            from matplotlib import pyplot

            pyplot.figure().add_subplot().figure.savefig(io.BytesIO(), format="png")
            pyplot.close("all")

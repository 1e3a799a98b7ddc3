"""The plugin's entry point. Importing a module of commands adds them."""

import atexit
import gc
import sys

from emberbox.cli import (  # noqa: F401
    building,
    keys,
    listing,
    maintenance,
    processes,
    recovering,
    rewinding,
    ssh,
    starting,
    states,
    top,
    transfers,
)
from emberbox.cli.options import app
from emberbox.errors import EmberboxError

__all__ = ["app", "main", "run"]


def main() -> None:
    # A command spends most of its time on imports, which make many objects and little garbage. So collect
    # seldom, and not at all on the way out.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    run(sys.argv[1:])


def run(arguments: list[str]) -> None:
    try:
        app(arguments, prog_name="kubectl sandbox")
    except EmberboxError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {error.strerror or error}")

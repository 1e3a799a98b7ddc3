"""The plugin's entry point. Importing a module of commands adds them."""

import sys

from emberbox.cli import keys, listing, maintenance, processes, starting, states, transfers  # noqa: F401
from emberbox.cli.options import app
from emberbox.errors import EmberboxError

__all__ = ["app", "main"]


def main() -> None:
    try:
        app(prog_name="kubectl sandbox")
    except EmberboxError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {error.strerror or error}")

"""The Emberbox SDK, which `kubectl sandbox` is built on.

with Sandbox.create(image="python:3.12-slim") as sandbox:
    print(sandbox.run("python -V").stdout)
"""

import importlib
from typing import TYPE_CHECKING

from emberbox.config import Config
from emberbox.credentials import Credential
from emberbox.errors import (
    ApiError,
    CommandError,
    CopiedCredentialsWarning,
    EmberboxError,
    NotReadyError,
    StreamError,
    TransferError,
)

if TYPE_CHECKING:
    from emberbox.blocking import Checkpoint, Forwarding, Process, Sandbox, Volume
    from emberbox.checkpoint import AsyncCheckpoint
    from emberbox.forwarding import AsyncForwarding
    from emberbox.interpreter.client import Execution
    from emberbox.output import Output, Result
    from emberbox.process import AsyncProcess
    from emberbox.sandbox import AsyncSandbox
    from emberbox.volume import AsyncVolume
    from emberbox_api.streams import ProcessInfo, Stream
else:

    def __getattr__(name: str) -> object:
        """Import on first use. It takes a third of a second, which `kubectl sandbox --help` must not pay."""
        if name in __all__:
            for module in ("emberbox.output", "emberbox.process", "emberbox.sandbox", "emberbox.blocking"):
                if found := getattr(importlib.import_module(module), name, None):
                    return found
        raise AttributeError(f"module 'emberbox' has no attribute {name!r}")


__all__ = [
    "ApiError",
    "AsyncCheckpoint",
    "AsyncForwarding",
    "AsyncProcess",
    "AsyncSandbox",
    "AsyncVolume",
    "Checkpoint",
    "CommandError",
    "Config",
    "CopiedCredentialsWarning",
    "Credential",
    "EmberboxError",
    "Execution",
    "Forwarding",
    "NotReadyError",
    "Output",
    "Process",
    "ProcessInfo",
    "Result",
    "Sandbox",
    "Stream",
    "StreamError",
    "TransferError",
    "Volume",
]

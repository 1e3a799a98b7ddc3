"""The system calls that Python 3.11 lacks."""

import ctypes
import os

CLONE_NEWNET = 0x40000000

_library = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: object, to: str) -> None:
    """For a function that returns zero on success. `to` says what the call is for."""
    if getattr(_library, function)(*arguments):
        code = ctypes.get_errno()
        raise OSError(code, f"cannot {to}: {os.strerror(code)}")

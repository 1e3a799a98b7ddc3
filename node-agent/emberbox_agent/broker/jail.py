"""Leaves the broker with no privileges, files or network, and with no way to start a program."""

import ctypes
import os
import resource
from functools import partial
from pathlib import Path

from emberbox_agent import libc

_ADDRESS_SPACE = 2 << 30
_CLONE_NEWNS, _CLONE_NEWIPC = 0x20000, 0x8000000
_MS_NOSUID, _MS_NODEV, _MS_NOEXEC, _MS_REC, _MS_PRIVATE = 0x2, 0x4, 0x8, 0x4000, 0x40000
_PR_SET_DUMPABLE, _PR_SET_NO_NEW_PRIVS = 4, 38
_ROOT = b"/tmp"
"""Any directory that exists would do, since the mount over it is private."""

_call = partial(libc.call, to="jail the broker")


def enter(uid: int) -> None:
    """Nothing can be imported afterwards."""
    # If the node runs out of memory, a broker is the cheapest thing to lose.
    Path("/proc/self/oom_score_adj").write_text("1000")
    _call("unshare", _CLONE_NEWNS | _CLONE_NEWIPC | libc.CLONE_NEWNET)
    _call("mount", None, b"/", None, ctypes.c_ulong(_MS_REC | _MS_PRIVATE), None)
    flags = ctypes.c_ulong(_MS_NOSUID | _MS_NODEV | _MS_NOEXEC)
    _call("mount", b"broker", _ROOT, b"tmpfs", flags, b"size=1m,mode=700,uid=%d" % uid)
    os.chroot(_ROOT)
    os.chdir("/")
    os.setgroups([])
    os.setgid(uid)
    os.setuid(uid)
    limits = {resource.RLIMIT_AS: _ADDRESS_SPACE, resource.RLIMIT_NPROC: 0, resource.RLIMIT_CORE: 0}
    for kind, limit in limits.items():
        resource.setrlimit(kind, (limit, limit))
    _call("prctl", _PR_SET_DUMPABLE, 0, 0, 0, 0)
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)

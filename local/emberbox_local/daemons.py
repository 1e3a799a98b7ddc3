"""Programs that keep running after `emberbox up` returns. Each has a log and a PID file."""

import os
import signal
import subprocess
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from emberbox_local.shell import SEARCH_PATH, LocalError, run_as_root, uninterrupted, wait_until

_START_TIME_FIELD = 19
_GRACE_SECONDS = 10


def _identity(pid: int) -> str | None:
    """Identify a live process by PID, start time and boot id, so that a reused PID is never taken for it."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    threads_left = fields[0] != "Z" or fields[17] != "1"
    return f"{pid} {fields[_START_TIME_FIELD]} {boot}" if threads_left else None


class Daemon:
    def __init__(self, cluster: Path, name: str) -> None:
        self.name = name
        self.log = cluster / "logs" / f"{name}.log"
        self._pid_file = cluster / "run" / f"{name}.pid"
        self._child: subprocess.Popen[bytes] | None = None

    @property
    def pid(self) -> int | None:
        """Its PID, or None if it is not running."""
        with suppress(FileNotFoundError, IndexError):
            recorded = self._pid_file.read_text()
            if _identity(pid := int(recorded.split()[0])) == recorded:
                return pid
        return None

    def start(
        self, *command: str | Path, cwd: Path | None = None, env: Mapping[str, str] | None = None
    ) -> None:
        with self.log.open("ab") as log, uninterrupted():
            self._child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=cwd or self.log.parent,
                env=os.environ | {"PATH": SEARCH_PATH, **(env or {})},
                start_new_session=True,
            )
            self._record(self._child.pid)

    def start_as_root(self, *command: str | Path) -> None:
        self.log.touch()
        script = 'log=$1; shift; cd /; setsid "$@" </dev/null >>"$log" 2>&1 & echo $!'
        with uninterrupted():
            self._record(int(run_as_root("sh", "-c", script, "sh", self.log, *command)))

    def wait_until_ready(self, is_ready: Callable[[], object], seconds: float) -> None:
        try:
            wait_until("an answer", lambda: not self.pid or is_ready(), seconds)
            if not self.pid:
                raise LocalError("it exited")
        except LocalError as error:
            last_lines = "\n".join(self.log.read_text(errors="replace").splitlines()[-12:])
            raise LocalError(
                f"{self.name} did not start: {error}. The end of {self.log}:\n{last_lines}"
            ) from None

    def stop(self, first: signal.Signals = signal.SIGTERM) -> None:
        for number in (first, signal.SIGKILL):
            if pid := self.pid:
                try:
                    os.kill(pid, number)
                except PermissionError:
                    run_as_root("sh", "-c", f"kill -{number.value} {pid}")
                except ProcessLookupError:
                    break
                with suppress(LocalError):
                    wait_until(self.name, lambda: not self.pid, _GRACE_SECONDS)
        if self.pid:
            raise LocalError(f"{self.name} (PID {self.pid}) is still there after SIGKILL")
        if self._child:
            self._child.wait()
        self._pid_file.unlink(missing_ok=True)

    def _record(self, pid: int) -> None:
        self._pid_file.write_text(_identity(pid) or "")

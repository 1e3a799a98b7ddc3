"""Guards the store while no agent runs, since guests go on writing then.

The agent starts this program outside its own cgroup, and holds its input open. Once that ends, it freezes all
VMs whenever the store is nearly full. The next agent ends it, and thaws them.

Usage: python -m emberbox_agent.maintenance.stand_in DATA STORE CGROUP BYTES
"""

import sys
import time
from pathlib import Path

from emberbox_agent.store import usage

_POLL_SECONDS = 0.05


def main(data: Path, store: Path, vms: Path, floor: int) -> None:
    sys.stdin.read()
    while "populated 1" in (vms / "cgroup.events").read_text():
        (vms / "cgroup.freeze").write_text("1" if usage.free(store, data) < floor else "0")
        time.sleep(_POLL_SECONDS)
    (vms / "cgroup.freeze").write_text("0")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4]))

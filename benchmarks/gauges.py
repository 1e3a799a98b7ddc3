"""What the benchmarks of transfers read on a node."""

import shlex
import sys
from pathlib import Path

from emberbox_local.nodes import emulated
from emberbox_local.nodes.node import Node

DIRTY_16_MIB = "head -c 16777216 /dev/urandom 1<> /dev/shm/dirty"

# With one checkpoint it prints the chunks that hold data, and with two the MiB of pages that differ.
_SCRIPT = """
import os, struct, sys
def table(path): return dict(struct.iter_unpack("<I32s", open(path + ".sums", "rb").read()))
def read(path, start, count):
    with open(path, "rb") as file: return os.pread(file.fileno(), count, start)
changed = 0
for name in ("/memory", "/disk"):
    first, last = sys.argv[1] + name, sys.argv[-1] + name
    for index, digest in (table(last).items() - (table(first).items() if first != last else set())):
        old, new = (read(each, index << 16, 1 << 16) for each in (first, last))
        changed += sum(old[at:at + 4096] != new[at:at + 4096] for at in range(0, 1 << 16, 4096))
        if first == last: sys.stdout.buffer.write(new)
if first != last: print(changed / 256)
"""


def chunks_script(*checkpoints: Path) -> str:
    return shlex.join([str(Path(sys.executable).resolve()), "-ISc", _SCRIPT, *map(str, checkpoints)])


def traffic_of(node: Node) -> float:
    """All MiB that have come to the node, with the headers of TLS and TCP."""
    interface = "eth0" if isinstance(node, emulated.EmulatedNode) else "lo"
    return int(node.run(f"cat /sys/class/net/{interface}/statistics/rx_bytes")) / (1 << 20)


def _agent_process(node: Node) -> str:
    is_emulated = isinstance(node, emulated.EmulatedNode)
    pid = "cat /run/agent.pid" if is_emulated else f"pgrep -nf -- '-m [e]mberbox_agent {node.directory}/'"
    return f"/proc/$({pid})"


def reset_peak(node: Node) -> float:
    node.run(f"echo 5 > {_agent_process(node)}/clear_refs")
    return memory_of(node, "VmRSS")


def memory_of(node: Node, field: str) -> float:
    return int(node.run(f"grep ^{field}: {_agent_process(node)}/status").split()[1]) / 1024

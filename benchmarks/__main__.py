"""Usage: python -m benchmarks [PART...]"""

import argparse
import asyncio
import shutil
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks import broker, bucket, builds, clients, images, machines, moves, report, scale, undo
from benchmarks.results import Results
from emberbox_local.shell import step

ON_A_NODE = {
    "clients": clients.measure,
    "start": machines.start,
    "pause": machines.pause,
    "cycles": machines.cycles,
    "fork": machines.fork,
}
ON_THEIR_OWN = {
    "move": moves.measure,
    "bucket": bucket.measure,
    "broker": broker.measure,
    "undo": undo.measure,
    "builds": builds.measure,
    "images": images.measure,
    "apply": lambda *arguments: asyncio.run(scale.apply(*arguments)),
    "scale": lambda *arguments: asyncio.run(scale.scale(*arguments, count=10_000, nodes=100, failovers=3)),
    "large": lambda *arguments: asyncio.run(scale.scale(*arguments, count=50_000, nodes=500, failovers=1)),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument(
        "parts", nargs="*", help=f"any of {', '.join(ON_A_NODE | ON_THEIR_OWN)}; all by default"
    )
    output = Path("bench-results", time.strftime("%Y%m%d-%H%M%S"))
    parser.add_argument("--output", type=Path, default=output, help="for the JSON and the plot")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - {*ON_A_NODE, *ON_THEIR_OWN}:
        parser.error(f"there is no part {', '.join(sorted(unknown))}")

    results, chosen = Results(), arguments.parts or [*ON_A_NODE, *ON_THEIR_OWN]
    with ExitStack() as held:
        directory = Path(tempfile.mkdtemp(prefix="emberbox-bench-", dir="/var/tmp"))
        held.callback(shutil.rmtree, directory)
        held.callback(report.write, results, arguments.output)
        results.setting["run"] = "INCOMPLETE"
        if any(name in ON_A_NODE for name in chosen):
            with machines.rig(directory / "node", results) as rig:
                for name in filter(chosen.__contains__, ON_A_NODE):
                    with step(f"Measuring: {name}"):
                        asyncio.run(ON_A_NODE[name](rig, results))
        for name in filter(chosen.__contains__, ON_THEIR_OWN):
            with step(f"Measuring: {name}"):
                ON_THEIR_OWN[name](directory, results)
        del results.setting["run"]


try:
    main()
except KeyboardInterrupt:
    sys.exit(130)

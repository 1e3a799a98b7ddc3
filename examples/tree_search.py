"""One step of a tree search: load state into a Python process, fork it three ways, and keep the best.

The state is a tour of some towns. It exists only in the memory of one interpreter, and each fork goes on
with its own copy of that interpreter.

Usage: python tree_search.py [NAMESPACE]
"""

import sys
from contextlib import ExitStack

from emberbox import Config, Sandbox

# Runs each line that it is sent, and then prints the length of the tour.
INTERPRETER = """
import math, random, sys
dice = random.Random(7)
tour = [(dice.random(), dice.random()) for _ in range(40)]
for line in sys.stdin:
    exec(line)
    print(round(sum(map(math.dist, tour, tour[1:] + tour[:1])), 3), flush=True)
"""
IDEAS = {
    "west-to-east": "tour.sort()",
    "round-the-middle": "tour.sort(key=lambda town: math.atan2(town[1] - 0.5, town[0] - 0.5))",
    "nearest": "for i in range(1, 40): tour[i:] = sorted(tour[i:], key=lambda t: math.dist(t, tour[i - 1]))",
}


def ask(sandbox: Sandbox, process_id: str, code: str, answers_so_far: int) -> float:
    """Run a line of code, and return the tour's length. Attaching replays earlier answers, so skip those."""
    with sandbox.process(process_id) as interpreter:
        interpreter.write(code + "\n")
        printed = b""
        for output in interpreter:
            printed += output.data
            if printed.count(b"\n") > answers_so_far:
                break
    return float(printed.split()[-1])


def main(namespace: str | None = None) -> None:
    config = Config(namespace=namespace)
    with (
        Sandbox.create(image="emberbox.local/python", memory="256Mi", ttl=3600, config=config) as root,
        ExitStack() as forks,
    ):
        interpreter = root.spawn(["python", "-c", INTERPRETER], stdin=True).id
        print("as-it-was", ask(root, interpreter, "pass", 0))

        branches = dict(zip(IDEAS, map(forks.enter_context, root.fork(3)), strict=True))
        lengths = {idea: ask(branch, interpreter, IDEAS[idea], 1) for idea, branch in branches.items()}
        for idea, length in lengths.items():
            print(idea, length)

        best = branches.pop(winner := min(lengths, key=lengths.__getitem__))
        for loser in (root, *branches.values()):
            loser.delete()
        print(f"Kept {winner} in {best.name}, which needs no ancestor:", ask(best, interpreter, "pass", 2))


if __name__ == "__main__":
    main(*sys.argv[1:])

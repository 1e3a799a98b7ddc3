"""A program for KUBECTL_EXTERNAL_DIFF that compares what an apply could change.

kubectl reads an object and then asks what an apply would make of it. Whatever the operator writes between
the two would show as a difference.
"""

import difflib
import sys
from pathlib import Path

import yaml


def lines(directory):
    bodies = {path.name: yaml.safe_load(path.read_text()) for path in Path(directory).iterdir()}
    for body in filter(None, bodies.values()):
        body.pop("status", None)
        for key in ("resourceVersion", "finalizers"):
            body["metadata"].pop(key, None)
    return yaml.safe_dump(bodies).splitlines(keepends=True)


if __name__ == "__main__":
    difference = list(difflib.unified_diff(*map(lines, sys.argv[1:])))
    sys.stdout.writelines(difference)
    sys.exit(bool(difference))

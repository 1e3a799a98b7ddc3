"""`python -m emberbox_api.generate DIRECTORY` writes the CRDs, roles and policies, and the chart's rules."""

import sys
from pathlib import Path

import yaml

from emberbox_api import access, crd, roles

_HEADER = "# Generated from crds/emberbox_api by `make generate`. Do not edit.\n"
_CHART_RULES = "../charts/emberbox/files/rules"


def files() -> dict[str, str]:
    contents = {definition["metadata"]["name"]: [definition] for definition in crd.definitions()}
    contents["access"] = list(access.objects())
    contents[_CHART_RULES] = [roles.rules()]
    return {
        f"{name}.yaml": _HEADER + yaml.safe_dump_all(objects, sort_keys=False, width=110)
        for name, objects in contents.items()
    }


if __name__ == "__main__":
    for name, text in files().items():
        Path(sys.argv[1], name).write_text(text)

"""What the examples, and each earlier release's examples and docs, tell users to do, done to today's code."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.curl import curl
from tests.support.release import RELEASES, REPOSITORY

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=str)

PYTHON = "emberbox.local/python"
# It does what the programs ask of Python: to print a product, and to answer each line from its memory.
STAND_IN = r"""#!/bin/sh
[ "$1" = -c ] || { sed 's/^print(\(.*\))$/echo $((\1))/' "$1" | sh; exit; }
length=1000
while read -r line; do [ "$line" = pass ] || length=${#line}; echo $length; done
"""
# The docs' fragments take these for granted.
PRELUDE = """
import ast, asyncio, sys
from emberbox import AsyncSandbox, Sandbox
sandbox = Sandbox("dev")
if coroutine := eval(compile(sys.argv[1], "the docs", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)):
    asyncio.run(coroutine)
"""


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def apply_examples(tenant, examples):
    """With two workers in the fleet. Return when all that has no deadline is Ready."""
    fleet = tenant.kubectl("kustomize", str(examples / "fleet"))
    assert "replicas: 10" in fleet
    fleet = fleet.replace("replicas: 10", "replicas: 2")
    applied = tenant.kubectl("apply", "-f", str(examples), "-f", "-", "-o", "name", input=fleet).split()
    applied.remove("sandbox.emberbox.dev/counter")
    tenant.kubectl("wait", "--for=condition=Ready", f"--timeout={tenant.timeout}s", *applied)


def test_its_manifests_and_then_today_s(release, tenant):
    pages = [release.root / "README.md", *sorted(release.root.glob("docs/*.md"))]
    documented = [
        body
        for page in pages
        for block in blocks(page.read_text(), "yaml")
        if block.startswith("apiVersion: emberbox.dev/")
        for body in yaml.safe_load_all(block)
    ]
    assert len(documented) > 5
    tenant.kubectl("create", "--dry-run=server", "-f", "-", input="\n".join(map(json.dumps, documented)))

    apply_examples(tenant, release.root / "examples")
    for name in ("dev", "experiment", "from-base"):
        assert tenant.guest(name).hostname() == name
    assert tenant.guest("web").sh("echo $(wget -qO- localhost:8000/) $MODE $(whoami)") == "hello test nobody"
    script = "wget -qO- localhost:8000/warmed; tail -n 1 /run/emberbox/identity"
    (warmed, first), second = (tenant.guest(f"workers-v1-{n}").sh(script).split() for n in range(2))
    assert (len(warmed), first, second) == (36, "index=0", [warmed, "index=1"])
    tenant.wait("counter", "Expired")
    url = tenant.kubectl("sandbox", "url", "counter", "8000", "/cgi-bin/count").strip()
    assert curl(url) == "1\n"

    # Only what is new or has changed since the release has anything to do.
    apply_examples(tenant, REPOSITORY / "examples")


@pytest.fixture(params=["stand-in", pytest.param("python", marks=pytest.mark.long)])
def adapt(request, tenant, source):
    """A function that fits a program to this run. An emulated node takes minutes to unpack Python."""
    tenant.sandbox("dev", source)
    if request.param == "python":
        return lambda program: program
    tenant.sdk("dev").write_file("/bin/python", STAND_IN, mode=0o755)
    tenant.checkpoint("python", "dev")
    return lambda program: re.sub(rf'image="{PYTHON}"(, memory="\w+")?', 'checkpoint="python"', program)


def code_of(program):
    """Without comment lines and one-line docstrings, so that versions that do the same are run once."""
    return re.sub(r'^ *(#.*|""".*""")\n', "", program, flags=re.MULTILINE)


def test_its_sdk_programs(release, tenant, adapt, tmp_path):
    kubeconfig = json.loads(Path(tenant.kubeconfig).read_text())
    kubeconfig["contexts"][0]["context"]["namespace"] = tenant.namespace
    (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))

    def printed(*programs):
        command = [sys.executable, "-Pc", *map(adapt, programs)]
        environment = tenant.environment | {"KUBECONFIG": str(tmp_path / "kubeconfig")}
        return subprocess.check_output(command, env=environment, text=True)

    def printed_by(page):
        return "".join(printed(PRELUDE, block) for block in blocks(release.read(page), "python"))

    assert printed_by("README.md").split() == ["42"] * 3
    assert printed_by("docs/sdk.md").split() == ["42", "STDOUT", r"b'a\nb\n'", "0"]

    example = "examples/tree_search.py"
    for program in set(map(code_of, (release.read(example), (REPOSITORY / example).read_text()))):
        *tries, kept = printed(program).splitlines()
        lengths = {line.split()[0]: float(line.split()[-1]) for line in tries}
        assert len(set(lengths.values())) == 4
        assert kept.startswith(f"Kept {min(lengths, key=lengths.get)}")
        assert kept.endswith(str(min(lengths.values())))
    assert [each["metadata"]["name"] for each in tenant.list()] == ["dev"]

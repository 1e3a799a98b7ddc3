"""What each earlier release's examples and docs tell users to do, done to today's code."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from emberbox_local.downloads import debian, images
from emberbox_local.shell import run
from tests.support.release import RELEASES
from tests.vm.test_ingress import curl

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


def test_its_manifests(release, tenant):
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

    examples = release.root / "examples"
    fleet = tenant.kubectl("kustomize", str(examples / "fleet"))
    assert "replicas: 10" in fleet
    fleet = fleet.replace("replicas: 10", "replicas: 2")
    applied = tenant.kubectl("apply", "-f", str(examples), "-f", "-", "-o", "name", input=fleet).split()
    tenant.kubectl("wait", "--for=condition=Ready", f"--timeout={tenant.timeout}s", *applied)

    for name in ("dev", "experiment", "from-base"):
        assert tenant.guest(name).hostname() == name
    assert tenant.guest("web").sh("echo $(wget -qO- localhost:8000/) $MODE $(whoami)") == "hello test nobody"
    (warmed,) = {tenant.guest(f"workers-v1-{n}").sh("wget -qO- localhost:8000/warmed") for n in range(2)}
    assert len(warmed) == 36
    tenant.wait("counter", "Expired")
    url = tenant.kubectl("sandbox", "url", "counter", "8000", "/cgi-bin/count").strip()
    assert curl(url) == "1\n"


@pytest.fixture(params=["stand-in", pytest.param("python", marks=pytest.mark.long)])
def python_image(request, cluster, tmp_path):
    """An emulated node takes minutes to unpack the real one."""
    if request.param == "python":
        return PYTHON
    (programs := tmp_path / "root/bin").mkdir(parents=True)
    busybox = debian.files() / "busybox"
    for name in set(run(busybox, "--list").decode().split()) - {"busybox"}:
        (programs / name).symlink_to("busybox")
    for name, content in (("busybox", busybox.read_bytes()), ("python", STAND_IN.encode())):
        (programs / name).write_bytes(content)
        (programs / name).chmod(0o755)
    images.write_layout(tmp_path / "layout", programs.parent, {})
    cluster.registry.push("python-stand-in", tmp_path / "layout")
    return "emberbox.local/python-stand-in"


def test_its_sdk_programs(release, tenant, source, python_image, tmp_path):
    kubeconfig = json.loads(Path(tenant.kubeconfig).read_text())
    kubeconfig["contexts"][0]["context"]["namespace"] = tenant.namespace
    (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))

    def printed(*programs):
        command = [sys.executable, "-Pc", *(each.replace(PYTHON, python_image) for each in programs)]
        environment = tenant.environment | {"KUBECONFIG": str(tmp_path / "kubeconfig")}
        return subprocess.check_output(command, env=environment, text=True)

    def printed_by(page):
        return "".join(printed(PRELUDE, block) for block in blocks(release.read(page), "python"))

    tenant.sandbox("dev", source)
    assert printed_by("README.md").split() == ["42"] * 3
    assert printed_by("docs/sdk.md").split() == ["42", "STDOUT", r"b'a\nb\n'", "0"]

    *tries, kept = printed(release.read("examples/tree_search.py")).splitlines()
    lengths = {line.split()[0]: float(line.split()[-1]) for line in tries}
    assert len(set(lengths.values())) == 4
    assert kept.startswith(f"Kept {min(lengths, key=lengths.get)}")
    assert kept.endswith(str(min(lengths.values())))
    assert [each["metadata"]["name"] for each in tenant.list()] == ["dev"]

"""Programs that only tests need."""

import json
import subprocess

from emberbox_local.downloads import conda, debian
from emberbox_local.downloads.cache import cached

# Argo CD embeds this version of Lua. Helm has given up on a failed object at once since 4.1.
PINS = ("kubernetes-helm==4.2.0", "lua==5.1.5", "actionlint==1.7.12")


def program(name):
    def fill(result, scratch):
        conda.install(result, scratch, *PINS)

    return cached("-".join(PINS).replace("==", "-"), "Fetching Helm, Lua and actionlint", fill) / "bin" / name


def promtool():
    def fill(result, scratch):
        debian.unpack(["promtool"], scratch)
        (scratch / "usr/bin/promtool").rename(result / "promtool")

    return cached("promtool", "Fetching promtool", fill) / "promtool"


def helm(environment, home, *arguments):
    homes = {f"HELM_{kind}_HOME": str(home / "helm") for kind in ("CACHE", "CONFIG", "DATA")}
    return subprocess.run(
        [program("helm"), *arguments], env=environment | homes, capture_output=True, text=True
    )


def helm_install(tenant, directory, name, manifests):
    """`manifests` is the text of the chart's one template."""
    (directory / name / "templates").mkdir(parents=True)
    (directory / name / "Chart.yaml").write_text(
        json.dumps({"apiVersion": "v2", "name": name, "version": "1.0.0"})
    )
    (directory / name / "templates/all.yaml").write_text(manifests)
    options = ("-n", tenant.namespace, "--wait", f"--timeout={tenant.timeout}s")
    return helm(tenant.environment, directory, "install", name, directory / name, *options)

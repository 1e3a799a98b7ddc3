"""Directories to build from, and what a build has logged."""

import hashlib

from emberbox import Checkpoint, Config
from tests.support.images import layer


def write_tree(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)
    return directory


def context(*entries):
    """Its name and its content."""
    return f"sha256:{hashlib.sha256(archive := layer(*entries)).hexdigest()}", archive


def config_of(tenant):
    return Config(namespace=tenant.namespace, kubeconfig=str(tenant.kubeconfig))


def build(tenant, directory, dockerfile, name="app", **options):
    """Return the lines of its log."""
    said, options = [], {"memory": "128Mi", "disk": "64Mi"} | options
    write_tree(directory, {"Dockerfile": dockerfile})
    Checkpoint.build(
        name, directory, config=config_of(tenant), **{"on_log": lambda each: said.append(each.text)} | options
    )
    return said


def steps_run(said):
    """The numbers of the Dockerfile's lines that the cache did not have."""
    ran = (each for each in said if each.startswith("Step") and not each.endswith("cached"))
    return [int(each.split("(line ")[1].split(":")[0]) for each in ran if ": RUN" in each or ": COPY" in each]

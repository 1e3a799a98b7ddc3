"""Earlier releases, built from this repository's history.

In `tests/cluster`, the fixture `old_node` adds `node-3`, where a release's agent runs on the Firecracker
double. A test that takes it runs once for each release:

    def test_an_old_agent(tenant, old_node):
        tenant.sandbox("dev", nodeSelector={"kubernetes.io/hostname": old_node.name})
        old_node.upgrade()  # today's agent takes over its store and its VMs

A sandbox without a `nodeSelector` may be placed there too. Elsewhere, `DoubleNode(..., release=RELEASES[0])`
makes such a node.
"""

import hashlib
import re
import sys
import tomllib
from functools import cached_property
from pathlib import Path

from emberbox_local.downloads.cache import cached
from emberbox_local.shell import LocalError, run

REPOSITORY = Path(__file__).resolve().parents[2]


class Release:
    def __init__(self, commit):
        self.commit = commit

    def __str__(self):
        return self.commit[:7]

    def read(self, path):
        """A file as it was released."""
        try:
            return _git("show", f"{self.commit}:{path}").decode()
        except LocalError as error:
            raise LocalError(
                f"cannot read the release {self} from Git. These tests need a clone with its history: "
                f"in a shallow one, run `git fetch --unshallow`. {error}"
            ) from None

    @cached_property
    def root(self):
        """Its files, with the guest's programs compiled, and those of its dependencies that we lack."""
        present = _pins((REPOSITORY / "requirements.lock").read_text())
        lacking = "".join(
            text for pin, text in _pins(self.read("requirements.lock")).items() if pin not in present
        )

        def fill(result, scratch):
            run("tar", "-x", "-C", result, input=_git("archive", self.commit))
            pip = (sys.executable, "-m", "pip", "--quiet")
            # Its build hook leaves the programs among the sources.
            run(*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", scratch, result)
            if lacking:
                (scratch / "lacking.txt").write_text(lacking)
                options = ("--no-deps", "--require-hashes", "--target", result / "dependencies")
                run(*pip, "install", *options, "--requirement", scratch / "lacking.txt")

        name = f"release-{self}-{hashlib.sha256(lacking.encode()).hexdigest()[:8]}"
        return cached(name, f"Building the release {self}", fill)

    @cached_property
    def environment(self):
        """With this, our Python imports the release in the place of today's code."""
        wheel = tomllib.loads(self.read("pyproject.toml"))["tool"]["hatch"]["build"]["targets"]["wheel"]
        folders = dict.fromkeys(Path(package).parent for package in wheel["packages"])
        return {"PYTHONPATH": ":".join(str(self.root / each) for each in (*folders, "dependencies"))}


RELEASES = [
    Release("dc4a29c34ff1d6b3e627547be02c2f64d4bc92d7"),
]


def _git(*arguments):
    # CI runs the tests as root, in another user's clone.
    return run("git", "-c", f"safe.directory={REPOSITORY}", "-C", REPOSITORY, *arguments)


def _pins(lock):
    """Each requirement with its hashes, by its first line."""
    return {match[1]: match[0] for match in re.finditer(r"^(\w.*)\n(?: +--hash.*\n)+", lock, re.MULTILINE)}

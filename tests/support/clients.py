"""Images that have this machine's own HTTP clients."""

import re
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from emberbox_local.downloads import debian
from tests.support.images import Repository, entry, layer

PYTHON = Path(sys.executable).resolve()
_STANDARD = Path(sysconfig.get_path("stdlib"))
_PACKAGES = Path(sysconfig.get_path("purelib"))
_UNNEEDED = re.compile(r"/(test|idlelib|site-packages|tkinter|ensurepip|config-[^/]*)/|\.opt-\d\.pyc$")


def push(cluster_dir, with_all):
    """Return an image that has BusyBox and curl, and perhaps Git, Python, pip and the providers' packages."""
    programs, files = [Path(shutil.which("curl"))], []
    if with_all:
        helpers = Path(subprocess.check_output(["git", "--exec-path"], text=True).strip())
        programs += [Path(shutil.which("git")), helpers / "git", helpers / "git-remote-https", PYTHON]
        files += (each for each in _STANDARD.rglob("*") if not _UNNEEDED.search(str(each)))
        files += _files_of("pip", "openai", "anthropic", "websocket-client")
    linked = [*programs, *(each for each in files if each.suffix == ".so")]
    needed = subprocess.run(["ldd", *linked], capture_output=True, text=True).stdout
    files += [*programs, *map(Path, re.findall(r"(/\S+) \(0x", needed))]
    contents = {str(each).lstrip("/"): each for each in files if each.is_file()}
    entries = [
        entry(name, path.read_bytes(), mode=0o755, mtime=int(path.stat().st_mtime))
        for name, path in contents.items()
    ]
    busybox = debian.files() / "busybox"
    applets = subprocess.check_output([busybox, "--list"], text=True).split()
    entries.append(entry("bin/busybox", busybox.read_bytes(), mode=0o755))
    entries += (entry(f"bin/{each}", type=b"2", linkname="busybox") for each in applets if each != "busybox")
    path = ":".join(dict.fromkeys(["/bin", *(str(each.parent) for each in programs)]))
    repository = Repository(cluster_dir, "all-clients" if with_all else "curl")
    config = {"Env": [f"PATH={path}", f"PYTHONPATH={_PACKAGES}"]}
    repository.image(layer(*entries), config=config)
    return repository.reference


def _files_of(*names):
    """With all that they depend on, and compiled, since an emulated guest compiles slowly."""
    roots, waiting = set(), list(names)
    while waiting:
        package = metadata.distribution(waiting.pop())
        roots |= {_PACKAGES / each.parts[0] for each in package.files if each.parts[0] != ".."}
        required = map(Requirement, package.requires or ())
        waiting += (each.name for each in required if not each.marker or each.marker.evaluate({"extra": ""}))
    subprocess.run([sys.executable, "-m", "compileall", "-q", *roots], stdout=subprocess.DEVNULL)
    return [each for root in roots for each in (root, *root.rglob("*"))]

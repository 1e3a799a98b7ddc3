import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from emberbox_local import system
from emberbox_local.downloads import images

pytest.register_assert_rewrite(
    "tests.support",
    "tests.cluster_model",
    "tests.combinations",
    "tests.faults",
    "tests.model",
    "tests.scenarios",
)

# Seeded, so that a failure in CI is the same failure anywhere.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--kind", action="store_true", help="test the chart on kind, and not on an emulated node"
    )
    parser.addoption("--with-bucket", action="store_true", help="give the cluster of tests/cluster a bucket")
    parser.addoption(
        "--require-kvm", action="store_true", help="refuse emulation, and any Firecracker but the pin"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Run the slowest first, so that the workers end together. Only one starts the VMs, or the bucket."""
    order = ["vm", "bucket", "cluster", "agent"]
    shared = {item for item in items if item.path.parent.name == "vm" and "cluster" in item.fixturenames}
    for item in shared:
        item.add_marker(pytest.mark.xdist_group("vm"))
    for item in items:
        if item.path.parent.name == "bucket":
            item.add_marker(pytest.mark.xdist_group("bucket"))

    def rank(item):
        package = item.path.parent.name
        return order.index(package) if package in order else len(order), item not in shared

    items.sort(key=rank)


@pytest.fixture(scope="session")
def workspace():
    """Not under /tmp, which is often in RAM, and not kept, since nodes' disks are large."""
    directory = Path(tempfile.mkdtemp(prefix="emberbox-tests-", dir="/var/tmp"))
    yield directory
    shutil.rmtree(directory)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (workspace := getattr(item, "funcargs", {}).get("workspace")):
        logs = [
            log
            for log in workspace.rglob("logs/*.log")
            if log.name.startswith(("node", "operator", "gateway"))
        ]
        for log in sorted(logs, key=lambda log: log.stat().st_mtime)[-4:]:
            report.sections.append((str(log), "\n".join(log.read_text(errors="replace").splitlines()[-30:])))
    return report


@pytest.fixture(scope="session")
def busybox_layout():
    system.require_tools()
    return images.layouts()["busybox"]


def pytest_terminal_summary(terminalreporter):
    reports = [report for outcome in ("passed", "failed") for report in terminalreporter.getreports(outcome)]
    for name, value in sorted({entry for report in reports for entry in report.user_properties}):
        terminalreporter.write_line(f"{name} {value}")

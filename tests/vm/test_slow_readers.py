"""A client that is behind with a command's output gets all of it, whatever happens to the sandbox."""

import signal
import subprocess
import time
from contextlib import contextmanager

import pytest

from emberbox_local.nodes.emulated import TIMEOUTS
from tests.support.nodes import restart_agent
from tests.support.waiting import eventually

LINES = 500_000


@pytest.fixture
def guest(tenant, source):
    return tenant.sandbox("dev", source)


@contextmanager
def client_that_is_behind(tenant, guest, *flags):
    """Nothing reads its stdout until the block ends."""

    def blocked():
        return guest.sh("for pid in $(pidof seq); do cat /proc/$pid/wchan; done").count("pipe")

    before = blocked()
    command = tenant.command("sandbox", "exec", "dev", *flags, "--", "seq", str(LINES))
    with subprocess.Popen(command, env=tenant.environment, stdout=-1, stderr=-1, text=True) as client:
        try:
            eventually(lambda: blocked() > before, tenant.timeout)
            yield client
            output, stderr = client.communicate(timeout=tenant.timeout)
        finally:
            client.kill()
    assert (client.returncode, output.count("\n")) == (0, LINES), stderr
    assert output.split() == [str(number + 1) for number in range(LINES)]


def test_it_loses_nothing_over_a_capture_a_pause_and_an_expiry(guest, tenant):
    with client_that_is_behind(tenant, guest):
        tenant.checkpoint("saved", "dev")
        tenant.set_state("dev", "Paused")
        tenant.set_state("dev", "Running")
        tenant.sdk("dev").set_timeout(0)
        eventually(lambda: tenant.get("dev")["status"]["phase"] == "Paused", tenant.timeout)
        tenant.sdk("dev").resume()


@pytest.mark.long
def test_nor_does_one_that_is_stopped_or_has_waited_long_or_meets_a_new_agent(node, guest, tenant):
    with (
        client_that_is_behind(tenant, guest) as stopped,
        client_that_is_behind(tenant, guest, "--wait=1"),
    ):
        stopped.send_signal(signal.SIGSTOP)
        tenant.set_state("dev", "Paused")
        time.sleep(3)
        tenant.set_state("dev", "Running")
        restart_agent(node)
        time.sleep(TIMEOUTS["reattach"] + 10)
        stopped.send_signal(signal.SIGCONT)

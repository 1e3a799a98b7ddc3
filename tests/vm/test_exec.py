"""Terminals and background processes in a real guest, and their streams over pauses and forks."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from emberbox import Result, StreamError
from tests.support.nodes import restart_agent
from tests.support.terminal import Terminal
from tests.support.waiting import eventually


@pytest.fixture
def guest(tenant, source):
    return tenant.sandbox("dev", source)


@pytest.fixture
def sandbox(tenant, guest):
    return tenant.sdk("dev")


def test_connect_resumes_and_gives_a_terminal_that_can_be_resized_and_interrupted(guest, tenant):
    tenant.set_state("dev", "Paused")
    with Terminal(tenant, "cn", "dev") as terminal:
        terminal.expect("# ")
        terminal.type("stty size\n")
        terminal.expect("24 200")
        terminal.resize(50, 132)
        terminal.type("until stty size | grep 132; do sleep 1; done; sleep 905\n")
        terminal.expect("50 132")
        eventually(lambda: "sleep 905" in guest.sh("ps"))
        terminal.type("\x03")
        terminal.expect("# ")
        terminal.type("exit\n")
        terminal.finish()
    assert terminal.process.returncode == 130

    with Terminal(tenant, "connect", "dev") as terminal:
        terminal.expect("# ")
        tenant.patch("dev", state="Paused")
        terminal.expect("waiting for it")
        terminal.type("\x03")
        terminal.finish()
    assert terminal.process.returncode == 130


def test_background_processes_can_be_listed_reattached_and_killed(guest, sandbox, tenant):
    script = "seq 200000; echo yes > /dev/shm/unblocked; read word; echo $word; exit 5"
    id = tenant.kubectl("sandbox", "exec", "dev", "-di", "--", "sh", "-c", script).strip()
    sleeper = sandbox.spawn("setsid sleep 906 & sleep 907")
    later = sandbox.spawn(["sleep", "99999"])
    eventually(lambda: guest.recall("unblocked"))
    tenant.set_state("dev", "Paused")
    tenant.set_state("dev", "Running")
    rows = {row.split()[0]: row for row in tenant.kubectl("sandbox", "ps", "dev").splitlines()}
    assert rows[id].split()[2:6] == ["running", "sh", "-c", "'seq"]

    attached = tenant.attempt("sandbox", "attach", "dev", id, "-i", input="hello\n")
    assert (attached.returncode, len(attached.stdout)) == (5, (512 << 10) + 6)
    assert attached.stdout.endswith("\n199999\n200000\nhello\n")
    eventually(lambda: [each.id for each in sandbox.processes()] == [sleeper.id, later.id])
    later.kill()
    later.wait()
    tenant.kubectl("sandbox", "kill", "dev", sleeper.id)
    assert sleeper.wait().exit_code == 137
    eventually(lambda: "sleep 90" not in guest.sh("ps") and sandbox.processes() == [])
    quick = sandbox.spawn("echo out; echo err >&2; exit 2")
    eventually(lambda: [each.exit_code for each in sandbox.processes()] == [2])
    with quick:
        quick.read()
    assert sandbox.process(quick.id).wait() == Result(2, b"out\n", b"err\n")
    with sandbox.spawn("cat > /dev/shm/fed; echo end >> /dev/shm/fed", stdin=True) as fed:
        fed.write("last words\n")
        fed.close_stdin()
    eventually(lambda: guest.recall("fed") == "last words\nend")
    with pytest.raises(StreamError, match="no such process"):
        sandbox.process(id).wait()


@pytest.mark.long
def test_a_stream_loses_and_repeats_nothing_whatever_befalls_it(node, cluster, sandbox, tenant):
    sent, enough = bytearray(), threading.Event()

    def keep_writing(process):
        blocks = random.Random(2)
        while not enough.wait(0.1):
            sent.extend(block := blocks.randbytes(20_000))
            process.write(block)
        process.close_stdin()

    with sandbox.exec(["cat"], stdin=True) as process, ThreadPoolExecutor() as threads:
        writing, reading = threads.submit(keep_writing, process), threads.submit(process.wait)
        try:
            tenant.checkpoint("first", "dev")
            restart_agent(node)
            tenant.sandbox("twin", {"sandbox": "dev"})
            tenant.set_state("dev", "Paused")
            tenant.set_state("dev", "Running")
        finally:
            enough.set()
        writing.result()
        echoed = reading.result()
    assert (echoed.exit_code, len(echoed.stdout_bytes)) == (0, len(sent))
    assert echoed.stdout_bytes == sent


def test_a_pause_with_a_reader_attached_blocks_neither_it_nor_its_twin(guest, sandbox, tenant):
    script = "until [ -e /dev/shm/go ]; do sleep 1; done; head -c 2000000 /dev/zero; echo yes > /dev/shm/done"
    with sandbox.exec(script) as process:
        sandbox.pause()
        twin = tenant.sandbox("twin", {"sandbox": "dev"})
        sandbox.resume()
        for each in (guest, twin):
            each.remember("go", "now")
        assert process.wait().stdout_bytes == bytes(2_000_000)
    eventually(lambda: twin.recall("done") == "yes")

    with sandbox.exec(["sleep", "908"]) as process:
        sandbox.stop()
        with pytest.raises(StreamError, match="was stopped"):
            process.wait()

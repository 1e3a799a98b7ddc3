"""Templates, sets, deadlines and maintenance, on real guests."""

import subprocess
import time
from pathlib import Path

import pytest

from tests.support.tenant import BUSYBOX, SMALL, condition, manifest
from tests.support.waiting import eventually

FLEET = Path(__file__).parents[2] / "examples/fleet"


@pytest.mark.long
def test_the_fleet_example_gives_ten_guests_one_warm_process(tenant):
    tenant.kubectl("apply", "-k", str(FLEET))
    tenant.kubectl("wait", "--for=condition=Ready", f"--timeout={tenant.timeout}s", "sandboxset/workers-v1")
    script = (
        "wget -qO- localhost:8000/ localhost:8000/warmed; pidof -s httpd; tail -n1 /run/emberbox/identity"
    )
    answers = [tenant.guest(f"workers-v1-{index}").sh(script).split() for index in range(10)]
    assert [each[-1] for each in answers] == [f"index={index}" for index in range(10)]
    ((page, warmed),) = {tuple(each[:2]) for each in answers}
    assert (page, len(warmed), len(tenant.list())) == ("hello", 36, 10)


@pytest.mark.long
def test_a_failing_step_shows_its_exit_code_and_last_lines(tenant):
    steps = ["sleep 99 & seq 200000 >/numbers", "cat /numbers; echo cannot go on >&2; exit 3"]
    tenant.apply(
        manifest("Checkpoint", "bad", source={"template": BUSYBOX | {"resources": SMALL, "setup": steps}})
    )
    message = condition(tenant.wait("bad", "SetupFailed", kind="checkpoint"), "Stalled")["message"]
    assert message.startswith("Setup step 2 of 2 exited with 3. Its last lines:\n199992\n")
    assert "200000\ncannot go on\n" in message
    eventually(lambda: not tenant.list())


def test_an_attached_shell_keeps_it_awake_and_then_it_expires_with_its_memory(tenant, source):
    guest = tenant.sandbox("dev", source)
    guest.remember("value", "kept")
    command = tenant.command("sandbox", "start", "dev")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    tenant.patch("dev", ttl={"duration": "12s"})
    with subprocess.Popen(command, env=tenant.environment, **pipes) as shell:
        print("echo attached", file=shell.stdin, flush=True)
        assert shell.stdout.readline() == "attached\n"
        tenant.patch("dev", ttl={"duration": "9s", "idle": "2s"})
        time.sleep(13)
        assert "Expired" not in dict(tenant.events("dev"))
        shell.stdin.close()
    assert tenant.wait("dev", "Expired")["status"]["phase"] == "Paused"
    tenant.patch("dev", ttl=None)
    tenant.wait("dev", "Running")
    assert guest.recall("value") == "kept"


@pytest.mark.long
def test_an_expired_sandbox_is_frozen_while_there_is_no_room_to_pause_it(node, tenant, source):
    guest = tenant.sandbox("dev", source)
    guest.remember("value", "kept")
    counter = (
        "n=0; while usleep 200000; do n=$((n+1)); echo $n >/dev/shm/new; mv /dev/shm/new /dev/shm/n; done"
    )
    tenant.sdk("dev").spawn(counter)
    (vmm,) = node.vmm_pids()

    def cpu_time():
        return node.run(f"cut -d' ' -f14,15 /proc/{vmm}/stat")

    def stands_still():
        before = cpu_time()
        time.sleep(2)
        return cpu_time() == before

    assert not stands_still()
    filler = node.store / "filler"
    # Less than a capture must leave free, and more than the reserve, below which guests freeze for space.
    node.run(f"fallocate -l $(($(stat -fc '%a * %S' {node.store}) - (3 << 30))) {filler}")
    try:
        tenant.kubectl("sandbox", "timeout", "dev", "0", "--wait=0")
        eventually(lambda: condition(tenant.wait("dev", "QuotaExceeded"), "Running")["reason"] == "Expired")
        eventually(stands_still, 20)
        tenant.sdk("dev").resume()
        assert guest.recall("value") == "kept"
        guest.remember("value", "after-the-thaw")
        tenant.kubectl("sandbox", "timeout", "dev", "0", "--wait=0")
        tenant.wait("dev", "QuotaExceeded")
    finally:
        node.run(f"rm {filler}")
    tenant.wait("dev", "Expired")
    tenant.sdk("dev").resume()
    assert guest.recall("value") == "after-the-thaw"

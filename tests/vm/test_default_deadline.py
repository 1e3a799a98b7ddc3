"""A deadline that nobody chose never ends work, and still ends a sandbox that nobody uses."""

import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from emberbox import Sandbox
from emberbox_api.ingress import PORT_HEADER, SANDBOX_HEADER, TOKEN_HEADER
from tests.support.waiting import eventually

SHORT = 8
LONGER = 12
SERVER = rf"""#!/bin/sh
while read -r line && [ ${{#line}} -gt 1 ]; do :; done
sleep {LONGER}; printf 'HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\ndone'
"""
PROGRAM = """
import sys
from emberbox import Config, Sandbox
print("started", flush=True)
input()
with Sandbox("dev", Config(namespace=sys.argv[1])).exec("sleep 999"):
    print("attached", flush=True)
    sys.stdin.read()
"""


def shorten(tenant, name):
    """Scale down the `ttl` that the SDK wrote, once the sandbox is set up: an emulated start is slow."""
    ((field, _),) = (each for each in tenant.get(name)["spec"]["ttl"].items() if each[1] == "300s")
    tenant.patch(name, ttl={field: f"{SHORT}s"})
    tenant.wait(name, "Running")


def has_ever_expired(tenant, name):
    return "holdChanges" in tenant.get(name)["status"]


@pytest.mark.long
def test_no_kind_of_use_is_cut_off(tenant, source):
    def command(sandbox):
        return sandbox.run(f"sleep {LONGER}; printf done").stdout_bytes

    def forward(sandbox):
        with (
            sandbox.forward(8000) as port,
            socket.create_connection(("127.0.0.1", port.port), 60) as connection,
        ):
            connection.sendall(b"GET /\n\n")
            return connection.makefile("rb").read()[-4:]

    def request(sandbox):
        admission = sandbox.admission()
        headers = {SANDBOX_HEADER: admission.id, PORT_HEADER: "8000"}
        asking = urllib.request.Request(admission.gateway, headers=headers | {TOKEN_HEADER: admission.token})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(asking, timeout=60) as answer:
            return answer.read()

    def transfer(sandbox):
        until = time.monotonic() + LONGER
        while time.monotonic() < until:
            sandbox.write_file("/dev/shm/value", "done")
            time.sleep(1)
        return sandbox.read_file("/dev/shm/value")

    def work(use):
        sandbox = Sandbox.create(use.__name__, **source, config=tenant.config)
        sandbox.write_file("/serve", SERVER, mode=0o755)
        sandbox.spawn("nc -ll -p 8000 -e /serve")
        eventually(lambda: ":8000" in sandbox.run("netstat -ltn").stdout)
        shorten(tenant, sandbox.name)
        return use(sandbox), has_ever_expired(tenant, sandbox.name)

    uses = command, forward, request, transfer
    with ThreadPoolExecutor(len(uses)) as threads:
        assert list(threads.map(work, uses)) == [(b"done", False)] * len(uses)
    for use in uses:
        assert tenant.wait(use.__name__, "Expired")["status"]["phase"] == "Paused"


def test_a_killed_program_leaves_nothing_running_and_a_chosen_deadline_holds(tenant, source):
    Sandbox.create("dev", **source, config=tenant.config)
    chosen = Sandbox.create("chosen", **source, ttl=300, config=tenant.config)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": tenant.environment}
    with subprocess.Popen([sys.executable, "-c", PROGRAM, tenant.namespace], **pipes) as program:
        assert program.stdout.readline() == b"started\n"
        shorten(tenant, "dev")
        program.stdin.write(b"\n")
        program.stdin.flush()
        assert program.stdout.readline() == b"attached\n"
        shorten(tenant, "chosen")
        with chosen.exec("sleep 999"):
            time.sleep(LONGER)
            assert [has_ever_expired(tenant, name) for name in ("dev", "chosen")] == [False, True]
        program.kill()
    assert tenant.wait("dev", "Expired")["status"]["phase"] == "Paused"


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_the_readme_s_program_runs_a_command_that_outlasts_the_real_default(tenant):
    with Sandbox.create(image="emberbox.local/python", config=tenant.config) as sandbox:
        assert sandbox.run("sleep 320; echo 42").stdout == "42\n"
        assert not has_ever_expired(tenant, sandbox.name)

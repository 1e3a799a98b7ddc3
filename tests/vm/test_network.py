"""Egress from real guests, to hosts that the test makes inside an emulated node."""

import time

import pytest

from tests.doubles import internet
from tests.support.client_bytes import client_hello
from tests.support.nodes import restart_agent
from tests.support.tenant import BUSYBOX, SMALL, manifest
from tests.support.waiting import eventually
from tests.vm.conftest import TIMEOUT

A, B, INSIDE, NODE = "203.0.113.10", "203.0.113.20", "198.51.100.7", "192.0.2.1"
OPEN = "203.0.113.40"
POLICY = {"allowOut": ["a.example.com", "inside.example.com", OPEN, NODE, INSIDE], "denyOut": ["0.0.0.0/0"]}

# One command, since each costs an emulated node a second.
VERDICTS = f"""
    dial() {{ echo ping | nc $1 $2 2>&1 | grep -o 'ping\\|refused'; }}
    dial {OPEN} 7000; dial {B} 7000; dial {INSIDE} 7000; dial {NODE} 7447; dial {NODE} 7448
    wget -qO- http://a.example.com/
    wget -qO- http://b.example.com/ 2>&1 | grep -o 'bad address'
    wget -qO- --header 'Host: inside.example.com' http://{A}/ 2>&1 | grep -o 502
    (head -c 40 /hello; sleep 1; tail -c +41 /hello) | nc {B} 443
"""


@pytest.mark.long
def test_the_same_verdicts_after_a_resume_in_a_fork_and_under_a_new_agent(scene):
    tenant, source, world = scene
    tenant.sandbox("dev", source, network={"egress": POLICY})
    tenant.sdk("dev").write_file("/hello", hello := client_hello("a.example.com"))
    expected = ["ping", *["refused"] * 4, A, "bad address", "502", f"{A} got {len(hello)}"]

    def judge(name):
        assert tenant.sdk(name).run(VERDICTS).stdout.splitlines() == expected
        seen = world.seen()
        assert [line.split()[1] for line in seen if line.startswith("tcp")] == [
            f"{OPEN}:7000",
            f"{A}:80",
            f"{A}:443",
        ]
        assert {line for line in seen if line.startswith("dns")} == {
            "dns a.example.com 1",
            "dns inside.example.com 1",
        }

    judge("dev")
    refused = tenant.kubectl("sandbox", "logs", "dev", "--network")
    assert f"tcp {B}:7000 refused by spec.network.egress" in refused
    assert "http inside.example.com refused by the node's deny list" in refused
    tenant.set_state("dev", "Paused")
    tenant.set_state("dev", "Running")
    judge("dev")
    tenant.sandbox("fork", {"sandbox": "dev"}, network={"ingress": {"autoResume": True}})
    assert tenant.get("fork")["status"]["network"]["egress"] == POLICY | {"allowInternetAccess": False}
    judge("fork")

    download = tenant.sdk("dev").spawn(f"wget -qO /dev/shm/drip http://{OPEN}/drip")
    eventually(lambda: f"tcp {OPEN}:80 from {NODE}" in world.seen())
    restart_agent(world.node)
    eventually(lambda: tenant.attempt("sandbox", "exec", "dev", "--", "true").returncode == 0, TIMEOUT)
    judge("dev")
    assert [each.exit_code for each in tenant.sdk("dev").processes()] == [None]

    tenant.patch("dev", network={"egress": {"allowOut": None}})
    tenant.wait("dev", "Running")
    assert "reset" in download.wait().stderr
    lookups = f"nslookup a.example.com; timeout 3 nslookup a.example.com {internet.RESOLVER}"
    tenant.sdk("dev").run(
        f"{lookups}; echo query | nc {internet.RESOLVER} 53; echo query | nc 169.254.0.1 53"
    )
    assert world.seen() == []


def test_an_allow_list_a_fork_s_rules_and_the_cluster_s_own_addresses_hold_for_real_packets(scene):
    tenant, source, _ = scene

    def reached(name):
        script = f"for host in {OPEN} {B}; do echo $host | nc $host 7000; done 2>/dev/null"
        return tenant.sdk(name).run(script).stdout.split()

    tenant.sandbox("dev", source, network={"egress": {"allowOut": [OPEN]}})
    tenant.sandbox("fork", {"sandbox": "dev"}, network={"egress": {"denyOut": [A]}})
    assert reached("dev") == reached("fork") == [OPEN]
    status = {"addresses": [{"type": "ExternalIP", "address": OPEN}]}
    tenant.request("POST", "/api/v1/nodes", {"metadata": {"name": "elsewhere"}, "status": status})
    try:
        eventually(lambda: reached("dev") == [])
    finally:
        tenant.kubectl("delete", "node", "elsewhere")
    eventually(lambda: reached("dev") == [OPEN])


def test_a_template_s_setup_has_rules_of_its_own_from_its_first_instruction(scene):
    tenant, _, world = scene
    fetch = f"for host in {A} {B}; do wget -qO- http://$host/ || echo refused; done >> /tried"
    template = {
        **BUSYBOX,
        "resources": SMALL,
        "setup": [fetch],
        "setupEgress": {"allowOut": [A]},
        "command": ["sh", "-c", f"{fetch}; touch /done"],
        "readinessProbe": {"exec": {"command": ["test", "-e", "/done"]}},
        "network": {"egress": {"denyOut": [A]}},
        "rateLimits": {"networkBytesPerSecond": "192Ki", "diskBytesPerSecond": "192Ki"},
    }
    tenant.apply(manifest("Checkpoint", "built", source={"template": template}))
    guest = tenant.sandbox("dev", {"checkpoint": "built"})
    assert guest.sh(f"{fetch}; cat /tried").split() == [A, "refused", "refused", B, "refused", B]

    def seconds_for(command):
        began = time.monotonic()
        guest.sh(command)
        return time.monotonic() - began

    # Each moves 1 MiB, of which a full bucket lets the first 192 KiB pass at once.
    commands = f"wget -qO /dev/null http://{B}/mib", "dd if=/dev/zero of=/mib bs=64k count=16 conv=fsync"
    limited = list(map(seconds_for, commands))
    assert min(limited) > 3.5
    tenant.patch("dev", rateLimits={})
    tenant.wait("dev", "Running")
    assert all(seconds_for(command) < before for command, before in zip(commands, limited, strict=True))
    assert world.seen()

"""Address rules, judged by real packets."""

import gc
import os
import socket
from contextlib import ExitStack, suppress
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from emberbox_agent.errors import AgentError
from emberbox_agent.network import firewall, listeners, namespace, rulesets
from emberbox_api.network import Egress
from emberbox_local import system
from tests.doubles.internet import DENIED_BY_NODE
from tests.network.rig import shell
from tests.support.waiting import eventually

A, B, INSIDE, NODE = "203.0.113.10", "203.0.113.20", "198.51.100.7", "192.0.2.1"
KINDS = (socket.SOCK_STREAM, socket.SOCK_DGRAM)


def model(address, allow_out, deny_out, allow_internet_access):
    def among(entries):
        return any(IPv4Address(address) in IPv4Network(each, strict=False) for each in entries)

    if among([DENIED_BY_NODE]):
        return False
    if among(allow_out):
        return True
    if among(deny_out):
        return False
    return allow_internet_access


ADDRESSES = st.builds(
    "{}.{}".format, st.sampled_from(["203.0.113", "203.0.113", "198.51.100"]), st.integers(1, 254)
)
RANGES = st.builds("{}/{}".format, ADDRESSES, st.sampled_from([0, 1, 8, 24, 25, 25, 26, 26, 27, 28, 30, 32]))
ENTRIES = st.lists(ADDRESSES | RANGES, max_size=4)


def test_the_ruleset_agrees_with_the_model(rig):
    guest, verdicts = rig.guest(), []

    @settings(max_examples=80, suppress_health_check=list(HealthCheck))
    @given(ENTRIES, ENTRIES, st.booleans(), st.lists(ADDRESSES, min_size=3, max_size=3))
    def agrees(allow_out, deny_out, internet, others):
        guest.allow(allowOut=allow_out, denyOut=deny_out, allowInternetAccess=internet)
        ranges = [IPv4Network(each, strict=False) for each in allow_out + deny_out]
        edges = [
            int(each[end]) + step for each in ranges for end, step in ((0, 0), (0, -1), (-1, 0), (-1, 1))
        ]
        edges = [str(IPv4Address(each % 2**32)) for each in edges]
        for address in (*others, *(each for each in edges if each.startswith(("203.0.113.", "198.51.100.")))):
            verdicts.append(expected := model(address, allow_out, deny_out, internet))
            assert [guest.reaches(address, kind=kind) for kind in KINDS] == [expected] * 2, address
            assert bool(rig.seen()) == expected, address

    agrees()
    assert min(verdicts.count(True), verdicts.count(False)) > 80


def test_the_default_deny_list_is_in_both_rulesets(rig):
    """Read, and never sent to."""
    guest = rig.guest(allowOut=["0.0.0.0/0"])
    for inside in (rig.node, guest.uplink.inside):
        rule = next(
            line
            for line in shell(inside, "nft list chain inet emberbox outward").splitlines()
            if "10.0" in line
        )
        assert rule.endswith(("goto refuse", "goto by_node"))
        for each in (
            "10.0.0.0/8",
            "172.16.0.0/12",
            "192.168.0.0/16",
            "100.64.0.0/10",
            "127.0.0.0/8",
            "169.254.0.0/16",
        ):
            assert each in rule


def own_address(guest):
    return shell(guest.uplink.inside, "ip -brief -4 address show eth0").split()[2].partition("/")[0]


@pytest.mark.parametrize("without", ["nothing", "the node's rules", "the sandbox's rules"])
def test_a_guest_reaches_neither_its_node_nor_a_neighbour(new_rig, without):
    with new_rig(pool="192.0.2.128/25", deny=[]) as rig:
        guest, neighbour = rig.guest(allowOut=["0.0.0.0/0"]), rig.guest()
        if without == "the node's rules":
            rig.run("nft flush ruleset")
        elif without == "the sandbox's rules":
            shell(guest.uplink.inside, "nft insert rule inet emberbox forward accept")
        with namespace.entered(rig.node):
            on_node = socket.create_server(("", 7000))
        with namespace.entered(neighbour.uplink.inside):
            next_door = socket.create_server(("", 7000))
        with on_node, next_door:
            for address in (NODE, str(IPv4Address(own_address(guest)) - 1), own_address(neighbour), INSIDE):
                with pytest.raises(ConnectionRefusedError):
                    guest.connect(address, 7000)
        assert rig.seen() == []


def test_what_the_node_would_redirect_is_refused(rig):
    rig.run(f"""nft 'table ip services {{ chain c {{
        type nat hook prerouting priority dstnat; ip daddr {A} dnat to {B}; }}; }}'""")
    guest = rig.guest()
    assert (guest.reaches(A), guest.reaches(B)) == (False, True)


def test_a_spoofed_address_and_ipv6_get_nowhere(rig):
    guest = rig.guest()
    shell(
        guest.uplink.inside,
        "echo 0 > /proc/sys/net/ipv4/conf/all/rp_filter; echo 0 > /proc/sys/net/ipv4/conf/tap0/rp_filter",
    )
    guest.run("ip address add 203.0.113.99/32 dev tap0")
    with guest.open(socket.SOCK_DGRAM) as spoofing:
        spoofing.bind(("203.0.113.99", 0))
        spoofing.sendto(b"x", (B, 7000))
    assert guest.reaches(A, kind=socket.SOCK_DGRAM)
    assert rig.seen() == [f"udp {A}:7000 from {NODE}"]

    # Even if the namespace had IPv6.
    shell(
        guest.uplink.inside,
        "echo 0 > /proc/sys/net/ipv6/conf/tap0/disable_ipv6; ip address add 2001:db8::1/64 dev tap0 nodad",
    )
    guest.run("ip address add 2001:db8::2/64 dev tap0 nodad")
    with namespace.entered(guest.uplink.inside):
        listener = socket.create_server(("::", 7000), family=socket.AF_INET6)
    with listener, guest.open(family=socket.AF_INET6) as connection:
        connection.settimeout(0.5)
        assert connection.connect_ex(("2001:db8::1", 7000)) != 0


def test_nothing_comes_in_unasked(rig):
    guest = rig.guest()
    shell(rig.world, f"ip route add {namespace.GUEST_ADDRESS} via {NODE}")
    rig.run(f"ip route add {namespace.GUEST_ADDRESS} via {own_address(guest)}")
    with guest.open(socket.SOCK_DGRAM) as listener:
        listener.bind(("", 7000))
        for inside in (rig.world, rig.node):
            with namespace.entered(inside), socket.socket(type=socket.SOCK_DGRAM) as sender:
                sender.sendto(b"unasked", (namespace.GUEST_ADDRESS, 7000))
        listener.sendto(b"asked", (A, 7000))
        assert listener.recv(100) == b"asked"


@pytest.mark.parametrize("tool", ["iptables-nft", "iptables-legacy", "nft"])
def test_traffic_passes_a_forward_policy_of_drop_and_other_rules_stay(rig, tool):
    system._require({"iptables-legacy": "iptables"})
    if tool == "nft":
        rig.run("nft 'table inet theirs { chain c { type filter hook forward priority 0; policy drop; }; }'")
        look = "nft --stateless list table inet theirs"
    else:
        rig.run(f"{tool} -P FORWARD DROP; {tool} -A FORWARD -i docker0 -j ACCEPT")
        look = f"{tool} -S"
    before = rig.run(look)
    rig.install()
    once = rig.run(look)
    rig.install()
    assert rig.run(look) == once
    assert [line for line in once.splitlines() if "ebx" not in line] == before.splitlines()
    guest = rig.guest(denyOut=[B])
    assert (guest.reaches(A), guest.reaches(B), guest.reaches(INSIDE)) == (True, False, False)
    with namespace.entered(rig.node):
        firewall.remove("emberbox")
    assert rig.run(look) == before
    assert "emberbox" not in rig.run("nft list ruleset")


def test_a_change_cuts_what_it_forbids_and_nothing_else(rig):
    guest = rig.guest()
    with guest.connect(A, 7000) as kept, guest.connect(B, 7000) as idle, guest.connect(B, 80) as download:
        download.sendall(b"GET /drip\r\n")
        assert download.recv(100)
        guest.allow(denyOut=[B])
        with pytest.raises(ConnectionResetError):
            idle.recv(1)
        with pytest.raises(ConnectionResetError):
            [download.recv(100) for _ in range(10)]
        kept.sendall(b"still")
        assert kept.recv(5) == b"still"


def test_no_packet_slips_through_between_two_policies(rig):
    guest = rig.guest(denyOut=[B])
    with guest.open(socket.SOCK_DGRAM) as sender:
        for turn in range(20):
            egress = Egress(deny_out=[B]).resolved() if turn % 2 else Egress(allow_internet_access=False)
            changing = rig.begin(guest.uplink.enforce(egress))
            while not changing.done():
                sender.sendto(b"x", (B, 7000))
            changing.result()
    eventually(lambda: guest.reaches(A))
    assert not [line for line in rig.seen() if B in line]


def test_refusals_are_listed_with_their_cause(rig):
    guest = rig.guest(denyOut=[B])
    for address, kind in ((B, KINDS[0]), (B, KINDS[0]), (B, KINDS[1]), (INSIDE, KINDS[0]), (A, KINDS[0])):
        guest.reaches(address, kind=kind)
    with (
        namespace.entered(guest.inside),
        socket.socket(type=socket.SOCK_RAW, proto=socket.IPPROTO_ICMP) as ping,
    ):
        for number in (0, 1):
            ping.sendto(bytes([8, 0, 0xF7, 0xFF - number, 0, 0, 0, number]), (B, 0))
    expected = {
        f"tcp {B}:7000 refused by spec.network.egress (x2)",
        f"udp {B}:7000 refused by spec.network.egress (x1)",
        f"icmp {B} refused by spec.network.egress (x2)",
        f"tcp {INSIDE}:7000 refused by the node's deny list (x1)",
    }
    guest.allow()
    assert set(guest.refusals()) == expected


@pytest.mark.parametrize(
    ("module", "limit", "value", "target"),
    [
        (rulesets, "_FLOW_LIMIT", 2, (A, 7000)),
        (rulesets, "_NEW_FLOWS", "1/hour burst 2 packets", (A, 7000)),
        (rulesets, "_TO_THE_AGENT", "1/hour burst 2 packets", (namespace.TAP_ADDRESS, 53)),
        (listeners, "CONNECTION_LIMIT", 2, (namespace.TAP_ADDRESS, 53)),
    ],
)
def test_a_connection_beyond_a_limit_is_refused_and_listed(rig, monkeypatch, module, limit, value, target):
    monkeypatch.setattr(module, limit, value)
    guest = rig.guest()
    with ExitStack() as held:
        for _ in range(2):
            held.enter_context(guest.connect(*target))
        assert guest.refusals() == []
        with suppress(ConnectionRefusedError), guest.connect(*target) as beyond:
            assert beyond.recv(1) == b""
    cause = "a limit" if module is rulesets else "the limit of 2 at once"
    assert guest.refusals() == ["tcp {}:{} refused by {} (x1)".format(*target, cause)]


def test_rules_that_cannot_be_set_leave_no_way_out(rig, monkeypatch):
    guest = rig.guest()
    with monkeypatch.context() as patched:
        patched.setenv("PATH", "/nowhere")
        with pytest.raises(AgentError, match="cannot apply its rules: nft failed"):
            guest.allow(denyOut=[B])
    assert not guest.reaches(B)
    guest.allow(denyOut=[B])
    assert (guest.reaches(A), guest.reaches(B)) == (True, False)


def test_a_full_pool_is_named(new_rig):
    with new_rig(pool="192.0.2.128/30") as rig:
        assert [rig.guest().reaches(A) for _ in range(2)] == [True, True]
        with pytest.raises(AgentError, match=r"all 2 pairs of addresses in 192.0.2.128/30 are taken"):
            rig.guest()


def test_the_node_forgets_the_connections_of_a_guest_that_has_gone(rig):
    def tracked():
        return int(rig.run("cat /proc/sys/net/netfilter/nf_conntrack_count"))

    gone, staying, before = rig.guest(), rig.guest(), tracked()
    with gone.connect("203.0.113.10", 7000), staying.connect("203.0.113.10", 7000):
        assert tracked() == before + 2
        rig.call(gone.uplink.close())
        assert tracked() == before + 1


@pytest.mark.long
def test_200_cycles_leave_nothing(rig):
    def look():
        gc.collect()
        descriptors = sum(
            "net:" in str(each.resolve()) or "socket:" in str(each.resolve())
            for each in Path("/proc/self/fd").iterdir()
        )
        return descriptors, rig.run(
            "nft list ruleset; ip -4 address; ip -brief link; ip -4 route show table all"
        )

    before = look()
    for number in range(200):
        uplink = rig.call(rig.network.create(0))
        rig.call(uplink.enforce(Egress(allow_out=["a.example.com"], deny_out=["0.0.0.0/0"]).resolved()))
        # A namespace takes its veth devices with it, so this one shows when that has ended.
        shell(
            rig.world,
            f"ip link add canary{number} type veth peer name c netns /proc/{os.getpid()}/fd/{uplink.inside}",
        )
        rig.call(uplink.close())
    assert look() == before
    eventually(lambda: "canary" not in shell(rig.world, "ip -brief link"))

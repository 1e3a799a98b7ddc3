"""Domains and DNS."""

import socket
import time

import dns.message
import dns.rcode
import pytest

from emberbox_agent.network import proxy, resolver, rulesets
from emberbox_agent.network.namespace import TAP_ADDRESS
from tests.doubles.internet import RESOLVER
from tests.support.client_bytes import ACCESS_DENIED, client_hello, get
from tests.support.waiting import eventually

A, B, INSIDE, NODE = "203.0.113.10", "203.0.113.20", "198.51.100.7", "192.0.2.1"
ABSENT_OR_INTERNAL = "the node's deny list, or there is no such name"
NAMES = ["A.example.com", "*.wild.example", "inside.example.com", "node.example.com"]


@pytest.fixture
def guest(rig):
    return rig.guest(allowOut=NAMES, allowInternetAccess=False)


def look_up(guest, name, type="A", kind=socket.SOCK_DGRAM):
    query = dns.message.make_query(name, type).to_wire(prepend_length=kind == socket.SOCK_STREAM)
    with guest.connect(TAP_ADDRESS, 53, kind) as connection:
        connection.send(query)
        answer = dns.message.from_wire(connection.recv(4096)[2 * (kind == socket.SOCK_STREAM) :])
    return [str(each) for records in answer.answer for each in records] or dns.rcode.to_text(answer.rcode())


def connections(rig):
    return [line.split()[1] for line in rig.seen() if line.startswith("tcp")]


def test_the_node_dials_the_name_and_not_the_address_that_the_guest_did(rig, guest):
    assert guest.says(B, 80, get("a.example.com:80")).endswith(f"{A}\n".encode())
    assert guest.says(B, 443, hello := client_hello("a.example.com")) == f"{A} got {len(hello)}\n".encode()
    assert guest.says(B, 80, get("DEEP.down.wild.example.")).endswith(b"203.0.113.30\n")
    assert connections(rig) == [f"{A}:80", f"{A}:443", "203.0.113.30:80"]
    assert not guest.reaches(A)


def test_a_hello_is_read_however_it_is_split(guest):
    body = client_hello("a.example.com")[5:]
    parts = [body[:3], body[3:130], body[130:]]
    records = b"".join(b"\x16\x03\x01" + len(part).to_bytes(2) + part for part in parts)
    packets = [records[:1], *(records[at : at + 61] for at in range(1, len(records), 61))]
    assert (
        guest.says(A, 443, *packets, pause=lambda: time.sleep(0.01)) == f"{A} got {len(records)}\n".encode()
    )


REFUSED_REQUESTS = [
    get("b.example.com"),
    get("wild.example"),
    get("notwild.example"),
    get("*.wild.example"),
    get("a.example.com.b.example.com"),
    get("a.example.com:81"),
    get(A),
    get("a." * 30_000 + "wild.example"),
    get("a.example.com\r\n b.example.com"),
    get("a.example.com", path="http://b.example.com/"),
    b"CONNECT b.example.com:22 HTTP/1.0\r\nHost: a.example.com\r\n\r\n",
    b"GET / HTTP/1.0\r\n\r\n",
]
MALFORMED_REQUESTS = [
    get("a.example.com\r\nHost: b.example.com"),
    get("a.example.com\r\nHost : b.example.com"),
    get("a.example.com\r\nX: y\nHost: b.example.com"),
    get("a.example.com\r\nContent-Length: 5\r\nTransfer-Encoding: chunked") + b"0\r\n\r\n",
    b"\0\1\2",
]


def test_anything_else_is_refused_and_reaches_nobody(rig, guest):
    for request in REFUSED_REQUESTS:
        assert guest.says(A, 80, request).startswith(b"HTTP/1.1 403"), request
    for request in MALFORMED_REQUESTS:
        assert guest.says(A, 80, request).startswith(b"HTTP/1.1 400"), request
    for hello in (client_hello("b.example.com"), client_hello(None), get("a.example.com")):
        assert guest.says(A, 443, hello) == ACCESS_DENIED
    guest.says(A, 80, get("\x1b[2J.example"))
    assert rig.seen() == []
    assert {
        "http b.example.com refused by spec.network.egress (x1)",
        "tls b.example.com refused by spec.network.egress (x1)",
        r"http \x1b[2j.example refused by spec.network.egress (x1)",
    } <= set(guest.refusals())


def test_an_allowed_name_on_the_node_s_deny_list_is_refused(rig, guest):
    for name in ("inside.example.com", "node.example.com"):
        assert b"has no address outside the node's deny list" in guest.says(A, 80, get(name))
        assert guest.says(A, 443, client_hello(name)) == ACCESS_DENIED
        assert look_up(guest, name) == "NXDOMAIN"
    with pytest.raises(ConnectionRefusedError):
        guest.says(INSIDE, 80, get("a.example.com"))
    assert connections(rig) == []
    assert f"tls inside.example.com refused by {ABSENT_OR_INTERNAL} (x1)" in guest.refusals()


def test_an_internal_name_looks_like_one_that_does_not_exist(rig):
    closed, open = rig.guest(allowOut=["*.example.com"], allowInternetAccess=False), rig.guest()

    def all_that_is_told(name):
        told = [
            closed.says(A, 80, get(name)).decode(),
            *(look_up(open, name, each) for each in ("A", "TXT", "MX")),
        ]
        told += [each for guest in (closed, open) for each in guest.refusals() if name in each]
        return repr(told).replace(name, "NAME")

    assert all_that_is_told("inside.example.com") == all_that_is_told("absent.example.com")


@pytest.mark.parametrize(
    "closed", [{"allowInternetAccess": False}, {"denyOut": ["0.0.0.0/1", "128.0.0.0/1"]}]
)
def test_a_closed_sandbox_s_lookups_carry_nothing_out(rig, closed):
    guest = rig.guest(allowOut=["a.example.com"], **closed)
    for kind in (socket.SOCK_DGRAM, socket.SOCK_STREAM):
        assert look_up(guest, "secret.b.example.com", kind=kind) == "NXDOMAIN"
        assert look_up(guest, "a.example.com", "TXT", kind) == "NOERROR"
        assert not guest.reaches(RESOLVER, 53, kind)
    assert rig.seen() == []
    assert look_up(guest, "a.ExAmPlE.cOm") == [A]
    assert [line for line in rig.seen() if line.startswith("dns")] == ["dns a.example.com 1"]


def test_an_open_sandbox_resolves_all_but_ipv6(rig):
    guest = rig.guest(denyOut=[B])
    with guest.connect(TAP_ADDRESS, 53, socket.SOCK_DGRAM) as nonsense:
        for wire in (b"", b"\xff" * 11, b"\0\1\1\0\0\1" + bytes(6) + b"\xc0\x0c\0\1\0\1", bytes(12)):
            nonsense.send(wire)
    assert look_up(guest, "b.example.com", kind=socket.SOCK_STREAM) == [B]
    assert look_up(guest, "b.example.com", "TXT") == ['"hello"']
    assert look_up(guest, "b.example.com", "AAAA") == "NOERROR"
    assert look_up(guest, "absent.example.com") == "NXDOMAIN"
    assert look_up(guest, "b.example.com", "AXFR") == "SERVFAIL"


def test_a_lookup_beyond_a_limit_is_listed(rig, monkeypatch):
    monkeypatch.setattr(resolver, "_LOOKUPS_AT_ONCE", 0)
    monkeypatch.setattr(rulesets, "_TO_THE_AGENT", "1/hour burst 1 packets")
    guest = rig.guest()
    assert look_up(guest, "a.example.com") == "SERVFAIL"
    with guest.connect(TAP_ADDRESS, 53, socket.SOCK_DGRAM) as second:
        second.send(b"query")
    listed = {
        "dns lookup refused by the limit of 0 at once (x1)",
        f"udp {TAP_ADDRESS}:53 refused by a limit (x1)",
    }
    eventually(lambda: set(guest.refusals()) == listed)


@pytest.mark.parametrize(("length", "seconds", "limit"), [(64 << 10, 10, "64 KiB"), (100, 0.1, "0.1 s")])
def test_a_hello_beyond_a_limit_is_not_blamed_on_the_policy(guest, monkeypatch, length, seconds, limit):
    monkeypatch.setattr(proxy, "_SNIFF_SECONDS", seconds)
    hello = b"\x01" + (1 << 16).to_bytes(3) + bytes(1 << 16)
    records = b"".join(b"\x16\x03\x01\x10\x00" + hello[at : at + 4096] for at in range(0, 1 << 16, 4096))
    assert guest.says(A, 443, records[:length]) == ACCESS_DENIED
    assert guest.refusals() == [f"tls with no name refused by the limit of {limit} (x1)"]


def test_nor_is_a_head(guest):
    with guest.connect(A, 80) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nHost: a.example.com\r\nLong: ".ljust((64 << 10) + 1, b"x"))
        assert connection.recv(4096).endswith(b"within 64 KiB\n")
    assert guest.refusals() == [
        "http the request's head has not ended within 64 KiB refused by the proxy (x1)"
    ]


def test_a_name_that_is_taken_off_the_list_is_cut(guest):
    with guest.connect(A, 80) as cut, guest.connect(A, 80) as kept:
        cut.sendall(get("a.example.com", "/drip"))
        kept.sendall(get("deep.down.wild.example", "/drip"))
        assert cut.recv(100)
        guest.allow(allowOut=["*.wild.example"], allowInternetAccess=False)
        with pytest.raises(ConnectionResetError):
            [cut.recv(100) for _ in range(10)]
        assert all(kept.recv(100) for _ in range(4))
        guest.allow()
        assert all(kept.recv(100) for _ in range(4))


def test_without_an_agent_addresses_work_and_names_fail_at_once(rig):
    egress = {"allowOut": ["a.example.com", B], "allowInternetAccess": False}
    guest = rig.guest(**egress)
    with guest.connect(B, 7000) as lasting:
        rig.call(guest.uplink._listeners.close())
        assert guest.reaches(B)
        with pytest.raises(ConnectionRefusedError):
            guest.says(A, 80, get("a.example.com"))
        with pytest.raises(ConnectionRefusedError):
            look_up(guest, "a.example.com")
        rig.start_agent()
        guest.uplink = rig.network.adopt(guest.uplink.inside)
        guest.uplink.credentials = guest.credentials
        guest.allow(**egress)
        assert look_up(guest, "a.example.com") == [A]
        lasting.sendall(b"still")
        assert lasting.recv(5) == b"still"

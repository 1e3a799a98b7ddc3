"""What an open sandbox can learn from a resolver that knows internal names. That one is on loopback."""

import asyncio
import socketserver
import threading
from ipaddress import IPv4Network

import dns.message
import dns.name
import dns.rcode
import dns.rdatatype
import dns.rrset
import pytest

from emberbox_agent.network import resolver
from emberbox_agent.network.audit import Audit
from emberbox_agent.network.credentials import Credentials
from emberbox_agent.network.policy import Policy
from emberbox_agent.network.refusals import NOT_ALLOWED, Refusals
from emberbox_api.network import Egress

DENIED = [IPv4Network("198.51.100.0/24")]
RECORDS = r"""
com.                        NS    ns.example.com.
example.com.                SOA   inside.example.com. admin.inside.example.com. 1 2 3 4 5
example.com.                NS    ns.example.com.
example.com.                MX    10 www.example.com.
example.com.                MX    20 inside.example.com.
example.com.                MX    30 broken.example.com.
example.com.                TXT   "v=spf1"
example.com.                CAA   0 issue "ca.example"
ns.example.com.             A     203.0.113.53
www.example.com.            A     203.0.113.10
www.example.com.            A     198.51.100.10
www.example.com.            HTTPS 1 . ipv4hint=203.0.113.10
www.example.com.            HTTPS 2 . ipv4hint=198.51.100.10
www.example.com.            HTTPS 3 . ipv6hint=fd00::1
www.example.com.            HTTPS 4 inside.example.com.
www.example.com.            NSEC  inside.example.com. A
www.example.com.            AFSDB 1 inside.example.com.
www.example.com.            NAPTR 1 1 "s" "" "" _ldap._tcp.ad.example.com.
www.example.com.            NAPTR 2 1 "s" "" "" _sip._tcp.example.com.
nomail.example.com.         MX    0 .
_dmarc.example.com.         TXT   "v=DMARC1"
_sip._tcp.example.com.      SRV   0 0 5060 www.example.com.
_sip._tcp.example.com.      SRV   0 0 5060 inside.example.com.
key._domainkey.example.com. CNAME _dmarc.example.com.
10.113.0.203.in-addr.arpa.  PTR   www.example.com.
11.113.0.203.in-addr.arpa.  PTR   inside.example.com.

inside.example.com.         A     198.51.100.7
inside.example.com.         TXT   "internal"
inside.example.com.         MX    10 www.example.com.
_note.inside.example.com.   TXT   "internal"
six.example.com.            AAAA  fd00::6
six.example.com.            TXT   "internal"
ad.example.com.             SOA   inside.example.com. admin.example.com. 1 2 3 4 5
ad.example.com.             NS    inside.example.com.
_kerberos.ad.example.com.   TXT   "internal"
_ldap._tcp.ad.example.com.  SRV   0 0 389 inside.example.com.
_proxy._tcp.ad.example.com. SRV   0 0 80 www.example.com.
alias.ad.example.com.       CNAME _dmarc.example.com.
serverless.com.             SOA   ns.example.com. admin.example.com. 1 2 3 4 5
note.serverless.com.        TXT   "internal"
cloud.internal.             NS    ns.example.com.
note.cloud.internal.        TXT   "internal"
printer.                    TXT   "internal"
100.51.198.in-addr.arpa.    NS    ns.example.com.
7.100.51.198.in-addr.arpa.  PTR   www.example.com.
0.0.d.f.ip6.arpa.           NS    ns.example.com.
6.0.0.d.f.ip6.arpa.         PTR   www.example.com.
"""
INTERNAL = [
    *("inside.example.com", "_note.inside.example.com", "six.example.com", "ad.example.com"),
    *(f"{each}.ad.example.com" for each in ("_kerberos", "_ldap._tcp", "_tcp", "alias")),
    *("serverless.com", "note.serverless.com", "note.cloud.internal", "printer"),
    *("100.51.198.in-addr.arpa", "7.100.51.198.in-addr.arpa", "6.0.0.d.f.ip6.arpa"),
]
# What a guest's owner could publish, to ask about a name indirectly.
for number, each in enumerate([*INTERNAL, "absent.example.com"]):
    RECORDS += f"alias{number}.example.com. CNAME {each}.\nmail{number}.example.com. MX 1 {each}.\n"
RECORDS += "".join(f"many.example.com. MX 1 host{number}.example.com.\n" for number in range(101))


def read(text):
    found = {}
    for line in filter(None, text.splitlines()):
        name, kind, data = line.split(maxsplit=2)
        one = dns.rrset.from_text(name, 60, "IN", kind, data)
        found.setdefault(one.name, {}).setdefault(one.rdtype, one).add(one[0])
    return found


class Upstream(socketserver.BaseRequestHandler):
    def handle(self):
        known, (wire, listener) = self.server.known, self.request
        response = dns.message.make_response(query := dns.message.from_wire(wire))
        name, kind = query.question[0].name, query.question[0].rdtype
        self.server.asked.append(str(name))
        while kind != dns.rdatatype.CNAME and (alias := known.get(name, {}).get(dns.rdatatype.CNAME)):
            response.answer.append(alias)
            name = alias[0].target
        if name.labels[0] == b"broken":
            response.set_rcode(dns.rcode.SERVFAIL)
        elif not any(each.is_subdomain(name) for each in known):
            response.set_rcode(dns.rcode.NXDOMAIN)
        elif records := known.get(name, {}).get(kind):
            response.answer.append(records)
            response.authority += known[dns.name.from_text("ad.example.com")].values()
            response.additional += known[dns.name.from_text("inside.example.com")].values()
        elif soa := known.get(name, {}).get(dns.rdatatype.SOA):
            response.authority.append(soa)
        listener.sendto(response.to_wire(max_size=0xFFFF), self.client_address)


@pytest.fixture(scope="module")
def upstream():
    with socketserver.UDPServer(("127.0.0.1", 0), Upstream) as server:
        server.known, server.asked = read(RECORDS), []
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def look_up(upstream):
    asked = resolver.upstream([f"127.0.0.1:{upstream.server_address[1]}"])
    none = Credentials("default", Audit("default/dev", logs_requests=False))

    def look_up(name, kind, **egress):
        policy = Policy(Egress.model_validate({"allowInternetAccess": True} | egress), DENIED)
        server = resolver.Resolver(lambda: policy, lambda: none, lambda: asked, Refusals())
        query = dns.message.make_query(name, kind)
        answer = dns.message.from_wire(runner.run(server.answer(query.to_wire(), over_udp=False)))
        assert answer.authority + answer.additional == []
        shown = sorted(str(each) for records in answer.answer for each in records)
        return shown or dns.rcode.to_text(answer.rcode())

    with asyncio.Runner() as runner:
        yield look_up


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        ("WWW.example.com", "A", ["203.0.113.10"]),
        ("example.com", "A", "NOERROR"),
        ("example.com", "TXT", ['"v=spf1"']),
        ("example.com", "CAA", ['0 issue "ca.example"']),
        ("example.com", "NS", ["ns.example.com."]),
        ("example.com", "MX", ["10 www.example.com."]),
        ("example.com", "SOA", [". . 1 2 3 4 5"]),
        ("nomail.example.com", "MX", ["0 ."]),
        ("_dmarc.example.com", "TXT", ['"v=DMARC1"']),
        ("key._domainkey.example.com", "TXT", ['"v=DMARC1"']),
        ("key._domainkey.example.com", "CNAME", ["_dmarc.example.com."]),
        ("_sip._tcp.example.com", "SRV", ["0 0 5060 www.example.com."]),
        ("_proxy._tcp.ad.example.com", "SRV", ["0 0 80 www.example.com."]),
        ("www.example.com", "HTTPS", ['1 . ipv4hint="203.0.113.10"']),
        ("www.example.com", "NAPTR", ['2 1 "s" "" "" _sip._tcp.example.com.']),
        ("www.example.com", "NSEC", "NOERROR"),
        ("www.example.com", "AFSDB", "NOERROR"),
        ("10.113.0.203.in-addr.arpa", "PTR", ["www.example.com."]),
        ("11.113.0.203.in-addr.arpa", "PTR", "NOERROR"),
        ("broken.example.com", "TXT", "SERVFAIL"),
        ("many.example.com", "MX", "SERVFAIL"),
    ],
)
def test_public_records_are_given_without_their_internal_parts(look_up, name, kind, expected):
    assert look_up(name, kind) == expected


@pytest.mark.parametrize("name", INTERNAL)
def test_nothing_tells_an_internal_name_from_an_absent_one(look_up, name):
    def all_that_is_told(name, number):
        direct = [
            look_up(name, kind)
            for kind in ("A", "AAAA", "TXT", "MX", "SRV", "NS", "SOA", "PTR", "CNAME", "ANY")
        ]
        by_alias = [look_up(f"alias{number}.example.com", kind) for kind in ("A", "TXT", "PTR", "CNAME")]
        return direct, by_alias, look_up(f"mail{number}.example.com", "MX")

    assert all_that_is_told(name, INTERNAL.index(name)) == all_that_is_told(
        "absent.example.com", len(INTERNAL)
    )


def test_no_type_at_all_gets_a_word_of_an_internal_name(look_up):
    for kind in (*dns.rdatatype.RdataType, 65280):
        assert look_up("inside.example.com", kind) == look_up("absent.example.com", kind), kind


def test_a_closed_sandbox_causes_no_lookup_but_of_the_name_that_it_may_have(look_up, upstream):
    upstream.asked.clear()
    closed = {"allowInternetAccess": False, "allowOut": ["*.example.com"]}
    assert look_up("ad.example.com", "A", **closed) == "NXDOMAIN"
    assert upstream.asked == ["ad.example.com."]


def test_absent_names_push_no_other_refusal_off_the_list():
    (refusals := Refusals()).record("dns", "forbidden.example", NOT_ALLOWED)
    for number in range(300):
        refusals.record("dns", f"{number}.example", "another cause")
    assert [len(refusals.recent()), refusals.recent()[0].what] == [257, "dns forbidden.example"]

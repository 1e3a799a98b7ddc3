"""Network rules as objects: what is refused at apply, what is inherited, and who gets through the gateway."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from emberbox import ApiError
from emberbox_api import access
from emberbox_api.kube import resource_path
from emberbox_api.names import Kind
from tests.support.tenant import BUSYBOX, SMALL, Tenant, condition, manifest, sandbox_set
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

CLOSED = {"allowInternetAccess": False}
OPEN = {"allowInternetAccess": True}
PRIVATE = {"allowPublicTraffic": False, "autoResume": False}


def answer_to(tenant, body):
    """From a client that does not ask for strict validation."""
    path = resource_path(Kind(body["kind"]), tenant.namespace)
    return tenant.exchange("POST", f"{path}?dryRun=All", body)[1].get("message", "accepted")


@pytest.mark.parametrize(
    ("network", "expected"),
    [
        (
            {"egress": {"allowOut": ["*.Example.com", "192.0.2.7/24"], "denyOut": ["0.0.0.0/0", "::/0"]}},
            "accepted",
        ),
        ({"egress": {"allowOut": ["example.com"], **CLOSED}, "ingress": {}}, "accepted"),
        ({"egress": {"allowOut": ["example.com"]}}, "accepted"),
        ({"egress": {"allowOut": ["example.com"], **OPEN}}, "set allowInternetAccess to false"),
        (
            {"egress": {"allowOut": ["example.com"], "denyOut": ["::/0"], **OPEN}},
            "set allowInternetAccess to false",
        ),
        ({"egress": {"denyOut": ["example.com"]}}, "a domain cannot be denied"),
        ({"egress": {"denyOut": ["192.0.2.256"]}}, "give an address"),
        ({"egress": {"denyOut": ["192.0.2.0/24 }; flush ruleset"]}}, "give an address"),
        *(
            ({"egress": {"allowOut": [entry], **CLOSED}}, "no scheme, port or path")
            for entry in (
                "https://example.com",
                "example.com:443",
                "*",
                "a.*.com",
                "2001:db8::/32",
                "010.0.0.1",
                "a.com\n",
            )
        ),
        (
            {"egress": {"denyout": ["0.0.0.0/0"]}},
            "network.egress has no field denyout: it has allowInternetAccess",
        ),
        ({"denyOut": ["0.0.0.0/0"]}, "network has no field denyOut"),
        ({"ingress": {"autoresume": True}}, "network.ingress has no field autoresume"),
    ],
)
def test_what_is_refused_at_apply(quiet_tenant, network, expected):
    for body in (
        manifest("Sandbox", "a", source=BUSYBOX, network=network),
        manifest("Checkpoint", "a", source={"template": BUSYBOX | {"network": network}}),
        sandbox_set("a", 1, source=BUSYBOX, network=network),
    ):
        assert expected in answer_to(quiet_tenant, body)


@pytest.fixture(scope="module")
def quiet_tenant(cluster):
    return Tenant(cluster.dir, cluster.control_plane, timeout=60)


def test_a_misspelling_closes_the_network_if_the_admission_policy_is_missing(cluster, tenant):
    misspelt = manifest("Sandbox", "dev", source=BUSYBOX, network={"egress": {"denyout": ["0.0.0.0/0"]}})
    template = manifest("Checkpoint", "a", source={"template": BUSYBOX | {"setupEgress": {"deny": []}}})
    assert "setupEgress has no field deny" in answer_to(tenant, template)
    cluster.control_plane.kubectl("delete", "validatingadmissionpolicybinding", "network.emberbox.dev")
    try:
        eventually(lambda: answer_to(tenant, misspelt) == "accepted")
        tenant.apply(misspelt)
    finally:
        cluster.control_plane.apply(access.objects())
    stalled = tenant.wait("dev", "NetworkInvalid")
    assert "network.egress.denyout" in condition(stalled, "Stalled")["message"]
    assert stalled["status"]["network"]["egress"] == CLOSED
    eventually(lambda: answer_to(tenant, misspelt | {"metadata": {"name": "other"}}) != "accepted")


def test_a_copy_inherits_the_rules_that_its_source_has_now(cluster, tenant):
    tenant.sandbox("dev", network={"ingress": {"autoResume": True}})
    assert tenant.get("dev")["status"]["network"]["egress"] == {"allowInternetAccess": True}
    tenant.set_state("dev", "Paused")
    logs = [node.control / "egress" for node in cluster.nodes]
    for log in logs:
        log.write_text("")
    tenant.apply(
        manifest(
            "Sandbox", "dev", source=BUSYBOX, resources=SMALL, state="Paused", network={"egress": CLOSED}
        ),
        manifest(
            "Sandbox", "fork", source={"sandbox": "dev"}, network={"ingress": {"allowPublicTraffic": True}}
        ),
        manifest("Checkpoint", "kept", source={"sandbox": "dev"}),
    )
    tenant.sandbox("restored", {"checkpoint": "kept"})
    assert tenant.get("restored")["status"]["network"] == {"egress": CLOSED, "ingress": PRIVATE}
    network = tenant.wait("fork", "Running")["status"]["network"]
    assert network == {"egress": CLOSED, "ingress": PRIVATE | {"allowPublicTraffic": True}}
    assert [json.loads(line) for log in logs for line in log.read_text().splitlines()] == [CLOSED] * 2


def test_an_allow_list_closes_the_rest_and_a_copy_opens_only_what_it_names(tenant):
    def in_force(name):
        return tenant.wait(name, "Running")["status"]["network"]["egress"]

    listed, denied = {"allowOut": ["example.com"]}, {"denyOut": ["192.0.2.1"]}
    tenant.sandbox("dev", network={"egress": listed})
    assert tenant.get("dev")["spec"]["network"]["egress"] == listed
    assert in_force("dev") == CLOSED | listed
    tenant.checkpoint("kept", "dev")
    tenant.sandbox("fork", {"sandbox": "dev"}, network={"egress": denied})
    tenant.sandbox("opened", {"checkpoint": "kept"}, network={"egress": OPEN})
    tenant.sandbox("plain", {"checkpoint": "kept"})
    tenant.kubectl("delete", "sandbox/dev", "checkpoint/kept")
    assert (in_force("fork"), in_force("opened")) == (CLOSED | listed | denied, OPEN)
    tenant.patch("plain", network={"egress": denied})
    assert in_force("plain") == CLOSED | listed | denied

    many = [f"203.0.113.{number}" for number in range(256)]
    tenant.apply(
        manifest("Sandbox", "full", source={"sandbox": "fork"}, network={"egress": {"denyOut": many}})
    )
    assert tenant.wait("full", "NetworkInvalid")["status"]["network"]["egress"] == CLOSED


def ask(cluster, headers, path="/"):
    with closing(http.client.HTTPConnection("127.0.0.1", cluster.dir.ports["public"])) as connection:
        connection.request("GET", path, headers=headers)
        return connection.getresponse().headers


def test_who_gets_through_the_gateway(cluster, tenant):
    tenant.sandbox("dev", state="Paused", network={"ingress": {"autoResume": True}})
    tenant.sandbox("fork", {"sandbox": "dev"}, state="Paused")
    dev, fork = (tenant.sdk(name).admission() for name in ("dev", "fork"))
    host = {"Host": f"80-{dev.id}.localhost"}
    cookie = host | {"Cookie": f"emberbox-token={dev.token}"}

    def verdict(headers):
        return ask(cluster, headers)["Emberbox-Error"]

    for headers, expected in (
        (host | {"Emberbox-Token": dev.token}, "Paused"),
        (cookie | {"Origin": f"http://{host['Host']}"}, "Paused"),
        (host, "Forbidden"),
        (host | {"Emberbox-Token": fork.token}, "Forbidden"),
        (host | {"Emberbox-Token": "é"}, "Forbidden"),
        (cookie | {"Origin": f"http://80-{fork.id}.localhost"}, "Forbidden"),
        (cookie | {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "image"}, "Forbidden"),
        (
            host | {"Emberbox-Sandbox": fork.id, "Emberbox-Port": "80", "Emberbox-Token": fork.token},
            "Forbidden",
        ),
        ({"Host": f"80-{'0' * 32}.localhost"}, "Unknown"),
        ({}, "Unknown"),
        ({"Host": f"65536-{dev.id}.localhost"}, "BadRequest"),
        ({"Emberbox-Sandbox": dev.id}, "BadRequest"),
    ):
        assert verdict(headers) == expected, headers
    assert tenant.get("dev")["status"]["phase"] == "Paused"

    moved = ask(cluster, host | {"Accept": "text/html"}, f"//a?b=1&emberbox-token={dev.token}")
    assert moved["Location"] == f"http://{host['Host']}//a?b=1"
    assert moved["Set-Cookie"].startswith(f"emberbox-token={dev.token}; HttpOnly")

    tenant.kubectl("annotate", "sandbox", "dev", "emberbox.dev/token-version=2")
    eventually(lambda: verdict(cookie) == "Forbidden")
    assert verdict(host | {"Emberbox-Token": tenant.sdk("dev").admission().token}) == "Paused"
    tenant.patch("dev", network={"ingress": {"allowPublicTraffic": True}})
    eventually(lambda: verdict(host) == "Paused")
    assert tenant.kubectl("sandbox", "url", "dev", "80") == f"{dev.url(80)}/\n"


def test_a_command_wakes_an_expired_sandbox_only_with_auto_resume(tenant):
    sandbox = tenant.sdk("dev")
    tenant.sandbox("dev", ttl={"duration": "1h"})
    sandbox.set_timeout(0)
    with pytest.raises(ApiError, match="It expired"):
        sandbox.run("true")
    tenant.patch("dev", network={"ingress": {"autoResume": True}})
    assert sandbox.run("true").exit_code == 0


def test_use_renews_a_deadline_that_was_shortened_since_the_last_use(tenant):
    def hours_left():
        expires_at = datetime.fromisoformat(tenant.get("dev")["status"]["expiresAt"])
        return round((expires_at - datetime.now(UTC)) / timedelta(hours=1))

    sandbox = tenant.sdk("dev")
    tenant.sandbox("dev", ttl={"duration": "5h"}, network={"ingress": {"autoResume": True}})
    sandbox.run("true")
    tenant.patch("dev", ttl={"duration": "1h"})
    sandbox.set_timeout(15)
    sandbox.run("true")
    eventually(lambda: hours_left() == 1)


def test_a_request_that_finds_it_awake_still_waits_for_the_probe(cluster, tenant):
    network = {"ingress": {"autoResume": True, "allowPublicTraffic": True}}
    probe = {"exec": {"command": ["cat", "/warm"]}}
    tenant.apply(
        manifest("Sandbox", "dev", source=BUSYBOX, resources=SMALL, network=network, readinessProbe=probe)
    )
    host = {"Host": f"80-{tenant.wait('dev', 'ProbePending')['status']['id']}.localhost"}
    with ThreadPoolExecutor() as pool:
        held = pool.submit(ask, cluster, host)
        assert wait([held], timeout=3).not_done
        tenant.guest("dev").write("warm", "yes")
        # Nothing listens in the double.
        assert held.result()["Emberbox-Error"] == "Refused"

"""What the gateway's public port gives someone who has no key, or sends nonsense."""

import asyncio
import json
import socket
import time
from collections import Counter

import aiohttp
import pytest

from emberbox_api.ingress import CONTROL_PORT
from emberbox_api.names import GATEWAY
from tests.doubles.middleboxes import Relay, edited_kubeconfig, running
from tests.support import e2b
from tests.support.programs import gateway_with

pytestmark = pytest.mark.slow

STREAM = {"Content-Type": "application/connect+json"}


def at(id, port, **headers):
    return {"Emberbox-Sandbox": id, "Emberbox-Port": str(port)} | headers


@pytest.fixture
def gateway(cluster, tenant, tmp_path):
    """One of its own, so that no other test meets its limit. `reads` has what it asks the API server."""
    with running(Relay(cluster.control_plane.kubeconfig_for(GATEWAY))) as relay:
        kubeconfig = edited_kubeconfig(tenant.kubeconfig, tmp_path / "config", server=relay.url)
        with gateway_with(cluster, kubeconfig) as own:
            own.reads = []
            relay.intercept = lambda request: own.reads.append(request.path)
            yield own


def test_a_flood_of_refusals_is_limited_and_valid_users_at_its_address_notice_nothing(
    cluster, tenant, gateway
):
    key = e2b.new_key(tenant)
    tenant.sandbox("dev")
    tenant.sandbox("resting", state="Stopped")
    tenant.sandbox("public", state="Stopped", network={"ingress": {"allowPublicTraffic": True}})
    dev, resting, public = (tenant.sdk(name).admission() for name in ("dev", "resting", "public"))
    control = {"X-Access-Token": e2b.call(cluster, key, "GET", f"/sandboxes/{dev.id}")[1]["envdAccessToken"]}
    refused = {
        "no key": ("GET", "/sandboxes", {}),
        "wrong key": ("GET", "/sandboxes", {"X-API-Key": "wrong"}),
        "wrong key and route": ("GET", "/other", {"X-API-Key": "wrong"}),
        "no route": ("GET", "/", {}),
        "no sandbox": ("GET", "/", at("absent", 80)),
        "wrong token": ("GET", "/", at(dev.id, 80, **{"Emberbox-Token": "wrong"})),
        "stopped": ("GET", "/", at(public.id, 80)),
        "file": ("GET", "/files?path=/etc/passwd", at(dev.id, CONTROL_PORT)),
        "stream": ("POST", "/process.Process/Start", at(dev.id, CONTROL_PORT, **STREAM)),
    }
    valid = [
        (("GET", "/sandboxes", {"X-API-Key": key}), 200),
        (("GET", "/sandboxes/absent", {"X-API-Key": key}), 404),
        (("GET", "/other", {"X-API-Key": key}), 501),
        (("GET", "/health", at(dev.id, CONTROL_PORT, **control)), 204),
        (("GET", "/", at(resting.id, 80, **{"Emberbox-Token": resting.token})), 409),
    ]
    # Requests with a wrong key wait for the watch, and so come in waves. A wave must be larger than what
    # the limit regains in a second, or all of it may pass each time.
    connections = Counter({name: 48 if name.startswith("wrong key") else 12 for name in refused})
    answers, throttled, waits = Counter(), set(), []

    async def story(session):
        async def ask(method, path, headers):
            async with session.request(method, gateway.url + path, headers=headers) as answer:
                await answer.read()
                return answer.status, answer.headers.get("Retry-After")

        async def flood(name):
            while True:
                answers[answer := await ask(*refused[name])] += 1
                if answer == (429, "1"):
                    throttled.add(name)

        floods = [asyncio.create_task(flood(name)) for name in connections.elements()]
        try:
            async with asyncio.timeout(20):
                while throttled != refused.keys():
                    await asyncio.sleep(0.1)
            for request, status in valid * 5:
                asked_at = time.monotonic()
                assert await ask(*request) == (status, None)
                waits.append(time.monotonic() - asked_at)
        finally:
            for each in floods:
                each.cancel()

    async def run():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await story(session)

    began = time.monotonic()
    asyncio.run(run())
    seconds = time.monotonic() - began
    # The limit's burst and rate, and one answer a second for each connection.
    assert answers.total() <= 200 + (20 + connections.total()) * seconds
    assert max(min(waits[index :: len(valid)]) for index in range(len(valid))) < 0.9


def test_requests_for_a_public_sandbox_at_rest_cost_the_api_server_little(tenant, gateway):
    tenant.sandbox("public", state="Stopped", network={"ingress": {"allowPublicTraffic": True}})
    headers = at(tenant.sdk("public").admission().id, 80)

    async def ask():
        async with aiohttp.ClientSession(headers=headers) as session:
            return {
                answer.status
                for answer in await asyncio.gather(*(session.get(gateway.url) for _ in range(190)))
            }

    began = time.monotonic()
    assert asyncio.run(ask()) == {409}
    assert sum(path.endswith("/public") for path in gateway.reads) <= 50 + 10 * (time.monotonic() - began)


def test_no_error_is_large(cluster, tenant):
    key, port = e2b.new_key(tenant), cluster.dir.ports["public"]
    log = cluster.control_plane.gateway.log
    logged = log.stat().st_size

    def post(body, path=b"/sandboxes"):
        data = json.dumps(body).encode()
        return b"POST %s HTTP/1.1" % path, f"X-API-Key: {key}\r\nContent-Length: {len(data)}".encode(), data

    long = b"x" * 60_000
    requests = {
        "many fields": (400, *post({f"{number:x}": 1 for number in range(60_000)})),
        "long field": (400, *post({"templateID": "base", "x" * 900_000: 1})),
        "refused by Kubernetes": (
            400,
            *post({"image": "busybox", "network": {"denyOut": ["x" * 250] * 60}}, b"/sandboxes-cold"),
        ),
        "long path": (501, b"GET /" + long + b" HTTP/1.1", f"X-API-Key: {key}".encode(), b""),
        "envd": (501, b"GET /" + long + b" HTTP/1.1", b"Emberbox-Sandbox: a\r\nEmberbox-Port: 49983", b""),
        "expectation": (417, b"GET / HTTP/1.1", b"Expect: " + long, b""),
        "malformed header": (400, b"GET / HTTP/1.1", b"A: " + b"\xff" * 30_000 + b"\x01", b""),
        "malformed target": (400, b"GET http://[" + long + b" HTTP/1.1", b"A: b", b""),
    }
    found = {}
    for name, (_, line, headers, body) in requests.items():
        with socket.create_connection(("127.0.0.1", port), 60) as connection:
            connection.sendall(
                b"%s\r\nHost: localhost\r\nConnection: close\r\n%s\r\n\r\n%s" % (line, headers, body)
            )
            answer = connection.makefile("rb").read()
        found[name] = int(answer[9:12] or 0), max(len(answer), 4096)
    assert found == {name: (status, 4096) for name, (status, *_) in requests.items()}
    assert log.stat().st_size - logged < 4096

"""Requests through the gateway to real guests."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiohttp
import pytest
import yaml
from yarl import URL

from tests.support.curl import curl
from tests.support.waiting import eventually

EXAMPLE = Path(__file__).parents[2] / "examples/wake-on-request.yaml"

# Run for each connection. It keeps each request's head, and answers by its path.
SERVER = r"""#!/bin/sh
read -r line; echo "$line" > /dev/shm/head
while read -r field && [ ${#field} -gt 1 ]; do
    echo "$field" >> /dev/shm/head
    value=${field#* }
    case $field in Sec-WebSocket-Key:*) key=${value%?};; Content-Length:*) length=${value%?};; esac
done
case $line in
*/events*) printf 'HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: one\n\n'
    cat /dev/shm/go; printf 'data: two\n\n';;
*/socket*) accept=$(printf %s "${key}258EAFA5-E914-47DA-95CA-C5AB0DC85B11" | sha1sum | cut -c-40)
    accept=$(echo $accept | xxd -r -p | base64)
    printf 'HTTP/1.1 101 \r\nUpgrade: websocket\r\nConnection: upgrade\r\nSec-WebSocket-Protocol: two\r\n'
    printf 'Sec-WebSocket-Accept: %s\r\n\r\n\201\002hi' "$accept"
    head -c 11 > /dev/shm/frame; printf '\210\005\017\241bye';;
*/away*) printf 'HTTP/1.1 302 Found\r\nLocation: http://another:8000/socket\r\n\r\n';;
*/half*) printf 'HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n';;
*/silent*) cat > /dev/null;;
POST*) printf 'HTTP/1.1 201 Made\r\nConnection: close\r\n\r\n'; head -c "$length" | wc -c;;
*) printf 'HTTP/1.1 418 Tea\r\nEmberbox-Error: Forged\r\nSet-Cookie: a=1; Domain=localhost; Path=/\r\n\r\n'
    cat /dev/shm/head;;
esac
"""


def test_the_example_expires_and_is_woken_by_curl(tenant, source):
    def expire():
        tenant.sdk("counter").set_timeout(0)
        return tenant.wait("counter", "Expired")

    def status():
        return tenant.get("counter")["status"]

    example = yaml.safe_load(EXAMPLE.read_text())
    example["spec"]["source"] = source
    tenant.apply(example)
    tenant.wait("counter", "Running")
    url = tenant.kubectl("sandbox", "url", "counter", "8000", "/cgi-bin/count").strip()
    assert curl(url) == "1\n"
    expired = expire()
    assert expired["status"]["phase"] == "Paused"

    assert json.loads(curl(url.partition("?")[0]))["error"] == "Forbidden"
    assert tenant.get("counter") == expired
    with ThreadPoolExecutor(4) as threads:
        assert sorted(map(int, threads.map(curl, [url] * 4))) == [2, 3, 4, 5]
    # Requests move on the deadline that the wake-up gave it.
    first = status()["expiresAt"]
    eventually(lambda: curl(url) and status()["expiresAt"] > first)
    assert status()["holdChanges"] == expired["status"]["holdChanges"] + 1


def test_http_events_and_websockets_pass_unchanged(cluster, tenant, source):
    files = [{"path": "/serve", "content": SERVER, "mode": "0755"}]
    command = ["sh", "-c", "mkfifo /dev/shm/go; nc -ll -p 8000 -e /serve"]
    tenant.sandbox("web", source, files=files, command=command)
    sandbox = tenant.sdk("web")
    eventually(lambda: sandbox.run("netstat -tln | grep -q 8000").exit_code == 0)
    admission = sandbox.admission()
    by_host = {"Host": URL(admission.url(8000)).host_port_subcomponent}
    by_headers = {
        "Emberbox-Sandbox": admission.id,
        "Emberbox-Port": "8000",
        "Emberbox-Token": admission.token,
    }

    def at(path):
        return URL(admission.gateway.replace("localhost", "127.0.0.1") + path, encoded=True)

    async def exercise(client):
        odd = "//a/../b%2Fc;d?x=%7e&&y"
        cookies = {"Cookie": f"k=v; emberbox-token={admission.token}"}
        for path, headers in (
            (odd, by_headers),
            (f"{odd}&emberbox-token={admission.token}", by_host),
            (odd, by_host | cookies),
        ):
            async with client.get(at(path), headers=headers) as answer:
                head = await answer.text()
            assert (answer.status, answer.reason, head.splitlines()[0]) == (418, "Tea", f"GET {odd} HTTP/1.1")
            assert admission.token not in head
            assert not {"Content-Type", "Server"} & set(answer.headers)
            assert (answer.headers.get("Emberbox-Error"), answer.headers["Set-Cookie"]) == (
                None,
                "a=1; Path=/",
            )
        assert {"Cookie: k=v", f"Host: {by_host['Host']}"} <= set(head.splitlines())

        async with client.post(at("/"), headers=by_headers, data=bytes(700_000)) as answer:
            assert (answer.status, await answer.text()) == (201, "700000\n")
        async with client.get(at("/events"), headers=by_headers) as answer:
            assert await answer.content.readuntil(b"\n\n") == b"data: one\n\n"
            await asyncio.to_thread(sandbox.run, ": > /dev/shm/go")
            assert await answer.content.read() == b"data: two\n\n"
        async with client.get(at("/half"), headers=by_headers) as answer:
            with pytest.raises(aiohttp.ClientPayloadError):
                await answer.read()
        async with client.ws_connect(at("/socket"), headers=by_headers, protocols=["one", "two"]) as socket:
            assert (socket.protocol, await socket.receive_str()) == ("two", "hi")
            await socket.send_str("hello")
            assert (await socket.receive())[1:] == (4001, "bye")
        with pytest.raises(aiohttp.WSServerHandshakeError, match="502"):
            await client.ws_connect(at("/away"), headers=by_headers)

        for path, headers, expected in (
            ("/", by_headers | {"Emberbox-Port": "8001"}, (502, "Refused")),
            ("/silent", by_headers, (504, "TimedOut")),
        ):
            if path == "/silent":
                restart_gateway(cluster, "--answer-timeout=3")
            async with client.get(at(path), headers=headers) as answer:
                assert (answer.status, answer.headers["Emberbox-Error"]) == expected

    async def run():
        async with aiohttp.ClientSession() as client:
            await exercise(client)

    try:
        asyncio.run(run())
    finally:
        restart_gateway(cluster)
    frame = sandbox.read_file("/dev/shm/frame")
    assert bytes(byte ^ frame[2 + index % 4] for index, byte in enumerate(frame[6:])) == b"hello"

    async def cut_off():
        async with aiohttp.ClientSession() as client, client.get(at("/events"), headers=by_headers) as answer:
            await answer.content.readuntil(b"\n\n")
            await asyncio.to_thread(sandbox.delete)
            await answer.content.read()

    with pytest.raises(aiohttp.ClientPayloadError):
        asyncio.run(cut_off())


def restart_gateway(cluster, *options):
    cluster.control_plane.gateway.stop()
    cluster.control_plane.start_gateway(*options)

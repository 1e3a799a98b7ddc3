"""Feeds the broker whatever libFuzzer makes up, as a guest's bytes and a server's. `make fuzz` runs it."""

import asyncio
import gzip
import http.client
import io
import json
import posixpath
import sys
import tempfile
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from unittest import mock
from urllib.parse import unquote

import atheris

with atheris.instrument_imports(include=["emberbox_agent.broker", "h11", "h2", "hyperframe", "wsproto"]):
    import h11
    from h2.connection import H2Connection

    from emberbox_agent.broker import http1, http2, server
    from emberbox_agent.broker.budget import Budget
    from emberbox_agent.broker.channel import Binding, Route, Terms
    from emberbox_agent.broker.exchange import Session
    from emberbox_agent.broker.stream import Http1

HOST, VALUE, CUT = "api.example.com", "the-real-value", b"<cut>"
ALLOW = [Route(["GET", "POST"], "/v1/")]
BODY, ECHO = b'{"model": "small", "requests": [{"params": {"model": "small"}}]}', f"a {VALUE} b".encode()


class Peer:
    """A stream that says its bytes a few at a time, and keeps what it is told."""

    def __init__(self, data):
        self._unread, self.heard, self.writer = io.BytesIO(data), bytearray(), mock.Mock()
        self.writer.write = self.heard.extend

    async def read(self):
        # Lets the other side's tasks go on, as a real wait would.
        for _ in range(3 if (data := self._unread.read(97)) else 60):
            await asyncio.sleep(0)
        return data

    async def write(self, data):
        self.heard += data


class Outside:
    """Stands for the node agent and for the servers."""

    def __init__(self, answer):
        self._answer, self.servers = answer, []

    async def wait_for_room(self):
        pass

    def send(self, message):
        assert VALUE not in json.dumps(message)

    @asynccontextmanager
    async def lease(self, host):
        assert host == HOST
        self.servers.append(peer := Peer(self._answer))
        yield Http1(h11.CLIENT, peer)


def check_request(sent, limits_models):
    """With parsers that the broker does not use."""
    head, _, body = sent.partition(b"\r\n\r\n")
    line, *fields = head.decode("latin-1").split("\r\n")
    method, target, _ = line.split(" ")
    headers = [(name.lower(), text) for name, _, text in (each.partition(": ") for each in fields)]
    names = [name for name, _ in headers]
    assert method in ("GET", "POST")
    assert f"{posixpath.normpath(unquote(target.partition('?')[0]))}/".startswith("/v1/")
    hosts = [text.lower().removesuffix(":443").removesuffix(".") for name, text in headers if name == "host"]
    assert hosts == [HOST]
    assert names.count("content-length") + names.count("transfer-encoding") <= 1
    assert sent.count(VALUE.encode()) == sum(
        VALUE in text for name, text in headers if name == "authorization"
    )
    if limits_models and body and len(body) == int(dict(headers).get("content-length", 0)):
        assert json.loads(body).get("model", "small") == "small"


def check_answer(heard):
    assert VALUE.encode() not in heard
    with suppress(http.client.HTTPException, ValueError):
        response = http.client.HTTPResponse(mock.Mock(makefile=lambda _: io.BytesIO(heard)))
        response.begin()
        assert VALUE.encode() not in response.read(1 << 20)


def try_one(data):
    asked, _, answer = data[1:].partition(CUT)
    # A guest that has the value can write it anywhere.
    if not data or VALUE[:8].encode() in asked:
        return
    serve, models = (http1.serve, http2.serve)[data[0] & 1], ["small"] if data[0] & 2 else None
    terms = Terms(HOST, "", [Binding("llm", "Authorization", "KEY", VALUE, allow=ALLOW, models=models)])
    guest, outside = Peer(asked), Outside(answer)
    with suppress(*server.ENDS_A_CONNECTION):
        runner.run(serve(guest, Session(outside, outside, Budget(), terms)))
    for each in outside.servers:
        if each.heard:
            check_request(bytes(each.heard), models)
    check_answer(bytes(guest.heard))


def seeds():
    head = f"/v1/a?b=c HTTP/1.1\r\nHost: {HOST}\r\nContent-Type: application/json\r\nAuthorization: ".encode()
    client, fields = H2Connection(), [(":scheme", "https"), (":authority", HOST), (":path", "/v1/a")]
    client.initiate_connection()
    json_with_key = [("content-type", "application/json"), ("authorization", "Bearer KEY")]
    client.send_headers(1, [(":method", "POST"), *fields, *json_with_key])
    client.send_data(1, BODY, end_stream=True)
    requests = [
        (0, b"POST %sBearer KEY\r\nContent-Length: %d\r\n\r\n%s" % (head, len(BODY), BODY)),
        (
            0,
            b"POST %sKEY\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n"
            % (head, len(BODY), BODY),
        ),
        (0, b"GET %sBasic bWU6S0VZ\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n" % head),
        (1, client.data_to_send()),
    ]
    answers = [
        b"HTTP/1.1 200 OK\r\nEcho: %s\r\nContent-Length: %d\r\n\r\n%s" % (ECHO, len(ECHO), ECHO),
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(ECHO), ECHO),
        b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\n" + gzip.compress(ECHO),
        b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\n\r\n\x81%c%s\x89\x00\x88\x02\x03\xe8" % (len(ECHO), ECHO),
    ]
    for version, request in requests:
        yield from (bytes([version | limit]) + request + CUT + each for limit in (0, 2) for each in answers)


with tempfile.TemporaryDirectory() as corpus, asyncio.Runner() as runner:
    for number, seed in enumerate(seeds()):
        Path(corpus, str(number)).write_bytes(seed)
    atheris.Setup([*sys.argv, corpus], try_one)
    atheris.Fuzz()

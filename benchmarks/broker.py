"""What the broker adds to a request, on this machine itself: the real proxy and broker, on loopback."""

import asyncio
import http.client
import os
import socket
import ssl
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from ipaddress import IPv4Address
from pathlib import Path
from unittest import mock

from benchmarks.results import Results
from emberbox_agent.network import brokers
from emberbox_agent.network.audit import Audit
from emberbox_agent.network.credentials import Credentials
from emberbox_agent.network.policy import Policy
from emberbox_agent.network.proxy import Proxy
from emberbox_agent.network.refusals import Refusals
from emberbox_agent.settings import Settings
from emberbox_api.credentials import Credential, NamespaceRules
from emberbox_api.network import OPEN
from emberbox_node.wire import Bindings
from tests.doubles import provider as server
from tests.support import provider
from tests.support.waiting import eventually

REQUESTS = 2000
_BODY = b'{"model": "small-1", "messages": [{"role": "user", "content": "%s"}]}' % (b"x" * 1000)
_HEADERS = {"Authorization": "Bearer emberbox-placeholder-KEY", "Content-Type": "application/json"}
# The jail needs root, and costs nothing for each request.
_UNJAILED = """
import runpy, emberbox_agent.broker.jail as jail
jail.enter = lambda uid: None
runpy.run_module("emberbox_agent.broker", run_name="__main__")
"""


def measure(directory: Path, results: Results) -> None:
    for name, text in provider.identities().items():
        (directory / name).write_text(text)
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        ports = [each.getsockname()[1] for each in (one, other)]
    command = [sys.executable, server.__file__, directory, "127.0.0.1", "127.0.0.2", *map(str, ports)]
    serving = subprocess.Popen(command)
    try:
        eventually((directory / "requests.log").exists)
        with _proxy(ports[0]) as (port, pool):
            _requests(_client(ports[0]), _client(port), pool, results)
    finally:
        serving.kill()


def _requests(
    direct: http.client.HTTPConnection,
    brokered: http.client.HTTPConnection,
    pool: brokers.Brokers,
    results: Results,
) -> None:
    def post(client: http.client.HTTPConnection, path: str, body: bytes = _BODY) -> http.client.HTTPResponse:
        client.request("POST", path, body, _HEADERS)
        response = client.getresponse()
        assert response.status == 200
        return response

    def peak() -> float:
        status = Path(f"/proc/{pool._by_namespace['default'].process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024

    post(brokered, "/quiet").read()
    results.add("a broker's memory MiB", before := peak())
    for _ in range(REQUESTS):
        for name, client in (("direct request s", direct), ("brokered request s", brokered)):
            with results.timing(name):
                post(client, "/quiet").read()
    with results.timing("1 GiB through the broker s"):
        response = post(brokered, "/zeros/1024")
        while response.read(1 << 20):
            pass
    results.add("its extra memory for 1 GiB, MiB", peak() - before)


def _client(port: int) -> http.client.HTTPConnection:
    client, context = http.client.HTTPConnection(provider.HOST), ssl.create_default_context()
    context.load_verify_locations(cadata=provider.AUTHORITY.text.decode())
    client.sock = context.wrap_socket(
        socket.create_connection(("127.0.0.1", port)), server_hostname=provider.HOST
    )
    client.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return client


@contextmanager
def _proxy(server_port: int) -> Iterator[tuple[int, brokers.Brokers]]:
    """It serves one connection, in a thread."""

    class ToServer(socket.socket):
        def connect(self, _: object) -> None:
            super().connect(("127.0.0.1", server_port))

    def new_socket() -> socket.socket:
        (made := ToServer()).setblocking(False)
        return made

    paths = dict.fromkeys(("data", "identity", "firecracker", "guestKernel"), Path())
    pool = brokers.Brokers(Settings.model_validate(paths | {"broker": provider.BROKER_SETTINGS}))
    resolver = mock.Mock(addresses=mock.AsyncMock(return_value=(["127.0.0.1"], 0)))

    async def serve() -> None:
        credentials = _credentials()
        proxy = Proxy(lambda: Policy(OPEN, []), lambda: credentials, resolver, Refusals(), pool, new_socket)
        with listener.accept()[0] as guest:
            guest.setblocking(False)
            await proxy.serve_dialled(guest, IPv4Address("127.0.0.1"), 443)

    command = brokers.COMMAND if os.geteuid() == 0 else [sys.executable, "-c", _UNJAILED]
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        mock.patch.object(brokers, "COMMAND", command),
        closing(pool),
    ):
        threading.Thread(target=asyncio.run, args=(serve(),), daemon=True).start()
        yield listener.getsockname()[1], pool


def _credentials() -> Credentials:
    rules = {"allow": [{"methods": ["POST"]}], "models": ["small-*"]}
    wanted = [Credential.model_validate({"name": "llm", "env": "KEY", "hosts": [provider.HOST], **rules})]
    credentials = Credentials("default", Audit("default/dev", logs_requests=False))
    credentials.want(wanted)
    credentials.bind(
        Bindings(
            stamp="",
            credentials=wanted,
            values={"llm": "the-real-value"},
            namespace_rules=NamespaceRules(),
            identity=provider.identity(provider.AUTHORITY, provider.HOST),
            expires_at=datetime.now(UTC) + timedelta(days=1),
        )
    )
    return credentials

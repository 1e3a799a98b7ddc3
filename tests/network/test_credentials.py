"""The real proxy and the real, jailed broker, between ordinary clients and a server."""

import asyncio
import base64
import hashlib
import os
import signal
import socket
import ssl
import subprocess
import sys
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import anthropic
import h2.connection
import h2.events
import httpx
import openai
import pytest
import websocket

from emberbox_agent.network import namespace, proxy
from emberbox_api.credentials import Credential, NamespaceRules
from emberbox_node import certificates
from emberbox_node.wire import Bindings
from tests.doubles import provider as server
from tests.network.test_names import look_up
from tests.support import provider
from tests.support.client_bytes import ACCESS_DENIED, client_hello, get
from tests.support.provider import BAD, HOST, OTHER
from tests.support.waiting import eventually

VALUE, PLACEHOLDER = "sk-the/real+value", "emberbox-placeholder-KEY"
MASK = "*" * len(VALUE)
BEARER = {"Authorization": f"Bearer {PLACEHOLDER}"}
AUTHORITY = certificates.derived_authority("The test's broker", b"broker")
BOTH = pytest.mark.parametrize("http2", [False, True], ids=["HTTP/1.1", "HTTP/2"])


class Scene(provider.Log):
    def __init__(self, rig, directory):
        super().__init__((directory / "requests.log").read_text)
        self.rig, self.guest, self.directory = rig, rig.guest(), directory
        self.bundle = directory / "bundle.pem"
        self.bundle.write_bytes(AUTHORITY.text + provider.AUTHORITY.text)
        self.bind()

    def bind(self, *credentials, value=VALUE, rules=None, is_sent=True, lifetime=1, **fields):
        usual = {"name": "llm", "env": "KEY", "hosts": [HOST, BAD], "secretKeyRef": {"name": "s", "key": "k"}}
        wanted = [Credential.model_validate(usual | each) for each in credentials or [fields]]
        bindings = Bindings(
            stamp="",
            credentials=wanted,
            values={each.name: value for each in wanted if value},
            namespace_rules=rules or NamespaceRules(),
            identity=provider.identity(AUTHORITY, HOST, BAD),
            expires_at=datetime.now(UTC) + timedelta(days=lifetime),
        )
        self.on_loop(self.guest.credentials.want, wanted)
        self.on_loop(self.guest.credentials.bind, bindings if is_sent else None)

    def on_loop(self, function, *arguments):
        async def call():
            function(*arguments)

        self.rig.call(call())

    def tls(self):
        return ssl.create_default_context(cafile=self.bundle)

    def client(self, http2=False):
        options = {"base_url": f"https://{HOST}", "headers": BEARER, "trust_env": False, "timeout": 20}
        return httpx.Client(verify=self.tls(), http2=http2, **options)

    def connect(self, *protocols):
        (context := self.tls()).set_alpn_protocols(protocols)
        return context.wrap_socket(socket.create_connection((HOST, 443), 20), server_hostname=HOST)

    def says(self, request):
        with self.connect() as connection:
            connection.sendall(request)
            return connection.recv(65536)

    def run(self, script):
        """As a guest's program runs, with its resolver and its variables."""
        (self.directory / "resolv.conf").write_text(f"nameserver {namespace.TAP_ADDRESS}\n")
        script = f"mount --bind resolv.conf /etc/resolv.conf; {script}"
        variables = dict.fromkeys(("CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT"), str(self.bundle))
        variables |= {"KEY": PLACEHOLDER, "PATH": os.environ["PATH"], "PIP_CONFIG_FILE": os.devnull}
        command = ["unshare", "--mount", "sh", "-ec", script]
        ended = subprocess.run(command, cwd=self.directory, env=variables, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stderr
        return ended.stdout

    def audit(self):
        return [line.partition(" ")[2] for line in self.guest.credentials.audit.lines()]

    @property
    def broker(self):
        return self.rig.network.brokers._by_namespace["default"].process


@pytest.fixture
def scene(rig, tmp_path, monkeypatch, capfd):
    """The test's own thread is in the guest, and uses its resolver."""
    for name, text in provider.identities().items():
        (tmp_path / name).write_text(text)
    with namespace.entered(rig.world):
        serving = subprocess.Popen([sys.executable, "-IS", server.__file__, tmp_path, *provider.ADDRESSES])
    try:
        eventually((tmp_path / "requests.log").exists)
        scene, resolve = Scene(rig, tmp_path), socket.getaddrinfo
        monkeypatch.setattr(
            socket,
            "getaddrinfo",
            lambda host, *rest, **more: resolve(look_up(scene.guest, host)[0], *rest, **more),
        )
        with namespace.entered(scene.guest.inside):
            yield scene
    finally:
        serving.kill()
        serving.wait()
    assert "the broker met" not in (errors := capfd.readouterr().err), errors


def basic(login):
    return f"Basic {base64.b64encode(login.encode()).decode()}"


def test_curl_git_and_pip_work_unchanged(scene):
    versions = scene.run(f"""
        for version in --http1.1 --http2; do
            curl -sSf $version -o /dev/null -w '%{{http_version}} ' -H "Authorization: Bearer $KEY" https://{HOST}/
        done""")
    assert (versions.split(), scene.headers()) == (["1.1", "2"], [f"Bearer {VALUE}"] * 2)
    scene.run(f"""
        git init -q --bare -b main repo.git
        git clone -q https://me:$KEY@{HOST}/git/repo.git one && cd one
        head -c 900000 /dev/urandom > file && git add file
        git -c user.name=a -c user.email=a@example.com commit -qm one && git push -q origin HEAD:main
        git clone -q https://me:$KEY@{HOST}/git/repo.git ../two && cmp file ../two/file""")
    assert set(scene.headers()) == {None, basic(f"me:{VALUE}")}
    scene.run(f"""
        {sys.executable} -m pip install -q --disable-pip-version-check --no-cache-dir --target got \\
            --index-url https://token:$KEY@{HOST}/simple greeting
        test -e got/greeting.py""")
    assert set(scene.headers()) == {basic(f"token:{VALUE}")}


def test_the_clients_of_openai_and_anthropic_work_unchanged(scene, monkeypatch):
    for name in [
        each for each in os.environ if each.lower().endswith("_proxy") or each.startswith("ANTHROPIC")
    ]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SSL_CERT_FILE", str(scene.bundle))
    scene.bind({"models": ["small-*"]}, {"name": "other", "env": "X"})
    messages = [{"role": "user", "content": "hi"}]
    with openai.OpenAI(api_key=PLACEHOLDER, base_url=f"https://{HOST}/v1") as client:
        chunks = client.chat.completions.create(model="small-1", messages=messages, stream=True)
        assert "".join(each.choices[0].delta.content for each in chunks) == "hello"
        with pytest.raises(openai.PermissionDeniedError, match=r"large is not in credentials\[llm\].models"):
            client.chat.completions.create(model="large", messages=messages)
    assert scene.headers() == [f"Bearer {VALUE}"]
    with anthropic.Anthropic(api_key="emberbox-placeholder-X", base_url=f"https://{HOST}") as client:
        assert (
            client.messages.create(model="large", max_tokens=9, messages=messages).content[0].text == "hello"
        )
    assert scene.headers() == [f"Bearer {VALUE}"]
    assert scene.audit() == [
        f"https {HOST} POST /v1/chat/completions 200 credential=llm model=small-1",
        f"https {HOST} POST /v1/chat/completions 403 credential=llm model=large refused: the model large"
        " is not in credentials[llm].models",
        f"https {HOST} POST /v1/messages 200 credential=other model=large",
    ]


@BOTH
def test_no_echo_hands_the_value_over(scene, http2):
    with scene.client(http2) as client:
        for path in ("/?secret=query", "/encoded/gzip", "/drip"):
            assert f"Bearer {MASK}" in client.get(path).text
        answer = client.get("/header")
        assert (answer.headers["X-Echo"], answer.reason_phrase) == (f"Bearer {MASK}", "OK")
        assert "Alt-Svc" not in answer.headers
        echoed = client.get("/", headers={"Authorization": basic(f"{PLACEHOLDER}:")}).json()["headers"]
        assert set(echoed["authorization"].removeprefix("Basic ")) <= set("*=")
        for path in ("/encoded/br", "/garbage"):
            assert (client.get(path).status_code, VALUE in client.get(path).text) == (502, False)
    assert "query" not in repr(scene.audit())


def test_a_websocket_is_masked_across_frames_and_not_held_back(scene):
    connection = websocket.create_connection(f"wss://{HOST}/socket", header=BEARER, socket=scene.connect())
    assert connection.recv() == f"Bearer {MASK}"
    connection.send(f"ends as a value begins: {VALUE[:3]}")
    assert connection.recv() == f"ends as a value begins: {VALUE[:3]}"
    connection.close()
    assert (scene.headers(), scene.audit()) == (
        [f"Bearer {VALUE}"],
        [f"https {HOST} GET /socket 101 credential=llm"],
    )


@BOTH
def test_streams_pass_as_they_arrive_and_memory_does_not_follow_their_size(scene, http2):
    def peak_mib():
        return (
            int(Path(f"/proc/{scene.broker.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) >> 10
        )

    with scene.client(http2) as client, client.stream("GET", "/endless") as answer:
        assert next(answer.iter_lines()) == "data: more"
    with scene.client(http2) as client:
        before, piece = peak_mib(), os.urandom(1 << 20)
        answer = client.post("/", content=(piece for _ in range(48)))
        assert answer.json()["sha256"] == hashlib.sha256(piece * 48).hexdigest()
        with client.stream("GET", "/zeros/48") as answer:
            time.sleep(0.3)
            assert sum(map(len, answer.iter_bytes())) == 48 << 20
        assert peak_mib() - before < 8


@BOTH
def test_a_server_s_failures_show_as_what_they_are(scene, http2):
    with scene.client(http2) as client:
        assert [client.get(each).status_code for each in ("/", "/")] == [200, 200]
        assert len({each["port"] for each in scene.requests()}) == 1
        assert client.get("/hang-up").text == "bye"
        time.sleep(0.1)
        assert client.head("/").status_code == 200
        assert client.post("/early", content=bytes(1000)).status_code == 413
        with pytest.raises(httpx.TransportError):
            client.get("/cut")


def test_nothing_is_injected_anywhere_else(scene):
    with scene.client() as client:
        answer = client.post(
            f"/{PLACEHOLDER}?q={PLACEHOLDER}", content=PLACEHOLDER, headers={"X-Other": PLACEHOLDER}
        )
        (seen,) = scene.requests()
        assert (seen["headers"].pop("authorization"), VALUE in repr(seen)) == (f"Bearer {VALUE}", False)

        assert client.get(f"/redirect/{OTHER}").status_code == 302
        assert scene.headers() == [f"Bearer {VALUE}"]
        for url in (f"https://{OTHER}/landed", f"http://{HOST}/"):
            answer = client.get(url)
            assert scene.headers() == [BEARER["Authorization"]]
        answer = client.get(f"https://{BAD}/")
        assert (answer.status_code, "does not accept the certificate" in answer.text) == (502, True)
    with scene.tls().wrap_socket(socket.create_connection((OTHER, 443)), server_hostname=OTHER) as direct:
        assert direct.getpeercert()["issuer"] == ((("commonName", "The test's internet"),),)

    start = f"POST / HTTP/1.1\r\nAuthorization: Bearer {PLACEHOLDER}\r\nHost: {HOST}\r\n"
    for status, request in [
        (403, start.replace(HOST, OTHER) + "\r\n"),
        (403, start.replace(" / ", f" https://{OTHER}/ ") + "\r\n"),
        (403, start.replace("POST", "TRACE") + "\r\n"),
        (400, f"{start}Host: {OTHER}\r\n\r\n"),
        (400, f"{start}Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n"),
        (400, f"{start}Content-Length: 1\r\nContent-Length: 2\r\n\r\nab"),
        (400, f"{start}Content-Length: +1\r\n\r\na"),
        (400, f"{start}Transfer-Encoding : chunked\r\n\r\n0\r\n\r\n"),
        (501, f"{start}Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n"),
    ]:
        assert scene.says(request.encode()).startswith(b"HTTP/1.1 %d" % status), request
    assert scene.requests() == []


@pytest.mark.parametrize(
    "changes",
    [
        {":authority": OTHER},
        {":path": f"/ HTTP/1.1\r\nHost: {OTHER}\r\n\r\nGET /"},
        {":method": "GET /other HTTP/1.1"},
        {"x": f"y\r\nHost: {OTHER}"},
        {"transfer-encoding": "chunked"},
        {"host": OTHER},
    ],
    ids=lambda each: next(iter(each)),
)
def test_http2_cannot_smuggle_what_http1_could_not(scene, changes):
    state = h2.connection.H2Connection()
    state.config.validate_outbound_headers = state.config.normalize_outbound_headers = False
    state.initiate_connection()
    fields = {":method": "GET", ":scheme": "https", ":authority": HOST, ":path": "/"}
    state.send_headers(1, [*(fields | {"authorization": PLACEHOLDER} | changes).items()], end_stream=True)
    endings = (h2.events.StreamEnded, h2.events.StreamReset, h2.events.ConnectionTerminated)
    with scene.connect("h2") as connection:
        connection.sendall(state.data_to_send())
        for data in iter(lambda: connection.recv(4096), b""):
            if any(isinstance(each, endings) for each in state.receive_data(data)):
                break
    assert scene.requests() == []


def test_a_frame_that_the_library_cannot_handle_ends_the_connection_in_good_order(scene):
    (state := h2.connection.H2Connection()).initiate_connection()
    origin = bytes([0, 0, 0, 0x0C, 0, 0, 0, 0, 0])
    with scene.connect("h2") as connection:
        connection.sendall(state.data_to_send() + origin)
        assert b"".join(iter(lambda: connection.recv(4096), b""))


def test_many_streams_share_one_http2_connection(scene):
    async def fetch_all():
        async with httpx.AsyncClient(
            verify=scene.tls(), http2=True, headers=BEARER, trust_env=False
        ) as client:
            url, options = (
                f"https://{address}/",
                {"extensions": {"sni_hostname": HOST}, "headers": {"Host": HOST}},
            )
            return await asyncio.gather(*(client.post(url, content=b"%d" % n, **options) for n in range(100)))

    (address,) = look_up(scene.guest, HOST)
    assert [each.json()["body"] for each in asyncio.run(fetch_all())] == list(map(str, range(100)))


@BOTH
def test_a_refusal_names_its_rule_also_to_a_client_that_is_still_sending(scene, http2):
    def refusal(*arguments, **options):
        answer = client.request(*arguments, **options)
        assert answer.status_code == 403
        return answer.text.removeprefix("Emberbox: ").strip()

    with scene.client(http2) as client:
        scene.bind(allow=[{"methods": ["POST"], "pathPrefix": "/v1/"}])
        assert client.post("/v1/x").status_code == 200
        assert refusal("PUT", "/v1/x", content=bytes(8 << 20)) == "PUT /v1/x is not in credentials[llm].allow"
        scene.bind(rules=NamespaceRules(models=[f"{HOST}/small-*"]))
        assert client.post("/", json={"model": "small-1"}).status_code == 200
        assert refusal("POST", "/", json={}) == (
            "the request names no model, and the namespace's annotation emberbox.dev/credential-models"
            " needs one"
        )
        assert "up to 32 MiB" in refusal("POST", "/", content=bytes((32 << 20) + 1))
    scene.bind(rules=NamespaceRules(hosts=[OTHER]))
    with scene.client(http2) as client:
        assert (
            refusal("GET", "/")
            == f"{HOST} is not in the namespace's annotation emberbox.dev/credential-hosts"
        )
    scene.bind()
    scene.guest.allow(denyOut=provider.ADDRESSES)
    with scene.client(http2) as client:
        assert refusal("GET", "/") == f"{HOST} is not in allowOut"
    assert len(scene.requests()) == 2


@contextmanager
def is_cut(client):
    with client.stream("GET", "/endless") as answer:
        next(lines := answer.iter_lines())
        yield
        with pytest.raises(httpx.TransportError):
            [next(lines) for _ in range(200)]


def test_a_new_value_applies_to_open_connections_and_a_revocation_cuts_them(scene):
    with scene.client() as client:
        client.get("/")
        scene.bind(value="the-second-value")
        client.get("/")
        first, second = scene.requests()
        assert (second["headers"]["authorization"], second["port"]) == (
            "Bearer the-second-value",
            first["port"],
        )
        with is_cut(client):
            scene.bind(value=None)
        assert "the credential llm has no value" in client.get("/").text
        scene.bind()
        with is_cut(client):
            scene.guest.allow(allowInternetAccess=False)
        scene.guest.allow()
        with is_cut(client):
            scene.on_loop(scene.guest.credentials.want, [])


def test_open_connections_end_with_their_bindings_and_websockets_with_their_rules(scene):
    connection = websocket.create_connection(f"wss://{HOST}/socket", header=BEARER, socket=scene.connect())
    connection.recv()
    scene.bind(models=["small"])
    with pytest.raises((ConnectionError, websocket.WebSocketConnectionClosedException)):
        connection.recv()
    connection.shutdown()
    scene.bind()
    with scene.client() as client, is_cut(client):
        scene.bind(lifetime=0.3 / 86400)


def test_a_request_waits_for_the_operator_and_none_goes_out_without_the_broker(scene, monkeypatch):
    scene.bind(is_sent=False)
    (address,) = look_up(scene.guest, HOST)
    with scene.guest.connect(address, 443) as early:
        early.sendall(client_hello(HOST))
        time.sleep(0.1)
        scene.bind()
        assert early.recv(1) == b"\x16"
    with scene.client() as client:
        with is_cut(client):
            scene.broker.send_signal(signal.SIGKILL)
        scene.broker.wait()
        assert client.get("/").status_code == 200
    monkeypatch.setattr(proxy, "_BINDING_SECONDS", 0.1)
    scene.bind(lifetime=-1)
    assert scene.guest.says(address, 443, client_hello(HOST)) == ACCESS_DENIED
    assert "has no credentials from the operator" in scene.guest.refusals()[-1]


def test_the_broker_has_no_privileges_files_or_network(scene):
    with scene.client() as client:
        client.get("/")
    process = Path(f"/proc/{scene.broker.pid}")
    status = dict(
        line.split(":\t") for line in (process / "status").read_text().splitlines() if ":\t" in line
    )
    assert set(status["Uid"].split() + status["Gid"].split()) == {str(scene.rig.settings.first_uid - 1)}
    assert (int(status["CapPrm"], 16), status["NoNewPrivs"]) == (0, "1")
    assert list((process / "root").iterdir()) == []
    assert "eth" not in (interfaces := (process / "net/dev").read_text())
    assert "to-world" not in interfaces


def test_a_credential_s_host_keeps_its_other_ports_and_its_address(scene):
    (address,) = look_up(scene.guest, HOST)
    assert scene.guest.reaches(address)
    scene.guest.allow(allowInternetAccess=False, allowOut=[HOST])
    assert not scene.guest.reaches(address)
    # As a process does that has cached the address, in a fork that has no credential.
    scene.on_loop(scene.guest.credentials.want, [])
    assert look_up(scene.guest, HOST) == provider.ADDRESSES[:1]
    with scene.tls().wrap_socket(scene.guest.connect(address, 443), server_hostname=HOST) as connection:
        connection.sendall(get(HOST))
        assert connection.recv(4096).startswith(b"HTTP/1.1 200")


def test_each_plain_request_of_a_connection_is_checked(scene):
    scene.guest.allow(allowInternetAccess=False, allowOut=[HOST])
    requests = (f"GET /{host} HTTP/1.1\r\nHost: {host}\r\n\r\n".encode() for host in (HOST, OTHER))
    answers = scene.guest.says(provider.ADDRESSES[0], 80, b"".join(requests) + get(HOST))
    assert [each[:3] for each in answers.split(b"HTTP/1.1 ")[1:]] == [b"200", b"403", b"200"]
    assert scene.headers("host") == [HOST, HOST]

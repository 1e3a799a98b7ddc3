"""What pulls ask of a real registry, and by which way. The agent's pulling code runs in this process."""

import asyncio
import json
import os
import secrets
import socket
import sys
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from emberbox_agent.errors import AgentError
from emberbox_agent.images import addresses, isolation
from emberbox_agent.images.puller import ImagePuller
from emberbox_agent.settings import Settings
from emberbox_agent.store.blobs import Blobs
from emberbox_agent.store.layout import Layout
from emberbox_agent.store.verified import VerifiedFiles
from emberbox_api.sandbox import State
from emberbox_local.downloads import debian
from emberbox_local.shell import SEARCH_PATH
from tests.support import fronts, images
from tests.support.fronts import Front, NamingProxy, running
from tests.support.images import Repository, entry, layer

pytestmark = pytest.mark.slow

PUBLIC, INTERNAL, UNKNOWN = "public.example", "internal.example", "only-the-proxy-knows.example"
RESOLVED = {PUBLIC: fronts.ADDRESS, INTERNAL: "127.0.0.3"}
GOOD = {"username": images.USER, "password": images.PASSWORD}
WRONG = {"username": images.USER, "password": "wrong"}


@pytest.fixture(autouse=True)
def _world(monkeypatch, cluster_dir):
    """No name is looked up outside, and the fronts' loopback address passes for a public one."""
    resolve, why_refused = socket.getaddrinfo, addresses.why_refused

    def getaddrinfo(host, port, family=0, type=0, proto=0, flags=0):
        return resolve(RESOLVED.get(host, host), port, family, type, proto, flags | socket.AI_NUMERICHOST)

    @contextmanager
    def no_namespace(_):
        with socket.create_server(("127.0.0.1", 0)) as proxy:
            yield isolation.Namespace([], proxy, {})

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(
        addresses, "why_refused", lambda each: None if each == fronts.ADDRESS else why_refused(each)
    )
    monkeypatch.setenv("SSL_CERT_FILE", str(cluster_dir.authority("fronts").certificate))
    monkeypatch.setenv("PATH", SEARCH_PATH)
    for name in ("https_proxy", "http_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    if os.geteuid() != 0:
        monkeypatch.setattr(isolation, "namespace", no_namespace)


@pytest.fixture
def front(cluster_dir, image):
    with running(Front(cluster_dir, [PUBLIC, INTERNAL, UNKNOWN])) as front:
        yield front


@pytest.fixture
def plain_front(cluster_dir, image):
    with running(Front(cluster_dir)) as front:
        yield front


@pytest.fixture
def made(cluster_dir, front):
    """An image of its own, which `at(host)` names."""

    def make(prefix="public", **options):
        repository = Repository(cluster_dir, name := f"{prefix}/{secrets.token_hex(4)}")

        def push():
            return repository.image(layer(entry("file", secrets.token_bytes())), **options)["digest"]

        def at(host=PUBLIC, port=front.server_port):
            return f"{host}:{port}/{name}"

        return SimpleNamespace(digest=push(), push=push, at=at)

    return make


@pytest.fixture
def new_node(tmp_path):
    """Return a function that pulls, and gives the digest or else the error's message."""

    def new_node(conf="", **limits):
        (data := tmp_path / secrets.token_hex(4)).mkdir()
        (data / "registries.conf").write_text(conf)
        paths = dict.fromkeys(("data", "identity", "firecracker", "guestKernel"), data)
        own = {"registriesConf": data / "registries.conf", "images": {"keepFree": "1Mi"} | limits}
        (layout := Layout(data)).create()
        puller = ImagePuller(
            Settings.model_validate(paths | own), layout, Blobs(layout, VerifiedFiles()), asyncio.Lock()
        )

        def pull(reference, *logins):
            configs = [json.dumps({"auths": {reference.partition("/")[0]: each}}).encode() for each in logins]
            try:
                return runner.run(puller.get(reference, configs)).digest
            except AgentError as error:
                return str(error)

        return pull

    with asyncio.Runner() as runner:
        yield new_node


@pytest.fixture
def later(monkeypatch):
    """Moves on the clock of the pulls' caches."""

    def later(seconds):
        clock = sys.modules["emberbox_agent.ttl_cache"]
        now = clock.time.monotonic
        monkeypatch.setattr(clock, "time", SimpleNamespace(monotonic=lambda: now() + seconds))

    return later


@contextmanager
def behind_tokens(cluster_dir, registry, front):
    registry.daemon.stop()
    try:
        realm = f"https://{PUBLIC}:{front.server_port}/token"
        registry.start(debian.files() / "registry", fronts.token_settings(cluster_dir, realm))
        yield
    finally:
        registry.daemon.stop()
        registry.start(debian.files() / "registry")


def too_many(method, retry_after, path="/manifests/"):
    def intercept(request):
        return (
            (429, {"Retry-After": retry_after})
            if request.command == method and path in request.path
            else None
        )

    return intercept


def test_an_image_that_the_node_has_costs_one_head_and_a_new_push_is_seen_at_once(new_node, made, front):
    pull, image = new_node(), made()
    assert pull(image.at()) == image.digest
    front.take()
    assert [pull(image.at()) for _ in range(3)] == [image.digest] * 3
    assert front.take() == ["HEAD"] * 3
    assert image.push() == pull(image.at())


def test_retries_of_an_image_that_is_refused_cost_no_get(new_node, made, front):
    pull, image = new_node(maxSize="1Mi"), made()
    Repository(front.cluster_dir, image.at().partition("/")[2]).image(
        layer(entry("large", os.urandom(2 << 20)))
    )
    assert ["images.maxSize" in pull(image.at()) for _ in range(3)] == [True] * 3
    assert front.take() == ["HEAD", "GET", "HEAD", "HEAD"]


@pytest.mark.parametrize("answer", [(405, {}), (404, {}), (200, {})])
def test_a_registry_whose_head_tells_nothing_still_serves(new_node, made, front, answer):
    front.intercept = lambda request: answer if request.command == "HEAD" else None
    image = made()
    assert new_node()(image.at()) == image.digest


def test_a_head_goes_to_the_first_source_that_answers(new_node, made, front, plain_front):
    image, mirror = made(), f"{PUBLIC}:{plain_front.server_port}"
    mirrors = f'{{location = "127.0.0.1:1"}}, {{location = "{mirror}", insecure = true}}'
    pull = new_node(f'[[registry]]\nlocation = "{PUBLIC}:{front.server_port}"\nmirror = [{mirrors}]')
    assert pull(image.at(), GOOD) == image.digest
    plain_front.take()
    logins = []
    plain_front.intercept = lambda request: (
        logins.append(request.headers["Authorization"])
        or (
            401,
            {"WWW-Authenticate": 'Basic realm="mirror"'},
        )
    )
    assert front.take() == []
    assert pull(image.at(), GOOD) == image.digest
    assert (plain_front.take(), front.take(), logins) == (["HEAD"], ["HEAD"], [None])


def test_a_proof_of_access_is_one_login_s_and_lasts_a_minute(
    new_node, made, front, cluster_dir, registry, later
):
    pull, image = new_node(), made("private")
    by_digest = f"{image.at()}@{image.digest}"
    with images.behind_a_password(cluster_dir, registry):
        assert pull(image.at(), WRONG, GOOD) == image.digest
        front.take()
        assert (pull(by_digest, GOOD), front.take()) == (image.digest, [])
        assert "give a login" in pull(by_digest)
        assert "No login in its imagePullSecrets was accepted" in pull(by_digest, WRONG)
        later(61)
        front.take()
        assert (pull(by_digest, GOOD), front.take()) == (image.digest, ["HEAD", "HEAD"])
        front.intercept = lambda _: (403, {})
        later(61)
        assert "Cannot pull" in pull(by_digest, GOOD)


def test_a_token_is_one_login_s_and_lasts_a_minute(new_node, made, front, cluster_dir, registry, later):
    pull, public, private = new_node(), made(), made("private")
    with behind_tokens(cluster_dir, registry, front):
        assert (pull(public.at()), pull(private.at(), GOOD)) == (public.digest, private.digest)
        front.take()
        assert (pull(public.at()), pull(private.at(), GOOD)) == (public.digest, private.digest)
        assert front.take() == ["HEAD", "HEAD"]
        assert pull(private.at(), {"identitytoken": fronts.REFRESH_TOKEN}) == private.digest
        assert front.take() == ["HEAD", "token", "HEAD"]
        assert "give a login" in pull(private.at())
        assert "was accepted" in pull(private.at(), WRONG)
        later(61)
        front.take()
        assert (pull(public.at()), front.take()) == (public.digest, ["HEAD", "token", "HEAD"])

        later(61)
        front.intercept = too_many("GET", "600", "/token")
        assert ["HTTP 429" in pull(public.at()) for _ in range(2)] == [True] * 2
        assert front.take() == ["HEAD", "token"]


def test_a_host_that_a_head_is_redirected_to_gets_no_login(new_node, made, front, plain_front):
    image, logins = made(), set()
    elsewhere = f"http://{PUBLIC}:{plain_front.server_port}"
    front.intercept = lambda request: (
        request.command == "HEAD" and (307, {"Location": elsewhere + request.path})
    )
    plain_front.intercept = lambda request: (
        logins.add(request.headers["Authorization"])
        or (
            401,
            {"WWW-Authenticate": f'Bearer realm="{elsewhere}/token"'},
        )
    )
    assert (new_node()(image.at(), GOOD), logins) == (image.digest, {None})


def test_a_spent_quota_is_left_alone_and_stops_only_what_needs_it(new_node, made, front, later):
    pull, image = new_node(), made()
    assert pull(by_tag := image.at()) == image.digest
    held, new = made(), image.push()
    assert pull(held.at()) == held.digest
    front.intercept = too_many("GET", "3600")
    front.take()
    assert "is limiting requests (HTTP 429), so the node asks again at 2" in pull(by_tag)
    later(3500)
    assert ("HTTP 429" in pull(by_tag), pull(held.at())) == (True, held.digest)
    assert front.take() == ["HEAD", "GET", "HEAD", "HEAD"]
    front.intercept = lambda _: None
    assert "HTTP 429" in pull(by_tag)
    later(101)
    assert pull(by_tag) == new


def test_one_login_s_limit_is_not_another_s(new_node, made, front):
    pull, image = new_node(), made()
    front.intercept = too_many("HEAD", "3600")
    assert "HTTP 429" in pull(image.at())
    front.intercept = lambda _: None
    assert ("HTTP 429" in pull(image.at()), front.take()) == (True, ["HEAD"])
    assert pull(image.at(), GOOD) == image.digest


def test_a_limit_that_only_the_download_meets_is_waited_for_too(new_node, made, front, later):
    pull, image = new_node(), made()
    front.intercept = too_many("GET", "0", "/blobs/")
    assert "HTTP 429" in pull(image.at())
    front.seen.clear()
    assert ("HTTP 429" in pull(image.at()), [method for method, _ in front.seen]) == (True, ["HEAD"])
    front.intercept = lambda _: None
    later(61)
    assert pull(image.at()) == image.digest


def test_a_sandbox_says_that_it_waits_and_starts_when_the_time_is_up(agent, made, plain_front):
    image, times = made(), []

    def once(request):
        times.append(time.monotonic())
        return len(times) == 1 and (429, {"Retry-After": "3"})

    plain_front.intercept, conf = once, agent.node.directory / "front.conf"
    conf.write_text(f'[[registry]]\nlocation = "{fronts.ADDRESS}:{plain_front.server_port}"\ninsecure = true')
    agent.restart(registriesConf=conf)
    uid = agent.request_sandbox(State.STOPPED, image=image.at(fronts.ADDRESS, plain_front.server_port))
    assert "HTTP 429" in agent.problem(uid, "ImagePullFailed").problem.message
    assert (agent.settle(uid).image_digest, times[1] - times[0] >= 3) == (image.digest, True)


def test_tls_and_plain_http_pass_a_real_proxy(new_node, made, front, plain_front, cluster_dir, monkeypatch):
    image, plain = made(), f"{PUBLIC}:{plain_front.server_port}"
    front.intercept = lambda request: (
        "/blobs/" in request.path and (307, {"Location": f"http://{plain}{request.path}"})
    )
    with fronts.tinyproxy(cluster_dir, "node", "pass-word", front.server_port) as port:
        monkeypatch.setenv("HTTPS_PROXY", f"http://node:pass%2Dword@127.0.0.1:{port}")
        monkeypatch.setenv("HTTP_PROXY", f"node:pass-word@127.0.0.1:{port}")
        plain_front.intercept = lambda request: (
            None if "tinyproxy" in request.headers.get("Via", "") else (403, {})
        )
        assert new_node()(image.at()) == image.digest
        assert [method for method, path in plain_front.seen if "/blobs/" in path] == ["GET", "GET"]

        monkeypatch.setenv("HTTPS_PROXY", f"http://node:mistake@127.0.0.1:{port}")
        message = new_node()(image.at())
        assert ("the node's proxy" in message, "mistake" in message) == (True, False), message
    assert "the node cannot connect to its proxy: Connection refused" in new_node()(image.at())
    monkeypatch.setenv("NO_PROXY", "other.example,.example")
    plain_front.intercept = lambda _: None
    assert new_node()(image.at()) == image.digest


@pytest.fixture
def proxy(monkeypatch):
    with running(NamingProxy()) as proxy:
        monkeypatch.setenv("https_proxy", proxy.url)
        monkeypatch.setenv("http_proxy", proxy.url)
        yield proxy


def test_a_proxy_is_given_the_checked_address_or_a_name_that_is_vouched_for(new_node, made, proxy, front):
    image = made()
    assert (new_node()(image.at()), proxy.asked) == (image.digest, {fronts.ADDRESS})
    proxy.asked.clear()
    message = new_node()(image.at(UNKNOWN))
    assert (f"cannot resolve {UNKNOWN}" in message, "images.proxyResolves" in message) == (True, True)
    assert proxy.asked == set()
    assert new_node(proxyResolves=["*.example"])(image.at(UNKNOWN)) == image.digest
    assert new_node(internalHosts=[f"{INTERNAL}:{front.server_port}"])(image.at(INTERNAL)) == image.digest
    assert proxy.asked == {UNKNOWN, INTERNAL}


def test_docker_hub_needs_no_listing_where_only_the_proxy_has_dns(new_node, proxy):
    proxy.status = 403
    assert "the node's proxy answered 403 for registry-1.docker.io:443" in new_node()("python")
    assert proxy.asked == {"registry-1.docker.io"}


def test_a_proxy_is_never_asked_for_an_internal_address(new_node, made, proxy, front):
    pull, image = new_node(), made()
    assert "a loopback address, so an administrator must" in pull(image.at(INTERNAL))
    assert "a loopback address" in new_node(proxyResolves=["*"])(image.at("0.0.0.0"))
    for scheme in ("http", "https"):
        inside = f"{scheme}://{INTERNAL}:{front.server_port}"
        for part, answer in (
            ("/blobs/", (307, {"Location": inside})),
            ("/manifests/", (307, {"Location": inside})),
            ("/v2/", (401, {"WWW-Authenticate": f'Bearer realm="{inside}/token"'})),
        ):
            front.intercept = lambda request, part=part, answer=answer: part in request.path and answer
            assert f"{INTERNAL}:{front.server_port} is a loopback address" in pull(image.at())
    assert proxy.asked == {fronts.ADDRESS}


def test_a_proxy_can_speak_tls_itself(new_node, made, cluster_dir, monkeypatch):
    image = made()
    with running(NamingProxy(cluster_dir.authority("fronts").server("proxy", ["127.0.0.1"]))) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        assert (new_node()(image.at()), proxy.asked) == (image.digest, {fronts.ADDRESS})


def test_a_proxy_that_is_no_http_proxy_is_named(new_node, made, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "socks5://me:secret@127.0.0.1:1")
    message = new_node()(made().at())
    assert ("HTTPS_PROXY must be the URL of" in message, "secret" in message) == (True, False)

"""Pulls, with real skopeo and a real registry."""

import gzip
import http.client
import os
import queue
import secrets
import socket
import tarfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from emberbox_api.sandbox import State
from emberbox_local.shell import LocalError, run
from tests.support.images import Repository, entry, layer

pytestmark = pytest.mark.slow

ONE_FILE = layer(entry("file", b"content"))


@pytest.fixture
def repository(cluster_dir, image):
    return Repository(cluster_dir, f"made/{secrets.token_hex(4)}")


def pull(agent, reference):
    return agent.settle(agent.request_sandbox(State.STOPPED, image=reference)).image_digest


def refusal(agent, reference):
    uid = agent.request_sandbox(State.STOPPED, image=reference)
    message = agent.problem(uid, "ImagePullFailed").problem.message
    agent.delete(uid)
    return message


@contextmanager
def front(
    agent, cluster_dir, before_blob, config='prefix = "front.invalid"\nlocation = "{0}"\ninsecure = true'
):
    """A second address of the registry. `before_blob` may return where to redirect a request for a blob."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if "/blobs/" in self.path and (elsewhere := before_blob(self.path)):
                status, headers, body = 307, [("Location", elsewhere)], b""
            else:
                real = http.client.HTTPConnection("127.0.0.1", cluster_dir.ports["registry"])
                real.request(
                    "GET", self.path, headers={"Accept": ",".join(self.headers.get_all("Accept", []))}
                )
                response = real.getresponse()
                status, headers, body = response.status, response.getheaders(), response.read()
                real.close()
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            path = agent.node.directory / "front.conf"
            path.write_text(f"[[registry]]\n{config.format(f'127.0.0.1:{server.server_port}')}\n")
            agent.restart(registriesConf=path)
            yield
        finally:
            server.shutdown()


def test_an_index_gives_the_image_for_this_platform(agent, repository):
    foreign = repository.image(layer(entry("other")), architecture="arm64")
    assert "it is for linux/arm64, and nodes are linux/amd64" in refusal(agent, repository.reference)
    index = repository.index(foreign, repository.image(ONE_FILE, zstd=True))
    assert pull(agent, repository.reference) == index["digest"]
    assert pull(agent, f"{repository.reference}:gone@{index['digest']}") == index["digest"]


def test_one_pull_serves_concurrent_sandboxes_and_each_shows_its_progress(agent, cluster_dir, repository):
    repository.image(ONE_FILE)
    fetched, go_on = [], threading.Event()

    def hold(path):
        fetched.append(path)
        go_on.wait(60)

    with front(agent, cluster_dir, hold):
        reference = repository.reference.replace("emberbox.local", "front.invalid")
        uids = [agent.request_sandbox(State.STOPPED, image=reference) for _ in range(3)]
        for uid in uids:
            assert agent.wait(uid, lambda seen: " of " in seen.progress).progress.startswith(
                f"Pulling {reference}"
            )
        go_on.set()
        assert [agent.settle(uid).progress for uid in uids] == [""] * 3
    assert len(fetched) == len(set(fetched)) == 2


def test_a_failure_is_not_reported_as_the_answer_to_a_later_request(agent, cluster_dir, repository):
    repository.image(ONE_FILE)
    asked, answers = threading.Semaphore(0), queue.Queue()

    def hold(_):
        asked.release()
        return answers.get(timeout=60)

    with front(agent, cluster_dir, hold):
        reference = repository.reference.replace("emberbox.local", "front.invalid")
        uid = agent.request_sandbox(State.RUNNING, image=reference)
        assert asked.acquire(timeout=30)
        agent.request_change(uid, state=State.STOPPED)
        answers.put("/v2/nowhere")
        assert asked.acquire(timeout=30)
        during_second_pull = agent.wait(uid)
        for _ in ("config", "layer"):
            answers.put(None)
        agent.settle(uid)
    assert during_second_pull.problem is None


def test_a_mirror_serves_what_its_registry_cannot(agent, cluster_dir, repository):
    made = repository.image(ONE_FILE)
    config = (
        'prefix = "far.invalid"\nlocation = "127.0.0.1:1"\nmirror = [{{location = "{0}", insecure = true}}]'
    )
    with front(agent, cluster_dir, lambda _: None, config):
        assert pull(agent, repository.reference.replace("emberbox.local", "far.invalid")) == made["digest"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a pull its network namespace")
def test_no_pull_reaches_a_node_address_that_is_not_listed(agent, cluster_dir, repository):
    repository.image(ONE_FILE)
    with socket.create_server(("127.0.0.1", 0)) as private:
        port = private.getsockname()[1]
        for host in ("127.0.0.1", "localhost", "0.0.0.0"):
            assert "a loopback address, so an administrator must" in refusal(agent, f"{host}:{port}/app")
        with front(agent, cluster_dir, lambda _: f"http://127.0.0.1:{port}/private"):
            assert "a loopback address" in refusal(
                agent, repository.reference.replace("emberbox.local", "front.invalid")
            )
        private.setblocking(False)
        with pytest.raises(BlockingIOError):
            private.accept()


def test_an_administrator_can_list_the_registries_allowed(agent, repository, image):
    repository.image(ONE_FILE)
    pull(agent, image)
    agent.restart(images={"allowedRegistries": ["emberbox.local/made", "emberbox.local/busy"]})
    assert "allows images only from emberbox.local/made" in refusal(agent, image)
    assert pull(agent, repository.reference)


@pytest.mark.parametrize(
    ("entries", "limit"),
    [
        ([entry("zeros", bytes(16 << 20))], "images.maxSize"),
        ([entry(f"file-{number}") for number in range(300)], "images.maxFiles"),
    ],
    ids=["size", "count"],
)
def test_size_and_file_count_are_capped(agent, node, repository, entries, limit):
    agent.restart(images={"maxSize": "8Mi", "maxFiles": 100})
    repository.image(layer(*entries))
    assert limit in refusal(agent, repository.reference)
    assert list((node.store / "images").iterdir()) == []


@pytest.mark.parametrize("trick", ["dots", "symlink", "hardlink", "whiteout"])
def test_no_layer_writes_outside_its_root(agent, repository, tmp_path, trick):
    (victim := tmp_path / "victim").write_text("safe")
    climb, link = "../" * 20, entry("link", type=tarfile.SYMTYPE, linkname=str(tmp_path))
    layers = {
        "dots": [[entry(f"{climb}{victim}", b"hit")]],
        "symlink": [[link], [entry("link/victim", b"hit"), entry("link/new", b"hit")]],
        "hardlink": [[entry("same", type=tarfile.LNKTYPE, linkname=f"{climb}{victim}", mode=0o777)]],
        "whiteout": [[link], [entry("link/.wh.victim"), entry("link/.wh..wh..opq")]],
    }[trick]
    before = victim.stat()
    repository.image(*(layer(*entries) for entries in layers))
    seen = agent.wait(
        agent.request_sandbox(State.STOPPED, image=repository.reference),
        lambda seen: seen.settled or seen.problem,
    )
    assert seen.settled or "cannot be unpacked" in seen.problem.message
    assert (list(tmp_path.iterdir()), victim.stat().st_ctime_ns) == ([victim], before.st_ctime_ns)


@pytest.mark.parametrize("form", ["docker-archive", "oci-archive"])
def test_an_archive_can_be_loaded(agent, registry, busybox_layout, tmp_path, form):
    run("skopeo", "--insecure-policy", "copy", "oci:.", f"{form}:{tmp_path}/made.tar", cwd=busybox_layout)
    archive = (tmp_path / "made.tar").rename(tmp_path / "an: archive.tar")
    assert pull(agent, registry.load(archive, f"{form}:v1"))
    archive.write_bytes(gzip.compress(archive.read_bytes(), 1))
    assert pull(agent, registry.load(archive, f"{form}:v2"))
    archive.write_bytes(b"not an archive")
    with pytest.raises(LocalError, match="not a tar archive: make one with `docker save`"):
        registry.load(archive, "other")

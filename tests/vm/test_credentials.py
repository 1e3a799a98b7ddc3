"""Real guests use a key that they never have. `tests/network` has the broker's many cases."""

import base64
import secrets
from pathlib import Path
from unittest import mock

import pytest

from emberbox import Credential
from emberbox_local import system
from emberbox_node.bucket.client import Bucket, BucketSettings
from tests.support import clients
from tests.support.buckets import objects_of
from tests.support.clusters import running_cluster, second_node
from tests.support.nodes import restart_agent
from tests.support.provider import BAD, HOST, OTHER
from tests.support.tenant import SMALL, Tenant, manifest
from tests.support.waiting import eventually
from tests.support.world import World
from tests.vm.conftest import TIMEOUT

PLACEHOLDER = "emberbox-placeholder-KEY"
CURL = 'curl -sS -H "Authorization: Bearer $KEY"'
ELSEWHERE = f"""
    status() {{ {CURL} -o /dev/null -w '%{{http_code}} ' "$@"; }}
    status -H 'Host: {OTHER}' https://{HOST}/
    status -H 'Content-Length: 4' -H 'Transfer-Encoding: chunked' --http1.1 -d body https://{HOST}/
    status https://{BAD}/
    status http://{HOST}/
    status --location-trusted -d $KEY https://{HOST}/redirect/{OTHER}?$KEY
"""
# It loads the roots once, while the template is built, and then makes its requests whenever it is told to.
WORKER = f"""
import os, ssl, anthropic, openai, websocket
key, messages, tls = {PLACEHOLDER!r}, [{{"role": "user", "content": "hi"}}], ssl.create_default_context()
first = openai.OpenAI(api_key=key, base_url="https://{HOST}/v1")
second = anthropic.Anthropic(auth_token=key, base_url="https://{HOST}")
first.chat.completions, second.messages
os.mkfifo("/dev/shm/go"), os.mkfifo("/dev/shm/done")
while open("/dev/shm/go").read():
    chunks = first.chat.completions.create(model="small-1", messages=messages, stream=True)
    said = ["".join(each.choices[0].delta.content for each in chunks)]
    said.append(second.messages.create(model="small-1", max_tokens=9, messages=messages).content[0].text)
    socket = websocket.create_connection(
        "wss://{HOST}/socket", header=["Authorization: Bearer " + key], sslopt={{"context": tls}}
    )
    said.append(socket.recv()[:8])
    with open("/dev/shm/done", "w") as done:
        print(*said, file=done)
"""
ALL_CLIENTS = f"""
    set -e; cd $(mktemp -d)
    for version in --http1.1 --http2; do {CURL} -f $version -o /dev/null https://{HOST}/; done
    git clone -q https://me:$KEY@{HOST}/git/repo.git
    {clients.PYTHON} -m pip download -q --disable-pip-version-check --no-cache-dir \\
        --index-url https://me:$KEY@{HOST}/simple greeting
    echo go > /dev/shm/go; timeout 280 cat /dev/shm/done; ls
"""


def credential(secret):
    return Credential(env="KEY", secret=secret, key="key", hosts=[HOST, BAD])


def new_secret(tenant, name):
    tenant.secret(name, key=(value := f"sk-{secrets.token_hex(16)}"))
    return value


def assert_nowhere(values, tenant, *nodes):
    """The placeholder shows that the search does see a guest's memory."""
    directory = Path(tenant.kubeconfig).parent
    patterns = " ".join(f"-e {each}" for each in values)
    for node in nodes:
        assert node.run(f"grep -rlF -D skip --exclude-dir=blobs {patterns} {node.store} || true") == ""
    assert any(
        node.run(f"grep -lF {PLACEHOLDER} {node.store}/checkpoints/*/memory || true") for node in nodes
    )
    texts = [each.read_text(errors="replace") for each in directory.glob("logs/*.log")]
    assert any(f"https {HOST} GET" in each for each in texts)
    texts.append(tenant.kubectl("get", "sandboxes,checkpoints,events", "-o=json"))
    assert [each for each in values if each in "".join(texts)] == []


def test_curl_gets_the_key_to_its_host_and_nowhere_else(scene):
    tenant, _, world = scene
    log, value, other = world.start_provider(), new_secret(tenant, "one"), new_secret(tenant, "two")
    image = {"image": clients.push(world.node._cluster_dir, with_all=False)}
    tenant.sandbox("dev", image, credentials=[credential("one").to_json()])

    def reaches_with(sandbox, value):
        assert f"Bearer {'*' * len(value)}" in sandbox.run(f"{CURL} https://{HOST}/", check=True).stdout
        assert log.headers() == [f"Bearer {value}"]

    reaches_with(dev := tenant.sdk("dev"), value)
    # The image has no roots, so it was given the node's too.
    assert dev.run(ELSEWHERE, check=True).stdout.split() == ["403", "400", "502", "200", "200"]
    plain, redirected, landed = log.requests()
    assert redirected["headers"].pop("authorization") == f"Bearer {value}"
    assert value not in repr([plain, redirected, landed])
    assert f"https {HOST} POST /redirect/{OTHER} 302 credential=key\n" in tenant.kubectl(
        "sandbox", "logs", "dev", "--network"
    )

    dev.pause()
    # The fork has a bundle of its own, and names a directory for another client.
    bundles = {"CURL_CA_BUNDLE": "/own.pem", "REQUESTS_CA_BUNDLE": "/etc/ssl/certs"}
    tenant.sandbox(
        "fork",
        {"sandbox": "dev"},
        credentials=[credential("two").to_json()],
        env=[{"name": name, "value": path} for name, path in bundles.items()],
        files=[{"path": "/own.pem", "content": "# none"}],
    )
    reaches_with(tenant.sdk("fork"), other)
    dev.resume()
    restart_agent(world.node)
    eventually(lambda: tenant.attempt("sandbox", "exec", "dev", "--", "true").returncode == 0, TIMEOUT)
    reaches_with(dev, value)
    dev.pause()
    assert_nowhere([value, other], tenant, world.node)


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_ordinary_clients_keep_their_key_through_a_pause_a_fork_a_move_and_a_new_agent(workspace):
    with (
        mock.patch.object(system, "why_not_native", return_value="the test makes hosts"),
        running_cluster(workspace / "credentials", bucket=True) as cluster,
    ):
        tenant, first = Tenant(cluster.dir, cluster.control_plane, 1500), cluster.nodes[0]
        template = {
            "image": clients.push(cluster.dir, with_all=True),
            "resources": SMALL | {"memory": "384Mi"},
            "command": [str(clients.PYTHON), "-c", WORKER],
            "readinessProbe": {"exec": {"command": ["test", "-e", "/dev/shm/done"]}, "periodSeconds": 10},
        }
        tenant.apply(manifest("Checkpoint", "base", source={"template": template}))
        tenant.wait("base", "Ready", kind="checkpoint")
        values = {name: new_secret(tenant, name) for name in ("one", "two")}

        def provider_on(node):
            log = World(node).start_provider()
            node.run("git init -q --bare /run/provider/repo.git")
            return log

        def all_reach(name, secret, log):
            said = tenant.sdk(name).run(ALL_CLIENTS, check=True).stdout.splitlines()
            assert said == ["hello hello Bearer *", "greeting-1.0-py3-none-any.whl", "repo"]
            login = base64.b64encode(f"me:{values[secret]}".encode()).decode()
            assert set(log.headers()) == {None, f"Bearer {values[secret]}", f"Basic {login}"}

        tenant.sandbox("dev", {"checkpoint": "base"}, credentials=[credential("one").to_json()])
        all_reach("dev", "one", log := provider_on(first))
        tenant.sdk("dev").pause()
        tenant.sdk("dev").resume()
        all_reach("dev", "one", log)
        with tenant.sdk("dev").fork(credentials=[credential("two")], ttl=0)[0] as fork:
            all_reach(fork.name, "two", log)
        restart_agent(first)
        eventually(lambda: tenant.attempt("sandbox", "exec", "dev", "--", "true").returncode == 0, TIMEOUT)
        all_reach("dev", "one", log)
        with second_node(cluster) as second:
            log = provider_on(second)
            tenant.sdk("dev").move()
            all_reach("dev", "one", log)
            tenant.sdk("dev").pause(durable=True)
            assert_nowhere(values.values(), tenant, first, second)
            bucket = Bucket(BucketSettings(**cluster.bucket.settings()))
            assert (stored := objects_of(bucket, tenant))
            assert not any(values["one"].encode() in bucket.get(each.path) for each in stored)

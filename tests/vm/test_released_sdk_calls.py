"""Each call in the tables of a released `docs/sdk.md`, with its arguments named as they are there."""

import re
import urllib.request
from pathlib import Path

import pytest

from emberbox import ApiError, CommandError, Config, CopiedCredentialsWarning, Sandbox, TransferError
from tests.support.release import RELEASES


@pytest.mark.parametrize("release", RELEASES, ids=str)
def test_no_documented_call_is_left_out(release):
    calls = set(re.findall(r"`(?:Sandbox\.)?(\w+)\(", release.read("docs/sdk.md")))
    assert len(calls) > 20
    assert calls - set(re.findall(r"(\w+)\(", Path(__file__).read_text())) == set()


def test_the_documented_calls(tenant, source, tmp_path):
    heard = []
    config = Config(
        namespace=tenant.namespace,
        context="emberbox",
        kubeconfig=tenant.kubeconfig,
        wait=tenant.timeout,
        on_progress=heard.append,
    )
    with Sandbox.create(
        name="dev",
        checkpoint=source["checkpoint"],
        cpu=1,
        memory="128Mi",
        disk="64Mi",
        command="echo started; exec httpd -f -p 8000",
        env={"MODE": "test"},
        user="root",
        working_dir="/srv",
        ttl=3600,
        labels={"app": "dev"},
        spec={"readinessProbe": {"tcpSocket": {"port": 8000}, "timeoutSeconds": 30}},
        config=config,
    ) as sandbox:
        assert heard
        assert [each.name for each in Sandbox.find(selector="app=dev", config=config)] == ["dev"]
        with Sandbox.get(name="dev", config=config) as found:
            assert found.status().node_name == Sandbox("dev", config=config).status().node_name == "node-1"
        commands(sandbox)
        files_and_ports(sandbox, tmp_path)
        deadlines_and_copies(sandbox)
    assert tenant.list() == []


def commands(sandbox):
    options = {"user": "nobody", "cwd": "/tmp", "env": {"MORE": "yes"}, "timeout": 60}
    result = sandbox.run("echo $MODE $MORE $PWD $(whoami); cat >&2", input="in", check=False, **options)
    assert (result.exit_code, result.timed_out) == (0, False)
    assert (result.stdout, result.stderr) == ("test yes /tmp nobody\n", "in")
    assert (result.stdout_bytes, result.stderr_bytes) == (result.stdout.encode(), b"in")
    with pytest.raises(CommandError) as failed:
        sandbox.run(["false"], check=True, limit=1000)
    assert failed.value.result.exit_code == 1

    with sandbox.exec("read line; stty size", stdin=True, terminal=(24, 80)) as process:
        process.resize(rows=30, columns=100)
        process.write("\n")
        assert process.wait().stdout.split() == ["30", "100"]
    with sandbox.exec(["cat"], stdin=True) as process:
        process.write("all")
        process.close_stdin()
        assert process.wait().stdout == "all"

    background = sandbox.spawn("echo first; sleep 999", stdin=False)
    assert background.id in [each.id for each in sandbox.processes()]
    again = sandbox.process(id=background.id)
    assert again.read().data == b"first\n"
    assert again.is_connected()
    again.kill(signal=9)
    assert again.wait().exit_code == 137
    again.close()
    with sandbox.logs(follow=False, console=False) as log:
        assert log.read().data == b"started\n"


def files_and_ports(sandbox, directory):
    sandbox.write_file(remote="/srv/index.html", content="hello", mode=0o640, user="root")
    sandbox.write_file("/srv/plain", b"bytes")
    assert sandbox.run("stat -c %a index.html plain").stdout.split() == ["640", "644"]
    assert sandbox.read_file(remote="/srv/index.html", limit=5, user="root") == b"hello"
    with pytest.raises(TransferError):
        sandbox.read_file("/absent")
    moved = []
    sandbox.download(remote="/srv", local=directory, force=False, on_progress=moved.append, user="root")
    sandbox.upload(local=directory / "srv", remote="/copy", on_progress=moved.append, user="root")
    assert (sandbox.read_file("/copy/plain"), moved[-1]) == (b"bytes", 10)

    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with (
        sandbox.forward(port=8000, local_port=0) as forwarding,
        direct.open(f"http://127.0.0.1:{forwarding.port}/") as response,
    ):
        assert response.read() == b"hello"
    admission = sandbox.admission()
    assert admission.token
    assert "8000" in admission.url(port=8000)


def deadlines_and_copies(sandbox):
    first = sandbox.status().expires_at
    sandbox.set_timeout(seconds=1000)
    second = sandbox.status().expires_at
    sandbox.refresh(seconds=2000)
    assert second < sandbox.status().expires_at < first

    sandbox.pause()
    with pytest.raises(ApiError) as refused:
        sandbox.run("true")
    assert refused.value.status >= 400
    with pytest.warns(CopiedCredentialsWarning):
        assert sandbox.checkpoint(name="kept") == "kept"
    with pytest.warns(CopiedCredentialsWarning):
        (child,) = sandbox.fork(count=1, labels={"app": "child"}, ttl=None)
    assert child.read_file("/srv/plain") == b"bytes"
    child.delete()
    sandbox.resume(ttl=None)
    sandbox.stop()
    assert sandbox.status().phase == "Stopped"

"""The unmodified `e2b` package, sync and async, on real guests."""

import asyncio
import inspect
import io
import itertools
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import e2b
import pytest
from e2b import FilesystemEventType as Change
from e2b import FileType, PtySize

from tests.support.curl import curl
from tests.support.e2b import call, new_key, point_at
from tests.support.waiting import eventually

TIMEOUT = 300


async def done(outcome):
    """So that one story serves both SDKs."""
    return await outcome if inspect.isawaitable(outcome) else outcome


async def output(sandbox, command, **options):
    return (await done(sandbox.commands.run(command, **options))).stdout


async def commands(sandbox):
    result = await done(sandbox.commands.run("echo $A $B $PWD; echo é >&2", envs={"B": "b"}, cwd="~"))
    assert (result.stdout, result.stderr, result.exit_code) == ("a b /root\n", "é\n", 0)
    with pytest.raises(e2b.CommandExitException) as failure:
        await output(sandbox, "id -u; exit 3", user="1234")
    assert (failure.value.exit_code, failure.value.stdout) == (3, "1234\n")
    with pytest.raises(e2b.TimeoutException):
        await output(sandbox, "sleep 99", timeout=3)

    script, options = "echo $$; wc -c # " + "long " * 100, {"envs": {"B": "b"}, "cwd": "/tmp"}
    reader = await done(sandbox.commands.run(script, background=True, stdin=True, **options))
    (listed,) = await done(sandbox.commands.list())
    assert (listed.pid, listed.args[-1], listed.envs, listed.cwd) == (reader.pid, script, *options.values())
    await done(reader.send_stdin(b"\xfb\xff" * 150_000))
    await done(reader.disconnect())
    reader = await done(sandbox.commands.connect(reader.pid))
    await done(reader.send_stdin("more"))
    await done(reader.close_stdin())
    assert (await done(reader.wait())).stdout.split() == [str(reader.pid), "300004"]

    sleeper = await done(sandbox.commands.run("sleep 99", background=True))
    assert await done(sleeper.kill())
    with pytest.raises(e2b.CommandExitException):
        await done(sleeper.wait())
    assert not await done(sandbox.commands.kill(sleeper.pid))


async def terminal(sandbox):
    shown, is_async = bytearray(), isinstance(sandbox, e2b.AsyncSandbox)
    shell = await done(sandbox.pty.create(PtySize(24, 80), **{"on_data": shown.extend} if is_async else {}))
    await done(sandbox.pty.resize(shell.pid, PtySize(rows=31, cols=97)))
    keys = [b"stty size; ", b"exit\n"]
    if is_async:
        async with sandbox.pty.stream_input(shell.pid) as keyboard:
            for each in keys:
                await keyboard.send(each)
    else:
        sandbox.pty.stream_input(shell.pid, keys)
    await done(shell.wait(**{} if is_async else {"on_pty": shown.extend}))
    assert b"31 97" in shown
    if not is_async:
        (shell := sandbox.pty.create(PtySize(24, 80))).disconnect()
        sandbox.pty.send_stdin(shell.pid, b"echo $((6 * 7))\n")
        outputs = (each for _, _, each in sandbox.pty.connect(shell.pid))
        assert any(b"42" in each for each in itertools.accumulate(outputs))
        assert sandbox.pty.kill(shell.pid)
        counter = sandbox.commands.run("wc -c", background=True, stdin=True)
        sandbox.commands.stream_input(counter.pid, ["ab", "c"])
        sandbox.commands.close_stdin(counter.pid)
        assert counter.wait().stdout.strip() == "3"


async def files(sandbox):
    disk, odd, data = sandbox.files, '/work/a "b" \\;é.txt ', random.Random(0).randbytes(300_000)
    assert [await done(disk.make_dir("/work/deep/er")) for _ in range(2)] == [True, False]
    heard, is_async = [], isinstance(sandbox, e2b.AsyncSandbox)
    watch = await done(
        disk.watch_dir(
            "/work", *[heard.append] * is_async, recursive=True, **{"timeout": 0} if is_async else {}
        )
    )

    written = await done(disk.write_files([{"path": odd, "data": "text"}, {"path": "~/x", "data": data}]))
    assert [each.path for each in written] == [odd, "/root/x"]
    await done(disk.write("/work/deep/zipped", io.BytesIO(data), user="1234", gzip=True))
    assert await done(disk.read(odd)) == "text"
    assert (
        await done(disk.read("/root/x", "bytes"))
        == await done(disk.read("/work/deep/zipped", "bytes"))
        == data
    )
    await output(sandbox, "chmod 750 /root/x; ln -s deep /work/link")
    await done(disk.write("/root/x", ""))
    about = await done(disk.get_info("/root/x"))
    assert (about.size, about.permissions, about.owner, about.type) == (
        0,
        "-rwxr-x---",
        "root",
        FileType.FILE,
    )

    assert (await done(disk.rename(odd, "/work/deep/er/moved"))).name == "moved"
    assert [(each.path, each.type, each.owner) for each in await done(disk.list("/work", depth=2))] == [
        ("/work/deep", FileType.DIR, "root"),
        ("/work/deep/er", FileType.DIR, "root"),
        ("/work/deep/zipped", FileType.FILE, "1234"),
        ("/work/link", FileType.SYMLINK, "root"),
    ]
    for refused in (partial(disk.remove, "/work/."), partial(disk.write, "/dev/null", "x")):
        with pytest.raises(e2b.InvalidArgumentException):
            await done(refused())
    await output(sandbox, "test -c /dev/null && mv /work/deep/er /root && touch /root/er/outside")
    assert not await done(disk.exists("/root/x/below"))
    await done(disk.remove("/work/deep"))
    assert [await done(disk.exists(each)) for each in ("/work/deep", "/work/link")] == [False, True]
    for asking in (disk.read, disk.get_info, disk.list):
        with pytest.raises(e2b.FileNotFoundException):
            await done(asking("/work/deep"))

    heard += [] if is_async else watch.get_new_events()
    await done(watch.stop())
    changes = {(each.name, each.type) for each in heard}
    assert changes >= {
        ("deep/zipped", Change.WRITE),
        ("deep/er/moved", Change.CREATE),
        ("deep", Change.REMOVE),
    }
    assert not [name for name, _ in changes if ".emberbox" in name or "outside" in name]


async def life(sdk, sandbox, tenant):
    await output(sandbox, "echo kept > /dev/shm/value")
    (first,) = await done(sandbox.get_metrics())
    await asyncio.sleep(11)
    *earlier, sample = await done(sandbox.get_metrics(start=first.timestamp))
    assert len(earlier) >= 2
    assert 0 < sample.mem_used < sample.mem_total <= 128 << 20
    assert 0 < sample.disk_used < sample.disk_total <= 64 << 20
    with ThreadPoolExecutor() as threads:
        assert sorted(threads.map(e2b.Sandbox.pause, [sandbox.sandbox_id] * 2)) == [False, True]
    assert not await done(sandbox.pause())
    assert not await done(sandbox.is_running())
    with pytest.raises(e2b.SandboxNotRunningException):
        await output(sandbox, "true")
    sandbox = await done(sdk.connect(sandbox.sandbox_id, timeout=TIMEOUT))

    snapshot = (await done(sandbox.create_snapshot("saved"))).snapshot_id
    assert [each.snapshot_id for each in await done(sandbox.list_snapshots().next_items())] == ["saved"]
    restored, (child,) = await done(sdk.create(snapshot)), await done(sandbox.fork(timeout=TIMEOUT))
    everyone = (sandbox, restored, child)
    assert [await done(each.files.read("/dev/shm/value")) for each in everyone] == ["kept\n"] * 3
    listed = {each.sandbox_id for each in await done(sdk.list().next_items())}
    assert (
        listed == {each.sandbox_id for each in everyone} == {each["status"]["id"] for each in tenant.list()}
    )

    await done(child.set_timeout(1))
    assert [await done(sdk.delete_snapshot(snapshot)) for _ in range(2)] == [True, False]
    doomed = await done(restored.commands.run("sleep 999", background=True, timeout=0))
    assert [await done(each.kill()) for each in (restored, sandbox, sandbox)] == [True, True, False]
    with pytest.raises(e2b.SandboxNotRunningException, match="sandbox was killed"):
        await done(doomed.wait())
    eventually(lambda: not tenant.list(), TIMEOUT)
    with pytest.raises(e2b.SandboxNotFoundException):
        await done(child.get_info())
    with pytest.raises(e2b.AuthenticationException):
        await done(sdk.create("template", api_key="e2b_" + "0" * 40))


@pytest.fixture
def key(cluster, tenant, monkeypatch):
    point_at(monkeypatch, cluster, key := new_key(tenant))
    return key


@pytest.mark.parametrize("sdk", [e2b.Sandbox, pytest.param(e2b.AsyncSandbox, marks=pytest.mark.long)])
def test_the_sdk(sdk, tenant, key):
    async def story():
        sandbox = await done(sdk.create("template", envs={"A": "a"}, timeout=900))
        for part in (commands, terminal, files):
            await part(sandbox)
        await life(sdk, sandbox, tenant)

    asyncio.run(story())


@pytest.mark.long
def test_use_wakes_it_and_a_signed_url_serves_one_file(cluster, tenant, key):
    sandbox = e2b.Sandbox.create("template", lifecycle={"on_timeout": "pause", "auto_resume": True})
    sandbox.files.write("/dev/shm/value", "kept")
    sandbox.set_timeout(1)
    tenant.wait(sandbox.get_info().name, "Expired")

    def fetch(url, method="GET"):
        return call(cluster, "", method, url.removeprefix(cluster.control_plane.public_url))

    url = sandbox.download_url("/dev/shm/value", use_signature_expiration=TIMEOUT)
    stale = sandbox.download_url("/dev/shm/value", use_signature_expiration=-1)
    assert {fetch(stale)[0], fetch(url.replace("value", "other"))[0], fetch(url, "POST")[0]} == {401}
    assert sandbox.get_info().state == "paused"
    assert fetch(url) == (200, b"kept")
    curl("-F", "file=sent;filename=a", sandbox.upload_url("/dev/shm/sent"))
    assert sandbox.files.read("/dev/shm/sent") == "sent"
    with pytest.raises(e2b.FileNotFoundException):
        sandbox.get_mcp_token()
    assert (sandbox.pause(), sandbox.get_info().state) == (True, "paused")
    assert sandbox.files.read("/dev/shm/value") == "kept"


def test_metadata_events_and_a_masked_host_over_https(cluster, tenant, key):
    network = {"mask_request_host": "inside:${PORT}", "allow_public_traffic": True}
    disk = (sandbox := e2b.Sandbox.create("template", network=network)).files
    disk.make_dir("/www/cgi-bin")
    watch = disk.watch_dir("/www", include_entry=True, allow_network_mounts=True)
    assert disk.write("/www/a", "one", metadata={"by": "a=b /"}).metadata == {"by": "a=b /"}
    events = watch.get_new_events()
    assert [each.type for each in events[:3]] == [Change.CREATE, Change.CHMOD, Change.WRITE]
    assert (events[0].entry.path, events[0].entry.metadata) == ("/www/a", {"by": "a=b /"})
    disk.write("/www/a", "two")
    assert ([each.type for each in watch.get_new_events()], disk.get_info("/www/a").metadata) == (
        [Change.WRITE, Change.CHMOD, Change.WRITE],
        None,
    )

    disk.write("/www/cgi-bin/host", "#!/bin/sh\necho; echo $HTTP_HOST")
    sandbox.commands.run("chmod +x /www/cgi-bin/host; httpd -p 8000 -h /www; httpd -p 49999 -h /www")

    def visit(port, path, *options, scheme="https"):
        trusting = ("curl", "-s", "--noproxy", "*", "--cacert", cluster.control_plane.public_authority)
        return subprocess.check_output(
            [*trusting, *options, f"{scheme}://{sandbox.get_host(port)}{path}"], text=True
        )

    assert [visit(8000, "/cgi-bin/host", scheme=each) for each in ("https", "http")] == ["inside:8000\n"] * 2
    for_traffic = f"-HE2b-Traffic-Access-Token: {sandbox.traffic_access_token}"
    assert "needs the access token" in visit(49999, "/a", for_traffic)
    assert "is private" in visit(49999, "/contexts")
    assert visit(49999, "/a", f"-HX-Access-Token: {sandbox._envd_access_token}") == "two"

    assert sandbox.get_mcp_url() == f"https://{sandbox.get_host(sandbox.mcp_port)}/mcp"
    assert "Nothing in the sandbox answers" in visit(sandbox.mcp_port, "/mcp")

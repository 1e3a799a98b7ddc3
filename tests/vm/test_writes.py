"""What a write to a real guest promises, by each route."""

import asyncio

import e2b
import pytest
from mcp import Client

from emberbox import TransferError, mcp_server
from tests.support.e2b import new_key, point_at

DESCRIBE = "stat -c '%n %a %u:%g %h %F' *"


class Routes:
    """One sandbox, as each kind of client has it."""

    def __init__(self, tenant, local):
        self._tenant, self._local = tenant, local
        self.e2b = e2b.Sandbox.create("template", timeout=900)
        self.name = self.e2b.get_info().name
        self.sdk, self.guest = tenant.sdk(self.name), tenant.guest(self.name)
        self.writers = {
            "upload": self._upload,
            "sdk": self.sdk.write_file,
            "e2b": self.e2b.files.write,
            "mcp": lambda path, text: asyncio.run(self._write_by_mcp(path, text)),
        }

    def _upload(self, path, text):
        self._local.write_text(text)
        self._local.chmod(0o640)
        self.sdk.upload(self._local, path)

    async def _write_by_mcp(self, path, text):
        async with Client(mcp_server.server(self._tenant.config)) as client:
            result = await client.call_tool(
                "write_file", {"sandbox": self.name, "path": path, "content": text}
            )
        if result.is_error:
            raise TransferError(result.content[0].text)


@pytest.fixture
def routes(cluster, tenant, monkeypatch, tmp_path):
    point_at(monkeypatch, cluster, new_key(tenant))
    return Routes(tenant, tmp_path / "source")


def test_what_was_acknowledged_outlasts_the_guest_s_memory(node, tenant, routes, tmp_path):
    def flushes():
        return int(routes.guest.cat("/sys/block/vdb/stat").split()[15])

    routes.guest.sh("mkdir /work; cd /work; echo old | tee sdk moved > removed; ln sdk linked; sync")
    (vmm,) = node.vmm_pids()
    (tree := tmp_path / "tree").mkdir()
    for number in range(40):
        (tree / str(number)).write_text("x")
    routes.sdk.upload(tree, "/work/new/")
    for name, write in routes.writers.items():
        write(f"/work/{name}", f"{name}\n")
    counts = [flushes()]
    for change, *paths in (
        (routes.e2b.files.make_dir, "/work/made/deep"),
        (routes.e2b.files.rename, "/work/moved", "/work/made/here"),
        (routes.e2b.files.remove, "/work/removed"),
    ):
        change(*paths)
        counts.append(flushes())
    node.run(f"kill -KILL {vmm}")

    tenant.patch(routes.name, onMemoryLoss="ColdBoot")
    assert tenant.wait(routes.name, "Running")["status"]["restarts"] == 1
    found = routes.guest.run("sh", "-c", "cat upload sdk linked e2b mcp new/tree/*", cwd="/work")
    assert found.stdout.split() == ["upload", "sdk", "sdk", "e2b", "mcp", "x" * 40]
    assert routes.guest.sh("cd /work; ls -d made/* *moved 2>&-; true").split() == ["made/deep", "made/here"]
    # A later flush would have saved an earlier change too.
    assert counts == sorted(set(counts))


def test_a_write_changes_only_the_content_or_else_nothing(routes):
    routes.guest.sh(
        "mkdir /work; cd /work; echo old | tee script > shared; chown 12:34 *; chmod 4755 *;"
        "ln -s script link; ln shared twin"
    )
    before = routes.guest.sh(f"cd /work; {DESCRIBE}")
    for name, write in reversed(routes.writers.items()):
        write("/work/link", f"{name}\n")
        write("/work/twin", f"{name}\n")
        expected = before.replace("4755", "640") if name == "upload" else before
        assert routes.guest.sh(f"cd /work; cat script shared; {DESCRIBE}") == f"{name}\n{name}\n{expected}"

    routes.guest.sh("ln -s /work/script /tmp/planted; chown -h 56 /tmp/planted")
    with pytest.raises(TransferError, match="Permission denied"):
        routes.sdk.write_file("/tmp/planted", "x")

    routes.guest.sh("cat /dev/zero > /filler; sync; cat /dev/zero >> /filler; sync")
    for write in routes.writers.values():
        with pytest.raises((TransferError, e2b.NotEnoughSpaceException), match="No space left"):
            write("/work/link", "x" * 200_000)
    assert routes.guest.sh("cd /work; cat link; ls -A").split() == [
        "upload",
        "link",
        "script",
        "shared",
        "twin",
    ]


def test_a_file_of_the_spec_keeps_the_mode_and_the_symlink_that_it_finds(tenant, source):
    parent = tenant.sandbox("parent", source)
    parent.sh("mkdir /work; cd /work; echo old | tee script > other; chmod 750 *; ln -s script link")
    files = [
        {"path": "/work/link", "content": "new\n"},
        {"path": "/work/other", "content": "new\n", "mode": "0600"},
    ]
    child = tenant.sandbox("child", {"sandbox": "parent"}, files=files, user="nobody")
    assert child.sh(f"cd /work; cat script other; {DESCRIBE}").splitlines() == [
        "new",
        "new",
        "link 777 0:0 1 symbolic link",
        "other 600 65534:65534 1 regular file",
        "script 750 65534:65534 1 regular file",
    ]

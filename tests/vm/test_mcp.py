"""`emberbox mcp`, driven by the official client."""

import asyncio
import re
import sys
from pathlib import Path

from mcp import Client, StdioServerParameters

from emberbox_api.sandbox import COPIED_CREDENTIALS
from tests.support.curl import curl
from tests.support.waiting import eventually

MORE = re.compile(r"\n\[The file goes on: call read_file with offset=(\d+).*\]$")


def test_a_client_drives_a_sandbox_through_a_fork_and_back(tenant):
    command = str(Path(sys.executable).with_name("emberbox"))
    server = StdioServerParameters(
        command=command, args=["mcp", "-n", tenant.namespace], env=tenant.environment
    )

    async def story(client):
        async def use(tool, **arguments):
            result = await client.call_tool(tool, arguments)
            assert not result.is_error, result.content
            return result.structured_content.get("result", result.structured_content)

        async def refusal(tool, **arguments):
            result = await client.call_tool(tool, arguments)
            assert result.is_error
            return result.content[0].text

        parent = await use("create_sandbox", checkpoint="template")
        await use("write_file", sandbox=parent, path="/dev/shm/value", content="kept é")
        forked = await use("fork_sandbox", sandbox=parent)
        assert forked["warning"] == COPIED_CREDENTIALS
        (child,) = forked["names"]
        await use("pause_sandbox", sandbox=parent)
        assert "call resume_sandbox" in await refusal("run_command", sandbox=parent, command="true")

        script = "cat /dev/shm/value >&2; seq 20000 | tee /dev/shm/value; exit 3"
        ran = await use("run_command", sandbox=child, command=script)
        assert (ran["exit_code"], ran["stderr"], ran["stdout"][:4], ran["stdout"][-6:]) == (
            3,
            "kept é",
            "1\n2\n",
            "20000\n",
        )
        assert f"[{108_894 - 32_768} bytes are left out here]" in ran["stdout"]
        await use("write_file", sandbox=child, path="/long", content=(long := "x" + "é🔥\n" * 20_000))
        text, offset = "", 0
        while more := MORE.search(page := await use("read_file", sandbox=child, path="/long", offset=offset)):
            text, offset = text + page[: more.start()], int(more[1])
            assert "only a part" in await refusal("write_file", sandbox=child, path="/long", content=page)
        assert text + page == long
        assert "only 140001 bytes" in await refusal("read_file", sandbox=child, path="/long", offset=140_002)
        assert "not UTF-8" in await use("read_file", sandbox=child, path="/bin/busybox")

        await use("write_file", sandbox=child, path="/www/index.html", content="aaa b")
        assert "more than once" in await refusal(
            "edit_file", sandbox=child, path="/www/index.html", old="aa", new=""
        )
        await use("edit_file", sandbox=child, path="/www/index.html", old=" b", new="é")
        assert await use("list_files", sandbox=child, path="/www") == ["-rw-r--r-- 5 index.html"]
        assert "No such file" in await refusal("list_files", sandbox=child, path="/absent")
        id = await use("start_command", sandbox=child, command="httpd -h /www; echo serving; sleep 999")
        for _ in range(2):
            assert await use("read_command", sandbox=child, id=id, wait=3) == {
                "exit_code": None,
                "output": "serving\n",
            }
        way = await use("get_port_url", sandbox=child, port=80)
        assert curl(way["url"], *(f"-H{name}: {value}" for name, value in way["headers"].items())) == "aaaé"
        await use("stop_command", sandbox=child, id=id)
        assert (await use("read_command", sandbox=child, id=id, wait=60))["exit_code"] == 137
        await use("delete_sandbox", sandbox=child)

        await use("checkpoint_sandbox", sandbox=parent, name="saved")
        listed = {each["name"]: each["phase"] for each in await use("list_sandboxes")}
        assert listed == {parent: "Paused", "saved": "Ready", "template": "Ready"}
        await use("delete_checkpoint", checkpoint="saved")
        await use("resume_sandbox", sandbox=parent)
        assert await use("read_file", sandbox=parent, path="/dev/shm/value") == "kept é"
        assert "No such file" in await refusal("read_file", sandbox=parent, path="/absent")

        waiting = asyncio.create_task(use("create_sandbox", name="huge", image="busybox", memory="200Gi"))
        await asyncio.to_thread(eventually, lambda: len(tenant.list()) == 2)
        await asyncio.to_thread(tenant.wait, "huge", "Unschedulable")
        waiting.cancel()
        await asyncio.to_thread(eventually, lambda: len(tenant.list()) == 1)

    async def main():
        async with Client(server) as client:
            await story(client)

    asyncio.run(main())

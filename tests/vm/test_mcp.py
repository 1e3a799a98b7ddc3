"""`emberbox mcp`, driven by the official client."""

import asyncio
import sys
from pathlib import Path

from mcp import Client, StdioServerParameters

from emberbox_api.sandbox import COPIED_CREDENTIALS
from tests.support.waiting import eventually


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

        parent = await use("create_sandbox", checkpoint="template")
        await use("write_file", sandbox=parent, path="/dev/shm/value", content="kept é")
        forked = await use("fork_sandbox", sandbox=parent)
        assert forked["warning"] == COPIED_CREDENTIALS
        (child,) = forked["names"]
        await use("pause_sandbox", sandbox=parent)
        refused = await client.call_tool("run_command", {"sandbox": parent, "command": "true"})
        assert "call resume_sandbox" in refused.content[0].text

        script = "cat /dev/shm/value >&2; seq 20000 | tee /dev/shm/value; exit 3"
        ran = await use("run_command", sandbox=child, command=script)
        assert (ran["exit_code"], ran["stderr"], ran["stdout"][:4], ran["stdout"][-6:]) == (
            3,
            "kept é",
            "1\n2\n",
            "20000\n",
        )
        assert f"[{108_894 - 32_768} bytes are left out here]" in ran["stdout"]
        assert "[Cut after 32768 bytes" in await use("read_file", sandbox=child, path="/dev/shm/value")
        await use("delete_sandbox", sandbox=child)

        await use("checkpoint_sandbox", sandbox=parent, name="saved")
        listed = {each["name"]: each["phase"] for each in await use("list_sandboxes")}
        assert listed == {parent: "Paused", "saved": "Ready", "template": "Ready"}
        await use("delete_checkpoint", checkpoint="saved")
        await use("resume_sandbox", sandbox=parent)
        assert await use("read_file", sandbox=parent, path="/dev/shm/value") == "kept é"
        failed = await client.call_tool("read_file", {"sandbox": parent, "path": "/absent"})
        assert failed.is_error
        assert "No such file" in failed.content[0].text

        waiting = asyncio.create_task(use("create_sandbox", name="huge", image="busybox", memory="200Gi"))
        await asyncio.to_thread(eventually, lambda: len(tenant.list()) == 2)
        await asyncio.to_thread(tenant.wait, "huge", "Unschedulable")
        waiting.cancel()
        await asyncio.to_thread(eventually, lambda: len(tenant.list()) == 1)

    async def main():
        async with Client(server) as client:
            await story(client)

    asyncio.run(main())

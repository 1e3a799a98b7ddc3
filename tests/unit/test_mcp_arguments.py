import asyncio

from mcp import Client

from emberbox import Config, mcp_server


def test_every_tool_refuses_an_argument_that_it_does_not_know(tmp_path):
    async def main():
        async with Client(mcp_server.server(Config(kubeconfig=str(tmp_path / "absent")))) as client:
            tools = (await client.list_tools()).tools
            assert tools
            for tool in tools:
                given = dict.fromkeys([*tool.input_schema.get("required", []), "workdir"], "x")
                result = await client.call_tool(tool.name, given)
                assert result.is_error
                assert "workdir" in result.content[0].text
                assert tool.input_schema["additionalProperties"] is False

    asyncio.run(main())

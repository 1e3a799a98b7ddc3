import asyncio
from unittest import mock

from emberbox_node.wire import Report, Size
from emberbox_operator.agents.connection import AgentConnection


def test_a_connection_outlives_an_error_that_nobody_foresaw():
    async def watch(answers):
        if agent.watch.call_count == 1:
            raise KeyError("unforeseen")
        yield Report(capacity=Size(cpu=1, memory_mib=1, disk_mib=1))
        await asyncio.Future()

    async def states():
        seen = asyncio.Queue()
        connection = AgentConnection(
            agent,
            mock.Mock(),
            lambda: seen.put_nowait((connection.up, connection.error)),
            mock.Mock(),
            mock.Mock(),
            mock.Mock(),
        )
        return [await asyncio.wait_for(seen.get(), 10) for _ in range(2)]

    agent = mock.Mock(watch=mock.Mock(side_effect=watch))
    assert asyncio.run(states()) == [(False, "'unforeseen'"), (True, None)]

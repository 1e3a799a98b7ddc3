"""How long each side of a stream waits for the other after a pause."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from aiohttp import WSMessage, WSMsgType

from emberbox import ApiError, StreamError
from emberbox.streams.connection import Connection, open_request
from emberbox_agent.guest import protocol, readers
from emberbox_agent.guest.process import Purpose
from emberbox_agent.guest.protocol import Op
from emberbox_api.streams import FRAME, Stream

ATTACHED, BACKGROUND, FORWARD = Purpose.EXEC.id(1), Purpose.EXEC.id(2), Purpose.FORWARD.id(3)


class Init:
    """It notes which processes are no longer made to wait."""

    def __init__(self):
        self.let_go = asyncio.Queue()

    async def call(self, op, payload=b""):
        if op in (Op.HOLD, Op.RELEASE):
            self.let_go.put_nowait(protocol.U64.unpack_from(payload)[0])
        labels = {ATTACHED: b"\x01seq", BACKGROUND: b"seq", FORWARD: b"\x01connect"}
        return b"".join(protocol.LIST_ENTRY.pack(id, 0, 1, 0, 0, label) for id, label in labels.items())


@pytest.mark.parametrize(
    ("expected_back", "order"),
    [(True, [BACKGROUND, FORWARD, ATTACHED]), (False, [ATTACHED, BACKGROUND, FORWARD])],
    ids=["resume", "copy"],
)
def test_an_attached_command_waits_longest_but_not_for_ever(monkeypatch, expected_back, order):
    monkeypatch.setattr(readers, "OWNER_SECONDS", 1)

    async def main():
        readers.Readers(init := Init(), reattach_seconds=0).take_over(expected_back)
        async with asyncio.timeout(30):
            return [await init.let_go.get() for _ in order]

    assert asyncio.run(main()) == order


class Socket:
    def __init__(self, data, offset, last):
        self._messages = [{"opened": {"uid": "u"}}, FRAME.pack(Stream.STDOUT, offset) + data, last]

    async def send_str(self, _):
        pass

    async def __aiter__(self):
        for each in self._messages:
            is_frame = isinstance(each, bytes)
            yield WSMessage(*(WSMsgType.BINARY, each) if is_frame else (WSMsgType.TEXT, json.dumps(each)), "")


@pytest.mark.parametrize("is_behind", [True, False])
def test_a_client_gives_up_only_on_a_pause_that_keeps_its_user_waiting(is_behind):
    sockets = [Socket(b"one", 0, {"error": "paused", "temporary": True})]

    @asynccontextmanager
    async def opened():
        yield sockets.pop()

    async def dial():
        if not sockets:
            raise ApiError(423, "paused")
        return opened()

    async def main():
        connection = await Connection(dial, open_request(owned=True), 0.1, lambda _: None).start()
        if is_behind:
            await asyncio.sleep(0.5)
            sockets.append(Socket(b"two", 3, {"ended": {"exitCode": 0}}))
            while sockets and not connection._task.done():
                await asyncio.sleep(0.01)
        return [await connection.read() for _ in range(2)]

    if is_behind:
        assert asyncio.run(main()) == [(Stream.STDOUT, b"one"), (Stream.STDOUT, b"two")]
    else:
        with pytest.raises(StreamError, match="could not reconnect"):
            asyncio.run(main())

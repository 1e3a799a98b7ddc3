"""Joining two WebSockets. Each message is passed on before the next is read, which keeps back-pressure."""

import asyncio
from contextlib import suppress

from aiohttp import ClientWebSocketResponse, WSCloseCode, WSMsgType, web

_Socket = web.WebSocketResponse | ClientWebSocketResponse


async def join(one: _Socket, other: _Socket) -> tuple[int, bytes]:
    """Return when either side closes, with the code and the reason that it gave."""
    directions = [asyncio.create_task(_copy(one, other)), asyncio.create_task(_copy(other, one))]
    try:
        return await next(asyncio.as_completed(directions))
    finally:
        for direction in directions:
            direction.cancel()
        await asyncio.gather(*directions, return_exceptions=True)


async def _copy(source: _Socket, target: _Socket) -> tuple[int, bytes]:
    while (message := await source.receive()).type in (WSMsgType.TEXT, WSMsgType.BINARY):
        # The target may have closed with messages still unread, so let its own reader end the relay.
        with suppress(ConnectionError):
            if message.type is WSMsgType.TEXT:
                await target.send_str(message.data)
            else:
                await target.send_bytes(message.data)
    if message.type is WSMsgType.CLOSE:
        return message.data or WSCloseCode.OK, (message.extra or "").encode()
    return WSCloseCode.GOING_AWAY, b""

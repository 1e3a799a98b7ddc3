"""Joining a local TCP connection to a port-forward stream."""

import asyncio
from contextlib import closing, suppress

from emberbox.errors import EmberboxError
from emberbox.output import printable
from emberbox.streams.connection import Connect, Connection, Warn
from emberbox_api.streams import DATA_LIMIT, Stream


async def join(
    connect: Connect,
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
    warn: Warn,
    half_close: bool = True,
) -> bool:
    """Copy bytes both ways until either side closes. Return False if the stream broke instead.

    With `half_close`, the guest can still answer after the local client has finished sending.
    """
    try:
        with closing(writer), suppress(OSError):
            async with await connect() as connection:
                sending = asyncio.create_task(_send(reader, connection, half_close))
                try:
                    await _receive(connection, writer, warn)
                finally:
                    sending.cancel()
    except EmberboxError as error:
        if not reader.exception():
            warn(str(error))
        return False
    return True


async def _receive(connection: Connection, writer: asyncio.StreamWriter, warn: Warn) -> None:
    while output := await connection.read():
        if output.stream is Stream.STDERR:
            warn(printable(output.data[:500].decode(errors="replace").strip()))
        else:
            writer.write(output.data)
            await writer.drain()


async def _send(reader: asyncio.StreamReader, connection: Connection, half_close: bool) -> None:
    with suppress(OSError, EmberboxError):
        while data := await reader.read(DATA_LIMIT):
            await connection.write(data)
        if half_close:
            await connection.close_stdin()
            return
    await connection.close()

"""The host's side of the guest protocol, facing a guest that does not play along."""

import asyncio
import contextlib
import re
import signal
import socket
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from emberbox_agent.guest import accounts, machine, process, protocol, tools
from emberbox_agent.guest.accounts import Account
from emberbox_agent.guest.channel import Channel, GuestError
from emberbox_agent.guest.process import Process
from emberbox_agent.guest.protocol import CHUNK_LIMIT, Until
from emberbox_agent.settings import Timeouts

GREETING = b"OK 1\n" + struct.pack("<III", 0, 4, 1)
PASSWD = b"root:x:0:0::/root:/bin/sh\nbroken\napp:x:1000:100::/home/app:/bin/sh\n"
GROUP = b"users:x:100:\nstaff:x:50:app,other\n"


@contextlib.asynccontextmanager
async def guest_that_says(*scripts, for_ever=b"", timeout=0.05, handshake=None):
    """Each new connection gets the next script, and then `for_ever` again and again, or silence."""
    remaining, talkers = list(scripts), []

    async def talk(peer, script):
        with peer, contextlib.suppress(OSError):
            await asyncio.get_running_loop().sock_sendall(peer, script)
            while for_ever:
                await asyncio.get_running_loop().sock_sendall(peer, for_ever)
                await asyncio.sleep(0)
            await asyncio.Event().wait()

    def dial():
        ours, theirs = socket.socketpair()
        theirs.setblocking(False)
        talkers.append(asyncio.create_task(talk(theirs, remaining.pop(0) if remaining else b"")))
        return ours

    channel = Channel(dial, Timeouts(handshake=handshake or min(timeout / 2, 0.5), guest=timeout))
    try:
        yield channel
    finally:
        channel.close("done")
        for talker in talkers:
            talker.cancel()


async def read_once(*scripts, **options):
    async with guest_that_says(*scripts, **options) as channel:
        return await Process(channel, 1).read(Until.OUTPUT_OR_END, (5, 0))


def reply(payload):
    return struct.pack("<II", 0, len(payload)) + payload


def output(data=b"", flags=0, status=0, offset=5, length=None):
    return reply(
        struct.pack("<IIQQII", flags, status, offset, 0, len(data) if length is None else length, 0) + data
    )


@pytest.mark.parametrize("lost", [protocol.Op.HELLO, protocol.Op.RENEW], ids=lambda each: each.name)
@pytest.mark.parametrize("fate", ["reset", "slow", "slow, and then reset"])
def test_a_start_waits_out_no_late_reset_and_keeps_a_slow_connection(lost, fate):
    served, resets = [], []

    async def serve(peer, is_first):
        reader, writer = await asyncio.open_unix_connection(sock=peer)
        with contextlib.closing(writer), contextlib.suppress(EOFError, OSError):
            writer.write(await reader.readline() and b"OK 1\n")
            while True:
                op, length = protocol.HEADER.unpack(await reader.readexactly(8))
                await reader.readexactly(length)
                answer = reply(protocol.U32.pack(1) if op == protocol.Op.HELLO else b"")
                if is_first and op == lost:
                    is_first = False
                    assert await reader.readexactly(8) == protocol.HEADER.pack(protocol.Op.HELLO, 0)
                    if fate == "slow, and then reset":
                        writer.write(answer)
                        await reader.readexactly(8)
                    if fate != "slow":
                        resets.append(op)
                        return
                    answer += reply(protocol.U32.pack(1))
                writer.write(answer)

    def dial():
        ours, theirs = socket.socketpair()
        served.append(asyncio.create_task(serve(theirs, is_first=not served)))
        return ours

    async def story():
        channel = Channel(dial, Timeouts(handshake=4))
        async with asyncio.timeout(30):
            assert await machine.renew(channel, "dev", None, timeout=300)
            assert await channel.call(protocol.Op.LIST) == b""
        channel.close("done")

    asyncio.run(story())
    assert (resets, len(served)) == (([], 1) if fate == "slow" else ([lost], 2))


def test_nor_does_it_wait_out_a_request_to_connect_that_was_lost():
    async def story():
        async with guest_that_says(b"", GREETING + reply(b""), handshake=8, timeout=30) as channel:
            return await asyncio.wait_for(machine.renew(channel, "dev", None, timeout=300), 7)

    assert asyncio.run(story())


@pytest.mark.parametrize("wait_status", [0, signal.SIGTERM])
def test_a_stop_gives_a_reader_no_exit_code_even_if_that_arrives_first(wait_status):
    served, asked = [], {op: asyncio.Event() for op in (protocol.Op.READ, protocol.Op.SHUTDOWN)}
    has_read = asyncio.Event()

    async def serve(peer):
        reader, writer = await asyncio.open_unix_connection(sock=peer)
        with contextlib.closing(writer):
            await reader.readline()
            writer.write(GREETING)
            while (op := protocol.HEADER.unpack(await reader.readexactly(8))[0]) == protocol.Op.HELLO:
                pass
            asked[op].set()
            if op == protocol.Op.READ:
                await asked[protocol.Op.SHUTDOWN].wait()
                writer.write(output(flags=protocol.StateFlag.ENDED, status=wait_status))
            else:
                await has_read.wait()
                writer.write(reply(b""))
            await reader.read()

    def dial():
        ours, theirs = socket.socketpair()
        served.append(asyncio.create_task(serve(theirs)))
        return ours

    async def story():
        channel = Channel(dial, Timeouts(handshake=60))
        reading = asyncio.create_task(Process(channel, 1).read(Until.OUTPUT_OR_END))
        reading.add_done_callback(lambda _: has_read.set())
        await asked[protocol.Op.READ].wait()
        await machine.shut_down(channel, 10, "it was stopped")
        channel.close("done")
        await reading

    with pytest.raises(GuestError, match="it was stopped"):
        asyncio.run(story())


def test_a_connection_that_goes_silent_is_replaced():
    read = asyncio.run(read_once(b"OK 1\n", GREETING + output(b"hi", 1, 3 << 8), timeout=5))
    assert (read.ended.exit_code, read.data) == (3, (b"hi", b""))


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (b"OK 1\n" + struct.pack("<III", 0, 4, 2), "does not speak protocol 1"),
        (b"x" * (2 * CHUNK_LIMIT), "malformed reply"),
        (GREETING + struct.pack("<II", 0, 1 << 30), "the limit is"),
        (GREETING + struct.pack("<II", 2**32 - 1, 0), "refused READ"),
        (GREETING + reply(b"short"), "malformed"),
        (GREETING + output(), "malformed"),
        (GREETING + output(b"x", length=5), "malformed"),
        (GREETING + output(b"x", offset=4), "malformed"),
        (GREETING + output(b"x", offset=2**64 - 1), "malformed"),
        (GREETING + output(bytes(CHUNK_LIMIT + 1)), "malformed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_nonsense_is_a_clear_error(script, message):
    with pytest.raises(GuestError, match=message):
        asyncio.run(read_once(script, timeout=5))


def test_so_is_silence():
    with pytest.raises(GuestError, match="has not answered"):
        asyncio.run(read_once())


WORDS = st.sampled_from([0, 1, 5, CHUNK_LIMIT, 2**32 - 1]) | st.integers(0, 2**32 - 1)
NOISE = st.one_of(
    st.binary(max_size=200),
    st.binary(max_size=400).map(reply),
    st.binary(min_size=156, max_size=156).map(reply),
    st.builds(struct.Struct("<II").pack, WORDS, WORDS),
    st.builds(output, st.binary(max_size=20), WORDS, WORDS, st.integers(0, 2**64 - 1), st.none() | WORDS),
)


@settings(max_examples=150)
@given(
    st.sampled_from([b"", GREETING, GREETING]),
    st.lists(NOISE, max_size=3),
    st.just(b"") | NOISE,
    st.booleans(),
)
def test_whatever_one_guest_sends_gives_a_result_or_a_clear_error_and_leaves_another_alone(
    greeting, noise, flood, asks_for_list
):
    async def hostile():
        async with guest_that_says(greeting + b"".join(noise), for_ever=flood * 1000) as channel:
            try:
                if asks_for_list:
                    assert all(len(each.command) <= 128 for each in await process.list_all(channel))
                    return
                read = await Process(channel, 1).read(Until.OUTPUT_OR_END, (5, 0))
            except GuestError as error:
                assert re.match("the (guest|VMM)", str(error))  # noqa: PT017
            else:
                assert read.offsets[0] >= 5
                assert not read.ended or 0 <= read.ended.exit_code <= 255

    async def both():
        async with asyncio.timeout(30):
            return await asyncio.gather(hostile(), read_once(GREETING + output(b"fine"), timeout=20))

    assert asyncio.run(both())[1].data == (b"fine", b"")


@pytest.mark.parametrize(
    ("user", "account"),
    [
        ("app", Account(1000, 100, (50,), "/home/app")),
        ("1000", Account(1000, 100, (50,), "/home/app")),
        ("app:staff", Account(1000, 50, (), "/home/app")),
        ("2345:7", Account(2345, 7, (), "/")),
    ],
)
def test_users_resolve_as_in_a_container(user, account):
    assert accounts.resolve(user, PASSWD, GROUP) == account


@given(st.text("app:0123456789-²", max_size=14), st.binary(), st.binary())
def test_any_passwd_gives_an_account_or_a_clear_error(user, passwd, group):
    with contextlib.suppress(GuestError):
        account = accounts.resolve(user, b"app:x:" + passwd, group)
        assert all(0 <= id < 2**32 - 1 for id in (account.uid, account.gid, *account.groups))
        assert "\0" not in account.home


def test_a_fork_replaces_only_our_lines_of_the_hosts_file():
    hosts = machine.hosts_naming("child", machine.hosts_naming("parent", b"192.0.2.1 mine\n"))
    assert [line.split()[1] for line in hosts.decode().splitlines()] == [
        "localhost",
        "localhost",
        "child",
        "mine",
    ]


def test_the_tools_fit_into_the_one_request_that_sends_them():
    path, content = tools._binary("tools")
    assert len(protocol.strings(path) + content) + protocol.WRITE_FILE.size <= protocol.PAYLOAD_LIMIT

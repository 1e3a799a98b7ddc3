"""A real peer server and reader over TLS, with two stores and no agent."""

import asyncio
import hashlib
import json
import os
import random
import threading
import time
import tracemalloc
import zlib
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from aiohttp import web

from emberbox_agent import metrics
from emberbox_agent.errors import AgentError
from emberbox_agent.server.peers import PeerServer
from emberbox_agent.settings import Settings
from emberbox_agent.store import assembly, records
from emberbox_agent.store.checkpoint import DISK, table_name
from emberbox_agent.store.chunks import CHUNK, ENTRY
from emberbox_agent.store.extents import PAGE
from emberbox_agent.store.manifest import Manifest, Provenance
from emberbox_agent.store.store import Store
from emberbox_agent.transfer import vetting
from emberbox_agent.transfer.download import Download
from emberbox_agent.transfer.grants import Grants
from emberbox_agent.transfer.peer import Peer, _Body
from emberbox_local.pki import Authority
from emberbox_node import tls
from emberbox_node.tickets import Ticket

SAMPLE_FILE = Path(__file__).parents[1] / "formats/1/manifest.json"
SAMPLE = records.load(Manifest, SAMPLE_FILE)
DATA = random.Random(1).randbytes(64 * CHUNK)


def publish(store, content, length=None):
    """A checkpoint of a disk."""
    staged = store.layout.scratch / "staged"
    staged.mkdir()
    with (staged / DISK).open("wb") as file:
        file.write(content)
        file.truncate(length)
    provenance = Provenance(**dict(SAMPLE) | {"runtime": None, "compatibility": None})
    ref = assembly.assemble(staged, None, {}, provenance)
    asyncio.run(store.checkpoints.publish(staged, ref, "holder"))
    return store.checkpoints.open(ref.id)


def received():
    return metrics.TRANSFERRED.labels("received")._value.get()


@pytest.fixture
def link(tmp_path):
    identity = Authority(tmp_path / "pki").server("a", [tls.agent_hostname("a")])
    settings = Settings(data=tmp_path, identity=identity, firecracker=tmp_path, guest_kernel=tmp_path)
    source, target = Store(tmp_path / "source"), Store(tmp_path / "target")
    grants, loop = Grants(source.blobs, lifetime=60), asyncio.new_event_loop()
    server = PeerServer(grants, 1 << 40)
    loop.run_until_complete((runner := web.AppRunner(server.application())).setup())
    loop.run_until_complete(
        web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls.peer_server_context(identity)).start()
    )
    (thread := threading.Thread(target=loop.run_forever)).start()

    def peer(checkpoint, **changes):
        where = {
            "node": "a",
            "address": f"127.0.0.1:{runner.addresses[0][1]}",
            "server_name": tls.agent_hostname("a"),
        }
        return closing(Peer(Ticket(**dict(grants.issue(checkpoint, None)) | where | changes), settings))

    def fetch(checkpoint, relatives=(), on_progress=lambda _: None):
        """Return the disk, and the bytes that were sent for it."""
        (staged := tmp_path / "staged").mkdir(exist_ok=True)
        with peer(checkpoint) as reader:
            download, before = Download(reader, staged, on_progress), received()
            download.whole(table_name(DISK), checkpoint.manifest.disk.table)
            download.chunked(DISK, checkpoint.manifest.disk.length, relatives)
        return staged / DISK, received() - before

    yield SimpleNamespace(
        source=source, target=target, settings=settings, server=server, peer=peer, fetch=fetch
    )
    asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


def test_only_the_pages_that_a_relative_lacks_are_sent(link):
    changed = bytearray(DATA)
    for start in range(0, 16 * CHUNK, CHUNK):
        changed[start + PAGE : start + 2 * PAGE] = os.urandom(PAGE)
    changed[-CHUNK:] = bytes(CHUNK)
    relatives = [publish(link.target, os.urandom(len(DATA))), publish(link.target, DATA)]
    disk, sent = link.fetch(publish(link.source, changed), relatives)
    assert (disk.read_bytes() == changed, 16 * PAGE < sent < 18 * PAGE) == (True, True)


def test_a_relative_that_is_removed_just_as_it_is_chosen_is_passed_over(link):
    relative = publish(link.target, DATA)
    paths = {name: relative.verified_path(name) for name in (DISK, table_name(DISK))}
    paths[DISK].unlink()
    with mock.patch.object(relative, "verified_path", paths.get):
        assert link.fetch(publish(link.source, DATA), [relative])[0].read_bytes() == DATA


def test_a_page_with_the_same_crc_does_not_pass_for_the_old_one(link):
    # Any two messages that end in their own CRC have the same CRC.
    old, new = (
        each + zlib.crc32(each).to_bytes(4, "little") for each in (b"a" * (PAGE - 4), b"b" * (PAGE - 4))
    )
    assert zlib.crc32(old) == zlib.crc32(new)
    disk, _ = link.fetch(publish(link.source, new + DATA[PAGE:]), [publish(link.target, old + DATA[PAGE:])])
    assert disk.read_bytes() == new + DATA[PAGE:]


def test_a_transfer_that_was_cut_goes_on_and_trusts_nothing_that_it_left(link, tmp_path):
    checkpoint = publish(link.source, DATA)
    with pytest.raises(InterruptedError):
        link.fetch(checkpoint, on_progress=mock.Mock(side_effect=[None] * 48 + [InterruptedError]))
    with (tmp_path / "staged" / DISK).open("r+b") as file:
        file.write(b"torn")
    disk, sent = link.fetch(checkpoint)
    assert (disk.read_bytes() == DATA, 16 * CHUNK < sent < 18 * CHUNK) == (True, True)


@pytest.mark.parametrize(("name", "words"), [(DISK, "chunk at byte 0"), (table_name(DISK), "does not match")])
def test_a_flipped_byte_is_named(link, name, words):
    checkpoint = publish(link.source, DATA)
    (path := checkpoint.directory / name).chmod(0o600)
    with path.open("r+b") as file:
        file.write(b"\xff")
    with pytest.raises(AgentError, match=f"The {name} from a .*{words}"):
        link.fetch(checkpoint)


@pytest.mark.parametrize("indexes", [(1, 0), (0, 0), (0, 64), (0, 2**32 - 1)])
def test_a_table_cannot_write_outside_its_file(link, tmp_path, indexes):
    (tmp_path / table_name(DISK)).write_bytes(b"".join(ENTRY.pack(each, b"") for each in indexes))
    with link.peer(publish(link.source, DATA)) as peer, pytest.raises(AgentError, match="out of order"):
        Download(peer, tmp_path, print).chunked(DISK, len(DATA), [])


def test_a_ticket_opens_only_its_own_files_and_only_for_a_while(link):
    checkpoint, other = publish(link.source, DATA), publish(link.source, b"other".ljust(CHUNK))

    def refusal(name="manifest.json", **changes):
        with link.peer(checkpoint, **changes) as peer, pytest.raises(AgentError) as error:
            list(peer.file(name).read([0]))
        return str(error.value)

    assert "has issued no such ticket" in refusal(token="forged")
    assert "names no such file" in refusal(f"..%2F{other.directory.name}%2Fdisk")
    assert "names no such file" in refusal("record.json")
    assert "certificate verify failed" in refusal(server_name=tls.agent_hostname("b"))
    with link.peer(checkpoint) as peer, mock.patch("emberbox_agent.transfer.grants.time") as clock:
        clock.monotonic.return_value = time.monotonic() + 61
        with pytest.raises(AgentError, match="the ticket has expired"):
            peer.small_file("manifest.json")


def test_sending_keeps_to_its_rate(link):
    checkpoint, link.server._rate, began = publish(link.source, DATA), 2 * len(DATA), time.monotonic()
    link.fetch(checkpoint)
    assert time.monotonic() - began > 0.35


def test_memory_does_not_grow_with_the_file(link):
    checkpoint = publish(link.source, DATA * 32, length=1 << 40)
    tracemalloc.start()
    try:
        link.fetch(checkpoint)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        ("format", 2, "of a later release"),
        ("namespace", "other", "another namespace"),
        ("runtime", None, "only a part"),
        ("chunkBytes", 1, "impossible"),
        ("machine.size.cpu", -1, "impossible"),
        ("memory.length", 1 << 50, "the machine's size"),
        ("state.length", 1 << 30, "its state has"),
        ("disk.table.length", 36 << 30, "the table of its disk"),
        ("machine.image.rootfs.name", "jailer", "its rootfs is named as a jailer"),
        ("machine.image.rootfs.length", 1 << 50, "images.maxSize"),
        ("runtime.jailer.name", "rootfs", "its jailer is named as a rootfs"),
        ("runtime.jailer.sha256", "../../bin", "damaged"),
    ],
)
def test_a_manifest_that_is_not_sound_is_refused(link, path, value, words):
    def parse(fields):
        content = json.dumps(fields).encode()
        return vetting.parse(
            content, hashlib.sha256(content).hexdigest(), "a", SAMPLE.namespace, link.settings
        )

    section = fields = json.loads(SAMPLE_FILE.read_text())
    assert parse(fields) == SAMPLE
    *parents, last = path.split(".")
    for name in parents:
        section = section[name]
    section[last] = value
    with pytest.raises(AgentError, match=words):
        parse(fields)


def test_a_manifest_must_have_the_id_that_the_operator_named(link):
    with pytest.raises(AgentError, match="does not match the checkpoint's id"):
        vetting.parse(SAMPLE_FILE.read_bytes(), "0" * 64, "a", SAMPLE.namespace, link.settings)


def test_a_wrong_length_from_a_peer_does_not_condemn_a_blob(link, tmp_path):
    (tmp_path / "image").write_bytes(DATA)
    blob = link.target.blobs.add(tmp_path / "image", "rootfs")
    restarted = Store(link.target.layout.root)
    with pytest.raises(AgentError, match="should have 1"):
        restarted.blobs.verified_path(blob.model_copy(update={"length": 1}))
    assert restarted.blobs.verified_path(blob).read_bytes() == DATA


def test_a_peer_that_trickles_is_given_up():
    trickle = mock.Mock(read1=lambda _: time.sleep(0.02) or b"x")
    with pytest.raises(TimeoutError, match="less than 16384 bytes a second"):
        list(map(_Body(trickle, timeout=0.1).read, [CHUNK] * 50))

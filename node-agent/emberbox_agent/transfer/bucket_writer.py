"""Writes files to the bucket: packs with the chunks that it lacks, and then the index of them all.

Nothing is overwritten, and nothing counts until the operator commits it. So a failure leaves only garbage.
"""

import hashlib
import io
import os
import secrets
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import IO

from emberbox_agent import metrics
from emberbox_agent.errors import CorruptError
from emberbox_agent.store import chunks, durable
from emberbox_agent.store.blobs import Artifact, Blob
from emberbox_agent.store.checkpoint import MANIFEST, STATE, Checkpoint, table_name
from emberbox_agent.store.chunks import CHUNK
from emberbox_agent.transfer import protocol
from emberbox_agent.transfer.bucket_index import PACK_LIMIT, Area, Index, Place
from emberbox_agent.transfer.remote import Transfer
from emberbox_node.bucket import index, layout
from emberbox_node.bucket.client import DamageError
from emberbox_node.bucket.index import ENTRY, File, Header, Pack

_FRAME_BYTES = 16384 * ENTRY.size
_SMALLEST_SHARE = 0.25
"""A pack of which less is still needed is not built on, so that it can be collected."""
_CHECKS_AT_ONCE = 8


class BucketWriter(Transfer):
    def __init__(self, area: Area, on_progress: Callable[[int], None]) -> None:
        """`on_progress` is told of each further number of bytes that are in the bucket."""
        super().__init__()
        self._area = area
        self._on_progress = on_progress

    def write_checkpoint(self, checkpoint: Checkpoint, record: bytes | None, bases: Iterable[str]) -> str:
        """Return the name of its index."""
        with ExitStack() as opened:
            indexes = []
            for name in bases:
                with suppress(DamageError):
                    indexes.append(opened.enter_context(closing(Index(self._area, name))))
            usable = self._usable_packs(checkpoint, indexes)
            draft = opened.enter_context(self._draft())
            for name in checkpoint.whole_files.keys() & {MANIFEST, STATE}:
                self._add_whole(draft, name, checkpoint.directory / name, checkpoint.whole_files[name])
            if record:
                self._add_stream(draft, protocol.RECORD, io.BytesIO(record))
            for name in checkpoint.chunked_files:
                self._add_chunked(draft, checkpoint, name, indexes, usable)
            return draft.finish()

    def write_blob(self, blob: Blob, path: Path) -> str:
        with self._draft() as draft:
            self._add_whole(draft, blob.sha256, path, blob)
            return draft.finish()

    def is_whole(self, name: str) -> bool:
        """Whether an index is there, and all its packs at their full length."""
        with suppress(DamageError):
            header = index.read_header(self._area.bucket, self._area.key, self._area.namespace, name)
            return len(self._present(header.packs)) == len(header.packs)
        return False

    def advance(self, count: int) -> None:
        self.require_open()
        self._on_progress(count)

    @contextmanager
    def _draft(self) -> Iterator["_Draft"]:
        with tempfile.TemporaryFile(dir=self._area.scratch) as entries, ThreadPoolExecutor(1) as sender:
            yield _Draft(self._area, entries, sender)

    def _add_whole(self, draft: "_Draft", name: str, path: Path, artifact: Artifact) -> None:
        with durable.opened(path) as fd, open(fd, "rb", closefd=False) as file:
            if self._add_stream(draft, name, file) != artifact.sha256:
                raise CorruptError(f"{path} does not match its digest.")

    def _add_stream(self, draft: "_Draft", name: str, file: IO[bytes]) -> str:
        digest = hashlib.sha256()
        for chunk, content in enumerate(iter(lambda: file.read(CHUNK), b"")):
            digest.update(content)
            draft.add(chunk, hashlib.sha256(content).digest(), content)
            self.advance(len(content))
        draft.end_file(name, file.tell())
        return digest.hexdigest()

    def _add_chunked(
        self, draft: "_Draft", checkpoint: Checkpoint, name: str, bases: list[Index], usable: set[Pack]
    ) -> None:
        with durable.opened(path := checkpoint.directory / name) as fd:
            for chunk, digest, places in _matches(checkpoint, name, bases):
                if place := next((each for each in places if each.pack in usable), None):
                    draft.reuse(place)
                # Damage must not be passed off as a durable copy.
                elif hashlib.sha256(content := os.pread(fd, CHUNK, chunk * CHUNK)).digest() == digest:
                    draft.add(chunk, digest, content)
                else:
                    raise CorruptError(f"{path} does not match its digest at byte {chunk * CHUNK}.")
                self.advance(CHUNK)
        draft.end_file(name, checkpoint.chunked_files[name].length)

    def _usable_packs(self, checkpoint: Checkpoint, bases: list[Index]) -> set[Pack]:
        needed: Counter[Pack] = Counter()
        for name in checkpoint.chunked_files if bases else ():
            for _, _, places in _matches(checkpoint, name, bases):
                needed.update({each.pack: each.length for each in places})
        return self._present(_mostly_needed(needed))

    def _present(self, packs: list[Pack]) -> set[Pack]:
        def is_present(pack: Pack) -> bool:
            self.require_open()
            with suppress(DamageError):
                return self._area.bucket.stat(self._area.path(layout.PACKS, pack.name)).size == pack.length
            return False

        with ThreadPoolExecutor(_CHECKS_AT_ONCE) as checks:
            return {
                pack for pack, is_there in zip(packs, checks.map(is_present, packs), strict=True) if is_there
            }


class _Draft:
    """An index that is being written. One pack is filled while the one before it is sent."""

    def __init__(self, area: Area, entries: IO[bytes], sender: ThreadPoolExecutor) -> None:
        self._area, self._entries, self._sender = area, entries, sender
        self._sending: Future[None] | None = None
        self._files: list[File] = []
        self._numbers: dict[str, int] = {}
        self._lengths: dict[str, int] = {}
        self._begin_pack()

    def add(self, chunk: int, digest: bytes, content: bytes) -> None:
        # Sealing adds far less than this.
        if len(self._pack) + 2 * CHUNK > PACK_LIMIT:
            self._send_pack()
        sealed = self._sealer.seal(content)
        self._note(chunk, digest, self._pack_name, len(self._pack), len(sealed))
        self._pack += sealed

    def reuse(self, place: Place) -> None:
        self._lengths[place.pack.name] = place.pack.length
        self._note(place.chunk, place.digest, place.pack.name, place.offset, place.length)

    def end_file(self, name: str, length: int) -> None:
        entries = self._entries.tell() // ENTRY.size - sum(each.entries for each in self._files)
        self._files.append(File(name=name, length=length, entries=entries))

    def finish(self) -> str:
        if self._pack:
            self._send_pack()
        self._wait_for_sender()
        packs = [Pack(name=name, length=self._lengths[name]) for name in self._numbers]
        sealer = self._area.sealer(layout.INDEXES, name := secrets.token_hex(16))
        self._entries.seek(0)
        with tempfile.TemporaryFile(dir=self._area.scratch) as file:
            file.write(index.frame(sealer, Header(files=self._files, packs=packs).model_dump_json().encode()))
            while entries := self._entries.read(_FRAME_BYTES):
                file.write(index.frame(sealer, entries))
            metrics.BUCKET_BYTES.labels("sent").inc(file.tell())
            file.seek(0)
            self._area.bucket.put(sealer.path, file)
        return name

    def _note(self, chunk: int, digest: bytes, pack: str, offset: int, length: int) -> None:
        number = self._numbers.setdefault(pack, len(self._numbers))
        self._entries.write(ENTRY.pack(chunk, digest, number, offset, length))

    def _begin_pack(self) -> None:
        self._pack, self._pack_name = bytearray(), secrets.token_hex(16)
        self._sealer = self._area.sealer(layout.PACKS, self._pack_name)

    def _send_pack(self) -> None:
        self._wait_for_sender()
        self._lengths[self._pack_name] = len(self._pack)
        metrics.BUCKET_BYTES.labels("sent").inc(len(self._pack))
        self._sending = self._sender.submit(self._area.bucket.put, self._sealer.path, self._pack)
        self._begin_pack()

    def _wait_for_sender(self) -> None:
        if self._sending:
            self._sending.result()


def _mostly_needed(needed: Mapping[Pack, int]) -> list[Pack]:
    return [pack for pack, count in needed.items() if count >= pack.length * _SMALLEST_SHARE]


def _matches(
    checkpoint: Checkpoint, name: str, bases: list[Index]
) -> Iterator[tuple[int, bytes, list[Place]]]:
    """Yield each chunk of the file and its digest, with the places where the bases have the same chunk."""
    streams = [each.places(name) for each in bases]
    heads = [next(each, None) for each in streams]
    with checkpoint.verified_path(table_name(name)).open("rb") as table:
        for entry in iter(lambda: table.read(chunks.ENTRY.size), b""):
            chunk, digest = chunks.ENTRY.unpack(entry)
            for number, stream in enumerate(streams):
                while (head := heads[number]) and head.chunk < chunk:
                    heads[number] = next(stream, None)
            yield chunk, digest, [each for each in heads if each and each[:2] == (chunk, digest)]

"""The directory of a large image, with what it takes to send it or to fetch it in chunks."""

import hashlib
import os
import secrets
import struct
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from emberbox_agent.errors import CorruptError
from emberbox_agent.store import durable, records
from emberbox_agent.store.chunks import CHUNK
from emberbox_agent.store.layout import Layout
from emberbox_agent.store.manifest import Image
from emberbox_node.images import Loan

ABOUT = "image.json"
TABLE = "table"
HINTS = "hints"
DIGEST_BYTES = hashlib.sha256().digest_size
INDEX = struct.Struct("<I")

_LOAN = "loan-"


def table_of(rootfs: Path) -> bytes:
    with rootfs.open("rb") as file:
        return b"".join(hashlib.sha256(chunk).digest() for chunk in iter(lambda: file.read(CHUNK), b""))


def chunk_count(image: Image) -> int:
    return -(-image.rootfs.length // CHUNK)


class SharedImage:
    def __init__(self, directory: Path, image: Image) -> None:
        self.directory, self.image, self.id = directory, image, directory.name
        self.data = directory / "data"
        """Exists until the image is whole, and no VM reads it on demand any more."""
        self.present = directory / "present"
        """A byte for each chunk, which is set once `data` has that chunk."""
        self.wants, self.arrivals = directory / "wants", directory / "arrivals"
        """FIFOs from the reader and to it."""
        self.device = directory / "device"
        borrowers = {path.name.removeprefix(_LOAN): path.read_text() for path in directory.glob(f"{_LOAN}*")}
        self.loans = {id: Loan(id=id, table=self.id, borrower=each) for id, each in borrowers.items()}

    @classmethod
    def load(cls, directory: Path) -> Self | None:
        image = records.load(Image, directory / ABOUT)
        return cls(directory, image) if image else None

    @classmethod
    def create(cls, layout: Layout, image: Image, table: bytes, is_partial: bool) -> Self:
        """One that is partial takes all its room at once, so that no read can ever lack room."""
        if (hashlib.sha256(table).hexdigest(), len(table)) != (
            image.table,
            chunk_count(image) * DIGEST_BYTES,
        ):
            raise CorruptError("The table of the image does not match its digest.")
        staged = cls(layout.scratch / f"shared-{secrets.token_hex(8)}", image)
        try:
            durable.make_directory(staged.directory)
            durable.write_new(staged.directory / TABLE, table)
            records.save(image, staged.directory / ABOUT)
            if is_partial:
                durable.write_new(staged.present, bytes(chunk_count(image)))
                with durable.created(staged.data) as fd:
                    os.posix_fallocate(fd, 0, image.rootfs.length)
                for fifo in (staged.wants, staged.arrivals):
                    os.mkfifo(fifo)
            # A damaged image is fetched again, and is still owed to its borrowers.
            for loan in (directory := layout.shared / str(image.table)).glob(f"{_LOAN}*"):
                os.link(loan, staged.directory / loan.name)
            durable.remove(directory)
            durable.publish(staged.directory, directory)
        finally:
            durable.discard(staged.directory)
        return cls(directory, image)

    def table(self) -> bytes:
        if hashlib.sha256(table := durable.read(self.directory / TABLE)).hexdigest() != self.id:
            raise CorruptError(f"{self.directory / TABLE} does not match its digest")
        return table

    def hints(self) -> list[int]:
        """The chunks that a start has been seen to read, in that order."""
        return self.indexes_in(self.hints_as_stored())

    def hints_as_stored(self) -> bytes:
        with suppress(FileNotFoundError):
            return durable.read(self.directory / HINTS)
        return b""

    def save_hints(self, indexes: Sequence[int]) -> None:
        durable.write(self.directory / HINTS, b"".join(map(INDEX.pack, indexes)))

    def indexes_in(self, content: bytes) -> list[int]:
        whole = content[: len(content) - len(content) % INDEX.size]
        return [index for (index,) in INDEX.iter_unpack(whole) if index < chunk_count(self.image)]

    def has_lent_to(self, borrower: str) -> bool:
        return any(each.borrower == borrower for each in self.loans.values())

    def lend(self, borrower: str) -> None:
        """A borrower has one loan, so that the return of an earlier one cannot end it."""
        earlier = [each.id for each in self.loans.values() if each.borrower == borrower]
        loan = Loan(id=secrets.token_hex(16), table=self.id, borrower=borrower)
        durable.write(self.directory / f"{_LOAN}{loan.id}", borrower.encode())
        self.loans = self.loans | {loan.id: loan}
        self.end_loans(earlier)

    def end_loans(self, ids: Iterable[str]) -> None:
        for id in ids:
            (self.directory / f"{_LOAN}{id}").unlink(missing_ok=True)
            self.loans = {key: each for key, each in self.loans.items() if key != id}

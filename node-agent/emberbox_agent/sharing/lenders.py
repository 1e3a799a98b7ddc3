"""Where the chunks of a partial image come from: a node that has it whole, or the bucket."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from emberbox_agent.errors import AgentError
from emberbox_agent.settings import Settings
from emberbox_agent.store.chunks import ChunkSource
from emberbox_agent.store.shared import ABOUT, TABLE
from emberbox_agent.transfer.bucket_index import Area
from emberbox_agent.transfer.bucket_reader import PackReader
from emberbox_agent.transfer.peer import Peer
from emberbox_agent.transfer.remote import Older, Remote
from emberbox_api.status import Reason
from emberbox_node.bucket.client import BucketError
from emberbox_node.tickets import ImageTicket, Ticket

T = TypeVar("T")

LenderTicket = Ticket | ImageTicket


@dataclass(frozen=True)
class Lenders:
    settings: Settings
    area: Callable[[str, bytes], Area]

    def open(self, ticket: LenderTicket) -> Remote:
        if isinstance(ticket, Ticket):
            return Peer(ticket, self.settings)
        return _BucketImage(self.area(ticket.namespace, ticket.key), ticket)


def damaged_index(ticket: LenderTicket, error: AgentError) -> str | None:
    """The index in the bucket that this error shows to be damaged."""
    is_damage = error.reason in (Reason.BUCKET_CORRUPT, Reason.CHECKPOINT_CORRUPT)
    return ticket.index if is_damage and isinstance(ticket, ImageTicket) else None


class _BucketImage(PackReader):
    """It answers as a peer would that has no hints."""

    def __init__(self, area: Area, ticket: ImageTicket) -> None:
        super().__init__(area)
        self._ticket = ticket

    async def in_thread(self, work: Callable[[], T]) -> T:
        try:
            return await super().in_thread(work)
        except BucketError as error:
            raise AgentError(error.reason, str(error)) from error

    def small_file(self, name: str) -> bytes:
        ticket = self._ticket
        if name == TABLE:
            return b"".join(each.digest for each in self._index(ticket.index).places(ticket.blob))
        return ticket.record.encode() if name == ABOUT and ticket.record else b""

    def file(self, name: str, older: Older = lambda _: None) -> ChunkSource:
        return self._file(self._ticket.index, self._ticket.blob)

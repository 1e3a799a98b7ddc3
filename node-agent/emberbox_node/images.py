"""How large images are shared. An agent reports its questions, and the operator answers them.

A converted image is known by its table: the digest of the list of its chunks' digests.
"""

from typing import Annotated

from pydantic import Field

from emberbox_api.schema import Model
from emberbox_node.tickets import ImageTicket, ImageUploadTicket, RandomName, Sha256, Ticket

RECORD_LIMIT = 64 << 10


class Held(Model):
    """An image that a node has whole."""

    table: Sha256
    digest: str | None = None
    """None if it has only come with a checkpoint, which gives no right to pull it."""
    has_hints: bool = False
    """Whether the node knows which chunks a start reads."""


class Offer(Model):
    """An image that a sandbox has pulled, and that the bucket may want."""

    digest: str
    repository: str
    table: Sha256
    blob: Sha256
    record: Annotated[str, Field(max_length=RECORD_LIMIT, repr=False)]
    """The agent's own record of it, which only agents read."""


class Uploaded(Model):
    upload: RandomName
    """The id of its ticket."""
    index: RandomName


class Question(Model):
    """It has a table or a digest to look for, an offer, or the end of that offer's upload.

    It stays while the answer is acted on."""

    id: RandomName
    table: Sha256 | None = None
    blob: Sha256 | None = None
    avoid: str | None = None
    """The lender that has just failed."""
    damaged_index: RandomName | None = None
    digest: str | None = None
    repository: str | None = None
    sandbox: str | None = None
    would_convert: bool = False
    """If nobody has it. Other nodes may wait for that."""
    offer: Offer | None = None
    uploaded: Uploaded | None = None
    is_answered: bool = False

    def may_bring(self, table: str) -> bool:
        return self.table == table or bool(self.digest)


class Answer(Model):
    ticket: Ticket | ImageTicket | None = None
    upload: ImageUploadTicket | None = None


class LoanRequest(Model):
    borrower: str
    reference: str | None = None
    """Set if the borrower knows only the digest. It must name a repository that has served the image."""


class Loan(Model):
    """Until it is returned, the lender keeps the image, and cannot be drained."""

    id: RandomName
    table: Sha256
    borrower: str


class ImageReport(Model):
    held: list[Held] = Field(default_factory=list)
    partial: list[Sha256] = Field(default_factory=list)
    questions: list[Question] = Field(default_factory=list)
    loans: list[Loan] = Field(default_factory=list)

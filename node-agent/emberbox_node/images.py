"""How nodes find each other's large images. An agent reports its questions, and the operator answers them.

A converted image is known by its table: the digest of the list of its chunks' digests.
"""

from pydantic import Field

from emberbox_api.schema import Model
from emberbox_node.tickets import RandomName, Sha256, Ticket


class Held(Model):
    """An image that a node has whole."""

    table: Sha256
    digest: str | None = None
    """None if it has only come with a checkpoint, which gives no right to pull it."""
    has_hints: bool = False
    """Whether the node knows which chunks a start reads."""


class Question(Model):
    """Who has this table, or this digest of a sandbox's image? It stays while the answer is acted on."""

    id: RandomName
    table: Sha256 | None = None
    avoid: str | None = None
    """The node that has just failed."""
    digest: str | None = None
    sandbox: str | None = None
    converts_from: str | None = None
    """The repository that it would pull otherwise. Other nodes may wait for that."""
    is_answered: bool = False


class Answer(Model):
    ticket: Ticket | None = None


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

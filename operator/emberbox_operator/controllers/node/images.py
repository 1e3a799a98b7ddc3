"""Answers a node's questions about images, and ends its loans once their borrowers have no more need."""

import logging
import random
from contextlib import suppress

from emberbox_api.sandbox import Sandbox
from emberbox_node.client import AgentCallError
from emberbox_node.images import Answer, Loan, LoanRequest, Question
from emberbox_node.tickets import Ticket
from emberbox_operator.agents.connection import AgentConnection
from emberbox_operator.controllers.common import transit
from emberbox_operator.controllers.common.context import Context
from emberbox_operator.controllers.node import stored_images
from emberbox_operator.runtime.errors import WaitError
from emberbox_operator.runtime.keys import Key

log = logging.getLogger(__name__)

_AGAIN_SECONDS = 5
_LENDERS_TRIED = 3


async def reconcile(ctx: Context, key: Key) -> None:
    if not (agent := ctx.nodes.reachable(key.name)):
        return
    report = agent.inventory.images
    # The node that it waits for may fail, and that reports nothing.
    if report.questions or report.loans:
        ctx.queue.add_within(key, _AGAIN_SECONDS)
    for question in report.questions:
        if question.id in agent.inventory.answered or not ctx.nodes.has_heard_from_all():
            continue
        with suppress(WaitError):
            await _answer(ctx, agent, question)
    for loan in report.loans:
        if await _is_over(ctx, loan):
            await agent.client.return_image(loan)


async def _answer(ctx: Context, agent: AgentConnection, question: Question) -> None:
    asker, answer, holders = agent.client.node, Answer(), []
    if question.uploaded:
        stored_images.commit(ctx, asker, question.uploaded)
    elif question.offer:
        answer = Answer(upload=stored_images.upload_for(ctx, asker, question, question.offer))
    else:
        stored, holders = stored_images.ticket(ctx, asker, question), _holders(ctx, asker, question)
        if not (stored or holders) and _is_being_converted(ctx, asker, question):
            return
        # Nodes answer sooner than the bucket, and have hints.
        answer, holders = (
            Answer(ticket=stored),
            [each for each in holders if not stored or each[0] != question.avoid],
        )
    # Noted before any wait, so that no other node is told to convert it too.
    agent.inventory.answered.add(question.id)
    try:
        lent = await _borrow(ctx, asker, question, holders)
        await agent.client.answer(question.id, Answer(ticket=lent) if lent else answer)
    except AgentCallError:
        agent.inventory.answered.discard(question.id)
        raise


def _holders(ctx: Context, asker: str, question: Question) -> list[tuple[str, str]]:
    """Each node with the table that it has, the best first."""
    found, is_filling = [], question.table in ctx.nodes.agents[asker].inventory.images.partial
    for node, inventory in ctx.nodes.inventories().items():
        is_closing = ctx.nodes.known[node].is_closing
        # Its drain may have returned, so that it can go at any moment.
        if node == asker or (is_closing and not (inventory.is_occupied or is_filling)):
            continue
        for held in inventory.images.held:
            has_digest = held.digest and held.digest == question.digest and _trusts(ctx, asker, node)
            if has_digest or held.table == question.table:
                rank = node == question.avoid, is_closing, not held.has_hints, random.random()
                found.append((rank, (node, held.table)))
    return [holder for _, holder in sorted(found)[:_LENDERS_TRIED]]


def _is_being_converted(ctx: Context, asker: str, question: Question) -> bool:
    return question.would_convert and any(
        other.id in inventory.answered
        and other.would_convert
        and (other.digest, other.repository) == (question.digest, question.repository)
        for node, inventory in ctx.nodes.inventories().items()
        if node != asker and _trusts(ctx, asker, node)
        for other in inventory.images.questions
    )


def _trusts(ctx: Context, asker: str, converter: str) -> bool:
    """A conversion cannot be checked, so it must not come from a node that more sandboxes can get to."""
    return ctx.nodes.known[asker].isolation <= ctx.nodes.known[converter].isolation


async def _borrow(
    ctx: Context, asker: str, question: Question, holders: list[tuple[str, str]]
) -> Ticket | None:
    reference = _image_of(ctx, asker, question.sandbox)
    for node, table in holders:
        if table == question.table or reference:
            request = LoanRequest(borrower=asker, reference=None if table == question.table else reference)
            try:
                grant = await transit.agent_on(ctx, node).client.lend_image(table, request)
            except AgentCallError as error:
                log.info("%s", error)
            else:
                return transit.ticket_for(ctx, node, grant, checkpoint=table)
    return None


def _image_of(ctx: Context, node: str, uid: str | None) -> str | None:
    """From the object, so that a node can ask only for what its own sandboxes name."""
    obj = stored_images.object_on(ctx, node, uid)
    return obj.spec.source.image if isinstance(obj, Sandbox) else None


async def _is_over(ctx: Context, loan: Loan) -> bool:
    if not (agent := ctx.nodes.reachable(loan.borrower)):
        return bool(await ctx.nodes.why_lost(loan.borrower))
    report = agent.inventory.images
    may_be_arriving = any(each.may_bring(loan.table) for each in report.questions)
    return loan.table not in report.partial and not may_be_arriving

"""The operator's requests about images that nodes lend each other."""

from aiohttp import web

from emberbox_agent.lifecycle.node import Node
from emberbox_node.images import Answer, LoanRequest


async def lend(node: Node, request: web.Request) -> web.StreamResponse:
    wish = LoanRequest.model_validate_json(await request.read())
    return web.json_response((await node.deps.exchange.lend(request.match_info["table"], wish)).to_json())


async def take_back(node: Node, request: web.Request) -> web.StreamResponse:
    await node.deps.exchange.take_back(request.match_info["table"], request.match_info["id"])
    return web.json_response({})


async def answer(node: Node, request: web.Request) -> web.StreamResponse:
    given = Answer.model_validate_json(await request.read())
    node.deps.exchange.questions.answer(request.match_info["id"], given)
    return web.json_response({})

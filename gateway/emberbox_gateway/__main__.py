"""The gateway's command line. It finds the API server as kubectl does."""

import argparse
import asyncio
import signal
import ssl
import sys
from contextlib import AsyncExitStack
from pathlib import Path

from yarl import URL

from emberbox_api import telemetry
from emberbox_api.kube import Kube, KubeError
from emberbox_api.tasks import supervised
from emberbox_gateway import public
from emberbox_gateway.agents import Agents
from emberbox_gateway.api_service import ApiService
from emberbox_gateway.auth import HEADER_LIMIT, FrontProxy
from emberbox_gateway.builds import Builds
from emberbox_gateway.context import PublicContext
from emberbox_gateway.e2b.api import Api
from emberbox_gateway.e2b.tenants import Keys
from emberbox_gateway.ingress import tunnels
from emberbox_gateway.ingress.proxy import Proxy
from emberbox_gateway.listener import listening
from emberbox_gateway.moves import Moves
from emberbox_gateway.renewal import Renewer
from emberbox_gateway.sandbox_cache import SandboxCache
from emberbox_gateway.tokens import Tokens
from emberbox_gateway.waking import Waker
from emberbox_node import tls
from emberbox_node.client import agent_session


async def serve(arguments: argparse.Namespace) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)

    async with AsyncExitStack() as stack:
        kube = await stack.enter_async_context(Kube.connect())
        identity = tls.renewing_client_context(arguments.identity, arguments.shared_agent_certificate)
        to_agents = agent_session(identity, arguments.agent_timeout)
        moves = Moves(kube, arguments.wake_timeout)
        agents = Agents(kube, moves, await stack.enter_async_context(to_agents))
        front_proxy, renewer = await FrontProxy.discover(kube), Renewer(kube)
        waker = Waker(kube, renewer, moves, arguments.wake_timeout)
        builds, context = Builds(kube, agents), None
        if url := arguments.public_url:
            tokens = Tokens(arguments.token_key)
            context = PublicContext(
                url, kube, SandboxCache(kube), tokens, agents, builds, waker, renewer, arguments.e2b_domain
            )
            await _open_public_port(stack, context, arguments)
        app = ApiService(kube, front_proxy, agents, builds, waker, renewer, context).application()
        serving = tls.Renewing(arguments.serving, lambda: front_proxy.server_context(arguments.serving))
        await stack.enter_async_context(
            listening(app, arguments.address, arguments.port, serving, max_headers=HEADER_LIMIT)
        )
        await telemetry.serve(arguments.metrics_address, arguments.metrics_port)
        await stopping.wait()


async def _open_public_port(
    stack: AsyncExitStack, context: PublicContext, arguments: argparse.Namespace
) -> None:
    keys = Keys(context.kube, arguments.key_namespace or context.kube.namespace, arguments.wake_timeout)
    for name, informer in (("Sandboxes", context.sandboxes), ("API keys", keys)):
        stack.enter_context(supervised(f"the watch of {name}", informer.run()))
        await informer.has_synced.wait()
    proxy = Proxy(context, await stack.enter_async_context(tunnels.session()), arguments.answer_timeout)
    app = public.application(context, proxy, keys, Api(context, keys, arguments.base_image))
    secure = None
    if directory := arguments.public_certificate:
        secure = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        secure.load_cert_chain(directory / "tls.crt", directory / "tls.key")
    options = {"also_plain": True, "cancel_on_hang_up": True, "auto_decompress": False}
    await stack.enter_async_context(
        listening(app, arguments.address, arguments.public_port, secure, **options)
    )


def _origin(text: str) -> URL:
    url = URL(text)
    if url.scheme not in ("http", "https") or not url.host or url.path_qs != "/":
        raise argparse.ArgumentTypeError("give a URL with no path, such as https://sandboxes.example.com")
    return url.origin()


def main() -> None:
    parser = argparse.ArgumentParser(prog="emberbox-gateway", description="Serves connect.emberbox.dev.")
    add = parser.add_argument
    add("--identity", type=Path, required=True, help="directory of tls.crt, tls.key and ca.crt")
    add("--serving", type=Path, required=True, help="directory of the tls.crt and tls.key to serve")
    add("--address", default="127.0.0.1", help="address to listen on")
    add("--port", type=int, default=8443, help="port to listen on")
    add("--agent-timeout", type=float, default=15, help="seconds to wait for an agent's answer")
    add("--public-url", type=_origin, help="where users reach the public port; with none, it is not opened")
    add("--public-port", type=int, default=8080, help="port for guests and the E2B API, in plain HTTP")
    add("--token-key", type=Path, help="file with the secret that sandboxes' tokens are derived from")
    add("--key-namespace", help="where the E2B API's keys are, if not in the gateway's own namespace")
    add("--base-image", help="what E2B's default templates are built from")
    add("--public-certificate", type=Path, help="directory of tls.crt and tls.key, to speak TLS there too")
    add("--e2b-domain", help="another domain for sandboxes' hosts, which E2B's SDKs are given")
    add("--wake-timeout", type=float, default=120, help="seconds to hold a request while a sandbox starts")
    add("--answer-timeout", type=float, default=300, help="seconds for a guest to begin an HTTP answer")
    add("--shared-agent-certificate", action="store_true", help="all agents have one, which names no node")
    telemetry.add_flags(parser)
    arguments = parser.parse_args()
    if arguments.public_url and not arguments.token_key:
        parser.error("--public-url needs --token-key")
    telemetry.start_logging(arguments.log_format)
    try:
        asyncio.run(serve(arguments))
    except (KubeError, OSError) as error:
        sys.exit(f"emberbox-gateway cannot start: {error}")


if __name__ == "__main__":
    main()

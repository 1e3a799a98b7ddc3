"""Usage: emberbox-agent CONFIG.json [--remove-rules]

With --remove-rules it takes its rules out of the node's firewall, and exits."""

import asyncio
import logging
import os
import resource
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from aiohttp import web
from prometheus_client import REGISTRY
from pydantic import ValidationError

from emberbox_agent.errors import AgentError, SetupError
from emberbox_agent.lifecycle import shutdown
from emberbox_agent.lifecycle.dependencies import Dependencies
from emberbox_agent.lifecycle.node import Node
from emberbox_agent.maintenance import lost_images, schedule, warming, whole_images
from emberbox_agent.maintenance.deny_list import DenyList
from emberbox_agent.maintenance.gauges import Gauges, SandboxGauges
from emberbox_agent.maintenance.store_guard import StoreGuard, end_stand_in
from emberbox_agent.network import firewall
from emberbox_agent.programs import ProgramError
from emberbox_agent.server import app
from emberbox_agent.server.peers import PeerServer
from emberbox_agent.settings import Settings
from emberbox_agent.vmm import process
from emberbox_api import telemetry
from emberbox_api.schema import describe
from emberbox_node import tls
from emberbox_node.bucket.client import BucketError

log = logging.getLogger("emberbox_agent")

# Enough that a few long hashes never keep a record from being saved.
_THREADS = 64


async def serve(settings: Settings) -> None:
    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(_THREADS))
    context = tls.server_context(settings.identity)
    node = Node(await Dependencies.open(settings))
    await node.start()
    guarding = asyncio.create_task(StoreGuard(node).run())
    loop.add_signal_handler(
        signal.SIGTERM, lambda: asyncio.run_coroutine_threadsafe(shutdown.terminate(node), loop)
    )
    deny_list = DenyList(node)
    peers = PeerServer(node.deps.grants, settings.transfers.send_rate).application()
    for application, port, its_context in (
        (peers, settings.peer_port, tls.peer_server_context(settings.identity)),
        (app.create(node, deny_list), settings.port, context),
    ):
        runner = web.AppRunner(application, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, settings.address, port, ssl_context=its_context).start()
    REGISTRY.register(Gauges(node))
    private = telemetry.Private(SandboxGauges(node), settings.metrics_token_file)
    await telemetry.serve(settings.address, settings.metrics_port, private)
    log.info("listening on %s:%d", settings.address, settings.port)
    await asyncio.gather(
        guarding,
        schedule.run(node),
        deny_list.run(),
        whole_images.run(node),
        lost_images.run(node),
        warming.run(node),
        node.deps.launcher.spares.run(node.deps.runtime),
    )


def _report_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
    """`ssl` reports each server name that is not ASCII this way, and a guest chooses those."""
    if unraisable.exc_type is not UnicodeDecodeError:
        log.error("ignored in %r", unraisable.object, exc_info=unraisable.exc_value)


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-") or sys.argv[2:] not in ([], ["--remove-rules"]):
        sys.exit(__doc__)
    os.umask(0o077)
    process.refuse_huge_pages()
    sys.unraisablehook = _report_unraisable
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: shutdown.exit_now())
    try:
        settings = Settings.model_validate_json(Path(sys.argv[1]).read_bytes())
        telemetry.start_logging(settings.log_format)
        if sys.argv[2:]:
            firewall.remove(settings.cgroup_parent)
            asyncio.run(end_stand_in(settings))
        else:
            asyncio.run(serve(settings))
    except ValidationError as error:
        sys.exit(f"emberbox-agent cannot start: in {sys.argv[1]}, {describe(error)}")
    except (SetupError, AgentError, ProgramError, BucketError, OSError) as error:
        sys.exit(f"emberbox-agent cannot start: {error}")


if __name__ == "__main__":
    main()

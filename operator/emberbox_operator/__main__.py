"""The operator's command line. It finds the API server as kubectl does."""

import argparse
import asyncio
import gc
import logging
import os
import signal
import sys
from contextlib import AsyncExitStack, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from pydantic import ValidationError

from emberbox_api import telemetry
from emberbox_api.durations import to_timedelta
from emberbox_api.kube import Kube, KubeError
from emberbox_api.schema import describe
from emberbox_api.tasks import supervised
from emberbox_node import tls
from emberbox_node.bucket.client import BucketError, BucketSettings
from emberbox_node.client import agent_session
from emberbox_operator import metrics
from emberbox_operator.issuer import Issuer
from emberbox_operator.manager import Manager
from emberbox_operator.options import BucketOptions, Options
from emberbox_operator.runtime.informer import Informer
from emberbox_operator.runtime.lease import Lease
from emberbox_operator.scheduling.limits import SETTINGS, Limits


async def serve(arguments: argparse.Namespace, limits: Limits, bucket: BucketOptions | None) -> None:
    is_warm = asyncio.Event()
    await telemetry.serve(arguments.metrics_address, arguments.metrics_port, is_ready=is_warm.is_set)
    async with Kube.connect() as kube, (informer := Informer(kube)).watching():
        leading = asyncio.create_task(_lead(kube, informer, is_warm, arguments, limits, bucket))
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, leading.cancel)
        with suppress(asyncio.CancelledError):
            await leading
        # The Lease is given up, so nothing that is still under way may go on.
        os._exit(0)


async def _lead(
    kube: Kube,
    informer: Informer,
    is_warm: asyncio.Event,
    arguments: argparse.Namespace,
    limits: Limits,
    bucket: BucketOptions | None,
) -> None:
    """Stand by with a full cache, and work once the Lease is ours."""
    await informer.catch_up()
    is_warm.set()
    namespace = arguments.lease_namespace or kube.namespace
    async with Lease(kube, namespace, arguments.lease_seconds).held(), AsyncExitStack() as stack:
        metrics.LEADER.set(1)
        if lifetime := arguments.issue_certificates:
            issuer = Issuer(kube, namespace, arguments.identity, lifetime)
            await issuer.renew(datetime.now(UTC))
            stack.enter_context(supervised("the certificate issuer", issuer.run()))
        to_agents = tls.renewing_client_context(arguments.identity, agents_share_certificate=bool(lifetime))
        options = Options(
            namespace=namespace,
            guard_image=arguments.guard_image,
            moves_per_node=arguments.moves_per_node,
            move_patience=timedelta(seconds=arguments.move_patience),
            agents_share_certificate=bool(lifetime),
            bucket=bucket,
        )
        async with agent_session(to_agents, arguments.agent_timeout) as agents:
            with supervised("the reconciling", Manager(kube, informer, agents, limits, options).run()):
                await asyncio.Future()


def _bucket_options(arguments: argparse.Namespace) -> BucketOptions | None:
    if not arguments.bucket:
        return None
    if not (arguments.root_key and arguments.bucket_grace):
        raise ValueError("--bucket needs a --root-key, and a --bucket-grace above 0")
    settings = BucketSettings.model_validate_json(arguments.bucket)
    return BucketOptions(settings, arguments.root_key, arguments.bucket_grace, arguments.programs)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="emberbox-operator", description="Reconciles Sandboxes and Emberbox's other kinds."
    )
    parser.add_argument(
        "--identity", type=Path, required=True, help="directory of tls.crt, tls.key and ca.crt"
    )
    parser.add_argument(
        "--agent-timeout", type=float, default=15, help="seconds to wait for an agent's answer"
    )
    parser.add_argument("--lease-namespace", help="for the Lease and guard pods, if not this pod's")
    parser.add_argument(
        "--lease-seconds", type=int, default=15, help="how long a standby waits for a silent holder"
    )
    parser.add_argument("--guard-image", default="emberbox", help="for guard pods; it must have `sleep`")
    parser.add_argument(
        "--moves-per-node", type=int, default=4, help="how many sandboxes leave a node at once"
    )
    parser.add_argument(
        "--move-patience", type=float, default=120, help="seconds for which a failing move is still tried"
    )
    parser.add_argument("--default-ttl", help="the duration of a sandbox that has no ttl, such as 1h")
    parser.add_argument("--max-ttl", help="how far ahead any deadline may be")
    parser.add_argument("--max-cpu", help="the CPUs that each namespace may run")
    parser.add_argument("--max-memory", help="the memory that each namespace may run, such as 64Gi")
    parser.add_argument("--max-disk", help="the writable disks that each namespace may have, such as 1Ti")
    parser.add_argument(
        "--issue-certificates",
        type=to_timedelta,
        metavar="LIFETIME",
        help="keep everyone's certificates in Secrets, and its own in --identity",
    )
    parser.add_argument("--bucket", metavar="JSON", help="as the node agent's setting `bucket`")
    parser.add_argument("--root-key", type=Path, help="the file of the bucket's root keys, one to a line")
    parser.add_argument(
        "--bucket-grace", type=to_timedelta, default="24h", help="how long unneeded data stays in the bucket"
    )
    parser.add_argument("--programs", type=Path, help="directory of this release's firecracker and jailer")
    telemetry.add_flags(parser)
    arguments = parser.parse_args()
    try:
        given = {name: text for name in SETTINGS if (text := getattr(arguments, name)) is not None}
        limits = Limits(**{name: SETTINGS[name][1](text) for name, text in given.items()})
        bucket = _bucket_options(arguments)
    except ValidationError as error:
        parser.error(f"--bucket: {describe(error)}")
    except ValueError as error:
        parser.error(str(error))
    for name in ("lease_seconds", "agent_timeout", "moves_per_node", "move_patience"):
        if getattr(arguments, name) <= 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0")
    telemetry.start_logging(arguments.log_format)
    # As a pod's first process it would otherwise ignore this while it starts.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    # Nearly all that it allocates is JSON, which has no cycles for the collector to find.
    gc.set_threshold(20_000, 20, 100)
    # kopf would log a line for each event that it hands over.
    logging.getLogger("kopf.objects").setLevel(logging.WARNING)
    try:
        asyncio.run(serve(arguments, limits, bucket))
    except (KubeError, BucketError, OSError) as error:
        sys.exit(f"emberbox-operator cannot start: {error}")


if __name__ == "__main__":
    main()

"""The `emberbox` command."""

import asyncio
import os
import shlex
import signal
import sys
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from emberbox import Config, Credential, EmberboxError
from emberbox.credentials import FLAG_FORM
from emberbox_api.kube import Kube, KubeError
from emberbox_api.names import SYSTEM_NAMESPACE
from emberbox_local.cluster import Cluster
from emberbox_local.demo import Demo
from emberbox_local.doctor import Finding, check_cluster
from emberbox_local.home import home, locked
from emberbox_local.shell import LocalError, say
from emberbox_node import requirements

_SYSTEM_BUNDLE = Path("/etc/ssl/certs/ca-certificates.crt")
_BUNDLE_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")

app = typer.Typer(
    help="Run an Emberbox cluster on this machine. It lives in $EMBERBOX_HOME, or ~/.emberbox.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print("emberbox", metadata.version("emberbox"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def _cluster() -> Cluster:
    return Cluster(home() / "cluster")


@app.command()
def demo() -> None:
    """Pause, fork and resume a sandbox on a throwaway cluster, and check each step."""
    cluster = Cluster(home() / "demo/cluster")
    with locked(cluster.dir.path.parent):
        cluster.down(purge=True)
        try:
            cluster.up(offline=True)
            Demo(cluster).run()
        except BaseException:
            cluster.down(pause=False)
            say(f"The demo's logs are in {cluster.dir.path / 'logs'}")
            raise
        cluster.down(purge=True)


@app.command()
def up(
    nodes: Annotated[
        int | None,
        typer.Option(min=1, max=16, help="How many nodes. By default 1, or as many as last time."),
    ] = None,
    offline: Annotated[
        bool, typer.Option("--offline", help="Let emulated nodes reach the local registry and nothing else.")
    ] = False,
    bucket: Annotated[
        bool, typer.Option("--bucket", help="Keep paused sandboxes in a local S3 server too, from now on.")
    ] = False,
    no_e2b: Annotated[
        bool, typer.Option("--no-e2b", help="Save the minutes that E2B's default templates take.")
    ] = False,
) -> None:
    """Start the cluster, and resume the sandboxes that were running."""
    _cluster().up(nodes, offline, bucket, e2b=not no_e2b)
    if not no_e2b:
        _cluster().build_templates()
    say('To use it, run: eval "$(emberbox env)"')


@app.command()
def down(
    purge: Annotated[
        bool, typer.Option("--purge", help="Delete the cluster and every sandbox in it.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Stop even if a sandbox cannot be paused.")] = False,
) -> None:
    """Pause the running sandboxes, and stop the cluster."""
    _cluster().down(purge=purge, force=force)
    say("The cluster is deleted." if purge else "The cluster is down.")


@app.command()
def env() -> None:
    """Print the variables that point kubectl and E2B's SDKs at the cluster: eval "$(emberbox env)"."""
    cluster_dir, plane = _cluster().dir, _cluster().control_plane
    if not cluster_dir.kubeconfig.exists():
        raise LocalError(f"there is no cluster in {home()}: run `emberbox up`")
    print(f"export KUBECONFIG={shlex.quote(str(cluster_dir.kubeconfig))}")
    print(f'export PATH={shlex.quote(str(cluster_dir.bin))}:"$PATH"')
    if plane.api_key_file.exists():
        print("export", *(f"E2B_{each}_URL={plane.public_url}" for each in ("API", "SANDBOX", "VOLUME_API")))
        print(f"export E2B_API_KEY={plane.api_key_file.read_text()}")
    if plane.public_authority.exists():
        # Outside the cluster's directory, since a shell goes on using it after `down --purge`.
        (bundle := home() / "ca-bundle.crt").write_bytes(
            _SYSTEM_BUNDLE.read_bytes() + plane.public_authority.read_bytes()
        )
        for name in _BUNDLE_VARIABLES:
            # A bundle that the user has chosen stays.
            if os.environ.get(name, "") in ("", str(_SYSTEM_BUNDLE)):
                print(f"export {name}={shlex.quote(str(bundle))}")


@app.command()
def mcp(
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", help="If not the context's namespace.")
    ] = None,
    context: Annotated[str | None, typer.Option(help="The kubeconfig context.")] = None,
    kubeconfig: Annotated[str | None, typer.Option(help="The kubeconfig file.")] = None,
    credential: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELDS", help=f"One that the model may give to its sandboxes: {FLAG_FORM}."),
    ] = None,
) -> None:
    """Serve one namespace of your kubeconfig's cluster to an MCP client, on stdin and stdout."""
    from emberbox.mcp_server import server

    try:
        offered = list(map(Credential.from_flag, credential or ()))
    except EmberboxError as error:
        raise LocalError(str(error)) from error
    server(Config(namespace=namespace, context=context, kubeconfig=kubeconfig), offered).run()


@app.command()
def load(
    archive: Annotated[Path, typer.Argument(help="A docker or OCI archive of one image.")],
    name: Annotated[str, typer.Argument(help="Its name, such as app or app:v1.")],
) -> None:
    """Add an image to the cluster's registry, as emberbox.local/NAME."""
    print(_cluster().registry.load(archive, name))


@app.command()
def doctor(
    node: Annotated[bool, typer.Option("--node", help="Check whether this machine can be a node.")] = False,
    namespace: Annotated[
        str, typer.Option("--namespace", "-n", help="Emberbox's namespace.")
    ] = SYSTEM_NAMESPACE,
    kubeconfig: Annotated[str | None, typer.Option(help="The kubeconfig file.")] = None,
    context: Annotated[str | None, typer.Option(help="The kubeconfig context.")] = None,
) -> None:
    """Check the cluster of your kubeconfig, or this machine, and say what to fix."""

    async def run_checks() -> list[Finding]:
        async with Kube.connect(kubeconfig, context) as kube:
            return [finding async for finding in check_cluster(kube, namespace)]

    findings = (
        [*requirements.check(), *requirements.check_for_a_pool()] if node else asyncio.run(run_checks())
    )
    for what, problem in findings:
        print(f"FAIL {what}: {problem}" if problem else f"ok   {what}")
    raise typer.Exit(any(problem for _, problem in findings))


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        app()
    except (LocalError, KubeError, OSError) as error:
        sys.exit(f"error: {error}")

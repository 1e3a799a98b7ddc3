"""Where the API server is, and who we are there, found as kubectl finds them.

The official library takes most of a second to import, lets the last file's context win, ignores `as`, renews
no token and carries on without a login when a credential plugin fails. So it only serves auth providers.
"""

import asyncio
import base64
import json
import math
import os
import ssl
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from urllib.parse import quote

import yaml
from yarl import URL

from emberbox_api.proxies import proxy_for

_DEFAULT_FILE = "~/.kube/config"
_POD_TOKEN = Path("/var/run/secrets/kubernetes.io/serviceaccount/token")
_REREAD_SECONDS = 60
_EXPIRY_MARGIN_SECONDS = 10
_PLUGIN_SECONDS = 600


class LoginError(Exception):
    pass


class _Context(NamedTuple):
    paths: str
    name: str


@dataclass(frozen=True)
class Login:
    context: _Context | None
    """None for a pod's service account."""
    host: str
    namespace: str
    tls: ssl.SSLContext
    server_name: str | None
    proxy: URL | None = field(repr=False)
    headers: list[tuple[str, str]] = field(repr=False)
    renew_at: float


class _Entry(NamedTuple):
    fields: dict[str, Any]
    file: Path

    def content(self, name: str) -> bytes | None:
        """Read a field that is given either in base64, or as a path relative to this entry's file."""
        if data := self.fields.get(f"{name}-data"):
            return base64.b64decode(data)
        return (self.file.parent / path).read_bytes() if (path := self.fields.get(name)) else None


async def log_in(kubeconfig: str | None, context: str | None) -> Login:
    """Use the first of `kubeconfig`, $KUBECONFIG and ~/.kube/config, or the pod if that has no cluster."""
    paths = kubeconfig or os.environ.get("KUBECONFIG") or _DEFAULT_FILE
    with _errors_of(f"the kubeconfig ({paths})"):
        files = _Files(paths)
        context = context or files.current_context()
        if not files.contents and (kubeconfig or context or not _is_in_pod()):
            raise LoginError("there is no such file")
        chosen = files.find("context", context).fields if context else {}
        if context and chosen.get("cluster"):
            return await _from_files(files, _Context(paths, context))
        if not _is_in_pod():
            raise LoginError(
                f"its context {context} has no cluster" if context else "it has no current context"
            )
    return await _as_pod(chosen.get("namespace"))


async def renew(login: Login) -> Login:
    """Log in again with the same context, so that `kubectl config use-context` cannot switch clusters."""
    if not login.context:
        return await _as_pod(login.namespace)
    with _errors_of(f"the kubeconfig ({login.context.paths})"):
        return await _from_files(_Files(login.context.paths), login.context)


@contextmanager
def _errors_of(source: str) -> Iterator[None]:
    try:
        yield
    # A malformed file raises whatever its first use does.
    except Exception as error:
        why = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise LoginError(f"cannot use {source}: {why or 'timed out'}") from error


class _Files:
    """The kubeconfigs that exist. The first to define a name wins."""

    def __init__(self, paths: str) -> None:
        self.contents: dict[Path, dict[str, Any]] = {}
        for path in paths.split(os.pathsep):
            # A pod's user may have no home, or one that it may not enter.
            with suppress(RuntimeError, PermissionError):
                if (file := Path(path).expanduser()).is_file():
                    self.contents[file] = {}
        for file in self.contents:
            self.contents[file] = yaml.safe_load(file.read_bytes()) or {}

    def current_context(self) -> str | None:
        return next(filter(None, (each.get("current-context") for each in self.contents.values())), None)

    def find(self, kind: str, name: str) -> _Entry:
        for file, content in self.contents.items():
            for each in content.get(f"{kind}s") or ():
                if each["name"] == name:
                    return _Entry(each.get(kind) or {}, file)
        raise LoginError(f"it has no {kind} {name}")


def _is_in_pod() -> bool:
    has_server = os.environ.get("KUBERNETES_SERVICE_HOST") and os.environ.get("KUBERNETES_SERVICE_PORT")
    return bool(has_server) and _POD_TOKEN.exists()


def _default_namespace() -> str:
    """Return `default`, or in a pod that pod's namespace, even with a kubeconfig."""
    if _is_in_pod():
        with suppress(OSError):
            return os.environ.get("POD_NAMESPACE") or _POD_TOKEN.with_name("namespace").read_text().strip()
    return "default"


async def _as_pod(namespace: str | None) -> Login:
    with _errors_of("this pod's service account"):
        host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
        server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
        cluster = _Entry({"server": server, "certificate-authority": "ca.crt"}, _POD_TOKEN)
        return await _login(None, namespace, cluster, _Entry({"tokenFile": _POD_TOKEN.name}, _POD_TOKEN))


async def _from_files(files: _Files, context: _Context) -> Login:
    chosen, file = files.find("context", context.name)
    user = files.find("user", chosen["user"]) if chosen.get("user") else _Entry({}, file)
    if "auth-provider" in user.fields:
        user.fields["token"] = await _auth_provider_token(*context)
    return await _login(context, chosen.get("namespace"), files.find("cluster", chosen["cluster"]), user)


async def _auth_provider_token(paths: str, context: str) -> str:
    from kubernetes.aio.config.kube_config import KubeConfigLoader, KubeConfigMerger

    files = KubeConfigMerger(paths)
    loader = KubeConfigLoader(files.config, context, config_persister=lambda _: files.save_changes())
    await loader.load_and_set(found := SimpleNamespace(api_key={}))
    return str(found.api_key["BearerToken"]).removeprefix("Bearer ")


async def _run_plugin(
    plugin: dict[str, Any], directory: Path, cluster: dict[str, Any]
) -> tuple[dict[str, str], float]:
    """Return its answer as the fields of a kubeconfig's user, and when to ask again."""
    is_interactive = plugin.get("interactiveMode") != "Never" and os.isatty(0) and sys.stderr.isatty()
    spec: dict[str, Any] = {"interactive": is_interactive}
    if plugin.get("provideClusterInfo"):
        extensions = {each["name"]: each.get("extension") for each in cluster.get("extensions") or ()}
        spec["cluster"] = {key: value for key, value in cluster.items() if key != "extensions"}
        spec["cluster"]["config"] = extensions.get("client.authentication.k8s.io/exec")
    exec_info = {"apiVersion": plugin["apiVersion"], "kind": "ExecCredential", "spec": spec}
    env = os.environ | {each["name"]: each["value"] for each in plugin.get("env") or ()}
    command = plugin["command"]
    try:
        process = await asyncio.create_subprocess_exec(
            directory.absolute() / command if os.sep in command else command,
            *plugin.get("args") or (),
            env=env | {"KUBERNETES_EXEC_INFO": json.dumps(exec_info)},
            stdin=None if is_interactive else asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
        )
    except OSError as error:
        hint = plugin.get("installHint", "")
        raise LoginError(f"cannot run the credential plugin {command}: {error.strerror}. {hint}") from error
    try:
        output, _ = await asyncio.wait_for(process.communicate(), _PLUGIN_SECONDS)
    finally:
        if process.returncode is None:
            process.kill()
    if process.returncode:
        raise LoginError(f"the credential plugin {command} exited with {process.returncode}")
    status = json.loads(output).get("status") or {}
    fields = {"token": status["token"]} if status.get("token") else {}
    for theirs, ours in (
        ("clientCertificateData", "client-certificate-data"),
        ("clientKeyData", "client-key-data"),
    ):
        if status.get(theirs):
            fields[ours] = base64.b64encode(status[theirs].encode()).decode()
    if not fields:
        raise LoginError(f"the credential plugin {command} gave neither a token nor a certificate")
    expiry = status.get("expirationTimestamp")
    return fields, datetime.fromisoformat(expiry).timestamp() - _EXPIRY_MARGIN_SECONDS if expiry else math.inf


async def _login(context: _Context | None, namespace: str | None, cluster: _Entry, user: _Entry) -> Login:
    fields = user.fields
    renew_at = time.time() + _REREAD_SECONDS if fields.keys() & {"tokenFile", "auth-provider"} else math.inf
    if plugin := fields.get("exec"):
        credentials, renew_at = await _run_plugin(plugin, user.file.parent, cluster.fields)
        fields |= credentials
    token = (user.content("tokenFile") or b"").decode().strip() or fields.get("token")
    password = base64.b64encode(f"{fields.get('username')}:{fields.get('password')}".encode()).decode()
    headers = [
        ("Authorization", f"Bearer {token}" if token else fields.get("username") and f"Basic {password}"),
        ("Impersonate-User", fields.get("as")),
        ("Impersonate-Uid", fields.get("as-uid")),
        *(("Impersonate-Group", group) for group in fields.get("as-groups") or ()),
    ]
    for key, values in (fields.get("as-user-extra") or {}).items():
        headers += [(f"Impersonate-Extra-{quote(key, safe='')}", value) for value in values]
    return Login(
        context=context,
        host=cluster.fields["server"].rstrip("/"),
        namespace=namespace or _default_namespace(),
        tls=_tls(cluster, user),
        server_name=cluster.fields.get("tls-server-name"),
        proxy=proxy_for(cluster.fields["server"], cluster.fields.get("proxy-url")),
        headers=[(name, value.strip()) for name, value in headers if value],
        renew_at=renew_at,
    )


def _tls(cluster: _Entry, user: _Entry) -> ssl.SSLContext:
    authority = cluster.content("certificate-authority")
    tls = ssl.create_default_context(cadata=authority.decode("ascii", "ignore") if authority else None)
    # Many clusters' certificates lack extensions that Python 3.13 asks for and kubectl does not.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    # The cluster's authority may be an intermediate, whose root we are not given.
    tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if cluster.fields.get("insecure-skip-tls-verify"):
        tls.check_hostname = False
        tls.verify_mode = ssl.CERT_NONE
    if certificate := user.content("client-certificate"):
        with tempfile.NamedTemporaryFile(buffering=0) as both:
            both.write(certificate + b"\n" + (user.content("client-key") or b""))
            tls.load_cert_chain(both.name)
    return tls

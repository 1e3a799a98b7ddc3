"""One sandbox's dealings with a registry.

Docker Hub counts each GET of a manifest against a small quota, and no HEAD. So a HEAD finds the digest and
proves access, and a manifest is fetched only for an image that the node lacks. skopeo downloads that.
"""

import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from emberbox_agent import programs
from emberbox_agent.images import dialer, oci
from emberbox_agent.images.errors import PullError, RateLimitedError
from emberbox_agent.images.logins import Login, fingerprint
from emberbox_agent.images.manifests import PROOF_SECONDS, Manifests, Memory, Shown
from emberbox_agent.images.proxy import Proxy
from emberbox_agent.images.reference import Reference
from emberbox_agent.images.routes import Routes, Source

_INHERITED = ("PATH", "SSL_CERT_FILE", "SSL_CERT_DIR")
_ANSWER_LIMIT = 600
_KEPT_BYTES, _KEPT_SECONDS = 64 << 10, 3600
_TOO_MANY_REQUESTS = r"(?i)too ?many ?requests|\b(status|code)\W+(from registry )?429\b|StatusCode: 429"
# umoci 0.4 reads no zstd. Layers that are in gzip already pass through as they are.
_AS_GZIP = ("--dest-compress-format=gzip", "--dest-compress-level=1")


@dataclass(frozen=True)
class Found:
    """An image whose manifest the registry has lately shown to this login, or to anyone."""

    repository: str
    digest: str
    login: Login | None

    @property
    def reference(self) -> Reference:
        return Reference(self.repository, "", self.digest)


class Registry:
    def __init__(
        self, registries_conf: Path | None, routes: Routes, proxy: Proxy, manifests: Manifests, memory: Memory
    ) -> None:
        self.proxy = proxy
        self._routes = routes
        self._manifests = manifests
        self._memory = memory
        self._options: list[str | Path] = ["--insecure-policy"]
        if registries_conf:
            self._options += ["--registries-conf", registries_conf]

    async def find(self, reference: Reference, logins: Sequence[Login]) -> Found:
        """With each login in turn, and then with none, since a stale one must not hide a public image."""
        repository, to_try = reference.repository, (*logins, None)
        # Never for a tag, which may have been pushed a moment ago.
        for login in to_try:
            if reference.digest and self._memory.proofs.get(
                (repository, reference.digest, fingerprint(login))
            ):
                return Found(repository, reference.digest, login)
        waits, failures = [], []
        for login in to_try:
            try:
                if shown := await self._manifests.ask(
                    self._routes.sources(reference), reference, login, "HEAD"
                ):
                    return self._proved(repository, shown, login)
            except RateLimitedError as error:
                waits.append(error)
        for login in () if waits else to_try:
            try:
                return self._proved(repository, await self._inspect(reference, login), login)
            except RateLimitedError as error:
                waits.append(error)
            except PullError as error:
                failures.append(str(error))
        if waits:
            raise min(waits, key=lambda each: each.until)
        why = "; ".join(dict.fromkeys(failures))
        if re.search("unauthorized|denied|authentication required", why):
            tried = "No login in its imagePullSecrets was accepted"
            why += f". {tried if logins else 'If it is private, give a login for it in imagePullSecrets'}"
        raise PullError(why)

    async def for_this_platform(self, found: Found) -> tuple[Found, oci.Manifest]:
        """The image itself, if what was found is an index."""
        if (manifest := await self._manifest(found)).manifests is None:
            return found, manifest
        chosen = replace(found, digest=manifest.choose())
        if (manifest := await self._manifest(chosen)).manifests is not None:
            raise PullError("it is an index of indexes, which is not supported")
        return chosen, manifest

    async def download(self, found: Found, layout: Path, watcher: programs.Watcher) -> None:
        """Write the image as an OCI layout. skopeo checks each part against its digest."""
        copy = ("copy", "--quiet", "--remove-signatures", *_AS_GZIP)
        # By way of a descriptor, because skopeo would split a path at a colon.
        directory = os.open(layout, os.O_RDONLY | os.O_CLOEXEC)
        try:
            target = f"oci:/proc/self/fd/{directory}/.:{oci.LAYOUT_TAG}"
            arguments = [*copy, f"docker://{found.reference}", target]
            await self._skopeo(found.reference, arguments, "--src-", found.login, [directory], watcher)
        except RateLimitedError:
            # The next try then begins with a GET of our own, which can read Retry-After.
            self._memory.contents.drop((found.repository, found.digest))
            raise
        finally:
            os.close(directory)

    def _proved(self, repository: str, shown: Shown, login: Login | None) -> Found:
        self._memory.proofs.put((repository, shown.digest, fingerprint(login)), True, PROOF_SECONDS)
        self._keep(repository, shown)
        return Found(repository, shown.digest, login)

    def _keep(self, repository: str, shown: Shown) -> None:
        """So that an image that is refused for what its manifest says costs no GET at each retry."""
        if shown.content and len(shown.content) <= _KEPT_BYTES:
            self._memory.contents.put((repository, shown.digest), shown.content, _KEPT_SECONDS)

    async def _manifest(self, found: Found) -> oci.Manifest:
        reference, login = found.reference, found.login
        content = self._memory.contents.get((found.repository, found.digest))
        # While the registry is to be left alone, only a mirror's answer may lead to a download.
        if not content or self._memory.limits.in_force(*self._origin(reference, login), "GET"):
            shown = await self._manifests.ask(self._routes.sources(reference), reference, login, "GET")
            self._keep(found.repository, shown := shown or await self._inspect(reference, login))
            content = shown.content
        return oci.Manifest.parse(content or b"")

    async def _inspect(self, reference: Reference, login: Login | None) -> Shown:
        if wait := self._memory.limits.in_force(*self._origin(reference, login), "GET"):
            raise wait
        content = await self._skopeo(reference, ["inspect", "--raw", f"docker://{reference}"], "--", login)
        algorithm = (reference.digest or "sha256").partition(":")[0]
        digest = f"{algorithm}:{hashlib.new(algorithm, content).hexdigest()}"
        if reference.digest not in (None, digest):
            raise PullError(f"the registry sent a manifest that does not match {reference.digest}")
        return Shown(digest, content)

    def _origin(self, reference: Reference, login: Login | None) -> tuple[str, Login | None]:
        """The repository at its own location, and the login if it goes there."""
        origin = Source(self._routes.places(reference.repository)[0], insecure=False)
        return origin.repository, origin.own(login)

    async def _skopeo(
        self,
        reference: Reference,
        arguments: Sequence[str],
        flag_prefix: str,
        login: Login | None,
        fds: Sequence[int] = (),
        watcher: programs.Watcher | None = None,
    ) -> bytes:
        # With root's home or environment, any tenant could pull with whatever login root has on this node.
        environment = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        environment |= {"HOME": "/nonexistent", "HTTP_PROXY": self.proxy.url, "HTTPS_PROXY": self.proxy.url}
        self.proxy.failures.clear()
        with os.fdopen(os.memfd_create("auth"), "wb") as auth:
            auth.write(login.auth_file() if login else b"")
            auth.flush()
            flag = f"authfile=/proc/self/fd/{auth.fileno()}" if login else "no-creds"
            command = (*self.proxy.entry, "skopeo", *self._options, *arguments, flag_prefix + flag)
            try:
                return await programs.run(
                    *command, env=environment, pass_fds=[auth.fileno(), *fds], watcher=watcher
                )
            except programs.ProgramError as error:
                complaint = error.complaint
        # Raised out here, so that no traceback leads to the complaint as it came.
        if re.search(_TOO_MANY_REQUESTS, complaint):
            raise self._memory.limits.note(*self._origin(reference, login), "GET", header="")
        raise PullError(self._explain(complaint, login))

    def _explain(self, complaint: str, login: Login | None) -> str:
        reasons = list(self.proxy.failures.values())
        # skopeo dialled it inside its own namespace, where only listed registries have a socket.
        if direct := re.search(r"dial tcp ((127\.[.0-9]+|\[::1\]):\d+): connect", complaint):
            reasons.append(dialer.refusal(direct[1], "a loopback address"))
        if answer := re.search(r'level=fatal msg="(.*)"', complaint):
            complaint = answer[1]
        complaint = login.hidden_in(complaint) if login else complaint
        complaint = re.sub(r'\\+"', '"', complaint).replace("\\n", " ")
        # Whatever went wrong, skopeo begins by blaming the name.
        complaint = re.sub(r'^(Error parsing image name "[^"]*"|initializing source \S*): ', "", complaint)
        # A URL that we were redirected to can be signed.
        complaint = re.sub(r'(https?://[^\s"?]{1,2000})\?[^\s"]*', r"\1", complaint)
        why = "; ".join(reasons)
        why = f"{why} ({complaint[:_ANSWER_LIMIT]})" if why else complaint[:_ANSWER_LIMIT]
        return login.hidden_in(why) if login and reasons else why

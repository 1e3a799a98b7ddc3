"""Resolves and downloads one image for one sandbox.

Docker Hub counts each GET of a manifest against a small quota, but no HEAD. So a HEAD finds the digest and
proves access, and the manifest is fetched only if the node lacks the image. skopeo then downloads it.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from emberbox_agent import programs
from emberbox_agent.images import dialer, oci
from emberbox_agent.images.errors import PullError, RateLimitedError
from emberbox_agent.images.logins import Login, fingerprint
from emberbox_agent.images.manifests import AUTH_SECONDS, ManifestClient, RawManifest, RegistryCache
from emberbox_agent.images.proxy import Proxy
from emberbox_agent.images.reference import Reference
from emberbox_agent.images.registries_conf import PullSource, RegistriesConf
from emberbox_agent.store import durable

_INHERITED_ENV = ("PATH", "SSL_CERT_FILE", "SSL_CERT_DIR")
_MESSAGE_LIMIT = 600
_CACHED_BYTES, _CACHED_SECONDS = 64 << 10, 3600
_TOO_MANY_REQUESTS = r"(?i)too ?many ?requests|\b(status|code)\W+(from registry )?429\b|StatusCode: 429"
# The conversion reads only gzip. Layers that are already gzip pass through unchanged.
_AS_GZIP = ("--dest-compress-format=gzip", "--dest-compress-level=1")


@dataclass(frozen=True)
class ResolvedImage:
    """An image whose manifest this login has recently read. No login means that it is public."""

    repository: str
    digest: str
    login: Login | None

    @property
    def reference(self) -> Reference:
        return Reference(self.repository, "", self.digest)


class RegistryClient:
    def __init__(
        self, conf: RegistriesConf, proxy: Proxy, manifests: ManifestClient, cache: RegistryCache
    ) -> None:
        self.proxy = proxy
        self._conf = conf
        self._manifests = manifests
        self._cache = cache
        self._options: list[str | Path] = ["--insecure-policy"]
        if conf.path:
            self._options += ["--registries-conf", conf.path]

    async def resolve(self, reference: Reference, logins: Sequence[Login]) -> ResolvedImage:
        """Find the digest. Try each login and then none, since a stale login must not hide a public image."""
        repository, candidates = reference.repository, (*logins, None)
        # A tag is never answered from the cache, since it may have just been pushed.
        if digest := reference.digest:
            for login in candidates:
                if self._cache.authorized.get((repository, digest, fingerprint(login))):
                    return ResolvedImage(repository, digest, login)
        sources, rate_limited, failures = self._conf.sources(reference), [], []
        for login in candidates:
            try:
                if raw := await self._manifests.fetch(sources, reference, login, "HEAD"):
                    return self._record_access(repository, raw, login)
            except RateLimitedError as error:
                rate_limited.append(error)
        for login in () if rate_limited else candidates:
            try:
                return self._record_access(repository, await self._inspect(reference, login), login)
            except RateLimitedError as error:
                rate_limited.append(error)
            except PullError as error:
                failures.append(str(error))
        if rate_limited:
            raise min(rate_limited, key=lambda each: each.until)
        why = "; ".join(dict.fromkeys(failures))
        if re.search("unauthorized|denied|authentication required", why):
            tried = "No login in its imagePullSecrets was accepted"
            why += f". {tried if logins else 'If it is private, give a login for it in imagePullSecrets'}"
        raise PullError(why)

    async def for_this_platform(self, resolved: ResolvedImage) -> tuple[ResolvedImage, oci.Manifest]:
        """Return the image and its manifest. From an index, pick the one for this platform."""
        if (manifest := await self._manifest(resolved)).manifests is None:
            return resolved, manifest
        chosen = replace(resolved, digest=manifest.digest_for_platform())
        if (manifest := await self._manifest(chosen)).manifests is not None:
            raise PullError("it is an index of indexes, which is not supported")
        return chosen, manifest

    async def download(self, resolved: ResolvedImage, layout: Path, watcher: programs.Watcher) -> None:
        """Write the image as an OCI layout. skopeo checks each part against its digest."""
        copy = ("copy", "--quiet", "--remove-signatures", *_AS_GZIP)
        try:
            # Pass a descriptor, because skopeo would split a path at a colon.
            with durable.opened(layout, os.O_RDONLY) as fd:
                target = f"oci:/proc/self/fd/{fd}/.:{oci.LAYOUT_TAG}"
                arguments = [*copy, f"docker://{resolved.reference}", target]
                await self._skopeo(resolved.reference, arguments, "--src-", resolved.login, [fd], watcher)
        except RateLimitedError:
            # Make the retry start with our own GET, which can read Retry-After.
            self._cache.manifests.drop((resolved.repository, resolved.digest))
            raise

    def _record_access(self, repository: str, raw: RawManifest, login: Login | None) -> ResolvedImage:
        self._cache.authorized.put((repository, raw.digest, fingerprint(login)), True, AUTH_SECONDS)
        self._cache_manifest(repository, raw)
        return ResolvedImage(repository, raw.digest, login)

    def _cache_manifest(self, repository: str, raw: RawManifest) -> None:
        """Cache the manifest, so that retrying an image that was refused for its manifest costs no GET."""
        if raw.content and len(raw.content) <= _CACHED_BYTES:
            self._cache.manifests.put((repository, raw.digest), raw.content, _CACHED_SECONDS)

    async def _manifest(self, resolved: ResolvedImage) -> oci.Manifest:
        reference, login = resolved.reference, resolved.login
        content = self._cache.manifests.get((resolved.repository, resolved.digest))
        # While the registry is rate limited, download only if a mirror returns the manifest.
        if not content or self._cache.limits.current(*self._primary(reference, login), "GET"):
            raw = await self._manifests.fetch(self._conf.sources(reference), reference, login, "GET")
            self._cache_manifest(resolved.repository, raw := raw or await self._inspect(reference, login))
            content = raw.content
        return oci.Manifest.parse(content or b"")

    async def _inspect(self, reference: Reference, login: Login | None) -> RawManifest:
        if limit := self._cache.limits.current(*self._primary(reference, login), "GET"):
            raise limit
        content = await self._skopeo(reference, ["inspect", "--raw", f"docker://{reference}"], "--", login)
        digest = reference.digest_of(content)
        if reference.digest not in (None, digest):
            raise PullError(f"the registry sent a manifest that does not match {reference.digest}")
        return RawManifest(digest, content)

    def _primary(self, reference: Reference, login: Login | None) -> tuple[str, Login | None]:
        """Return the repository's primary location, and the login if it is for that host."""
        primary = PullSource(self._conf.locations(reference.repository)[0], insecure=False)
        return primary.repository, primary.filter_login(login)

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
        environment = {name: os.environ[name] for name in _INHERITED_ENV if name in os.environ}
        environment |= {"HOME": "/nonexistent", "HTTP_PROXY": self.proxy.url, "HTTPS_PROXY": self.proxy.url}
        self.proxy.failures.clear()
        with os.fdopen(os.memfd_create("auth"), "wb") as auth:
            auth.write(login.auth_file() if login else b"")
            auth.flush()
            flag = f"authfile=/proc/self/fd/{auth.fileno()}" if login else "no-creds"
            command = (*self.proxy.command_prefix, "skopeo", *self._options, *arguments, flag_prefix + flag)
            try:
                return await programs.run(
                    *command, env=environment, pass_fds=[auth.fileno(), *fds], watcher=watcher
                )
            except programs.ProgramError as error:
                stderr = error.stderr
        # Raise outside the handler, so that no traceback carries the unredacted stderr.
        if re.search(_TOO_MANY_REQUESTS, stderr):
            raise self._cache.limits.record(*self._primary(reference, login), "GET", header="")
        raise PullError(self._explain(stderr, login))

    def _explain(self, stderr: str, login: Login | None) -> str:
        """Turn skopeo's stderr into a message that a tenant may read."""
        reasons = list(self.proxy.failures.values())
        # skopeo dialled loopback inside its own namespace, where only trusted registries have a socket.
        if direct := re.search(r"dial tcp ((127\.[.0-9]+|\[::1\]):\d+): connect", stderr):
            reasons.append(dialer.untrusted_host_message(direct[1], "a loopback address"))
        if fatal := re.search(r'level=fatal msg="(.*)"', stderr):
            stderr = fatal[1]
        stderr = login.redact(stderr) if login else stderr
        stderr = re.sub(r'\\+"', '"', stderr).replace("\\n", " ")
        # Whatever went wrong, skopeo begins by blaming the name.
        stderr = re.sub(r'^(Error parsing image name "[^"]*"|initializing source \S*): ', "", stderr)
        # Drop query strings: the URL of a redirect can carry a signature.
        stderr = re.sub(r'(https?://[^\s"?]{1,2000})\?[^\s"]*', r"\1", stderr)
        why = "; ".join(reasons)
        why = f"{why} ({stderr[:_MESSAGE_LIMIT]})" if why else stderr[:_MESSAGE_LIMIT]
        return login.redact(why) if login and reasons else why

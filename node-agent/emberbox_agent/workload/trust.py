"""Makes a guest trust its namespace's broker."""

import errno
import hashlib
import posixpath

from emberbox_agent.guest import files
from emberbox_agent.guest.channel import RefusedError
from emberbox_agent.store.manifest import Trust
from emberbox_agent.workload import provision
from emberbox_agent.workload.runner import Runner
from emberbox_agent.workload.spec import BUNDLE_VARIABLES

_USUAL = "/etc/ssl/certs/ca-certificates.crt"
# Each distribution's bundle, and the directory that its own tool makes that bundle from again.
_BUNDLES = {
    "/etc/pki/tls/certs/ca-bundle.crt": "/etc/pki/ca-trust/source/anchors",
    "/etc/ssl/ca-bundle.pem": "/etc/pki/trust/anchors",
    _USUAL: "/usr/local/share/ca-certificates",
}


async def install(runner: Runner, authority: str, roots: str) -> Trust:
    """Add the certificate to the guest's bundle, and to any other that its variables name. Safe to repeat.

    A guest with no bundle gets one that has the `roots` too, since the variables replace a client's own."""
    channel, certificate, digest = runner.channel, authority.encode(), digest_of(authority)
    bundle = next(iter([each for each in _BUNDLES if await files.exists(channel, each)]), _USUAL)
    anchor = posixpath.join(_BUNDLES[bundle], f"emberbox-{digest}.crt")
    if not await files.exists(channel, anchor):
        await provision.write_as_root(runner, anchor, certificate)
    await _append(runner, bundle, await files.read(channel, bundle) or roots.encode(), certificate)
    named = (runner.workload.env.get(each, "") for each in BUNDLE_VARIABLES)
    for path in set(filter(posixpath.isabs, named)) - {bundle}:
        try:
            if (present := await files.read(channel, path)) is not None:
                await _append(runner, path, present, certificate)
        except RefusedError as refusal:
            # A directory of certificates is looked up by hashed names, and takes no bundle.
            if refusal.errno != errno.EISDIR:
                raise
    return Trust(authority=digest, bundle=bundle)


async def _append(runner: Runner, path: str, present: bytes, certificate: bytes) -> None:
    if certificate not in present:
        await provision.write_as_root(runner, path, b"%s\n%s" % (present.rstrip(), certificate))


def digest_of(authority: str) -> str:
    return hashlib.sha256(authority.encode()).hexdigest()[:16]

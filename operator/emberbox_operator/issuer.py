"""The certificates of a cluster that was installed from the chart: issuing them, and renewing them in time.

Everything is worked out from the Secrets and the clock, so any operator can carry on from any point. A new
authority is trusted for a while before it signs, and an old one until it expires, so no two components are
ever without one in common.
"""

import asyncio
import base64
import logging
import secrets
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from emberbox_api import roles
from emberbox_api.kube import MERGE_PATCH, Kube, KubeError
from emberbox_api.names import API_SERVICE, GATEWAY, OPERATOR
from emberbox_node import certificates, tls
from emberbox_node.certificates import Credential
from emberbox_operator import metrics

log = logging.getLogger(__name__)

Data = dict[str, bytes]
_Issue = Callable[[Credential, datetime, timedelta], Credential]

_AUTHORITY_LIFETIMES = 8
_LONGEST_INTERVAL = 60


class Issuer:
    def __init__(self, kube: Kube, namespace: str, identity: Path, lifetime: timedelta) -> None:
        self._kube = kube
        self._secrets = f"/api/v1/namespaces/{namespace}/secrets"
        self._gateway_host = f"{GATEWAY}.{namespace}.svc"
        self._identity = identity
        self._lifetime = lifetime
        self._own: Data = {}

    async def run(self) -> None:
        while True:
            await asyncio.sleep(min(self._lifetime.total_seconds() / 12, _LONGEST_INTERVAL))
            try:
                await self.renew(datetime.now(UTC))
            except (KubeError, OSError) as error:
                log.error("cannot renew the certificates: %s", error)

    async def renew(self, now: datetime) -> None:
        stored = await self._reconcile_secret(
            roles.AUTHORITY_SECRET, lambda data: _authorities(data, now, self._lifetime)
        )
        trusted = _read_authorities(stored)
        await self._publish(b"".join(each.text for each in trusted))
        leaves: dict[str, _Issue] = {
            roles.AGENT_SECRET: _server("emberbox-agent", tls.ANY_AGENT),
            roles.SERVING_SECRET: _server(roles.SERVING_SECRET, self._gateway_host),
            roles.GATEWAY_SECRET: _client(GATEWAY),
        }
        for name, issue in leaves.items():
            data = await self._reconcile_secret(name, partial(self._leaf, issue, trusted, now))
            expires_at = Credential.read(data["tls.crt"], data["tls.key"]).expires_at
            metrics.CERTIFICATE_EXPIRY.labels(name).set(expires_at.timestamp())
        await self._reconcile_secret(
            roles.TOKENS_SECRET, lambda data: data or {"key": secrets.token_hex(32).encode()}
        )
        if (own := self._leaf(_client(OPERATOR), trusted, now, self._own)) != self._own:
            # With no await between them, so that no connection sees half.
            for name, content in own.items():
                (self._identity / name).touch(mode=0o600)
                (self._identity / name).write_bytes(content)
            self._own = own

    def _leaf(self, issue: _Issue, trusted: list[Credential], now: datetime, data: Data) -> Data:
        bundle = {"ca.crt": b"".join(each.text for each in trusted)}
        with suppress(KeyError, ValueError):
            present = Credential.read(data["tls.crt"], data["tls.key"])
            is_trusted = present.certificate.issuer in (each.certificate.subject for each in trusted)
            if is_trusted and present.expires_at - now > self._lifetime / 2:
                return data | bundle
        # The newest always lasts. An older one may not, if the lifetime has been raised.
        lasting = [each for each in trusted if each.expires_at - now >= self._lifetime]
        known_to_all = [each for each in lasting if now - each.issued_at >= self._lifetime]
        leaf = issue(known_to_all[-1] if known_to_all else lasting[0], now, self._lifetime)
        return bundle | {"tls.crt": leaf.text, "tls.key": certificates.key_text(leaf.key)}

    async def _reconcile_secret(self, name: str, wanted: Callable[[Data], Data]) -> Data:
        found = await self._kube.find(f"{self._secrets}/{name}")
        before = {key: base64.b64decode(value) for key, value in (found or {}).get("data", {}).items()}
        if (after := wanted(before)) != before:
            secret = found or {"metadata": {"name": name, "labels": {"app.kubernetes.io/name": "emberbox"}}}
            secret["data"] = {key: base64.b64encode(value).decode() for key, value in after.items()}
            method, path = ("PUT", f"{self._secrets}/{name}") if found else ("POST", self._secrets)
            await self._kube.request(method, path, secret)
            log.info("wrote Secret %s", name)
        return after

    async def _publish(self, bundle: bytes) -> None:
        """Put the trusted authorities into the APIService, if the installation has created it yet."""
        path, encoded = (
            f"/apis/apiregistration.k8s.io/v1/apiservices/{API_SERVICE}",
            base64.b64encode(bundle).decode(),
        )
        if (service := await self._kube.find(path)) and service["spec"].get("caBundle") != encoded:
            patch = {"spec": {"caBundle": encoded}}
            await self._kube.request("PATCH", f"{path}?fieldManager={OPERATOR}", patch, MERGE_PATCH)


def _client(name: str) -> _Issue:
    return lambda issuer, now, lifetime: certificates.client(issuer, name, now, lifetime)


def _server(name: str, host: str) -> _Issue:
    return lambda issuer, now, lifetime: certificates.server(issuer, name, now, lifetime, [host])


def _authorities(data: Data, now: datetime, lifetime: timedelta) -> Data:
    trusted = [each for each in _read_authorities(data) if each.expires_at > now]
    if not trusted or trusted[-1].expires_at - now < lifetime * _AUTHORITY_LIFETIMES / 2:
        trusted.append(
            certificates.authority(f"emberbox {secrets.token_hex(8)}", now, lifetime * _AUTHORITY_LIFETIMES)
        )
    return {
        f"{each.certificate.serial_number:x}.pem": each.text + certificates.key_text(each.key)
        for each in trusted
    }


def _read_authorities(data: Data) -> list[Credential]:
    """Return the stored authorities, the oldest first."""
    try:
        return sorted((Credential.read(pem, pem) for pem in data.values()), key=lambda each: each.issued_at)
    except ValueError as error:
        raise OSError(
            f"Secret {roles.AUTHORITY_SECRET} is damaged: delete it, and every certificate is reissued"
        ) from error

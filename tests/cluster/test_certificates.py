"""The operator's issuing of certificates, on a real API server and with a clock that the test moves."""

import asyncio
import base64
import ssl
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509

from emberbox_api import roles
from emberbox_api.kube import Kube
from emberbox_api.names import GATEWAY, OPERATOR
from emberbox_node import tls
from emberbox_operator.issuer import Issuer

pytestmark = pytest.mark.slow

LIFETIME = timedelta(days=90)


class Installation:
    def __init__(self, tenant, directory, monkeypatch):
        self.tenant, self.directory = tenant, directory
        (directory / "operator").mkdir()
        # The cluster's own gateway must stay reachable.
        monkeypatch.setattr("emberbox_operator.issuer.API_SERVICE", "absent")

    def renew(self, now):
        """As a new operator would. Then the Secrets are written out, as a kubelet would."""

        async def once():
            async with Kube.connect(self.tenant.kubeconfig) as kube:
                await Issuer(kube, self.tenant.namespace, self.directory / "operator", LIFETIME).renew(now)

        asyncio.run(once())
        listing = self.tenant.request("GET", f"/api/v1/namespaces/{self.tenant.namespace}/secrets")["items"]
        secrets = {
            each["metadata"]["name"]: {name: base64.b64decode(value) for name, value in each["data"].items()}
            for each in listing
        }
        for secret, files in secrets.items():
            (self.directory / secret).mkdir(exist_ok=True)
            for name, content in files.items():
                (self.directory / secret / name).write_bytes(content)
        return secrets


@pytest.fixture
def installation(tenant, tmp_path, monkeypatch):
    return Installation(tenant, tmp_path, monkeypatch)


def handshake(client, server):
    """Return the common name that the server sees, and the serial number that the client does."""
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(down, up, server_hostname="node"), server.wrap_bio(up, down, server_side=True)
    for end in ends * 3:
        try:
            end.do_handshake()
        except ssl.SSLWantReadError:
            continue
    return tls.common_name(ends[1].getpeercert()), ends[0].getpeercert()["serialNumber"]


def test_running_programs_take_up_new_certificates_and_an_agent_s_commands_no_other(installation, tmp_path):
    installation.renew(datetime.now(UTC) - LIFETIME * 0.6)
    agent = tls.server_context(tmp_path / roles.AGENT_SECRET)
    gateway, operator, neighbour = (
        tls.renewing_client_context(tmp_path / name, True)
        for name in (roles.GATEWAY_SECRET, "operator", roles.AGENT_SECRET)
    )
    _, before = handshake(gateway, agent)
    installation.renew(datetime.now(UTC))
    names, serials = zip(handshake(gateway, agent), handshake(operator, agent), strict=True)
    assert (names, before in serials) == ((GATEWAY, OPERATOR), False)
    with pytest.raises(ssl.SSLError, match="purpose"):
        handshake(neighbour, agent)


def test_over_three_years_each_certificate_is_trusted_by_a_peer_that_lags(installation):
    now, issuers = datetime.now(UTC), set()
    before = first = installation.renew(now)
    assert installation.renew(now + timedelta(days=1)) == first
    for _ in range(36):
        after = installation.renew(now := now + LIFETIME / 3)
        for holder, peer in ((after, before), (before, after)):
            leaf = x509.load_pem_x509_certificate(holder[roles.GATEWAY_SECRET]["tls.crt"])
            trusted = x509.load_pem_x509_certificates(peer[roles.AGENT_SECRET]["ca.crt"])
            (issuer,) = [each for each in trusted if each.subject == leaf.issuer]
            assert min(leaf.not_valid_after_utc, issuer.not_valid_after_utc) > now
            issuers.add(issuer)
        before = after
    assert len(issuers) >= 3
    assert after[roles.TOKENS_SECRET] == first[roles.TOKENS_SECRET]

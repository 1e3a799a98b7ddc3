"""The certificates and the log of `doubles/provider.py`."""

import json
from datetime import UTC, datetime, timedelta

from emberbox_node import certificates

HOST, OTHER, BAD = "api.example.com", "other.example.com", "bad.example.com"
ADDRESSES = ["203.0.113.50", "203.0.113.51"]
AUTHORITY = certificates.derived_authority("The test's internet", b"public")
BROKER_SETTINGS = {"alsoTrust": AUTHORITY.text.decode()}


def identity(issuer, *hosts):
    leaf = certificates.server(issuer, hosts[0], datetime.now(UTC), timedelta(days=1), hosts)
    return (leaf.text + certificates.key_text(leaf.key)).decode()


def identities():
    stranger = certificates.derived_authority("A stranger", b"stranger")
    return {"good.pem": identity(AUTHORITY, HOST, OTHER), "bad.pem": identity(stranger, BAD)}


class Log:
    def __init__(self, read):
        self._read, self._lines_seen = read, 0

    def requests(self):
        """Those that have come since this was last asked."""
        lines = self._read().splitlines()[self._lines_seen :]
        self._lines_seen += len(lines)
        return list(map(json.loads, lines))

    def headers(self, name="authorization"):
        return [each["headers"].get(name) for each in self.requests()]

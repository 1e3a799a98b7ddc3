"""Which HTTP proxy leads to a server, by the rules of Go's `net/http`, which kubectl follows.

Python's own rules know no CIDRs, prefer the lower-case variables, and send loopback through the proxy.
"""

import os
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from yarl import URL


def proxy_for(server: str, configured: str | None = None) -> URL | None:
    """A `configured` proxy, such as a kubeconfig's `proxy-url`, is used whatever the environment says."""
    if configured:
        return _parse(configured, "proxy-url")
    url = URL(server)
    name = f"{url.scheme.upper()}_PROXY"
    if not (given := proxy_variable(name)) or _is_exempt(url):
        return None
    return _parse(given if "://" in given else f"http://{given}", name)


def proxy_variable(name: str) -> str:
    """Read a proxy variable, in upper case or else in lower case."""
    return os.environ.get(name) or os.environ.get(name.lower(), "")


def _parse(text: str, origin: str) -> URL:
    """The error leaves the text out, since it may hold a password."""
    with suppress(ValueError):
        if (url := URL(text)).scheme in ("http", "https") and url.host:
            return url
    raise ValueError(f"{origin} must be the URL of an http:// or https:// proxy")


def _is_exempt(server: URL) -> bool:
    host = server.raw_host or ""
    if host == "localhost" or ((address := _address(host)) and address.is_loopback):
        return True
    entries = (each.strip().lower() for each in proxy_variable("NO_PROXY").split(","))
    return any(_matches(entry, host, str(server.port)) for entry in entries if entry)


def _matches(entry: str, host: str, port: str) -> bool:
    if entry == "*":
        return True
    address = _address(host)
    if "/" in entry:
        with suppress(ValueError):
            return address is not None and address in ip_network(entry, strict=False)
        return False
    if ":" in entry and not _address(entry):
        entry, _, only_port = entry.rpartition(":")
        if only_port not in ("", port):
            return False
    if address:
        return address == _address(entry.strip("[]"))
    if entry.startswith((".", "*.")):
        return host.endswith(entry.removeprefix("*"))
    return bool(entry) and (host == entry or host.endswith(f".{entry}"))


def _address(text: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(text)
    except ValueError:
        return None

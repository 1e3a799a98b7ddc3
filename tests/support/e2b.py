"""Pointing the unmodified `e2b` package at a cluster, as its users would."""

import json
import urllib.error
import urllib.request

from tests.support import plugin

_URLS = ("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL")


def new_key(tenant):
    return plugin.run(tenant, "api-key", "create").strip()


def point_at(monkeypatch, cluster, key):
    url = cluster.control_plane.public_url
    for name, value in {"E2B_API_KEY": key, **dict.fromkeys(_URLS, url)}.items():
        monkeypatch.setenv(name, value)


def call(cluster, key, method, path, body=None, **headers):
    """For what the SDK does not ask. Return the status and the answer."""
    data = body if isinstance(body, bytes) else body is not None and json.dumps(body).encode()
    request = urllib.request.Request(
        cluster.control_plane.public_url + path, data or None, {"X-API-Key": key} | headers, method=method
    )
    try:
        answer = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    except urllib.error.HTTPError as refusal:
        answer = refusal
    with answer:
        content = answer.read()
        return answer.status, json.loads(content) if "json" in answer.headers.get_content_type() else content

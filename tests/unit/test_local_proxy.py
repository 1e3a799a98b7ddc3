"""The proxy that a local node's agent is given."""

import os
import subprocess

import pytest

from emberbox_local.nodes import proxy


@pytest.mark.parametrize(
    ("given", "passed"),
    [
        ("", ""),
        ("http://localhost:3128/", "http://192.0.2.2:3128/"),
        ("127.0.0.1:3128", "192.0.2.2:3128"),
        ("http://localhost:'$(x)@127.0.0.1", "http://localhost:'$(x)@192.0.2.2"),
        ("http://localhost.example.com", "http://localhost.example.com"),
    ],
)
def test_a_node_gets_the_proxy_as_it_can_reach_it_and_not_for_the_local_registry(monkeypatch, given, passed):
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", {"https_proxy": given, "NO_PROXY": ".example.com"})
        script = proxy.exports("192.0.2.2", "192.0.2.100:5000") + "printenv HTTPS_PROXY NO_PROXY"
    assert (
        subprocess.check_output(["sh", "-c", script], text=True)
        == f"{passed}\n.example.com,192.0.2.100:5000\n"
    )

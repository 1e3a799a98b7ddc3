"""The expected values are those of Go's `httpproxy` package."""

import pytest

from emberbox_api.proxies import proxy_for

PROXY = "http://proxy.test:3128"


@pytest.fixture(autouse=True)
def only_our_variables(monkeypatch):
    for name in ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.lower(), raising=False)


@pytest.mark.parametrize(
    ("no_proxy", "server", "is_proxied"),
    [
        ("", "api.example.com", True),
        ("", "localhost:6443", False),
        ("", "127.8.0.1:6443", False),
        ("", "[::1]", False),
        ("*", "api.example.com", False),
        ("other.test, EXAMPLE.com ,", "API.example.com", False),
        ("example.com", "example.com", False),
        ("example.com", "badexample.com", True),
        (".example.com", "example.com", True),
        (".example.com", "api.example.com", False),
        ("*.example.com", "api.example.com", False),
        ("example.com:443", "example.com", False),
        ("example.com:443", "example.com:6443", True),
        ("192.0.2.7/24", "192.0.2.1:6443", False),
        ("192.0.2.0/25", "192.0.2.200", True),
        ("192.0.2.0/24", "api.example.com", True),
        ("192.0.2.1", "192.0.2.1:6443", False),
        ("192.0.2.1:443", "192.0.2.1:6443", True),
        ("2001:db8::/32", "[2001:db8::1]", False),
        ("2001:db8::/32", "192.0.2.1", True),
        ("2001:db8:0::1", "[2001:db8::1]:6443", False),
        ("[2001:db8::1]:6443", "[2001:db8::1]:6443", False),
        ("[2001:db8::1]:443", "[2001:db8::1]:6443", True),
        (":443,a/b,192.0.2.0/99", "192.0.2.1", True),
    ],
)
def test_no_proxy(monkeypatch, no_proxy, server, is_proxied):
    monkeypatch.setenv("HTTPS_PROXY", PROXY)
    monkeypatch.setenv("no_proxy", no_proxy)
    assert bool(proxy_for(f"https://{server}")) == is_proxied


@pytest.mark.parametrize(
    ("variables", "scheme", "proxy"),
    [
        ({"HTTPS_PROXY": PROXY, "https_proxy": "http://other.test"}, "https", PROXY),
        ({"HTTPS_PROXY": "", "https_proxy": "proxy.test:3128"}, "https", PROXY),
        ({"HTTP_PROXY": PROXY}, "https", "None"),
        ({"HTTP_PROXY": PROXY}, "http", PROXY),
    ],
)
def test_which_variable_counts(monkeypatch, variables, scheme, proxy):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert str(proxy_for(f"{scheme}://api.example.com")) == proxy


def test_a_kubeconfig_s_proxy_wins_even_for_loopback(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "*")
    assert str(proxy_for("https://localhost", PROXY)) == PROXY


def test_a_proxy_that_we_cannot_use_is_named_without_its_password(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "socks5://me:secret@proxy.test")
    with pytest.raises(ValueError, match=r"^HTTPS_PROXY must be the URL of an http:// or https:// proxy$"):
        proxy_for("https://api.example.com")

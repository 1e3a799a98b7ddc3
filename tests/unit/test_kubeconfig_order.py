"""Which cluster and namespace a login leads to. No request is sent."""

import asyncio
import json
from datetime import UTC, datetime, timedelta

import pytest

from emberbox_api import login
from emberbox_node import certificates

POD = "https://127.0.0.1:1"


def write(path, server=None, **context):
    config = {
        "clusters": [{"name": "one", "cluster": {"server": server}}],
        "contexts": [{"name": "one", "context": context | ({"cluster": "one"} if server else {})}],
        "current-context": "one",
    }
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(config))
    return str(path)


def where(kubeconfig=None, context=None):
    found = asyncio.run(login.log_in(kubeconfig, context))
    return found.host, found.namespace


@pytest.fixture(autouse=True)
def pod(tmp_path, monkeypatch):
    (tmp_path / "token").write_text("token")
    (tmp_path / "namespace").write_text("its-own")
    (tmp_path / "ca.crt").write_bytes(certificates.authority("ca", datetime.now(UTC), timedelta(1)).text)
    monkeypatch.setattr(login, "_POD_TOKEN", tmp_path / "token")
    for name in ("KUBECONFIG", "POD_NAMESPACE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "1")


def test_the_flag_then_the_variable_then_the_home_directory_then_the_pod(tmp_path, monkeypatch):
    assert where() == (POD, "its-own")
    write(tmp_path / ".kube/config", "https://localhost:2", namespace="home")
    assert where() == ("https://localhost:2", "home")
    monkeypatch.setenv("KUBECONFIG", write(tmp_path / "variable", "https://localhost:3", namespace="default"))
    assert where() == ("https://localhost:3", "default")
    assert where(write(tmp_path / "flag", "https://localhost:4")) == ("https://localhost:4", "its-own")


def test_a_kubeconfig_that_names_no_cluster_leaves_it_to_the_pod(tmp_path, monkeypatch):
    write(tmp_path / ".kube/config", namespace="chosen")
    assert where() == (POD, "chosen")
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    monkeypatch.setenv("POD_NAMESPACE", "given")
    assert where() == (POD, "given")


def test_what_was_asked_for_by_name_never_falls_back_to_the_pod(tmp_path):
    with pytest.raises(login.LoginError, match="no such file"):
        where(str(tmp_path / "absent"))
    write(tmp_path / ".kube/config", "https://localhost:2")
    with pytest.raises(login.LoginError, match="no context other"):
        where(context="other")


def test_a_renewal_stays_with_the_cluster_that_it_began_with(tmp_path):
    first = asyncio.run(login.log_in(None, None))
    write(tmp_path / ".kube/config", "https://localhost:2")
    assert asyncio.run(login.renew(first)).host == POD

import socket

import pytest

from emberbox_local import ports
from emberbox_local.pki import LOOPBACK
from emberbox_local.ports import Ports
from emberbox_local.shell import LocalError


def test_a_port_whose_server_has_not_started_yet_goes_to_no_other_cluster(tmp_path, monkeypatch):
    port = Ports(tmp_path / "first").claim("gateway")
    monkeypatch.setattr(ports.random, "sample", lambda *_: [port])
    with pytest.raises(LocalError, match="no free port"):
        Ports(tmp_path / "second").claim("gateway")
    socket.create_server((LOOPBACK, port)).close()


def test_a_port_keeps_its_number_until_another_server_takes_it(tmp_path):
    ours = Ports(tmp_path / "ports")
    port = ours.claim("gateway")
    assert ours.claim("gateway") == port
    with socket.create_server((LOOPBACK, port)):
        assert ours.claim("gateway") != port
